"""The `Envs` of the PPO and DDPG scripts, whose caller resets the envs that end."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import export, machine, pools
from cleanrl_utils.compat._binding import Bound, bind
from cleanrl_utils.envs import finite_bounds, gym_vector
from cleanrl_utils.envs._envpool import EnvPoolSim
from cleanrl_utils.envs._host import Step
from cleanrl_utils.envs._share import GymnasiumSim, box_keys
from cleanrl_utils.errors import require


class Envs(Bound):
    """Episodes on either simulator: their seeds, time limits and scores. The caller resets the envs that end."""

    def __init__(self, args: Any, training: bool, render_mode: str | None = None) -> None:
        count = args.num_envs if training else 1
        backend = args.env_backend if training or args.evaluate else "gymnasium"  # every run is judged on Gymnasium
        env = self.script.make_env(args.env_id, render_mode)
        wanted = backend == "envpool" or (backend == "auto" and count > 1 and pools.is_faithful(args.env_id))
        pooled = wanted and pools.task_name(args.env_id)
        require(pooled or backend != "envpool", f"EnvPool lacks {args.env_id}; use --env-backend gymnasium")
        require(not (pooled and render_mode), "--render and --capture-video need --env-backend gymnasium")
        self.render, self.space, self.backend = env.render, env.action_space, "envpool" if pooled else "gymnasium"
        require(isinstance(self.space, gym.spaces.Box), f"--env-id {args.env_id} has actions {self.space}; use a Box")
        require(env.observation_space.is_np_flattenable, f"--env-id {args.env_id} must observe a Box or a Dict of them")
        self.obs_size = gym.spaces.flatdim(env.observation_space)
        self.time_limit = args.max_episode_steps or gym.spec(env.unwrapped.spec.id).max_episode_steps or 1000
        self.fps = 1 / env.unwrapped.dt if hasattr(env.unwrapped, "dt") else env.metadata.get("render_fps", 30)
        self.low, self.high = finite_bounds(self.space, getattr(args, "unbounded_scale", 1e30))
        keys = box_keys(env.observation_space)
        self.sim: GymnasiumSim | EnvPoolSim
        if pooled:  # its limit lies beyond ours, because it hides a termination that falls on its last step
            self.sim = EnvPoolSim(args.env_id, keys, self.time_limit + 1)
            env.close()
        else:
            self.sim = GymnasiumSim([env, *(self.script.make_env(args.env_id) for _ in range(count - 1))], keys)
        self.entropy, self.stagger, self.ids = (
            (args.seed, int(training)),
            getattr(args, "stagger", False),
            np.arange(count),
        )
        self.full_length = count - int(
            getattr(args, "short_envs", 0) * count
        )  # how many envs play whole episodes; they come first
        self.usual_limits = np.where(self.ids < self.full_length, self.time_limit, math.ceil(self.time_limit / 10))
        self.obs, self.returns = np.zeros((count, self.obs_size)), np.zeros(count)
        self.episodes, self.lengths, self.limits = np.zeros((3, count), np.int64)
        self.limits[:] = self.usual_limits
        self.steps, self.nonfinite_resets, self.shape = 0, 0, (count, *self.space.shape)
        self.finished: list[tuple[int, float, int]] = []  # (transition, return, length), until the caller takes them

    def seeds(self, ids: np.ndarray) -> list[int]:
        """A seed of its own for each run, purpose, env and episode."""
        sequences = (np.random.SeedSequence([*self.entropy, int(i), int(self.episodes[i])]) for i in ids)
        return [int(sequence.generate_state(1)[0]) >> 1 for sequence in sequences]

    def start(self) -> None:
        self.reset(self.ids)
        if self.stagger:
            self.limits[:] = np.ceil(self.usual_limits * (self.ids % self.full_length + 1) / self.full_length)

    def reset(self, ids: np.ndarray) -> None:
        self.episodes[ids] += 1
        self.returns[ids], self.lengths[ids], self.limits[ids] = 0, 0, self.usual_limits[ids]
        self.obs[ids] = self.sim.reset(ids, self.seeds(ids))
        require(np.isfinite(self.obs).all(), "--env-id: the env's reset() gave a NaN or infinite observation")

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, and which envs terminated and which ended in any way. `obs` is then their true last observation."""
        actions = actions.clip(self.low, self.high)  # float32 may have rounded past a bound
        obs, rewards, terminated, truncated = self.sim.step(actions.astype(self.space.dtype).reshape(self.shape))
        if not math.isfinite(np.vdot(obs, obs) + np.vdot(rewards, rewards)):  # cut the episode at its last good state
            broken = ~np.isfinite(np.square(obs).sum(1) + np.square(rewards))
            obs[broken], rewards[broken] = self.obs[broken], 0
            terminated, truncated = terminated & ~broken, truncated | broken
            self.nonfinite_resets += int(broken.sum())
        self.obs[:] = obs
        self.returns += rewards
        self.lengths += 1
        ended = terminated | truncated | (self.lengths >= self.limits)
        for i in ended.nonzero()[0].tolist():
            whole = terminated[i] or truncated[i] or self.limits[i] == self.time_limit  # not a staggered start
            if whole and i < self.full_length:
                self.finished.append((self.steps + i + 1, float(self.returns[i]), int(self.lengths[i])))
        self.steps += len(obs)
        return rewards, terminated, ended

    def state_dict(self) -> dict[str, Any]:
        names = ("obs", "returns", "episodes", "lengths", "limits", "steps", "nonfinite_resets")
        actions = [np.array(episode) for episode in self.sim.actions] if isinstance(self.sim, GymnasiumSim) else None
        return {"counters": {name: getattr(self, name) for name in names}, "actions": actions}

    def restore(self, state: dict[str, Any]) -> bool:
        """Bring back the unfinished episodes if the simulator allows it, and say whether it did."""
        vars(self).update(state["counters"])
        if not isinstance(self.sim, GymnasiumSim) or state["actions"] is None:
            return False
        obs = self.sim.reset(self.ids, self.seeds(self.ids))
        for i, episode in enumerate(state["actions"]):
            for action in episode:
                obs[i] = self.sim.step_one(i, action)[0]
        return np.array_equal(obs, self.obs)


def prepare(script: Any, args: Any) -> None:
    args.check()
    machine.choose_gl(args.capture_video, args.render)
    if hasattr(args, "torch_deterministic"):
        import torch

        work = 0 if hasattr(args, "num_steps") else args.batch_size * args.hidden_size
        torch.set_num_threads(min(machine.cores(), max(1, work // 32768)))
        torch.backends.cudnn.deterministic = args.torch_deterministic
        if args.export_onnx:
            export.require_onnx()
    else:
        script.jax_setup.devices(args.cuda)
    if args.capture_video:
        gym_vector._check_rendering(script.make_env, args)


def shared(script: Any) -> dict[str, Any]:
    return bind(script, Envs, GymnasiumSim, EnvPoolSim, prepare, Step=Step)
