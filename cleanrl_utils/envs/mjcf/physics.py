"""What an engine gives: many copies of one model, each with its own masses, gains and friction."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

Fields = dict[str, np.ndarray]  # [env, ...], by their names in MjModel


class Stepped(NamedTuple):
    """[env, ...] in float32. A simulation that failed has a NaN in `qpos`. The next step may overwrite these."""

    qpos: Tensor
    qvel: Tensor
    warmstart: Tensor
    sensordata: Tensor  # as MuJoCo leaves it: one substep behind


class Physics(Protocol):
    def step(self, qpos: Tensor, qvel: Tensor, warmstart: Tensor, ctrl: Tensor) -> Stepped:
        """A control step. It depends on nothing else, so an engine has no state to reset or save."""
