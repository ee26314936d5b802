"""An Optuna study that processes share through files. A trial belongs to whoever holds its lock."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import require
from cleanrl_utils.tuner.objective import Goal
from cleanrl_utils.tuner.search_space import Survey


@dataclass
class Claim:
    trial: optuna.Trial
    lock: filelock.BaseFileLock


class SharedStudy:
    def __init__(self, folder: Path, storage: Any, goal: Goal, pruner: BasePruner, definition: dict[str, Any]) -> None:
        """`definition` is all that decides what a trial's value means. A study cannot go on under another."""
        for part in ("locks", "logs"):
            jobs.make_folder(folder / part, "choose another --studies-dir")
        self.folder = folder
        self.turn = filelock.FileLock(folder / "locks/study")
        with self.turn:
            storage = storage or JournalStorage(JournalFileBackend(str(folder / "journal.log")))
            self.storage = optuna.storages.get_storage(storage)
            self.optuna = optuna.create_study(
                storage=self.storage, pruner=pruner, study_name=folder.name, direction=goal, load_if_exists=True
            )
            definition = json.loads(json.dumps(definition))  # as the storage gives it back
            earlier = self.optuna.user_attrs.get("definition", definition)
            changed = ", ".join(f"{name} was {x}" for name, x in earlier.items() if definition.get(name) != x)
            require(not changed, f"the study {folder.name} differs from this one ({changed}); choose another name")
            self.optuna.set_user_attr("definition", definition)
        self.exhausted = False  # a grid's sampler says so by calling `stop`, which works only inside `optimize`
        vars(self.optuna)["stop"] = lambda: setattr(self, "exhausted", True)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def hold(self, name: object) -> filelock.BaseFileLock | None:
        """A lock that ends with its process. None if it is taken."""
        lock = filelock.FileLock(self.folder / "locks" / str(name), timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            return None
        return lock

    def abandoned(self) -> Claim | None:
        """A trial that was interrupted, and that no other worker has taken up."""
        for trial in self.trials(TrialState.RUNNING):
            if lock := self.hold(trial.number):
                study_id = self.storage.get_study_id_from_name(self.optuna.study_name)
                trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                if self.storage.get_trial(trial_id).state == TrialState.RUNNING:  # it may have ended just now
                    return Claim(optuna.Trial(self.optuna, trial_id), lock)
                lock.release()
        return None

    def claim(
        self, limit: int, sampler: BaseSampler | None, seed: int, survey: Survey, defaults: dict[str, Any]
    ) -> Claim | None:
        """An interrupted trial, or else a new one while there are fewer than `limit`. Call it with `turn` held."""
        claim = self.abandoned()
        count = len(self.trials(TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL))
        if claim or count >= limit or self.exhausted:
            return claim
        # With a seed for each trial, workers do not repeat each other, and a study that goes on does not repeat itself.
        own_seed = int(np.random.SeedSequence([seed, count]).generate_state(1)[0])
        self.optuna.sampler = sampler or optuna.samplers.TPESampler(seed=own_seed, multivariate=True, group=True)
        if count == 0:
            self.optuna.enqueue_trial(defaults, skip_if_exists=True)
        trial = self.optuna.ask({name: survey.direct[name] for name in defaults} if count == 0 else None)
        lock = self.hold(trial.number)
        assert lock
        return Claim(trial, lock)
