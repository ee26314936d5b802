"""Whether the env that a script made is the stock task, so that a faster simulator may stand in for it."""

import random
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs import gym_task
from cleanrl_utils.envs.envpool import patches
from cleanrl_utils.storage import capturing

_RANDOM = np.random.Generator, np.random.RandomState, random.Random
_SKIPPED = {"spec", "render_mode", "_np_random_seed", "_np_random", "_named", "_ezpickle_kwargs"}
_REGISTERED = {"BipedalWalkerHardcore-v3": {"hardcore": True}, "LunarLanderContinuous-v3": {"continuous": True}}


def _same(ours: Any, theirs: Any, seen: set[int]) -> bool:
    """Compare all the way down, through attributes and MuJoCo's models."""
    if type(ours).__qualname__ != type(theirs).__qualname__:
        return False
    if ours is theirs or isinstance(ours, _RANDOM) or id(ours) in seen:
        return True
    if isinstance(ours, (*capturing.PLAIN, np.ndarray)):
        return np.array_equal(np.asarray(ours), theirs) or repr(ours) == repr(theirs) == "nan"
    seen.add(id(ours))
    if type(ours).__name__ == "MjModel" and hasattr(ours, "__setstate__") and not hasattr(ours, "ptr"):
        return bool(ours.__getstate__() == theirs.__getstate__())
    if hasattr(ours, "__code__"):
        return ours.__code__ is theirs.__code__
    if isinstance(ours, Mapping) and type(ours).__module__ in ("builtins", "collections"):
        return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key], seen) for key in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(_same(*pair, seen) for pair in zip(ours, theirs, strict=True))
    first, second = (getattr(x, "__dict__", {}) for x in (ours, theirs))
    names = first.keys() - _SKIPPED
    return names == second.keys() - _SKIPPED and all(_same(first[name], second[name], seen) for name in names)


def _first_steps(env: Any) -> list[Any]:
    """These reveal a change inside a simulator that has no attributes to compare."""
    env.action_space.seed(0)
    return [env.reset(seed=0)[0], *(env.step(env.action_space.sample())[:3] for _ in range(3))]


def change(env: Any, env_id: str) -> str | None:
    """What sets `env` apart from the stock task, or None."""
    if wrappers := gym_task.added_wrappers(env):
        return f"make_env adds {type(wrappers[0]).__name__}"
    if isinstance(env.observation_space, gym.spaces.Discrete | gym.spaces.Tuple):
        return "EnvPool gives its observations as numbers, with no action mask"
    if patched_name := patches.find(env.unwrapped):
        return f"{patched_name} has been patched"
    if gym.spec(env_id).kwargs != _REGISTERED.get(env_id, {}):
        return "its id has been registered again"
    with closing(gym_task.make(env_id)) as stock:
        spaces = [(x.observation_space, x.action_space) for x in (env, stock)]
        patched = any({"step", "reset"} & vars(layer).keys() for layer in capturing.layers(env))
        same = not patched and spaces[0] == spaces[1] and _same(env.unwrapped, stock.unwrapped, set())
        if not (same and _same(_first_steps(env.unwrapped), _first_steps(stock.unwrapped), set())):
            return "make_env or --env-kwargs changes the task"
    return None
