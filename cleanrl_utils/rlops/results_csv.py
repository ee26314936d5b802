"""Runs as small CSV files, fit for version control: one file per experiment and env.

A row is the mean of `points` consecutive logged points. The last points of a run keep a row each, so its score is
exact. The first row of each run also holds `about`: its settings, tags and result, as JSON.
"""

import json
import re
from pathlib import Path

import numpy as np

from cleanrl_utils import spreadsheet
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.rlops.model import Comparison, Run, Series, UnreadableError

COLUMNS = ["run", "metric", "step", "seconds", "value", "points", "about"]
NUMBERS = COLUMNS[2:6]
ABOUT = ("config", "tags", "user", "finished", "created", "script", "result", "notes")
BINS = 100  # rows for all that comes before the exact points


def _rows(run: Run, series: Series, metric: str, window: int) -> list[list[object]]:
    total = len(series.values)
    if series.counts is None:
        head = max(0, total - window)
        starts = np.union1d(np.linspace(0, head, BINS + 1).astype(int), np.arange(head, total))
        starts = starts[starts < total]
        counts = np.diff(starts, append=total)
        columns = [np.add.reduceat(x, starts) / counts for x in (series.steps, series.seconds, series.values)]
    else:
        counts, columns = series.counts, [series.steps, series.seconds, series.values]
    about = {name: getattr(run, name) for name in ABOUT} | {"runtime": series.runtime}
    about["config"] = {key: value for key, value in run.config.items() if key != "runs_dir"}  # a path on one machine
    names = spreadsheet.as_text(run.name), spreadsheet.as_text(metric)
    rows: list[list[object]] = [
        [*names, round(step), f"{seconds:.2f}", f"{value:.9g}", count, ""]
        for step, seconds, value, count in zip(*columns, counts, strict=True)
    ]
    rows[0][-1] = json.dumps(about, default=str)
    return rows


def write(comparison: Comparison, folder: Path, window: int) -> None:
    """Add the compared runs to the files in `folder`. Other runs and metrics already in those files are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    for experiment in comparison.experiments:
        for env_id in comparison.env_ids:
            if cell := comparison.cells.get((experiment.label, env_id)):
                path = folder / (re.sub(r"[^\w.-]", "-", f"{experiment.name}__{cell.env_id}") + ".csv")
                kept = _read(path) if path.exists() else {}
                require(kept or not path.exists(), f"--write-results would overwrite {path}, which holds no runs")
                for run, series in zip(cell.runs, cell.series, strict=True):
                    kept[run.name, experiment.metric] = run, series
                rows = [row for (_, metric), pair in kept.items() for row in _rows(*pair, metric, window)]
                spreadsheet.write_rows(path, [COLUMNS, *rows])


def read(path: Path) -> list[Run]:
    """The runs in a file. A CSV with other columns has none."""
    return list({name: run for (name, _), (run, _) in _read(path).items()}.values())


def _names(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells]


def _read(path: Path) -> dict[tuple[str, str], tuple[Run, Series]]:
    def is_header(cells: list[str]) -> bool:
        return set(COLUMNS) <= set(_names(cells))

    rows = spreadsheet.read_rows(path, is_header)
    top = next((i for i, (_, cells) in enumerate(rows) if is_header(cells)), None)
    if top is None:
        return {}
    header, body = _names(rows[top][1]), []
    for line, cells in rows[top + 1 :]:
        if not is_header(cells):
            require(not any(cells[len(header) :]), f"{path}, line {line} has more cells than the header")
            body.append((line, {**dict.fromkeys(COLUMNS, ""), **dict(zip(header, cells, strict=False))}))
    places = [(f"{path}, line {line}, column {name!r}", row[name]) for line, row in body for name in NUMBERS]
    numbers = np.reshape(spreadsheet.parse_numbers(places), (-1, len(NUMBERS)))
    groups: dict[tuple[str, str], list[int]] = {}
    for i, (line, row) in enumerate(body):
        require(numbers[i, 3] >= 1 and numbers[i, 3] % 1 == 0, f"{path}, line {line}: points must be a whole number")
        groups.setdefault((spreadsheet.from_text(row["run"]), spreadsheet.from_text(row["metric"])), []).append(i)

    found: dict[tuple[str, str], tuple[Run, Series]] = {}
    for (name, metric), members in groups.items():

        def load(metric: str, xaxis: str, name: str = name) -> Series:
            if (name, metric) not in found:
                raise UnreadableError(f"has no {metric} (it logs {', '.join(m for n, m in found if n == name)})")
            return found[name, metric][1]

        steps, seconds, values, counts = numbers[members].T
        try:
            (about,) = [json.loads(body[i][1]["about"]) for i in members if body[i][1]["about"]]
            run = Run(name=name, load=load, **{key: about[key] for key in ABOUT})
            series = Series(steps, seconds, values, float(about["runtime"]), counts.astype(int))
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{path}, line {body[members[0]][0]}: run {name!r} needs one intact `about` cell") from None
        found[name, metric] = run, series
    return found
