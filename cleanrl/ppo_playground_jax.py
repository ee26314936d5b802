"""PPO on MuJoCo Playground in JAX, with Brax's recipe: Schulman et al. 2017, arxiv.org/abs/1707.06347

The simulator and the learner are one compiled program. A tanh-normal policy gathers short sequences, and each minibatch
of them takes its value targets from the current critic, which may see privileged observations.

    python cleanrl/ppo_playground_jax.py --env-id CheetahRun --num-seeds 4    # the published sizes, for a GPU
    python cleanrl/ppo_playground_jax.py --env-id CheetahRun --preset fast    # for a CPU

Departures from Brax: every episode starts afresh, task state included; a time limit bootstraps from the true last
observation; the budget counts transitions and is never overshot; evaluation has no noise.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import numpy as np

from cleanrl_utils import cli, evaluation, export, flags, machine, playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import importing, require
from cleanrl_utils.training import Run, WarmStart

with importing("jax,playground"), machine.without_collection():
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen as nn
    from jax import Array

    from cleanrl_utils import jax_setup
    from cleanrl_utils.envs.mjx import Episodes, MjxEnvs
    from cleanrl_utils.envs.mjx_evaluation import Evaluator
    from cleanrl_utils.replicas import Replicas

ALGORITHM = "ppo_playground_jax"  # a run folder opens only in a script with the same value


@dataclass
class Args(flags.RunFlags):  # its base has --seed, --resume, --evaluate and the other flags of every script
    env_id: Annotated[str, flags.Alias("env_name")] = "CartpoleBalance"  # a Playground task, or module:Name
    total_timesteps: flags.Steps = 60_000_000  # transitions over all envs, rounded down to whole iterations
    num_envs: flags.EnvCount = 2048  # envs stepped side by side
    unroll_length: flags.Count = 30  # transitions per sequence
    batch_size: flags.BatchSize = 1024  # sequences per minibatch
    num_minibatches: flags.Count = 32  # minibatches per epoch
    num_updates_per_batch: flags.Count = 16  # epochs
    policy_hidden_layer_sizes: list[flags.Width] = field(default_factory=lambda: [32] * 4)  # the actor's widths
    value_hidden_layer_sizes: list[flags.Width] = field(default_factory=lambda: [256] * 5)  # the critic's widths
    normalize_observations: bool = True  # standardise observations
    reward_scaling: flags.NonNegative = 10.0  # factor on the rewards that the learner sees; logged returns are unscaled
    discounting: flags.Fraction = 0.995  # discount factor
    gae_lambda: flags.Fraction = 0.95  # trace decay of the value targets
    learning_rate: flags.Positive = 1e-3  # Adam's step size
    final_lr_share: flags.NonNegative = 1.0  # the learning rate falls linearly to this share of itself
    clipping_epsilon: flags.Positive = 0.3  # how far the probability ratio may move before clipping
    entropy_cost: flags.NonNegative = 0.01  # weight of the entropy bonus
    max_grad_norm: flags.Positive | None = None  # limit on the gradient's norm

    env_kwargs: flags.Keywords = field(default_factory=dict)  # changes to the task's config
    env_backend: Literal["auto", "mujoco", "warp", "jax"] = "auto"  # the physics: C MuJoCo, Warp on a GPU, or MJX
    max_episode_steps: flags.Steps | None = None  # time limit in the task's own steps; by default the task's
    action_repeat: Annotated[int, flags.Range(1, 1000)] | None = None  # per transition; by default the task's
    use_domain_randomization: bool = False  # give each env a perturbed model: in training, or with --evaluate
    privileged_critic: bool = False  # show the critic the task's privileged observations, if it has any
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: flags.Share = 0.9375  # share of the envs that restart early, in place of Brax's periodic resets
    short_length: flags.Steps = 480  # transitions after which they restart

    seed: flags.Natural = 1  # seed of the weights, the noise and the episodes
    num_seeds: Annotated[int, flags.Range(1, 1024)] = 1  # train --seed and those after it, each into its own folder
    num_eval_envs: flags.EnvCount = 128  # evaluation envs stepped side by side
    eval_episodes: flags.EpisodeCount | None = None  # type: ignore[assignment]
    """by default one per evaluation env; 0 turns evaluation off"""
    eval_interval: flags.Natural = 10_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: flags.Natural = 10_000_000  # transitions between checkpoints; 0 saves only on stopping

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        return self.batch_size * self.num_minibatches * self.unroll_length

    def check(self) -> None:
        super().check()
        whole = self.batch_size * self.num_minibatches % self.num_envs == 0
        require(whole, "--batch-size x --num-minibatches must be a multiple of --num-envs")
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {self.per_iteration}")


def make_env(args: Args, training: bool) -> Any:
    """One of Playground's envs, functional and unbatched."""
    config = playground_task.default_config(args.task, args.env_backend)
    config.action_repeat = args.action_repeat or config.action_repeat
    changes = {key: x for key, x in args.env_kwargs.items() if training or not key.startswith("reward_config.")}
    playground_task.override(config, changes)  # evaluation keeps the stock reward
    env: Any = playground_task.Task(args.task, config)
    env = playground_task.RecordScore(env)  # the score is taken here: wrappers added later shape only the learning
    return env


# Networks. An observation is one vector: what the actor sees, followed by what only the critic may see.


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer, width in enumerate(self.widths):
            dense = nn.Dense(width, kernel_init=nn.initializers.lecun_uniform(), precision="high")  # TF32 on a GPU
            x = dense(nn.swish(x) if layer else x)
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


def actor_network(sim: MjxEnvs, args: Args) -> Any:
    return MLP((*args.policy_hidden_layer_sizes, 2 * sim.action_size))


def critic_network(args: Args) -> Any:
    return MLP((*args.value_hidden_layer_sizes, 1))


def optimiser(args: Args) -> optax.GradientTransformation:
    """Its result is still to be multiplied by the learning rate."""
    clipping = [optax.clip_by_global_norm(args.max_grad_norm)] if args.max_grad_norm else []
    return optax.chain(*clipping, optax.adam(1.0))


def initial_agent(key: Array, sim: MjxEnvs, args: Args) -> Agent:
    actor_key, critic_key = jax.random.split(key)
    obs = jnp.zeros(sim.critic_obs_size)
    params = {"actor": actor_network(sim, args).init(actor_key, obs[: sim.obs_size])}
    params["critic"] = critic_network(args).init(critic_key, obs)
    return Agent(params, Moments(obs, obs + 1, jnp.zeros(())), optimiser(args).init(params))


def normalise(obs: Array, moments: Moments) -> Array:
    return (obs - moments.mean) / jnp.sqrt(moments.var).clip(1e-6, 1e6)


def distribution(actor: Any, obs: Array, sim: MjxEnvs, args: Args) -> tuple[Array, Array]:
    """The mean and standard deviation before tanh. The actor sees only the first part of the observation."""
    mean, spread = jnp.split(actor_network(sim, args).apply(actor, obs[..., : sim.obs_size]), 2, axis=-1)
    return mean, nn.softplus(spread) + 0.001


# The maths

Average = Callable[[Any], Any]  # the mean over a run's devices


class Batch(TypedDict):
    obs: Array  # [step + 1, sequence, critic_obs_size], normalised
    samples: Array  # [step, sequence, action_size], before tanh
    log_probs: Array  # [step, sequence], as is the rest
    rewards: Array  # scaled; at a time limit, with the bootstrap added
    ended: Array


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

    unroll = jax.default_backend() != "cpu"  # on a GPU, each turn of a loop costs kernel launches
    _, later = jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, discounts), reverse=True, unroll=unroll)
    return values[:-1] + deltas + discounts * gae_lambda * later, deltas + discounts * later


def compute_loss(
    params: Any, batch: Batch, noise: Array, sim: MjxEnvs, args: Args, average: Average
) -> tuple[Array, dict[str, Array]]:
    """The loss on a minibatch, and metrics, each of which is logged as training/<name>."""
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
    return loss, {"total_loss": loss, "policy_loss": policy_loss, "v_loss": value_loss, "entropy_loss": entropy_loss}


def merge_moments(moments: Moments, rows: Array, devices: int = 1, average: Average = lambda x: x) -> Moments:
    """Add each device's rows to a running mean and variance (Chan, Golub and LeVeque 1979)."""
    samples = moments.samples + float(devices * len(rows))
    batch_mean = average(rows.mean(0))
    share = float(devices * len(rows)) / samples
    delta = batch_mean - moments.mean
    var = (1 - share) * (moments.var + share * delta**2) + share * average(jnp.square(rows - batch_mean).mean(0))
    return Moments(moments.mean + share * delta, var, samples)


# Training. These functions are pure, and are written for one device of one seed.


class State(NamedTuple):
    agent: Agent
    envs: Episodes
    key: Array  # of the action noise and the minibatches


def collect(agent: Agent, envs: Episodes, key: Array, sim: MjxEnvs, args: Args) -> tuple[Episodes, dict[str, Array]]:
    """An iteration's transitions, [step, env, ...], with the normaliser frozen."""

    def step(envs: Episodes, noise: Array) -> tuple[Episodes, dict[str, Array]]:
        envs = sim.restart(envs)
        obs = sim.observe(envs)
        mean, std = distribution(agent.params["actor"], normalise(obs, agent.moments), sim, args)
        samples = mean + std * noise
        envs, transition = sim.step(envs, jnp.tanh(samples))
        return envs, transition | {"obs": obs, "samples": samples, "log_probs": gaussian_log_prob(samples, mean, std)}

    shape = args.per_iteration // args.num_envs, sim.count, sim.action_size
    return jax.lax.scan(step, envs, jax.random.normal(key, shape))


def as_sequences(column: Array, length: int) -> Array:
    """[step, env, ...] as [length, sequence, ...]."""
    return column.reshape(-1, length, *column.shape[1:]).swapaxes(0, 1).reshape(length, -1, *column.shape[2:])


def make_batch(agent: Agent, rollout: dict[str, Array], args: Args) -> Batch:
    """Normalise a rollout, add the bootstrap of each time limit to its reward, and cut it into sequences."""
    obs = normalise(rollout["obs"], agent.moments)
    next_obs = normalise(rollout["next_obs"], agent.moments)
    last_values = critic_network(args).apply(agent.params["critic"], next_obs).squeeze(-1)
    bootstrap = jnp.where(rollout["ended"] & ~rollout["terminated"], args.discounting * last_values, 0)
    columns = {"obs": obs, "next_obs": next_obs, "rewards": args.reward_scaling * rollout["rewards"] + bootstrap}
    columns |= {name: rollout[name] for name in ("samples", "log_probs", "ended")}
    batch: Any = {name: as_sequences(column, args.unroll_length) for name, column in columns.items()}
    batch["obs"] = jnp.concatenate([batch["obs"], batch.pop("next_obs")[-1:]])
    return batch


def learn_from(
    agent: Agent, batch: Any, keys: Array, learning_rate: Array, sim: MjxEnvs, args: Args, average: Average
) -> tuple[Agent, dict[str, Array]]:
    """Run the epochs, and return the mean of each metric. `keys` are of the order and of the noise."""

    def minibatch_step(agent: Agent, inputs: tuple[Array, Array]) -> tuple[Agent, dict[str, Array]]:
        sequences, key = inputs
        minibatch = {name: column[:, sequences] for name, column in batch.items()}
        noise = jax.random.normal(key, minibatch["samples"].shape)
        gradient = jax.grad(compute_loss, has_aux=True)
        grads, metrics = average(gradient(agent.params, minibatch, noise, sim, args, average))
        changes, adam = optimiser(args).update(grads, agent.adam)
        params = jax.tree.map(lambda old, change: old + learning_rate * change, agent.params, changes)
        return agent._replace(params=params, adam=adam), metrics

    count = batch["ended"].shape[1]
    shuffle = jax.vmap(lambda key: jax.random.permutation(key, count))
    order = shuffle(jax.random.split(keys[0], args.num_updates_per_batch)).reshape(-1, count // args.num_minibatches)
    agent, metrics = jax.lax.scan(minibatch_step, agent, (order, jax.random.split(keys[1], len(order))))
    return agent, {f"training/{name}": values.mean() for name, values in metrics.items()}


def iteration(state: State, learning_rate: Array, sim: MjxEnvs, args: Args) -> tuple[State, dict, dict]:
    """Collect and learn. Also returns the envs' `info`, and the metrics."""
    devices = args.num_envs // sim.count
    average: Average = partial(jax.lax.pmean, axis_name="devices") if devices > 1 else lambda x: x
    keys = jax.random.split(state.key, 4)
    agent = state.agent
    envs, rollout = collect(agent, state.envs, keys[1], sim, args)
    if args.normalize_observations:
        rows = rollout["obs"].reshape(-1, sim.critic_obs_size)
        agent = agent._replace(moments=merge_moments(agent.moments, rows, devices, average))
    agent, metrics = learn_from(agent, make_batch(agent, rollout, args), keys[2:], learning_rate, sim, args, average)
    return State(agent, envs, keys[0]), sim.info(envs, rollout), metrics


def initial_state(seed: int, device: int, *entropy: int, sim: MjxEnvs, args: Args) -> State:
    """A seed's devices have the same agent, and envs and noise of their own."""
    keys = np.random.SeedSequence(seed).generate_state(4 + 2 * device).reshape(-1, 2)
    agent = jax.jit(partial(initial_agent, sim=sim, args=args))(keys[0])
    return State(agent, sim.start(seed, 1, device, *entropy), keys[-1])


# --init-from takes all of another run's state but its optimisers and what is `fresh`.
WARM_START = WarmStart(fresh=("adam", "own"))


def train(args: Args) -> list[Path]:
    """Train, or continue `args.resume` and the seeds that were trained beside it, and return the run folders."""
    args.check()
    replicas = Replicas(args, jax_setup.set_up(args, **playground.PRECISION))
    replicas.require_shared("batch_size", args.batch_size)
    if replicas.devices[0].platform == "cpu" and args.per_iteration > 100_000:
        print("warning: on a CPU these sizes take hours or days. Use --preset fast.", file=sys.stderr)
    restarts = Restarts(args.short_envs, args.stagger, args.short_length)
    sim = MjxEnvs(make_env(args, True), args, args.num_envs // len(replicas.devices), restarts, args.privileged_critic)
    floats = 4 * (sim.critic_obs_size + sim.action_size) + max(args.value_hidden_layer_sizes, default=0)
    machine.require_memory(4 * floats * args.per_iteration * args.num_seeds, "a rollout", "--batch-size or --num-seeds")
    replicas.build(initial_state, iteration, sim)
    state: dict[str, Any] = {}  # what --resume brings back beside each seed's `State`
    evaluator = Evaluator(make_env, best_actions, args)
    total = args.total_timesteps // args.per_iteration * args.per_iteration

    with replicas.runs(ALGORITHM, __file__, state, policy_of, total, WARM_START) as runs:
        for progress in replicas.iterations(args.checkpoint_interval):
            learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress)
            for run, (info, metrics) in zip(runs, replicas.step(learning_rate), strict=True):
                run.record(info)
                run.log({**metrics, "charts/learning_rate": learning_rate, "training/sps": run.speed()})
                if args.eval_episodes != 0 and run.due(args.eval_interval):
                    log_evaluation(run, replicas.agent(run), evaluator)
        for run in reversed(runs):  # once the first seed is finished, all are
            if args.eval_episodes != 0:
                log_evaluation(run, replicas.agent(run), evaluator)
            if args.export_onnx:
                export_onnx(policy_of(replicas.agent(run)), sim, run.folder, args)
            run.finish()
    return [run.folder for run in runs]


# Evaluation


def policy_of(agent: Agent) -> dict[str, Any]:
    return {"actor": agent.params["actor"], "moments": agent.moments}


def best_actions(policy: dict[str, Any], obs: Array, sim: MjxEnvs, args: Args) -> Array:
    """Without noise, with frozen statistics."""
    seen = jax.tree.map(
        lambda x: x[: obs.shape[-1]] if x.ndim else x, policy["moments"]
    )  # a robot has no critic's part
    mean, _ = distribution(policy["actor"], normalise(obs, seen), sim, args)
    return jnp.tanh(mean)


def log_evaluation(run: Run, agent: Agent, evaluator: Evaluator) -> None:
    scores = evaluator.play(policy_of(agent), run.args.seed, run.videos(run.args.capture_video))
    published = {f"eval/episode_{name}": totals.mean() for name, totals in scores.numbers.items()}  # the task's terms
    published["eval/episode_reward"] = scores.returns.mean()
    published["eval/episode_reward_std"] = scores.returns.std()
    published["eval/avg_episode_length"] = scores.lengths.mean()
    run.log_evaluation(scores, published)


def export_onnx(policy: dict[str, Any], sim: MjxEnvs, folder: Path, args: Args) -> None:
    mean, var = policy["moments"].mean[: sim.obs_size], policy["moments"].var[: sim.obs_size]
    export.write_function(partial(best_actions, policy, sim=sim, args=args), mean, var, folder)


def load_weights(folder: str, sizes: Any, args: Args) -> dict[str, Any]:
    shapes = jax.eval_shape(partial(initial_agent, sim=sizes, args=args), jax.random.PRNGKey(0))
    policy = jax_setup.Held(policy_of(shapes))
    evaluation.load(policy, folder, __file__)
    return dict(policy.value)


def load_policy(folder: str, args: Args) -> Callable[[Any], Array]:
    sizes = playground_task.sizes(make_env, args, args.privileged_critic)
    return partial(jax_setup.compiled(best_actions, args, sim=sizes), load_weights(folder, sizes, args))


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    args.check()
    jax_setup.set_up(args, **playground.PRECISION)
    evaluator = Evaluator(make_env, best_actions, args)
    policy = load_weights(str(args.evaluate), playground_task.sizes(make_env, args, args.privileged_critic), args)
    if args.export_onnx:
        export_onnx(policy, evaluator.sim, Path(str(args.evaluate)), args)
    return evaluator.play(policy, args.seed, evaluation.videos(args)).summary()


# Presets. A row is for the ids that its patterns match, and later rows win.


def sizes(envs: int, unroll: int, batch: int, epochs: int) -> dict[str, Any]:
    return {"num_envs": envs, "unroll_length": unroll, "batch_size": batch, "num_updates_per_batch": epochs}


def networks(actor: list[int], critic: list[int] | None = None) -> dict[str, Any]:
    return {"policy_hidden_layer_sizes": actor, "value_hidden_layer_sizes": critic or [256] * 5}


def budget(millions: int, short_length: int | None = None) -> dict[str, Any]:
    """`short_length` is the time between Brax's periodic resets, where that is less than an episode."""
    restarts = {"short_envs": 0.9375, "short_length": short_length} if short_length else {"short_envs": 0.0}
    return {"total_timesteps": millions * 1_000_000, **restarts}


DM_CONTROL = "Acrobot* BallInCup Cartpole* CheetahRun Finger* FishSwim Hopper* Humanoid* Pendulum* PointMass Reacher*"
DM_CONTROL += " Swimmer* Walker*"
LOCOMOTION = "Apollo* Barkour* Berkeley* G1* Go1* H1* Op3* Spot* T1*"
MANIPULATION = "Aero* Aloha* Leap* Panda*"
OWN = "*:*"  # module:Name
WIDE = networks([512, 256, 128], [512, 256, 128]) | {"privileged_critic": True}
GENTLE = {"clipping_epsilon": 0.2, "entropy_cost": 0.005}
GRASPING = {"learning_rate": 1e-3, "entropy_cost": 0.02}
PANDA = GRASPING | sizes(envs=2048, unroll=10, batch=512, epochs=8)
TASKS: cli.Table = {  # Playground 0.2.0's settings. The defaults are dm_control's
    "Acrobot* Swimmer* WalkerRun": budget(100, short_length=960),
    "BallInCup FingerSpin": {"discounting": 0.95},
    "Pendulum*": budget(15) | {"action_repeat": 4, "num_updates_per_batch": 4},
    f"{LOCOMOTION} {MANIPULATION} {OWN}": {"reward_scaling": 1.0, "discounting": 0.97, "learning_rate": 3e-4},
    OWN: {"short_envs": 0.0, "privileged_critic": True},
    LOCOMOTION: {
        **budget(100, short_length=140) | sizes(envs=8192, unroll=20, batch=256, epochs=4) | networks([128] * 4),
        "max_grad_norm": 1.0,
    },
    "Go1Joystick*": budget(200, short_length=280) | WIDE,
    "Go1Handstand Go1Footstand": budget(100, short_length=320) | WIDE,
    "Go1Getup": budget(50, short_length=160) | WIDE,
    "G1* T1* Apollo*": budget(200) | WIDE | GENTLE,
    "Berkeley*": budget(150, short_length=140) | WIDE | GENTLE,
    "AlohaHandOver": {
        **budget(100, short_length=240) | sizes(envs=2048, unroll=15, batch=512, epochs=8) | networks([256] * 3),
        **GRASPING,
        "max_grad_norm": 1.0,
    },
    "AlohaSinglePegInsertion": budget(75) | sizes(envs=1024, unroll=40, batch=512, epochs=8) | networks([256] * 4),
    "PandaOpenCabinet": budget(40) | PANDA,
    "PandaPickCube*": budget(20) | PANDA,
    "PandaPickCubeCartesian": {
        **budget(5) | sizes(envs=1024, unroll=10, batch=256, epochs=8) | networks([256] * 2),
        "num_minibatches": 8,
        "reward_scaling": 0.1,
        "learning_rate": 5e-4,
        "entropy_cost": 0.0075,
        "max_grad_norm": 1.0,
    },
    "PandaRobotiqPushCube": {
        **budget(450) | sizes(envs=8192, unroll=100, batch=512, epochs=8) | networks([64] * 4),
        "discounting": 0.994,
        "learning_rate": 6e-4,
        "num_eval_envs": 32,
    },
    "Leap* Aero*": budget(100) | sizes(envs=8192, unroll=40, batch=256, epochs=4) | WIDE,
    "LeapCubeReorient": budget(200) | {"discounting": 0.99},
    "Aero*": budget(300),
}
FAST: cli.Table = {
    "*": {
        **budget(2),
        **sizes(envs=256, unroll=32, batch=32, epochs=4),
        **networks([64, 64], [128, 128]),
        "num_minibatches": 8,
        "stagger": True,
        "learning_rate": 2e-3,
        "final_lr_share": 0.05,
        "entropy_cost": 0.003,
        "max_grad_norm": 1.0,
        "num_eval_envs": 32,
        "eval_interval": 1_000_000,
        "checkpoint_interval": 1_000_000,
    },
    DM_CONTROL: {"discounting": 0.98, "reward_scaling": 0.1, "action_repeat": 2},
    "BallInCup FingerSpin": {"discounting": 0.95},
    # These are decided in an episode's first seconds, so most envs practise those.
    "BallInCup CartpoleBalanceSparse Finger* Hopper* Pendulum* PointMass Reacher* Walker*": {
        "short_envs": 0.75,
        "short_length": 50,
    },
    "Finger* WalkerWalk": sizes(envs=128, unroll=32, batch=16, epochs=8),  # updates cost little beside physics
    "Finger*": {"entropy_cost": 0.02},
    "FingerTurn*": {"action_repeat": 4, "short_length": 25},
    "Pendulum*": {"action_repeat": 4, "entropy_cost": 0.01},
    "BallInCup": {"action_repeat": 4, "total_timesteps": 600_000},  # only a swing finds the cup
    "Acrobot* CartpoleSwingupSparse": {  # only long pushes find their rewards
        "action_repeat": 12,
        "discounting": 0.97,
        "entropy_cost": 0.05,
        "learning_rate": 1e-3,
    },
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    fast = cli.matching(FAST, args.task) if args.preset == "fast" else {}
    return {f"task {args.task}": cli.matching(TASKS, args.task), "preset fast": fast}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


if __name__ == "__main__":
    cli.main(parse_args, train, evaluate)
