"""The command line, in both published forms."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, unquote

from tyro.conf import UseAppendAction

from cleanrl_utils import cli, flags
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Count, Range
from cleanrl_utils.rlops.model import Experiment, outside_maths

FIELDS = {"we": "entity", "wpn": "project", "ceik": "env_key", "cen": "name_key"}
FIELDS |= {name: name for name in ("metric", "xaxis", "user")}
_MOST_RESAMPLES = 50_000_000  # over all points of an efficiency curve
Lists = UseAppendAction[list[list[str]]]  # a list for each time that the flag is given
Reps = Annotated[int, Range(1, 500_000)]


@dataclass
class Options:
    """Compare experiments: learning curves, tables and an HTML report.

        python -m cleanrl_utils.rlops --filters ppo_continuous_action 'my_idea?gamma=0.98&cl=My idea'

    A filter is `name?key=value&key=value`. Keys: tag, user, cl (label), metric, xaxis, we and wpn (W&B entity and
    project), cen and ceik (the config keys of the name and the env id), and any config key. A first string with no name
    gives its keys to the others in its --filters. A flag may have its published prefix: --pc.ncols, --rc.nsubsamples.
    """

    filters: Lists = field(default_factory=list)  # the experiments
    env_ids: Lists = field(default_factory=list)  # the rows; one list, or one per --filters
    group_by: Lists = field(default_factory=list)  # split each experiment by these flags' values
    runs_dir: Lists = field(default_factory=list)  # run folders and result CSVs; by default, runs
    wandb_entity: str | None = None  # read from this W&B entity
    wandb_project_name: str | None = None  # read from this W&B project
    local: bool = False  # read --runs-dir even though W&B is named
    offline: bool = False  # read W&B runs from the cache only
    report: bool = False  # also save a W&B report
    check_empty_runs: bool = True  # fail when an experiment has no runs on an env
    include_unfinished: bool = False  # average unfinished runs too
    mix_settings: bool = False  # average runs whose settings differ
    mix_code: bool = False  # average runs of older code with those of the newest
    # score a run by its last N points; by default, by its final evaluation or up to 100 points from its last quarter
    metric_last_n_average_window: Annotated[int, Range(1, 10**9)] | None = None
    output_filename: str | None = None  # where the outputs go: a stem, or a .png name
    write_results: Path | None = None  # also write the runs as CSV files in this folder
    check_regression: bool = False  # exit with 3 if a later experiment is significantly worse than the first
    significance: Annotated[float, Range(above=0, below=1)] = 0.05  # the regression check's rate of false alarms
    rolling: Count = 100  # smoothing window, in ten-thousandths of the x axis
    ncols: Count = 2  # panels per row
    ncols_legend: Count = 2  # legend entries per row
    time_unit: Literal["s", "m", "h"] = "m"  # unit of the time axis and runtime table
    xlabel: str = "Steps"  # label of the step axis
    ylabel: str = "Episodic Return"  # label of the y axis
    math: bool = False  # set what lies between two $ in a label as maths
    max_steps: Annotated[int, Range(1, 10**15)] | None = None  # where the step axis ends
    sharex: bool = False  # give all panels one x axis
    rliable: bool = False  # add aggregates over envs, with bootstrap intervals
    score_normalization_method: Literal["maxmin", "atari"] = "maxmin"  # the aggregates' scale
    normalized_score_threshold: Annotated[float, Range(0, 10**6)] | None = None  # where the profile ends
    nsubsamples: Annotated[int, Range(1, 1000)] = 20  # points on the efficiency curves
    interval_estimates_num_bootstrap_reps: Reps = 10_000  # for the aggregates
    performance_profile_num_bootstrap_reps: Reps = 2000  # for the profile
    sample_efficiency_num_bootstrap_reps: Reps = 2000  # for the efficiency curves
    scan_history: bool = True  # accepted; the whole history is always read
    sample_efficiency_plots: bool = True  # accepted; it is always drawn
    performance_profile_plots: bool = True  # accepted; it is always drawn
    aggregate_metrics_plots: bool = True  # accepted; they are always drawn

    @property
    def window(self) -> int | None:
        return self.metric_last_n_average_window

    @property
    def roots(self) -> list[Path]:
        return [Path(name) for name in itertools.chain(*self.runs_dir)] or [Path("runs")]

    def stems(self) -> tuple[Path, Path]:
        """Where the figures go, and the scores. The flat form names a .png, and leaves its scores in ./result_table."""
        grouped = any(group[0].startswith("?") for group in self.filters)
        output = self.output_filename or ("compare" if grouped else "rlops_static/compare.png")
        stem = Path(output.removesuffix(".png"))
        return stem, Path("result_table") if not grouped and output.endswith(".png") else stem


def _keys(query: str, keep_blank_values: bool = False) -> dict[str, list[str]]:
    """By the rules of a URL, except that a + is not a space."""
    return parse_qs(query.replace("+", "%2B"), keep_blank_values)


def _experiment(text: str, shared: dict[str, list[str]] | None, options: Options) -> Experiment:
    name, _, query = text.partition("?")
    require(name, f"--filters {text!r} has no name; only the first string of a --filters may lack one")
    require(all("=" in part for part in query.split("&") if part), f"--filters {text!r}: write each key as key=value")
    own = _keys(query, keep_blank_values=True)
    keys = {**(shared or {}), **own}
    fields: dict[str, Any] = {FIELDS[key]: keys.pop(key)[-1] for key in FIELDS if key in keys}
    entity, project = fields.pop("entity", options.wandb_entity), fields.pop("project", options.wandb_project_name)
    if (entity or project) and not options.local:
        fields.update(entity=entity or "openrlbenchmark", project=project or "cleanrl")
    for key in {"env_key", "name_key"} & fields.keys():
        fields[key] = fields[key].replace(".value.", ".")
    label = unquote(name) + (f" ({own})" if own else "")
    if shared is not None and "project" in fields:
        label = f"{fields['entity']}/{fields['project']}/{label}"
    label = outside_maths(lambda text: text.replace("\\n", "\n"), options.math, keys.pop("cl", [label])[-1])
    tags = keys.pop("tag", [])
    config = {key.replace(".value.", "."): values for key, values in keys.items()}
    return Experiment(unquote(name), label, tags=tags, config=config, **fields)


def parse(argv: list[str]) -> tuple[Options, list[Experiment]]:
    options = cli.parse_flags(Options, [re.sub(r"^--[pr]c\.", "--", word) for word in argv])[0]
    flags.check(options)
    require(options.filters, "give --filters, and the experiments to compare")
    for name in ("filters", "env_ids", "group_by", "runs_dir"):
        require(all(vars(options)[name]), f"{cli.flag(name)} needs a value")
    require(
        options.nsubsamples * options.sample_efficiency_num_bootstrap_reps <= _MOST_RESAMPLES,
        f"--rc.nsubsamples times --rc.sample-efficiency-num-bootstrap-reps must be at most {_MOST_RESAMPLES:,}",
    )
    id_lists = options.env_ids or [[]]
    require(len(id_lists) in (1, len(options.filters)), "give --env-ids once, or once for each --filters")
    require(len(set(map(len, id_lists))) == 1, "the --env-ids lists are matched by position, so need the same length")
    require(len(set(id_lists[0])) == len(id_lists[0]), "--env-ids lists an id twice")
    experiments = []
    for index, group in enumerate(options.filters):
        shared = _keys(group[0][1:]) if group[0].startswith("?") else None
        require(shared is None or group[1:], f"--filters {group[0]!r} is followed by no experiment")
        for text in group[shared is not None :]:
            experiments.append(_experiment(text, shared, options))
            experiments[-1].env_ids = id_lists[index % len(id_lists)]
    seen: Counter[str] = Counter()
    for experiment in experiments:
        seen[label := experiment.label] += 1
        experiment.label += f" #{seen[label]}" if seen[label] > 1 else ""
    require(not options.report or all(x.project for x in experiments), "--report needs every experiment to be on W&B")
    return options, experiments
