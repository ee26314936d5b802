"""EnvPool's threads in place of a stock Gymnasium or dm_control task."""

from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs.common.bridge import HostBridge, Step
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.gymnasium.share import Description, as_actions, box_keys
from cleanrl_utils.envs.limits import Restarts


class EnvPoolBridge(HostBridge):
    """It gives Gymnasium's observation vector. Resets are explicit, so no step is a reset."""

    def __init__(self, env_id: str, task: Description, count: int, stream: tuple[int, ...], restarts: Restarts) -> None:
        obs_size = gym.spaces.flatdim(task.observation_space)
        setup = {"backend": "envpool", "time_limit": task.time_limit}
        super().__init__(count, obs_size, task.action_space, stream, restarts, **setup)
        self.metadata["raw_observation_space"] = task.observation_space
        self.env_id = env_id
        self.keys = box_keys(task.observation_space)
        self.pool: Any = None

    def flatten(self, obs: Any) -> np.ndarray:
        parts = [obs[key] for key in self.keys] if self.keys else [obs]  # EnvPool has more keys, in another order
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=float)

    def start_all(self) -> np.ndarray:
        self.pool = None
        return super().start_all()

    def begin(self, ids: np.ndarray) -> np.ndarray:
        if self.pool is None:  # a pool takes seeds only when it is made, and the first reset is of every env
            limit = self.time_limit + 1  # beyond ours, because it hides a termination that falls on its last step
            self.pool = pools.make(self.env_id, self.seeds(ids), max_episode_steps=limit)
        obs, info = self.pool.reset(ids.astype(np.int32))
        return self.flatten(obs)[np.argsort(info["env_id"])]

    def advance(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.pool.step(as_actions(actions, self.single_action_space))
        return self.flatten(obs), rewards.astype(float), terminated, truncated.copy()

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
