"""Bringing a new pool to where an earlier one stood, since EnvPool can neither save its state nor take a new seed.

An env draws its random numbers when it is reset. So the same number of resets, and then the actions of the unfinished
episode, repeat it. A task that also draws at each step needs all of its actions since the pool was made.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_MANY_RESETS = 2000


class Tape:
    """What a pool has been asked since its first reset, as far back as that matters."""

    def __init__(self, count: int) -> None:
        self.resets = np.ones(count, np.int64)
        self.opening = np.ones(count, np.int64)  # how many resets each env had had when its kept steps began
        self.began = np.zeros(count, np.int64)  # the step at which they did
        self.steps = 0
        self.first = 0  # the oldest step that is kept
        self.actions = bytearray()
        self.last = np.zeros(count)  # the latest actions, for their shape and type
        self.later_resets: list[tuple[int, int]] = []  # (step, env), among that env's kept steps

    def step(self, actions: np.ndarray) -> None:
        self.actions += actions.tobytes()
        self.last = actions
        self.steps += 1

    def reset(self, ids: np.ndarray, afresh: Any = True) -> None:
        """`afresh`, for all or for each, says that nothing of the earlier steps carries over."""
        self.resets[ids] += 1
        afresh = np.broadcast_to(afresh, len(ids))
        self.later_resets += [(self.steps, int(i)) for i in ids[~afresh]]
        if len(fresh := ids[afresh]):
            self.opening[fresh] = self.resets[fresh]
            self.began[fresh] = self.steps
            oldest = int(self.began.min())
            del self.actions[: (oldest - self.first) * self.last.nbytes]
            self.first = oldest
            self.later_resets = [(step, i) for step, i in self.later_resets if step > self.began[i]]

    def state_dict(self) -> dict[str, Any]:
        actions = np.frombuffer(bytes(self.actions), self.last.dtype).reshape(-1, *self.last.shape)
        later_resets = np.array(self.later_resets, np.int64).reshape(-1, 2) - [self.first, 0]
        counts = {"resets": self.resets, "opening": self.opening, "began": self.began - self.first}
        return {"actions": actions, "later_resets": later_resets, **counts}

    def play(
        self,
        saved: dict[str, Any],
        reset: Callable[[np.ndarray], None],
        step: Callable[[np.ndarray, np.ndarray], None],
        later_reset: Callable[[np.ndarray], None],
    ) -> None:
        """Repeat a saved tape on a pool that has had only its first reset. `step` takes actions and their envs."""
        self.resets, self.opening, self.began = (np.array(saved[name]) for name in ("resets", "opening", "began"))
        self.later_resets = [(at, i) for at, i in saved["later_resets"].tolist()]
        if self.opening.sum() > _MANY_RESETS:
            print(f"Repeating {self.opening.sum():,} resets, to go on exactly.", file=sys.stderr, flush=True)
        for done in range(1, self.opening.max()):
            reset(np.flatnonzero(self.opening > done).astype(np.int32))
        due: dict[int, list[int]] = {}
        for at, i in self.later_resets:
            due.setdefault(at, []).append(i)
        for actions in saved["actions"]:
            ids = np.flatnonzero(self.began <= self.steps).astype(np.int32)
            step(actions[ids], ids)
            self.step(actions)
            if self.steps in due:
                later_reset(np.array(due[self.steps], np.int32))
