"""Whether an env's spaces suit the script that it was given to."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs import Takes, finite_bounds
from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage.run_spaces import image_layout


def _leaves(space: gym.Space) -> list[Any]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space
        return [leaf for part in parts for leaf in _leaves(part)]
    return [space]


def check(task: Any, settings: Settings, training: bool, takes: Takes) -> None:
    observations, actions = task.observation_space, task.action_space
    other = task_kinds.for_spaces(observations, actions)
    kinds = " or ".join(kind.__name__ for kind in takes.actions)
    require(
        isinstance(actions, takes.actions), f"--env-id {settings.env_id} has actions {actions}; use a {kinds}{other}"
    )
    require(observations.is_np_flattenable, f"--env-id {settings.env_id} must observe a Box or a Dict of them")
    is_image = image_layout(observations) is not None
    require(
        is_image or not takes.images, f"--env-id {settings.env_id} observes {observations}, not a uint8 image{other}"
    )
    for leaf in _leaves(observations) if training and not (is_image and takes.images is not False) else ():
        is_table = isinstance(leaf, gym.spaces.Box) and len(leaf.shape) > 1
        if is_table and (leaf.dtype == np.uint8 or leaf.low.size >= 1024):
            what = f"an observation of shape {leaf.shape} looks like an image, and is flattened into an MLP"
            better = other if is_image and isinstance(actions, gym.spaces.Discrete) else ""
            print(f"warning: {what}, which seldom learns from pixels{better}.", file=sys.stderr)
    if training and not settings.rescale_actions:
        low, high = finite_bounds(actions, 1)
        radius = (high - low) / 2
        if (abs(high + low) / 2 > 1).any() or (radius > 5).any() or (radius < 0.2).any():
            bounds = f"{low.round(3).tolist()} to {high.round(3).tolist()}"
            what = f"the actions' bounds, {bounds}, are far from the policy's start near ±1"
            print(f"warning: {what}; it may not learn without --rescale-actions.", file=sys.stderr)
