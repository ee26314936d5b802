"""Stopping, saving and going on."""

import shutil
import zipfile

import filelock
import numpy as np
import pytest
from helpers import (
    TINY,
    Launcher,
    argv,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    train,
    weights,
)

from cleanrl import ppo_continuous_action as ppo
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import storage
from cleanrl_utils.errors import UserError

TAGS = ("charts/episodic_return", "charts/learning_rate", "losses/value_loss", "eval/episodic_return")


def stopped(script, runs, flags):
    return Launcher(script, TINY).stopped(runs, flags)


def assert_same_run(first, second):
    assert same_weights(first, second)
    assert [scalars(first, tag) for tag in TAGS] == [scalars(second, tag) for tag in TAGS]
    results = [{**read_json(folder / "result.json"), "seconds": 0, "compile_seconds": 0} for folder in (first, second)]
    assert results[0] == results[1]


@pytest.mark.parametrize("task", ["dm_control/walker-run-v0", "dm_control/lqr-lqr_2_1-v0", "Hopper-v5", "Pendulum-v1"])
def test_resuming_is_exact_in_the_middle_of_episodes(script, tmp_path, task):
    flags = (
        f"--env-id {task} --env-backend gymnasium --num-envs 3 --max-episode-steps 25 --stagger --total-timesteps 240"
    )
    folder = stopped(script, tmp_path / "cut", flags)
    assert not (folder / "result.json").exists()
    assert_same_run(resume(script, folder), train(script, tmp_path, flags))


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signalled_process_resumes_with_no_step_logged_twice(tmp_path, name, status):
    flags = "--checkpoint-interval 48"  # the kill comes two logged iterations after a checkpoint
    done = python(rpo.__file__, *argv(tmp_path / "cut", flags), TOY_SIGNAL=f"90 {name}" if status < 0 else f"40 {name}")
    assert done.returncode == status and "Traceback" not in done.stderr
    assert_same_run(resume(rpo, only_run(tmp_path / "cut")), train(rpo, tmp_path, flags))


def test_a_simulator_that_cannot_be_restored_starts_new_episodes(tmp_path, capsys):
    folder = stopped(rpo, tmp_path, "--env-id toy_envs:Unseedable-v0 --max-episode-steps 20")
    resume(rpo, folder)
    assert "new episodes" in capsys.readouterr().out
    assert [step for step, _ in scalars(folder, "charts/episodic_return")] == [20, 52, 72, 92]
    assert weights(folder)["optimiser.steps"] == 6 * 4


def test_a_larger_total_extends_a_finished_run_on_a_new_schedule(script, tmp_path, capsys):
    folder = train(script, tmp_path)
    with pytest.raises(SystemExit, match="0"):
        resume(script, folder)
    assert "is finished" in capsys.readouterr().out
    resume(script, folder, "--total-timesteps 192")
    assert scalars(folder, "charts/learning_rate")[6] == (112, pytest.approx(1.5e-4))
    assert [step for step, _ in scalars(folder, "eval/episodic_return")] == [96, 192]
    assert read_json(folder / "config.json")["args"]["total_timesteps"] == read_json(folder / "result.json")["steps"]


def test_a_run_key_resumes_its_run_and_then_exits_at_once(tmp_path, monkeypatch):
    whole = train(rpo, tmp_path / "whole")
    monkeypatch.setenv("CLEANRL_RUN_KEY", "one")
    folder = stopped(rpo, tmp_path / "runs", "")
    assert train(rpo, tmp_path / "runs") == folder and same_weights(folder, whole)
    with pytest.raises(SystemExit, match="0"):
        train(rpo, tmp_path / "runs")
    monkeypatch.setenv("CLEANRL_RUN_KEY", "two")
    assert train(rpo, tmp_path / "runs") != folder


def test_an_edited_script_is_kept_beside_the_first(tmp_path):
    folder = train(rpo, tmp_path)
    (folder / "rpo_continuous_action.py").write_text("# as it was\n")
    resume(rpo, folder, "--total-timesteps 112")
    assert (folder / "rpo_continuous_action.py").read_text() == "# as it was\n"
    assert "def train" in (folder / "rpo_continuous_action.2.py").read_text()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    storage.save_tree(tmp_path / "a.npz", {"x": [np.arange(3), None, 0.1]})
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(UserError, match="No space left"):
        storage.save_tree(tmp_path / "a.npz", {"x": 2})
    array, *rest = storage.load_tree(only_run(tmp_path))["x"]
    assert (array.tolist(), rest) == ([0, 1, 2], [None, 0.1])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was executed",)


def flip_a_bit(path):
    """In an array, since nothing reads some fields of an archive's headers."""
    with zipfile.ZipFile(path) as archive:
        entry = max(archive.infolist()[1:], key=lambda entry: entry.file_size)
    data = bytearray(path.read_bytes())
    data[entry.header_offset + entry.file_size] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("name", "reopen"), [("checkpoint.npz", resume), ("policy.npz", evaluate)])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_bit, "damaged"),
        (lambda path: np.savez(path, tree=np.array([Trap()])), "damaged"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: shutil.copy(train(rpo, path.parent.parent) / path.name, path), "another run"),
        (lambda path: storage.save_tree(path, {**storage.load_tree(path), "state": {}}), "does not fit"),
        (lambda path: (path.parent / "config.json").write_text("{"), "config.json"),
        (lambda path: (path.parent / "config.json").write_text('{"format_version": 99}'), "upgrade"),
    ],
)
def test_a_damaged_run_is_refused_and_left_alone(tmp_path, name, reopen, harm, message):
    folder = stopped(rpo, tmp_path, "")
    harm(folder / name)
    before = {path: path.read_bytes() for path in folder.glob("[!.]*")}
    with pytest.raises(UserError, match=message):
        reopen(rpo, folder)
    assert before == {path: path.read_bytes() for path in folder.glob("[!.]*")}


def test_what_resume_refuses(tmp_path):
    folder = stopped(ppo, tmp_path, "")
    with pytest.raises(UserError, match=r"another script \(ppo_continuous_action.py\)"):
        resume(rpo, folder)
    with pytest.raises(UserError, match=r"own --gamma \(0.99\)"):
        resume(ppo, folder, "--gamma 0.9")
    with pytest.raises(UserError, match="cover the 32 transitions"):
        resume(ppo, folder, "--total-timesteps 31")
    with filelock.FileLock(folder / ".lock"), pytest.raises(UserError, match="still running"):
        resume(ppo, folder)
