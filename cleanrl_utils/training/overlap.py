"""A step of the envs that runs beside the learner's updates."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from cleanrl_utils import machine
from cleanrl_utils.storage import capturing


def is_possible(envs: Any, device: Any) -> bool:
    """It needs a second core, and a simulator that lets go of Python's lock and shares no generator with the learner.

    A GPU needs no thread, since nothing waits for it.
    """
    ours = all(type(layer).__module__.startswith("cleanrl_utils.") for layer in capturing.layers(envs))
    native = envs.metadata.get("setup", {}).get("backend") in ("envpool", "jax", "mujoco")
    return ours and native and getattr(device, "type", None) == "cpu" and machine.cores() > 1


@contextmanager
def second_thread() -> Iterator[ThreadPoolExecutor]:
    """A thread for the simulator. torch keeps half of the cores, since its threads wait for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, machine.cores() // 2)))
    try:
        with ThreadPoolExecutor(1) as executor:
            yield executor
    finally:
        torch.set_num_threads(threads)


def hand_over(envs: Any, actions: Any) -> None:
    """Call before updates are queued on a GPU, so that a simulator with a stream of its own does not wait for them."""
    if hasattr(envs.unwrapped, "expect"):
        envs.unwrapped.expect(actions)


@contextmanager
def beside(
    executor: ThreadPoolExecutor | None, step: Callable[[Any], Any], actions: Any
) -> Iterator[Callable[[], Any]]:
    """Yield a function that gives `step(actions)`. Without an `executor`, the step is taken when that is called."""
    if executor is None:
        yield partial(step, actions)
        return
    future = executor.submit(step, actions)
    try:
        yield future.result
    finally:
        wait([future])  # after an error in the learner too, so that the envs are at rest
