"""Following a script's own run: it compiles first, and is timed from the moment that it has the card to itself."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from cleanrl_utils.training import Run


class Enough(Exception):
    """Ends the run, without saving it."""


def now() -> float:
    """The time, once torch's queued work is done. A JAX script waits for each iteration by itself."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()


def seconds_per_call(work: Callable[[], object], seconds: float) -> float:
    """`work` is called for that long, after a tenth of it that is not timed."""
    for length in (seconds / 10, seconds):
        began, calls = now(), 0
        while not calls or time.monotonic() - began < length:
            work()
            calls += 1
    return (now() - began) / calls


@contextmanager
def following(warm_steps: int, take_turn: Callable[[], Any], on_iteration: Callable[[Run], None]) -> Iterator[None]:
    """Once a run has taken `warm_steps` and a further iteration, call `take_turn`; then `on_iteration` after each.

    All that the script does at intervals falls due in that further iteration, so evaluation has been compiled too.
    """
    due, end_iteration = Run.due, Run.end_iteration
    first_step: list[int] = []
    has_turn = False

    def is_last_to_warm(run: Run) -> bool:
        first_step[:] = first_step or [run.began]
        return not has_turn and run.began - first_step[0] >= warm_steps

    def due_early(run: Run, interval: int, or_last: bool = False) -> bool:
        return (interval > 0 and is_last_to_warm(run)) or due(run, interval, or_last)

    def end(run: Run, *inputs: Any, **keywords: Any) -> None:
        nonlocal has_turn
        end_iteration(run, *inputs, **keywords)
        if is_last_to_warm(run):
            take_turn()
            has_turn = True
        if has_turn:
            on_iteration(run)

    with mock.patch.multiple(Run, due=due_early, end_iteration=end), suppress(Enough):
        yield
