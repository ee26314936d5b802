"""All that is used of torch's private API. If this file cannot be imported, functions get the stock compiler.

benchmark/results/speed_internals.csv has what each part earns: gradients traced into the graph, a graph called straight
after its guards, and a pass over a CPU's matrix products, which also gives --bf16 and oneDNN their effect.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _CacheEntry, _debug_get_cache_entry_list
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._inductor import list_mode_options, list_options, test_operators  # noqa: F401  (registers `realize`)
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from cleanrl_utils import machine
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
        "post_grad_custom_post_pass": CpuPass(bf16, processor.prefers_onednn()),
        "cpp.use_decompose_tanh": True,  # by way of exp, which is twice as fast
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
        "size_asserts": False,  # the guards have checked the sizes
    }
    if one_thread:
        options["cpp.threads"] = 1  # a second would spin afterwards, on a core that the simulator needs
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        options["compile_threads"] = min(machine.cores(), 4)  # each runs a g++ of some 300 MB
    return {name: options[name] for name in list_options() if name in options}


# The pass rewrites a CPU graph's matrix products, and keeps small results out of large loops. With bfloat16, only a
# large product changes. Its operands are rounded on the way in and its result is float32 again, so weights, statistics
# and losses stay float32, as do thin products, which most first and last layers are.

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_THINNEST = 64
_FEW_ROWS = 8
_FEW_TERMS = 2**15  # up to here, a loop is quicker than a call of a library
_FEWEST_FLOPS = {True: 4e6, False: 8e6}  # by `bf16`: below these, the rounding or the call costs more than it saves


@torch.library.custom_op("cleanrl::onednn_product", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for two matrices or two stacks of them."""
    linear = torch.ops.mkldnn._linear_pointwise
    if a.ndim == 2:
        return linear(a, b.T, None, "none", [], "")
    return torch.stack([linear(x, y.T, None, "none", [], "") for x, y in zip(a, b, strict=True)])


@_onednn_product.register_fake
def _shape(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _example(node: Any) -> Any:
    """The node's value, if that is a CPU tensor of floats with a fixed shape."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    usable = isinstance(value, Tensor) and value.is_cpu and value.is_floating_point()
    return value if usable and all(isinstance(size, int) for size in value.shape) else None  # type: ignore[union-attr]


def _add(graph: Graph, operator: Any, *inputs: Any) -> Node:
    node = graph.call_function(operator, inputs)
    examples = [x.meta["val"] if isinstance(x, Node) else x for x in inputs]
    with examples[0].fake_mode:
        node.meta["val"] = operator(*examples)
    return node


def _transposed(graph: Graph, node: Node) -> Node:
    *stacked, rows, columns = range(_example(node).ndim)
    return _add(graph, aten.permute.default, node, [*stacked, columns, rows])


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _hoist_broadcasts(graph: Graph) -> None:
    """Left alone, the compiler works out a number such as Adam's step size again for every weight."""
    for node in list(graph.nodes):
        if _is_pointwise(node) and (value := _example(node)) is not None:
            sizes = {user: example.numel() for user in node.users if (example := _example(user)) is not None}
            if any(_is_pointwise(user) and size >= 16 * value.numel() for user, size in sizes.items()):
                with graph.inserting_after(node):
                    stored = _add(graph, torch.ops._inductor_test.realize.default, node)
                for user in filter(_is_pointwise, sizes):
                    user.replace_input_with(node, stored)


def _expm1_by_exp(graph: Graph) -> None:
    """The library's expm1, which is in ELU, takes longer than a small network's products. This is within 2e-6 of it."""
    for node in graph.find_nodes(op="call_function", target=aten.expm1.default):
        (x,) = node.args
        if (value := _example(x)) is None or value.dtype != torch.float32:
            continue
        with graph.inserting_before(node):
            series = x  # x (1 + x/2 (1 + x/3 (1 + x/4))), for where exp(x) - 1 would cancel
            for divisor in (4, 3, 2):
                bracket = _add(graph, aten.add.Tensor, _add(graph, aten.mul.Tensor, series, 1 / divisor), 1)
                series = _add(graph, aten.mul.Tensor, x, bracket)
            is_small = _add(graph, aten.lt.Scalar, _add(graph, aten.abs.default, x), 1 / 16)
            difference = _add(graph, aten.sub.Tensor, _add(graph, aten.exp.default, x), 1)
            node.replace_all_uses_with(_add(graph, aten.where.self, is_small, series, difference))
        graph.erase_node(node)


class CpuPass(CustomGraphPass):
    def __init__(self, bf16: bool, onednn: bool) -> None:
        self.bf16 = bf16
        self.onednn = onednn

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), extra=f"{self.bf16} {self.onednn}")

    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.target in _PRODUCTS and not node.kwargs and all(_example(x) is not None for x in node.args):
                *bias, a, b = node.args
                with graph.inserting_before(node):
                    result = self.product(graph, a, b)
                    if bias:  # apart from the product, it joins the activation's loop
                        result = _add(graph, aten.add.Tensor, result, *bias)
                node.replace_all_uses_with(result)
                graph.erase_node(node)
        _expm1_by_exp(graph)
        _hoist_broadcasts(graph)

    def product(self, graph: Graph, a: Any, b: Any) -> Node:
        *stacked, rows, inner = _example(a).shape
        columns = _example(b).shape[-1]
        multiply = aten.bmm.default if stacked else aten.mm.default
        if inner == 1:  # a product with a vector needs no library, and joins the loops around it
            return _add(graph, aten.mul.Tensor, a, b)
        if 1 in (rows, columns) or (rows <= _FEW_ROWS and rows * inner * columns <= _FEW_TERMS):
            terms = _add(graph, aten.mul.Tensor, *(_add(graph, aten.unsqueeze.default, *x) for x in ((a, -1), (b, -3))))
            return _add(graph, aten.sum.dim_IntList, terms, [-2])
        large = min(rows, inner, columns) >= _THINNEST and 2 * rows * inner * columns >= _FEWEST_FLOPS[self.bf16]
        if large and _example(a).dtype == torch.float32:
            if self.bf16:  # torch gives these to oneDNN
                convert = torch.ops.prims.convert_element_type.default
                rounded = [_add(graph, convert, x, torch.bfloat16) for x in (a, b)]
                return _add(graph, convert, _add(graph, multiply, *rounded), torch.float32)
            if self.onednn:
                return _add(graph, torch.ops.cleanrl.onednn_product.default, a, b)
        if columns < _THINNEST <= min(rows, inner):  # MKL takes half the time for a result that is wide, not tall
            swapped = _add(graph, multiply, _transposed(graph, b), _transposed(graph, a))
            return _transposed(graph, swapped)
        return _add(graph, multiply, a, b)
