"""What can be done with a trained run: loading its policy, starting from it, and playing it on another env."""

import json
import shutil
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from copies import TORCH
from helpers import evaluate, only_run, python, read_json, train, weights
from scripts import FIXTURES, FORMAT_1, TINY, launcher, load, quick_for

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import evaluation, policy, storage
from cleanrl_utils.envs import gym_task
from cleanrl_utils.errors import UserError
from cleanrl_utils.storage import run_spaces

Box, Dict = gym.spaces.Box, gym.spaces.Dict
NESTED = Dict(
    [
        ("z", Box(-1, 1, (2, 2))),
        ("a", gym.spaces.Tuple([gym.spaces.Discrete(3, start=-1), Dict(flags=gym.spaces.MultiBinary(2))])),
        ("m", gym.spaces.MultiDiscrete([2, 3], start=[1, 0])),
        ("height", Box(-1, 1, ())),
    ]
)
CARTPOLE = "--env-id dm_control/cartpole-balance-v0 --max-episode-steps 5"
ON_MJX = [name for name in TINY if "playground" in name]


def unpacked(name, place):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", place)
    return only_run(place)


def session_of(folder):
    return onnxruntime.InferenceSession(folder / "policy.onnx")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train(rpo, tmp_path_factory.mktemp("runs"), f"{CARTPOLE} --learning-rate 0.01")


@pytest.mark.parametrize("space", [NESTED, NESTED["z"], NESTED["m"], gym.spaces.Discrete(2), Box(-1, 1, (1,))], ids=str)
def test_raw_observations_are_flattened_as_gymnasium_does(space):
    spaces = json.loads(json.dumps(run_spaces.describe(space, Box(-1, 1, (1,)))))
    batched = gym.vector.utils.batch_space(space, 2)
    batched.seed(0)
    for _ in range(5):
        singles = list(gym.vector.utils.iterate(batched, batch := batched.sample()))
        expected = np.array([gym.spaces.flatten(space, obs) for obs in singles])
        np.testing.assert_equal(run_spaces.inputs(batch, spaces), (expected, True))
        np.testing.assert_equal(run_spaces.inputs(singles[0], spaces), (expected[:1], False))


def test_actions_take_their_spaces_shape_type_and_bounds():
    space = Box(np.array([[0], [-np.inf]]), np.array([[1], [np.inf]]), dtype=np.float64)
    spaces = json.loads(json.dumps(run_spaces.describe(NESTED, space), allow_nan=False))
    assert run_spaces.actions(np.array([[2.0, -9.0]]), spaces).tolist() == [[[1.0], [-9.0]]]
    assert run_spaces.action_space(spaces) == space
    gears = run_spaces.actions(np.array([[1.7]]), run_spaces.describe(NESTED, Box(0, 3, (1,), np.int64)))
    assert gears.tolist() == [[2]] and gears.dtype == np.int64


@pytest.mark.parametrize("name", quick_for(*TORCH, "ddpg_jax"))
def test_each_script_loads_without_its_simulator_and_starts_another_run(name, tmp_path, monkeypatch, request):
    if name in ON_MJX:
        request.getfixturevalue("no_physics")
    first = launcher(name).train(tmp_path / "first", "--eval-episodes 0")
    with monkeypatch.context() as patch:
        patch.setattr(load(name), "make_env", None, raising=False)
        generator = torch.get_rng_state()
        act = partial(policy.load(first), first=True)
        assert torch.equal(generator, torch.get_rng_state())
    spaces = read_json(first / "config.json")["spaces"]
    (part,) = spaces["observation"]
    obs = np.random.default_rng(0).uniform(0, 1, (3, *part["shape"]))
    assert act(obs).shape == (3, *spaces["action"]["shape"])
    np.testing.assert_allclose(act(obs[1]), act(obs)[1], atol=1e-5)

    saves = []
    save_tree = storage.save_tree
    monkeypatch.setattr(storage, "save_tree", lambda path, tree: save_tree(path, tree) or saves.append(path) or stop())

    def stop():
        if saves[-1].name == "checkpoint.npz":
            raise InterruptedError

    with pytest.raises(InterruptedError):
        launcher(name).train(tmp_path / "second", f"--init-from {first} --seed 2 --gamma 0.5")
    second = only_run(tmp_path / "second")
    np.testing.assert_array_equal(policy.load(second)(obs), act(obs))
    old, new = weights(first), weights(second)
    counters = [key for key in new if key.endswith(".steps") or ("adam" in key and key.endswith(".count"))]
    assert counters and all(new[key] == 0 for key in counters) and any(old[key] > 0 for key in counters)
    learnt = [key for key in new if "critic" in key and "adam" not in key and not key.startswith("critic.")]
    assert all(np.array_equal(old[key], new[key]) for key in learnt)


@pytest.mark.parametrize("name", [name for name in FORMAT_1 if "atari" not in name and name != "ppo_playground_jax"])
def test_a_released_run_loads_and_acts_as_its_evaluation_does(name, tmp_path, monkeypatch):
    folder = unpacked(name, tmp_path)
    act = policy.load(folder)

    def play(envs, own_act, args, videos):
        obs = envs.reset(seed=0)[0]
        np.testing.assert_allclose(act(np.asarray(obs)), np.asarray(own_act(obs)), atol=1e-5)
        raise InterruptedError

    monkeypatch.setattr(evaluation, "play", play)
    with pytest.raises(InterruptedError):
        evaluate(load(name), folder)


def test_a_dict_is_read_by_its_keys_and_their_order_is_recorded(tmp_path):
    folder = train(rpo, tmp_path, "--env-id dm_control/walker-run-v0 --max-episode-steps 5 --export-onnx")
    spaces = read_json(folder / "config.json")["spaces"]
    env = gym_task.make("dm_control/walker-run-v0")
    obs = env.reset(seed=0)[0]
    assert list(obs) == ["orientations", "height", "velocity"]
    order = [(["height"], []), (["orientations"], [14]), (["velocity"], [9])]
    assert [(part["keys"], part["shape"]) for part in spaces["observation"]] == order
    session = session_of(folder)
    assert json.loads(session.get_modelmeta().custom_metadata_map["spaces"]) == spaces
    flat = np.concatenate([obs[part["keys"][0]] for part in spaces["observation"]], axis=None, dtype=np.float32)
    act = policy.load(folder)
    np.testing.assert_allclose(act(obs), session.run(None, {"observation": flat[None]})[0][0], atol=1e-6)
    np.testing.assert_allclose(act(obs), act(flat), atol=1e-6)  # the one is in float64
    assert act(obs) in env.action_space


def test_a_robots_dict_needs_only_its_state(tmp_path):
    flags = "--env-id Go1JoystickFlatTerrain --eval-episodes 0"
    act = policy.load(launcher("ppo_playground").train(tmp_path, flags))
    whole = np.linspace(-1, 1, 123)
    action = act({"state": whole[:48]})
    assert action.shape == (12,) and np.array_equal(action, act({"state": whole[:48], "privileged_state": whole}))
    assert np.array_equal(action, act(whole))


@pytest.mark.parametrize(
    "obs, message",
    [
        ({"position": np.ones(3)}, r"no obs\['velocity'\]"),
        ({"position": np.ones(2), "velocity": np.ones(3)}, r"obs\['position'\] has shape \(2,\), not \(3,\)"),
        ({"position": np.ones((4, 3)), "velocity": np.ones(2)}, r"not \(4, 2\)"),
        (np.ones(4), r"takes obs\['position'\] \(3,\), obs\['velocity'\] \(2,\)"),
        (np.full(5, np.nan), "NaN"),
    ],
)
def test_a_wrong_observation_is_explained(obs, message, cartpole):
    with pytest.raises(UserError, match=message):
        policy.load(cartpole)(obs)


def test_code_in_the_folder_is_never_run(cartpole, copy_of, tmp_path):
    mine = copy_of("rpo_continuous_action", ("nn.Tanh()", "nn.ReLU()"))
    folder = train(mine, tmp_path / "runs", CARTPOLE)
    (copy,) = folder.glob("*.py")
    copy.write_text("raise SystemExit('the folder ran')")
    with pytest.raises(UserError, match="script=PATH"):
        policy.load(folder)
    refused = python("-m", "cleanrl_utils.enjoy", folder)
    assert "--script PATH" in refused.stderr and "Traceback" not in refused.stderr
    obs = torch.ones(1, 5)
    expected = mine.load_policy(str(folder), mine.parse_args(["--evaluate", str(folder)]))(obs)
    np.testing.assert_array_equal(policy.load(folder, script=mine.__file__)(obs), expected)

    renamed = shutil.copytree(cartpole, tmp_path / "renamed")
    (renamed / "rpo_continuous_action.py").rename(renamed / "mine.py")
    (renamed / "config.json").write_text(json.dumps(read_json(renamed / "config.json") | {"script": "mine.py"}))
    assert policy.load(renamed)(obs) == policy.load(cartpole)(obs)


def test_an_old_run_cannot_choose_a_module_to_import(tmp_path):
    folder = unpacked("rpo_continuous_action", tmp_path)
    config = read_json(folder / "config.json")
    config["args"]["env_id"] = "chosen_module:Pendulum-v1"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="import chosen_module first"):
        policy.load(folder)


def test_evaluation_takes_another_env_of_the_same_shapes(cartpole, tmp_path):
    own = evaluate(rpo, cartpole)["eval_return"]
    assert own > 4 and evaluate(rpo, cartpole, "--env-id dm_control/cartpole-swingup-v0")["eval_return"] < 1
    with pytest.raises(UserError, match=r"trained on obs\['position'\] \(3,\).*this env gives obs \(3,\)"):
        evaluate(rpo, cartpole, "--env-id Pendulum-v1")
    steady = train(rpo, tmp_path, "--env-id odd_envs:Steady-v0")
    assert evaluate(rpo, steady, "--env-kwargs length=3 pay=2")["eval_return"] == 6


def test_the_same_keys_in_another_order_are_refused(cartpole):
    reordered = Dict([("velocity", Box(-1, 1, (2,))), ("position", Box(-1, 1, (3,)))])
    with pytest.raises(UserError, match="same order"):
        run_spaces.require_fit(cartpole, run_spaces.describe(reordered, Box(-1, 1, (1,))), "--evaluate")
    with pytest.raises(UserError, match=r"actions of size \(1,\), and this env \(2,\)"):
        run_spaces.require_fit(cartpole, run_spaces.describe(Box(-1, 1, (5,)), Box(-1, 1, (2,))), "--evaluate")


def test_a_new_run_keeps_the_statistics_and_takes_its_own_envs_bounds(cartpole, copy_of, tmp_path):
    wider = "env = gym.wrappers.RescaleAction(env, -3, 3)"
    mine = copy_of("ppo_continuous_action", ("    return env\n", f"    {wider}\n    return env\n"))
    folder = train(
        mine, tmp_path / "runs", f"{CARTPOLE} --env-id dm_control/cartpole-swingup-v0 --init-from {cartpole}"
    )
    old, new = (storage.load_tree(x / "checkpoint.npz")["state"] for x in (cartpole, folder))
    assert new["modules"]["policy.high"] == 3
    assert new["modules"]["policy.count"] > old["modules"]["policy.count"] + 90
    assert new["scaler"]["moments"][2] == pytest.approx(old["scaler"]["moments"][2] + 96)
    assert read_json(folder / "result.json")["steps"] == 96


def test_flashsac_keeps_its_reward_scale(tmp_path):
    tiny = launcher("flashsac_continuous_action")
    first = tiny.train(tmp_path / "first", "--eval-episodes 0")
    second = tiny.train(tmp_path / "second", f"--eval-episodes 0 --init-from {first}")
    assert storage.load_tree(second / "checkpoint.npz")["state"]["explorer"]["scaler.count"] == 2 * 96


def test_a_released_run_starts_a_new_one(tmp_path):
    old = unpacked("rpo_continuous_action", tmp_path / "old")
    new = launcher("rpo_continuous_action").train(tmp_path / "new", f"--init-from {old} --learning-rate 1e-12")
    np.testing.assert_allclose(weights(new)["agent.critic.0.weight"], weights(old)["agent.critic.0.weight"], atol=1e-6)


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("rpo_continuous_action", CARTPOLE, "of --hidden-size 64, give what sizes"),
        ("rpo_continuous_action", "--hidden-size 64", "same shapes"),
        ("sac_continuous_action", CARTPOLE, "another algorithm"),
        ("rpo_continuous_action", "--init-from nowhere", "--init-from nowhere"),
        ("rpo_continuous_action", "--init-from hf://user/run", "the Hub holds none"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_and_leaves_no_folder(name, flags, message, cartpole, tmp_path):
    with pytest.raises(UserError, match=message):
        launcher(name).train(tmp_path, f"--init-from {cartpole} {flags}")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TINY if name.endswith("_jax")])
def test_jax_scripts_export_to_onnx(name, tmp_path):
    folder = launcher(name).train(tmp_path, "--export-onnx --eval-episodes 0")
    (folder / "policy.onnx").unlink()
    evaluate(load(name), folder, "--export-onnx --eval-episodes 1")
    spaces = json.loads(session_of(folder).get_modelmeta().custom_metadata_map["spaces"])
    obs = np.random.default_rng(1).uniform(0, 255 if "atari" in name else 1, (5, *spaces["observation"][0]["shape"]))
    (actions,) = session_of(folder).run(None, {"observation": obs.reshape(5, -1).astype(np.float32)})
    np.testing.assert_allclose(actions, policy.load(folder)(obs), atol=1e-4)


def test_a_missing_exporter_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r"\.\[onnx-jax\]"):
        launcher("ddpg_jax").train(tmp_path, "--export-onnx")


def test_no_script_imports_the_tuner_or_the_hub():
    imports = "; ".join(f"import cleanrl.{name}" for name in TINY)
    found = "[x for x in sys.modules if 'optuna' in x or 'huggingface' in x or x.endswith('utils.hub')]"
    assert python("-c", f"import sys; {imports}; print({found})").stdout.splitlines()[-1] == "[]"
