"""EnvPool's C++ ports of Playground's robot tasks."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import pools
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs._host import HostBridge, Step
from cleanrl_utils.envs.limits import Restarts

# The G1 and T1 joystick ports take these reward weights, and a switch for the pushes.
_WEIGHTS = "energy action_rate torques pose tracking_ang_vel tracking_lin_vel feet_phase ang_vel_xy orientation"


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def options_for(task: playground_task.Task) -> tuple[dict[str, Any], list[str]]:
    """The port's options for this task's config, and the changed keys that it has no option for."""
    ours: Any = _flat(task.config.to_dict())
    stock: Any = _flat(playground_task.default_config(task.name, "jax").to_dict())
    changed = {
        key: ours.get(key) for key in ours.keys() | stock.keys() if not np.array_equal(ours.get(key), stock.get(key))
    }
    options = {}
    if task.name.startswith(("G1Joystick", "T1Joystick")):
        options["push_enable"] = changed.pop("push_config.enable", True)
        if not options["push_enable"]:
            changed.pop("push_config.magnitude_range", None)
        for name in _WEIGHTS.split():
            if f"reward_config.scales.{name}" in changed:
                options[f"{name}_scale"] = changed.pop(f"reward_config.scales.{name}")
    return options, sorted(changed.keys() - {"action_repeat", "episode_length"})


def _observation(obs: Any) -> np.ndarray:
    return obs["privileged_state"] if isinstance(obs, dict) else obs  # it begins with "state"


class PortBridge(HostBridge):
    """Resets are explicit, so no step is a reset."""

    def __init__(
        self, task: playground_task.Task, args: Any, count: int, stream: tuple[int, ...], restarts: Restarts
    ) -> None:
        self.env_id = f"playground/{task.name}"
        self.options = options_for(task)[0] | {"max_episode_steps": 2**31 - 1}  # the bridge keeps the time limit
        self.repeat = task.config.action_repeat
        self.pool = pools.make(self.env_id, [0], **self.options)
        obs = self.pool.reset()[0]
        actions = gym.spaces.Box(-1, 1, self.pool.action_space.shape)
        time_limit = math.ceil((args.max_episode_steps or task.config.episode_length) / self.repeat)
        super().__init__(
            count, _observation(obs).shape[1], actions, stream, restarts, backend="envpool", time_limit=time_limit
        )
        self.metadata["actor_obs_size"] = seen = (obs["state"] if isinstance(obs, dict) else obs).shape[1]
        self.metadata["raw_observation_space"] = playground_task._observed(seen, isinstance(obs, dict))

    def _start(self) -> np.ndarray:
        seeds = np.random.SeedSequence([self.seed, *self.stream, self.round]).generate_state(self.num_envs)
        self.pool = None  # the old one must go first: there may not be room for both
        self.pool = pools.make(self.env_id, (seeds >> 1).tolist(), **self.options)
        return super()._start()

    def _begin(self, ids: np.ndarray) -> np.ndarray:
        obs, info = self.pool.reset(ids.astype(np.int32))
        return np.nan_to_num(_observation(obs), posinf=0, neginf=0)[np.argsort(info["env_id"])]

    def _advance(self, actions: np.ndarray) -> Step:
        obs = np.empty_like(self.obs)
        rewards = np.zeros(self.num_envs, np.float32)
        done = np.zeros(self.num_envs, bool)
        for _ in range(self.repeat):
            if len(ids := np.flatnonzero(~done).astype(np.int32)):
                seen, reward, terminated, _, info = self.pool.step(actions[ids], ids)
                obs[info["env_id"]] = _observation(seen)
                done[info["env_id"]] = terminated
                rewards[info["env_id"]] += reward
        return obs, rewards.astype(float), done, np.zeros_like(done)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
