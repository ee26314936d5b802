"""What a GPU host without a network needs, if it has torch, JAX, flax and optax: packages, and the tasks' assets.

`python pack.py DIR` unpacks them there, with the standard library alone, and prints the folder to import from.
"""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# What the queue imports beyond those four and their own needs. Warp does not fit.
WHEELS = (
    *("gymnasium", "cloudpickle", "farama-notifications", "imageio", "pillow"),
    *("mujoco", "mujoco-core", "mujoco-mjx", "glfw", "trimesh", "etils", "zipp"),
    *("playground", "brax", "jaxopt", "ml-collections", "lxml", "tqdm"),
    *("envpool", "optree", "dm-env"),
    *("tyro", "docstring-parser", "typeguard", "psutil", "tensorboard", "google-crc32c"),
)
SIMULATORS = {  # those of EnvPool that the queue uses: library, and module
    "atari": "atari",
    "classic_control": "classic_control",
    "mujoco_gym": "mujoco.gym",
    "robotics": "mujoco.metaworld",
}
ASSETS = {  # package: folders
    "envpool_assets": ("atari", "mujoco/assets_gym", "mujoco/metaworld"),
    "envpool_assets_mujoco_large": ("mujoco/playground/assets/mujoco_menagerie/unitree_go1",),
}
ARCHIVE = "site.tar.xz"
MOST_BYTES = 60e6


def _archive(place: Path) -> None:
    """Replace the wheels in `place` by one archive of what the queue needs of them, and of the assets."""
    with tempfile.TemporaryDirectory() as name:
        site = Path(name)
        for wheel in place.glob("*.whl"):
            shutil.unpack_archive(wheel, site, "zip")
            wheel.unlink()
        for library in site.glob("envpool/**/*_envpool.so"):
            if library.name.removesuffix("_envpool.so") not in SIMULATORS:
                library.unlink()
        shutil.rmtree(site / "envpool/vizdoom/bin")
        imports = [f"import envpool.{module}.registration\n" for module in SIMULATORS.values()]
        (site / "envpool/entry.py").write_text("".join(imports))
        for package, folders in ASSETS.items():
            spec = importlib.util.find_spec(package)
            assert spec and spec.submodule_search_locations
            for folder in folders:
                shutil.copytree(Path(spec.submodule_search_locations[0], folder), site / package / folder)
            (site / package / "__init__.py").touch()
        shutil.make_archive(str(place / "site"), "xztar", site)


def write(folder: Path, python: str) -> int:
    """Download the versions that are installed here, for x86-64 Linux. Returns the size in bytes."""
    from cleanrl_utils.errors import require, require_extra

    require_extra("--pack", "playground", "mujoco_playground")
    require(not folder.exists() or (folder.is_dir() and not any(folder.iterdir())), f"--pack {folder} is not empty")
    folder.parent.mkdir(parents=True, exist_ok=True)
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_24", "_2_26", "_2_27", "_2_28")]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *platforms]
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
    with tempfile.TemporaryDirectory() as place:
        command = [*download, f"--python-version={python}", f"--dest={place}", *pinned]
        done = subprocess.run(command, capture_output=True, text=True)
        require(done.returncode == 0, f"--pack: pip could not download the wheels:\n{done.stderr[-1000:]}")
        _archive(Path(place))
        commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True).stdout
        Path(place, "commit").write_bytes(commit)
        size = sum(path.stat().st_size for path in Path(place).iterdir())
        require(size < MOST_BYTES, f"--pack: the files come to {size / 1e6:.0f} MB; drop one from WHEELS")
        shutil.copytree(place, folder, dirs_exist_ok=True)
    return size


def unpack(folder: Path) -> Path:
    site = folder / "site"
    if not (folder / ARCHIVE).exists():
        sys.exit(f"error: --offline {folder} was not written by --pack")
    if not site.exists():
        shutil.unpack_archive(folder / ARCHIVE, folder / "unpacking")
        (folder / "unpacking").rename(site)
    return site


if __name__ == "__main__":
    print(unpack(Path(sys.argv[1])))
