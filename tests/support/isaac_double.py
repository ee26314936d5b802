"""A DOUBLE for Isaac Lab, which needs an NVIDIA GPU. It follows the order of events in isaaclab 2.3.2's source.

An env observes (episode, step) for the policy and 100 more for the critic, and is paid its step. Env 0 terminates on
its second step. As in Isaac Lab, a step resets the finished envs before it observes, and reuses its tensors.
"""

import importlib.machinery
import math
import sys
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

MANAGED, DIRECT = "Isaac-Counter-v0", "Isaac-Counter-Direct-v0"


class Counter(gym.Env):
    def __init__(self, cfg, render_mode=None):
        self.cfg, self.num_envs, self.actions, self.closed = cfg, cfg.scene.num_envs, [], False
        self.max_episode_length = math.ceil(cfg.episode_length_s / (cfg.sim.dt * cfg.decimation))
        self.episode_length_buf, self.episodes, self.steps = torch.zeros(3, self.num_envs, dtype=torch.long)
        self.reset_terminated, self.reset_time_outs = torch.zeros(2, self.num_envs, dtype=torch.bool)
        self.reward_buf = torch.zeros(self.num_envs)
        self.step_dt = cfg.sim.dt * cfg.decimation
        sizes = {"policy": 2, "critic": 2} if cfg.asymmetric else {"policy": 2}
        self.single_observation_space = gym.spaces.Dict(
            {k: gym.spaces.Box(-np.inf, np.inf, (n,)) for k, n in sizes.items()}
        )
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (3,))
        if cfg.asymmetric:
            self.observation_manager = SimpleNamespace(compute=self.observe)
            self.reward_manager = SimpleNamespace(active_terms=["alive", "time"])
        else:
            self._get_observations = self.observe

    def observe(self):
        seen = torch.stack([self.episodes, self.steps], dim=1).float()
        return {"critic": seen + 100, "policy": seen} if self.cfg.asymmetric else {"policy": seen}

    def _reset_idx(self, env_ids):
        self.episodes[env_ids] += 1
        self.episode_length_buf[env_ids] = self.steps[env_ids] = 0

    def reset(self, seed=None, options=None):
        self._reset_idx(torch.arange(self.num_envs))
        return self.observe(), {}

    def step(self, action):
        self.actions.append(action)
        self.episode_length_buf += 1
        self.steps += 1
        self.reset_terminated[:] = (torch.arange(self.num_envs) == 0) & (self.steps == 2)
        self.reset_time_outs[:] = self.episode_length_buf >= self.max_episode_length
        self.reward_buf[:] = self.steps
        if self.cfg.asymmetric:
            terms = torch.stack([torch.ones(self.num_envs), self.steps - 1], dim=1)
            self.reward_manager._step_reward = terms / self.step_dt
        if len(ids := (self.reset_terminated | self.reset_time_outs).nonzero().squeeze(-1)):
            self._reset_idx(ids)
        return self.observe(), self.reward_buf, self.reset_terminated, self.reset_time_outs, {}

    def close(self):
        self.closed = True


def install(monkeypatch):
    """Make the double importable. Returns the list of each app's arguments."""
    launches = []

    def module(name, **contents):
        made = ModuleType(name)
        vars(made).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, made)

    def parse_env_cfg(task_name, device="cuda:0", num_envs=None):
        gym.spec(task_name)
        sim, scene = SimpleNamespace(dt=0.005, device=device), SimpleNamespace(num_envs=num_envs)
        return SimpleNamespace(
            sim=sim, scene=scene, decimation=4, episode_length_s=0.2, asymmetric=task_name == MANAGED
        )

    def launch(**arguments):
        launches.append(arguments)
        module("isaaclab_tasks.utils.parse_cfg", parse_env_cfg=parse_env_cfg)  # only a running app makes it importable
        return SimpleNamespace(app=None)

    module("isaaclab")
    module("isaaclab.app", AppLauncher=launch)
    for name in (MANAGED, DIRECT):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Counter, disable_env_checker=True))
    return launches
