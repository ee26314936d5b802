"""Noting, in an eager run, which parameters have a gradient and whether they move."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


class Gradients:
    """From now on it sees each of torch's backward passes, and each gradient that JAX takes."""

    def __init__(self, script: dict[str, Any]) -> None:
        self.passes = 0
        self.parameters: dict[Any, Any] = {}  # torch's, each as it was when it first had a gradient
        self.leaves: dict[str, list[Any]] = {}  # JAX's by name: the same, and then as each was when next used
        wrappers: dict[tuple[str, str], Any] = {
            ("torch.autograd", "grad"): self.in_torch,
            ("torch.autograd", "backward"): self.in_torch,
        }
        wrappers |= {("jax", "grad"): self.in_jax, ("jax", "value_and_grad"): self.in_jax}
        for (module, name), wrapper in wrappers.items():
            if module in sys.modules:
                original = getattr(sys.modules[module], name)
                setattr(sys.modules[module], name, wrapped := wrapper(original))
                script.update({alias: wrapped for alias, value in script.items() if value is original})
        self.inside = False

    def in_torch(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """A loss's gradient is taken for all that it depends on, and not only for what its optimiser has."""
        import torch

        from cleanrl_utils.compiling import trees
        from cleanrl_utils.compiling.backward import nodes_behind

        def note(losses: Any) -> None:
            self.passes += 1
            leaves = [getattr(node, "variable", None) for node in nodes_behind(losses)]
            new = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter) and leaf not in self.parameters]
            totals = [loss.sum() for loss in trees.tensors(losses)]
            grads = torch.autograd.grad(totals, new, retain_graph=True, allow_unused=True) if new else ()
            for parameter, grad in zip(new, grads, strict=True):
                if grad is not None and grad.abs().max() > 1e-7:  # less is a zero with a rounding error
                    self.parameters[parameter] = parameter.detach().clone()

        def call(*inputs: Any, **keywords: Any) -> Any:
            if self.inside:
                return backward(*inputs, **keywords)
            self.inside = True
            try:
                note(inputs[0] if inputs else keywords.get("outputs", keywords.get("tensors")))
                return backward(*inputs, **keywords)
            finally:
                self.inside = False

        return call

    def in_jax(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        import jax

        with_value = differentiate is jax.value_and_grad

        def note(loss: str, params: Any, grads: Any) -> None:
            self.passes += 1
            for (path, leaf), grad in zip(jax.tree.leaves_with_path(params), jax.tree.leaves(grads), strict=True):
                name = f"{jax.tree_util.keystr(path, simple=True, separator='.')} of {loss}"
                if isinstance(grad, jax.core.Tracer):
                    continue
                if name in self.leaves:
                    self.leaves[name][1:] = [np.array(leaf)]
                elif np.abs(grad).max() > 1e-7:
                    self.leaves[name] = [np.array(leaf)]

        def transform(loss: Callable[..., Any], argnums: Any = 0, has_aux: bool = False, **options: Any) -> Any:
            def call(*inputs: Any, **keywords: Any) -> Any:
                result = differentiate(loss, argnums, has_aux, **options)(*inputs, **keywords)
                grads = result[1] if with_value else result[0] if has_aux else result
                params = inputs[argnums] if isinstance(argnums, int) else tuple(inputs[i] for i in argnums)
                note(getattr(loss, "__name__", "a loss"), params, grads)
                return result

            return call

        return transform

    def count(self) -> int:
        return len(self.parameters) + len(self.leaves)

    def unmoved(self, names: dict[int, str]) -> list[str]:
        """`names` are those of torch's parameters, by id."""
        still = [now for now, first in self.parameters.items() if now.equal(first)]
        in_torch = sorted(names.get(id(x), f"a parameter of shape {tuple(x.shape)}") for x in still)
        return in_torch + [name for name, seen in self.leaves.items() if len(seen) > 1 and np.array_equal(*seen)]
