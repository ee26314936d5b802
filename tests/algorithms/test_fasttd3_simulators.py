"""fasttd3_continuous_action.py on its simulators. Its learner is fasttd3_playground.py's, and is tested there."""

import importlib.util
import json
import multiprocessing
import os
import signal
from contextlib import closing

import imageio.v2 as imageio
import isaac_double
import numpy as np
import onnxruntime
import pytest
import torch
from copies import wrapping
from fasttd3_helpers import CPU, TINY
from helpers import (
    Launcher,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    stopping,
    transitions,
    weights,
)

from cleanrl import fasttd3_continuous_action as fasttd3
from cleanrl import flashsac_continuous_action as flashsac
from cleanrl_utils import machine, storage
from cleanrl_utils.envs.labs.isaac import IsaacSim
from cleanrl_utils.errors import UserError

GYMNASIUM = Launcher(fasttd3, f"{TINY} --env-id toy_envs:Target-v0 --num-workers 0")
argv, train = GYMNASIUM.argv, GYMNASIUM.train


def make(flags):
    args = GYMNASIUM.args(flags)
    return fasttd3.gym_vector.training_envs(fasttd3.make_env, args, fasttd3.Restarts(args.short_envs), CPU)


def rollout(flags, steps, action=0.0):
    with closing(make(flags)) as envs:
        return envs, transitions(envs, steps, action)


def explorer(flags):
    envs, args = make(flags), GYMNASIUM.args(flags)
    sizes, bounds = fasttd3.Sizes.of(envs), fasttd3.finite_bounds(envs.single_action_space, args.action_bounds)
    parts = fasttd3.Bounds(*bounds), fasttd3.Agent(*sizes, args), fasttd3.ReplayBuffer(sizes, CPU, args)
    (own := fasttd3.Explorer(envs, *parts, args)).start()
    return own


@pytest.mark.parametrize(
    ("task", "ends", "terminates", "last"),
    [("Counter", 3, False, 3), ("CounterEnds", 2, True, 2), ("CounterBoth", 3, True, 3), ("CounterNaN", 3, False, 2)],
)
def test_an_episodes_end_keeps_the_true_last_observation(task, ends, terminates, last):
    limit = "--max-episode-steps " + ("5" if task == "CounterNaN" else "3")
    _, steps = rollout(f"--env-id toy_envs:{task}-v0 --num-envs 1 {limit}", ends + 1)
    assert steps["ended"].flatten().tolist() == [False] * (ends - 1) + [True, False]
    assert steps["terminated"].any() == terminates
    assert steps["next_obs"][-2:, 0].tolist() == [[1, last], [2, 1]] and steps["obs"][-1, 0].tolist() == [2, 0]
    assert steps["returns"][-2] == (0 if task == "CounterNaN" else last * (last + 1) / 2)  # a cut is no score


@pytest.mark.parametrize(("action", "expected"), [(-7.0, [-1, 0.1]), (0.0, [-0.35, 25.05]), (1.0, [0.3, 50])])
def test_actions_are_stretched_to_uneven_bounds_and_stored_unclipped(action, expected, monkeypatch):
    monkeypatch.setattr(fasttd3, "act", lambda *_: torch.full((4, 2), action))
    (own := explorer("--env-id toy_envs:Counter-v0")).step()
    assert own.envs.unwrapped.spread.team.first.envs[0].unwrapped.actions[0] == pytest.approx(expected, abs=1e-5)
    assert (own.replay.newest("actions") == action).all()


def test_workers_change_nothing_and_a_resume_with_them_is_exact(tmp_path, monkeypatch):
    whole, cosine = train(tmp_path, "--num-envs 3 --eval-interval 4"), fasttd3.cosine

    def signal_the_workers(start, end, progress):
        for worker in multiprocessing.active_children() if progress == 0.5 else ():
            os.kill(worker.pid, signal.SIGTERM)
        return cosine(start, end, progress)

    monkeypatch.setattr(fasttd3, "cosine", signal_the_workers)
    with stopping(7):
        train(tmp_path / "cut", "--num-envs 3 --num-workers 1 --eval-episodes 0")
    cut = resume(fasttd3, only_run(tmp_path / "cut"), "--num-workers 2")
    episodes = scalars(whole, "charts/episodic_return")
    assert same_weights(whole, cut) and scalars(cut, "charts/episodic_return") == episodes
    assert [step for step, _ in episodes] == [13, 14, 15, 28, 29, 30] and len({x for _, x in episodes}) == 6


def test_a_dead_worker_gives_one_line_and_keeps_the_checkpoint(tmp_path):
    done = python(fasttd3.__file__, *argv(tmp_path, "--env-id toy_envs:Dies-v0 --num-workers 1 --save-interval 2"))
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "worker died (exit code -9)" in done.stderr
    assert storage.load_tree(only_run(tmp_path) / "checkpoint.npz")["step"] == 4 * 4


def test_envpool_trains_gymnasium_judges_and_onnx_has_the_bounds(tmp_path, capsys):
    folder = resume(fasttd3, train(tmp_path, "--env-id Pendulum-v1"), "--total-timesteps 14 --export-onnx")
    assert "backend=envpool" in (out := capsys.readouterr().out) and "new episodes" not in out
    assert evaluate(fasttd3, folder)["eval_return"] == read_json(folder / "result.json")["eval_return"]
    policy, obs = fasttd3.Policy(3, 1, fasttd3.parse_args(argv("unused"))), torch.randn(5, 3)
    policy.load_state_dict(
        {name: torch.tensor(weights(folder)[f"agent.policy.{name}"]) for name in policy.state_dict()}
    )
    (actions,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(None, {"observation": obs.numpy()})
    np.testing.assert_allclose(actions, 2 * policy(obs).detach(), rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_dm_control_is_filmed(tmp_path):
    done = python(fasttd3.__file__, *argv(tmp_path, "--env-id dm_control/walker-run-v0 --capture-video"))
    assert done.returncode == 0, done.stderr
    with imageio.get_reader(only_run(tmp_path) / "videos/step-48.mp4") as reader:
        frames = np.array(list(reader.iter_data()), float)
    assert len(frames) == 5 and abs(frames[-1] - frames[0]).max() > 40


def test_it_learns_a_small_task(tmp_path):
    flags = "--total-timesteps 250 --max-episode-steps 10 --buffer-size 250 --batch-size 64 --num-steps 1 --gamma 0.5"
    flags += " --critic-hidden-dim 64 --actor-hidden-dim 64 --critic-learning-rate 0.005 --actor-learning-rate 0.003"
    assert read_json(train(tmp_path, f"{flags} --num-atoms 51") / "result.json")["eval_return"] > -2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"env_id": "h1hand-stand-v0", "total_timesteps": 100_000, "num_envs": 128, "v_max": 250, "gamma": 0.99}),
        ("--env_name Hopper-v5", {"total_timesteps": 150_000, "buffer_size": 51_200, "v_min": -10}),
        ("--env-id h1hand-truck-v0", {"total_timesteps": 500_000, "v_min": -1000}),
        ("--env-id h1hand-balance_hard-v0", {"total_timesteps": 1_000_000}),
        ("--env-id h1hand-reach-v0 --preset fast", {"v_max": 2000, "reward_normalization": False, "batch_size": 256}),
        ("--preset fast", {"v_min": 0, "v_max": 50, "reward_normalization": False, "num_envs": 8}),
        ("--env-id Hopper-v5 --preset fast", {"v_max": 10, "reward_normalization": True}),
        ("--env-id Isaac-Ant-v0", {"num_envs": 4096, "num_atoms": 251, "v_max": 10, "buffer_size": 10_240}),
        ("--env-id Isaac-Lift-Cube-Franka-v0", {"num_envs": 1024, "disable_bootstrap": True, "action_bounds": 3}),
        ("--env-id Isaac-Velocity-Rough-G1-v0", {"buffer_size": 5120, "num_steps": 8, "total_timesteps": 50_000}),
    ],
)
def test_the_presets_are_the_published_ones(flags, expected):
    assert expected.items() <= vars(fasttd3.parse_args(flags.split())).items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id h1hand-stand-v0", "pip install mujoco==3.1.6"),
        ("--env-id Isaac-Ant-v0", "pip install 'isaaclab"),
        ("--env-id Isaac-Ant-v0 --capture-video", "without rendering"),
        ("--env-id Mjlab-Velocity-Flat-Unitree-Go1", "`make mjlab`"),
        ("--env-id Mjlab-Velocity-Flat-Unitree-Go1 --capture-video", "`make mjlab`"),
        ("--env-id MTBench-meta-world-v2-mt10", "fasttd3_multitask.py"),
        ("--env-id Hopper-v2", "Hopper-v5"),
        ("--env-id CartPole-v1", "Box"),
        ("--env-backend envpool", "--env-backend gymnasium"),
        ("--num-workers -1", "--num-workers"),
        ("--action-bounds 0", "--action-bounds"),
        ("--buffer-size 1e12 --total-timesteps 1e12", "--buffer-size"),
    ],
)
def test_bad_input_names_the_remedy_and_leaves_no_folder(tmp_path, flags, message):
    if "h1hand" in flags and importlib.util.find_spec("humanoid_bench"):
        pytest.skip("it is installed")
    with pytest.raises(UserError, match=message):
        train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("humanoid_bench"), reason="needs HumanoidBench's own environment")
@pytest.mark.parametrize("task", ["h1hand-stand-v0", "h1-reach-v0"])
def test_humanoid_bench_resumes_exactly_and_is_filmed(tmp_path, task):
    flags = f"--env-id {task} --num-envs 2 --num-eval-envs 1 --num-workers 1 --critic-learning-rate-end 3e-4"
    whole, cut = train(tmp_path, flags), train(tmp_path, f"{flags} --total-timesteps 8")
    assert same_weights(whole, resume(fasttd3, cut, "--total-timesteps 12"))
    done = python(fasttd3.__file__, "--evaluate", whole, "--capture-video")
    assert json.loads(done.stdout.splitlines()[-1])["eval_return"] == read_json(whole / "result.json")["eval_return"]
    assert (whole / "videos/eval.mp4").stat().st_size > 1000


# Isaac Lab, against a double


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(IsaacSim, "running", None)
    return isaac_double.install(monkeypatch)


@pytest.mark.parametrize("task", [isaac_double.MANAGED, isaac_double.DIRECT])
def test_isaac_staggers_starts_and_keeps_last_observations(launches, task):
    torch.manual_seed(0)
    envs, steps = rollout(f"--env-id {task} --num-envs 64", 11, action=-3.0)
    assert launches == [{"headless": True, "device": "cpu"}] and envs.sim.env.closed
    assert envs.time_limit == 5 and (envs.sim.env.actions[0] == -3).all()
    obs_size, critic_obs_size, _ = fasttd3.Sizes.of(envs)
    assert (obs_size, critic_obs_size) == (2, 4 if task == isaac_double.MANAGED else 2)
    assert torch.equal(steps["next_obs"], steps["obs"] + torch.tensor([0, 1] * (critic_obs_size // 2)))
    assert torch.equal(steps["rewards"], steps["next_obs"][..., 1]) and (steps["obs"][..., 2:] > 100 - 1).all()
    assert set(steps["ended"][:, 1:].int().argmax(0).tolist()) == {0, 1, 2, 3, 4}
    assert set(steps["lengths"][:, 1:].flatten().tolist()) == {0, 5}
    assert steps["terminated"][:, 0].any() and not steps["terminated"][:, 1:].any()


def test_isaacs_reward_terms_are_logged(launches, tmp_path):
    folder = train(tmp_path, f"--env-id {isaac_double.MANAGED} --max-episode-steps 1 --eval-episodes 0")
    assert scalars(folder, "task/reward/alive") == [(48, pytest.approx(1))]
    assert scalars(folder, "task/reward/time") == [(48, 0)]


def test_flashsac_starts_afresh_after_lending_isaac_to_evaluation(launches, tmp_path):
    flags = f"--env-id {isaac_double.MANAGED} --eval-interval 28 --total-timesteps 48 --num-envs 4 --eval-episodes 4"
    folder = Launcher(flashsac, "--no-compile --max-episode-steps 5").train(tmp_path, flags)
    pieces = storage.load_tree(folder / "checkpoint.npz")["state"]["replay"]["pieces"]
    assert np.concatenate(pieces["ended"])[6].all()
    assert np.concatenate(pieces["obs"])[7, :, 1::2].tolist() == [[0, 100]] * 4


def test_isaac_restarts_short_episodes(launches):
    _, steps = rollout(f"--env-id {isaac_double.MANAGED} --short-envs 0.25 --max-episode-steps 20", 9)
    assert steps["rewards"][:, 3].max() == 2 and not steps["lengths"][:, 3].any()


def test_isaac_is_borrowed_for_evaluation_and_training_then_starts_afresh(launches, tmp_path):
    folder = train(tmp_path, f"--env-id {isaac_double.MANAGED} --eval-interval 7 --buffer-size 12 --eval-episodes 4")
    pieces = storage.load_tree(folder / "checkpoint.npz")["state"]["replay"]["pieces"]
    columns = {name: np.concatenate(x) for name, x in pieces.items()}
    assert len(launches) == 1 and columns["ended"][6].all() and not columns["terminated"][6, 1:].any()
    assert columns["obs"][7, :, 1::2].tolist() == [[0, 100]] * 4
    assert scalars(folder, "eval/episodic_return") == [(28, (3 + 3 * 15) / 4), (48, 12)]
    assert evaluate(fasttd3, resume(fasttd3, folder, "--total-timesteps 14"))["eval_return"] == 12


@pytest.mark.parametrize(("flags", "discount"), [("", 0.99), ("--disable-bootstrap", 0)])
def test_isaacs_time_outs_bootstrap_unless_that_is_disabled(launches, flags, discount):
    own = explorer(
        f"--env-id {isaac_double.DIRECT} --max-episode-steps 1 --action-bounds 3 --std-min 99 --std-max 99 {flags}"
    )
    for _ in range(3):
        own.step()
    assert fasttd3.sample(own.agent, own.replay, own.args)["discounts"].tolist() == pytest.approx([discount] * 16)
    assert own.envs.sim.env.actions[0].abs().max() == 3


def test_isaac_refuses_a_wrapper_that_it_would_ignore(launches, copy_of, tmp_path):
    script = copy_of("fasttd3_continuous_action", wrapping("env = gym.wrappers.ClipReward(env, 0, 1)"))
    with pytest.raises(UserError, match="wrap the vector env"):
        Launcher(script, GYMNASIUM.flags).train(tmp_path / "runs", f"--env-id {isaac_double.DIRECT}")


def test_each_isaac_process_has_its_own_gpu_and_seed(launches, monkeypatch):
    args, seeds = fasttd3.parse_args(argv("unused", f"--env-id {isaac_double.DIRECT}")), set()
    for rank in range(2):
        monkeypatch.setattr(machine, "rank", lambda rank=rank: rank)
        config = IsaacSim(args, 4, torch.device("cuda", rank)).env.cfg
        assert config.sim.device == launches[rank]["device"] == f"cuda:{rank}"
        seeds.add(config.seed)
    assert len(seeds) == 2
