"""`Run`: a script's hold on its run folder while it trains. The loop, and all that happens in it, is the script's."""

import copy
import json
import math
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from cleanrl_utils import (
    _attributes,
    _episode_log,
    _format_1,
    _overlap,
    _spaces,
    _state,
    cli,
    evaluation,
    machine,
    replay,
    run_folder,
)
from cleanrl_utils._attributes import Attributes
from cleanrl_utils._variables import Variables, script_frame
from cleanrl_utils.envs import statistics_check
from cleanrl_utils.errors import EnvError, UserError, require
from cleanrl_utils.evaluation import Scores
from cleanrl_utils.warm_start import STOCK, Source, WarmStart

_DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower learning rate"


class _Stopped(Exception):
    """Leaves the script's loop, once a run that was told to stop has been saved."""


class Run:
    """Entering it restores `state` under --resume, and switches `@compiled` on. Leaving it closes the envs.

    A checkpoint holds all that can be reached from `state`, the global generators, and any flag that the loop changes.
    `policy` is what --evaluate loads, or a function that returns it. If the script assigns a new object to a variable
    that held one of these, the new one is saved. The run ends after `total` transitions. `setup` is printed and
    recorded. Under --init-from, entering it fills `state` from that run as `warm_start` says; under --upload-model,
    leaving it uploads a finished one.
    """

    def __init__(
        self,
        args: Any,
        algorithm: str,
        script: str,
        state: dict[str, Any],
        policy: Any,
        total: int,
        warm_start: WarmStart = STOCK,
        **setup: Any,
    ) -> None:
        self.args = args
        self.total = total
        self.step = 0  # transitions so far
        self.folder: Any = None  # the Path, from the first iteration on
        self._script = algorithm, script
        self._variables = Variables(script_frame(script), state, policy)
        self._warm_start = warm_start
        self._attributes = Attributes(lambda: self.state, lambda: _state.joined(self.state), ignored=(args, self))
        self._of_policy = evaluation.attributes(lambda: self._variables.policy, ignored=(args, self))
        self._has_lost = False  # whether the state has gained an object that --resume could not rebuild
        self._setup = setup
        self._device = setup["device"] if hasattr(setup.get("device"), "type") else None  # torch's
        self._envs: Any = next((x for x in state.values() if isinstance(x, VectorEnv)), None)
        if self._envs:
            setup["spaces"] = _spaces.of_envs(self._envs)
        self._width = self._envs.num_envs if self._envs else args.num_envs  # transitions in a step of the envs
        self._episodes = _episode_log.EpisodeLog()
        self._own = {"generators": _state.Generators(self._device), "episodes": self._episodes}
        self._first_flags = dict(vars(args))
        self._saved_flags: dict[str, Any] = {}
        self._began = 0  # the step at which this iteration began
        self._counting = True
        self._shown = math.inf  # when the progress bar last moved; it appears with the first metrics
        self._scores: Scores | None = None
        self._stack = ExitStack()
        self._started = False
        self._simulator_thread: Any = None
        self._open: Any = None  # the folder's own `Run`, in the process that has the folder

    # What a script calls

    @property
    def state(self) -> dict[str, Any]:
        return self._variables.state

    def iterations(self, checkpoint_interval: int) -> Iterator[float]:
        """Yield the share of the run that is done, until all is. Saves when due, and saves and exits on a signal."""
        self._start()
        while self.step < self.total and not self._stopping():
            self._began = self.step
            yield self.step / self.total
            self._end_iteration(checkpoint_interval)
        self.save()
        if self.step < self.total:
            raise _Stopped

    def record(self, info: dict[str, Any]) -> None:
        """Count a step of the envs, or the steps whose `info` has been stacked, and log the episodes that ended."""
        if self._counting:
            if info:
                self._episodes.add(self.step, info)
            self.step += math.prod(info["_episode"].shape) if "_episode" in info else self._width

    @contextmanager
    def stepping(self, actions: Any, store: Callable[..., None]) -> Iterator[None]:
        """Step the envs, `record` that, and call `store(obs, rewards, terminated, truncated, info)`.

        All this comes before the block. With --overlap the step runs beside the block and is stored after it, so the
        updates lag by exactly one step, on any machine.
        """
        late = getattr(self.args, "overlap", False)
        with _overlap.beside(self._simulator_thread, self._envs.step, actions) as result:
            if late:
                yield
            outcome = result()
        self.record(outcome[-1])
        store(*outcome)
        if not late:
            yield

    def due(self, interval: int, or_last: bool = False) -> bool:
        """Whether this iteration has passed a multiple of `interval`. The last one is due only if `or_last`."""
        if self.step >= self.total:
            return or_last
        return interval > 0 and self.step // interval > self._began // interval

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Log numbers or scalar tensors, with the speed. Stops the run if a loss or a weight is no longer finite."""
        values = {tag: float(value) for tag, value in metrics.items()}
        require(all(math.isfinite(x) for tag, x in values.items() if tag.endswith("loss")), _DIVERGED)
        self._flush()
        values["charts/nonfinite_resets"] = self._episodes.nonfinite
        if self._episodes.overflows is not None:
            values["charts/overflows"] = self._episodes.overflows
        self._write(values | {"charts/SPS": self.speed()})
        self._shown = min(self._shown, 0)

    def speed(self) -> int:
        """Transitions per second, over the whole run."""
        return int(self.step / self._open.logger.seconds()) if self._open else 0

    def videos(self, wanted: bool) -> list[Path]:
        """Where an evaluation at this step films to."""
        return [self.folder / "videos" / f"step-{self.step}.mp4"] if wanted and self._open else []

    def log_evaluation(self, scores: Scores, more: Mapping[str, Any] | None = None) -> None:
        self._flush()
        self._scores = scores
        extras = {f"eval/{name}": value for name, value in scores.extras().items()}
        self._write({"eval/episodic_return": scores.returns.mean(), **extras, **(more or {})})

    def refilling(self, buffer: replay.Ring) -> Iterator[None]:
        """Yield until a buffer that the checkpoint left out is as full as it was. These steps are not counted."""
        if len(buffer) < buffer.refill:
            self._start()
            unsaved = "The replay buffer was not saved (see --save-replay)"
            print(f"{unsaved}: refilling it with {buffer.refill} uncounted steps.")
            self._counting = False
            while len(buffer) < min(buffer.refill, buffer.size) and not self._stopping():
                yield
            self._counting = True

    def save(self) -> None:
        if self._open:
            self._open._saving = self.args.save_model  # if this fails after a signal, the run must not look saved
        self._flush()
        if self.args.save_model:
            self._variables.follow_policy()
            flags = {name: x for name, x in vars(self.args).items() if x != self._first_flags.get(name)}
            attributes = self._attributes.state_dict()
            if attributes["lost"] and not self._has_lost:
                self._has_lost = True
                what = _attributes.unbuildable(attributes["lost"][0])
                print(f"{what}. To --resume, the script must make it before the run starts.", file=sys.stderr)
            checkpoint = {name: self._capture(value) for name, value in _state.joined(self.state).items()}
            checkpoint["run"] = _state.capture(self._own) | {"flags": flags, "attributes": attributes}
            policy = self._variables.policy
            weights = policy.state_dict() if hasattr(policy, "state_dict") else policy()
            self._store(checkpoint, {"state": weights, "attributes": self._of_policy.state_dict()})

    def finish(self) -> None:
        """Write and print the result, with the last evaluation."""
        if self._open:
            log = self._episodes
            more: dict[str, float] = {"nonfinite_resets": log.nonfinite} if log.nonfinite else {}
            if log.successes:
                more["train_success_rate"] = statistics.fmean(log.successes)
            if self._scores:
                more |= {f"eval_{name}": value for name, value in self._scores.extras().items()}
            score = float(self._scores.returns.mean()) if self._scores else None
            print(json.dumps(self._open.finish(self.step, score, **more)))

    # Opening and closing

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            if self._envs:
                self._stack.callback(self._envs.close)
                same_step = self._envs.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
                require(same_step, "the vector env must be made with autoreset_mode=AutoresetMode.SAME_STEP")
                statistics_check.refuse_gymnasiums(self._envs)
            self._require_savable()
            self._begin_from_another()
            self._unbounded = self._nonfinite_weights()  # such as the bounds of an action that has none
            if getattr(self.args, "upload_model", False):
                from cleanrl_utils import hub

                hub._repository(vars(self.args), self.args.hf_entity, self.args.hf_private)
            self._join()
            if self.args.resume:
                self._folder = self._in_charge(run_folder._locked(self.args, self._script[1], self.total))
                self._restore()
            self._compiled = self.args.compile and (self._device is None or machine.can_compile())
            if self._compiled and self._device is not None:
                from cleanrl_utils import compiling

                mode = getattr(self.args, "compile_mode", "reduce-overhead")
                bf16 = getattr(self.args, "bf16", False)
                self._stack.enter_context(
                    compiling.switched_on(
                        mode if self._device.type == "cuda" else None,
                        bf16,
                        lambda: self._open and self._open.stop_signal,
                    )
                )
            if getattr(self.args, "overlap", False) and _overlap.is_possible(self._envs, self._device):
                self._simulator_thread = self._stack.enter_context(_overlap.second_thread())
            stack = self._stack.pop_all()
        self._stack = stack
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if (
            self._open
            and isinstance(error, Exception)
            and self._envs
            and getattr(self._envs.unwrapped, "failed", False)
        ):
            self._stack.callback(self._after_env_failure, error)  # it runs first, while the folder is still open
        handled = bool(self._stack.__exit__(kind, error, traceback)) or kind is _Stopped
        if self._open and getattr(self.args, "upload_model", False) and (self.folder / "result.json").exists():
            from cleanrl_utils import hub

            hub._upload_trained(self.folder, self.args)
        return handled

    def _require_savable(self) -> None:
        require("run" not in self.state, "the state's name 'run' is taken; choose another")
        for name, value in self.state.items():
            require(_state.is_mutable(value), f"the state's {name!r} cannot be restored in place: keep it in a dict")
        for what in self._attributes.unsavable() if self.args.save_model else ():
            remedy = "keep its state in numbers or arrays, or give its holder state_dict and load_state_dict"
            raise UserError(f"the state's {what} cannot be saved; {remedy}")

    def _begin_from_another(self) -> None:
        flag = "init_from" if hasattr(self.args, "init_from") else "checkpoint_path"  # FastTD3's name for it
        if (folder := getattr(self.args, flag, None)) and not self.args.resume:
            source = Source(folder, cli.flag(flag), self._script[0], self.args)
            if "spaces" in self._setup:
                _spaces.require_fit(folder, self._setup["spaces"], cli.flag(flag))
            source.fill(self.state, self._attributes, self._warm_start)
            frame = self._variables.frame
            source.require_same_policy(self._of_policy, frame.f_globals.get("load_policy") if frame else None)

    def _after_env_failure(self, error: Exception) -> None:
        """The learner is sound, so save it. An env that was unusable from its first step leaves no folder."""
        if isinstance(error, EnvError) and not self.step and not self.args.resume:
            shutil.rmtree(self.folder)
        elif not self._nonfinite_weights() - self._unbounded:
            self._episodes.waiting.clear()
            self.step = self._began
            self.save()

    def _restore(self) -> None:
        saved = run_folder._read(Path(self.args.resume), "checkpoint", exact=True)
        self.step = self._began = saved["step"]
        with run_folder._fitting(self.args.resume, "checkpoint"):
            checkpoint = self._own_part(_format_1.upgraded(saved, self.args))
            own = checkpoint["run"]
            if "attributes" in own:
                self._attributes.load_state_dict(own.pop("attributes"))
            for name, value in _state.joined(self.state).items():
                if name in checkpoint:
                    require(_state.restore(value, checkpoint[name]) is value, f"the state's {name!r} has another shape")
                elif _state.capture(value) is not None:
                    print(f"The checkpoint has no {name!r}, so that starts afresh.")
            for name, weight in self._weights().items():
                restored = _state.same(weight, checkpoint["modules"].get(name, weight))
                require(restored, f"{name} shares its memory with another weight, which it did not when it was saved")
            self._saved_flags = own.pop("flags")
            _state.restore(self._own, own)  # last, since replaying episodes may draw random numbers

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        setup = self._setup | {"device": str(self._setup["device"]), "compiled": self._compiled}
        if hasattr(self.args, "bf16") and str(setup["device"]).lower().startswith(("cpu", "tfrt_cpu")):
            setup["precision"] = "bf16" if self.args.bf16 else "fp32"
        if getattr(self.args, "overlap", False):
            setup["simulator_thread"] = self._simulator_thread is not None
        if self._envs:
            setup["spaces"] = _spaces.of_envs(self._envs)  # only a reset shows whether there are masks
            setup |= self._envs.metadata.get("setup", {"backend": type(self._envs.unwrapped).__name__})
        for buffer in self.state.values():
            if isinstance(buffer, replay.Ring):
                setup["replay_gb"] = float(f"{buffer.bytes / 1e9:.3g}")
        setup["format_version"] = run_folder.FORMAT_VERSION
        if not self.args.resume:
            self._folder = self._in_charge(run_folder._locked(self.args, self._script[1], self.total))
        vars(first_args := copy.copy(self.args)).update(self._first_flags)
        self._open = self._in_charge(run_folder._opened(self._folder, first_args, *self._script, self.total, setup))
        self.folder = self._folder
        vars(self.args).update(self._saved_flags)
        if not self.args.resume:
            self.save()

    # Each iteration

    def _end_iteration(self, checkpoint_interval: int, show: bool = True) -> None:
        require(self.step > self._began, "an iteration took no step: call run.record(info) after each envs.step")
        self._attributes.require_swaps("under --resume the script must do that again, before the run or in its loop")
        if self.due(checkpoint_interval):
            self.save()
        if show and self._open and (time.monotonic() - self._shown > 0.1 or self.step >= self.total):
            self._open.logger.progress(self.step)
            self._shown = time.monotonic()

    def _write(self, values: dict[str, Any]) -> None:
        if self._open:
            self._open.logger.scalars(self.step, values)

    def _weights(self) -> dict[str, Any]:
        captured = _state.capture(_state.joined(self.state).get("modules", {}))
        return {name: x for name, x in captured.items() if _state.is_array(x)}

    def _nonfinite_weights(self) -> set[str]:
        weights = self._weights()
        finite = {name: x.isfinite() if hasattr(x, "cpu") else np.isfinite(x) for name, x in weights.items()}
        return {name for name, x in finite.items() if not x.all()}

    def _flush(self) -> None:
        self._variables.follow()
        require(not self._nonfinite_weights() - self._unbounded, _DIVERGED)
        steps = self._all_steps()
        if self._open:
            self._episodes.write(steps, self._open.logger)
            self._episodes.require_few_cuts(self._width, last=self.step >= self.total)

    def _capture(self, value: Any) -> Any:
        if isinstance(value, replay.Ring):
            small = value.bytes * self._processes() <= value.largest_saved
            return value.state_dict(rows=small or self.args.save_replay)
        return _state.capture(value)

    # What differs with several processes

    def _processes(self) -> int:
        return 1

    def _join(self) -> None:
        pass

    def _in_charge(self, context: AbstractContextManager[Any]) -> Any:
        return self._stack.enter_context(context)

    def _stopping(self) -> bool:
        return bool(self._open.stop_signal)

    def _own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return checkpoint

    def _all_steps(self) -> list[_episode_log.Taken]:
        return [self._episodes.take()]

    def _store(self, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        self._open.save(self.step, checkpoint, policy)
