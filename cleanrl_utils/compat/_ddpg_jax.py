"""The part of DDPG's released names that is in JAX."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from cleanrl_utils import jax_setup
from cleanrl_utils.compat._binding import Bound, bind


def update(script: Any, state: Any, batches: dict[str, Array], args: Any) -> tuple[Any, Array]:
    state, metrics = script.gradient_steps(state, batches, args)
    return state, jax.numpy.stack(list(metrics.values()))


def compiled(function: Any, args: Any, **options: Any) -> Any:
    return jax.jit(partial(function, args=args), **options) if args.compile else partial(function, args=args)


class Learner(Bound):
    """The state on its device, taking NumPy arrays."""

    def __init__(self, envs: Any, args: Any) -> None:
        self.state = self.script.initial_state(envs.obs_size, envs.low, envs.high, args)
        self.device, self.compiled = self.state.bounds.scale.device, args.compile
        in_cache = {"xla_cpu_enable_concurrency_optimized_scheduler": False}  # one layer after another is faster
        self.step = compiled(self.script.update, args, donate_argnums=0, compiler_options=in_cache)
        self.choose_actions = compiled(self.script.choose_actions, args)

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


def adapters(script: Any) -> dict[str, Any]:
    return bind(script, update, compiled, Learner)
