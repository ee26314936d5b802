"""Soft Actor-Critic (SAC) on MuJoCo Playground: Haarnoja et al. 2018, arxiv.org/abs/1812.05905

Twin critics learn the value of reward plus entropy, a tanh-normal actor climbs it, and the weight of the entropy tunes
itself. The settings are SLM-Lab's data-rich ones: many envs, few large updates, and replay on the learner's device.

    python cleanrl/sac_playground.py --env-id CheetahRun --preset DR256         # for a GPU
    python cleanrl/sac_playground.py --env-id CartpoleSwingup --preset fast    # for a CPU

Departures from SLM-Lab: every episode starts afresh, task state included, and has the task's own length and action
repeat; a time limit bootstraps from the true last observation.
"""

import math
import sys
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, last_observations, playground_task, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "sac_playground"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("env_name")] = "CartpoleBalance"  # a Playground task, or module:Name
    preset: Literal["fast", "DR128", "DR256", "DR512"] | None = None  # type: ignore[assignment]
    """fast is for a CPU; the defaults are DR128"""
    total_timesteps: flags.Steps = 20_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 128  # envs stepped side by side
    update_interval: flags.Count = 4  # steps of the envs in each iteration
    num_updates: flags.Count = 4  # critic steps in each iteration
    batch_size: flags.BatchSize = 2048  # samples per update
    buffer_size: flags.Steps = 2_000_000  # transitions kept for replay, over all envs
    learning_starts: flags.Natural = 20_000  # transitions before learning; random ones, but for --init-from
    hidden_size: flags.Width = 256  # width of the two hidden layers of the actor and of each critic
    normalize_observations: bool = True  # standardise observations
    gamma: flags.Fraction = 0.99  # discount factor
    tau: flags.Fraction = 0.005  # how far the target critics move
    policy_lr: flags.Positive = 3e-4  # Adam's step size for the actor
    q_lr: flags.Positive = 3e-4  # Adam's step size for the critics and the entropy's weight
    policy_frequency: flags.Count = 2  # after this many critic steps come as many actor steps, on the last batch
    target_network_frequency: flags.Count = 1  # critic steps between moves of the target critics
    autotune: bool = True  # tune the entropy's weight, from 1, towards an entropy of -1 per action
    alpha: flags.NonNegative = 0.2  # the entropy's weight without --autotune

    env_kwargs: flags.Keywords = field(default_factory=dict)  # changes to the task's config
    env_backend: Literal["auto", "mujoco", "warp", "jax"] = "auto"  # the physics: C MuJoCo, Warp on a GPU, or MJX
    max_episode_steps: flags.Steps | None = None  # time limit in the task's own steps; by default the task's
    action_repeat: Annotated[int, flags.Range(1, 1000)] | None = None  # per transition; by default the task's
    use_domain_randomization: bool = False  # give each env a perturbed model: in training, or with --evaluate
    privileged_critic: bool = False  # show the critic the task's privileged observations, if it has any
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: flags.Share = 0.0  # share of the envs that restart early, to practise starts
    short_length: flags.Steps = 100  # transitions after which they restart

    seed: flags.Natural = 1  # seed of the weights, the noise and the episodes
    num_eval_envs: flags.EnvCount = 128  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount | None = None  # type: ignore[assignment]
    """by default one per evaluation env; 0 turns evaluation off"""
    eval_interval: flags.Natural = 2_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: flags.Natural = 2_000_000  # transitions between checkpoints; 0 saves only on stopping
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    bf16: bool = False  # large products in bfloat16, on a CPU that has it in hardware
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.update_interval

    def check(self) -> None:
        super().check()
        require(self.buffer_size >= self.num_envs, "--buffer-size must be at least --num-envs")
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {self.per_iteration}")


def make_env(args: Args, training: bool) -> Any:
    """One of Playground's envs, functional and unbatched."""
    config = playground_task.default_config(args.task, args.env_backend)
    config.action_repeat = args.action_repeat or config.action_repeat
    changes = {key: x for key, x in args.env_kwargs.items() if training or not key.startswith("reward_config.")}
    playground_task.override(config, changes)  # evaluation keeps the stock reward
    env: Any = playground_task.Task(args.task, config)
    env = playground_task.RecordScore(env)  # the score is taken here: wrappers added later shape only the learning
    return env


# Networks. An observation is one vector: what the actor sees, followed by what only the critics may see.


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width_in, width_out in pairwise((inputs, hidden, hidden, outputs)):
        layers.extend([linear := nn.Linear(width_in, width_out), nn.ReLU()])
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
    layers.pop(-1)
    return layers


class Normaliser(nn.Module):
    """A running mean and population variance in float64 (Chan, Golub and LeVeque 1979)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size).double())
        self.var = nn.Buffer(torch.ones(size).double())
        self.count = nn.Buffer(torch.zeros(1).double())

    def update(self, rows: Tensor) -> None:
        deviations = rows - self.mean
        total = self.count + len(rows)
        shift = deviations.sum(0) / total
        self.var.copy_(((self.count * self.var + deviations.square().sum(0)) / total - shift.square()).clamp(min=0))
        self.mean.add_(shift)
        self.count.copy_(total)

    def forward(self, x: Tensor) -> Tensor:
        """`x` may be only the first part of what was observed."""
        return (x - self.mean[: x.shape[-1]].float()) / self.var[: x.shape[-1]].float().sqrt().clamp(1e-6, 1e6)


class Policy(nn.Module):
    """What acts and is exported: the raw `state` observation to an action in [-1, 1]."""

    def __init__(self, envs: Sizes, args: Args) -> None:
        super().__init__()
        self.obs_size = envs.obs_size
        self.normaliser = Normaliser(envs.critic_obs_size)
        self.actor = mlp(envs.obs_size, args.hidden_size, 2 * envs.action_size)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log probabilities. The actor sees only the first part of a normalised observation."""
        mean, spread = self.actor(obs[:, : self.obs_size]).chunk(2, dim=-1)
        log_std = -5 + 3.5 * (spread.tanh() + 1)  # from -5 to 2
        actions = (mean + log_std.exp() * noise).tanh()
        log_probs = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - (1 - actions.square() + 1e-6).log()
        return actions, log_probs.sum(-1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(self.normaliser(obs)).chunk(2, dim=-1)[0].tanh()


class Critics(nn.Module):
    """Two independent critics. The result is [critic, sample]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.networks = nn.ModuleList(mlp(inputs, args.hidden_size, 1) for _ in range(2))

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([obs, actions], dim=1)
        return torch.stack([network(inputs).squeeze(-1) for network in self.networks])


class Agent(nn.Module):
    """All that an update reads and changes."""

    def __init__(self, envs: Sizes, args: Args) -> None:
        super().__init__()
        self.policy = Policy(envs, args)
        self.critics = Critics(envs.critic_obs_size + envs.action_size, args)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.actor_adam = optim.Adam(self.policy.parameters(), args.policy_lr)
        self.critic_adam = optim.Adam(self.critics.parameters(), args.q_lr)
        self.alpha_adam = optim.Adam([self.log_alpha], args.q_lr)

    def alpha(self, args: Args) -> Tensor:
        return self.log_alpha.detach().exp() if args.autotune else args.alpha * torch.ones_like(self.log_alpha)


# The maths


class Batch(TypedDict):
    obs: Tensor  # [sample, critic_obs_size], raw
    actions: Tensor  # [sample, action_size]
    rewards: Tensor
    terminated: Tensor  # 1 or 0; a time limit is 0
    next_obs: Tensor  # where an episode ended, its true last observation


@torch.no_grad()
def soft_targets(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> Tensor:
    """y = r + gamma (min Q'(s', a') - alpha log pi(a' | s')). Only termination removes the second term."""
    next_obs = agent.policy.normaliser(batch["next_obs"])
    actions, log_probs = agent.policy.sample(next_obs, noise)
    next_values = agent.targets(next_obs, actions).amin(0) - agent.alpha(args) * log_probs
    return batch["rewards"] + args.gamma * (1 - batch["terminated"]) * next_values


def actor_loss(agent: Agent, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    actions, log_probs = agent.policy.sample(obs, noise)
    return (agent.alpha(args) * log_probs - torch.minimum(*agent.critics(obs, actions))).mean()


def alpha_loss(agent: Agent, obs: Tensor, noise: Tensor) -> Tensor:
    """Lowers alpha while the entropy is above -1 per action."""
    with torch.no_grad():
        _, log_probs = agent.policy.sample(obs, noise)
    return -agent.log_alpha.exp() * (log_probs.mean() - noise.shape[1])


# Training

LARGEST_SAVED_REPLAY = 2e9  # bytes; a larger buffer is saved only with --save-replay


class ReplayBuffer(Ring):
    """The newest transitions, on the device."""

    def __init__(self, sizes: Sizes, device: torch.device, args: Args) -> None:
        size = min(args.buffer_size, args.total_timesteps) // args.num_envs * args.num_envs
        obs = (sizes.critic_obs_size,)
        shapes = {"obs": obs, "next_obs": obs, "actions": (sizes.action_size,), "rewards": (), "terminated": ()}
        super().__init__(size, shapes, device)
        self.largest_saved = LARGEST_SAVED_REPLAY

    def add(self, **rows: Tensor) -> None:
        start = self.written % self.size
        count = len(rows["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = rows[name]
        self.written += count

    def sample(self, count: int) -> Any:
        rows = torch.randint(len(self), (count,), device=self.columns["obs"].device)
        return {name: column.index_select(0, rows) for name, column in self.columns.items()}


@compiled(graph=False)
@torch.no_grad()
def act(policy: Policy, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    if args.normalize_observations:
        policy.normaliser.update(obs[:, : len(policy.normaliser.mean)])
    return policy.sample(policy.normaliser(obs[:, : policy.obs_size]), noise)[0]


@machine.one_torch_thread()
def step_envs(
    envs: VectorEnv, obs: Tensor, policy: Policy, replay: ReplayBuffer, acting: bool, run: Run, args: Args
) -> Tensor:
    """One step of every env, into the replay buffer. Returns the observations to act on next."""
    noise = torch.randn_like(replay.columns["actions"][: envs.num_envs])
    actions = act(policy, obs, noise, args)  # this also updates the normaliser
    if not acting:
        actions.uniform_(-1, 1)
    new_obs, rewards, terminated, _, info = envs.step(actions)
    run.record(info)
    used = slice(len(policy.normaliser.mean))  # without --privileged-critic, only the actor's part
    next_obs = last_observations(new_obs, info)[:, used]
    replay.add(obs=obs[:, used], actions=actions, rewards=rewards, terminated=terminated, next_obs=next_obs)
    return new_obs


@compiled()
def update_critics(agent: Agent, batch: Batch, noise: Tensor, move_targets: bool, args: Args) -> dict[str, Tensor]:
    values = agent.critics(agent.policy.normaliser(batch["obs"]), batch["actions"])
    errors = (values - soft_targets(agent, batch, noise, args)).square().mean(1)
    optim.descend(agent.critic_adam, errors.sum())
    with torch.no_grad():
        if move_targets:
            for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
                target.lerp_(online, args.tau)
    metrics = {
        "qf1_loss": errors[0],
        "qf2_loss": errors[1],
        "qf1_values": values[0].mean(),
        "qf2_values": values[1].mean(),
        "qf_loss": errors.mean(),
    }
    return {f"losses/{name}": metric.detach() for name, metric in metrics.items()}


@compiled()
def update_actor(agent: Agent, raw_obs: Tensor, noises: Tensor, args: Args) -> dict[str, Tensor]:
    obs = agent.policy.normaliser(raw_obs)
    metrics = {"actor_loss": actor_loss(agent, obs, noises[0], args)}
    optim.descend(agent.actor_adam, metrics["actor_loss"])
    if args.autotune:
        metrics["alpha_loss"] = alpha_loss(agent, obs, noises[1])
        optim.descend(agent.alpha_adam, metrics["alpha_loss"])
    metrics["alpha"] = agent.alpha(args)
    return {f"losses/{name}": metric.detach() for name, metric in metrics.items()}


def learn(agent: Agent, batch: Batch, number: int, args: Args) -> dict[str, Tensor]:
    """The run's update of this `number`: a critic step and, when they are due, the actor's steps."""
    noise = torch.randn_like(batch["actions"])
    metrics = update_critics(agent, batch, noise, number % args.target_network_frequency == 0, args)
    if number % args.policy_frequency == 0:
        for _ in range(args.policy_frequency):
            metrics |= update_actor(agent, batch["obs"], torch.randn(2, *noise.shape, device=noise.device), args)
    return metrics


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("counts",))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    if device.type == "cpu" and args.batch_size * args.hidden_size > 500_000:
        print("warning: on a CPU these sizes take hours or days. Use --preset fast.", file=sys.stderr)
    machine.require_memory(32 * args.batch_size * args.hidden_size, "an update", "--batch-size", device.index)
    restarts = Restarts(args.short_envs, args.stagger, args.short_length)
    envs = playground_vector.training_envs(make_env, args, restarts, device)
    sizes = Sizes.of(envs, args.privileged_critic)
    replay = ReplayBuffer(sizes, device, args)
    agent = Agent(sizes, args).to(device)
    counts = {"updates": 0}
    state = {"modules": agent, "replay": replay, "counts": counts, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.per_iteration * args.per_iteration
    metrics: dict[str, Tensor] = {}
    random_steps = 0 if args.init_from else args.learning_starts

    with Run(args, ALGORITHM, __file__, state, agent.policy, total, WARM_START, device=device) as run:
        obs, _ = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        for _ in run.refilling(replay):
            obs = step_envs(envs, obs, agent.policy, replay, run.step >= random_steps, run, args)
        for _ in run.iterations(args.checkpoint_interval):  # on a GPU, only logging waits for a result
            learning = run.step >= args.learning_starts
            acting = run.step >= random_steps
            for _ in range(args.update_interval):
                obs = step_envs(envs, obs, agent.policy, replay, acting, run, args)
            for _ in range(args.num_updates if learning else 0):
                counts["updates"] += 1
                metrics |= learn(agent, replay.sample(args.batch_size), counts["updates"], args)
            if run.due(100 * args.num_envs, or_last=True):
                run.log(metrics)
            if args.eval_episodes != 0 and run.due(args.eval_interval):
                log_evaluation(run, agent.policy, args)
        if args.eval_episodes != 0:
            log_evaluation(run, agent.policy, args)
        if args.export_onnx:
            export_onnx(agent.policy, run.folder)
        run.finish()
    return run.folder


# Evaluation


@torch.no_grad()
def score(policy: Policy, envs: VectorEnv, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play without noise, with frozen statistics, on seeds of its own."""
    return evaluation.play(envs, lambda obs: policy(obs[:, : policy.obs_size]), args, videos)


def log_evaluation(run: Run, policy: Policy, args: Args) -> None:
    with closing(playground_vector.evaluation_envs(make_env, args, policy.normaliser.mean.device)) as envs:
        scores = score(policy, envs, args, run.videos(args.capture_video))
    published = {
        "eval/episode_reward": scores.returns.mean(),
        "eval/episode_reward_std": scores.returns.std(),
        "eval/avg_episode_length": scores.lengths.mean(),
    }
    run.log_evaluation(scores, published)


def export_onnx(policy: Policy, folder: Path) -> None:
    seen = slice(policy.obs_size)
    export.write_policy(policy, policy.normaliser.mean[seen], policy.normaliser.var[seen], folder)


def load_policy(folder: str, args: Args) -> Policy:
    policy = Policy(playground_task.sizes(make_env, args, args.privileged_critic), args)
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    with closing(playground_vector.evaluation_envs(make_env, args, device)) as envs:
        policy = load_policy(str(args.evaluate), args).to(device)
        if args.export_onnx:
            export_onnx(policy, Path(str(args.evaluate)))
        return score(policy, envs, args, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

PRESETS = {  # SLM-Lab's, for any task
    "DR128": {"num_envs": 128, "num_updates": 4, "update_interval": 4, "batch_size": 2048, "learning_starts": 20_000},
    "DR256": {"num_envs": 256, "num_updates": 4, "update_interval": 16, "batch_size": 4096, "learning_starts": 50_000},
    "DR512": {"num_envs": 512, "num_updates": 8, "update_interval": 32, "batch_size": 8192, "learning_starts": 100_000},
}
DM_CONTROL = "Acrobot* BallInCup Cartpole* CheetahRun Finger* FishSwim Hopper* Humanoid* Pendulum* PointMass Reacher*"
DM_CONTROL += " Swimmer* Walker*"
FAST: cli.Table = {
    "*": {
        "total_timesteps": 300_000,
        "bf16": True,
        "num_envs": 32,
        "num_updates": 2,
        "update_interval": 2,
        "batch_size": 256,
        "learning_starts": 10_000,
        "hidden_size": 128,
        "policy_lr": 1e-3,
        "q_lr": 1e-3,
        "tau": 0.02,
        "stagger": True,
        "num_eval_envs": 32,
        "eval_interval": 100_000,
        "checkpoint_interval": 100_000,
    },
    DM_CONTROL: {"action_repeat": 4, "gamma": 0.98},
    # These are decided in an episode's first seconds, so most envs practise those.
    "CartpoleBalanceSparse Finger* Hopper* Pendulum* PointMass Reacher* Walker*": {
        "short_envs": 0.75,
        "short_length": 25,
    },
    "PendulumSwingup": {"action_repeat": 8, "short_length": 20, "num_updates": 4},  # it needs long pushes
    "CheetahRun": {  # its gait needs quick changes of action
        "total_timesteps": 600_000,
        "action_repeat": 2,
        "short_envs": 0.75,
        "short_length": 100,
        "num_updates": 4,
    },
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    named: cli.Presets = {**PRESETS, "fast": cli.matching(FAST, args.task)}
    return {f"preset {args.preset}": named[args.preset]} if args.preset else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
