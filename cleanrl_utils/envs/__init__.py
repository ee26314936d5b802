"""Bridges from simulators to Gymnasium's vector interface, in same-step mode.

`step` returns the next episode's first observation where one has ended, and the true last one in `info["final_obs"]`.
An observation is one flat vector: what the actor sees, followed by what only a critic may see.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.storage import run_spaces
from cleanrl_utils.storage.run_spaces import choices as choices

DISCRETE = gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary


class Takes(NamedTuple):
    """The envs that a script can train on. Any other is refused, with the name of a script that can."""

    actions: tuple[type, ...]  # kinds of space
    images: bool | None = False  # true if it needs one, None if it reads either kind, and false if it would flatten one
    last_masks: bool = False  # whether it needs the action mask of the observation at which a time limit fell
    image_parts: bool = False  # whether it finds the images among an observation's parts, of any type


class Sizes(NamedTuple):
    """The widths of a vector env's flat observations and actions."""

    obs_size: int  # of the part that the actor sees
    critic_obs_size: int
    action_size: int

    @classmethod
    def of(cls, envs: gym.vector.VectorEnv, privileged: bool = True) -> "Sizes":
        whole = gym.spaces.flatdim(envs.single_observation_space)
        seen = envs.metadata.get("actor_obs_size", whole)
        return cls(seen, whole if privileged else seen, gym.spaces.flatdim(envs.single_action_space))

    @classmethod
    def of_run(cls, folder: str) -> "Sizes":
        """As the run recorded them."""
        spaces = run_spaces.of_run(folder)
        assert spaces
        return cls(spaces["obs_size"], spaces["critic_obs_size"], int(np.prod(spaces["action"]["shape"])))


def last_observations(obs: Any, info: dict[str, Any]) -> Any:
    """What each env's step led to: `obs`, but for the true last observation where an episode ended."""
    final = info.get("final_obs", obs)
    if final.dtype != object:
        return final
    return np.stack([x if last is None else last for x, last in zip(obs, final, strict=True)])  # Gymnasium's own form


def last_masks(info: dict[str, Any]) -> np.ndarray | None:
    """The action masks of `last_observations`, if the env has any. After a termination, a row means nothing."""
    return info.get("final_action_mask", info.get("action_mask"))


def finite_bounds(space: Any, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Each action's lowest and highest value. A missing bound is placed so that the range is 2 x `scale`."""
    low = np.asarray(space.low).ravel().astype(float)
    high = np.asarray(space.high).ravel().astype(float)
    has_low = low > -1e9 * np.maximum(1, -high / 1e6)  # MuJoCo writes "unbounded" as 1e10, but 2e9 to 3e9 is a range
    has_high = high < 1e9 * np.maximum(1, low / 1e6)
    low = np.where(has_low, low, np.where(has_high, high - 2 * scale, -scale))
    return low, np.where(has_high, high, low + 2 * scale)
