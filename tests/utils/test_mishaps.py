"""A full disk, a closed pipe, a cut log, a typing error and a hung env lose no work, and mislead nobody."""

import json
import os
import signal
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
from helpers import TINY, Launcher, argv, only_run, read_json, resume, same_weights, scalars, train, user_env

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import export, storage
from cleanrl_utils.errors import UserError
from cleanrl_utils.training import Run

RPO = Launcher(rpo, TINY)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), TypeError("a fault in state_dict")])
def test_a_save_that_fails_after_sigterm_does_not_promise_a_resume(error, tmp_path, monkeypatch, capsys):
    def fail(*_, **keywords):
        raise error

    def signalled(run, interval, show):
        signal.raise_signal(signal.SIGTERM)
        monkeypatch.setattr(*((os, "fsync") if isinstance(error, OSError) else (rpo.Policy, "state_dict")), fail)

    monkeypatch.setattr(Run, "end_iteration", signalled)
    with pytest.raises((UserError, TypeError), match=r"No space left|a fault"):
        train(rpo, tmp_path)
    assert "Continue" not in capsys.readouterr().err
    assert storage.load_tree(only_run(tmp_path) / "checkpoint.npz")["step"] == 0


@pytest.mark.parametrize("full", ["events.out.tfevents.1", ".rpo_continuous_action.py.partial"])
def test_a_full_disk_under_the_log_or_the_scripts_copy_gives_one_line(full, tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    (folder / full).symlink_to("/dev/full")
    monkeypatch.setattr("cleanrl_utils.training.folder._new_folder", lambda args: folder)
    monkeypatch.setattr("cleanrl_utils.training.logger.time.time", lambda: 1)
    with pytest.raises(UserError, match=r"cannot write .*check the disk's space"):
        train(rpo, tmp_path)


@pytest.mark.parametrize("lost", [1, 9, 30])
def test_resuming_on_a_log_that_was_cut_short_keeps_it_readable(lost, tmp_path):
    folder = RPO.stopped(tmp_path)
    os.truncate(log := next(folder.glob("events.*")), log.stat().st_size - lost)
    assert [step for step, _ in scalars(resume(rpo, folder), "losses/value_loss")] == [16, 48, 64, 80, 96]


def test_a_mistyped_total_can_be_lowered_again(tmp_path):
    folder = train(rpo, tmp_path)
    first = read_json(folder / "result.json")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Run, "is_stopping", lambda run: signal.raise_signal(signal.SIGTERM) or True)
        resume(rpo, folder, "--total-timesteps 1e9")
    assert read_json(resume(rpo, folder, "--total-timesteps 96") / "result.json") == first | {
        "seconds": pytest.approx(0, abs=99)
    }
    stopped = RPO.stopped(tmp_path / "other", "--no-anneal-lr")
    assert same_weights(
        resume(rpo, stopped, "--total-timesteps 64"), train(rpo, tmp_path, "--no-anneal-lr --total-timesteps 64")
    )


def test_the_lock_is_taken_before_the_checkpoint_is_read(tmp_path, monkeypatch):
    folder, load_tree, reads = RPO.stopped(tmp_path), storage.load_tree, []

    def checked(*inputs):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(folder / ".lock", timeout=0).acquire()
        reads.append(inputs)
        return load_tree(*inputs)

    monkeypatch.setattr(storage, "load_tree", checked)
    assert resume(rpo, folder) and reads


def test_training_outlives_a_closed_output(tmp_path):
    command = [sys.executable, rpo.__file__, *argv(tmp_path)]
    process = subprocess.Popen(command, env=user_env(), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0) and (only_run(tmp_path) / "result.json").exists()


HANGS = """
import ctypes, gymnasium, toy_envs

class Hangs(toy_envs.Target):
    def step(self, action):
        if self.total_steps == 20:
            print("hung", flush=True)
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):  # a deadlock in compiled code, where Python's signal handlers never run
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        return super().step(action)

gymnasium.register("Hangs-v0", Hangs, max_episode_steps=10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's mutex")
def test_a_second_sigterm_ends_a_hung_env_but_an_echo_of_the_first_does_not(tmp_path):
    (tmp_path / "hanging.py").write_text(HANGS)
    command = [sys.executable, rpo.__file__, *argv("runs", "--env-id hanging:Hangs-v0 --checkpoint-interval 16")]
    process = subprocess.Popen(command, env=user_env(), cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    try:
        assert "hung\n" in process.stdout
        for pause in (0.1, 0.1, 1.2):
            time.sleep(pause)
            assert process.poll() is None
            process.terminate()
        assert process.wait(20) == 143
    finally:
        process.kill()
    assert storage.load_tree(only_run(tmp_path / "runs") / "checkpoint.npz")["step"] == 16


def test_a_video_that_is_broken_off_leaves_the_earlier_one(tmp_path):
    (path := tmp_path / "eval.mp4").write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), export.video(path, 30) as add_frame:
        add_frame(np.zeros((8, 8, 3), np.uint8))
        raise KeyboardInterrupt
    assert only_run(tmp_path).read_bytes() == b"earlier"


def test_a_long_name_is_blamed_on_its_own_flag(tmp_path):
    with pytest.raises(UserError, match="shorten --exp-name"):
        train(rpo, tmp_path, f"--exp-name {'x' * 300}")


def test_a_config_with_a_key_missing_resumes_or_is_refused_in_a_line(tmp_path):
    folder = RPO.stopped(tmp_path)
    config, checkpoint = read_json(folder / "config.json"), (folder / "checkpoint.npz").read_bytes()
    without = [{key: x for key, x in config.items() if key != lost} for lost in config]
    without += [
        config | {"args": {key: x for key, x in config["args"].items() if key != lost}} for lost in config["args"]
    ]
    outcomes = set()
    for damaged in without:
        (folder / "config.json").write_text(json.dumps(damaged))
        (folder / "checkpoint.npz").write_bytes(checkpoint)
        (folder / "result.json").unlink(missing_ok=True)
        for flags in (["--evaluate", str(folder)], ["--resume", str(folder), "--total-timesteps", "32"]):
            try:
                args = rpo.parse_args([*flags, "--no-compile", "--eval-episodes", "1"])
                outcomes.add(bool(rpo.evaluate(args) if args.evaluate else rpo.train(args)))
            except UserError:
                outcomes.add(False)
    assert outcomes == {True, False}


def test_what_json_would_lose_is_kept(tmp_path):
    tree = {"keys": {1: "a", (2, b"x"): {3}, None: 4.5}, "pair": (1, [2])}
    storage.save_tree(tmp_path / "a.npz", tree)
    assert storage.load_tree(tmp_path / "a.npz", exact=True) == tree
    assert storage.load_tree(tmp_path / "a.npz") == tree | {"pair": [1, [2]]}
    with pytest.raises(UserError, match="object cannot be saved"):
        storage.save_tree(tmp_path / "a.npz", {"x": object()})


def test_state_that_cannot_be_restored_is_refused_before_training(copy_of, tmp_path):
    script = copy_of("rpo_continuous_action", ("    state = {", '    state = {"best": 0.0, '))
    with pytest.raises(UserError, match=r"'best' cannot be restored in place: keep it in a dict"):
        train(script, tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
