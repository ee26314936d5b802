"""Looking at the backward passes of eager code."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cleanrl_utils.compiling import trees


def nodes_behind(losses: Any) -> set[Any]:
    """All of autograd's graph that leads to these tensors. The node of a parameter has it as `variable`."""
    found = set()
    waiting = [loss.grad_fn for loss in trees.tensors(losses)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


class BackwardPasses(TorchFunctionMode):
    """Notes whether a backward pass goes through anything that was computed before the previous one.

    Eager torch allows that. The stock compiler would join the two losses in one node, which the first pass frees.
    """

    def __init__(self) -> None:
        super().__init__()
        self.overlap = False
        self.computed: set[Any] = set()
        self.before_last_pass: set[Any] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self.overlap |= bool(nodes_behind(args[0]) & self.before_last_pass)
            self.before_last_pass = set(self.computed)
        result = func(*args, **kwargs or {})
        self.computed.update(tensor.grad_fn for tensor in trees.tensors(result))
        return result
