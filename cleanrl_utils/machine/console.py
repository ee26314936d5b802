"""Printing that outlives its reader, and a line that shows a wait."""

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_READER_GONE = (errno.EPIPE, errno.EIO)  # a closed pipe, and a closed terminal


class _Forgiving:
    """A stream that turns to the null device when its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self._stream.fileno())


def survive_closed_output() -> None:
    """From now on, what is printed after `| head` has ended is dropped, and the program goes on."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and not isinstance(stream, _Forgiving):
            setattr(sys, name, _Forgiving(stream))


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """If this takes over a second, say so: with a running clock on a terminal, and in a log file once at each end."""
    began = time.monotonic()
    done = threading.Event()
    terminal = sys.stderr.isatty()

    def show() -> None:
        if done.wait(1):
            return
        if not terminal:
            print(f"Compiling {name}...", file=sys.stderr, flush=True)
        while terminal and not done.is_set():
            print(f"\rCompiling {name}: {time.monotonic() - began:.0f} s", end="", file=sys.stderr, flush=True)
            done.wait(1)
        done.wait()
        print("\r" * terminal + f"Compiling {name} took {time.monotonic() - began:.0f} s.", file=sys.stderr, flush=True)

    clock = threading.Thread(target=show, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
