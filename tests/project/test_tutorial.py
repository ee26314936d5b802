"""The tutorial's recipes, applied to a copy of RPO exactly as they are printed."""

import re

import numpy as np
import pytest
from helpers import ROOT, Launcher, read_json, resume, same_weights, scalars, weights
from scripts import launcher

NAME = "rpo_continuous_action"
RECIPES = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
FAST = "--env-id Pendulum-v1 --preset fast --num-envs 4 --num-steps 16 --total-timesteps 384 --max-episode-steps 20"


def edits(recipe):
    """Added lines replace a removed one, or go after the line of context above them, or else before the one below."""
    pattern = r"^(?:([ -])(?!    \.\.\.)(.*\n))?((?:\+.*\n)+)(?=(?: (.*\n))?)"
    for sign, above, added, below in re.findall(pattern, recipe, re.M):
        added = re.sub(r"^\+", "", added, flags=re.M)
        yield (above, above * (sign == " ") + added) if above else (below, added + below)


def distance(first, second):
    first, second = weights(first), weights(second)
    return max(np.abs(first[name] - second[name]).max() for name in first if name.startswith("agent.actor"))


def test_each_recipe_touches_few_places():
    assert [len(list(edits(recipe))) for recipe in RECIPES] == [3, 2, 1, 2, 3, 1, 3]


@pytest.mark.parametrize("index", [0, 1, 2, 4, 5], ids=["loss", "wrapper", "schedule", "rnd", "reset"])
def test_each_recipe_changes_what_is_learnt_and_resumes(index, copy_of, tmp_path):
    flags = f"{FAST} --no-compile --env-backend gymnasium"
    edited = Launcher(copy_of(NAME, *edits(RECIPES[index])), flags)
    plain = edited.train(tmp_path, "--aux-coef 0") if index == 0 else Launcher(copy_of(NAME), flags).train(tmp_path)
    whole = edited.train(tmp_path)
    assert distance(whole, plain) > 1e-4
    assert same_weights(resume(edited.script, edited.stopped(tmp_path / "cut", iteration=4)), whole)


def test_the_priorities_change_what_is_learnt_and_resume(copy_of, tmp_path):
    name = "sac_continuous_action"
    edited = launcher(name, copy_of(name, *edits(RECIPES[6])))
    whole = edited.train(tmp_path)
    assert not same_weights(whole, launcher(name).train(tmp_path))
    assert same_weights(resume(edited.script, edited.stopped(tmp_path / "cut", iteration=44)), whole)


@pytest.mark.slow
def test_all_of_rpos_work_compiled_and_survive_resuming(copy_of, tmp_path, capsys):
    script = copy_of(NAME, *(edit for recipe in RECIPES[5::-1] for edit in edits(recipe)))
    eager = Launcher(script, FAST).train(tmp_path, "--no-compile")
    compiled = resume(script, Launcher(script, FAST).stopped(tmp_path / "cut", iteration=4))
    config = read_json(compiled / "config.json")
    assert (config["compiled"], config["backend"], config["args"]["ent_coef"]) == (True, "gymnasium", 0)
    assert distance(eager, compiled) < 2e-5 and "eagerly" not in capsys.readouterr().err
    for tag in ("losses/aux_loss", "losses/best_value_loss", "losses/entropy", "charts/episodic_return"):
        np.testing.assert_allclose(scalars(compiled, tag), scalars(eager, tag), rtol=1e-3)
    assert len(scalars(compiled, "losses/aux_loss")) == 6
