"""The package in environments of its own. Each is built from the package index, and takes several gigabytes."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, only_run, read_json, user_env
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

SHORT = "--total-timesteps 8192 --eval-episodes 1"
AT_THE_LOWEST = "algorithms/test_ppo_maths.py utils/test_processor.py envs/test_own_tasks.py envs/test_robots.py"


@pytest.fixture
def place(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def run(*words, cwd):
    variables = {name: value for name, value in user_env().items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def interpreter(version):
    return shutil.which(f"python{version}") or pytest.skip(f"python{version} is not on the PATH")


def test_make_train_works_in_a_fresh_clone_on_python_3_13(place):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=place)
    output = run("make", "train", f"PYTHON={interpreter(3.13)}", f"ARGS={SHORT}", cwd=place / "clone")
    assert "compiled=True, backend=envpool" in output
    assert "dm_control is not installed" not in output
    assert read_json(only_run(place / "clone/runs") / "result.json")["eval_return"] > 0


@pytest.mark.parametrize("version", ["3.13", "3.14"])
def test_the_wheel_trains_on_a_python_that_dm_control_lacks(version, place):
    run(interpreter(version), "-m", "venv", "venv", cwd=place)
    run("venv/bin/pip", "install", "--no-compile", ROOT, cwd=place)
    flags = f"--env-id dm_control/walker-run-v0 --preset fast {SHORT}"
    output = run("venv/bin/python", "-m", "cleanrl.rpo_continuous_action", *flags.split(), cwd=place)
    assert "compiled=True, backend=envpool" in output
    assert "EnvPool simulates" in output
    assert read_json(only_run(place / "runs") / "result.json")["eval_return"] > 0


def test_the_lowest_bounds_install_together_and_pass(place):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["playground"]):
        (lowest,) = (bound.version for bound in needed.specifier if bound.operator in (">=", "=="))
        if not needed.marker or needed.marker.evaluate():
            pins.append(f"{needed.name}=={lowest}")
    run(sys.executable, "-m", "venv", "venv", cwd=place)
    run("venv/bin/pip", "install", "--no-compile", f"{ROOT}[playground,onnx]", "pytest", *pins, cwd=place)
    flags = f"--env-id dm_control/walker-run-v0 --preset fast {SHORT}"
    output = run("venv/bin/python", "-m", "cleanrl.rpo_continuous_action", *flags.split(), cwd=place)
    assert "compiled=True, backend=envpool" in output
    assert "is slower" not in output
    run(place / "venv/bin/pytest", "-q", *(f"tests/{name}" for name in AT_THE_LOWEST.split()), cwd=ROOT)
