"""What every script promises: one command line, one run folder, and that released run folders still open."""

import dataclasses
import importlib.util
import shutil
import signal
import sys

import numpy as np
import pytest
from helpers import ROOT, evaluate, only_run, python, read_json, resume, scalars, weights
from scripts import FIXTURES, FORMAT_1, TINY, argv, load, quick_for

from cleanrl_utils.errors import UserError

each_script = pytest.mark.parametrize("name", TINY)
DEFAULTS = {"seed": 1, "preset": None, "runs_dir": "runs", "cuda": True, "compile": True, "save_model": True}
DEFAULTS |= {"track": False, "wandb_entity": None, "capture_video": False, "render": False}
DEFAULTS |= {"resume": None, "evaluate": None, "export_onnx": False}
DEFAULTS |= {"upload_model": False, "hf_entity": None, "hf_private": False}
# Runs a script, and kills it outright when its second checkpoint is half written.
KILLED_WHILE_SAVING = """
import contextlib, os, runpy, signal, sys
from cleanrl_utils import storage

replacing, saves = storage.replacing, []

@contextlib.contextmanager
def dying(path):
    with replacing(path) as file:
        yield file
        if path.name == "checkpoint.npz":
            saves.append(path)
            if len(saves) == 2:
                file.truncate(file.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)

storage.replacing = dying
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_no_script_is_left_out():
    assert {path.stem for path in (ROOT / "cleanrl").glob("[!_]*.py")} == set(TINY)


@each_script
def test_the_shared_flags(name):
    script = load(name)
    flags = dataclasses.asdict(script.parse_args([]))
    assert (DEFAULTS | {"exp_name": name}).items() <= flags.items()
    assert {"env_id", "total_timesteps", "eval_episodes", "wandb_project_name", "max_episode_steps"} <= flags.keys()
    args = script.parse_args(["--preset", "fast", "--total_timesteps", "1e6", "--cuda", "False", "--no_compile"])
    assert (args.total_timesteps, args.cuda, args.compile) == (1_000_000, False, False)
    assert dataclasses.asdict(script.parse_args(["--preset", "fast"])) != flags | {"preset": "fast"}


@each_script
@pytest.mark.parametrize("names", [("gamma", "discounting"), ("checkpoint_interval", "save_interval")], ids=min)
def test_an_idea_with_two_published_names_takes_either(name, names):
    first, second = (vars(load(name).parse_args(["--preset", "fast", f"--{x}", "0"])) for x in names)
    assert first == second and [first[x] for x in names if x in first] == [0]


@each_script
def test_an_unknown_id_leaves_no_folder(name, tmp_path):
    with pytest.raises(UserError, match="--env-id"):
        load(name).train(load(name).parse_args(argv(name, f"--env-id Nothing-v0 --runs-dir {tmp_path}")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", quick_for("rpo_continuous_action", "fasttd3_continuous_action", "ddpg_jax"))
def test_a_renamed_copy_survives_a_kill_during_a_save(name, tmp_path, monkeypatch, capsys):
    copy, flags = shutil.copy(load(name).__file__, tmp_path / "my_idea.py"), argv(name, f"--runs-dir {tmp_path}/runs")
    killed = python("-c", KILLED_WHILE_SAVING, copy, *flags, CLEANRL_RUN_KEY="job", WANDB_TAGS="a,b")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    folder = only_run(tmp_path / "runs")
    assert not (folder / "result.json").exists() and weights(folder)

    spec = importlib.util.spec_from_file_location("my_idea", copy)
    monkeypatch.setitem(sys.modules, "my_idea", script := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(script)
    monkeypatch.setenv("CLEANRL_RUN_KEY", "job")
    script.train(script.parse_args(flags))
    with pytest.raises(SystemExit, match="0"):
        script.parse_args(flags)
    assert "is finished" in capsys.readouterr().out and only_run(tmp_path / "runs") == folder

    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    assert folder.name.split("__")[1:3] == ["my_idea", "1"]
    assert (config["format_version"], config["tags"], config["run_key"]) == (3, ["a", "b"], "job")
    assert {"versions", "git_commit", "device", "backend"} <= config.keys()
    files = {path.name for path in folder.iterdir() if not path.name.startswith("events.out.tfevents.")}
    files -= {"robot.mjz"} if name == "ppo_own_robot" else set()
    assert files == {".lock", "config.json", "my_idea.py", "checkpoint.npz", "policy.npz", "result.json"}
    assert (folder / "my_idea.py").read_text() == copy.read_text()
    steps, returns = zip(*scalars(folder, "charts/episodic_return"), strict=True)
    assert list(steps) == sorted(set(steps)) and result["train_return"] == pytest.approx(np.mean(returns), rel=1e-5)
    assert scalars(folder, "eval/episodic_return") == [(result["steps"], pytest.approx(result["eval_return"]))]
    of_the_task = {key for key in result if "success" in key or key.endswith("_speed")}
    of_the_task |= {"eval_fall_rate", "eval_tracking_share"}
    assert result.keys() - of_the_task == {"steps", "seconds", "compile_seconds", "train_return", "eval_return"}


# Those that are slow here resume a stopped run of that format in test_release.py.
@pytest.mark.parametrize("name", quick_for(*FORMAT_1.keys() - {"ppo_playground", "sac_playground"}, among=FORMAT_1))
def test_a_finished_run_folder_in_format_1_plays_and_resumes(name, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", tmp_path)
    script, folder = load(name), only_run(tmp_path)
    result, episodes = read_json(folder / "result.json"), scalars(folder, "charts/episodic_return")
    played = evaluate(script, folder)
    assert played["eval_return"] == pytest.approx(result["eval_return"], rel=1e-3)
    assert {"eval_return", "eval_return_std", "episodes"} <= played.keys()
    total = read_json(folder / "config.json")["args"]["total_timesteps"]
    resume(script, folder, f"--total-timesteps {2 * total} --eval-episodes 0")
    assert read_json(folder / "result.json")["steps"] == 2 * result["steps"]
    assert read_json(folder / "config.json")["resumed_at"] == [result["steps"]]
    assert episodes and scalars(folder, "charts/episodic_return")[: len(episodes)] == episodes
