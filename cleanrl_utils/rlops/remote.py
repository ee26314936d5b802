"""Runs on Weights & Biases: reading them through a cache on disk, and saving a report."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import machine, storage
from cleanrl_utils.errors import UserError, require_extra
from cleanrl_utils.rlops import selection
from cleanrl_utils.rlops.model import DEFAULT_METRIC, Comparison, Experiment, LoggedRun, Series, flatten
from cleanrl_utils.storage import code_version
from cleanrl_utils.storage.event_records import COMPILE_TAG, EPISODES_PREFIX, UnreadableError


@contextmanager
def _service(doing: str) -> Iterator[None]:
    """wandb raises its own Error, ValueError for an unknown project, and WandbApiFailedError while paging."""
    require_extra("Reading from W&B", "wandb", "wandb")
    import wandb

    try:
        yield
    except Exception as error:
        if not isinstance(error, wandb.Error | ValueError | OSError) and type(error).__name__ != "WandbApiFailedError":
            raise
        remedy = "Check the names and `wandb login`; --offline uses the cache, and --local reads --runs-dir"
        raise UserError(f"W&B failed while {doing}: {str(error).rstrip('.')}. {remedy}") from None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _history(about: dict[str, Any], source: Any, metric: str, xaxis: str) -> dict[str, Any]:
    """Rows of (step, seconds, value), and what this project's runs add to each: compile time, and their episodes."""

    def scan(key: str) -> list[tuple[float, float, Any]]:  # scan_history pages through every row; history() samples
        rows = source.scan_history([xaxis, "_runtime", key], page_size=10_000)
        return [(_number(row.get(xaxis)), _number(row.get("_runtime")), row.get(key)) for row in rows]

    with _service(f"reading {about['name']}"):
        rows = scan(metric)
        fetched: dict[str, Any] = {"history": np.reshape([[*row[:2], _number(row[2])] for row in rows], (-1, 3))}
        for name, key in (("compiling", COMPILE_TAG), ("episodes", EPISODES_PREFIX + metric)):
            if source.summary_metrics.get(key) is not None:
                by_place = {row[:2]: row[2] for row in scan(key)}
                fetched[name] = [by_place.get(row[:2]) for row in rows]
    return fetched


def _as_run(about: dict[str, Any], cache: Path, source: Any = None) -> LoggedRun:
    def load(metric: str, xaxis: str) -> Series:
        path, fetched = cache / f"{_digest(about['id'], metric, xaxis)}.npz", None
        with suppress(UserError):  # a missing or damaged entry is fetched again
            saved = storage.load_tree(path)
            if source is None or (about["state"] == "finished" and saved["about"] == about):
                fetched = saved
        if fetched is None:
            if source is None:
                raise UnreadableError(f"has no {metric} in the cache; run once without --offline")
            fetched = _history(about, source, metric, xaxis)
            storage.save_tree(path, {"about": about, **fetched})
        if not np.isfinite(fetched["history"][:, [0, 2]]).all(1).any():
            raise UnreadableError(f"has no {metric} against {xaxis}")
        series = _series(fetched, about, exact=xaxis == "global_step")
        if "episodes" not in fetched and {"backend", "runs_dir"} <= config.keys() and metric == DEFAULT_METRIC:
            series.notes.append("has means of episodes as its points on W&B, so its score may reach further back")
        return series

    config = dict(about["config"])
    code = code_version.checked(config.pop("cleanrl_code", None))
    return LoggedRun(
        name=about["name"],
        config=flatten(config),
        load=load,
        tags=about["tags"],
        user=about["user"],
        finished=about["state"] == "finished",
        created=about["created"],
        code=code,
        wandb_id=about["id"],
    )


def _series(fetched: dict[str, Any], about: dict[str, Any], exact: bool) -> Series:
    """Where the steps go back, the run was resumed: what it had logged from there on is dropped, with its time."""
    rows = np.flatnonzero(np.isfinite(fetched["history"][:, [0, 2]]).all(1))
    steps, seconds, values = fetched["history"][rows].T
    restarts = np.where(np.diff(steps) < 0, steps[1:], np.inf)
    lowest_later_restart = np.minimum.accumulate(np.append(restarts, np.inf)[::-1])[::-1]
    kept = steps < lowest_later_restart
    unused = np.nancumsum(np.where(kept, 0, np.diff(seconds, prepend=0)))
    if "compiling" in fetched:
        unused += np.nan_to_num([_number(fetched["compiling"][row]) for row in rows])
    runtime = max(about["runtime"], seconds.max()) - unused[-1]
    notes = [] if kept.all() else [f"was killed and resumed; {(~kept).sum()} points that it abandoned are dropped"]
    points = np.transpose([steps, seconds - unused, values])[kept]
    if "episodes" not in fetched:
        return Series(points[:, 0], points[:, 1], points[:, 2], runtime, notes=notes)
    records = [fetched["episodes"][row] for row in rows[kept]]
    parts = [part for point, record in zip(points, records, strict=True) for part in _episodes(point, record, exact)]
    steps, seconds, values, counts = np.transpose(parts)
    return Series(steps, seconds, values, runtime, counts.astype(int), notes)


def _episodes(point: np.ndarray, record: str | None, exact: bool) -> list[tuple[float, ...]]:
    """A row as (step, seconds, value, count): the mean of its first episodes, and then each of those that it lists."""
    step, seconds, mean = point
    told: dict[str, Any] = json.loads(record) if record else {"count": 1, "last": []}
    last = [(own_step if exact else step, seconds, value, 1) for own_step, value in told["last"]]
    if not (others := told["count"] - len(last)):
        return list(last)
    rest = (mean * told["count"] - sum(value for _, value in told["last"])) / others
    return [(last[0][0] if last else step, seconds, rest, others), *last]


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) else np.nan  # W&B sends NaN as the string "NaN"


def find_runs(experiment: Experiment, offline: bool) -> list[LoggedRun]:
    """The project's runs of this name on its envs. Tags and settings are filtered later, as for local runs."""
    cache = machine.cache_dir("wandb") / _digest(experiment.entity, experiment.project)
    if offline:
        return [_as_run(json.loads(path.read_bytes()), cache) for path in sorted(cache.glob("*.json"))]
    runs, path = [], f"{experiment.entity}/{experiment.project}"
    with _service(f"listing {path}"):
        import wandb

        cache.mkdir(parents=True, exist_ok=True)
        name_key, env_key = (key.replace(".", ".value.", 1) for key in (experiment.name_key, experiment.env_key))
        env_ids = [name for env_id in experiment.env_ids for name in selection.spellings(env_id)]
        filters = {"$and": [{f"config.{name_key}": experiment.name}, {f"config.{env_key}": {"$in": env_ids}}]}
        for source in wandb.Api().runs(path, filters=filters, lazy=False):  # fetches further pages as it is iterated
            about = {
                "id": source.id,
                "name": source.name,
                "config": dict(source.config),
                "tags": list(source.tags),
                "user": getattr(getattr(source, "user", None), "username", None),
                "state": source.state,
                "created": datetime.fromisoformat(source.created_at).timestamp(),
                "runtime": float(np.nan_to_num(_number(source.summary_metrics.get("_runtime")))),
            }
            storage.write_json(cache / f"{_digest(source.id)}.json", about)
            runs.append(_as_run(about, cache, source))
    return runs


def save_report(comparison: Comparison) -> str:
    """A W&B report of exactly the compared runs, with a step panel and a time panel for each env. Returns its URL."""
    require_extra("--report", "wandb", "wandb_workspaces")
    import wandb_workspaces.reports.v2 as reports

    last = comparison.experiments[-1]
    with _service("saving the report"):
        grids = []
        for env_id in comparison.env_ids:
            present = [(x, cell) for x in comparison.experiments if (cell := comparison.cells.get((x.label, env_id)))]
            runsets = [
                reports.Runset(
                    entity=str(x.entity),
                    project=str(x.project),
                    name=x.label,
                    filters=f"Metric('ID') in {[run.wandb_id for run in cell.runs]}",
                    groupby=[f"config.{x.name_key}"],
                )
                for x, cell in present
            ]
            panels = [
                reports.LinePlot(
                    title=env_id,
                    x=axis,
                    y=list(dict.fromkeys(x.metric for x, _ in present)),
                    title_x=title,
                    smoothing_factor=0.8,
                    groupby_rangefunc="stderr",
                )
                for axis, title in ((last.xaxis, "Steps"), ("_runtime", "Time"))
            ]
            grids.append(reports.PanelGrid(runsets=runsets, panels=[*panels]))
        title = f"Regression Report: {last.name}"[:128]
        report = reports.Report(entity=str(last.entity), project=str(last.project), title=title, blocks=[*grids])
        report.save()
        return str(report.url)
