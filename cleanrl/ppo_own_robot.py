"""From a legged robot's MJCF file to a joystick policy, by PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347

The whole task is here. Feet, legs, gains, the mirror and the gait's scales are read from the file, and printed.
The policy senses only what a real robot does, and gives targets for the joints' PD servos at 50 Hz.

    python cleanrl/ppo_own_robot.py --robot unitree_g1/scene_mjx.xml --preset fast --export-onnx    # for a CPU
    python cleanrl/ppo_own_robot.py --evaluate runs/RUN --render    # steer it with the arrow keys

The rewards follow Holosoma's and mjlab's, and the mirrored mean is an idea from github.com/kevinzakka/mjbatch.
"""

import copy
import math
import sys
from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, held_commands, joystick, robots
from cleanrl_utils.envs.robot_vector import Outcome, RobotEnvs, State
from cleanrl_utils.envs.robots import PERIOD, Blueprint, Feet, Robot, Variation, into_frame
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "ppo_own_robot"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("robot")] = "unitree_go1/scene.xml"  # or --robot: an MJCF file
    randomise: bool = False  # vary masses, gains, encoders and the delay, and add pushes and uneven ground
    total_timesteps: flags.Steps = 30_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 4096  # envs stepped side by side
    num_steps: flags.Count = 24  # steps per env in each iteration
    weights: flags.Keywords = field(default_factory=dict)  # changes to WEIGHTS, as in tilt=-4 gait=[5,2]
    ramp_start: flags.Share = 0.2  # the share of the run at which the ramp begins...
    ramp_end: flags.Fraction = 0.5  # ...and ends

    # Corrections to what is printed at the start. In NAME=NUMBER, the name can be part of several, or "all".
    keyframe: str | None = None  # the one with the home pose
    home: flags.Keywords = field(default_factory=dict)  # joints' angles in that pose, in radians
    feet: str = ""  # the bodies that it stands on, between commas
    drive: str = ""  # joints to drive besides the legs, between commas; the rest are held at home
    kp: flags.Keywords = field(default_factory=dict)  # the servos' stiffness...
    kd: flags.Keywords = field(default_factory=dict)  # ...and damping, with the joint's own
    action_scale: flags.Keywords = field(default_factory=dict)  # radians; a target stays within three of these of home
    pose_weights: flags.Keywords = field(default_factory=dict)  # what it costs each joint to leave home
    phases: flags.Keywords = field(default_factory=dict)  # each foot's place in the gait's cycle, from 0 to 1
    mirror: bool = True  # make the policy left-right symmetric, if the robot is
    top_speed: flags.Positive | None = None  # of forward commands in m/s; sideways ones reach half of it
    gait_frequency: Annotated[float, flags.Range(above=0, high=10)] | None = None  # cycles a second
    step_height: flags.Positive | None = None  # metres

    hidden_sizes: list[flags.Width] = field(default_factory=lambda: [256, 128])  # of the actor, and of the critic
    initial_std: flags.Positive = 0.4  # of the exploration noise, in action scales
    marching: flags.NonNegative = 1.0  # factor on the steps and turns that the policy makes before it has learnt
    learning_rate: flags.Positive = 1e-3  # Adam's step size
    final_lr_share: flags.NonNegative = 0.05  # the learning rate falls linearly to this share of itself
    gamma: flags.Fraction = 0.97  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 8  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    clip_coef: flags.Positive = 0.2  # how far the probability ratio may move before clipping
    ent_coef: flags.NonNegative = 0.003  # weight of the entropy bonus; the ramp takes it to 0
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 1.0  # limit on the joint gradient norm of actor and critic

    env_backend: Literal["auto", "mujoco", "warp"] = "auto"  # auto: Warp to train on a GPU, and otherwise C MuJoCo
    substeps: Annotated[int, flags.Range(1, 100)] = 2  # of the physics in a training step; evaluation has the file's
    max_episode_steps: flags.Steps | None = None  # time limit; by default 1000, which is 20 seconds
    command: tuple[float, float, float] | None = None  # with --evaluate: forward and left in m/s, and turn in rad/s
    num_eval_envs: flags.EnvCount = 64  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount = 64  # episodes per evaluation; 0 turns evaluation off
    eval_interval: flags.Natural = 0  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: flags.Natural = 10_000_000  # transitions between checkpoints; 0 saves only on stopping
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def corrections(self) -> robots.Corrections:
        return robots.Corrections(**{flag.name: getattr(self, flag.name) for flag in fields(robots.Corrections)})

    def check(self) -> None:
        super().check()
        for name, value in self.weights.items():
            require(name in WEIGHTS, f"--weights has no {name}; there are {', '.join(WEIGHTS)}")
            ends = value if isinstance(value, list) and len(value) == 2 else [value]
            is_sound = all(isinstance(x, int | float) and math.isfinite(x) for x in ends)
            require(is_sound, f"--weights {name} must be a finite number, or two as in [5,2]")
        require(self.evaluate or not self.command, "--command steers a saved policy: add --evaluate RUN")
        require(self.ramp_start < self.ramp_end, "--ramp-start must be below --ramp-end")
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {batch}")
        require(self.batch_size >= 2 * self.num_minibatches, f"--num-minibatches must be at most half of {batch}")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")


# The task

WEIGHTS: dict[str, float | tuple[float, float]] = {  # per second; a pair is the weight before the ramp and after it
    "tracking": (3, 10),
    "turning": (1.5, 3),
    "pace": (1, 5),
    "gait": 5,
    "alive": 3,
    "fall": (-100, -200),
    "tilt": (-1, -8),
    "wobble": (-0.2, -1.7),
    "height": (-1, -8),
    "action_rate": (-0.02, -0.15),
    "pose": (-0.02, -0.2),
    "limits": (-0.1, -1),
    "slip": (-0.1, -1),
    "flat_feet": (-0.15, -1.5),
    "close_feet": (-1, -10),
    "rest": (0, -1),
    "lean": (0, -20),
}


class Sense(NamedTuple):
    kind: str  # how a mirror changes it; see `mirror_matrices`
    noise: float  # uniform, within this of the truth
    meaning: str  # for policy.onnx


SENSES = {  # the policy's input, in order; `Joystick.observe` has their values
    "gyro": Sense("spin", 0.2, "the base's angular velocity in its own frame, in rad/s"),
    "gravity": Sense("vector", 0.05, "the unit vector that points down, in the base's frame"),
    "angles": Sense("joints", 0.01, "the driven joints' angles minus home, in rad"),
    "speeds": Sense("joints", 1.5, "the driven joints' speeds, in rad/s"),
    "command": Sense("command", 0, "forward and left in m/s, and anticlockwise in rad/s; zero stands still"),
}


def mirror_matrices(robot: Robot) -> dict[str, Tensor]:
    """For each kind of input, the matrix that swaps left and right."""
    vector, spin, command = torch.tensor([[1.0, -1, 1], [-1, 1, -1], [1, -1, -1]]).diag_embed()
    joints = torch.eye(len(robot.home)) if robot.mirror is None else robot.mirror.cpu()
    return {"vector": vector, "spin": spin, "command": command, "joints": joints, "scalar": torch.eye(1)}


def sense_sizes(robot: Robot) -> dict[str, int]:
    return {name: len(mirror_matrices(robot)[sense.kind]) for name, sense in SENSES.items()}


def may_rest(command: Tensor, tilt: Tensor, feet: int) -> Tensor:
    """Under a zero command. A biped that tips must step again: its ankles alone may be too weak to catch it."""
    limit = 0.14 if feet == 2 else math.inf
    is_steady = tilt[:, :2].square().sum(1, keepdim=True) < limit**2
    return is_steady & (command.square().sum(1, keepdim=True) < 1e-4)


def remember(memory: Tensor, is_idle: Tensor, offsets: Tensor, tick: Tensor | float) -> Tensor:
    """What the policy keeps between steps: the clock's phase, the seconds that it has idled, and its last targets."""
    phase = memory[:, :1] + tick
    idled = is_idle * (memory[:, 1:2] + PERIOD).clamp(max=1)
    return torch.cat([phase - phase.floor(), idled, offsets], 1)


def stride(memory: Tensor) -> Tensor:
    """1 while walking. Once it may rest, the robot has half a second to stop, and its steps then die away."""
    return (2 - 2 * memory[:, 1:2]).clamp(0, 1)


def recall(memory: Tensor) -> Tensor:
    """The networks' inputs from the memory: the clock, which fades with the stride, and the last targets."""
    angle = 2 * math.pi * memory[:, :1]
    return torch.cat([stride(memory) * angle.sin(), stride(memory) * angle.cos(), memory[:, 2:]], 1)


def swing(phases: Tensor) -> Tensor:
    """A foot's height through its cycle, from 0 to 1. It is planted for the 30% around phase 0."""
    rise = ((0.7 - (2 * (phases % 1) - 1).abs()) / 0.7).clamp(min=0)
    return rise.square() * (3 - 2 * rise)


def bell(errors: Tensor, width: float) -> Tensor:
    return (-errors.square().sum(-1) / width).exp()


class Joystick:
    """All envs at once. What changes in an episode belongs in the state, which is reset and saved for you."""

    def __init__(self, robot: Robot, args: Args, training: bool) -> None:
        self.robot = robot
        self.randomise = args.randomise
        self.training = training
        self.table = WEIGHTS | (args.weights if training else {})  # scores stay comparable
        self.device = robot.home.device
        self.top = self.tensor([robot.top_speed, robot.top_speed / 2, 1])  # of the commands
        self.down = self.tensor([[0, 0, -1]])
        self.noise = self.tensor([SENSES[name].noise for name, size in sense_sizes(robot).items() for _ in range(size)])
        self.ramp = self.tensor(1)
        ends = [x if isinstance(x, list | tuple) else (x, x) for x in self.table.values()]
        self.weights = self.tensor(ends).T  # [2, term]

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, device=self.device)

    def every(self, seconds: float, count: int) -> Tensor:
        """True now and then, for each env by itself."""
        return self.uniform(0, 1, count, 1) < PERIOD / seconds

    def variation(self, count: int) -> Variation:
        robot = self.robot
        friction = self.uniform(0.4, 1.2, count)
        if not self.randomise:
            return Variation(friction if self.training else None)
        return Variation(
            friction=friction,
            masses=self.uniform(0.9, 1.1, count, robot.bodies),
            payload=self.uniform(-0.03, 0.1, count),
            centre=robot.height * self.uniform(-0.05, 0.05, count, 3),
            kp=self.uniform(0.9, 1.1, count, len(robot.ctrl)),
            kd=self.uniform(0.9, 1.1, count, len(robot.ctrl)),
        )

    def commands(self, count: int) -> Tensor:
        """Zero commands come with the ramp: a beginner would learn only to stand."""
        commands = self.top * self.uniform(-1, 1, count, 3)
        is_moving = self.uniform(0, 1, count, 1) > 0.2 * self.ramp
        return commands * is_moving

    def start(self, count: int) -> State:
        robot = self.robot
        joints = len(robot.home)
        angles = (robot.home + robot.scale * self.uniform(-0.15, 0.15, count, joints)).clamp(*robot.limits)
        qpos = robot.qpos.repeat(count, 1)
        qvel = robot.qvel.repeat(count, 1)
        qpos[:, robot.in_qpos] = angles
        position, _, velocity, _ = robot.base(qpos, qvel)
        position[:, :2] = 10 * robot.height * self.uniform(-1, 1, count, 2)
        soles = nn.functional.pad(position[:, None, :2] + robot.feet[:, :2], (0, 1))  # at a height of zero
        position[:, 2] += 0.02 * robot.height - robot.above_ground(soles).amin(1)
        velocity[:, :2] = robot.top_speed * self.uniform(-0.2, 0.2, count, 2)
        fresh = {
            "qpos": qpos,
            "qvel": qvel,
            "command": self.commands(count),
            "memory": qpos.new_zeros(count, 2 + joints),
            "pace": qpos.new_zeros(count, 3),  # the recent mean of what is commanded
            "lifts": qpos.new_zeros(count, len(robot.feet)),  # of the feet, in step heights
        }
        if self.randomise:
            fresh["bias"] = self.uniform(-0.015, 0.015, count, joints)  # of the encoders
            fresh["is_late"] = self.uniform(0, 1, count, 1) < 0.5  # whether targets arrive a step after they are sent
        return fresh

    def drive(self, state: State, targets: Tensor) -> tuple[State, Tensor]:
        if not self.randomise:
            return state, targets
        robot = self.robot
        count = len(targets)
        last_targets = robot.home + state["memory"][:, 2:]
        targets = torch.where(state["is_late"], last_targets, targets) - state["bias"]
        strongest = self.ramp * robot.top_speed * (0.5 if len(robot.feet) == 2 else 1)
        heading = self.uniform(0, 2 * math.pi, count, 1)
        push = strongest * self.uniform(0, 1, count, 1) * torch.cat([heading.cos(), heading.sin()], 1)
        qvel = state["qvel"].clone()
        qvel[:, robot.base_qvel : robot.base_qvel + 2] += self.every(7.5, count) * push
        return state | {"qvel": qvel}, targets

    def motion(self, state: State) -> dict[str, Tensor]:
        """The truth, in the base's frame."""
        robot = self.robot
        position, orientation, velocity, spin = robot.base(state["qpos"], state["qvel"])
        return {
            "gyro": spin,
            "gravity": into_frame(orientation, self.down),
            "angles": state["qpos"][:, robot.in_qpos] - robot.home,
            "speeds": state["qvel"][:, robot.in_qvel],
            "command": state["command"],
            "velocity": into_frame(orientation, velocity),
            "height": robot.above_ground(position)[:, None] / robot.height,
        }

    def observe(self, state: State) -> Tensor:
        """What the robot senses, then what the policy remembers, and then what only the critic may see."""
        now = self.motion(state)
        if self.randomise:
            now["angles"] = now["angles"] + state["bias"]
        sensed = torch.cat([now[name] for name in SENSES], 1)
        sensed = sensed + self.noise * self.uniform(-1, 1, *sensed.shape)
        hidden = [now["velocity"], now["height"], state["pace"], state["lifts"]]
        return torch.cat([sensed, recall(state["memory"]), *hidden], 1)

    def advance(self, state: State, targets: Tensor, feet: Feet, torques: Tensor) -> Outcome:
        """A step is scored against the command and the clock that the policy saw."""
        robot = self.robot
        now = self.motion(state)
        command = state["command"]
        memory = state["memory"]
        actual = torch.cat([now["velocity"][:, :2], now["gyro"][:, 2:]], 1)
        pace = state["pace"] + (actual - state["pace"]) * PERIOD / 0.25
        lifts = (robot.above_ground(feet.position) - robot.feet[:, 2]).clamp(min=0) / robot.step_height
        has_tipped = now["gravity"][:, 2] > -math.cos(math.radians(65))
        fell = has_tipped | (now["height"][:, 0] < 0.5)
        tracking = bell((actual - command)[:, :2], 0.25 * robot.top_speed**2)

        _, orientation, _, _ = robot.base(state["qpos"], state["qvel"])
        tilt = now["gravity"] - robot.upright
        gap = into_frame(orientation, feet.position[:, 0] - feet.position[:, 1])[:, 1]
        home_gap = robot.feet[0, 1] - robot.feet[1, 1]
        centre = robot.limits.mean(0)
        reach = 0.45 * (robot.limits[1] - robot.limits[0])
        wanted_lifts = stride(memory) * swing(memory[:, :1] + robot.phases)
        is_biped = len(robot.feet) == 2
        biped_at_rest = is_biped & ~command.any(1)  # idle or not, or it would lean so as to go on stepping
        should_rest = biped_at_rest | (stride(memory)[:, 0] == 0)
        terms = {
            "tracking": tracking,
            "turning": 1 / (1 + (actual - command)[:, 2].square() / 0.25),  # a bell is too flat for a twisting pelvis
            "pace": (-((pace - command) / self.top).abs() / 0.3).exp().mean(1),  # sharp, where the two above are flat
            "gait": bell(lifts - wanted_lifts, 0.15 * len(robot.feet)),
            "alive": torch.ones_like(tracking),
            "fall": (4 if is_biped else 1) * fell.float(),  # a biped would risk one for quicker tracking
            "tilt": tilt[:, :2].square().sum(1),
            "wobble": (robot.height * now["gyro"][:, :2]).square().sum(1),
            "height": (now["height"][:, 0] - 1).square(),
            "action_rate": ((targets - robot.home - memory[:, 2:]) / robot.scale).square().sum(1),
            "pose": (robot.pose_weights * now["angles"].square()).sum(1),
            "limits": ((now["angles"] + robot.home - centre).abs() - reach).clamp(min=0).sum(1),
            "slip": ((lifts < 0.05) * feet.velocity[..., :2].square().sum(2)).sum(1),
            "flat_feet": (robot.has_ankle * feet.up[..., :2].norm(dim=2)).sum(1),
            "close_feet": is_biped * (gap / home_gap < 0.6).float(),
            "rest": should_rest * now["speeds"].abs().mean(1),
            "lean": biped_at_rest * tilt[:, :2].square().sum(1),
        }
        ramped = self.weights[0].lerp(self.weights[1], self.ramp)
        weights = dict(zip(self.table, PERIOD * ramped, strict=True))
        sensed_tilt = tilt + SENSES["gravity"].noise * self.uniform(-1, 1, *tilt.shape)
        is_idle = may_rest(command, sensed_tilt, len(robot.feet))
        state = state | {
            "command": torch.where(self.every(5, len(command)), self.commands(len(command)), command),
            "memory": remember(memory, is_idle, targets - robot.home, robot.gait_frequency * PERIOD),
            "pace": pace,
            "lifts": lifts,
        }
        return Outcome(state, {name: weights[name] * term for name, term in terms.items()}, fell, tracking)


def make_envs(blueprint: Blueprint, args: Args, device: torch.device, training: bool) -> tuple[RobotEnvs, Joystick]:
    """Training has a light model, whose soles alone collide. Evaluation has the file's own, at its own time step."""
    shown = not training and (args.capture_video or args.render)
    scene = blueprint.scene(device, args.substeps if training else None, bumps=0.1 * args.randomise, meshes=shown)
    task = Joystick(scene.robot, args, training)
    files = {robots.KEPT: blueprint.packed} if training and args.save_model and not args.resume else {}
    return RobotEnvs(scene, task, args, training, sum(sense_sizes(scene.robot).values()), files), task


def ramp_at(progress: float, args: Args) -> float:
    """From 0 to 1."""
    return min(1, max(0, (progress - args.ramp_start) / (args.ramp_end - args.ramp_start)))


# Networks


def mlp(widths: list[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(linear.weight)
        layers.extend([linear, nn.Hardswish()])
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
    """What acts and is exported: from the senses and its memory, which begins as zeros, to the joints' targets."""

    def __init__(self, robot: Robot, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.obs_size = sizes.obs_size
        self.state_size = 2 + sizes.action_size
        self.tick = nn.Buffer(torch.tensor(robot.gait_frequency * PERIOD))
        self.joints = nn.Buffer(torch.stack([robot.home, robot.scale, robot.low, robot.high]).cpu())
        self.normaliser = Normaliser(sizes.critic_obs_size)
        self.actor = mlp([self.obs_size + self.state_size, *args.hidden_sizes, sizes.action_size])
        for parameter in self.actor[-1].parameters():
            parameter.data *= 0.03
        self.log_std = nn.Parameter(torch.full((sizes.action_size,), math.log(args.initial_std)))

        matrices = mirror_matrices(robot)
        of_senses = [matrices[sense.kind] for sense in SENSES.values()]
        self.mirror = robot.mirror is not None
        self.mirror_inputs = nn.Buffer(torch.block_diag(*of_senses, -torch.eye(2), matrices["joints"]))
        self.mirror_actions = nn.Buffer(matrices["joints"].clone())
        self.phases = nn.Buffer(2 * math.pi * robot.phases)
        self.lifting = nn.Buffer(args.marching * robot.lifting / robot.scale)
        self.turning = nn.Buffer(args.marching * robot.turning / robot.scale / (4 * robot.gait_frequency))
        self.upright = nn.Buffer(robot.upright.clone())
        self.sizes = sense_sizes(robot)

    def senses(self, obs: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.sizes, obs[:, : self.obs_size].split(list(self.sizes.values()), 1), strict=True))

    def march(self, obs: Tensor) -> Tensor:
        """Each foot lifts in its turn, and while it is planted it turns against the command."""
        sine, cosine = obs[:, self.obs_size : self.obs_size + 2].split(1, 1)
        lifts = (sine * self.phases.sin() - cosine * self.phases.cos()).relu()
        sweeps = sine * self.phases.cos() + cosine * self.phases.sin()
        return lifts @ self.lifting - (self.senses(obs)["command"][:, 2:] * sweeps) @ self.turning

    def mean(self, obs: Tensor) -> Tensor:
        """The march, plus the actor's answer, averaged with the image of its answer in a mirrored world."""
        seen = obs[:, : self.obs_size + self.state_size]
        if not self.mirror:
            return self.march(seen) + self.actor(self.normaliser(seen))
        plain, mirrored = self.actor(self.normaliser(torch.stack([seen, seen @ self.mirror_inputs])))
        return self.march(seen) + (plain + mirrored @ self.mirror_actions) / 2

    def targets(self, actions: Tensor) -> Tensor:
        home, scale, low, high = self.joints
        return (home + scale * actions).clamp(low, high)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.targets(self.mean(torch.cat([obs[:, : self.obs_size], recall(state)], 1)))
        senses = self.senses(obs)
        is_idle = may_rest(senses["command"], senses["gravity"] - self.upright, len(self.phases))
        return targets, remember(state, is_idle, targets - self.joints[0], self.tick)


class Agent(nn.Module):
    def __init__(self, robot: Robot, sizes: Sizes, args: Args) -> None:
        super().__init__()
        self.policy = Policy(robot, sizes, args)
        self.critic = mlp([sizes.critic_obs_size, *args.hidden_sizes, 1])

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.policy.normaliser(obs)).squeeze(-1)


# The maths

Rollout = dict[str, Tensor]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `make_batch` names


def compute_loss(agent: Agent, batch: Batch, ramp: Tensor, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    log_std = agent.policy.log_std
    log_ratio = gaussian_log_prob(batch["samples"], agent.policy.mean(batch["obs"]), log_std) - batch["log_probs"]
    ratio = log_ratio.exp()
    advantages = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = 0.5 * (agent.value(batch["obs"]) - batch["returns"]).square().mean()
    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    loss = policy_loss - args.ent_coef * (1 - ramp) * entropy + args.vf_coef * value_loss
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
def act(policy: Policy, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A sample, and its targets."""
    samples = policy.mean(obs) + policy.log_std.exp() * noise
    return samples, policy.targets(samples)


@torch.no_grad()
@machine.one_torch_thread()
def roll_out(envs: RobotEnvs, obs: Tensor, policy: Policy, run: Run, args: Args) -> tuple[Rollout, Tensor, dict]:
    """An iteration's steps, the observations that the next one starts from, and the task's metrics."""
    columns = defaultdict(list)
    for noise in torch.randn(args.num_steps, envs.num_envs, len(policy.log_std), device=obs.device):
        samples, targets = act(policy, obs, noise)
        columns["obs"].append(obs)
        obs, rewards, terminated, _, info = envs.step(targets)
        run.record(info)
        columns["next_obs"].append(info["final_obs"])
        columns["samples"].append(samples)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["ended"].append(info["_final_obs"])
        columns["terms"].append(info["terms"])
        columns["tracking"].append(info["tracking"])
    rollout = stacked(columns)
    means = rollout["terms"].mean((0, 1)) / PERIOD
    metrics = {f"reward/{name}": mean for name, mean in zip(info["names"], means, strict=True)}
    metrics["charts/tracking_share"] = rollout["tracking"].mean()
    metrics["charts/falls_per_minute"] = rollout["terminated"].float().mean() * 60 / PERIOD
    return rollout, obs, metrics


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Score a whole rollout at once, and flatten it to one row per transition."""
    obs = rollout["obs"].flatten(0, 1)
    samples = rollout["samples"].flatten(0, 1)
    log_probs = gaussian_log_prob(samples, agent.policy.mean(obs), agent.policy.log_std)
    values = agent.value(rollout["obs"])
    next_values = agent.value(rollout["next_obs"]) * ~rollout["terminated"]
    rewards = (1 - args.gamma) * rollout["rewards"] / (5 * PERIOD)  # so that values are a few units
    deltas = rewards + args.gamma * next_values - values
    advantages = compute_gae(deltas, rollout["ended"], args.gamma * args.gae_lambda).flatten()
    return {
        "obs": obs,  # [transition, critic_obs_size], not normalised
        "samples": samples,  # [transition, joint], in action scales, before clipping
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
WARM_START = WarmStart(fresh=("task", "agent.policy.joints", "agent.policy.tick"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, tf32=True)
    floats = (1000 + 4 * sum(args.hidden_sizes)) * args.batch_size
    machine.require_memory(4 * floats, "a rollout", "--num-envs or --num-steps", device.index)
    blueprint = Blueprint(robots.source(args), args.corrections)
    print(blueprint.summary())
    if device.type == "cpu" and args.num_envs > 1024:
        print("warning: these sizes are for a GPU. On a CPU, use --preset fast.", file=sys.stderr)
    envs, task = make_envs(blueprint, args, device, training=True)
    agent = Agent(task.robot, Sizes.of(envs), args).to(device)
    optimiser = optim.Adam(agent.parameters(), args.learning_rate, epsilon=1e-5)
    modules = {"agent": agent, "optimiser": optimiser}
    state = {"modules": modules, "task": task, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, agent.policy, total, WARM_START, device=device) as run:
        task.ramp.zero_()
        obs, _ = envs.reset(seed=args.seed)
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress)
            optim.set_learning_rate(optimiser, learning_rate)
            task.ramp.fill_(ramp_at(progress, args))
            rollout, obs, metrics = roll_out(envs, obs, agent.policy, run, args)
            batch = make_batch(agent, rollout, args)
            metrics |= learn(agent, optimiser, batch, task.ramp, args)
            agent.policy.normaliser.update(batch["obs"])  # after the epochs, so that each begins at a ratio of 1
            run.log({**metrics, "charts/learning_rate": learning_rate, "charts/ramp": task.ramp})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent.policy, blueprint, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent.policy, blueprint, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(agent.policy, blueprint, args, run.folder)
        run.finish()
    return run.folder


# Evaluation


@machine.one_torch_thread()
def score(policy: Policy, blueprint: Blueprint, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the whole model with the senses' noise, without exploring, on seeds of its own."""
    device = policy.tick.device if args.env_backend == "warp" else torch.device("cpu")
    policy = copy.deepcopy(policy).to(device)
    envs, _ = make_envs(blueprint, args, device, training=False)
    if args.command or args.render:
        steered = joystick.Steered(envs, args.command or (0, 0, 0), args.render)
        return evaluation.play(steered, evaluation.Player(policy), args, videos)
    scores = evaluation.play(envs, evaluation.Player(policy), args, videos)
    unfilmed = replace(args, num_eval_envs=held_commands.ENVS, capture_video=False)
    envs, task = make_envs(blueprint, unfilmed, device, training=False)
    speeds = held_commands.speeds(envs, policy, task.top, task.motion, args.seed)
    return scores._replace(numbers=scores.numbers | speeds, reported=(*scores.reported, *speeds))


def export_onnx(policy: Policy, blueprint: Blueprint, args: Args, folder: Path) -> None:
    task = Joystick(blueprint.scene(torch.device("cpu"), args.substeps).robot, args, training=False)
    layout = [{"name": name, "size": size, "meaning": SENSES[name].meaning} for name, size in policy.sizes.items()]
    about = blueprint.deployment() | {"observation": layout, "command_limits": task.top.tolist()}
    seen = slice(policy.obs_size)
    export.write_policy(policy, policy.normaliser.mean[seen], policy.normaliser.var[seen], folder, {"robot": about})


def load_policy(folder: str, args: Args) -> Policy:
    robot = Blueprint(robots.kept(folder), args.corrections).scene(torch.device("cpu"), args.substeps).robot
    policy = Policy(robot, Sizes.of_run(folder), args)
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    device = torch_setup.set_up(args, tf32=True)
    folder = str(args.evaluate)
    policy = load_policy(folder, args).to(device)
    if args.export_onnx:
        export_onnx(policy, Blueprint(robots.kept(folder), args.corrections), args, Path(folder))
    return score(policy, Blueprint(robots.source(args), args.corrections), args, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

FAST: cli.Table = {
    "*": {
        "total_timesteps": 2_500_000,
        "checkpoint_interval": 1_000_000,
        "num_envs": 192,
        "num_steps": 16,
        "num_minibatches": 4,
        "hidden_sizes": [128, 128],
    },
}
LONGER = {"two legs": 4, "--randomise": 2}  # factors on --total-timesteps


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    applies = {"two legs": robots.legs(args, args.corrections) == 2, "--randomise": args.randomise}
    if fast and applies["two legs"]:
        fast["learning_rate"] = 7e-4  # its small noise makes each step large
    reasons = [reason for reason in LONGER if applies[reason]]
    steps = fast.get("total_timesteps", Args.total_timesteps) * math.prod(LONGER[reason] for reason in reasons)
    return {"preset fast": fast, " and ".join(reasons): {"total_timesteps": steps} if reasons else {}}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
