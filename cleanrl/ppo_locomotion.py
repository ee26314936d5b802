"""PPO that makes a legged robot follow a joystick, on MuJoCo Playground: Schulman et al. 2017, arxiv.org/abs/1707.06347

The task's own reward pays a beginner to stand still. So the policy has a gait clock and is left-right symmetric, and it
trains on a reward that pays for stepping in time and brings the task's penalties in slowly. It is scored on the task's.

    python cleanrl/ppo_locomotion.py --env-id Go1JoystickFlatTerrain --preset fast    # for a CPU
    python cleanrl/ppo_locomotion.py --evaluate runs/RUN --render    # steer it with the arrow keys

The clock and the mirrored mean are ideas from github.com/kevinzakka/mjbatch, and the schedule from Holosoma.
"""

import math
import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, joystick, last_observations, playground_task, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_locomotion"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("env_name")] = "Go1JoystickFlatTerrain"  # a task that ROBOTS has
    total_timesteps: flags.Steps = 30_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 2048  # envs stepped side by side
    num_steps: flags.Count = 24  # steps per env in each iteration
    tracking_weight: flags.NonNegative = 1.5  # factor on the task's two tracking terms
    tracking_width: flags.Positive = 1.0  # factor on the width of linear tracking's bell; the ramp takes it to 1
    gait_weight: flags.NonNegative = 2.0  # weight of stepping in time with the clock...
    final_gait_weight: flags.NonNegative = 0.5  # ...which the ramp takes to this
    penalty_weight: flags.NonNegative = 0.2  # factor on the task's penalties; the ramp takes it to 1
    fall_cost: flags.NonNegative = 60.0  # what a fall costs, where a step earns about 3
    ramp_start: flags.Share = 0.12  # the share of the run at which the ramp begins...
    ramp_end: flags.Fraction = 0.42  # ...and ends
    gait_frequency: flags.NonNegative = 2.0  # the clock's cycles a second
    action_limit: flags.Positive = 2.0  # bound on actions; within 1, Go1's knees cannot keep up with the clock
    mirror: bool = True  # make the policy left-right symmetric

    hidden_sizes: list[flags.Width] = field(default_factory=lambda: [128, 128])  # of the actor, and of the critic
    initial_std: flags.Positive = 0.35  # of the exploration noise
    learning_rate: flags.Positive = 1e-3  # Adam's step size
    final_lr_share: flags.NonNegative = 0.05  # the learning rate falls linearly to this share of itself
    gamma: flags.Fraction = 0.97  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    clip_coef: flags.Positive = 0.2  # how far the probability ratio may move before clipping
    ent_coef: flags.NonNegative = 0.005  # weight of the entropy bonus; the ramp takes it to 0
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 1.0  # limit on the joint gradient norm of actor and critic

    env_kwargs: flags.Keywords = field(default_factory=dict)  # changes to the task's config
    env_backend: Literal["auto", "mujoco", "warp", "jax"] = "auto"  # the physics: C MuJoCo, Warp on a GPU, or MJX
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's
    use_domain_randomization: bool = False  # give each env a perturbed model: in training, or with --evaluate
    short_envs: flags.Share = 0.0  # share of the envs that restart after a tenth of the time limit, to practise starts

    command: tuple[float, float, float] | None = None  # with --evaluate: forward and left in m/s, and turn in rad/s
    num_eval_envs: flags.EnvCount = 32  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount = 32  # episodes per evaluation; 0 turns evaluation off
    eval_interval: flags.Natural = 5_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: flags.Natural = 5_000_000  # transitions between checkpoints; 0 saves only on stopping
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    def check(self) -> None:
        super().check()
        joystick.require_listed(self.task, ROBOTS)
        require(self.evaluate or not self.command, "--command steers a saved policy: add --evaluate RUN")
        require(self.ramp_start < self.ramp_end, "--ramp-start must be below --ramp-end")
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {batch}")
        require(self.batch_size >= 2 * self.num_minibatches, f"--num-minibatches must be at most half of {batch}")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")


def make_env(args: Args, training: bool) -> Any:
    """One of Playground's envs, functional and unbatched. Evaluation keeps the stock reward, whatever training has."""
    config = playground_task.default_config(args.task, args.env_backend)
    changes = {key: x for key, x in args.env_kwargs.items() if training or not key.startswith("reward_config.")}
    playground_task.override(config, changes)
    env: Any = playground_task.Task(args.task, config)
    env = playground_task.RecordScore(env)  # the score is taken here: wrappers added later shape only the learning
    return env


# The robots


class Robot(NamedTuple):
    """Legs are listed in pairs of a left and a right one."""

    layout: str  # the parts of its `state` observation, in order, by their names in PARTS
    leg: list[int]  # the sign that each joint of a leg takes in a mirror
    beats: list[float]  # where in the clock's cycle each foot lifts
    contacts: int  # where the feet's contacts begin in the privileged observation; their velocities follow


PARTS = {  # how a mirror changes each, as `mirror_parts` has it, and what policy.onnx says of it
    "velocity": ("vector", "the IMU's velocity in its own frame, in m/s"),
    "gyro": ("spin", "its angular velocity in that frame, in rad/s"),
    "gravity": ("vector", "the unit vector that points down, in that frame"),
    "up": ("vector", "the IMU's z axis, in the world's frame"),
    "angles": ("joints", "the joints' angles minus home, in rad"),
    "speeds": ("joints", "the joints' speeds, in rad/s"),
    "errors": ("joints", "the joints' angles minus their targets, in rad: now, and then a step earlier each time"),
    "feet": ("feet", "each foot's position in the IMU's frame, in m"),
    "action": ("joints", "not read: the policy puts its own last action here"),
    "command": ("command", "forward and left in m/s, and anticlockwise in rad/s"),
    "cos": ("legs", "the cosine of each leg's phase, by the task's own clock"),
    "sin": ("legs", "its sine"),
}
GO1 = Robot("velocity gyro gravity angles speeds action command", [-1, 1, 1], [0, 0.5, 0.5, 0], 99)
SPOT = Robot("gyro up angles errors errors errors feet action command", [-1, 1, 1], [0, 0.5, 0.5, 0], 144)
BERKELEY = Robot("velocity gyro gravity command angles speeds action cos sin", [-1, -1, 1, 1, 1, -1], [0, 0.5], 104)
ROBOTS = {
    "Go1JoystickFlatTerrain": GO1,
    "Go1JoystickRoughTerrain": GO1,
    "SpotFlatTerrainJoystick": SPOT,
    "BerkeleyHumanoidJoystickFlatTerrain": BERKELEY,
}


def mirror_parts(robot: Robot) -> dict[str, Tensor]:
    """For each part of an observation, the matrix that swaps left and right."""
    legs = torch.eye(len(robot.beats))[torch.arange(len(robot.beats)) ^ 1]
    joints = legs.kron(torch.tensor(robot.leg).float().diag())
    vector, spin, command = torch.tensor([[1.0, -1, 1], [-1, 1, -1], [1, -1, -1]]).diag_embed()
    of_legs = {"legs": legs, "feet": legs.kron(vector), "joints": joints}
    kinds = of_legs | {"vector": vector, "spin": spin, "command": command}
    return {name: kinds[kind] for name, (kind, _) in PARTS.items()}


# The reward


def training_reward(terms: dict[str, Tensor], gait: Tensor, fell: Tensor, ramp: Tensor, args: Args) -> Tensor:
    """What the learner is paid for a step. `terms` are the task's own, by name and with its weights."""
    rest = dict(terms)
    linear = rest.pop("tracking_lin_vel") ** (1 / between(args.tracking_width, 1, ramp))  # exp(-error / width)
    tracking = args.tracking_weight * (linear + rest.pop("tracking_ang_vel"))
    stepping = between(args.gait_weight, args.final_gait_weight, ramp) * gait
    bonuses = sum(term.clamp(min=0) for term in rest.values())
    penalties = between(args.penalty_weight, 1, ramp) * sum(term.clamp(max=0) for term in rest.values())
    return (tracking + stepping + bonuses + penalties).clamp(min=0) - args.fall_cost * fell  # no gain in falling early


def gait_term(clock: Tensor, next_obs: Tensor, robot: Robot) -> Tensor:
    """From 0 to 1: feet are in the air during their half of the cycle, and planted during the other."""
    beats = 2 * math.pi * clock.new_tensor(robot.beats)
    sine, cosine = clock[..., :1], clock[..., 1:]
    moving = sine**2 + cosine**2  # 1, or 0 while the clock is hidden
    swing = moving * (0.5 + sine * beats.cos() + cosine * beats.sin()).clamp(0, 1)
    contact, velocities = next_obs[..., robot.contacts :][..., : 4 * len(beats)].tensor_split([len(beats)], -1)
    slip = velocities.unflatten(-1, (-1, 3))[..., :2].square().sum(-1)
    return (swing * (1 - contact) + (1 - swing) * contact * (-slip / 0.05).exp()).mean(-1)


def ramp_at(progress: float, args: Args) -> float:
    """From 0 to 1."""
    return min(1, max(0, (progress - args.ramp_start) / (args.ramp_end - args.ramp_start)))


def between(start: float, end: float, ramp: Tensor) -> Tensor:
    return start + (end - start) * ramp


# Networks. An observation is what the actor sees, followed by what only the critic may see.


def mlp(widths: list[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ELU()])
    return layers[:-1]


class Normaliser(nn.Module):
    """A running mean and variance in float64 (Chan, Golub and LeVeque 1979)."""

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
        size = x.shape[-1]
        return ((x - self.mean[:size].float()) / (self.var[:size].float().sqrt() + 0.05)).clamp(-10, 10)


class Policy(nn.Module):
    """What acts and is exported. Its state is the clock's phase and its last action, and begins as zeros."""

    def __init__(self, sizes: Sizes, dt: float, args: Args) -> None:
        super().__init__()
        self.obs_size = sizes.obs_size
        self.state_size = 1 + sizes.action_size
        self.tick = nn.Buffer(torch.tensor(args.gait_frequency * dt))
        self.limit = nn.Buffer(torch.tensor(args.action_limit))
        self.normaliser = Normaliser(2 + sizes.critic_obs_size)
        self.actor = mlp([2 + sizes.obs_size, *args.hidden_sizes, sizes.action_size])
        for parameter in self.actor[-1].parameters():
            parameter.data *= 0.1
        self.log_std = nn.Parameter(torch.full((sizes.action_size,), math.log(args.initial_std)))

        layout = ROBOTS[args.task].layout.split()
        parts = mirror_parts(ROBOTS[args.task])
        self.mirror = args.mirror
        self.mirror_inputs = nn.Buffer(torch.block_diag(-torch.eye(2), *(parts[name] for name in layout)))
        self.mirror_actions = nn.Buffer(parts["action"])
        places = [name for name in layout for _ in parts[name]]
        require(len(places) == sizes.obs_size, f"the layout in ROBOTS has {len(places)} numbers, not {sizes.obs_size}")
        self.command_at = places.index("command")
        self.action_at = places.index("action")

    def inputs(self, obs: Tensor, state: Tensor) -> Tensor:
        """The clock, then the observation with the true last action: the task's own is a step older."""
        phase, last_action = state[:, :1], state[:, 1:]
        moving = obs[:, self.command_at :][:, :3].square().sum(-1, keepdim=True) > 1e-4
        clock = moving * torch.cat([(2 * math.pi * phase).sin(), (2 * math.pi * phase).cos()], -1)
        after = self.action_at + last_action.shape[1]
        return torch.cat([clock, obs[:, : self.action_at], last_action, obs[:, after:]], -1)

    def mean(self, inputs: Tensor) -> Tensor:
        """Halfway between the actor's answer and the mirror image of its answer in a mirrored world."""
        seen = inputs[:, : 2 + self.obs_size]
        if not self.mirror:
            return self.actor(self.normaliser(seen))
        plain, mirrored = self.actor(self.normaliser(torch.stack([seen, seen @ self.mirror_inputs])))
        return (plain + mirrored @ self.mirror_actions) / 2

    def advance(self, state: Tensor, actions: Tensor) -> Tensor:
        phase = state[:, :1] + self.tick
        return torch.cat([phase - phase.floor(), actions], -1)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.mean(self.inputs(obs, state)).clamp(-self.limit, self.limit)
        return actions, self.advance(state, actions)


class Agent(nn.Module):
    def __init__(self, sizes: Sizes, dt: float, args: Args) -> None:
        super().__init__()
        self.policy = Policy(sizes, dt, args)
        self.critic = mlp([2 + sizes.critic_obs_size, *args.hidden_sizes, 1])

    def value(self, inputs: Tensor) -> Tensor:
        return self.critic(self.policy.normaliser(inputs)).squeeze(-1)


# The maths

Rollout = dict[str, Tensor]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `make_batch` names


def compute_loss(agent: Agent, batch: Batch, ramp: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    log_std = agent.policy.log_std
    log_ratio = gaussian_log_prob(batch["samples"], agent.policy.mean(batch["inputs"]), log_std) - batch["log_probs"]
    ratio = log_ratio.exp()
    advantages = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = 0.5 * (agent.value(batch["inputs"]) - batch["returns"]).square().mean()
    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    loss = policy_loss - between(args.ent_coef, 0, ramp) * entropy + args.vf_coef * value_loss
    approx_kl = (ratio - 1 - log_ratio).mean()
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "approx_kl": approx_kl}


def gaussian_log_prob(samples: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * ((samples - mean) / log_std.exp()).square() - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)


def compute_gae(deltas: Tensor, ended: Tensor, decay: float) -> Tensor:
    """Advantages from TD errors, [step, env]. Any episode end cuts the trace."""
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay * ~ended[t] * advantages[t + 1]  # A_t = delta_t + gamma lambda A_t+1
    return advantages


# Training


@compiled(graph=False)
def act(policy: Policy, obs: Tensor, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The networks' inputs, a sample, its action, and the policy's next state."""
    inputs = policy.inputs(obs, state)
    samples = policy.mean(inputs) + policy.log_std.exp() * noise
    actions = samples.clamp(-policy.limit, policy.limit)
    return inputs, samples, actions, policy.advance(state, actions)


@compiled(graph=False)
def judge(
    policy: Policy, step: dict[str, Tensor], terms: dict[str, Tensor], ramp: Tensor, args: Args
) -> dict[str, Tensor]:
    """All that follows from a step of the envs, in one compiled call."""
    gait = gait_term(step["inputs"][:, :2], step["next_obs"], ROBOTS[args.task])
    ended = step["terminated"] | step["truncated"]
    return {
        "gait": gait,
        "rewards": training_reward(terms, gait, step["terminated"], ramp, args),
        "ended": ended,
        "next_inputs": policy.inputs(step["next_obs"], step["next_state"]),
        "memory": step["next_state"] * ~ended[:, None],
    }


@torch.no_grad()
@machine.one_torch_thread()
def roll_out(
    envs: joystick.RewardTerms, obs: Tensor, memory: Tensor, policy: Policy, ramp: Tensor, run: Run, args: Args
) -> Rollout:
    """An iteration's steps. It leaves in `obs` and `memory` what the next one starts from."""
    columns = defaultdict(list)
    for noise in torch.randn(args.num_steps, envs.num_envs, len(policy.log_std), device=obs.device):
        inputs, samples, actions, next_state = act(policy, obs, memory, noise)
        obs[:], _, terminated, truncated, info = envs.step(actions)
        step = {"inputs": inputs, "next_state": next_state, "terminated": terminated, "truncated": truncated}
        step["next_obs"] = last_observations(obs, info).contiguous()
        judged = judge(policy, step, info["terms"], ramp, args)
        envs.tally(info, {"reward/gait": judged["gait"] * envs.dt, "shaped_return": judged["rewards"] * envs.dt})
        run.record(info)
        memory[:] = judged["memory"]
        columns["inputs"].append(inputs)
        columns["next_inputs"].append(judged["next_inputs"])
        columns["samples"].append(samples)
        columns["rewards"].append(judged["rewards"])
        columns["terminated"].append(terminated)
        columns["ended"].append(judged["ended"])
    return stacked(columns)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    inputs = rollout["inputs"].flatten(0, 1)
    samples = rollout["samples"].flatten(0, 1)
    log_probs = gaussian_log_prob(samples, agent.policy.mean(inputs), agent.policy.log_std)
    values = agent.value(rollout["inputs"])
    next_values = agent.value(rollout["next_inputs"]) * ~rollout["terminated"]
    deltas = (1 - args.gamma) * rollout["rewards"] + args.gamma * next_values - values  # a value is a mean reward
    advantages = compute_gae(deltas, rollout["ended"], args.gamma * args.gae_lambda).flatten()
    return {
        "inputs": inputs,  # [transition, 2 + critic_obs_size], not normalised
        "samples": samples,  # [transition, action_size], before clipping
        "log_probs": log_probs,
        "advantages": advantages,
        "returns": advantages + values.flatten(),
    }


@compiled()
def gradient_step(agent: Agent, optimiser: Optimizer, batch: Batch, ramp: Tensor, args: Args) -> dict[str, Tensor]:
    loss, metrics = compute_loss(agent, batch, ramp, args)
    optim.descend(optimiser, loss, args.max_grad_norm)
    return {name: value.detach() for name, value in metrics.items()}


def learn(agent: Agent, optimiser: Optimizer, batch: Batch, ramp: Tensor, args: Args) -> dict[str, Tensor]:
    """Run the epochs, and return the last minibatch's metrics."""
    for _ in range(args.update_epochs):
        for rows in torch.randperm(args.batch_size, device=ramp.device).chunk(args.num_minibatches):
            metrics = gradient_step(agent, optimiser, {name: x[rows] for name, x in batch.items()}, ramp, args)
    return {f"losses/{name}": value for name, value in metrics.items()}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("memory",))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, tf32=True)
    if device.type == "cpu" and args.total_timesteps > 20_000_000:
        print("warning: on a CPU these sizes take hours. Use --preset fast.", file=sys.stderr)
    floats = (1000 + 4 * sum(args.hidden_sizes)) * args.batch_size
    machine.require_memory(4 * floats, "a rollout", "--num-envs or --num-steps", device.index)
    restarts = Restarts(args.short_envs, stagger=True)
    envs = joystick.RewardTerms(playground_vector.training_envs(make_env, args, restarts, device))
    agent = Agent(Sizes.of(envs), envs.dt, args).to(device)
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    memory = torch.zeros(envs.num_envs, agent.policy.state_size, device=device)
    modules = {"agent": agent, "optimiser": optimiser}
    state = {"modules": modules, "memory": memory, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, agent.policy, total, WARM_START, device=device) as run:
        obs, info = envs.reset(seed=args.seed)
        obs = obs.clone()  # it may be the simulator's own memory
        if not info.get("continued"):  # under --resume, the saved episodes go on if the simulator allows it
            memory.zero_()
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress)
            optim.set_learning_rate(optimiser, learning_rate)
            ramp = obs.new_tensor(ramp_at(progress, args))
            batch = make_batch(agent, roll_out(envs, obs, memory, agent.policy, ramp, run, args), args)
            metrics = learn(agent, optimiser, batch, ramp, args)
            agent.policy.normaliser.update(batch["inputs"])  # after the epochs, so that each begins at a ratio of 1
            run.log({**metrics, "charts/learning_rate": learning_rate, "charts/ramp": ramp})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent.policy, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent.policy, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(agent.policy, args, run.folder)
        run.finish()
    return run.folder


# Evaluation


def score(policy: Policy, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the stock reward without noise, with frozen statistics, on seeds of its own."""
    envs = playground_vector.evaluation_envs(make_env, args, policy.tick.device)
    if args.command or args.render:
        envs = joystick.Steered(envs, args.command or (0, 0, 0), args.render)
    with closing(joystick.RewardTerms(envs)) as envs:
        return evaluation.play(envs, evaluation.Player(policy), args, videos)


def export_onnx(policy: Policy, args: Args, folder: Path) -> None:
    robot = ROBOTS[args.task]
    parts = mirror_parts(robot)
    layout = [{"name": name, "size": len(parts[name]), "meaning": PARTS[name][1]} for name in robot.layout.split()]
    about = joystick.deployment(make_env(args, training=False))
    about |= {"observation": layout, "gait_frequency": args.gait_frequency}
    seen = slice(2, 2 + policy.obs_size)
    export.write_policy(policy, policy.normaliser.mean[seen], policy.normaliser.var[seen], folder, {"robot": about})


def load_policy(folder: str, args: Args) -> Policy:
    policy = Policy(playground_task.sizes(make_env, args), 0, args)  # the clock's tick is saved with the weights
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    device = torch_setup.set_up(args, tf32=True)
    policy = load_policy(str(args.evaluate), args).to(device)
    if args.export_onnx:
        export_onnx(policy, args, Path(str(args.evaluate)))
    return score(policy, args, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

FAST: cli.Table = {
    "*": {
        "total_timesteps": 5_000_000,
        "eval_interval": 500_000,
        "checkpoint_interval": 500_000,
        "num_envs": 64,
        "num_steps": 48,
        "short_envs": 0.25,
    },
}
TASKS: cli.Table = {  # this task has a clock and a gait term of its own
    "BerkeleyHumanoidJoystick*": {"gait_weight": 0.0, "final_gait_weight": 0.0, "gait_frequency": 0.0},
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.task) if args.preset == "fast" else {}
    return {f"task {args.task}": cli.matching(TASKS, args.task), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
