"""`@compiled`: a torch function that is compiled while a run trains, and is plain Python at any other time.

No Python value is frozen. When one changes, as under a schedule, the function is compiled again with it as an input.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from cleanrl_utils import _inductor, console, machine
from cleanrl_utils._watch import Watch, is_plain

P = ParamSpec("P")
R = TypeVar("R")

_MOST_COMPILATIONS = 5
_settings: dict[str, Any] = {}  # of the run in progress, if it compiles
_versions: dict[Callable[..., Any], "_Version"] = {}


class _Version:
    """One run's compiled form of a function."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], graph: bool, small: bool) -> None:
        self.function = function
        self.small = small
        self.cuda_graph = graph and _settings["cuda"]
        self.mode = _settings["mode"] if self.cuda_graph else "default" if _settings["cuda"] else None
        self.watch: Watch | None = Watch(function, inputs, arrays=small)
        self.plain = {i: x for i, x in enumerate(inputs) if is_plain(x)}
        self.compilations = int(small)  # the first of a small function is not seen below
        _inductor.set_up()
        if small:
            self.call = machine.compile_torch_once(function)
        else:
            self.call = _inductor.compile_graph(function, self.mode, _settings["bf16"])
        self.counts = torch._dynamo.utils.counters["frames"]

    def run(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self.watch and (keywords or (self.plain and self.has_changed(inputs)) or self.watch.changed() is not None):
            self.watch = None
            # With dynamic=None, torch makes a number that changes an input.
            self.call = _inductor.compile_graph(self.function, self.mode, _settings["bf16"], dynamic=None)
        if self.watch and self.small:
            return self.call(*inputs)
        before = self.counts["total"]
        outputs = self.call(*inputs, **keywords)
        if self.counts["total"] != before:
            self.count_compilation()
        return tree_map_only(torch.Tensor, torch.clone, outputs) if self.cuda_graph else outputs  # a graph reuses them

    def has_changed(self, inputs: tuple[Any, ...]) -> bool:
        return any(inputs[i] != first for i, first in self.plain.items())

    def count_compilation(self) -> None:
        self.compilations += 1
        name = self.function.__name__
        if self.compilations == _MOST_COMPILATIONS:
            self.watch = None
            self.call = self.function
            print(
                f"warning: {name} keeps being compiled again, so it now runs eagerly, which is slower. "
                "Keep the value that changes in a tensor, and set it with fill_().",
                file=sys.stderr,
            )
        elif self.compilations > 1:
            print(f"{name} was compiled again, for a value or a shape that changed.", file=sys.stderr)


def compiled(graph: bool = True, small: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function, with any gradient and optimiser step in it. Pass random numbers in, so that eager runs agree.

    `graph` replays it as a CUDA graph on a GPU. `small` is for a CPU function of microseconds, which is spared torch's
    checks on each call: its tensors must keep their shapes.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*inputs: P.args, **keywords: P.kwargs) -> R:
            if torch.compiler.is_compiling() or not _settings:
                return function(*inputs, **keywords)
            if function in _versions:
                return _versions[function].run(inputs, keywords)
            with console._compiling(function.__name__), machine._without_collection():
                _versions[function] = _Version(function, inputs, graph, small)
                return _versions[function].run(inputs, keywords)

        return call

    return decorate


@contextmanager
def _switched_on(cuda: bool, mode: str, bf16: bool = False) -> Iterator[None]:
    _settings.update(cuda=cuda, mode=mode, bf16=bf16)
    try:
        yield
    finally:
        _settings.clear()
        _versions.clear()
