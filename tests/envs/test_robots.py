"""What is read from an MJCF file, the scenes that are built from it, and the two engines that step them."""

import copy
import math

import mujoco
import numpy as np
import pytest
import torch
from scripts import ROBOTS

from cleanrl_utils.envs.mjcf import files
from cleanrl_utils.envs.mjcf.on_batch import BatchPhysics
from cleanrl_utils.envs.robot_vector import model_fields
from cleanrl_utils.envs.robots import Blueprint, Corrections, Variation
from cleanrl_utils.errors import UserError

CPU = torch.device("cpu")
STANDING = {"six": {"home": {"all": 0}}}


def read(name, **given):
    return Blueprint(ROBOTS / f"{name}.xml", Corrections(**STANDING.get(name, {}) | given))


def edited(name, folder, *pairs, **given):
    text = (ROBOTS / f"{name}.xml").read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    (folder / "robot.xml").write_text(text)
    return Blueprint(folder / "robot.xml", Corrections(**given))


def posed(scene, offsets=0.0):
    data = mujoco.MjData(scene.model)
    data.qpos = scene.robot.qpos
    data.qpos[scene.robot.in_qpos] += offsets
    mujoco.mj_forward(scene.model, data)
    return data


def feet_of(scene, offsets=0.0):
    return scene.robot.readings(torch.tensor(posed(scene, offsets).sensordata)[None])[0]


def stepped(physics, robot, count, steps, ctrl=None):
    qpos, qvel = robot.qpos.repeat(count, 1), robot.qvel.repeat(count, 1)
    warmstart = torch.zeros_like(qvel)
    for _ in range(steps):
        result = physics.step(qpos, qvel, warmstart, robot.ctrl.repeat(count, 1) if ctrl is None else ctrl)
        qpos, qvel, warmstart = (x.clone() for x in result[:3])
    return result


@pytest.mark.parametrize(
    ("name", "height", "phases"),
    [
        ("two", 0.05 + 0.5 * math.cos(0.4) + 0.03, {"left_foot": 0, "right_foot": 0.5}),
        ("four", 0.4 * math.cos(0.8) + 0.02, {"fl_shin": 0, "fr_shin": 0.5, "hl_shin": 0.5, "hr_shin": 0}),
        ("six", 0.15, {"l0_shin": 0, "l1_shin": 0.5, "l2_shin": 0, "r0_shin": 0.5, "r1_shin": 0, "r2_shin": 0.5}),
    ],
)
def test_the_height_feet_and_gait(name, height, phases):
    robot = read(name)
    assert robot.anatomy.height == pytest.approx(height)
    assert dict(zip(robot.feet, robot.phases, strict=True)) == phases
    assert [len(foot.geoms) for foot in robot.anatomy.feet] == [1] * len(phases)


@pytest.mark.parametrize("name", ["two", "four", "six"])
def test_a_mirrored_pose_has_mirrored_feet(name):
    robot = read(name)
    scene = robot.scene(CPU, 2)
    offsets = np.random.default_rng(0).uniform(-0.3, 0.3, len(robot.joints))
    plain, mirrored = (feet_of(scene, x).position[0].numpy() for x in (offsets, offsets @ robot.mirror))
    swapped = robot.anatomy.mirror(robot.driven).feet @ plain
    np.testing.assert_allclose(mirrored, swapped * [1, -1, 1], atol=1e-6)


def test_a_lopsided_robot_or_gait_has_no_mirror(tmp_path):
    lopsided = edited("four", tmp_path, ('pos="0.2 0.1 0"', 'pos="0.25 0.1 0"'))
    assert lopsided.mirror is None
    assert "not symmetric" in lopsided.summary()
    assert "half a cycle" in read("four", phases={"all": 0}).summary()
    assert read("four", phases={"l_": 0, "r_": 0.5}).mirror is not None


def test_the_legs_are_driven_and_an_arm_only_on_request():
    assert read("two").joints[:5] == ["left_turn", "left_spread", "left_hip", "left_knee", "left_ankle"]
    assert read("two").pose_weights.tolist() == [5, 1, 0.01, 0.01, 5] * 2
    assert "held at home: shoulder" in read("two").summary()
    assert read("two", drive="shoulder").joints == ["shoulder", *read("two").joints]


def test_the_home_pose_has_bent_knees_unless_another_is_named():
    assert read("two").home[3] == 0.8
    assert read("two", keyframe="straight").home[3] == 0
    assert read("two", home={"left_knee": 0.81}).home[[3, 8]].tolist() == [0.81, -0.8]


def test_gains_are_the_files_or_give_the_full_torque_in_a_radian():
    servos, motors = read("two").deployment(), read("four", kp={"fr_": 7}).deployment()
    assert [servos[key][0] for key in ("kp", "kd", "torque_limits")] == [60, 2.5, 40]
    assert motors["kp"][:6] == [20, 20, pytest.approx(29.3, abs=0.05), 7, 7, 7]  # at most 2 x 49 N x 0.299 m
    assert motors["kd"][:2] == [0.8, 0.8]
    assert motors["torque_limits"][:3] == [20, 20, 30]


def test_servos_too_weak_to_stand_on_are_replaced(tmp_path):
    robot = edited("two", tmp_path, ('kp="60"', 'kp="1"'))
    assert robot.deployment()["kp"] == [40] * 10 + [1]
    assert "too weak" in robot.summary()


@pytest.mark.parametrize("substeps", [2, None])
def test_a_servo_gives_its_gains_torque_whatever_the_files_actuator(substeps):
    scene = read("four").scene(CPU, substeps)
    data = posed(scene)
    data.ctrl = scene.robot.ctrl.numpy() + np.array([0.1, -0.2, 5] + [0] * 9)
    mujoco.mj_forward(scene.model, data)
    assert data.qfrc_actuator[6:10] == pytest.approx([2, -4, 30, 0], abs=1e-5)
    assert data.sensordata[-12:-8] == pytest.approx([2, -4, 30, 0], abs=1e-5)


def test_the_light_model_has_the_whole_ones_mass_and_feet():
    light, whole = (read("two").scene(CPU, substeps) for substeps in (2, None))
    assert (light.model.nv, whole.model.nv) == (17, 18)  # the arm is welded, and the tail still swings
    assert (light.model.ngeom, whole.model.ngeom) == (3, 10)  # both have lost the step
    assert (light.model.opt.timestep, whole.model.opt.timestep, whole.substeps) == (0.01, 0.004, 5)
    assert posed(light).subtree_com[0] == pytest.approx(posed(whole).subtree_com[0], abs=1e-7)
    torch.testing.assert_close(feet_of(light), feet_of(whole))
    assert feet_of(light).up[0].flatten().tolist() == pytest.approx([0, 0, 1] * 2, abs=1e-6)


def test_heavily_damped_legs_do_not_slide_in_the_light_model():
    def sways(scene):
        target = scene.robot.ctrl + torch.tensor([0, 0.2, 0] * 4)
        physics = BatchPhysics(scene.model, 1, scene.substeps, {})
        return float(stepped(physics, scene.robot, 1, 15, target[None]).qpos[0, 0])

    robot = read("four", kp={"all": 200}, kd={"all": 16})
    exact = robot.scene(CPU, 200)
    sliding = robot.scene(CPU, 200)._replace(substeps=2)
    sliding.model.opt.timestep = 0.01
    sliding.model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    assert sways(robot.scene(CPU, 2)) == pytest.approx(sways(exact), rel=0.1)
    assert sways(sliding) != pytest.approx(sways(exact), rel=0.3)


def test_a_heavy_held_part_is_not_welded(tmp_path):
    robot = edited("two", tmp_path, ('size="0.015" mass="0.3"', 'size="0.015" mass="5"'))
    assert robot.scene(CPU, 2).model.nv == 18


def test_the_task_knows_the_height_of_uneven_ground():
    scene = read("four").scene(CPU, 2, bumps=0.1)
    data = posed(scene)
    far = torch.tensor(np.random.default_rng(0).uniform(-50, 50, (40, 3)) * [1, 1, 0] + [0, 0, 1]).float()
    near = scene.robot.on_the_map(far).double().numpy()
    rays = [mujoco.mj_rayHfield(scene.model, data, 0, point, np.array([0, 0, -1.0])) for point in near]
    assert scene.robot.above_ground(far).tolist() == pytest.approx(rays, abs=1e-4)
    assert np.ptp(rays) > 0.015


def test_the_packed_file_is_the_same_robot(tmp_path):
    (tmp_path / "robot.mjz").write_bytes(read("two").packed)
    again = Blueprint(tmp_path / "robot.mjz", Corrections())
    assert again.deployment() == read("two").deployment()


@pytest.mark.parametrize(
    ("name", "pairs", "given", "message"),
    [
        ("six", [], {}, "no keyframe; .* --home"),
        ("six", [("<freejoint/>", "")], {}, "one free joint"),
        ("six", [('size="0.01"', 'contype="0" conaffinity="0" size="0.01"')], {}, "no geom that can touch"),
        ("six", [("</mujoco>", "")], {}, "MuJoCo cannot read"),
        ("six", [('pos="0 0 0.3"', 'euler="0 90 0"')], {"home": {"all": 0}}, "z axis must point up"),
        ("six", [], {"home": {"all": 0, "lift": -1.5}}, "stands on 0; .* --feet"),
        ("four", [('<motor ctrlrange="-1 1"/>', "")], {}, "give --kp"),
        ("four", [], {"keyframe": "sit"}, "--keyframe sit is not in the file, which has home"),
        ("four", [], {"home": {"knee": 0}}, "fl_knee is outside its range"),
        ("four", [], {"kp": {"elbow": 3}}, "--kp: no name contains 'elbow'"),
        ("four", [], {"kd": {"all": "soft"}}, "--kd all=soft must be a finite number"),
        ("four", [], {"kd": {"all": 0}}, "at least 0.1"),
        ("four", [], {"action_scale": {"all": 0}}, "--action-scale must be above 0"),
        ("four", [], {"feet": "paw"}, "--feet: no name contains"),
    ],
)
def test_what_cannot_be_inferred_is_asked_for(name, pairs, given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        edited(name, tmp_path, *pairs, **given)


def feet_after(scene, change):
    data = posed(scene)
    data.qpos[scene.robot.in_qpos] += change.numpy()
    mujoco.mj_forward(scene.model, data)
    return scene.robot.readings(torch.tensor(data.sensordata[None]).float())[0]


def test_a_lifted_foot_rises_by_the_step_height_and_stays_level():
    scene = read("two").scene(CPU, 2)
    feet = feet_after(scene, scene.robot.lifting[0])
    rises = torch.tensor([[0, 0, scene.robot.step_height], [0, 0, 0]])
    torch.testing.assert_close(feet.position[0] - scene.robot.feet, rises, atol=0.002, rtol=0)
    assert feet.up[0, 0, 2] > 0.999


def test_turned_feet_go_anticlockwise_about_the_base():
    scene = read("four").scene(CPU, 2)
    feet = feet_after(scene, 0.05 * scene.robot.turning.sum(0))
    x, y, z = scene.robot.feet.T
    torch.testing.assert_close(feet.position[0], torch.stack([x - 0.05 * y, y + 0.05 * x, z], 1), atol=0.001, rtol=0)


def test_feet_that_are_off_the_floor_at_home_can_be_named():
    raised = {"home": {"fl_knee": -2.2}}
    assert len(read("four", **raised).feet) == 3
    assert len(read("four", feet="shin", **raised).feet) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "feet", "driven", "light_nv"),
    [
        ("unitree_go1/scene.xml", 4, 12, 18),
        ("unitree_go1/go1.xml", 4, 12, 18),
        ("unitree_g1/scene_mjx.xml", 2, 12, 21),
        ("unitree_g1/scene.xml", 2, 12, 21),
        ("unitree_h1/scene.xml", 2, 10, 17),
        ("berkeley_humanoid/scene.xml", 2, 12, 18),
        ("boston_dynamics_spot/scene_arm.xml", 4, 12, 18),
        ("google_barkour_vb/scene.xml", 4, 12, 18),
        ("booster_t1/scene.xml", 2, 13, 19),  # its waist lies between the base and the legs
        ("apptronik_apollo/scene.xml", 2, 12, 21),
    ],
)
def test_menageries_files_are_taken_as_they_come(file, feet, driven, light_nv):
    robot = Blueprint(files.require_found(file), Corrections())
    light, whole = robot.scene(CPU, 2), robot.scene(CPU, None)
    assert (len(robot.feet), len(robot.joints), light.model.nv) == (feet, driven, light_nv)
    assert robot.mirror is not None
    assert posed(light).subtree_com[0] == pytest.approx(posed(whole).subtree_com[0], abs=1e-6)
    for scene in (light, whole):
        result = stepped(BatchPhysics(scene.model, 1, scene.substeps, {}), scene.robot, 1, 10)
        assert result.qpos[0, 2] == pytest.approx(robot.anatomy.height, rel=0.15)


VARIATION = Variation(
    friction=torch.tensor([0.1, 1.0]),
    masses=torch.tensor([[1.0], [1.5]]).expand(2, 10),
    payload=torch.tensor([0.0, 0.1]),
    centre=torch.tensor([[0, 0, 0], [0.03, 0, 0]]),
    kp=torch.tensor([[1.0], [2.0]]).expand(2, 12),
    kd=torch.tensor([[1.0], [3.0]]).expand(2, 12),
)


def test_each_env_steps_as_plain_mujoco_does_with_its_own_model():
    scene = read("four").scene(CPU, 2)
    model = copy.copy(scene.model)
    model.geom_friction[:, 0] = 1
    model.body_mass *= 1.5
    model.body_inertia *= 1.5
    model.body_mass[1] += 1  # a tenth of 10 kg
    model.body_ipos[1, 0] += 0.03
    model.actuator_gainprm *= 2
    model.actuator_biasprm[:, 1:3] *= [2, 3]
    model.dof_damping *= 3
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data = posed(scene._replace(model=model))
    data.ctrl = scene.robot.ctrl
    mujoco.mj_step(model, data, 20)
    result = stepped(BatchPhysics(scene.model, 2, 2, model_fields(scene.model, VARIATION)), scene.robot, 2, 10)
    assert result.qpos[1].tolist() == pytest.approx(data.qpos, abs=1e-3)
    assert result.qpos[0].tolist() != pytest.approx(data.qpos, abs=1e-2)


def test_a_simulation_that_diverges_is_marked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for MuJoCo's log
    model, substeps, robot = read("four").scene(CPU, 2)
    ctrl = robot.ctrl * torch.tensor([[1], [math.nan]])
    assert stepped(BatchPhysics(model, 2, substeps, {}), robot, 2, 1, ctrl).qpos.isnan().any(1).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("bumps", [0, 0.1])
def test_warp_agrees_with_c_mujoco(bumps):
    from cleanrl_utils.envs.mjcf.on_warp import WarpPhysics

    device = torch.device("cuda:0") if torch.cuda.is_available() else CPU
    model, substeps, robot = read("four").scene(device, 2, bumps)
    robot.qpos[2] += 0.1 * bumps * 3  # clear of the bumps
    varied = model_fields(model, VARIATION)
    warp = WarpPhysics(model, 2, substeps, varied, device)
    ours, theirs = (stepped(x, robot, 2, 12) for x in (warp, BatchPhysics(model, 2, substeps, varied)))
    torch.testing.assert_close(ours.qpos, theirs.qpos, atol=0.01, rtol=0)
    feet, expected = (robot.readings(x.sensordata)[0] for x in (ours, theirs))
    torch.testing.assert_close(feet.position, expected.position, atol=0.01, rtol=0)
    torch.testing.assert_close(feet.up, expected.up, atol=0.03, rtol=0)  # three joints' errors add up
    assert (ours.qpos[0] - ours.qpos[1]).abs().max() > 0.05


@pytest.mark.slow
def test_warp_marks_an_env_that_lacked_room_for_its_contacts(monkeypatch):
    from cleanrl_utils.envs.mjcf import on_warp

    model, substeps, robot = read("four").scene(CPU, 2)
    monkeypatch.setattr(on_warp, "_room", lambda model: {"nconmax": 4, "njmax": 4})
    qpos = robot.qpos.repeat(2, 1)
    qpos[:, 2] += torch.tensor([0.1, -0.005])  # in the air, and on four feet
    zeros = robot.qvel.repeat(2, 1)
    result = on_warp.WarpPhysics(model, 2, substeps, {}, CPU).step(qpos, zeros, zeros, robot.ctrl.repeat(2, 1))
    assert result.qpos.isnan().any(1).tolist() == [False, True]
