"""The command line, in both published forms."""

import argparse
import functools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from cleanrl_utils import cli
from cleanrl_utils.errors import require
from cleanrl_utils.rlops.model import Experiment

DESCRIPTION = """Compare experiments: learning curves, tables and an HTML report.

    python -m cleanrl_utils.rlops --filters ppo_continuous_action 'my_idea?gamma=0.98&cl=My idea'

A filter is `name?key=value&key=value`. Keys: tag, user, cl (label), metric, xaxis, we and wpn (W&B entity and
project), cen and ceik (the config keys of the name and the env id), and any config key. A first string with no name
gives its keys to the others in its --filters.
"""
FIELDS = {"we": "entity", "wpn": "project", "ceik": "env_key", "cen": "name_key"}
FIELDS |= {name: name for name in ("metric", "xaxis", "user")}
_MOST_RESAMPLES = 50_000_000  # over all points of an efficiency curve


def _positive(text: str, most: int) -> int:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not (1 <= number <= most and number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {most:,}")
    return int(number)


def _up_to(most: int) -> dict[str, Any]:
    return {"type": functools.partial(_positive, most=most), "metavar": "N"}


def _boolean(text: str) -> bool:
    if text.lower() not in cli.BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text} is neither True nor False")
    return cli.BOOLEANS[text.lower()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m cleanrl_utils.rlops",
        usage="%(prog)s --filters FILTER [FILTER ...] [options]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    def add(flags: str, default: Any, text: str, **more: Any) -> None:
        shown = f"{text} (default: {default})" if default not in (None, False) else text
        if isinstance(default, bool):
            dest = parser.add_argument(
                *flags.split(), nargs="?", const=True, default=default, type=_boolean, metavar="BOOL", help=shown
            ).dest
            negations = [re.sub(r"^--(\w+\.)?", r"--\1no-", flag) for flag in flags.split()]
            parser.add_argument(*negations, dest=dest, action="store_false", help=argparse.SUPPRESS)
        else:
            more = _up_to(1_000_000) | more if isinstance(default, int) else more
            parser.add_argument(*flags.split(), default=default, help=shown, **more)

    add("--filters", None, "the experiments; may repeat", nargs="+", action="append", required=True, metavar="FILTER")
    add("--env-ids", None, "the rows; one list, or one per --filters", nargs="+", action="append", metavar="ID")
    add("--group-by", None, "split each experiment by these flags' values", nargs="+", action="extend", metavar="FLAG")
    add("--runs-dir", None, "run folders and result CSVs (default: runs)", nargs="+", action="extend", type=Path)
    add("--wandb-entity", None, "read from this W&B entity", metavar="NAME")
    add("--wandb-project-name", None, "read from this W&B project", metavar="NAME")
    add("--local", False, "read --runs-dir even though W&B is named")
    add("--offline", False, "read W&B runs from the cache only")
    add("--scan-history", True, "accepted; the whole history is always read")
    add("--report", False, "also save a W&B report")
    add("--check-empty-runs", True, "fail when an experiment has no runs on an env")
    add("--include-unfinished", False, "average unfinished runs too")
    add("--mix-settings", False, "average runs whose settings differ")
    add(
        "--metric-last-n-average-window",
        None,
        "score a run by its last N points (default: its final evaluation, or up to 100 points from its last quarter)",
        dest="window",
        **_up_to(10**9),
    )
    add("--output-filename", None, "where the outputs go: a stem, or a .png name", metavar="PATH")
    add("--write-results", None, "also write the runs as CSV files in this folder", type=Path, metavar="DIR")
    add("--check-regression", False, "exit with 3 if a later experiment is significantly worse than the first")
    add("--significance", 0.05, "the regression check's rate of false alarms", type=float, metavar="P")
    add("--rolling --pc.rolling", 100, "smoothing window, in ten-thousandths of the x axis")
    add("--ncols --pc.ncols", 2, "panels per row")
    add("--ncols-legend --pc.ncols-legend", 2, "legend entries per row")
    add("--time-unit --pc.time-unit", "m", "unit of the time axis and runtime table", choices=["s", "m", "h"])
    add("--xlabel --pc.xlabel", "Steps", "label of the step axis", metavar="TEXT")
    add("--ylabel --pc.ylabel", "Episodic Return", "label of the y axis", metavar="TEXT")
    add("--max-steps --pc.max-steps", None, "where the step axis ends", **_up_to(10**15))
    add("--sharex --pc.sharex", False, "give all panels one x axis")
    add("--rliable", False, "add aggregates over envs, with bootstrap intervals")
    add("--rc.score-normalization-method", "maxmin", "the scale", dest="normalization", choices=["maxmin", "atari"])
    add("--rc.normalized-score-threshold", None, "where the profile ends", dest="score_threshold", type=float)
    add("--rc.nsubsamples", 20, "points on the efficiency curves", dest="nsubsamples", **_up_to(1000))
    reps = _up_to(500_000)
    add("--rc.interval-estimates-num-bootstrap-reps", 10_000, "for the aggregates", dest="interval_reps", **reps)
    add("--rc.performance-profile-num-bootstrap-reps", 2000, "for the profile", dest="profile_reps", **reps)
    add("--rc.sample-efficiency-num-bootstrap-reps", 2000, "for the efficiency curves", dest="efficiency_reps", **reps)
    for figure in ("sample-efficiency", "performance-profile", "aggregate-metrics"):
        add(f"--rc.{figure}-plots", True, "accepted; every figure is always drawn")
    return parser


def _experiment(text: str, shared: dict[str, list[str]] | None, options: argparse.Namespace) -> Experiment:
    name, _, query = text.partition("?")
    require(name, f"--filters {text!r} has no name; only the first string of a --filters may lack one")
    require(all("=" in part for part in query.split("&") if part), f"--filters {text!r}: write each key as key=value")
    own = parse_qs(query, keep_blank_values=True)
    keys = {**(shared or {}), **own}
    fields: dict[str, Any] = {FIELDS[key]: keys.pop(key)[-1] for key in FIELDS if key in keys}
    entity, project = fields.pop("entity", options.wandb_entity), fields.pop("project", options.wandb_project_name)
    if (entity or project) and not options.local:
        fields.update(entity=entity or "openrlbenchmark", project=project or "cleanrl")
    for field in {"env_key", "name_key"} & fields.keys():
        fields[field] = fields[field].replace(".value.", ".")
    label = unquote(name) + (f" ({own})" if own else "")
    if shared is not None and "project" in fields:
        label = f"{fields['entity']}/{fields['project']}/{label}"
    label, tags = keys.pop("cl", [label])[-1].replace("\\n", "\n"), keys.pop("tag", [])
    config = {key.replace(".value.", "."): values for key, values in keys.items()}
    return Experiment(unquote(name), label, tags=tags, config=config, **fields)


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[Experiment]]:
    words = [re.sub(r"^--[\w.-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    options = _parser().parse_args(words)
    require(0 < options.significance < 1, "--significance must be between 0 and 1")
    threshold = options.score_threshold or 0
    require(0 <= threshold <= 1e6, "--rc.normalized-score-threshold must be from 0 to 1,000,000")
    require(
        options.nsubsamples * options.efficiency_reps <= _MOST_RESAMPLES,
        f"--rc.nsubsamples times --rc.sample-efficiency-num-bootstrap-reps must be at most {_MOST_RESAMPLES:,}",
    )
    id_lists = options.env_ids or [[]]
    require(len(id_lists) in (1, len(options.filters)), "give --env-ids once, or once for each --filters")
    require(len(set(map(len, id_lists))) == 1, "the --env-ids lists are matched by position, so need the same length")
    require(len(set(id_lists[0])) == len(id_lists[0]), "--env-ids lists an id twice")
    experiments = []
    for index, group in enumerate(options.filters):
        shared = parse_qs(group[0][1:]) if group[0].startswith("?") else None
        require(shared is None or group[1:], f"--filters {group[0]!r} is followed by no experiment")
        for text in group[shared is not None :]:
            experiments.append(_experiment(text, shared, options))
            experiments[-1].env_ids = id_lists[index % len(id_lists)]
    seen: Counter[str] = Counter()
    for experiment in experiments:
        seen[label := experiment.label] += 1
        experiment.label += f" #{seen[label]}" if seen[label] > 1 else ""
    require(not options.report or all(x.project for x in experiments), "--report needs every experiment to be on W&B")

    # The flat form names a .png and writes its results to ./result_table. The grouped form names a stem for all.
    grouped = any(group[0].startswith("?") for group in options.filters)
    output = options.output_filename or ("compare" if grouped else "rlops_static/compare.png")
    options.stem = Path(output.removesuffix(".png"))
    options.result_stem = Path("result_table") if not grouped and output.endswith(".png") else options.stem
    return options, experiments
