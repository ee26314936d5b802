"""Playing a saved policy on an env whose actions have other bounds than those that it was trained with."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorActionWrapper, VectorEnv

from cleanrl_utils.envs import choices, finite_bounds
from cleanrl_utils.storage import run_spaces


class Stretched(VectorActionWrapper):
    """Takes actions in `space`. Each keeps its place between the bounds, or its value where a bound is missing."""

    def __init__(self, envs: VectorEnv, space: Any) -> None:
        super().__init__(envs)
        self.single_action_space = space
        self.own: Any = envs.single_action_space
        (low, high), (own_low, own_high) = finite_bounds(space, np.nan), finite_bounds(self.own, np.nan)
        ratio = (own_high - own_low) / np.where(high > low, high - low, np.nan)
        self.ratio = np.nan_to_num(ratio, nan=1)
        self.shift = np.nan_to_num(own_low - ratio * low)

    def actions(self, actions: Any) -> np.ndarray:
        stretched = self.shift + self.ratio * actions.reshape(self.num_envs, -1)
        return stretched.clip(self.own.low.ravel(), self.own.high.ravel())


class Renumbered(VectorActionWrapper):
    """Takes discrete actions that are counted from the start of `space`."""

    def __init__(self, envs: VectorEnv, space: Any) -> None:
        super().__init__(envs)
        self.shift = choices(envs.single_action_space)[1] - choices(space)[1]

    def actions(self, actions: Any) -> np.ndarray:
        return actions.reshape(self.num_envs, -1) + self.shift


def as_in_run(envs: VectorEnv, folder: str) -> VectorEnv:
    """`envs`, taking the actions of this run's policy. Actions of another size are left for evaluation to refuse."""
    if not (spaces := run_spaces.of_run(folder)):
        return envs
    space = run_spaces.action_space(spaces)
    own: Any = envs.single_action_space
    is_box = isinstance(space, gym.spaces.Box)
    if is_box != isinstance(own, gym.spaces.Box) or np.prod(space.shape) != np.prod(own.shape):
        return envs
    if is_box:
        is_same = np.array_equal(np.ravel([space.low, space.high]), np.ravel([own.low, own.high]))
        return envs if is_same else Stretched(envs, space)
    return envs if np.array_equal(choices(space)[1], choices(own)[1]) else Renumbered(envs, space)
