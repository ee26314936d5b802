"""--group-by: an experiment becomes one for each value of some flags."""

import dataclasses
import difflib
import json
from typing import Any

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.rlops.model import _NO_SUCH_KEY, Experiment, Run


def text(value: Any) -> str:
    """As one would type it: 3e-4, not 0.0003."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, trim="-", exp_digits=1)
    return str(value)


def _order(values: tuple[Any, ...]) -> list[tuple[bool, Any]]:
    return [(False, x) if isinstance(x, int | float) else (True, str(x)) for x in values]


def require_known(flags: list[str], runs: list[Run]) -> None:
    known = {key for run in runs for key in run.config}
    for key in (flag.replace("-", "_") for flag in flags):
        near = "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(key, known, 1))
        require(not runs or key in known, f"--group-by: no run has a flag {key}{near}")


def split(experiment: Experiment, runs: list[Run], flags: list[str], named: bool) -> list[Experiment]:
    """The groups, in the order of their values. If `named`, their labels begin with the experiment's."""
    own = list(filter(experiment.matches, runs))
    keys = [flag.replace("-", "_") for flag in flags]
    points = [tuple(run._setting(key) for key in keys) for run in own]
    distinct = {json.dumps(point, default=str): point for point in points}
    groups = []
    for point in sorted(distinct.values(), key=_order):
        group = dict(zip(keys, point, strict=True))
        label = ", ".join(f"no {key}" if x == _NO_SUCH_KEY else f"{key}={text(x)}" for key, x in group.items())
        label = f"{experiment.label}, {label}" if named else label
        groups.append(dataclasses.replace(experiment, label=label, group=group))
    return groups or [experiment]
