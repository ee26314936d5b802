"""The docs build, and their tables are those of benchmark/results/."""

import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, python
from scripts import TINY

from cleanrl_utils.errors import UserError
from docs.drawing import __main__ as redraw
from docs.drawing import suite_tables


def test_the_docs_build_in_strict_mode(tmp_path):
    done = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "rpo_continuous_action.py" in (tmp_path / "ppo/index.html").read_text()
    assert 'id="cleanrl_utils.training.Run.iterations"' in (tmp_path / "reference/index.html").read_text()
    assert not (tmp_path / "drawing").exists()


def test_the_reference_has_every_module_that_a_script_imports():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/reference.md").read_text(), re.M)
    imported = set()
    for script in ROOT.glob("cleanrl/*.py"):
        for module, names in re.findall(r"from (cleanrl_utils\S*) import (.*)", script.read_text()):
            imported |= {module, *(f"{module}.{name}" for name in names.split(", "))}
    paths = {name: ROOT / name.replace(".", "/") for name in imported - {"cleanrl_utils"}}
    modules = {name for name, path in paths.items() if path.is_dir() or path.with_suffix(".py").exists()}
    assert modules - set(listed) == set()


@pytest.mark.parametrize("script", TINY)
def test_a_script_has_a_page_with_its_departures(script):
    link = re.search(rf"`{script}\.py`[^]]*]\((\w+\.md)", (ROOT / "docs/choosing.md").read_text())
    page = (ROOT / "docs" / link[1]).read_text()
    assert f"{script}.py" in page
    assert "## Departures" in page


@pytest.fixture
def checkout(tmp_path):
    for name in ("docs", "benchmark/results"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_tables_are_up_to_date():
    redraw.main(redraw.Args(check=True))


@pytest.fixture
def new_result(checkout):
    result = checkout / "benchmark/results/speed_atari.csv"
    rows = ["ppo_atari_envpool,1234,7,8,1000,2000,2.0,Some chip,3", "sb3,617,7,8,600,700,1.0,Some chip,3"]
    result.write_text("\n".join([result.read_text().splitlines()[0], *rows]))


@pytest.mark.slow
def test_a_new_result_is_noticed(checkout, new_result):
    with pytest.raises(UserError, match=r"out of date: README\.md, speed\.md\."):
        redraw.main(redraw.Args(checkout, check=True))


@pytest.mark.slow
def test_a_new_result_is_drawn(checkout, new_result):
    for name in redraw.FIGURES:
        (checkout / "docs" / name).unlink()
    redraw.main(redraw.Args(checkout))
    page = (checkout / "docs/speed.md").read_text()
    assert "| `ppo_atari_envpool.py` | Breakout | 1,234 | Stable-Baselines3 | 2.00 | Some chip, 3 |" in page
    assert {path.name for path in checkout.glob("docs/*.png")} == {path.name for path in ROOT.glob("docs/*.png")}


def test_a_missing_result_is_named(checkout):
    (checkout / "benchmark/results/ddpg_jax__HalfCheetah-v4.csv").unlink()
    with pytest.raises(UserError, match="ddpg_jax on HalfCheetah-v4"):
        redraw.main(redraw.Args(checkout))


def test_a_suites_chance_of_improvement_pairs_the_tasks():
    chance = suite_tables.chance_ahead
    scores = np.array([1.0, 10, 100, 1000, 5])
    assert chance(scores + 1, scores) == "1.00 (1.00–1.00)"
    assert chance(scores + np.array([1, 1, 1, 0, -1]), scores).startswith("0.70 (0.3")  # a tie counts as half
