"""glibc gives an update's temporaries back to the system, and takes a page fault on each page in the next update."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_USUAL_MMAP_MAX = 65_536


def _set(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(parameter, value)


def keep_freed_blocks() -> None:
    """Those of up to 32 MB, which is the most that the threshold can be."""
    _set(_TRIM_THRESHOLD, 1 << 30)
    _set(_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def keeping_large_blocks() -> Iterator[None]:
    """XLA takes all of a function's temporaries as one block. This works for threads that start after it is entered."""
    _set(_ARENA_MAX, 1)  # only the first arena can hold a large block
    _set(_MMAP_MAX, 0)
    try:
        yield
    finally:
        _set(_MMAP_MAX, _USUAL_MMAP_MAX)
