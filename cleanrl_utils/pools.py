"""EnvPool for torch scripts: its names for tasks, and pools that load neither JAX nor needless textures and meshes."""

import ctypes
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import gymnasium as gym

from cleanrl_utils import machine

DM_CONTROL_ID = re.compile(r"dm_control/(\w+)-(\w+)-v0")
_UNFAITHFUL = {  # the start of an id: how EnvPool 1.2.5 differs
    "dm_control/finger-": "its MuJoCo 3.6 gives the finger far softer contacts than 4.2 does",
    "dm_control/cartpole-two_poles": "the upper poles start with a tenth of the spread",
    "dm_control/cartpole-three_poles": "the same",
    "playground/PandaPickCube": "its first observation has the hand's and the box's poses, where MJX's has zeros",
}


@contextmanager
def _envpool() -> Iterator[Any]:
    """Import envpool with JAX hidden. It would import JAX whenever that is installed, for an interface we don't use."""
    with machine.hiding("jax"):
        import envpool

        warnings.filterwarnings("ignore", ".*precision lowered by casting to float32")  # its own spaces' bounds
        yield envpool


def _is_gymnasiums(env_id: str) -> bool:
    return env_id in gym.registry and str(gym.spec(env_id).entry_point).startswith("gymnasium.envs.")


def task_name(env_id: str) -> str | None:
    """EnvPool's name for a Gymnasium, dm_control, `playground/` or `MetaWorld/` id, if it has that task."""
    if suite := DM_CONTROL_ID.fullmatch(env_id):
        name = "".join(word[:1].upper() + word[1:] for word in "_".join(suite.groups()).split("_")) + "-v1"
    elif env_id.startswith("playground/"):
        name = env_id.removeprefix("playground/") + "-v1"
    elif env_id.startswith("MetaWorld/") or _is_gymnasiums(env_id):
        name = env_id
    else:
        return None
    if not importlib.util.find_spec("envpool"):  # as on a GPU host without a network
        return None
    with _envpool() as envpool:
        module = envpool.registration.registry.specs.get(name, [""])[0]
    # CheetahRun-v1 is dm_control's task, which is not the same as Playground's CheetahRun.
    return name if module and ("playground" in module) == env_id.startswith("playground/") else None


def is_faithful(env_id: str) -> bool:
    """Whether EnvPool's task is the same one, so that a policy carries over. tests/envs/test_fidelity.py decides."""
    return not env_id.startswith(tuple(_UNFAITHFUL))


def _options(env_id: str) -> dict[str, Any]:
    """What `make` takes for this task, with the defaults."""
    with _envpool() as envpool:
        return dict(envpool.make_spec(task_name(env_id)).config._asdict())


def _bare_robots(source: Path, copy: Path) -> None:
    """Playground's walking robots without their looks: 1 MB for each env in place of 50, and the same physics."""
    shutil.copytree(source / "mujoco/playground", copy / "mujoco/playground", copy_function=os.symlink)
    for path in copy.glob("mujoco/playground/assets/mujoco_playground/_src/locomotion/*/xmls/*.xml"):
        model = ElementTree.parse(path)
        for parent in list(model.iter()):
            parent[:] = [part for part in parent if part.tag not in ("mesh", "texture") and "mesh" not in part.attrib]
            parent.attrib.pop("texture", None)
        ElementTree.SubElement(model.getroot(), "compiler", discardvisual="true")
        path.unlink()  # it is a link to the package's own file
        model.write(path)


def make(env_id: str, seeds: list[int], **options: Any) -> Any:
    """A pool of one env per seed. For dm_control and Playground it is not meant for rendering."""
    if options.get("render_mode") and sys.platform == "linux":
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)  # MuJoCo exits without it: EnvPool's own copy has another name
    if env_id in ("Humanoid-v4", "HumanoidStandup-v4"):
        options.setdefault("post_constraint", True)  # or the 84 contact forces are all 0
    with _envpool() as envpool, tempfile.TemporaryDirectory() as assets:
        if DM_CONTROL_ID.fullmatch(env_id):
            # Each env holds its own 12 MB picture of the sky. A tiny one leaves the physics as it is.
            models = Path(assets, "mujoco/assets_dmc")
            shutil.copytree(Path(envpool.registration.base_path, "mujoco/assets_dmc"), models)
            sky = models / "common/skybox.xml"
            sky.write_text(sky.read_text().replace('"800"', '"8"'))
            options["base_path"] = assets
        elif env_id.startswith("playground/") and "base_path" not in options:
            _bare_robots(Path(_options(env_id)["base_path"]), Path(assets))
            options["base_path"] = assets
        threads = min(len(seeds), machine.cores())
        return envpool.make_gymnasium(
            task_name(env_id), num_envs=len(seeds), num_threads=threads, env_seed=seeds, **options
        )
