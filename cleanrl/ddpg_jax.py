"""Deep Deterministic Policy Gradient (DDPG) in JAX: Lillicrap et al. 2015, arxiv.org/abs/1509.02971

A critic learns the value of actions from replayed transitions, and a deterministic actor climbs that value. This is
the retuned DDPG of Fujimoto et al. 2018 (arxiv.org/abs/1802.09477), with Gaussian noise and a delayed actor.

    python cleanrl/ddpg_jax.py --env-id HalfCheetah-v4

Departures from CleanRL's ddpg_continuous_action_jax.py: the target action is not clipped to [-1, 1]; the critic steps
between two actor steps are taken together, after their env steps; several envs are allowed, each with noise of its
own; evaluation is seeded and has no noise.
"""

import json
import logging
import math
import random
import re
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils import cli, export, machine, pools, run_folder
from cleanrl_utils.errors import UserError, importing, install_hint, require, short_errors

with importing("jax"):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup

ALGORITHM = "ddpg_jax"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "Hopper-v4"  # a Gymnasium id, dm_control/<domain>-<task>-v0, or my_module:MyEnv-v0
    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    total_timesteps: int = 1_000_000  # transitions over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    eval_episodes: int = 10  # episodes per evaluation; 0 turns evaluation off
    eval_interval: int = 100_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 100_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    capture_video: bool = False  # film the first episode of each evaluation, or with --evaluate every episode
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # learn on a GPU if there is one
    compile: bool = True  # compile the update; turn off to use a debugger

    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs, if it has the task
    max_episode_steps: int | None = None  # time limit; by default the task's own, or 1000 if it registers none
    num_envs: int = 1  # envs stepped side by side
    unbounded_scale: float = 1.0  # half the range given to an action that lacks a bound
    hidden_size: int = 256  # width of the two hidden layers of the actor and of the critic
    learning_rate: float = 3e-4  # Adam's step size, for the actor and the critic
    buffer_size: int = 1_000_000  # transitions kept for replay, over all envs
    batch_size: int = 256  # samples per critic step
    gamma: float = 0.99  # discount factor
    tau: float = 0.005  # how far the target networks move after each actor step
    exploration_noise: float = 0.1  # standard deviation of the action noise, in halves of each action's range
    learning_starts: int = 25_000  # transitions with uniformly random actions before learning
    num_updates: int = 1  # critic steps per step of the envs, however many envs there are
    policy_frequency: int = 2  # critic steps per actor step, and steps of the envs per iteration

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.policy_frequency

    def check(self) -> None:
        """Refuse impossible values."""
        counts = ("num_envs", "hidden_size", "batch_size", "num_updates", "policy_frequency", "max_episode_steps")
        for name in (*counts, "learning_rate", "unbounded_scale"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{cli.flag(name)} must be above 0")
        for name in ("eval_episodes", "eval_interval", "checkpoint_interval", "learning_starts", "exploration_noise"):
            require(0 <= getattr(self, name) < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "tau"):
            require(0 <= getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(0 <= self.seed < 2**32, "--seed must be from 0 to 2**32 - 1")
        require(self.eval_episodes or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        require(self.buffer_size >= self.num_envs, "--buffer-size must be at least --num-envs")
        iteration = f"--num-envs x --policy-frequency = {self.per_iteration}"
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {iteration}")


FAST = {
    "total_timesteps": 400_000,
    "num_envs": 4,
    "hidden_size": 128,
    "batch_size": 128,
    "gamma": 0.98,
    "exploration_noise": 0.2,
    "learning_rate": 1e-3,
    "tau": 0.02,
    "learning_starts": 10_000,
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    return {"preset fast": FAST} if args.preset == "fast" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # next observation, reward, terminated, truncated


def make_env(env_id: str, render_mode: str | None = None) -> Any:
    """One Gymnasium env, with no time limit: `Envs` keeps that."""
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    retired = re.fullmatch(r"\w+-v[23]|Pusher-v4", env_id) and f"{env_id[:-1]}5" in gym.registry
    require(not retired, f"--env-id {env_id} is retired from Gymnasium; use {env_id[:-1]}5")
    try:
        if env_id.startswith("dm_control/"):
            import shimmy  # noqa: F401  (registers the ids)

            logging.getLogger("absl").setLevel(logging.ERROR)
        if suite := pools.DM_CONTROL_ID.fullmatch(env_id):  # "random" fixes the springs that lqr draws when built
            options.update(task_kwargs={"time_limit": math.inf, "random": 0}, render_kwargs={"camera_id": 0})
        env: Any = gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        remedy = install_hint("box2d") if "Box2D" in str(error) else "check the id, and that its module can be imported"
        raise UserError(f"--env-id {env_id}: {str(error).split(', you can')[0]} ({remedy})") from None
    if suite and not render_mode:  # quadruped-escape would open a GL context on every reset
        env.unwrapped.physics._make_rendering_contexts = lambda: None
    return env


class GymnasiumSim:
    """Gymnasium envs stepped in turn. An episode is its seed and its actions, so replaying those restores it."""

    def __init__(self, envs: list[Any], keys: list[str] | None) -> None:
        self.envs, self.keys, self.space = envs, keys, envs[0].observation_space
        self.actions: list[list[np.ndarray]] = [[] for _ in envs]

    def flatten(self, obs: Any) -> Any:
        if self.keys:  # the same as Gymnasium's flattening, and quicker
            return np.concatenate([obs[key] for key in self.keys], axis=None)
        return gym.spaces.flatten(self.space, obs)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        for i in ids:
            self.actions[i] = []
        return np.array([self.flatten(self.envs[i].reset(seed=x)[0]) for i, x in zip(ids, seeds, strict=True)], float)

    def step_one(self, i: int, action: np.ndarray) -> tuple[Any, float, bool, bool]:
        self.actions[i].append(action.copy())
        try:
            obs, reward, terminated, truncated, _ = self.envs[i].step(action)
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # dm_control's way to report a NaN state
                raise
            return np.full(gym.spaces.flatdim(self.space), np.nan), np.nan, False, False
        return self.flatten(obs), reward, terminated, truncated

    def step(self, actions: np.ndarray) -> Step:
        steps = [self.step_one(i, actions[i]) for i in range(len(actions))]
        obs, rewards, terminated, truncated = zip(*steps, strict=True)
        return np.array(obs, float), np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class EnvPoolSim:
    """EnvPool's threads, giving Gymnasium's observation vector. Resets are explicit, so no step is a reset."""

    def __init__(self, env_id: str, keys: list[str] | None, time_limit: int) -> None:
        self.env_id, self.keys, self.time_limit = env_id, keys, time_limit
        self.pool: Any = None

    def flatten(self, obs: Any) -> np.ndarray:
        parts = [obs[key] for key in self.keys] if self.keys else [obs]  # EnvPool has more keys, in another order
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=float)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        if self.pool is None:  # a pool takes seeds only when it is made, and the first reset is of every env
            self.pool = pools.make(self.env_id, seeds, max_episode_steps=self.time_limit)
        obs, info = self.pool.reset(ids.astype(np.int32))
        return self.flatten(obs)[np.argsort(info["env_id"])]

    def step(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        return self.flatten(obs), rewards.astype(float), terminated, truncated

    def close(self) -> None:
        self.pool = None


def finite_bounds(space: gym.spaces.Box, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Each action's lowest and highest value. A missing bound is placed so that the range is 2 x `scale`."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    has_low, has_high = low > -1e9, high < 1e9  # MuJoCo writes "unbounded" as 1e10
    low = np.where(has_low, low, np.where(has_high, high - 2 * scale, -scale))
    return low, np.where(has_high, high, low + 2 * scale)


class Envs:
    """Episodes on either simulator: their seeds, time limits and scores. The caller resets the envs that end."""

    def __init__(self, args: Args, training: bool, render_mode: str | None = None) -> None:
        count = args.num_envs if training else 1
        backend = args.env_backend if training or args.evaluate else "gymnasium"  # every run is judged on Gymnasium
        env = make_env(args.env_id, render_mode)
        wanted = backend == "envpool" or (backend == "auto" and count > 1 and pools.is_faithful(args.env_id))
        pooled = wanted and pools.task_name(args.env_id)
        require(pooled or backend != "envpool", f"EnvPool lacks {args.env_id}; use --env-backend gymnasium")
        require(not (pooled and render_mode), "--render and --capture-video need --env-backend gymnasium")
        self.render, self.space, self.backend = env.render, env.action_space, "envpool" if pooled else "gymnasium"
        require(isinstance(self.space, gym.spaces.Box), f"--env-id {args.env_id} has actions {self.space}; use a Box")
        require(env.observation_space.is_np_flattenable, f"--env-id {args.env_id} must observe a Box or a Dict of them")
        self.obs_size = gym.spaces.flatdim(env.observation_space)
        self.time_limit = args.max_episode_steps or gym.spec(env.unwrapped.spec.id).max_episode_steps or 1000
        self.fps = 1 / env.unwrapped.dt if hasattr(env.unwrapped, "dt") else env.metadata.get("render_fps", 30)
        self.low, self.high = finite_bounds(self.space, args.unbounded_scale)
        parts = env.observation_space.spaces if isinstance(env.observation_space, gym.spaces.Dict) else {}
        keys = list(parts) if all(isinstance(part, gym.spaces.Box) for part in parts.values()) else None
        self.sim: GymnasiumSim | EnvPoolSim
        if pooled:  # its limit lies beyond ours, because it hides a termination that falls on its last step
            self.sim = EnvPoolSim(args.env_id, keys, self.time_limit + 1)
            env.close()
        else:
            self.sim = GymnasiumSim([env, *(make_env(args.env_id) for _ in range(count - 1))], keys)
        self.entropy, self.ids = (args.seed, int(training)), np.arange(count)
        self.obs, self.returns = np.zeros((count, self.obs_size)), np.zeros(count)
        self.episodes, self.lengths = np.zeros((2, count), np.int64)
        self.steps, self.nonfinite_resets, self.shape = 0, 0, (count, *self.space.shape)
        self.finished: list[tuple[int, float, int]] = []  # (transition, return, length), until the caller takes them

    def seeds(self, ids: np.ndarray) -> list[int]:
        """A seed of its own for each run, purpose, env and episode."""
        sequences = (np.random.SeedSequence([*self.entropy, int(i), int(self.episodes[i])]) for i in ids)
        return [int(sequence.generate_state(1)[0]) >> 1 for sequence in sequences]

    def reset(self, ids: np.ndarray) -> None:
        self.episodes[ids] += 1
        self.returns[ids], self.lengths[ids] = 0, 0
        self.obs[ids] = self.sim.reset(ids, self.seeds(ids))
        require(np.isfinite(self.obs).all(), "--env-id: the env's reset() gave a NaN or infinite observation")

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rewards, and which envs terminated and which ended in any way. `obs` is then their true last observation."""
        actions = actions.clip(self.low, self.high)  # float32 may have rounded past a bound
        obs, rewards, terminated, truncated = self.sim.step(actions.astype(self.space.dtype).reshape(self.shape))
        if not math.isfinite(np.vdot(obs, obs) + np.vdot(rewards, rewards)):  # cut the episode at its last good state
            broken = ~np.isfinite(np.square(obs).sum(1) + np.square(rewards))
            obs[broken], rewards[broken] = self.obs[broken], 0
            terminated, truncated = terminated & ~broken, truncated | broken
            self.nonfinite_resets += int(broken.sum())
        self.obs[:] = obs
        self.returns += rewards
        self.lengths += 1
        ended = terminated | truncated | (self.lengths >= self.time_limit)
        for i in ended.nonzero()[0].tolist():
            self.finished.append((self.steps + i + 1, float(self.returns[i]), int(self.lengths[i])))
        self.steps += len(obs)
        return rewards, terminated, ended

    def state_dict(self) -> dict[str, Any]:
        names = ("obs", "returns", "episodes", "lengths", "steps", "nonfinite_resets")
        actions = [np.array(episode) for episode in self.sim.actions] if isinstance(self.sim, GymnasiumSim) else None
        return {"counters": {name: getattr(self, name) for name in names}, "actions": actions}

    def restore(self, state: dict[str, Any]) -> bool:
        """Bring back the unfinished episodes if the simulator allows it, and say whether it did."""
        vars(self).update(state["counters"])
        if not isinstance(self.sim, GymnasiumSim) or state["actions"] is None:
            return False
        obs = self.sim.reset(self.ids, self.seeds(self.ids))
        for i, episode in enumerate(state["actions"]):
            for action in episode:
                obs[i] = self.sim.step_one(i, action)[0]
        return np.array_equal(obs, self.obs)


# Experience

Act = Callable[[np.ndarray], np.ndarray]  # float32 observations to actions, without noise
LARGEST_SAVED_REPLAY = 2e9  # bytes


class Replay:
    """A ring of transitions, in the host's memory."""

    def __init__(self, envs: Envs, args: Args) -> None:
        widths = {"obs": [envs.obs_size], "next_obs": [envs.obs_size], "actions": [len(envs.low)]}
        self.size = min(args.buffer_size, args.total_timesteps) // args.num_envs * args.num_envs
        self.bytes = 4 * self.size * (2 * envs.obs_size + len(envs.low) + 2)
        machine.require_memory(self.bytes, "the replay buffer", "--buffer-size")
        names = (*widths, "rewards", "terminated")
        self.columns = {name: np.empty((self.size, *widths.get(name, [])), np.float32) for name in names}
        self.written = 0

    def __len__(self) -> int:
        return min(self.written, self.size)

    def add(self, **rows: np.ndarray) -> None:
        start, count = self.written % self.size, len(rows["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = rows[name]
        self.written += count

    def sample(self, rng: np.random.Generator, *shape: int) -> dict[str, np.ndarray]:
        rows = rng.integers(len(self), size=shape)
        return {name: column.take(rows, axis=0) for name, column in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """The filled rows, in pieces, so that restoring them does not hold the buffer twice."""
        pieces = {name: np.array_split(column[: len(self)], 16) for name, column in self.columns.items()}
        return {"written": self.written, "pieces": pieces}

    def restore(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, pieces in state["pieces"].items():
            end = len(self)
            while pieces:
                self.columns[name][end - len(pieces[-1]) : end] = pieces[-1]
                end -= len(pieces.pop())


def collect(envs: Envs, replay: Replay, act: Act | None, rng: np.random.Generator, args: Args) -> None:
    """One step of every env, into the replay buffer. Without `act`, the actions are uniformly random."""
    obs, shape = envs.obs.astype(np.float32), (args.num_envs, len(envs.low))
    if act is None:
        actions = rng.uniform(envs.low, envs.high, shape)
    else:
        noise = args.exploration_noise * (envs.high - envs.low) / 2 * rng.standard_normal(shape)
        actions = (act(obs) + noise).clip(envs.low, envs.high)
    rewards, terminated, ended = envs.step(actions)
    replay.add(obs=obs, actions=actions, rewards=rewards, terminated=terminated, next_obs=envs.obs)
    if len(ids := ended.nonzero()[0]):
        envs.reset(ids)


# Networks

Params = dict[str, Any]  # a Flax module's variables


class MLP(nn.Module):
    hidden: int
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(self.hidden)(x))
        x = nn.relu(nn.Dense(self.hidden)(x))
        return nn.Dense(self.outputs)(x)


class Bounds(NamedTuple):
    centre: Array
    scale: Array  # half of each action's range


def choose_actions(actor: Params, bounds: Bounds, obs: Array, args: Args) -> Array:
    """The actor: raw observation to an action within the bounds."""
    outputs: Any = MLP(args.hidden_size, len(bounds.scale)).apply(actor, obs)
    return bounds.centre + bounds.scale * jnp.tanh(outputs)


def action_values(critic: Params, obs: Array, actions: Array, args: Args) -> Array:
    outputs: Any = MLP(args.hidden_size, 1).apply(critic, jnp.concatenate([obs, actions], axis=-1))
    return outputs.squeeze(-1)


class State(NamedTuple):
    """All that an update reads and changes."""

    bounds: Bounds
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
    bounds, adam = Bounds(jnp.array((high + low) / 2), jnp.array((high - low) / 2)), optax.adam(args.learning_rate)
    target_actor, target_critic = jax.tree.map(jnp.copy, (actor, critic))
    return State(bounds, actor, critic, target_actor, target_critic, adam.init(actor), adam.init(critic))


# The maths

METRICS = ("losses/qf1_loss", "losses/qf1_values", "losses/actor_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def td_targets(state: State, batch: dict[str, Array], args: Args) -> Array:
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


def update(state: State, batches: dict[str, Array], args: Args) -> tuple[State, Array]:
    """A critic step on each of `batches` [batch, sample, ...], and an actor step on the last. Returns the METRICS."""
    all_targets = td_targets(state, batches, args)  # the target networks move only below
    critic, critic_adam = state.critic, state.critic_adam
    for obs, actions, targets in zip(batches["obs"], batches["actions"], all_targets, strict=True):
        (error, value), grads = jax.value_and_grad(critic_loss, has_aux=True)(critic, obs, actions, targets, args)
        critic, critic_adam = adam_step(critic, critic_adam, grads, args)
    loss, grads = jax.value_and_grad(actor_loss)(state.actor, critic, state.bounds, obs, args)
    actor, actor_adam = adam_step(state.actor, state.actor_adam, grads, args)
    target_actor = optax.incremental_update(actor, state.target_actor, args.tau)
    target_critic = optax.incremental_update(critic, state.target_critic, args.tau)
    state = State(state.bounds, actor, critic, target_actor, target_critic, actor_adam, critic_adam)
    return state, jnp.stack([error, value, loss])


def compiled(function: Any, args: Args, **options: Any) -> Any:
    return jax.jit(partial(function, args=args), **options) if args.compile else partial(function, args=args)


class Learner:
    """The state on its device, taking NumPy arrays."""

    def __init__(self, envs: Envs, args: Args) -> None:
        self.state = initial_state(envs.obs_size, envs.low, envs.high, args)
        self.device, self.compiled = self.state.bounds.scale.device, args.compile
        in_cache = {"xla_cpu_enable_concurrency_optimized_scheduler": False}  # one layer after another is faster
        self.step = compiled(update, args, donate_argnums=0, compiler_options=in_cache)
        self.choose_actions = compiled(choose_actions, args)

    def act(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.choose_actions(self.state.actor, self.state.bounds, obs))

    def update(self, batches: dict[str, np.ndarray]) -> Array:
        self.state, metrics = self.step(self.state, batches)
        return metrics

    def is_finite(self) -> bool:
        return all(np.isfinite(x).all() for x in jax.tree.leaves(self.state))

    def policy_dict(self) -> dict[str, Any]:
        return jax_setup.to_arrays({"params": self.state.actor, "bounds": self.state.bounds})

    def state_dict(self) -> dict[str, Any]:
        return jax_setup.to_arrays(self.state)

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self.state = jax_setup.from_arrays(self.state, arrays)


# Training


def prepare(args: Args) -> None:
    """Check whatever would otherwise fail only once the work is done."""
    args.check()
    machine.choose_gl(args.capture_video, args.render)
    jax_setup.devices(args.cuda)
    if args.capture_video:
        require(not args.render, "give --render or --capture-video, not both")
        with export.checking_video():
            envs = Envs(args, training=False, render_mode="rgb_array")
            with closing(envs.sim):
                envs.reset(envs.ids)
                require(np.ndim(envs.render()) == 3, f"--capture-video: {args.env_id} renders no RGB frames")


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    prepare(args)
    random.seed(args.seed)
    np.random.seed(args.seed)
    envs, rng = Envs(args, training=True), np.random.default_rng(args.seed)
    replay, learner = Replay(envs, args), Learner(envs, args)
    refill = 0  # how many transitions the buffer held when it was last saved
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            learner.restore(saved["modules"])
            rng.bit_generator.state, refill = saved["rng"], saved["refill"]
            if saved["replay"]:
                replay.restore(saved["replay"])
            if not envs.restore(saved["envs"]):
                print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
                envs.reset(envs.ids)
    else:
        envs.reset(envs.ids)

    def save() -> None:
        require(learner.is_finite(), DIVERGED)
        state = {"modules": learner.state_dict(), "envs": envs.state_dict(), "rng": rng.bit_generator.state}
        kept = replay.state_dict() if args.save_replay or replay.bytes <= LARGEST_SAVED_REPLAY else None
        run.save(envs.steps, {**state, "replay": kept, "refill": max(refill, len(replay))}, learner.policy_dict())

    def due(interval: int) -> bool:
        return interval > 0 and envs.steps % interval < args.per_iteration

    def log_evaluation() -> float | None:
        if not args.eval_episodes:
            return None
        videos = [run.folder / "videos" / f"step-{envs.steps}.mp4"] if args.capture_video else []
        score = float(np.mean(play(learner.act, args, videos)))
        run.logger.scalars(envs.steps, {"eval/episodic_return": score})
        return score

    total = args.total_timesteps // args.per_iteration * args.per_iteration
    setup = {"device": str(learner.device), "backend": envs.backend, "compiled": learner.compiled}
    setup |= {"time_limit": envs.time_limit, "replay_gb": float(f"{replay.bytes / 1e9:.3g}")}
    with closing(envs.sim), run_folder.open_run(args, ALGORITHM, __file__, total, **setup) as run:
        if len(replay) < refill:
            print(f"The replay buffer was not saved (see --save-replay): refilling it with {refill} uncounted steps.")
            while len(replay) < refill and not run.stop_signal:
                collect(envs, replay, learner.act if envs.steps > args.learning_starts else None, rng, args)
                envs.steps, envs.finished = envs.steps - args.num_envs, []
        if not args.resume:
            save()
        while envs.steps < total and not run.stop_signal:
            learning = envs.steps >= args.learning_starts
            for _ in range(args.policy_frequency):
                collect(envs, replay, learner.act if learning else None, rng, args)
            for _ in range(args.num_updates if learning else 0):
                metrics = learner.update(replay.sample(rng, args.policy_frequency, args.batch_size))

            while envs.finished:
                run.logger.episode(*envs.finished.pop(0))
            if due(100 * args.num_envs) or envs.steps == total:
                values = dict(zip(METRICS, metrics.tolist(), strict=True)) if learning else {}
                require(all(map(math.isfinite, values.values())), DIVERGED)
                values["charts/nonfinite_resets"] = envs.nonfinite_resets
                run.logger.scalars(envs.steps, {**values, "charts/SPS": int(envs.steps / run.logger.seconds())})
                run.logger.progress(envs.steps)
            if due(args.eval_interval) and envs.steps < total:
                log_evaluation()
            if due(args.checkpoint_interval) and envs.steps < total:
                save()
        save()
        if envs.steps == total:
            eval_return = log_evaluation()
            print(json.dumps(run.finish(total, eval_return)))
    return run.folder


def play(act: Act, args: Args, videos: list[Path]) -> list[float]:
    """Returns without noise, on seeds of its own. The first episodes go to `videos`."""
    envs = Envs(args, training=False, render_mode="human" if args.render else "rgb_array" if videos else None)
    with closing(envs.sim):
        for episode in range(args.eval_episodes):
            envs.reset(envs.ids)
            with export.video(videos[episode], envs.fps) if episode < len(videos) else nullcontext() as add_frame:
                while len(envs.finished) == episode:
                    began = time.monotonic()
                    envs.step(act(envs.obs.astype(np.float32)))
                    if add_frame:
                        add_frame(envs.render())
                    if args.render:
                        time.sleep(max(0, began + 1 / envs.fps - time.monotonic()))
    return [episodic_return for _, episodic_return, _ in envs.finished]


def load_policy(folder: str, args: Args) -> Act:
    with closing(make_env(args.env_id)) as env:
        bounds = finite_bounds(env.action_space, args.unbounded_scale)
        like = initial_state(gym.spaces.flatdim(env.observation_space), *bounds, args)
    with run_folder.restoring(folder, "policy") as saved:
        policy = jax_setup.from_arrays({"params": like.actor, "bounds": like.bounds}, saved)
    act = compiled(choose_actions, args)
    return lambda obs: np.asarray(act(policy["params"], policy["bounds"], obs))


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    prepare(args)
    folder = Path(str(args.evaluate))
    act = load_policy(str(folder), args)
    filmed = range(args.eval_episodes if args.capture_video else 0)
    returns = play(act, args, [folder / "videos" / f"eval-{episode}.mp4" for episode in filmed])
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
