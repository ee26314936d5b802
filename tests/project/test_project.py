"""The package installs."""

import subprocess
import tomllib

import pytest
from helpers import ROOT, argv, only_run, python, read_json


def test_the_all_extra_is_every_extra_but_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    wanted = {package for name, packages in extras.items() if name not in ("all", "jax-cuda") for package in packages}
    assert set(extras["all"]) == set(project["dependency-groups"]["extras"]) == wanted


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_from_another_folder(tmp_path, source):
    """The dependencies come from this environment. The git install sees what is committed."""
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT).check_returncode()
        (package,) = tmp_path.glob("cleanrl_fast-*.whl")
    elif subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("not a git checkout")
    else:
        package = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, package).check_returncode()
    flags = argv("runs", "--env-id Pendulum-v1")
    done = python("-v", "-m", "cleanrl.rpo_continuous_action", *flags, cwd=tmp_path, PYTHONPATH=str(site))
    assert str(site / "cleanrl_utils") in done.stderr and str(ROOT / "cleanrl_utils") not in done.stderr
    assert read_json(only_run(tmp_path / "runs") / "result.json")["steps"] == 96
