"""EnvPool's threads in place of a stock Gymnasium or dm_control task."""

from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs.common.bridge import HostBridge, Step
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.envpool.tape import Tape
from cleanrl_utils.envs.gymnasium.share import Description, as_actions, box_keys
from cleanrl_utils.envs.limits import Restarts

_RANDOM_AT_EACH_STEP = "LunarLander"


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
        self.tape = Tape(count)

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
            self.tape = Tape(self.num_envs)
        else:
            self.tape.reset(ids, afresh=not self.env_id.startswith(_RANDOM_AT_EACH_STEP))
        obs, info = self.pool.reset(ids.astype(np.int32))
        return self.flatten(obs)[np.argsort(info["env_id"])]

    def advance(self, actions: np.ndarray) -> Step:
        actions = as_actions(actions, self.single_action_space)
        self.tape.step(actions)
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        return self.flatten(obs), rewards.astype(float), terminated, truncated.copy()

    def save_episodes(self) -> dict[str, Any] | None:
        return {"counters": self.counters(), "tape": self.tape.state_dict()} if self.pool is not None else None

    def restore_episodes(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        if not saved or "tape" not in saved or saved["counters"]["obs"].shape != self.obs.shape:
            return None
        obs = self.start_all()

        def take(outcome: tuple[Any, ...]) -> None:
            obs[outcome[-1]["env_id"]] = self.flatten(outcome[0])

        def reset(ids: np.ndarray) -> None:
            take(self.pool.reset(ids))

        self.tape.play(saved["tape"], reset, lambda actions, ids: take(self.pool.step(actions, ids)), reset)
        self.restore_counters(saved["counters"])
        return obs if np.array_equal(obs, self.obs) else None

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
