"""A run's folder: its name, configuration, saved state and result, and the signal to stop."""

import dataclasses
import errno
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from cleanrl_utils import _scripts, _stop, processor, storage
from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.logger import Logger

FORMAT_VERSION = 3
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
    _saving: bool = False

    def save(self, step: int, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        if self.config["args"]["save_model"]:
            header = {"format_version": self.config["format_version"], "run_id": self.config["run_id"], "step": step}
            self._saving = True
            log = self.logger.state()
            storage.save_tree(self.folder / "policy.npz", {**header, **policy})
            storage.save_tree(self.folder / "checkpoint.npz", {**header, "log": log, "state": checkpoint})
            self._saving = False

    def finish(self, steps: int, eval_return: float | None, **more: float) -> dict[str, Any]:
        self.logger.state()  # the log is on disk before the run counts as finished
        result = {"steps": steps, "seconds": self.logger.seconds(), "train_return": self.logger.train_return()}
        storage.write_json(self.folder / "result.json", result := {**result, "eval_return": eval_return, **more})
        return result


def read_config(folder: Path, source: str) -> dict[str, Any]:
    """A run's config.json. `source` is the flag that named the folder, for the error message."""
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


def _read(folder: Path, name: str, without: str | None = None, exact: bool = False) -> dict[str, Any]:
    saved = storage.load_tree(folder / f"{name}.npz", without, exact)
    require(
        saved.get("run_id") == read_config(folder, "run")["run_id"],
        f"{folder / name}.npz belongs to another run; restore this run's own, or start a new run",
    )
    return saved


def companions(folder: str) -> list[tuple[int, Path]]:
    """(seed, folder) of a run, and of the seeds that were trained beside it and stopped at the same step."""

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
def _fitting(folder: str, name: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"the {name} in {folder} does not fit this script ({reason}); use the run's own") from None


@contextmanager
def restoring(folder: str, name: str) -> Iterator[dict[str, Any]]:
    """Yield the saved "checkpoint" or "policy". A failure to take it in is reported as a mismatch with the script."""
    with _fitting(folder, name):
        yield _read(Path(folder), name)["state"]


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
        "processor": processor.name(),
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


@contextmanager
def _catching_stop(run: Run) -> Iterator[None]:
    with _stop.noting_signals(run):
        try:
            yield
        except Exception as error:
            if not run.stop_signal or run._saving or isinstance(error, UserError):  # Ctrl-C also kills a compiler
                raise
    if run.stop_signal and not (run.folder / "result.json").exists():
        how = f" Continue with --resume {run.folder}" if run.config["args"]["save_model"] else ""
        print(f"\nStopped.{how}", file=sys.stderr)
        sys.exit(128 + run.stop_signal)


@contextmanager
def _locked(args: Any, script: str, total_steps: int) -> Iterator[Path]:
    """Yield a new folder, or `args.resume` if this script can take it on, with no other process able to open it."""
    if args.track:
        require_extra("--track", "wandb", "wandb")
    with ExitStack() as stack:
        folder = Path(args.resume or args.runs_dir)
        try:
            folder = Path(args.resume) if args.resume else _new_folder(args)
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"--resume {folder} is still running; stop that process first") from None
        except OSError as error:
            remedy = "copy the run elsewhere" if args.resume else "choose another --runs-dir"
            if error.errno == errno.ENAMETOOLONG and len(os.fsencode(f"{args.env_id}{args.exp_name}")) > 200:
                remedy = "shorten --exp-name, which is part of the run folder's name"
            raise UserError(f"cannot write in {folder} ({error.strerror}); {remedy}") from None
        if args.resume:
            _scripts.compare(Path(script), folder, read_config(folder, "--resume"), resuming=True)
            done = _read(folder, "checkpoint", without="state")["step"]
            require(total_steps >= done, f"--total-timesteps must cover the {done} transitions that the run has taken")
            if total_steps == done and (folder / "result.json").exists():
                print(f"{folder} is finished. A larger --total-timesteps extends it.")
                sys.exit(0)
        yield folder


@contextmanager
def _opened(folder: Path, args: Any, algorithm: str, script: str, total_steps: int, setup: dict) -> Iterator[Run]:
    checkpoint = None
    if args.resume:
        config, checkpoint = read_config(folder, "--resume"), _read(folder, "checkpoint", without="state")
        if (folder / "result.json").exists():
            checkpoint["log"]["size"] = sys.maxsize  # keep the final evaluation, logged after the checkpoint
        config.setdefault("resumed_at", []).append(checkpoint["step"])
    else:
        config = _describe(algorithm, Path(script))
    config.update(args={**dataclasses.asdict(args), "resume": None}, script=Path(script).name, **setup)
    config["total_steps"] = total_steps
    with ExitStack() as stack:
        try:
            stack.callback((logger := Logger(folder, config, total_steps, checkpoint)).close)
            config["script_copy"] = _scripts.keep(Path(script), folder)
            storage.write_json(folder / "config.json", config)
        except UserError:
            if not args.resume:
                shutil.rmtree(folder)
            raise
        (folder / "result.json").unlink(missing_ok=True)
        unprinted = "format_version", "spaces"
        shown = [f"{key}={value}" for key, value in setup.items() if value is not None and key not in unprinted]
        print(f"{folder}\n{args.env_id}: {', '.join(shown)}", flush=True)
        with _catching_stop(run := Run(folder, config, logger)):
            yield run


@contextmanager
def open_run(args: Any, algorithm: str, script: str, total_steps: int, **setup: object) -> Iterator[Run]:
    """Create a run folder, or reopen `args.resume` at its checkpoint. `setup` is printed and recorded."""
    with (
        _locked(args, script, total_steps) as folder,
        _opened(folder, args, algorithm, script, total_steps, setup) as run,
    ):
        yield run
