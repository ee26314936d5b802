"""Time a whole rlops comparison, figures included, beside TensorBoard's reader only loading the same files."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmark.speed.measuring import run_process, write_table
from cleanrl_utils.storage import run_folder
from cleanrl_utils.training.logger import Logger

SIZES = ((100, 10_000), (100, 100_000), (1000, 10_000))  # runs, and points in each
TENSORBOARD = """
import pathlib, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
for folder in pathlib.Path(sys.argv[1]).iterdir():
    EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars("charts/episodic_return")
"""


def write_runs(root: Path, runs: int, points: int) -> None:
    """Two experiments on five envs. Runs link to one of two logs, since reading costs the same for any values."""
    for index in range(runs):
        args = {"exp_name": "ab"[index % 2], "env_id": f"Env{index // 2 % 5}-v0", "seed": index // 10, "track": False}
        config = {"format_version": run_folder.FORMAT_VERSION, "args": args, "run_key": None}
        config |= {"algorithm": "none", "script": "none.py", "run_id": str(index)}
        (folder := root / str(index)).mkdir(parents=True)
        (folder / ".lock").touch()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "result.json").write_text(json.dumps({"steps": 100 * points, "seconds": 60}))
        if index < 2:
            logger = Logger(folder, config, points, None)
            for step, value in enumerate(np.random.default_rng(index).normal(1, 10, points).cumsum(), 1):
                logger.episode(100 * step, value, 100)
            logger.close()
        else:
            (folder / "events.out.tfevents").hardlink_to(next((root / str(index % 2)).glob("events.*")))


def main(env_id: str, rounds: int, output: Path) -> None:
    rows = []
    for runs, points in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            write_runs(root := Path(scratch, "runs"), runs, points)
            flags = ["--filters", "a", "b", "--runs-dir", str(root), "--output-filename", f"{scratch}/compare"]
            commands = {"rlops": ["-m", "cleanrl_utils.rlops", *flags]}
            if (runs, points) == SIZES[0]:  # at the larger sizes it takes minutes
                commands["tensorboard"] = ["-c", TENSORBOARD, str(root)]
                run_process([sys.executable, *commands["rlops"]])  # builds matplotlib's font cache
            for reader, command in commands.items():
                began = time.monotonic()
                _, peak = run_process([sys.executable, *command])
                seconds = round(time.monotonic() - began, 1)
                rows.append(
                    {"reader": reader, "runs": runs, "points": points, "seconds": seconds, "peak_mb": round(peak)}
                )
    write_table(rows, output / "rlops_speed.csv", "rlops")
