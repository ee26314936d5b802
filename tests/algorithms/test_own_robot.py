"""The task of ppo_own_robot.py against values worked out by hand, and what its runs leave for a real robot."""

import hashlib
import importlib
import json
import math
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, evaluate, python, read_json, resume, same_weights, scalars
from scripts import ROBOTS, launcher

from cleanrl import ppo_own_robot as script
from cleanrl_utils import evaluation
from cleanrl_utils.envs import Sizes, held_commands, joystick, robots
from cleanrl_utils.errors import UserError

TINY = launcher("ppo_own_robot")
TWO = f"--robot {ROBOTS}/two.xml"
UP, LEFT = 265, 263  # GLFW's codes
OPEN_A_WINDOW = """
import threading, mujoco
from cleanrl_utils.envs.common import screen
with screen.window(mujoco.MjModel.from_xml_string("<mujoco/>"), 0.01) as show:
    show({})
print(threading.active_count())
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def made(flags="", training=True):
    args = TINY.args(f"--no-save-model {flags}")
    blueprint = robots.Blueprint(robots.source(args), args.corrections)
    return script.make_envs(blueprint, args, torch.device("cpu"), training)


def at_home(task, **changes):
    """One env's state, and its feet."""
    robot = task.robot
    state = task.start(1) | {"qpos": robot.qpos[None].clone(), "qvel": robot.qvel[None].clone()}
    state |= {"command": torch.zeros(1, 3)} | {name: torch.tensor([x]) for name, x in changes.items()}
    up = torch.tensor([0.0, 0, 1]).repeat(1, len(robot.feet), 1)
    return state, robots.Feet(robot.feet[None].clone(), up, torch.zeros_like(up))


def unweighted(task, state, feet, targets=0.0):
    outcome = task.advance(state, task.robot.home[None] + targets, feet, None)
    last = {name: np.ravel(weight)[-1] for name, weight in script.WEIGHTS.items()}
    return {name: term.item() / last[name] / robots.PERIOD for name, term in outcome.terms.items()}


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("drive_robot")


def test_standing_at_rest_earns_every_bonus_and_no_penalty():
    _, task = made(TWO)
    terms = unweighted(task, *at_home(task, memory=[0.3, 1.0] + [0.0] * 10))
    bonuses = dict.fromkeys(["tracking", "turning", "pace", "gait", "alive"], 1)
    assert terms == pytest.approx(dict.fromkeys(script.WEIGHTS, 0) | bonuses, abs=1e-5)


def test_speeds_are_in_the_bases_frame():
    _, task = made()
    state, feet = at_home(task, command=[1.0, 0, 0.5], pace=[0.5, 0, 0])
    state["qpos"][0, 3:7] = torch.tensor([1, 0, 0, 1]) / math.sqrt(2)  # facing the world's y
    state["qvel"][0, :6] = torch.tensor([0, 0.5, 0, 2, 0, 0])
    terms = unweighted(task, state, feet)
    assert terms["tracking"] == pytest.approx(math.exp(-1))
    assert terms["turning"] == pytest.approx(0.5)
    assert terms["pace"] == pytest.approx((2 * math.exp(-0.5 / 0.3) + 1) / 3)
    assert terms["wobble"] == pytest.approx(4 * task.robot.height**2)


def test_the_penalties():
    _, task = made(TWO)
    state, feet = at_home(task, memory=[0.0, 1.0] + [0.0] * 10)
    state["qpos"][0, 2:7] = torch.tensor([0.9 * task.robot.height, math.cos(0.1), 0, math.sin(0.1), 0])
    state["qpos"][0, task.robot.in_qpos[1]] = 0.5  # the range is 30 degrees each way
    state["qvel"][0, task.robot.in_qvel[0]] = -3
    feet.position[0, 0, 1] = 0
    feet.up[0, 0] = torch.tensor([0.6, 0, 0.8])
    feet.velocity[0, 1] = torch.tensor([0.3, 0.4, 9])
    terms = unweighted(task, state, feet, targets=task.robot.scale / 2)
    expected = {"tilt": math.sin(0.2) ** 2, "height": 0.01, "pose": 0.25, "limits": 0.5 - math.radians(27)}
    expected |= {"rest": 0.3, "close_feet": 1, "flat_feet": 0.6, "slip": 0.25, "action_rate": 2.5, "fall": 0}
    assert {name: terms[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_gait_pays_for_lifting_each_foot_in_its_turn():
    assert script.swing(torch.tensor([0, 0.15, 0.325, 0.5, 0.85, 1.5])).tolist() == pytest.approx(
        [0, 0, 0.5, 1, 0, 1], abs=1e-5
    )
    _, task = made(TWO)
    state, feet = at_home(task, memory=[0.5, 0.0] + [0.0] * 10)
    assert unweighted(task, state, feet)["gait"] == pytest.approx(math.exp(-1 / 0.3))
    feet.position[0, 0, 2] += task.robot.step_height
    assert unweighted(task, state, feet)["gait"] == pytest.approx(1)


def test_the_clock_fades_within_a_second_of_a_zero_command_and_returns_at_once():
    memory, sizes = torch.zeros(1, 3), []
    for command in [0.0] * 60 + [0.1]:
        is_idle = script.may_rest(torch.tensor([[0, 0, command]]), torch.zeros(1, 3), feet=2)
        memory = script.remember(memory, is_idle, torch.zeros(1, 1), 0.03)
        sizes.append(script.recall(memory)[0, :2].norm().item())
    assert [sizes[i] for i in (0, 24, 34, 50, 59, 60)] == pytest.approx([1, 1, 0.6, 0, 0, 1], abs=1e-5)


@pytest.mark.parametrize(("flags", "tilt", "idled"), [(TWO, 0.05, 1), (TWO, 0.22, 0), ("", 0.22, 1)])
def test_only_a_biped_that_tips_steps_again_under_a_zero_command(flags, tilt, idled):
    envs, task = made(flags)
    policy = script.Policy(task.robot, Sizes.of(envs), TINY.args())
    state, feet = at_home(task, memory=[0.0, 1.0] + [0.0] * len(task.robot.home))
    state["qpos"][0, 3:7] = torch.tensor([math.cos(tilt / 2), 0, math.sin(tilt / 2), 0])
    assert task.advance(state, task.robot.home[None], feet, None).state["memory"][0, 1] == idled
    assert policy(task.observe(state), state["memory"])[1][0, 1] == idled


@pytest.mark.parametrize(("flags", "command", "pays"), [(TWO, 0.0, True), (TWO, 0.5, False), ("", 0.0, False)])
def test_a_biped_cannot_lean_its_way_out_of_resting(flags, command, pays):
    _, task = made(flags)
    state, feet = at_home(task, command=[command, 0, 0])
    state["qpos"][0, 3:7] = torch.tensor([math.cos(0.1), 0, math.sin(0.1), 0])
    state["qvel"][0, task.robot.in_qvel] = 2
    terms = unweighted(task, state, feet)
    assert terms["rest"] == pytest.approx(2 * pays)
    assert terms["lean"] == pytest.approx(math.sin(0.2) ** 2 * pays, abs=1e-6)


@pytest.mark.parametrize(("flags", "cost"), [(TWO, 4), ("", 1)])
def test_a_fall_costs_a_biped_more(flags, cost):
    _, task = made(flags)
    state, feet = at_home(task)
    state["qpos"][0, 2] = 0
    assert unweighted(task, state, feet)["fall"] == pytest.approx(cost)


@pytest.mark.parametrize(("tilt", "height", "fell"), [(64, 0.51, False), (66, 1, True), (0, 0.49, True)])
def test_a_fall(tilt, height, fell):
    _, task = made()
    state, feet = at_home(task)
    half = math.radians(tilt / 2)
    state["qpos"][0, 2:7] = torch.tensor([height * task.robot.height, math.cos(half), math.sin(half), 0, 0])
    assert task.advance(state, task.robot.home[None], feet, None).fell.item() is fell


def test_weights_follow_the_ramp_and_evaluation_keeps_the_stock_ones():
    tasks = [made("--weights alive=[10,20]", training)[1] for training in (True, False)]
    tasks[0].ramp.fill_(0.25)
    paid = [unweighted(task, *at_home(task))["alive"] * script.WEIGHTS["alive"] for task in tasks]
    assert paid == pytest.approx([12.5, script.WEIGHTS["alive"]])


@pytest.mark.parametrize("flags", ["--weights speed=1", "--weights tilt=[1,2,3]", "--weights tilt=NaN"])
def test_a_bad_weight_is_refused(flags):
    with pytest.raises(UserError, match="--weights"):
        TINY.args(flags)


def test_randomising_delays_targets_biases_encoders_and_pushes_envs_apart():
    _, task = made("--randomise")
    torch.manual_seed(0)
    state = task.start(4000)
    pushed, targets = task.drive(state, task.robot.home.repeat(4000, 1) + 0.2)
    arrived = (targets + state["bias"] - task.robot.home).mean(1, keepdim=True)
    torch.testing.assert_close(arrived, 0.2 * ~state["is_late"])
    assert state["is_late"].float().mean() == pytest.approx(0.5, abs=0.03)
    errors = task.observe(state)[:, 6:18] - task.motion(state)["angles"] - state["bias"]
    assert errors.abs().max() == pytest.approx(0.01, rel=0.01)
    assert 3 <= (pushed["qvel"] != state["qvel"]).any(1).sum() <= 25  # one in 375


def test_a_time_limit_keeps_the_last_observation_and_starts_afresh():
    envs, task = made("--max-episode-steps 3", training=False)
    first, _ = envs.reset(seed=0)
    steps = [envs.step(task.robot.home.repeat(2, 1) + 0.1) for _ in range(3)]
    obs, _, terminated, truncated, info = steps[-1]
    last_targets = slice(35, 47)
    assert (terminated.tolist(), truncated.tolist()) == ([False] * 2, [True] * 2)
    torch.testing.assert_close(info["final_obs"][:, last_targets], torch.full((2, 12), 0.1))
    assert not obs[:, last_targets].any()
    assert not torch.equal(obs, first)
    assert [x.score for x in evaluation.episodes(info)] == pytest.approx(sum(step[1] for step in steps).tolist())


def test_a_nan_cuts_only_its_own_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for MuJoCo's log
    envs, task = made("--randomise", training=False)
    before, _ = envs.reset(seed=0)
    envs.now.state["qvel"][1, 8] = math.nan
    obs, rewards, terminated, truncated, info = envs.step(task.robot.home.repeat(2, 1))
    assert [x.tolist() for x in (info["nonfinite"], truncated, terminated)] == [[0, 1], [0, 1], [0, 0]]
    assert torch.equal(info["final_obs"][1], before[1])
    assert obs.isfinite().all() and rewards[1] == 0 and not info["_episode"].any()
    assert not envs.step(task.robot.home.repeat(2, 1))[4]["nonfinite"].any()


@pytest.mark.slow
def test_the_light_models_solver_throws_no_robot_whose_friction_is_stiff():
    envs, task = made("--robot unitree_go1/scene.xml --num-envs 192 --total-timesteps 1e4 --max-episode-steps 1000")
    envs.reset(seed=0)
    torch.manual_seed(0)
    targets = task.robot.home + 0.7 * task.robot.scale * torch.randn(400, 192, 12)
    speeds = torch.stack([envs.step(row)[4]["final_obs"][:, 18:30] for row in targets])
    assert speeds.abs().max() < 35  # the torque limit over the joint's damping is 24 rad/s


def test_a_time_limit_bootstraps_and_a_fall_does_not():
    envs, task = made()
    agent = script.Agent(task.robot, Sizes.of(envs), TINY.args())
    agent.value = lambda obs: obs[..., 0]
    obs = torch.ones(1, 2, Sizes.of(envs).critic_obs_size)
    rollout = {"obs": obs, "next_obs": 3 * obs, "samples": torch.zeros(1, 2, 12), "rewards": torch.full((1, 2), 0.4)}
    rollout |= {"terminated": torch.tensor([[False, True]]), "ended": torch.tensor([[True, True]])}
    assert script.make_batch(agent, rollout, TINY.args("--gamma 0.5"))["returns"].tolist() == pytest.approx([3.5, 2])


def test_the_policy_is_symmetric_and_remembers_what_the_task_does():
    envs, task = made("--max-episode-steps 40", training=False)
    policy = script.Policy(task.robot, Sizes.of(envs), TINY.args())
    policy.normaliser.update(torch.rand(9, Sizes.of(envs).critic_obs_size))
    envs.set_info("command", [[0, 0, 0], [0.3, 0.2, 0.1]])
    obs, player = envs.reset(seed=0)[0], evaluation.Player(policy)
    for _ in range(30):
        targets = player(obs)
        torch.testing.assert_close(targets, policy.targets(policy.mean(obs)))
        obs = envs.step(targets)[0]
    seen = obs[:, : len(policy.mirror_inputs)]
    torch.testing.assert_close(policy.mean(seen @ policy.mirror_inputs), policy.mean(seen) @ policy.mirror_actions)


def test_an_untrained_policy_lifts_each_foot_in_its_turn_and_stands_at_rest():
    envs, task = made(TWO)
    robot = task.robot
    policy = script.Policy(robot, Sizes.of(envs), TINY.args())
    torch.nn.init.zeros_(policy.actor[-1].weight)
    torch.nn.init.zeros_(policy.actor[-1].bias)
    memory = torch.zeros(4, policy.state_size)
    memory[:, :2] = torch.tensor([[0.5, 0], [0, 0], [0.25, 0], [0.5, 1]])  # phase, and seconds without a command
    targets, _ = policy(torch.zeros(4, policy.obs_size), memory)
    torch.testing.assert_close(targets - robot.home, torch.cat([robot.lifting, 0 * robot.lifting]))
    obs = torch.zeros(4, policy.obs_size)
    obs[:, -1] = 0.4  # by the end of its half cycle on the floor, the left foot has turned clockwise
    turned = 0.4 / (4 * robot.gait_frequency) * (robot.turning[1] - robot.turning[0])
    torch.testing.assert_close(policy(obs, memory)[0][2] - robot.home, turned)


def test_the_keys_steer():
    envs, task = made(training=False)
    steered = joystick.Steered(envs, (0, 0, 0), window=False)
    steered.reset(seed=0)
    for key in (UP, UP, LEFT):
        envs.on_key(key)
    for _ in range(12):  # across a reset
        assert steered.step(task.robot.home.repeat(2, 1))[0][:, 30:33].tolist() == [[0.5, 0, 0.25]] * 2


def test_a_preset_trains_two_legs_and_a_randomised_robot_for_longer():
    flags = ["", TWO, f"{TWO} --randomise", f"{TWO} --total-timesteps 7e5"]
    four, two, both, own = (script.parse_args(f"--preset fast {x}".split()).total_timesteps for x in flags)
    assert four < two < both
    assert own == 700_000


def test_the_run_folder_is_enough_to_resume_exactly_and_to_evaluate(tmp_path):
    model = shutil.copy(ROBOTS / "two.xml", tmp_path)
    flags = f"--robot {model} --randomise"
    whole = TINY.train(tmp_path / "whole", f"{flags} --eval-interval 32")
    cut = TINY.stopped(tmp_path / "cut", flags)
    (tmp_path / "two.xml").unlink()
    assert same_weights(resume(script, cut), whole)
    result = read_json(whole / "result.json")
    assert {f"eval_{name}" for name in (*held_commands.SHARES, "tracking_share", "fall_rate")} <= result.keys()
    assert evaluate(script, cut)["eval_return"] == pytest.approx(result["eval_return"])
    assert all(len(scalars(whole, f"reward/{name}")) == 6 for name in script.WEIGHTS)
    (cut / robots.KEPT).unlink()
    with pytest.raises(UserError, match="has lost its robot"):
        evaluate(script, cut)


def test_evaluation_can_randomise_or_take_another_file(tmp_path):
    folder = TINY.train(tmp_path / "runs")
    heavier = tmp_path / "heavier.xml"
    heavier.write_text((ROBOTS / "four.xml").read_text().replace('mass="5.8"', 'mass="7"'))
    returns = [evaluate(script, folder, flags)["eval_return"] for flags in ("", "--randomise", f"--robot {heavier}")]
    assert len(set(returns)) == 3
    with pytest.raises(UserError, match="same shapes"):
        evaluate(script, folder, TWO)


@pytest.mark.parametrize(("name", "flags"), [("two", ""), slow("four", ""), slow("six", "--home all=0")])
def test_the_example_does_from_the_onnx_file_what_evaluation_does(name, flags, driver, tmp_path):
    flags = f"--robot {ROBOTS}/{name}.xml {flags}"
    folder = TINY.train(tmp_path, f"{flags} --export-onnx --eval-episodes 0 --learning-rate 0.01")
    envs, task = made(f"{flags} --num-eval-envs 1 --max-episode-steps 99", training=False)
    task.noise.zero_()
    home, _ = at_home(task)
    task.start = lambda count: home
    envs.set_info("command", [0.5, 0.1, -0.3])
    obs, velocities = envs.reset(seed=0)[0], []
    player = evaluation.Player(script.load_policy(str(folder), TINY.args(flags)))
    for _ in range(15):
        now = task.motion(envs.now.state)
        velocities.append([*now["velocity"][0, :2], now["gyro"][0, 2]])
        obs = envs.step(player(obs))[0]
    outcome = driver.drive(str(folder / "policy.onnx"), f"{ROBOTS}/{name}.xml", [0.5, 0.1, -0.3], seconds=0.3)
    assert outcome["velocity"] == pytest.approx(np.mean(velocities[3:], 0), abs=1e-3)
    assert max(map(abs, outcome["velocity"])) > 0.005

    metadata = onnxruntime.InferenceSession(folder / "policy.onnx").get_modelmeta().custom_metadata_map
    about = json.loads(metadata["robot"])
    assert about["control_period"] == 0.02
    assert about["model_sha256"] == hashlib.sha256((folder / robots.KEPT).read_bytes()).hexdigest()
    assert [part["name"] for part in about["observation"]] == list(script.SENSES)


@pytest.mark.slow
def test_a_video_shows_a_robot_whose_file_has_no_floor_light_or_camera(tmp_path):
    import imageio.v3 as imageio

    done = python(script.__file__, *TINY.argv(tmp_path, "--capture-video"))
    assert done.returncode == 0, done.stderr
    frames = imageio.imread(next(tmp_path.glob("*/videos/*.mp4"))).astype(float)
    assert frames[0].std() > 10
    assert abs(frames[0] - frames[-1]).mean() > 0.3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_a_windows_thread_has_ended_once_it_is_closed():
    """Otherwise it can crash as Python exits."""
    shown = python("-c", OPEN_A_WINDOW, prefix=("xvfb-run", "-a"), MUJOCO_GL="glfw")
    assert (shown.returncode, shown.stdout.split()) == (0, ["1"]), shown.stderr


@pytest.mark.slow
def test_six_legs_learn_to_walk_and_stand_in_plain_mujoco(driver, tmp_path):
    flags = f"--robot {ROBOTS}/six.xml --home all=0 --preset fast --total-timesteps 1.2e6 --export-onnx --no-cuda"
    folder = script.train(script.parse_args(f"{flags} --eval-episodes 16 --runs-dir {tmp_path}".split()))
    assert read_json(folder / "result.json")["eval_tracking_share"] > 0.8
    for command in ([0.4, 0, 0], [0, -0.2, 0], [0, 0, 0.8], [0, 0, 0]):
        outcome = driver.drive(str(folder / "policy.onnx"), f"{ROBOTS}/six.xml", command)
        assert not outcome["fell"]
        assert outcome["velocity"] == pytest.approx(command, rel=0.25, abs=0.07)
