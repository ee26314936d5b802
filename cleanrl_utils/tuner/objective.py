"""From the curves of a trial's runs to the one number that is optimised."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.rlops.model import Series

Goal = Literal["maximize", "minimize"]
AGGREGATIONS: dict[str, Any] = {"average": statistics.fmean, "median": statistics.median, "max": max, "min": min}


@dataclass
class Objective:
    metric: str
    scales: dict[str, list[float] | None]  # by env id: the scores that count as 0 and 1
    direction: str  # of the metric
    aggregation: str  # over envs
    window: int | None  # as in rlops
    time_to: float | None  # minimise the seconds until this score, instead of optimising the final one

    def __post_init__(self) -> None:
        require(self.scales, "name at least one env")
        require(self.direction in ("maximize", "minimize"), "the direction must be maximize or minimize")
        require(self.aggregation in AGGREGATIONS, f"the aggregation must be one of {', '.join(AGGREGATIONS)}")
        require(self.window is None or self.window > 0, "the metric's window must be above 0")
        require(self.time_to is None or math.isfinite(self.time_to), "the score to reach must be a finite number")
        for env_id, scale in self.scales.items():
            require(scale or len(self.scales) == 1, f"with several envs, {env_id} needs target scores, low and high")
            usable = scale is None or (len(scale) == 2 and 0 < scale[1] - scale[0] < math.inf)
            require(usable, f"the target scores of {env_id} must be two numbers, the lower first")

    @property
    def timed(self) -> bool:
        return self.time_to is not None

    @property
    def goal(self) -> Goal:
        """The direction of a trial's value."""
        return "minimize" if self.timed or self.direction == "minimize" else "maximize"

    @property
    def title(self) -> str:
        score = f"normalised {self.metric}" if any(self.scales.values()) else self.metric
        return f"Seconds until {score} reaches {self.time_to:g}" if self.timed else f"Final {score}"

    def score(self, env_id: str, series: Series, step: float = math.inf) -> float:
        low, high = self.scales[env_id] or (0, 1)
        return (series.score(self.window, step) - low) / (high - low)

    def shortfall(self, score: float) -> float:
        assert self.time_to is not None
        return self.time_to - score if self.direction == "maximize" else score - self.time_to

    def seconds(self, env_id: str, series: Series) -> float:
        """When the score first reached the target, or infinity. A mean counts once it has its ten points."""
        first = 0 if series.evaluations else min(self.window or 10, 10) - 1
        for i in np.arange(first, len(series.steps)):
            if self.shortfall(self.score(env_id, series, series.steps[i])) <= 0:
                return float(series.seconds[i])
        return math.inf

    def per_seed(self, values: dict[tuple[int, str], float]) -> list[float]:
        """`values` are by (seed, env id)."""
        seeds = dict.fromkeys(seed for seed, _ in values)
        return [AGGREGATIONS[self.aggregation]([x for key, x in values.items() if key[0] == seed]) for seed in seeds]

    def value(self, values: dict[tuple[int, str], float]) -> float:
        return statistics.fmean(self.per_seed(values))
