"""FastTD3's `Envs` for Gymnasium, Isaac Lab and Meta-World, whose step returns a dict of tensors."""

import math
from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import distributed, machine, pools, workers
from cleanrl_utils.compat._binding import Bound
from cleanrl_utils.envs import finite_bounds, gym_task
from cleanrl_utils.envs._envpool import EnvPoolSim
from cleanrl_utils.envs._names import HUMANOID_BENCH, ISAAC
from cleanrl_utils.envs._share import GymnasiumSim, box_keys
from cleanrl_utils.envs.isaac import IsaacSim
from cleanrl_utils.envs.metaworld import ENV_BYTES, STATE_SIZE, MetaWorld
from cleanrl_utils.errors import require


def make_task(env_id: str, render_mode: str | None = None) -> Any:
    return gym_task.make(env_id, render_mode)


def make_share(env_id: str, count: int, keys: list[str] | None, first: Any = None) -> GymnasiumSim:
    return GymnasiumSim([first or make_task(env_id), *(make_task(env_id) for _ in range(count - 1))], keys)


def play_again(sim: GymnasiumSim, seeds: list[int], episodes: list[np.ndarray]) -> np.ndarray:
    obs = sim.reset(np.arange(len(seeds)), seeds)
    for i, episode in enumerate(episodes):
        for action in episode:
            obs[i] = sim.step_one(i, action)[0]
    return obs


class WorkerSim:
    """Gymnasium envs, shared out between this process and its workers."""

    def __init__(self, env_id: str, first: Any, count: int, keys: list[str] | None, processes: int) -> None:
        self.shares = np.array_split(np.arange(count), min(count, processes))
        members = [(env_id, len(share), keys, None if share[0] else first) for share in self.shares]
        self.team = workers.Team(make_share, members)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        owned = [(np.isin(ids, share), share[0]) for share in self.shares]
        inputs = [(ids[own] - offset, np.array(seeds)[own].tolist()) for own, offset in owned]
        return np.concatenate([obs for obs in self.team.map(GymnasiumSim.reset, inputs) if len(obs)])

    def step(self, actions: np.ndarray) -> Any:
        steps = self.team.map(GymnasiumSim.step, [(actions[share],) for share in self.shares])
        return [np.concatenate(parts) for parts in zip(*steps, strict=True)]

    def episodes(self) -> list[np.ndarray]:
        return [np.array(actions) for share in self.team.map(attrgetter("actions")) for actions in share]

    def play_again(self, seeds: list[int], episodes: list[np.ndarray]) -> np.ndarray:
        inputs = [([seeds[i] for i in share], [episodes[i] for i in share]) for share in self.shares]
        return np.concatenate(self.team.map(play_again, inputs))

    def close(self) -> None:
        self.team.first.close()
        self.team.close()


class HostSim:
    """Either simulator on the CPU, in tensors on the learner's device, with a seed for each env and episode."""

    def __init__(self, args: Any, count: int, device: torch.device, training: bool) -> None:
        filming = not training and (args.capture_video or (args.render_interval and not args.evaluate))
        env = make_task(args.env_id, "human" if args.render else "rgb_array" if filming else None)
        backend = args.env_backend if training or args.evaluate else "gymnasium"  # every run is judged on Gymnasium
        suits = training and count > 1 and pools.is_faithful(args.env_id)
        wanted = backend == "envpool" or (backend == "auto" and suits)
        pooled = wanted and not args.env_id.startswith(HUMANOID_BENCH) and pools.task_name(args.env_id)
        require(pooled or backend != "envpool", f"EnvPool lacks {args.env_id}; use --env-backend gymnasium")
        require(not (pooled and env.render_mode), "--render and --capture-video need --env-backend gymnasium")
        self.render, self.space, self.backend = env.render, env.action_space, "envpool" if pooled else "gymnasium"
        require(isinstance(self.space, gym.spaces.Box), f"--env-id {args.env_id} has actions {self.space}; use a Box")
        require(env.observation_space.is_np_flattenable, f"--env-id {args.env_id} must observe a Box or a Dict of them")
        self.obs_size = self.critic_obs_size = gym.spaces.flatdim(env.observation_space)
        self.time_limit = args.max_episode_steps or gym.spec(env.unwrapped.spec.id).max_episode_steps or 1000
        self.fps = 1 / env.unwrapped.dt if hasattr(env.unwrapped, "dt") else env.metadata.get("render_fps", 30)
        keys = box_keys(env.observation_space)
        self.envs: EnvPoolSim | WorkerSim
        if pooled:  # its limit lies beyond ours, because it hides a termination that falls on its last step
            self.envs = EnvPoolSim(args.env_id, keys, self.time_limit + 1)
            env.close()
        else:
            processes = machine.cores() if args.num_workers is None else args.num_workers + 1
            self.envs = WorkerSim(args.env_id, env, count, keys, processes)
        self.count, self.device, self.close = count, device, self.envs.close

    def seeds(self, ids: Any) -> list[int]:
        sequences = (np.random.SeedSequence([*self.entropy, int(i), int(self.episodes[i])]) for i in ids)
        return [int(sequence.generate_state(1)[0]) >> 1 for sequence in sequences]

    def seed(self, entropy: list[int]) -> None:
        """Forget all episodes. The next `reset` must be of every env."""
        self.entropy, self.episodes = entropy, np.zeros(self.count, np.int64)
        self.obs = np.zeros((self.count, self.obs_size), np.float32)
        if isinstance(self.envs, EnvPoolSim):
            self.envs.close()  # the next pool takes the new seeds

    def step(self, actions: Tensor) -> list[Tensor]:
        host_actions = actions.cpu().numpy().astype(self.space.dtype).reshape(self.count, *self.space.shape)
        self.obs[:], rewards, *flags = self.envs.step(host_actions.clip(self.space.low, self.space.high))
        return [torch.tensor(x, device=self.device) for x in (self.obs, rewards.astype(np.float32), *flags)]

    def reset(self, ended: Tensor) -> Tensor:
        self.episodes[ids := np.flatnonzero(ended.cpu().numpy())] += 1
        self.obs[ids] = self.envs.reset(ids, self.seeds(ids))
        require(np.isfinite(self.obs).all(), "--env-id: the env's reset() gave a NaN or infinite observation")
        return torch.tensor(self.obs, device=self.device)

    def state_dict(self) -> dict[str, Any] | None:
        if not isinstance(self.envs, WorkerSim):
            return None
        return {"entropy": self.entropy, "episodes": self.episodes, "obs": self.obs, "actions": self.envs.episodes()}

    def restore(self, state: dict[str, Any] | None) -> bool:
        if not (state and isinstance(self.envs, WorkerSim)):
            return False
        self.entropy, self.episodes = state["entropy"], state["episodes"]
        self.obs[:] = self.envs.play_again(self.seeds(range(self.count)), state["actions"])
        return np.array_equal(self.obs, state["obs"])


def end_episodes(
    before: tuple[Tensor, Tensor, Tensor], obs: Tensor, rewards: Tensor, terminated: Tensor, time_limit: Tensor | int
) -> dict[str, Tensor]:
    """Settle a step, given the (observation, return, length) before it. A broken env is cut at its last good state."""
    broken = ~((obs.abs() < 1e10).all(1) & (rewards.abs() < 1e10))  # NaN, or beyond what MuJoCo calls a number
    rewards, terminated = torch.where(broken, 0, rewards), terminated & ~broken
    step = {"next_obs": torch.where(broken[:, None], before[0], obs), "rewards": rewards, "terminated": terminated}
    step |= {"returns": before[1] + rewards, "lengths": before[2] + 1, "broken": broken}
    return step | {"ended": terminated | broken | (step["lengths"] >= time_limit)}


class Envs(Bound):
    """Episodes on any simulator: their seeds, time limits and scores, all on the learner's device."""

    def __init__(self, args: Any, device: torch.device, training: bool) -> None:
        count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.sim: Any
        if args.env_id.startswith(ISAAC):
            self.sim = IsaacSim.running or IsaacSim(args, count, device)
        else:
            self.sim = HostSim(args, count, device, training)
        self.count, self.backend, self.time_limit = self.sim.count, self.sim.backend, self.sim.time_limit
        self.bounds = self.script.Bounds(*finite_bounds(self.sim.space, args.action_bounds)).to(device)
        self.obs_size, self.critic_obs_size = self.sim.obs_size, self.sim.critic_obs_size
        self.device, self.action_size = device, len(self.bounds.middle)
        self.whole = torch.arange(self.count, device=device) < self.count - training * int(args.short_envs * self.count)
        self.limits = torch.where(self.whole, self.time_limit, math.ceil(self.time_limit / 10))
        self.entropy = [args.seed, distributed.rank(), int(training)]
        self.stagger = training and self.backend == "isaac"
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)

    def start(self, epoch: int = 0) -> None:
        """New episodes in every env, from seeds of their own for each run, process, purpose and epoch."""
        self.sim.seed([*self.entropy, epoch])
        self.returns, self.lengths = torch.zeros(2, self.count, device=self.device)
        self.obs = self.sim.reset(torch.ones_like(self.whole))
        self.staggered = torch.full_like(self.whole, self.stagger)  # these first episodes time out early
        if self.stagger:
            self.sim.stagger()

    @machine.one_torch_thread()
    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """The transition, whose `next_obs` is the true last one where an episode ended. Those envs start again."""
        obs, rewards, terminated, truncated = self.sim.step(self.bounds(actions))
        step = end_episodes((self.obs, self.returns, self.lengths), obs, rewards, terminated, self.limits * ~truncated)
        step |= {"obs": self.obs, "actions": actions, "scored": step["ended"]}
        self.obs, self.returns, self.lengths = obs, step["returns"], step["lengths"]
        if step["ended"].any():
            step["scored"] = step["ended"] & self.whole & (terminated | ~self.staggered)
            self.obs, self.staggered = self.sim.reset(step["ended"]), self.staggered & ~step["ended"]
            self.returns, self.lengths = (torch.where(step["ended"], 0, x) for x in (self.returns, self.lengths))
            self.nonfinite_resets += step["broken"].sum()
        return step

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name).cpu() for name in ("obs", "returns", "lengths", "nonfinite_resets")}
        return {"counters": counters, "sim": self.sim.state_dict()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Bring back the unfinished episodes if the simulator allows it, and say whether it did."""
        restored = self.sim.restore(state["sim"])
        for name in state["counters"] if restored else ["nonfinite_resets"]:
            setattr(self, name, torch.tensor(state["counters"][name], device=self.device))
        return bool(restored)


class MetaWorldEnvs(Bound):
    """Episodes of all the tasks: their seeds, time limits and scores, on the learner's device."""

    def __init__(self, args: Any, device: torch.device, training: bool) -> None:
        self.tasks, self.device, self.training = self.script.TASK_SETS[args.env_id], device, training
        self.count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.obs_size = self.critic_obs_size = STATE_SIZE + len(self.tasks)
        self.action_size, self.time_limit = 4, args.max_episode_steps
        alive = self.count if training or args.evaluate else self.count + args.num_envs
        machine.require_memory(alive * ENV_BYTES, "Meta-World", "--num-envs and --num-eval-envs, or use --preset fast")
        self.entropy = [args.seed, distributed.rank(), int(training)]
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)

    def start(self, epoch: int = 0, rendering: bool = False) -> None:
        """New simulators, with seeds of their own for each run, process, purpose and epoch."""
        self.rng = np.random.default_rng([*self.entropy, epoch])
        self.sim: Any = None  # the old simulators must go first
        self.sim = MetaWorld(self.tasks, self.rng.integers(2**31, size=self.count), rendering)
        self.restart()

    def restart(self) -> None:
        """New episodes in every env. In training these first ones are cut short at random, as in MTBench."""
        self.obs = torch.tensor(self.sim.reset(np.ones(self.count, bool)), device=self.device)
        self.returns, self.lengths = torch.zeros(2, self.count, device=self.device)
        elapsed = self.training * self.rng.integers(self.time_limit, size=self.count)
        self.limits = torch.tensor(self.time_limit - elapsed, device=self.device)
        self.one_hot = self.obs[:, STATE_SIZE:]

    @machine.one_torch_thread()
    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """The transition, whose `next_obs` is the true last one where an episode ended. Those envs start again."""
        obs, rewards, success = (torch.tensor(x, device=self.device) for x in self.sim.step(actions.cpu().numpy()))
        step = end_episodes(
            (self.obs, self.returns, self.lengths), obs, rewards, torch.zeros_like(success), self.limits
        )
        step |= {"obs": self.obs, "actions": actions, "success": success & ~step["broken"], "scored": step["ended"]}
        self.obs, self.returns, self.lengths = obs, step["returns"], step["lengths"]
        if step["ended"].any():
            step["scored"] = step["ended"] & (self.limits == self.time_limit)
            self.obs = torch.tensor(self.sim.reset(step["ended"].cpu().numpy()), device=self.device)
            self.returns, self.lengths = (torch.where(step["ended"], 0, x) for x in (self.returns, self.lengths))
            self.limits = torch.where(step["ended"], self.time_limit, self.limits)
            self.nonfinite_resets += step["broken"].sum()
        return step
