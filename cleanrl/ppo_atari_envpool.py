"""PPO from pixels, on EnvPool's Atari games or your own image env: Schulman et al. 2017, arxiv.org/abs/1707.06347

ppo.py with the convolutional network of Mnih et al. 2015, which the policy and the value share.

    python cleanrl/ppo_atari_envpool.py --env-id Breakout-v5    # the published settings, for a GPU
    python cleanrl/ppo_atari_envpool.py --env-id Pong-v5 --preset fast    # for a CPU

Departures from CleanRL's script: EnvPool's reset is not a sample; a time limit bootstraps from the true last
observation; a game that times out is scored, and is not added to the next one.
"""

import math
from collections import defaultdict, deque
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, Takes, gym_task, gym_vector, last_observations, pixels
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_pixels"  # a run folder opens only in a script with the same value
TAKES = Takes((gym.spaces.Discrete,), images=True)


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "Breakout-v5"  # one of EnvPool's games, or a Gymnasium id such as my_module:MyEnv-v0
    total_timesteps: flags.Steps = 10_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 8  # envs stepped side by side
    num_steps: flags.Count = 128  # steps per env in each iteration
    channels: flags.Width = 32  # of the first convolution; the other two have twice as many
    hidden_size: flags.Width = 512  # width of the dense layer after them
    learning_rate: flags.Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: flags.Positive = 0.1  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = True  # clip the value loss too
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 0.5  # limit on the joint gradient norm of actor and critic
    target_kl: flags.Positive | None = None  # skip the remaining epochs once approx_kl exceeds this
    norm_obs: bool = False  # subtract the running mean image, so that what moves stands out

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for EnvPool, or the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    action_masks: bool = field(default=True, metadata={"formerly": False})
    """obey the env's action_masks(), or its info["action_mask"], if it has either"""
    eval_sampling: bool = False  # sample the actions in evaluation, as in training, rather than take the likeliest
    screen_size: Annotated[int, flags.Range(8, 210)] = 84  # height and width of an Atari game's frames

    bf16: bool = False  # convolutions and products in bfloat16, on a CPU that has it in hardware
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
    """One env: an Atari game, or any Gymnasium env with Discrete actions and a uint8 image."""
    if args and pixels.is_game(env_id):  # scores are of whole, unclipped games, whatever the learner sees
        size = {"img_height": args.screen_size, "img_width": args.screen_size}
        return pixels.Game(env_id, args, episodic_life=True, reward_clip=True, **size)
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# Networks


class Channels(nn.Module):
    """Flat pixels to images [batch, channel, height, width], channels last in memory. In [0, 1] unless it observes."""

    def __init__(self, layout: pixels.Layout, bounds: pixels.Bounds) -> None:
        super().__init__()
        self.layout = layout
        self.low = nn.Buffer(torch.tensor(bounds.low), persistent=False)
        self.span = nn.Buffer(torch.tensor(bounds.span), persistent=False)
        self.mean = nn.Buffer(torch.zeros(math.prod(layout)))
        self.std = nn.Buffer(torch.tensor(255.0))  # one for all pixels, or those that seldom change would be blown up
        self.count = nn.Buffer(torch.tensor(0.0))

    def stretched(self, obs: Tensor) -> Tensor:
        """From the space's bounds to [0, 255], which the statistics are in."""
        return (obs - self.low) * (255 / self.span)

    def observe(self, obs: Tensor) -> None:
        obs = self.stretched(obs)
        self.count.add_(1)
        self.mean.lerp_(obs.mean(0), 1 / self.count)
        self.std.lerp_((obs - self.mean).std().clamp(min=8), 1 / self.count)

    def forward(self, obs: Tensor) -> Tensor:
        frames = ((self.stretched(obs) - self.mean) / self.std).unflatten(1, self.layout)
        return frames.permute(0, 2, 3, 1, 4).flatten(3).contiguous().permute(0, 3, 1, 2)


def convolutions(layout: pixels.Layout, width: int) -> list[nn.Module]:
    """Those of Mnih et al. 2015 at 84 pixels. The first one's stride shrinks with a smaller image."""
    side = min(layout.height, layout.width)
    stride = min(max(side // 21, 1), 4)
    padding = int(side < 21)
    return [
        nn.Conv2d(layout.frames * layout.colours, width, 2 * stride, stride, padding),
        nn.Conv2d(width, 2 * width, 4, 2, padding),
        nn.Conv2d(2 * width, 2 * width, 3, 1, padding),
    ]


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Scores [..., action], in which a forbidden action has the lowest that there is, and no gradient."""
    return scores if mask is None else scores.where(mask, torch.finfo(scores.dtype).min)


def pick(logits: Tensor, sampling: bool) -> Tensor:
    """The likeliest choice. Gumbel noise makes it a sample."""
    return (logits - torch.empty_like(logits).exponential_().log() if sampling else logits).argmax(-1)


class Agent(nn.Module):
    """What is learnt, acts and is exported. Called, it maps flat pixels to the likeliest action."""

    @machine.one_torch_thread()  # or the first weights would depend on the number of cores
    def __init__(self, obs_size: int, space: Any, layout: Any, bounds: Any, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.start = int(space.start)
        self.trunk: Any = nn.Sequential(Channels(layout, bounds))
        for layer in convolutions(layout, args.channels):
            self.trunk.extend([initialised(layer, math.sqrt(2)), nn.ReLU()])
        features = self.trunk(torch.zeros(1, obs_size)).numel()
        self.trunk.extend([nn.Flatten(), initialised(nn.Linear(features, args.hidden_size), math.sqrt(2)), nn.ReLU()])
        self.actor = initialised(nn.Linear(args.hidden_size, space.n), 0.01)
        self.critic = initialised(nn.Linear(args.hidden_size, 1), 1.0)

    def logits_and_values(self, obs: Tensor, bf16: bool = False) -> tuple[Tensor, Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            features = self.trunk(obs).float()
        return self.actor(features), self.critic(features).squeeze(-1)

    def forward(self, obs: Tensor, mask: Tensor | None = None, sampling: bool = False) -> Tensor:
        return self.start + pick(masked(self.actor(self.trunk(obs.float())), mask), sampling)


def initialised(layer: Any, gain: float) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


# The maths

Rollout = dict[str, Any]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `roll_out` names


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    logits, values = agent.logits_and_values(batch["obs"], args.bf16)
    log_probs = masked(logits, batch["allowed"]).log_softmax(-1)
    log_ratio = log_probs.gather(-1, batch["picks"][:, None]).squeeze(-1) - batch["log_probs"]
    ratio = log_ratio.exp()
    advantages = batch["advantages"]
    if args.norm_adv and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    errors = (values - batch["returns"]).square()
    if args.clip_vloss:
        clipped_values = batch["values"] + (values - batch["values"]).clamp(-args.clip_coef, args.clip_coef)
        errors = torch.maximum(errors, (clipped_values - batch["returns"]).square())
    value_loss = 0.5 * errors.mean()

    entropy = -(log_probs.exp() * log_probs.where(batch["allowed"], 0)).sum(-1).mean()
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


# Training


@compiled()
def act(agent: Agent, obs: Tensor, allowed: Tensor, noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The picks, which Gumbel noise makes a sample, their log-probabilities, and the values."""
    logits, values = agent.logits_and_values(obs, args.bf16)
    logits = masked(logits, allowed)
    picks = (logits + noise).argmax(-1)
    return picks, logits.log_softmax(-1).gather(-1, picks[:, None]).squeeze(-1), values


@torch.no_grad()
def roll_out(
    envs: VectorEnv, obs: np.ndarray, mask: np.ndarray, agent: Agent, games: deque[float], run: Run, args: Args
) -> Batch:
    """An iteration's steps, scored. It leaves in `obs` and `mask` what the next starts from, and scores in `games`."""
    device = next(agent.parameters()).device

    def value(images: np.ndarray) -> np.ndarray:
        return agent.logits_and_values(torch.tensor(images, dtype=torch.uint8, device=device))[1].cpu().numpy()

    all_obs = torch.empty(args.num_steps, *obs.shape, dtype=torch.uint8, device=device)
    noise = torch.distributions.Gumbel(0.0, 1.0).sample((*all_obs.shape[:2], agent.actor.out_features)).to(device)
    last_values = np.zeros(all_obs.shape[:2])  # of the observations at which a time limit fell
    columns = defaultdict(list)
    for t in range(args.num_steps):
        all_obs[t] = torch.from_numpy(obs)
        allowed = torch.tensor(mask, device=device)
        picks, log_probs, values = act(agent, all_obs[t], allowed, noise[t], args)
        obs[:], rewards, terminated, truncated, info = envs.step(agent.start + picks.cpu().numpy())
        mask[:] = info.get("action_mask", True)
        run.record(info)
        columns["allowed"].append(allowed)
        columns["picks"].append(picks)
        columns["log_probs"].append(log_probs)
        columns["values"].append(values)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["ended"].append(terminated | truncated)
        if truncated.any():
            last_values[t] = value(last_observations(obs, info))
        if "_episode" in info:
            games.extend(info["episode"]["r"][info["_episode"]].tolist())
    rollout = stacked(columns)
    estimates = np.vstack([rollout["values"].cpu().numpy(), value(obs)])
    next_values = np.where(rollout["ended"], last_values, estimates[1:])
    advantages = compute_gae(rollout, estimates[:-1], next_values, args)
    return {
        "obs": all_obs.flatten(0, 1),  # [transition, obs_size], uint8
        "allowed": rollout["allowed"].flatten(0, 1),  # [transition, action]: the mask that it was sampled under
        "picks": rollout["picks"].flatten(),  # the actions, counted from 0
        "log_probs": rollout["log_probs"].flatten(),
        "values": rollout["values"].flatten(),
        "advantages": values.new_tensor(advantages).flatten(),
        "returns": values.new_tensor(advantages + estimates[:-1]).flatten(),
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
WARM_START = WarmStart(fresh=("games", "agent.trunk.0.low", "agent.trunk.0.span"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args)
    envs = gym_vector.training_envs(make_env, args, takes=TAKES)
    obs_size = Sizes.of(envs).obs_size
    size = obs_size * (args.batch_size + 16 * args.minibatch_size)
    machine.require_memory(size, "a rollout", "--num-envs or --num-steps")
    layout = pixels.layout_of_envs(envs)
    agent = Agent(obs_size, envs.single_action_space, layout, pixels.bounds_of_envs(envs), args).to(device)
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    games: deque[float] = deque(maxlen=20)  # the latest scores
    modules = {"agent": agent, "optimiser": optimiser}
    state = {"modules": modules, "games": games, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, agent, total, WARM_START, device=device) as run:
        obs, info = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        mask = info.get("action_mask", np.ones((envs.num_envs, agent.actor.out_features), bool))
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            optim.set_learning_rate(optimiser, learning_rate)
            batch = roll_out(envs, obs, mask, agent, games, run, args)
            metrics = learn(agent, optimiser, batch, args)
            if args.norm_obs:
                agent.trunk[0].observe(batch["obs"][-args.num_envs :])
            average = {"charts/avg_episodic_return": np.mean(games)} if games else {}
            run.log({**metrics, **average, "charts/learning_rate": learning_rate})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(agent, run.folder)
        run.finish()
    return run.folder


# Evaluation


def score(agent: Agent, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the likeliest allowed action, or a sample, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos), takes=TAKES)) as envs:
        return evaluation.play(envs, evaluation.Player(agent, sampling=args.eval_sampling), args, videos)


def export_onnx(agent: Agent, folder: Path) -> None:
    export.write_policy(agent, torch.zeros(agent.obs_size), torch.ones(agent.obs_size), folder)


def load_policy(folder: str, args: Args) -> Agent:
    agent = Agent(*gym_vector.spaces(make_env, args), pixels.layout_of_run(folder), pixels.bounds_of_run(folder), args)
    evaluation.load(agent, folder, __file__)
    return agent


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    torch_setup.set_up(args, work=1)
    agent = load_policy(str(args.evaluate), args)
    if args.export_onnx:
        export_onnx(agent, Path(str(args.evaluate)))
    return score(agent, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

FAST: cli.Table = {
    "*": {
        "total_timesteps": 1_000_000,
        "eval_interval": 0,
        "bf16": True,
        "num_envs": 32,
        "num_steps": 32,
        "screen_size": 42,
        "norm_obs": True,
        "channels": 16,
        "hidden_size": 256,
        "learning_rate": 1e-3,
        "update_epochs": 3,
        "clip_coef": 0.2,
        "clip_vloss": False,
    },
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    return {"preset fast": cli.matching(FAST, args.env_id)} if args.preset == "fast" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
