"""ppo_locomotion.py: its reward, clock and mirror against values worked out by hand, and on the real robots."""

import json
import math
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import torch
from copies import wrapping
from helpers import ROOT, Recorder, evaluate, python, read_json, resume, same_weights, scalars
from scripts import launcher

from cleanrl import ppo_locomotion as locomotion
from cleanrl_utils import policy
from cleanrl_utils.envs import Sizes, joystick, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjcf import files
from cleanrl_utils.errors import UserError

TINY = launcher("ppo_locomotion")
GO1 = Sizes(48, 123, 12)
CPU = torch.device("cpu")


def training_envs(args):
    return closing(joystick.RewardTerms(playground_vector.training_envs(locomotion.make_env, args, Restarts(), CPU)))


@pytest.mark.parametrize(
    ("ramp", "fell", "expected"),
    [
        (0, False, 2 * (0.5 + 0.2) + 3 * 0.5 + 0.4 - 0.1 * 6),
        (0.5, False, 0),  # 1.19 + 1 + 0.4 - 3.3, clipped
        (1, True, -7),
    ],
)
def test_the_training_reward(ramp, fell, expected):
    flags = "--tracking-weight 2 --tracking-width 2 --gait-weight 3 --final-gait-weight 1 --penalty-weight 0.1"
    terms = {"tracking_lin_vel": 0.25, "tracking_ang_vel": 0.2, "pose": 0.4, "energy": -1, "orientation": -5}
    inputs = {name: torch.tensor(x) for name, x in terms.items()}, *map(torch.tensor, (0.5, fell, float(ramp)))
    reward = locomotion.training_reward(*inputs, TINY.args(f"{flags} --fall-cost 7"))
    assert reward == pytest.approx(expected, abs=1e-5)


def test_the_ramp():
    args = TINY.args("--ramp-start 0.2 --ramp-end 0.6")
    assert [locomotion.ramp_at(x, args) for x in (0, 0.2, 0.3, 0.6, 0.9)] == pytest.approx([0, 0, 0.25, 1, 1])


@pytest.mark.parametrize(
    ("clock", "contacts", "speed", "expected"),
    [
        ((1, 0), (0, 1, 1, 0), 0, 1),  # the first diagonal pair is up, in its turn
        ((-1, 0), (0, 1, 1, 0), 0, 0),
        ((1, 0), (1, 1, 1, 1), 0, 0.5),
        ((0, 1), (0, 0, 0, 0), 0, 0.5),
        ((0, 0), (1, 1, 1, 0), 0, 0.75),  # told to stand
        ((0, 0), (1, 1, 1, 1), 0.1, math.exp(-0.4)),
    ],
)
def test_the_gait_term(clock, contacts, speed, expected):
    obs = torch.full((1, 123), 9.0)
    obs[0, 99:115] = torch.tensor([*contacts, *[speed, speed, 5] * 4])
    assert locomotion.gait_term(torch.tensor([clock]).float(), obs, locomotion.GO1) == pytest.approx(expected, abs=1e-6)


def test_a_time_limit_bootstraps_and_a_fall_does_not():
    args = TINY.args("--gamma 0.5 --gae-lambda 0.5")
    agent = locomotion.Agent(GO1, 0.02, args)
    agent.value = lambda inputs: inputs[..., 0]
    values = torch.tensor([[1.0, 1], [2, 2], [3, 3]])[..., None].expand(3, 2, 125)
    ended = torch.tensor([[0, 0], [1, 1], [0, 0]]).bool()
    fell = ended & torch.tensor([True, False])
    rollout = {"inputs": values, "next_inputs": 4 * values, "samples": torch.zeros(3, 2, 12)}
    rollout |= {"rewards": torch.full((3, 2), 2.0), "terminated": fell, "ended": ended}
    batch = locomotion.make_batch(agent, rollout, args)
    assert batch["advantages"].tolist() == [2 - 0.25, 2 + 0.75, -1, 3, 4, 4]
    assert batch["returns"].tolist() == [2.75, 3.75, 1, 5, 7, 7]


def test_the_loss():
    args = TINY.args("--initial-std 1 --ent-coef 0.02 --clip-coef 0.2")
    agent = locomotion.Agent(GO1, 0.02, args)
    agent.policy.mean = lambda inputs: torch.zeros(2, 12)
    agent.value = lambda inputs: torch.tensor([1.0, 0])
    old = -6 * math.log(2 * math.pi) - torch.tensor([2.0, 2]).log()  # so both ratios are 2
    batch = {"inputs": None, "samples": torch.zeros(2, 12), "log_probs": old, "returns": torch.tensor([3.0, 0])}
    loss, _ = locomotion.compute_loss(agent, batch | {"advantages": torch.tensor([5.0, 1])}, torch.tensor(0.5), args)
    assert loss.item() == pytest.approx((2 - 1.2) / 2 / 2**0.5 - 0.01 * 17.02726 + 0.5 * 1, abs=1e-5)


def test_the_clock_ticks_and_is_hidden_while_the_robot_is_told_to_stand():
    agent = locomotion.Policy(GO1, 0.02, TINY.args("--gait-frequency 2"))
    obs = torch.ones(2, 48)
    obs[1, 45:] = 0
    state = torch.tensor([[0.25, *[0.5] * 12], [0.98, *[0.5] * 12]])
    inputs = agent.inputs(obs, state)
    torch.testing.assert_close(inputs[:, :2], torch.tensor([[1.0, 0], [0, 0]]))
    assert inputs[0, 2:].tolist() == [1] * 33 + [0.5] * 12 + [1] * 3
    actions, after = agent(obs, state)
    assert after[:, 0].tolist() == pytest.approx([0.29, 0.02], abs=1e-6) and torch.equal(after[:, 1:], actions)


def test_the_policy_is_symmetric_whatever_its_statistics():
    agent = locomotion.Policy(GO1, 0.02, TINY.args())
    agent.normaliser.update(torch.rand(9, 125))
    inputs = torch.randn(5, 50)
    assert (torch.arange(1.0, 13) @ agent.mirror_actions).tolist() == [-4, 5, 6, -1, 2, 3, -10, 11, 12, -7, 8, 9]
    torch.testing.assert_close(agent.mean(inputs @ agent.mirror_inputs), agent.mean(inputs) @ agent.mirror_actions)


@pytest.mark.parametrize("task", [name for name in locomotion.ROBOTS if "Rough" not in name])
def test_a_robots_data_fits_its_simulator(task):
    """Mirrored actions lead to the mirrored observation, on average over the starts. Planted feet are seen."""
    args = TINY.args(f"--env-id {task} --num-envs 256 --total-timesteps 1e4 --max-episode-steps 99")
    robot = locomotion.ROBOTS[task]
    with training_envs(args) as envs:
        agent = locomotion.Policy(Sizes.of(envs), envs.dt, args)
        action = 0.5 * torch.sin(2.0 * torch.arange(len(agent.log_std)))

        def after(action, steps):
            envs.reset(seed=0)
            return [envs.step(action.expand(256, -1))[0] for _ in range(steps)][-1]

        plain, mirrored = (after(x, 8)[:, : agent.obs_size] for x in (action, action @ agent.mirror_actions))
        feet = after(0 * action, 20)[:, robot.contacts :][:, : len(robot.beats)]
    gap = (plain @ agent.mirror_inputs[2:, 2:]).mean(0) - mirrored.mean(0)
    allowed = 0.4 * plain.std(0) + 0.2 * plain.mean(0).abs() + 0.01
    physical = slice(-4 if "Berkeley" in task else None)  # the task's own clock always starts on the same foot
    assert (gap.abs() < allowed)[physical].all(), (gap / allowed).round(decimals=1)
    assert set(feet.unique().tolist()) <= {0, 1} and feet.mean() > 0.7


def test_the_terms_add_up_to_the_stock_reward_and_a_rollout_begins_at_a_ratio_of_1():
    args = TINY.args("--num-steps 12 --max-episode-steps 5")
    with training_envs(args) as envs:
        obs = envs.reset(seed=0)[0]
        _, rewards, _, _, info = envs.step(torch.zeros(2, 12))
        assert len(info["terms"]) == 16 and rewards.min() > 0
        torch.testing.assert_close(0.02 * sum(info["terms"].values()), rewards)
        obs = envs.reset(seed=0)[0]
        agent = locomotion.Agent(GO1, envs.dt, args)
        rollout = locomotion.roll_out(
            envs, obs, torch.zeros(2, 13), agent.policy, torch.zeros(()), Recorder(envs), args
        )
    assert rollout["ended"][:, 0].nonzero().ravel().tolist() == [4, 9]
    torch.testing.assert_close(rollout["next_inputs"][:4], rollout["inputs"][1:5])
    torch.testing.assert_close(rollout["next_inputs"][4, :, 35:47], rollout["samples"][4].clamp(-2, 2))
    assert not rollout["inputs"][5, :, 35:47].any() and rollout["inputs"][5, :, :2].tolist() == [[0, 1]] * 2
    batch = locomotion.make_batch(agent, rollout, args)
    assert locomotion.compute_loss(agent, batch, torch.zeros(()), args)[1]["approx_kl"] < 1e-9


def test_a_run_logs_each_term_and_is_scored_on_the_stock_reward(tmp_path):
    flags = "--learning-rate 1e-12 --initial-std 0.01 --export-onnx --env-kwargs reward_config.scales.pose=100"
    folder = TINY.train(tmp_path, flags)
    assert read_json(folder / "config.json")["backend"] == "mujoco"
    tags = "charts/episodic_return", "info/reward/pose", "info/shaped_return", "info/reward/gait", "info/fall_rate"
    stock, pose, shaped, gait, falls = (np.array(scalars(folder, tag))[:, 1] for tag in tags)
    assert len(stock) == len(shaped) > 5 and 15 < pose.min() < pose.max() <= 10 * 0.02 * 100 and not falls.any()
    np.testing.assert_allclose(stock, pose, atol=1)
    np.testing.assert_allclose(shaped, pose, atol=2)
    assert 0 < gait.min() < gait.max() < 0.2
    result = read_json(folder / "result.json")
    assert 0 < result["eval_return"] < 0.4 and 0 < result["eval_tracking_share"] < 1 and result["eval_fall_rate"] == 0
    assert evaluate(locomotion, folder)["eval_return"] == result["eval_return"]

    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    act, state = policy.load(folder), np.zeros((1, 13), np.float32)
    for row in np.random.default_rng(0).normal(size=(3, 48)).astype(np.float32):
        action, state = session.run(None, {"observation": row[None], "state": state})
        np.testing.assert_allclose(action[0], act({"state": row}), atol=1e-5)
    assert state[0, 0] == pytest.approx(3 * 0.04)
    robot = json.loads(session.get_modelmeta().custom_metadata_map["robot"])
    assert robot["joint_names"][:4] == ["FR_hip_joint", "FR_thigh_joint", "FR_calf_joint", "FL_hip_joint"]
    assert robot["home"][:3] == pytest.approx([0.1, 0.9, -1.8])
    assert robot["torque_limits"][:3] == [23.7, 23.7, 35.55]
    assert (robot["kp"], robot["kd"]) == ([35] * 12, [0.5] * 12)
    assert (robot["action_scale"], robot["control_period"]) == (0.5, 0.02)
    assert [part["size"] for part in robot["observation"]] == [3, 3, 3, 12, 12, 12, 3]
    scene = files.locate("unitree_go1/scene.xml")
    done = python(ROOT / "examples/drive_robot.py", folder / "policy.onnx", scene, "--seconds", "1")
    assert done.returncode == 0, done.stderr
    assert not json.loads(done.stdout)["fell"]


def test_falls_are_counted():
    with training_envs(TINY.args("--max-episode-steps 200")) as envs:
        envs.reset(seed=0)
        lunge = torch.tensor([1.0, 1, 1, 1, -1, -1] * 2).expand(2, -1)
        info = next(x for step in range(199) if "final_info" in (x := envs.step(lunge * (-1) ** (step // 8))[-1]))
    place = int(info["_final_obs"].argmax())
    assert info["final_info"]["fall_rate"][place] == 1
    tracked = info["final_info"]["reward/tracking_lin_vel"][place] / 0.02 / int(info["episode"]["l"][place])
    assert info["final_info"]["tracking_share"][place] == pytest.approx(float(tracked), rel=1e-4)


@pytest.mark.slow
def test_a_wrapper_is_a_term_and_a_run_resumes_exactly(copy_of, tmp_path):
    from test_copies import PLAYGROUND_BONUS

    script = copy_of("ppo_locomotion", wrapping("env = Bonus(env)"), before=PLAYGROUND_BONUS)
    tiny = launcher("ppo_locomotion", script)
    whole = tiny.train(tmp_path / "whole", "--eval-episodes 0")
    assert scalars(whole, "info/reward/wrappers")[-1][1] == pytest.approx(1000, rel=1e-3)
    resumed = resume(script, tiny.stopped(tmp_path / "cut", "--eval-episodes 0"))
    assert same_weights(whole, resumed)
    assert scalars(whole, "info/shaped_return") == scalars(resumed, "info/shaped_return")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--command 1 0 0", "add --evaluate"),
        ("--env-id G1JoystickFlatTerrain", "not in the script's ROBOTS; use one of Go1"),
        ("--env-kwargs action_repeat=2", "action_repeat is 1"),
        ("--env-kwargs reward_config.scales.nothing=2", "Its keys are"),
    ],
)
def test_refusals(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        TINY.train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["mujoco", pytest.param("jax", marks=pytest.mark.slow)])
def test_actions_reach_the_robot_up_to_the_limit(backend):
    def joints_after(action):
        with training_envs(TINY.args(f"--action-limit 1.5 --env-backend {backend}")) as envs:
            envs.reset(seed=0)
            return envs.step(torch.full((2, 12), action))[0][:, 9:21]

    assert not torch.equal(joints_after(1.0), joints_after(1.5)) and torch.equal(joints_after(1.5), joints_after(3.0))
