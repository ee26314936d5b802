"""Sharing arrays between JAX and torch without copying.

DLPack's handshake makes the receiver's CUDA stream wait until the array is written. It does not cover the other end
of the array's life: when the receiver drops it, the receiver's kernels may still be queued, while the lender's
allocator would hand the memory out again at once. So on a GPU the lender's array is kept here until the receiver has
dropped its view and its stream has passed that point.

Do not write to a shared array, or donate it to a JAX function. Use a shared tensor on torch's current stream.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import torch

Fence = Callable[[], bool]  # whether a stream has finished all that was queued when the fence was made


@dataclass
class _Loan:
    memory: Any
    view: weakref.ref
    make_fence: Callable[[], Fence]
    fence: Fence | None = None


_loans: list[_Loan] = []
_increment = jax.jit(lambda x: x + 1)


def _lend(memory: Any, view: Any, make_fence: Callable[[], Fence]) -> None:
    fences: dict[Any, Fence] = {}
    for loan in _loans:
        if loan.fence is None and loan.view() is None:
            loan.fence = fences[loan.make_fence] = fences.get(loan.make_fence) or loan.make_fence()
    _loans[:] = [loan for loan in _loans if loan.fence is None or not loan.fence()]
    _loans.append(_Loan(memory, weakref.ref(view), make_fence))


@functools.cache
def _torch_fences(stream: torch.cuda.Stream) -> Callable[[], Fence]:
    return lambda: stream.record_event().query


@functools.cache
def _jax_fences(device: Any) -> Callable[[], Fence]:
    """JAX has no events, but runs a device's programs in order: a trivial one serves."""
    zero = jax.device_put(0, device)
    return lambda: _increment(zero).is_ready


@functools.cache
def _notice(source: str, target: str) -> None:
    print(f"Copying from {source} to {target}: JAX and torch are on different devices.", file=sys.stderr)


def torch_device(device: Any) -> torch.device:
    """Torch's name for a JAX device."""
    return torch.device("cpu") if device.platform == "cpu" else torch.device("cuda", device.local_hardware_id)


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """The same memory as a tensor, or a copy if `device` is another."""
    tensor = torch.from_dlpack(array)
    if tensor.is_cuda:
        _lend(array, tensor.untyped_storage(), _torch_fences(torch.cuda.current_stream(tensor.device)))
    moved = tensor.to(device)
    if moved is not tensor:
        _notice(str(tensor.device), str(device))
    return moved


def to_jax(tensor: torch.Tensor, device: Any) -> jax.Array:
    """The same memory as a JAX array, or a copy if `device` is another or the tensor is not contiguous."""
    if tensor.device != (target := torch_device(device)):
        _notice(str(tensor.device), str(target))
    tensor = tensor.detach().to(target).contiguous()
    array = jax.dlpack.from_dlpack(tensor)
    if tensor.is_cuda:
        _lend(tensor, array, _jax_fences(device))
    return array


def to_argument(tensor: torch.Tensor, device: Any) -> Any:
    """`to_jax` for an argument of a jitted function, which on the CPU takes a NumPy view in a fraction of the time."""
    return tensor.detach().numpy() if tensor.is_cpu and device.platform == "cpu" else to_jax(tensor, device)
