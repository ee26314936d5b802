"""`SharedRun`: a run that counts iterations, as FastTD3 does, and that torchrun may spread over several processes."""

import os
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cleanrl_utils import _state, cli, distributed, run_folder, trees
from cleanrl_utils.errors import require
from cleanrl_utils.evaluation import Scores
from cleanrl_utils.training import Run


class SharedRun(Run):
    """`total` and every interval count iterations, each of which is one step of every env in every process.

    `state["modules"]` is the same in all processes, and each has its own of the rest. Only the first has a folder.
    All must make the same calls, since most of them exchange something.
    """

    def __init__(self, *inputs: Any, **setup: Any) -> None:
        super().__init__(*inputs, **setup, processes=self._processes())
        self._own_width = self._width
        self._width *= self._processes()
        self.total *= self._width
        self._timed_from: tuple[int, float] | None = None

    @property
    def iteration(self) -> int:
        """How many steps the envs have taken."""
        return self.step // self._width

    def record(self, info: dict[str, Any]) -> None:
        if self._counting:
            if info:
                self._episodes.add(self.step + distributed.rank() * self._own_width, info)
            self.step += self._width

    def due(self, interval: int, or_last: bool = False) -> bool:
        return super().due(interval * self._width, or_last)

    def rate_since(self, iteration: int) -> dict[str, float]:
        """Call it in every iteration. Once `iteration` is past, it gives `speed`: iterations per second since then."""
        if self._timed_from:
            return {"speed": (self.iteration - self._timed_from[0]) / (time.monotonic() - self._timed_from[1])}
        if self.iteration > iteration:
            self._timed_from = self.iteration, time.monotonic()
        return {}

    def pooled(self, scores: Scores) -> Scores:
        """The episodes of all processes, on the first."""
        parts = distributed.gather(scores) or [scores]
        names = set.intersection(*(set(part.numbers) for part in parts))
        numbers = {name: np.concatenate([part.numbers[name] for part in parts]) for name in names}
        returns, lengths, envs = (np.concatenate([part[i] for part in parts]) for i in range(3))
        return Scores(returns, lengths, envs, numbers, sum(part.nonfinite for part in parts))

    def _processes(self) -> int:
        return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1

    def _join(self) -> None:
        if self.args.resume:
            count = run_folder.read_config(Path(self.args.resume), "--resume").get("processes", 1)
            require(count == self._processes(), f"--resume: this run needs torchrun --nproc-per-node {count}")
        self._stack.enter_context(distributed.joined(self._setup["device"]))
        distributed.copy_from_rank_zero(_state.joined(self.state)["modules"])

    def _in_charge(self, context: AbstractContextManager[Any]) -> Any:
        return self._stack.enter_context(distributed.on_rank_zero(context))

    def _stopping(self) -> bool:
        return distributed.anyone(self._open and self._open.stop_signal)

    def _after_env_failure(self, error: Exception) -> None:
        if self._processes() == 1:  # the others would not join in saving
            super()._after_env_failure(error)

    def _own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        parts = [checkpoint, *checkpoint.get("other_processes", [])]
        return parts[distributed.rank()] | {"modules": checkpoint["modules"]}

    def _all_steps(self) -> list[Any]:
        return distributed.gather(self._episodes.take())

    def _store(self, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        parts = distributed.gather(_on_host(checkpoint | {"modules": None}) if distributed.rank() else None)
        if self._open:
            self._open.save(self.step, checkpoint | {"other_processes": parts[1:]}, policy)


def _on_host(tree: Any) -> Any:
    """Copies, since pickling a view would send all of the storage behind it."""
    return trees.map_tensors(lambda x: x.to("cpu", copy=True), tree)


def take_weights(module: torch.nn.Module, name: str, algorithm: str, args: Any, same: tuple[str, ...]) -> None:
    """Fill `module` from the one that --checkpoint-path's run calls `name`. The `same` flags must agree with it."""
    folder = args.checkpoint_path
    config = run_folder.read_config(Path(folder), "--checkpoint-path")
    require(config["algorithm"] == algorithm, f"--checkpoint-path {folder} was written by {config['script']}")
    for flag in same:
        theirs = config["args"][flag]
        require(theirs == getattr(args, flag), f"--checkpoint-path needs {cli.flag(flag)} {theirs}")
    with run_folder.restoring(folder, "checkpoint") as saved:
        own = {key: x for key, x in saved["modules"].items() if key.startswith(f"{name}.")}
        _state.restore(module, {key.removeprefix(f"{name}."): x for key, x in own.items()})
