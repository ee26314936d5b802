"""Parallelised Q-Network (PQN), for vectors and for pixels: Gallici et al. 2024, arxiv.org/abs/2407.04811

Q-learning with no replay and no target network. Layer norm keeps it stable, and it regresses on λ-returns from a batch
of several envs' latest steps.

    python cleanrl/pqn.py --env-id CartPole-v1
    python cleanrl/pqn.py --env-id Breakout-v5    # with the network and the defaults of pqn_atari_envpool.py

Departures from CleanRL's scripts: a time limit bootstraps from the true last observation; EnvPool's reset is not a
sample; a game that times out is scored, and is not added to the next one; evaluation is greedy.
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
from cleanrl_utils.envs import Sizes, Takes, gym_task, gym_vector, last_masks, last_observations, pixels
from cleanrl_utils.errors import require
from cleanrl_utils.replay import stacked
from cleanrl_utils.training import Run, WarmStart

ALGORITHM = "pqn"  # a run folder opens only in a script with the same value
TAKES = Takes((gym.spaces.Discrete,), images=None, last_masks=True)


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "CartPole-v1"  # a Gymnasium id, my_module:MyEnv-v0, or one of EnvPool's games
    total_timesteps: flags.Steps = 500_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 4  # envs stepped side by side
    num_steps: flags.Count = 128  # steps per env in each iteration
    hidden_sizes: list[flags.Width] = field(default_factory=lambda: [120, 84])  # of the dense layers
    channels: flags.Width = 32  # for an image, of the first convolution; the other two have twice as many
    learning_rate: flags.Positive = 2.5e-4  # RAdam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    q_lambda: flags.Fraction = 0.65  # trace decay of the returns
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    max_grad_norm: flags.Positive = 10.0  # limit on the gradient's norm
    start_e: flags.Fraction = 1.0  # the chance of a random action falls linearly from this...
    end_e: flags.Fraction = 0.05  # ...to this...
    exploration_fraction: flags.Fraction = 0.5  # ...over this share of the run

    env_kwargs: flags.Keywords = field(default_factory=dict)  # for the env's constructor, or EnvPool
    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs of a stock task
    num_workers: flags.Few | None = None  # further processes; by default if slow
    max_episode_steps: flags.Steps | None = None  # time limit; by default the task's own, if it registers one
    action_masks: bool = field(default=True, metadata={"formerly": False})
    """obey the env's action_masks(), or its info["action_mask"], if it has either"""
    screen_size: Annotated[int, flags.Range(8, 210)] = 84  # height and width of an Atari game's frames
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
        require(self.minibatch_size >= 1, f"--num-minibatches must be at most {batch}")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")


def make_env(env_id: str, render_mode: str | None = None, args: Args | None = None, training: bool = False) -> gym.Env:
    """One env: an Atari game, or any Gymnasium env with Discrete actions."""
    if args and pixels.is_game(env_id):  # scores are of whole, unclipped games, whatever the learner sees
        size = {"img_height": args.screen_size, "img_width": args.screen_size}
        return pixels.Game(env_id, args, episodic_life=True, reward_clip=True, **size)
    env = gym_task.make(env_id, render_mode, args)  # gym.make, with --env-kwargs and the time limit
    env = gym_task.RecordScore(env)  # the score is taken here: wrappers added after this line shape only the learning
    return env


# The network


class Channels(nn.Module):
    """Flat pixels to images [batch, channel, height, width] in [0, 1], with the channels last in memory."""

    def __init__(self, layout: pixels.Layout, bounds: pixels.Bounds) -> None:
        super().__init__()
        self.layout = layout
        self.low = nn.Buffer(torch.tensor(bounds.low), persistent=False)
        self.span = nn.Buffer(torch.tensor(bounds.span), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        frames = ((obs - self.low) / self.span).unflatten(1, self.layout)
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


class Agent(nn.Module):
    """What is learnt, acts and is exported. `q` gives each action's value; called, the agent gives the best action."""

    @machine.one_torch_thread()  # or the first weights would depend on the number of cores
    def __init__(self, obs_size: int, space: Any, layout: pixels.Layout | None, bounds: Any, args: Args) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.obs_type = torch.uint8 if layout else torch.float32
        self.start = int(space.start)
        self.num_actions = int(space.n)
        self.q = nn.Sequential()

        def add(layer: Any, hidden: bool = True) -> None:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
            self.q.append(layer)
            if hidden:
                self.q.extend([nn.LayerNorm(shape()), nn.ReLU()])

        def shape() -> torch.Size:
            return self.q(torch.zeros(1, obs_size)).shape[1:]

        if layout:
            self.q.append(Channels(layout, bounds))
            for layer in convolutions(layout, args.channels):
                add(layer)
            self.q.append(nn.Flatten())
        for size in args.hidden_sizes:
            add(nn.Linear(shape().numel(), size))
        add(nn.Linear(shape().numel(), self.num_actions), hidden=False)

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.start + masked(self.q(obs.float()), mask).argmax(-1)


# The maths

Mask = np.ndarray | None  # [env, action], true where allowed; None if the env has no masks
Rollout = dict[str, Any]  # columns [step, env, ...], which `roll_out` names
Batch = dict[str, Tensor]  # columns [transition, ...], which `roll_out` names


def compute_loss(agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>."""
    values = agent.q(batch["obs"]).gather(-1, batch["picks"][:, None]).squeeze(-1)
    loss = (values - batch["returns"]).square().mean()
    return loss, {"td_loss": loss, "q_values": values.mean()}


def lambda_returns(rollout: Rollout, next_values: np.ndarray, args: Args) -> np.ndarray:
    """[step, env]. Only termination removes the bootstrap. An episode's end cuts the trace; exploring does not."""
    returns = rollout["rewards"] + args.gamma * np.where(rollout["terminated"], 0, next_values)
    decay = args.gamma * args.q_lambda * ~rollout["ended"]
    for t in reversed(range(len(returns) - 1)):  # G_t = r + gamma (lambda G_t+1 + (1 - lambda) v_t+1)
        returns[t] += decay[t] * (returns[t + 1] - next_values[t])
    return returns


def epsilon_at(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1
    return args.start_e + fallen * (args.end_e - args.start_e)


# Training


@compiled()
def act(
    agent: Agent, obs: Tensor, mask: Tensor | None, exploring: Tensor, random_picks: Tensor
) -> tuple[Tensor, Tensor]:
    """The picks, and the best allowed action's value."""
    values, best = masked(agent.q(obs), mask).max(-1)
    return random_picks.where(exploring, best), values


@torch.no_grad()
def roll_out(
    envs: VectorEnv,
    obs: np.ndarray,
    mask: Mask,
    agent: Agent,
    epsilon: float,
    games: deque[float],
    run: Run,
    args: Args,
) -> Batch:
    """An iteration's steps, scored. It leaves in `obs` and `mask` what the next starts from, and scores in `games`."""
    device = next(agent.parameters()).device

    def on_device(mask: Mask) -> Tensor | None:
        return None if mask is None else torch.tensor(mask, device=device)

    def value(rows: np.ndarray, mask: Mask) -> np.ndarray:
        values = agent.q(torch.tensor(rows, dtype=agent.obs_type, device=device))
        return masked(values, on_device(mask)).amax(-1).cpu().numpy()

    shape = args.num_steps, envs.num_envs
    all_obs = torch.empty(*shape, agent.obs_size, dtype=agent.obs_type, device=device)
    exploring = (torch.rand(shape) < epsilon).to(device)
    random_picks = torch.randint(agent.num_actions, shape).to(device)
    last_values = np.zeros(shape)  # of the observations at which a time limit fell
    columns = defaultdict(list)
    for t in range(args.num_steps):
        all_obs[t] = torch.from_numpy(obs)
        if mask is not None:
            random_picks[t] = torch.from_numpy(mask).float().multinomial(1)[:, 0]
        picks, values = act(agent, all_obs[t], on_device(mask), exploring[t], random_picks[t])
        obs[:], rewards, terminated, truncated, info = envs.step(agent.start + picks.cpu().numpy())
        if mask is not None:
            mask[:] = info["action_mask"]
        run.record(info)
        columns["picks"].append(picks)
        columns["values"].append(values)
        columns["rewards"].append(rewards)
        columns["terminated"].append(terminated)
        columns["ended"].append(terminated | truncated)
        if truncated.any():
            last_values[t] = value(last_observations(obs, info), last_masks(info))
        if "_episode" in info:
            games.extend(info["episode"]["r"][info["_episode"]].tolist())
    rollout = stacked(columns)
    following = np.vstack([rollout["values"][1:].cpu().numpy(), value(obs, mask)])
    returns = lambda_returns(rollout, np.where(rollout["ended"], last_values, following), args)
    return {
        "obs": all_obs.flatten(0, 1),  # [transition, obs_size]
        "picks": rollout["picks"].flatten(),  # the actions, counted from 0
        "returns": values.new_tensor(returns).flatten(),
    }


@compiled()
def gradient_step(agent: Agent, optimiser: Optimizer, batch: Batch, rows: Tensor, args: Args) -> dict[str, Tensor]:
    minibatch = {name: column[rows] for name, column in batch.items()}
    loss, metrics = compute_loss(agent, minibatch)
    optim.descend(optimiser, loss, args.max_grad_norm)
    return {name: value.detach() for name, value in metrics.items()}


def learn(agent: Agent, optimiser: Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """Run the epochs, and return the last minibatch's metrics."""
    for _ in range(args.update_epochs):
        for rows in torch.randperm(args.batch_size).to(batch["obs"].device).split(args.minibatch_size):
            metrics = gradient_step(agent, optimiser, batch, rows, args)
    return {f"losses/{name}": value for name, value in metrics.items()}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("games", "agent.q.0.low", "agent.q.0.span"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = torch_setup.set_up(args, work=None if pixels.is_game(args.env_id) else args.minibatch_size * 128)
    envs = gym_vector.training_envs(make_env, args, takes=TAKES)
    obs_size = Sizes.of(envs).obs_size
    size = 4 * (obs_size + sum(args.hidden_sizes)) * args.batch_size
    machine.require_memory(size, "a rollout", "--num-envs or --num-steps")
    layout = pixels.layout_of_envs(envs)
    agent = Agent(obs_size, envs.single_action_space, layout, pixels.bounds_of_envs(envs), args).to(device)
    optimiser = optim.RAdam(agent.parameters(), args.learning_rate)
    games: deque[float] = deque(maxlen=20)  # the latest scores
    modules = {"agent": agent, "optimiser": optimiser}
    state = {"modules": modules, "games": games, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.batch_size * args.batch_size

    with Run(args, ALGORITHM, __file__, state, agent, total, WARM_START, device=device) as run:
        obs, info = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        mask = info.get("action_mask")
        for progress in run.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            optim.set_learning_rate(optimiser, learning_rate)
            epsilon = epsilon_at(progress, args)
            metrics = learn(agent, optimiser, roll_out(envs, obs, mask, agent, epsilon, games, run, args), args)
            average = {"charts/avg_episodic_return": np.mean(games)} if games else {}
            run.log({**metrics, **average, "charts/learning_rate": learning_rate, "charts/epsilon": epsilon})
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
    """Play the best action, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos), takes=TAKES)) as envs:
        return evaluation.play(envs, evaluation.Player(agent), args, videos)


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

ATARI = {  # for all of EnvPool's games, which no pattern tells from other ids
    "total_timesteps": 10_000_000,
    "num_envs": 8,
    "hidden_sizes": [512],
    "end_e": 0.01,
    "exploration_fraction": 0.1,
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 300_000,
        "num_envs": 32,
        "num_steps": 32,
        "learning_rate": 2e-3,
        "q_lambda": 0.9,
        "exploration_fraction": 0.2,
    },
}
FAST_ATARI = {
    "total_timesteps": 2_000_000,
    "screen_size": 42,
    "channels": 16,
    "hidden_sizes": [256],
    "learning_rate": 5e-4,
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.env_id) if args.preset == "fast" else {}
    if pixels.is_game(args.env_id):
        return {"Atari": ATARI, "preset fast": fast | FAST_ATARI if fast else {}}
    return {"preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
