"""What a study found: the winner beside the defaults on fresh seeds, the history, and each flag's importance."""

import io
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState
from scipy.stats import t as student

from cleanrl_utils.rlops import figures, stats
from cleanrl_utils.rlops.report import write_page
from cleanrl_utils.rlops.tables import Table
from cleanrl_utils.storage import spreadsheet
from cleanrl_utils.tuner.objective import Objective

_FEWEST_FOR_IMPORTANCE = 5
_OUTCOMES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass
class Retest:
    """A trial's flags on seeds that the search did not see."""

    name: str
    trial: FrozenTrial
    values: list[float]  # for each seed: NaN if a run failed, and infinite if it never reached the score

    @property
    def usable(self) -> list[float]:
        return [value for value in self.values if math.isfinite(value)]


def interval(values: list[float]) -> str:
    """The mean, with Student's 95% interval."""
    if len(values) < 2:
        return "".join(f"{value:.4g}" for value in values)
    mean = statistics.fmean(values)
    half = student.ppf(0.975, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return f"{mean:.4g} [{mean - half:.4g}, {mean + half:.4g}]"


def _number(value: float | None) -> str:
    return "" if value is None else "failed" if math.isnan(value) else "never" if math.isinf(value) else f"{value:.4g}"


def _value(trial: FrozenTrial) -> float | None:
    return trial.value if trial.state == TrialState.COMPLETE else None


def retest_table(retests: list[Retest], objective: Objective) -> Table:
    rows = {}
    for x in retests:
        each = ", ".join(map(_number, x.values))
        rows[f"{x.name} (trial {x.trial.number})"] = [_number(_value(x.trial)), interval(x.usable), each]
    columns = ["While tuning", "On fresh seeds [95% interval]", "Each fresh seed"]
    return Table(objective.title, columns, rows, "A mean leaves out seeds that failed or never reached the score.")


def verdict(retests: list[Retest], objective: Objective) -> str:
    if not retests:
        return "The winner has not been run on fresh seeds, so its value is likely to be too good."
    if len(retests) == 1:
        return "No trial beat the defaults."
    winner, defaults = retests
    if any(len(x.usable) < len(x.values) for x in retests):
        counts = [f"{len(x.usable)} of {len(x.values)}" for x in retests]
        return f"On fresh seeds the winner has a result in {counts[0]}, and the defaults in {counts[1]}."
    if len(winner.values) < 2:
        return "One fresh seed cannot tell the winner from the defaults."
    sign = 1 if objective.goal == "maximize" else -1
    p = stats.p_worse(sign * np.array(defaults.values), sign * np.array(winner.values))
    finding = "beats the defaults" if p < 0.05 else "is not clearly better than the defaults"
    return f"On fresh seeds the winner {finding} (one-sided Welch test, p = {p:.2g})."


def importance(study: optuna.Study) -> Table:
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    sampled = [trial for trial in complete if trial.number > 0]
    if len(sampled) < _FEWEST_FOR_IMPORTANCE:
        caption = f"This needs {_FEWEST_FOR_IMPORTANCE} complete trials after the first."
        return Table("Importance", ["Share"], {}, caption)
    alone = optuna.create_study(direction=study.direction)  # trial 0 has only the parameters that lie in the space
    alone.add_trials(sampled)
    shares = optuna.importance.get_param_importances(alone, evaluator=optuna.importance.PedAnovaImportanceEvaluator())
    caption = "By PED-ANOVA (Watanabe et al. 2023): how far the best trials' values differ from those of all."
    return Table("Importance", ["Share"], {name: [f"{share:.2f}"] for name, share in shares.items()}, caption)


def _history(trials: list[FrozenTrial], objective: Objective) -> bytes:
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    numbers = [trial.number for trial in complete]
    values = np.array([trial.value for trial in complete])
    best = (np.maximum if objective.goal == "maximize" else np.minimum).accumulate(values)
    figure, (axis,) = figures.panels(1, 1, (7, 3.5))
    axis.plot(numbers, values, "o", color=figures.COLOURS[0], label="Complete")
    last = trials[-1].number
    axis.step([*numbers, last], [*best, best[-1]], where="post", color=figures.COLOURS[1], label="Best so far")
    on_the_axis = {"transform": axis.get_xaxis_transform(), "clip_on": False, "color": "black"}
    for state, marker in ((TrialState.PRUNED, "|"), (TrialState.FAIL, "x")):
        if others := [trial.number for trial in trials if trial.state == state]:
            axis.plot(others, [0] * len(others), marker, label=_OUTCOMES[state].title(), **on_the_axis)
    axis.set(xlabel="Trial", title=objective.title)
    axis.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside right center")
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def _trial_rows(trials: list[FrozenTrial]) -> list[list[Any]]:
    flags = [trial.user_attrs.get("flags", {}) for trial in trials]
    names = list(dict.fromkeys(name for own in flags for name in own))
    rows: list[list[Any]] = [["trial", "outcome", "value", *names]]
    for trial, own in zip(trials, flags, strict=True):
        values = [own.get(name, "default") for name in names]
        values = [" ".join(map(str, x)) if isinstance(x, list | tuple) else x for x in values]
        rows.append([trial.number, _OUTCOMES.get(trial.state, "unfinished"), _value(trial), *values])
    return rows


def write(folder: Path, study: optuna.Study, objective: Objective, retests: list[Retest], command: str) -> None:
    """Print the finding, and write report.html and trials.csv."""
    trials = study.trials
    rows = _trial_rows(trials)
    spreadsheet.write_rows(folder / "trials.csv", (map(spreadsheet.as_text, row) for row in rows))
    listed = {str(number): [outcome, _number(value), *map(str, rest)] for number, outcome, value, *rest in rows[1:]}
    shown = [*([retest_table(retests, objective)] if retests else []), importance(study)]
    finding = verdict(retests, objective)
    write_page(
        folder / "report.html",
        {"History": _history(trials, objective)},
        title=study.study_name,
        verdict=finding,
        notes=[f"Trial {x.number} failed: {x.user_attrs.get('reason')}" for x in trials if x.state == TrialState.FAIL],
        tables=[*shown, Table("Trials", list(map(str, rows[0][1:])), listed)],
        cells={},
        command=command,
    )
    for table in shown:
        table.show()
    print(finding, f"The winner's command: {command}", f"Wrote {folder / 'report.html'} and trials.csv", sep="\n")
