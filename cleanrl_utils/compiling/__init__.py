"""`@compiled`: a torch function that is compiled while a run trains, and is plain Python at any other time.

torch's guards are checked at every call, so whatever changes is followed. A function is one graph if it can be, with
its gradients and its optimiser's step. Otherwise it gets the stock compiler or, where that would differ, runs eagerly.
"""

import functools
import importlib
import itertools
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch

from cleanrl_utils import machine
from cleanrl_utils.compiling import cache, trees
from cleanrl_utils.compiling.backward import BackwardPasses
from cleanrl_utils.machine import compile_clock, console

P = ParamSpec("P")
R = TypeVar("R")

_MOST_COMPILATIONS = 6
_MOST_SHAPES = 3  # each of these gets kernels of its own; further ones share slower kernels
_numbers = itertools.count()


@dataclass
class _Session:
    """The run in progress."""

    gpu_mode: str | None
    bf16: bool
    stopping: Callable[[], object]
    functions: dict[Callable[..., Any], "_Compiled"] = field(default_factory=dict)


_session: _Session | None = None


@contextmanager
def switched_on(
    gpu_mode: str | None = None, bf16: bool = False, stopping: Callable[[], object] = bool
) -> Iterator[None]:
    """In here, `@compiled` compiles. `gpu_mode` is torch.compile's `mode`, and None on a CPU."""
    global _session
    _session = _Session(gpu_mode, bf16, stopping)
    try:
        yield
    finally:
        _session = None


@contextmanager
def paused() -> Iterator[None]:
    """In here, `@compiled` functions are plain Python."""
    global _session
    session, _session = _session, None
    try:
        yield
    finally:
        _session = session


def compiled(graph: bool = True, small: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function, with any gradient and optimiser step in it.

    `graph` replays it as a CUDA graph on a GPU. `small` is for a CPU function of microseconds, which gets one thread.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*inputs: P.args, **keywords: P.kwargs) -> R:
            if torch.compiler.is_compiling() or _session is None:
                return function(*inputs, **keywords)
            if function in _session.functions:
                return _session.functions[function].run(inputs, keywords)
            with console.compiling(function.__name__), compile_clock.running(), machine.without_collection():
                _session.functions[function] = _Compiled(function, _session, graph, small)
                return _session.functions[function].run(inputs, keywords)

        return call

    return decorate


@functools.cache
def _internals() -> ModuleType | None:
    """Load torch's compiler, with its cache where it lasts. A user's variables always win."""
    cache.prepare()
    if sys.platform == "linux" and platform.machine() == "x86_64":
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial build, which any g++ for torch passes
    try:
        return importlib.import_module("cleanrl_utils.compiling.internals")
    except (ImportError, AttributeError) as error:
        _say(f"torch {torch.__version__} gets the stock compiler, which is slower ({error}).")
        return None


def _say(text: str) -> None:
    print(text, file=sys.stderr)


class _Compiled:
    """One run's form of a function. `run` is the quickest way that has not been ruled out."""

    def __init__(self, function: Callable[..., Any], session: _Session, graph: bool, small: bool) -> None:
        self.function = function
        self.name = function.__name__
        self.session = session
        self.internals: Any = _internals()
        self.on_gpu = session.gpu_mode is not None and not small
        self.cuda_graph = self.on_gpu and graph
        self.options: dict[str, Any] = {"fallback_random": True}  # random numbers are those of an eager run
        if self.internals and not self.on_gpu:
            self.options |= self.internals.cpu_options(session.bf16 and not small, one_thread=small)
        self.shapes: set[tuple[torch.Size, ...]] = set()
        self.compilations = 0
        self.run = self.as_one_graph if self.internals else self.on_trial

        def frame(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return function(*inputs, **keywords)

        frame.__code__ = frame.__code__.replace(co_name=f"{self.name}_{next(_numbers)}")  # torch keeps graphs by code
        self.frame = frame
        self.graphs = self.internals and self.internals.Graphs(frame)

    def as_one_graph(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        variables = {"function": self.function, "inputs": inputs, "keywords": keywords}
        ready = self.graphs.guarded(variables)
        if ready and not self.on_gpu:
            return ready(inputs, keywords)
        if not ready and not self.prepare_to_compile((inputs, keywords)):
            return self.run(inputs, keywords)
        try:
            with self.internals.tracing(gradients=True), nullcontext() if ready else compile_clock.running():
                outputs = self.whole(inputs, keywords)
        except self.internals.REFUSALS as error:  # raised while tracing, so nothing has run
            if self.session.stopping():  # Ctrl-C also kills a compiler
                raise
            self.rule_out_one_graph(error)
        else:
            return trees.map_tensors(torch.clone, outputs) if self.cuda_graph else outputs  # a CUDA graph reuses them
        return self.run(inputs, keywords)

    def prepare_to_compile(self, inputs: Any) -> bool:
        """No graph fits these inputs. Returns whether another is worth making."""
        self.compilations += 1
        if self.compilations > _MOST_COMPILATIONS:
            remedy = "Keep the value that changes in a tensor, and set it with fill_()."
            _say(f"{self.name} keeps being compiled again, so it now runs eagerly, which is slower. {remedy}")
            self.run = self.eagerly
            return False
        if self.compilations > 1:
            _say(f"{self.name} is compiled again, for a value or a shape that changed.")
        shapes = tuple(tensor.shape for tensor in trees.tensors(inputs))
        only_a_new_shape = shapes not in self.shapes and len(self.shapes) < _MOST_SHAPES
        self.shapes.add(shapes)
        options = self.options | (self.internals.mode_options(self.session.gpu_mode) if self.cuda_graph else {})
        dynamic = False if only_a_new_shape else None  # with None, torch makes a number that has changed an input
        self.whole = torch.compile(self.frame, fullgraph=True, dynamic=dynamic, options=options)
        return True

    def rule_out_one_graph(self, error: Exception) -> None:
        reason = str(error).strip().partition("\n")[0][:100]
        if isinstance(error, self.internals.BackendCompilerFailed):
            _say(f"{self.name} cannot be compiled ({reason}), so it runs eagerly, which is slower.")
            self.run = self.eagerly
        else:
            _say(f"{self.name} is not one graph ({reason}), which is slower.")
            self.run = self.on_trial

    def on_trial(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """An eager call, to see whether the stock compiler can take the function's backward passes."""
        with BackwardPasses() as passes:
            outputs = self.eagerly(inputs, keywords)
        if passes.overlap:
            _say(f"{self.name} computes a loss before another's backward pass, so it runs eagerly.")
            self.run = self.eagerly
        else:
            self.pieces = torch.compile(self.function, options=self.options)
            self.run = self.first_in_pieces
        return outputs

    def first_in_pieces(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self.run = self.in_pieces
        with compile_clock.running():
            return self.run(inputs, keywords)

    def in_pieces(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with self.internals.tracing(gradients=False) if self.internals else nullcontext(), paused():
            return self.pieces(*inputs, **keywords)

    def eagerly(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with paused():  # or a compiled function that it calls would be compiled apart
            return self.function(*inputs, **keywords)
