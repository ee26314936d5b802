"""Training runs as generators, which yield while they wait, so that one loop can keep several workers busy."""

import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock

from cleanrl_utils.benchmark import jobs
from cleanrl_utils.rlops import events
from cleanrl_utils.rlops.model import Series
from cleanrl_utils.storage.event_records import UnreadableError

T = TypeVar("T")
Waiting = Generator[None, None, T]


class Failed(Exception):
    """A run crashed, or left no usable curve."""


class Stopped(Exception):
    """The tuner was told to stop, and its runs have saved."""


@dataclass
class Progress:
    series: Series
    total_steps: int
    share: float  # of the run, that is done


Enough = Callable[[Progress], bool]  # whether a run can be stopped here


def interleave(workers: list[Iterator[None]]) -> None:
    while workers:
        for worker in list(workers):
            try:
                next(worker)
            except (StopIteration, Stopped):
                workers.remove(worker)
        time.sleep(0.05)


def _folder(job: jobs.Job) -> tuple[Path, dict[str, Any]] | None:
    own = [(folder, config) for folder, config in jobs.run_folders(job.runs_dir) if config["run_key"] == job.key]
    return own[-1] if own else None


def _is_training(job: jobs.Job) -> bool:
    """A tuner that is killed outright leaves its runs going."""
    try:
        if found := _folder(job):
            with filelock.FileLock(found[0] / ".lock", timeout=0):
                pass
    except filelock.Timeout:
        return True
    return False


def _read(job: jobs.Job, metric: str) -> Progress:
    if not (found := _folder(job)):
        raise UnreadableError("left no run folder")
    folder, config = found
    series, step = events.read_series(folder, metric)
    if series.dropped:
        raise Failed(f"{job} logged a {metric} that is not finite")
    series.evaluations = metric.startswith("eval")
    finished = (folder / "result.json").exists()
    return Progress(series, config["total_steps"], 1.0 if finished else min(step / config["total_steps"], 0.999))


def _watch(job: jobs.Job, pool: jobs.Pool, metric: str, enough: Enough) -> Waiting[Progress | None]:
    """Until the process ends. Returns its progress if it was cut short."""
    look_at = 0.0
    while (status := pool.status(job)) is None:
        if (began := time.monotonic()) > look_at and not pool.stops:
            with suppress(UnreadableError):  # the metric has yet to appear
                if enough(progress := _read(job, metric)):
                    return progress
            look_at = time.monotonic() + max(0.2, 100 * (time.monotonic() - began))  # a hundredth of a core
        yield
    if pool.stops:
        raise Stopped
    if status:
        log = job.log(pool.log_dir)
        raise Failed(f"{job} ended with status {status}: {jobs.last_line(log)} ({log})")
    return None


def run(job: jobs.Job, pool: jobs.Pool, metric: str, enough: Enough) -> Waiting[Progress]:
    """Start or resume a job, unless what it has done is `enough`, and stop it as soon as that is so."""
    while _is_training(job) and not pool.stops:
        yield
    if pool.stops:
        raise Stopped
    with suppress(UnreadableError):
        if enough(progress := _read(job, metric)) or progress.share == 1:
            return progress
    pool.start(job)
    try:
        early = yield from _watch(job, pool, metric, enough)
    except Failed:
        yield from _end(job, pool)
        raise
    yield from _end(job, pool)
    try:
        return early or _read(job, metric)
    except UnreadableError as reason:
        raise Failed(f"{job} {reason}") from None


def _end(job: jobs.Job, pool: jobs.Pool) -> Waiting[None]:
    """Ask a process to save and stop, and kill it if it has not within a minute."""
    if job in pool.running:
        pool.send(job, signal.SIGTERM)
        deadline = time.monotonic() + 60
        while pool.status(job) is None:
            if time.monotonic() > deadline:
                pool.send(job, signal.SIGKILL)
                deadline = math.inf
            yield
