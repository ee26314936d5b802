"""Released names of ppo_atari_envpool_xla_jax.py."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from cleanrl_utils import jax_setup, machine
from cleanrl_utils.compat._binding import bind
from cleanrl_utils.errors import require

METRICS = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def ppo_loss(script: Any, params: Any, batch: dict[str, Array], network: Any, args: Any) -> tuple[Array, Array]:
    loss, metrics = script.compute_loss(params, batch, network, args)
    return loss, jax.numpy.stack([metrics[name] for name in METRICS])


def minibatch_step(
    script: Any, agent: Any, batch: dict[str, Array], rows: Array, learning_rate: float, network: Any, args: Any
) -> tuple[Any, Array]:
    agent, metrics = script.gradient_step(agent, batch, rows, learning_rate, network, args)
    return agent, jax.numpy.stack([metrics[name] for name in METRICS])


def update(
    agent: Any, batch: dict[str, Array], step: Any, rng: np.random.Generator, args: Any
) -> tuple[Any, dict[str, float]]:
    """Run the epochs with `step`, which is `minibatch_step` compiled or not, and return what to log."""
    for _ in range(args.update_epochs):
        for rows in rng.permutation(args.batch_size).astype(np.int32).reshape(args.num_minibatches, -1):
            agent, metrics = step(agent, batch, rows)
        if args.target_kl is not None and metrics[METRICS.index("approx_kl")] > args.target_kl:
            break
    require(np.isfinite(metrics).all(), DIVERGED)
    return agent, {f"losses/{name}": value for name, value in zip(METRICS, metrics.tolist(), strict=True)}


def compiled(function: Any, args: Any, **options: Any) -> Any:
    repeatable = {"xla_gpu_exclude_nondeterministic_ops": args.torch_deterministic}
    return jax.jit(function, compiler_options=repeatable, **options) if args.compile else jax.disable_jit()(function)


def prepare(args: Any) -> Any:
    """Check whatever would otherwise fail only once the work is done, and find the device."""
    args.check()
    machine.choose_gl(video=False, window=args.render)
    return jax_setup.devices(args.cuda)[0]


def play(script: Any, params: Any, network: Any, args: Any, video: Path | None) -> np.ndarray:
    return np.asarray(script.score(params, network, args, [video] if video else []).returns)


def adapters(script: Any) -> dict[str, Any]:
    return bind(script, ppo_loss, minibatch_step, update, compiled, prepare, play, METRICS=METRICS, DIVERGED=DIVERGED)
