"""Finding runs on disk: this project's run folders, CleanRL's and Stable-Baselines3's, and result CSV files."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.rlops import events, results_csv
from cleanrl_utils.rlops.model import LoggedRun, Series, flatten, literal
from cleanrl_utils.storage import code_version, run_folder
from cleanrl_utils.storage.event_records import UnreadableError


def find_runs(roots: list[Path], notes: list[str]) -> list[LoggedRun]:
    """Every run under `roots`. Those too damaged to tell which experiment they belong to are named in `notes`."""
    runs, seen = [], set()
    for root in roots:
        require(root.exists(), f"--runs-dir {root} does not exist; give the folder that holds the runs")
        if root.is_file():
            found = results_csv.read(root)
            require(found, f"--runs-dir {root} is not a file of runs: it needs the columns that --write-results writes")
            runs += found
        for parent, folders, files in os.walk(root, followlinks=True):
            folder = Path(parent)
            is_run = any("tfevents" in name for name in files) or {"config.json", ".lock"} <= set(files)
            is_new = folder.resolve() not in seen
            seen.add(folder.resolve())
            folders[:] = sorted(name for name in folders if is_new and not is_run and not name.startswith("."))
            for path in ([folder] if is_run else sorted(folder.glob("*.csv"))) if is_new else []:
                try:
                    runs += [_read_folder(path)] if is_run else results_csv.read(path)
                except UserError as error:
                    notes.append(f"{path} is damaged, and is left out: {error}")
    return runs


def _read_folder(folder: Path) -> LoggedRun:
    if (folder / ".lock").exists() or ((folder / "config.json").exists() and any(folder.glob("*.py"))):
        return _own_run(folder)
    for event in events.opening_events(folder):
        for item in event.summary.value:
            if item.tag.startswith("hyperparameters") and item.tensor.string_val:
                table = item.tensor.string_val[0].decode(errors="replace")
                rows = re.findall(r"^\|([^|\n]+)\|(.*)\|$", table, re.M)[2:]
                return _foreign_run(folder, {key: literal(value) for key, value in rows})
    # Stable-Baselines3 records no settings. Its folders are <name>_<number>, usually below one named for the env.
    name, number = re.fullmatch(r"(.*?)(?:_(\d+))?", folder.resolve().name, re.S).groups()  # type: ignore[union-attr]
    ids = re.findall(r"(?:dm_control[/-])?[A-Za-z](?:(?!__)[\w-])*-v\d+", folder.resolve().as_posix())
    env_id = ids[-1] if ids else folder.resolve().parent.name
    config = {"exp_name": name, "algo": name.lower(), "env_id": env_id, "env": env_id}
    return _foreign_run(folder, config | ({"run_number": int(number)} if number else {}))


def _series(folder: Path, metric: str, xaxis: str, resumed_at: list[int] | None = None) -> tuple[Series, int]:
    if xaxis != "global_step":
        raise UnreadableError(f"has only global_step as its x axis, not {xaxis}")
    series, last_step = events.read_series(folder, metric)
    if first_step := _late_start(folder, series, last_step, resumed_at or []):
        series.notes.append(f"has nothing logged before step {first_step}, so the first part of its log may be lost")
    return series, last_step


def _late_start(folder: Path, series: Series, last_step: int, resumed_at: list[int]) -> int | None:
    """The first step at which anything is logged, if there should be earlier ones."""
    opening = events.opening_events(folder)
    header = next(opening, None)
    first_step = next((event.step for event in opening if event.step and event.HasField("summary")), None)
    if header is None or first_step is None:
        return None
    if not header.file_version:
        return int(header.step or first_step)
    after_a_resume = any(0 < step < first_step for step in resumed_at)
    widest_gap = np.diff(series.steps).max(initial=0) or np.inf
    out_of_rhythm = first_step > max(0.1 * last_step, 5 * widest_gap)
    return first_step if after_a_resume or out_of_rhythm else None


def _own_config(folder: Path) -> dict[str, Any]:
    config = run_folder.read_config(folder, "its folder")
    for key in ("exp_name", "env_id"):
        require(key in config["args"], f"its config.json has no {key} among its args")
    for key, kind in (("tags", str), ("resumed_at", int)):
        values = config.setdefault(key, [])
        is_list = isinstance(values, list) and all(isinstance(value, kind) for value in values)
        require(is_list, f"its config.json has {values!r} as its {key}")
    return config


def _own_run(folder: Path) -> LoggedRun:
    config = _own_config(folder)
    result = {}
    if (folder / "result.json").exists():
        try:
            result = json.loads((folder / "result.json").read_bytes())
            steps, seconds = int(result["steps"]), float(result["seconds"]) - float(result.get("compile_seconds", 0))
        except (OSError, ValueError, TypeError, KeyError, OverflowError):
            raise UserError("its result.json cannot be read") from None

    def load(metric: str, xaxis: str) -> Series:
        series, last_step = _series(folder, metric, xaxis, config["resumed_at"])
        if result:
            if last_step < steps:
                raise UnreadableError(f"is damaged (its log ends at step {last_step} of {steps})")
            series.runtime = seconds
        return series

    scripts = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    resumed = ", ".join(map(str, config["resumed_at"]))
    return LoggedRun(
        name=folder.resolve().name,
        config={**flatten(config["args"]), **{key: config[key] for key in ("backend", "device") if key in config}},
        load=load,
        tags=config["tags"],
        finished=bool(result),
        created=run_folder.launched(folder, config),
        script=hashlib.sha256(scripts).hexdigest()[:12],
        code=code_version.recorded(folder, config),
        result=result,
        notes=[f"was resumed at step {resumed}"] if resumed else [],
    )


def _foreign_run(folder: Path, config: dict) -> LoggedRun:
    def load(metric: str, xaxis: str) -> Series:
        series, last_step = _series(folder, metric, xaxis)
        total = config.get("total_timesteps")
        if metric.startswith("eval") and series.numbered:  # CleanRL evaluates only when training has ended
            run.finished = True
        elif isinstance(total, int | float):  # the budget is rounded down to whole batches
            batch = config["batch_size"] if isinstance(config.get("batch_size"), int) else 0
            run.finished = last_step >= 0.98 * total - batch
        return series

    created = next((event.wall_time for event in events.opening_events(folder)), 0.0)
    run = LoggedRun(name=str(folder), config=config, load=load, created=created)
    return run
