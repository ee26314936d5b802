"""JAX's set-up, and its trees as named arrays for a checkpoint. A user's variables always win."""

import os
import shutil
import sys
from contextlib import suppress
from typing import Any

import jax

from cleanrl_utils import machine


def configure(cuda: bool, **settings: Any) -> None:
    """Call this before JAX first computes anything. `settings` are further entries of `jax.config`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch, or another seed, may share the GPU
    os.environ.setdefault("PJRT_NPROC", str(machine.cores()))  # XLA's threads
    if not cuda:
        settings["jax_platforms"] = "cpu"
    with suppress(OSError):
        machine.cache_dir("jax").mkdir(parents=True, exist_ok=True)
        settings["jax_compilation_cache_dir"] = str(machine.cache_dir("jax"))
        settings["jax_compilation_cache_max_size"] = 4 << 30  # with a limit, JAX locks the cache while it writes
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def devices(cuda: bool, **settings: Any) -> list[Any]:
    """Configure JAX for a script that has no torch, and return the devices that it will use."""
    configure(cuda, **settings)
    found = jax.local_devices(backend=None if cuda else "cpu")
    if cuda and found[0].platform == "cpu" and shutil.which("nvidia-smi"):
        print("warning: JAX is on the CPU. If this machine has a GPU, install the jax-cuda extra.", file=sys.stderr)
    return found


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def to_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of a tree, by their dotted paths."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_arrays(like: Any, arrays: dict[str, Any]) -> Any:
    """The inverse of `to_arrays`, for a tree with the structure and shapes of `like`."""

    def leaf(path: Any, expected: Any) -> Any:
        if (array := arrays[_name(path)]).shape != expected.shape:
            raise ValueError(f"{_name(path)} has shape {array.shape}, not {expected.shape}")
        return jax.numpy.array(array)

    return jax.tree.map_with_path(leaf, like)
