"""From a vector env's `info` to the episodes in a run's log."""

import statistics
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

NONFINITE_REMEDY = "mend the env, or clip those values with a wrapper in make_env"
_KEYS = ("episode", "_episode", "final_info", "nonfinite", "overflows")


class Episode(NamedTuple):
    place: int  # of its last transition, among those that `info` covers
    score: float
    length: int
    numbers: dict[str, float]  # from its last `info`


def as_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array).ravel()


def episodes(info: dict[str, Any]) -> Iterator[Episode]:
    """Those that RecordEpisodeStatistics reports, whether it wraps the vector env or each env in it."""
    final = info.get("final_info", {})
    source = info if "_episode" in info else final
    if len(places := np.flatnonzero(as_numpy(source.get("_episode", False)))):
        scores = as_numpy(source["episode"]["r"])
        lengths = as_numpy(source["episode"]["l"])
        columns = {
            name: x for name, x in final.items() if f"_{name}" in final and np.ndim(x) == 1 and x.dtype != object
        }
        for i in places.tolist():
            numbers = {name: float(column[i]) for name, column in columns.items() if final[f"_{name}"][i]}
            yield Episode(i, float(scores[i]), int(lengths[i]), numbers)


class EpisodeLog:
    """Holds each step's `info` until it is time to log, so that a GPU is not made to wait, and keeps the counts."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, dict[str, Any]]] = []  # (transitions before the step, its info)
        self.scored = 0
        self.nonfinite = 0
        self.overflows: int | None = None
        self.successes: deque[float] = deque(maxlen=100)

    def add(self, before: int, info: dict[str, Any]) -> None:
        if kept := {key: info[key] for key in _KEYS if key in info}:
            self.waiting.append((before, kept))

    def take(self) -> tuple[list[tuple[int, Episode]], int]:
        """The waiting episodes with their steps, and how many others were cut for a non-finite value."""
        found = [(before + x.place + 1, x) for before, info in self.waiting for x in episodes(info)]
        cut = sum(int(as_numpy(info.get("nonfinite", 0)).sum()) for _, info in self.waiting)
        if self.waiting and "overflows" in self.waiting[-1][1]:
            overflows = int(as_numpy(self.waiting[-1][1]["overflows"]).sum())
            if overflows and not self.overflows:
                print("warning: Warp ran out of room for contacts; see charts/overflows.", file=sys.stderr)
            self.overflows = overflows
        self.waiting.clear()
        return found, cut

    def write(self, found: list[tuple[int, Episode]], cut: int, logger: Any) -> None:
        if cut and not self.nonfinite:
            what = "an env gave a NaN or infinite value. Such episodes are cut, counted, and not scored"
            print(f"warning: {what}; {NONFINITE_REMEDY}.", file=sys.stderr)
        self.nonfinite += cut
        self.scored += len(found)
        for step, episode in sorted(found, key=lambda pair: pair[0]):
            more = {f"info/{name}": number for name, number in episode.numbers.items()}
            if "is_success" in episode.numbers:
                self.successes.append(episode.numbers["is_success"])
                more["charts/success_rate"] = statistics.fmean(self.successes)
            logger.episode(step, episode.score, episode.length, more)

    def too_many_cuts(self, playing: int) -> bool:
        """Five or more, which are over one in twenty of the episodes that have begun."""
        return self.nonfinite >= 5 and 20 * self.nonfinite > self.scored + self.nonfinite + playing

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self.scored, "nonfinite": self.nonfinite, "successes": list(self.successes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scored = state["scored"]
        self.nonfinite = state["nonfinite"]
        self.successes.extend(state["successes"])
