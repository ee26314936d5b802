"""MuJoCo Warp. On a GPU all substeps of all envs are one CUDA graph on torch's stream, and the host never waits."""

import mujoco
import numpy as np
import torch
import warp as wp
from mujoco.mjx.third_party import mujoco_warp
from torch import Tensor

from cleanrl_utils.envs.mjcf.physics import Fields, Stepped

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # or it prints a line for each of a hundred kernels

_Full = mujoco_warp.OverflowType
_NO_ROOM = _Full.NEFC | _Full.NJMAX_NNZ | _Full.BROADPHASE | _Full.NARROWPHASE | _Full.CCD | _Full.HFIELD
_FAILED = int(
    _NO_ROOM | _Full.BADQACC
)  # a step that lost a contact is no more to be learnt from than one that diverged
_ON_A_PLANE = {int(mujoco.mjtGeom.mjGEOM_SPHERE): 1, int(mujoco.mjtGeom.mjGEOM_CAPSULE): 2}  # contacts; others have 4


def _room(model: mujoco.MjModel) -> dict[str, int]:
    """For all colliding geoms to lie on the floor at once, with every joint at a limit."""
    own = (model.geom_bodyid > 0) & ((model.geom_contype > 0) | (model.geom_conaffinity > 0))
    own[model.pair_geom1] = own[model.pair_geom2] = True
    kinds = model.geom_type[own & (model.geom_bodyid > 0)].tolist()
    contacts = sum(4 if model.nhfield else _ON_A_PLANE.get(kind, 4) for kind in kinds)
    rows = 2 * (max([3, *model.geom_condim[own], *model.pair_dim]) - 1)
    others = np.count_nonzero(model.dof_frictionloss) + model.jnt_limited.sum() + 6 * model.neq + 2 * model.ntendon
    return {"nconmax": contacts, "njmax": int(rows * contacts + others)}


class WarpPhysics:
    def __init__(self, model: mujoco.MjModel, count: int, substeps: int, varied: Fields, device: torch.device) -> None:
        wp.init()
        self.substeps = substeps
        self.device = wp.device_from_torch(device)
        self.graph = None
        with wp.ScopedDevice(self.device):
            derived = ("body_subtreemass", "body_invweight0", "dof_invweight0") if "body_mass" in varied else ()
            self.model = mujoco_warp.put_model(model, dict.fromkeys([*varied, *derived], count))
            self.model.opt.warn_overflow = 0
            self.data = mujoco_warp.make_data(model, count, **_room(model))
            for name, values in varied.items():
                getattr(self.model, name).assign(np.ascontiguousarray(values, np.float32))
            if derived:
                mujoco_warp.set_const(self.model, self.data)
            if self.device.is_cuda:
                self.launch()  # compiles the kernels, which cannot be done during a capture
                with wp.ScopedCapture(force_module_load=False) as capture:
                    self.launch()
                self.graph = capture.graph
                wp.synchronize_device()
                self.stream = wp.stream_from_torch(torch.cuda.current_stream(device))
        self.inputs = [wp.to_torch(getattr(self.data, name)) for name in ("qpos", "qvel", "qacc_warmstart", "ctrl")]
        self.sensordata = wp.to_torch(self.data.sensordata)
        self.flags = wp.to_torch(self.data.overflow)

    def launch(self) -> None:
        self.data.overflow.zero_()
        for _ in range(self.substeps):
            mujoco_warp.step(self.model, self.data)

    def step(self, qpos: Tensor, qvel: Tensor, warmstart: Tensor, ctrl: Tensor) -> Stepped:
        for field, values in zip(self.inputs, (qpos, qvel, warmstart, ctrl), strict=True):
            field.copy_(values)
        if self.graph is not None:
            wp.capture_launch(self.graph, self.stream)
        else:
            with wp.ScopedDevice(self.device):
                self.launch()
        qpos, qvel, warmstart, _ = self.inputs
        failed = (self.flags & _FAILED).bool()
        return Stepped(qpos.masked_fill(failed[:, None], np.nan), qvel, warmstart, self.sensordata)
