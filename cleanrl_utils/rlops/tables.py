"""The tables, and their console, Markdown and CSV forms."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rich.table
from rich.console import Console
from rich.text import Text

from cleanrl_utils import spreadsheet
from cleanrl_utils.rlops.aggregate import Estimates
from cleanrl_utils.rlops.model import Comparison, Series


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: dict[str, list[str]]

    def __post_init__(self) -> None:
        self.columns = [" ".join(name.split("\n")) for name in self.columns]
        self.rows = {" ".join(name.split("\n")): cells for name, cells in self.rows.items()}

    def show(self) -> None:
        table = rich.table.Table(title=Text(self.title))
        for name in ("", *self.columns):
            table.add_column(Text(name), overflow="fold", justify="right" if name else "left")
        for name, cells in self.rows.items():
            table.add_row(*map(Text, (name, *cells)))
        console = Console()
        (console if console.is_terminal else Console(width=240)).print(table)

    def write(self, stem: Path) -> None:
        def escaped(name: str) -> str:
            return re.sub(r"[\\|*`\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name).replace("<", "&lt;")

        lines = [["", *map(escaped, self.columns)], [":--", *["--:"] * len(self.columns)]]
        lines += [[escaped(name), *cells] for name, cells in self.rows.items()]
        Path(f"{stem}.md").write_text("".join(f"| {' | '.join(line)} |\n" for line in lines), encoding="utf-8")
        rows = [[spreadsheet.as_text(name), *cells] for name, cells in self.rows.items()]
        spreadsheet.write_rows(Path(f"{stem}.csv"), [["", *map(spreadsheet.as_text, self.columns)], *rows])


def per_env(comparison: Comparison, title: str, value: Callable[[Series], float]) -> Table:
    """The mean and the population standard deviation over seeds, as in published tables, and the number of seeds."""

    def text(label: str, env_id: str) -> str:
        cell = comparison.cells.get((label, env_id))
        values = [value(series) for series in cell.series] if cell else []
        return f"{np.mean(values):.2f} ± {np.std(values):.2f} (n={len(values)})" if values else ""

    labels = [experiment.label for experiment in comparison.experiments]
    return Table(title, labels, {env_id: [text(label, env_id) for label in labels] for env_id in comparison.env_ids})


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
        tables["_probability_of_improvement"] = Table(
            "Probability of improvement [95% interval]", ["Probability"], rows
        )
    return tables
