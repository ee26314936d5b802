"""An Optuna study that processes share through files. A trial belongs to whoever holds its lock."""

import json
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState

from cleanrl_utils import storage as files
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import require
from cleanrl_utils.storage import code_version, run_folder
from cleanrl_utils.tuner.journal import Journal
from cleanrl_utils.tuner.objective import Goal
from cleanrl_utils.tuner.search_space import Script, Survey

BEAT = 60  # seconds between a worker's signs of life in a database
SILENCE = 900  # after this long without one, a worker with another folder starts the trial again


@dataclass
class Claim:
    trial: optuna.Trial
    lock: filelock.BaseFileLock
    signed: float = 0.0


def _storage(folder: Path, given: Any) -> optuna.storages.BaseStorage:
    return optuna.storages.get_storage(given or JournalStorage(Journal(folder / "journal.log")))


def _sampler(seed: int, trial: int) -> BaseSampler:
    """With a seed for each trial, workers do not repeat each other, and a study that goes on does not repeat itself."""
    own_seed = int(np.random.SeedSequence([seed, trial]).generate_state(1)[0])
    return optuna.samplers.TPESampler(seed=own_seed, multivariate=True, group=True)


def _code(scripts: dict[str, Script]) -> dict[str, code_version.Code]:
    return {env_id: script.code for env_id, script in scripts.items()}


def _runs(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The study's runs, the newest first."""
    runs = [run for trial in folder.glob("runs/*/") for run in jobs.run_folders(trial)]
    return sorted(runs, key=lambda run: -run_folder.launched(*run))


def further_files(folder: Path) -> tuple[set[str], code_version.Code]:
    """Those of the study's runs, and each one's version in the first run that had it."""
    names: set[str] = set()
    versions: code_version.Code = {}
    for path, config in _runs(folder):
        names.update(code_version.further_names(config))
        versions |= code_version.further_parts(code_version.recorded(path, config))
    return names, versions


def _is_of(folder: Path, storage: Any, scripts: dict[str, Script]) -> bool:
    """A study that recorded no code is known by its runs."""
    earlier = None
    jobs.make_folder(folder / "locks", "choose another --studies-dir")
    with suppress(KeyError), filelock.FileLock(folder / "locks/study"):
        earlier = optuna.load_study(study_name=folder.name, storage=_storage(folder, storage)).user_attrs.get("code")
    if earlier:
        return all(earlier.get(env_id, script.code) == script.code for env_id, script in scripts.items())
    own = [(path, config, scripts.get(config["args"].get("env_id"))) for path, config in _runs(folder)]
    return all(code_version.ran(path, config, x.path, x.code) for path, config, x in own if x)


def folder_for(named: Path, storage: Any, scripts: dict[str, Script]) -> Path:
    """This one, unless its study is of other code."""
    folder = named
    while True:
        names, versions = further_files(folder)
        now = code_version.of_further(names)
        if now == versions and _is_of(folder, storage, scripts):
            return folder
        version = jobs.digest([folder.name, json.dumps([_code(scripts), now], sort_keys=True)])[:8]
        folder = named.with_name(f"{named.name}-{version}")


class SharedStudy:
    def __init__(
        self,
        folder: Path,
        storage: Any,
        goal: Goal,
        pruner: BasePruner,
        definition: dict[str, Any],
        scripts: dict[str, Script],
    ) -> None:
        """`definition` is all else that decides what a trial's value means. A study cannot go on under another."""
        for part in ("locks", "logs"):
            jobs.make_folder(folder / part, "choose another --studies-dir")
        self.folder = folder
        self.turn = filelock.FileLock(folder / "locks/study")
        with self.turn:
            self.storage = _storage(folder, storage)
            self.place = self._place() if storage else None
            self.optuna = optuna.create_study(
                storage=self.storage, pruner=pruner, study_name=folder.name, direction=goal, load_if_exists=True
            )
            definition = json.loads(json.dumps(definition))  # as the storage gives it back
            earlier = self.optuna.user_attrs.get("definition", definition)
            changed = ", ".join(f"{name} was {x}" for name, x in earlier.items() if definition.get(name) != x)
            require(not changed, f"the study {folder.name} differs from this one ({changed}); choose another name")
            self.optuna.set_user_attr("definition", definition)
            self.optuna.set_user_attr("code", _code(scripts))
        self.exhausted = False  # a grid's sampler says so by calling `stop`, which works only inside `optimize`
        vars(self.optuna)["stop"] = lambda: setattr(self, "exhausted", True)

    def _place(self) -> str:
        """A name for the folder, since workers that share a database may each have their own, with its own locks."""
        path = self.folder / "locks/place"
        if not path.exists():
            with files.replacing(path) as file:
                file.write(uuid.uuid4().hex.encode())
        return path.read_text()

    def sign(self, claim: Claim) -> None:
        """Say, now and then, that this trial is being worked on here."""
        if self.place and time.time() - claim.signed > BEAT:
            claim.signed = time.time()
            with suppress(optuna.exceptions.UpdateFinishedTrialError):  # by a worker that took this one for dead
                claim.trial.set_user_attr("worker", {"place": self.place, "seen": claim.signed})

    def _is_elsewhere(self, trial: FrozenTrial) -> bool:
        if worker := trial.user_attrs.get("worker"):
            return bool(self.place and worker["place"] != self.place and time.time() - worker["seen"] < SILENCE)
        is_recent = trial.datetime_start and time.time() - trial.datetime_start.timestamp() < SILENCE
        return bool(self.place and is_recent and not (self.folder / f"runs/trial-{trial.number}").exists())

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
            if not self._is_elsewhere(trial) and (lock := self.hold(trial.number)):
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
        self.optuna.sampler = sampler or _sampler(seed, count)
        if count == 0:
            self.optuna.enqueue_trial(defaults, skip_if_exists=True)
        trial = self.optuna.ask({name: survey.direct[name] for name in defaults} if count == 0 else None)
        if trial.number != count:  # a worker with another folder has asked at the same moment
            self.optuna.sampler = sampler or _sampler(seed, trial.number)
        lock = self.hold(trial.number)
        assert lock
        return Claim(trial, lock)
