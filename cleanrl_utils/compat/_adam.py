"""The four forms of Adam that scripts had, and their way to load weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import optim


class PpoAdam(optim.Adam):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, 0.0, epsilon=1e-5)

    def step(self, parameters: list[nn.Parameter], grads: tuple[Tensor, ...], max_grad_norm: float) -> None:
        self._move(parameters, grads, max_grad_norm, self.lr)


class DdpgAdam(optim.Adam):
    def __init__(self, network: nn.Module) -> None:
        super().__init__(network.parameters())


class PlaygroundAdam(optim.Adam):
    def __init__(self, parameters: list[nn.Parameter], learning_rate: float, epsilon: float = 1e-8) -> None:
        super().__init__(parameters, learning_rate, epsilon, norm_epsilon=0)


class AdamW(optim.AdamW):
    def __init__(self, network: nn.Module) -> None:
        super().__init__(network.parameters(), weight_decay=0.0)

    def minimise(self, loss: Tensor, network: nn.Module, args: Any, scaled: bool = False) -> Tensor:
        self.weight_decay, self.scaled = args.weight_decay, scaled
        return self.descend(loss, args.max_grad_norm if args.use_grad_norm_clipping else None)


def minimise(adam: optim.Adam, loss: Tensor, *inputs: Any, **keywords: Any) -> None:
    """DDPG's took (loss, network, learning_rate), and Playground's (loss, parameters, max_grad_norm)."""
    name = "max_grad_norm" if hasattr(adam, "lr") else "learning_rate"
    adam.descend(loss, **{name: inputs[1] if len(inputs) > 1 else keywords.get(name)})


def load_weights(module: nn.Module, arrays: dict[str, np.ndarray], prefix: str = "") -> None:
    names = [name for name in arrays if name.startswith(prefix)]
    module.load_state_dict({name.removeprefix(prefix): torch.from_numpy(arrays[name]) for name in names})
