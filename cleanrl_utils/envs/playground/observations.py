"""A task's observation as one vector: `state`, which the actor reads, followed by what only a critic may see."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from cleanrl_utils.envs.playground import NeedsMjx, backends
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder

if TYPE_CHECKING:
    from cleanrl_utils.envs.playground.physics import Physics

PRIVILEGED = "privileged_state"


def stored_size(settings: Settings) -> int | None:
    """Of the observations of the run in --resume or --evaluate: 0 if it has no record, and None without a run."""
    if folder := settings.resume or settings.evaluate:
        spaces = run_folder.read_config(Path(folder), "the run").get("spaces")
        return spaces["critic_obs_size"] if spaces else 0
    return None


def parts(obs: Any) -> dict[str, Any]:
    """Of a batch of observations, or of their shapes."""
    named = dict(obs) if isinstance(obs, dict) else {"state": obs}
    require("state" in named, f"--env-id: the actor reads obs['state'], and the task gives {', '.join(named)}")
    used = {name: named[name] for name in ("state", PRIVILEGED) if name in named}
    for name, x in used.items():
        require(len(x.shape) == 2, f"--env-id: the task's {name} must be a vector, not of shape {x.shape[1:]}")
    return used


def repeats_state(env: Any, physics: "Physics | None") -> bool:
    """Whether `privileged_state` begins with `state`, at the start of an episode and over some random steps."""

    def step(state: Any, action: Array) -> tuple[Any, Array]:
        after = env.step(state, action)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state), begins(after.obs)

    def begins(obs: Any) -> Array:
        return jnp.array_equal(obs[PRIVILEGED][: len(obs["state"])], obs["state"], equal_nan=True)

    def probe(key: Array) -> Array:
        start = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), env.reset(key))
        _, later = jax.lax.scan(step, start, jax.random.uniform(key, (4, env.action_size), minval=-1))
        return begins(start.obs) & later.all()

    try:
        with (physics or backends.physics(env, "mujoco")).routed(), jax.default_device(jax.devices("cpu")[0]):
            return bool(jax.jit(probe, compiler_options={"xla_backend_optimization_level": 0})(jax.random.PRNGKey(0)))
    except NeedsMjx:
        return False
