"""RPO beside Stable-Baselines3, SBX and the bare simulator, on the CPU.

Each contender is a process of its own. It runs once with an empty compile cache, then in interleaved rounds with the
cache warm, and the table gives the median round. The script also runs ten times as long, to show its memory.
"""

import dataclasses
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import for_a_peer, logged_marks, run_process, write_table
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.errors import require

CONTENDERS = ("cleanrl-fast", "sb3", "sbx", "simulator")
# Flags, and iterations per timed run. The peers play whole episodes in every env, so the script does too.
SETTINGS = {"published": ([], 5), "fast": (["--preset", "fast", "--short-envs", "0"], 8)}


@dataclasses.dataclass
class Timing:
    steps_per_second: float  # from the end of the first iteration to the end of the last
    startup: float  # seconds from launch to the end of the first iteration, less one steady iteration
    peak_mb: float  # resident memory of the process and its children together, compilers included


def measure(contender: str, args: rpo.Args, flags: list[str], iterations: int, cache: Path) -> Timing:
    cache.mkdir(exist_ok=True)
    env = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "TMPDIR"), str(cache))
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "CUDA_VISIBLE_DEVICES": ""}
    launched = time.time()
    if contender == "cleanrl-fast":
        with tempfile.TemporaryDirectory() as runs:
            flags = [*flags, "--total-timesteps", str(iterations * args.batch_size), "--eval-episodes", "1"]
            _, peak = run_process([sys.executable, rpo.__file__, *flags, "--runs-dir", runs], **env)
            marks = logged_marks(next(Path(runs).iterdir()))
    else:
        settings = for_a_peer(dataclasses.replace(args, total_timesteps=iterations * args.batch_size))
        output, peak = run_process(
            [sys.executable, str(Path(__file__).with_name("peers.py")), contender, settings], **env
        )
        marks = json.loads(output.splitlines()[-1])
    (first_time, first_step), (last_time, last_step) = marks[0], marks[-1]
    rate = (last_step - first_step) / (last_time - first_time)
    return Timing(rate, first_time - launched - first_step / rate, peak)


def compare(setting: str, env_id: str, count: int, caches: Path) -> list[dict[str, Any]]:
    flags, iterations = SETTINGS[setting]
    args = rpo.parse_args(flags := ["--env-id", env_id, *flags])
    args.check()

    def run(contender: str, length: int) -> Timing:
        timing = measure(contender, args, flags, length, caches / f"{setting}-{contender}")
        print(f"{setting}, {contender}, {length} iterations: {timing}", flush=True)
        return timing

    cold = {contender: run(contender, 2) for contender in CONTENDERS}
    rounds = [{contender: run(contender, iterations) for contender in CONTENDERS} for _ in range(count)]
    long_run = run("cleanrl-fast", 10 * iterations)
    rows = []
    for contender in CONTENDERS:
        rates = [timings[contender].steps_per_second for timings in rounds]
        rows.append(
            {
                "settings": setting,
                "contender": contender,
                "steps_per_second": round(statistics.median(rates)),
                "slowest": round(min(rates)),
                "fastest": round(max(rates)),
                "startup_cold_s": round(cold[contender].startup, 1),
                "startup_warm_s": round(statistics.median(timings[contender].startup for timings in rounds), 1),
                "peak_cold_mb": round(cold[contender].peak_mb),
                "peak_warm_mb": round(max(timings[contender].peak_mb for timings in rounds)),
                "peak_10x_longer_mb": round(long_run.peak_mb) if contender == "cleanrl-fast" else "",
            }
        )
    return rows


def help_seconds() -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, rpo.__file__, "--help"], check=True, capture_output=True)
    return time.monotonic() - began


def main(env_id: str, rounds: int, output: Path) -> None:
    require(importlib.util.find_spec("sbx"), "the peers are missing; use `make speed`, or `pip install sbx-rl`")
    with tempfile.TemporaryDirectory() as caches:
        rows = [row for setting in SETTINGS for row in compare(setting, env_id, rounds, Path(caches))]
    peers = (row for row in rows if row["settings"] == "published" and row["contender"] in ("sb3", "sbx"))
    baseline = max(row["steps_per_second"] for row in peers)
    for row in rows:
        row["times_faster_peer"] = round(row["steps_per_second"] / baseline, 2)
    write_table(rows, output / "speed_rpo.csv", env_id)
    print(f"--help: {statistics.median(help_seconds() for _ in range(5)):.1f} s")
