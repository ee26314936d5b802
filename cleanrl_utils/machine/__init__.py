"""Machine set-up: cores, memory, the compiler and its cache, and the GL backend. A user's variables always win."""

import functools
import gc
import importlib
import os
import random
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.machine import allocator


def cores() -> int:
    """How many threads this process should keep busy: OMP_NUM_THREADS if set, else the cores that it may run on.

    torchrun's processes share those cores. It sets OMP_NUM_THREADS=1 for them by itself, so there 1 is no choice.
    """
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > (sharing > 1):
        return int(limit)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, allowed // sharing)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Around a rollout. After each parallel operation, torch's idle threads would spin on the simulator's cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def rank() -> int:
    """This process's number under torchrun."""
    return int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def set_up(settings: Settings) -> None:
    """What torch and JAX scripts both need: the GL backend, and seeds for the generators that envs may draw from."""
    allocator.keep_freed_blocks()
    choose_gl(settings.films, settings.render)
    random.seed(settings.seed + (rank() << 32))
    np.random.seed([settings.seed % 2**32, rank()] if rank() else settings.seed % 2**32)


def _job_memory(root: Path = Path("/")) -> Iterator[int]:
    """The limits that Slurm, ulimit or a container has set, in bytes."""
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        yield megabytes << 20
    if megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0)):
        yield megabytes << 20
    for name in ("RLIMIT_AS", "RLIMIT_DATA") if sys.platform == "linux" else ():
        if (limit := psutil.Process().rlimit(getattr(psutil, name))[0]) != psutil.RLIM_INFINITY:
            yield limit
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):  # cgroups 2 and 1
                with suppress(OSError, ValueError):
                    yield int((root / "sys/fs/cgroup" / name).read_text())


def require_memory(size: int, what: str, flags: str, gpu: int | None = None) -> None:
    """Refuse `size` bytes that the machine, the job or the GPU cannot hold, and name the `flags` to lower."""
    limits = [(limit, "this job") for limit in _job_memory()]
    total, place = min([(psutil.virtual_memory().total, "this machine"), *limits])
    if gpu is not None:
        import torch

        total, place = torch.cuda.get_device_properties(gpu).total_memory, "the GPU"
    require(size < total, f"{what} needs {size / 1e9:,.1f} GB and {place} has {total / 1e9:.1f}; lower {flags}")


@contextmanager
def without_collection() -> Iterator[None]:
    """Around importing or compiling, which make a million lasting objects that Python would keep searching."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def hiding(module: str) -> Iterator[None]:
    """Around the import of a library that would load `module` just because it is installed."""
    hide = module not in sys.modules
    if hide:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules[module]


def choose_gl(video: bool, window: bool) -> None:
    """Pick MuJoCo's GL backend, which it reads once, on import. Without rendering, no GL library is loaded."""
    if not video and not window:
        os.environ.setdefault("MUJOCO_GL", "disable")
    elif sys.platform == "linux":
        has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        require(has_display or not window, "--render needs a display; use --capture-video on a headless machine")
        os.environ.setdefault("MUJOCO_GL", "glfw" if window else "egl")
        with suppress(ImportError):  # Triton and Mesa each bring an LLVM, and Triton crashes if it is loaded second
            importlib.import_module("triton")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


@functools.cache
def can_compile() -> bool:
    """Whether torch.compile has the tools that it needs. If not, says so once."""
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if importlib.import_module("torch").__version__ < "2.11":  # as in Isaac Lab's environment
        print("Compiling needs torch 2.11 or later: running eagerly, which is slower.", file=sys.stderr)
    elif not shutil.which(compiler):
        print(f"No C++ compiler ({compiler}): running eagerly, which is slower.", file=sys.stderr)
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        print("No Python headers (python3-dev) to compile with: running eagerly, which is slower.", file=sys.stderr)
    else:
        return True
    return False


def cache_dir(name: str) -> Path:
    """Where compiled code and downloads are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cleanrl-fast", name)
