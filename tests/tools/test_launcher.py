"""The launcher on this machine, with real child processes."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from helpers import ROOT, TINY, only_run, read_json, same_weights, scalars, train, user_env
from run_makers import own_run
from scripts import load
from tool_helpers import python_unheard

from cleanrl import fasttd3_multitask as multitask
from cleanrl import fasttd3_playground as fasttd3
from cleanrl import ppo_continuous_action as ppo
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.benchmark import __main__ as benchmark
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import UserError

# Any program will do. This one records how it was called, and fails on the id "bad".
PROGRAM = """
import json, os, sys, time
time.sleep(0.2)
seen = {"argv": sys.argv[1:], "cores": sorted(os.sched_getaffinity(0)), **os.environ}
with open("calls", "a") as file:
    print(json.dumps(seen), file=file)
sys.exit("it broke" if "bad" in sys.argv else 0)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    Path("my program.py").write_text(PROGRAM)

    def launch(flags, extra=""):
        return benchmark.main(
            ["--command", f"{shlex.quote(sys.executable)} 'my program.py' {extra}", *shlex.split(flags)]
        )

    return launch


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()] if Path("calls").exists() else []


def test_without_workers_it_only_prints_seed_by_seed(launch, capsys):
    assert launch("--env-ids A B --num-seeds 2 --start-seed 5") == 0 and not calls()
    printed = [line.split()[-3::2] for line in capsys.readouterr().out.splitlines() if "--seed" in line]
    assert printed == [["A", "5"], ["B", "5"], ["A", "6"], ["B", "6"]]


def test_failures_are_listed_and_only_they_run_again(launch, capsys):
    assert launch("--env-ids good bad --num-seeds 2 --workers 2") == 1
    errors = capsys.readouterr().err
    assert "bad seed 1 (status 1): it broke" in errors and "bad seed 2" in errors and "good" not in errors
    assert len(list(Path("logs").glob("*.log"))) == len({call["CLEANRL_RUN_KEY"] for call in calls()}) == 4
    assert launch("--env-ids good bad --num-seeds 2 --workers 1") == 1
    assert [call["argv"][1] for call in calls()[4:]] == ["bad", "bad"]
    assert launch("--env-ids good --num-seeds 2 --workers 1", "--gamma 1") == 0 and len(calls()) == 8  # a new command


def test_workers_share_the_cores(launch):
    cores = sorted(os.sched_getaffinity(0))
    assert launch("--env-ids A --num-seeds 2 --workers 2") == 0
    shares = {tuple(call["cores"]) for call in calls()}
    assert sorted(core for share in shares for core in share) == cores
    assert all(call["OMP_NUM_THREADS"] == str(len(call["cores"])) for call in calls())
    assert jobs.share_cores(10_000) == [[core] for core in cores]


def test_shell_characters_stay_text(launch):
    env_id = "a b/../$(touch hit);'c\""
    assert launch(f"--env-ids {shlex.quote(env_id)} --num-seeds 1 --workers 1", "--name '$HOME; `x`'") == 0
    assert calls()[0]["argv"] == ["--name", "$HOME; `x`", "--env-id", env_id, "--seed", "1"]
    assert sorted(os.listdir()) == ["calls", "logs", "my program.py"]


def test_tags(launch, monkeypatch):
    def git(line):
        subprocess.run(["git", "-c", "user.name=x", "-c", "user.email=x@example.org", *line.split()], check=True)

    def search(url, timeout):  # a DOUBLE of GitHub's search
        assert "repo%3Ame%2Fmine" in url and timeout
        return io.StringIO('{"items": [{"number": 7}]}')

    def offline(url, timeout):
        raise TimeoutError

    monkeypatch.setattr(urllib.request, "urlopen", search)
    assert benchmark.version_tags() == []
    git("init -q")
    git("commit -q --allow-empty -m x")
    assert benchmark.version_tags()[0].startswith("no-tag-1-g")
    git("tag v1")
    git("remote add origin git@github.com:me/mine.git")
    monkeypatch.setenv("WANDB_TAGS", "mine")
    launch("--env-ids A --num-seeds 1 --workers 1")
    launch("--env-ids B --num-seeds 1 --workers 1 --no-auto-tag")
    assert [call["WANDB_TAGS"] for call in calls()] == ["mine,v1,pr-7", "mine"]
    monkeypatch.setattr(urllib.request, "urlopen", offline)
    assert benchmark.version_tags() == ["v1"]


def test_a_new_tag_runs_again_and_a_new_commit_does_not(launch, monkeypatch):
    def runs_again(mine, *automatic):
        before = len(calls())
        monkeypatch.setenv("WANDB_TAGS", mine)
        monkeypatch.setattr(benchmark, "version_tags", lambda: list(automatic))
        assert launch("--env-ids A --num-seeds 1 --workers 1") == 0
        return len(calls()) > before

    assert runs_again("", "no-tag-1-gabc")
    assert not runs_again("", "no-tag-2-gdef")
    assert runs_again("", "v1")
    assert runs_again("", "v1-1-g123", "pr-7")
    assert not runs_again("", "v1-2-g456")  # as when the search for the pull request fails
    assert runs_again("mine", "v1")
    assert not runs_again("mine", "v1-3-g789")
    assert len({call["CLEANRL_RUN_KEY"] for call in calls()}) == 4


@pytest.mark.parametrize(("tags", "found"), [("", True), ("v1", True), ("v2", False)])
def test_a_released_run_is_found_by_its_key_unless_it_lacks_a_tag(tmp_path, monkeypatch, tags, found):
    released_key = "0a1640833c0cb263"  # of `train --env-id A --seed 1`
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_TAGS", tags)
    path = own_run(Path("runs"), "a", "A", 1, [1], tags=["v1", "other"]) / "config.json"
    path.write_text(json.dumps(read_json(path) | {"run_key": released_key}))
    (own_run(Path("runs"), "a", "A", 2, [1]) / "config.json").write_text('{"format_version": 1}')
    monkeypatch.setattr(jobs, "run_all", lambda planned, *_: planned[0].key)
    key = benchmark.main(["--command", "train", "--env-ids", "A", "--workers", "1", "--no-auto-tag"])
    assert (key == released_key) == found


def test_a_closed_output_does_not_stop_the_launcher(launch):
    command = shlex.join([sys.executable, "my program.py"])
    flags = ["--command", command, "--env-ids", "A", "--num-seeds", "2", "--workers", "2"]
    assert python_unheard("-m", "cleanrl_utils.benchmark", *flags, cwd=".") == 0
    assert len(list(Path("logs").glob("*.done"))) == 2


@pytest.mark.parametrize(
    ("flags", "extra", "message"),
    [
        ("--env-ids A A", "", "twice"),
        ("--env-ids A --num-seeds 0", "", "--num-seeds"),
        ("--env-ids A --num-seeds 1e10", "", "--num-seeds must be from 1 to 10,000"),
        ("--env-ids A", "--seed 3", "leave --seed out"),
        ("--env-ids A", "'open", "check its quotes"),
        ("--env-ids A --slurm-ntasks 1", "", "--slurm-template-path"),
        ("--env-ids A --workers 1 --command no-such-program", "", "cannot start.*--command"),
        (f"--env-ids A --workers 1 --log-dir {__file__}/logs", "", "--log-dir"),
    ],
)
def test_bad_input(launch, flags, extra, message):
    with pytest.raises(UserError, match=message):
        launch(flags, extra)


def test_ctrl_c_stops_a_run_and_the_same_command_resumes_it(launch):
    hill = shlex.join([sys.executable, str(ROOT / "tests/support/hill.py"), "--gate", "open"])
    flags = ["--env-ids", "Hill-1", "--num-seeds", "1", "--workers", "1", "--no-auto-tag", "--command", hill]
    command = [sys.executable, "-m", "cleanrl_utils.benchmark", *flags]
    with subprocess.Popen(
        command, env=user_env(), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as first:
        while not list(Path().glob("runs/*/checkpoint.npz")):
            assert first.poll() is None
            time.sleep(0.02)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    Path("open").touch()
    assert benchmark.main(flags) == 0
    assert read_json(only_run(Path("runs")) / "result.json")["steps"] == 20


@pytest.mark.slow
def test_ctrl_c_saves_and_the_same_command_finishes_the_run(tmp_path):
    long_run = "--total-timesteps 1600"
    script = shlex.join([sys.executable, rpo.__file__, *TINY.split()[2:], *long_run.split()])
    flags = ["--env-ids", "toy_envs:Target-v0", "--num-seeds", "1", "--workers", "1", "--no-auto-tag"]
    command = [sys.executable, "-m", "cleanrl_utils.benchmark", *flags, "--command", script]
    options = {"cwd": tmp_path, "env": user_env(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as first:
        while not any("global_step" in log.read_text() for log in tmp_path.glob("logs/*.log")):
            assert first.poll() is None
            time.sleep(0.02)
        first.send_signal(signal.SIGINT)
        assert "The same command continues" in first.communicate()[0]
    folder = only_run(tmp_path / "runs")
    assert first.returncode == 130 and not (folder / "result.json").exists()
    assert subprocess.run(command, **options).returncode == 0 and only_run(tmp_path / "runs") == folder
    assert read_json(folder / "config.json")["resumed_at"][0] > 0 and len(scalars(folder, "charts/SPS")) == 100
    assert same_weights(folder, train(rpo, tmp_path / "whole", long_run))
    assert "Skipping 1 finished" in subprocess.run(command, **options).stdout


@pytest.mark.parametrize(
    ("name", "scripts", "count"),
    [("ppo", [ppo], 3 * (6 + 48) + 10 * 61), ("rpo", [rpo], 10 * (61 + 7)), ("fasttd3", [fasttd3, multitask], 42 + 12)],
)
def test_the_published_experiments_list_runs_that_the_scripts_accept(name, scripts, count):
    import gymnasium
    import shimmy  # noqa: F401

    env = user_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    line = ["bash", f"benchmark/{name}.sh", "--workers", "0", "--no-auto-tag"]
    output = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stdout
    listed = [shlex.split(line) for line in output.splitlines() if "--seed" in line]
    by_path = {Path(script.__file__): script for script in scripts}
    assert len(listed) == count and {ROOT / words[1] for words in listed} == set(by_path)
    others = {words[-3] for words in listed} - {*gymnasium.registry, *multitask.TASK_SETS}
    assert all(fasttd3.cli.matching(fasttd3.TASKS, task) for task in others)
    for path, *flags in {tuple(words[1:-4]) for words in listed}:
        by_path[ROOT / path].parse_args(flags).check()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("discrete", 3 * (9 + 6)),
        ("locomotion", 3 * 4),
        pytest.param("dm_control", 2 * 38, marks=pytest.mark.slow),
        pytest.param("playground_fast", 25 + 2 * 8, marks=pytest.mark.slow),
    ],
)
def test_the_other_experiments_do_too(name, count):
    env = user_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    line = ["bash", f"benchmark/{name}.sh", "--workers", "0", "--no-auto-tag"]
    output = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stdout
    listed = [shlex.split(line) for line in output.splitlines() if "--seed" in line]
    assert len(listed) == count
    for _, path, *flags in listed:
        load(Path(path).stem).parse_args(flags).check()


def test_a_sweep_runs_every_combination(launch, capsys):
    assert launch("--env-ids A --num-seeds 1 --workers 1 --sweep learning_rate=1e-3,-1 'sizes=4 4,8'") == 0
    assert [" ".join(call["argv"][:-4]) for call in calls()] == [
        f"--learning-rate={rate} --sizes{sizes}" for rate in ("1e-3", "-1") for sizes in (" 4 4", "=8")
    ]
    assert "finished A seed 1 --learning-rate=-1 --sizes=8" in capsys.readouterr().out


@pytest.mark.parametrize("sweep", ["x", "x=1,1", "x=1 x=2", "seed=1,2", "gamma=1,2", "impl=a env-backend=b", '"x=\'"'])
def test_a_bad_sweep_is_refused(launch, sweep):
    with pytest.raises(UserError, match="--sweep"):
        launch(f"--env-ids A --workers 1 --sweep {sweep}", "--gamma 1")
    assert not calls()
