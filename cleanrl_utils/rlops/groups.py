"""--group-by: an experiment becomes one for each value of some flags."""

import dataclasses
import difflib
import json
from typing import Any

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.rlops.model import NO_SUCH_KEY, RENAMED, Experiment


def text(value: Any) -> str:
    """As one would type it: 3e-4, not 0.0003."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, trim="-", exp_digits=1)
    return str(value)


def _order(values: tuple[Any, ...]) -> list[tuple[bool, Any]]:
    return [(False, x) if isinstance(x, int | float) else (True, str(x)) for x in values]


def _groups(experiment: Experiment, keys: list[str], named: bool) -> list[Experiment]:
    """In the order of their values. If `named`, their labels begin with the experiment's."""
    points = [tuple(run.setting(key) for key in keys) for run in experiment.runs()]
    distinct = {json.dumps(point, default=str): point for point in points}
    groups = []
    for point in sorted(distinct.values(), key=_order):
        group = dict(zip(keys, point, strict=True))
        label = ", ".join(f"no {key}" if x == NO_SUCH_KEY else f"{key}={text(x)}" for key, x in group.items())
        label = f"{experiment.label}, {label}" if named else label
        groups.append(dataclasses.replace(experiment, label=label, group=group))
    return groups or [experiment]


def split(experiments: list[Experiment], keys: list[str]) -> list[Experiment]:
    known = {key for x in experiments for run in x.runs() for key in run.settings}
    for key in keys:
        near = "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(key, known, 1))
        require(not known or RENAMED.get(key, key) in known, f"--group-by: no run has a flag {key}{near}")
    return [group for x in experiments for group in _groups(x, keys, named=len(experiments) > 1)]
