"""The pass over a CPU's graphs keeps their values, whichever library or kernel takes a product."""

import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cleanrl_utils import compiling
from cleanrl_utils.compiling import products
from cleanrl_utils.compiling.cpu_pass import CpuPass
from cleanrl_utils.machine import processor

HAS_PAIRS = torch.cpu._is_avx512_bf16_supported()
needs_pairs = pytest.mark.skipif(not HAS_PAIRS, reason="needs AVX-512's bfloat16")


def each_kind(x, weights, bias):
    """Large, stacked, thin, with a vector, and outer."""
    stacked = torch.stack([x, -x]) @ torch.stack([weights.T, weights])
    return torch.addmm(bias, x, weights), stacked, x @ weights[:, :5], x @ weights[:, :1], x[:, :1] @ weights[:1]


@pytest.mark.parametrize(
    ("bf16", "own"), [(False, False), (True, False), (False, True), pytest.param(True, True, marks=needs_pairs)]
)
def test_each_kind_of_product_keeps_its_value_and_only_large_ones_are_rounded(bf16, own, monkeypatch):
    monkeypatch.setattr(processor, "prefers_onednn", lambda: True)
    monkeypatch.setattr(processor, "prefers_own_kernel", lambda: own)
    torch.compiler.reset()
    torch.manual_seed(0)
    inputs = torch.randn(256, 128), torch.randn(128, 128), torch.randn(128)
    with compiling.switched_on(bf16=bf16):
        found = compiling.compiled()(each_kind)(*inputs)
    errors = [((x - y).norm() / y.norm()).item() for x, y in zip(found, each_kind(*inputs), strict=True)]
    assert all(x.dtype == torch.float32 for x in found) and max(errors[2:]) < 1e-6
    assert all(1e-4 < x < 1e-2 if bf16 else x < 1e-6 for x in errors[:2])


def layouts(matrix):
    """By rows, by columns, inside a wider matrix, and with no stride of 1."""
    wider = torch.cat([matrix, torch.full_like(matrix, torch.nan)], 1)
    spaced = torch.stack([matrix, torch.full_like(matrix, torch.nan)], -1)
    return matrix, matrix.T.contiguous().T, wider[:, : matrix.shape[1]], spaced[..., 0]


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=needs_pairs)])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_kernel_is_exact_on_small_integers_at_every_edge_and_layout(bf16, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    for rows, inner, columns in itertools.product((2, 7, 200), (2, 18, 34, 96), (2, 16, 23, 33, 64, 131)):
        a, b = (torch.randint(-9, 10, shape).float() for shape in ((rows, inner), (inner, columns)))
        for left, right in itertools.product(layouts(a), layouts(b)):
            space = torch.full((rows + 1, columns), torch.nan)
            products.multiply_small(left, right, space[:-1], bf16)
            assert torch.equal(space[:-1], a @ b)
            assert space[-1].isnan().all()


def operators(function, rows, own_kernel):
    inputs = torch.ones(rows, 128), torch.ones(128, 128), torch.ones(128)
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    CpuPass(bf16=False, onednn=True, own_kernel=own_kernel)(graph)
    return " ".join(str(node.target) for node in graph.nodes)


@pytest.mark.parametrize(
    ("rows", "own", "small", "onednn"), [(256, False, 0, 2), (256, True, 3, 0), (8192, True, 1, 2)]
)
def test_a_product_goes_by_its_size(rows, own, small, onednn):
    found = operators(each_kind, rows, own)
    assert (found.count("small_product"), found.count("onednn_product")) == (small, onednn)


def twice(x, weights, bias):
    return torch.addmm(bias, x, weights).relu() @ weights + torch.addmm(bias, x, weights).relu() @ weights


def around_a_step(x, weights, bias):
    before = torch.addmm(bias, x, weights).relu().sum()
    weights.add_(1)
    return before, torch.addmm(bias, x, weights).relu().sum()


def test_a_network_that_is_called_twice_is_worked_out_once_unless_it_changed_between():
    assert operators(twice, 256, own_kernel=True).count("small_product") == 2
    with compiling.switched_on():
        found = compiling.compiled()(around_a_step)(torch.ones(2, 3), torch.ones(3, 4), torch.zeros(4))
    assert found == (24, 48)


def test_a_compiled_expm1_keeps_its_digits_near_zero():
    sizes = torch.cat([torch.logspace(-30, 1.9, 4000), torch.tensor([0, torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes])
    with compiling.switched_on():
        found = compiling.compiled()(lambda x: x.expm1())(x)
    torch.testing.assert_close(found, x.expm1(), rtol=2e-6, atol=0, equal_nan=True)
