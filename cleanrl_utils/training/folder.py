"""Making, locking and writing a run's folder. `storage.run_folder` reads it."""

import dataclasses
import errno
import importlib.metadata
import itertools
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

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.flags import Settings
from cleanrl_utils.machine import processor
from cleanrl_utils.storage import code_version, provenance, run_folder, script_copies, withholding
from cleanrl_utils.training import stop_signal
from cleanrl_utils.training.logger import Logger

_LIBRARIES = "cleanrl-fast torch jax flax optax numpy gymnasium envpool mujoco dm-control playground shimmy mjlab"


@dataclasses.dataclass
class Folder:
    """An open run folder."""

    path: Path
    config: dict[str, Any]
    logger: Logger
    stop_signal: int = 0  # SIGINT or SIGTERM once one has arrived
    saving: bool = False  # if that fails after a signal, the run must not look saved

    def save(self, step: int, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        header = {"format_version": self.config["format_version"], "run_id": self.config["run_id"], "step": step}
        self.saving = True
        log = self.logger.state()
        storage.save_tree(self.path / "policy.npz", {**header, **policy})
        storage.save_tree(self.path / "checkpoint.npz", {**header, "log": log, "state": checkpoint})
        self.saving = False

    def finish(self, steps: int, eval_return: float | None, **more: float) -> dict[str, Any]:
        self.logger.state()  # the log is on disk before the run counts as finished
        result: dict[str, Any] = {"steps": steps, "seconds": self.logger.seconds()}
        result["compile_seconds"] = self.logger.compile_seconds()
        result |= {"train_return": self.logger.train_return(), "eval_return": eval_return, **more}
        storage.write_json(self.path / "result.json", result)
        return result


@contextmanager
def locked(settings: Settings, script: Path, total_steps: int) -> Iterator[Path]:
    """Yield a new folder, or that of --resume if this script can take it on, with no other process able to open it."""
    if settings.track:
        require_extra("--track", "wandb", "wandb")
    with ExitStack() as stack:
        path = Path(settings.resume or settings.runs_dir)
        try:
            path = path if settings.resume else _new_folder(settings)
            stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"--resume {path} is still running; stop that process first") from None
        except OSError as error:
            remedy = "copy the run elsewhere" if settings.resume else "choose another --runs-dir"
            if error.errno == errno.ENAMETOOLONG and len(os.fsencode(settings.env_id + settings.exp_name)) > 200:
                remedy = "shorten --exp-name, which is part of the run folder's name"
            raise UserError(f"cannot write in {path} ({error.strerror}); {remedy}") from None
        if settings.resume:
            script_copies.compare(script, path, run_folder.read_config(path, "--resume"), resuming=True)
            done = run_folder.read(path, "checkpoint", without="state")["step"]
            require(total_steps >= done, f"--total-timesteps must cover the {done} transitions that the run has taken")
            if total_steps == done and (path / "result.json").exists():
                print(f"{path} is finished. A larger --total-timesteps extends it.")
                sys.exit(0)
        yield path


@contextmanager
def opened(
    path: Path, flags: dict[str, Any], algorithm: str, script: Path, total_steps: int, setup: dict[str, Any]
) -> Iterator[Folder]:
    """Write config.json, open the log, and note stop signals. `setup` is printed and recorded."""
    checkpoint = None
    code, code_files = code_version.running(script, flags)
    if flags["resume"]:
        config = run_folder.read_config(path, "--resume")
        checkpoint = run_folder.read(path, "checkpoint", without="state")
        if (path / "result.json").exists():
            checkpoint["log"]["size"] = sys.maxsize  # keep the final evaluation, logged after the checkpoint
        config.setdefault("resumed_at", []).append(checkpoint["step"])
        config["code"] = code_version.continued(code_version.recorded(path, config), code)
        if code_version.is_mixed(config["code"]):
            print("This run mixes versions of the code, so the launcher and rlops keep it apart.", file=sys.stderr)
    else:
        config = describe(algorithm, script) | {"code": code, "launched": time.time()}
    config["code_files"] = sorted({*code_version.further_names(config), *code_files})
    config |= {"format_version": run_folder.FORMAT_VERSION, "args": flags | {"resume": None}, "script": script.name}
    config |= {**setup, "total_steps": total_steps, "stamp": provenance.stamp(path, flags)}
    with ExitStack() as stack:
        try:
            stack.callback((logger := Logger(path, config, total_steps, checkpoint)).close)
            config["script_copy"] = script_copies.keep(script, path)
            storage.write_json(path / "config.json", config)
        except UserError:
            if not flags["resume"]:
                shutil.rmtree(path)
            raise
        (path / "result.json").unlink(missing_ok=True)
        shown = [f"{key}={value}" for key, value in setup.items() if value is not None and key != "spaces"]
        print(f"{path}\n{flags['env_id']}: {', '.join(shown)}", flush=True)
        with _catching_stop(folder := Folder(path, config, logger)):
            yield folder


def _new_folder(settings: Settings) -> Path:
    stem = re.sub(r"[/:\\]", "-", f"{withholding.shown_id(settings.env_id)}__{settings.exp_name}__{settings.seed}")
    Path(settings.runs_dir).mkdir(parents=True, exist_ok=True)
    for stamp in itertools.count(int(time.time())):  # twins that start in the same second take the next free one
        with suppress(FileExistsError):
            (path := Path(settings.runs_dir, f"{stem}__{stamp}")).mkdir()
            break
    return path


def describe(algorithm: str, script: Path) -> dict[str, Any]:
    """What config.json records of a new run's identity and machine."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    commit = ""
    with suppress(OSError):
        commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=script.parent, capture_output=True, text=True).stdout
    return {
        "algorithm": algorithm,
        "run_id": uuid.uuid4().hex,
        "run_key": os.environ.get("CLEANRL_RUN_KEY"),
        "tags": [tag.strip() for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag.strip()],
        "versions": versions,
        "processor": processor.name(),
        "git_commit": commit.strip() or None,
    }


@contextmanager
def _catching_stop(folder: Folder) -> Iterator[None]:
    with stop_signal.noting_signals(folder):
        try:
            yield
        except Exception as error:
            if not folder.stop_signal or folder.saving or isinstance(error, UserError):  # Ctrl-C also kills a compiler
                raise
    if folder.stop_signal and not (folder.path / "result.json").exists():
        how = f" Continue with --resume {folder.path}" if folder.config["args"]["save_model"] else ""
        print(f"\nStopped.{how}", file=sys.stderr)
        sys.exit(128 + folder.stop_signal)
