"""Reading a run's folder: its configuration and its saved state. `training.folder` writes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError, require

FORMAT_VERSION = 3
ROBOT = "robot.mjz"  # the model, in a run that was given one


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


def launched(folder: Path, config: dict[str, Any]) -> float:
    """When the run was last asked for. Formats 1 and 2 have only the time in the folder's name."""
    if isinstance(moment := config.get("launched"), int | float):
        return moment
    stamp = folder.resolve().name.rpartition("__")[2]
    return float(stamp) if stamp.isdecimal() else folder.stat().st_mtime


def with_key(runs_dir: Path, run_key: str | None) -> list[tuple[Path, dict[str, Any]]]:
    """The runs with this launcher key that are finished or can be resumed, and their configs, the newest first."""
    found = []
    for folder in runs_dir.glob("*/") if run_key else ():
        with suppress(UserError):
            config = read_config(folder, "run")
            is_usable = (folder / "result.json").exists() or (folder / "checkpoint.npz").exists()
            found += [(folder, config)] if is_usable and config["run_key"] == run_key else []
    return sorted(found, key=lambda run: launched(*run), reverse=True)


def find(runs_dir: Path, run_key: str | None) -> Path | None:
    """The newest of those that is finished, or else the newest."""
    folders = [folder for folder, _ in with_key(runs_dir, run_key)]
    return max(folders, key=lambda folder: (folder / "result.json").exists(), default=None)


def read(folder: Path, name: str, without: str | None = None, exact: bool = False) -> dict[str, Any]:
    """The run's "checkpoint" or "policy", as `storage.load_tree` gives it. Replay rows are read as they are used."""
    saved = storage.load_tree(folder / f"{name}.npz", without, exact, True)
    require(
        saved.get("run_id") == read_config(folder, "run")["run_id"],
        f"{folder / name}.npz belongs to another run; restore this run's own, or start a new run",
    )
    return saved


def companions(folder: str) -> list[tuple[int, Path]]:
    """(seed, folder) of a run, and of the seeds that were trained beside it and stopped at the same step."""

    def place(path: Path) -> tuple[str | None, int]:
        return read_config(path, "--resume").get("group"), read(path, "checkpoint", without="state")["step"]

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
def fitting(folder: str, name: str) -> Iterator[None]:
    """Around taking in a saved "checkpoint" or "policy". A failure is reported as a mismatch with the script."""
    try:
        yield
    except (KeyError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"the {name} in {folder} does not fit this script ({reason}); use the run's own") from None
