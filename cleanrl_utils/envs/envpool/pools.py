"""EnvPool's names for tasks, and pools that load neither JAX nor needless textures and meshes."""

import ctypes
import importlib.util
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from cleanrl_utils import machine

DM_CONTROL_ID = re.compile(r"dm_control/(\w+)-(\w+)-v0")


def load_egl() -> None:
    """For drawing, before EnvPool is first imported. Its own copy has another name, so MuJoCo would exit."""
    if sys.platform == "linux":
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)


@contextmanager
def library() -> Iterator[Any]:
    """Import envpool, with JAX hidden unless the script has it. It would import JAX whenever that is installed."""
    with machine.hiding("jax"):
        import envpool

        warnings.filterwarnings("ignore", ".*precision lowered by casting to float32")  # its own spaces' bounds
        yield envpool


def _is_gymnasiums(env_id: str) -> bool:
    return env_id in gym.registry and str(gym.spec(env_id).entry_point).startswith("gymnasium.envs.")


def games() -> list[str]:
    with library() as envpool:
        return [name for name, spec in envpool.registration.registry.specs.items() if spec[0] == "envpool.atari"]


def is_game(env_id: str) -> bool:
    """Whether it is one of EnvPool's Atari games, such as Pong-v5."""
    return env_id.endswith("-v5") and env_id not in gym.registry and env_id in games()


def task_name(env_id: str) -> str | None:
    """EnvPool's name for a Gymnasium, Atari, dm_control or `MetaWorld/` id, if it has that task."""
    if suite := DM_CONTROL_ID.fullmatch(env_id):
        name = "".join(word[:1].upper() + word[1:] for word in "_".join(suite.groups()).split("_")) + "-v1"
    elif env_id.startswith("MetaWorld/") or is_game(env_id) or _is_gymnasiums(env_id):
        name = env_id
    else:
        return None
    if not importlib.util.find_spec("envpool"):  # as on a GPU host without a network
        return None
    with library() as envpool:
        return name if name in envpool.registration.registry.specs else None


def make(env_id: str, seeds: list[int], **options: Any) -> Any:
    """A pool of one env per seed."""
    if options.get("render_mode") and not is_game(env_id):
        load_egl()
    if env_id in ("Humanoid-v4", "HumanoidStandup-v4"):
        options.setdefault("post_constraint", True)  # or the 84 contact forces are all 0
    with library() as envpool, tempfile.TemporaryDirectory() as assets:
        if DM_CONTROL_ID.fullmatch(env_id) and not options.get("render_mode"):
            # Each env holds its own 12 MB picture of the sky. A tiny one leaves the physics as it is.
            models = Path(assets, "mujoco/assets_dmc")
            shutil.copytree(Path(envpool.registration.base_path, "mujoco/assets_dmc"), models)
            sky = models / "common/skybox.xml"
            sky.write_text(sky.read_text().replace('"800"', '"8"'))
            options["base_path"] = assets
        options |= {"num_envs": len(seeds), "num_threads": min(len(seeds), machine.cores()), "env_seed": seeds}
        return envpool.make_gymnasium(task_name(env_id), **options)
