"""C MuJoCo, on all cores of a CPU. Its results do not depend on their number."""

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch, SimulationError
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.envs.mjcf.physics import Fields, Stepped

_DIVERGED = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]


class BatchPhysics:
    def __init__(self, model: mujoco.MjModel, count: int, substeps: int, varied: Fields) -> None:
        self.substeps = substeps
        self.batch = Batch(model, count, machine.cores())
        for name, values in varied.items():
            self.batch.expand(name)[:] = values
        if "body_mass" in varied:
            self.batch.set_const()
        self.inputs = [self.batch.bind(name) for name in ("qpos", "qvel", "qacc_warmstart", "ctrl")]
        self.outputs = [*self.inputs[:3], self.batch.bind("sensordata")]

    def step(self, qpos: Tensor, qvel: Tensor, warmstart: Tensor, ctrl: Tensor) -> Stepped:
        for field, values in zip(self.inputs, (qpos, qvel, warmstart, ctrl), strict=True):
            field[:] = values.cpu().numpy()
        try:
            self.batch.step(nstep=self.substeps)
        except SimulationError as error:
            self.outputs[0][error.ids] = np.nan
        if self.batch.warning.any():
            self.outputs[0][self.batch.warning[:, _DIVERGED, 1].any(1)] = np.nan  # MuJoCo has reset these by itself
            self.batch.warning[:] = 0
        return Stepped(*(torch.from_numpy(field.astype(np.float32)).to(qpos.device) for field in self.outputs))
