"""Whole runs: learning, budgets, logs, evaluation, and the two scripts' kinship."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import argv, evaluate, only_run, python, read_json, resume, same_weights, scalars, train, weights
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl import ppo_continuous_action as ppo
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.errors import UserError
from cleanrl_utils.training import Run

LEARN = "--num-steps 256 --num-minibatches 4 --update-epochs 4 --learning-rate 3e-3 --gamma 0.5 --total-timesteps 6144"


def test_it_learns_and_a_new_process_plays_the_same_policy(script, tmp_path):
    folder = train(script, tmp_path, f"{LEARN} --eval-episodes 7")
    result = read_json(folder / "result.json")
    assert result["eval_return"] > -3  # always acting 0 scores -5
    assert result["train_return"] == approx(np.mean([x for _, x in scalars(folder, "charts/episodic_return")[-100:]]))
    played = json.loads(python(script.__file__, "--evaluate", folder).stdout.splitlines()[-1])
    assert played["eval_return"] == result["eval_return"] and played["episodes"] == 7 and played["eval_return_std"] > 0


@pytest.mark.slow
def test_the_fast_preset_solves_pendulum(script, tmp_path):
    flags = f"--env-id Pendulum-v1 --preset fast --total-timesteps 4e5 --runs-dir {tmp_path}"
    assert read_json(script.train(script.parse_args(flags.split())) / "result.json")["eval_return"] > -250


def test_compiled_runs_match_eager_and_resume_exactly(tmp_path):
    eager = train(rpo, tmp_path / "eager")
    whole = python(rpo.__file__, *argv(tmp_path / "whole", "--compile"))
    assert "compiled=True" in whole.stdout and "is slower" not in whole.stderr
    compiled = only_run(tmp_path / "whole")
    for name, array in weights(eager).items():
        np.testing.assert_allclose(weights(compiled)[name], array, atol=2e-5, rtol=1e-4)
    python(rpo.__file__, *argv(tmp_path / "cut", "--compile"), TOY_SIGNAL="40 SIGTERM")
    assert python(rpo.__file__, "--resume", only_run(tmp_path / "cut")).returncode == 0
    assert same_weights(compiled, only_run(tmp_path / "cut"))


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(tmp_path):
    done = python(rpo.__file__, *argv(tmp_path, "--compile"), CXX="no-such-compiler")
    assert done.returncode == 0 and done.stderr.count("No C++ compiler") == 1
    assert read_json(only_run(tmp_path) / "config.json")["compiled"] is False


def test_one_seed_gives_one_result(script, tmp_path):
    first, again, other = (train(script, tmp_path, f"--seed {seed}") for seed in (1, 1, 2))
    assert len({first, again, other}) == 3
    assert same_weights(first, again) and not same_weights(first, other)


def test_alpha_zero_is_exactly_ppo(tmp_path):
    plain = train(ppo, tmp_path)
    assert same_weights(plain, train(rpo, tmp_path, "--rpo-alpha 0"))
    assert not same_weights(plain, train(rpo, tmp_path, "--rpo-alpha 0.01"))


@pytest.mark.parametrize(
    ("envs", "iterations", "saves"), [(1, 12, [0, 40, 80, 96]), (3, 4, [0, 48, 96]), (7, 1, [0, 56])]
)
def test_budgets_and_triggers_count_transitions(script, tmp_path, monkeypatch, envs, iterations, saves):
    saved, save = [], Run.save
    monkeypatch.setattr(Run, "save", lambda run, **how: (saved.append(run.step), save(run, **how)))
    sizes = f"--num-envs {envs} --num-steps 8 --total-timesteps 100 --checkpoint-interval 40 --eval-interval 40"
    folder = train(script, tmp_path, f"--env-id toy_envs:Counter-v0 {sizes}")
    total = iterations * envs * 8
    assert read_json(folder / "result.json")["steps"] == total
    assert weights(folder)["optimiser.steps"] == iterations * 2 * 2
    rates = [((k + 1) * envs * 8, approx(3e-4 * (1 - k / iterations))) for k in range(iterations)]
    assert scalars(folder, "charts/learning_rate") == rates
    assert [x for _, x in scalars(folder, "charts/episodic_return")] == [6] * envs * (iterations * 8 // 3)
    assert sorted(set(saved)) == saves
    assert scalars(folder, "eval/episodic_return") == [(step, 6) for step in saves[1:]]


def test_episodes_that_end_together_are_all_logged(script, tmp_path, monkeypatch):
    monkeypatch.setattr(toy_envs.Ranked, "made", 0)
    folder = train(
        script, tmp_path, "--env-id toy_envs:Ranked-v0 --num-workers 0 --num-envs 4 --num-steps 1 --total-timesteps 4"
    )
    assert scalars(folder, "charts/episodic_return") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert read_json(folder / "result.json")["train_return"] == 2.5


def test_evaluation_does_not_change_training(script, tmp_path):
    off, rare, frequent = (train(script, tmp_path, x) for x in ("--eval-episodes 0", "", "--eval-interval 1"))
    assert [len(scalars(folder, "eval/episodic_return")) for folder in (off, rare, frequent)] == [0, 1, 6]
    assert same_weights(off, rare) and same_weights(off, frequent)
    assert read_json(off / "result.json")["eval_return"] is None


def test_evaluation_plays_the_first_n_episodes_whatever_their_length(tmp_path):
    folder = train(rpo, tmp_path, "--env-id InvertedPendulum-v5 --num-envs 3")

    def returns(count):
        args = rpo.parse_args(["--evaluate", str(folder), "--eval-episodes", str(count)])
        return rpo.score(rpo.load_policy(str(folder), args), args, []).returns.tolist()

    seven = returns(7)
    assert len(seven) == 7 and len(set(seven)) > 1 and returns(4) == seven[:4]


def test_the_run_folder(script, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "a, b")
    folder = train(script, tmp_path, "--max-episode-steps 500 --eval-episodes 1 --exp-name idea --seed 3")
    assert re.fullmatch(r"toy_envs-Target-v0__idea__3__\d{10}", folder.name)
    assert (folder / Path(script.__file__).name).read_text() == Path(script.__file__).read_text()
    config = read_json(folder / "config.json")
    assert (config["format_version"], config["tags"], config["run_key"]) == (3, ["a", "b"], None)
    assert (config["device"], config["backend"], config["args"]["seed"]) == ("cpu", "gymnasium", 3)
    assert {"torch", "gymnasium", "mujoco"} < config["versions"].keys() and "git_commit" in config
    assert read_json(folder / "result.json")["train_return"] is None  # no episode ended
    events = EventAccumulator(str(folder)).Reload()
    names = "policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac", "explained_variance"
    losses = {f"losses/{name}" for name in names}
    assert losses | {"charts/SPS", "charts/learning_rate"} < set(events.Tags()["scalars"])
    assert b"|exp_name|idea|" in events.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(script, tmp_path, monkeypatch):
    gae, calls = script.compute_gae, []
    monkeypatch.setattr(
        script, "compute_gae", lambda *x: gae(*x) * (np.nan if calls.append(0) or len(calls) == 3 else 1)
    )
    with pytest.raises(UserError, match="no longer finite"):
        train(script, tmp_path / "broken", "--checkpoint-interval 1")
    folder = only_run(tmp_path / "broken")
    assert weights(folder)["optimiser.steps"] == 2 * 4 and not (folder / "result.json").exists()
    assert same_weights(resume(script, folder), train(script, tmp_path))


def test_a_renamed_copy_trains_resumes_and_evaluates_without_jax(tmp_path):
    copy = shutil.copy(rpo.__file__, tmp_path / "my_idea.py")
    done = python("-X", "importtime", copy, *argv("runs", "--env-id Pendulum-v1 --num-envs 2"), cwd=tmp_path)
    assert "envpool" in done.stderr and "jaxlib" not in done.stderr
    folder = only_run(tmp_path / "runs")
    assert "__my_idea__" in folder.name
    assert python(copy, "--resume", folder, "--total-timesteps", 192, cwd=tmp_path).returncode == 0
    assert evaluate(rpo, folder)["eval_return"] == read_json(folder / "result.json")["eval_return"]
