"""Deep Deterministic Policy Gradient (DDPG) in JAX: Lillicrap et al. 2015, arxiv.org/abs/1509.02971

A critic learns the value of actions from replayed transitions, and a deterministic actor climbs that value. This is
the retuned DDPG of Fujimoto et al. 2018 (arxiv.org/abs/1802.09477), with Gaussian noise and a delayed actor.

    python cleanrl/ddpg_jax.py --env-id HalfCheetah-v4

Departures from CleanRL's ddpg_continuous_action_jax.py: the target action is not clipped to [-1, 1]; the critic steps
between two actor steps are taken together, after their env steps; several envs are allowed, each with noise of its
own; evaluation is seeded and has no noise.
"""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils import cli, evaluation, export, flags, machine
from cleanrl_utils.envs import Sizes, finite_bounds, gym_task, gym_vector, last_observations
from cleanrl_utils.errors import importing, require
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run, WarmStart

with importing("jax"):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup

ALGORITHM = "ddpg_jax"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "Hopper-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, or my_module:MyEnv-v0
    total_timesteps: flags.Steps = 1_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 1  # envs stepped side by side
    hidden_size: flags.Width = 256  # width of the two hidden layers of the actor and of the critic
    learning_rate: flags.Positive = 3e-4  # Adam's step size, for the actor and the critic
    buffer_size: flags.Steps = 1_000_000  # transitions kept for replay, over all envs
    batch_size: flags.BatchSize = 256  # samples per critic step
    gamma: flags.Fraction = 0.99  # discount factor
    tau: flags.Fraction = 0.005  # how far the target networks move after each actor step
    exploration_noise: flags.NonNegative = 0.1  # the action noise's deviation, in halves of each action's range
    learning_starts: flags.Natural = 25_000  # transitions before learning; random ones, but for --init-from
    num_updates: flags.Count = 1  # critic steps per step of the envs, however many envs there are
    policy_frequency: flags.Count = 2  # critic steps per actor step, and steps of the envs per iteration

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

Params = dict[str, Any]  # a Flax module's variables


class MLP(nn.Module):
    hidden: int
    outputs: int
    bf16: bool = False  # for the product between the hidden layers; its weights stay float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(self.hidden)(x))
        x = nn.relu(nn.Dense(self.hidden, dtype=jnp.bfloat16 if self.bf16 else None)(x))
        return nn.Dense(self.outputs)(x)


class Bounds(NamedTuple):
    centre: Array
    scale: Array  # half of each action's range


def bounds_between(low: np.ndarray, high: np.ndarray) -> Bounds:
    return Bounds(jnp.array((high + low) / 2), jnp.array((high - low) / 2))


def choose_actions(actor: Params, bounds: Bounds, obs: Array, args: Args) -> Array:
    """The actor: raw observation to an action within the bounds."""
    outputs: Any = MLP(args.hidden_size, len(bounds.scale), args.bf16).apply(actor, obs)
    return bounds.centre + bounds.scale * jnp.tanh(outputs)


def action_values(critic: Params, obs: Array, actions: Array, args: Args) -> Array:
    outputs: Any = MLP(args.hidden_size, 1, args.bf16).apply(critic, jnp.concatenate([obs, actions], axis=-1))
    return outputs.squeeze(-1)


class State(NamedTuple):
    """All that an update reads and changes."""

    bounds: Bounds  # the learner's own, which the losses are in
    actor: Params
    critic: Params
    target_actor: Params
    target_critic: Params
    actor_adam: optax.OptState
    critic_adam: optax.OptState


def initial_state(obs_size: int, low: np.ndarray, high: np.ndarray, args: Args) -> State:
    actor_key, critic_key = jax.random.split(jax.random.PRNGKey(np.uint32(args.seed)))
    actor: Any = MLP(args.hidden_size, len(low)).init(actor_key, jnp.zeros(obs_size))
    critic: Any = MLP(args.hidden_size, 1).init(critic_key, jnp.zeros(obs_size + len(low)))
    bounds = bounds_between(low, high)
    if args.rescale_actions:  # an action whose bounds are equal stays at 0
        bounds = Bounds(jnp.zeros(len(low)), jnp.sign(bounds.scale))
    adam = optax.adam(args.learning_rate)
    target_actor, target_critic = jax.tree.map(jnp.copy, (actor, critic))
    return State(bounds, actor, critic, target_actor, target_critic, adam.init(actor), adam.init(critic))


# The maths


class Batch(TypedDict):
    obs: Array  # [..., obs_size]
    actions: Array  # [..., action_size], in the env's units
    rewards: Array
    terminated: Array  # 1 or 0; a time limit is 0
    next_obs: Array  # where an episode ended, its true last observation


def td_targets(state: State, batch: Batch, args: Args) -> Array:
    """y = r + gamma Q'(s', mu'(s')). Only termination removes the second term; a time limit does not."""
    next_actions = choose_actions(state.target_actor, state.bounds, batch["next_obs"], args)
    next_values = action_values(state.target_critic, batch["next_obs"], next_actions, args)
    return batch["rewards"] + args.gamma * (1 - batch["terminated"]) * next_values


def critic_loss(critic: Params, obs: Array, actions: Array, targets: Array, args: Args) -> tuple[Array, Array]:
    """The mean squared error, and the mean value."""
    values = action_values(critic, obs, actions, args)
    return jnp.square(values - targets).mean(), values.mean()


def actor_loss(actor: Params, critic: Params, bounds: Bounds, obs: Array, args: Args) -> Array:
    return -action_values(critic, obs, choose_actions(actor, bounds, obs, args), args).mean()


def adam_step(params: Params, adam: optax.OptState, grads: Params, args: Args) -> tuple[Any, optax.OptState]:
    changes, adam = optax.adam(args.learning_rate).update(grads, adam)
    return optax.apply_updates(params, changes), adam


def gradient_steps(state: State, batches: Batch, env_bounds: Bounds, args: Args) -> tuple[State, dict[str, Array]]:
    """A critic step on each of `batches` [batch, sample, ...], and an actor step on the last. Returns what to log."""
    all_targets = td_targets(state, batches, args)  # the target networks move only below
    critic = state.critic
    critic_adam = state.critic_adam
    places = (batches["actions"] - env_bounds.centre) / jnp.maximum(env_bounds.scale, 1e-30)
    all_actions = state.bounds.centre + state.bounds.scale * places
    for obs, actions, targets in zip(batches["obs"], all_actions, all_targets, strict=True):
        (error, value), grads = jax.value_and_grad(critic_loss, has_aux=True)(critic, obs, actions, targets, args)
        critic, critic_adam = adam_step(critic, critic_adam, grads, args)
    loss, grads = jax.value_and_grad(actor_loss)(state.actor, critic, state.bounds, obs, args)
    actor, actor_adam = adam_step(state.actor, state.actor_adam, grads, args)
    target_actor = optax.incremental_update(actor, state.target_actor, args.tau)
    target_critic = optax.incremental_update(critic, state.target_critic, args.tau)
    state = State(state.bounds, actor, critic, target_actor, target_critic, actor_adam, critic_adam)
    return state, {"losses/qf1_loss": error, "losses/qf1_values": value, "losses/actor_loss": loss}


class Policy:
    """The actor of the newest `State`: what acts, and what is saved for --evaluate."""

    def __init__(self, agent: jax_setup.Held, env_bounds: Bounds, args: Args) -> None:
        self.agent = agent
        self.env_bounds = env_bounds
        self.choose_actions = jax_setup.compiled(choose_actions, args)

    def act(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.choose_actions(self.agent.value.actor, self.env_bounds, obs))

    def state_dict(self) -> dict[str, Any]:
        return jax_setup.to_arrays({"params": self.agent.value.actor, "bounds": self.agent.value.bounds})

    def load_state_dict(self, arrays: dict[str, Any]) -> None:
        state = self.agent.value
        saved = jax_setup.from_arrays({"params": state.actor, "bounds": state.bounds}, arrays)
        self.agent.value = state._replace(actor=saved["params"], bounds=saved["bounds"])


# Training

Act = Callable[[np.ndarray], np.ndarray]  # float32 observations to actions, without noise
LARGEST_SAVED_REPLAY = 2e9  # bytes; a larger buffer is saved only with --save-replay


class ReplayBuffer(Ring):
    """The newest transitions, in the host's memory."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        size = min(args.buffer_size, args.total_timesteps) // args.num_envs * args.num_envs
        vectors = {"obs": (obs_size,), "next_obs": (obs_size,), "actions": (action_size,)}
        super().__init__(size, {**vectors, "rewards": (), "terminated": ()})
        self.largest_saved = LARGEST_SAVED_REPLAY

    def add(self, **rows: np.ndarray) -> None:
        start = self.written % self.size
        count = len(rows["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = rows[name]
        self.written += count

    def sample(self, rng: np.random.Generator, *shape: int) -> dict[str, np.ndarray]:
        rows = rng.integers(len(self), size=shape)
        return {name: column.take(rows, axis=0) for name, column in self.columns.items()}


def explore(
    obs: np.ndarray, act: Act | None, low: np.ndarray, high: np.ndarray, rng: np.random.Generator, args: Args
) -> np.ndarray:
    """An action for each env, with noise of its own. Without `act`, they are uniformly random."""
    shape = len(obs), len(low)
    if act is None:
        return rng.uniform(low, high, shape)
    noise = args.exploration_noise * (high - low) / 2 * rng.standard_normal(shape)
    return (act(obs.astype(np.float32)) + noise).clip(low, high)


def step_envs(envs: VectorEnv, obs: np.ndarray, actions: np.ndarray, replay: ReplayBuffer, run: Run) -> np.ndarray:
    """One step of every env, into the replay buffer. Returns the observations to act on next."""
    new_obs, rewards, terminated, _, info = envs.step(actions)
    run.record(info)
    next_obs = last_observations(new_obs, info)
    replay.add(obs=obs, actions=actions, rewards=rewards, terminated=terminated, next_obs=next_obs)
    return new_obs


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("actor_adam", "critic_adam"))


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = jax_setup.set_up(args)[0]
    if device.platform != "cpu" and args.batch_size * args.hidden_size <= 65_536:
        print("With networks and batches this small, the CPU may be faster: try --no-cuda.", file=sys.stderr)
    machine.require_memory(32 * args.policy_frequency * args.batch_size * args.hidden_size, "an update", "--batch-size")
    envs = gym_vector.training_envs(make_env, args)
    obs_size, _, action_size = Sizes.of(envs)
    low, high = finite_bounds(envs.single_action_space, args.unbounded_scale)
    replay = ReplayBuffer(obs_size, action_size, args)
    agent = jax_setup.Held(initial_state(obs_size, low, high, args))
    policy = Policy(agent, bounds_between(low, high), args)
    in_cache = {"xla_cpu_enable_concurrency_optimized_scheduler": False}  # one layer after another is faster
    learn = jax_setup.compiled(gradient_steps, args, donate=True, options=in_cache)
    rng = np.random.default_rng(args.seed)
    state = {"modules": agent, "replay": replay, "rng": rng, "envs": envs}  # all that --resume brings back
    total = args.total_timesteps // args.per_iteration * args.per_iteration
    metrics = {}
    random_steps = 0 if args.init_from else args.learning_starts

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device) as run:
        obs, _ = envs.reset(seed=args.seed)  # under --resume, the saved episodes go on if the simulator allows it
        for _ in run.refilling(replay):
            actions = explore(obs, policy.act if run.step > random_steps else None, low, high, rng, args)
            obs = step_envs(envs, obs, actions, replay, run)
        for _ in run.iterations(args.checkpoint_interval):
            learning = run.step >= args.learning_starts
            acting = run.step >= random_steps
            for _ in range(args.policy_frequency):
                actions = explore(obs, policy.act if acting else None, low, high, rng, args)
                obs = step_envs(envs, obs, actions, replay, run)
            for _ in range(args.num_updates if learning else 0):
                sampled = replay.sample(rng, args.policy_frequency, args.batch_size)
                agent.value, metrics = learn(agent.value, sampled, policy.env_bounds)
            if run.due(100 * args.num_envs, or_last=True):
                run.log(metrics)
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(policy.act, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(policy.act, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(policy, run.folder, args)
        run.finish()
    return run.folder


# Evaluation


def score(act: Act, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play without noise, on seeds of its own. The first episodes go to `videos`."""
    with closing(gym_vector.evaluation_envs(make_env, args, filmed=bool(videos))) as envs:
        low, high = finite_bounds(envs.single_action_space, args.unbounded_scale)  # float32 may round past them
        return evaluation.play(envs, lambda obs: act(obs.astype(np.float32)).clip(low, high), args, videos)


def export_onnx(policy: Policy, folder: Path, args: Args) -> None:
    act = partial(choose_actions, policy.agent.value.actor, policy.env_bounds, args=replace(args, bf16=False))
    export.write_function(act, mean=0, var=1, folder=folder)


def load_weights(folder: str, args: Args) -> Policy:
    obs_size, space = gym_vector.spaces(make_env, args)
    low, high = finite_bounds(space, args.unbounded_scale)
    policy = Policy(jax_setup.Held(initial_state(obs_size, low, high, args)), bounds_between(low, high), args)
    evaluation.load(policy, folder, __file__)
    return policy


def load_policy(folder: str, args: Args) -> Act:
    return load_weights(folder, args).act


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    jax_setup.set_up(args)
    policy = load_weights(str(args.evaluate), args)
    if args.export_onnx:
        export_onnx(policy, Path(str(args.evaluate)), args)
    return score(policy.act, args, evaluation.videos(args, each_episode=True)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

TASKS: cli.Table = {  # the published scores on these are of a learner that works in their own units
    "Pendulum-v1 InvertedPendulum-v? Pusher-v? Humanoid-v? HumanoidStandup-v?": {"rescale_actions": False},
    "dm_control/quadruped-*": {"rescale_actions": False},
}
FAST: cli.Table = {
    "*": {
        "total_timesteps": 400_000,
        "num_envs": 4,
        "hidden_size": 128,
        "batch_size": 128,
        "gamma": 0.98,
        "exploration_noise": 0.2,
        "learning_rate": 1e-3,
        "tau": 0.02,
        "learning_starts": 10_000,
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
