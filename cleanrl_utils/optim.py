"""A gradient step for any optimiser. Unlike torch.optim's, the optimisers here compile into the loss's graph."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import distributed
from cleanrl_utils.errors import UserError, require

Grads = Sequence[Tensor | None]  # None for a parameter that is frozen, or that the loss does not use
_ONE_GROUP = "the optimisers of cleanrl_utils.optim take one list of parameters; for groups, use torch.optim's"


def descend(optimiser: Optimizer, loss: Tensor, max_grad_norm: float | None = None) -> Tensor:
    """Take one step down `loss` with any optimiser, and return the gradient's norm before clipping.

    Only that optimiser's parameters get a gradient, which is averaged over torchrun's processes.
    """
    if isinstance(optimiser, Adam):
        return optimiser.descend(loss, max_grad_norm)
    return torch.compiler.disable(_descend_eagerly)(optimiser, loss, max_grad_norm)


def _descend_eagerly(optimiser: Optimizer, loss: Tensor, max_grad_norm: float | None) -> Tensor:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    grads = _averaged(_gradients(loss, parameters))
    norm = _norm(grads)
    for parameter, grad in zip(parameters, _clipped(grads, norm, max_grad_norm, 1e-6), strict=True):
        parameter.grad = None if grad is None else torch.empty_like(parameter).copy_(grad)  # as `backward` lays it out
    optimiser.step()
    optimiser.zero_grad()
    return norm


def set_learning_rate(optimiser: Optimizer, learning_rate: float) -> None:
    """Of every group of parameters, in any optimiser."""
    for group in optimiser.param_groups:
        group["lr"] = learning_rate


def _gradients(loss: Tensor, parameters: list[nn.Parameter]) -> Grads:
    learnt = [parameter for parameter in parameters if parameter.requires_grad]
    found = list(torch.autograd.grad(loss, learnt, allow_unused=True))
    if all(grad is None for grad in found):
        raise UserError("a loss uses none of its optimiser's parameters; a new network needs a new optimiser")
    return [found.pop(0) if parameter.requires_grad else None for parameter in parameters]


def _averaged(grads: Grads) -> Grads:
    shared = distributed.average([grad for grad in grads if grad is not None])
    return [None if grad is None else shared.pop(0) for grad in grads]


def _norm(grads: Grads) -> Tensor:
    return torch.stack([grad.square().sum() for grad in grads if grad is not None]).sum().sqrt()


def _clipped(grads: Grads, norm: Tensor, max_norm: float | None, epsilon: float) -> Grads:
    if not max_norm:
        return grads
    factor = (max_norm / (norm + epsilon)).clamp(max=1)
    return [None if grad is None else grad * factor for grad in grads]


def _keep_rate(adam: "Adam", state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Formats 1 and 2 have no learning rate where a script gave it at each step."""
    state_dict.setdefault(f"{prefix}lr", adam.lr)


class _Moments(nn.Module):
    """A buffer for each parameter, so that the `parameters()` of an agent that holds its optimiser are its own."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        for i, parameter in enumerate(parameters):
            self.register_buffer(str(i), torch.zeros_like(parameter))

    def __getitem__(self, index: int) -> Tensor:
        return getattr(self, str(index))


class _Group(MutableMapping[str, Any]):
    """An optimiser's settings under torch.optim's names, for schedulers."""

    def __init__(self, adam: "Adam") -> None:
        self.adam = adam
        self.attributes = {"params": "learnt", "betas": "betas", "eps": "epsilon", "weight_decay": "weight_decay"}

    def __getitem__(self, key: str) -> Any:
        if key == "lr":
            return self.adam.lr.item()
        return getattr(self.adam, self.attributes[key]) if key in self.attributes else self.adam.notes[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.adam.lr.fill_(value)
        elif key in self.attributes:
            setattr(self.adam, self.attributes[key], value)
        else:
            self.adam.notes[key] = value

    def __delitem__(self, key: str) -> None:
        del self.adam.notes[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["lr", *self.attributes, *self.adam.notes])

    def __len__(self) -> int:
        return 1 + len(self.attributes) + len(self.adam.notes)


class Adam(nn.Module, Optimizer):  # type: ignore[misc]
    """Kingma and Ba 2015. A parameter that is frozen, or that the loss does not use, is left as it is.

    It also has torch.optim's `zero_grad`, `step` and `param_groups`, and takes its schedulers. The learning rate is the
    tensor `lr`, so a new one compiles nothing.
    """

    _opt_called = True  # a scheduler would miss `step`, which `descend` does not call

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float = 1e-3,
        epsilon: float = 1e-8,
        norm_epsilon: float = 1e-6,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        nn.Module.__init__(self)
        self.learnt = list(parameters)
        require(all(isinstance(parameter, Tensor) for parameter in self.learnt), _ONE_GROUP)
        require(all(0 <= beta < 1 for beta in betas), f"Adam's betas must be at least 0 and below 1, not {betas}")
        self.first = _Moments(self.learnt)
        self.second = _Moments(self.learnt)
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64, device=self.learnt[0].device))
        self.lr = nn.Buffer(torch.tensor(float(learning_rate), device=self.learnt[0].device))
        self.betas = betas
        self.epsilon = epsilon
        self.norm_epsilon = norm_epsilon  # added to the gradient's norm when clipping: torch has 1e-6, and optax 0
        self.weight_decay = 0.0
        self.register_load_state_dict_pre_hook(_keep_rate)
        self.notes: dict[str, Any] = {}  # what a scheduler keeps in the group

    def descend(self, loss: Tensor, max_grad_norm: float | None = None, learning_rate: float | None = None) -> Tensor:
        """Take one step down `loss`, at the rate `lr` unless given another. Returns the gradient's norm."""
        grads, go = self._differentiate(loss)
        with torch.no_grad():
            norm = _norm(grads)
            grads = _clipped(grads, norm, max_grad_norm, self.norm_epsilon)
            self._move(grads, self.lr if learning_rate is None else learning_rate, go)
        return norm

    def step(self) -> None:  # type: ignore[override]
        with torch.no_grad():
            self._move(_averaged([parameter.grad for parameter in self.learnt]), self.lr, 1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.learnt:
            parameter.grad = None if set_to_none or parameter.grad is None else torch.zeros_like(parameter)

    @property
    def param_groups(self) -> list[Any]:  # type: ignore[override]
        return [_Group(self)]

    @property
    def defaults(self) -> Any:  # type: ignore[override]
        return _Group(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UserError(_ONE_GROUP)

    def _differentiate(self, loss: Tensor) -> tuple[Grads, Any]:
        """The gradients, and `go`: 1, or a tensor, which if false leaves everything as it is."""
        return _averaged(_gradients(loss, self.learnt)), 1

    def _move(self, grads: Grads, learning_rate: Any, go: Any) -> None:
        beta1, beta2 = self.betas
        self.steps.add_(go)
        steps = self.steps.clamp(min=1)
        step_size = learning_rate * go / (1 - beta1**steps)
        second_correction = 1 / (1 - beta2**steps)
        for i, (parameter, grad) in enumerate(zip(self.learnt, grads, strict=True)):
            if grad is not None:
                first = self.first[i].lerp_(grad, go * (1 - beta1))
                second = self.second[i].lerp_(grad.square(), go * (1 - beta2))
                if self.weight_decay:
                    parameter.mul_(1 - learning_rate * go * self.weight_decay)
                parameter.sub_(step_size * first / ((second * second_correction).sqrt() + self.epsilon))


class RAdam(Adam):
    """Liu et al. 2020: plain momentum until Adam's variance can be trusted, and then Adam's step, rectified."""

    def _move(self, grads: Grads, learning_rate: Any, go: Any) -> None:
        beta1, beta2 = self.betas
        steps = self.steps.add_(1).double()
        step_size = learning_rate / (1 - beta1**steps).float()
        limit = 2 / (1 - beta2) - 1  # of rho, the length of the average that the second moment stands for
        rho = limit - 2 * steps * beta2**steps / (1 - beta2**steps)
        rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).clamp(min=0).sqrt()
        gain = (rectifier * (1 - beta2**steps).sqrt()).float()
        for i, (parameter, grad) in enumerate(zip(self.learnt, grads, strict=True)):
            if grad is not None:
                first = self.first[i].lerp_(grad, 1 - beta1)
                second = self.second[i].lerp_(grad.square(), 1 - beta2)
                if self.weight_decay:
                    parameter.mul_(1 - learning_rate * self.weight_decay)
                parameter.sub_(step_size * first * torch.where(rho > 5, gain / (second.sqrt() + self.epsilon), 1))


class AdamW(Adam):
    """Loshchilov and Hutter 2019. `scaled` is fp16's loss scaling: a step that overflows changes only the scale."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        weight_decay: float,
        scaled: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__(parameters, learning_rate, betas=betas)
        self.weight_decay = weight_decay
        self.scaled = scaled
        self.loss_scale = nn.Buffer(torch.tensor(2.0**16, device=self.steps.device))

    def _differentiate(self, loss: Tensor) -> tuple[Grads, Any]:
        if not self.scaled:
            return super()._differentiate(loss)
        grads, _ = super()._differentiate(loss * self.loss_scale)
        grads = [None if grad is None else grad / self.loss_scale for grad in grads]
        go = _norm(grads).isfinite()
        self.loss_scale.mul_(torch.where(go, 2 ** (1 / 2000), 0.5))  # it doubles over 2000 steps without an overflow
        return [None if grad is None else torch.where(go, grad, 0) for grad in grads], go
