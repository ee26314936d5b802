"""How long this process has spent compiling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_spans: list[tuple[float, float]] = []  # apart from each other, and in order
_total = 0.0


def add(start: float, end: float) -> None:
    """Count a span that has just ended, by `time.time()`. Those inside it are not counted twice."""
    global _total
    while _spans and _spans[-1][1] > start:
        first, last = _spans.pop()
        _total -= last - first
        start, end = min(start, first), max(end, last)
    _spans.append((start, end))
    _total += end - start


@contextmanager
def running() -> Iterator[None]:
    start = time.time()
    try:
        yield
    finally:
        add(start, time.time())


def seconds() -> float:
    return _total
