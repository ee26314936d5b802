"""Adam, RAdam and AdamW that, unlike torch.optim's, compile into one graph with the loss and its gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cleanrl_utils import compat, distributed


def _zeros_like(parameters: list[nn.Parameter]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in parameters)


def _norm(grads: Sequence[Tensor | None]) -> Tensor:
    return torch.stack([grad.square().sum() for grad in grads if grad is not None]).sum().sqrt()


def _scaled(grads: Sequence[Tensor | None], factor: Tensor) -> list[Tensor | None]:
    return [None if grad is None else grad * factor for grad in grads]


class Adam(nn.Module):
    """Kingma and Ba 2015. A parameter that the loss does not use is left as it is.

    The learning rate is the tensor `lr`, to be scheduled with `lr.fill_()`. Without one, pass it to each `descend`.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | None = None,
        epsilon: float = 1e-8,
        norm_epsilon: float = 1e-6,
    ) -> None:
        super().__init__()
        self.learnt = list(parameters)
        self.first = _zeros_like(self.learnt)
        self.second = _zeros_like(self.learnt)
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64, device=self.learnt[0].device))
        if learning_rate is not None:
            self.lr = nn.Buffer(torch.tensor(float(learning_rate), device=self.learnt[0].device))
        self.epsilon = epsilon
        self.norm_epsilon = norm_epsilon  # added to the gradient's norm when clipping: torch has 1e-6, and optax 0

    def descend(self, loss: Tensor, max_grad_norm: float | None = None, learning_rate: float | None = None) -> Tensor:
        """Take one step down `loss`, and return the gradient's norm before clipping."""
        grads = torch.autograd.grad(loss, self.learnt, allow_unused=True)
        return self._move(self.learnt, grads, max_grad_norm, self.lr if learning_rate is None else learning_rate)

    @torch.no_grad()
    def _move(
        self,
        parameters: list[nn.Parameter],
        grads: Sequence[Tensor | None],
        max_grad_norm: float | None,
        learning_rate: Any,
        weight_decay: float = 0.0,
        go: Any = 1,  # or a tensor, which if false leaves everything as it is
    ) -> Tensor:
        norm = _norm(grads)
        if max_grad_norm:
            grads = _scaled(grads, (max_grad_norm / (norm + self.norm_epsilon)).clamp(max=1))
        self.steps.add_(go)
        steps = self.steps.clamp(min=1)
        step_size = learning_rate * go / (1 - 0.9**steps)
        second_correction = 1 / (1 - 0.999**steps)
        for parameter, grad, first, second in zip(parameters, grads, self.first, self.second, strict=True):
            if grad is not None:
                first.lerp_(grad, go * (1 - 0.9))
                second.lerp_(grad.square(), go * (1 - 0.999))
                if weight_decay:
                    parameter.mul_(1 - learning_rate * go * weight_decay)
                parameter.sub_(step_size * first / ((second * second_correction).sqrt() + self.epsilon))
        return norm

    minimise = compat._minimise


class RAdam(Adam):
    """Liu et al. 2020: plain momentum until Adam's variance can be trusted, and then Adam's step, rectified."""

    def descend(self, loss: Tensor, max_grad_norm: float | None = None, learning_rate: float | None = None) -> Tensor:
        grads: Sequence[Tensor | None] = torch.autograd.grad(loss, self.learnt, allow_unused=True)
        with torch.no_grad():
            norm = _norm(grads)
            if max_grad_norm:
                grads = _scaled(grads, (max_grad_norm / (norm + self.norm_epsilon)).clamp(max=1))
            steps = self.steps.add_(1).double()
            step_size = (self.lr if learning_rate is None else learning_rate) / (1 - 0.9**steps).float()
            limit = 2 / (1 - 0.999) - 1  # of rho, the length of the average that the second moment stands for
            rho = limit - 2 * steps * 0.999**steps / (1 - 0.999**steps)
            rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).clamp(min=0).sqrt()
            gain = (rectifier * (1 - 0.999**steps).sqrt()).float()
            for parameter, grad, first, second in zip(self.learnt, grads, self.first, self.second, strict=True):
                if grad is not None:
                    first.lerp_(grad, 1 - 0.9)
                    second.lerp_(grad.square(), 1 - 0.999)
                    parameter.sub_(step_size * first * torch.where(rho > 5, gain / (second.sqrt() + self.epsilon), 1))
        return norm


class AdamW(Adam):
    """Loshchilov and Hutter 2019, with gradients averaged over torchrun's processes, and fp16's loss scaling."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float, scaled: bool = False) -> None:
        super().__init__(parameters, learning_rate=0.0)
        self.weight_decay = weight_decay
        self.scaled = scaled
        self.loss_scale = nn.Buffer(torch.tensor(2.0**16, device=self.steps.device))

    def descend(self, loss: Tensor, max_grad_norm: float | None = None, learning_rate: float | None = None) -> Tensor:
        """The same. A scaled step that overflows changes only the scale."""
        found = torch.autograd.grad(loss * self.loss_scale if self.scaled else loss, self.learnt, allow_unused=True)
        shared = distributed.average([grad for grad in found if grad is not None])
        go: Any = 1
        if self.scaled:  # the scale halves on an overflow, and doubles over 2000 steps without one
            shared = [grad / self.loss_scale for grad in shared]
            go = _norm(shared).isfinite()
            shared = [torch.where(go, grad, 0) for grad in shared]
            self.loss_scale.mul_(torch.where(go, 2 ** (1 / 2000), 0.5))
        grads = [None if grad is None else shared.pop(0) for grad in found]
        rate = self.lr if learning_rate is None else learning_rate
        return self._move(self.learnt, grads, max_grad_norm, rate, self.weight_decay, go)
