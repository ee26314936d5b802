"""What rlops passes around: runs from any source, the filters that choose them, and the chosen series."""

import ast
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cleanrl_utils.storage import code_version

DEFAULT_METRIC = "charts/episodic_return"
DEFAULT_WINDOW = 100  # points in a score, as in published tables
NO_SUCH_KEY = "(no such key)"
CODE_KEY, ENV_CODE_KEY = "code_version", "env_version"
RENAMED = {"checkpoint_path": "init_from", "save_interval": "checkpoint_interval"}  # flags in older runs
_MATHS = re.compile(r"(\$[^$]+\$)")
_LAST_QUARTER = 0.75  # of a run's steps: where a score's points may begin, unless the user sets the window


@dataclass
class Series:
    """One metric of one run, in step order, without missing values."""

    steps: np.ndarray
    seconds: np.ndarray  # elapsed time at each point, without compiling where that was recorded
    values: np.ndarray
    runtime: float  # elapsed time at the end of the run
    counts: np.ndarray | None = None  # in a thinned series, how many logged points each value is the mean of
    notes: list[str] = field(default_factory=list)
    evaluations: bool = False  # each point is already a mean over episodes
    dropped: int = field(init=False)  # how many values were missing or infinite

    def __post_init__(self) -> None:
        kept = np.flatnonzero(np.isfinite(self.values) & np.isfinite(self.steps))
        self.dropped = len(self.values) - len(kept)
        if self.dropped:
            self.notes.append(f"has {self.dropped} missing or infinite values, which are skipped")
        kept = kept[np.argsort(self.steps[kept], kind="stable")]
        self.steps, self.seconds, self.values = self.steps[kept], self.seconds[kept], self.values[kept]
        self.counts = None if self.counts is None else self.counts[kept]

    @property
    def numbered(self) -> bool:
        """Whether the steps are 0, 1, 2 and so on, as when CleanRL logs the episodes of its final evaluation."""
        return np.array_equal(self.steps, np.arange(len(self.steps)))

    def scored(self, window: int | None = None, step: float = np.inf) -> tuple[slice, np.ndarray]:
        """The values that `score` averages, and how many logged points each of them contributes."""
        end = max(1, int(np.searchsorted(self.steps, step, side="right")))
        start = max(0, end - (window or DEFAULT_WINDOW))
        if window is None and not (self.evaluations and self.numbered):
            last = self.steps[end - 1]
            latest = int(np.searchsorted(self.steps, last))
            recent = int(np.searchsorted(self.steps, _LAST_QUARTER * last, side="right"))
            start = max(start, latest if self.evaluations else min(latest, recent))
        if self.counts is None:
            return slice(start, end), np.ones(end - start, int)
        counts = self.counts[start:end]
        later = counts.sum() - counts.cumsum()
        return slice(start, end), np.clip((window or DEFAULT_WINDOW) - later, 0, counts)

    def score(self, window: int | None = None, step: float = np.inf) -> float:
        """The mean of the last `window` logged points up to `step`, or the first point if there is none yet.

        Without a window it is the latest evaluation, or those of the last 100 points that are in the last quarter.
        """
        rows, weights = self.scored(window, step)
        return float(np.average(self.values[rows], weights=weights))


@dataclass(eq=False)
class LoggedRun:
    name: str
    config: dict[str, Any]  # flat; a nested key is `outer.inner`
    load: Callable[[str, str], Series]  # (metric, x axis) -> series, or UnreadableError
    tags: list[str] = field(default_factory=list)
    user: str | None = None
    finished: bool | None = None  # None where the source does not say
    created: float = 0.0
    script: str | None = None  # a hash of the script's bytes, which is all that older result files know of the code
    code: code_version.Code = field(default_factory=dict)  # empty where the source does not say
    result: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    wandb_id: str | None = None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The config, under today's names, and the versions of the code."""
        settings = {RENAMED.get(key, key): value for key, value in self.config.items()}
        if self.code:
            settings[CODE_KEY] = code_version.label(self.code)
        if self.code.get("env"):
            settings[ENV_CODE_KEY] = self.code["env"]
        return settings

    def setting(self, key: str) -> Any:
        """The value under a key with dashes or underscores."""
        name = key if key in self.config else key.replace("-", "_")
        return self.settings.get(RENAMED.get(name, name), NO_SUCH_KEY)


@dataclass
class Experiment:
    """One filter string: one curve in each panel, and one column in each table."""

    name: str
    label: str
    env_ids: list[str] = field(default_factory=list)  # matched to the rows by position
    entity: str | None = None  # set only for runs that are read from W&B
    project: str | None = None
    env_key: str = "env_id"
    name_key: str = "exp_name"
    metric: str = DEFAULT_METRIC
    xaxis: str = "global_step"
    tags: list[str] = field(default_factory=list)
    user: str | None = None
    config: dict[str, list[str]] = field(default_factory=dict)  # key -> the values allowed
    group: dict[str, Any] = field(default_factory=dict)  # key -> this group's value, under --group-by
    candidates: list[LoggedRun] = field(default_factory=list)  # all that its source holds

    def matches(self, run: LoggedRun) -> bool:
        """Whether the run belongs to this experiment, on whatever env."""
        return (
            str(run.config.get(self.name_key)) == self.name
            and set(self.tags) <= set(run.tags)
            and self.user in (None, run.user)
            and all(run.setting(key) == value for key, value in self.group.items())
            and all(any(run.setting(key) in (x, literal(x)) for x in texts) for key, texts in self.config.items())
        )

    def runs(self) -> list[LoggedRun]:
        return list(filter(self.matches, self.candidates))


@dataclass
class Cell:
    """The runs of one experiment on one env, one per seed."""

    experiment: Experiment
    runs: list[LoggedRun]
    series: list[Series]
    env_id: str  # as these runs spell it


@dataclass
class Comparison:
    experiments: list[Experiment]
    env_ids: list[str]
    cells: dict[tuple[str, str], Cell]  # by (label, env id); absent where there are no runs
    notes: list[str]

    @property
    def labels(self) -> list[str]:
        return [experiment.label for experiment in self.experiments]

    def scores(self, label: str, env_id: str, window: int | None = None) -> np.ndarray:
        return np.array([series.score(window) for series in self.cells[label, env_id].series])


def literal(text: str) -> Any:
    """`0.5` as a number, `True` or `true` as a boolean, and so on. Anything else stays text."""
    try:
        return ast.literal_eval(text.title() if text in ("true", "false") else text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def outside_maths(change: Callable[[str], str], maths: bool, text: str) -> str:
    """With `maths`, what lies between two $ is left as it is."""
    parts = _MATHS.split(text) if maths else [text]
    return "".join(part if index % 2 else change(part) for index, part in enumerate(parts))


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
