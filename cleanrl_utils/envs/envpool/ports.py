"""EnvPool's C++ ports of Playground's robot tasks."""

import math
import re
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.common.bridge import HostBridge, Step
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.flags import Settings

# From a config's keys to a port's names for them, applied in this order. A key that none matches is not passed on.
_RENAMED = [
    (r"reward_config\.scales\.(\w+)", r"\1_scale"),
    (r"reward_config\.(\w+)", r"\1"),
    (r"(?:noise_config|obs_noise)\.(?:scales\.)?(\w+)", r"noise_\1"),
    (r"command_config\.([ab])", r"command_\1"),
    (r"(?:command_config\.)?(lin_vel_x|lin_vel_y|ang_vel_yaw)", r"\1"),
    (r"push_config\.(enable|interval|magnitude)(?:_range)?", r"push_\1"),
    (r"(Kp|Kd|action_scale|ctrl_dt|sim_dt|soft_joint_pos_limit_factor)", r"\1"),
]


def _as_options(key: str, value: Any) -> dict[str, Any]:
    """A port takes a range as its two ends, and a longer list item by item."""
    matches = (match.expand(name).lower() for pattern, name in _RENAMED if (match := re.fullmatch(pattern, key)))
    if not (name := next(matches, None)):
        return {}
    if not np.ndim(value):
        return {name: value}
    ends = ("_min", "_max") if len(value) == 2 else range(len(value))
    return {f"{name}{end}": item for end, item in zip(ends, value, strict=True)}


def options_for(task: playground_task.Task) -> tuple[dict[str, Any], list[str]]:
    """The port's options for this task's config, and the changed keys that it has no option for."""
    ours = playground_task.flattened(task.config.to_dict())
    stock = playground_task.flattened(playground_task.default_config(task.name, "jax").to_dict())
    offered = pools.options_of(f"playground/{task.name}").items()
    options: dict[str, Any] = {}
    refused = []
    for key in sorted((ours.keys() | stock.keys()) - {"action_repeat", "episode_length"}):
        value: Any = ours.get(key)
        default: Any = stock.get(key)
        if not np.array_equal(value, default):
            defaults = _as_options(key, default)
            changed = _as_options(key, value)
            if defaults and defaults.items() <= offered and changed.keys() == defaults.keys():
                options |= changed
            else:
                refused.append(key)
    return options, refused


def _observation(obs: Any) -> np.ndarray:
    return obs["privileged_state"] if isinstance(obs, dict) else obs  # it begins with "state"


class PortBridge(HostBridge):
    """Resets are explicit, so no step is a reset."""

    def __init__(
        self, task: playground_task.Task, settings: Settings, count: int, stream: tuple[int, ...], restarts: Restarts
    ) -> None:
        self.env_id = f"playground/{task.name}"
        self.options = options_for(task)[0] | {"max_episode_steps": 2**31 - 1}  # the bridge keeps the time limit
        self.config = task.config
        self.repeat = task.config.action_repeat
        self.last_info: dict[str, Any] = {}
        self.pool = pools.make(self.env_id, [0], **self.options)
        obs = self.pool.reset()[0]
        limit = settings.action_limit
        actions = gym.spaces.Box(-limit, limit, self.pool.action_space.shape)
        time_limit = math.ceil((settings.max_episode_steps or task.config.episode_length) / self.repeat)
        super().__init__(
            count, _observation(obs).shape[1], actions, stream, restarts, backend="envpool", time_limit=time_limit
        )
        self.metadata["actor_obs_size"] = seen = (obs["state"] if isinstance(obs, dict) else obs).shape[1]
        self.metadata["raw_observation_space"] = playground_task.observed(seen, isinstance(obs, dict))

    def start_all(self) -> np.ndarray:
        seeds = np.random.SeedSequence([self.seed, *self.stream, self.round]).generate_state(self.num_envs)
        self.pool = None  # the old one must go first: there may not be room for both
        self.pool = pools.make(self.env_id, (seeds >> 1).tolist(), **self.options)
        return super().start_all()

    def begin(self, ids: np.ndarray) -> np.ndarray:
        obs, info = self.pool.reset(ids.astype(np.int32))
        return np.nan_to_num(_observation(obs), posinf=0, neginf=0)[np.argsort(info["env_id"])]

    def advance(self, actions: np.ndarray) -> Step:
        obs = np.empty_like(self.obs)
        rewards = np.zeros(self.num_envs, np.float32)
        done = np.zeros(self.num_envs, bool)
        for _ in range(self.repeat):
            if len(ids := np.flatnonzero(~done).astype(np.int32)):
                seen, reward, terminated, _, info = self.pool.step(actions[ids], ids)
                obs[info["env_id"]] = _observation(seen)
                done[info["env_id"]] = terminated
                rewards[info["env_id"]] += reward
                self.last_info = info
        return obs, rewards.astype(float), done, np.zeros_like(done)

    def reward_terms(self, names: list[str]) -> torch.Tensor:
        """[env, term], weighted, of the last step. The action repeat must be 1."""
        terms = np.stack([self.last_info[f"reward_{name}"] for name in names], axis=1, dtype=np.float32)
        return torch.from_numpy(terms[np.argsort(self.last_info["env_id"])])

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
