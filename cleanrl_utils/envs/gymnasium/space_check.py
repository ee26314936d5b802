"""Whether an env's spaces suit the script that it was given to."""

from typing import Any

import gymnasium as gym

from cleanrl_utils.envs import Takes
from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.envs.gymnasium import parts
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage.run_spaces import image_layout, short_name


def _is_raw_screen(env_id: str, observations: Any) -> bool:
    """Whether it is one of ALE's games, seen a whole frame at a time."""
    entry_point = getattr(gym.registry.get(env_id.rpartition(":")[2]), "entry_point", "")
    shape: Any = observations.shape or ()
    return str(entry_point).startswith("ale_py.") and shape[1:] in ((160,), (160, 3)) and shape[0] >= 210


def check(task: Any, settings: Settings, training: bool, takes: Takes) -> None:
    observations, actions = task.observation_space, task.action_space
    other = task_kinds.for_spaces(observations, actions)
    kinds = " or ".join(kind.__name__ for kind in takes.actions)
    require(
        isinstance(actions, takes.actions), f"--env-id {settings.env_id} has actions {actions}; use a {kinds}{other}"
    )
    is_image = image_layout(observations) is not None
    require(
        is_image or not takes.images, f"--env-id {settings.env_id} observes {observations}, not a uint8 image{other}"
    )
    if training and not settings.resume and _is_raw_screen(settings.env_id, observations):
        game = task_kinds.envpools_game(settings.env_id)
        remedy = f"give ppo_atari_envpool.py or pqn.py --env-id {game}, which has the standard preprocessing"
        raise UserError(f"--env-id {settings.env_id} shows one raw frame, and so no motion; {remedy}")
    flattens = not takes.image_parts and not (is_image and takes.images is not False)
    for keys, part in parts.pictures(observations, side=16) if training and flattens and not settings.resume else ():
        what = f"--env-id {settings.env_id}: {short_name(keys)} is an image of shape {part.shape}"
        remedy = "use ppo_pixels.py. If it is no image, flatten it with a wrapper in a copy's make_env"
        require(gym.spaces.flatdim(part) < 1024, f"{what}, and this script would give it no convolutions; {remedy}")
