"""Both Atari scripts beside Stable-Baselines3, with the same emulator, network and settings on the CPU.

Each contender is a process of its own, with an empty compile cache, run in interleaved rounds.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import for_a_peer, logged_marks, run_process, write_table
from cleanrl import ppo_atari_envpool as atari
from cleanrl_utils.errors import require
from cleanrl_utils.machine import processor

ITERATIONS = 4


def measure(contender: str, args: atari.Args) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as runs, tempfile.TemporaryDirectory() as cache:
        launched = time.time()
        if contender == "sb3":
            command = [str(Path(__file__).with_name("peers.py")), "sb3-atari", for_a_peer(args)]
        else:
            command = [
                "-m",
                *f"cleanrl.{contender}".split(),
                "--env-id",
                args.env_id,
                "--total-timesteps",
                str(args.total_timesteps),
            ]
            command += ["--eval-episodes", "0", "--no-cuda", "--runs-dir", runs]
        caches = dict.fromkeys(("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), cache)
        output, peak = run_process([sys.executable, *command], **caches)
        marks = json.loads(output.splitlines()[-1]) if contender == "sb3" else logged_marks(next(Path(runs).iterdir()))
    (first_time, first_step), (last_time, last_step) = marks[0], marks[-1]
    rate = (last_step - first_step) / (last_time - first_time)
    print(f"{contender}: {rate:.0f} steps/s", flush=True)
    return {"steps_per_second": rate, "startup_cold_s": first_time - launched - first_step / rate, "peak_mb": peak}


def main(env_id: str, rounds: int, output: Path) -> None:
    require(importlib.util.find_spec("stable_baselines3"), "the peers are missing; use `make speed`")
    args = atari.Args(env_id=env_id, total_timesteps=ITERATIONS * atari.Args.num_envs * atari.Args.num_steps)
    args.check()
    scripts = ["ppo_atari_envpool", *["ppo_atari_envpool --bf16"] * processor.has_bf16(), "ppo_atari_envpool_xla_jax"]
    timed = [{name: measure(name, args) for name in (*scripts, "sb3")} for _ in range(rounds)]
    rows: list[dict[str, Any]] = []
    for name in timed[0]:
        rates = [x[name]["steps_per_second"] for x in timed]
        medians = {key: round(statistics.median(x[name][key] for x in timed)) for key in timed[0][name]}
        rows.append({"contender": name, **medians, "slowest": round(min(rates)), "fastest": round(max(rates))})
    for row in rows:
        row["times_sb3"] = round(row["steps_per_second"] / rows[-1]["steps_per_second"], 2)
    write_table(rows, output / "speed_atari.csv", env_id)
