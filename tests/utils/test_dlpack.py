"""The bridge between JAX and torch on the CPU. test_cuda.py has its streams."""

import gc

import jax
import numpy as np
import pytest
import torch

from cleanrl_utils import dlpack, playground

CPU, JAX_CPU = torch.device("cpu"), playground.jax_device(None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int32])
def test_memory_is_shared_both_ways(dtype, capsys):
    tensor = torch.ones(5, 3, dtype=dtype)
    array = dlpack.to_jax(tensor, JAX_CPU)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    result = array * array
    assert dlpack.to_torch(result, CPU).data_ptr() == result.unsafe_buffer_pointer()
    assert not capsys.readouterr().err


def test_a_view_outlives_its_source():
    array = dlpack.to_jax(torch.full((100_000,), 2.0), JAX_CPU)
    tensor = dlpack.to_torch(array + 1, CPU)
    gc.collect()
    others = [(torch.zeros(100_000), array * 0) for _ in range(20)]
    assert others and (np.asarray(array) == 2).all() and (tensor == 3).all()


def test_a_strided_tensor_with_a_gradient_crosses_by_value():
    tensor = torch.arange(6.0, requires_grad=True).view(2, 3)[:, ::2]
    assert dlpack.to_jax(tensor, JAX_CPU).tolist() == [[0, 2], [3, 5]]


def test_another_device_gets_a_copy_and_one_notice(capsys):
    for _ in range(2):
        assert dlpack.to_torch(jax.device_put(np.ones(3), JAX_CPU), torch.device("meta")).is_meta
    assert capsys.readouterr().err.count("Copying from cpu to meta") == 1
