"""The part of DDPG's released names that is in torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.compat._adam import DdpgAdam, load_weights
from cleanrl_utils.compat._binding import Bound, bind


def update(script: Any, agent: Any, batches: dict[str, Tensor], args: Any) -> Tensor:
    return torch.stack(list(script.gradient_steps(agent, batches, args).values()))


class Learner(Bound):
    """The agent on its device, taking NumPy arrays."""

    def __init__(self, envs: Any, args: Any) -> None:
        torch.manual_seed(args.seed)
        self.args, self.device = args, torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.agent = self.script.Agent(envs.obs_size, envs.low, envs.high, args).to(self.device)
        self.act, self.compiled = self.agent.actor.act, args.compile and machine.can_compile()
        self.step = (
            machine.compile_torch(self.script.update, self.device.type == "cuda")
            if self.compiled
            else self.script.update
        )

    def update(self, batches: dict[str, np.ndarray]) -> Tensor:
        tensors = {name: torch.from_numpy(column).to(self.device) for name, column in batches.items()}
        return self.step(self.agent, tensors, self.args)

    def is_finite(self) -> bool:
        return all(x.isfinite().all() for x in self.agent.parameters())

    def policy_dict(self) -> dict[str, Any]:
        return self.agent.actor.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self.agent.state_dict()

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        load_weights(self.agent, arrays)


def adapters(script: Any) -> dict[str, Any]:
    return bind(script, update, Learner, load_weights, Adam=DdpgAdam)
