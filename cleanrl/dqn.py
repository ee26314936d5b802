"""Deep Q-Network (DQN): Mnih et al. 2015, doi.org/10.1038/nature14236

A network learns each action's value from replayed transitions, against a copy of itself that is refreshed now and
then. It acts greedily, but for a falling share of random actions.

    python cleanrl/dqn.py --env-id CartPole-v1

Departures from CleanRL's script: several envs are allowed; the target network moves only between gradient steps;
evaluation is seeded and greedy.
"""

from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from cleanrl_utils import cli, evaluation, export, flags, machine, optim, torch_setup
from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs import Sizes, Takes, gym_task, gym_vector, last_masks, last_observations
from cleanrl_utils.errors import require
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "dqn"  # a run folder opens only in a script with the same value
TAKES = Takes((gym.spaces.Discrete,), last_masks=True)


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 500_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 1  # envs stepped side by side
    hidden_sizes: list[flags.Width] = field(default_factory=lambda: [120, 84])  # of the hidden layers
    learning_rate: flags.Positive = 2.5e-4  # Adam's step size
    buffer_size: flags.Steps = 10_000  # transitions kept for replay, over all envs
    batch_size: flags.BatchSize = 128  # samples per gradient step
    gamma: flags.Fraction = 0.99  # discount factor
    tau: flags.Fraction = 1.0  # how far the target network moves
    target_network_frequency: flags.Steps = 500  # transitions between its moves
    learning_starts: flags.Natural = 10_000  # transitions before the first gradient step
    train_frequency: flags.Count = 10  # steps of the envs per gradient step, however many envs there are
    start_e: flags.Fraction = 1.0  # the chance of a random action falls linearly from this...
    end_e: flags.Fraction = 0.05  # ...to this...
    exploration_fraction: flags.Fraction = 0.5  # ...over this share of the run

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    action_masks: bool = field(default=True, metadata={"formerly": False})
    """obey the env's action_masks(), or its info["action_mask"], if it has either"""

    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    torch_deterministic: bool = True  # make cuDNN deterministic

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.train_frequency

    def check(self) -> None:
        super().check()
        require(self.buffer_size >= self.num_envs, "--buffer-size must be at least --num-envs")
        iteration = f"--num-envs x --train-frequency = {self.per_iteration}"
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {iteration}")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env. It can be any Gymnasium env with Discrete actions; EnvPool stands in only while it is the stock task."""
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# Networks


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Scores [..., action], in which a forbidden action has the lowest that there is, and no gradient."""
    return scores if mask is None else scores.where(mask, torch.finfo(scores.dtype).min)


class Policy(nn.Module):
    """What acts and is exported. `q` gives each action's value; called, the policy gives the best action."""

    def __init__(self, obs_size: int, space: Any, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.start = int(space.start)
        self.num_actions = int(space.n)
        sizes = obs_size, *args.hidden_sizes
        self.q = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.q.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.q.append(nn.Linear(sizes[-1], self.num_actions))

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.start + masked(self.q(obs.float()), mask).argmax(-1)


class Agent(nn.Module):
    """All that an update changes, on the learner's device."""

    def __init__(self, q: nn.Module, args: Args) -> None:
        super().__init__()
        self.q = q
        self.target = deepcopy(q).requires_grad_(False)
        self.adam = optim.Adam(q.parameters(), args.learning_rate)


# The maths


class Batch(TypedDict):
    obs: Tensor  # [sample, obs_size]
    picks: Tensor  # the actions, counted from 0
    rewards: Tensor
    terminated: Tensor  # 1 or 0; a time limit is 0
    next_obs: Tensor  # where an episode ended, its true last observation
    next_mask: NotRequired[Tensor]  # [sample, action]: what is allowed there


def td_targets(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """y = r + gamma max Q'(s', a), over the allowed a. Only termination removes the last term; a limit does not."""
    next_values = masked(agent.target(batch["next_obs"]), batch.get("next_mask")).amax(-1)
    return batch["rewards"] + args.gamma * (1 - batch["terminated"]) * next_values


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a batch, and metrics, each of which is logged as losses/<name>."""
    values = agent.q(batch["obs"]).gather(-1, batch["picks"].long()[:, None]).squeeze(-1)
    loss = (values - td_targets(agent, batch, args)).square().mean()
    return loss, {"td_loss": loss, "q_values": values.mean()}


@torch.no_grad()
def move_towards(target: nn.Module, online: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


def epsilon_at(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1
    return args.start_e + fallen * (args.end_e - args.start_e)


@compiled()
def gradient_step(agent: Agent, batch: Batch, args: Args) -> dict[str, Tensor]:
    loss, metrics = compute_loss(agent, batch, args)
    optim.descend(agent.adam, loss)
    return {f"losses/{name}": value.detach() for name, value in metrics.items()}


# Training

Mask = np.ndarray | None  # [env, action], true where allowed; None if the env has no masks
LARGEST_SAVED_REPLAY = 2e9  # bytes; a larger buffer is saved only with --save-replay


class ReplayBuffer(Ring):
    """The newest transitions, in the host's memory."""

    def __init__(self, obs_size: int, num_actions: int, args: Args) -> None:
        size = min(args.buffer_size, args.total_timesteps) // args.num_envs * args.num_envs
        vectors = {"obs": (obs_size,), "next_obs": (obs_size,)}
        masks = {"next_mask": (num_actions,)} if args.action_masks else {}
        super().__init__(size, {**vectors, **masks, "picks": (), "rewards": (), "terminated": ()}, flags=("next_mask",))
        self.largest_saved = LARGEST_SAVED_REPLAY

    def add(self, **rows: Any) -> None:
        start = self.written % self.size
        count = len(rows["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = rows[name]
        self.written += count

    def sample(self, rng: np.random.Generator, *shape: int) -> dict[str, np.ndarray]:
        rows = rng.integers(len(self), size=shape)
        return {name: column.take(rows, axis=0) for name, column in self.columns.items()}


@compiled(small=True)
def greedy(policy: Policy, obs: Tensor, mask: Tensor | None) -> Tensor:
    return masked(policy.q(obs.float()), mask).argmax(-1)


def random_picks(count: int, num_actions: int, mask: Mask, rng: np.random.Generator) -> np.ndarray:
    """Uniform over the allowed actions."""
    return rng.integers(num_actions, size=count) if mask is None else (rng.random(mask.shape) + mask).argmax(1)


def step_envs(
    envs: VectorEnv,
    obs: np.ndarray,
    mask: Mask,
    policy: Policy,
    epsilon: float,
    rng: np.random.Generator,
    replay: ReplayBuffer,
    run: Run,
) -> tuple[np.ndarray, Mask]:
    """One epsilon-greedy step of every env, into the replay buffer. Returns what to act on next."""
    exploring = rng.random(len(obs)) < epsilon
    explorers = np.count_nonzero(exploring)
    picks = np.zeros(len(obs), int)
    if explorers < len(obs):
        picks = greedy(policy, torch.from_numpy(obs), None if mask is None else torch.from_numpy(mask)).numpy()
    if explorers:
        picks = np.where(exploring, random_picks(len(obs), policy.num_actions, mask, rng), picks)
    new_obs, rewards, terminated, _, info = envs.step(policy.start + picks)
    run.record(info)
    next_obs = last_observations(new_obs, info)
    next_mask = True if mask is None else last_masks(info)
    replay.add(obs=obs, picks=picks, rewards=rewards, terminated=terminated, next_obs=next_obs, next_mask=next_mask)
    return new_obs, info.get("action_mask")


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=())


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    work = args.batch_size * sum(args.hidden_sizes)
    device = torch_setup.set_up(args, work)
    machine.require_memory(32 * work, "an update", "--batch-size")
    envs = gym_vector.training_envs(make_env, args, takes=TAKES)
    obs_size = Sizes.of(envs).obs_size
    policy = Policy(obs_size, envs.single_action_space, args)  # it stays on the CPU, beside the simulator
    replay = ReplayBuffer(obs_size, policy.num_actions, args)
    agent = Agent(policy.q if device.type == "cpu" else deepcopy(policy.q), args).to(device)
    rng = np.random.default_rng(args.seed)
    modules = {"agent": agent, "policy": policy}
    state = {"modules": modules, "replay": replay, "rng": rng, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.per_iteration * args.per_iteration
    metrics = {}

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device) as run:
        obs, info = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        mask = info.get("action_mask")
        for _ in run.refilling(replay):
            obs, mask = step_envs(envs, obs, mask, policy, epsilon_at(run.step / total, args), rng, replay, run)
        for progress in run.iterations(args.checkpoint_interval):
            epsilon = epsilon_at(progress, args)
            for _ in range(args.train_frequency):
                obs, mask = step_envs(envs, obs, mask, policy, epsilon, rng, replay, run)
            if run.step > args.learning_starts:
                sampled = replay.sample(rng, args.batch_size)
                batch: Any = {name: torch.from_numpy(column).to(device) for name, column in sampled.items()}
                metrics = gradient_step(agent, batch, args)
                if policy.q is not agent.q:
                    policy.q.load_state_dict(agent.q.state_dict())
                if run.due(args.target_network_frequency):
                    move_towards(agent.target, agent.q, args.tau)
            if run.due(100 * args.num_envs, or_last=True):
                run.log({**metrics, "charts/epsilon": epsilon})
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(policy, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(policy, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(policy, run.folder)
        run.finish()
    return run.folder


# Evaluation


def score(policy: Policy, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play the best action, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos), takes=TAKES)) as envs:
        return evaluation.play(envs, evaluation.Player(policy), args, videos)


def export_onnx(policy: Policy, folder: Path) -> None:
    export.write_policy(policy, torch.zeros(policy.obs_size), torch.ones(policy.obs_size), folder)


def load_policy(folder: str, args: Args) -> Policy:
    policy = Policy(*gym_vector.spaces(make_env, args), args)
    evaluation.load(policy, folder, __file__)
    return policy


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    torch_setup.set_up(args, work=1)
    policy = load_policy(str(args.evaluate), args)
    if args.export_onnx:
        export_onnx(policy, Path(str(args.evaluate)))
    return score(policy, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

FAST: cli.Table = {
    "*": {
        "total_timesteps": 200_000,
        "num_envs": 8,
        "train_frequency": 1,
        "buffer_size": 100_000,
        "learning_rate": 1e-3,
        "learning_starts": 2000,
        "target_network_frequency": 400,
        "exploration_fraction": 0.2,
        "end_e": 0.02,
    },
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    return {"preset fast": cli.matching(FAST, args.env_id)} if args.preset == "fast" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
