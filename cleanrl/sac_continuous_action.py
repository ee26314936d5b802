"""Soft Actor-Critic (SAC) in torch, with a tuned temperature: Haarnoja et al. 2018, arxiv.org/abs/1812.05905

Two critics learn the return plus the policy's entropy. A Gaussian actor, squashed by tanh, climbs the lower one.

    python cleanrl/sac_continuous_action.py --env-id HalfCheetah-v4

Departures from CleanRL's script: the critic steps between two actor steps are taken together, after their env steps;
--total-timesteps counts every env; the policy is saved, and evaluated without noise.
"""

import math
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.random import Generator
from torch import Tensor, nn

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, finite_bounds, gym_task, gym_vector, last_observations
from cleanrl_utils.errors import require
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "sac"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "Hopper-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 1_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 1  # envs stepped side by side
    hidden_size: flags.Width = 256  # width of the two hidden layers of the actor and of the critic
    policy_lr: flags.Positive = 3e-4  # Adam's step size for the actor
    q_lr: flags.Positive = 1e-3  # and for the critics and alpha
    buffer_size: flags.Steps = 1_000_000  # transitions kept for replay, over all envs
    batch_size: flags.BatchSize = 256  # samples per critic step
    gamma: flags.Fraction = 0.99  # discount factor
    tau: flags.Fraction = 0.005  # how far the target critics move each time
    target_network_frequency: flags.Count = 1  # critic steps per move of the targets
    autotune: bool = True  # learn alpha, the entropy's weight, from a start of 1
    alpha: flags.NonNegative = 0.2  # its value under --no-autotune
    learning_starts: flags.Natural = 5000  # transitions before learning; random ones, but for --init-from
    num_updates: flags.Count = 1  # critic steps per step of the envs, however many envs there are
    policy_frequency: flags.Count = 2  # the actor takes this many steps in a row, after as many critic steps

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    unbounded_scale: flags.Positive = 1.0  # half the range given to an action that lacks a bound
    rescale_actions: bool = field(default=True, metadata={"formerly": False})
    """learn with actions in [-1, 1], stretched to the bounds, rather than in the env's own units"""

    eval_interval: flags.Natural = 100_000  # transitions between evaluations; 0 evaluates only at the end
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    bf16: bool = False  # large products in bfloat16, on a CPU that has it in hardware
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.policy_frequency

    def check(self) -> None:
        super().check()
        require(self.buffer_size >= self.num_envs, "--buffer-size must be at least --num-envs")
        iteration = f"--num-envs x --policy-frequency = {self.per_iteration}"
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {iteration}")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env. It can be any Gymnasium env with Box actions; EnvPool stands in only while it is the stock task."""
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# Networks


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Actor(nn.Module):
    """What acts and is exported: raw observation to an action within the bounds, without noise."""

    def __init__(self, obs_size: int, low: np.ndarray, high: np.ndarray, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.network = mlp(obs_size, args.hidden_size, 2 * len(low))  # the means, then the deviations
        self.env_centre = nn.Buffer(torch.tensor((high + low) / 2).float(), persistent=False)
        self.env_scale = nn.Buffer(torch.tensor((high - low) / 2).float(), persistent=False)
        # The learner's own units, which the losses are in. An action whose bounds are equal stays at 0.
        self.centre = nn.Buffer(torch.zeros(len(low)) if args.rescale_actions else self.env_centre.clone())
        self.scale = nn.Buffer(self.env_scale.sign() if args.rescale_actions else self.env_scale.clone())

    def forward(self, obs: Tensor) -> Tensor:
        return self.env_centre + self.env_scale * self.network(obs).chunk(2, dim=-1)[0].tanh()

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log densities, in the learner's units. `noise` is standard normal."""
        mean, spread = self.network(obs).chunk(2, dim=-1)
        log_std = -5 + 3.5 * (spread.tanh() + 1)
        squashed = (mean + log_std.exp() * noise).tanh()
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        slope = self.scale.where(self.scale > 0, 1) * (1 - squashed.square())
        return self.centre + self.scale * squashed, (gaussian - (slope + 1e-6).log()).sum(-1)

    def to_env(self, actions: Tensor) -> Tensor:
        return self.env_centre + self.env_scale * (actions - self.centre) / self.scale.clamp(min=1e-30)

    def from_env(self, actions: Tensor) -> Tensor:
        return self.centre + self.scale * (actions - self.env_centre) / self.env_scale.clamp(min=1e-30)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(obs).to(self.scale.device)).cpu().numpy()


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.network = mlp(obs_size + action_size, args.hidden_size, 1)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.network(torch.cat([obs, actions], dim=-1)).squeeze(-1)


class Agent(nn.Module):
    """All that an update changes."""

    def __init__(self, obs_size: int, low: np.ndarray, high: np.ndarray, args: Args) -> None:
        super().__init__()
        self.actor = Actor(obs_size, low, high, args)
        self.critics = nn.ModuleList(Critic(obs_size, len(low), args) for _ in range(2))
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.actor_adam = optim.Adam(self.actor.parameters(), args.policy_lr)
        self.critic_adam = optim.Adam(self.critics.parameters(), args.q_lr)
        self.alpha_adam = optim.Adam([self.log_alpha], args.q_lr)
        self.critic_steps = nn.Buffer(torch.tensor(0), persistent=False)


# The maths


class Batch(TypedDict):
    obs: Tensor  # [..., obs_size]
    actions: Tensor  # [..., action_size], in the env's units
    rewards: Tensor
    terminated: Tensor  # 1 or 0; a time limit is 0
    next_obs: Tensor  # where an episode ended, its true last observation


def alpha(agent: Agent, args: Args) -> Tensor:
    return agent.log_alpha.detach().exp() if args.autotune else args.alpha * torch.ones_like(agent.log_alpha)


def lower_value(critics: nn.ModuleList, obs: Tensor, actions: Tensor) -> Tensor:
    return torch.minimum(*(critic(obs, actions) for critic in critics))


@torch.no_grad()
def td_targets(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> Tensor:
    """y = r + gamma (min Q'(s', a') - alpha log pi). Only termination removes the last term; a time limit does not."""
    actions, log_probs = agent.actor.sample(batch["next_obs"], noise)
    next_values = lower_value(agent.targets, batch["next_obs"], actions) - alpha(agent, args) * log_probs
    return batch["rewards"] + args.gamma * (1 - batch["terminated"]) * next_values


def actor_loss(agent: Agent, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    actions, log_probs = agent.actor.sample(obs, noise)
    return (alpha(agent, args) * log_probs - lower_value(agent.critics, obs, actions)).mean()


def alpha_loss(agent: Agent, obs: Tensor, noise: Tensor) -> Tensor:
    """Lowers alpha while the entropy is above its target, minus the number of actions."""
    with torch.no_grad():
        entropy = -agent.actor.sample(obs, noise)[1].mean()
    return agent.log_alpha.exp() * (entropy + noise.shape[-1])


def critic_step(agent: Agent, batch: Batch, noise: Tensor, args: Args) -> dict[str, Tensor]:
    targets = td_targets(agent, batch, noise, args)
    actions = agent.actor.from_env(batch["actions"])
    values1, values2 = (critic(batch["obs"], actions) for critic in agent.critics)
    error1, error2 = ((values - targets).square().mean() for values in (values1, values2))
    optim.descend(agent.critic_adam, error1 + error2)
    due = agent.critic_steps.add_(1) % args.target_network_frequency == 0
    with torch.no_grad():
        for old, new in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            old.lerp_(new, args.tau * due)
    losses = {"qf1_loss": error1, "qf2_loss": error2, "qf_loss": (error1 + error2) / 2}
    return losses | {"qf1_values": values1.mean(), "qf2_values": values2.mean()}


@compiled()
def gradient_steps(agent: Agent, batches: dict[str, Tensor], noise: Tensor, args: Args) -> dict[str, Tensor]:
    """A critic step on each of `batches` [batch, sample, ...], then as many actor and alpha steps on the last."""
    critic_noise, actor_noise, alpha_noise = noise
    for i in range(args.policy_frequency):
        batch: Any = {name: column[i] for name, column in batches.items()}
        metrics = critic_step(agent, batch, critic_noise[i], args)
    for i in range(args.policy_frequency):
        metrics["actor_loss"] = actor_loss(agent, batch["obs"], actor_noise[i], args)
        optim.descend(agent.actor_adam, metrics["actor_loss"])
        if args.autotune:
            metrics["alpha_loss"] = alpha_loss(agent, batch["obs"], alpha_noise[i])
            optim.descend(agent.alpha_adam, metrics["alpha_loss"])
    metrics["alpha"] = alpha(agent, args)
    return {f"losses/{name}": metric.detach() for name, metric in metrics.items()}


# Training

Act = Callable[[np.ndarray], np.ndarray]  # float32 observations to actions, without noise


class ReplayBuffer(Ring):
    """The newest transitions, in the host's memory."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        size = min(args.buffer_size, args.total_timesteps) // args.num_envs * args.num_envs
        vectors = {"obs": (obs_size,), "next_obs": (obs_size,), "actions": (action_size,)}
        super().__init__(size, {**vectors, "rewards": (), "terminated": ()})

    def add(self, **rows: np.ndarray) -> None:
        start = self.written % self.size
        count = len(rows["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = rows[name]
        self.written += count

    def sample(self, rng: Generator, *shape: int) -> dict[str, np.ndarray]:
        rows = rng.integers(len(self), size=shape)
        return {name: column.take(rows, axis=0) for name, column in self.columns.items()}


@compiled()
def draw_actions(actor: Actor, obs: Tensor, noise: Tensor) -> Tensor:
    """In the env's units. `noise` is standard normal."""
    actions, _ = actor.sample(obs, noise)
    return actor.to_env(actions)


@torch.no_grad()
def explore(obs: np.ndarray, actor: Actor | None, low: np.ndarray, high: np.ndarray, rng: Generator) -> np.ndarray:
    """An action for each env, drawn from `actor`. Without one, they are uniformly random."""
    shape = len(obs), len(low)
    if actor is None:
        return rng.uniform(low, high, shape)
    noise = rng.standard_normal(shape)
    inputs = (torch.from_numpy(x.astype(np.float32)).to(actor.scale.device) for x in (obs, noise))
    return draw_actions(actor, *inputs).cpu().numpy().clip(low, high)


def step_envs(envs: VectorEnv, obs: np.ndarray, actions: np.ndarray, replay: ReplayBuffer, run: Run) -> np.ndarray:
    """One step of every env, into the replay buffer. Returns the observations to act on next."""
    new_obs, rewards, terminated, _, info = envs.step(actions)
    run.record(info)
    next_obs = last_observations(new_obs, info)
    replay.add(obs=obs, actions=actions, rewards=rewards, terminated=terminated, next_obs=next_obs)
    return new_obs


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("actor.env_centre", "actor.env_scale", "critic_steps"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, work=args.batch_size * args.hidden_size)
    machine.require_memory(64 * args.policy_frequency * args.batch_size * args.hidden_size, "an update", "--batch-size")
    envs = gym_vector.training_envs(make_env, args)
    obs_size, _, action_size = Sizes.of(envs)
    low, high = finite_bounds(envs.single_action_space, args.unbounded_scale)
    replay = ReplayBuffer(obs_size, action_size, args)
    agent = Agent(obs_size, low, high, args).to(device)
    rng = np.random.default_rng(args.seed)
    state = {"modules": agent, "replay": replay, "rng": rng, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.per_iteration * args.per_iteration
    metrics = {}
    random_steps = 0 if args.init_from else args.learning_starts

    with Run(args, ALGORITHM, __file__, state, agent.actor, total, WARM_START, device=device) as run:
        obs, _ = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        for _ in run.refilling(replay):
            actions = explore(obs, agent.actor if run.step > random_steps else None, low, high, rng)
            obs = step_envs(envs, obs, actions, replay, run)
        for _ in run.iterations(args.checkpoint_interval):
            learning = run.step >= args.learning_starts
            acting = run.step >= random_steps
            for _ in range(args.policy_frequency):
                actions = explore(obs, agent.actor if acting else None, low, high, rng)
                obs = step_envs(envs, obs, actions, replay, run)
            for _ in range(args.num_updates if learning else 0):
                sampled = replay.sample(rng, args.policy_frequency, args.batch_size)
                batches = {name: torch.from_numpy(column).to(device) for name, column in sampled.items()}
                noise = torch.randn(3, *batches["actions"].shape, device=device)
                metrics = gradient_steps(agent, batches, noise, args)
            if run.due(100 * args.num_envs, or_last=True):
                run.log(metrics)
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent.actor.act, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent.actor.act, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(agent.actor, run.folder)
        run.finish()
    return run.folder


# Evaluation


def score(act: Act, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play without noise, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos))) as envs:
        low, high = finite_bounds(envs.single_action_space, args.unbounded_scale)  # float32 may round past them
        return evaluation.play(envs, lambda obs: act(obs.astype(np.float32)).clip(low, high), args, videos)


def export_onnx(actor: Actor, folder: Path) -> None:
    export.write_policy(actor, torch.zeros(actor.obs_size), torch.ones(actor.obs_size), folder)


def load_policy(folder: str, args: Args) -> Actor:
    obs_size, space = gym_vector.spaces(make_env, args)
    actor = Actor(obs_size, *finite_bounds(space, args.unbounded_scale), args)
    evaluation.load(actor, folder, __file__)
    return actor


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    torch_setup.set_up(args, work=1)
    actor = load_policy(str(args.evaluate), args)
    if args.export_onnx:
        export_onnx(actor, Path(str(args.evaluate)))
    return score(actor.act, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

TASKS: cli.Table = {  # the published scores on these are of a learner that works in their own units
    "Pendulum-v1 InvertedPendulum-v? Pusher-v? Humanoid-v? HumanoidStandup-v?": {"rescale_actions": False},
    "dm_control/quadruped-*": {"rescale_actions": False},
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 400_000,
        "bf16": True,
        "num_envs": 4,
        "hidden_size": 128,
        "batch_size": 128,
        "gamma": 0.98,
        "policy_lr": 1e-3,
        "tau": 0.01,
    },
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    return {f"task {args.env_id}": cli.matching(TASKS, args.env_id), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
