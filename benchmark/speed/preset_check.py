"""Is `--preset fast` safe on a task that it has never seen? Each script trains with and without it, for equal time.

The tasks are those of small_tasks.py. Each run has one core, and is stopped and evaluated when its time is up.
"""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from benchmark.speed import small_tasks
from benchmark.speed.measuring import write_table
from cleanrl_utils import cli, machine
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.training import Run

SCRIPTS = ["ppo_continuous_action", "rpo_continuous_action", "ddpg_continuous_action", "ddpg_jax"]
SCRIPTS += ["fasttd3_continuous_action"]


@dataclass
class Args:
    scripts: list[str] = field(default_factory=SCRIPTS.copy)  # those that take a user's env
    seconds: float = 15  # of training for each run, from its first update on, so that compiling is left out
    seed: int = 1  # of every run
    output: Path = Path("benchmark/results/presets.csv")  # the table


def score(name: str, task: str, preset: str, args: Args) -> float:
    """The mean of 100 evaluation episodes, at the end of the iteration in which the time is up."""
    script = importlib.import_module(f"cleanrl.{name}")
    alarm = threading.Timer(args.seconds, os.kill, (os.getpid(), signal.SIGTERM))
    log = Run.log

    def log_and_start_the_clock(run: Run, metrics: dict[str, Any]) -> None:
        log(run, metrics)
        if metrics and not alarm.ident:
            alarm.start()

    with tempfile.TemporaryDirectory() as runs, redirect_stdout(sys.stderr):
        env_id = f"{small_tasks.__name__}:{task}-v0"
        flags = f"--env-id {env_id} {preset} --seed {args.seed} --no-cuda --eval-episodes 0 --runs-dir {runs}"
        with suppress(SystemExit), mock.patch.object(Run, "log", log_and_start_the_clock):
            script.train(script.parse_args(flags.split()))
        alarm.cancel()
        flags = f"--evaluate {next(Path(runs).iterdir())} --eval-episodes 100"
        return float(script.evaluate(script.parse_args(flags.split()))["eval_return"])


def compare(job: tuple[str, str, Args]) -> dict[str, Any]:
    name, task, args = job
    row: dict[str, Any] = {"script": name, "task": task, "fast": round(score(name, task, "--preset fast", args), 2)}
    # FastTD3's published sizes take seconds an update on a CPU, so it is compared with its untrained policy.
    defaults = "--total-timesteps 1" if name.startswith("fasttd3") else ""
    return row | {"defaults": round(score(name, task, defaults, args), 2)}


def rows(args: Args) -> Iterator[dict[str, Any]]:
    cores = machine.cores()
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        yield from pool.imap(compare, [(name, task, args) for name in args.scripts for task in small_tasks.TASKS])
        pool.close()
        pool.join()


def main(args: Args) -> None:
    require(set(args.scripts) <= set(SCRIPTS), f"--scripts takes {', '.join(SCRIPTS)}")
    require(args.seconds > 0, "--seconds must be above 0")
    done = []
    for row in rows(args):
        done.append(row)
        write_table(done, args.output, f"Evaluation after {args.seconds:g} s")


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
