"""What is simulated: the whole robot as its file has it, and a light one that steps several times as fast."""

from collections.abc import Sequence

import mujoco
import numpy as np

from cleanrl_utils.envs.mjcf.anatomy import Anatomy
from cleanrl_utils.envs.mjcf.files import FLOOR
from cleanrl_utils.envs.mjcf.servos import Servos

_HEAVY = 0.2  # a held joint that carries this share of the robot's mass sways too much to be welded
_SITE = mujoco.mjtObj.mjOBJ_SITE
_OF_FEET = mujoco.mjtSensor.mjSENS_FRAMEPOS, mujoco.mjtSensor.mjSENS_FRAMEZAXIS, mujoco.mjtSensor.mjSENS_FRAMELINVEL


def equip(spec: mujoco.MjSpec, anatomy: Anatomy, servos: Servos, driven: Sequence[int]) -> None:
    """Servos in place of the actuators, the driven ones first. Sensors for the feet, and then for those servos."""
    model, data = anatomy.model, anatomy.data
    for element in (*spec.keys, *spec.actuators):
        spec.delete(element)
    blank = spec.add_default("of the task", None)  # the file's defaults must not reach the servos
    for joint in [*driven, *(joint for joint in anatomy.actuated if joint not in driven)]:
        i, name = anatomy.actuated.index(joint), model.joint(joint).name
        servo = spec.add_actuator(blank, name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        servo.set_to_position(servos.kp[i], servos.kd[i] - model.dof_damping[model.jnt_dofadr[joint]])
        servo.gear = 1, 0, 0, 0, 0, 0
        servo.ctrllimited = False
        servo.forcelimited = bool(np.isfinite(servos.limit[i]))
        servo.forcerange = np.nan_to_num(servos.limit[i], posinf=0) * np.array([-1, 1])
    for i, foot in enumerate(anatomy.feet):
        offset = data.geom_xpos[foot.geoms].mean(0) - data.xpos[foot.body]
        site = spec.body(model.body(foot.body).name).add_site(name=f"sole {i}", group=5)
        site.pos = offset @ data.xmat[foot.body].reshape(3, 3)
        site.quat = _inverse(data.xquat[foot.body])  # so its z axis points up at home
    for kind in _OF_FEET:
        for i in range(len(anatomy.feet)):
            spec.add_sensor(type=kind, objtype=_SITE, objname=f"sole {i}")
    for name in anatomy.names(driven):
        spec.add_sensor(type=mujoco.mjtSensor.mjSENS_ACTUATORFRC, objtype=mujoco.mjtObj.mjOBJ_ACTUATOR, objname=name)


def add_camera(spec: mujoco.MjSpec, anatomy: Anatomy) -> None:
    """One that follows the robot from its front right, with a light."""
    if camera := spec.camera("track"):
        camera.name = "the file's track"
    size = max(anatomy.height, 2 * max(np.linalg.norm(foot.place[:2]) for foot in anatomy.feet))
    base = spec.body(anatomy.model.body(anatomy.base).name)
    camera = base.add_camera(name="track", mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM)
    camera.pos = size * np.array([1.6, -2.2, 0.6])
    camera.alt.type = mujoco.mjtOrientation.mjORIENTATION_XYAXES
    camera.alt.xyaxes = 2.2, 1.6, 0, -0.14, 0.19, 1
    if not spec.lights:
        base.add_light(mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM, pos=[0, 0, 6 * size])


def lighten(spec: mujoco.MjSpec, anatomy: Anatomy, driven: Sequence[int]) -> None:
    """Only the soles collide, and only with the floor. Light limbs that are held at home are welded there."""
    model = anatomy.model
    soles = {model.geom(geom).name for foot in anatomy.feet for geom in foot.geoms}
    for pair in spec.pairs:
        if {pair.geomname1, pair.geomname2} in [{sole, FLOOR} for sole in soles]:
            pair.condim = 3
        else:
            spec.delete(pair)
    for geom in spec.geoms:
        geom.contype = int(geom.name in soles)
        geom.conaffinity = int(geom.name == FLOOR)
        geom.condim = 3
    for element in (*spec.excludes, *spec.cameras, *spec.lights):
        spec.delete(element)
    coupled = {name for x in spec.equalities for name in (x.name1, x.name2)}
    coupled |= set(anatomy.names(model.wrap_objid[model.wrap_type == mujoco.mjtWrap.mjWRAP_JOINT]))
    held = {joint for joint in anatomy.actuated if joint not in driven and model.joint(joint).name not in coupled}
    for body in sorted({model.jnt_bodyid[joint] for joint in held}):
        joints = np.flatnonzero(model.jnt_bodyid == body).tolist()
        if held.issuperset(joints) and model.body_subtreemass[body] < _HEAVY * model.body_subtreemass[anatomy.base]:
            _weld(spec, anatomy, body, anatomy.names(joints))
    option = spec.option
    option.solver = mujoco.mjtSolver.mjSOL_NEWTON
    option.cone = mujoco.mjtCone.mjCONE_PYRAMIDAL
    option.iterations = 50  # it mostly needs three, but a step that is cut short can throw the robot into the air
    option.ls_iterations = 20
    option.noslip_iterations = 0
    option.tolerance = 1e-5
    option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
    spec.discard_visual()
    spec.fuse_static()


def allow_long_steps(model: mujoco.MjModel) -> None:
    """Implicit damping adds step x damping to the inertia. As armature, the contact solver sees that too.

    MuJoCo's implicitfast adds it only after the solver, so a heavily damped leg slides over the floor.
    Its discrete integrator is right as well, and takes about a third longer.
    """
    if model.tendon_damping.any():
        model.opt.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
        return
    damping = model.dof_damping.copy()
    damping[model.jnt_dofadr[model.actuator_trnid[:, 0]]] -= model.actuator_biasprm[:, 2]
    model.dof_armature += model.opt.timestep * damping
    model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    mujoco.mj_setConst(model, mujoco.MjData(model))


def _inverse(quaternion: np.ndarray) -> np.ndarray:
    return quaternion * np.array([1, -1, -1, -1])


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    result = np.zeros(4)
    mujoco.mju_mulQuat(result, first, second)
    return result


def _rotated(vector: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    result = np.zeros(3)
    mujoco.mju_rotVecQuat(result, vector, quaternion)
    return result


def _weld(spec: mujoco.MjSpec, anatomy: Anatomy, index: int, joints: list[str]) -> None:
    """Move the body as its joints do at home, and take them away. The file may place it within a frame."""
    model, data = anatomy.model, anatomy.data
    parent = model.body_parentid[index]
    unbent_position = data.xpos[parent] + _rotated(model.body_pos[index], data.xquat[parent])
    to_unbent = _inverse(_product(data.xquat[parent], model.body_quat[index]))
    body = spec.body(model.body(index).name)
    own = body.quat / np.linalg.norm(body.quat)
    if body.alt.type != mujoco.mjtOrientation.mjORIENTATION_QUAT:
        own = np.array(spec.resolve_orientation(body.compiler.degree, body.compiler.eulerseq, body.alt))
    body.pos = body.pos + _rotated(data.xpos[index] - unbent_position, _product(own, to_unbent))
    body.quat = _product(own, _product(to_unbent, data.xquat[index]))
    body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    for name in joints:
        spec.delete(spec.actuator(name))
        spec.delete(spec.joint(name))


def roughen(spec: mujoco.MjSpec, tile: np.ndarray, cell: float) -> None:
    """Make the floor of 2 x 2 copies of a square `tile` of heights [y, x], which are `cell` metres apart."""
    heights = np.pad(np.tile(tile, (2, 2)), (0, 1), mode="wrap")
    radius = len(tile) * cell
    field = spec.add_hfield(name=FLOOR, nrow=len(heights), ncol=len(heights), size=[radius, radius, tile.max(), cell])
    field.userdata = heights.ravel()
    floor = spec.geom(FLOOR)
    floor.type = mujoco.mjtGeom.mjGEOM_HFIELD
    floor.hfieldname = FLOOR
