"""The launcher's jobs, and running them on this machine's cores."""

import functools
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from cleanrl_utils import machine, storage
from cleanrl_utils.errors import UserError
from cleanrl_utils.storage import code_version, run_folder

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def digest(words: list[str]) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    env_id: str
    seed: int
    key_suffix: str = ""  # tells apart runs of the same words under different tags
    label: str = ""  # what sets it apart from the other commands

    def __str__(self) -> str:
        return f"{self.env_id} seed {self.seed} {self.label}".rstrip()

    @property
    def argv(self) -> list[str]:
        return [*self.command, "--env-id", self.env_id, "--seed", str(self.seed)]

    @property
    def key(self) -> str:
        """CLEANRL_RUN_KEY: the same for the same words, so that a script finds the run that it began earlier."""
        return digest(self.argv) + self.key_suffix

    @property
    def runs_dir(self) -> Path:
        words = [part for word in self.command for part in (word.split("=", 1) if word.startswith("--") else [word])]
        named = [value for word, value in itertools.pairwise(words) if word in ("--runs-dir", "--runs_dir")]
        return Path(named[-1] if named else "runs")

    def log(self, log_dir: Path) -> Path:
        name = re.sub(r"[^\w.-]", "-", self.env_id)[:100]
        return log_dir / f"{name}__{self.seed}__{self.key}.log"


def make_folder(folder: Path, remedy: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write in {folder} ({error.strerror}); {remedy}") from None


def run_folders(runs_dir: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each readable run, with its config."""
    for folder in sorted(runs_dir.glob("*/")):
        with suppress(UserError):
            yield folder, run_folder.read_config(folder, "run")


def _earlier_runs(runs_dir: Path, log_dir: Path) -> Iterator[tuple[str, list[str] | None]]:
    """The key and tags of each run that is finished or can be resumed. None where the tags were not recorded."""
    for mark in sorted(log_dir.glob("*.done")):
        if not mark.read_text():  # of a program that keeps no run folder
            record = mark.with_suffix(".tags")
            yield mark.stem.rpartition("__")[2], record.read_text().split(",") if record.exists() else None
    for marker in ("checkpoint.npz", "result.json"):
        for folder, config in run_folders(runs_dir):
            if (folder / marker).exists():
                yield str(config["run_key"]), config.get("tags")


def under_tags(planned: list[Job], tags: set[str], log_dir: Path) -> list[Job]:
    """Give each job the key of an earlier run of its words that has all of `tags`, or else a key for those tags."""
    usable: dict[str, list[str]] = {}  # the suffixes, by the digest of the words
    for key, own_tags in _earlier_runs(planned[0].runs_dir, log_dir):
        if own_tags is None or tags <= set(own_tags):
            words, dash, rest = key.partition("-")
            usable.setdefault(words, []).append(dash + rest)
    fresh = f"-{digest(sorted(tags))[:8]}" if tags else ""
    keyed = []
    for job in planned:
        suffixes = usable.get(job.key, [fresh])
        keyed.append(replace(job, key_suffix=fresh if fresh in suffixes else suffixes[-1]))
    return keyed


def _mark_finished(job: Job, log_dir: Path, tags: str, code: str) -> None:
    """Leave a mark beside the log. It names the job's run folder, if the program keeps one."""
    folder = run_folder.find(job.runs_dir, job.key)
    records = {".done": str(folder.resolve())} if folder else {".tags": tags, ".code": code, ".done": ""}
    for suffix, text in records.items():
        with storage.replacing(job.log(log_dir).with_suffix(suffix)) as file:
            file.write(os.fsencode(text))


class _Sources:
    """The code of the jobs as it is now, read once for all their seeds."""

    def __init__(self) -> None:
        self.of_script = functools.cache(code_version.of)
        self.of_command = functools.cache(code_version.of_command)
        self.scripts_in = functools.cache(code_version.scripts_in)

    def have_finished(self, job: Job, log_dir: Path) -> bool:
        """Deleting the mark, or the run folder that it names, makes the job run again. In doubt, the script decides."""
        mark = job.log(log_dir).with_suffix(".done")
        if not mark.exists():
            return False
        if not mark.read_text():
            if (record := mark.with_suffix(".code")).exists():
                return record.read_text() == self.of_command(job.command, job.env_id)
            return code_version.command_is_older(job.command, job.env_id, mark)
        folder = Path(mark.read_text())
        with suppress(UserError):
            config = run_folder.read_config(folder, "run")
            for script in self.scripts_in(job.command):
                if script.name == config["script"] and (folder / "result.json").exists():
                    return code_version.ran(folder, config, script, self.of_script(script, job.env_id))
        return False


def share_cores(workers: int) -> list[list[int]]:
    """Disjoint sets of cores, one per worker, and so no more sets than cores."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    count = min(workers, len(cores))
    return [cores[len(cores) * i // count : len(cores) * (i + 1) // count] for i in range(count)]


def _start(job: Job, cores: list[int], log_dir: Path, env: dict[str, str]) -> subprocess.Popen:
    threads = str(machine.cores() if "OMP_NUM_THREADS" in os.environ else len(cores))
    env = {**dict.fromkeys(THREAD_VARIABLES, threads), "PYTHONUNBUFFERED": "1", **env, "CLEANRL_RUN_KEY": job.key}
    try:
        with job.log(log_dir).open("a") as log:
            print(f"$ {shlex.join(job.argv)}", file=log, flush=True)
            # In a session of its own, the child hears of Ctrl-C once, from the launcher.
            process = subprocess.Popen(
                job.argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
    except OSError as error:
        raise UserError(f"cannot start {job}: {error}; check --command and --log-dir") from None
    if hasattr(os, "sched_setaffinity"):  # also holds libraries that ignore the variables, such as XLA
        with suppress(OSError):
            os.sched_setaffinity(process.pid, cores)
    return process


def last_line(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        line = (file.read().decode(errors="replace").strip().splitlines() or [""])[-1]
        return "".join(filter(str.isprintable, line))[:300]
    return ""


class Pool:
    """Runs jobs on cores of their own. While it is entered, it passes Ctrl-C and SIGTERM on to them."""

    def __init__(self, workers: int, log_dir: Path, env: dict[str, str]) -> None:
        self.log_dir = log_dir
        self.env = env
        self.free = share_cores(workers)
        self.running: dict[Job, tuple[subprocess.Popen, list[int]]] = {}
        self.stops: list[int] = []  # the signals so far
        self.previous: dict[int, Any] = {}
        if len(self.free) < workers:
            print(f"Using {len(self.free)} workers, one per core.")

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, SIGHUP stays ignored
                self.previous[number] = signal.signal(number, self.stop)
        return self

    def __exit__(self, *error: object) -> None:
        if self.running:  # the caller itself failed: leave no orphans
            self.stop(signal.SIGTERM)
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def start(self, job: Job) -> None:
        cores = self.free.pop(0)
        self.running[job] = _start(job, cores, self.log_dir, self.env), cores
        if self.stops:  # the signal came while this one was starting
            self.send(job, signal.SIGTERM)

    def status(self, job: Job) -> int | None:
        """The exit status of a job that has ended, whose cores are then free."""
        status = self.running[job][0].poll()
        if status is not None:
            self.free.append(self.running.pop(job)[1])
        return status

    def send(self, job: Job, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.running[job][0].pid, number)

    def stop(self, number: int, frame: object = None) -> None:
        self.stops.append(number)
        if len(self.stops) == 1:
            with suppress(OSError):  # nobody may be reading
                os.write(2, b"\nStopping: the runs are saving. Press Ctrl-C again to kill them.\n")
        for job in self.running:
            self.send(job, signal.SIGKILL if number == signal.SIGINT and len(self.stops) > 1 else signal.SIGTERM)


def run_all(planned: list[Job], workers: int, log_dir: Path, env: dict[str, str]) -> int:
    """Run the jobs that have not finished, and return the launcher's exit status."""
    make_folder(log_dir, "choose another --log-dir")
    sources = _Sources()
    waiting = deque(job for job in planned if not sources.have_finished(job, log_dir))
    started_with: dict[Job, str] = {}
    finished = len(planned) - len(waiting)
    if finished:
        print(f"Skipping {finished} finished runs of this code.")
    failures: list[str] = []
    with (
        Pool(min(workers, len(waiting)), log_dir, env) as pool,
        tqdm(total=len(planned), initial=finished, unit="run", disable=None, dynamic_ncols=True) as bar,
    ):
        while pool.running or (waiting and not pool.stops):
            while waiting and pool.free and not pool.stops:
                job = waiting.popleft()
                job.log(log_dir).with_suffix(".done").unlink(missing_ok=True)
                started_with[job] = code_version.of_command(job.command, job.env_id)
                pool.start(job)
                bar.write(f"started {job}: {job.log(log_dir)}")
            time.sleep(0.1)
            for job in list(pool.running):
                status = pool.status(job)
                if status is None or pool.stops:  # a program may exit with 0 when told to stop, so that proves nothing
                    continue
                if status == 0:
                    _mark_finished(job, log_dir, env.get("WANDB_TAGS", ""), started_with[job])
                    finished += 1
                else:
                    log = job.log(log_dir)
                    failures.append(f"{job} (status {status}): {last_line(log)}\n    {log}")
                bar.update()
                bar.write(f"[{finished + len(failures)}/{len(planned)}] {'FAILED' if status else 'finished'} {job}")
            if pool.running and not bar.disable:
                oldest = next(iter(pool.running))
                bar.set_postfix_str(f"{oldest}: {last_line(oldest.log(log_dir))}")
            sys.stdout.flush()
    print(f"{finished} of {len(planned)} runs finished." + (" The same command continues." if pool.stops else ""))
    if len({(job.env_id, code) for job, code in started_with.items()}) > len({job.env_id for job in started_with}):
        print("The code was edited on the way. The same command again repeats the runs from before the edit.")
    if failures:
        print(f"{len(failures)} failed:", *failures, sep="\n  ", file=sys.stderr)
    return 128 + pool.stops[0] if pool.stops else int(bool(failures))
