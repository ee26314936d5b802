"""The tables, and their console, Markdown, LaTeX and CSV forms."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import rich.table
from rich.console import Console
from rich.text import Text

from cleanrl_utils import storage
from cleanrl_utils.rlops.aggregate import Estimates
from cleanrl_utils.rlops.model import Comparison, Series, outside_maths
from cleanrl_utils.storage import spreadsheet

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # at a row's start, these would be options of \\
}


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _escaped(text: str) -> str:
    """As Markdown that shows the text, with no emphasis, link, maths, entity or tag."""
    marked = re.sub(r"[\\|*`\[\]$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return marked.replace("&", "&amp;").replace("<", "&lt;")


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: dict[str, list[str]]
    caption: str = ""  # what the cells hold, shown below the table

    def __post_init__(self) -> None:
        self.columns = [_one_line(name) for name in self.columns]
        self.rows = {_one_line(name): cells for name, cells in self.rows.items()}

    def show(self) -> None:
        table = rich.table.Table(title=Text(self.title))
        for name in ("", *self.columns):
            table.add_column(Text(name), overflow="fold", justify="right" if name else "left")
        for name, cells in self.rows.items():
            table.add_row(*map(Text, (name, *cells)))
        console = Console()
        console = console if console.is_terminal else Console(width=240)
        console.print(table)
        if self.caption:
            console.print(Text(self.caption), soft_wrap=True)

    def write(self, stem: Path, maths: bool = False) -> None:
        escaped = partial(outside_maths, _escaped, maths)
        lines = [["", *map(escaped, self.columns)], [":--", *["--:"] * len(self.columns)]]
        lines += [[escaped(name), *cells] for name, cells in self.rows.items()]
        markdown = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        if self.caption:
            markdown += f"\n{_escaped(_one_line(self.caption))}\n"
        for kind, text in (("md", markdown), ("tex", self._latex(maths))):
            with storage.replacing(Path(f"{stem}.{kind}")) as file:
                file.write(text.encode())
        rows = [[spreadsheet.as_text(name), *cells] for name, cells in self.rows.items()]
        spreadsheet.write_rows(Path(f"{stem}.csv"), [["", *map(spreadsheet.as_text, self.columns)], *rows])

    def _latex(self, maths: bool) -> str:
        """A tabular for the booktabs package."""
        rows = [["", *self.columns], *([name, *cells] for name, cells in self.rows.items())]
        escaped = partial(outside_maths, lambda text: text.translate(str.maketrans(_LATEX)), maths)
        titles, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
        opening = rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}"
        comment = f"% {_one_line(self.caption or self.title)}"
        lines = [comment, opening, r"\toprule", titles, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"


def write_numbers(comparison: Comparison, window: int | None, path: Path) -> None:
    """A row for each cell, with a number in each column, for a program to read."""
    keys = list(comparison.experiments[0].group)
    rows: list[list[object]] = [["experiment", *keys, "env_id", "seeds", "mean", "std", "seconds"]]
    for (label, env_id), cell in comparison.cells.items():
        scores = comparison.scores(label, env_id, window)
        seconds = np.mean([series.runtime for series in cell.series])
        settings = [cell.experiment.group.get(key) for key in keys]
        rows.append([label, *settings, env_id, len(scores), scores.mean(), scores.std(), seconds])
    spreadsheet.write_rows(path, (map(spreadsheet.as_text, row) for row in rows))


def per_env(comparison: Comparison, title: str, value: Callable[[Series], float]) -> Table:
    """The mean and the population standard deviation over seeds, as in published tables, and the number of seeds."""

    def text(label: str, env_id: str) -> str:
        cell = comparison.cells.get((label, env_id))
        values = [value(series) for series in cell.series] if cell else []
        return f"{np.mean(values):.2f} ± {np.std(values):.2f} (n={len(values)})" if values else ""

    rows = {env_id: [text(label, env_id) for label in comparison.labels] for env_id in comparison.env_ids}
    return Table(title, comparison.labels, rows, f"{title}: mean ± population standard deviation over n seeds.")


def _averaged(metric: str, runs: list[Series], window: int | None) -> str:
    """In words, what the scores of these runs are."""
    sizes = [int(series.scored(window)[1].sum()) for series in runs]
    if window is None and runs[0].evaluations:
        return f"its final {metric}"
    if max(sizes) == 1:
        return f"its last point of {metric}"
    count = str(max(sizes)) if min(sizes) == max(sizes) else f"{min(sizes)} to {max(sizes)}"
    reach = ", all in its last quarter" if window is None else ""
    return f"the mean of its last {count} points of {metric}{reach}"


def score_table(comparison: Comparison, window: int | None) -> Table:
    by_metric: dict[str, list[Series]] = {}
    for cell in comparison.cells.values():
        by_metric.setdefault(cell.experiment.metric, []).extend(cell.series)
    table = per_env(comparison, "Scores", lambda series: series.score(window))
    meaning = ", or ".join(_averaged(metric, runs, window) for metric, runs in by_metric.items())
    table.caption += f" A run's score is {meaning}."
    return table


def average_runtime(comparison: Comparison, title: str, unit: float) -> Table:
    rows = {}
    for experiment in comparison.experiments:
        cells = [cell for (label, _), cell in comparison.cells.items() if label == experiment.label]
        means = [np.mean([series.runtime for series in cell.series]) / unit for cell in cells]
        rows[experiment.label] = [f"{np.mean(means):.2f}" if means else "", str(len(means))]
    return Table(title, ["Runtime", "Envs"], rows)


def aggregate_tables(estimates: Estimates) -> dict[str, Table]:
    """By the suffix of their file names."""

    def text(interval: np.ndarray) -> str:
        return "{:.3f} [{:.3f}, {:.3f}]".format(*interval)

    rows = {label: list(map(text, values.values())) for label, values in estimates.aggregates.items()}
    names = list(next(iter(estimates.aggregates.values())))
    tables = {"_aggregate": Table("Normalised score [95% interval]", names, rows)}
    if rows := {f"{a} over {b}": [text(interval)] for (a, b), interval in estimates.improvement.items()}:
        title = "Probability of improvement [95% interval]"
        tables["_probability_of_improvement"] = Table(title, ["Probability"], rows)
    return tables
