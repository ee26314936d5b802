"""A PD servo for each actuated joint, whether the file has a position actuator there or a torque motor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from cleanrl_utils.envs.mjcf.anatomy import Anatomy, corrected
from cleanrl_utils.errors import require

_LAG = 0.04  # kd / kp in seconds, for gains that the file does not give
_WEAKEST = 0.03  # of the `load`, per radian; a leg with a softer servo than this cannot stand


class Servos(NamedTuple):
    """Torque = kp (target - angle) - kd speed, within the limit. An entry for each of `Anatomy.actuated`."""

    kp: np.ndarray
    kd: np.ndarray  # with the joint's own damping
    limit: np.ndarray  # infinite if there is none
    low: np.ndarray  # of the targets that the file's position actuator takes
    high: np.ndarray
    inferred: np.ndarray  # whether the gains are by our rule


def load(anatomy: Anatomy) -> float:
    """A scale for a leg's torques: the weight on each of half the feet, times the robot's height."""
    return float(9.81 * anatomy.model.body_subtreemass[anatomy.base] * anatomy.height / (len(anatomy.feet) / 2))


def _own(model: mujoco.MjModel, joint: int) -> tuple[float, ...]:
    """(kp, kd, limit, low, high) at the joint, as the file has them. A torque motor has a kp of 0."""
    on_joint = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT) & (model.actuator_trnid[:, 0] == joint)
    actuator = model.actuator(int(np.flatnonzero(on_joint)[0]))
    gear, gain = actuator.gear[0], actuator.gainprm[0]
    is_plain = actuator.gaintype == mujoco.mjtGain.mjGAIN_FIXED
    has_bias = actuator.biastype != mujoco.mjtBias.mjBIAS_NONE
    controls = actuator.ctrlrange if actuator.ctrllimited else np.array([-np.inf, np.inf])
    limits = [np.inf]
    if actuator.forcelimited:
        limits.append(abs(gear * actuator.forcerange).max())
    if model.jnt_actfrclimited[joint]:
        limits.append(abs(model.jnt_actfrcrange[joint]).max())
    if is_plain and not has_bias:
        limits.append(abs(gear * gain * controls).max())
    damping = model.dof_damping[model.jnt_dofadr[joint]]
    if is_plain and has_bias and gain == -actuator.biasprm[1] > 0:
        return gear**2 * gain, damping - gear**2 * actuator.biasprm[2], min(limits), *sorted(controls / gear)
    return 0, damping, min(limits), -np.inf, np.inf


def of_file(model: mujoco.MjModel, joints: Sequence[int]) -> Servos:
    """As they are, with nothing inferred."""
    kp, kd, limit, low, high = np.array([_own(model, joint) for joint in joints]).T
    return Servos(kp, kd, limit, low, high, np.zeros(len(joints), bool))


def read(anatomy: Anatomy, given_kp: Mapping[str, Any], given_kd: Mapping[str, Any]) -> Servos:
    """The file's gains where it has them and they can bear the robot. Elsewhere, a radian gives the full torque."""
    model, joints = anatomy.model, anatomy.actuated
    names = anatomy.names(joints)
    kp, kd, limit, low, high, _ = of_file(model, joints)
    in_leg = np.isin(joints, anatomy.legs)
    too_weak = (in_leg & (kp > 0) & (kp < _WEAKEST * load(anatomy))).any()
    inferred = (kp == 0) | (in_leg & too_weak)
    by_rule = np.where(np.isfinite(limit), limit.clip(max=2 * load(anatomy)), 0)
    kp = corrected(np.where(inferred, np.maximum(kp, by_rule), kp), names, given_kp, "--kp")
    kd = corrected(np.where(inferred, np.maximum(kd, _LAG * kp), kd), names, given_kd, "--kd")
    for name, stiffness, damping, own in zip(names, kp, kd, model.dof_damping[model.jnt_dofadr[joints]], strict=True):
        require(stiffness > 0, f"{name} has no gain above 0, nor a torque limit to take one from; give --kp all=NUMBER")
        require(damping >= own, f"--kd includes the joint's own damping, so for {name} it must be at least {own:g}")
    return Servos(kp, kd, limit, np.where(inferred, -np.inf, low), np.where(inferred, np.inf, high), inferred)
