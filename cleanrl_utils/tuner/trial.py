"""One trial: its runs in turn, and the decision to give up on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import optuna
from optuna.trial import TrialState

from cleanrl_utils.benchmark import jobs
from cleanrl_utils.tuner import running
from cleanrl_utils.tuner.objective import Objective

MARKS = (0.5, 0.75, 1.0)  # the shares of a run at which the pruner is asked
PATIENCE = 3  # a timed run is given up after this many times the best trial's seconds


@dataclass
class Attempt:
    trial: optuna.Trial
    objective: Objective
    planned: list[jobs.Job]
    best: Callable[[], float]  # the lowest value so far, for a timed objective
    values: dict[tuple[int, str], float] = field(default_factory=dict)  # by (seed, env id)
    scores: dict[str, list[float]] = field(default_factory=dict)  # the metric itself, by env id
    reported: set[int] = field(default_factory=set)
    hopeless: bool = False

    def run(self, runner: running.Runner) -> running.Waiting[tuple[TrialState, float | None]]:
        """The trial's state and value. A run that fails raises `Failed`."""
        self.reported = set(self.trial.study.trials[self.trial.number].intermediate_values)
        for job in self.planned:
            enough = self._has_its_time if self.objective.timed else self._is_hopeless
            progress = yield from runner.run(job, enough)
            enough(progress)
            score = self.objective.score(job.env_id, progress.series)
            value = self.objective.seconds(job.env_id, progress.series) if self.objective.timed else score
            if value == math.inf:  # the sampler ranks such trials last, and among themselves by what they report
                self._report(len(self.values), self.objective.shortfall(score))
            if self.hopeless or value == math.inf:
                return TrialState.PRUNED, None
            self.values[job.seed, job.env_id] = value
            self.scores.setdefault(job.env_id, []).append(progress.series.score(self.objective.window))
        return TrialState.COMPLETE, self.objective.value(self.values)

    def _report(self, step: int, value: float) -> bool:
        is_new = step not in self.reported
        if is_new:
            self.reported.add(step)
            self.trial.report(value, step)
        return is_new

    def _is_hopeless(self, progress: running.Progress) -> bool:
        """The pruner sees the value so far: that of the finished runs and this one."""
        done = len(self.values)
        job = self.planned[done]
        for index, mark in enumerate(MARKS):
            step = mark * progress.total_steps if mark < 1 else math.inf
            if self.hopeless or progress.share < mark or progress.series.steps[0] > step:
                continue
            so_far = self.values | {(job.seed, job.env_id): self.objective.score(job.env_id, progress.series, step)}
            nothing_to_save = progress.share == 1 and done == len(self.planned) - 1
            if self._report(done * len(MARKS) + index, self.objective.value(so_far)) and not nothing_to_save:
                self.hopeless = self.trial.number > 0 and self.trial.should_prune()
        return self.hopeless

    def _has_its_time(self, progress: running.Progress) -> bool:
        reached = self.objective.seconds(self.planned[len(self.values)].env_id, progress.series) < math.inf
        slowest = PATIENCE * self.best() * len(self.objective.scales)
        return reached or (self.trial.number > 0 and progress.series.runtime > slowest)
