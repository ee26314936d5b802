"""Every script beside its released self, for speed.py: the steady rate and the peak memory, at the same moment."""

import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cleanrl_utils.errors import require
from timing.measuring import logged_marks, run_process, write_table

ROOT = Path(__file__).parents[2]
RELEASE = "cd6cf31"
WALKER = "--env-id dm_control/walker-run-v0"
CASES = {  # script and settings: flags
    ("rpo_continuous_action", "walker-run"): f"{WALKER} --total-timesteps 24576",
    ("rpo_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast --total-timesteps 61440",
    ("ppo_continuous_action", "HalfCheetah"): "--total-timesteps 36864",
    ("ddpg_continuous_action", "HalfCheetah"): "--env-id HalfCheetah-v4 --learning-starts 100 --total-timesteps 2500",
    ("ddpg_jax", "HalfCheetah"): "--env-id HalfCheetah-v4 --learning-starts 100 --total-timesteps 2500",
    ("fasttd3_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast --total-timesteps 600",
    ("fasttd3_multitask", "MT10, fast"): "--preset fast --total-timesteps 400",
    ("fasttd3_playground", "CartpoleBalance, fast"): "--env-id CartpoleBalance --preset fast --total-timesteps 900",
    ("ppo_playground", "CartpoleBalance, fast"): "--preset fast --total-timesteps 400000",
    ("ppo_playground_jax", "CartpoleBalance, fast"): "--preset fast --total-timesteps 400000",
    ("sac_playground", "CartpoleBalance, fast"): "--preset fast --learning-starts 512 --total-timesteps 51200",
    ("ppo_atari_envpool_xla_jax", "Breakout"): "--total-timesteps 4096",
}


def measure(root: Path, script: str, flags: str, core: int) -> tuple[float, float]:
    """Steps per second after the second logged point, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as runs:
        command = ["taskset", "-c", str(core), sys.executable, str(root / "cleanrl" / f"{script}.py"), *flags.split()]
        _, peak = run_process([*command, "--no-cuda", "--eval-episodes", "0", "--runs-dir", runs], PYTHONPATH=str(root))
        (began, first), *_, (ended, last) = logged_marks(next(Path(runs).iterdir()))[1:]
    return (last - first) / (ended - began), peak


def main(only: str, rounds: int, output: Path) -> None:
    """Each has one core, and they swap cores every round. A first round, which fills the compile cache, is left out."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    require(len(cores) == 2, "this benchmark needs two cores")
    rows = []
    with tempfile.TemporaryDirectory() as release, ThreadPoolExecutor(2) as pool:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        require(archive.returncode == 0, f"this benchmark needs the commit {RELEASE}; run `git fetch --unshallow`")
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        for (script, settings), flags in CASES.items():
            if only not in script:
                continue
            pairs = []
            for _ in range(rounds + 1):
                pairs.append(list(pool.map(measure, (Path(release), ROOT), [script] * 2, [flags] * 2, cores)))
                cores.reverse()
            ratios = [new[0] / old[0] for old, new in pairs[1:]]
            row: dict[str, object] = {"script": f"`{script}.py`", "settings": settings}
            row["ratio"] = round(statistics.geometric_mean(ratios), 3)
            row |= {"lowest": round(min(ratios), 3), "highest": round(max(ratios), 3)}
            for side, name in enumerate(("release", "now")):
                row[f"{name}_steps_per_second"] = round(statistics.fmean(pair[side][0] for pair in pairs[1:]))
                row[f"{name}_peak_mb"] = round(statistics.fmean(pair[side][1] for pair in pairs[1:]))
            rows.append(row)
            write_table(rows, output / "speed_release.csv", f"Beside {RELEASE}")
