"""Release cd6cf31 is pinned: its names, its flags, its scripts and its run folders.

The files in tests/data/release_*.json and tests/format_1/ were written by that release, and are never replaced.
Each zip in format_1/stopped/ holds a run that got SIGTERM, with the released script. Its expected.json has what the
release made of it: its evaluation and, after resuming, the result, the episodes and each weight's norm.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import shutil
import sys

import numpy as np
import pytest
from helpers import ROOT, evaluate, only_run, read_json, resume, scalars, weights
from pytest import approx
from scripts import FIXTURES, RELEASED, load

from cleanrl_utils.errors import UserError

NAMES = read_json(ROOT / "tests/data/release_names.json")  # module: {name: its parameters, "=" marking a default}
FLAGS = read_json(ROOT / "tests/data/release_flags.json")
each_script = pytest.mark.parametrize("name", RELEASED)


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_there_and_takes_the_same_arguments(module):
    for name, parameters in NAMES[module].items():
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        if parameters is not None:
            released = [x for x in parameters.split() if "*" not in x]
            signature = inspect.signature(found).parameters.values()
            now = [x.name + "=" * (x.default is not x.empty) for x in signature if x.kind == x.POSITIONAL_OR_KEYWORD]
            if name.endswith("Adam.minimise"):  # one method serves two signatures; test_adapters.py calls both
                continue
            assert [x.rstrip("=") for x in now[: len(released)]] == [x.rstrip("=") for x in released], name
            assert {x for x in now if not x.endswith("=")} <= set(released), f"{name} needs more than it did"


@each_script
def test_every_flag_is_there_in_its_place_with_its_default(name):
    args, released = load(name).Args, FLAGS[f"cleanrl.{name}"]
    assert [field.name for field in dataclasses.fields(args) if not field.kw_only] == list(released)
    assert released.items() <= dataclasses.asdict(args()).items()


def test_a_star_import_has_the_released_names_and_a_wrong_name_is_an_error():
    names = {}
    exec("from cleanrl.rpo_continuous_action import *", names)
    assert {name.split(".")[0] for name in NAMES["cleanrl.rpo_continuous_action"]} <= names.keys()
    with pytest.raises(ImportError, match="Nothing"):
        exec("from cleanrl.rpo_continuous_action import Nothing")


def unpacked(name, place):
    shutil.unpack_archive(FIXTURES / f"stopped/{name}.zip", place)
    return only_run(place / "runs"), read_json(place / "expected.json")


def assert_ends_as_in_the_release(folder, expected):
    result = read_json(folder / "result.json")
    for key in ("steps", "train_return", "eval_return"):
        assert result[key] == approx(expected["resumed"][key], rel=1e-3)
    np.testing.assert_allclose(scalars(folder, "charts/episodic_return"), expected["episodes"], rtol=1e-3)
    norms = {key: np.linalg.norm(x.astype(float)) for key, x in weights(folder).items()}
    assert norms == approx(expected["weight_norms"], rel=1e-3, abs=1e-5)


@each_script
def test_a_stopped_run_plays_and_resumes_as_in_the_release(name, tmp_path, capsys):
    folder, expected = unpacked(name, tmp_path)
    copied = shutil.copytree(folder, tmp_path / "copied")
    (copied / f"{name}.py").rename(copied / "mine.py")
    (copied / "config.json").write_text(json.dumps(read_json(copied / "config.json") | {"script": "mine.py"}))
    with pytest.raises(UserError, match=r"use mine\.py"):
        resume(load(name), copied)
    assert evaluate(load(name), copied)["eval_return"] == approx(expected["stopped"], rel=1e-4)
    assert "trained by mine.py" in capsys.readouterr().err

    resume(load(name), folder)
    if name == "ppo_continuous_action":  # on EnvPool, whose new episodes now have other seeds
        steps, scores = np.array(scalars(folder, "charts/episodic_return")).T
        assert steps.tolist() == [step for step, _ in expected["episodes"]]
        assert scores[:2] == approx([score for _, score in expected["episodes"][:2]])
        assert weights(folder)["optimiser.steps"] == expected["weight_norms"]["optimiser.steps"]
    else:
        assert_ends_as_in_the_release(folder, expected)
    assert "has been edited since" in capsys.readouterr().err and (folder / f"{name}.2.py").exists()
    assert read_json(folder / "config.json")["format_version"] == 2


@each_script
def test_a_users_copy_of_a_released_script_trains_on_todays_utilities(name, tmp_path, monkeypatch):
    folder, expected = unpacked(name, tmp_path)
    spec = importlib.util.spec_from_file_location("released", folder / f"{name}.py")
    monkeypatch.setitem(sys.modules, "released", script := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(script)
    resume(script, folder)
    assert_ends_as_in_the_release(folder, expected)
    assert read_json(folder / "config.json")["format_version"] == 1


def test_a_run_keeps_a_value_that_is_now_refused(tmp_path):
    folder, _ = unpacked("rpo_continuous_action", tmp_path)
    config = read_json(folder / "config.json")
    config["args"]["max_grad_norm"] = float("inf")
    (folder / "config.json").write_text(json.dumps(config))
    assert (resume(load("rpo_continuous_action"), folder) / "result.json").exists()
