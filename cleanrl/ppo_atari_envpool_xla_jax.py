"""PPO on Atari in JAX, through EnvPool's XLA interface: Schulman et al. 2017, arxiv.org/abs/1707.06347

A rollout, emulator included, is one compiled scan. The actor and the critic share the network of Mnih et al. 2015.

    python cleanrl/ppo_atari_envpool_xla_jax.py --env-id Breakout-v5

Departures from CleanRL's script: EnvPool's reset step, which is no transition, is left out of the loss; a time limit
bootstraps from the true last observation; each game is logged once; --clip-vloss works, and is off by default.
"""

import difflib
import json
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cleanrl_utils import cli, export, machine, run_folder, screen
from cleanrl_utils.errors import importing, require, short_errors

with importing("jax"):
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup

ALGORITHM = "ppo_atari"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "Breakout-v5"  # an Atari game, as EnvPool names it
    preset: Literal["fast"] | None = None  # a run short enough for a CPU
    total_timesteps: int = 10_000_000  # steps of 4 frames over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the actions and the games
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    eval_episodes: int = 10  # whole games per evaluation; 0 turns evaluation off
    eval_sampling: bool = False  # sample the actions in evaluation, as in training, rather than take the likeliest
    eval_interval: int = 0  # steps between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 100_000  # steps between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    capture_video: bool = False  # film the first game of each evaluation, in colour
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # learn on a GPU if there is one
    compile: bool = True  # compile the rollout and the minibatch step; turn off to use a debugger
    torch_deterministic: bool = True  # keep XLA from choosing GPU kernels that do not repeat their results

    max_episode_steps: int = 108_000  # time limit of a game, as in the published runs; EnvPool's own is now 27,000
    repeat_action_probability: float = 0.0  # sticky actions; ALE's own v5 ids have 0.25
    mask_reset_steps: bool = True  # leave EnvPool's reset steps out of the loss
    bootstrap_time_limits: bool = True  # do not treat the time limit as the end of the game
    num_envs: int = 8  # envs stepped side by side
    num_steps: int = 128  # steps per env in each iteration
    learning_rate: float = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # trace decay of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each batch
    norm_adv: bool = True  # standardise the advantages in each minibatch
    clip_coef: float = 0.1  # how far the probability ratio, and the value, may move before clipping
    clip_vloss: bool = False  # clip the value loss too
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # skip the remaining epochs once approx_kl exceeds this

    batch_size: int = 0  # always recomputed: num_envs * num_steps
    minibatch_size: int = 0  # always recomputed: batch_size // num_minibatches
    num_iterations: int = 0  # always recomputed: total_timesteps // batch_size

    def check(self) -> None:
        """Refuse impossible values, and fill in the derived sizes."""
        counts = ("num_envs", "num_steps", "num_minibatches", "update_epochs", "max_episode_steps")
        for name in (*counts, "learning_rate", "clip_coef", "max_grad_norm", "target_kl"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name in ("seed", "eval_episodes", "eval_interval", "checkpoint_interval", "vf_coef"):
            require(getattr(self, name) >= 0, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "gae_lambda", "repeat_action_probability"):
            require(0 <= getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(self.max_episode_steps < 2**31 - 1, "--max-episode-steps must be below 2**31 - 1")
        require(self.eval_episodes or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        require(not (self.render and self.capture_video), "give --render or --capture-video, not both")
        self.batch_size = self.num_envs * self.num_steps
        self.minibatch_size = self.batch_size // self.num_minibatches
        self.num_iterations = self.total_timesteps // self.batch_size
        batch = f"--num-envs x --num-steps = {self.batch_size}"
        require(self.batch_size % self.num_minibatches == 0, f"--num-minibatches must divide {batch}")
        require(self.num_iterations >= 1, f"--total-timesteps must be at least {batch}")


FAST = {"total_timesteps": 400_000, "anneal_lr": False}  # the published update, for a shorter run


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    return {"preset fast": FAST} if args.preset == "fast" else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments. A lost life ends an episode but not the game. The step after an episode's end ignores its action and
# returns the next start.


def make_pool(args: Args, count: int, *entropy: int, **options: Any) -> Any:
    """`count` emulators, with seeds of their own for each run and `entropy`."""
    import envpool

    games = [name for name, spec in envpool.registration.registry.specs.items() if spec[0] == "envpool.atari"]
    close = difflib.get_close_matches(args.env_id, games, cutoff=0.5) or ["Breakout-v5"]
    require(args.env_id in games, f"--env-id {args.env_id} is not one of EnvPool's games; try {', '.join(close)}")
    return envpool.make_gymnasium(
        args.env_id,
        num_envs=count,
        num_threads=min(count, machine.cores()),
        env_seed=(np.random.SeedSequence([args.seed, *entropy]).generate_state(count) >> 1).tolist(),
        episodic_life=True,
        reward_clip=True,
        max_episode_steps=args.max_episode_steps,
        repeat_action_probability=args.repeat_action_probability,
        **options,
    )


class Games(NamedTuple):
    """What one step hands to the next."""

    handle: Array  # EnvPool's; passing it along keeps the steps in order
    obs: Array  # uint8 [env, 4, 84, 84]
    ended: Array  # the next step of these envs is a reset
    lives: Array
    scores: Array  # of the game so far, unclipped
    lengths: Array


def start_games(pool: Any) -> tuple[Games, Any]:
    """The first observations, and the pool's step function for compiled code."""
    (obs, info), (handle, _, _, pool_step) = pool.reset(), pool.xla()
    zeros = partial(np.zeros, len(pool))
    arrays: Any = handle, obs, zeros(bool), info["lives"], zeros(np.float32), zeros(np.int32)
    return Games(*arrays), pool_step


def step_games(games: Games, actions: Array, pool_step: Any) -> tuple[Games, dict[str, Array]]:
    handle, (obs, rewards, terminated, truncated, info) = pool_step(games.handle, actions)
    game_over, real = info["terminated"] > 0, ~games.ended
    scores, lengths = games.scores + info["reward"], games.lengths + real
    finished = real & (game_over | truncated)
    step = {"rewards": rewards, "ended": terminated | truncated, "real": real}
    step["timed_out"] = truncated & ~game_over & (info["lives"] >= games.lives)
    step |= {"finished": finished, "scores": scores, "lengths": lengths}
    scores, lengths = jnp.where(finished, 0, scores), jnp.where(finished, 0, lengths)
    return Games(handle, obs, step["ended"], info["lives"], scores, lengths), step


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
        blocks = y.shape[1] // stride
        return y.reshape(len(y), blocks, stride, blocks, -1).swapaxes(2, 3).reshape(len(y), blocks, blocks, -1)

    x, filters = fold(x), fold(kernel.transpose(3, 0, 1, 2))
    shifts, size = range(filters.shape[1]), x.shape[1] - filters.shape[1] + 1
    windows = jnp.concatenate([x[:, i : i + size, j : j + size] for i in shifts for j in shifts], axis=-1)
    return windows @ filters.reshape(len(filters), -1).T


class Network(nn.Module):
    """Stacked uint8 frames to the actions' logits and a value."""

    actions: int

    @nn.compact
    def __call__(self, frames: Array) -> tuple[Array, Array]:
        orthogonal, x = nn.initializers.orthogonal, frames.transpose(0, 2, 3, 1) / 255
        for layer, (filters, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            kernel = self.param(f"kernel_{layer}", orthogonal(math.sqrt(2)), (size, size, x.shape[-1], filters))
            x = nn.relu(convolve(x, kernel, stride) + self.param(f"bias_{layer}", nn.initializers.zeros, (filters,)))
        x = nn.relu(nn.Dense(512, kernel_init=orthogonal(math.sqrt(2)))(x.reshape(len(x), -1)))
        logits, values = nn.Dense(self.actions, kernel_init=orthogonal(0.01)), nn.Dense(1, kernel_init=orthogonal(1))
        return logits(x), values(x).squeeze(-1)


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

METRICS = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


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


def log_probability(logits: Array, actions: Array) -> Array:
    return jnp.take_along_axis(nn.log_softmax(logits), actions[:, None], axis=1).squeeze(1)


def ppo_loss(params: Any, batch: dict[str, Array], network: Any, args: Args) -> tuple[Array, Array]:
    """The loss on a minibatch, and the METRICS. Every mean is over the samples that count."""

    def mean(x: Array) -> Array:
        return jnp.where(batch["counts"], x, 0).sum() / batch["counts"].sum().clip(min=1)

    logits, values = network.apply(params, batch["obs"])
    log_ratio = jnp.where(batch["counts"], log_probability(logits, batch["actions"]) - batch["log_probs"], 0)
    ratio, advantages = jnp.exp(log_ratio), batch["advantages"]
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
    return loss, jnp.stack([loss, policy_loss, value_loss, entropy, mean(ratio - 1 - log_ratio)])


# Training. `collect` and `minibatch_step` are what is compiled.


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


def minibatch_step(
    agent: Agent, batch: dict[str, Array], rows: Array, learning_rate: float, network: Any, args: Args
) -> tuple[Agent, Array]:
    minibatch = {name: column[rows] for name, column in batch.items()}
    grads, metrics = jax.grad(ppo_loss, has_aux=True)(agent.params, minibatch, network, args)
    changes, adam = optimiser(args).update(grads, agent.adam)
    return Agent(jax.tree.map(lambda old, change: old + learning_rate * change, agent.params, changes), adam), metrics


def update(
    agent: Agent, batch: dict[str, Array], step: Any, rng: np.random.Generator, args: Args
) -> tuple[Agent, dict[str, float]]:
    """Run the epochs with `step`, which is `minibatch_step` compiled or not, and return what to log."""
    for _ in range(args.update_epochs):
        for rows in rng.permutation(args.batch_size).astype(np.int32).reshape(args.num_minibatches, -1):
            agent, metrics = step(agent, batch, rows)
        if args.target_kl is not None and metrics[METRICS.index("approx_kl")] > args.target_kl:
            break
    require(np.isfinite(metrics).all(), DIVERGED)
    return agent, {f"losses/{name}": value for name, value in zip(METRICS, metrics.tolist(), strict=True)}


def compiled(function: Any, args: Args, **options: Any) -> Any:
    repeatable = {"xla_gpu_exclude_nondeterministic_ops": args.torch_deterministic}
    return jax.jit(function, compiler_options=repeatable, **options) if args.compile else jax.disable_jit()(function)


def prepare(args: Args) -> Any:
    """Check whatever would otherwise fail only once the work is done, and find the device."""
    args.check()
    machine.choose_gl(video=False, window=args.render)
    return jax_setup.devices(args.cuda)[0]


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    device, rng = prepare(args), np.random.default_rng(args.seed)
    size = 2 * 4 * 84 * 84 * args.batch_size + 2_000_000 * args.minibatch_size
    machine.require_memory(size, "a rollout", "--num-envs or --num-steps")

    def draw_key() -> np.ndarray:
        return rng.integers(2**32, size=2, dtype=np.uint32)

    network = Network(int(make_pool(args, 1).action_space.n))
    agent, steps = jax.jit(partial(initial_agent, network=network, args=args))(draw_key()), 0
    latest = np.full((2, args.num_envs), np.nan)  # the score and length of each env's last game
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            agent, steps, latest = jax_setup.from_arrays(agent, saved["modules"]), saved["steps"], saved["latest"]
            rng.bit_generator.state = saved["rng"]
        print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
    games, pool_step = start_games(pool := make_pool(args, args.num_envs, 1, steps))
    gather = compiled(partial(collect, pool_step=pool_step, network=network, args=args), args)
    step = compiled(partial(minibatch_step, network=network, args=args), args, donate_argnums=0)

    def save() -> None:
        require(all(np.isfinite(x).all() for x in jax.tree.leaves(agent)), DIVERGED)
        state = {"modules": jax_setup.to_arrays(agent), "steps": steps, "latest": latest}
        run.save(steps, {**state, "rng": rng.bit_generator.state}, jax_setup.to_arrays(agent.params))

    def due(interval: int) -> bool:
        return interval > 0 and steps % interval < args.batch_size and steps < total

    def log_evaluation() -> float | None:
        if not args.eval_episodes:
            return None
        video = run.folder / "videos" / f"step-{steps}.mp4" if args.capture_video else None
        score = float(np.mean(play(agent.params, network, args, video)))
        run.logger.scalars(steps, {"eval/episodic_return": score})
        return score

    total = args.num_iterations * args.batch_size
    setup = {"device": str(device), "backend": "envpool", "compiled": args.compile}
    setup |= {"time_limit": args.max_episode_steps, "sticky_actions": pool.config["repeat_action_probability"]}
    with run_folder.open_run(args, ALGORITHM, __file__, total, **setup) as run:
        save()
        while steps < total and not run.stop_signal:
            began, learning_rate = time.monotonic(), args.learning_rate * (1 - steps / total if args.anneal_lr else 1)
            games, batch = gather(agent.params, games, draw_key())
            agent, metrics = update(agent, batch, partial(step, learning_rate=learning_rate), rng, args)

            finished, scores, lengths = (np.asarray(batch[name]) for name in ("finished", "scores", "lengths"))
            for i in np.flatnonzero(finished).tolist():
                run.logger.episode(steps + i + 1, float(scores[i]), int(lengths[i]))
                latest[:, i % args.num_envs] = scores[i], lengths[i]
            steps += args.batch_size
            if not np.isnan(latest).all():
                score, length = np.nanmean(latest, axis=1)
                metrics |= {"charts/avg_episodic_return": score, "charts/avg_episodic_length": length}
            metrics |= {"charts/learning_rate": learning_rate, "charts/SPS": int(steps / run.logger.seconds())}
            metrics["charts/SPS_update"] = int(args.batch_size / (time.monotonic() - began))
            run.logger.scalars(steps, metrics)
            run.logger.progress(steps)
            if due(args.eval_interval):
                log_evaluation()
            if due(args.checkpoint_interval):
                save()
        save()
        if steps == total:
            print(json.dumps(run.finish(total, log_evaluation())))
    return run.folder


def play(params: Any, network: Any, args: Args, video: Path | None) -> np.ndarray:
    """The scores of whole games, one in each of some envs with seeds of their own. The first is filmed or shown."""
    pool = make_pool(args, args.eval_episodes, 0, render_mode="rgb_array")
    logits, rng = compiled(lambda *inputs: network.apply(*inputs)[0], args), np.random.default_rng(args.seed)
    obs, scores, playing = pool.reset()[0].copy(), np.zeros(len(pool)), np.ones(len(pool), bool)
    fps = 60 / 4
    with export.video(video, fps) if video else screen.frames_window(fps) if args.render else nullcontext() as show:
        while playing.any():
            if show and playing[0]:
                show(pool.render([0])[0])
            preferences = np.asarray(logits(params, obs))
            actions = (preferences + args.eval_sampling * rng.gumbel(size=preferences.shape)).argmax(1)
            frames, _, _, truncated, info = pool.step(actions[playing], np.flatnonzero(playing))
            ids = info["env_id"]
            obs[ids], scores[ids] = frames, scores[ids] + info["reward"]
            playing[ids] = ~truncated & (info["terminated"] == 0)
    return scores


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    prepare(args)
    folder, network = Path(str(args.evaluate)), Network(int(make_pool(args, 1).action_space.n))
    like = jax.eval_shape(partial(initial_agent, network=network, args=args), jax.random.PRNGKey(0))
    with run_folder.restoring(str(folder), "policy") as saved:
        params = jax_setup.from_arrays(like.params, saved)
    returns = play(params, network, args, folder / "videos/eval.mp4" if args.capture_video else None)
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
