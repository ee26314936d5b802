"""What a policy.onnx says of its robot, so that a controller needs no other file."""

import math
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from cleanrl_utils.envs.mjcf.servos import Servos


def describe(model: mujoco.MjModel, qpos: np.ndarray, joints: Sequence[int], servos: Servos) -> dict[str, Any]:
    """In radians, metres and seconds. `qpos` is home, and `servos` are those of `joints`. A missing limit is None."""
    angles = qpos[model.jnt_qposadr]
    is_scalar = np.isin(model.jnt_type, [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)])
    passive = [joint for joint in np.flatnonzero(is_scalar) if joint not in joints]
    base = model.jnt_qposadr[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)][0]
    return {
        "joint_names": [model.joint(joint).name for joint in joints],
        "home": angles[list(joints)].tolist(),
        "kp": servos.kp.tolist(),
        "kd": servos.kd.tolist(),
        "torque_limits": _finite(servos.limit),
        "target_limits": [_finite(servos.low), _finite(servos.high)],
        "passive_home": {model.joint(joint).name: float(angles[joint]) for joint in passive},
        "base_home": qpos[base : base + 7].tolist(),
    }


def _finite(values: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
