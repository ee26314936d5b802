"""The Gymnasium envs of one process, stepped in turn."""

import numbers
import random
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from cleanrl_utils import evaluation
from cleanrl_utils.envs import DISCRETE, choices, gym_task
from cleanrl_utils.envs.common.bridge import Step
from cleanrl_utils.envs.gymnasium import action_masks, parts
from cleanrl_utils.envs.gymnasium.checked import Checked
from cleanrl_utils.errors import UserError
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import capturing, run_spaces, walking
from cleanrl_utils.storage.attributes import Attributes

Make = partial[gym.Env]  # one of its keywords is `args`


class Description(NamedTuple):
    observation_space: Any
    action_space: Any
    time_limit: int | None
    fps: float
    is_wrapped: bool  # whether `make_env` added any wrapper
    unsavable: list[str]  # what those hold that no checkpoint can


def _time_limit(env: gym.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in capturing.layers(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def completed(env: gym.Env, settings: Settings) -> gym.Env:
    """`env` with whatever a user's `make_env` has left out: a check of its results, a time limit and a score."""
    evaluation.refuse_normalising(env)
    parts.require_flat(env.observation_space)
    env = env if gym_task.is_trusted(env) else Checked(env)
    own, wanted = _time_limit(env), settings.max_episode_steps
    if not own or (wanted and wanted < own):
        env = gym_task.limited(env, wanted, gym_task.recorded_limit(settings))
    has_score = any(isinstance(layer, RecordEpisodeStatistics) for layer in capturing.layers(env))
    return env if has_score else gym_task.RecordScore(env)


def _wrappers_attributes(env: gym.Env, args: Any) -> Attributes:
    """Of the added wrappers that have no `state_dict`."""
    own = walking.own_parts(gym_task.added_wrappers(env))
    return Attributes(lambda: own, ignored=(args, *capturing.layers(env)))


def describe(env: Any, wrappers: Attributes) -> Description:
    time_limit = _time_limit(env)
    dt = getattr(env.unwrapped, "dt", None)
    fps = 1 / float(dt) if isinstance(dt, numbers.Real) and dt else env.metadata.get("render_fps") or 30
    is_wrapped = bool(gym_task.added_wrappers(env))
    return Description(env.observation_space, env.action_space, time_limit, fps, is_wrapped, wrappers.unsavable())


def box_keys(space: Any) -> list[str] | None:
    """The keys of a Dict of Boxes, in the order in which Gymnasium flattens it."""
    named = space.spaces if isinstance(space, gym.spaces.Dict) else {}
    return list(named) if all(isinstance(part, gym.spaces.Box) for part in named.values()) else None


def _with_fractions(space: Any) -> Any:
    """Flattening casts to each Box's type, which would cut the fractions off where that is an integer."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _with_fractions(part)) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(_with_fractions, space))
    if isinstance(space, gym.spaces.Box) and space.dtype.kind != "f":
        return gym.spaces.Box(-np.inf, np.inf, space.shape, np.float64)
    return space


def as_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """A row for each env, in the space's shape and type."""
    is_rounded = space.dtype.kind != "f" and actions.dtype.kind == "f"
    typed = (np.rint(actions) if is_rounded else actions).astype(space.dtype)
    return typed if len(space.shape) == typed.ndim - 1 else typed.reshape(len(actions), *space.shape)


def _numbers(info: dict[str, Any]) -> dict[str, float]:
    """The single numbers in an env's `info`, but for Shimmy's own."""
    values = {
        str(name): np.asarray(x) for name, x in info.items() if isinstance(x, int | float | np.generic | np.ndarray)
    }
    single = {name: x for name, x in values.items() if x.size == 1 and x.dtype.kind in "biuf"}
    return {name: float(x.item()) for name, x in single.items() if not name.startswith("timestep.")}


class Share:
    """The envs of one process. An episode is its seed and its actions, so replaying those restores it."""

    alive = 0  # how many envs are open in this process

    def __init__(self, make: Make, count: int) -> None:
        with ExitStack() as on_failure:
            envs: list[Any] = [on_failure.enter_context(closing(make())) for _ in range(count)]
            on_failure.pop_all()
        Share.alive += count
        self.make = make
        self.envs = envs
        self.wrappers = [_wrappers_attributes(env, make.keywords["args"]) for env in envs]
        self.keys = box_keys(envs[0].observation_space) if envs else None
        self.space: Any = _with_fractions(envs[0].observation_space if envs else gym.Space())
        self.size = gym.spaces.flatdim(self.space) if envs else 0
        self.discrete = parts.DiscreteParts(self.space)
        self.box_type = self.space.dtype.type if isinstance(self.space, gym.spaces.Box) else None
        self.actions: list[list[np.ndarray]] = [[] for _ in envs]
        self.seen: list[Any] = [None] * len(envs)  # each env's last observation, as it gave it
        self.infos: list[dict[str, Any]] = [{} for _ in envs]

    def flatten(self, obs: Any) -> Any:
        if self.keys:  # the same as Gymnasium's flattening, and quicker
            return np.concatenate([obs[key] for key in self.keys], axis=None)
        if self.box_type:
            return np.asarray(obs, self.box_type).ravel()
        self.discrete.check(obs)
        return gym.spaces.flatten(self.space, obs)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        for i, seed in zip(ids, seeds, strict=True):
            self.actions[i] = []
            self.seen[i], self.infos[i] = self.envs[i].reset(seed=seed)
        return np.array([self.flatten(self.seen[i]) for i in ids], float)

    def step_one(self, i: int, action: np.ndarray) -> tuple[Any, float, bool, bool]:
        self.actions[i].append(action.copy())
        try:
            self.seen[i], reward, terminated, truncated, self.infos[i] = self.envs[i].step(action)
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # dm_control's way to report a NaN state
                raise
            return np.full(self.size, np.nan), np.nan, False, False
        return self.flatten(self.seen[i]), reward, terminated, truncated

    def step(self, actions: np.ndarray) -> Step:
        count = len(actions)
        obs = np.empty((count, self.size))
        rewards = np.empty(count)
        terminated = np.empty(count, bool)
        truncated = np.empty(count, bool)
        for i in range(count):
            obs[i], rewards[i], terminated[i], truncated[i] = self.step_one(i, actions[i])
        return obs, rewards, terminated, truncated

    def describe(self) -> list[Description]:
        return list(map(describe, self.envs[:1], self.wrappers))

    def results(self, ids: np.ndarray) -> list[tuple[float, int, dict[str, float]]]:
        """Each episode's score and length, and the numbers in its last `info`."""
        results = []
        for i in ids:
            scorer = next(x for x in capturing.layers(self.envs[i]) if isinstance(x, RecordEpisodeStatistics))
            results.append(
                (np.asarray(scorer.episode_returns, float).item(), scorer.episode_lengths, _numbers(self.infos[i]))
            )
        return results

    def mask_sources(self) -> list[str | None]:
        return list(map(action_masks.source, self.envs, self.seen, self.infos))

    def masks(self, sources: list[str | None]) -> list[Any]:
        return list(map(action_masks.read, self.envs, self.seen, self.infos, sources))

    def save(self) -> list[tuple[np.ndarray, dict[str, Any]]]:
        saved = []
        for actions, env, wrappers in zip(self.actions, self.envs, self.wrappers, strict=True):
            attributes = {"attributes": wrappers.state_dict()} if wrappers.root() else {}
            saved.append((np.array(actions), capturing.capture_layers(env) | attributes))
        return saved

    def play_again(self, seeds: list[int], episodes: list[np.ndarray]) -> np.ndarray:
        """The observations that the episodes reach, with NaN for one that ends too soon, having ignored its seed."""
        obs = self.reset(np.arange(len(seeds)), seeds)
        for i, episode in enumerate(episodes):
            for action in episode:
                obs[i], _, terminated, truncated = self.step_one(i, action)
                if terminated or truncated:
                    obs[i] = np.nan
                    break
        return obs

    def restore_layers(self, states: list[dict[str, Any]]) -> None:
        for env, wrappers, saved in zip(self.envs, self.wrappers, states, strict=True):
            if "attributes" in saved:
                wrappers.load_state_dict(saved["attributes"])
            capturing.restore_layers(env, saved)

    def refuse_learning_wrappers(self) -> None:
        """It spoils the envs."""

        def play() -> None:
            self.reset(np.arange(1), [0])
            for _ in range(3):
                (action,) = as_actions(_plain_action(self)[None], self.envs[0].action_space)
                if any(self.step_one(0, action)[2:]):
                    break

        if self.envs and gym_task.added_wrappers(self.envs[0]):
            from cleanrl_utils.envs.gymnasium import statistics_check

            statistics_check.refuse_any(self.envs[0], play)

    def set_flags(self, flags: dict[str, Any]) -> None:
        vars(self.make.keywords["args"]).update(flags)

    def render(self) -> list[Any]:
        return [env.render() for env in self.envs[:1]]

    def close(self) -> None:
        for env in self.envs:
            env.close()
        Share.alive -= len(self.envs)
        self.envs = []
        self.wrappers = []


def _plain_action(share: Share) -> np.ndarray:
    """Near zero, or else the first choices that the env allows."""
    space = share.envs[0].action_space
    if isinstance(space, gym.spaces.Box):
        return np.zeros(space.shape).clip(space.low, space.high)
    sizes, first = choices(space)
    with suppress(UserError):  # a faulty mask is reported later
        if source := share.mask_sources()[0]:
            (mask,) = run_spaces.joined_masks(share.masks([source]), sizes)
            return first + [part.argmax() for part in np.split(mask, sizes.cumsum()[:-1])]
    return first


def seconds_per_step(make: Make) -> float:
    """The quickest of a few steps, on an env that is then thrown away, and with the global generators put back."""
    generators = random.getstate(), np.random.get_state()
    times = []
    with closing(Share(make, 1)) as share:
        space = share.envs[0].action_space
        if not isinstance(space, (gym.spaces.Box, *DISCRETE)):  # refused later
            return 0
        share.reset(np.arange(1), [0])
        for _ in range(3):
            actions = as_actions(_plain_action(share)[None], space)
            began = time.perf_counter()
            _, _, terminated, truncated = share.step(actions)
            times.append(time.perf_counter() - began)
            if terminated[0] or truncated[0]:
                break
    random.setstate(generators[0])
    np.random.set_state(generators[1])
    return min(times)
