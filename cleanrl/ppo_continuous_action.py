"""Proximal Policy Optimization (PPO) for continuous actions: Schulman et al. 2017, arxiv.org/abs/1707.06347

Collect a batch with a Gaussian policy, estimate advantages with GAE, then take several epochs of minibatch steps on
an objective that stops rewarding a change once it moves an action's probability too far.

    python cleanrl/ppo_continuous_action.py --env-id HalfCheetah-v4

Departures from CleanRL's script: a time limit bootstraps from the true last observation; all envs share one set of
normalisers, saved with the policy and frozen for evaluation; the reward scaler's return restarts with each episode.
"""

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, finite_bounds, gym_task, gym_vector, last_observations
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 1_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 1  # envs stepped side by side
    num_steps: flags.Count = 2048  # steps per env in each iteration
    hidden_size: flags.Width = 64  # width of the two hidden layers of the actor and of the critic
    learning_rate: flags.Positive = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 32  # minibatches per epoch
    update_epochs: flags.Count = 10  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: flags.Positive = 0.2  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = True  # clip the value loss too
    ent_coef: float = 0.0  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 0.5  # limit on the joint gradient norm of actor and critic
    target_kl: flags.Positive | None = None  # skip the remaining epochs once approx_kl exceeds this
    noise_correlation: flags.Share = 0.0  # of the exploration noise, from one step to the next

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: flags.Share = 0.0  # share of the envs that restart after a tenth of the time limit, to practise starts
    rescale_actions: bool = True  # act in [-1, 1], stretched to the bounds, rather than in the env's own units
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    def check(self) -> None:
        super().check()
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.minibatch_size >= 2, f"--num-minibatches must be at most half of {batch}")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env. It can be any Gymnasium env with Box actions; EnvPool stands in only while it is the stock task."""
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# Networks


@machine.one_torch_thread()  # or the first weights would depend on the number of cores
def mlp(inputs: int, hidden: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def make_actor(obs_size: int, action_size: int, args: Args) -> nn.Module:
    return mlp(obs_size, args.hidden_size, action_size, output_gain=0.01)


class Agent(nn.Module):
    """What is learnt, on the learner's device. It sees normalised observations."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.actor = make_actor(obs_size, action_size, args)
        self.critic = mlp(obs_size, args.hidden_size, 1, output_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(action_size))


class Policy(nn.Module):
    """What acts and is exported: raw observation to bounded action. It stays on the CPU, beside the simulator."""

    takes_float64 = True  # in which a reading far from 0 keeps its last digits

    def __init__(self, obs_size: int, space: Any, args: Args) -> None:
        super().__init__()
        self.actor = make_actor(obs_size, space.low.size, args).requires_grad_(False)  # it copies the agent's
        self.mean = nn.Buffer(torch.zeros(obs_size).double())
        self.var = nn.Buffer(torch.ones(obs_size).double())
        self.count = nn.Buffer(torch.zeros(1).double())
        self.one_hot = nn.Buffer(torch.zeros(obs_size).bool(), persistent=False)  # what has only ever been 0 or 1
        self.largest = nn.Buffer(torch.ones(obs_size).double(), persistent=False)  # each reading's, in magnitude
        self.low = nn.Buffer(torch.tensor(space.low.ravel()).double())
        self.high = nn.Buffer(torch.tensor(space.high.ravel()).double())
        low, high = map(torch.tensor, finite_bounds(space, 1))
        self.centre = nn.Buffer((high + low) / 2 if args.rescale_actions else torch.zeros_like(low))
        self.scale = nn.Buffer((high - low) / 2 if args.rescale_actions else torch.ones_like(low))

    def stretch_to(self, space: Any) -> None:
        """Take other bounds. Each action keeps its place between them."""
        old_low, old_high = map(torch.tensor, finite_bounds(self, 1))
        low, high = map(torch.tensor, finite_bounds(space, 1))
        ratio = torch.where(old_high > old_low, (high - low) / (old_high - old_low), 1)
        self.centre.add_(low - old_low + (ratio - 1) * (self.centre - old_low))
        self.scale.mul_(ratio)
        self.low[:] = torch.tensor(space.low.ravel()).nan_to_num()  # a new infinity would pass for divergence
        self.high[:] = torch.tensor(space.high.ravel()).nan_to_num()

    def normalise(self, obs: Tensor) -> Tensor:
        epsilon = 1e-8 * self.largest.clamp(1e-8, 1) ** 2  # a fixed one would drown a reading in tiny units
        standardised = (obs - self.mean) / (self.var + epsilon).sqrt()  # this would magnify a rare one-hot state
        return obs.double().where(self.one_hot, standardised).float().clamp(-10, 10)

    def observe(self, obs: Tensor) -> Tensor:
        """Add raw observations to the statistics, then normalise them."""
        self.one_hot[:] = (self.one_hot | (self.count == 0)) & ((obs == 0) | (obs == 1)).all(0)
        self.largest[:] = torch.maximum(self.largest * (self.count > 0), obs.abs().amax(0))
        self.mean[:], self.var[:], self.count[:] = merge_moments(self.mean, self.var, self.count, obs)
        return self.normalise(obs)

    def bound(self, actions: Tensor) -> Tensor:
        return (self.centre + self.scale * actions).clamp(self.low, self.high)

    def forward(self, obs: Tensor) -> Tensor:
        return self.bound(self.actor(self.normalise(obs))).to(obs.dtype)


# The maths

Rollout = dict[str, Any]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `make_batch` names


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((actions - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def exploration_noise(num_envs: int, action_size: int, args: Args) -> Tensor:
    """Standard normal, [step, env, action]. Correlated in time, it strays further (arxiv.org/abs/2312.11091)."""
    noise = torch.randn(args.num_steps, num_envs, action_size)
    rho = args.noise_correlation
    if rho:
        for t in range(1, args.num_steps):
            noise[t] = rho * noise[t - 1] + math.sqrt(1 - rho**2) * noise[t]
    return noise


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    mean = agent.actor(batch["obs"])
    log_ratio = gaussian_log_prob(batch["actions"], mean, agent.log_std) - batch["log_probs"]
    ratio = log_ratio.exp()
    advantages = batch["advantages"]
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
    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "old_approx_kl": -log_ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }
    return loss, metrics


def compute_gae(rollout: Rollout, values: np.ndarray, next_values: np.ndarray, args: Args) -> np.ndarray:
    """Advantages, [step, env]. Only termination removes the bootstrap; any episode end cuts the trace."""
    advantages = rollout["rewards"] + args.gamma * np.where(rollout["terminated"], 0, next_values) - values  # delta_t
    decay = args.gamma * args.gae_lambda * ~rollout["ended"]
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]  # A_t = delta_t + gamma lambda A_t+1
    return advantages


def merge_moments(mean: Any, var: Any, count: Any, batch: Any) -> tuple[Any, Any, Any]:
    """Add rows to a running mean and variance (Chan, Golub and LeVeque 1979). For arrays or tensors, in float64."""
    total = count + len(batch)
    share = len(batch) / total
    batch_mean = batch.sum(0) / len(batch)
    delta = batch_mean - mean
    squares = ((batch - batch_mean) ** 2).sum(0)
    return mean + delta * share, (count * var + squares + delta**2 * count * share) / total, total


def scale_rewards(rewards: np.ndarray, ended: np.ndarray, state: dict[str, Any], gamma: float) -> np.ndarray:
    """Divide rewards [step, env] by the running standard deviation of the discounted return. Updates `state`."""
    variances = np.empty((len(rewards), 1))
    for t in range(len(rewards)):
        state["returns"] = gamma * state["returns"] + rewards[t]
        mean, var, count = state["moments"]
        state["moments"] = merge_moments(mean, var, count, state["returns"])
        variances[t] = state["moments"][1]
        state["returns"][ended[t]] = 0
    return (rewards / np.sqrt(variances + 1e-8)).clip(-10, 10)


# Training


@compiled(small=True)
def act(policy: Policy, raw_obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A training step's normalised observation, its sampled action, and that action within the env's bounds."""
    obs = policy.observe(raw_obs)
    actions = policy.actor(obs) + noise
    return obs, actions, policy.bound(actions)


@torch.no_grad()
@machine.one_torch_thread()
def roll_out(envs: VectorEnv, raw_obs: np.ndarray, policy: Policy, std: Tensor, run: Run, args: Args) -> Rollout:
    """An iteration's steps. It leaves in `raw_obs` what the next one starts from."""
    columns = defaultdict(list)
    last_obs = []  # of the episodes that ended
    shared = torch.from_numpy(raw_obs)  # it has raw_obs's memory
    for noise in exploration_noise(envs.num_envs, len(std), args) * std:
        obs, actions, bounded_actions = act(policy, shared, noise)
        raw_obs[:], rewards, terminated, truncated, info = envs.step(bounded_actions.numpy())
        run.record(info)
        columns["obs"].append(obs)  # normalised
        columns["actions"].append(actions)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["truncated"].append(truncated)
        if "final_obs" in info:
            final = last_observations(raw_obs, info)[terminated | truncated]
            last_obs.append(policy.observe(torch.from_numpy(final)))
    rollout = stacked(columns)
    rollout["ended"] = rollout["terminated"] | rollout["truncated"]
    rollout["next_obs"] = torch.cat([rollout["obs"][1:], policy.normalise(shared)[None]])
    if last_obs:
        rollout["next_obs"][rollout["ended"]] = torch.cat(last_obs)
    return rollout


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    obs, next_obs, actions = (rollout[name].to(agent.log_std.device) for name in ("obs", "next_obs", "actions"))
    values = agent.critic(obs).squeeze(-1).cpu().numpy()
    next_values = agent.critic(next_obs).squeeze(-1).cpu().numpy()
    advantages = compute_gae(rollout, values, next_values, args)
    return {
        "obs": obs.flatten(0, 1),  # [transition, obs_size], normalised
        "actions": actions.flatten(0, 1),  # [transition, action_size], as sampled, before the bounds
        "log_probs": gaussian_log_prob(actions, agent.actor(obs), agent.log_std).flatten(),
        "values": obs.new_tensor(values).flatten(),
        "advantages": obs.new_tensor(advantages).flatten(),
        "returns": obs.new_tensor(advantages + values).flatten(),
    }


@compiled()
def gradient_step(agent: Agent, optimiser: Optimizer, batch: Batch, rows: Tensor, args: Args) -> dict[str, Tensor]:
    minibatch = {name: column[rows] for name, column in batch.items()}
    loss, metrics = compute_loss(agent, minibatch, args)
    optim.descend(optimiser, loss, args.max_grad_norm)
    return {name: value.detach() for name, value in metrics.items()}


def learn(agent: Agent, optimiser: Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Run the epochs, and return the last minibatch's metrics."""
    device = agent.log_std.device
    clipfracs = []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(args.batch_size).to(device).split(args.minibatch_size):
            metrics = gradient_step(agent, optimiser, batch, rows, args)
            clipfracs.append(metrics["clipfrac"])
        if args.target_kl is not None and metrics["approx_kl"] > args.target_kl:
            break
    metrics["clipfrac"] = torch.stack(clipfracs).mean()
    metrics["explained_variance"] = 1 - batch["advantages"].var() / batch["returns"].var()
    return {f"losses/{name}": value for name, value in metrics.items()}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("scaler.returns",), algorithms=("ppo", "rpo"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, work=args.minibatch_size * args.hidden_size)
    envs = gym_vector.training_envs(make_env, args, Restarts(args.short_envs, args.stagger))
    obs_size, _, action_size = Sizes.of(envs)
    floats = 4 * (obs_size + action_size + args.hidden_size) * args.batch_size
    machine.require_memory(4 * floats, "a rollout", "--num-envs or --num-steps")
    agent = Agent(obs_size, action_size, args).to(device)
    policy = Policy(obs_size, envs.single_action_space, args)
    policy.actor.load_state_dict(agent.actor.state_dict())
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    scaler: dict[str, Any] = {"returns": np.zeros(envs.num_envs), "moments": (0.0, 1.0, 0.0)}
    modules = {"agent": agent, "policy": policy, "optimiser": optimiser}
    state = {"modules": modules, "scaler": scaler, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device) as run:
        policy.stretch_to(envs.single_action_space)  # --init-from brings the other run's bounds
        obs, info = envs.reset(seed=args.seed)
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            scaler["returns"][:] = 0
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            optim.set_learning_rate(optimiser, learning_rate)
            rollout = roll_out(envs, obs, policy, agent.log_std.detach().exp().cpu(), run, args)
            rollout["rewards"] = scale_rewards(rollout["rewards"], rollout["ended"], scaler, args.gamma)
            metrics = learn(agent, optimiser, make_batch(agent, rollout, args), args)
            policy.actor.load_state_dict(agent.actor.state_dict())
            run.log({**metrics, "charts/learning_rate": learning_rate})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(policy, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(policy, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export.write_policy(policy, policy.mean, policy.var, run.folder)
        run.finish()
    return run.folder


# Evaluation


@torch.no_grad()
def score(policy: Policy, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the mean action, with frozen statistics, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos))) as envs:
        return evaluation.play(envs, lambda obs: policy(torch.from_numpy(obs)).numpy(), args, videos)


def load_policy(folder: str, args: Args) -> Policy:
    policy = Policy(*gym_vector.spaces(make_env, args), args)
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    torch_setup.set_up(args, work=1)
    policy = load_policy(str(args.evaluate), args)
    if args.export_onnx:
        export.write_policy(policy, policy.mean, policy.var, Path(str(args.evaluate)))
    return score(policy, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

TASKS: cli.Table = {  # the published scores on these are of a learner that works in their own units
    "Pendulum-v1 InvertedPendulum-v? Pusher-v? Humanoid-v? HumanoidStandup-v?": {"rescale_actions": False},
    "dm_control/quadruped-*": {"rescale_actions": False},
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 3_000_000,
        "num_envs": 32,
        "num_steps": 128,
        "stagger": True,
        "rescale_actions": True,
        "hidden_size": 128,
        "learning_rate": 1e-3,
        "gamma": 0.98,
        "num_minibatches": 8,
        "update_epochs": 8,
        "clip_vloss": False,
    },
    # Short envs practise starts, and ruin a task that pays late.
    "dm_control/walker-* dm_control/cheetah-* dm_control/hopper-*": {"short_envs": 0.75},
    "dm_control/finger-* dm_control/pendulum-*": {"short_envs": 0.75},
    "dm_control/cartpole-swingup-v0": {"learning_rate": 5e-4, "gamma": 0.99, "ent_coef": 0.01},
    "dm_control/cartpole-swingup_sparse-v0": {"gamma": 0.99, "ent_coef": 0.01},
    "dm_control/dog-*": {"num_steps": 32, "num_minibatches": 4, "gae_lambda": 0.8},  # dear steps, so more updates
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    return {f"task {args.env_id}": cli.matching(TASKS, args.env_id), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
