"""From a vector env's `info` to the episodes in a run's log."""

import statistics
import sys
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.evaluation import NONFINITE_REMEDY, Episode, as_numpy, episodes

_KEYS = ("episode", "_episode", "final_info", "_final_obs", "nonfinite", "means")


class Taken(NamedTuple):
    """What one process's steps brought."""

    scored: list[tuple[int, Episode]]  # each with its last transition's number
    ended: int  # these and the rest
    cut: int  # for a NaN or infinite value


class EpisodeLog:
    """Holds each step's `info` until it is time to log, so that a GPU is not made to wait, and keeps the counts."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, dict[str, Any]]] = []  # (transitions before the step, its info)
        self.ended = 0
        self.nonfinite = 0
        self.means: dict[tuple[str, ...], list[np.ndarray]] = defaultdict(list)  # since they were last logged
        self.successes: deque[float] = deque(maxlen=100)

    def add(self, before: int, info: dict[str, Any]) -> None:
        if kept := {key: info[key] for key in _KEYS if key in info}:
            self.waiting.append((before, kept))

    def total(self, mask: str) -> int:
        return sum(int(as_numpy(info[mask]).sum()) for _, info in self.waiting if mask in info)

    def take(self) -> Taken:
        scored = [(before + x.place + 1, x) for before, info in self.waiting for x in episodes(info)]
        taken = Taken(scored, self.total("_final_obs"), self.total("nonfinite"))
        for _, info in self.waiting:
            for names, values in info.get("means", {}).items():
                if names:
                    self.means[names].append(as_numpy(values))
        self.waiting.clear()
        return taken

    def task_means(self) -> dict[str, float]:
        """The mean per step of each of the task's own metrics, such as its reward terms, since the last call."""
        means: dict[str, float] = {}
        for names, steps in self.means.items():
            values = np.concatenate(steps).reshape(-1, len(names)).mean(0)
            means |= {f"task/{name}": float(value) for name, value in zip(names, values, strict=True)}
        self.means.clear()
        return means

    def write(self, parts: list[Taken], logger: Any) -> None:
        cut = sum(part.cut for part in parts)
        if cut and not self.nonfinite:
            what = "an env gave a NaN or infinite value. Such episodes are cut, counted, and not scored"
            print(f"warning: {what}; {NONFINITE_REMEDY}.", file=sys.stderr)
        self.nonfinite += cut
        self.ended += sum(part.ended for part in parts)
        for step, episode in sorted((x for part in parts for x in part.scored), key=lambda pair: pair[0]):
            more = {f"info/{name}": number for name, number in episode.numbers.items()}
            if "is_success" in episode.numbers:
                self.successes.append(episode.numbers["is_success"])
                more["charts/success_rate"] = statistics.fmean(self.successes)
            logger.episode(step, episode.score, episode.length, more)

    def require_few_cuts(self, playing: int, last: bool) -> None:
        """Too many is over one in twenty of the episodes begun, once there are five, or if the run had no others."""
        enough = self.nonfinite >= 5 or (last and self.nonfinite == self.ended)
        others = self.ended - self.nonfinite
        what = f"{self.nonfinite} episodes were cut for a NaN or infinite value, and {others} were not"
        require(not enough or 20 * self.nonfinite <= self.ended + playing, f"{what}; {NONFINITE_REMEDY}")

    def state_dict(self) -> dict[str, Any]:
        return {"ended": self.ended, "nonfinite": self.nonfinite, "successes": list(self.successes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ended = state["ended"]
        self.nonfinite = state["nonfinite"]
        self.successes.extend(state["successes"])
