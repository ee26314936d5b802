"""Train one seed on each Playground task with --preset fast, and score it beside an action of zero.

taskset -c 0 python -m benchmark.results.playground_scores --script flashsac_playground --tasks HopperHop Go1Getup
"""

import csv
import importlib
import json
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch

from cleanrl_utils import cli, evaluation, machine
from cleanrl_utils.envs import playground_vector
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.machine import processor
from cleanrl_utils.storage import spreadsheet

EVALUATION = "--eval-episodes 32 --num-eval-envs 32 --eval-interval 0"


@dataclass
class Args:
    tasks: list[str] = field(default_factory=list)  # in turn, each in a process of its own
    script: str = "flashsac_playground"  # in cleanrl/
    flags: str = ""  # further ones for the script; they are recorded
    seed: int = 1  # of the training and the episodes
    output: Path = Path("benchmark/results/playground_scores.csv")  # it keeps its rows of other tasks and scripts


def score(task: str, chosen: Args) -> dict[str, Any]:
    """The minutes are the processor's, with compiling and the evaluation, so a busy machine does not add to them."""
    script = importlib.import_module(f"cleanrl.{chosen.script}")
    flags = f"--env-id {task} --preset fast --no-cuda --seed {chosen.seed} {EVALUATION} {chosen.flags}"
    args = script.parse_args(shlex.split(flags))
    folders = script.train(args)
    minutes = sum(os.times()[:4]) / 60
    folder = folders[0] if isinstance(folders, list) else folders
    result = json.loads((folder / "result.json").read_bytes())
    with closing(playground_vector.evaluation_envs(script.make_env, args, torch.device("cpu"))) as envs:
        still = evaluation.play(envs, lambda _: torch.zeros(envs.action_space.shape or ()), args)
    row = {"task": task, "script": chosen.script, "seed": chosen.seed, "flags": chosen.flags, "steps": result["steps"]}
    scores = {"minutes": minutes, "evaluation": result["eval_return"], "zero": still.returns.mean()}
    return row | {name: round(float(x), 2) for name, x in scores.items()} | {"processor": processor.name()}


def record(row: dict[str, Any], path: Path) -> None:
    def key(row: dict[str, Any]) -> tuple[str, ...]:
        return row["task"], row["script"], str(row["seed"])

    with filelock.FileLock(machine.cache_dir("playground_scores.lock")):
        earlier = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
        rows = {key(x): x for x in [*earlier, row]}
        spreadsheet.write_rows(path, [row.keys(), *(rows[x].values() for x in sorted(rows))])


def main(chosen: Args) -> None:
    require(chosen.tasks, "give --tasks")
    require(machine.cores() == 1, "run this on one core: taskset -c 0 python -m ...")
    for task in chosen.tasks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = process.submit(score, task, chosen).result()
        record(row, chosen.output)
        print(row, flush=True)


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
