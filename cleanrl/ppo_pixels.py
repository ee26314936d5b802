"""PPO for any mix of images and vectors, with any kind of action: Schulman et al. 2017, arxiv.org/abs/1707.06347

Each image gets convolutions that fit its size, and the other parts a normaliser. The policy and the value share the sum
of their features. Random shifts (Laskin et al. 2020, arxiv.org/abs/2004.14990) are an option.

    python cleanrl/ppo_pixels.py --env-id dm_control/cartpole-balance-v0 --camera 0 --preset fast
"""

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import DISCRETE, Takes, choices, finite_bounds, gym_task, gym_vector, last_observations
from cleanrl_utils.envs.camera import Camera, has_cameras
from cleanrl_utils.envs.image_parts import Reading, leave_out, read_envs, read_run
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_parts"  # a run folder opens only in a script with the same value
TAKES = Takes((gym.spaces.Box, *DISCRETE), image_parts=True)


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "dm_control/cartpole-balance-v0"  # a Gymnasium id, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 1_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 8  # envs stepped side by side
    num_steps: flags.Count = 128  # steps per env in each iteration
    channels: flags.Width = 32  # of an image's first convolution; they double when the image shrinks again
    hidden_size: flags.Width = 256  # width of the two dense layers after them
    learning_rate: flags.Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    clip_coef: flags.Positive = 0.2  # how far the probability ratio may move before clipping
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 0.5  # limit on the gradient's norm
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    frame_stack: Annotated[int, flags.Range(1, 64)] = 1  # how many of the latest observations the network sees
    random_shift: flags.Few = 0  # in the loss, move each image by up to this many pixels

    layouts: flags.Keywords = field(default_factory=dict)  # PART=first or PART=last for its channels, or PART=vector
    leave_out: list[str] = field(default_factory=list)  # parts of the observation that are not read
    camera: flags.Few = 0  # dm_control: the camera whose picture is all that is observed
    screen_size: Annotated[int, flags.Range(5, 240)] = 84  # dm_control: that picture's height and width
    action_repeat: flags.Count = 4  # dm_control: the task's steps in a transition
    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    action_masks: bool = True  # obey the env's action_masks(), or its info["action_mask"], if it has either
    eval_sampling: bool = False  # sample the actions in evaluation, as in training, rather than take the likeliest
    bf16: bool = False  # convolutions and products in bfloat16, on a CPU that has it in hardware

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
        require(has_cameras(self.env_id) or not self.camera, "--camera is for dm_control's tasks")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env. It can be any Gymnasium env with an image among the parts of its observation."""
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    if args and has_cameras(env_id):
        env = Camera(gym.wrappers.RepeatAction(env, args.action_repeat), args.camera, args.screen_size)
    env = leave_out(env, args.leave_out if args else [])
    return env


# Networks


class ImageNormaliser(nn.Module):
    """Pixels less the mean image, over the range that their channel has shown. So what moves stands out."""

    def __init__(self, shape: tuple[int, ...], low: float, high: float) -> None:
        super().__init__()
        self.low, self.span = low, high - low  # the statistics are in these units, so they suit other bounds too
        self.mean = nn.Buffer(torch.zeros(shape))
        self.extremes = nn.Buffer(torch.zeros(2, shape[-1]))
        self.count = nn.Buffer(torch.tensor(0.0))

    def observe(self, images: Tensor) -> None:
        seen = (torch.cat([images.amin(0), images.amax(0)]).flatten(0, 1) - self.low) / self.span
        self.extremes[:] = torch.stack(torch.cat([seen, self.extremes] if self.count else [seen]).aminmax(dim=0))
        self.mean.lerp_((images[-256:].float().mean(0) - self.low) / self.span, 1 / self.count.add_(1))

    def forward(self, images: Tensor) -> Tensor:
        spread = self.extremes[1] - self.extremes[0]
        gain = torch.where(spread > 0, 4 / spread, torch.zeros_like(self.mean))  # for each pixel, which vectorises
        return (((images.float() - self.low) * (1 / self.span) - self.mean) * gain).clamp(-10, 10)


class VectorNormaliser(nn.Module):
    """Standardises with running statistics, but for what has only ever been 0 or 1."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size).double())
        self.var = nn.Buffer(torch.ones(size).double())
        self.count = nn.Buffer(torch.zeros(1).double())
        self.one_hot = nn.Buffer(torch.ones(size).bool())

    def observe(self, obs: Tensor) -> None:
        self.one_hot[:] &= ((obs == 0) | (obs == 1)).all(0)
        self.mean[:], self.var[:], self.count[:] = merge_moments(self.mean, self.var, self.count, obs)

    def forward(self, obs: Tensor) -> Tensor:
        has_varied = self.var > (1e-12 * self.mean) ** 2  # a fixed epsilon would drown tiny units
        gain = torch.where(has_varied, self.var.rsqrt(), 0)
        return obs.where(self.one_hot, (obs - self.mean) * gain).float().clamp(-10, 10)


def encoder(shape: tuple[int, ...], args: Args) -> nn.Sequential:
    """To --hidden-size features. An image gets two convolutions or more, until each of its sides is below 14."""
    layers = nn.Sequential()
    *sides, inputs = shape
    while sides and (len(layers) < 4 or max(sides) >= 14):
        strides: Any = [4 if side >= 48 else 2 if side >= 14 else 1 for side in sides]
        kernel: Any = [max(2 * stride, 3) for stride in strides]
        padding: Any = [max(stride - 1, 1) for stride in strides]
        outputs = args.channels * (2 if layers and max(shape[:2]) >= 28 else 1)
        layers.extend([initialised(nn.Conv2d(inputs, outputs, kernel, strides, padding)), nn.ReLU()])
        sides = [(side + 2 * p - k) // s + 1 for side, p, k, s in zip(sides, padding, kernel, strides, strict=True)]
        inputs = outputs
    return layers.extend([nn.Flatten(), initialised(nn.Linear(math.prod(sides) * inputs, args.hidden_size))])


def initialised(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Softmax(nn.Module):
    """Discrete actions, as a table [component, choice]. A short row is padded, and its padding is forbidden."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes, start = map(torch.tensor, choices(space))
        self.size, self.shape = int(sizes.sum()), space.shape
        self.start = nn.Buffer(start)
        self.real = nn.Buffer(torch.arange(int(sizes.max())) < sizes[:, None])
        self.places = nn.Buffer(self.real.flatten().cumsum(0).view_as(self.real) - 1)  # in the env's flat mask

    def logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        allowed = self.real if mask is None else mask[:, self.places] & self.real
        return outputs[:, self.places].where(allowed, -1e30)  # no probability and no gradient

    def pick(self, outputs: Tensor, mask: Tensor | None, sampling: bool) -> Tensor:
        logits = self.logits(outputs, mask)
        return (logits - torch.empty_like(logits).exponential_().log() if sampling else logits).argmax(-1)

    def log_prob_and_entropy(self, outputs: Tensor, mask: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(outputs, mask).log_softmax(-1)
        return log_probs.gather(-1, picks[..., None]).sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def forward(self, picks: Tensor) -> Tensor:
        return (self.start + picks).view(-1, *self.shape)


class Gaussian(nn.Module):
    """Box actions. They are picked in [-1, 1], and stretched to the bounds."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = space.low.size
        self.log_std = nn.Parameter(torch.zeros(self.size))
        self.ends = nn.Buffer(torch.tensor(np.array(finite_bounds(space, 1))))
        self.bounds = nn.Buffer(torch.tensor(np.array([space.low, space.high], float)).view(2, -1))

    def pick(self, mean: Tensor, mask: Tensor | None, sampling: bool) -> Tensor:
        return mean + torch.randn_like(mean) * self.log_std.exp() if sampling else mean

    def log_prob_and_entropy(self, mean: Tensor, mask: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
        normal = torch.distributions.Normal(mean, self.log_std.exp(), validate_args=False)
        return normal.log_prob(picks).sum(1), normal.entropy().sum(1)

    def forward(self, picks: Tensor) -> Tensor:
        low, high = self.ends
        return (low + (high - low) * (picks + 1) / 2).clamp(self.bounds[0], self.bounds[1])


class Agent(nn.Module):
    """What is learnt, acts and is exported. Called, it maps a raw flat observation to the likeliest action."""

    takes_float64 = True  # in which a reading far from 0 keeps its last digits

    @machine.one_torch_thread()  # or the first weights would depend on the number of cores
    def __init__(self, reading: Reading, space: Any, args: Args) -> None:
        super().__init__()
        self.reading = reading
        if reading.frames > 1:
            self.state_size = 1 + reading.frames * reading.obs_size  # whether an episode has begun, and its frames
        self.normalisers: Any = nn.ModuleDict()
        for name, shape in reading.shapes.items():
            bounds = reading.bounds.get(name)  # only an image has them
            self.normalisers[name] = ImageNormaliser(shape, *bounds) if bounds else VectorNormaliser(*shape)
        self.encoders = nn.ModuleDict({name: encoder(shape, args) for name, shape in reading.shapes.items()})
        width = args.hidden_size
        self.trunk = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), initialised(nn.Linear(width, width)), nn.ReLU())
        self.head = Gaussian(space) if isinstance(space, gym.spaces.Box) else Softmax(space)
        self.actor = initialised(nn.Linear(width, self.head.size), 0.01)
        self.critic = initialised(nn.Linear(width, 1), 1.0)

    def observe(self, parts: dict[str, Tensor]) -> None:
        for name, normaliser in self.normalisers.items():
            normaliser.observe(parts[name].to(normaliser.mean.device))

    def outputs_and_values(self, parts: dict[str, Tensor], bf16: bool = False, shift: int = 0) -> tuple[Tensor, Tensor]:
        features: Any = 0
        for name, layers in self.encoders.items():
            part = self.normalisers[name](parts[name])
            if name in self.reading.images:
                part = (shifted(part, shift) if shift else part).permute(0, 3, 1, 2)  # still channels last in memory
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                features = features + layers(part).float()
        features = self.trunk(features)
        return self.actor(features), self.critic(features).squeeze(-1)

    def forward(self, obs: Tensor, state: Any = None, mask: Tensor | None = None, sampling: bool = False) -> Any:
        frames = obs[:, None]
        if state is not None:
            frames = pushed(state[:, 1:].unflatten(1, (self.reading.frames, -1)), obs, first=state[:, 0] == 0)
        actions = self.head(self.head.pick(self.outputs_and_values(self.reading.split(frames))[0], mask, sampling))
        return actions if state is None else (actions, nn.functional.pad(frames.flatten(1), (1, 0), value=1))


# The maths

Rollout = dict[str, Any]  # the columns [step, env] of what the envs paid, and where episodes ended
Batch = dict[str, Tensor]  # columns [transition, ...], which `act` and `roll_out` name


def pushed(frames: Tensor, obs: Tensor, first: Tensor) -> Tensor:
    """Frames [env, frame, feature] with `obs` as the newest. An episode's `first` observation fills them all."""
    older = torch.where(first[:, None, None], obs[:, None], frames[:, 1:])
    return torch.cat([older, obs[:, None]], 1) if older.shape[1] else obs[:, None]


def shifted(images: Tensor, most: int) -> Tensor:
    """Each image [batch, height, width, channel] moved by up to `most` pixels each way, with its edge repeated."""
    batch, rows, columns = (torch.arange(size, device=images.device) for size in images.shape[:3])
    down, right = torch.randint(-most, most + 1, (2, len(batch), 1, 1), device=images.device)
    rows = (rows[:, None] + down).clamp(0, len(rows) - 1)
    return images[batch[:, None, None], rows, (columns + right).clamp(0, len(columns) - 1)]


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    outputs, values = agent.outputs_and_values(batch, args.bf16, args.random_shift)
    log_probs, entropies = agent.head.log_prob_and_entropy(outputs, batch["mask"], batch["picks"])
    log_ratio = log_probs - batch["log_probs"]
    ratio = log_ratio.exp()
    advantages = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std(correction=0) + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = 0.5 * (values - batch["returns"]).square().mean()
    loss = policy_loss - args.ent_coef * entropies.mean() + args.vf_coef * value_loss
    metrics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropies.mean(),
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


@compiled()
def act(agent: Agent, parts: dict[str, Tensor], mask: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Sampled actions, and what the batch keeps of them."""
    outputs, values = agent.outputs_and_values(parts, args.bf16)
    picks = agent.head.pick(outputs, mask, sampling=True)
    log_probs, _ = agent.head.log_prob_and_entropy(outputs, mask, picks)
    return agent.head(picks), {"picks": picks, "log_probs": log_probs, "values": values}


@torch.no_grad()
def roll_out(envs: VectorEnv, now: dict[str, Any], agent: Agent, scaler: dict[str, Any], run: Run, args: Args) -> Batch:
    """An iteration's steps, scored. It leaves in `now` the frames and the mask that the next one starts from."""
    device = agent.actor.weight.device

    def split(frames: Tensor) -> dict[str, Tensor]:
        return {name: part.to(device) for name, part in agent.reading.split(frames).items()}

    def value(frames: Tensor) -> np.ndarray:
        return agent.outputs_and_values(split(frames))[1].cpu().numpy()

    last_values = np.zeros((args.num_steps, envs.num_envs))  # of the observations at which a time limit fell
    columns, outcomes = defaultdict(list), defaultdict(list)
    for t in range(args.num_steps):
        parts, mask = split(now["frames"]), torch.tensor(now["mask"], device=device)
        actions, kept = act(agent, parts, mask, args)
        obs, rewards, terminated, truncated, info = envs.step(actions.cpu().numpy())
        run.record(info)
        for name, column in {**parts, **kept, "mask": mask}.items():  # an image of uint8 is kept as that
            columns[name].append(column)
        outcomes["rewards"].append(rewards)
        outcomes["terminated"].append(terminated)
        outcomes["ended"].append(ended := terminated | truncated)
        if truncated.any():
            last = torch.from_numpy(last_observations(obs, info)[truncated])
            last_values[t, truncated] = value(torch.cat([now["frames"][truncated, 1:], last[:, None]], 1))
        now["frames"] = pushed(now["frames"], torch.from_numpy(obs), first=torch.from_numpy(ended))
        now["mask"][:] = info.get("action_mask", True)
    batch = {name: torch.cat(steps) for name, steps in columns.items()}
    rollout = stacked(outcomes)
    if args.norm_reward:
        rollout["rewards"] = scale_rewards(rollout["rewards"], rollout["ended"], scaler, args.gamma)
    values = np.vstack([batch["values"].view(args.num_steps, -1).cpu().numpy(), value(now["frames"])])
    advantages = compute_gae(rollout, values[:-1], np.where(rollout["ended"], last_values, values[1:]), args)
    batch["advantages"] = batch["values"].new_tensor(advantages).flatten()
    return batch | {"returns": batch["advantages"] + batch["values"]}


@compiled()
def gradient_step(agent: Agent, optimiser: Optimizer, batch: Batch, rows: Tensor, args: Args) -> dict[str, Tensor]:
    minibatch = {name: column[rows] for name, column in batch.items()}
    loss, metrics = compute_loss(agent, minibatch, args)
    optim.descend(optimiser, loss, args.max_grad_norm)
    return {name: value.detach() for name, value in metrics.items()}


def learn(agent: Agent, optimiser: Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Run the epochs, and return the last minibatch's metrics."""
    clipfracs = []
    for _ in range(args.update_epochs):
        for rows in torch.randperm(args.batch_size).to(batch["values"].device).split(args.minibatch_size):
            metrics = gradient_step(agent, optimiser, batch, rows, args)
            clipfracs.append(metrics["clipfrac"])
    metrics["clipfrac"] = torch.stack(clipfracs).mean()
    metrics["explained_variance"] = 1 - batch["advantages"].var() / batch["returns"].var()
    return {f"losses/{name}": value for name, value in metrics.items()}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("now", "scaler.returns", "agent.head.start", "agent.head.ends", "agent.head.bounds"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, draws=True)
    envs = gym_vector.training_envs(make_env, args, takes=TAKES)
    reading = read_envs(envs, args.frame_stack, args.layouts)
    size = (reading.row_bytes() + args.hidden_size) * (2 * args.batch_size + 32 * args.minibatch_size)
    machine.require_memory(size, "a rollout", "--num-envs, --num-steps or --frame-stack")
    agent = Agent(reading, envs.single_action_space, args).to(device)
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    scaler: dict[str, Any] = {"returns": np.zeros(envs.num_envs), "moments": (0.0, 1.0, 0.0)}
    now: dict[str, Any] = {"frames": torch.zeros(envs.num_envs, args.frame_stack, reading.obs_size).double()}
    modules = {"agent": agent, "optimiser": optimiser}
    state = {"modules": modules, "scaler": scaler, "now": now, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, agent, total, WARM_START, device=device, parts=str(reading)) as run:
        obs, info = envs.reset(seed=args.seed)
        now["mask"] = info.get("action_mask", np.ones((envs.num_envs, agent.head.size), bool))
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            now["frames"][:] = torch.from_numpy(obs)[:, None]
            scaler["returns"][:] = 0
        if not (args.resume or args.init_from):
            agent.observe(reading.split(now["frames"]))
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            optim.set_learning_rate(optimiser, learning_rate)
            batch = roll_out(envs, now, agent, scaler, run, args)
            metrics = learn(agent, optimiser, batch, args)
            agent.observe(batch)  # only now, so that the loss sees what the policy saw
            run.log({**metrics, "charts/learning_rate": learning_rate})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export.write_by_parts(agent, run.folder)
        run.finish()
    return run.folder


# Evaluation


def score(agent: Agent, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the likeliest allowed action, or a sample, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos), takes=TAKES)) as envs:
        return evaluation.play(envs, evaluation.Player(agent, sampling=args.eval_sampling), args, videos)


def load_policy(folder: str, args: Args) -> Agent:
    agent = Agent(read_run(folder, args.frame_stack), gym_vector.spaces(make_env, args)[1], args)
    evaluation.load(agent, folder, __file__)
    return agent


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    torch_setup.set_up(args, work=1, draws=True)
    agent = load_policy(str(args.evaluate), args)
    if args.export_onnx:
        export.write_by_parts(agent, Path(str(args.evaluate)))
    return score(agent, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

TASKS: cli.Table = {"dm_control/*": {"frame_stack": 3, "ent_coef": 0.0}}  # one picture shows no motion
FAST: cli.Table = {
    "*": {
        "total_timesteps": 150_000,
        "bf16": True,
        "num_envs": 32,
        "num_steps": 32,
        "channels": 16,
        "hidden_size": 128,
        "learning_rate": 1e-3,
        "update_epochs": 3,
    },
    "dm_control/*": {"screen_size": 48, "num_envs": 8, "num_steps": 256, "num_minibatches": 8, "update_epochs": 4},
    "dm_control/cartpole-*": {"total_timesteps": 300_000, "learning_rate": 6e-4, "gamma": 0.97, "gae_lambda": 0.9},
    "*MiniGrid-*": {"total_timesteps": 300_000, "ent_coef": 0.05},  # or it may stop exploring before it is ever paid
    "*MinAtar/*": {"total_timesteps": 2_000_000, "num_envs": 128, "channels": 8, "update_epochs": 2, "ent_coef": 0.02},
    "*MinAtar/Breakout-*": {"learning_rate": 3e-3},
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    return {f"task {args.env_id}": cli.matching(TASKS, args.env_id), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
