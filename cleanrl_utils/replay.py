"""The storage under a rollout, and under a replay buffer, whose size is checked before it is allocated."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from cleanrl_utils import machine


class Ring:
    """Named float32 columns of `size` rows, and boolean ones for `flags`. On a torch `device` they are tensors."""

    IN_STATE_DICT = ("written", "refill", "columns")  # a subclass's further attributes are saved beside those
    largest_saved = 2e9  # bytes; a larger buffer is saved only with --save-replay

    def __init__(
        self, size: int, shapes: dict[str, tuple[int, ...]], device: Any = None, flags: tuple[str, ...] = ()
    ) -> None:
        self.size = size
        self.device = device
        self.written = 0  # rows so far, including those that have been overwritten
        self.refill = 0  # how many rows it held in a checkpoint that left them out
        self.bytes = size * sum(math.prod(shape) * (1 if name in flags else 4) for name, shape in shapes.items())
        machine.require_memory(self.bytes, "the replay buffer", "--buffer-size", device and device.index)
        self.columns: dict[str, Any] = {}
        for name, shape in shapes.items():
            if device is None:
                self.columns[name] = np.empty((size, *shape), bool if name in flags else np.float32)
            else:
                import torch

                dtype = torch.bool if name in flags else torch.float32
                self.columns[name] = torch.empty(size, *shape, dtype=dtype, device=device)

    def __len__(self) -> int:
        return min(self.written, self.size)

    def add(self, **row: Any) -> None:
        """Write one row, over the oldest once the ring is full."""
        for name, column in self.columns.items():
            column[self.written % self.size] = row[name]
        self.written += 1

    def state_dict(self, rows: bool = True) -> dict[str, Any]:
        """The filled rows come in pieces, so that restoring them does not hold the buffer twice."""
        if not rows:
            return {"written": 0, "refill": max(self.refill, len(self)), "pieces": {}}
        ends = np.linspace(0, len(self), 17).astype(int).tolist()
        pieces = {name: [x[ends[i] : ends[i + 1]] for i in range(16)] for name, x in self.columns.items()}
        return {"written": self.written, "refill": self.refill, "pieces": pieces}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        self.refill = state.get("refill", 0)
        for name, column in self.columns.items() if self.written else ():
            end = len(self)
            while pieces := state["pieces"][name]:
                piece = pieces.pop()
                column[end - len(piece) : end] = piece if isinstance(column, np.ndarray) else _tensor(piece)
                end -= len(piece)


def stacked(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each named list of a rollout's steps as one array or tensor, [step, ...]."""
    return {name: _stack(steps) for name, steps in columns.items()}


def _stack(steps: list[Any]) -> Any:
    return sys.modules["torch"].stack(steps) if hasattr(steps[0], "detach") else np.array(steps)


def _tensor(array: Any) -> Any:
    import torch

    return torch.as_tensor(array)
