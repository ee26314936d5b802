"""FlashSAC on Gymnasium, dm_control, HumanoidBench, Isaac Lab and mjlab: arxiv.org/abs/2604.04539

SAC with distributional critics and residual networks. Batch norm and weights of fixed length keep the critics stable,
rewards are scaled to fit their support, and each env holds its exploration noise for a random number of steps.

    python cleanrl/flashsac_continuous_action.py --env-id dm_control/humanoid-walk-v0    # the published sizes
    python cleanrl/flashsac_continuous_action.py --env-id dm_control/walker-run-v0 --preset fast    # for a CPU

Departures from the authors' code: an n-step window that a time limit cuts has its own discount; the reward scaler's
return and the held noise restart with each env's episode; --amp is bfloat16; checkpoints hold everything.
"""

import math
import sys
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, finite_bounds, gym_task, gym_vector, last_observations
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Alias
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "flashsac"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, h1-<task>-v0 or my_module:MyEnv-v0
    total_timesteps: Annotated[flags.Steps, Alias("num_env_steps")] = 1_000_000  # transitions over all envs
    num_envs: Annotated[flags.EnvCount, Alias("num_train_envs")] = 1  # envs stepped side by side
    updates_per_interaction_step: flags.Positive = 1.0  # critic steps per step of the envs; it can be a fraction
    batch_size: Annotated[flags.BatchSize, Alias("sample_batch_size")] = 512  # samples per update
    buffer_size: Annotated[flags.Steps, Alias("buffer_max_length")] = 1_000_000  # transitions kept, over all envs
    learning_starts: Annotated[flags.Natural, Alias("buffer_min_length")] = 10_000  # uniformly random transitions
    gamma: flags.Fraction = 0.99  # discount factor
    n_step: flags.Count = 1  # the n of n-step returns
    actor_hidden_dim: flags.Width = 128  # width of the actor
    actor_num_blocks: flags.Few = 2  # its residual blocks
    actor_update_period: flags.Count = 2  # critic steps per actor step
    actor_bc_alpha: flags.NonNegative = 0.0  # weight of staying near the replayed actions
    use_cdq: bool = True  # two critics, of which the lower counts; otherwise one
    critic_hidden_dim: flags.Width = 256  # width of each critic
    critic_num_blocks: flags.Few = 2  # its residual blocks
    critic_num_bins: flags.Atoms = 101  # atoms of the value distribution
    critic_target_update_tau: flags.Fraction = 0.01  # how far the target critics move after each critic step
    expansion: flags.Count = 4  # how many times wider a block is inside
    normalize_reward: bool = True  # scale rewards so that returns fit the atoms
    normalized_G_max: flags.Positive = 5.0  # the atoms lie within plus or minus this
    max_clipped_share: flags.Fraction = field(default=0.1, metadata={"formerly": 1.0})
    """with more of the targets beyond the atoms, scaled rewards are scaled further, and unscaled ones stop the run"""
    temp_initial_value: flags.Positive = 0.01  # the entropy's weight at the start
    temp_target_sigma: flags.Positive = 0.15  # the weight is tuned towards the entropy of a Gaussian this wide
    actor_noise_zeta_mu: flags.NonNegative = 2.0  # noise is held for k steps, with a chance of k to minus this...
    actor_noise_zeta_max: flags.Width = 16  # ...for k up to this
    learning_rate_init: flags.NonNegative = 3e-4  # Adam's step size rises from this...
    learning_rate_peak: flags.Positive = 3e-4  # ...to this, and then falls along a cosine...
    learning_rate_end: flags.NonNegative = 1.5e-4  # ...to this
    learning_rate_warmup_rate: flags.Share = 1e-6  # the share of the run at which the rise ends
    learning_rate_decay_rate: flags.Fraction = 1.0  # the share at which the fall ends
    full_actor_schedule: bool = False  # as published, the actor's schedule counts its own steps, and so stops halfway

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes that step Gymnasium envs; by default one per further core
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    unbounded_scale: flags.Positive = 1.0  # half the range given to an action that lacks a bound
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: flags.Share = 0.0  # share of the envs that restart after a tenth of the time limit, to practise starts

    eval_episodes: Annotated[flags.EpisodeCount, Alias("num_eval_episodes")] = 50  # 0 turns evaluation off
    eval_interval: flags.Natural = 100_000  # transitions between evaluations; 0 evaluates only at the end
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    compile: Annotated[bool, Alias("use_compile")] = True  # compile what is marked @compiled; turn off to debug
    amp: Annotated[bool, Alias("use_amp")] = False  # products in bfloat16, on a GPU
    bf16: bool = False  # large products in bfloat16, on a CPU that has it in hardware
    overlap: bool = False  # step the envs beside the updates, which then lag by a step
    torch_deterministic: bool = True  # make cuDNN deterministic

    def check(self) -> None:
        super().check()
        require(self.buffer_size >= self.num_envs * self.n_step, "--buffer-size must be at least --num-envs x --n-step")
        require(self.total_timesteps >= self.num_envs, "--total-timesteps must be at least --num-envs")
        ordered = self.learning_rate_warmup_rate < self.learning_rate_decay_rate
        require(ordered, "--learning-rate-warmup-rate must be below --learning-rate-decay-rate")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env. It can be any Gymnasium env with Box actions; EnvPool stands in only while it is the stock task."""
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# The agent and its losses. The networks follow them.


class Agent(nn.Module):
    """All that an update reads and changes."""

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.actor = Actor(sizes.obs_size, sizes.action_size, args)
        self.critics = Critics(sizes.critic_obs_size + sizes.action_size, args)
        project_weights(self)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.temp_initial_value)))
        limit = args.normalized_G_max
        self.atoms = nn.Buffer(torch.linspace(-limit, limit, args.critic_num_bins), persistent=False)
        self.actor_adam = optim.Adam(self.actor.parameters(), args.learning_rate_init)
        self.critic_adam = optim.Adam(self.critics.parameters(), args.learning_rate_init)
        self.alpha_adam = optim.Adam([self.log_alpha], args.learning_rate_init)


class Batch(TypedDict):
    obs: Tensor  # [sample, critic_obs_size], raw: what the actor sees, followed by what only the critics see
    actions: Tensor  # [sample, action_size], in [-1, 1]
    rewards: Tensor  # [sample], discounted and summed over the n steps, and scaled
    discounts: Tensor  # gamma to the number of steps, or 0 after a termination
    next_obs: Tensor  # after those steps


def critic_loss(agent: Agent, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cross-entropy to the lower target's distribution, each alpha log pi(a' | s'), and the share clipped."""
    with torch.no_grad():
        mean, log_std = agent.actor(batch["next_obs"])
        next_actions, log_probs = squash(mean, log_std, noise)
        obs = torch.cat([batch["obs"], batch["next_obs"]])  # batch norm sees both, in the targets and the critics alike
        actions = torch.cat([batch["actions"], next_actions])
        probabilities = agent.targets(obs, actions, half=1).softmax(-1)
        means = (probabilities * agent.atoms).sum(-1, keepdim=True)
        lower = torch.where(means[0] <= means[-1], probabilities[0], probabilities[-1])
        entropy_cost = agent.log_alpha.exp() * log_probs
        values = batch["rewards"][:, None] + batch["discounts"][:, None] * (agent.atoms - entropy_cost[:, None])
        targets = project_distribution(lower, values, agent.atoms)
        without_entropy = batch["rewards"] + batch["discounts"] * (lower * agent.atoms).sum(-1)
        clipped = clipped_share(without_entropy, batch["discounts"], agent.atoms)
    log_probabilities = agent.critics(obs, actions, half=0).log_softmax(-1)
    return -(targets * log_probabilities).sum(-1).mean(), entropy_cost, clipped


def actor_loss(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the policy's entropy, and its actions."""
    mean, log_std = agent.actor(torch.cat([batch["obs"], batch["next_obs"]]), half=0)
    actions, log_probs = squash(mean, log_std, noise)
    values = (agent.critics(batch["obs"], actions).softmax(-1) * agent.atoms).sum(-1).amin(0)
    loss = (agent.log_alpha.detach().exp() * log_probs - values).mean()
    if args.actor_bc_alpha:
        loss = loss + args.actor_bc_alpha * values.detach().abs().mean() * (actions - batch["actions"]).square().mean()
    return loss, -log_probs.detach().mean(), actions.detach()


def alpha_loss(log_alpha: Tensor, entropy: Tensor, action_size: int, args: Args) -> Tensor:
    """Lowers alpha while the entropy is above its target."""
    sigma = args.temp_target_sigma * torch.ones_like(log_alpha)  # as a number, a schedule of it would be compiled in
    target = 0.5 * action_size * torch.log(2 * math.pi * math.e * sigma.square())
    return log_alpha.exp() * (entropy - target)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions tanh(mean + std noise), and their log probabilities."""
    before_tanh = mean + log_std.exp() * noise
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - before_tanh - nn.functional.softplus(-2 * before_tanh))  # log(1 - tanh^2)
    return before_tanh.tanh(), (gaussian - log_slope).sum(-1)


def project_distribution(probabilities: Tensor, values: Tensor, atoms: Tensor) -> Tensor:
    """Share each probability between the two atoms around its value (Bellemare et al. 2017). [sample, atom]"""
    last = len(atoms) - 1
    position = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    below = position.floor().clamp(max=last - 1)
    upper_share = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities - upper_share)
    return projected.scatter_add(-1, below.long() + 1, upper_share)


def clipped_share(targets: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """The share of the mean targets that would lead to a value beyond an end atom, by a twentieth of the range."""
    margin = (1 - discounts) * (atoms[-1] - atoms[0]) / 20
    return ((targets < atoms[0] - margin) | (targets > atoms[-1] + margin)).float().mean()


def learning_rate(progress: float, args: Args) -> float:
    rise = args.learning_rate_warmup_rate
    if progress < rise:
        return args.learning_rate_init + (args.learning_rate_peak - args.learning_rate_init) * progress / rise
    fallen = min(1, (progress - rise) / (args.learning_rate_decay_rate - rise))
    height = (1 + math.cos(math.pi * fallen)) / 2
    return args.learning_rate_end + (args.learning_rate_peak - args.learning_rate_end) * height


# Networks. Inside them an activation is [copy, feature, sample]: a critic is a copy, and batch norm runs along a row.


class Linear(nn.Module):
    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        with machine.one_torch_thread():  # or the first weights would depend on the number of cores
            weights = [nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(copies)]
        self.weight = nn.Parameter(torch.stack(weights))

    def forward(self, x: Tensor) -> Tensor:
        return (self.weight @ x).float()  # under --amp, the norms and losses stay float32


class BatchNorm(nn.Module):
    def __init__(self, copies: int, size: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(copies, size, 1))
        self.offset = nn.Parameter(torch.zeros(copies, size, 1))
        self.mean = nn.Buffer(torch.zeros(copies, size, 1).double())  # in float32, one far from 0 would stop short
        self.var = nn.Buffer(torch.ones(copies, size, 1))
        self.batches = nn.Buffer(torch.zeros(()), persistent=False)

    def forward(self, x: Tensor, batch_mode: bool) -> Tensor:
        """Batch mode normalises by the batch's own statistics, and moves the running ones towards them."""
        mean = x.mean(-1, keepdim=True) if batch_mode else self.mean.float()
        var = (x - mean).square().mean(-1, keepdim=True) if batch_mode else self.var
        if batch_mode:
            rate = (1 / self.batches.add_(1)).clamp(min=0.01)  # at first a plain average, so the start has no weight
            self.mean.lerp_(mean.detach().double(), rate.double())
            self.var.lerp_(var.detach() * x.shape[-1] / (x.shape[-1] - 1), rate)
        return (x - mean) * (self.gain * (var + 1e-5).rsqrt()) + self.offset


class Block(nn.Module):
    def __init__(self, copies: int, width: int, inner: int) -> None:
        super().__init__()
        self.widen = Linear(copies, width, inner)
        self.inner_norm = BatchNorm(copies, inner)
        self.narrow = Linear(copies, inner, width)
        self.outer_norm = BatchNorm(copies, width)

    def forward(self, x: Tensor, batch_mode: bool) -> Tensor:
        inner = self.inner_norm(self.widen(x), batch_mode).relu()
        return x + self.outer_norm(self.narrow(inner), batch_mode).relu()


class Network(nn.Module):
    """[sample, input] to [copy, sample, output]. With `half` 0 or 1, it runs in batch mode and returns that half."""

    def __init__(self, copies: int, inputs: int, width: int, blocks: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.input_norm = BatchNorm(copies, inputs)  # there is no other normaliser of observations
        self.embed = Linear(copies, inputs, width)
        self.blocks = nn.ModuleList(Block(copies, width, args.expansion * width) for _ in range(blocks))
        self.rms_gain = nn.Parameter(torch.ones(copies, width, 1))
        self.head = Linear(copies, width, outputs)
        self.bias = nn.Parameter(torch.zeros(copies, outputs, 1))

    def forward(self, inputs: Tensor, half: int | None) -> Tensor:
        batch_mode = half is not None
        x = self.embed(self.input_norm(inputs.T.contiguous()[None], batch_mode))
        for block in self.blocks:
            x = block(x, batch_mode)
        x = x if half is None else x.chunk(2, dim=-1)[half]
        features = self.rms_gain * x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
        return (self.head(features) + self.bias).mT


@torch.no_grad()
def project_weights(network: nn.Module) -> None:
    """Give each unit's incoming weights a length of 1, and each norm's parameters a mean square of 1 per feature."""
    for layer in network.modules():
        if isinstance(layer, Linear):
            layer.weight.div_(layer.weight.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-8))
        elif isinstance(layer, BatchNorm | Network):
            parameters = [layer.gain, layer.offset] if isinstance(layer, BatchNorm) else [layer.rms_gain]
            squares = sum(x.square().sum(1, keepdim=True) for x in parameters)
            for parameter in parameters:
                parameter.mul_((parameter.shape[1] / (squares + 1e-8)) ** 0.5)


class Actor(nn.Module):
    """The mean and the log of the deviation, before tanh. It reads only the first part of an observation."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.network = Network(1, obs_size, args.actor_hidden_dim, args.actor_num_blocks, 2 * action_size, args)

    def forward(self, obs: Tensor, half: int | None = None) -> tuple[Tensor, Tensor]:
        mean, spread = self.network(obs[:, : self.obs_size], half)[0].chunk(2, dim=-1)
        return mean, -10 + 6 * (1 + spread.tanh())


class Critics(nn.Module):
    """Independent critics. The result is logits [critic, sample, atom]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        sizes = args.critic_hidden_dim, args.critic_num_blocks, args.critic_num_bins
        self.network = Network(2 if args.use_cdq else 1, inputs, *sizes, args)

    def forward(self, obs: Tensor, actions: Tensor, half: int | None = None) -> Tensor:
        return self.network(torch.cat([obs, actions], dim=1), half)


class Policy(nn.Module):
    """What is evaluated and exported: a raw observation to an action within the task's bounds."""

    def __init__(self, actor: Actor, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.actor = actor
        self.centre = nn.Buffer(torch.tensor((high + low) / 2).float())
        self.scale = nn.Buffer(torch.tensor((high - low) / 2).float())

    def stretch(self, actions: Tensor) -> Tensor:
        return self.centre + self.scale * actions

    def forward(self, obs: Tensor) -> Tensor:
        return self.stretch(self.actor(obs)[0].tanh())


class RewardScaler(nn.Module):
    """Divides by the spread of the discounted return, or by more if the largest return would leave the atoms."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.mean = nn.Buffer(torch.zeros(()))
        self.var = nn.Buffer(torch.ones(()))
        self.count = nn.Buffer(torch.zeros(()))
        self.largest = nn.Buffer(torch.zeros(()))
        self.double()

    def update(self, returns: Tensor) -> None:
        deviations = returns.double() - self.mean
        total = self.count + len(returns)
        shift = deviations.sum() / total
        self.var.copy_(((self.count * self.var + deviations.square().sum()) / total - shift.square()).clamp(min=0))
        self.mean.add_(shift)
        self.count.copy_(total)
        self.largest.copy_(torch.maximum(self.largest, returns.abs().max()))

    def divisor(self) -> Tensor:
        return torch.maximum((self.var + 1e-8).sqrt(), self.largest / self.limit)

    def widen(self) -> None:
        self.largest.copy_(1.5 * self.limit * self.divisor())

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / self.divisor().float()


# Training


class ReplayBuffer(Ring):
    """A ring of [slot, env] on the device."""

    def __init__(self, sizes: Sizes, device: torch.device, args: Args) -> None:
        count = args.num_envs
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("rewards", "terminated", "ended"), (count,))
        shapes["obs"] = shapes["next_obs"] = (count, sizes.critic_obs_size)
        shapes["actions"] = (count, sizes.action_size)
        slots = min(args.buffer_size, args.total_timesteps) // count
        super().__init__(slots, shapes, device, flags=("terminated", "ended"))

    def draw(self, args: Args) -> tuple[Tensor, Tensor]:
        """A first slot and an env for each sample. Each window has been written whole."""
        oldest = self.written - len(self)
        slots = torch.randint(oldest, self.written - args.n_step + 1, [args.batch_size], device=self.device)
        return slots, torch.randint_like(slots, args.num_envs)


@compiled(graph=False)
def make_batch(columns: dict[str, Tensor], slots: Tensor, envs: Tensor, scaler: RewardScaler, args: Args) -> Batch:
    """The n-step transitions that start at these places. Each stops at its episode's end."""
    size = len(columns["ended"])
    offsets = torch.arange(args.n_step, device=slots.device)
    gamma = args.gamma * torch.ones((), device=offsets.device)  # as a number, a schedule of it would be compiled in
    window = (slots[:, None] + offsets) % size  # [sample, n]
    last_offset = torch.where(columns["ended"][window, envs[:, None]], offsets, args.n_step - 1).amin(1)
    last = (slots + last_offset) % size
    rewards = torch.where(offsets <= last_offset[:, None], columns["rewards"][window, envs[:, None]], 0)
    rewards = (gamma**offsets * rewards).sum(1)
    return Batch(
        obs=columns["obs"][window[:, 0], envs],
        actions=columns["actions"][window[:, 0], envs],
        rewards=scaler(rewards) if args.normalize_reward else rewards,
        discounts=torch.where(columns["terminated"][last, envs], 0, gamma ** (last_offset + 1)),
        next_obs=columns["next_obs"][last, envs],
    )


@compiled(graph=False)
@torch.no_grad()
def act(actor: Actor, obs: Tensor, noise: Tensor) -> Tensor:
    mean, log_std = actor(obs)
    return (mean + log_std.exp() * noise).tanh()


def hold_lengths(uniform: Tensor, args: Args) -> Tensor:
    """For how many steps to hold new noise: k, with a chance in proportion to k^-mu."""
    weights = torch.arange(1.0, args.actor_noise_zeta_max + 1, device=uniform.device) ** -args.actor_noise_zeta_mu
    return 1 + torch.searchsorted((weights.cumsum(0) / weights.sum())[:-1], uniform)


class Explorer(nn.Module):
    """Chooses actions and stores their outcomes. Its tensors are what each env carries from one step to the next."""

    def __init__(self, envs: VectorEnv, replay: ReplayBuffer, args: Args) -> None:
        super().__init__()
        self.envs = envs
        self.replay = replay
        self.args = args
        self.scaler = RewardScaler(args.normalized_G_max)
        self.noise = nn.Buffer(torch.zeros(replay.columns["actions"].shape[1:]))
        self.steps_to_hold = nn.Buffer(torch.zeros(envs.num_envs, dtype=torch.int64))
        self.returns = nn.Buffer(torch.zeros(envs.num_envs))  # discounted, for the reward scaler

    def start(self) -> None:
        self.obs, info = self.envs.reset(seed=self.args.seed)
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            self.replay.columns["ended"][(self.replay.written - 1) % self.replay.size] = True
            self.steps_to_hold.zero_()
            self.returns.zero_()

    def choose(self, policy: Policy, learning: bool) -> Tensor:
        due = self.steps_to_hold == 0
        self.noise.copy_(torch.where(due[:, None], torch.randn_like(self.noise), self.noise))
        lengths = hold_lengths(torch.rand_like(self.returns), self.args)
        self.steps_to_hold.add_(due * lengths - 1)  # the envs that are due count down afresh
        acting = learning or self.args.init_from
        self.actions = act(policy.actor, self.obs, self.noise) if acting else 2 * torch.rand_like(self.noise) - 1
        return policy.stretch(self.actions)

    def store(self, obs: Tensor, rewards: Tensor, terminated: Tensor, truncated: Tensor, info: dict[str, Any]) -> None:
        ended = terminated | truncated
        next_obs = last_observations(obs, info)
        self.replay.add(
            obs=self.obs, actions=self.actions, rewards=rewards, terminated=terminated, ended=ended, next_obs=next_obs
        )
        self.obs = obs
        returns = self.args.gamma * self.returns + rewards
        self.scaler.update(returns)
        self.returns.copy_(torch.where(ended, 0, returns))
        self.steps_to_hold.masked_fill_(ended, 0)


def precision(like: Tensor, args: Args) -> torch.autocast:
    return torch.autocast(like.device.type, torch.bfloat16, enabled=args.amp and like.is_cuda)


@compiled()
def update_actor(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> dict[str, Tensor]:
    with precision(noise, args):
        loss, entropy, actions = actor_loss(agent, batch, noise, args)
    optim.descend(agent.actor_adam, loss)
    project_weights(agent.actor)
    temperature_loss = alpha_loss(agent.log_alpha, entropy, noise.shape[1], args)
    optim.descend(agent.alpha_adam, temperature_loss)
    return {
        "actor/loss": loss.detach(),
        "actor/entropy": entropy,
        "actor/mean_action": actions.mean(),
        "temperature/value": agent.log_alpha.detach().exp(),
        "temperature/loss": temperature_loss.detach(),
    }


@compiled()
def update_critics(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> dict[str, Tensor]:
    with precision(noise, args):
        loss, entropy_cost, clipped = critic_loss(agent, batch, noise)
    optim.descend(agent.critic_adam, loss)
    project_weights(agent.critics)
    with torch.no_grad():
        for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            target.lerp_(online, args.critic_target_update_tau)
    return {"critic/loss": loss.detach(), "critic/max_entropy_bonus": entropy_cost.max(), "clipped_share": clipped}


def learn(agent: Agent, replay: ReplayBuffer, scaler: RewardScaler, number: int, args: Args) -> dict[str, Tensor]:
    """The run's update of this `number`, counted from 0. The actor goes first, when it is due."""
    batch = make_batch(replay.columns, *replay.draw(args), scaler, args)
    progress = number * args.num_envs / (args.updates_per_interaction_step * args.total_timesteps)
    metrics = {}
    if number % args.actor_update_period == 0:
        rate = learning_rate(progress if args.full_actor_schedule else progress / args.actor_update_period, args)
        optim.set_learning_rate(agent.actor_adam, rate)
        optim.set_learning_rate(agent.alpha_adam, rate)
        metrics = update_actor(agent, batch, torch.randn_like(batch["actions"]), args)
    optim.set_learning_rate(agent.critic_adam, learning_rate(progress, args))
    return metrics | update_critics(agent, batch, torch.randn_like(batch["actions"]), args)


def keep_in_range(scaler: RewardScaler, clipped: Tensor, args: Args) -> None:
    """Targets that pile up on an end atom make all actions look alike."""
    if clipped > args.max_clipped_share:
        remedy = "raise --normalized-G-max, or give --normalize-reward"
        require(args.normalize_reward, f"the critics' targets pile up on an end of their range; {remedy}")
        scaler.widen()  # a value looks past the time limit, so it can exceed every return


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(
    fresh=(
        "atoms",
        "counts",
        "explorer.noise",
        "explorer.steps_to_hold",
        "explorer.returns",
        "explorer.obs",
        "explorer.actions",
    ),
)


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    inner = args.expansion * args.critic_hidden_dim * args.critic_num_blocks
    if device.type == "cpu" and args.batch_size * inner > 1e6:
        print("warning: on a CPU these sizes take days. Use --preset fast.", file=sys.stderr)
    floats = args.batch_size * (inner + args.critic_hidden_dim + args.critic_num_bins + args.n_step)
    machine.require_memory(64 * floats, "an update", "--batch-size", device.index)
    envs = gym_vector.training_envs(make_env, args, Restarts(args.short_envs, args.stagger), device)
    sizes = Sizes.of(envs)
    replay = ReplayBuffer(sizes, device, args)
    agent = Agent(sizes, args).to(device)
    policy = Policy(agent.actor, *finite_bounds(envs.single_action_space, args.unbounded_scale)).to(device)
    explorer = Explorer(envs, replay, args).to(device)
    counts: dict[str, Any] = {"updates": 0, "owed": 0.0}
    state = {"modules": agent, "replay": replay, "explorer": explorer, "counts": counts, "envs": envs}  # for --resume
    total = args.total_timesteps // args.num_envs * args.num_envs
    metrics: dict[str, Tensor] = {}

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device) as run:
        explorer.start()
        for _ in run.refilling(replay):
            explorer.store(*envs.step(explorer.choose(policy, run.step >= args.learning_starts)))
        for _ in run.iterations(args.checkpoint_interval):  # on a GPU, only logging waits for a result
            learning = run.step >= args.learning_starts and len(replay) >= args.n_step
            counts["owed"] += args.updates_per_interaction_step * learning
            actions = explorer.choose(policy, learning)
            with run.stepping(actions, explorer.store, step=envs.step):  # before this block; with --overlap, beside it
                while counts["updates"] + 1 <= counts["owed"]:
                    metrics |= learn(agent, replay, explorer.scaler, counts["updates"], args)
                    counts["updates"] += 1
            if run.due(100 * args.num_envs, or_last=True):
                run.log(metrics)
                if "clipped_share" in metrics:
                    keep_in_range(explorer.scaler, metrics["clipped_share"], args)
            if args.eval_episodes and run.due(args.eval_interval):
                log_evaluation(run, policy, args)
                if envs.metadata.get("shared"):  # Isaac Lab has one simulator, which the evaluation has used
                    explorer.start()
        if args.eval_episodes:
            log_evaluation(run, policy, args)
        if args.export_onnx:
            export_onnx(policy, run.folder)
        run.finish()
    return run.folder


# Evaluation


@torch.no_grad()
def score(policy: Policy, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play without noise, with the running statistics, on seeds of its own."""
    with closing(gym_vector.evaluation_envs(make_env, args, bool(videos), 10, policy.scale.device)) as envs:
        return evaluation.play(envs, policy, args, videos)


def log_evaluation(run: Run, policy: Policy, args: Args) -> None:
    scores = score(policy, args, run.videos(args.capture_video))
    run.log_evaluation(scores, {"avg_return": scores.returns.mean(), "avg_length": scores.lengths.mean()})


def export_onnx(policy: Policy, folder: Path) -> None:
    statistics = policy.actor.network.input_norm
    export.write_policy(policy, statistics.mean.flatten(), statistics.var.flatten(), folder)


def load_policy(folder: str, args: Args) -> Policy:
    obs_size, space = gym_vector.spaces(make_env, args)
    policy = Policy(Actor(obs_size, space.low.size, args), *finite_bounds(space, args.unbounded_scale))
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    folder = str(args.evaluate)
    policy = load_policy(folder, args).to(device)
    if args.export_onnx:
        export_onnx(policy, Path(folder))
    return score(policy, args, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

TASKS: cli.Table = {
    "Isaac-* Mjlab-* mjlab/*": {  # as published for Isaac Lab
        "total_timesteps": 50_000_896,
        "num_envs": 1024,
        "updates_per_interaction_step": 2.0,
        "batch_size": 2048,
        "buffer_size": 10_000_000,
        "learning_starts": 100_000,
        "n_step": 3,
        "amp": True,
        "eval_interval": 5_000_000,
        "checkpoint_interval": 5_000_000,
    },
    "Mjlab-Velocity-*": {"unbounded_scale": 2.0},
    "Mjlab-Tracking-* Mjlab-Lift-*": {"unbounded_scale": 6.0},
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 800_000,
        "eval_episodes": 10,
        "eval_interval": 0,
        "bf16": True,
        "overlap": True,
        "num_envs": 32,
        "stagger": True,
        "updates_per_interaction_step": 2.0,
        "batch_size": 256,
        "gamma": 0.98,
        "n_step": 3,
        "actor_hidden_dim": 64,
        "actor_num_blocks": 1,
        "use_cdq": False,
        "critic_hidden_dim": 128,
        "critic_num_blocks": 1,
        "critic_num_bins": 51,
        "critic_target_update_tau": 0.05,
        "expansion": 2,
        "temp_initial_value": 0.003,
        "learning_rate_peak": 2e-3,
        "learning_rate_end": 1e-4,
        "full_actor_schedule": True,
    },
    # Short episodes hide late rewards, so they are only for the tasks on which they were tried.
    "dm_control/walker-run-v0 dm_control/hopper-stand-v0 dm_control/humanoid-walk-v0": {"short_envs": 0.5},
    "HalfCheetah-v?": {"short_envs": 0.5},
    "Isaac-* Mjlab-* mjlab/*": {"learning_starts": 10_000},
    "dm_control/humanoid-* dm_control/humanoid_CMU-*": {"gamma": 0.99, "n_step": 5},  # getting up pays late
}
FAST_LONG = {"actor_hidden_dim": 128, "critic_hidden_dim": 256, "learning_rate_peak": 1e-3}  # from 2M transitions on


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) | (FAST_LONG if args.total_timesteps >= 2_000_000 else {})
    own = cli.matching(TASKS, args.env_id)
    return {f"task {args.env_id}": own, "preset fast": fast if args.preset == "fast" else {}}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
