"""Both PPO scripts for Playground beside Brax's PPO, with the same settings on the CPU.

Each contender is a process of its own. It runs once with an empty compile cache, then in interleaved rounds with the
cache warm, and the table gives the median round. No contender evaluates.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import logged_marks, run_process, write_table
from cleanrl import ppo_playground_jax as ppo

CONTENDERS = ("ppo_playground_jax", "ppo_playground", "brax", "eight_seeds")
FLAGS, ITERATIONS = "--preset fast --action-repeat 1 --no-stagger --short-envs 0 --eval-episodes 0 --no-cuda", 32


def measure(contender: str, env_id: str, iterations: int, cache: Path) -> tuple[float, float]:
    """Steps per second after the second iteration, over all seeds, and seconds from launch to the end of the first."""
    flags = ["--env-id", env_id, *FLAGS.split()]
    flags += ["--total-timesteps", str(iterations * ppo.parse_args(flags).per_iteration)]
    env = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"), str(cache / contender))
    seeds, launched = 8 if contender == "eight_seeds" else 1, time.time()
    program = [ppo.__file__, "--num-seeds", "8"] if seeds > 1 else [str(Path(ppo.__file__).with_stem(contender))]
    if contender == "brax":
        program = ["-m", "benchmark.speed.brax_peer"]
    with tempfile.TemporaryDirectory() as runs:
        run_process([sys.executable, *program, *flags, "--runs-dir", runs], **env)
        marks = logged_marks(next(Path(runs).iterdir()))
    (first_time, first_step), (last_time, last_step) = marks[1], marks[-1]
    result = seeds * (last_step - first_step) / (last_time - first_time), marks[0][0] - launched
    print(f"{contender}: {result[0]:.0f} steps/s, first update after {result[1]:.1f} s", flush=True)
    return result


def main(env_id: str, rounds: int, output: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold = {name: measure(name, env_id, 3, Path(cache))[1] for name in CONTENDERS}
        timed = [{name: measure(name, env_id, ITERATIONS, Path(cache)) for name in CONTENDERS} for _ in range(rounds)]
    rows: list[dict[str, Any]] = []
    for name in CONTENDERS:
        rates, starts = zip(*(x[name] for x in timed), strict=True)
        rows.append({"contender": name, "steps_per_second": round(statistics.median(rates))})
        rows[-1] |= {"slowest": round(min(rates)), "fastest": round(max(rates))}
        rows[-1]["times_brax"] = round(statistics.median(rates) / statistics.median(x["brax"][0] for x in timed), 2)
        rows[-1] |= {"first_update_cold_s": round(cold[name]), "first_update_warm_s": round(statistics.median(starts))}
    write_table(rows, output / f"speed_ppo_{env_id}.csv", env_id)
