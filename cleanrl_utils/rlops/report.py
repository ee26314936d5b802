"""Writing a comparison's tables and figures, and a report as one HTML file."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import aggregate, figures, results_csv, tables
from cleanrl_utils.rlops.model import Comparison
from cleanrl_utils.rlops.options import Options

CAPTIONS = {"": "Learning curves", "-time": "Learning curves against time"}


def write_page(path: Path, images: dict[str, bytes], **content: object) -> None:
    """`images` are SVG files by caption. `content` fills report.html."""
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    encoded = [(caption, base64.b64encode(svg).decode()) for caption, svg in images.items()]
    with storage.replacing(path) as file:
        file.write(template.render(images=encoded, **content).encode())


@contextmanager
def _writing(flag: str, place: Path) -> Iterator[None]:
    """Report a failure to write under the flag that chose the place."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    except OSError as error:
        raise UserError(f"cannot write {error.filename or place} ({error.strerror}); choose another {flag}") from None


def _save_figure(figure: Figure, stem: str) -> None:
    for kind, metadata in (("png", None), ("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        with storage.replacing(Path(f"{stem}.{kind}")) as file:
            figure.savefig(file, format=kind, metadata=metadata)
        figure.set_layout_engine("none")  # keep the layout just computed: solving it is most of the cost


def write(comparison: Comparison, options: Options, verdict: str, command: str) -> None:
    """Print the tables, and write every file."""
    stem, scores_stem = options.stems()
    if options.math:
        figures.require_maths([*comparison.labels, options.xlabel, options.ylabel])
    unit, unit_name = figures.TIME_UNITS[options.time_unit]
    scores = tables.score_table(comparison, options.window)
    runtimes = tables.per_env(comparison, f"Runtime in {unit_name}", lambda series: series.runtime / unit)
    drawn = {suffix: figures.learning_curves(comparison, bool(suffix), options) for suffix in CAPTIONS}
    aggregates = {}
    if options.rliable:
        estimates = aggregate.estimate(comparison, options)
        aggregates = tables.aggregate_tables(estimates)
        drawn |= figures.aggregate_figures(estimates, options)
    mean_runtime = tables.average_runtime(comparison, f"Mean runtime in {unit_name}", unit)
    shown = [scores, runtimes, mean_runtime, *aggregates.values()]
    for table in shown:
        table.show()

    with _writing("--output-filename", stem):
        stem.parent.mkdir(parents=True, exist_ok=True)
        scores.write(scores_stem, options.math)
        for suffix, table in {"_runtimes": runtimes, **aggregates}.items():
            table.write(Path(f"{stem}{suffix}"), options.math)
        tables.write_numbers(comparison, options.window, Path(f"{stem}_numbers.csv"))
        images = {}
        for suffix, figure in drawn.items():
            _save_figure(figure, f"{stem}{suffix}")
            caption = CAPTIONS.get(suffix) or suffix.replace("_", " ").strip().capitalize()
            images[caption] = Path(f"{stem}{suffix}.svg").read_bytes()
        about = {"title": " · ".join(comparison.labels), "notes": comparison.notes, "cells": comparison.cells}
        write_page(Path(f"{stem}.html"), images, verdict=verdict, tables=shown, command=command, **about)
    print(f"Wrote {stem}.html, the figures beside it, and {scores_stem}.md, .tex and .csv")
    if options.write_results:
        with _writing("--write-results", options.write_results):
            results_csv.write(comparison, options.write_results, options.window)
