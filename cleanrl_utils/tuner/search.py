"""`Tuner`: a search, then the winner and the defaults again on fresh seeds."""

import dataclasses
import math
import os
import re
import shlex
import statistics
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from cleanrl_utils import cli, flag_grid
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.tuner import report, running, search_space
from cleanrl_utils.tuner.objective import Objective
from cleanrl_utils.tuner.study import Claim, SharedStudy, folder_for, further_files
from cleanrl_utils.tuner.trial import Attempt

FIRST_TUNING_SEED = 1001  # the fresh seeds are 1, 2, 3 and so on, as in the launcher


@dataclass
class Tuner:
    """Tune a script's flags. The arguments up to `wandb_kwargs` are those of CleanRL's class."""

    script: str | list[str]  # a .py file, or the words of a command that runs one
    metric: str  # a tag of the log
    target_scores: dict[str, list[float] | None]  # by env id: the scores that count as 0 and 1. One env needs none
    params_fn: search_space.ParamsFn  # from an Optuna trial to flags and their values, constants included
    direction: str = "maximize"
    aggregation_type: str = "average"  # over envs; or median, max, min
    metric_last_n_average_window: int | None = 50  # points in a run's score; None scores as rlops does
    sampler: optuna.samplers.BaseSampler | None = None  # by default, TPE
    pruner: optuna.pruners.BasePruner | None = None  # by default, it stops what is below three quarters of the rest
    storage: Any = None  # a database URL or an Optuna storage; by default, a journal file in the study's folder
    study_name: str = ""  # a study of this name goes on; by default, tuner_<unix seconds>
    wandb_kwargs: dict[str, Any] = field(default_factory=dict)  # if any, each trial is also a W&B run
    time_to: float | None = None  # minimise the seconds until this score, instead of optimising the final one
    workers: int = 1  # runs at a time in this process
    test_seeds: int = 5  # fresh seeds for the winner and for the defaults
    seed: int = 1  # of the default sampler
    studies_dir: str | Path = "studies"

    def __post_init__(self) -> None:
        self.study_name = self.study_name or f"tuner_{int(time.time())}"
        require(re.fullmatch(r"\w[\w.-]{0,99}", self.study_name), "a study's name takes letters, digits, _, . and -")
        require(self.workers > 0, "--workers must be above 0")
        require(0 <= self.test_seeds < FIRST_TUNING_SEED, f"--test-seeds must be from 0 to {FIRST_TUNING_SEED - 1}")
        require(self.seed >= 0, "--seed must be 0 or more")
        if self.wandb_kwargs:
            require_extra("wandb_kwargs", "wandb", "wandb")
        self.folder = Path(self.studies_dir, self.study_name)
        self._command = tuple(self.script) if isinstance(self.script, list) else (sys.executable, str(self.script))
        window = self.metric_last_n_average_window
        self._objective = Objective(
            self.metric, self.target_scores, self.direction, self.aggregation_type, window, self.time_to
        )

    def tune(self, num_trials: int, num_seeds: int) -> FrozenTrial | None:
        """Bring the study up to `num_trials` trials over all its workers, and return the best so far.

        The last worker to finish runs the fresh seeds and writes the report. An earlier one may have no best trial yet.
        """
        require(num_trials > 0, "--num-trials must be above 0")
        require(0 < num_seeds <= 1000, "--num-seeds must be from 1 to 1,000")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self._open(num_seeds)
            with jobs.Pool(self.workers, self.folder / "logs", dict(os.environ)) as self._pool:
                self._runner = running.Runner(self._pool, self.metric, self._scripts, *further_files(self.folder))
                running.interleave([self._search(num_trials, num_seeds) for _ in self._pool.free])
                self._exit_if_stopped()
                with self._study.turn:
                    last = None if self._study.trials(TrialState.RUNNING) else self._study.hold("report")
                if not last:
                    print("Other workers are still busy. The last of them writes the report.")
                    return self._best()
                try:
                    return self._conclude()
                finally:
                    last.release()

    def _open(self, num_seeds: int) -> None:
        """Check the flags before anything is written or trained."""
        self._survey = search_space.survey(self.params_fn)
        search_space.require_free(self._survey.names | flag_grid.flags_in(self._command))
        plain = search_space.ask_script(self._command, next(iter(self.target_scores)))
        search_space.require_flags(self._survey.names, plain.flags)
        cli.require_distinct(self._survey.names, plain.aliases, "the space")
        constant = self._command + flag_grid.words(self._survey.constants)
        same = not self._survey.constants and len(self.target_scores) == 1
        self._scripts = {x: plain if same else search_space.ask_script(constant, x) for x in self.target_scores}
        self._defaults = self._survey.defaults([script.flags for script in self._scripts.values()])
        named = Path(self.studies_dir, self.study_name)
        self.folder = folder_for(named, self.storage, self._scripts)
        if self.folder != named:
            print(f"The study {named.name} is of other code, so this one is {self.folder.name}.")
        pruner = self.pruner or optuna.pruners.PercentilePruner(75.0, n_startup_trials=5)
        definition = {"command": constant[1:], "num_seeds": num_seeds, **dataclasses.asdict(self._objective)}
        self._study = SharedStudy(self.folder, self.storage, self._objective.goal, pruner, definition, self._scripts)
        self.study = self._study.optuna
        print(f"Study {self.folder}", flush=True)

    def _exit_if_stopped(self) -> None:
        if self._pool.stops:
            print(f"Stopped. The study {self.folder.name} goes on when it is started again.", file=sys.stderr)
            sys.exit(128 + self._pool.stops[0])
        require(not self._runner.halt, self._runner.halt)

    def _jobs(self, flags: search_space.Flags, name: str, seeds: range) -> list[jobs.Job]:
        """Each trial's runs have a name and a folder of their own, so that rlops can tell them apart."""
        own = {"exp_name": name, "runs_dir": self.folder / "runs" / name}
        command = self._command + flag_grid.words(flags | own)
        return [jobs.Job(command, env_id, seed) for seed in seeds for env_id in self.target_scores]

    def _best(self) -> FrozenTrial | None:
        return self.study.best_trial if self._study.trials(TrialState.COMPLETE) else None

    def _claim(self, num_trials: int) -> Claim | None:
        with self._study.turn:
            claim = self._study.claim(num_trials, self.sampler, self.seed, self._survey, self._defaults)
            if claim:
                self._study.sign(claim)
            if claim and "flags" not in claim.trial.user_attrs:
                drawn = search_space.draw_flags(self.params_fn, claim.trial) if claim.trial.number else None
                claim.trial.set_user_attr("flags", self._survey.constants if drawn is None else drawn)
        return claim

    def _search(self, num_trials: int, num_seeds: int) -> Iterator[None]:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + num_seeds)
        while not (self._pool.stops or self._runner.halt) and (claim := self._claim(num_trials)):
            trial = claim.trial
            flags = trial.user_attrs["flags"]
            print(f"trial {trial.number} started: {shlex.join(flag_grid.words(flags)) or 'the defaults'}", flush=True)
            attempt = Attempt(trial, self._objective, self._jobs(flags, f"trial-{trial.number}", seeds), self._lowest)
            try:
                outcome = yield from self._settle(attempt, claim)
            except optuna.exceptions.UpdateFinishedTrialError:
                outcome = "finished by another worker"
            finally:
                claim.lock.release()
            print(f"trial {trial.number}: {outcome}", flush=True)
            if self.wandb_kwargs and attempt.values:
                self._mirror(attempt, flags)

    def _settle(self, attempt: Attempt, claim: Claim) -> running.Waiting[str]:
        """Run a trial, and tell the study."""
        steps = attempt.run(self._runner)
        try:
            while True:
                yield next(steps)
                self._study.sign(claim)
        except StopIteration as end:
            state, value = end.value
            self.study.tell(claim.trial, value, state, skip_if_finished=True)
            return "pruned" if value is None else f"{value:.4g}"
        except running.Failed as reason:
            claim.trial.set_user_attr("reason", str(reason))
            self.study.tell(claim.trial, state=TrialState.FAIL, skip_if_finished=True)
            return f"failed: {reason}"

    def _lowest(self) -> float:
        return min((trial.values[0] for trial in self._study.trials(TrialState.COMPLETE)), default=math.inf)

    def _mirror(self, attempt: Attempt, flags: search_space.Flags) -> None:
        import wandb

        own: Any = {"name": f"{self.folder.name}_{attempt.trial.number}", "group": self.folder.name, "dir": self.folder}
        with wandb.init(**own | self.wandb_kwargs, config=flags, reinit="create_new") as run:
            returns = {f"{env_id}_return": statistics.fmean(scores) for env_id, scores in attempt.scores.items()}
            tag = "seconds_to_score" if self._objective.timed else "aggregated_normalized_score"
            run.log(returns | {tag: self._objective.value(attempt.values)})

    def _conclude(self) -> FrozenTrial:
        winner = self._best()
        if winner is None:
            reasons = [x.user_attrs["reason"] for x in self._study.trials(TrialState.FAIL) if "reason" in x.user_attrs]
            why = f"The first failure: {reasons[0]}" if reasons else "None reached the score; lower it, or train longer"
            raise UserError(f"no trial is complete. {why}")
        contenders = {"Winner": winner, "Defaults": self.study.trials[0]} if winner.number else {"Defaults": winner}
        retests = self._retest(contenders) if self.test_seeds else []
        envs = ["--env-id", *self.target_scores] if len(self.target_scores) == 1 else []
        command = shlex.join([*self._command, *flag_grid.words(winner.user_attrs["flags"]), *envs])
        report.write(self.folder, self.study, self._objective, retests, command)
        return winner

    def _retest(self, contenders: dict[str, FrozenTrial]) -> list[report.Retest]:
        seeds = range(1, 1 + self.test_seeds)
        print(f"Running {' and '.join(f'trial {x.number}' for x in contenders.values())} on fresh seeds.", flush=True)
        planned = {
            name: self._jobs(x.user_attrs["flags"], f"fresh-{x.number}", seeds) for name, x in contenders.items()
        }
        waiting = deque(job for turn in zip(*planned.values(), strict=True) for job in turn)  # both meet the same drift
        values: dict[jobs.Job, float] = {}

        def work() -> Iterator[None]:
            while waiting:
                job = waiting.popleft()
                values[job] = yield from self._fresh_value(job)

        running.interleave([work() for _ in self._pool.free])
        self._exit_if_stopped()
        retests = []
        for name, own in planned.items():
            failed = {job.seed for job in own if math.isnan(values[job])}
            by_run = {(job.seed, job.env_id): math.nan if job.seed in failed else values[job] for job in own}
            retests.append(report.Retest(name, contenders[name], self._objective.per_seed(by_run)))
        return retests

    def _fresh_value(self, job: jobs.Job) -> running.Waiting[float]:
        measure = self._objective.seconds if self._objective.timed else self._objective.score

        def enough(progress: running.Progress) -> bool:
            return self._objective.timed and measure(job.env_id, progress.series) < math.inf

        try:
            progress = yield from self._runner.run(job, enough)
        except running.Failed as reason:
            print(f"failed: {reason}", flush=True)
            return math.nan
        return measure(job.env_id, progress.series)
