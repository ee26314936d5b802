"""JAX's set-up, and its trees as named arrays for a checkpoint. A user's variables always win."""

import copy
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from cleanrl_utils import machine
from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.flags import Settings
from cleanrl_utils.jax_setup.watch import Watch
from cleanrl_utils.machine import compile_clock, console, processor


def _count_compiling(event: str, start_time: float, end_time: float, **details: str | int) -> None:
    if event.startswith("/jax/core/compile/"):
        compile_clock.add(start_time, end_time)


jax.monitoring.register_event_time_span_listener(_count_compiling)


def _expects_gpu(cuda: bool) -> bool:
    return cuda and bool(shutil.which("nvidia-smi"))


def configure(cuda: bool, one_thread: bool = False, **settings: Any) -> None:
    """Call this before JAX first computes anything. `settings` are further entries of `jax.config`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch, or another seed, may share the GPU
    one_thread &= not _expects_gpu(cuda)
    os.environ.setdefault("PJRT_NPROC", str(1 if one_thread else machine.cores()))  # XLA's threads
    if not cuda:
        settings["jax_platforms"] = "cpu"
    with suppress(OSError):
        cache = machine.cache_dir("jax") / processor.kind()
        cache.mkdir(parents=True, exist_ok=True)
        settings["jax_compilation_cache_dir"] = str(cache)
        settings["jax_compilation_cache_max_size"] = 4 << 30  # with a limit, JAX locks the cache while it writes
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def devices(cuda: bool, **settings: Any) -> list[Any]:
    """Configure JAX for a script that has no torch, and return the devices that it will use."""
    configure(cuda, **settings)
    found = jax.local_devices(backend=None if cuda else "cpu")
    if found[0].platform == "cpu" and _expects_gpu(cuda):
        print("warning: JAX is on the CPU. If this machine has a GPU, install the jax-cuda extra.", file=sys.stderr)
    return found


def set_up(args: Any, **config: Any) -> list[Any]:
    """One call that makes the machine ready for a JAX script. Returns its devices."""
    settings = Settings.of(args)
    machine.set_up(settings)
    if settings.export_onnx:
        require_extra("--export-onnx", "onnx-jax", "jax2onnx")
    found = devices(settings.cuda, **config)
    if settings.bf16:
        args.bf16 = processor.can_use_bf16(settings, found[0].platform == "cpu")
    return found


class Compiled:
    """JAX would freeze every Python value. Here a float flag that changes becomes an input, and any other value that
    changes is compiled in again, a few times at most."""

    def __init__(self, function: Callable[..., Any], args: Any, transform: Callable[..., Any], fixed: dict) -> None:
        self.__wrapped__ = self.function = function
        self.args = args
        self.transform = transform
        self.fixed = fixed
        self.scheduled: list[str] = []
        self.compilations = 0
        self.compile()

    def compile(self) -> None:
        flags = copy.copy(self.args)

        def call(schedule: dict[str, Any], *inputs: Any) -> Any:
            vars(live := copy.copy(flags)).update(schedule)
            return self.function(*inputs, **self.fixed, args=live)

        self.call = self.transform(call)
        self.called = False
        self.flags = vars(flags).copy()
        self.watch = Watch(self.function, (*self.fixed.values(), type(flags), *self.flags.values()))

    def __call__(self, *inputs: Any) -> Any:
        flags = vars(self.args)
        schedule = {name: float(flags[name]) for name in self.scheduled}
        if flags != self.flags | schedule or self.watch.changed() is not None:
            changed = [name for name in flags if name not in schedule and flags[name] != self.flags.get(name)]
            floats = [name for name in changed if isinstance(flags[name], float)]
            self.scheduled += floats
            self.compilations += not floats
            name = (changed or [self.watch.changed()])[0]
            remedy = "make it a float flag, and set that in the loop"
            require(self.compilations < 4, f"{name} keeps changing, and JAX compiles for each value; {remedy}")
            if self.watch.changed() is not None:
                jax.clear_caches()  # or a function under `scan` or `jit` would keep its old trace
            print(f"{name} has changed: compiling {self.function.__name__} again.", file=sys.stderr)
            self.compile()
            return self(*inputs)
        try:
            if self.called:
                return self.call(schedule, *inputs)
            self.called = True
            with console.compiling(self.function.__name__), machine.without_collection():
                return self.call(schedule, *inputs)
        except jax.errors.ConcretizationTypeError as error:
            if not schedule:
                raise
            remedy = "use it only in arithmetic and jnp.where, not in `if` or as a Python number"
            raise UserError(f"{' or '.join(schedule)} changes while training; {remedy}") from error


def compiled(
    function: Callable[..., Any],
    args: Any,
    donate: bool = False,
    scans: bool = False,
    options: dict | None = None,
    **fixed: Any,
) -> Callable[..., Any]:
    """`function(*inputs, **fixed, args=args)`, compiled unless --no-compile.

    `donate` gives up the first input. `options` are XLA's. `scans` runs its loops step by step when it is not compiled.
    """
    if not Settings.of(args).compile:
        eager = partial(function, **fixed, args=args)
        return jax.disable_jit()(eager) if scans else eager
    donated = (1,) if donate else ()
    return Compiled(function, args, lambda f: jax.jit(f, donate_argnums=donated, compiler_options=options), fixed)


class Held:
    """A tree of arrays that is replaced as it changes, in a form that a run can save and restore."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> dict[str, Any]:
        return to_arrays(self.value)

    def load_state_dict(self, arrays: dict[str, Any]) -> None:
        self.value = from_arrays(self.value, arrays)

    def part(self, name: str) -> Callable[[], dict[str, Any]]:
        """A function that gives the arrays of one field, as they then are."""
        return lambda: to_arrays(getattr(self.value, name))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def to_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of a tree, by their dotted paths."""
    return {_name(path): _key_data(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def from_arrays(like: Any, arrays: dict[str, Any]) -> Any:
    """The inverse of `to_arrays`, for a tree with the structure and shapes of `like`."""

    def leaf(path: Any, expected: Any) -> Any:
        array = arrays[_name(path)]
        array = jax.random.wrap_key_data(array) if _is_key(expected) else jax.numpy.array(array)
        if array.shape != np.shape(expected):
            raise ValueError(f"{_name(path)} has shape {array.shape}, not {np.shape(expected)}")
        return array

    return jax.tree.map_with_path(leaf, like)
