"""A search space: read from a command line, and checked against the script's own flags."""

import difflib
import json
import math
import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from cleanrl_utils import cli, flag_grid
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.rlops.model import literal
from cleanrl_utils.storage.code_version import Code

Flags = dict[str, Any]
ParamsFn = Callable[[optuna.Trial], Flags]
_DRAWS = 64  # a flag with one value in all of these is a constant
_SET_BY_THE_TUNER = {"env_id", "env_name", "seed", "runs_dir", "resume", "evaluate"}


@dataclass
class Script:
    """What a command would run on one env."""

    path: Path
    code: Code
    flags: Flags  # under every name that it takes
    aliases: dict[str, str]


def ask_script(command: tuple[str, ...], env_id: str) -> Script:
    """Nothing is trained."""
    words = [*command, "--env-id", env_id, "--print-flags"]
    env = {name: value for name, value in os.environ.items() if name != "CLEANRL_RUN_KEY"}
    try:
        done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"cannot ask {shlex.join(command)} for its flags: {error}") from None
    try:
        printed = json.loads(done.stdout.splitlines()[-1])
        flags = printed["flags"] | {alias: printed["flags"][name] for alias, name in printed["aliases"].items()}
        return Script(Path(printed["script"]), printed["code"], flags, printed["aliases"])
    except (ValueError, LookupError, TypeError):
        said = "\n".join(done.stderr.splitlines()[-12:])
        raise UserError(f"{shlex.join(words)} failed. It must be one of the scripts, or a copy.\n{said}") from None


def require_flags(names: set[str], known: Flags) -> None:
    for name in sorted(names):
        near = "".join(f"; did you mean {cli.flag(x)}?" for x in difflib.get_close_matches(name, known, 1))
        require(name in known, f"the script has no flag {cli.flag(name)}{near}")


def require_free(names: set[str]) -> None:
    taken = " and ".join(map(cli.flag, sorted(names & _SET_BY_THE_TUNER)))
    require(not taken, f"leave {taken} out: the tuner chooses each run's env, seed and folder")


def _choice(name: str, text: str) -> Callable[[optuna.Trial], Any]:
    values = [literal(value) for value in flag_grid.choices(name, text, "--space")]
    words = {value: flag_grid.split(value, "--space") for value in values if isinstance(value, str)}
    return lambda trial: words.get(value := trial.suggest_categorical(name, values), value)


def _interval(name: str, text: str, default: Any) -> Callable[[optuna.Trial], Any]:
    ends, _, scale = text.partition(":")
    low, high = (literal(end) for end in ends.split("..", 1))
    place = f"--space {name}={text}"
    numbers = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
    require(numbers and low < high, f"{place}: write LOW..HIGH, with the lower number first")
    require(scale in ("", "log", "near1"), f"{place}: the scale is :log, :near1 or none")
    require(scale != "log" or low > 0, f"{place}: a :log range must be above 0")
    require(scale != "near1" or high < 1, f"{place}: a :near1 range must be below 1")
    require(not isinstance(default, bool | str | list | dict), f"{place}: list this flag's values, with commas")
    if isinstance(default, int) or (default is None and isinstance(low + high, int)):
        require(low == int(low) and high == int(high), f"{place}: this flag takes whole numbers")
        return lambda trial: trial.suggest_int(name, int(low), int(high), log=scale == "log")

    def draw(trial: optuna.Trial) -> float:
        """Four digits, so that the winner's command can be typed."""
        if scale == "near1":
            value = round(1 - float(f"{trial.suggest_float(f'1-{name}', 1 - high, 1 - low, log=True):.4g}"), 15)
        else:
            value = float(f"{trial.suggest_float(name, low, high, log=scale == 'log'):.4g}")
        return float(min(max(value, low), high))

    return draw


def parse(texts: list[str], defaults: Flags) -> ParamsFn:
    """`learning-rate=1e-4..3e-3:log`, `gamma=0.9..0.999:near1`, `update-epochs=2..10` and `num-steps=16,32,64`."""
    given = flag_grid.assignments(texts, "--space")
    require(given, "--space must name a flag")
    require_flags(set(given), defaults)
    draws = {
        name: _interval(name, text, defaults[name]) if ".." in text and "," not in text else _choice(name, text)
        for name, text in given.items()
    }
    return lambda trial: {name: draw(trial) for name, draw in draws.items()}


@dataclass
class Survey:
    """What a function of a trial does, as seen from random trials."""

    names: set[str]  # every flag that it sets
    constants: Flags  # those that it always sets to the same value
    direct: dict[str, BaseDistribution]  # Optuna's parameters that are some flag's value, under that flag's name

    def defaults(self, script: list[Flags]) -> dict[str, Any]:
        """The script's own values as parameters, where all envs agree on one and it lies in the space."""
        found = {}
        for name, distribution in self.direct.items():
            value, *others = (flags[flag_grid.key(name)] for flags in script)
            if all(other == value for other in others) and _holds(distribution, value):
                found[name] = value
        return found


def _holds(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    inside = isinstance(value, int | float) and distribution.low <= value <= distribution.high
    return inside and (not distribution.step or (value - distribution.low) % distribution.step == 0)


def _is_same(parameter: Any, flag: Any) -> bool:
    rounded = isinstance(parameter, float) and isinstance(flag, float) and math.isclose(parameter, flag, rel_tol=1e-3)
    return rounded or flag in (parameter, (parameter,))


def draw_flags(params_fn: ParamsFn, trial: optuna.Trial) -> Flags:
    flags = params_fn(trial)
    require(isinstance(flags, dict), "params_fn must return a dict of flags and their values")
    return {flag_grid.key(name): value for name, value in flags.items()}


def survey(params_fn: ParamsFn) -> Survey:
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    trials = [study.ask() for _ in range(_DRAWS)]
    draws = [draw_flags(params_fn, trial) for trial in trials]
    constants = {name: x for name, x in draws[0].items() if all(name in flags and flags[name] == x for flags in draws)}
    pairs = list(zip(trials, draws, strict=True))
    direct = {
        name: distribution
        for name, distribution in trials[0].distributions.items()
        if all(
            name in trial.params and _is_same(trial.params[name], flags.get(flag_grid.key(name)))
            for trial, flags in pairs
        )
    }
    return Survey({name for flags in draws for name in flags}, constants, direct)
