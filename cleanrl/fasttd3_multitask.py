"""Multi-task FastTD3 on Meta-World's MT10 and MT50: Seo et al. 2025, arxiv.org/abs/2505.22642

One agent learns all the tasks. It is fasttd3_continuous_action.py with a learnt vector for each task, and with each
task's rewards scaled on their own. The tasks are those of Yu et al. 2019, arxiv.org/abs/1910.10897.

    python cleanrl/fasttd3_multitask.py --env-id MTBench-meta-world-v2-mt50    # the published sizes, for a GPU
    python cleanrl/fasttd3_multitask.py --env-id MTBench-meta-world-v2-mt10 --preset fast    # for a CPU

Departures from the authors' code: the simulator is EnvPool's Meta-World, not MTBench's, so scores are not comparable;
a time limit bootstraps from the true last observation; the reward scaler keeps a return for each env, not each task.
"""

import json
import math
import sys
import time
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import cli, distributed, export, machine, pools, run_folder, screen
from cleanrl_utils.errors import require, short_errors

ALGORITHM = "fasttd3_multitask"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "MTBench-meta-world-v2-mt10"  # or MTBench-meta-world-v2-mt50; also spelt --env_name
    agent: Literal["fasttd3", "fasttd3_simbav2"] = "fasttd3"  # the networks
    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    total_timesteps: int = 150_000  # ITERATIONS, as in FastTD3: each is one step of all --num-envs envs
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    checkpoint_path: str | None = None  # start a new run from this run folder's weights and normalisers
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    num_eval_envs: int = 4096  # evaluation envs stepped side by side
    eval_episodes: int | None = None  # episodes per evaluation; by default one per evaluation env; 0 turns it off
    eval_interval: int = 5000  # iterations between evaluations; 0 evaluates only at the end
    render_interval: int = 0  # iterations between filmed evaluations; 0 leaves it to --capture-video
    save_interval: int = 5000  # iterations between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    capture_video: bool = False  # film an env of each task in every evaluation
    export_onnx: bool = False  # write policy.onnx, from raw observation to action
    track: bool = False  # mirror the log to Weights & Biases; also spelt --use_wandb
    wandb_project_name: str = "FastTD3"  # the W&B project; also spelt --project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    device_rank: int = 0  # which GPU; under torchrun, the first one
    compile: bool = True  # compile acting, sampling and the updates; turn off to use a debugger
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"  # torch.compile's mode for the updates on a GPU
    )
    amp: bool = True  # mixed precision on a GPU
    amp_dtype: Literal["bf16", "fp16"] = "bf16"  # fp16 adds loss scaling
    torch_deterministic: bool = True  # make cuDNN deterministic
    measure_burnin: int = 3  # iterations of learning before `speed` is timed

    max_episode_steps: int = 150  # time limit, as in MTBench; Meta-World's own is 500
    num_envs: int = 4096  # envs stepped side by side, in each process
    buffer_size: int = 2048  # replay slots PER ENV
    batch_size: int = 32_768  # samples per update, the same number from each env
    num_steps: int = 8  # the n of n-step returns
    learning_starts: int = 10  # iterations before the first update
    num_updates: int = 2  # critic steps per iteration
    policy_frequency: int = 2  # critic steps per actor step
    gamma: float = 0.97  # discount factor
    tau: float = 0.1  # how far the target critics move after each critic step
    policy_noise: float = 0.001  # standard deviation of the noise on the target action
    noise_clip: float = 0.5  # limit on that noise
    use_cdq: bool = True  # clipped double Q: learn from the lower critic, not each from its own target
    disable_bootstrap: bool = False  # treat a time limit as a termination
    num_atoms: int = 101  # points of the value distribution
    v_min: float = -10.0  # its lowest point; 0 suits Meta-World, whose rewards are never negative
    v_max: float = 10.0  # its highest point; the task's values must fit below it
    std_min: float = 0.001  # each episode's exploration noise is drawn from here...
    std_max: float = 0.4  # ...to here
    critic_learning_rate: float = 3e-4  # at the start of the cosine schedule
    critic_learning_rate_end: float = 3e-4  # at its end
    actor_learning_rate: float = 3e-4  # at the start of the cosine schedule
    actor_learning_rate_end: float = 3e-4  # at its end
    weight_decay: float = 0.1  # AdamW's decay, on all parameters
    saturation_penalty: float = 0.0  # cost of the actor's squared output before tanh, where gradients can vanish
    use_grad_norm_clipping: bool = False  # clip gradients to --max-grad-norm
    max_grad_norm: float = 0.0  # 0 does not clip
    critic_hidden_dim: int = 1024  # width of each critic
    actor_hidden_dim: int = 512  # width of the actor
    init_scale: float = 0.01  # standard deviation of the plain actor's last weights
    critic_num_blocks: int = 2  # residual blocks in each SimbaV2 critic
    actor_num_blocks: int = 1  # residual blocks in the SimbaV2 actor
    task_embedding_dim: int = 32  # size of the learnt vector that stands for a task
    obs_normalization: bool = True  # standardise observations
    reward_normalization: bool = True  # scale each task's rewards so that returns fit between --v-min and --v-max

    def check(self) -> None:
        """Refuse impossible values."""
        require(self.env_id in TASK_SETS, f"--env-id must be {' or '.join(TASK_SETS)}, not {self.env_id}")
        require(self.num_envs >= len(TASK_SETS[self.env_id]), "--num-envs must be at least the number of tasks")
        require(self.task_embedding_dim > 0, "--task-embedding-dim must be above 0")
        require(self.max_episode_steps <= 500, "--max-episode-steps must be at most 500")
        counts = ("total_timesteps", "num_envs", "num_eval_envs", "batch_size", "num_steps", "num_updates")
        for name in (*counts, "policy_frequency", "max_episode_steps", "critic_learning_rate", "actor_learning_rate"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name, value in vars(self).items():
            if type(value) in (int, float) and name not in ("v_min", "v_max"):
                require(0 <= value < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "tau"):
            require(getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        for name in ("num_atoms", "critic_hidden_dim", "actor_hidden_dim"):
            require(getattr(self, name) >= 4, f"{cli.flag(name)} must be at least 4")
        require(-math.inf < self.v_min < self.v_max < math.inf, "--v-min must be below --v-max")
        require(self.v_min <= 0 < self.v_max or not self.reward_normalization, "--v-min and --v-max must enclose 0")
        require(self.std_min <= self.std_max, "--std-min must be at most --std-max")
        require(self.buffer_size >= self.num_steps, "--buffer-size must be at least --num-steps")
        needs_episodes = self.evaluate or self.capture_video or self.render_interval
        require(self.eval_episodes != 0 or not needs_episodes, "--eval-episodes must be above 0")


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
TASKS = {"MTBench-meta-world-v2-mt50": {"num_envs": 8192, "num_eval_envs": 8192, "gamma": 0.99}}
FAST = {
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
}
FAST_SIMBA = {"critic_hidden_dim": 64, "actor_hidden_dim": 64}  # its blocks are 4 times as wide


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    chosen = {f"task {args.env_id}": TASKS[args.env_id]} if args.env_id in TASKS else {}
    if args.preset == "fast":
        chosen["preset fast"] = FAST | (FAST_SIMBA if args.agent == "fasttd3_simbav2" else {})
    return chosen


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments. An observation is Meta-World's, goal included, followed by a one-hot task. Env i has task i mod T.

STATE_SIZE, FPS, ENV_BYTES = 39, 80, 23_000_000


class MetaWorld:
    """An EnvPool for each task, all stepping at once. Resets are explicit, so no step is a reset."""

    def __init__(self, tasks: list[str], seeds: np.ndarray, rendering: bool = False) -> None:
        self.shares = [np.arange(first, len(seeds), len(tasks)) for first in range(min(len(tasks), len(seeds)))]
        options: dict[str, Any] = {"partially_observable": False, "max_episode_steps": 501}  # `Envs` keeps the limit
        if rendering:
            options |= {"render_mode": "rgb_array", "render_width": 128, "render_height": 128}
        self.pools = [
            pools.make(f"MetaWorld/{task}-v3", seeds[share].tolist(), **options)
            for task, share in zip(tasks, self.shares, strict=False)
        ]
        self.obs = np.zeros((len(seeds), STATE_SIZE + len(tasks)), np.float32)
        self.obs[:, STATE_SIZE:] = np.eye(len(tasks))[np.arange(len(seeds)) % len(tasks)]

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        """The observations, the rewards, and which envs are succeeding. No task terminates."""
        for pool, share in zip(self.pools, self.shares, strict=True):
            pool.send(actions[share].clip(-1, 1))
        rewards, success = np.zeros((2, len(actions)), np.float32)
        for pool, share in zip(self.pools, self.shares, strict=True):
            obs, reward, _, _, info = pool.recv()
            ids = share[info["env_id"]]
            self.obs[ids, :STATE_SIZE], rewards[ids], success[ids] = obs, reward, info["success"]
        return [self.obs, rewards, success > 0]

    def reset(self, ended: np.ndarray) -> np.ndarray:
        for pool, share in zip(self.pools, self.shares, strict=True):
            if ended[share].any():
                obs, info = pool.reset(np.flatnonzero(ended[share]).astype(np.int32))
                self.obs[share[info["env_id"]], :STATE_SIZE] = obs
        return self.obs

    def render(self) -> np.ndarray:
        """The first env of each task, in rows of five."""
        frames = [pool.render([0])[0] for pool in self.pools]
        frames += [frames[0] * 0] * (-len(frames) % 5)
        return np.vstack([np.hstack(frames[i : i + 5]) for i in range(0, len(frames), 5)])


def end_episodes(
    before: tuple[Tensor, Tensor, Tensor], obs: Tensor, rewards: Tensor, terminated: Tensor, time_limit: Tensor | int
) -> dict[str, Tensor]:
    """Settle a step, given the (observation, return, length) before it. A broken env is cut at its last good state."""
    broken = ~((obs.abs() < 1e10).all(1) & (rewards.abs() < 1e10))  # NaN, or beyond what MuJoCo calls a number
    rewards, terminated = torch.where(broken, 0, rewards), terminated & ~broken
    step = {"next_obs": torch.where(broken[:, None], before[0], obs), "rewards": rewards, "terminated": terminated}
    step |= {"returns": before[1] + rewards, "lengths": before[2] + 1, "broken": broken}
    return step | {"ended": terminated | broken | (step["lengths"] >= time_limit)}


class Envs:
    """Episodes of all the tasks: their seeds, time limits and scores, on the learner's device."""

    def __init__(self, args: Args, device: torch.device, training: bool) -> None:
        self.tasks, self.device, self.training = TASK_SETS[args.env_id], device, training
        self.count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.obs_size = self.critic_obs_size = STATE_SIZE + len(self.tasks)
        self.action_size, self.time_limit = 4, args.max_episode_steps
        alive = self.count if training or args.evaluate else self.count + args.num_envs
        machine.require_memory(alive * ENV_BYTES, "Meta-World", "--num-envs and --num-eval-envs, or use --preset fast")
        self.entropy = [args.seed, distributed.rank(), int(training)]
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)

    def start(self, epoch: int = 0, rendering: bool = False) -> None:
        """New simulators, with seeds of their own for each run, process, purpose and epoch."""
        self.rng = np.random.default_rng([*self.entropy, epoch])
        self.sim = MetaWorld(self.tasks, self.rng.integers(2**31, size=self.count), rendering)
        self.restart()

    def restart(self) -> None:
        """New episodes in every env. In training these first ones are cut short at random, as in MTBench."""
        self.obs = torch.tensor(self.sim.reset(np.ones(self.count, bool)), device=self.device)
        self.returns, self.lengths = torch.zeros(2, self.count, device=self.device)
        elapsed = self.training * self.rng.integers(self.time_limit, size=self.count)
        self.limits = torch.tensor(self.time_limit - elapsed, device=self.device)
        self.one_hot = self.obs[:, STATE_SIZE:]

    @machine.one_torch_thread()
    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """The transition, whose `next_obs` is the true last one where an episode ended. Those envs start again."""
        obs, rewards, success = (torch.tensor(x, device=self.device) for x in self.sim.step(actions.cpu().numpy()))
        step = end_episodes(
            (self.obs, self.returns, self.lengths), obs, rewards, torch.zeros_like(success), self.limits
        )
        step |= {"obs": self.obs, "actions": actions, "success": success & ~step["broken"], "scored": step["ended"]}
        self.obs, self.returns, self.lengths = obs, step["returns"], step["lengths"]
        if step["ended"].any():
            step["scored"] = step["ended"] & (self.limits == self.time_limit)
            self.obs = torch.tensor(self.sim.reset(step["ended"].cpu().numpy()), device=self.device)
            self.returns, self.lengths = (torch.where(step["ended"], 0, x) for x in (self.returns, self.lengths))
            self.limits = torch.where(step["ended"], self.time_limit, self.limits)
            self.nonfinite_resets += step["broken"].sum()
        return step


# Networks


def plain_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    widths, layers = (inputs, hidden, hidden // 2, hidden // 4), nn.Sequential()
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
        self.gain, self.factor = nn.Parameter(torch.full((size,), init * scale)), init / scale

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.gain * self.factor).to(x.dtype)


class SimbaBlock(nn.Module):
    """A step along the unit sphere, towards the output of a wide layer."""

    def __init__(self, hidden: int, blocks: int) -> None:
        super().__init__()
        gain = math.sqrt(2 / hidden) / 2
        self.widen = nn.Sequential(orthogonal(hidden, 4 * hidden), Scaler(4 * hidden, gain, gain), nn.ReLU())
        self.narrow, self.step_size = orthogonal(4 * hidden, hidden), Scaler(hidden, 1 / (blocks + 1), hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return unit_length(x + self.step_size(unit_length(self.narrow(self.widen(x) + 1e-8)) - x))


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


class Normaliser(nn.Module):
    """A running mean and population variance in float64, shared by all processes."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(size).double()), nn.Buffer(torch.ones(size).double())
        self.count, self.enabled = nn.Buffer(torch.zeros(1).double()), enabled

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
        self.mean, self.count = (nn.Buffer(torch.zeros(tasks).double()) for _ in range(2))
        self.var, self.largest = nn.Buffer(torch.ones(tasks).double()), nn.Buffer(torch.zeros(tasks))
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

    def forward(self, rewards: Tensor, one_hot: Tensor) -> Tensor:
        divisors = torch.maximum(self.var.float().sqrt() + 1e-8, self.largest / self.support_limit) + 1e-8
        return rewards / divisors[one_hot.argmax(1)]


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
        self.obs_size, self.normaliser = obs_size, Normaliser(obs_size, args.obs_normalization)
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
        self.embedding, sizes = TaskEmbedding(args), (inputs, args.critic_hidden_dim, args.num_atoms)
        self.networks = nn.ModuleList(
            plain_network(*sizes) if args.agent == "fasttd3" else SimbaNetwork(*sizes, args.critic_num_blocks)
            for _ in range(2)
        )

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([self.embedding(obs), actions], dim=1)
        return torch.stack([network(inputs) for network in self.networks]).float()


class Agent(nn.Module):
    """The weights and statistics, which are the same in every process."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.policy = Policy(obs_size, action_size, args)
        self.critics = Critics(STATE_SIZE + args.task_embedding_dim + action_size, args)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.reward_scaler = RewardScaler(obs_size - STATE_SIZE, min(-args.v_min or math.inf, args.v_max))
        self.support = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.num_atoms), persistent=False)


# The maths


class Replay:
    """A ring of [slot, env] on the device. Each observation is stored once, since the critics' holds the actor's."""

    def __init__(self, envs: Envs, args: Args) -> None:
        widths = {"obs": [envs.critic_obs_size], "next_obs": [envs.critic_obs_size], "actions": [envs.action_size]}
        self.slots = min(args.buffer_size, args.total_timesteps)
        self.bytes = self.slots * envs.count * (4 * (2 * envs.critic_obs_size + envs.action_size + 1) + 2)
        machine.require_memory(self.bytes, "the replay buffer", "--buffer-size or --num-envs", envs.device.index)
        self.columns = {
            name: torch.empty(self.slots, envs.count, *widths.get(name, []), dtype=dtype, device=envs.device)
            for dtype, names in ((torch.float32, [*widths, "rewards"]), (torch.bool, ["terminated", "ended"]))
            for name in names
        }
        self.written = 0

    def add(self, step: dict[str, Tensor]) -> None:
        for name, column in self.columns.items():
            column[self.written % self.slots] = step[name]
        self.written += 1

    def cut(self) -> None:
        """End every episode at the newest slot, as a time limit would."""
        self.columns["ended"][(self.written - 1) % self.slots] = True

    def state_dict(self) -> dict[str, Any]:
        """The filled slots, in pieces, so that restoring them does not hold the buffer twice."""
        pieces = {name: list(column[: self.written].cpu().chunk(16)) for name, column in self.columns.items()}
        return {"written": self.written, "pieces": pieces}

    def restore(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, pieces in state["pieces"].items():
            end = min(self.written, self.slots)
            while pieces:
                self.columns[name][end - len(pieces[-1]) : end] = torch.from_numpy(pieces[-1])
                end -= len(pieces.pop())


def sample_windows(
    columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> dict[str, Tensor]:
    """An n-step transition per number in `uniform` [sample, env]. It stops at an episode's end or the newest slot."""
    (slots, count), offsets = columns["ended"].shape, torch.arange(args.num_steps, device=uniform.device)
    youngest = torch.where(full, 0, args.num_steps - 1)  # until the ring is full, every window has room for n slots
    ages = youngest + (uniform.double() * (written.clamp(max=slots) - youngest)).long().flatten()
    env = torch.arange(count, device=uniform.device).repeat(len(uniform))
    window = (written - 1 - (ages[:, None] - offsets).clamp(min=0)) % slots  # [sample, n]
    stops = columns["ended"][window, env[:, None]] | (offsets >= ages[:, None])
    last_offset = torch.where(stops, offsets, args.num_steps - 1).amin(1)
    first, last = window[:, 0], (window[:, 0] + last_offset) % slots
    rewards = torch.where(offsets <= last_offset[:, None], columns["rewards"][window, env[:, None]], 0)
    no_future = columns["ended" if args.disable_bootstrap else "terminated"][last, env]
    return {
        "obs": columns["obs"][first, env],
        "actions": columns["actions"][first, env],
        "rewards": (args.gamma**offsets * rewards).sum(1),
        "discounts": torch.where(no_future, 0, args.gamma ** (last_offset + 1)),
        "next_obs": columns["next_obs"][last, env],
    }


def project_distribution(probabilities: Tensor, values: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share each probability between the two atoms around its value (Bellemare et al. 2017). [..., atom]"""
    atoms = probabilities.shape[-1]
    position = ((values - v_min) * ((atoms - 1) / (v_max - v_min))).clamp(0, atoms - 1).expand_as(probabilities)
    below = position.floor().clamp(max=atoms - 2)
    upper_share = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities - upper_share)
    return projected.scatter_add(-1, below.long() + 1, upper_share)


def critic_loss(agent: Agent, batch: dict[str, Tensor], noise: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """The sum of the critics' cross-entropies, and the mean of the first target for each sample."""
    with torch.no_grad():
        noise = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
        next_actions = (agent.policy.actor(batch["next_obs"]) + noise).clamp(-1, 1)  # there is no target actor
        probabilities = agent.targets(batch["next_critic_obs"], next_actions).softmax(-1)
        values = (batch["rewards"][:, None] + batch["discounts"][:, None] * agent.support).clamp(args.v_min, args.v_max)
        means = (probabilities * values).sum(-1, keepdim=True)  # projection keeps them
        if args.use_cdq:
            probabilities = torch.where(means[0] < means[1], probabilities[0], probabilities[1])
        targets = project_distribution(probabilities, values, args.v_min, args.v_max)
    log_probabilities = agent.critics(batch["critic_obs"], batch["actions"]).log_softmax(-1)
    return -(targets * log_probabilities).sum(-1).mean(-1).sum(), means[0]


def actor_loss(agent: Agent, batch: dict[str, Tensor], args: Args) -> Tensor:
    before_tanh = agent.policy.actor[:-1](batch["obs"]).float()
    values = (agent.critics(batch["critic_obs"], before_tanh.tanh()).softmax(-1) * agent.support).sum(-1)
    values = torch.minimum(values[0], values[1]) if args.use_cdq else values.mean(0)
    return (args.saturation_penalty * before_tanh.square().sum(-1) - values).mean()


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class AdamW(nn.Module):
    """AdamW (Loshchilov and Hutter 2019) with clipping and fp16's loss scaling. It compiles into the loss's graph."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.first, self.second = (
            nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in network.parameters())
            for _ in range(2)
        )
        self.steps, self.lr = nn.Buffer(torch.zeros((), dtype=torch.int64)), nn.Buffer(torch.zeros(()))
        self.loss_scale = nn.Buffer(torch.tensor(2.0**16))

    def minimise(self, loss: Tensor, network: nn.Module, args: Args, scaled: bool = False) -> Tensor:
        """Take one step, and return the gradient's norm. A scaled step that overflows changes only the scale."""
        parameters = list(network.parameters())
        grads = distributed.average(list(torch.autograd.grad(loss * self.loss_scale if scaled else loss, parameters)))
        with torch.no_grad():
            grads = [grad / self.loss_scale for grad in grads] if scaled else grads
            norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
            if args.use_grad_norm_clipping and args.max_grad_norm:
                grads = [grad * (args.max_grad_norm / (norm + 1e-6)).clamp(max=1) for grad in grads]
            go: Any = norm.isfinite() if scaled else 1
            if scaled:  # the scale halves on an overflow, and doubles over 2000 steps without one
                self.loss_scale.mul_(torch.where(go, 2 ** (1 / 2000), 0.5))
                grads = [torch.where(go, grad, 0) for grad in grads]
            self.steps.add_(go)
            lr, steps = self.lr * go, self.steps.clamp(min=1)
            step_size, second_correction = lr / (1 - 0.9**steps), 1 / (1 - 0.999**steps)
            for parameter, grad, first, second in zip(parameters, grads, self.first, self.second, strict=True):
                first.lerp_(grad, go * (1 - 0.9))
                second.lerp_(grad.square(), go * (1 - 0.999))
                parameter.mul_(1 - lr * args.weight_decay)
                parameter.sub_(step_size * first / ((second * second_correction).sqrt() + 1e-8))
        return norm


# Training. These four functions are what is compiled. Random numbers come in as arguments, so that compiled and eager
# runs use the same ones.


def precision(args: Args, like: Tensor) -> torch.autocast:
    dtype = torch.bfloat16 if args.amp_dtype == "bf16" else torch.float16
    return torch.autocast(like.device.type, dtype, enabled=args.amp and like.is_cuda)


@torch.no_grad()
def act(policy: Policy, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    policy.normaliser.update(obs[:, : policy.obs_size])
    with precision(args, obs):
        return policy(obs[:, : policy.obs_size]) + noise


@torch.no_grad()
def make_batch(
    agent: Agent, columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> dict[str, Tensor]:
    """Sample, add the observations to the statistics, and normalise."""
    batch = sample_windows(columns, written, uniform, full, args)
    raw = torch.cat([batch["obs"], batch["next_obs"]])
    agent.policy.normaliser.update(raw)
    batch["raw_rewards"] = batch["rewards"]
    if args.reward_normalization:
        batch["rewards"] = agent.reward_scaler(batch["rewards"], batch["obs"][:, STATE_SIZE:])
    obs, next_obs = agent.policy.normaliser(raw).chunk(2)
    return batch | {"obs": obs, "critic_obs": obs, "next_obs": next_obs, "next_critic_obs": next_obs}


CRITIC_METRICS = ("qf_loss", "qf_max", "qf_min", "critic_grad_norm", "buffer_rewards")
ACTOR_METRICS = ("actor_loss", "actor_grad_norm")


def critic_step(agent: Agent, optimiser: AdamW, batch: dict[str, Tensor], noise: Tensor, args: Args) -> Tensor:
    with precision(args, noise):
        loss, means = critic_loss(agent, batch, noise, args)
    norm = optimiser.minimise(loss, agent.critics, args, args.amp and args.amp_dtype == "fp16" and loss.is_cuda)
    with torch.no_grad():
        for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            target.lerp_(online, args.tau)
    return torch.stack([loss.detach(), means.max(), means.min(), norm, batch["raw_rewards"].mean()])


def actor_step(agent: Agent, optimiser: AdamW, batch: dict[str, Tensor], args: Args) -> Tensor:
    with precision(args, batch["obs"]):
        loss = actor_loss(agent, batch, args)
    norm = optimiser.minimise(loss, agent.policy, args, args.amp and args.amp_dtype == "fp16" and loss.is_cuda)
    return torch.stack([loss.detach(), norm])


class Learner:
    """One process's share of a run: the two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, Envs(args, device, training=True)
        self.replay = Replay(self.envs, args)
        torch.manual_seed(int(np.random.SeedSequence([args.seed, distributed.rank()]).generate_state(1)[0]))
        self.agent = Agent(self.envs.obs_size, self.envs.action_size, args)
        self.critic_adam, self.actor_adam = AdamW(self.agent.critics), AdamW(self.agent.policy)
        self.modules = nn.ModuleDict({"agent": self.agent, "critic": self.critic_adam, "actor": self.actor_adam})
        distributed.copy_from_rank_zero(self.modules.to(device))
        self.noise_scales, self.discounted_returns = self.draw_noise_scales(), torch.zeros(args.num_envs, device=device)
        self.iteration, self.updates, self.refill = 0, 0, 0
        self.metrics: dict[tuple[str, ...], Tensor] = {}
        self.compiled = args.compile and machine.can_compile()

        def compiled(function: Any, mode: str) -> Any:
            return machine.compile_torch(function, device.type == "cuda", mode) if self.compiled else function

        self.act, self.make_batch = compiled(act, "default"), compiled(make_batch, "default")
        self.critic_step, self.actor_step = (compiled(step, args.compile_mode) for step in (critic_step, actor_step))

    def draw_noise_scales(self) -> Tensor:
        return torch.empty(self.args.num_envs, 1, device=self.device).uniform_(self.args.std_min, self.args.std_max)

    def collect(self) -> dict[str, Tensor]:
        """One step of every env, into the replay buffer."""
        noise = self.noise_scales * torch.randn(self.envs.count, self.envs.action_size, device=self.device)
        step = self.envs.step(self.act(self.agent.policy, self.envs.obs, noise, self.args))
        self.replay.add(step)
        self.noise_scales = torch.where(step["ended"][:, None], self.draw_noise_scales(), self.noise_scales)
        if self.args.reward_normalization:
            returns = self.args.gamma * self.discounted_returns + step["rewards"]
            self.agent.reward_scaler.update(returns, self.envs.one_hot)
            self.discounted_returns = torch.where(step["ended"], 0, returns)
        return step

    def sample(self) -> dict[str, Tensor]:
        uniform = torch.rand(max(1, self.args.batch_size // self.envs.count), self.envs.count, device=self.device)
        written = torch.full((), self.replay.written, device=self.device)
        return self.make_batch(
            self.agent, self.replay.columns, written, uniform, written >= self.args.buffer_size, self.args
        )

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, self.critic_adam, batch, noise, args).clone()
        self.agent.critics.embedding.limit_length()
        if self.updates % args.policy_frequency == 0:
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, self.actor_adam, batch, args).clone()
            self.agent.policy.embedding.limit_length()

    def iterate(self) -> dict[str, Tensor]:
        """Collect and learn. On a GPU nothing in here waits for a result."""
        args, step, progress = self.args, self.collect(), self.iteration / self.args.total_timesteps
        self.critic_adam.lr.fill_(cosine(args.critic_learning_rate, args.critic_learning_rate_end, progress))
        self.actor_adam.lr.fill_(cosine(args.actor_learning_rate, args.actor_learning_rate_end, progress))
        if self.iteration > args.learning_starts and self.replay.written >= args.num_steps:
            for _ in range(args.num_updates):
                self.update(self.sample())
        self.iteration += 1
        return step

    def read_metrics(self) -> dict[str, float]:
        """The latest metrics under their published names. Stops the run if it has diverged."""
        metrics = {k: x for names, values in self.metrics.items() for k, x in zip(names, values.tolist(), strict=True)}
        finite = torch.stack([x.isfinite().all() for x in self.agent.state_dict().values()]).all()
        require(finite, "the loss is no longer finite; the last good checkpoint is kept. Try lower learning rates")
        return metrics | {"critic_lr": self.critic_adam.lr.item(), "actor_lr": self.actor_adam.lr.item()}

    def state_dict(self) -> dict[str, Any]:
        """Complete on rank 0, which gathers what each process has of its own."""
        rng = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
        own: dict[str, Any] = {"rng": {self.device.type: rng}, "noise_scales": self.noise_scales.cpu()}
        own["nonfinite_resets"] = self.envs.nonfinite_resets.item()
        keep = self.args.save_replay or self.replay.bytes * distributed.size() <= 2e9
        own["replay"] = self.replay.state_dict() if keep else None
        counters = {"iteration": self.iteration, "updates": self.updates}
        counters["refill"] = max(self.refill, min(self.replay.written, self.replay.slots))
        return {"modules": self.modules.state_dict(), "counters": counters, "ranks": distributed.gather(own)}

    def restore(self, saved: dict[str, Any]) -> None:
        count = len(saved["ranks"])
        require(count == distributed.size(), f"--resume: this run needs torchrun --nproc-per-node {count}")
        own = saved["ranks"][distributed.rank()]
        load_weights(self.modules, saved["modules"])
        vars(self).update(saved["counters"])
        self.noise_scales.copy_(torch.from_numpy(own["noise_scales"]))
        if (rng := own["rng"].get(self.device.type)) is not None:
            (torch.cuda if self.device.type == "cuda" else torch).set_rng_state(torch.from_numpy(rng))
        if own["replay"]:
            self.replay.restore(own["replay"])
        print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
        self.envs.nonfinite_resets += own["nonfinite_resets"]
        self.envs.start(epoch=self.iteration)
        self.replay.cut()


def load_weights(module: nn.Module, arrays: dict[str, np.ndarray], prefix: str = "") -> None:
    names = [name for name in arrays if name.startswith(prefix)]
    module.load_state_dict({name.removeprefix(prefix): torch.from_numpy(arrays[name]) for name in names})


def warm_start(agent: Agent, folder: str, args: Args) -> None:
    """Take another run's weights and normalisers."""
    config = run_folder.read_config(Path(folder), "--checkpoint-path")
    require(config["algorithm"] == ALGORITHM, f"--checkpoint-path {folder} was written by {config['script']}")
    for name in ("agent", "critic_hidden_dim", "actor_hidden_dim", "num_atoms", "v_min", "v_max", "obs_normalization"):
        require(
            config["args"][name] == getattr(args, name),
            f"--checkpoint-path needs {cli.flag(name)} {config['args'][name]}",
        )
    with run_folder.restoring(folder, "checkpoint") as saved:
        load_weights(agent, saved["modules"], "agent.")


def prepare(args: Args) -> torch.device:
    """Check whatever would otherwise fail only once the work is done, and choose the device."""
    args.check()
    require(not (args.render and args.capture_video), "give --render or --capture-video, not both")
    filming = args.capture_video or bool(args.render_interval and not args.evaluate)
    machine.choose_gl(filming, args.render)
    if args.export_onnx:
        export.require_onnx()
    device = distributed.choose_device(args.cuda, args.device_rank)
    if filming or args.render:
        with export.checking_video():
            (sim := MetaWorld(["Reach"], np.zeros(1, int), rendering=True)).reset(np.ones(1, bool))
            sim.render()
    torch.set_num_threads(machine.cores())
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return device


def train(args: Args) -> Path | None:
    """Train, or continue `args.resume`, and return the run folder. Under torchrun, only rank 0 has one."""
    device = prepare(args)
    with distributed.joined(device):
        if device.type == "cpu" and args.batch_size * args.critic_hidden_dim**2 > 4e9:
            print("warning: on a CPU these sizes take seconds per update. Use --preset fast.", file=sys.stderr)
        print("These are MTBench's tasks on EnvPool's Meta-World: scores are not comparable with published ones.")
        learner = Learner(args, device)
        eval_envs = Envs(args, device, training=False) if args.eval_episodes != 0 else None
        if args.resume:
            with run_folder.restoring(args.resume, "checkpoint") as saved:
                learner.restore(saved)
            del saved
        else:
            if args.checkpoint_path:
                warm_start(learner.agent, args.checkpoint_path, args)
            learner.envs.start()
        setup: dict[str, Any] = {"device": str(device), "backend": "envpool"}
        setup |= {"compiled": learner.compiled, "processes": distributed.size()}
        setup |= {"time_limit": learner.envs.time_limit, "replay_gb": float(f"{learner.replay.bytes / 1e9:.3g}")}
        total = args.total_timesteps * args.num_envs * distributed.size()
        with distributed.on_rank_zero(run_folder.open_run(args, ALGORITHM, __file__, total, **setup)) as run:
            learn(learner, eval_envs, run, args)
        return run.folder if run else None


def learn(learner: Learner, eval_envs: Envs | None, run: run_folder.Run | None, args: Args) -> None:
    """The loop. Every process takes the same branches, since most of them exchange something."""
    per_iteration, policy = args.num_envs * distributed.size(), learner.agent.policy
    unlogged: list[Tensor] = []  # [ended, return, length] of each step, left on the device until it is time to log
    timed_from: tuple[int, float] | None = None

    def due(interval: int) -> bool:
        return interval > 0 and learner.iteration % interval == 0

    def stopping() -> bool:
        return distributed.anyone(run and run.stop_signal)

    def log_episodes() -> None:
        ranks = distributed.gather(torch.stack(unlogged).cpu()) if unlogged else []
        if run and ranks:
            ended, returns, lengths = torch.cat(ranks, dim=2).transpose(0, 1).flatten(1)  # in order of transition
            for i in ended.nonzero().flatten().tolist():
                step = learner.iteration * per_iteration - len(ended) + i + 1
                run.logger.episode(step, returns[i].item(), int(lengths[i]))
        unlogged.clear()

    def log(values: dict[str, float]) -> None:
        log_episodes()
        if run:
            run.logger.scalars(learner.iteration * per_iteration, values)

    def save() -> None:
        log_episodes()
        learner.read_metrics()
        state = learner.state_dict() if args.save_model else {}
        if run:
            run.save(learner.iteration * per_iteration, state, policy.state_dict())

    def log_evaluation(film: bool) -> float | None:
        if not eval_envs:
            return None
        video = run.folder / "videos" / f"step-{learner.iteration * per_iteration}.mp4" if run and film else None
        results = play(policy, eval_envs, args, video)
        score, length, _ = (distributed.reduce(results.mean(1)) / distributed.size()).tolist()
        rates = success_rates(distributed.reduce(results[2]) / distributed.size(), eval_envs)
        values = {"eval/episodic_return": score, "eval_avg_return": rates["success_rate"], "eval_avg_length": length}
        log(values | {f"eval/{name}": rate for name, rate in rates.items()})
        return float(score)

    if learner.replay.written < learner.refill:
        print(
            f"The replay buffer was not saved (see --save-replay): refilling it with {learner.refill} uncounted steps."
        )
        while learner.replay.written < learner.refill and not stopping():
            learner.collect()
    if not args.resume:
        save()
    while learner.iteration < args.total_timesteps and not stopping():
        step = learner.iterate()
        unlogged.append(torch.stack([step["scored"], step["returns"], step["lengths"]]))
        last = learner.iteration == args.total_timesteps
        if not timed_from and learner.metrics and learner.iteration > args.learning_starts + args.measure_burnin:
            timed_from = learner.iteration, time.monotonic()
        if due(100) or last:
            metrics = learner.read_metrics() | {"env_rewards": step["rewards"].mean().item()}
            metrics["frame"] = learner.iteration * per_iteration
            metrics["charts/nonfinite_resets"] = distributed.reduce(learner.envs.nonfinite_resets).item()
            if timed_from:
                metrics["speed"] = (learner.iteration - timed_from[0]) / (time.monotonic() - timed_from[1])
            log(metrics | {"charts/SPS": int(metrics["frame"] / run.logger.seconds()) if run else 0})
        if run and (timed_from or last):
            run.logger.progress(learner.iteration * per_iteration)
        if (due(args.eval_interval) or due(args.render_interval)) and not last:
            log_evaluation(args.capture_video or due(args.render_interval))
        if due(args.save_interval) and not last:
            save()
    save()
    if learner.iteration == args.total_timesteps:
        eval_return = log_evaluation(args.capture_video or args.render_interval > 0)
        if run:
            if args.export_onnx:
                export_onnx(policy, run.folder)
            print(json.dumps(run.finish(learner.iteration * per_iteration, eval_return)))


@torch.no_grad()
def play(policy: Policy, envs: Envs, args: Args, video: Path | None = None) -> Tensor:
    """[returns, steps to the first success, successes] without noise, with frozen statistics."""
    episodes, rounds, stride = args.eval_episodes or envs.count, [], 3
    view: Any = nullcontext()
    if video or args.render:
        view = export.video(video, FPS / stride) if video else screen.frames_window(FPS / stride)
    with view as show:
        envs.start(rendering=bool(show))
        for number in range(math.ceil(episodes / envs.count)):
            if number:
                envs.restart()
            returns, lengths, succeeded = results = torch.zeros(3, envs.count, device=envs.device)
            playing = torch.ones(envs.count, dtype=torch.bool, device=envs.device)
            for t in range(envs.time_limit):
                if show and (args.render or not number) and t % stride == 0:
                    show(envs.sim.render())
                step = envs.step(policy(envs.obs))
                returns += playing * step["rewards"]
                lengths += playing * (1 - succeeded)
                succeeded.masked_fill_(playing & step["success"], 1)
                playing &= ~step["ended"]
            rounds.append(results)
    return torch.cat(rounds, dim=1)[:, :episodes].cpu().double()


def success_rates(successes: Tensor, envs: Envs) -> dict[str, float]:
    """The mean over the tasks that were played, and then each task's own."""
    played = torch.arange(len(successes)) % envs.count % len(envs.tasks)
    rates = {f"success_rate/{envs.tasks[i]}": successes[played == i].mean().item() for i in played.unique().tolist()}
    return {"success_rate": float(np.mean(list(rates.values())))} | rates


def export_onnx(policy: Policy, folder: Path) -> None:
    policy = deepcopy(policy).cpu()
    mean, std = policy.normaliser.mean.numpy(), policy.normaliser.var.sqrt().numpy()
    export.write_onnx(policy, np.random.default_rng(0).normal(mean, std, (64, len(mean))), folder / "policy.onnx")


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    device, folder = prepare(args), Path(str(args.evaluate))
    with run_folder.restoring(str(folder), "policy") as saved:
        envs = Envs(replace(args, num_eval_envs=len(TASK_SETS[args.env_id])) if args.render else args, device, False)
        load_weights(policy := Policy(envs.obs_size, envs.action_size, args), saved)
    if args.export_onnx:
        export_onnx(policy, folder)
    results = play(policy.to(device), envs, args, folder / "videos/eval.mp4" if args.capture_video else None)
    returns = results[0].numpy()
    result = {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns))}
    return result | {"episodes": len(returns)} | success_rates(results[2], envs)


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
