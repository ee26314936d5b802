"""Several processes under torchrun. Without torchrun there is one, and each function does the obvious thing."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cleanrl_utils.errors import require

T = TypeVar("T")


def rank() -> int:
    """The number of this process, which is 0 if it is alone."""
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    """How many processes train together."""
    return dist.get_world_size() if dist.is_initialized() else 1


def choose_device(cuda: bool, first_gpu: int) -> torch.device:
    """The GPU of this process, counting from `first_gpu`, or the CPU."""
    if not (cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = first_gpu + int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    require(index < count, f"there are {count} GPUs and no cuda:{index}; lower --device-rank or --nproc-per-node")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes. Flags and objects travel by gloo, so they never wait for a GPU."""
    with ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield


def reduce(tensor: Tensor, maximum: bool = False) -> Tensor:
    """The sum, or the maximum, over processes. It can be compiled."""
    if dist.is_initialized():
        tensor = tensor.clone()
        dist.all_reduce(tensor, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)
    return tensor


def average(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's mean over processes, in one exchange."""
    if not dist.is_initialized():
        return tensors
    parts = (reduce(torch.cat([x.flatten() for x in tensors])) / size()).split([x.numel() for x in tensors])
    return [part.view_as(x) for part, x in zip(parts, tensors, strict=True)]


def anyone(flag: object) -> bool:
    """Whether `flag` is true in any process. All of them must ask."""
    return bool(reduce(torch.tensor(int(bool(flag))))) if dist.is_initialized() else bool(flag)


def gather(value: T) -> list[T]:
    """Every process's value on rank 0, and nothing on the others."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * size() if rank() == 0 else []
    dist.gather_object(value, values or None)
    return values


def copy_from_rank_zero(module: torch.nn.Module) -> None:
    """Give every process the weights and buffers of the first."""
    if dist.is_initialized():
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)


@contextmanager
def on_rank_zero(context: AbstractContextManager[T]) -> Iterator[T | None]:
    """Enter `context` on rank 0 alone. The others get None, leave if it fails, and leave stop signals to rank 0."""
    with ExitStack() as stack:
        value, failed = None, True
        try:
            if rank() == 0:
                value = stack.enter_context(context)
            else:
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
            failed = False
        finally:
            failed = anyone(failed)
        if failed:
            sys.exit(0)  # rank 0 gives the reason and the status
        yield value
