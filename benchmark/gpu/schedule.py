"""Running the items, each as a process. They compile side by side, and take turns at being timed.

A process (gpu/worker.py) creates `ready` in its folder when it wants its turn, and then reads from standard input how
many seconds it has. It leaves its outcome in `outcome.json`, and until then how far it is in `progress.json`.
"""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.gpu import results
from benchmark.gpu.items import Item


class Host(NamedTuple):
    card: str
    cuda: bool
    work: Path
    output: Path


def worker_command(item: Item, folder: Path, cuda: bool) -> list[str]:
    return [sys.executable, "-m", "benchmark.gpu.worker", item.name, str(folder), str(cuda)]


Command = Callable[[Item, Path, bool], list[str]]
TRAINING = ("learn", "walk")  # the measures that take minutes
_TIME_IS_UP = {"status": "unfinished", "figure": "the time is up"}


class Process:
    def __init__(self, item: Item, host: Host, command: Command) -> None:
        self.item = item
        self.folder = host.work / re.sub(r"\W+", "-", host.card) / f"{item.name}-{results.version(item.script)}"
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in ("ready", "outcome.json"):
            (self.folder / name).unlink(missing_ok=True)
        self.log = self.folder / "log.txt"
        self.has_turn = False
        self.paused = False
        self.used = 0.0  # seconds, without the wait for its turn
        self.seen = time.monotonic()
        paths = [str(results.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        env["CUDA_VISIBLE_DEVICES"] = results.first_gpu() if host.cuda else ""
        with self.log.open("a") as log:
            words = command(item, self.folder, host.cuda)
            self.popen = subprocess.Popen(
                words, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )

    def is_waiting(self) -> bool:
        return not self.has_turn and (self.folder / "ready").exists()

    def give_turn(self, deadline: float) -> None:
        self.has_turn = True
        seconds = min(self.item.seconds - self.used, deadline - time.monotonic())
        assert self.popen.stdin
        with suppress(BrokenPipeError), self.popen.stdin as pipe:
            pipe.write(f"{seconds}\n".encode())

    def outcome(self) -> dict[str, Any] | None:
        """None while it may go on."""
        now = time.monotonic()
        self.used += 0 if self.paused or self.is_waiting() else now - self.seen
        self.seen = now
        ended = self.popen.poll() is not None
        if (self.folder / "outcome.json").exists():
            return dict(json.loads((self.folder / "outcome.json").read_bytes()))
        if ended:
            return {"status": "failed", "figure": f"exit code {self.popen.returncode}"}
        if self.used > self.item.seconds:
            return {"status": "failed", "figure": f"no result within {self.item.seconds:.0f} s"}
        return None

    def unfinished(self) -> dict[str, Any]:
        progress = self.folder / "progress.json"
        return dict(json.loads(progress.read_bytes())) if self.has_turn and progress.exists() else _TIME_IS_UP

    def pause(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused = paused
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self) -> None:
        """With its compilers and workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


def next_in_turn(running: list[Process]) -> Process | None:
    """Once the card is free: any rate that is ready, since it takes seconds, and otherwise the first training."""
    if any(process.has_turn for process in running):
        return None
    rates = [process for process in running if process.item.measure not in TRAINING]
    first_training = [process for process in running if process.item.measure in TRAINING][:1]
    return next((process for process in rates + first_training if process.is_waiting()), None)


def is_timing(running: list[Process]) -> bool:
    """Whether a rate is being timed, for which all else is paused. Training is only slowed by the rest."""
    return any(process.has_turn and process.item.measure not in TRAINING for process in running)


def run(items: list[Item], host: Host, jobs: int, deadline: float, command: Command = worker_command) -> dict[str, str]:
    """Each item's status: ok, missed, failed, skipped or unfinished. What has a figure is recorded at once."""
    statuses: dict[str, str] = {}
    broken: set[str] = set()  # the scripts whose check has failed
    waiting = list(items)
    running: list[Process] = []

    def end(item: Item, outcome: dict[str, Any], log: Path | None = None) -> None:
        status = statuses[item.name] = outcome["status"]
        if status in (*results.FINAL, "failed") or "numbers" in outcome:
            results.add(host.output, item, host.card, outcome)
        if status == "failed" and item.name == f"check_{item.script}":
            broken.add(item.script)
        print(
            f"{item.name}: {status}: {outcome['figure']}" + (f"; see {log}" if status == "failed" else ""), flush=True
        )

    def hindrance(item: Item) -> dict[str, Any] | None:
        reasons = [f"no {module}" for module in item.modules if not importlib.util.find_spec(module)]
        reasons += [f"check_{item.script} has failed"] * (item.script in broken)
        return {"status": "skipped", "figure": reasons[0]} if reasons else None

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and not is_timing(running) and sum(not x.is_waiting() for x in running) < jobs:
                if outcome := hindrance(item := waiting.pop(0)):
                    end(item, outcome)
                else:
                    running.append(Process(item, host, command))
            time.sleep(0.1)
            for process in list(running):
                if outcome := process.outcome() or hindrance(process.item):
                    process.kill()
                    running.remove(process)
                    end(process.item, outcome, process.log)
            if process_in_turn := next_in_turn(running):
                process_in_turn.give_turn(deadline)
            for process in running:
                process.pause(is_timing(running) and not process.has_turn)
    finally:
        for process in running:
            process.kill()
    for process in running:
        end(process.item, process.unfinished())
    for item in waiting:
        end(item, _TIME_IS_UP)
    return statuses
