"""benchmark/gpu_check.sh in its CPU mode."""

import importlib.util
import subprocess
import sys

import pytest
from helpers import ROOT, user_env
from scripts import TINY


def check(flags):
    command = [ROOT / "benchmark/gpu_check.sh", "--no-cuda", *flags.split()]
    done = subprocess.run(command, env=user_env(PYTHON=sys.executable), capture_output=True, text=True)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if "|" in line]
    return done, {row[0]: row[1:] for row in rows[2:]}


def test_it_compares_and_times():
    done, rows = check("--only bridge ddpg_jax")
    assert done.returncode == 0 and [row[-1] for row in rows.values()] == ["ok", "ok"], done.stderr
    _, difference, *rates, _ = rows["ddpg_jax"]
    assert float(difference) < 0.05 and all(int(rate.replace(",", "")) > 0 for rate in rates)


def test_it_names_what_is_missing_and_fails_on_what_is_late(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmark")
    gpu_check, find_spec = importlib.import_module("gpu_check"), importlib.util.find_spec
    assert set(gpu_check.CHECKS) == set(TINY)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *x: None if name == "flax" else find_spec(name, *x))
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(gpu_check.Args(["ddpg_jax", "ppo_continuous_action"], cuda=False, seconds=0))
    table = capsys.readouterr().out
    assert "skipped: no flax" in table and "timed out; try --only ppo_continuous_action" in table


@pytest.mark.slow
def test_every_script_passes():
    done, rows = check("--seconds 3600")
    assert done.returncode == 0 and {row[-1] for row in rows.values()} == {"ok"}, done.stdout + done.stderr
