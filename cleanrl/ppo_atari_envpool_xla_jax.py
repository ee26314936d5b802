"""PPO on Atari in JAX, through EnvPool's XLA interface: Schulman et al. 2017, arxiv.org/abs/1707.06347

A rollout, emulator included, is one compiled scan. The actor and the critic share the network of Mnih et al. 2015.

    python cleanrl/ppo_atari_envpool_xla_jax.py --env-id Breakout-v5

Departures from CleanRL's script: EnvPool's reset step, which is no transition, is left out of the loss; a time limit
bootstraps from the true last observation; each game is logged once; --clip-vloss works, and is off by default.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict

import numpy as np

from cleanrl_utils import cli, evaluation, export, flags, machine
from cleanrl_utils.errors import importing, require
from cleanrl_utils.machine import allocator
from cleanrl_utils.training import Run, WarmStart

with importing("jax"):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup
    from cleanrl_utils.envs import atari
    from cleanrl_utils.envs.atari import Games, step_games

ALGORITHM = "ppo_atari"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: str = "Breakout-v5"  # an Atari game, as EnvPool names it
    total_timesteps: flags.Steps = 10_000_000  # steps of 4 frames over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 8  # envs stepped side by side
    num_steps: flags.Count = 128  # steps per env in each iteration
    learning_rate: flags.Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: flags.Fraction = 0.99  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: flags.Count = 4  # minibatches per epoch
    update_epochs: flags.Count = 4  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: flags.Positive = 0.1  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = False  # clip the value loss too
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: flags.NonNegative = 0.5  # weight of the value loss
    max_grad_norm: flags.Positive = 0.5  # limit on the gradient's norm
    target_kl: flags.Positive | None = None  # skip the remaining epochs once approx_kl exceeds this

    max_episode_steps: Annotated[int, flags.Range(1, 2**31 - 2)] = 108_000  # as published; EnvPool's is 27,000
    repeat_action_probability: flags.Fraction = 0.0  # sticky actions; ALE's own v5 ids have 0.25
    mask_reset_steps: bool = True  # leave EnvPool's reset steps out of the loss
    bootstrap_time_limits: bool = True  # do not treat the time limit as the end of the game

    seed: flags.Natural = 1  # seed of the weights, the actions and the games
    eval_episodes: Annotated[int, flags.Range(0, 4096)] = 10  # whole games per evaluation; 0 turns evaluation off
    eval_sampling: bool = False  # sample the actions in evaluation, as in training, rather than take the likeliest
    eval_interval: flags.Natural = 0  # steps between evaluations; 0 evaluates only at the end
    torch_deterministic: bool = True  # keep XLA from choosing GPU kernels that do not repeat their results

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // self.num_minibatches

    def check(self) -> None:
        super().check()
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {batch}")
        require(self.total_timesteps >= self.batch_size, f"--total-timesteps must be at least {batch}")


def make_pool(args: Args, count: int, *entropy: int, **options: Any) -> Any:
    """`count` emulators, with seeds of their own for each run and `entropy`. Scores are of whole, unclipped games."""
    return atari.make(
        args.env_id,
        seeds=(np.random.SeedSequence([args.seed, *entropy]).generate_state(count) >> 1).tolist(),
        episodic_life=True,
        reward_clip=True,
        max_episode_steps=args.max_episode_steps,
        repeat_action_probability=args.repeat_action_probability,
        **options,
    )


# Networks


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """An unpadded convolution of [batch, height, width, channel]. The stride must divide the image and the kernel."""
    if jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    # On a CPU, XLA's matrix products are several times as fast as its convolutions. With each stride x stride block
    # of pixels folded into channels, the windows are a few shifted copies of the image.
    def fold(y: Array) -> Array:
        count = y.shape[0]
        blocks = y.shape[1] // stride
        return y.reshape(count, blocks, stride, blocks, -1).swapaxes(2, 3).reshape(count, blocks, blocks, -1)

    x = fold(x)
    filters = fold(kernel.transpose(3, 0, 1, 2))
    shifts = range(filters.shape[1])
    size = x.shape[1] - filters.shape[1] + 1
    windows = jnp.concatenate([x[:, i : i + size, j : j + size] for i in shifts for j in shifts], axis=-1)
    return windows @ filters.reshape(len(filters), -1).T


class Network(nn.Module):
    """Stacked uint8 frames to the actions' logits and a value."""

    actions: int

    @nn.compact
    def __call__(self, frames: Array) -> tuple[Array, Array]:
        orthogonal = nn.initializers.orthogonal
        x = frames.transpose(0, 2, 3, 1) / 255
        for layer, (filters, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            kernel = self.param(f"kernel_{layer}", orthogonal(math.sqrt(2)), (size, size, x.shape[-1], filters))
            x = nn.relu(convolve(x, kernel, stride) + self.param(f"bias_{layer}", nn.initializers.zeros, (filters,)))
        x = nn.relu(nn.Dense(512, kernel_init=orthogonal(math.sqrt(2)))(x.reshape(x.shape[0], -1)))
        logits = nn.Dense(self.actions, kernel_init=orthogonal(0.01))(x)
        values = nn.Dense(1, kernel_init=orthogonal(1))(x)
        return logits, values.squeeze(-1)


class Agent(NamedTuple):
    params: Any
    adam: optax.OptState


def optimiser(args: Args) -> optax.GradientTransformation:
    """Its result is still to be multiplied by the learning rate."""
    return optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(1.0, eps=1e-5))


def initial_agent(key: Array, network: Any, args: Args) -> Agent:
    params = network.init(key, jnp.zeros((1, 4, 84, 84), jnp.uint8))
    return Agent(params, optimiser(args).init(params))


# The maths


class Batch(TypedDict):
    obs: Array  # uint8 [sample, 4, 84, 84]
    actions: Array  # [sample], as is the rest
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array
    counts: Array  # false for a reset step, which is no transition


def log_probability(logits: Array, actions: Array) -> Array:
    chosen = nn.one_hot(actions, logits.shape[-1], dtype=bool)  # an index's gradient is a scatter, serial on a GPU
    return jnp.where(chosen, nn.log_softmax(logits), 0).sum(-1)


def compute_loss(params: Any, batch: Batch, network: Any, args: Args) -> tuple[Array, dict[str, Array]]:
    """The loss on a minibatch, and metrics, each of which is logged as losses/<name>. Means are of what counts."""

    def mean(x: Array) -> Array:
        return jnp.where(batch["counts"], x, 0).sum() / batch["counts"].sum().clip(min=1)

    logits, values = network.apply(params, batch["obs"])
    log_ratio = jnp.where(batch["counts"], log_probability(logits, batch["actions"]) - batch["log_probs"], 0)
    ratio = jnp.exp(log_ratio)
    advantages = batch["advantages"]
    if args.norm_adv:
        centred = advantages - mean(advantages)
        advantages = centred / (jnp.sqrt(mean(jnp.square(centred))) + 1e-8)
    clipped_ratio = ratio.clip(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -mean(jnp.minimum(ratio * advantages, clipped_ratio * advantages))

    errors = jnp.square(values - batch["returns"])
    if args.clip_vloss:
        clipped_values = batch["values"] + (values - batch["values"]).clip(-args.clip_coef, args.clip_coef)
        errors = jnp.maximum(errors, jnp.square(clipped_values - batch["returns"]))
    value_loss = 0.5 * mean(errors)

    entropy = mean(-(nn.softmax(logits) * nn.log_softmax(logits)).sum(-1))
    loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
    metrics = {
        "loss": loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": mean(ratio - 1 - log_ratio),
    }
    return loss, metrics


def compute_gae(
    rewards: Array, values: Array, terminated: Array, ended: Array, gamma: float, gae_lambda: float
) -> Array:
    """Advantages [step, env] from one more step of values. Termination ends the bootstrap; any end cuts the trace."""
    deltas = rewards + gamma * jnp.where(terminated, 0, values[1:]) - values[:-1]

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, cut = step
        advantage = delta + jnp.where(cut, 0, gamma * gae_lambda * later)  # A_t = delta_t + gamma lambda A_t+1
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, ended), reverse=True)[1]


# Training. `collect` and `gradient_step` are what is compiled.


def collect(
    params: Any, games: Games, key: Array, pool_step: Any, network: Any, args: Args
) -> tuple[Games, dict[str, Array]]:
    """A rollout with its advantages, as one row per step of each env, in order of time. Frames stay uint8."""

    def step(games: Games, key: Array) -> tuple[Games, dict[str, Array]]:
        logits, values = network.apply(params, games.obs)
        actions = jax.random.categorical(key, logits)
        seen = {"obs": games.obs, "actions": actions, "log_probs": log_probability(logits, actions), "values": values}
        games, outcome = step_games(games, actions, pool_step)
        return games, seen | outcome

    games, rollout = jax.lax.scan(step, games, jax.random.split(key, args.num_steps))
    # After an episode's end, the next observation is its true last one: the reset step has yet to come.
    values = jnp.concatenate([rollout["values"], network.apply(params, games.obs)[1][None]])
    terminated = rollout["ended"] & ~(rollout["timed_out"] & args.bootstrap_time_limits)
    advantages = compute_gae(rollout["rewards"], values, terminated, rollout["ended"], args.gamma, args.gae_lambda)
    rollout |= {"advantages": advantages, "returns": advantages + rollout["values"]}
    rollout["counts"] = rollout["real"] | (not args.mask_reset_steps)
    return games, {name: column.reshape(-1, *column.shape[2:]) for name, column in rollout.items()}


def gradient_step(
    agent: Agent, batch: dict[str, Array], rows: Array, learning_rate: float, network: Any, args: Args
) -> tuple[Agent, dict[str, Array]]:
    minibatch = {name: column[rows] for name, column in batch.items()}
    grads, metrics = jax.grad(compute_loss, has_aux=True)(agent.params, minibatch, network, args)
    changes, adam = optimiser(args).update(grads, agent.adam)
    params = jax.tree.map(lambda old, change: old + learning_rate * change, agent.params, changes)
    return Agent(params, adam), metrics


def learn(
    agent: Agent, batch: dict[str, Array], step: Any, learning_rate: float, rng: np.random.Generator, args: Args
) -> tuple[Agent, dict[str, Any]]:
    """Run the epochs with `step`, which is `gradient_step` compiled, and return the last minibatch's metrics."""
    for _ in range(args.update_epochs):
        for rows in rng.permutation(args.batch_size).astype(np.int32).reshape(args.num_minibatches, -1):
            agent, metrics = step(agent, batch, rows, learning_rate)
        if args.target_kl is not None and metrics["approx_kl"] > args.target_kl:
            break
    return agent, {f"losses/{name}": float(value) for name, value in metrics.items()}


def draw_key(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=2, dtype=np.uint32)


def average_games(latest: np.ndarray, batch: dict[str, Array]) -> dict[str, float]:
    """Update `latest`, the score and length of each env's last game, and return their means."""
    finished, scores, lengths = (np.asarray(batch[name]) for name in ("finished", "scores", "lengths"))
    for i in np.flatnonzero(finished):
        latest[:, i % latest.shape[1]] = scores[i], lengths[i]
    if np.isnan(latest).all():
        return {}
    score, length = np.nanmean(latest, axis=1)
    return {"charts/avg_episodic_return": score, "charts/avg_episodic_length": length}


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("adam", "latest"))


@allocator.keeping_large_blocks()  # or page faults take two fifths of an update on a CPU
def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    args.check()
    device = jax_setup.set_up(args)[0]
    size = 2 * 4 * 84 * 84 * args.batch_size + 2_000_000 * args.minibatch_size
    machine.require_memory(size, "a rollout", "--num-envs or --num-steps")
    rng = np.random.default_rng(args.seed)
    spaces = atari.spaces(make_pool(args, 1), args)
    network = Network(spaces["action"]["classes"])
    agent = jax_setup.Held(jax.jit(partial(initial_agent, network=network, args=args))(draw_key(rng)))
    latest = np.full((2, args.num_envs), np.nan)
    history = atari.History(args.num_envs)
    state = {"modules": agent, "rng": rng, "latest": latest, "history": history}  # all that --resume brings back
    policy = agent.part("params")
    total = args.total_timesteps // args.batch_size * args.batch_size
    setup = {
        "backend": "envpool",
        "time_limit": args.max_episode_steps,
        "sticky_actions": args.repeat_action_probability,
        "spaces": spaces,
    }
    options = {
        "xla_gpu_exclude_nondeterministic_ops": args.torch_deterministic,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,  # one layer after another stays in the cache
    }
    step = jax_setup.compiled(gradient_step, args, donate=True, scans=True, options=options, network=network)

    with Run(args, ALGORITHM, __file__, state, policy, total, WARM_START, device=device, **setup) as run:
        games, pool_step = history.start(partial(make_pool, args, args.num_envs, 1), run.step)
        gather = jax_setup.compiled(collect, args, scans=True, options=options, pool_step=pool_step, network=network)
        for progress in run.iterations(args.checkpoint_interval):
            began = time.monotonic()
            learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
            games, batch = gather(agent.value.params, games, draw_key(rng))
            history.add(games, batch)
            run.record(atari.info(batch))
            agent.value, metrics = learn(agent.value, batch, step, learning_rate, rng, args)
            metrics["charts/learning_rate"] = learning_rate
            metrics["charts/SPS_update"] = int(args.batch_size / (time.monotonic() - began))
            run.log(metrics | average_games(latest, batch))
            if args.eval_episodes and run.due(args.eval_interval):
                run.log_evaluation(score(agent.value.params, network, args, run.videos(args.capture_video)))
        if args.eval_episodes:
            run.log_evaluation(score(agent.value.params, network, args, run.videos(args.capture_video)))
        if args.export_onnx:
            export_onnx(agent.value.params, network, run.folder, args)
        run.finish()
    return run.folder


# Evaluation


def action_logits(params: Any, obs: Array, network: Any, args: Args) -> Array:
    return network.apply(params, obs)[0]


def score(params: Any, network: Any, args: Args, videos: list[Path]) -> evaluation.Scores:
    """Play whole games, one in each of some envs with seeds of their own."""
    logits = jax_setup.compiled(action_logits, args, network=network)
    rng = np.random.default_rng(args.seed)

    def choose(obs: np.ndarray) -> np.ndarray:
        preferences = np.asarray(logits(params, obs))
        return (preferences + args.eval_sampling * rng.gumbel(size=preferences.shape)).argmax(1)

    return atari.play(make_pool(args, args.eval_episodes, 0, render_mode="rgb_array"), choose, videos, args.render)


def likeliest_actions(params: Any, frames: Array, network: Any, args: Args) -> Array:
    """The four frames may come flattened."""
    return action_logits(params, frames.reshape(-1, 4, 84, 84), network, args).argmax(1)


def export_onnx(params: Any, network: Any, folder: Path, args: Args) -> None:
    act = partial(likeliest_actions, params, network=network, args=args)
    export.write_function(act, mean=128, var=40**2, folder=folder)


def load_weights(folder: str, args: Args) -> tuple[Any, Network]:
    network = Network(atari.spaces(make_pool(args, 1), args)["action"]["classes"])
    shapes = jax.eval_shape(partial(initial_agent, network=network, args=args), jax.random.PRNGKey(0))
    params = jax_setup.Held(shapes.params)
    evaluation.load(params, folder, __file__)
    return params.value, network


def load_policy(folder: str, args: Args) -> Callable[[np.ndarray], Array]:
    params, network = load_weights(folder, args)
    return partial(jax_setup.compiled(likeliest_actions, args, network=network), params)


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    jax_setup.set_up(args)
    params, network = load_weights(str(args.evaluate), args)
    if args.export_onnx:
        export_onnx(params, network, Path(str(args.evaluate)), args)
    return score(params, network, args, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.

FAST: cli.Table = {"*": {"total_timesteps": 400_000, "anneal_lr": False}}  # the published update, for a shorter run


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    return {"preset fast": cli.matching(FAST, args.env_id)} if args.preset == "fast" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
