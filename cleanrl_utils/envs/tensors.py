"""A vector env of NumPy arrays, seen through tensors on the learner's device."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.envs import last_observations


class ToTorch(VectorWrapper):
    """Observations and rewards become float32. Unlike Gymnasium's NumpyToTorch, it takes `final_obs` along."""

    def __init__(self, env: VectorEnv, device: torch.device) -> None:
        super().__init__(env)
        self.device = device
        self.space: Any = env.single_action_space

    def _floats(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).to(self.device)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._floats(obs), info

    @machine.one_torch_thread()
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        shaped = actions.detach().cpu().numpy().reshape(self.num_envs, *self.space.shape)
        inside = shaped.clip(self.space.low, self.space.high)  # float32 may have rounded past a bound
        obs, rewards, terminated, truncated, info = self.env.step(inside)
        if "final_obs" in info:
            info["final_obs"] = self._floats(last_observations(obs, info))
        terminated, truncated = (torch.tensor(flags, device=self.device) for flags in (terminated, truncated))
        return self._floats(obs), self._floats(rewards), terminated, truncated, info
