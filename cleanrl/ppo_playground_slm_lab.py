"""PPO on MuJoCo Playground in torch, with SLM-Lab's recipe: Schulman et al. 2017, arxiv.org/abs/1707.06347

It differs from ppo_playground.py in having a plain Gaussian, orthogonal weights, GAE once per rollout, single
transitions in minibatches, and each network's gradient clipped on its own.

    python cleanrl/ppo_playground_slm_lab.py --env-id Go1Handstand --preset loco_precise    # for a GPU
    python cleanrl/ppo_playground_slm_lab.py --env-id CartpoleBalance --preset fast         # for a CPU

Departures from SLM-Lab: actions are clipped to [-1, 1]; every episode starts afresh, task state included, and has the
task's own length and action repeat; a time limit bootstraps from the true last observation; evaluation has no noise.
"""

import math
import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, last_observations, playground_task, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_playground"  # a run folder opens only in a script with the same value and --recipe
OTHER_RECIPE = "for Brax's recipe and its runs, use ppo_playground.py"


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("env_name")] = "CartpoleBalance"  # a Playground task, or module:Name
    preset: str | None = None  # type: ignore[assignment]
    """fast, for a CPU, or one of SLM-Lab's specs, such as vnorm or loco_precise; the defaults are constlr"""
    total_timesteps: flags.Steps = 100_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 2048  # envs stepped side by side
    unroll_length: flags.Count = 30  # steps per env in each iteration
    batch_size: flags.BatchSize = 4096  # transitions per minibatch
    num_updates_per_batch: flags.Count = 16  # epochs
    policy_hidden_layer_sizes: list[flags.Width] = field(default_factory=lambda: [64] * 2)  # the actor's widths
    value_hidden_layer_sizes: list[flags.Width] = field(default_factory=lambda: [256] * 3)  # the critic's widths
    normalize_observations: bool = True  # standardise observations
    reward_scaling: flags.NonNegative = 1.0  # factor on the rewards that the learner sees; logged returns are unscaled
    discounting: flags.Fraction = 0.995  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of the value targets
    learning_rate: flags.Positive = 1e-3  # Adam's step size
    final_lr_share: flags.NonNegative = 1.0  # the learning rate falls linearly to this share of itself
    clipping_epsilon: flags.Positive = 0.2  # how far the probability ratio may move before clipping
    entropy_cost: flags.NonNegative = 0.01  # weight of the entropy bonus
    max_grad_norm: flags.Positive | None = 1.0  # limit on the norm of each network's gradient
    normalize_v_targets: bool = False  # inside the value loss, divide by the targets' running standard deviation

    env_kwargs: flags.Keywords = field(default_factory=dict)  # changes to the task's config
    env_backend: Literal["auto", "mujoco", "warp", "jax"] = "auto"  # the physics: C MuJoCo, Warp on a GPU, or MJX
    max_episode_steps: flags.Steps | None = None  # time limit in the task's own steps; by default the task's
    action_repeat: Annotated[int, flags.Range(1, 1000)] | None = None  # per transition; by default the task's
    use_domain_randomization: bool = False  # give each env a perturbed model: in training, or with --evaluate
    privileged_critic: bool = False  # show the critic the task's privileged observations, if it has any
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: flags.Share = 0.0  # share of the envs that restart early, to practise starts
    short_length: flags.Steps = 480  # transitions after which they restart

    seed: flags.Natural = 1  # seed of the weights, the noise and the episodes
    num_eval_envs: flags.EnvCount = 128  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount | None = None  # type: ignore[assignment]
    """by default one per evaluation env; 0 turns evaluation off"""
    eval_interval: flags.Natural = 10_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: flags.Natural = 10_000_000  # transitions between checkpoints; 0 saves only on stopping
    torch_deterministic: bool = True  # make cuDNN deterministic
    recipe: Literal["brax", "slm_lab"] = "slm_lab"  # tells this script's runs from those of ppo_playground.py

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.unroll_length

    def check(self) -> None:
        super().check()
        require(self.recipe == "slm_lab", f"--recipe must be slm_lab; {OTHER_RECIPE}")
        require(self.preset in (None, "fast", *SPECS), f"--preset must be one of fast, {', '.join(SPECS)}")
        require(self.per_iteration % self.batch_size == 0, "--batch-size must divide --num-envs x --unroll-length")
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


# Networks. An observation is one vector: what the actor sees, followed by what only the critic may see.


def swish_network(widths: list[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, math.sqrt(2))
        nn.init.zeros_(linear.bias)
        layers.extend([linear, nn.SiLU()])
    return layers[:-1]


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

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.obs_size = sizes.obs_size
        self.normaliser = Normaliser(sizes.critic_obs_size)
        self.actor = swish_network([sizes.obs_size, *args.policy_hidden_layer_sizes, 2 * sizes.action_size])

    def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and deviation, for a normalised observation."""
        mean, log_std = self.actor(obs[..., : self.obs_size]).chunk(2, dim=-1)
        return mean, log_std.clamp(-5, 2).exp()

    def forward(self, obs: Tensor) -> Tensor:
        return self.distribution(self.normaliser(obs))[0].clamp(-1, 1)


class Agent(nn.Module):
    """All that an update reads and changes."""

    def __init__(self, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.policy = Policy(sizes, args)
        self.critic = swish_network([sizes.critic_obs_size, *args.value_hidden_layer_sizes, 1])
        self.target_moments = Normaliser(1)
        optimisers = [
            optim.Adam(network.parameters(), args.learning_rate, epsilon=1e-5, norm_epsilon=0)
            for network in (self.policy, self.critic)
        ]
        self.adams = nn.ParameterList(optimisers)  # unlike a ModuleList, it takes torch.optim's too


# The maths

Rollout = dict[str, Tensor]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `make_batch` names


def gaussian_log_prob(samples: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return (-0.5 * ((samples - mean) / std).square() - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def compute_targets(rewards: Tensor, values: Tensor, ended: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Values plus GAE, [step, env]. `values` has one step more. At a time limit, `rewards` holds the bootstrap."""
    deltas = rewards + torch.where(ended, 0, gamma * values[1:]) - values[:-1]
    # G_t = delta_t + gamma lambda G_t+1, as one sum over the later steps of the same episode.
    steps = torch.arange(len(deltas), device=deltas.device)
    episodes = ended.cumsum(0) - ended.long()
    ahead = (steps - steps[:, None])[..., None]  # [t, later step, 1]
    same_episode = (ahead >= 0) & (episodes == episodes[:, None])
    decay = gamma * gae_lambda * deltas.new_ones(())  # as a number, a schedule of it would be compiled in
    traces = torch.where(same_episode, decay ** ahead.clamp(min=0) * deltas, 0).sum(1)
    return values[:-1] + traces


def compute_losses(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    """The terms of the loss on a minibatch. Each is logged as training/<name>."""
    advantages = batch["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    mean, std = agent.policy.distribution(batch["obs"])
    ratio = (gaussian_log_prob(batch["samples"], mean, std) - batch["log_probs"]).clamp(-20, 20).exp()
    clipped_ratio = ratio.clamp(1 - args.clipping_epsilon, 1 + args.clipping_epsilon)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    values = agent.critic(batch["obs"]).squeeze(-1)
    targets = batch["targets"]
    if args.normalize_v_targets:
        agent.target_moments.update(targets.reshape(-1, 1))
        scale = agent.target_moments.var.float().sqrt().clamp(min=1)
        targets = (targets / scale).clamp(-10, 10)
        values = (values / scale).clamp(-10, 10)
    value_loss = 0.5 * (targets - values).square().mean()

    entropy = (std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()
    return {"policy_loss": policy_loss, "v_loss": value_loss, "entropy_loss": -args.entropy_cost * entropy}


# Training


@compiled(graph=False)
@torch.no_grad()
def act(policy: Policy, raw_obs: Tensor, noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The actions, the samples behind them with their log probabilities, and the normalised observations."""
    if args.normalize_observations:  # the statistics move at every step
        policy.normaliser.update(raw_obs)
    obs = policy.normaliser(raw_obs)
    mean, std = policy.distribution(obs)
    samples = mean + std * noise
    return samples.clamp(-1, 1), samples, gaussian_log_prob(samples, mean, std), obs


@machine.one_torch_thread()
def roll_out(envs: VectorEnv, obs: Any, policy: Policy, run: Run, args: Args) -> tuple[Rollout, Tensor]:
    """An iteration's steps, and the observation that the next one starts from."""
    used = slice(len(policy.normaliser.mean))  # without --privileged-critic, only the actor's part
    action_size = Sizes.of(envs).action_size
    columns = defaultdict(list)
    for _ in range(args.unroll_length):
        noise = torch.randn(envs.num_envs, action_size, device=obs.device)
        actions, samples, log_probs, seen = act(policy, obs[:, used], noise, args)
        obs, rewards, terminated, truncated, info = envs.step(actions)
        run.record(info)
        columns["obs"].append(seen)  # normalised
        columns["next_obs"].append(last_observations(obs, info)[:, used])  # raw
        columns["samples"].append(samples)
        columns["log_probs"].append(log_probs)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["ended"].append(terminated | truncated)
    return stacked(columns), obs


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    next_obs = agent.policy.normaliser(rollout["next_obs"])
    rewards = args.reward_scaling * rollout["rewards"]
    timed_out = rollout["ended"] & ~rollout["terminated"]
    rewards[timed_out] += args.discounting * agent.critic(next_obs[timed_out]).squeeze(-1)
    values = agent.critic(torch.cat([rollout["obs"], next_obs[-1:]])).squeeze(-1)
    targets = compute_targets(rewards, values, rollout["ended"], args.discounting, args.gae_lambda)
    return {
        "obs": rollout["obs"].flatten(0, 1),  # [transition, critic_obs_size], normalised
        "samples": rollout["samples"].flatten(0, 1),  # [transition, action_size], before clipping
        "log_probs": rollout["log_probs"].flatten(),
        "targets": targets.flatten(),
        "advantages": (targets - values[:-1]).flatten(),
    }


@compiled()
def gradient_step(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    losses = compute_losses(agent, batch, args)
    actor_terms = [loss for name, loss in losses.items() if name != "v_loss"]
    optim.descend(agent.adams[0], torch.stack(actor_terms).sum(), args.max_grad_norm)
    optim.descend(agent.adams[1], losses["v_loss"], args.max_grad_norm)
    return {name: loss.detach() for name, loss in losses.items()}


def learn(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Run the epochs, and return the mean of each loss."""
    history = []
    for _ in range(args.num_updates_per_batch):
        for rows in torch.randperm(len(batch["obs"]), device=batch["obs"].device).split(args.batch_size):
            minibatch = {name: column.index_select(0, rows) for name, column in batch.items()}
            torch.randn_like(minibatch["samples"])  # unused: it keeps each seed's results as they were released
            history.append(gradient_step(agent, minibatch, args))
    means = {f"training/{name}": torch.stack([losses[name] for losses in history]).mean() for name in history[0]}
    return means | {"training/total_loss": torch.stack(list(means.values())).sum()}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(same=("recipe",))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, hashed_seed=True, tf32=True)
    if device.type == "cpu" and args.per_iteration * args.num_updates_per_batch > 150_000:
        print("warning: on a CPU these sizes take hours or days. Use --preset fast.", file=sys.stderr)
    restarts = Restarts(args.short_envs, args.stagger, args.short_length)
    envs = playground_vector.training_envs(make_env, args, restarts, device)
    sizes = Sizes.of(envs, args.privileged_critic)
    floats = 8 * (sizes.critic_obs_size + sizes.action_size) * args.per_iteration
    machine.require_memory(4 * floats, "a rollout", "--num-envs or --unroll-length", device.index)
    agent = Agent(sizes, args).to(device)
    state = {"modules": agent, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.per_iteration * args.per_iteration

    with Run(args, ALGORITHM, __file__, state, agent.policy, total, WARM_START, device=device) as run:
        obs, _ = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress)
            for adam in agent.adams:
                optim.set_learning_rate(adam, learning_rate)
            rollout, obs = roll_out(envs, obs, agent.policy, run, args)
            metrics = learn(agent, make_batch(agent, rollout, args), args)
            run.log({**metrics, "charts/learning_rate": learning_rate, "training/sps": run.speed()})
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
    require(args.recipe == "slm_lab", OTHER_RECIPE)  # its weights would fit, and act differently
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


def networks(actor: list[int], critic: list[int]) -> dict[str, Any]:
    return {"policy_hidden_layer_sizes": actor, "value_hidden_layer_sizes": critic}


DECAY = {"final_lr_share": 0.033}
VNORM: dict[str, Any] = {"normalize_v_targets": True, "batch_size": 2048}
WIDE = networks([512, 256, 128], [512, 256, 128])
ROBOT = {
    **networks([128] * 4, [256] * 5),
    "unroll_length": 20,
    "num_updates_per_batch": 4,
    "discounting": 0.97,
    "learning_rate": 3e-4,
}
SPECS: cli.Presets = {  # SLM-Lab's, at 96be393, by their names
    "vnorm": VNORM | DECAY,
    "constlr": {},
    "vnorm_constlr": VNORM,
    "vnorm_constlr_clip03": VNORM | {"clipping_epsilon": 0.3},
    "fingerspin": DECAY | {"discounting": 0.95},
    "pendulum": DECAY | {"total_timesteps": 25_000_000, "num_updates_per_batch": 4, "action_repeat": 4},
    "humanoid": VNORM | networks([256] * 2, [256] * 3) | {"reward_scaling": 10.0},
    "loco": ROBOT | {"clipping_epsilon": 0.3},
    "loco_go1": ROBOT | WIDE | {"clipping_epsilon": 0.3},
    "loco_precise": ROBOT | {"entropy_cost": 0.005},
    "manip_dexterous": ROBOT | WIDE | {"unroll_length": 40, "discounting": 0.99},
    "manip_aloha_peg": ROBOT | networks([256] * 4, [256] * 3) | {"unroll_length": 40, "num_updates_per_batch": 8},
}
DM_CONTROL = "Acrobot* BallInCup Cartpole* CheetahRun Finger* FishSwim Hopper* Humanoid* Pendulum* PointMass Reacher*"
DM_CONTROL += " Swimmer* Walker*"
FAST: cli.Table = {  # the sizes of ppo_playground.py's
    "*": {
        **networks([64, 64], [128, 128]),
        "total_timesteps": 2_000_000,
        "num_envs": 256,
        "unroll_length": 32,
        "batch_size": 1024,
        "num_updates_per_batch": 4,
        "stagger": True,
        "discounting": 0.97,
        "learning_rate": 2e-3,
        "final_lr_share": 0.05,
        "entropy_cost": 0.003,
        "num_eval_envs": 32,
        "eval_interval": 1_000_000,
        "checkpoint_interval": 1_000_000,
    },
    DM_CONTROL: {"discounting": 0.98, "reward_scaling": 0.1, "action_repeat": 2},
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    named = {**SPECS, "fast": cli.matching(FAST, args.task)}
    return {f"preset {args.preset}": named[args.preset]} if args.preset in named else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
