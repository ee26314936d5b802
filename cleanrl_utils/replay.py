"""The storage under a rollout, and under a replay buffer, whose size is checked before it is allocated."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from cleanrl_utils import machine

_PIECE_BYTES = 2**24


class Ring:
    """Named float32 columns of `size` rows, and boolean ones for `flags`. On a torch `device` they are tensors."""

    IN_STATE_DICT = ("written", "refill", "columns")  # a subclass's further attributes are saved beside those
    largest_saved = 2e9  # bytes; a fuller buffer is saved only on stopping and at the end, or with --save-replay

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

    @property
    def filled_bytes(self) -> int:
        return self.bytes * len(self) // self.size

    def add(self, **row: Any) -> None:
        """Write one row, over the oldest once the ring is full."""
        for name, column in self.columns.items():
            column[self.written % self.size] = row[name]
        self.written += 1

    def state_dict(self, rows: bool = True) -> dict[str, Any]:
        """The filled rows come in pieces, so that saving or restoring them does not hold the buffer twice."""
        if not rows:
            return {"written": 0, "refill": max(self.refill, len(self)), "pieces": {}}
        pieces = {}
        for name, column in self.columns.items():
            stride = max(1, _PIECE_BYTES // max(1, column[:1].nbytes))
            pieces[name] = [column[i : min(i + stride, len(self))] for i in range(0, max(1, len(self)), stride)]
        return {"written": self.written, "refill": self.refill, "pieces": pieces}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        self.refill = state.get("refill", 0)
        if not self.written:
            return
        for name, column in self.columns.items():
            saved = 0
            for piece in state["pieces"][name]:
                rows = piece if hasattr(piece, "detach") else np.asarray(piece)
                place = column[saved : saved + len(rows)]
                place[:] = rows[: len(place)] if isinstance(column, np.ndarray) else _tensor(rows[: len(place)])
                saved += len(rows)
        if saved != len(self):  # it had wrapped, and now has another size: only the saved rows may be drawn
            self.written = min(saved, self.size)


def stacked(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each named list of a rollout's steps as one array or tensor, [step, ...]."""
    return {name: _stack(steps) for name, steps in columns.items()}


def _stack(steps: list[Any]) -> Any:
    return sys.modules["torch"].stack(steps) if hasattr(steps[0], "detach") else np.array(steps)


def _tensor(array: Any) -> Any:
    import torch

    return torch.as_tensor(array)
