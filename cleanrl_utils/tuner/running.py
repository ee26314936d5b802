"""Training runs as generators, which yield while they wait, so that one loop can keep several workers busy."""

import math
import re
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
from optuna.exceptions import UpdateFinishedTrialError

from cleanrl_utils import storage
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.rlops import events
from cleanrl_utils.rlops.model import Series
from cleanrl_utils.storage import code_version
from cleanrl_utils.storage.event_records import UnreadableError
from cleanrl_utils.tuner.search_space import Script

T = TypeVar("T")
Waiting = Generator[None, None, T]
_MOST_STARTS = 5  # of one job, which is resumed each time that something else stops it
_TOLD_TO_STOP = {status for x in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) for status in (-x, 128 + x)}
_DISK_IS_FULL = re.compile("check the disk's space|No space left|Disk quota exceeded|File too large")
_EDITED = "the code was edited during the study. Undo that to go on, or start again for a new study"


class Failed(Exception):
    """A run crashed, or left no usable curve."""


class Stopped(Exception):
    """The tuner was told to stop or cannot go on, and the trial stays as it is."""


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


def _runs_of(job: jobs.Job) -> list[tuple[Path, dict[str, Any]]]:
    return [(folder, config) for folder, config in jobs.run_folders(job.runs_dir) if config["run_key"] == job.key]


class Runner:
    """Runs a study's jobs, all of one code. `halt` says why no more can be started, through no fault of a trial's."""

    def __init__(
        self, pool: jobs.Pool, metric: str, scripts: dict[str, Script], names: set[str], versions: code_version.Code
    ) -> None:
        """`names` and `versions` are of the further files that the study's runs have had so far."""
        self.pool = pool
        self.metric = metric
        self.scripts = scripts
        self.sources = self._sources()
        self.names = names
        self.versions = versions
        self.halt = ""

    def _sources(self) -> list[code_version.Code]:
        return [code_version.of(script.path, env_id) for env_id, script in self.scripts.items()]

    def _folder(self, job: jobs.Job) -> tuple[Path, dict[str, Any]] | None:
        code = self.scripts[job.env_id].code | self.versions
        own = [run for run in _runs_of(job) if code_version.same(code_version.recorded(*run), code)]
        if not own:
            return None
        folder, config = own[-1]
        self.names.update(code_version.further_names(config))
        self.versions |= code_version.further_parts(code_version.recorded(folder, config))
        return folder, config

    def _is_training(self, job: jobs.Job) -> bool:
        """A tuner that is killed outright leaves its runs going."""
        try:
            if found := self._folder(job):
                with filelock.FileLock(found[0] / ".lock", timeout=0):
                    pass
        except filelock.Timeout:
            return True
        return False

    def _read(self, job: jobs.Job) -> Progress:
        if not (found := self._folder(job)):
            raise UnreadableError("left no run folder")
        folder, config = found
        series, step = events.read_series(folder, self.metric)
        if series.dropped:
            raise Failed(f"{job} logged a {self.metric} that is not finite")
        series.evaluations = self.metric.startswith("eval")
        total = config["total_steps"]
        return Progress(series, total, 1.0 if (folder / "result.json").exists() else min(step / total, 0.999))

    def _require_going(self) -> None:
        if self._sources() != self.sources or code_version.of_further(self.names) != self.versions:
            self.halt = self.halt or _EDITED
        if self.halt or self.pool.stops:
            raise Stopped

    def _watch(self, job: jobs.Job, enough: Enough) -> Waiting[Progress | int]:
        """The process's exit status, or its progress once that is enough."""
        look_at = 0.0
        while (status := self.pool.status(job)) is None:
            if (began := time.monotonic()) > look_at and not self.pool.stops:
                with suppress(UnreadableError):  # the metric has yet to appear
                    if enough(progress := self._read(job)):
                        return progress
                look_at = time.monotonic() + max(0.2, 100 * (time.monotonic() - began))  # a hundredth of a core
            yield
        if self.pool.stops:
            raise Stopped
        return status

    def _attempt(self, job: jobs.Job, enough: Enough) -> Waiting[Progress | int]:
        self._require_going()
        self.pool.start(job)
        try:
            outcome = yield from self._watch(job, enough)
        except (Failed, UpdateFinishedTrialError):
            yield from _end(job, self.pool)
            raise
        yield from _end(job, self.pool)
        return outcome

    def _failure(self, job: jobs.Job, reason: str) -> Exception:
        """A run that an edit or a full disk has broken says nothing about its flags."""
        if _DISK_IS_FULL.search(reason) or not storage.takes_writes(self.pool.log_dir):
            self.halt = f"{job} {reason}. Make room on the disk, and the study goes on when it is started again"
        elif _runs_of(job) and not self._folder(job):
            self.halt = _EDITED
        self._require_going()
        return Failed(f"{job} {reason}")

    def run(self, job: jobs.Job, enough: Enough) -> Waiting[Progress]:
        """Start or resume a job, unless what it has done is `enough`, and stop it as soon as that is so."""
        while self._is_training(job) and not self.pool.stops:
            yield
        self._require_going()
        with suppress(UnreadableError):
            if enough(progress := self._read(job)) or progress.share == 1:
                return progress
        for _ in range(_MOST_STARTS):
            outcome = yield from self._attempt(job, enough)
            if isinstance(outcome, Progress):
                return outcome
            if outcome not in _TOLD_TO_STOP:
                break
        else:
            self.halt = f"{job} keeps being told to stop. The study goes on when it is started again"
        if outcome:
            log = job.log(self.pool.log_dir)
            raise self._failure(job, f"ended with status {outcome}: {jobs.last_line(log)} ({log})")
        try:
            return self._read(job)
        except UnreadableError as reason:
            raise self._failure(job, str(reason)) from None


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
