"""Isaac Lab, whose tensors stay on the GPU."""

import importlib.util
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.envs.common.bridge import Bridge
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings

INSTALL = """Isaac Lab needs an NVIDIA GPU and a Python 3.11 environment of its own. In a new one:
    pip install 'isaaclab[isaacsim,all]==2.3.2.post1'    # with the package index that its guide names
    pip install --no-deps . && pip install tyro psutil google-crc32c"""


class IsaacSim:
    """Isaac Lab, written against its 2.3 source. A process can hold only one, so evaluation borrows it."""

    running: ClassVar["IsaacSim | None"] = None
    backend = "isaac"

    def __init__(self, settings: Settings, count: int, device: torch.device) -> None:
        require(importlib.util.find_spec("isaaclab"), INSTALL)
        require(settings.env_backend == "auto", f"--env-backend must be auto for {settings.env_id}")
        from isaaclab.app import AppLauncher

        self.app = AppLauncher(headless=True, device=str(device)).app  # the tasks cannot be imported before this
        from isaaclab_tasks.utils.parse_cfg import parse_env_cfg

        try:
            config = parse_env_cfg(settings.env_id, device=str(device), num_envs=count)
        except gym.error.Error as error:
            raise UserError(f"--env-id {settings.env_id}: {error}") from None
        config.seed = int(np.random.SeedSequence([settings.seed, machine.rank()]).generate_state(1)[0]) >> 1
        if settings.max_episode_steps:  # the task rounds this up to whole steps
            config.episode_length_s = (settings.max_episode_steps - 0.5) * config.sim.dt * config.decimation
        wrapped: Any = gym.make(settings.env_id, cfg=config, render_mode=None)
        self.env = wrapped.unwrapped
        spaces = self.env.single_observation_space.spaces
        self.groups = [name for name in ("policy", "critic") if name in spaces]
        flat = all(isinstance(spaces[name], gym.spaces.Box) and len(spaces[name].shape) == 1 for name in self.groups)
        require(flat, f"--env-id {settings.env_id} must observe vectors, not images or separate terms")
        self.obs_size, self.critic_obs_size = spaces["policy"].shape[0], sum(spaces[x].shape[0] for x in self.groups)
        self.space = gym.spaces.Box(-np.inf, np.inf, self.env.single_action_space.shape)
        self.count, self.time_limit = count, self.env.max_episode_length
        self.reset_envs, self.env._reset_idx = self.env._reset_idx, self.observe_then_reset
        IsaacSim.running = self

    def join(self, groups: dict[str, Tensor]) -> Tensor:
        return torch.cat([groups[name] for name in self.groups], dim=1).float()

    def observe(self) -> Tensor:
        manager = getattr(self.env, "observation_manager", None)  # the "direct" tasks have none
        return self.join(manager.compute() if manager else self.env._get_observations())

    def observe_then_reset(self, ids: Tensor) -> None:
        """Isaac Lab resets inside its step, before it observes. This keeps the true last observation."""
        self.last_obs = self.observe() if self.stepping else None
        self.reset_envs(ids)

    def seed(self, entropy: list[int]) -> None:
        """Start every env again. Isaac Lab draws from torch's global generator, which is the learner's to seed."""
        self.stepping = False
        self.obs = self.join(self.env.reset()[0])
        self.fresh = torch.ones(self.count, dtype=torch.bool, device=self.obs.device)

    def stagger(self) -> None:
        self.env.episode_length_buf.random_(self.time_limit)

    def step(self, actions: Tensor) -> list[Tensor]:
        self.stepping, self.last_obs = True, None
        groups, rewards, terminated, truncated, _ = self.env.step(actions)
        self.obs, self.fresh = self.join(groups), terminated | truncated
        next_obs = self.obs if self.last_obs is None else torch.where(self.fresh[:, None], self.last_obs, self.obs)
        return [next_obs, rewards.clone(), terminated.clone(), truncated.clone()]  # it reuses these three

    def reset(self, ended: Tensor) -> Tensor:
        if (cut := ended & ~self.fresh).any():  # a short or broken episode, which the task knows nothing of
            self.reset_envs(cut.nonzero().flatten())
            self.obs = torch.where(cut[:, None], self.observe(), self.obs)
        return self.obs.nan_to_num(0, 0, 0)

    def state_dict(self) -> None:
        return None

    def restore(self, state: None) -> bool:
        return False

    def close(self) -> None:
        if IsaacSim.running:
            IsaacSim.running = None
            self.env.close()


class IsaacBridge(Bridge):
    """`metadata["shared"]` says that evaluating ends the training episodes, since both have the one simulator."""

    def __init__(
        self, settings: Settings, training: bool, count: int, restarts: Restarts, device: torch.device
    ) -> None:
        self.owner = IsaacSim.running is None
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the task seeds torch as it is built
            self.sim = IsaacSim.running or IsaacSim(settings, count, device)
        space = gym.spaces.Box(-np.inf, np.inf, (self.sim.critic_obs_size,))
        super().__init__(self.sim.count, space, self.sim.space, (), backend="isaac", time_limit=self.sim.time_limit)
        self.metadata |= {"actor_obs_size": self.sim.obs_size, "shared": True}
        self.metadata["raw_observation_space"] = gym.spaces.Dict(
            policy=gym.spaces.Box(-np.inf, np.inf, (self.sim.obs_size,))
        )
        self.training = training
        self.limits = torch.tensor(restarts.limits(self.num_envs, self.time_limit)[1], device=device)

    def start_all(self) -> Tensor:
        self.sim.seed([])
        self.returns = torch.zeros(self.num_envs, device=self.limits.device)
        self.lengths = torch.zeros_like(self.limits)
        self.staggered = torch.full_like(self.limits, self.training, dtype=torch.bool)  # these time out early
        self.obs = self.sim.reset(torch.ones_like(self.staggered))
        if self.training:
            self.sim.stagger()
        return self.obs

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated = self.sim.step(actions)
        broken = ~((obs.abs() < 1e10).all(1) & (rewards.abs() < 1e10))  # cut the episode at its last good state
        rewards = torch.where(broken, 0, rewards)
        terminated = terminated & ~broken
        returns = self.returns + rewards
        lengths = self.lengths + 1
        truncated = truncated | broken | (lengths >= self.limits)
        ended = terminated | truncated
        info = {"final_obs": torch.where(broken[:, None], self.obs, obs), "_final_obs": ended, "nonfinite": broken}
        scored = ended & ~broken & (self.limits == self.time_limit) & (terminated | ~self.staggered)
        self.obs = self.sim.reset(ended)
        self.returns = torch.where(ended, 0, returns)
        self.lengths = torch.where(ended, 0, lengths)
        self.staggered = self.staggered & ~ended
        self.steps += 1
        return (
            self.obs,
            rewards,
            terminated,
            truncated,
            info | {"episode": {"r": returns, "l": lengths}, "_episode": scored},
        )

    def close_extras(self, **kwargs: Any) -> None:
        if self.owner:
            self.sim.close()
