"""Every script beside its released self, for speed.py: the steady rate and the peak memory, at the same moment."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from cleanrl_utils.errors import require
from timing.measuring import logged_marks, write_table

ROOT = Path(__file__).parents[2]
RELEASE = "cd6cf31"
WALKER = "--env-id dm_control/walker-run-v0"
CASES = {  # script and settings: flags
    ("rpo_continuous_action", "walker-run"): WALKER,
    ("rpo_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast",
    ("ppo_continuous_action", "HalfCheetah"): "",
    ("ddpg_continuous_action", "HalfCheetah"): "--env-id HalfCheetah-v4 --learning-starts 100",
    ("ddpg_jax", "HalfCheetah"): "--env-id HalfCheetah-v4 --learning-starts 100",
    ("fasttd3_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast",
    ("fasttd3_multitask", "MT10, fast"): "--preset fast",
    ("fasttd3_playground", "CartpoleBalance, fast"): "--env-id CartpoleBalance --preset fast",
    ("ppo_playground", "CartpoleBalance, fast"): "--preset fast",
    ("ppo_playground_jax", "CartpoleBalance, fast"): "--preset fast",
    ("sac_playground", "CartpoleBalance, fast"): "--preset fast --learning-starts 512",
    ("ppo_atari_envpool_xla_jax", "Breakout"): "",
}
SECONDS = 12  # the least time over which a rate is taken


def start(root: Path, script: str, flags: str, core: int, runs: Path) -> subprocess.Popen:
    command = ["taskset", "-c", str(core), sys.executable, str(root / "cleanrl" / f"{script}.py"), *flags.split()]
    command += ["--no-cuda", "--eval-episodes", "0", "--runs-dir", str(runs)]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(root)}, stdout=subprocess.DEVNULL)


def marks_so_far(runs: Path) -> list[tuple[float, int]]:
    """From the second logged point on."""
    with suppress(KeyError, StopIteration, FileNotFoundError):
        return logged_marks(next(runs.glob("*/events.*")).parent)[1:]
    return []


def measure(release: Path, script: str, flags: str, core: int) -> list[tuple[float, float]]:
    """The steps per second and peak MB of the release and of today's script, while they take turns on one core."""
    with tempfile.TemporaryDirectory() as place, ExitStack() as stack:
        folders = [Path(place, "release"), Path(place, "now")]
        processes = [
            start(root, script, flags, core, runs) for root, runs in zip((release, ROOT), folders, strict=True)
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        windows: list[list[tuple[float, int]]] = [[]]
        while not all(len(window) > 1 and window[-1][0] - window[0][0] > SECONDS for window in windows):
            time.sleep(4)
            require(all(process.poll() is None for process in processes), f"{script} ended before it was timed")
            if all(marks := [marks_so_far(runs) for runs in folders]):
                both_steady = max(own[0][0] for own in marks)
                windows = [[mark for mark in own if mark[0] >= both_steady] for own in marks]
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    peaks = [int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6 for status in statuses]
    rates = [(window[-1][1] - window[0][1]) / (window[-1][0] - window[0][0]) for window in windows]
    return list(zip(rates, peaks, strict=True))


def main(only: str, rounds: int, output: Path) -> None:
    """Sharing a core, the two meet the same drift in its speed. The rounds go side by side, a core to each."""
    cores = sorted(os.sched_getaffinity(0))
    require(rounds <= len(cores), f"--rounds must be at most {len(cores)}, the number of cores")
    rows = []
    with tempfile.TemporaryDirectory() as release, ThreadPoolExecutor(rounds) as pool:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        require(archive.returncode == 0, f"this benchmark needs the commit {RELEASE}; run `git fetch --unshallow`")
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        for (script, settings), flags in CASES.items():
            if only not in script:
                continue
            pairs = list(pool.map(partial(measure, Path(release), script, flags), cores[:rounds]))
            ratios = [new[0] / old[0] for old, new in pairs]
            row: dict[str, object] = {"script": f"`{script}.py`", "settings": settings}
            row["ratio"] = round(statistics.geometric_mean(ratios), 3)
            row |= {"lowest": round(min(ratios), 3), "highest": round(max(ratios), 3)}
            for side, name in enumerate(("release", "now")):
                row[f"{name}_steps_per_second"] = round(statistics.fmean(pair[side][0] for pair in pairs))
                row[f"{name}_peak_mb"] = round(statistics.fmean(pair[side][1] for pair in pairs))
            rows.append(row)
            write_table(rows, output / "speed_release.csv", f"Beside {RELEASE}")
