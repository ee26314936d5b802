"""Products that suit the processor, and a simulator beside the learner.

A DOUBLE stands in for /proc/cpuinfo, so that every path runs on any machine.
"""

import time

import pytest
from helpers import read_json, resume, same_weights
from scripts import launcher

from cleanrl_utils import machine
from cleanrl_utils.errors import UserError
from cleanrl_utils.machine import console, processor

ZEN_3 = {"vendor_id": "AuthenticAMD", "model name": "AMD EPYC", "cpu family": "25", "model": "1", "flags": "avx2"}
ZEN_4 = ZEN_3 | {"model": "17", "flags": "avx2 avx512f avx512_bf16"}
ZEN_5 = ZEN_4 | {"cpu family": "26"}
XEON = ZEN_3 | {"vendor_id": "GenuineIntel", "cpu family": "6", "flags": "avx2 avx512f"}
ARM = {"Features": "asimd bf16"}


@pytest.fixture
def pretend(monkeypatch):
    return lambda facts: monkeypatch.setattr(processor, "_facts", lambda: facts)


@pytest.mark.parametrize(
    ("facts", "bf16", "onednn", "own"),
    [(ZEN_3, 0, 0, 1), (ZEN_4, 1, 0, 1), (ZEN_5, 1, 1, 1), (XEON, 0, 0, 0), (ARM, 1, 0, 0), ({}, 0, 0, 0)],
)
def test_what_each_processor_gets(facts, bf16, onednn, own, pretend):
    pretend(facts)
    assert processor.prefers_own_kernel() == own
    assert (processor.has_bf16(), processor.prefers_onednn(), "bf16" in processor.name()) == (bf16, onednn, bf16)


def test_the_choice_of_library_can_be_overridden(pretend, monkeypatch):
    pretend(ZEN_5)
    monkeypatch.setenv("CLEANRL_PRODUCTS", "torch")
    assert not processor.prefers_onednn() and not processor.prefers_own_kernel()
    monkeypatch.setenv("CLEANRL_PRODUCTS", "mkl")
    with pytest.raises(UserError, match="CLEANRL_PRODUCTS must be"):
        processor.prefers_onednn()


def test_bf16_is_recorded_and_kept_and_never_emulated(pretend, tmp_path, capsys):
    tiny = launcher("ddpg_jax")
    pretend(ZEN_4)
    folder = tiny.stopped(tmp_path / "cut", "--bf16")
    config = read_json(folder / "config.json")
    assert config["precision"] == "bf16" and config["processor"] == processor.name()
    assert "bf16" in capsys.readouterr().out
    pretend(ZEN_3)
    with pytest.raises(UserError, match="add --no-bf16"):
        resume(tiny.script, folder)
    plain = tiny.train(tmp_path / "plain", "--bf16")
    assert "so it is off" in capsys.readouterr().err and not read_json(plain / "config.json")["args"]["bf16"]
    pretend(ZEN_4)
    assert not same_weights(resume(tiny.script, folder), plain)
    pretend(ZEN_3)
    resume(tiny.script, folder, "--no-bf16 --total-timesteps 100")
    assert read_json(folder / "result.json")["steps"] == 100


@pytest.mark.parametrize("name", ["fasttd3_continuous_action", "flashsac_continuous_action"])
def test_overlap_gives_the_same_weights_with_or_without_a_second_core(name, tmp_path, monkeypatch):
    flags = "--env-id dm_control/walker-run-v0 --env-backend envpool --num-envs 4 --eval-episodes 0"
    runs = []
    for cores, more in ((2, "--overlap"), (1, "--overlap"), (1, "--no-overlap")):
        monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
        runs.append(launcher(name).train(tmp_path / str(len(runs)), f"{flags} {more}"))
    assert [read_json(run / "config.json").get("simulator_thread") for run in runs] == [True, False, None]
    assert same_weights(*runs[:2]) and not same_weights(*runs[1:])


@pytest.mark.parametrize(("threads", "ranks", "cores"), [("1", "4", 4), ("3", "4", 3), ("1", "1", 1), ("1", "32", 1)])
def test_torchruns_processes_share_the_cores(threads, ranks, cores, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    for name, value in {"OMP_NUM_THREADS": threads, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "a"}.items():
        monkeypatch.setenv(name, value)
    assert machine.cores() == cores


def test_only_a_long_compilation_is_announced(capsys):
    with console.compiling("quick"):
        pass
    with console.compiling("update"):
        time.sleep(1.5)
    assert capsys.readouterr().err.startswith("Compiling update...\nCompiling update took ")
