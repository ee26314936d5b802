"""Machine set-up: cores, memory, the compiler and its cache, and the GL backend. A user's variables always win."""

import functools
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from cleanrl_utils.errors import require

F = TypeVar("F", bound=Callable[..., Any])


def cores() -> int:
    """How many threads this process should keep busy: OMP_NUM_THREADS if set, else the cores that it may run on."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > 0:
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_memory(size: int, what: str, flags: str) -> None:
    total = psutil.virtual_memory().total
    require(size < total, f"{what} needs {size / 1e9:,.1f} GB and this machine has {total / 1e9:.1f}; lower {flags}")


def choose_gl(video: bool, window: bool) -> None:
    """Pick MuJoCo's GL backend, which it reads once, on import. Without rendering, no GL library is loaded."""
    if not video and not window:
        os.environ.setdefault("MUJOCO_GL", "disable")
    elif sys.platform == "linux":
        has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        require(has_display or not window, "--render needs a display; use --capture-video on a headless machine")
        os.environ.setdefault("MUJOCO_GL", "glfw" if window else "egl")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


@functools.cache
def can_compile() -> bool:
    """Whether torch.compile has the tools that it needs. If not, says so once."""
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if not shutil.which(compiler):
        print(f"No C++ compiler ({compiler}): running eagerly, which is slower.", file=sys.stderr)
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        print("No Python headers (python3-dev) to compile with: running eagerly, which is slower.", file=sys.stderr)
    else:
        return True
    return False


def compile_torch(function: F, cuda: bool) -> F:
    """Compile `function`, with any `torch.autograd.grad` in it, as one graph that is kept on disk between runs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cleanrl-fast", "torch")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    except OSError:
        pass  # a read-only home: torch falls back on the temporary folder
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each worker process would hold its own torch

    import torch._dynamo

    torch._dynamo.config.trace_autograd_ops = True
    return cast(F, torch.compile(function, dynamic=False, mode="reduce-overhead" if cuda else None))
