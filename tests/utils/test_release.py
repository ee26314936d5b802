"""What releases wrote still opens, and a copy of a script of the last release still runs.

The zips in tests/format_1/ and tests/format_2/ were written by cd6cf31 and c4e2297, and are never replaced. Those with
an expected.json hold a run that got SIGTERM, with the released script. That file has what the release made of the run:
its evaluation and, after resuming, the result, the episodes and each weight's norm.
"""

import importlib.util
import json
import re
import shutil
import sys
from importlib import metadata

import numpy as np
import pytest
from helpers import ROOT, evaluate, only_run, read_json, resume, scalars, weights
from pytest import approx
from scripts import FORMAT_1, FORMAT_2, launcher, load, quick_for

from cleanrl_utils import cli, policy, storage
from cleanrl_utils.envs.playground import backends
from cleanrl_utils.errors import UserError
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder

STOPPED = {1: ROOT / "tests/format_1/stopped", 2: ROOT / "tests/format_2"}
ONE_OF_A_KIND = "rpo_continuous_action", "sac_continuous_action", "ddpg_jax", "fasttd3_continuous_action", "ppo_lstm"
RUNS = [(name, 2) for name in FORMAT_2]
RUNS += [pytest.param(name, 1, marks=[pytest.mark.slow] * (name == "ppo_playground_jax")) for name in FORMAT_1]
NEW_DEFAULTS = {  # under which a new run differs from a released one
    "fasttd3_continuous_action": "max_clipped_share reward_normalization v_min v_max",
    "fasttd3_playground": "max_clipped_share reward_normalization",
    "fasttd3_multitask": "max_clipped_share",
    "flashsac_continuous_action": "max_clipped_share",
    "flashsac_playground": "max_clipped_share",
}
NEW_DEFAULTS |= {f"{x}_continuous_action": "rescale_actions" for x in ("ppo", "rpo", "ddpg", "td3", "sac")}
NEW_DEFAULTS |= {"ddpg_jax": "rescale_actions"} | dict.fromkeys(("dqn", "pqn", "ppo_atari_envpool"), "action_masks")
NEW_DEFAULTS["ppo"] = "norm_obs norm_reward"
ON_A_PORT = "ppo_locomotion"  # its run is on EnvPool's port of Go1, and goes on with other episodes, on C MuJoCo


def tolerance(name):
    return 0.25 if name == ON_A_PORT else 1e-4


def unpacked(name, version, place):
    shutil.unpack_archive(STOPPED[version] / f"{name}.zip", place)
    return only_run(place / "runs"), read_json(place / "expected.json")


def released_copy(name, folder, monkeypatch):
    """The run's own script, with CHANGELOG.md's upgrade step taken."""
    path = folder.parent.parent / f"{name}.py"
    source = (folder / f"{name}.py").read_text().replace("cli, compat,", "cli,")
    path.write_text(re.sub(r"^__getattr__ = compat.*?\n\n", "", source, flags=re.M | re.S))
    spec = importlib.util.spec_from_file_location("released", path)
    monkeypatch.setitem(sys.modules, "released", script := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(script)
    return script


def assert_ends_as_in_the_release(folder, expected):
    result = read_json(folder / "result.json")
    if ON_A_PORT in folder.name:
        assert result["steps"] == expected["resumed"]["steps"]
        assert read_json(folder / "config.json")["backend"] == "mujoco"
        assert weights(folder)["optimiser.steps"] == expected["weight_norms"]["optimiser.steps"]
        return
    for key in ("steps", "train_return", "eval_return"):
        assert result[key] == approx(expected["resumed"][key], rel=1e-3)
    np.testing.assert_allclose(scalars(folder, "charts/episodic_return"), expected["episodes"], rtol=1e-3)
    saved = weights(folder)
    norms = {key: np.linalg.norm(saved[key].astype(float)) for key in expected["weight_norms"]}
    other_metaworld = "multitask" in folder.name and metadata.version("envpool") != "1.2.5"  # which the release ran on
    assert norms == approx(expected["weight_norms"], rel=0.05 if other_metaworld else 1e-3, abs=1e-5)


@pytest.mark.parametrize(("name", "version"), RUNS)
def test_a_stopped_run_plays_and_resumes_as_in_its_release(name, version, tmp_path, capsys):
    folder, expected = unpacked(name, version, tmp_path)
    assert evaluate(load(name), folder)["eval_return"] == approx(expected["stopped"], rel=tolerance(name))
    resume(load(name), folder)
    if (name, version) == ("ppo_continuous_action", 1):  # on EnvPool, whose new episodes had other seeds
        steps, scores = np.array(scalars(folder, "charts/episodic_return")).T
        assert steps.tolist() == [step for step, _ in expected["episodes"]]
        assert scores[:2] == approx([score for _, score in expected["episodes"][:2]])
        assert weights(folder)["optimiser.steps"] == expected["weight_norms"]["optimiser.steps"]
    else:
        assert_ends_as_in_the_release(folder, expected)
    assert "has been edited since" in capsys.readouterr().err
    assert (folder / f"{name}.2.py").exists()
    assert read_json(folder / "config.json")["format_version"] == run_folder.FORMAT_VERSION


def test_a_run_that_asked_for_a_port_opens(tmp_path):
    folder, _ = unpacked(ON_A_PORT, 2, tmp_path)
    config = read_json(folder / "config.json")
    config["args"]["env_backend"] = "envpool"
    (folder / "config.json").write_text(json.dumps(config))
    for flag in ("--resume", "--evaluate"):
        args = load(ON_A_PORT).parse_args([flag, str(folder)])
        args.check()
        assert backends.chosen(Settings.of(args)) == "mujoco"


def test_a_released_run_of_a_users_own_script_is_not_taken_over(tmp_path, capsys):
    name = "rpo_continuous_action"
    folder, expected = unpacked(name, 1, tmp_path)
    (folder / f"{name}.py").rename(folder / "mine.py")
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | {"script": "mine.py"}))
    with pytest.raises(UserError, match=r"use mine\.py"):
        resume(load(name), folder)
    assert evaluate(load(name), folder)["eval_return"] == approx(expected["stopped"], rel=1e-4)
    assert "trained by mine.py" in capsys.readouterr().err


@pytest.mark.parametrize("name", quick_for(*ONE_OF_A_KIND, "flashsac_playground", among=FORMAT_2))
def test_a_copy_of_a_released_script_resumes_plays_and_starts_from_its_run(name, tmp_path, monkeypatch):
    folder, expected = unpacked(name, 2, tmp_path)
    script = released_copy(name, folder, monkeypatch)
    resume(script, folder)
    assert_ends_as_in_the_release(folder, expected)
    assert evaluate(script, folder)["eval_return"] == approx(read_json(folder / "result.json")["eval_return"], rel=1e-3)
    assert callable(policy.load(folder, script=script.__file__))
    second = launcher(name, script).train(tmp_path / "second", f"--init-from {folder} --eval-episodes 0")
    assert read_json(second / "result.json")["steps"] == expected["resumed"]["steps"]
    before, after = weights(folder), weights(second)
    assert any(x.ndim > 1 and not np.array_equal(x, after[key]) for key, x in before.items())


@pytest.mark.parametrize("name", FORMAT_2)
def test_every_released_flag_is_there_with_its_default(name, tmp_path, monkeypatch):
    released = released_copy(name, unpacked(name, 2, tmp_path)[0], monkeypatch)
    flags = vars(released.Args())
    kept = cli.known_flags(load(name).Args, flags)
    changed = {flag for flag, value in kept.items() if value != getattr(load(name).Args(), flag)}
    assert changed == set(NEW_DEFAULTS.get(name, "").split())
    derived = {"batch_size", "minibatch_size", "num_iterations"} if "num_iterations" in flags else set()
    assert len(kept) >= len(flags) - len(derived)


def test_sac_goes_on_counting_its_critic_steps(tmp_path):
    folder, expected = unpacked("sac_continuous_action", 2, tmp_path)
    resume(load("sac_continuous_action"), folder)
    attributes = storage.load_tree(folder / "checkpoint.npz")["state"]["run"]["attributes"]["values"]
    assert attributes["modules", "critic_steps"] == expected["weight_norms"]["critic_adam.steps"]


def test_a_run_keeps_a_value_that_is_now_refused(tmp_path):
    folder, _ = unpacked("rpo_continuous_action", 1, tmp_path)
    config = read_json(folder / "config.json")
    config["args"]["max_grad_norm"] = float("inf")
    (folder / "config.json").write_text(json.dumps(config))
    assert (resume(load("rpo_continuous_action"), folder) / "result.json").exists()
