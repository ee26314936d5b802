"""The class `Run`, and the loop that drives one run or several."""

import dataclasses
import json
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from gymnasium.vector import AutoresetMode, VectorEnv

from cleanrl_utils import evaluation, machine, storage
from cleanrl_utils.errors import EnvError, is_out_of_memory, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.replay import Ring
from cleanrl_utils.storage import capturing, provenance, run_folder, run_spaces, walking
from cleanrl_utils.training import folder, overlap
from cleanrl_utils.training.checkpoint import Checkpoint, WarmStart
from cleanrl_utils.training.episode_log import EpisodeLog, Taken

_DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower learning rate"


class _Stopped(Exception):
    """Leaves the script's loop, once a run that was told to stop has been saved."""


def iterate(runs: Sequence["Run"], checkpoint_interval: int) -> Iterator[float]:
    """`Run.iterations` for runs that go in step. The first leads, and is saved last, so once it is, all are."""
    first = runs[0]
    for run in reversed(runs):
        run.begin()
    while first.step < first.total and not first.is_stopping():
        for run in runs:
            run.began = run.step
        yield first.step / first.total
        for run in reversed(runs):
            run.end_iteration(checkpoint_interval, show=run is first)
    for run in reversed(runs):
        run.save(last=True)
    if first.step < first.total:
        raise _Stopped


class Run:
    """Entering it restores `state` under --resume, and switches `@compiled` on. Leaving it closes the envs.

    A checkpoint holds all that can be reached from `state`, the global generators, and any flag that the loop changes.
    `policy` is what --evaluate loads, or a function that returns it. If the script assigns a new object to a variable
    that held one of these, the new one is saved. The run ends after `total` transitions. `warm_start` says what
    --init-from takes. `setup` is printed and recorded.
    """

    processes = 1

    def __init__(
        self,
        args: Any,
        algorithm: str,
        script: str,
        state: dict[str, Any],
        policy: Any,
        total: int,
        warm_start: WarmStart | None = None,
        **setup: Any,
    ) -> None:
        self.args = args
        self.settings = Settings.of(args)
        self.algorithm = algorithm
        self.script = Path(script)
        self.total = total
        self.warm_start = warm_start
        self.setup = setup
        self.step = 0  # transitions so far
        self.began = 0  # the step at which this iteration began
        self.folder: Any = None  # the Path, from the first iteration on
        self.opened: Any = None  # the `Folder`, in the process that has it
        self.checkpoint = Checkpoint(script, state, policy, ignored=(args, self))
        self.envs: Any = next((x for x in state.values() if isinstance(x, VectorEnv)), None)
        if self.envs:
            setup["spaces"] = run_spaces.of_envs(self.envs)
        self.width = self.envs.num_envs if self.envs else self.settings.num_envs  # transitions in a step of the envs
        self.episodes = EpisodeLog()
        self.counting = True
        self.stack = ExitStack()
        self._device = setup["device"] if hasattr(setup.get("device"), "type") else None  # torch's
        self._own = {"generators": capturing.Generators(self._device), "episodes": self.episodes}
        self._first_flags = dict(vars(args))
        self._recorded_flags = dataclasses.asdict(args)
        self._saved_flags: dict[str, Any] = {}
        self._shown = math.inf  # when the progress bar last moved; it appears with the first metrics
        self._scores: evaluation.Scores | None = None
        self._has_begun = False
        self._iterations = 0  # that have ended in this process
        self._simulator_thread: Any = None

    # What a script calls

    @property
    def state(self) -> dict[str, Any]:
        return self.checkpoint.state

    def iterations(self, checkpoint_interval: int) -> Iterator[float]:
        """Yield the share of the run that is done, until all is. Saves when due, and saves and exits on a signal."""
        return iterate([self], checkpoint_interval)

    def record(self, info: dict[str, Any]) -> None:
        """Count a step of the envs, or the steps whose `info` has been stacked, and log the episodes that ended."""
        if self.counting:
            if info:
                self.episodes.add(self.step, info)
            self.step += math.prod(info["_episode"].shape) if "_episode" in info else self.width

    @contextmanager
    def stepping(
        self, actions: Any, store: Callable[..., None], step: Callable[[Any], Any] | None = None
    ) -> Iterator[None]:
        """Step the envs, `record` that, and call `store(obs, rewards, terminated, truncated, info)`.

        All this comes before the block. With --overlap the step runs beside the block and is stored after it, so the
        updates lag by exactly one step, on any machine. `step` is by default that of the state's envs.
        """
        if self.settings.overlap and self.envs:
            overlap.hand_over(self.envs, actions)
        with overlap.beside(self._simulator_thread, step or self.envs.step, actions) as result:
            if self.settings.overlap:
                yield
            outcome = result()
        self.record(outcome[-1])
        store(*outcome)
        if not self.settings.overlap:
            yield

    def due(self, interval: int, or_last: bool = False) -> bool:
        """Whether this iteration has passed a multiple of `interval`. The last one is due only if `or_last`."""
        if self.step >= self.total:
            return or_last
        return interval > 0 and self.step // interval > self.began // interval

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Log numbers or scalar tensors, with the speed. Stops the run if a weight is no longer finite."""
        values = {tag: float(value) for tag, value in metrics.items()}
        self._flush()
        values["charts/nonfinite_resets"] = self.episodes.nonfinite
        values |= self.episodes.task_means()
        self._write(values | {"charts/SPS": self.speed()})
        self._shown = min(self._shown, 0)

    def speed(self) -> int:
        """Transitions per second, over the whole run."""
        return int(self.step / self.opened.logger.seconds()) if self.opened else 0

    def videos(self, wanted: bool) -> list[Path]:
        """Where an evaluation at this step films to."""
        return [self.folder / "videos" / f"step-{self.step}.mp4"] if wanted and self.opened else []

    def log_evaluation(self, scores: evaluation.Scores, more: Mapping[str, Any] | None = None) -> None:
        """Log the scores, and `more` metrics beside them."""
        self._flush()
        self._scores = scores
        extras = {f"eval/{name}": value for name, value in scores.extras().items()}
        self._write({"eval/episodic_return": scores.returns.mean(), **extras, **(more or {})})

    def refilling(self, buffer: Ring) -> Iterator[None]:
        """Yield until a buffer that the checkpoint left out is as full as it was. These steps are not counted."""
        if len(buffer) < buffer.refill:
            self.begin()
            unsaved = "The last checkpoint has no replay buffer (see --save-replay)"
            print(f"{unsaved}: refilling it with {buffer.refill} uncounted steps.")
            self.counting = False
            while len(buffer) < min(buffer.refill, buffer.size) and not self.is_stopping():
                yield
            self.counting = True

    def save(self, last: bool = False) -> None:
        """Write the checkpoint and the policy now. The `last` one has the replay buffer, however large."""
        if self.opened:
            self.opened.saving = self.settings.save_model
        self._flush()
        if self.settings.save_model:
            flags = {name: x for name, x in vars(self.args).items() if walking.is_data(x)}
            changed = {name: x for name, x in flags.items() if repr(x) != repr(self._first_flags.get(name))}
            saved, policy = self.checkpoint.capture(self.processes, last or self.settings.save_replay)
            saved["run"] |= capturing.capture(self._own) | {"flags": changed}
            self.store(saved, policy)

    def finish(self) -> None:
        """Write and print the result, with the last evaluation."""
        if self.opened:
            log = self.episodes
            more: dict[str, float] = {"nonfinite_resets": log.nonfinite} if log.nonfinite else {}
            if log.successes:
                more["train_success_rate"] = statistics.fmean(log.successes)
            if self._scores:
                more |= {f"eval_{name}": value for name, value in self._scores.extras().items()}
            score = float(self._scores.returns.mean()) if self._scores else None
            print(json.dumps(self.opened.finish(self.step, score, **more)))

    # Opening and closing

    def __enter__(self) -> Self:
        settings = self.settings
        with ExitStack() as self.stack:
            if self.envs:
                self.stack.callback(self.envs.close)
                same_step = self.envs.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
                require(same_step, "the vector env must be made with autoreset_mode=AutoresetMode.SAME_STEP")
                evaluation.refuse_normalising(self.envs)
            if settings.save_model:
                self.checkpoint.require_savable()
                place = Path(settings.resume or settings.runs_dir)
                self.checkpoint.require_room(place, self.processes, settings.save_replay)
            if settings.init_from and not settings.resume:
                from cleanrl_utils.training import warm_start

                warm_start.begin(self.args, self.algorithm, self.checkpoint, self.warm_start, self.setup.get("spaces"))
            self._unbounded = self.checkpoint.nonfinite_weights()  # such as the bounds of an action that has none
            if settings.upload_model:
                from cleanrl_utils.training import upload

                upload.require_possible(self.args)
            self.join()
            if settings.resume:
                self._path = self.in_charge(folder.locked(settings, self.script, self.total))
                self._restore(settings.resume)
            self._compiled = settings.compile and (self._device is None or machine.can_compile())
            if self._compiled and self._device is not None:
                from cleanrl_utils import compiling

                gpu_mode = settings.compile_mode if self._device.type == "cuda" else None
                switch = compiling.switched_on(gpu_mode, settings.bf16, lambda: self.opened and self.opened.stop_signal)
                self.stack.enter_context(switch)
            if settings.overlap and overlap.is_possible(self.envs, self._device):
                self._simulator_thread = self.stack.enter_context(overlap.second_thread())
            stack = self.stack.pop_all()
        self.stack = stack
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if isinstance(error, EnvError) or is_out_of_memory(error):
            self.stack.callback(self._leave_no_empty_run)  # it runs first, while the folder is still locked
        handled = bool(self.stack.__exit__(kind, error, traceback)) or kind is _Stopped
        if self.opened and self.settings.upload_model and (self.folder / "result.json").exists():
            from cleanrl_utils.training import upload

            upload.upload_finished(self.folder, self.args)
        return handled

    def _leave_no_empty_run(self) -> None:
        if self.opened and not self._iterations and not self.settings.resume:
            shutil.rmtree(self.folder)

    def _restore(self, source: str) -> None:
        from cleanrl_utils.training import older_formats

        file = run_folder.read(Path(source), "checkpoint", exact=True)
        self.step = self.began = file["step"]
        with run_folder.fitting(source, "checkpoint"):
            saved = self.own_part(older_formats.upgraded(file, self.settings))
            self.checkpoint.restore(saved)
            self._saved_flags = self._changed_flags(Path(source), saved["run"]["flags"])
            for name, part in self._own.items():  # last, since replaying episodes may draw random numbers
                capturing.restore(part, saved["run"][name])

    def _changed_flags(self, source: Path, flags: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint has no more say than config.json in what is imported, and none in what is sent."""
        provenance.require_harmless(source, flags)
        return {name: x for name, x in flags.items() if name not in provenance.OUTWARD}

    # What `iterate` calls

    def begin(self) -> None:
        """Open the folder, once the envs have been reset."""
        if self._has_begun:
            return
        self._has_begun = True
        setup = self.setup | {"device": str(self.setup["device"]), "compiled": self._compiled}
        if "bf16" in self._first_flags and "cpu" in str(setup["device"]).lower():
            setup["precision"] = "bf16" if self.settings.bf16 else "fp32"
        if self.settings.overlap:
            setup["simulator_thread"] = self._simulator_thread is not None
        if self.envs:
            setup["spaces"] = run_spaces.of_envs(self.envs)  # only a reset shows whether there are masks
            setup |= self.envs.metadata.get("setup", {"backend": type(self.envs.unwrapped).__name__})
        for buffer in self.state.values():
            if isinstance(buffer, Ring):
                setup["replay_gb"] = float(f"{buffer.bytes / 1e9:.3g}")
        if not self.settings.resume:
            self._path = self.in_charge(folder.locked(self.settings, self.script, self.total))
        opening = folder.opened(self._path, self._recorded_flags, self.algorithm, self.script, self.total, setup)
        self.opened = self.in_charge(opening)
        self.folder = self._path
        for name, content in self.envs.metadata.get("files", {}).items() if self.envs else ():
            with storage.replacing(self.folder / name) as file:
                file.write(content)
        vars(self.args).update(self._saved_flags)
        if not self.settings.resume:
            self.save()

    def end_iteration(self, checkpoint_interval: int, show: bool) -> None:
        require(self.step > self.began, "an iteration took no step: call run.record(info) after each envs.step")
        remedy = "under --resume the script must do that again, before the run or in its loop"
        self.checkpoint.attributes.require_swaps(remedy)
        self._iterations += 1
        if self.due(checkpoint_interval):
            self.save()
        if show and self.opened and (time.monotonic() - self._shown > 0.1 or self.step >= self.total):
            self.opened.logger.progress(self.step)
            self._shown = time.monotonic()

    def _write(self, values: dict[str, Any]) -> None:
        if self.opened:
            self.opened.logger.scalars(self.step, values)

    def _flush(self) -> None:
        require(not self.checkpoint.nonfinite_weights() - self._unbounded, _DIVERGED)
        steps = self.all_steps()
        if self.opened:
            self.episodes.write(steps, self.opened.logger)
            self.episodes.require_few_cuts(self.width, last=self.step >= self.total)

    # What differs with several processes

    def join(self) -> None:
        pass

    def in_charge(self, context: AbstractContextManager[Any]) -> Any:
        return self.stack.enter_context(context)

    def is_stopping(self) -> bool:
        return bool(self.opened.stop_signal)

    def own_part(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved

    def all_steps(self) -> list[Taken]:
        return [self.episodes.take()]

    def store(self, saved: dict[str, Any], policy: dict[str, Any]) -> None:
        self.opened.save(self.step, saved, policy)
