"""`SharedRun`: a run that counts iterations, and that torchrun may spread over several processes."""

import os
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cleanrl_utils import distributed, storage
from cleanrl_utils.compiling import trees
from cleanrl_utils.errors import require
from cleanrl_utils.evaluation import Scores
from cleanrl_utils.replay import Ring
from cleanrl_utils.storage import capturing, run_folder
from cleanrl_utils.training import Run, warm_start


class SharedRun(Run):
    """`total` and every interval count iterations, each of which is one step of every env in every process.

    `state["modules"]` is the same in all processes, and each has its own of the rest. Only the first has a folder.
    All must make the same calls, since most of them exchange something.
    """

    def __init__(self, *inputs: Any, **setup: Any) -> None:
        self.processes = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
        super().__init__(*inputs, **setup, processes=self.processes)
        self._own_width = self.width
        self.width *= self.processes
        self.total *= self.width
        self._timed_from: tuple[int, float] | None = None

    @property
    def iteration(self) -> int:
        """How many steps the envs have taken."""
        return self.step // self.width

    def record(self, info: dict[str, Any]) -> None:
        if self.counting:
            if info:
                self.episodes.add(self.step + distributed.rank() * self._own_width, info)
            self.step += self.width

    def due(self, interval: int, or_last: bool = False) -> bool:
        return super().due(interval * self.width, or_last)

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
        return Scores(returns, lengths, envs, numbers, sum(part.nonfinite for part in parts), scores.reported)

    def join(self) -> None:
        if self.settings.resume:
            count = run_folder.read_config(Path(self.settings.resume), "--resume").get("processes", 1)
            require(count == self.processes, f"--resume: this run needs torchrun --nproc-per-node {count}")
        self.stack.enter_context(distributed.joined(self.setup["device"]))
        distributed.copy_from_rank_zero(capturing.joined(self.state)["modules"])

    def in_charge(self, context: AbstractContextManager[Any]) -> Any:
        return self.stack.enter_context(distributed.on_rank_zero(context))

    def is_stopping(self) -> bool:
        return distributed.anyone(self.opened and self.opened.stop_signal)

    def own_part(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        parts = [checkpoint, *checkpoint.get("other_processes", [])]
        return parts[distributed.rank()] | {"modules": checkpoint["modules"]}

    def all_steps(self) -> list[Any]:
        return distributed.gather(self.episodes.take())

    def store(self, checkpoint: dict[str, Any], policy: dict[str, Any]) -> None:
        """The others' replay rows reach the first process piece by piece, as it writes them."""
        if self.opened:
            parts = distributed.gather(None)
            self.opened.save(self.step, checkpoint | {"other_processes": parts[1:]}, policy)
            return
        rings = {name: x for name, x in checkpoint.items() if isinstance(self.state.get(name), Ring)}
        distributed.gather(_on_host(checkpoint | {"modules": None} | trees.map_tensors(_awaited, rings)))
        for piece in trees.tensors(rings):
            torch.distributed.send(piece.cpu().contiguous(), 0)


def _awaited(piece: torch.Tensor) -> Any:
    return storage.Deferred(partial(_received, distributed.rank(), piece.shape, piece.dtype), is_tensor=True)


def _received(rank: int, shape: torch.Size, dtype: torch.dtype) -> np.ndarray:
    torch.distributed.recv(piece := torch.empty(shape, dtype=dtype), rank)
    return piece.numpy()


def _on_host(tree: Any) -> Any:
    """Copies, since pickling a view would send all of the storage behind it."""
    return trees.map_tensors(lambda x: x.to("cpu", copy=True), tree)


def take_weights(module: torch.nn.Module, name: str, algorithm: str, args: object, same: tuple[str, ...]) -> None:
    """Refuse a run in --init-from that differs in the `same` flags. Entering the `Run` is what takes its weights."""
    warm_start.Source(args, (algorithm,), same)
