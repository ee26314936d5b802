"""torch's private API, which only this file, cpu_pass.py and products.py use.

If one of them cannot be imported, functions get the stock compiler.
benchmark/results/speed_internals.csv has what each part earns: gradients traced into the graph, a graph called straight
after its guards, and a pass over a CPU's matrix products, which also gives --bf16 and oneDNN their effect.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

from torch._C._dynamo.eval_frame import _CacheEntry, _debug_get_cache_entry_list
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._inductor import list_mode_options, list_options

from cleanrl_utils import machine
from cleanrl_utils.compiling import products
from cleanrl_utils.compiling.cpu_pass import CpuPass
from cleanrl_utils.machine import processor

REFUSALS = TorchDynamoException, BackendCompilerFailed
_NEEDED_SETTINGS = config.trace_autograd_ops, config.skip_nnmodule_hook_guards, config.use_numpy_random_stream
_NEEDED_OF_GRAPHS = _CacheEntry.guard_manager, _CacheEntry.code


def tracing(gradients: bool) -> AbstractContextManager[None]:
    """Around one call that may compile. Unlike torch's default, it guards hooks and keeps NumPy's random numbers.

    `gradients` is only for `fullgraph=True`. With it, a gradient that crosses a break in the graph is silently lost.
    """
    return config.patch(trace_autograd_ops=gradients, skip_nnmodule_hook_guards=False, use_numpy_random_stream=True)


class Graphs:
    """The compiled forms that a function now has. torch.compile's own way to them takes longer than a small network."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.known: dict[int, tuple[Callable[..., bool], FunctionType]] = {}  # guards and form, by the id of the code

    def guarded(self, variables: dict[str, Any]) -> Callable[..., Any] | None:
        """The one whose guards hold for the function's local `variables`, which is what torch.compile would pick."""
        for entry in _debug_get_cache_entry_list(self.function.__code__):
            if (code := entry.code) is None:  # something that it guards has gone
                continue
            if id(code) not in self.known:
                form = FunctionType(code, self.function.__globals__, closure=self.function.__closure__)
                self.known[id(code)] = entry.guard_manager.root.check, form
            check, form = self.known[id(code)]
            if check(variables):
                return form
        return None


def mode_options(mode: str) -> dict[str, Any]:
    return list_mode_options(mode)


def cpu_options(bf16: bool, one_thread: bool) -> dict[str, Any]:
    """Those that this torch has."""
    options: dict[str, Any] = {
        "post_grad_custom_post_pass": CpuPass(bf16, processor.prefers_onednn(), processor.prefers_own_kernel()),
        "cpp.use_decompose_tanh": True,  # by way of exp, which is twice as fast
        **products.FUSED_MULTIPLY_ADD,
        "size_asserts": False,  # the guards have checked the sizes
    }
    if one_thread:
        options["cpp.threads"] = 1  # a second would spin afterwards, on a core that the simulator needs
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        options["compile_threads"] = min(machine.cores(), 4)  # each runs a g++ of some 300 MB
    return {name: options[name] for name in list_options() if name in options}
