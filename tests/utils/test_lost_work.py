"""A large replay buffer, a failing env, a stopped linker and a killed parent cost nothing that was saved."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import psutil
import pytest
from helpers import argv, only_run, python, resume, same_weights, user_env
from scripts import launcher

from cleanrl import rpo_continuous_action as rpo
from cleanrl import sac_continuous_action as sac
from cleanrl_utils import storage
from cleanrl_utils.compiling import cache
from cleanrl_utils.envs.gymnasium.share import Share
from cleanrl_utils.errors import UserError
from cleanrl_utils.machine import processor
from cleanrl_utils.replay import Ring

SAC = launcher("sac_continuous_action")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses ELF files or glibc")


def saved_replay(folder):
    return storage.load_tree(folder / "checkpoint.npz")["state"]["replay"]


def fail_at(step, monkeypatch):
    calls = iter(range(1, 10**6))
    step_one = Share.step_one
    monkeypatch.setattr(Share, "step_one", lambda *inputs: 1 / (next(calls) - step) and step_one(*inputs))


def test_a_large_buffer_is_saved_on_a_stop_and_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(Ring, "largest_saved", 10)
    folder = SAC.stopped(tmp_path / "cut", iteration=43)
    assert saved_replay(folder)["written"] == 86
    assert same_weights(resume(sac, folder), SAC.train(tmp_path))
    assert saved_replay(folder)["written"] == 96


@pytest.mark.parametrize("flag", ["", "--save-replay"])
def test_between_those_it_is_saved_on_request_or_else_refilled(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Ring, "largest_saved", 10)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        fail_at(70, patch)
        SAC.train(tmp_path, flag)
    assert saved_replay(resume(sac, only_run(tmp_path)))["written"] == 96
    assert ("refilling it with 64 uncounted steps" in capsys.readouterr().out) != bool(flag)


def test_a_disk_without_room_for_the_buffer_is_refused_at_the_start(tmp_path, monkeypatch):
    size = 96 * (3 + 3 + 1 + 1 + 1) * 4
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 2 * size - 1)
    with pytest.raises(UserError, match="lower --buffer-size"):
        SAC.train(tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 2 * size)
    SAC.train(tmp_path)


def test_saving_and_restoring_hold_only_a_piece_of_the_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr("cleanrl_utils.replay._PIECE_BYTES", 200_000)
    first, second = (Ring(10_000, {"obs": (250,)}) for _ in range(2))  # 10 MB each
    first.columns["obs"][:] = np.arange(10_000)[:, None]
    first.written = 12_345
    tracemalloc.start()
    storage.save_tree(tmp_path / "a.npz", first.state_dict())
    second.load_state_dict(storage.load_tree(tmp_path / "a.npz", deferring=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert second.written == 12_345
    assert np.array_equal(first.columns["obs"], second.columns["obs"])


@pytest.mark.parametrize("size", [6, 16])
def test_a_ring_that_wrapped_and_is_resized_holds_only_saved_rows(size):
    first, second = Ring(8, {"x": ()}), Ring(size, {"x": ()})
    second.columns["x"][:] = -1
    for number in range(10):
        first.add(x=number)
    second.load_state_dict(first.state_dict())
    assert second.columns["x"][: len(second)].tolist() == [8, 9, 2, 3, 4, 5, 6, 7][:size]


def test_an_env_that_fails_in_mid_iteration_leaves_the_good_checkpoint(tmp_path, monkeypatch):
    flags = "--learning-starts 16 --policy-frequency 4"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        fail_at(71, patch)
        SAC.train(tmp_path / "cut", flags)
    folder = only_run(tmp_path / "cut")
    assert storage.load_tree(folder / "checkpoint.npz")["step"] == saved_replay(folder)["written"] == 64
    assert same_weights(resume(sac, folder), SAC.train(tmp_path, flags))


@linux_only
def test_only_an_unfinished_library_that_nobody_is_linking_is_removed(tmp_path):
    whole = Path(np.random._generator.__file__).read_bytes()
    files = {"whole": whole, "empty": b"", "half": whole[: len(whole) // 2], "linking": b""}
    (tmp_path / "ab").mkdir()
    for name, content in files.items():
        (tmp_path / f"ab/{name}.main.so").write_bytes(content)
    with filelock.FileLock(tmp_path / "locks/linking.lock"):
        cache.remove_unfinished(tmp_path)
    assert sorted(os.listdir(tmp_path / "ab")) == ["linking.main.so", "whole.main.so"]


def test_each_kind_of_processor_has_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    for units in ("avx2", "avx2 avx512f", "avx2"):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]
        monkeypatch.setattr(processor, "_facts", lambda units=units: {"flags": units})
        cache.prepare()
    assert len(os.listdir(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent)) == 2


@pytest.mark.slow
@linux_only
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_a_run_compiles_after_a_linker_was_stopped(tmp_path):
    for _ in range(2):
        done = python(rpo.__file__, *argv(tmp_path / "runs", "--compile"), XDG_CACHE_HOME=str(tmp_path))
        assert done.returncode == 0 and "eagerly" not in done.stderr, done.stderr
        next(tmp_path.glob("cleanrl-fast/torch/*/??/*.so")).write_bytes(b"")


HANGS = """
import ctypes, multiprocessing, os, gymnasium, toy_envs

class Hangs(toy_envs.Target):
    def step(self, action):
        if multiprocessing.parent_process():
            print(f"worker {os.getpid()}", flush=True)
            ctypes.PyDLL(None).sleep(600)  # with Python's lock held
        return super().step(action)

gymnasium.register("Hangs-v0", Hangs, max_episode_steps=10)
"""


@linux_only
def test_a_stuck_worker_ends_with_its_killed_parent(tmp_path):
    (tmp_path / "hanging.py").write_text(HANGS)
    command = [sys.executable, rpo.__file__, *argv("runs", "--env-id hanging:Hangs-v0 --num-envs 2 --num-workers 1")]
    with subprocess.Popen(command, env=user_env(), cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        worker = psutil.Process(next(int(line.split()[1]) for line in parent.stdout if line.startswith("worker ")))
        time.sleep(0.2)
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                worker.kill()
                pytest.fail("the worker outlived its parent")
            time.sleep(0.05)
