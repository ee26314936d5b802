"""Proximal Policy Optimization (PPO) for continuous actions: Schulman et al. 2017, arxiv.org/abs/1707.06347

Collect a batch with a Gaussian policy, estimate advantages with GAE, then take several epochs of minibatch steps on
an objective that stops rewarding a change once it moves an action's probability too far.

    python cleanrl/ppo_continuous_action.py --env-id HalfCheetah-v4

Departures from CleanRL's script: a time limit bootstraps from the true last observation; all envs share one set of
normalisers, saved with the policy and frozen for evaluation; the reward scaler's return restarts with each episode.
"""

import json
import logging
import math
import random
import re
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import cli, export, machine, pools, run_folder
from cleanrl_utils.errors import UserError, install_hint, require, short_errors

ALGORITHM = "ppo"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, or my_module:MyEnv-v0
    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    total_timesteps: int = 1_000_000  # transitions over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    eval_episodes: int = 10  # episodes per evaluation; 0 turns evaluation off
    eval_interval: int = 1_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 100_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    capture_video: bool = False  # film the first episode of each evaluation, or with --evaluate every episode
    export_onnx: bool = False  # write policy.onnx, from raw observation to action
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # learn on a GPU if there is one
    compile: bool = True  # compile acting and the minibatch step; turn off to use a debugger
    torch_deterministic: bool = True  # make cuDNN deterministic

    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs, if it has the task
    max_episode_steps: int | None = None  # time limit; by default the task's own, or 1000 if it registers none
    num_envs: int = 1  # envs stepped side by side
    num_steps: int = 2048  # steps per env in each iteration
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: float = 0.0  # share of the envs that restart after a tenth of the time limit, to practise starts
    rescale_actions: bool = False  # act in [-1, 1], stretched to the bounds, rather than in the env's own units
    hidden_size: int = 64  # width of the two hidden layers of the actor and of the critic
    learning_rate: float = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: int = 32  # minibatches per epoch
    update_epochs: int = 10  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: float = 0.2  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = True  # clip the value loss too
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the joint gradient norm of actor and critic
    target_kl: float | None = None  # skip the remaining epochs once approx_kl exceeds this

    batch_size: int = 0  # always recomputed: num_envs * num_steps
    minibatch_size: int = 0  # always recomputed: batch_size // num_minibatches
    num_iterations: int = 0  # always recomputed: total_timesteps // batch_size

    def check(self) -> None:
        """Refuse impossible values, and fill in the derived sizes."""
        counts = ("num_envs", "num_steps", "num_minibatches", "update_epochs", "hidden_size", "max_episode_steps")
        for name in (*counts, "learning_rate", "clip_coef", "max_grad_norm", "target_kl"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name in ("eval_episodes", "eval_interval", "checkpoint_interval", "vf_coef"):
            require(getattr(self, name) >= 0, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "gae_lambda"):
            require(0 <= getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(0 <= self.short_envs < 1, "--short-envs must be at least 0 and below 1")
        require(0 <= self.seed < 2**32, "--seed must be from 0 to 2**32 - 1")
        require(self.eval_episodes or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        self.batch_size = self.num_envs * self.num_steps
        self.minibatch_size = self.batch_size // self.num_minibatches
        self.num_iterations = self.total_timesteps // self.batch_size
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.minibatch_size >= 2, f"--num-minibatches must be at most half of {batch}")
        require(self.num_iterations >= 1, f"--total-timesteps must be at least {batch}")


FAST = {
    "total_timesteps": 3_000_000,
    "num_envs": 32,
    "num_steps": 128,
    "stagger": True,
    "short_envs": 0.75,
    "rescale_actions": True,
    "hidden_size": 128,
    "learning_rate": 1e-3,
    "gamma": 0.98,
    "num_minibatches": 8,
    "update_epochs": 8,
    "clip_vloss": False,
}
# On cartpole a tenth of the time limit is one second, too short to swing up and then balance.
FAST_SWINGUP = {"short_envs": 0.0, "learning_rate": 5e-4, "gamma": 0.99, "ent_coef": 0.01}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    chosen: dict[str, dict[str, Any]] = {"preset fast": FAST} if args.preset == "fast" else {}
    if args.preset == "fast" and args.env_id == "dm_control/cartpole-swingup-v0":
        chosen["preset fast"] = FAST | FAST_SWINGUP
    return chosen


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # next observation, reward, terminated, truncated


def make_env(env_id: str, render_mode: str | None = None) -> Any:
    """One Gymnasium env, with no time limit: `Envs` keeps that."""
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    retired = re.fullmatch(r"\w+-v[23]|Pusher-v4", env_id) and f"{env_id[:-1]}5" in gym.registry
    require(not retired, f"--env-id {env_id} is retired from Gymnasium; use {env_id[:-1]}5")
    try:
        if env_id.startswith("dm_control/"):
            import shimmy  # noqa: F401  (registers the ids)

            logging.getLogger("absl").setLevel(logging.ERROR)
        if suite := pools.DM_CONTROL_ID.fullmatch(env_id):  # "random" fixes the springs that lqr draws when built
            options.update(task_kwargs={"time_limit": math.inf, "random": 0}, render_kwargs={"camera_id": 0})
        env: Any = gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        remedy = install_hint("box2d") if "Box2D" in str(error) else "check the id, and that its module can be imported"
        raise UserError(f"--env-id {env_id}: {str(error).split(', you can')[0]} ({remedy})") from None
    if suite and not render_mode:  # quadruped-escape would open a GL context on every reset
        env.unwrapped.physics._make_rendering_contexts = lambda: None
    return env


class GymnasiumSim:
    """Gymnasium envs stepped in turn. An episode is its seed and its actions, so replaying those restores it."""

    def __init__(self, envs: list[Any], keys: list[str] | None) -> None:
        self.envs, self.keys, self.space = envs, keys, envs[0].observation_space
        self.actions: list[list[np.ndarray]] = [[] for _ in envs]

    def flatten(self, obs: Any) -> Any:
        if self.keys:  # the same as Gymnasium's flattening, and quicker
            return np.concatenate([obs[key] for key in self.keys], axis=None)
        return gym.spaces.flatten(self.space, obs)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        for i in ids:
            self.actions[i] = []
        return np.array([self.flatten(self.envs[i].reset(seed=x)[0]) for i, x in zip(ids, seeds, strict=True)], float)

    def step_one(self, i: int, action: np.ndarray) -> tuple[Any, float, bool, bool]:
        self.actions[i].append(action.copy())
        try:
            obs, reward, terminated, truncated, _ = self.envs[i].step(action)
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # dm_control's way to report a NaN state
                raise
            return np.full(gym.spaces.flatdim(self.space), np.nan), np.nan, False, False
        return self.flatten(obs), reward, terminated, truncated

    def step(self, actions: np.ndarray) -> Step:
        steps = [self.step_one(i, actions[i]) for i in range(len(actions))]
        obs, rewards, terminated, truncated = zip(*steps, strict=True)
        return np.array(obs, float), np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class EnvPoolSim:
    """EnvPool's threads, giving Gymnasium's observation vector. Resets are explicit, so no step is a reset."""

    def __init__(self, env_id: str, keys: list[str] | None, time_limit: int) -> None:
        self.env_id, self.keys, self.time_limit = env_id, keys, time_limit
        self.pool: Any = None

    def flatten(self, obs: Any) -> np.ndarray:
        parts = [obs[key] for key in self.keys] if self.keys else [obs]  # EnvPool has more keys, in another order
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=float)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        if self.pool is None:  # a pool takes seeds only when it is made, and the first reset is of every env
            self.pool = pools.make(self.env_id, seeds, max_episode_steps=self.time_limit)
        obs, info = self.pool.reset(ids.astype(np.int32))
        return self.flatten(obs)[np.argsort(info["env_id"])]

    def step(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        return self.flatten(obs), rewards.astype(float), terminated, truncated

    def close(self) -> None:
        self.pool = None


class Envs:
    """Episodes on either simulator: their seeds, time limits and scores. The caller resets the envs that end."""

    def __init__(self, args: Args, training: bool, render_mode: str | None = None) -> None:
        count = args.num_envs if training else 1
        backend = args.env_backend if training or args.evaluate else "gymnasium"  # every run is judged on Gymnasium
        env = make_env(args.env_id, render_mode)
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
        floats = 4 * self.obs_size + 4 * self.space.low.size + 4 * args.hidden_size
        machine.require_memory(4 * floats * count * args.num_steps, "a rollout", "--num-envs or --num-steps")
        parts = env.observation_space.spaces if isinstance(env.observation_space, gym.spaces.Dict) else {}
        keys = list(parts) if all(isinstance(part, gym.spaces.Box) for part in parts.values()) else None
        self.sim: GymnasiumSim | EnvPoolSim
        if pooled:  # its limit lies beyond ours, because it hides a termination that falls on its last step
            self.sim = EnvPoolSim(args.env_id, keys, self.time_limit + 1)
            env.close()
        else:
            self.sim = GymnasiumSim([env, *(make_env(args.env_id) for _ in range(count - 1))], keys)
        self.entropy, self.stagger, self.ids = (args.seed, int(training)), args.stagger, np.arange(count)
        self.full_length = count - int(args.short_envs * count)  # how many envs play whole episodes; they come first
        self.usual_limits = np.where(self.ids < self.full_length, self.time_limit, math.ceil(self.time_limit / 10))
        self.obs, self.returns = np.zeros((count, self.obs_size)), np.zeros(count)
        self.episodes, self.lengths, self.limits = np.zeros((3, count), np.int64)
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


# Networks


def merge_moments(mean: Any, var: Any, count: Any, batch: Any) -> tuple[Any, Any, Any]:
    """Add rows to a running mean and variance (Chan, Golub and LeVeque 1979). For arrays or tensors, in float64."""
    total, batch_mean = count + len(batch), batch.sum(0) / len(batch)
    delta, squares = batch_mean - mean, ((batch - batch_mean) ** 2).sum(0)
    share = len(batch) / total
    return mean + delta * share, (count * var + squares + delta**2 * count * share) / total, total


def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """What is learnt, on the learner's device. It sees normalised observations."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.actor = mlp(obs_size, args.hidden_size, action_size, output_gain=0.01)
        self.critic = mlp(obs_size, args.hidden_size, 1, output_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(action_size))


class Policy(nn.Module):
    """What acts and is exported: raw observation to bounded action. It stays on the CPU, beside the simulator."""

    def __init__(self, obs_size: int, space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.actor = mlp(obs_size, args.hidden_size, space.low.size, output_gain=0.01).requires_grad_(False)
        self.mean, self.var = nn.Buffer(torch.zeros(obs_size).double()), nn.Buffer(torch.ones(obs_size).double())
        self.count = nn.Buffer(torch.tensor([1e-4], dtype=torch.float64))
        low, high = (torch.tensor(bound.ravel(), dtype=torch.float64) for bound in (space.low, space.high))
        rescaled = (high - low < 1e9) & args.rescale_actions  # MuJoCo writes "unbounded" as 1e10
        self.low, self.high = nn.Buffer(low), nn.Buffer(high)
        self.centre = nn.Buffer(torch.where(rescaled, (high + low) / 2, 0))
        self.scale = nn.Buffer(torch.where(rescaled, (high - low) / 2, 1))

    def normalise(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / (self.var + 1e-8).sqrt()).float().clamp(-10, 10)

    def observe(self, obs: Tensor) -> Tensor:
        """Add raw observations to the statistics, then normalise them."""
        moments = self.mean, self.var, self.count
        for old, new in zip(moments, merge_moments(*moments, obs), strict=True):
            old.copy_(new)
        return self.normalise(obs)

    def bound(self, actions: Tensor) -> Tensor:
        return (self.centre + self.scale * actions).clamp(self.low, self.high)

    def forward(self, obs: Tensor) -> Tensor:
        return self.bound(self.actor(self.normalise(obs))).to(obs.dtype)


def act(policy: Policy, raw_obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A training step's normalised observation, its sampled action, and that action within the env's bounds."""
    obs = policy.observe(raw_obs)
    actions = policy.actor(obs) + noise
    return obs, actions, policy.bound(actions)


# The maths


def scale_rewards(rewards: np.ndarray, ended: np.ndarray, state: dict[str, Any], gamma: float) -> np.ndarray:
    """Divide rewards [step, env] by the running standard deviation of the discounted return. Updates `state`."""
    variances = np.empty((len(rewards), 1))
    for t in range(len(rewards)):
        state["returns"] = gamma * state["returns"] + rewards[t]
        mean, var, count = state["moments"]
        state["moments"] = _, variances[t], _ = merge_moments(mean, var, count, state["returns"])
        state["returns"][ended[t]] = 0
    return (rewards / np.sqrt(variances + 1e-8)).clip(-10, 10)


def compute_gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Advantages, [step, env]. Only termination removes the bootstrap; any episode end cuts the trace."""
    advantages = rewards + gamma * np.where(terminated, 0, next_values) - values  # delta_t
    decay = gamma * gae_lambda * ~ended
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]  # A_t = delta_t + gamma lambda A_t+1
    return advantages


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


METRICS = ("policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac")


def ppo_loss(agent: Agent, batch: dict[str, Tensor], args: Args) -> tuple[Tensor, Tensor]:
    """The loss on a minibatch, and the METRICS."""
    mean = agent.actor(batch["obs"])
    log_ratio = gaussian_log_prob(batch["actions"], mean, agent.log_std) - batch["log_probs"]
    ratio, advantages = log_ratio.exp(), batch["advantages"]
    if args.norm_adv and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    values = agent.critic(batch["obs"]).squeeze(-1)
    errors = (values - batch["returns"]).square()
    if args.clip_vloss:
        clipped_values = batch["values"] + (values - batch["values"]).clamp(-args.clip_coef, args.clip_coef)
        errors = torch.maximum(errors, (clipped_values - batch["returns"]).square())
    value_loss = 0.5 * errors.mean()

    entropy = (agent.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
    clipfrac = ((ratio - 1).abs() > args.clip_coef).float().mean()
    metrics = policy_loss, value_loss, entropy, -log_ratio.mean(), (ratio - 1 - log_ratio).mean(), clipfrac
    return loss, torch.stack(metrics).detach()


class Adam(nn.Module):
    """Gradient clipping and Adam (Kingma and Ba 2015). Unlike torch.optim's, it compiles into the loss's graph."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.first = nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in parameters)
        self.second = nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in parameters)
        self.steps, self.lr = nn.Buffer(torch.zeros((), dtype=torch.int64)), nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def step(self, parameters: list[nn.Parameter], grads: tuple[Tensor, ...], max_grad_norm: float) -> None:
        norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
        shrink = (max_grad_norm / (norm + 1e-6)).clamp(max=1)
        self.steps.add_(1)
        step_size, second_correction = self.lr / (1 - 0.9**self.steps), 1 / (1 - 0.999**self.steps)
        for parameter, grad, first, second in zip(parameters, grads, self.first, self.second, strict=True):
            first.lerp_(shrink * grad, 1 - 0.9)
            second.lerp_((shrink * grad).square(), 1 - 0.999)
            parameter.sub_(step_size * first / ((second * second_correction).sqrt() + 1e-5))


def minibatch_step(agent: Agent, optimiser: Adam, batch: dict[str, Tensor], rows: Tensor, args: Args) -> Tensor:
    """Loss, gradient, clipping and Adam, which compile into one graph."""
    loss, metrics = ppo_loss(agent, {name: column[rows] for name, column in batch.items()}, args)
    parameters = list(agent.parameters())
    optimiser.step(parameters, torch.autograd.grad(loss, parameters), args.max_grad_norm)
    return metrics


# Training


@torch.no_grad()
def collect(envs: Envs, policy: Policy, std: Tensor, steps: int, act: Any = act) -> dict[str, np.ndarray]:
    """A rollout of arrays [step, env, ...], with normalised observations and unclipped actions."""
    raw_obs, rows, last_obs = torch.from_numpy(envs.obs), [], []  # raw_obs shares its memory with envs.obs
    for noise in torch.randn(steps, len(raw_obs), len(std)) * std:
        obs, actions, bounded_actions = act(policy, raw_obs, noise)
        rewards, terminated, ended = envs.step(bounded_actions.numpy())
        rows.append((obs, actions, rewards, terminated, ended))
        if len(ids := ended.nonzero()[0]):
            last_obs.append(policy.observe(raw_obs[ids]))
            envs.reset(ids)
    columns = zip(("obs", "actions", "rewards", "terminated", "ended"), zip(*rows, strict=True), strict=True)
    rollout = {name: torch.stack(x).numpy() if torch.is_tensor(x[0]) else np.array(x) for name, x in columns}
    rollout["next_obs"] = np.concatenate([rollout["obs"][1:], policy.normalise(raw_obs)[None].numpy()])
    if last_obs:
        rollout["next_obs"][rollout["ended"]] = torch.cat(last_obs).numpy()
    return rollout


@torch.no_grad()
def make_batch(agent: Agent, rollout: dict[str, np.ndarray], args: Args) -> dict[str, Tensor]:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    device = agent.log_std.device
    obs, next_obs, actions = (torch.from_numpy(rollout[name]).to(device) for name in ("obs", "next_obs", "actions"))
    values, next_values = (agent.critic(x).squeeze(-1).cpu().numpy() for x in (obs, next_obs))
    advantages = compute_gae(
        rollout["rewards"], values, next_values, rollout["terminated"], rollout["ended"], args.gamma, args.gae_lambda
    )
    log_probs = gaussian_log_prob(actions, agent.actor(obs), agent.log_std)
    batch: dict[str, Any] = {"obs": obs, "actions": actions, "log_probs": log_probs}
    batch |= {"values": values, "advantages": advantages, "returns": advantages + values}
    return {name: torch.as_tensor(x, dtype=torch.float32, device=device).flatten(0, 1) for name, x in batch.items()}


def update(agent: Agent, optimiser: Adam, batch: dict[str, Tensor], step: Any, args: Args) -> dict[str, float]:
    """Run the epochs with `step`, which is `minibatch_step` compiled or not, and return what to log."""
    device, history = agent.log_std.device, []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(args.batch_size).to(device).split(args.minibatch_size):
            history.append(step(agent, optimiser, batch, rows, args).clone())  # a CUDA graph reuses its output
        if args.target_kl is not None and history[-1][METRICS.index("approx_kl")] > args.target_kl:
            break
    metrics = dict(zip(METRICS, history[-1].tolist(), strict=True))
    metrics["clipfrac"] = torch.stack(history)[:, METRICS.index("clipfrac")].mean().item()
    finite = all(map(math.isfinite, metrics.values())) and all(p.isfinite().all() for p in agent.parameters())
    require(finite, "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate")
    variance = batch["returns"].var().item()
    metrics["explained_variance"] = 1 - batch["advantages"].var().item() / variance if variance else math.nan
    return {f"losses/{name}": value for name, value in metrics.items()}


def load_weights(module: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def prepare(args: Args) -> None:
    """Check whatever would otherwise fail only once the work is done."""
    args.check()
    machine.choose_gl(args.capture_video, args.render)
    torch.set_num_threads(1)
    if args.export_onnx:
        export.require_onnx()
    if args.capture_video:
        require(not args.render, "give --render or --capture-video, not both")
        with export.checking_video():
            envs = Envs(args, training=False, render_mode="rgb_array")
            with closing(envs.sim):
                envs.start()
                require(np.ndim(envs.render()) == 3, f"--capture-video: {args.env_id} renders no RGB frames")


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    prepare(args)
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    compiled = args.compile and machine.can_compile()
    step = machine.compile_torch(minibatch_step, device.type == "cuda") if compiled else minibatch_step
    sample = machine.compile_torch_once(act) if compiled else act
    threads = max(1, min(machine.cores(), args.minibatch_size * args.hidden_size // 32768))  # small products gain none

    envs = Envs(args, training=True)
    agent = Agent(envs.obs_size, envs.space.low.size, args)
    policy = Policy(envs.obs_size, envs.space, args)
    policy.actor.load_state_dict(agent.actor.state_dict())
    optimiser = Adam(list(agent.to(device).parameters())).to(device)
    modules = nn.ModuleDict({"agent": agent, "policy": policy, "optimiser": optimiser})
    scaler = {"returns": np.zeros(args.num_envs), "moments": (0.0, 1.0, 1e-4)}
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            load_weights(modules, saved["modules"])
            torch.set_rng_state(torch.from_numpy(saved["rng"]))
            scaler = saved["scaler"]
            if not envs.restore(saved["envs"]):
                print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
                scaler["returns"] = np.zeros(args.num_envs)
                envs.start()
    else:
        envs.start()

    def save() -> None:
        state = {"modules": modules.state_dict(), "scaler": scaler, "envs": envs.state_dict()}
        run.save(envs.steps, {**state, "rng": torch.get_rng_state()}, policy.state_dict())

    def due(interval: int) -> bool:
        return interval > 0 and envs.steps % interval < args.batch_size

    def log_evaluation() -> float | None:
        if not args.eval_episodes:
            return None
        videos = [run.folder / "videos" / f"step-{envs.steps}.mp4"] if args.capture_video else []
        score = float(np.mean(play(policy, args, videos)))
        run.logger.scalars(envs.steps, {"eval/episodic_return": score})
        return score

    total = args.num_iterations * args.batch_size
    setup = {"device": str(device), "backend": envs.backend, "compiled": compiled, "time_limit": envs.time_limit}
    with closing(envs.sim), run_folder.open_run(args, ALGORITHM, __file__, total, **setup) as run:
        save()
        while envs.steps < total and not run.stop_signal:
            learning_rate = args.learning_rate * (1 - envs.steps / total if args.anneal_lr else 1)
            optimiser.lr.fill_(learning_rate)
            rollout = collect(envs, policy, agent.log_std.detach().exp().cpu(), args.num_steps, sample)
            rollout["rewards"] = scale_rewards(rollout["rewards"], rollout["ended"], scaler, args.gamma)
            torch.set_num_threads(threads)
            metrics = update(agent, optimiser, make_batch(agent, rollout, args), step, args)
            torch.set_num_threads(1)  # idle torch threads spin, and would take cores from the simulator
            policy.actor.load_state_dict(agent.actor.state_dict())

            for episode in envs.finished:
                run.logger.episode(*episode)
            envs.finished.clear()
            metrics["charts/learning_rate"] = learning_rate
            metrics["charts/nonfinite_resets"] = envs.nonfinite_resets
            metrics["charts/SPS"] = int(envs.steps / run.logger.seconds())
            run.logger.scalars(envs.steps, metrics)
            run.logger.progress(envs.steps)
            if due(args.eval_interval) and envs.steps < total:
                log_evaluation()
            if due(args.checkpoint_interval):
                save()
        save()
        if envs.steps == total:
            eval_return = log_evaluation()
            if args.export_onnx:
                export_onnx(policy, run.folder)
            print(json.dumps(run.finish(total, eval_return)))
    return run.folder


@torch.no_grad()
def play(policy: Policy, args: Args, videos: list[Path]) -> list[float]:
    """Returns of the mean action, with frozen statistics, on seeds of its own. The first episodes go to `videos`."""
    envs = Envs(args, training=False, render_mode="human" if args.render else "rgb_array" if videos else None)
    with closing(envs.sim):
        for episode in range(args.eval_episodes):
            envs.reset(envs.ids)
            with export.video(videos[episode], envs.fps) if episode < len(videos) else nullcontext() as add_frame:
                while len(envs.finished) == episode:
                    began = time.monotonic()
                    envs.step(policy(torch.from_numpy(envs.obs)).numpy())
                    if add_frame:
                        add_frame(envs.render())
                    if args.render:
                        time.sleep(max(0, began + 1 / envs.fps - time.monotonic()))
    return [episodic_return for _, episodic_return, _ in envs.finished]


def export_onnx(policy: Policy, folder: Path) -> None:
    mean, std = policy.mean.numpy(), policy.var.sqrt().numpy()
    export.write_onnx(policy, np.random.default_rng(0).normal(mean, std, (64, len(mean))), folder / "policy.onnx")


def load_policy(folder: str, args: Args) -> Policy:
    with closing(make_env(args.env_id)) as env:
        policy = Policy(gym.spaces.flatdim(env.observation_space), env.action_space, args)
    with run_folder.restoring(folder, "policy") as saved:
        load_weights(policy, saved)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    prepare(args)
    folder = Path(str(args.evaluate))
    policy = load_policy(str(folder), args)
    if args.export_onnx:
        export_onnx(policy, folder)
    filmed = range(args.eval_episodes if args.capture_video else 0)
    returns = play(policy, args, [folder / "videos" / f"eval-{episode}.mp4" for episode in filmed])
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
