"""A pass that rewrites a CPU graph's matrix products, and keeps small results out of large loops.

With bfloat16, only a large product changes. Its operands are rounded on the way in and its result is float32 again, so
weights, statistics and losses stay float32, as do thin products, which most first and last layers are.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import test_operators  # noqa: F401  (registers `realize`)
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from cleanrl_utils.compiling import products

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_REPEATABLE = (*_PRODUCTS, aten.permute.default, aten.relu.default, aten.tanh.default)
_THINNEST = 64
_FEW_ROWS = 8
_FEW_TERMS = 2**15  # up to here, a loop is quicker than a call of a library
_FEWEST_FLOPS = {True: 4e6, False: 8e6}  # by `bf16`: below these, the rounding or the call costs more than it saves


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


def _share_repeats(graph: Graph) -> None:
    """A network that is called twice on the same batch, with no step between, is worked out once."""
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):  # it writes to a tensor
            seen.clear()
        if node.target in _REPEATABLE and not any(user.op == "output" for user in node.users):
            first = seen.setdefault(f"{node.target}{node.args}{node.kwargs}", node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


class CpuPass(CustomGraphPass):
    def __init__(self, bf16: bool, onednn: bool, own_kernel: bool) -> None:
        self.bf16 = bf16
        self.onednn = onednn
        self.own_kernel = own_kernel

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, products.__file__), extra=str(vars(self)))

    def __call__(self, graph: Graph) -> None:
        _share_repeats(graph)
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
        if _example(a).dtype == torch.float32:
            rounds = large and self.bf16
            if self.own_kernel and products.fits_in_cache(rows, inner, columns) and not (rounds and inner % 2):
                return _add(graph, torch.ops.cleanrl.small_product.default, a, b, rounds)
            if rounds:  # torch gives these to oneDNN
                convert = torch.ops.prims.convert_element_type.default
                rounded = [_add(graph, convert, x, torch.bfloat16) for x in (a, b)]
                return _add(graph, convert, _add(graph, multiply, *rounded), torch.float32)
            if large and self.onednn:
                return _add(graph, torch.ops.cleanrl.onednn_product.default, a, b)
        if columns < _THINNEST <= min(rows, inner):  # MKL takes half the time for a result that is wide, not tall
            swapped = _add(graph, multiply, _transposed(graph, b), _transposed(graph, a))
            return _transposed(graph, swapped)
        return _add(graph, multiply, a, b)
