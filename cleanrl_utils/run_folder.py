"""A run's folder: its name, configuration, saved state and result, and the signal to stop."""

import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.logger import Logger

FORMAT_VERSION = 1
LIBRARIES = (
    "cleanrl-fast",
    "torch",
    "jax",
    "flax",
    "optax",
    "numpy",
    "gymnasium",
    "envpool",
    "mujoco",
    "dm-control",
    "playground",
    "shimmy",
)


@dataclasses.dataclass
class Run:
    """An open run folder, as `open_run` yields it."""

    folder: Path
    config: dict[str, Any]
    logger: Logger
    stop_signal: int = 0  # SIGINT or SIGTERM once one has arrived: the script saves and leaves its loop

    def save(self, step: int, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        if self.config["args"]["save_model"]:
            header = {"format_version": FORMAT_VERSION, "run_id": self.config["run_id"], "step": step}
            log = self.logger.state()
            storage.save_tree(self.folder / "policy.npz", {**header, "state": policy})
            storage.save_tree(self.folder / "checkpoint.npz", {**header, "log": log, "state": checkpoint})

    def finish(self, steps: int, eval_return: float | None) -> dict[str, Any]:
        self.logger.state()  # the log is on disk before the run counts as finished
        result = {"steps": steps, "seconds": self.logger.seconds(), "train_return": self.logger.train_return()}
        storage.write_json(self.folder / "result.json", result := {**result, "eval_return": eval_return})
        return result


def read_config(folder: Path, source: str) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
        require(config["format_version"] <= FORMAT_VERSION, f"{source} {folder} is from a newer cleanrl-fast; upgrade")
        if isinstance(config["args"], dict) and {"algorithm", "script", "run_id", "run_key"} <= config.keys():
            return config
    except (OSError, ValueError, TypeError, KeyError):
        pass
    raise UserError(f"{source} {folder} has no readable config.json; give the folder of a run")


def find(runs_dir: Path, run_key: str | None) -> Path | None:
    """The folder with this launcher key that is finished or else can be resumed, if there is one."""
    if run_key:
        for marker in ("result.json", "checkpoint.npz"):
            for path in sorted(runs_dir.glob(f"*/{marker}")):
                with suppress(UserError):
                    if read_config(path.parent, "run")["run_key"] == run_key:
                        return path.parent
    return None


def _read(folder: Path, name: str, without: str | None = None) -> dict[str, Any]:
    saved = storage.load_tree(folder / f"{name}.npz", without)
    require(
        saved.get("run_id") == read_config(folder, "run")["run_id"],
        f"{folder / name}.npz belongs to another run; restore this run's own, or start a new run",
    )
    return saved


def companions(folder: str) -> list[tuple[int, Path]]:
    """(seed, folder) of a run, and of those that `open_runs` made beside it and that stopped at the same step."""

    def place(path: Path) -> tuple[str | None, int]:
        return read_config(path, "--resume").get("group"), _read(path, "checkpoint", without="state")["step"]

    own, found = place(Path(folder)), [Path(folder)]
    for path in sorted(Path(folder).resolve().parent.glob("*/")) if own[0] else ():
        with suppress(UserError):
            if not path.samefile(folder) and read_config(path, "run").get("group") == own[0]:
                if place(path) == own and (path / "result.json").exists() == Path(folder, "result.json").exists():
                    found.append(path)
                else:
                    print(f"{path} stopped at another step; resume it on its own.")
    return sorted((read_config(path, "run")["args"]["seed"], path) for path in found)


@contextmanager
def restoring(folder: str, name: str) -> Iterator[dict[str, Any]]:
    """Yield the saved "checkpoint" or "policy". A failure to take it in is reported as a mismatch with the script."""
    state = _read(Path(folder), name)["state"]
    try:
        yield state
    except (KeyError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"the {name} in {folder} does not fit this script ({reason}); use the run's own") from None


def _describe(algorithm: str, script: Path) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    commit = None
    with suppress(OSError):
        commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=script.parent, capture_output=True, text=True).stdout
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "script": script.name,
        "run_id": uuid.uuid4().hex,
        "run_key": os.environ.get("CLEANRL_RUN_KEY"),
        "tags": [tag.strip() for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag.strip()],
        "versions": versions,
        "git_commit": (commit or "").strip() or None,
    }


def _new_folder(args: Any) -> Path:
    stem = re.sub(r"[/:\\]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    Path(args.runs_dir).mkdir(parents=True, exist_ok=True)
    for stamp in itertools.count(int(time.time())):  # twins that start in the same second take the next free one
        with suppress(FileExistsError):
            (folder := Path(args.runs_dir, f"{stem}__{stamp}")).mkdir()
            break
    return folder


def _keep_script(script: Path, folder: Path) -> None:
    """Copy the script into the folder. One that was edited before a resume is kept beside the earlier ones."""
    numbered = (folder / f"{script.stem}.{n}{script.suffix}" for n in itertools.count(2))
    for copy in itertools.chain([folder / script.name], numbered):
        if not copy.exists():
            shutil.copyfile(script, copy)
        if copy.read_bytes() == script.read_bytes():
            return


@contextmanager
def _catching_stop(run: Run) -> Iterator[None]:
    def on_signal(number: int, frame: object) -> None:
        if run.stop_signal and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        run.stop_signal = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    except Exception as error:
        if not run.stop_signal or isinstance(error, UserError):  # Ctrl-C also kills a compiler that is at work
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if run.stop_signal and not (run.folder / "result.json").exists():
        how = f" Continue with --resume {run.folder}" if run.config["args"]["save_model"] else ""
        print(f"\nStopped.{how}", file=sys.stderr)
        sys.exit(128 + run.stop_signal)


@contextmanager
def open_run(args: Any, algorithm: str, script: str, total_steps: int, **setup: object) -> Iterator[Run]:
    """Create a run folder, or reopen `args.resume` at its checkpoint. `setup` is printed and recorded."""
    if args.track:
        require_extra("--track", "wandb", "wandb")
    with ExitStack() as stack:
        folder, checkpoint = Path(args.resume or args.runs_dir), None
        try:
            folder = Path(args.resume) if args.resume else _new_folder(args)
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"--resume {folder} is still running; stop that process first") from None
        except OSError as error:
            remedy = "copy the run elsewhere" if args.resume else "choose another --runs-dir"
            raise UserError(f"cannot write in {folder} ({error.strerror}); {remedy}") from None
        if args.resume:
            config, checkpoint = read_config(folder, "--resume"), _read(folder, "checkpoint", without="state")
            if (folder / "result.json").exists():
                if total_steps <= checkpoint["step"]:
                    print(f"{folder} is finished. A larger --total-timesteps extends it.")
                    sys.exit(0)
                checkpoint["log"]["size"] = sys.maxsize  # keep the final evaluation, logged after the checkpoint
            config.setdefault("resumed_at", []).append(checkpoint["step"])
        else:
            config = _describe(algorithm, Path(script))
        config.update(args={**dataclasses.asdict(args), "resume": None}, **setup)
        try:
            logger = Logger(folder, config, total_steps, checkpoint)
        except UserError:
            if not args.resume:
                shutil.rmtree(folder)
            raise
        stack.callback(logger.close)
        (folder / "result.json").unlink(missing_ok=True)
        storage.write_json(folder / "config.json", config)
        _keep_script(Path(script), folder)
        shown = ", ".join(f"{key}={value}" for key, value in setup.items() if value is not None)
        print(f"{folder}\n{args.env_id}: {shown}", flush=True)
        with _catching_stop(run := Run(folder, config, logger)):
            yield run


@contextmanager
def open_runs(seeds: list[Any], algorithm: str, script: str, total_steps: int, **setup: object) -> Iterator[list[Run]]:
    """`open_run` for several seeds of one process. The first run gets the stop signal and the launcher's key."""
    if len(seeds) > 1 and not seeds[0].resume:
        setup["group"] = uuid.uuid4().hex[:12]
    with ExitStack() as stack:
        keyless = [{"run_key": None} if i else {} for i in range(len(seeds))]
        opening = [
            open_run(x, algorithm, script, total_steps, **setup, **key) for x, key in zip(seeds, keyless, strict=True)
        ]
        yield [stack.enter_context(context) for context in reversed(opening)][::-1]
