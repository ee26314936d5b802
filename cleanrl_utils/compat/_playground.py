"""Released names of ppo_playground.py and sac_playground.py."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.compat import _playground_envs, _playground_ppo, _playground_sac
from cleanrl_utils.compat._adam import PlaygroundAdam
from cleanrl_utils.compat._binding import bind
from cleanrl_utils.compat._playground_task import Variant, episode_limits


def random_state(device: torch.device) -> dict[str, Tensor]:
    return {device.type: torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()}


def restore_random_state(saved: dict[str, np.ndarray], device: torch.device) -> None:
    if device.type in saved:
        (torch.cuda if device.type == "cuda" else torch).set_rng_state(torch.from_numpy(saved[device.type]))


def adapters(script: Any) -> dict[str, Any]:
    names = _playground_envs.shared(script)
    names |= bind(script, _playground_envs.Envs, Variant, episode_limits, random_state, restore_random_state)
    own = _playground_ppo if hasattr(script.Args, "recipe") else _playground_sac
    return names | {"Adam": PlaygroundAdam} | own.adapters(script)
