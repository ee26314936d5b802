"""The tensors in nested dicts, lists and tuples."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors(branch)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        build = getattr(tree, "_make", type(tree))  # a named tuple's
        return build([map_tensors(function, branch) for branch in tree])
    return tree
