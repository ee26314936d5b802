"""What Isaac Lab and mjlab share: observation groups, reward terms, scores, staggered starts and NaN recovery."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.envs.common.bridge import Bridge
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require

Step = tuple[Tensor, Tensor, Tensor, Tensor]  # true next observation, reward, terminated, truncated
_LARGEST = 1e10  # of an observation or a reward, in a simulation that has not blown up


def seconds(steps: int, dt: float) -> float:
    """The `episode_length_s` for a time limit of `steps`, since a task rounds it up to whole steps."""
    return (steps - 0.5) * dt


def _vector(size: int) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, (size,))


class LabBridge(Bridge):
    """A simulator supplies `begin_all`, `begin` and `advance`.

    An observation is the group called `actor`, followed by the one called "critic" if the task has it.
    """

    finite_horizon = False  # whether the task's time limit is the end of its world
    reward_dt = 1.0  # what the task multiplies its weighted reward terms by

    def __init__(self, env: Any, actor: str, backend: str, training: bool, restarts: Restarts, device: Any) -> None:
        self.lab = env
        self.training = training
        spaces = env.single_observation_space.spaces
        self.groups = [name for name in (actor, "critic") if name in spaces]
        shapes: list[Any] = [spaces[name].shape or () for name in self.groups]
        flat = actor in spaces and all(len(shape) == 1 for shape in shapes)
        require(flat, f"--env-id: the task's {actor} and critic groups must be vectors, not images or separate terms")
        require(env.max_episode_length > 0, "--env-id: the task has no time limit; give --max-episode-steps")
        observations = _vector(sum(shape[0] for shape in shapes))
        actions = _vector(env.single_action_space.shape[0])
        super().__init__(env.num_envs, observations, actions, (), backend=backend, time_limit=env.max_episode_length)
        self.metadata["actor_obs_size"] = shapes[0][0]
        self.metadata["raw_observation_space"] = gym.spaces.Dict({actor: _vector(shapes[0][0])})
        self.limits = torch.tensor(restarts.limits(self.num_envs, self.time_limit)[1], device=device)

    def begin_all(self) -> Tensor:
        """Reset every env, and return the observations."""
        raise NotImplementedError

    def begin(self, ended: Tensor, obs: Tensor) -> Tensor:
        """Reset the envs that have `ended`, and return `obs` with their first observations in place."""
        raise NotImplementedError

    def advance(self, actions: Tensor) -> Step:
        """The rewards and the flags may be the simulator's own memory."""
        raise NotImplementedError

    def join(self, groups: dict[str, Tensor]) -> Tensor:
        return torch.cat([groups[name] for name in self.groups], dim=1).float()

    def start_all(self) -> Tensor:
        self.obs = self.begin_all().nan_to_num(0, 0, 0)
        self.returns = torch.zeros(self.num_envs, device=self.limits.device)
        self.lengths = torch.zeros_like(self.limits)
        self.staggered = torch.full_like(self.limits, self.training, dtype=torch.bool)  # these time out early
        if self.training:
            self.lab.episode_length_buf.random_(self.time_limit)
        return self.obs

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, fell, timed_out = self.advance(actions)
        sound = (obs.abs() < _LARGEST).all(1) & (rewards.abs() < _LARGEST)  # any other is cut at its last good state
        rewards = torch.where(sound, rewards, 0)
        returns = self.returns + rewards
        lengths = self.lengths + 1
        terminated = (fell | timed_out if self.finite_horizon else fell) & sound
        truncated = timed_out | ~sound | (lengths >= self.limits)
        ended = terminated | truncated
        info = {
            "final_obs": torch.where(sound[:, None], obs, self.obs),
            "_final_obs": ended,
            "episode": {"r": returns, "l": lengths},
            "_episode": ended & sound & (self.limits == self.time_limit) & (fell | ~self.staggered),
            "nonfinite": ~sound,
            "means": self._reward_terms(sound),
        }
        self.obs = self.begin(ended, obs).nan_to_num(0, 0, 0)
        self.returns = torch.where(ended, 0, returns)
        self.lengths = torch.where(ended, 0, lengths)
        self.staggered = self.staggered & ~ended
        self.steps += 1
        return self.obs, rewards, terminated, truncated, info

    def _reward_terms(self, sound: Tensor) -> dict[tuple[str, ...], Tensor]:
        """Each term's mean over the envs. They add up to the mean reward."""
        manager = getattr(self.lab, "reward_manager", None)  # Isaac Lab's "direct" tasks have none
        if manager is None:
            return {}
        terms = torch.where(sound[:, None], manager._step_reward, 0)  # the public way waits for the GPU at each number
        return {tuple(f"reward/{name}" for name in manager.active_terms): self.reward_dt * terms.mean(0)}
