"""Isaac Lab, written against its 2.3 source."""

import importlib.util
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.envs.labs.bridge import LabBridge, Step, seconds
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings

INSTALL = """Isaac Lab needs an NVIDIA GPU and a Python 3.11 environment of its own. In a new one:
    pip install 'isaaclab[isaacsim,all]==2.3.2.post1'    # with the package index that its guide names
    pip install --no-deps . && pip install tyro psutil google-crc32c"""


class IsaacSim:
    """The app and its task. A process can hold only one, so evaluation borrows it."""

    running: ClassVar["IsaacSim | None"] = None

    def __init__(self, settings: Settings, count: int, device: torch.device) -> None:
        require(importlib.util.find_spec("isaaclab"), INSTALL)
        from isaaclab.app import AppLauncher

        self.app = AppLauncher(headless=True, device=str(device)).app  # the tasks cannot be imported before this
        from isaaclab_tasks.utils.parse_cfg import parse_env_cfg

        try:
            config = parse_env_cfg(settings.env_id, device=str(device), num_envs=count)
        except gym.error.Error as error:
            raise UserError(f"--env-id {settings.env_id}: {error}") from None
        config.seed = int(np.random.SeedSequence([settings.seed, machine.rank()]).generate_state(1)[0]) >> 1
        if settings.max_episode_steps:
            config.episode_length_s = seconds(settings.max_episode_steps, config.sim.dt * config.decimation)
        made: Any = gym.make(settings.env_id, cfg=config, render_mode=None)
        self.env = made.unwrapped
        self.reset_envs = self.env._reset_idx
        self.env._reset_idx = self._observe_then_reset
        self.stepping = False
        self.last_groups: dict[str, Tensor] | None = None
        IsaacSim.running = self

    def observe(self) -> dict[str, Tensor]:
        manager = getattr(self.env, "observation_manager", None)  # the "direct" tasks have none
        return manager.compute() if manager else self.env._get_observations()

    def _observe_then_reset(self, ids: Tensor) -> None:
        """Isaac Lab resets inside its step, before it observes. This keeps the true last observation."""
        if self.stepping:
            self.last_groups = {name: x.clone() for name, x in self.observe().items() if isinstance(x, Tensor)}
        self.reset_envs(ids)

    def close(self) -> None:
        if IsaacSim.running:
            IsaacSim.running = None
            self.env.close()


class IsaacBridge(LabBridge):
    """`metadata["shared"]` says that evaluating ends the training episodes, since both have the one simulator.

    Isaac Lab draws from torch's global generator, which is the learner's to seed.
    """

    def __init__(
        self, settings: Settings, training: bool, count: int, restarts: Restarts, device: torch.device
    ) -> None:
        self.owner = IsaacSim.running is None
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the task seeds torch as it is built
            self.sim = IsaacSim.running or IsaacSim(settings, count, device)
        super().__init__(self.sim.env, "policy", "isaac", training, restarts, device)
        self.metadata["shared"] = True
        self.reward_dt = self.lab.step_dt

    def begin_all(self) -> Tensor:
        self.sim.stepping = False
        return self.join(self.lab.reset()[0])

    def advance(self, actions: Tensor) -> Step:
        self.sim.stepping = True
        self.sim.last_groups = None
        groups, rewards, terminated, truncated, _ = self.lab.step(actions)
        self.after_resets = obs = self.join(groups)
        self.fresh = terminated | truncated
        if self.sim.last_groups:
            obs = torch.where(self.fresh[:, None], self.join(self.sim.last_groups), obs)
        return obs, rewards, terminated, truncated

    def begin(self, ended: Tensor, obs: Tensor) -> Tensor:
        if not (cut := ended & ~self.fresh).any():  # a short or broken episode, which the task knows nothing of
            return self.after_resets
        self.sim.reset_envs(cut.nonzero().flatten())
        return torch.where(cut[:, None], self.join(self.sim.observe()), self.after_resets)

    def close_extras(self, **kwargs: Any) -> None:
        if self.owner:
            self.sim.close()
