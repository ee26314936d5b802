"""The tuner, with real child processes. Most run hill.py, a DOUBLE whose scores are known."""

import math
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import pytest
from helpers import ROOT, TINY, read_json, user_env
from optuna.trial import TrialState
from tool_helpers import table

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.benchmark import __main__ as benchmark
from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops.model import Series
from cleanrl_utils.tuner import Tuner, report, search_space
from cleanrl_utils.tuner import __main__ as command_line
from cleanrl_utils.tuner.objective import Objective

HILL = str(ROOT / "tests/support/hill.py")
DEFAULTS = {"x": 0.0, "gamma": 0.99, "count": 4, "sizes": [8], "anneal": True, "limit": None}
pytestmark = pytest.mark.usefixtures("runs")


def words(flags, extra=""):
    command = f"{shlex.join([sys.executable, HILL])} {extra}"
    return ["--command", command, *shlex.split(f"--metric eval/score --study-name s --num-seeds 1 {flags}")]


def listed(*values, name="x", **constants):
    """A space whose trials 1, 2, 3 and so on take these values. The tuner's survey draws further ones."""
    return lambda trial: {name: values[(trial.number - 1) % len(values)], **constants}


def hill(params_fn, scores=None, script=HILL, **more):
    settings = {"metric_last_n_average_window": 1, "study_name": "s", "test_seeds": 0} | more
    return Tuner(script, "eval/score", scores or {"Hill-1": None}, params_fn, **settings)


def configs(name="*"):
    return [read_json(path) for path in sorted(Path("studies/s/runs").glob(f"{name}/*/config.json"))]


def launched(flags, extra=""):
    command = [sys.executable, "-m", "cleanrl_utils.tuner", *words(flags, extra)]
    hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    return subprocess.Popen(
        command, env=user_env(), preexec_fn=hearing, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_sampled_value_reaches_its_run_and_the_winner_meets_fresh_seeds(capsys):
    space = "--space x=2..4 gamma=0.9..0.999:near1 count=1..9 'sizes=4 4,16' anneal=True,False"
    command_line.main(words(f"{space} --env-ids Hill-1 --num-trials 3 --test-seeds 2 --workers 2"))
    titles, defaults, *sampled = table("studies/s/trials.csv")
    assert titles == ["trial", "outcome", "value", "x", "gamma", "count", "sizes", "anneal"]
    assert defaults == ["0", "complete", "92.0", *["default"] * 5]
    for number, _, value, *flags in sampled:
        (args,) = (config["args"] for config in configs(f"trial-{number}"))
        assert flags == [str(args[name]).strip("[]").replace(",", "") for name in titles[3:]]
        assert float(value) == pytest.approx(101 - (args["x"] - 3) ** 2) and args["seed"] == 1001
    winner = max(sampled, key=lambda row: float(row[2]))
    assert [x["args"]["seed"] for name in ("0", winner[0]) for x in configs(f"fresh-{name}")] == [1, 2, 1, 2]
    printed = capsys.readouterr().out
    assert "91.5 [85.15, 97.85]" in printed  # 92 and 91: t(1) is 12.706, and the standard error 0.5
    assert "the winner beats the defaults" in printed and f"hill.py --x={winner[3]} --gamma={winner[4]}" in printed
    assert "History" in Path("studies/s/report.html").read_text()


def test_a_crash_or_a_nan_fails_that_trial_alone():
    tuner = hill(listed("crash", "nan", "<b>=1", name="mishap", x=3.0))
    assert tuner.tune(4, 1).value == 101
    assert [trial.state.name for trial in tuner.study.trials] == ["COMPLETE", "FAIL", "FAIL", "COMPLETE"]
    assert configs("trial-0")[0]["args"]["x"] == 3  # a constant holds for the defaults too
    page = Path("studies/s/report.html").read_text()
    assert "it broke" in page and "not finite" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_a_value_by_hand():
    objective = Objective("m", {"A": [0, 100], "B": [100, 200]}, "maximize", "min", 1, None)
    series = Series(np.array([1]), np.array([1.0]), np.array([184.0]), 1)
    assert objective.score("B", series) == pytest.approx(0.84)
    assert objective.value({(1, "A"): 0.9, (1, "B"): 0.8, (2, "A"): 0.4, (2, "B"): 0.7}) == pytest.approx(0.6)


@pytest.mark.slow
def test_envs_are_normalised_and_aggregated_and_seeds_averaged():
    """The defaults score 92 and 91 on Hill-1, and twice that on Hill-2."""
    tuner = hill(listed(1.0, 2.0), {"Hill-1": [0, 100], "Hill-2": [100, 200]}, aggregation_type="min")
    assert tuner.tune(1, 2).value == pytest.approx((0.84 + 0.82) / 2)


def test_a_hopeless_run_is_stopped_midway():
    """The second run could never finish, since its gate stays shut."""
    tuner = hill(
        lambda trial: {"x": 30.0, "gate": "shut"} if trial.number == 1 else {},
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    tuner.tune(2, 2)
    pruned = tuner.study.trials[1]
    assert pruned.state == TrialState.PRUNED and pruned.intermediate_values == {0: (101 - 27**2) / 2}
    assert len(configs("trial-1")) == 1 and not list(Path("studies/s/runs/trial-1").glob("*/result.json"))


def test_the_time_to_a_score(capsys):
    """A run of x = 3 passes 60 at step 12, before the gate. One of x = 30 never does."""
    settings = [{"x": 30.0}, {"x": 3.0, "pause": 0.0, "gate": "shut"}]
    tuner = hill(lambda trial: settings[trial.number % 2 - 1], time_to=60, script=[sys.executable, HILL, "--pause=0.1"])
    best = tuner.tune(3, 1)
    assert [trial.state.name for trial in tuner.study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert best.number == 2 and tuner.study.trials[0].value >= 1.3  # the defaults pass it at step 14
    assert "has not been run on fresh seeds" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stopped_study_goes_on_with_the_same_run(number):
    flags = "--space x=2..4 --env-ids Hill-1 --num-trials 2 --test-seeds 0"
    first = launched(flags, "--gate open")
    wait_until(lambda: list(Path("studies").glob("s/runs/trial-0/*/checkpoint.npz")))
    first.send_signal(number)
    first.communicate(timeout=60)
    assert first.returncode == (130 if number == signal.SIGINT else -9)
    Path("open").touch()
    command_line.main(words(flags, "--gate open"))
    assert [row[1] for row in table("studies/s/trials.csv")[1:]] == ["complete", "complete"]
    assert len(configs("trial-0")) == 1 and ("resumed_at" in configs("trial-0")[0]) == (number == signal.SIGINT)


@pytest.mark.slow
def test_two_processes_share_a_study():
    workers = [launched("--space x=2..4 --env-id Hill-1 --num-trials 4 --test-seeds 1", "--gate open") for _ in "ab"]
    wait_until(lambda: len(list(Path("studies").glob("s/runs/*/*/config.json"))) == 2)
    Path("open").touch()
    outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert all(" started: " in output for output in outputs) and "".join(outputs).count(" started: ") == 4
    assert len({config["args"]["x"] for config in configs("trial-*")}) == 4 and len(configs("fresh-*")) == 2


def test_a_run_that_something_else_stops_is_started_again():
    assert hill(listed(1.0, 2.0, mishap="sigterm")).tune(1, 1).value == 92
    assert Path("happened").exists()


def test_a_full_disk_stops_the_study_and_fails_no_trial():
    with pytest.raises(UserError, match="Make room on the disk"):
        hill(listed(1.0, 2.0, mishap="full")).tune(2, 1)
    (tuner := hill(listed(1.0, 2.0, mishap="full"))).tune(2, 1)
    assert [trial.value for trial in tuner.study.trials] == [92, 97]


@pytest.mark.parametrize("written_after", [0, 2])
def test_a_journal_that_was_cut_short_opens(written_after):
    hill(listed(1.0, 2.0)).tune(1, 1)
    journal = Path("studies/s/journal.log")
    *lines, last = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([*lines, last[:50], *[lines[1]] * written_after]))
    assert hill(listed(1.0, 2.0)).tune(2, 1).value == 97
    stock = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal)))
    assert [trial.value for trial in optuna.load_study(study_name="s", storage=stock).trials] == [92, 97]


def test_a_trial_in_another_folder_is_left_alone_until_its_worker_falls_silent(monkeypatch):
    def worker(place):
        return hill(listed(1.0, 2.0), storage="sqlite:///a.db", studies_dir=place)

    (first := worker("first"))._open(1)
    claim = first._claim(2)
    assert worker("second").tune(2, 1).number == 1
    assert os.listdir("second/s/runs") == ["trial-1"]
    monkeypatch.setattr("cleanrl_utils.tuner.study.SILENCE", 0)
    (second := worker("second")).tune(2, 1)
    assert second.study.trials[claim.trial.number].value == 92


def test_a_study_keeps_its_meaning():
    hill(listed(1.0, 2.0)).tune(1, 1)
    with pytest.raises(UserError, match=r"differs from this one \(num_seeds was 1\)"):
        hill(listed(1.0, 2.0)).tune(2, 2)


def test_a_database_and_a_sampler_of_the_users():
    sampler = optuna.samplers.GridSampler({"p": [3.0]})
    space = lambda trial: {"position": trial.suggest_float("p", 0, 5)}  # noqa: E731
    assert hill(space, storage="sqlite:///a.db", sampler=sampler).tune(9, 1).params == {"p": 3}
    assert len(configs()) == 2  # the defaults, and all of the grid
    assert optuna.load_study(study_name="s", storage="sqlite:///a.db").best_value == 101


@pytest.mark.parametrize(
    ("flags", "extra", "message"),
    [
        ("--space gama=1,2", "", "no flag --gama; did you mean --gamma"),
        ("--space x=1,2 position=3,4", "", "one flag twice, as --position and --x"),
        ("--space x=1,2", "--cuont 3", "cuont"),
        ("--space x=1,2", "--runs-dir r", "leave --runs-dir out"),
        ("--space x=1,2 --env-ids Hill-2", "", "needs target scores"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, extra, message):
    with pytest.raises(UserError, match=message):
        command_line.main(words(f"--env-id Hill-1 {flags}", extra))
    assert not Path("studies").exists()


@pytest.mark.parametrize(
    "text",
    [
        *("x", "x=", "x=1,,2", "x=1,1", "x=2..1", "x=a..b", "x=0..1e999", "x=0..1:log", "x=0..1:near1", "x=0..1:ln"),
        *("count=0.5..3", "anneal=0..1", "seed=1,2"),
    ],
)
def test_a_bad_space_is_refused(text):
    with pytest.raises(UserError, match="--space"):
        search_space.parse([text], DEFAULTS)


def test_draws_have_the_flags_type_and_scale():
    draw = search_space.parse(["x=1..10000:log", "gamma=0.9..0.9999:near1", "count=1..1e2", "limit=1..3"], DEFAULTS)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    draws = [draw(study.ask()) for _ in range(300)]
    assert {tuple(map(type, flags.values())) for flags in draws} == {(float, float, int, int)}
    assert 50 < np.median([flags["x"] for flags in draws]) < 200
    assert 0.995 < np.median([flags["gamma"] for flags in draws]) < 0.998  # 1 - sqrt(0.1 x 0.0001) = 0.9968


def test_trial_0_is_given_only_the_defaults_that_are_parameters_within_the_space():
    def space(trial):
        return {
            "gamma": trial.suggest_float("gamma", 0.9, 1),
            "x": trial.suggest_float("x", 1, 2),
            "count": 2 ** trial.suggest_int("count", 1, 5),
            "total-timesteps": 5,
        }

    survey = search_space.survey(space)
    assert survey.constants == {"total_timesteps": 5} and survey.defaults([DEFAULTS]) == {"gamma": 0.99}
    assert survey.defaults([DEFAULTS, DEFAULTS | {"gamma": 0.95}]) == {}


def test_one_lucky_episode_does_not_reach_a_score():
    values = np.array([100.0] + [0] * 9 + [100] * 10)
    series = Series(np.arange(1, 21), np.arange(20.0), values, 20)
    assert Objective("m", {"E": None}, "maximize", "average", 10, 50).seconds("E", series) == 14
    assert Objective("m", {"E": None}, "minimize", "average", 10, -1).seconds("E", series) == math.inf


def test_the_flag_that_matters_is_the_important_one():
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: -(trial.suggest_float("x", -1, 1) ** 2) + 0 * trial.suggest_float("y", 0, 1), 80)
    assert float(report.importance(study).rows["x"][0]) > 0.8


@pytest.mark.parametrize(
    ("winner", "text"),
    [([5, 6, 7], "is not clearly better"), ([15, 16, 17], "beats the defaults"), ([15, math.nan, 17], "in 2 of 3")],
)
def test_the_verdict(winner, text):
    retests = [report.Retest("", None, winner), report.Retest("", None, [4, 6, 7])]
    assert text in report.verdict(retests, Objective("m", {"E": None}, "maximize", "average", None, None))


@pytest.mark.slow
def test_the_launcher_starts_workers_that_tune_a_real_script():
    """As through Slurm, where a template adds the same --env-id and --seed."""
    _, _, *sizes = TINY.split()  # without its --env-id
    script = shlex.join([sys.executable, rpo.__file__, *sizes, "--max-episode-steps", "10"])
    flags = "--space learning-rate=1e-4..1e-2:log --num-trials 3 --num-seeds 1 --test-seeds 2 --study-name s"
    tuner = shlex.join([sys.executable, "-m", "cleanrl_utils.tuner", "--command", script, *flags.split()])
    assert benchmark.main(["--command", tuner, "--env-ids", "Pendulum-v1", "--num-seeds", "2", "--workers", "2"]) == 0
    rates = [row[3] for row in table("studies/s/trials.csv")[2:]]
    assert [str(config["args"]["learning_rate"]) for config in configs("trial-[12]")] == rates and len(rates) == 2


@pytest.mark.slow
def test_each_trial_is_a_wandb_run(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    hill(listed(1.0, 2.0), wandb_kwargs={"project": "p"}).tune(2, 1)
    logs = [path.read_bytes() for path in Path("studies/s").glob("wandb/offline-run-*/*.wandb")]
    assert len(logs) == 2 and all(b"Hill-1_return" in log and b"aggregated_normalized_score" in log for log in logs)
