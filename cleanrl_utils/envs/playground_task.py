"""One MuJoCo Playground env: its config and sizes, loading it, and recording its score."""

import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import playground
from cleanrl_utils.envs import Sizes
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import capturing, run_spaces

SCORE = "cleanrl_score"  # lent to a state's `info` for the length of a step


def default_config(task: str, backend: str) -> Any:
    """The task's own config. On every `backend` its code is traced as for MJX, whose calls the engine then takes."""
    config = playground.default_config(task)
    with config.unlocked():
        config.action_repeat = config.get("action_repeat", 1)
    if "impl" in config:
        config.impl = "jax"
    return config


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _like(own: Any, value: Any) -> Any:
    """`value` in the type of the config's own. A ValueError says what would fit."""
    if isinstance(own, list | tuple):
        if not isinstance(value, list | tuple) or not (len(value) == len(own) or isinstance(own[0], str)):
            raise ValueError("a list of that length")
        return type(own)(_like(own[0], item) for item in value)
    if isinstance(own, bool | str):
        if type(value) is not type(own):
            raise ValueError("True or False" if isinstance(own, bool) else "text")
    elif own is not None:
        if type(value) not in (int, float) or not np.isfinite(value) or (isinstance(own, int) and value % 1):
            raise ValueError("a whole number" if isinstance(own, int) else "a finite number")
        return type(own)(value)
    return value


def override(config: Any, changes: dict[str, Any]) -> None:
    """Apply --env-kwargs, whose keys are paths through the config, such as reward_config.scales.pose."""
    own = flattened(config.to_dict())
    own.pop("impl", None)  # --env-backend sets it
    for key, value in changes.items():
        require(key in own, f"--env-kwargs: the task has no {key}. Its keys are {', '.join(own)}")
        try:
            typed = _like(own[key], value)
        except ValueError as error:
            raise UserError(f"--env-kwargs: {key} is {own[key]!r}, and needs {error}, not {value!r}") from None
        config.update_from_flattened_dict({key: typed})
    for key in changes.keys() & {"action_repeat", "episode_length", "ctrl_dt", "sim_dt"}:
        require(config[key] > 0, f"--env-kwargs: {key} must be above 0")


def sizes(make_env: Callable[[Any, bool], Any], args: Any, privileged: bool = True) -> Sizes:
    """The sizes that the run in --evaluate was trained with."""

    def measure() -> run_spaces.Spaces:
        playground.jax_device(None)
        import jax

        env = make_env(args, False)
        obs: Any = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
        seen = obs["state"] if isinstance(obs, dict) else obs
        whole: Any = obs.get("privileged_state", seen) if isinstance(obs, dict) else seen
        actions = gym.spaces.Box(-1, 1, (env.action_size,))
        return run_spaces.describe(observed(seen.size, isinstance(obs, dict)), actions, whole.size)

    spaces = run_spaces.recorded_or(measure, Settings.of(args).evaluate)
    whole = spaces["critic_obs_size" if privileged else "obs_size"]
    return Sizes(spaces["obs_size"], whole, math.prod(spaces["action"]["shape"]))


def observed(size: int, is_dict: bool) -> gym.Space:
    """What an actor reads of a task's observation."""
    box = gym.spaces.Box(-math.inf, math.inf, (size,))
    return gym.spaces.Dict(state=box) if is_dict else box


class Task:
    """Playground's env, which is functional and unbatched. It is loaded on first use."""

    def __init__(self, name: str, config: Any) -> None:
        vars(self).update(name=name, config=config)

    @functools.cached_property
    def env(self) -> Any:
        return playground.load(self.name, self.config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)


class RecordScore:
    """An episode's score is the sum of the rewards that pass here, whatever outer wrappers make of them."""

    env: Any

    def __init__(self, env: Any) -> None:
        vars(self)["env"] = env

    def step(self, state: Any, action: Any) -> Any:
        if SCORE not in state.info:
            return self.env.step(state, action)
        info = dict(state.info)
        score = info.pop(SCORE)
        state = self.env.step(state.replace(info=info), action)
        return state.replace(info={**state.info, SCORE: score + state.reward})

    __getattr__ = Task.__getattr__
    __setattr__ = Task.__setattr__


def added_wrappers(env: Any) -> list[Any]:
    return [layer for layer in list(capturing.layers(env))[:-1] if not isinstance(layer, Task | RecordScore)]


def untouched(env: Any) -> Task | None:
    """The task, if nothing but its config can have been changed."""
    task = list(capturing.layers(env))[-1]
    return task if isinstance(task, Task) and not added_wrappers(env) else None
