"""The package installs, and hands out its scripts."""

import re
import subprocess
import tomllib

import pytest
import scripts
from helpers import ROOT, only_run, python, read_json
from packaging.markers import Marker

from cleanrl_utils import new
from cleanrl_utils.envs.envpool import suite
from cleanrl_utils.errors import UserError


def test_the_all_extra_is_every_extra_but_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    wanted = {package for name, packages in extras.items() if name not in ("all", "jax-cuda") for package in packages}
    assert extras["all"] == project["dependency-groups"]["extras"]
    assert {package.partition(";")[0] for package in extras["all"]} == wanted


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_the_lock_has_a_wheel_of_each_package_for_macos_on_arm(version):
    mac = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64", "os_name": "posix"}
    mac |= {"python_version": version, "python_full_version": f"{version}.9", "extra": "all"}
    wheel = re.compile(
        rf"-(cp{version.replace('.', '')}-\w+|\w+-abi3|[\w.]+-none)-(any|macosx.*(arm64|universal2))\.whl"
    )
    needed = {}
    for package in tomllib.loads((ROOT / "poetry.lock").read_text())["package"]:
        markers = package.get("markers", {})
        marker = markers if isinstance(markers, str) else markers.get("main")
        if "main" in package["groups"] and (not marker or Marker(marker).evaluate(mac)):
            needed[package["name"]] = any(wheel.search(file["file"]) for file in package["files"])
    assert {"torch", "jaxlib", "envpool"} <= needed.keys()
    assert [name for name, found in needed.items() if not found] == []


def test_every_place_names_the_same_dm_control():
    pin = suite.INSTALL.split()[-1]
    assert all(pin in (ROOT / name).read_text() for name in ("Makefile", "pyproject.toml", "docs/index.md"))


def test_importing_needs_none_of_linuxs_own_calls():
    """A stand-in for macOS: Linux's calls are taken out of `os`, after the libraries that know better have loaded."""
    code = (
        "import importlib, os, sys, envpool, jax, psutil, torch\n"
        "del os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise, os.posix_fallocate\n"
        "vars(os).pop('memfd_create', None)\n"  # conda's Python lacks it
        "for name in sys.argv[1:]: importlib.import_module(name)"
    )
    done = python("-c", code, *(f"cleanrl.{name}" for name in scripts.TINY), "cleanrl_utils.benchmark")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def site(request, tmp_path_factory):
    """An installed package, whose dependencies come from this environment. The git install sees what is committed."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT).check_returncode()
        (package,) = folder.glob("cleanrl_fast-*.whl")
    elif subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("not a git checkout")
    else:
        package = f"git+{ROOT.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", package).check_returncode()
    return folder / "site"


@pytest.mark.parametrize("name", scripts.quick_for("rpo_continuous_action"))
def test_an_installed_script_is_copied_and_runs_in_another_folder(site, name, tmp_path):
    python("-m", "cleanrl_utils.new", name, "mine.py", cwd=tmp_path, PYTHONPATH=str(site)).check_returncode()
    done = python("-v", "mine.py", *scripts.argv(name), cwd=tmp_path, PYTHONPATH=f"{site}:{ROOT / 'tests/support'}")
    done.check_returncode()
    assert str(site / "cleanrl_utils") in done.stderr and str(ROOT / "cleanrl_utils") not in done.stderr
    assert read_json(only_run(tmp_path / "runs") / "result.json")["steps"] > 0
    assert (site / "cleanrl_utils/rlops/report.html").exists()


def test_a_copy_is_the_script_and_replaces_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    new.main(["cleanrl/dqn.py"])
    assert (tmp_path / "my_dqn.py").read_bytes() == (ROOT / "cleanrl/dqn.py").read_bytes()
    for name, message in {"my_dqn.py": "File exists", "none/x.py": "No such file", "idea": "must end in .py"}.items():
        with pytest.raises(UserError, match=message):
            new.main(["ppo", name])
    assert (tmp_path / "my_dqn.py").read_bytes() == (ROOT / "cleanrl/dqn.py").read_bytes()
    with pytest.raises(SystemExit):
        new.main(["rainbow"])
    assert "ppo_lstm" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1
