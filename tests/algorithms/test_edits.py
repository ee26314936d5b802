"""Ordinary PyTorch and JAX in a copy: compiled it equals eager, resumed it equals unbroken, and it scores the same."""

from textwrap import dedent

import numpy as np
import pytest
from edits import EDITS, FLAGS, STOP_AT
from helpers import evaluate, read_json, resume, weights
from scripts import launcher, load

QUICK_TO_COMPILE = "torch_adam_by_hand", "two_losses_then_two_steps", "forward_hook"
QUICK_IN_JAX = "jax_priorities", "jax_reset"


@pytest.fixture
def tiny(copy_of, edit):
    """Makes the edited script anew, as a new process would."""

    def tiny():
        name, changes, before = EDITS[edit]
        made = launcher(name, copy_of(name, *changes, before=dedent(before)))
        made.flags += f" {FLAGS[name]}"
        return made

    return tiny


def learnt(folder):
    """The networks, without the optimisers' moments."""
    return {name: x for name, x in weights(folder).items() if "adam" not in name and "optimiser" not in name}


def distance(first, second):
    first, second = learnt(first), learnt(second)
    if first.keys() != second.keys():
        return np.inf
    return max(np.abs(first[name].astype(float) - second[name]).max() for name in first)


@pytest.mark.parametrize(
    "edit", [pytest.param(x, marks=[pytest.mark.slow] * (x[:3] == "jax" and x not in QUICK_IN_JAX)) for x in EDITS]
)
def test_an_edit_takes_effect_and_survives_resuming_and_evaluating(edit, tiny, tmp_path):
    name = EDITS[edit].script
    whole = tiny().train(tmp_path / "whole")
    plain = launcher(name, load(name)).train(tmp_path / "plain", FLAGS[name])
    assert distance(whole, plain) > 1e-4

    stopped = tiny().stopped(tmp_path / "cut", iteration=STOP_AT[name])
    resumed = resume(tiny().script, stopped)
    assert distance(resumed, whole) <= (1e-6 if edit == "jax_flag_on_a_schedule" else 0)
    assert evaluate(tiny().script, whole)["eval_return"] == read_json(whole / "result.json")["eval_return"]


def assert_compiled_equals_eager(tiny, runs):
    eager = tiny().train(runs, "--no-compile")
    compiled = tiny().train(runs, "--compile")
    assert read_json(compiled / "config.json")["compiled"]
    assert distance(compiled, eager) < 5e-5


@pytest.mark.parametrize("edit", QUICK_TO_COMPILE)
def test_traced_equals_eager(edit, tiny, tracing_only, tmp_path):
    assert_compiled_equals_eager(tiny, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_compiled_equals_eager(edit, tiny, tmp_path, capsys):
    assert_compiled_equals_eager(tiny, tmp_path)
    assert "cannot be compiled" not in capsys.readouterr().err
