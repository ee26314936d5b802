"""Find the runs, choose among them, and write the outputs."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError, require, require_extra, short_errors
from cleanrl_utils.machine import console
from cleanrl_utils.rlops import _groups, _page, aggregate, local, remote, results_csv, selection, tables
from cleanrl_utils.rlops.model import Comparison, Experiment, Run, Series
from cleanrl_utils.rlops.options import parse

REGRESSION_STATUS = 3
WANDB_ENV_IDS = ["Hopper-v2", "Walker2d-v2", "HalfCheetah-v2"]  # the published default
CAPTIONS = {"": "Learning curves", "-time": "Learning curves against time"}


def compare(options: Namespace, experiments: list[Experiment]) -> Comparison:
    notes: list[str] = []
    on_disk: list[Run] = []
    if not all(experiment.project for experiment in experiments):
        on_disk = local.find_runs(options.runs_dir or [Path("runs")], notes)
    if not options.env_ids:  # every env that the local experiments have
        for x in experiments:
            found = x.project or any(map(x.matches, on_disk))
            require(found, "\n".join([f"no runs match {x.label}.", *notes, selection.what_exists(on_disk, x)]))
        ids = {
            str(run.config.get(x.env_key)) for x in experiments for run in on_disk if not x.project and x.matches(run)
        }
        for experiment in experiments:
            experiment.env_ids = sorted(ids) or WANDB_ENV_IDS
    candidates = [
        remote.find_runs(x, [name for env_id in x.env_ids for name in selection.spellings(env_id)], options.offline)
        if x.project
        else on_disk
        for x in experiments
    ]
    if flags := getattr(options, "group_by", None):
        pairs = list(zip(experiments, candidates, strict=True))
        _groups.require_known(flags, [run for x, runs in pairs for run in runs if x.matches(run)])
        groups = [(group, runs) for x, runs in pairs for group in _groups.split(x, runs, flags, len(experiments) > 1)]
        experiments = [group for group, _ in groups]
        candidates = [runs for _, runs in groups]
    check_empty = options.check_empty_runs and bool(options.env_ids)
    rules = selection.Rules(options.include_unfinished, options.mix_settings, check_empty)
    comparison = selection.select(experiments, candidates, rules, notes)
    for (label, env_id), cell in comparison.cells.items():
        if any(_is_inexact(series, options.window) for series in cell.series):
            notes.append(f"{label} on {env_id}: the scored points reach into averaged CSV rows")
    return comparison


def _is_inexact(series: Series, window: int | None) -> bool:
    rows, _ = series.scored(window)
    return series.counts is not None and series.counts[rows].max() > 1


@contextmanager
def _writing(flag: str, place: Path) -> Iterator[None]:
    """Report a failure to write under the flag that chose the place."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    except OSError as error:
        raise UserError(f"cannot write {error.filename or place} ({error.strerror}); choose another {flag}") from None


def _save_figure(figure: Any, stem: str) -> None:
    for kind, metadata in (("png", None), ("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        with storage.replacing(Path(f"{stem}.{kind}")) as file:
            figure.savefig(file, format=kind, metadata=metadata)
        figure.set_layout_engine("none")  # keep the layout just computed: solving it is most of the cost


def _write_page(stem: Path, suffixes: list[str], comparison: Comparison, **content: object) -> None:
    images = {}
    for suffix in suffixes:
        caption = CAPTIONS.get(suffix) or suffix.replace("_", " ").strip().capitalize()
        images[caption] = Path(f"{stem}{suffix}.svg").read_bytes()
    title = " · ".join(experiment.label for experiment in comparison.experiments)
    _page.write(Path(f"{stem}.html"), images, title=title, notes=comparison.notes, cells=comparison.cells, **content)


def write_outputs(comparison: Comparison, options: Namespace, verdict: str, command: str) -> None:
    from cleanrl_utils.rlops import figures

    unit, unit_name = figures.TIME_UNITS[options.time_unit]
    results = tables._scores(comparison, options.window)
    runtimes = tables.per_env(comparison, f"Runtime in {unit_name}", lambda series: series.runtime / unit)
    saved = {options.result_stem: results, Path(f"{options.stem}_runtimes"): runtimes}
    drawn = {suffix: figures.learning_curves(comparison, bool(suffix), options) for suffix in CAPTIONS}
    if options.rliable:
        estimates = aggregate.estimate(comparison, options)
        saved |= {Path(f"{options.stem}{suffix}"): x for suffix, x in tables.aggregate_tables(estimates).items()}
        drawn |= figures.aggregate_figures(estimates, options)
    shown = [*saved.values()]
    shown.insert(2, tables.average_runtime(comparison, f"Mean runtime in {unit_name}", unit))
    for table in shown:
        table.show()

    with _writing("--output-filename", options.stem):
        options.stem.parent.mkdir(parents=True, exist_ok=True)
        for stem, table in saved.items():
            table.write(stem)
        tables._write_numbers(comparison, options.window, Path(f"{options.stem}_numbers.csv"))
        for suffix, figure in drawn.items():
            _save_figure(figure, f"{options.stem}{suffix}")
        _write_page(options.stem, list(drawn), comparison, verdict=verdict, tables=shown, command=command)
    print(f"Wrote {options.stem}.html, the figures beside it, and {options.result_stem}.md, .tex and .csv")
    if options.write_results:
        with _writing("--write-results", options.write_results):
            results_csv.write(comparison, options.write_results, options.window)


def main(argv: list[str]) -> int:
    console.survive_closed_output()
    options, experiments = parse(argv)
    require_extra("rlops", "plot", "matplotlib")
    comparison = compare(options, experiments)
    worse, verdict = [], ""
    try:
        if options.check_regression:
            worse = aggregate.regressions(comparison, options.window, options.significance)
            baseline = comparison.experiments[0].label
            verdict = f"Worse than {baseline}: {'; '.join(worse)}" if worse else "No significant regression."
        write_outputs(comparison, options, verdict, f"python -m cleanrl_utils.rlops {shlex.join(argv)}")
    finally:
        for note in comparison.notes:
            print(f"note: {note}", file=sys.stderr)
    if options.report:
        print(f"W&B report: {remote.save_report(comparison)}")
    if verdict:
        print(verdict)
    return REGRESSION_STATUS if worse else 0


if __name__ == "__main__":
    with short_errors():
        sys.exit(main(sys.argv[1:]))
