"""Runs as small CSV files, fit for version control: one file per experiment and env.

A row is the mean of `points` consecutive logged points. The last points of a run keep a row each, so its score is
exact. The first row of each run also holds `about`: its settings, tags, result and number of rows, as JSON.
"""

import json
import re
from pathlib import Path

import numpy as np

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.rlops.model import DEFAULT_METRIC, DEFAULT_WINDOW, Comparison, LoggedRun, Series
from cleanrl_utils.storage import code_version, spreadsheet, withholding
from cleanrl_utils.storage.event_records import UnreadableError

Entries = dict[tuple[str, str], tuple[LoggedRun, Series | UnreadableError]]  # by run name and metric
COLUMNS = ["run", "metric", "step", "seconds", "value", "points", "about"]
NUMBERS = COLUMNS[2:6]
ABOUT = ("config", "tags", "user", "finished", "created", "script", "result", "notes")
BINS = 100  # rows for all that comes before the exact points
_RESULT_KEYS = {DEFAULT_METRIC: ("train_return", 100), "eval/episodic_return": ("eval_return", 1)}  # and their windows


def _rows(run: LoggedRun, series: Series, metric: str, window: int) -> list[list[object]]:
    total = len(series.values)
    if series.counts is None:
        head = max(0, total - window)
        starts = np.union1d(np.linspace(0, head, BINS + 1).astype(int), np.arange(head, total))
        starts = starts[starts < total]
        counts = np.diff(starts, append=total)
        columns = [np.add.reduceat(x, starts) / counts for x in (series.steps, series.seconds, series.values)]
    else:
        counts, columns = series.counts, [series.steps, series.seconds, series.values]
    about = {name: getattr(run, name) for name in ABOUT}
    about |= {"code": run.code, "runtime": series.runtime, "rows": len(counts), "series_notes": series.notes}
    about["config"] = withholding.masked({key: x for key, x in run.config.items() if key != "runs_dir"})
    names = spreadsheet.as_text(run.name), spreadsheet.as_text(metric)
    rows: list[list[object]] = [
        [*names, round(step), f"{seconds:.2f}", f"{value:.9g}", count, ""]
        for step, seconds, value, count in zip(*columns, counts, strict=True)
    ]
    rows[0][-1] = json.dumps(about, default=str)
    return rows


def write(comparison: Comparison, folder: Path, window: int | None) -> None:
    """Add the compared runs to the files in `folder`. Other runs and metrics already in those files are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    exact = max(window or 0, DEFAULT_WINDOW)
    for cell in comparison.cells.values():
        path = folder / (re.sub(r"[^\w.-]", "-", f"{cell.experiment.name}__{cell.env_id}") + ".csv")
        kept = read_entries(path) if path.exists() else {}
        require(kept or not path.exists(), f"{path} holds no runs, and would be overwritten; move it away")
        for run, series in zip(cell.runs, cell.series, strict=True):
            kept[run.name, cell.experiment.metric] = run, series
        rows = []
        for (name, metric), (run, entry) in kept.items():
            if isinstance(entry, UnreadableError):
                raise UserError(f"{name} {entry}; restore or remove its rows")
            rows += _rows(run, entry, metric, exact)
        spreadsheet.write_rows(path, [COLUMNS, *rows])


def read(path: Path) -> list[LoggedRun]:
    """The runs in a file. A CSV with other columns has none, and only its opening is read."""
    return list({name: run for (name, _), (run, _) in read_entries(path).items()}.values())


def _missing(cells: list[str]) -> list[str]:
    """The columns that this row does not name."""
    names = {cell.lower() for cell in cells}
    return [column for column in COLUMNS if column not in names]


def _is_ours(cells: list[str]) -> bool:
    """The header, less one column at most, or a run's first row, by which a file is known under any header."""
    return len(_missing(cells)) <= 1 or any(cell.startswith('{"config": ') for cell in cells)


def _body(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row below the header: its line, and its cells by column."""
    if not spreadsheet.find_delimiter(path, _is_ours):
        return []
    rows = spreadsheet.read_rows(path, _is_ours)
    top = next(i for i, (_, cells) in enumerate(rows) if _is_ours(cells))
    if _missing(rows[top][1]):
        missing = ", ".join(_missing([cell for _, cells in rows[: top + 1] for cell in cells]))
        raise UserError(f"{path} has no column named {missing}; restore the header {','.join(COLUMNS)}")
    header = [cell.lower() for cell in rows[top][1]]
    body = []
    for line, cells in rows[top + 1 :]:
        if _missing(cells):  # it is not the header again
            require(not any(cells[len(header) :]), f"{path}, line {line} has more cells than the header")
            body.append((line, dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False))))
    return body


def _signs_of_editing(run: LoggedRun, metric: str, series: Series, numbers: np.ndarray) -> list[str]:
    """What suggests missing or doubled rows, in a file that does not record how many it had."""
    signs = []
    thinned = numbers[:, 3].max() > 1
    if thinned and len(numbers) != BINS + DEFAULT_WINDOW:
        signs.append(f"it has {len(numbers)} rows, where the default window gives {BINS + DEFAULT_WINDOW}")
    if not thinned and len(np.unique(numbers, axis=0)) < len(numbers):
        signs.append("some rows are the same")
    key, window = _RESULT_KEYS.get(metric, ("", 0))
    recorded = run.result.get(key)
    if recorded is not None and not np.isclose(series.score(window), recorded, rtol=1e-5, atol=1e-5):
        signs.append(f"its last rows give {series.score(window):.6g}, and its {key} is {recorded:.6g}")
    return signs


def _series(path: Path, run: LoggedRun, metric: str, about: dict, numbers: np.ndarray) -> Series | UnreadableError:
    steps, seconds, values, counts = numbers.T
    notes = list(about.get("series_notes", []))
    series = Series(steps, seconds, values, float(about["runtime"]), counts.astype(int), notes)
    if "rows" not in about:
        if signs := _signs_of_editing(run, metric, series, numbers):
            series.notes.append(f"may have rows missing or doubled in {path.name}: {'; '.join(signs)}")
    elif about["rows"] != len(numbers):
        fault = "missing" if len(numbers) < about["rows"] else "doubled or added"
        return UnreadableError(f"has rows {fault} in {path.name} ({len(numbers)}, where {about['rows']} were written)")
    return series


def read_entries(path: Path) -> Entries:
    body = _body(path)
    places = [(f"{path}, line {line}, column {name!r}", row[name]) for line, row in body for name in NUMBERS]
    numbers = np.reshape(spreadsheet.parse_numbers(places), (-1, len(NUMBERS)))
    groups: dict[tuple[str, str], list[int]] = {}
    for i, (line, row) in enumerate(body):
        require(numbers[i, 3] >= 1 and numbers[i, 3] % 1 == 0, f"{path}, line {line}: points must be a whole number")
        groups.setdefault((spreadsheet.from_text(row["run"]), spreadsheet.from_text(row["metric"])), []).append(i)

    found: Entries = {}
    for (name, metric), members in groups.items():

        def load(metric: str, xaxis: str, name: str = name) -> Series:
            if (name, metric) not in found:
                raise UnreadableError(f"has no {metric} (it logs {', '.join(m for n, m in found if n == name)})")
            if isinstance(entry := found[name, metric][1], UnreadableError):
                raise entry
            return entry

        place = f"{path}, line {body[members[0]][0]}: run {name!r}"
        cells = [body[i][1]["about"] for i in members if body[i][1]["about"]]
        require(cells, f"{place} has no `about` cell; restore its first row")
        require(len(cells) == 1, f"{place} has {len(cells)} `about` cells; remove its doubled rows")
        try:
            about = json.loads(cells[0])
            code = code_version.checked(about.get("code"))
            run = LoggedRun(name=name, load=load, code=code, **{key: about[key] for key in ABOUT})
            found[name, metric] = run, _series(path, run, metric, about, numbers[members])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UserError(f"{place} needs one intact `about` cell") from None
    return found
