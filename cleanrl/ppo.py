"""Proximal Policy Optimization (PPO) for discrete actions: Schulman et al. 2017, arxiv.org/abs/1707.06347

Collect a batch with a softmax policy, estimate advantages with GAE, then take several epochs of minibatch steps on an
objective that stops rewarding a change once it moves an action's probability too far. Actions are Discrete,
MultiDiscrete or MultiBinary, and an env can forbid some with a mask (Huang and Ontañón 2020, arxiv.org/abs/2006.14171).

    python cleanrl/ppo.py --env-id CartPole-v1

Departures from CleanRL's script: a time limit bootstraps from the true last observation; observations and rewards are
normalised, except on Gymnasium's own tasks.
"""

import math
from collections import defaultdict
from contextlib import closing
from copy import deepcopy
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
from cleanrl_utils.envs import DISCRETE, Sizes, Takes, choices, gym_task, gym_vector, last_observations
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_discrete"  # a run folder opens only in a script with the same value
TAKES = Takes(DISCRETE)


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 500_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 4  # envs stepped side by side
    num_steps: flags.Count = 128  # steps per env in each iteration
    hidden_size: flags.Width = 64  # width of the two hidden layers of the actor and of the critic
    learning_rate: flags.Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: flags.Positive = 0.2  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = True  # clip the value loss too
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 0.5  # limit on the joint gradient norm of actor and critic
    target_kl: flags.Positive | None = None  # skip the remaining epochs once approx_kl exceeds this
    norm_obs: bool = True  # standardise observations with running statistics, but for their one-hot parts
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    action_masks: bool = True  # obey the env's action_masks(), or its info["action_mask"], if it has either
    eval_sampling: bool = False  # sample the actions in evaluation, as in training, rather than take the likeliest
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
    """One env. It can be any Gymnasium env with discrete actions; EnvPool stands in only while it is the stock task."""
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


class Menu(nn.Module):
    """The action space as a table [component, choice]. A Discrete has one row; a short row is padded, and forbidden."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes, start = map(torch.tensor, choices(space))
        self.shape = space.shape
        self.start = nn.Buffer(start)
        self.real = nn.Buffer(torch.arange(int(sizes.max())) < sizes[:, None])
        self.places = nn.Buffer(self.real.flatten().cumsum(0).view_as(self.real) - 1)  # in the env's flat mask

    def allowed(self, mask: Tensor | None) -> Tensor:
        return self.real if mask is None else mask[:, self.places] & self.real

    def actions(self, picks: Tensor) -> Tensor:
        return (self.start + picks).view(-1, *self.shape)


def masked(logits: Tensor, allowed: Tensor) -> Tensor:
    """Logits [..., component, choice], in which a forbidden choice has no probability and no gradient."""
    return logits.unflatten(-1, allowed.shape[-2:]).where(allowed, torch.finfo(logits.dtype).min)


def pick(logits: Tensor, sampling: bool) -> Tensor:
    """The likeliest choice. Gumbel noise makes it a sample."""
    return (logits - torch.empty_like(logits).exponential_().log() if sampling else logits).argmax(-1)


class Policy(nn.Module):
    """What acts and is exported: raw observation to the likeliest action. It stays on the CPU, beside the simulator."""

    takes_float64 = True  # in which a reading far from 0 keeps its last digits

    def __init__(self, obs_size: int, space: Any, args: Args) -> None:
        super().__init__()
        self.menu = Menu(space)
        self.actor = mlp(obs_size, args.hidden_size, self.menu.real.numel(), output_gain=0.01)
        self.norm_obs = args.norm_obs
        self.mean = nn.Buffer(torch.zeros(obs_size).double())
        self.var = nn.Buffer(torch.ones(obs_size).double())
        self.count = nn.Buffer(torch.zeros(1).double())
        self.one_hot = nn.Buffer(torch.zeros(obs_size).bool(), persistent=False)  # what has only ever been 0 or 1
        self.largest = nn.Buffer(torch.ones(obs_size).double(), persistent=False)  # each reading's, in magnitude

    def normalise(self, obs: Tensor) -> Tensor:
        if not self.norm_obs:
            return obs.float()
        epsilon = 1e-8 * self.largest.clamp(1e-8, 1) ** 2  # a fixed one would drown a reading in tiny units
        standardised = (obs - self.mean) / (self.var + epsilon).sqrt()  # this would magnify a rare one-hot state
        return obs.double().where(self.one_hot, standardised).float().clamp(-10, 10)

    def observe(self, obs: Tensor) -> Tensor:
        """Add raw observations to the statistics, then normalise them."""
        self.one_hot[:] = (self.one_hot | (self.count == 0)) & ((obs == 0) | (obs == 1)).all(0)
        self.largest[:] = torch.maximum(self.largest * (self.count > 0), obs.abs().amax(0))
        self.mean[:], self.var[:], self.count[:] = merge_moments(self.mean, self.var, self.count, obs)
        return self.normalise(obs)

    def forward(self, obs: Tensor, mask: Tensor | None = None, sampling: bool = False) -> Tensor:
        logits = masked(self.actor(self.normalise(obs)), self.menu.allowed(mask))
        return self.menu.actions(pick(logits, sampling))


class Agent(nn.Module):
    """What is learnt, on the learner's device. It sees normalised observations, and the policy copies its actor."""

    def __init__(self, obs_size: int, actor: nn.Module, args: Args) -> None:
        super().__init__()
        self.actor = deepcopy(actor)
        self.critic = mlp(obs_size, args.hidden_size, 1, output_gain=1.0)


# The maths

Rollout = dict[str, Any]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `make_batch` names


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    log_probs, entropies = log_prob_and_entropy(agent.actor(batch["obs"]), batch["allowed"], batch["picks"])
    log_ratio = log_probs - batch["log_probs"]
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

    entropy = entropies.mean()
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


def log_prob_and_entropy(logits: Tensor, allowed: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
    """Of a softmax for each component. They are independent, so both are sums over the components."""
    log_probs = masked(logits, allowed).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs.where(allowed, 0)).sum((-2, -1))
    return log_probs.gather(-1, picks[..., None]).sum((-2, -1)), entropy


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
def act(policy: Policy, raw_obs: Tensor, mask: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A step's normalised observation, what is allowed, the picks, and their action. Gumbel noise makes it a sample."""
    obs = policy.observe(raw_obs)
    allowed = policy.menu.allowed(mask)
    picks = (masked(policy.actor(obs), allowed) + noise).argmax(-1)
    return obs, allowed, picks, policy.menu.actions(picks)


@torch.no_grad()
@machine.one_torch_thread()
def roll_out(envs: VectorEnv, raw_obs: np.ndarray, mask: np.ndarray, policy: Policy, run: Run, args: Args) -> Rollout:
    """An iteration's steps. It leaves in `raw_obs` and `mask` what the next one starts from."""
    shared = torch.from_numpy(raw_obs), torch.from_numpy(mask)  # they have the arrays' memory
    columns = defaultdict(list)
    last_obs = []  # of the episodes that ended
    for noise in torch.distributions.Gumbel(0.0, 1.0).sample((args.num_steps, envs.num_envs, *policy.menu.real.shape)):
        obs, allowed, picks, actions = act(policy, *shared, noise)
        raw_obs[:], rewards, terminated, truncated, info = envs.step(actions.numpy())
        mask[:] = info.get("action_mask", True)
        run.record(info)
        columns["obs"].append(obs)  # normalised
        columns["allowed"].append(allowed)
        columns["picks"].append(picks)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["truncated"].append(truncated)
        if "final_obs" in info:
            last_obs.append(last_observations(raw_obs, info)[terminated | truncated])
    rollout = stacked(columns)
    rollout["ended"] = rollout["terminated"] | rollout["truncated"]
    rollout["next_obs"] = torch.cat([rollout["obs"][1:], policy.normalise(shared[0])[None]])
    if last_obs:
        rollout["next_obs"][rollout["ended"]] = policy.normalise(torch.from_numpy(np.concatenate(last_obs)))
    return rollout


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, device: torch.device, args: Args) -> Batch:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    obs, next_obs, allowed, picks = (rollout[name].to(device) for name in ("obs", "next_obs", "allowed", "picks"))
    values = agent.critic(obs).squeeze(-1).cpu().numpy()
    next_values = agent.critic(next_obs).squeeze(-1).cpu().numpy()
    advantages = compute_gae(rollout, values, next_values, args)
    return {
        "obs": obs.flatten(0, 1),  # [transition, obs_size], normalised
        "allowed": allowed.flatten(0, 1),  # [transition, component, choice]: the mask that it was sampled under
        "picks": picks.flatten(0, 1),  # [transition, component], counted from 0
        "log_probs": log_prob_and_entropy(agent.actor(obs), allowed, picks)[0].flatten(),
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
    device = batch["obs"].device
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
WARM_START = WarmStart(fresh=("policy.menu.start", "scaler.returns"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, work=args.minibatch_size * args.hidden_size)
    envs = gym_vector.training_envs(make_env, args, takes=TAKES)
    obs_size = Sizes.of(envs).obs_size
    size = 16 * (obs_size + args.hidden_size) * args.batch_size
    machine.require_memory(size, "a rollout", "--num-envs or --num-steps")
    policy = Policy(obs_size, envs.single_action_space, args)
    agent = Agent(obs_size, policy.actor, args).to(device)
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    scaler: dict[str, Any] = {"returns": np.zeros(envs.num_envs), "moments": (0.0, 1.0, 0.0)}
    modules = {"agent": agent, "policy": policy, "optimiser": optimiser}
    state = {"modules": modules, "scaler": scaler, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device) as run:
        obs, info = envs.reset(seed=args.seed)
        mask = info.get("action_mask", np.ones((envs.num_envs, policy.menu.real.sum()), bool))
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            scaler["returns"][:] = 0
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            optim.set_learning_rate(optimiser, learning_rate)
            rollout = roll_out(envs, obs, mask, policy, run, args)
            if args.norm_reward:
                rollout["rewards"][:] = scale_rewards(rollout["rewards"], rollout["ended"], scaler, args.gamma)
            metrics = learn(agent, optimiser, make_batch(agent, rollout, device, args), args)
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


def score(policy: Policy, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the likeliest allowed action, or a sample, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos), takes=TAKES)) as envs:
        return evaluation.play(envs, evaluation.Player(policy, sampling=args.eval_sampling), args, videos)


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

RAW = {"norm_obs": False, "norm_reward": False}
TASKS: cli.Table = {  # Gymnasium's own tasks keep the published settings
    "Acrobot-v? CartPole-v? LunarLander-v? MountainCar-v?": RAW,
    "Blackjack-v? CliffWalking-v? FrozenLake-v? FrozenLake8x8-v? Taxi-v?": RAW,
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 500_000,
        "num_envs": 32,
        "num_steps": 64,
        "norm_obs": True,
        "norm_reward": True,
        "learning_rate": 2e-3,
        "update_epochs": 8,
        "clip_vloss": False,
    },
    "Taxi-v?": {"total_timesteps": 1_000_000},
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    return {f"task {args.env_id}": cli.matching(TASKS, args.env_id), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
