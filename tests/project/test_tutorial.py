"""The tutorial's recipes, applied to a copy of RPO exactly as they are printed."""

import re

import numpy as np
import pytest
from helpers import ROOT, Launcher, read_json, resume, scalars, weights

NAME = "rpo_continuous_action"
RECIPES = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
FAST = "--env-id Pendulum-v1 --preset fast --num-envs 4 --num-steps 16 --total-timesteps 384 --max-episode-steps 20"


def edits(recipe):
    """Added lines go after the line of context above them or, if there is none, before the one below."""
    for above, added, below in re.findall(r"^(?: (?!    \.\.\.)(.*\n))?((?:\+.*\n)+)(?=(?: (.*\n))?)", recipe, re.M):
        added = re.sub(r"^\+", "", added, flags=re.M)
        yield (above, above + added) if above else (below, added + below)


def distance(first, second):
    first, second = weights(first), weights(second)
    return max(np.abs(first[name] - second[name]).max() for name in first if name.startswith("agent.actor"))


def test_each_recipe_touches_few_places():
    assert [len(list(edits(recipe))) for recipe in RECIPES] == [3, 2, 1, 2]


@pytest.mark.parametrize("index", range(3), ids=["loss", "wrapper", "schedule"])
def test_each_recipe_changes_what_is_learnt(index, copy_of, tmp_path):
    flags = f"{FAST} --no-compile --env-backend gymnasium"
    edited = Launcher(copy_of(NAME, *edits(RECIPES[index])), flags)
    plain = edited.train(tmp_path, "--aux-coef 0") if index == 0 else Launcher(copy_of(NAME), flags).train(tmp_path)
    assert distance(edited.train(tmp_path), plain) > 1e-4


@pytest.mark.slow
def test_all_four_work_compiled_and_survive_resuming(copy_of, tmp_path, capsys):
    script = copy_of(NAME, *(edit for recipe in RECIPES for edit in edits(recipe)))
    eager = Launcher(script, FAST).train(tmp_path, "--no-compile")
    compiled = resume(script, Launcher(script, FAST).stopped(tmp_path / "cut", iteration=4))
    config = read_json(compiled / "config.json")
    assert (config["compiled"], config["backend"], config["args"]["ent_coef"]) == (True, "gymnasium", 0)
    assert distance(eager, compiled) < 2e-5 and "eagerly" not in capsys.readouterr().err
    for tag in ("losses/aux_loss", "losses/best_value_loss", "losses/entropy", "charts/episodic_return"):
        np.testing.assert_allclose(scalars(compiled, tag), scalars(eager, tag), rtol=1e-3)
    assert len(scalars(compiled, "losses/aux_loss")) == 6
