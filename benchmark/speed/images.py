"""The speed and the scores of ppo_pixels.py --preset fast, beside Stable-Baselines3's MultiInputPolicy.

Each run is a process with one thread. Times are its CPU time, so other work on the machine matters little.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import run_process, write_table
from cleanrl_utils.errors import require
from cleanrl_utils.machine import processor

OWN = "benchmark.speed.image_tasks"
SIDES = {16: 24, 84: 8}  # of the picture whose speed is timed, and the iterations for it
TASKS = {  # flags, and the packages that it needs
    **{name: (f"--env-id {OWN}:{name}-v0", "") for name in ("CameraAndSpeed", "MaskedImage", "BinaryGrid")},
    "DoorKey": ("--env-id minigrid:MiniGrid-DoorKey-6x6-v0 --leave-out mission", "minigrid"),
    "Breakout": (f"--env-id {OWN}:MinAtar/Breakout-v1", "minatar stable_baselines3"),
    "cartpole": ("--env-id dm_control/cartpole-balance-v0 --eval-episodes 20", ""),
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run(contender: str, flags: str, cache: str, seconds: float = 0) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmark.speed.image_contenders", contender, str(seconds)]
    command += f"--preset fast --no-cuda {flags}".split()
    return json.loads(run_process(command, **ONE_THREAD, TORCHINDUCTOR_CACHE_DIR=cache)[0].splitlines()[-1])


def require_packages(names: str) -> None:
    for name in names.split():
        require(importlib.util.find_spec(name), f"this benchmark needs `pip install {name}`")


def speed(env_id: str, rounds: int, output: Path) -> None:
    """The same network and batches on a picture beside a vector, in interleaved rounds."""
    require_packages("stable_baselines3")
    contenders = {"ppo_pixels": ("ours", "--no-bf16"), "ppo_pixels --bf16": ("ours", "--bf16"), "sb3": ("sb3", "")}
    if not processor.has_bf16():
        del contenders["ppo_pixels --bf16"]
    rows = []
    for side, iterations in SIDES.items():
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        with tempfile.TemporaryDirectory() as place:
            flags = f"{TASKS['CameraAndSpeed'][0]} --env-kwargs side={side} --total-timesteps {1024 * iterations}"
            flags += f" --eval-episodes 0 --runs-dir {place}/runs"
            for _ in range(rounds):
                for name, (contender, more) in contenders.items():
                    _, first, *_, last = run(contender, f"{flags} {more}", f"{place}/cache")["marks"]
                    rates[name].append((last[1] - first[1]) / (last[0] - first[0]))
        for name, own in rates.items():
            rate = statistics.median(own)
            spread = {"steps_per_second": round(rate), "slowest": round(min(own)), "fastest": round(max(own))}
            ratio = round(rate / statistics.median(rates["sb3"]), 2)
            rows.append({"side": side, "contender": name, **spread, "times_sb3": ratio})
    write_table(rows, output / "speed_images.csv", "A picture beside a vector")


def _row(task: str, contender: str, runs: list[dict[str, Any]]) -> dict[str, str]:
    columns = {
        "scores": [f"{statistics.fmean(x['returns']):.{2 if task == 'DoorKey' else 1}f}" for x in runs],
        "paid_shares": [f"{statistics.fmean(score > 0 for score in x['returns']):.2f}" for x in runs],
        "cpu_seconds": [f"{x['marks'][-1][0]:.0f}" for x in runs],
    }
    steps = f"{statistics.fmean(x['marks'][-1][1] for x in runs):.0f}"
    return {"contender": contender, "steps": steps} | {k: ", ".join(x) for k, x in columns.items()}


def scores(task: str, seeds: int, output: Path) -> None:
    """The first seed of a task compiles with an empty cache. A peer gets the CPU time that our run of its seed took."""
    require(not task or task in TASKS, f"--env-id must be one of {', '.join(TASKS)}")
    for name in [task] if task else TASKS:
        own_flags, packages = TASKS[name]
        require_packages(packages)
        shared = "--exp-name ppo_pixels_fast --eval-interval 0 --eval-episodes 100"
        flags = [f"{shared} {own_flags} --seed {seed}" for seed in range(1, seeds + 1)]
        with tempfile.TemporaryDirectory() as cache:
            own = [run("ours", x, cache) for x in flags]
            rows = [_row(name, "ppo_pixels", own)]
            if "stable_baselines3" in packages:
                theirs = [run("sb3", x, cache, ours["marks"][-1][0]) for x, ours in zip(flags, own, strict=True)]
                rows.append(_row(name, "sb3", theirs))
        write_table(rows, output / f"images_{name}.csv", name)
