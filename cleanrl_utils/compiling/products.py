"""Two operators for a @ b in float32, of two matrices or two stacks of them, for cores that MKL does not suit."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import ExternKernelChoice, realize_inputs

FUSED_MULTIPLY_ADD = {"cpp.enable_floating_point_contract_flag": "fast"}
_LONGEST_SUM = 512
_MOST_TERMS = 2**26
_ROWS_FOR_A_THREAD = 64
_TERMS_FOR_A_THREAD = 2**19


def fits_in_cache(rows: int, inner: int, columns: int) -> bool:
    return inner <= _LONGEST_SUM and 0 < rows * inner * columns <= _MOST_TERMS


@functools.cache
def _kernel(bf16: bool) -> Callable[..., None]:
    source = "#define BF16\n" * bf16 + Path(__file__).with_name("product.cpp").read_text()
    with config.patch(FUSED_MULTIPLY_ADD):  # as for a graph's loops, whose compiled header it then shares
        return CppPythonBindingsCodeCache.load_pybinding(["float*"] * 3 + ["int64_t"] * 8, source)


def multiply_small(a: Tensor, b: Tensor, out: Tensor, bf16: bool) -> None:
    """`out` is contiguous. With `bf16`, the operands are rounded: this needs AVX-512's, and an even `inner`."""
    if a.ndim == 3:
        for matrices in zip(a, b, out, strict=True):
            multiply_small(*matrices, bf16=bf16)
        return
    rows, inner = a.shape
    columns = b.shape[1]
    if bf16:
        a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    threads = min(torch.get_num_threads(), rows // _ROWS_FOR_A_THREAD, rows * inner * columns // _TERMS_FOR_A_THREAD)
    _kernel(bf16)(a, b, out, rows, inner, columns, *a.stride(), *b.stride(), max(threads, 1))


def _result(a: Tensor, b: Tensor, *settings: bool) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


@torch.library.custom_op("cleanrl::small_product", mutates_args=(), tags=[torch.Tag.flexible_layout])
def small_product(a: Tensor, b: Tensor, bf16: bool) -> Tensor:
    multiply_small(a, b, out := _result(a, b), bf16)
    return out


@torch.library.custom_op("cleanrl::onednn_product", mutates_args=(), tags=[torch.Tag.flexible_layout])
def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    if a.ndim == 2:
        return linear(a, b.T, None, "none", [], "")
    return torch.stack([linear(x, y.T, None, "none", [], "") for x, y in zip(a, b, strict=True)])


small_product.register_fake(_result)
onednn_product.register_fake(_result)
_DIRECTLY = ExternKernelChoice(multiply_small)


@register_lowering(torch.ops.cleanrl.small_product.default, type_promotion_kind=None)
def _call_directly(a: Any, b: Any, bf16: bool) -> Any:
    """Compiled code then skips torch's dispatcher, which takes as long as a thin product."""
    _kernel(bf16)  # so that a failure to build it is one of compiling
    layout = ir.FixedLayout(a.get_device(), torch.float32, [*a.get_size()[:-1], b.get_size()[-1]])
    return _DIRECTLY.bind(realize_inputs(a, b), layout, bf16=bf16).output_node()
