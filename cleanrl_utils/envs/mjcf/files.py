"""Finding a robot's MJCF file, reading it onto a floor, and packing it for a run folder."""

import importlib.util
import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mujoco

from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.playground import ASSET_PACKAGES

FLOOR = "floor of the task"
_EVERYTHING = 2**31 - 1  # as a contype or conaffinity


def locate(name: str) -> Path | None:
    """The user's own file, or else that of MuJoCo Menagerie, some of whose robots EnvPool installs."""
    packages = filter(None, map(importlib.util.find_spec, ASSET_PACKAGES))
    folders = [folder for package in packages for folder in package.submodule_search_locations or ()]
    places = [Path(name), *(Path(folder, "mujoco/playground/assets/mujoco_menagerie", name) for folder in folders)]
    return next((path for path in places if path.is_file()), None)


def require_found(name: str) -> Path:
    path = locate(name)
    others = task_kinds.whose(name, but="robot")
    require(path, f"--robot (or --env-id) {name} is not a file; give the path of an MJCF{others}")
    assert path
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"--robot: MuJoCo cannot read {path} ({' '.join(str(error).split())[:300]})") from None


def read(path: Path, archive: bytes | None = None, meshes: bool = False) -> mujoco.MjSpec:
    """The file, or its `packed` form, with one floor, named FLOOR, and a name for each body and geom.

    Without `meshes`, only those that collide stay.
    """
    with _reading(path):
        spec = mujoco.MjSpec.from_zip(io.BytesIO(archive)) if archive else mujoco.MjSpec.from_file(str(path))
        if not meshes:
            spec.discard_visual()
        model = spec.compile()
    for kind, elements in {"body": spec.bodies, "geom": spec.geoms, "joint": spec.joints}.items():
        for element in elements:
            element.name = element.name or f"{kind} {element.id}"
    _lay_floor(spec, [geom for geom in spec.geoms if model.body_weldid[model.geom_bodyid[geom.id]] == 0])
    return spec


def _lay_floor(spec: mujoco.MjSpec, scenery: list[mujoco.MjsGeom]) -> None:
    """The scene's own plane, or a new one. The rest of the scenery goes."""
    own = next((x for x in scenery if x.type == mujoco.mjtGeom.mjGEOM_PLANE and x.parent.name == "world"), None)
    floor = own or spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, contype=_EVERYTHING)
    if not own:
        floor.conaffinity = _EVERYTHING
        floor.condim = 3
        floor.material = _chequers(spec)
    others = {geom.name for geom in scenery} - {floor.name}
    for pair in spec.pairs:
        names = pair.geomname1, pair.geomname2
        pair.geomname1, pair.geomname2 = (FLOOR if name == floor.name else name for name in names)
        if others.intersection(names):
            spec.delete(pair)
    for name in others:
        spec.delete(spec.geom(name))
    for sensor in spec.sensors:
        spec.delete(sensor)
    floor.name = FLOOR
    floor.pos = 0, 0, 0
    floor.size = 0, 0, 0.05  # endless


def _chequers(spec: mujoco.MjSpec) -> str:
    texture = spec.add_texture(name=FLOOR, type=mujoco.mjtTexture.mjTEXTURE_2D, width=64, height=64)
    texture.builtin = mujoco.mjtBuiltin.mjBUILTIN_CHECKER
    material = spec.add_material(name=FLOOR, texuniform=True, texrepeat=[2, 2])
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = FLOOR
    return FLOOR


def packed(path: Path) -> bytes:
    """One archive of the file, what it includes and its assets, which MuJoCo reads as an .mjz file."""
    if path.suffix == ".mjz":
        return path.read_bytes()
    with _reading(path), tempfile.TemporaryDirectory() as folder:
        spec = mujoco.MjSpec.from_file(str(path))
        archive = Path(folder, "robot.mjz")
        spec.encode(str(archive), spec.compile())
        return archive.read_bytes()
