"""Whole FastTD3 runs: learning, budgets, resuming, presets, bad input, and two processes."""

import json
import shutil

import numpy as np
import pytest
from fasttd3_helpers import check_compiled_matches_eager, explorer, train
from helpers import ROOT, evaluate, only_run, python, read_json, resume, same_weights, scalars, stopping, weights
from pytest import approx

from cleanrl import fasttd3_playground as fasttd3
from cleanrl_utils import storage
from cleanrl_utils.errors import UserError

LEARN = (
    "--env-id CartpoleSwingup --max-episode-steps 100 --total-timesteps 1500 --buffer-size 1500 --batch-size 64 "
    "--num-updates 1 --num-steps 10 --gamma 0.99 --num-atoms 51 --std-max 1 --critic-hidden-dim 64 "
    "--actor-hidden-dim 32 --critic-learning-rate 3e-3 --actor-learning-rate 1e-3"
)


@pytest.mark.slow
def test_it_learns_to_swing_the_pole_up(tmp_path):
    untrained, trained = (train(tmp_path, f"{LEARN} {more}") for more in ("--total-timesteps 1", ""))
    assert read_json(untrained / "result.json")["eval_return"] < 0.1
    assert read_json(trained / "result.json")["eval_return"] > 5


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["fasttd3", "fasttd3_simbav2"])
def test_the_fast_preset_balances_the_pole(tmp_path, agent):
    for seed in (1, 2, 3):
        flags = f"--env-id CartpoleBalance --preset fast --no-cuda --agent {agent} --seed {seed}".split()
        folder = fasttd3.train(fasttd3.parse_args([*flags, "--runs-dir", str(tmp_path)]))
        assert read_json(folder / "result.json")["eval_return"] > 950


@pytest.mark.slow
def test_compiled_updates_match_eager(tmp_path):
    check_compiled_matches_eager(tmp_path, "", 5e-5)


@pytest.mark.parametrize(("agent", "stop"), [("fasttd3", 4), ("fasttd3_simbav2", 9)])
def test_resume_is_exact(tmp_path, agent, stop):
    whole = train(tmp_path / "whole", f"--agent {agent}")
    with stopping(stop):
        train(tmp_path / "cut", f"--agent {agent}")
    cut = resume(fasttd3, only_run(tmp_path / "cut"))
    assert same_weights(whole, cut) and read_json(cut / "config.json")["resumed_at"] == [4 * stop]
    for tag in ("charts/episodic_return", "eval/episodic_return", "qf_loss"):
        assert scalars(whole, tag) == scalars(cut, tag)


def test_a_large_buffer_is_saved_on_a_stop(tmp_path):
    with stopping(6):
        train(tmp_path, "--buffer-size 1.1e7 --total-timesteps 1.1e7")  # 2.2 GB, of which six slots are touched
    assert storage.load_tree(only_run(tmp_path) / "checkpoint.npz")["state"]["replay"]["written"] == 6


@pytest.mark.parametrize(("updates", "frequency", "actor_steps"), [(2, 2, 9), (2, 1, 18), (1, 2, 4), (3, 2, 13)])
def test_budgets(tmp_path, updates, frequency, actor_steps):
    folder = train(tmp_path, f"--num_updates {updates} --policy_frequency {frequency} --eval_interval 5")
    assert (weights(folder)["critic.steps"], weights(folder)["actor.steps"]) == (9 * updates, actor_steps)
    assert [step for step, _ in scalars(folder, "eval_avg_return")] == [20, 40, 48]
    assert scalars(folder, "charts/episodic_length") == [(step, 5) for step in (17, 18, 19, 20, 37, 38, 39, 40)]
    assert scalars(folder, "critic_lr") == [(48, approx(1e-5 + 2.9e-4 * (1 + np.cos(np.pi * 11 / 12)) / 2))]
    assert read_json(folder / "result.json")["steps"] == 48


def test_targets_move_by_tau_after_every_critic_step():
    (own := explorer("--tau 0.25")).step(), own.step()
    target, online = own.agent.targets.networks[1][0].weight, own.agent.critics.networks[1][0].weight
    (adam := fasttd3.optim.AdamW(own.agent.critics.parameters(), 0.1)).lr.fill_(0.01)
    for _ in range(2):
        before, batch = target.clone(), fasttd3.sample(own.agent, own.replay, own.args)
        fasttd3.update_critics(own.agent, adam, batch, batch["actions"], own.args)
        assert target.numpy() == approx((0.75 * before + 0.25 * online).detach().numpy()) and (target != before).any()


def test_evaluation_does_not_change_training_and_seeds_do(tmp_path):
    off, frequent, other = (train(tmp_path, x) for x in ("--eval-episodes 0", "--eval-interval 1", "--seed 2"))
    assert same_weights(off, frequent) and not same_weights(off, other)
    assert evaluate(fasttd3, frequent)["eval_return"] == read_json(frequent / "result.json")["eval_return"]
    assert evaluate(fasttd3, off, "--eval-episodes 7")["episodes"] == 7


def test_a_new_run_starts_from_anothers_weights(tmp_path):
    first = train(tmp_path)
    second = train(tmp_path, f"--checkpoint_path {first} --total-timesteps 1 --seed 2")
    before, after = weights(first), weights(second)
    assert all(np.array_equal(before[name], after[name]) for name in before if "weight" in name)
    assert after["agent.policy.normaliser.count"] == before["agent.policy.normaliser.count"] + 4
    assert after["critic.steps"] == 0
    with pytest.raises(UserError, match=r"--init-from .* needs --num-atoms 11"):
        train(tmp_path, f"--checkpoint_path {first} --num-atoms 21")


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        train(tmp_path, "--critic-learning-rate 1e30 --save-interval 1")
    assert all(np.isfinite(x).all() for x in weights(only_run(tmp_path)).values())


@pytest.mark.slow
def test_a_renamed_copy_films_and_exports_in_a_new_process(tmp_path):
    import imageio.v2 as imageio
    import onnxruntime

    folder = train(tmp_path / "runs", "--max-episode-steps 40 --agent fasttd3_simbav2")
    copy = shutil.copy(fasttd3.__file__, tmp_path / "my_idea.py")
    done = python(copy, "--evaluate", folder, "--capture-video", "--export-onnx", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["eval_return"] == read_json(folder / "result.json")["eval_return"]
    frames = imageio.mimread(folder / "videos/eval.mp4")
    assert len(frames) == 10 and (frames[0] != frames[-1]).any()
    (actions,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(None, {"observation": np.ones((3, 5), "f")})
    assert actions.shape == (3, 1)


@pytest.mark.slow
def test_two_processes_stay_equal_through_evaluating_saving_and_resuming(tmp_path):
    done = python("-m", "torch.distributed.run", *LOCAL, ROOT / "tests/support/two_ranks.py", tmp_path)
    assert done.returncode == 0, done.stderr
    whole, cut = only_run(tmp_path / "whole"), only_run(tmp_path / "cut")
    assert same_weights(whole, cut) and read_json(cut / "config.json")["resumed_at"] == [7 * 8]
    assert [step for step, _ in scalars(cut, "charts/episodic_return")] == [*range(33, 41), *range(73, 81)]
    assert len({score for _, score in scalars(cut, "charts/episodic_return")}) == 16  # no seed is shared
    assert weights(cut)["agent.policy.normaliser.count"] == 2 * (12 * 4 + 18 * 32)
    with pytest.raises(UserError, match="--nproc-per-node 2"):
        resume(fasttd3, cut, "--total-timesteps 20")


LOCAL = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "",
            {"env_id": "CheetahRun", "v_max": 500, "num_steps": 3, "gamma": 0.97, "batch_size": 32768, "track": False},
        ),
        ("--preset fast", {"v_max": 500, "reward_normalization": False, "num_envs": 32, "gamma": 0.99}),
        ("--preset fast --env-id Go1Getup", {"reward_normalization": True, "num_updates": 2, "std_max": 0.8}),
        ("--preset fast --env-id Go1JoystickFlatTerrain", {"gamma": 0.97, "std_max": 0.3}),
        ("--preset fast --env-id BallInCup", {"env_kwargs": {"action_repeat": 4}, "short_envs": 0.75, "std_max": 1.5}),
        ("--preset fast --agent fasttd3_simbav2", {"critic_hidden_dim": 64, "weight_decay": 0}),
        ("--env_name playground/Go1Getup", {"num_updates": 8, "std_max": 0.8, "total_timesteps": 50_000, "v_max": 10}),
        ("--env_name=LeapCubeReorient --gamma 0.97", {"gamma": 0.97, "use_cdq": False, "v_min": -50}),
        ("--use_wandb --project p --no_amp", {"track": True, "wandb_project_name": "p", "amp": False}),
        ("--no_use_wandb --env_name T1JoystickRoughTerrain", {"track": False, "total_timesteps": 100_000}),
    ],
)
def test_presets_and_published_spellings(flags, expected):
    args = fasttd3.parse_args(flags.split())
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CheetaRun", "did you mean CheetahRun"),
        ("--buffer-size 1e12 --total-timesteps 1e12", "GB.*lower --buffer-size"),
        ("--buffer-size 1", "--buffer-size must be at least --num-steps"),
        ("--v-min 10", "--v-min must be below"),
        ("--v-min 0", "enclose 0"),
        ("--tau nan", "--tau"),
        ("--std-min 1", "--std-min"),
        ("--use-tuned-reward", "is for G1Joystick"),
        ("--use-domain-randomization", "no randomiser"),
        ("--env-id nowhere:Task", "there is no module nowhere"),
        ("--checkpoint-path nowhere", "--init-from nowhere has no readable"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_the_published_sizes_on_a_cpu_point_to_the_preset(tmp_path, capsys):
    train(tmp_path, "--batch-size 32768 --critic-hidden-dim 1024 --total-timesteps 1")
    assert "Use --preset fast" in capsys.readouterr().err


def test_help_loads_no_simulator_and_explains_the_units():
    done = python("-X", "importtime", fasttd3.__file__, "--help")
    assert "ITERATIONS" in done.stdout and "jaxlib" not in done.stderr and "mujoco" not in done.stderr
