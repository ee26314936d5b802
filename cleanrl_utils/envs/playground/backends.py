"""Which engine runs a Playground task's physics."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from cleanrl_utils.errors import require_extra
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder

if TYPE_CHECKING:
    from cleanrl_utils.envs.playground.physics import Physics

ENGINES = ("mujoco", "warp", "jax")
# On a CPU, by `python -m benchmark.speed --algorithm engines`. These have no contacts.
FASTER_ON_MJX = ("Acrobot", "Cartpole", "Pendulum", "PointMass", "Reacher")


def chosen(settings: Settings) -> str:
    """One of `ENGINES`. Call it once JAX has been set up."""
    if settings.env_backend == "warp":
        require_extra("--env-backend warp", "playground", "warp")
    if settings.env_backend in ENGINES:
        return settings.env_backend
    folder = settings.resume or settings.evaluate
    stored = run_folder.read_config(Path(folder), "the run").get("backend") if folder else None
    if stored == "jax":  # MJX has a state of its own, and the other two have the same
        return "jax"
    if jax.default_backend() == "gpu":
        return stored if stored in ENGINES else "jax"  # Warp has yet to pass `check_warp` on a card
    is_stock = ":" not in settings.task
    return "jax" if is_stock and settings.task.startswith(FASTER_ON_MJX) and not stored else "mujoco"


def physics(env: Any, backend: str) -> "Physics":
    """On `mujoco` or `warp`. MuJoCo is imported only now, since that fixes its GL backend, which the flags choose."""
    from cleanrl_utils.envs.playground.physics import Physics

    if backend == "warp":
        from cleanrl_utils.envs.playground.on_warp import WarpEngine

        return Physics(env, WarpEngine)
    from cleanrl_utils.envs.playground.on_mujoco import MujocoEngine

    return Physics(env, MujocoEngine)
