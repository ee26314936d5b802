"""Choosing the runs that count as an experiment's seeds, and naming every doubt about them."""

import json
import re
from collections import Counter

from cleanrl_utils import cli, hns
from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops.model import CODE_KEY, ENV_CODE_KEY, Cell, Comparison, Experiment, LoggedRun, Series
from cleanrl_utils.rlops.options import Options
from cleanrl_utils.storage.event_records import UnreadableError

# Config keys that may differ between the seeds of one experiment.
NOT_SETTINGS = cli.ADJUSTABLE | {"seed", "run_number", "save_model", "upload_model", "hf_entity", "device"}
NOT_SETTINGS |= {"preset", "env_backend"}  # what these chose is recorded under other keys
NOT_SETTINGS |= {CODE_KEY, ENV_CODE_KEY}  # `versions` chooses among these
_DERIVED = {"batch_size", "minibatch_size", "num_iterations"}  # older runs record these, where other flags decide them


def folder_spelling(env_id: object) -> str:
    """An id as it appears in a folder's name, which is all that some sources record."""
    return re.sub(r"[/:]", "-", str(env_id))


def spellings(env_id: str) -> list[str]:
    """An id, then the older ids of the same task that stand in for it."""
    if (game := hns.game_of(env_id)) and env_id.endswith("-v5"):
        return list(dict.fromkeys([env_id, f"{game}-v5", f"ALE/{game}-v5", f"{game}NoFrameskip-v4"]))
    return [env_id, *([env_id[:-1] + "2"] if re.fullmatch(r"\w+-v4", env_id) and not game else [])]


def _differences(runs: list[LoggedRun]) -> dict[str, list[str]]:
    """The settings on which the runs disagree: key -> each run's value."""
    keys = {key for run in runs for key in run.settings} - NOT_SETTINGS
    keys -= {key for key in _DERIVED for run in runs if key not in run.settings}
    values = {key: [json.dumps(run.settings.get(key), default=str) for run in runs] for key in sorted(keys)}
    # Other programs record names and paths among their settings. Text that is unique to every run is such a name.
    foreign = len(runs) > 2 and not any(run.script or run.code for run in runs)
    labels = {key for key, texts in values.items() if len(set(texts)) == len(runs) and all(x[0] == '"' for x in texts)}
    return {key: texts for key, texts in values.items() if len(set(texts)) > 1 and not (foreign and key in labels)}


def _same_settings(runs: list[LoggedRun], options: Options, notes: list[str]) -> list[LoggedRun]:
    """The largest group of runs with the same settings, the newest group on a tie."""
    differences = _differences(runs)
    if not differences:
        return runs
    settings = {run: ", ".join(f"{key}={x[i]}" for key, x in differences.items()) for i, run in enumerate(runs)}
    if options.mix_settings:
        notes += [f"{run.name} has {own}, and is averaged with the rest" for run, own in settings.items()]
        return runs
    chosen = Counter(reversed(settings.values())).most_common(1)[0][0]
    for run, own in settings.items():
        if own != chosen:
            notes.append(f"{run.name} has {own} and not {chosen}: left out (filter on it, or use --mix-settings)")
    return [run for run in runs if settings[run] == chosen]


def _load(runs: list[LoggedRun], experiment: Experiment, options: Options, notes: list[str]) -> dict[LoggedRun, Series]:
    """The runs that have a usable series."""
    loaded = {}
    for run in runs:
        try:
            series = run.load(experiment.metric, experiment.xaxis)
            if not len(series.values):
                raise UnreadableError(f"has no finite {experiment.metric}")
        except UnreadableError as reason:
            notes.append(f"{run.name} {reason}: left out")
            continue
        series.evaluations = experiment.metric.startswith("eval")
        if run.finished is False:
            fate = "averaged with the rest" if options.include_unfinished else "left out (--include-unfinished adds it)"
            notes.append(f"{run.name} is unfinished, at step {series.steps[-1]:.0f}: {fate}")
        if run.finished is not False or options.include_unfinished:
            loaded[run] = series
    return loaded


def _choose(loaded: dict[LoggedRun, Series], options: Options, notes: list[str]) -> dict[LoggedRun, Series]:
    """One run for each seed, all of the same settings."""
    by_seed: dict[str, LoggedRun] = {}
    for run in _same_settings(sorted(loaded, key=lambda run: run.created), options, notes):
        seed = json.dumps(run.config["seed"]) if run.config.get("seed") is not None else run.name
        if seed in by_seed:
            notes.append(f"{by_seed[seed].name} duplicates seed {seed} of the newer {run.name}: left out")
        by_seed[seed] = run
    kept = {run: loaded[run] for run in by_seed.values()}
    longest = max((series.steps[-1] for series in kept.values()), default=0)
    for run, series in kept.items():
        notes += [f"{run.name} {note}" for note in (*run.notes, *series.notes)]
        if run.finished is not False and series.steps[-1] < 0.9 * longest:
            notes.append(f"{run.name} is short: it ends at step {series.steps[-1]:.0f}, and another at {longest:.0f}")
    has_versions = all(run.code for run in kept)
    facts = {"script": [run.settings[CODE_KEY] if has_versions else run.script for run in kept]}
    facts |= {"env's code": [run.settings.get(ENV_CODE_KEY) for run in kept]}
    facts |= {"device": [run.config.get("device") for run in kept]}
    for what, values in facts.items():
        if len(set(map(str, values))) > 1:
            listed = ", ".join(f"{run.name} ({value})" for run, value in zip(kept, values, strict=True))
            notes.append(f"the {what} differs between these runs, which are averaged: {listed}")
    if any(x.counts is not None and x.counts[x.scored(options.window)[0]].max() > 1 for x in kept.values()):
        notes.append("the scored points reach into rows that are means of several")
    return kept


def what_exists(runs: list[LoggedRun], experiment: Experiment) -> str:
    names: dict[str, list[LoggedRun]] = {}
    for run in runs:
        names.setdefault(str(run.config.get(experiment.name_key)), []).append(run)
    lines = []
    for name, members in sorted(names.items()):
        envs = Counter(str(run.config.get(experiment.env_key)) for run in members)
        facts = [", ".join(f"{env_id} ({count})" for env_id, count in sorted(envs.items()))]
        if tags := sorted({tag for run in members for tag in run.tags}):
            facts.append(f"tags {', '.join(tags)}")
        for key in experiment.config:
            facts.append(f"{key} {', '.join(sorted({str(run.setting(key)) for run in members}))}")
        lines.append(f"  {name}: {'; '.join(facts)}")
    return "\n".join(["These runs exist:", *lines]) if lines else "There are no runs there at all."


def select(experiments: list[Experiment], options: Options, notes: list[str]) -> Comparison:
    """Fill each (experiment, env) cell from that experiment's candidates."""
    first = experiments[0]
    comparison = Comparison(experiments, first.env_ids, {}, notes)
    for experiment in experiments:
        by_env: dict[str, list[LoggedRun]] = {}
        for run in experiment.runs():
            by_env.setdefault(folder_spelling(run.config.get(experiment.env_key)), []).append(run)
        for row, env_id in zip(first.env_ids, experiment.env_ids, strict=True):
            used = next((name for name in spellings(env_id) if folder_spelling(name) in by_env), env_id)
            found = [f"no runs under this id, so those of {used} are used"] if used != env_id else []
            kept = _choose(_load(by_env.get(folder_spelling(used), []), experiment, options, found), options, found)
            place = f"{' '.join(experiment.label.split())} on {env_id}"
            notes += [f"{place}: {note}" for note in found]
            if kept:
                comparison.cells[experiment.label, row] = Cell(experiment, list(kept), list(kept.values()), used)
            elif options.check_empty_runs and options.env_ids:
                reasons = "".join(f"\n  {note}" for note in notes)
                reasons += f"\n{what_exists(experiment.candidates, experiment)}"
                raise UserError(f"no usable runs for {place} (--no-check-empty-runs goes on without them).{reasons}")
            else:
                notes.append(f"{place}: no usable runs")
    if not comparison.cells:
        raise UserError("\n".join(["no usable runs at all.", *notes, what_exists(first.candidates, first)]))
    _name_mismatches(comparison)
    return comparison


def _name_mismatches(comparison: Comparison) -> None:
    """Seeds that one cell has and another lacks, and experiments that differ in their clocks or simulators."""
    seeds = {key: {str(run.config.get("seed")) for run in cell.runs} for key, cell in comparison.cells.items()}
    fullest = max(seeds.values(), key=len) - {"None"}
    for (label, env_id), own in seeds.items():
        if len(own) < len(fullest) and "None" not in own:
            place = f"{' '.join(label.split())} on {env_id}"
            comparison.notes.append(f"{place}: seeds missing beside other cells: {', '.join(sorted(fullest - own))}")
    results = [(label, run.result) for (label, _), cell in comparison.cells.items() for run in cell.runs if run.result]
    undivided = dict.fromkeys(" ".join(label.split()) for label, result in results if "compile_seconds" not in result)
    if undivided and any("compile_seconds" in result for _, result in results):
        comparison.notes.append(
            f"the times of {', '.join(undivided)} include compiling, in runs that did not record it"
        )
    for env_id in comparison.env_ids:
        cells = {label: cell for (label, row), cell in comparison.cells.items() if row == env_id}
        backends = {label: x for label, cell in cells.items() if (x := cell.runs[0].config.get("backend"))}
        if len(set(backends.values())) > 1:
            listed = ", ".join(f"{' '.join(label.split())} ({backend})" for label, backend in backends.items())
            comparison.notes.append(f"{env_id}: the backend differs between experiments: {listed}")
