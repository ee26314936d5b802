"""A few short runs of a script, to see that compiling, resuming and evaluating keep to what its code says."""

import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils import cli
from cleanrl_utils.check import comparing
from cleanrl_utils.envs.common.bridge import NEW_EPISODES
from cleanrl_utils.errors import UserError, require

# Episodes are short, or the simulator would blow a rounding error up. The user's flags override these.
_SUGGESTED = {"max_episode_steps": 20, "eval_episodes": 2, "bf16": False, "amp": False}
_IMPOSED = {"save_model": True, "track": False, "upload_model": False}
_RESTORABLE_BACKENDS = "gymnasium", "jax"


class Finding(NamedTuple):
    passed: bool
    text: str


class Report(NamedTuple):
    findings: list[Finding]
    config: dict[str, Any]  # of the compiled run


class _Failed(UserError):
    """A run ended in an error."""


class _Outcome(NamedTuple):
    place: Path  # holds its snapshots and its runs
    output: str

    @property
    def folder(self) -> Path:
        return Path(self.notes["folder"])

    @property
    def notes(self) -> dict[str, Any]:
        return dict(json.loads((self.place / "notes.json").read_bytes()))


def check(script: Path, flags: list[str]) -> Report:
    """`flags` are the script's. Without --total-timesteps, the runs end a few iterations after learning starts."""
    require(script.is_file(), f"{script} is not a file; give the path of a script")
    with tempfile.TemporaryDirectory(prefix="check-") as place:
        return _Runs(script, flags, Path(place)).report()


def _typed(flags: dict[str, Any], known: Any) -> list[str]:
    return [f"{cli.flag(name)}={value}" for name, value in flags.items() if name in known]


class _Runs:
    def __init__(self, script: Path, flags: list[str], place: Path) -> None:
        self.script = script
        self.place = place
        resolved = json.loads(self.python(str(script), *flags, "--print-flags").splitlines()[-1])["flags"]
        require(not (resolved["resume"] or resolved["evaluate"]), "the check makes runs of its own; give no run folder")
        self.given = {word.partition("=")[0].replace("_", "-") for word in flags}
        self.flags = [*_typed(_SUGGESTED, resolved), *flags, *_typed(_IMPOSED, resolved)]
        pilot = self.pilot()
        self.first_update = pilot["first_update"]
        if "--total-timesteps" not in self.given:
            self.flags += [f"--total-timesteps={pilot['enough']}"]

    def python(self, *words: str, stops: bool = False) -> str:
        variables = {"OMP_NUM_THREADS": "1", **os.environ, "CLEANRL_RUN_KEY": ""}  # two run at a time
        done = subprocess.run([sys.executable, *words], env=variables, capture_output=True, text=True)
        if done.returncode and not (stops and done.returncode == 143):
            raise _Failed("\n".join(done.stderr.strip().removeprefix("error: ").splitlines()[-12:]))
        return done.stdout

    def run(self, name: str, *flags: str, **orders: Any) -> _Outcome:
        """`orders` are the fields of `watched.Orders`."""
        place = Path(tempfile.mkdtemp(prefix=name, dir=self.place))
        given = json.dumps({"place": str(place), **orders})
        words = "-m", "cleanrl_utils.check.watched", given, str(self.script), *flags, f"--runs-dir={place}"
        return _Outcome(place, self.python(*words, stops="stop" in orders))

    def train(self, name: str, *flags: str, **orders: Any) -> _Outcome:
        return self.run(name, *self.flags, *flags, first_update=self.first_update, **orders)

    def pilot(self) -> dict[str, Any]:
        """See when learning starts. If EnvPool was the automatic choice, go over to a simulator that can be resumed."""
        notes = self.run("pilot", *self.flags, "--no-compile", stop="when learning").notes
        require(notes["first_update"], "the run took no gradient; raise --total-timesteps, or start learning sooner")
        if notes["backend"] == "envpool" and "--env-backend" not in self.given:
            for backend in (f"--env-backend={name}" for name in _RESTORABLE_BACKENDS):
                try:
                    notes = self.run("pilot", *self.flags, backend, "--no-compile", stop="when learning").notes
                except _Failed:
                    continue
                self.flags += [backend]
                break
        return notes

    def report(self) -> Report:
        with ThreadPoolExecutor(1) as background:
            compiling = background.submit(self.train, "compiled", "--compile")
            eager = self.train("eager", "--no-compile")
            resuming = _guarded("the resumed run", self.resuming, eager)
            agreeing = _guarded("the compiled run", lambda: self.agreeing(eager, compiling.result()))
        played = eager if compiling.exception() else compiling.result()
        evaluating = _guarded("--evaluate", self.evaluating, played)
        config = json.loads((played.folder / "config.json").read_bytes())
        return Report([agreeing, resuming, evaluating, _moving(eager.notes)], config)

    def agreeing(self, eager: _Outcome, compiled: _Outcome) -> Finding:
        if not compiled.notes["compiled"]:
            return Finding(False, "the run could not be compiled on this machine")
        difference = comparing.beyond_rounding(eager.place, compiled.place)
        if difference:  # training can blow rounding up, so see how far that goes
            nudged = self.train("nudged", "--no-compile", nudge=True)
            difference = comparing.beyond_rounding(eager.place, compiled.place, nudged.place)
        if difference:
            return Finding(False, f"compiled differs from eager, first in {difference}")
        return Finding(True, "compiled equals eager, up to rounding")

    def resuming(self, eager: _Outcome) -> Finding:
        stopped = self.train("stopped", "--no-compile", stop="halfway")
        require(not (stopped.folder / "result.json").exists(), "learning starts too late; raise --total-timesteps")
        resumed = self.run("resumed", f"--resume={stopped.folder}", first_update=self.first_update)
        if NEW_EPISODES in resumed.output:
            if difference := comparing.exactly(stopped.place, resumed.place):
                return Finding(False, f"a resumed run does not begin as it was saved, first in {difference}")
            return Finding(True, "a resumed run begins as it was saved; this simulator then starts new episodes")
        if not eager.notes["on_cpu"]:
            difference = comparing.beyond_rounding(eager.place, resumed.place)
        elif difference := comparing.exactly(eager.place, stopped.place):
            return Finding(False, f"two runs of one seed differ, first in {difference}; is every generator seeded?")
        else:
            difference = comparing.exactly(eager.place, resumed.place)
        if difference:
            hint = "is all that the loop changes in `state`?"
            return Finding(False, f"a resumed run differs from an unbroken one, first in {difference}; {hint}")
        return Finding(True, "a resumed run equals an unbroken one")

    def evaluating(self, played: _Outcome) -> Finding:
        own = json.loads((played.folder / "result.json").read_bytes())["eval_return"]
        require(own is not None, "the run has no score; raise --eval-episodes")
        output = self.python(str(self.script), f"--evaluate={played.folder}")
        score = json.loads(output.splitlines()[-1])["eval_return"]
        if math.isclose(score, own, rel_tol=1e-4, abs_tol=1e-6):
            return Finding(True, f"--evaluate gives the run's own score, {own:.6g}")
        return Finding(False, f"--evaluate gives {score:.6g}, and the run scored {own:.6g}")


def _guarded(what: str, finding: Any, *inputs: Any) -> Finding:
    try:
        return finding(*inputs)
    except UserError as error:
        return Finding(False, f"{what} failed: {error}")


def _moving(notes: dict[str, Any]) -> Finding:
    if still := notes["unmoved"]:
        others = f", nor did {len(still) - 1} more" if len(still) > 1 else ""
        return Finding(False, f"{still[0]} has a gradient and did not move{others}; is it in an optimiser?")
    return Finding(True, f"all {notes['with_gradient']} parameters that have a gradient moved")
