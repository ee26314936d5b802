"""Multi-task FastTD3 on Meta-World's MT10 and MT50: Seo et al. 2025, arxiv.org/abs/2505.22642

One agent learns all the tasks. It is fasttd3_continuous_action.py with a learnt vector for each task, and with each
task's rewards scaled on their own. The tasks are those of Yu et al. 2019, arxiv.org/abs/1910.10897.

    python cleanrl/fasttd3_multitask.py --env-id MTBench-meta-world-v2-mt50    # the published sizes, for a GPU
    python cleanrl/fasttd3_multitask.py --env-id MTBench-meta-world-v2-mt10 --preset fast    # for a CPU

Departures from the authors' code: the simulator is EnvPool's Meta-World, not MTBench's, so scores are not comparable;
a time limit bootstraps from the true last observation; the reward scaler keeps a return for each env, not each task.
"""

import math
import sys
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, distributed, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, last_observations, metaworld
from cleanrl_utils.envs.metaworld import STATE_SIZE
from cleanrl_utils.errors import require
from cleanrl_utils.replay import Ring
from cleanrl_utils.shared_training import SharedRun
from cleanrl_utils.training import WarmStart

ALGORITHM = "fasttd3_multitask"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("env_name")] = "MTBench-meta-world-v2-mt10"  # or ...-mt50; also --env_name
    agent: Literal["fasttd3", "fasttd3_simbav2"] = "fasttd3"  # the networks
    total_timesteps: flags.Steps = 150_000  # ITERATIONS, as in FastTD3: each is one step of all --num-envs envs
    num_envs: flags.EnvCount = 4096  # envs stepped side by side, in each process
    buffer_size: flags.Steps = 2048  # replay slots PER ENV
    batch_size: flags.BatchSize = 32_768  # samples per update, the same number from each env
    num_steps: Annotated[int, flags.Range(1, 1000)] = 8  # the n of n-step returns
    learning_starts: flags.Natural = 10  # iterations before the first update
    num_updates: flags.Count = 2  # critic steps per iteration
    policy_frequency: flags.Count = 2  # critic steps per actor step
    gamma: flags.Fraction = 0.97  # discount factor
    tau: flags.Fraction = 0.1  # how far the target critics move after each critic step
    policy_noise: flags.NonNegative = 0.001  # standard deviation of the noise on the target action
    noise_clip: flags.NonNegative = 0.5  # limit on that noise
    use_cdq: bool = True  # clipped double Q: learn from the lower critic, not each from its own target
    disable_bootstrap: bool = False  # treat a time limit as a termination
    num_atoms: Annotated[int, flags.Range(4, 4096)] = 101  # points of the value distribution
    v_min: float = -10.0  # its lowest point; 0 suits Meta-World, whose rewards are never negative
    v_max: float = 10.0  # its highest point; the task's values must fit below it
    max_clipped_share: flags.Fraction = field(default=0.1, metadata={"formerly": 1.0})
    """with more of the targets beyond the atoms, scaled rewards are scaled further, and unscaled ones stop the run"""
    std_min: flags.NonNegative = 0.001  # each episode's exploration noise is drawn from here...
    std_max: flags.NonNegative = 0.4  # ...to here
    critic_learning_rate: flags.Positive = 3e-4  # at the start of the cosine schedule
    critic_learning_rate_end: flags.NonNegative = 3e-4  # at its end
    actor_learning_rate: flags.Positive = 3e-4  # at the start of the cosine schedule
    actor_learning_rate_end: flags.NonNegative = 3e-4  # at its end
    weight_decay: flags.NonNegative = 0.1  # AdamW's decay, on all parameters
    saturation_penalty: flags.NonNegative = 0.0  # cost of the actor's squared output before tanh
    use_grad_norm_clipping: bool = False  # clip gradients to --max-grad-norm
    max_grad_norm: flags.NonNegative = 0.0  # 0 does not clip

    critic_hidden_dim: Annotated[int, flags.Range(4, 2**14)] = 1024  # width of each critic
    actor_hidden_dim: Annotated[int, flags.Range(4, 2**14)] = 512  # width of the actor
    init_scale: flags.NonNegative = 0.01  # standard deviation of the plain actor's last weights
    critic_num_blocks: Annotated[int, flags.Range(0, 64)] = 2  # residual blocks in each SimbaV2 critic
    actor_num_blocks: Annotated[int, flags.Range(0, 64)] = 1  # residual blocks in the SimbaV2 actor
    task_embedding_dim: flags.Width = 32  # size of the learnt vector that stands for a task
    obs_normalization: bool = True  # standardise observations
    reward_normalization: bool = True  # scale each task's rewards so that returns fit between --v-min and --v-max

    max_episode_steps: Annotated[int, flags.Range(1, 500)] = 150  # time limit, as in MTBench; Meta-World's own is 500

    seed: flags.Natural = 1  # seed of the weights, the noise and the episodes
    num_eval_envs: flags.EnvCount = 4096  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount | None = None  # type: ignore[assignment]
    """by default one per evaluation env; 0 turns evaluation off"""
    eval_interval: flags.Natural = 5000  # iterations between evaluations; 0 evaluates only at the end
    render_interval: flags.Natural = 0  # iterations between filmed evaluations; 0 leaves it to --capture-video
    checkpoint_interval: flags.Natural = 5000  # iterations between checkpoints; 0 saves only on stopping
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    track: Annotated[bool, flags.Alias("use_wandb")] = False  # mirror the log to W&B; also --use_wandb
    wandb_project_name: Annotated[str, flags.Alias("project")] = "FastTD3"  # for W&B; also --project
    device_rank: flags.Few = 0  # which GPU; under torchrun, the first one
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"  # torch.compile's mode for the updates on a GPU
    )
    amp: bool = True  # mixed precision on a GPU
    amp_dtype: Literal["bf16", "fp16"] = "bf16"  # fp16 adds loss scaling
    bf16: bool = False  # large products in bfloat16, on a CPU that has it in hardware
    overlap: bool = False  # step the envs beside the updates, which then lag by a step
    torch_deterministic: bool = True  # make cuDNN deterministic
    measure_burnin: flags.Natural = 3  # iterations of learning before `speed` is timed

    def check(self) -> None:
        super().check()
        require(self.v_min < self.v_max, "--v-min must be below --v-max")
        require(self.v_min <= 0 < self.v_max or not self.reward_normalization, "--v-min and --v-max must enclose 0")
        require(self.std_min <= self.std_max, "--std-min must be at most --std-max")
        require(self.buffer_size >= self.num_steps, "--buffer-size must be at least --num-steps")
        metaworld.require_known(self.env_id, TASK_SETS)
        require(self.num_envs >= len(TASK_SETS[self.env_id]), "--num-envs must be at least the number of tasks")


# The agent and its losses. The networks follow them. An observation is Meta-World's, followed by a one-hot task.


class Agent(nn.Module):
    """The weights and statistics, which are the same in every process."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.policy = Policy(obs_size, action_size, args)
        self.critics = Critics(STATE_SIZE + args.task_embedding_dim + action_size, args)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.reward_scaler = RewardScaler(obs_size - STATE_SIZE, min(-args.v_min or math.inf, args.v_max))
        self.support = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.num_atoms), persistent=False)


class Batch(TypedDict):
    obs: Tensor  # [sample, obs_size], normalised
    critic_obs: Tensor  # [sample, critic_obs_size]: the same, followed by what only the critics see
    actions: Tensor  # [sample, action_size]
    rewards: Tensor  # [sample], discounted and summed over the n steps, and scaled
    raw_rewards: Tensor  # the same before scaling
    discounts: Tensor  # gamma to the number of steps, or 0 after a termination
    next_obs: Tensor  # after those steps
    next_critic_obs: Tensor


def critic_loss(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the critics' cross-entropies, the mean of the first target for each sample, and the share clipped."""
    with torch.no_grad():
        noise = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
        next_actions = (agent.policy.actor(batch["next_obs"]) + noise).clamp(-1, 1)  # there is no target actor
        probabilities = agent.targets(batch["next_critic_obs"], next_actions).softmax(-1)
        values = batch["rewards"][:, None] + batch["discounts"][:, None] * agent.support
        clipped = clipped_share((probabilities[0] * values).sum(-1), batch["discounts"], agent.support)
        values = values.clamp(args.v_min, args.v_max)
        means = (probabilities * values).sum(-1, keepdim=True)  # projection keeps them
        if args.use_cdq:
            probabilities = torch.where(means[0] < means[1], probabilities[0], probabilities[1])
        targets = project_distribution(probabilities, values, args.v_min, args.v_max)
    log_probabilities = agent.critics(batch["critic_obs"], batch["actions"]).log_softmax(-1)
    return -(targets * log_probabilities).sum(-1).mean(-1).sum(), means[0], clipped


def actor_loss(agent: Agent, batch: Batch, args: Args) -> Tensor:
    before_tanh = agent.policy.actor[:-1](batch["obs"]).float()
    values = (agent.critics(batch["critic_obs"], before_tanh.tanh()).softmax(-1) * agent.support).sum(-1)
    values = torch.minimum(values[0], values[1]) if args.use_cdq else values.mean(0)
    return (args.saturation_penalty * before_tanh.square().sum(-1) - values).mean()


def project_distribution(probabilities: Tensor, values: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share each probability between the two atoms around its value (Bellemare et al. 2017). [..., atom]"""
    atoms = probabilities.shape[-1]
    position = ((values - v_min) * ((atoms - 1) / (v_max - v_min))).clamp(0, atoms - 1).expand_as(probabilities)
    below = position.floor().clamp(max=atoms - 2)
    upper_share = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities - upper_share)
    return projected.scatter_add(-1, below.long() + 1, upper_share)


def clipped_share(targets: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """The share of the mean targets that would lead to a value beyond an end atom, by a twentieth of the range."""
    margin = (1 - discounts) * (atoms[-1] - atoms[0]) / 20
    return ((targets < atoms[0] - margin) | (targets > atoms[-1] + margin)).float().mean()


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


# Networks


class TaskEmbedding(nn.Module):
    """Replaces the one-hot end of an observation, normalised or not, with a learnt vector."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(len(TASK_SETS[args.env_id]), args.task_embedding_dim))
        self.limit_length()

    @torch.no_grad()
    def limit_length(self) -> None:
        self.table.div_(torch.linalg.vector_norm(self.table, dim=1, keepdim=True).clamp(min=1))

    def forward(self, obs: Tensor) -> Tensor:
        chosen = obs[:, STATE_SIZE:].argmax(1, keepdim=True) == torch.arange(len(self.table), device=obs.device)
        return torch.cat([obs[:, :STATE_SIZE], chosen.to(obs.dtype) @ self.table], dim=1)


class Policy(nn.Module):
    """What acts and is exported: the raw observation, with its one-hot task, to an action in [-1, 1]."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.normaliser = Normaliser(obs_size, args.obs_normalization)
        inputs = STATE_SIZE + args.task_embedding_dim
        network: Any
        if args.agent == "fasttd3":
            network = plain_network(inputs, args.actor_hidden_dim, action_size)
            nn.init.normal_(network[-1].weight, std=args.init_scale)
            nn.init.zeros_(network[-1].bias)
        else:
            network = SimbaNetwork(inputs, args.actor_hidden_dim, action_size, args.actor_num_blocks)
        self.actor = nn.Sequential(TaskEmbedding(args), network, nn.Tanh())

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(self.normaliser(obs)).float()

    @property
    def embedding(self) -> Any:
        return self.actor[0]


class Critics(nn.Module):
    """Two critics that share only their task embedding. The result is logits [critic, sample, atom]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.embedding = TaskEmbedding(args)
        sizes = inputs, args.critic_hidden_dim, args.num_atoms
        self.networks = nn.ModuleList(
            plain_network(*sizes) if args.agent == "fasttd3" else SimbaNetwork(*sizes, args.critic_num_blocks)
            for _ in range(2)
        )

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([self.embedding(obs), actions], dim=1)
        return torch.stack([network(inputs) for network in self.networks]).float()


class Normaliser(nn.Module):
    """A running mean and population variance in float64, shared by all processes."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size).double())
        self.var = nn.Buffer(torch.ones(size).double())
        self.count = nn.Buffer(torch.zeros(1).double())
        self.enabled = enabled

    def update(self, rows: Tensor) -> None:
        if self.enabled:
            deviations = rows - self.mean
            sums, squares = distributed.reduce(torch.stack([deviations.sum(0), deviations.square().sum(0)]))
            total = self.count + len(rows) * distributed.size()
            self.var.copy_(((self.count * self.var + squares) / total - (sums / total).square()).clamp(min=0))
            self.mean.add_(sums / total)
            self.count.copy_(total)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.float()) / (self.var.float().sqrt() + 0.01) if self.enabled else x


class RewardScaler(nn.Module):
    """Per task, divides by the spread of the discounted return, or by more if the largest would leave the support."""

    def __init__(self, tasks: int, support_limit: float) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(tasks).double())
        self.count = nn.Buffer(torch.zeros(tasks).double())
        self.var = nn.Buffer(torch.ones(tasks).double())
        self.largest = nn.Buffer(torch.zeros(tasks))
        self.support_limit = support_limit

    def update(self, returns: Tensor, one_hot: Tensor) -> None:
        """One return and one task for each env. Every task must have an env."""
        deviations = one_hot * (returns[:, None] - self.mean)
        counts, sums, squares = distributed.reduce(torch.stack([one_hot, deviations, deviations.square()]).sum(1))
        total = self.count + counts
        self.var.copy_(((self.count * self.var + squares) / total - (sums / total).square()).clamp(min=0))
        self.mean.add_(sums / total)
        self.count.copy_(total)
        largest = (one_hot * returns.abs()[:, None]).amax(0)
        self.largest.copy_(distributed.reduce(torch.maximum(self.largest, largest), maximum=True))

    def divisors(self) -> Tensor:
        return torch.maximum(self.var.float().sqrt() + 1e-8, self.largest / self.support_limit) + 1e-8

    def widen(self) -> None:
        self.largest.copy_(1.5 * self.support_limit * self.divisors())

    def forward(self, rewards: Tensor, one_hot: Tensor) -> Tensor:
        return rewards / self.divisors()[one_hot.argmax(1)]


def plain_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    widths = inputs, hidden, hidden // 2, hidden // 4
    layers = nn.Sequential()
    for width_in, width_out in pairwise(widths):
        layers.extend([nn.Linear(width_in, width_out), nn.ReLU()])
    return layers.append(nn.Linear(widths[-1], outputs))


def unit_length(x: Tensor) -> Tensor:
    return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-8)


def orthogonal(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.orthogonal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Scaler(nn.Module):
    """A learnt gain per feature. As in FastTD3 it starts at init squared, where the SimbaV2 paper's starts at init."""

    def __init__(self, size: int, init: float, scale: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((size,), init * scale))
        self.factor = init / scale

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.gain * self.factor).to(x.dtype)


class SimbaBlock(nn.Module):
    """A step along the unit sphere, towards the output of a wide layer."""

    def __init__(self, hidden: int, blocks: int) -> None:
        super().__init__()
        gain = math.sqrt(2 / hidden) / 2
        self.widen = nn.Sequential(orthogonal(hidden, 4 * hidden), Scaler(4 * hidden, gain, gain), nn.ReLU())
        self.narrow = orthogonal(4 * hidden, hidden)
        self.step_size = Scaler(hidden, 1 / (blocks + 1), hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        goal = unit_length(self.narrow(self.widen(x) + 1e-8))
        return unit_length(x + self.step_size(goal - x))


class SimbaNetwork(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, blocks: int) -> None:
        super().__init__()
        gain = math.sqrt(2 / hidden)
        self.embed = nn.Sequential(orthogonal(inputs + 1, hidden), Scaler(hidden, gain, gain))
        self.blocks = nn.Sequential(*(SimbaBlock(hidden, blocks) for _ in range(blocks)))
        self.head = nn.Sequential(
            orthogonal(hidden, hidden), Scaler(hidden, 1.0, 1.0), orthogonal(hidden, outputs, True)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = unit_length(nn.functional.pad(x, (0, 1), value=3))  # the constant keeps the input's length recoverable
        return self.head(self.blocks(unit_length(self.embed(x))))


# Replay


class ReplayBuffer(Ring):
    """A ring of [slot, env] on the device. Each observation is stored once, since the critics' holds the actor's."""

    def __init__(self, sizes: Sizes, device: torch.device, args: Args) -> None:
        count = args.num_envs
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("rewards", "terminated", "ended"), (count,))
        shapes["obs"] = shapes["next_obs"] = (count, sizes.critic_obs_size)
        shapes["actions"] = (count, sizes.action_size)
        super().__init__(min(args.buffer_size, args.total_timesteps), shapes, device, flags=("terminated", "ended"))

    def newest(self, name: str) -> Tensor:
        return self.columns[name][(self.written - 1) % self.size]


def sample_windows(
    columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> dict[str, Tensor]:
    """An n-step transition per number in `uniform` [sample, env]. It stops at an episode's end or the newest slot."""
    slots, count = columns["ended"].shape
    offsets = torch.arange(args.num_steps, device=uniform.device)
    gamma = args.gamma * torch.ones((), device=offsets.device)  # as a number, a schedule of it would be compiled in
    youngest = torch.where(full, 0, args.num_steps - 1)  # until the ring is full, every window has room for n slots
    ages = youngest + (uniform.double() * (written.clamp(max=slots) - youngest)).long().flatten()
    env = torch.arange(count, device=uniform.device).repeat(len(uniform))
    window = (written - 1 - (ages[:, None] - offsets).clamp(min=0)) % slots  # [sample, n]
    stops = columns["ended"][window, env[:, None]] | (offsets >= ages[:, None])
    last_offset = torch.where(stops, offsets, args.num_steps - 1).amin(1)
    first = window[:, 0]
    last = (first + last_offset) % slots
    rewards = torch.where(offsets <= last_offset[:, None], columns["rewards"][window, env[:, None]], 0)
    no_future = columns["ended" if args.disable_bootstrap else "terminated"][last, env]
    return {
        "obs": columns["obs"][first, env],
        "actions": columns["actions"][first, env],
        "rewards": (gamma**offsets * rewards).sum(1),
        "discounts": torch.where(no_future, 0, gamma ** (last_offset + 1)),
        "next_obs": columns["next_obs"][last, env],
    }


@compiled(graph=False)
@torch.no_grad()
def make_batch(
    agent: Agent, columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> Batch:
    """Sample, add the observations to the statistics, and normalise."""
    sampled = sample_windows(columns, written, uniform, full, args)
    raw = torch.cat([sampled["obs"], sampled["next_obs"]])
    agent.policy.normaliser.update(raw)
    obs, next_obs = agent.policy.normaliser(raw).chunk(2)
    one_hot = sampled["obs"][:, STATE_SIZE:]
    rewards = sampled["rewards"]
    return Batch(
        obs=obs,
        critic_obs=obs,
        actions=sampled["actions"],
        rewards=agent.reward_scaler(rewards, one_hot) if args.reward_normalization else rewards,
        raw_rewards=rewards,
        discounts=sampled["discounts"],
        next_obs=next_obs,
        next_critic_obs=next_obs,
    )


def sample(agent: Agent, replay: ReplayBuffer, args: Args) -> Batch:
    device = agent.support.device
    uniform = torch.rand(max(1, args.batch_size // args.num_envs), args.num_envs, device=device)
    written = torch.full((), replay.written, device=device)
    return make_batch(agent, replay.columns, written, uniform, written >= args.buffer_size, args)


# Training


def precision(args: Args, like: Tensor) -> torch.autocast:
    dtype = torch.bfloat16 if args.amp_dtype == "bf16" else torch.float16
    return torch.autocast(like.device.type, dtype, enabled=args.amp and like.is_cuda)


@compiled(graph=False)
@torch.no_grad()
def act(policy: Policy, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    policy.normaliser.update(obs[:, : policy.obs_size])
    with precision(args, obs):
        return policy(obs[:, : policy.obs_size]) + noise


@compiled()
def update_critics(agent: Agent, optimiser: Optimizer, batch: Batch, noise: Tensor, args: Args) -> dict[str, Tensor]:
    with precision(args, noise):
        loss, means, clipped = critic_loss(agent, batch, noise, args)
    norm = optim.descend(optimiser, loss, args.max_grad_norm if args.use_grad_norm_clipping else None)
    with torch.no_grad():
        for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            target.lerp_(online, args.tau)
    return {
        "qf_loss": loss.detach(),
        "qf_max": means.max(),
        "qf_min": means.min(),
        "clipped_share": clipped,
        "critic_grad_norm": norm,
        "buffer_rewards": batch["raw_rewards"].mean(),
    }


@compiled()
def update_actor(agent: Agent, optimiser: Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    with precision(args, batch["obs"]):
        loss = actor_loss(agent, batch, args)
    norm = optim.descend(optimiser, loss, args.max_grad_norm if args.use_grad_norm_clipping else None)
    return {"actor_loss": loss.detach(), "actor_grad_norm": norm}


def keep_in_range(scaler: RewardScaler, clipped: Tensor, args: Args) -> None:
    """Targets that pile up on an end atom make all actions look alike."""
    if distributed.reduce(clipped) / distributed.size() > args.max_clipped_share:
        remedy = "widen --v-min and --v-max, or give --reward-normalization"
        require(args.reward_normalization, f"the critics' targets pile up on an end of their range; {remedy}")
        scaler.widen()  # a value looks past the time limit, so it can exceed every return


class Explorer:
    """Chooses actions and stores their outcomes. Each env has a noise level of its own, drawn anew for each episode."""

    def __init__(self, envs: VectorEnv, agent: Agent, replay: ReplayBuffer, args: Args) -> None:
        self.envs = envs
        self.agent = agent
        self.replay = replay
        self.args = args
        self.returns = agent.support.new_zeros(envs.num_envs)  # discounted, for the reward scaler
        self.noise_scales = self.draw_noise_scales()

    def draw_noise_scales(self) -> Tensor:
        return self.returns.new_empty(self.envs.num_envs, 1).uniform_(self.args.std_min, self.args.std_max)

    def start(self) -> None:
        self.obs, info = self.envs.reset(seed=self.args.seed)
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            self.replay.newest("ended").fill_(True)
            self.returns.zero_()

    def choose(self) -> Tensor:
        noise = self.noise_scales * torch.randn_like(self.replay.newest("actions"))
        self.actions = act(self.agent.policy, self.obs, noise, self.args)
        return self.actions

    def store(self, obs: Tensor, rewards: Tensor, terminated: Tensor, truncated: Tensor, info: dict[str, Any]) -> None:
        ended = terminated | truncated
        next_obs = last_observations(obs, info)
        self.replay.add(
            obs=self.obs, actions=self.actions, rewards=rewards, terminated=terminated, ended=ended, next_obs=next_obs
        )
        self.obs = obs
        self.noise_scales.copy_(torch.where(ended[:, None], self.draw_noise_scales(), self.noise_scales))
        if self.args.reward_normalization:
            returns = self.args.gamma * self.returns + rewards
            self.agent.reward_scaler.update(returns, obs[:, STATE_SIZE:])
            self.returns.copy_(torch.where(ended, 0, returns))

    def step(self) -> None:
        self.store(*self.envs.step(self.choose()))


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(
    fresh=("noise_scales", "discounted_returns", "explorer", "counts"),
    same=("agent", "critic_hidden_dim", "actor_hidden_dim", "num_atoms", "v_min", "v_max", "obs_normalization"),
)


def train(args: Args) -> Path | None:
    """Train, or continue `args.resume`, and return the run folder. Under torchrun, only the first process has one."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    if device.type == "cpu" and args.batch_size * args.critic_hidden_dim**2 > 4e9:
        print("warning: on a CPU these sizes take seconds per update. Use --preset fast.", file=sys.stderr)
    floats = args.batch_size * (args.critic_hidden_dim + args.num_atoms + args.num_steps)
    machine.require_memory(16 * floats, "an update", "--batch-size", device.index)
    print("These are MTBench's tasks on EnvPool's Meta-World: scores are not comparable with published ones.")
    envs = metaworld.training_envs(TASK_SETS[args.env_id], args, device)
    sizes = Sizes.of(envs)
    replay = ReplayBuffer(sizes, device, args)
    agent = Agent(sizes.obs_size, sizes.action_size, args).to(device)
    policy = agent.policy
    scaled = args.amp and args.amp_dtype == "fp16" and device.type == "cuda"
    critic_adam = optim.AdamW(agent.critics.parameters(), args.weight_decay, scaled)
    actor_adam = optim.AdamW(agent.policy.parameters(), args.weight_decay, scaled)
    explorer = Explorer(envs, agent, replay, args)
    counts = {"updates": 0}
    state = {  # all that --resume brings back
        "modules": {"agent": agent, "critic": critic_adam, "actor": actor_adam},
        "replay": replay,
        "noise_scales": explorer.noise_scales,
        "discounted_returns": explorer.returns,
        "explorer": explorer,
        "counts": counts,
        "envs": envs,
    }
    metrics: dict[str, Any] = {}

    with SharedRun(args, ALGORITHM, __file__, state, policy, args.total_timesteps, WARM_START, device=device) as run:
        explorer.start()
        for _ in run.refilling(replay):
            explorer.step()
        for progress in run.iterations(args.checkpoint_interval):  # on a GPU, only logging waits for a result
            learning = run.iteration > args.learning_starts
            critic_lr = cosine(args.critic_learning_rate, args.critic_learning_rate_end, progress)
            optim.set_learning_rate(critic_adam, critic_lr)
            actor_lr = cosine(args.actor_learning_rate, args.actor_learning_rate_end, progress)
            optim.set_learning_rate(actor_adam, actor_lr)
            actions = explorer.choose()
            with run.stepping(actions, explorer.store, step=envs.step):  # before this block; with --overlap, beside it
                for _ in range(args.num_updates if learning and replay.written >= args.num_steps else 0):
                    batch = sample(agent, replay, args)
                    metrics |= update_critics(agent, critic_adam, batch, torch.randn_like(batch["actions"]), args)
                    agent.critics.embedding.limit_length()
                    counts["updates"] += 1
                    if counts["updates"] % args.policy_frequency == 0:
                        metrics |= update_actor(agent, actor_adam, batch, args)
                        agent.policy.embedding.limit_length()
            metrics |= run.rate_since(args.learning_starts + args.measure_burnin)
            if run.due(100, or_last=True):
                rates = {"critic_lr": critic_lr, "actor_lr": actor_lr}
                run.log({**metrics, **rates, "env_rewards": replay.newest("rewards").mean(), "frame": run.step})
                if "clipped_share" in metrics:
                    keep_in_range(agent.reward_scaler, metrics["clipped_share"], args)
            filming = run.due(args.render_interval)
            if args.eval_episodes != 0 and (run.due(args.eval_interval) or filming):
                log_evaluation(run, policy, args, filming)
        if args.eval_episodes != 0:
            log_evaluation(run, policy, args, args.render_interval > 0)
        if args.export_onnx and run.folder:
            export_onnx(policy, run.folder)
        run.finish()
    return run.folder


# Evaluation


@torch.no_grad()
def score(policy: Policy, envs: VectorEnv, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play without noise, with frozen statistics, on seeds of its own."""
    return evaluation.play(envs, policy, args, videos)


def task_successes(scores: evaluation.Scores, tasks: list[str]) -> dict[str, float]:
    """The mean over the tasks that were played, and then each task's own. Success at any step counts."""
    played = scores.envs % len(tasks)
    rates = {f"success_rate/{tasks[i]}": scores.numbers["is_success"][played == i].mean() for i in np.unique(played)}
    return {"success_rate": float(np.mean(list(rates.values())))} | rates


def log_evaluation(run: SharedRun, policy: Policy, args: Args, filming: bool) -> None:
    videos = run.videos(filming or args.capture_video)
    tasks = TASK_SETS[args.env_id]
    with closing(metaworld.evaluation_envs(tasks, args, bool(videos), policy.normaliser.mean.device)) as envs:
        scores = run.pooled(score(policy, envs, args, videos))
    rates = task_successes(scores, tasks)
    published = {"eval_avg_return": rates["success_rate"], "eval_avg_length": scores.numbers["steps_to_success"].mean()}
    run.log_evaluation(scores, published | {f"eval/{name}": rate for name, rate in rates.items()})


def export_onnx(policy: Policy, folder: Path) -> None:
    export.write_policy(policy, policy.normaliser.mean, policy.normaliser.var, folder)


def load_policy(folder: str, args: Args) -> Policy:
    obs_size, _, action_size = metaworld.sizes(TASK_SETS[args.env_id], args)
    policy = Policy(obs_size, action_size, args)
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    with closing(metaworld.evaluation_envs(TASK_SETS[args.env_id], args, args.capture_video, device)) as envs:
        policy = load_policy(str(args.evaluate), args).to(device)
        if args.export_onnx:
            export_onnx(policy, Path(str(args.evaluate)))
        scores = score(policy, envs, args, evaluation.videos(args))
    return scores.summary() | task_successes(scores, TASK_SETS[args.env_id])


# Presets. A row is for the ids that its patterns match, and later rows win.

MT10 = "ButtonPressTopdown DoorOpen DrawerClose DrawerOpen PegInsertSide PickPlace Push Reach WindowClose WindowOpen"
MT50 = """
    Assembly Basketball BinPicking BoxClose ButtonPress ButtonPressTopdown ButtonPressTopdownWall ButtonPressWall
    CoffeeButton CoffeePull CoffeePush DialTurn Disassemble DoorClose DoorLock DoorOpen DoorUnlock DrawerClose
    DrawerOpen FaucetClose FaucetOpen Hammer HandInsert HandlePress HandlePressSide HandlePull HandlePullSide LeverPull
    PegInsertSide PegUnplugSide PickOutOfHole PickPlace PickPlaceWall PlateSlide PlateSlideBack PlateSlideBackSide
    PlateSlideSide Push PushBack PushWall Reach ReachWall ShelfPlace Soccer StickPull StickPush Sweep SweepInto
    WindowClose WindowOpen
"""
TASK_SETS = {"MTBench-meta-world-v2-mt10": MT10.split(), "MTBench-meta-world-v2-mt50": MT50.split()}
TASKS: cli.Table = {"MTBench-meta-world-v2-mt50": {"num_envs": 8192, "num_eval_envs": 8192, "gamma": 0.99}}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 30_000,
        "num_envs": 50,
        "num_eval_envs": 50,
        "eval_episodes": 200,
        "buffer_size": 20_000,
        "batch_size": 500,
        "num_steps": 3,
        "use_cdq": False,
        "weight_decay": 0.0,
        "saturation_penalty": 1e-3,
        "v_min": 0.0,
        "num_atoms": 51,
        "std_min": 0.1,
        "std_max": 0.5,
        "critic_hidden_dim": 256,
        "actor_hidden_dim": 256,
        "task_embedding_dim": 16,
        "critic_learning_rate": 1e-3,
        "actor_learning_rate": 5e-4,
        "critic_learning_rate_end": 1e-4,
        "actor_learning_rate_end": 1e-4,
    },
}
FAST_SIMBA = {"critic_hidden_dim": 64, "actor_hidden_dim": 64}  # its blocks are 4 times as wide


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    own = cli.matching(TASKS, args.env_id)
    fast = cli.matching(FAST, args.env_id)
    fast |= FAST_SIMBA if args.agent == "fasttd3_simbav2" else {}
    return {f"task {args.env_id}": own, "preset fast": fast if args.preset == "fast" else {}}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
