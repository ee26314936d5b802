"""PPO on MuJoCo Playground in JAX, with Brax's recipe: Schulman et al. 2017, arxiv.org/abs/1707.06347

The simulator and the learner are one compiled program. A tanh-normal policy gathers short sequences, and each minibatch
of them takes its value targets from the current critic, which may see privileged observations.

    python cleanrl/ppo_playground_jax.py --env-id CheetahRun --num-seeds 4    # the published sizes, for a GPU
    python cleanrl/ppo_playground_jax.py --env-id CheetahRun --preset fast    # for a CPU

Departures from Brax: every episode starts afresh, task state included; a time limit bootstraps from the true last
observation; the budget counts transitions and is never overshot; evaluation has no noise.
"""

import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cleanrl_utils import cli, machine, playground, run_folder, screen
from cleanrl_utils.errors import importing, require, require_extra, short_errors

with importing("jax,playground"):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup

ALGORITHM = "ppo_playground_jax"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "CartpoleBalance"  # a Playground task, with or without "playground/"; also spelt --env_name
    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    total_timesteps: int = 60_000_000  # transitions over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the noise and the episodes
    num_seeds: int = 1  # train --seed and those after it side by side, each into a run folder of its own
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    num_eval_envs: int = 128  # evaluation envs stepped side by side
    eval_episodes: int | None = None  # episodes per evaluation; by default one per evaluation env; 0 turns it off
    eval_interval: int = 10_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 10_000_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    capture_video: bool = False  # film the first env in every evaluation
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use the GPUs if there are any
    compile: bool = True  # compile each iteration as one program; turn off to use a debugger

    env_backend: Literal["auto", "jax", "warp", "envpool"] = "auto"  # auto is jax, which is MJX; envpool is refused
    max_episode_steps: int | None = None  # time limit in the task's own steps; by default the task's
    action_repeat: int | None = None  # the task's own steps per transition; by default the task's
    use_domain_randomization: bool = False  # give each training env a perturbed model of its own
    privileged_critic: bool = False  # show the critic the task's privileged observations, if it has any
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: float = 0.9375  # share of the envs that restart early, in place of Brax's periodic resets
    short_length: int = 480  # transitions after which they restart
    num_envs: int = 2048  # envs stepped side by side
    unroll_length: int = 30  # transitions per sequence
    batch_size: int = 1024  # sequences per minibatch
    num_minibatches: int = 32  # minibatches per epoch
    num_updates_per_batch: int = 16  # epochs
    policy_hidden_layer_sizes: list[int] = field(default_factory=lambda: [32] * 4)  # widths of the actor's layers
    value_hidden_layer_sizes: list[int] = field(default_factory=lambda: [256] * 5)  # widths of the critic's layers
    normalize_observations: bool = True  # standardise observations
    reward_scaling: float = 10.0  # factor on the rewards that the learner sees; logged returns are unscaled
    discounting: float = 0.995  # discount factor
    gae_lambda: float = 0.95  # trace decay of the value targets
    learning_rate: float = 1e-3  # Adam's step size
    final_lr_share: float = 1.0  # the learning rate falls linearly to this share of itself
    clipping_epsilon: float = 0.3  # how far the probability ratio may move before clipping
    entropy_cost: float = 0.01  # weight of the entropy bonus
    max_grad_norm: float | None = None  # limit on the gradient's norm

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        return self.batch_size * self.num_minibatches * self.unroll_length

    def check(self) -> None:
        """Refuse impossible values."""
        counts: tuple[str, ...] = (
            "num_envs",
            "num_eval_envs",
            "unroll_length",
            "batch_size",
            "num_minibatches",
            "num_updates_per_batch",
        )
        counts += ("short_length", "max_episode_steps", "action_repeat", "num_seeds")
        for name in (*counts, "learning_rate", "clipping_epsilon", "max_grad_norm"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name, value in vars(self).items():
            require(type(value) not in (int, float) or 0 <= value < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("discounting", "gae_lambda"):
            require(getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(self.short_envs < 1, "--short-envs must be at least 0 and below 1")
        require(self.eval_episodes != 0 or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        require(not (self.render and self.capture_video), "give --render or --capture-video, not both")
        widths = self.policy_hidden_layer_sizes + self.value_hidden_layer_sizes
        require(
            min(widths, default=1) > 0, "--policy-hidden-layer-sizes and --value-hidden-layer-sizes must be above 0"
        )
        whole = self.batch_size * self.num_minibatches % self.num_envs == 0
        require(whole, "--batch-size x --num-minibatches must be a multiple of --num-envs")
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {self.per_iteration}")


def sizes(envs: int, unroll: int, batch: int, epochs: int) -> dict[str, Any]:
    return {"num_envs": envs, "unroll_length": unroll, "batch_size": batch, "num_updates_per_batch": epochs}


def networks(actor: list[int], critic: list[int] | None = None) -> dict[str, Any]:
    return {"policy_hidden_layer_sizes": actor, "value_hidden_layer_sizes": critic or [256] * 5}


def budget(millions: int, short_length: int | None = None) -> dict[str, Any]:
    """`short_length` is the time between Brax's periodic resets, where that is less than an episode."""
    restarts = {"short_envs": 0.9375, "short_length": short_length} if short_length else {"short_envs": 0.0}
    return {"total_timesteps": millions * 1_000_000, **restarts}


LOCOMOTION = ("Apollo", "Barkour", "Berkeley", "G1", "Go1", "H1", "Op3", "Spot", "T1")
MANIPULATION = ("Aero", "Aloha", "Leap", "Panda")
WIDE = networks([512, 256, 128], [512, 256, 128]) | {"privileged_critic": True}
GENTLE = {"clipping_epsilon": 0.2, "entropy_cost": 0.005}
GRASPING = {"learning_rate": 1e-3, "entropy_cost": 0.02}
# Playground 0.2.0's settings, by the start of a task's name; later entries win. The defaults are dm_control's.
TASKS: dict[tuple[str, ...], dict[str, Any]] = {
    ("Acrobot", "Swimmer", "WalkerRun"): budget(100, 960),
    ("BallInCup", "FingerSpin"): {"discounting": 0.95},
    ("Pendulum",): budget(15) | {"action_repeat": 4, "num_updates_per_batch": 4},
    LOCOMOTION + MANIPULATION: {"reward_scaling": 1.0, "discounting": 0.97, "learning_rate": 3e-4},
    LOCOMOTION: budget(100, 140) | sizes(8192, 20, 256, 4) | networks([128] * 4) | {"max_grad_norm": 1.0},
    ("Go1Joystick",): budget(200, 280) | WIDE,
    ("Go1Handstand", "Go1Footstand"): budget(100, 320) | WIDE,
    ("Go1Getup",): budget(50, 160) | WIDE,
    ("G1", "T1", "Apollo"): budget(200) | WIDE | GENTLE,
    ("Berkeley",): budget(150, 140) | WIDE | GENTLE,
    ("AlohaHandOver",): budget(100, 240)
    | sizes(2048, 15, 512, 8)
    | networks([256] * 3)
    | GRASPING
    | {"max_grad_norm": 1.0},
    ("AlohaSinglePegInsertion",): budget(75) | sizes(1024, 40, 512, 8) | networks([256] * 4),
    ("PandaOpenCabinet",): budget(40) | sizes(2048, 10, 512, 8) | GRASPING,
    ("PandaPickCube",): budget(20) | sizes(2048, 10, 512, 8) | GRASPING,
    ("PandaPickCubeCartesian",): {
        **budget(5) | sizes(1024, 10, 256, 8) | networks([256] * 2) | {"num_minibatches": 8, "reward_scaling": 0.1},
        **{"learning_rate": 5e-4, "entropy_cost": 0.0075, "max_grad_norm": 1.0},
    },
    ("PandaRobotiqPushCube",): {
        **budget(450) | sizes(8192, 100, 512, 8) | networks([64] * 4),
        **{"discounting": 0.994, "learning_rate": 6e-4, "num_eval_envs": 32},
    },
    ("Leap", "Aero"): budget(100) | sizes(8192, 40, 256, 4) | WIDE,
    ("LeapCubeReorient",): budget(200) | {"discounting": 0.99},
    ("Aero",): budget(300),
}
FAST = {
    **budget(2) | sizes(256, 32, 32, 4) | networks([64, 64], [128, 128]) | {"num_minibatches": 8, "stagger": True},
    **{"learning_rate": 2e-3, "final_lr_share": 0.05, "entropy_cost": 0.003, "max_grad_norm": 1.0},
    **{"num_eval_envs": 32, "eval_interval": 1_000_000, "checkpoint_interval": 1_000_000},
}
FAST_DM_CONTROL = {"discounting": 0.98, "reward_scaling": 0.1, "action_repeat": 2}  # unless the task has its own


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    own = {name: x for starts, values in TASKS.items() if args.task.startswith(starts) for name, x in values.items()}
    chosen = {f"task {args.task}": own} if own else {}
    if args.preset == "fast":
        control = {} if args.task.startswith(LOCOMOTION + MANIPULATION) else FAST_DM_CONTROL
        chosen["preset fast"] = FAST | {name: x for name, x in control.items() if name not in own}
    return chosen


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments. An observation is one vector: what the actor sees, followed by what only a critic may see.


@dataclass(frozen=True)
class Variant:
    """A task and the changes made to it."""

    task: str
    action_repeat: int | None = None
    randomised: bool = False


def make_task(variant: Variant, impl: str, count: int) -> Any:
    """Playground's own env, which is functional and unbatched."""
    name, config = variant.task, playground.registry_for(variant.task).get_default_config(variant.task)
    require("impl" in config or impl == "jax", f"{name} does not run on Warp; use --env-backend jax")
    if "impl" in config:
        config.impl = impl
    config.action_repeat = variant.action_repeat or config.action_repeat
    task = playground.load(name, config)
    if impl == "warp":  # its contact buffers serve all envs together, and come sized for Playground's own env count
        from mujoco_playground import locomotion

        own_count = 8192 if name in locomotion.ALL_ENVS or name.startswith(("Leap", "PandaRobotiq")) else 1024
        for size in {"naconmax", "naccdmax"} & set(task._config.keys()):
            task._config[size] = math.ceil(task._config[size] / own_count) * (count + 8)
        task._mjx_model = task.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})  # `overflows` counts them
    return task


def episode_limits(count: int, time_limit: int, args: Args, training: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each env's time limit for its first episode, and for later ones. Only episodes with the full limit are scored."""
    ids, full_length = np.arange(count), count - training * int(args.short_envs * count)
    usual = np.where(ids < full_length, time_limit, min(args.short_length, time_limit))
    share = (ids % full_length + 1) / full_length if training and args.stagger else 1
    return np.ceil(usual * share).astype(int), usual


class Episodes(NamedTuple):
    """The changing part of a batch of envs."""

    states: Any  # the task's own
    spares: Any  # one unused start for each env...
    used: Array  # ...unless this is set
    ended: Array  # these start again before their next step
    returns: Array
    lengths: Array
    limits: Array
    key: Array  # of the next spares
    models_key: Array  # of the randomised models; it never changes


def only_if(condition: Callable[[Any], Array], change: Callable[[Any], Any], value: Any) -> Any:
    """`change` must make `condition` false. Unlike a `cond`, this loop is really skipped under `vmap` too."""
    return jax.lax.while_loop(condition, change, value)


class Simulator:
    """A batch of envs on MJX or Warp. New spares are drawn only when some env needs a second one."""

    def __init__(self, args: Args, count: int, training: bool) -> None:
        self.count, self.backend = count, "warp" if args.env_backend == "warp" else "jax"
        variant = Variant(args.task, args.action_repeat, training and args.use_domain_randomization)
        self.task = make_task(variant, self.backend, count)
        self.randomise, self.privileged = None, args.privileged_critic
        if variant.randomised:
            self.randomise = playground.randomiser(args.task)
            require(self.randomise, f"--use-domain-randomization: Playground has no randomiser for {args.task}")
        self.reset = jax.jit(self.draw_starts)  # traced once, for the shapes here and for the program later
        self.shapes = self.reset.eval_shape(*[jax.random.PRNGKey(0)] * 2)
        obs = self.shapes.obs if isinstance(self.shapes.obs, dict) else {"state": self.shapes.obs}
        self.obs_size, self.action_size = obs["state"].shape[1], self.task.action_size
        self.critic_obs_size, self.repeat = self.observation(self.shapes).shape[1], self.task._config.action_repeat
        self.time_limit = math.ceil((args.max_episode_steps or self.task._config.episode_length) / self.repeat)
        self.first_limits, self.usual_limits = episode_limits(count, self.time_limit, args, training)
        if not args.compile:  # physics without compiling would take minutes a step
            self.restart, self.step = (jax.disable_jit(False)(jax.jit(x)) for x in (self.restart, self.step))  # type: ignore[method-assign]

    def observation(self, states: Any) -> Any:
        if not isinstance(states.obs, dict):
            return states.obs
        return states.obs["privileged_state" if self.privileged else "state"]  # the first begins with the second

    def each_env(self, method: str, models_key: Array, *inputs: Any) -> Any:
        """The task's `reset` or `step` for every env, each with its own model if they differ."""
        models = axes = None
        if self.randomise:
            models, axes = self.randomise(self.task.mjx_model, jax.random.split(models_key, self.count))

        def call(model: Any, *inputs: Any) -> Any:
            task = copy(self.task)
            task._mjx_model = self.task.mjx_model if model is None else model
            return getattr(task, method)(*inputs)

        return jax.vmap(call, (axes, *[0] * len(inputs)))(models, *inputs)

    def draw_starts(self, models_key: Array, key: Array) -> Any:
        return self.each_env("reset", models_key, jax.random.split(key, self.count))

    def like_a_start(self, states: Any) -> Any:
        """Tasks mix Python numbers into their state, whose drifting types a loop would refuse."""
        return jax.tree.map(lambda x, shape: x.astype(shape.dtype), states, self.shapes)

    def advance(self, models_key: Array, states: Any, actions: Array) -> tuple[Any, Array, Array]:
        """The states after the action repeat, the rewards, and which envs terminated."""

        def repeat(states: Any, _: None) -> tuple[Any, Any]:
            states = self.like_a_start(self.each_env("step", models_key, states, actions))
            return states, (states.reward, states.done > 0)

        states, (rewards, done) = jax.lax.scan(repeat, states, length=self.repeat)
        return states, rewards.sum(0), done.any(0)

    def start(self, *entropy: int) -> Episodes:
        """Envs that have all just ended, so that their first step draws their starts."""
        blank = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.shapes)
        every, zeros = np.ones(self.count, bool), np.zeros(self.count, np.float32)
        keys = np.random.SeedSequence(entropy).generate_state(4).reshape(2, 2)
        arrays: Any = every, every, zeros, zeros.astype(np.int32), self.first_limits.astype(np.int32), *keys
        return Episodes(blank, blank, *arrays)

    def restart(self, envs: Episodes) -> Episodes:
        def draw(envs: Episodes) -> Episodes:
            key, subkey = jax.random.split(envs.key)
            spares = self.like_a_start(self.reset(envs.models_key, subkey))
            return envs._replace(spares=spares, used=envs.used & False, key=key)

        def select(ended: Array, start: Any, state: Any) -> Any:
            chosen = jax.tree.map(lambda *x: jnp.where(ended, *x), *(s.replace(data=None) for s in (start, state)))
            return chosen.replace(data=state.data.where(ended, start.data))

        def swap(envs: Episodes) -> Episodes:
            envs = only_if(lambda envs: (envs.ended & envs.used).any(), draw, envs)
            states = jax.vmap(select)(envs.ended, envs.spares, envs.states)
            return envs._replace(states=states, used=envs.used | envs.ended, ended=envs.ended & False)

        return only_if(lambda envs: envs.ended.any(), swap, envs)

    def step(self, envs: Episodes, actions: Array) -> tuple[Episodes, dict[str, Array]]:
        """The transition. A broken env is cut at its last good state, as if by a time limit."""
        obs = jnp.nan_to_num(self.observation(envs.states), posinf=0, neginf=0)
        states, rewards, terminated = self.advance(envs.models_key, envs.states, actions)
        next_obs = self.observation(states)
        broken = ~((abs(next_obs) < 1e10).all(1) & (abs(rewards) < 1e10))  # NaN, or beyond what MuJoCo calls a number
        rewards, terminated = jnp.where(broken, 0, rewards), terminated & ~broken
        returns, lengths = envs.returns + rewards, envs.lengths + 1
        ended = terminated | broken | (lengths >= envs.limits)
        step = {"next_obs": jnp.where(broken[:, None], obs, next_obs), "rewards": rewards, "terminated": terminated}
        step |= {"ended": ended, "returns": returns, "lengths": lengths, "broken": broken}
        step["scored"] = ended & (envs.limits == self.time_limit)
        envs = envs._replace(returns=jnp.where(ended, 0, returns), lengths=jnp.where(ended, 0, lengths))
        return envs._replace(states=states, ended=ended, limits=jnp.where(ended, self.usual_limits, envs.limits)), step


# Networks


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer, width in enumerate(self.widths):
            x = nn.Dense(width, kernel_init=nn.initializers.lecun_uniform())(nn.swish(x) if layer else x)
        return x


class Moments(NamedTuple):
    """The observations' running mean and population variance."""

    mean: Array
    var: Array
    samples: Array  # a float, which cannot overflow


class Agent(NamedTuple):
    """What is learnt. Every device of a run has the same."""

    params: dict[str, Any]  # "actor" and "critic"
    moments: Moments
    adam: optax.OptState


def actor_network(sim: Simulator, args: Args) -> Any:
    return MLP((*args.policy_hidden_layer_sizes, 2 * sim.action_size))


def critic_network(args: Args) -> Any:
    return MLP((*args.value_hidden_layer_sizes, 1))


def optimiser(args: Args) -> optax.GradientTransformation:
    """Its result is still to be multiplied by the learning rate."""
    clipping = [optax.clip_by_global_norm(args.max_grad_norm)] if args.max_grad_norm else []
    return optax.chain(*clipping, optax.adam(1.0))


def initial_agent(key: Array, sim: Simulator, args: Args) -> Agent:
    (actor_key, critic_key), obs = jax.random.split(key), jnp.zeros(sim.critic_obs_size)
    params = {"actor": actor_network(sim, args).init(actor_key, obs[: sim.obs_size])}
    params["critic"] = critic_network(args).init(critic_key, obs)
    return Agent(params, Moments(obs, obs + 1, jnp.zeros(())), optimiser(args).init(params))


def normalise(obs: Array, moments: Moments) -> Array:
    return (obs - moments.mean) / jnp.sqrt(moments.var).clip(1e-6, 1e6)


def distribution(actor: Any, obs: Array, sim: Simulator, args: Args) -> tuple[Array, Array]:
    """The mean and standard deviation before tanh. The actor sees only the first part of the observation."""
    mean, spread = jnp.split(actor_network(sim, args).apply(actor, obs[..., : sim.obs_size]), 2, axis=-1)
    return mean, nn.softplus(spread) + 0.001


# The maths. Sequences are [step, sequence, ...].

Average = Callable[[Any], Any]  # the mean over a run's devices
METRICS = ("training/total_loss", "training/policy_loss", "training/v_loss", "training/entropy_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def merge_moments(moments: Moments, rows: Array, devices: int = 1, average: Average = lambda x: x) -> Moments:
    """Add each device's rows to a running mean and variance (Chan, Golub and LeVeque 1979)."""
    samples = moments.samples + float(devices * len(rows))
    batch_mean = average(rows.mean(0))
    share, delta = float(devices * len(rows)) / samples, batch_mean - moments.mean
    var = (1 - share) * (moments.var + share * delta**2) + share * average(jnp.square(rows - batch_mean).mean(0))
    return Moments(moments.mean + share * delta, var, samples)


def gaussian_log_prob(samples: Array, mean: Array, std: Array) -> Array:
    """Before tanh, whose Jacobian cancels in a ratio of probabilities."""
    return (-0.5 * jnp.square((samples - mean) / std) - jnp.log(std) - 0.5 * math.log(2 * math.pi)).sum(-1)


def tanh_entropy(mean: Array, std: Array, noise: Array) -> Array:
    """The Gaussian's entropy, plus log tanh' at one sample."""
    samples = mean + std * noise
    log_slope = 2 * (math.log(2) - samples - nn.softplus(-2 * samples))
    return (jnp.log(std) + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)


def compute_targets(
    rewards: Array, values: Array, ended: Array, gamma: float, gae_lambda: float
) -> tuple[Array, Array]:
    """Value targets and advantages. `values` has one step more. At a time limit, `rewards` holds the bootstrap."""
    discounts = jnp.where(ended, 0, gamma)
    deltas = rewards + discounts * values[1:] - values[:-1]

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, discount = step
        return delta + discount * gae_lambda * later, later  # G_t = delta_t + gamma lambda G_t+1

    _, later = jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, discounts), reverse=True)
    return values[:-1] + deltas + discounts * gae_lambda * later, deltas + discounts * later


def ppo_loss(
    params: Any, batch: dict[str, Array], noise: Array, sim: Simulator, args: Args, average: Average
) -> tuple[Array, Array]:
    """The loss on a minibatch, and the METRICS. `batch["obs"]` has one step more than the rest."""
    values = critic_network(args).apply(params["critic"], batch["obs"]).squeeze(-1)
    targets, advantages = compute_targets(
        batch["rewards"], jax.lax.stop_gradient(values), batch["ended"], args.discounting, args.gae_lambda
    )
    advantages -= average(advantages.mean())
    advantages /= jnp.sqrt(average(jnp.square(advantages).mean())) + 1e-8
    mean, std = distribution(params["actor"], batch["obs"][:-1], sim, args)
    ratio = jnp.exp(gaussian_log_prob(batch["samples"], mean, std) - batch["log_probs"])
    clipped_ratio = ratio.clip(1 - args.clipping_epsilon, 1 + args.clipping_epsilon)
    policy_loss = -jnp.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = 0.25 * jnp.square(targets - values[:-1]).mean()
    entropy_loss = -args.entropy_cost * tanh_entropy(mean, std, noise).mean()
    loss = policy_loss + value_loss + entropy_loss
    return loss, jnp.stack([loss, policy_loss, value_loss, entropy_loss])


# Training. These functions are pure, and are written for one device of one seed.


class State(NamedTuple):
    agent: Agent
    envs: Episodes
    key: Array  # of the action noise and the minibatches


def collect(agent: Agent, envs: Episodes, key: Array, sim: Simulator, args: Args) -> tuple[Episodes, dict[str, Array]]:
    """An iteration's transitions, [step, env, ...], with the normaliser frozen."""

    def step(envs: Episodes, noise: Array) -> tuple[Episodes, dict[str, Array]]:
        envs = sim.restart(envs)
        obs = jnp.nan_to_num(sim.observation(envs.states), posinf=0, neginf=0)
        mean, std = distribution(agent.params["actor"], normalise(obs, agent.moments), sim, args)
        envs, transition = sim.step(envs, jnp.tanh(samples := mean + std * noise))
        return envs, transition | {"obs": obs, "samples": samples, "log_probs": gaussian_log_prob(samples, mean, std)}

    shape = args.per_iteration // args.num_envs, sim.count, sim.action_size
    return jax.lax.scan(step, envs, jax.random.normal(key, shape))


def make_batch(agent: Agent, rollout: dict[str, Array], args: Args) -> dict[str, Array]:
    """Normalise a rollout, add the bootstrap of each time limit to its reward, and cut it into sequences."""
    obs, next_obs = (normalise(rollout[name], agent.moments) for name in ("obs", "next_obs"))
    last_values = critic_network(args).apply(agent.params["critic"], next_obs).squeeze(-1)
    bootstrap = jnp.where(rollout["ended"] & ~rollout["terminated"], args.discounting * last_values, 0)
    columns = {"obs": obs, "next_obs": next_obs, "rewards": args.reward_scaling * rollout["rewards"] + bootstrap}
    columns |= {name: rollout[name] for name in ("samples", "log_probs", "ended")}
    batch = {
        name: x.reshape(-1, args.unroll_length, *x.shape[1:])
        .swapaxes(0, 1)
        .reshape(args.unroll_length, -1, *x.shape[2:])
        for name, x in columns.items()
    }
    batch["obs"] = jnp.concatenate([batch["obs"], batch.pop("next_obs")[-1:]])
    return batch


def iterate(state: State, learning_rate: Array, sim: Simulator, args: Args) -> tuple[State, dict[str, Array]]:
    """Collect and learn. Also returns what is to be logged."""
    devices = args.num_envs // sim.count
    average: Average = partial(jax.lax.pmean, axis_name="devices") if devices > 1 else lambda x: x
    key, collect_key, order_key, noise_key = jax.random.split(state.key, 4)
    envs, rollout = collect(agent := state.agent, state.envs, collect_key, sim, args)
    if args.normalize_observations:
        rows = rollout["obs"].reshape(-1, sim.critic_obs_size)
        agent = agent._replace(moments=merge_moments(agent.moments, rows, devices, average))
    batch = make_batch(agent, rollout, args)

    def minibatch_step(agent: Agent, inputs: tuple[Array, Array]) -> tuple[Agent, Array]:
        sequences, key = inputs
        minibatch = {name: column[:, sequences] for name, column in batch.items()}
        noise = jax.random.normal(key, minibatch["samples"].shape)
        grads, metrics = average(jax.grad(ppo_loss, has_aux=True)(agent.params, minibatch, noise, sim, args, average))
        changes, adam = optimiser(args).update(grads, agent.adam)
        params = jax.tree.map(lambda old, change: old + learning_rate * change, agent.params, changes)
        return agent._replace(params=params, adam=adam), metrics

    shuffle = jax.vmap(lambda key: jax.random.permutation(key, batch["ended"].shape[1]))
    order = shuffle(jax.random.split(order_key, args.num_updates_per_batch)).reshape(-1, args.batch_size // devices)
    agent, metrics = jax.lax.scan(minibatch_step, agent, (order, jax.random.split(noise_key, len(order))))
    report = {name: rollout[name] for name in ("scored", "returns", "lengths")}
    report |= {"metrics": metrics.mean(0), "broken": rollout["broken"].sum()}
    overflow = getattr(envs.states.data._impl, "overflow", 0) & 0b11111  # Warp's; the higher bits are not about buffers
    return State(agent, envs, key), report | {"overflows": jnp.count_nonzero(overflow)}


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def part(tree: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def replicated(function: Any, seeds: int, devices: list[Any], args: Args) -> Any:
    """`function` over a leading axis, which is that of one seed's devices, or that of the seeds on one device."""

    def once(*trees: Any) -> Any:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))

    if len(devices) > 1:
        return jax.pmap(function, "devices", devices=devices, donate_argnums=0)
    mapped = jax.vmap(function) if seeds > 1 else once
    return jax.jit(mapped, donate_argnums=0) if args.compile else jax.disable_jit()(mapped)


def starting_state(sim: Simulator, devices: int, args: Args) -> tuple[State, dict[str, int]]:
    """One seed's state, [device, ...], and its counters: new, or from `args.resume`."""
    key, *keys = np.random.SeedSequence(args.seed).generate_state(2 + 2 * devices).reshape(-1, 2)
    agent, counters = jax.jit(partial(initial_agent, sim=sim, args=args))(key), {"steps": 0, "nonfinite_resets": 0}
    own = stacked([(sim.start(args.seed, 1, device), key) for device, key in enumerate(keys)])
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            agent, counters = jax_setup.from_arrays(agent, saved["modules"]), saved["counters"]
            if saved["devices"] == devices:
                own = jax_setup.from_arrays(own, saved["own"])
            else:
                print("The number of devices has changed: the learner goes on exactly, with new episodes.")
                own = stacked([(sim.start(args.seed, 1, i, counters["steps"]), key) for i, key in enumerate(keys)])
    return State(stacked([agent] * devices), *own), counters


def prepare(args: Args) -> list[Any]:
    """Check whatever would otherwise fail only once the work is done, and find the devices."""
    args.check()
    require(args.env_backend != "envpool", "--env-backend envpool cannot be compiled in; use ppo_playground.py")
    require_extra("MuJoCo Playground", "playground", "mujoco_playground")
    machine.choose_gl(args.capture_video, args.render)
    devices = jax_setup.devices(args.cuda, **playground.PRECISION)
    playground.registry_for(args.task)
    if args.capture_video:
        screen.check_rendering(make_task(Variant(args.task), "jax", 1).mj_model)
    return devices


def train(args: Args) -> list[Path]:
    """Train, or continue `args.resume` and the seeds that were trained beside it, and return the run folders."""
    devices = prepare(args)
    seeds = [replace(args, seed=args.seed + i) for i in range(args.num_seeds)]
    if args.resume:
        seeds = [replace(args, seed=seed, resume=str(folder)) for seed, folder in run_folder.companions(args.resume)]
    devices = devices if len(seeds) == 1 and args.compile else devices[:1]
    require(len(seeds) == 1 or args.env_backend != "warp", "--num-seeds needs --env-backend jax")
    for name in ("num_envs", "batch_size"):
        require(
            getattr(args, name) % len(devices) == 0, f"{cli.flag(name)} must be a multiple of {len(devices)} devices"
        )
    if devices[0].platform == "cpu" and args.per_iteration > 100_000:
        print("warning: on a CPU these sizes take hours or days. Use --preset fast.", file=sys.stderr)
    sim = Simulator(args, args.num_envs // len(devices), training=True)
    floats = 4 * (sim.critic_obs_size + sim.action_size) + max(args.value_hidden_layer_sizes, default=0)
    machine.require_memory(4 * floats * args.per_iteration * len(seeds), "a rollout", "--batch-size or --num-seeds")
    states, counters = zip(*(starting_state(sim, len(devices), x) for x in seeds), strict=True)
    state = jax.tree.map(lambda *leaves: np.concatenate(leaves), *states)
    total = args.total_timesteps // args.per_iteration * args.per_iteration
    setup: dict[str, Any] = {"device": ",".join(map(str, devices)), "backend": sim.backend, "compiled": args.compile}
    setup["time_limit"] = sim.time_limit
    with run_folder.open_runs(seeds, ALGORITHM, __file__, total, **setup) as runs:
        step = replicated(partial(iterate, sim=sim, args=args), len(seeds), devices, args)
        learn(step, state, list(zip(runs, seeds, counters, strict=True)), total, args)
    return [run.folder for run in runs]


def learn(
    step: Any, state: State, seeds: list[tuple[run_folder.Run, Args, dict[str, int]]], total: int, args: Args
) -> None:
    """The loop. Each seed has a run, flags and counters, and a slice of the state's leading axis."""
    (first, _, progress), devices = seeds[0], len(state.key) // len(seeds)
    judge, overflowed = cache(lambda: Judge(args)), False

    def each_seed(tree: Any) -> list[Any]:
        """The first seed comes last: once its folder is saved or finished, all are."""
        return [(*seed, part(tree, slice(i * devices, (i + 1) * devices))) for i, seed in enumerate(seeds)][::-1]

    def due(interval: int) -> bool:
        return interval > 0 and progress["steps"] % interval < args.per_iteration and progress["steps"] < total

    def save() -> None:
        require(all(np.isfinite(x).all() for x in jax.tree.leaves(state.agent)), DIVERGED)
        for run, _, counters, own in each_seed(state):
            checkpoint = {"modules": jax_setup.to_arrays(agent := part(own.agent, 0)), "counters": counters}
            checkpoint |= {"devices": devices, "own": jax_setup.to_arrays((own.envs, own.key))}
            run.save(counters["steps"], checkpoint, jax_setup.to_arrays(policy_of(agent)))

    def log_evaluation(run: run_folder.Run, flags: Args, agent: Agent) -> float | None:
        if args.eval_episodes == 0:
            return None
        video = run.folder / "videos" / f"step-{progress['steps']}.mp4" if args.capture_video else None
        totals = judge().play(policy_of(part(agent, 0)), flags.seed, video)
        values = {f"eval/episode_{name}": x.mean() for name, x in totals.items() if name != "length"}
        values |= {
            "eval/episode_reward_std": totals["reward"].std(),
            "eval/avg_episode_length": totals["length"].mean(),
        }
        run.logger.scalars(progress["steps"], values | {"eval/episodic_return": totals["reward"].mean()})
        return float(totals["reward"].mean())

    if not args.resume:
        save()
    while progress["steps"] < total and not first.stop_signal:
        learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress["steps"] / total)
        state, reports = step(state, np.full(len(state.key), learning_rate, np.float32))
        require(np.isfinite(reports["metrics"]).all(), DIVERGED)
        for run, _, counters, report in each_seed(reports):
            scored, returns, lengths = (report[x].swapaxes(0, 1).ravel() for x in ("scored", "returns", "lengths"))
            for i in np.flatnonzero(scored).tolist():  # in order of transition
                run.logger.episode(counters["steps"] + i + 1, float(returns[i]), int(lengths[i]))
            counters["steps"] += args.per_iteration
            counters["nonfinite_resets"] += int(report["broken"].sum())
            values = dict(zip(METRICS, report["metrics"][0], strict=True)) | {"charts/learning_rate": learning_rate}
            values["charts/SPS"] = values["training/sps"] = int(counters["steps"] / run.logger.seconds())
            values |= {"charts/overflows": report["overflows"].sum()} if args.env_backend == "warp" else {}
            run.logger.scalars(counters["steps"], values | {"charts/nonfinite_resets": counters["nonfinite_resets"]})
        if np.any(reports["overflows"]) and not overflowed:
            overflowed = True
            print("warning: Warp ran out of room for contacts; see charts/overflows.", file=sys.stderr)
        first.logger.progress(progress["steps"])
        for run, flags, _, agent in each_seed(state.agent) if due(args.eval_interval) else ():
            log_evaluation(run, flags, agent)
        if due(args.checkpoint_interval):
            save()
    save()
    for run, flags, _, agent in each_seed(state.agent) if progress["steps"] == total else ():
        print(json.dumps(run.finish(total, log_evaluation(run, flags, agent))))


def policy_of(agent: Agent) -> dict[str, Any]:
    return {"actor": agent.params["actor"], "moments": agent.moments}


class Judge:
    """Evaluation: the first episode of envs of its own, without noise, with frozen statistics."""

    def __init__(self, args: Args) -> None:
        count = 1 if args.render else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.args, self.sim = args, Simulator(replace(args, compile=True), count, training=False)
        self.episodes, self.play_round = args.eval_episodes or count, jax.jit(self.one_round)

    def one_round(self, policy: dict[str, Any], envs: Episodes) -> tuple[dict[str, Array], screen.Pose]:
        """Each env's totals, among them the task's own metrics, and the first env's poses."""

        def step(envs: Episodes, _: None) -> tuple[Episodes, Any]:
            obs = normalise(self.sim.observation(envs.states), policy["moments"])
            mean = distribution(policy["actor"], obs, self.sim, self.args)[0]
            after, transition = self.sim.step(envs, jnp.tanh(mean))
            terms = {**after.states.metrics, "reward": transition["rewards"], "length": 1}
            terms = {name: jnp.where(envs.ended, 0, x) for name, x in terms.items()}
            pose = {name: getattr(envs.states.data, name)[0] for name in ("qpos", "mocap_pos", "mocap_quat")}
            return after._replace(ended=envs.ended | after.ended), (terms, pose)

        _, (terms, poses) = jax.lax.scan(step, self.sim.restart(envs), length=self.sim.time_limit)
        return {name: x.sum(0) for name, x in terms.items()}, poses

    def play(self, policy: dict[str, Any], seed: int, video: Path | None) -> dict[str, np.ndarray]:
        rounds, model, dt = [], self.sim.task.mj_model, self.sim.task.dt * self.sim.repeat
        with ExitStack() as stack:
            show = None
            if video or self.args.render:
                show = stack.enter_context(screen.filming(model, dt, video) if video else screen.window(model, dt))
            for epoch in range(math.ceil(self.episodes / self.sim.count)):
                totals, poses = jax.device_get(self.play_round(policy, self.sim.start(seed, 0, epoch)))
                rounds.append(totals)
                for step in range(totals["length"][0]) if show else ():
                    show(part(poses, step))  # type: ignore[misc]
        return {name: np.concatenate([x[name] for x in rounds], dtype=float)[: self.episodes] for name in rounds[0]}


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    prepare(args)
    folder = Path(str(args.evaluate))
    with run_folder.restoring(str(folder), "policy") as saved:
        judge = Judge(args)
        like = jax.eval_shape(partial(initial_agent, sim=judge.sim, args=args), jax.random.PRNGKey(0))
        policy = jax_setup.from_arrays(policy_of(like), saved)
    returns = judge.play(policy, args.seed, folder / "videos/eval.mp4" if args.capture_video else None)["reward"]
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
