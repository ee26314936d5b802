"""The launcher's jobs, and running them on this machine's cores."""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from cleanrl_utils import machine, run_folder
from cleanrl_utils.errors import UserError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    env_id: str
    seed: int

    def __str__(self) -> str:
        return f"{self.env_id} seed {self.seed}"

    @property
    def argv(self) -> list[str]:
        return [*self.command, "--env-id", self.env_id, "--seed", str(self.seed)]

    @property
    def key(self) -> str:
        """CLEANRL_RUN_KEY: the same for the same words, so that a script finds the run that it began earlier."""
        return hashlib.sha256(json.dumps(self.argv).encode()).hexdigest()[:16]

    def log(self, log_dir: Path) -> Path:
        name = re.sub(r"[^\w.-]", "-", self.env_id)[:100]
        return log_dir / f"{name}__{self.seed}__{self.key}.log"


def _mark_finished(job: Job, log_dir: Path) -> None:
    """Leave a mark beside the log. It names the job's run folder, if the program keeps one."""
    words = [part for word in job.command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    named = [words[i + 1] for i, word in enumerate(words[:-1]) if word in ("--runs-dir", "--runs_dir")]
    folder = run_folder.find(Path(named[-1] if named else "runs"), job.key)
    job.log(log_dir).with_suffix(".done").write_text(str(folder.resolve() if folder else ""))


def _is_finished(job: Job, log_dir: Path) -> bool:
    """Deleting the mark, or the run folder that it names, makes the job run again."""
    mark = job.log(log_dir).with_suffix(".done")
    return mark.exists() and (not mark.read_text() or Path(mark.read_text(), "result.json").exists())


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


def _last_line(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        line = (file.read().decode(errors="replace").strip().splitlines() or [""])[-1]
        return "".join(filter(str.isprintable, line))[:300]
    return ""


def run_all(planned: list[Job], workers: int, log_dir: Path, env: dict[str, str]) -> int:
    """Run the jobs that have not finished, and return the launcher's exit status."""
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write in {log_dir} ({error.strerror}); choose another --log-dir") from None
    waiting = deque(job for job in planned if not _is_finished(job, log_dir))
    finished = len(planned) - len(waiting)
    if finished:
        print(f"Skipping {finished} finished runs. To run an edited script afresh, give it a new --exp-name.")
    free = share_cores(min(workers, len(waiting)))
    if len(free) < min(workers, len(waiting)):
        print(f"Using {len(free)} workers, one per core.")
    running: dict[Job, tuple[subprocess.Popen, list[int]]] = {}
    failures: list[str] = []
    stops: list[int] = []

    def stop(number: int, frame: object = None) -> None:
        stops.append(number)
        if len(stops) == 1:
            os.write(2, b"\nStopping: the runs are saving. Press Ctrl-C again to kill them.\n")
        sent = signal.SIGKILL if number == signal.SIGINT and len(stops) > 1 else signal.SIGTERM
        for process, _ in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, sent)

    # A signal that the caller ignores, as nohup does SIGHUP, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in numbers}
    bar = tqdm(total=len(planned), initial=finished, unit="run", disable=None, dynamic_ncols=True)
    try:
        while running or (waiting and not stops):
            while waiting and free and not stops:
                job, cores = waiting.popleft(), free.pop(0)
                running[job] = _start(job, cores, log_dir, env), cores
                if stops:  # the signal came while this one was starting
                    running[job][0].terminate()
                bar.write(f"started {job}: {job.log(log_dir)}")
            time.sleep(0.1)
            for job, (process, cores) in list(running.items()):
                if (status := process.poll()) is None:
                    continue
                del running[job]
                free.append(cores)
                if stops:  # a program may exit with 0 when told to stop, so this proves nothing
                    continue
                if status == 0:
                    _mark_finished(job, log_dir)
                    finished += 1
                else:
                    log = job.log(log_dir)
                    failures.append(f"{job} (status {status}): {_last_line(log)}\n    {log}")
                bar.update()
                bar.write(f"[{finished + len(failures)}/{len(planned)}] {'FAILED' if status else 'finished'} {job}")
            if running and not bar.disable:
                oldest = next(iter(running))
                bar.set_postfix_str(f"{oldest}: {_last_line(oldest.log(log_dir))}")
            sys.stdout.flush()
    finally:
        if running:  # the launcher itself failed: leave no orphans
            stop(signal.SIGTERM)
        bar.close()
        for number, handler in previous.items():
            signal.signal(number, handler)
    print(f"{finished} of {len(planned)} runs finished." + (" The same command continues." if stops else ""))
    if failures:
        print(f"{len(failures)} failed:", *failures, sep="\n  ", file=sys.stderr)
    return 128 + stops[0] if stops else int(bool(failures))
