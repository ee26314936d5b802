"""A learner does as well whatever the units of the env's actions, readings and pixels."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformAction
from helpers import evaluate, read_json, resume, same_weights, scalars, weights
from pytest import approx
from quiz_envs import Quiz
from scripts import launcher, load

from cleanrl_utils import policy, storage
from cleanrl_utils.envs import finite_bounds, gym_task
from cleanrl_utils.envs.common.other_bounds import Renumbered, Stretched
from cleanrl_utils.storage.run_spaces import image_layout

ON_POLICY = ["ppo_continuous_action", "rpo_continuous_action"]
OFF_POLICY = ["ddpg_continuous_action", "ddpg_jax", "td3_continuous_action", "sac_continuous_action"]
CONTINUOUS = [*ON_POLICY, *OFF_POLICY, "fasttd3_continuous_action", "flashsac_continuous_action"]
CONVOLUTIONAL = ["ppo_atari_envpool", "pqn"]
UNIT, UNEVEN = ([-1, -1], [1, 1]), ([0, -0.05], [3000, 0.05])
OBS = np.float32([[0.3, -0.2], [-0.4, 0.1]])


def valves(name, bounds):
    low, high = (json.dumps(x, separators=",:") for x in bounds)
    learning = "--learning-starts 32" if name in OFF_POLICY else ""
    return f"--env-id quiz_envs:Valves-v0 --env-kwargs low={low} high={high} {learning}"


def places(folder, bounds):
    """The saved policy's actions, from -1 at the lower bound to 1 at the upper."""
    low, high = np.array(bounds)
    return 2 * (policy.load(folder)(OBS) - low) / (high - low) - 1


def score(folder):
    return read_json(folder / "result.json")["eval_return"]


@pytest.mark.parametrize("name", CONTINUOUS)
def test_other_bounds_give_the_same_learning(name, tmp_path):
    unit, uneven = (launcher(name).train(tmp_path, valves(name, bounds)) for bounds in (UNIT, UNEVEN))
    np.testing.assert_allclose(places(uneven, UNEVEN), places(unit, UNIT), atol=1e-4)
    assert score(uneven) == approx(score(unit), abs=1e-3)
    assert evaluate(load(name), uneven)["eval_return"] == approx(score(unit), abs=1e-3)


@pytest.mark.parametrize("name", ON_POLICY + OFF_POLICY)
@pytest.mark.parametrize("units", ["--rescale-actions", "--no-rescale-actions"])
def test_a_warm_start_onto_other_bounds_learns_as_on_the_first(name, units, tmp_path, capsys):
    first = [-2, 0], [2, 1]
    source = launcher(name).train(tmp_path, f"{valves(name, first)} {units}")
    same, moved = (launcher(name).train(tmp_path, f"{valves(name, x)} --init-from {source}") for x in (first, UNEVEN))
    np.testing.assert_allclose(places(moved, UNEVEN), places(same, first), atol=1e-4)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_policy_plays_as_well_on_other_bounds(name, tmp_path):
    folder = launcher(name).train(tmp_path, valves(name, ([-2, 0], [2, 1])))
    moved = evaluate(load(name), folder, "--env-kwargs low=[0,-0.05] high=[3000,0.05]")
    assert moved["eval_return"] == approx(score(folder), abs=1e-4)


def test_there_an_action_keeps_its_value_if_a_bound_is_missing_and_a_choice_its_place():
    def envs(space):
        return SyncVectorEnv([lambda: TransformAction(Quiz(), lambda action: 0, space)])

    own = Box(np.float32([0, -np.inf, -1]), np.float32([8, np.inf, 1]))
    trained = Box(np.float32([-1, -9, 0]), np.float32([1, 9, np.inf]))
    assert Stretched(envs(own), trained).actions(np.array([[0.5, 7, 3]])).tolist() == [[6, 7, 1]]
    assert Renumbered(envs(Discrete(3, start=5)), Discrete(3, start=-1)).actions(np.array([0])).tolist() == [[6]]


def test_a_range_of_large_numbers_is_no_missing_bound():
    space = Box(np.array([2e9, -3e9, -1e10, 0]), np.array([3e9, -2e9, 1e10, 1e9]), dtype=np.float64)
    assert np.array(finite_bounds(space, 1)).tolist() == [[2e9, -3e9, -1, 0], [3e9, -2e9, 1, 2]]


@pytest.mark.parametrize("name", [*OFF_POLICY, "flashsac_continuous_action"])
def test_a_warm_start_acts_with_its_policy_before_it_learns(name, tmp_path):
    def first_episodes(seed):
        source = launcher(name).train(tmp_path, f"{valves(name, UNIT)} --seed {seed}")
        folder = launcher(name).train(tmp_path, f"{valves(name, UNIT)} --init-from {source} --learning-starts 90")
        return scalars(folder, "charts/episodic_return")[:3]

    assert first_episodes(seed=2) != first_episodes(seed=3)  # random actions would not depend on the source


def test_ppo_stretches_from_and_to_a_missing_bound():
    script = load(ON_POLICY[0])
    network = script.Policy(1, Box(np.float32([-np.inf, 0, 1000]), np.float32([np.inf, 4, np.inf])), script.Args())
    assert network.bound(torch.full((3,), 0.5)).tolist() == [0.5, 3, 1001.5]
    network.stretch_to(Box(np.float32([0, -np.inf, 0]), np.float32([8, np.inf, 1])))
    assert network.bound(torch.tensor([0.5, 7, 0.5])).tolist() == [6, 7, 0.75]


def test_an_action_with_equal_bounds_leaves_sacs_entropy_within_reach(tmp_path):
    name = "sac_continuous_action"
    folder = launcher(name).train(tmp_path, valves(name, ([-1, 5], [1, 5])))
    assert scalars(folder, "losses/alpha")[-1][1] < 1


@pytest.mark.parametrize(
    "task", ["Pendulum-v1", "Humanoid-v4", "InvertedPendulum-v5", "Pusher-v5", "dm_control/quadruped-run-v0", "Ant-v4"]
)
def test_a_stock_task_keeps_its_published_units(task):
    low, high = finite_bounds(gym_task.make(task).action_space, 1)
    is_unit = (low == -1).all() and (high == 1).all()
    for name in ON_POLICY + OFF_POLICY:
        assert load(name).parse_args(["--env-id", task]).rescale_actions == is_unit


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", *ON_POLICY])
def test_a_reading_far_from_zero_gets_its_own_variance(name, tmp_path):
    flags = "discrete=False" if name in ON_POLICY else "--norm-obs"
    folder = launcher(name).train(tmp_path, f"--env-id quiz_envs:Gauge-v0 --env-kwargs origin=1e8 {flags}")
    share = weights(folder)["policy.mean"].item() * 2 - 2e8  # of the higher readings
    assert 0.3 < share < 0.7
    assert weights(folder)["policy.var"].item() == approx(share * (1 - share) / 4, rel=1e-4)


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", *ON_POLICY])
def test_a_reading_in_tiny_units_is_standardised_and_a_constant_one_bears_rounding(name):
    args = load(name).parse_args(["--env-id", "my_envs:Mine-v0"])
    network = load(name).Policy(2, Box(-1, 1, (1,)) if name in ON_POLICY else Discrete(2), args)
    network.observe(torch.tensor([[4e-7, 8.907], [6e-7, 8.907]], dtype=torch.float64))
    assert network.normalise(torch.tensor([[7e-7, 8.907]])).tolist() == [approx([2, 0], abs=0.01)]


def test_ppo_normalises_except_on_gymnasiums_own_tasks():
    own, stock = (load("ppo").parse_args(["--env-id", task]) for task in ("my_envs:CartPole-v1", "CartPole-v1"))
    assert (own.norm_obs, own.norm_reward) == (True, True)
    assert (stock.norm_obs, stock.norm_reward) == (False, False)


def test_ppo_lstm_learns_from_such_a_reading_and_so_does_its_loaded_policy(tmp_path):
    flags = "--env-id quiz_envs:Gauge-v0 --env-kwargs origin=1e8 --total-timesteps 1600 --learning-rate 0.02"
    folder = launcher("ppo_lstm").train(tmp_path, f"{flags} --num-steps 40")
    assert score(folder) == 10
    assert policy.load(folder)(np.array([[1e8], [1e8 + 0.5]]), first=True).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", *ON_POLICY])
def test_only_what_is_not_one_hot_is_standardised(name):
    args = launcher(name).args("" if name in ON_POLICY else "--norm-obs")
    network = load(name).Policy(3, Box(-1, 1, (1,)) if name in ON_POLICY else Discrete(2), args)
    network.observe(torch.tensor([[0.0, 0, 10], [0, 1, 30]]).double())
    network.observe(torch.tensor([[0.0, 4, 10], [0, -1, 30]]).double())
    assert network.normalise(torch.tensor([[1.0, 1, 40]])).tolist() == [approx([1, 0, 2])]


def test_a_saved_policy_knows_its_one_hot_parts_and_a_released_one_has_none(tmp_path):
    folder = launcher("ppo").train(tmp_path, "--env-id quiz_envs:Lookup-v0 --env-kwargs keys=3 --norm-obs")
    args = load("ppo").parse_args(["--evaluate", str(folder)])
    assert load("ppo").load_policy(str(folder), args).one_hot.tolist() == [False, True, True, True]
    saved = storage.load_tree(folder / "policy.npz")
    storage.save_tree(folder / "policy.npz", {key: x for key, x in saved.items() if key != "attributes"})
    released = load("ppo").load_policy(str(folder), args)
    released.observe(torch.tensor([[50.0, 0, 0, 1]]))
    assert not released.one_hot.any()
    assert released.largest.min() == 1


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((7, 7, 20), (1, 7, 7, 20)),
        ((20, 7, 7), (20, 7, 7, 1)),
        ((6, 7, 20), (1, 6, 7, 20)),
        ((20, 6, 7), (20, 6, 7, 1)),
        ((3, 3, 18), (1, 3, 3, 18)),
        ((20, 5, 3), (1, 20, 5, 3)),
        ((4, 84, 84), (4, 84, 84, 1)),
        ((3, 48, 160), (3, 48, 160, 1)),
        ((210, 160, 3), (1, 210, 160, 3)),
        ((4, 96, 96, 3), (4, 96, 96, 3)),
        ((4, 3, 96, 96), (12, 96, 96, 1)),
        ((9, 5), (1, 9, 5, 1)),
    ],
)
def test_channels_are_told_from_the_sides(shape, layout):
    assert image_layout(Box(0, 255, shape, np.uint8)) == layout


def board(name, runs, options, flags=""):
    return launcher(name).train(runs, f"--env-id quiz_envs:Board-v0 --channels 2 --env-kwargs {options} {flags}")


def assert_same_networks(first, second):
    for key, value in weights(first).items():
        np.testing.assert_allclose(weights(second)[key], value, atol=1e-4)


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_pixels_are_scaled_by_their_declared_bounds_also_after_a_warm_start(name, tmp_path):
    extra = "--norm-obs" if name == "ppo_atari_envpool" else ""
    kinds = "shape=[6,8,2] high=255", "shape=[6,8,2] low=[0,100] high=[1,105]"
    bright, dim = (board(name, tmp_path, options, extra) for options in kinds)
    assert_same_networks(bright, dim)
    assert evaluate(load(name), dim)["eval_return"] == score(bright)
    assert_same_networks(*(board(name, tmp_path, options, f"{extra} --init-from {bright}") for options in kinds))


def test_a_board_of_zeros_and_ones_is_learnt_and_exported(tmp_path):
    flags = "--total-timesteps 2400 --num-steps 40 --learning-rate 0.01 --channels 4 --hidden-size 32 --gamma 0"
    folder = board("ppo_atari_envpool", tmp_path, "masked=True", f"{flags} --export-onnx")
    assert score(folder) == 10
    images = np.zeros((4, 6, 8, 1), np.uint8)
    images[range(4), :, range(0, 8, 2)] = 1
    masks = ~np.roll(np.eye(4, dtype=bool), 1, axis=1)  # the env's own, since a forbidden action is never trained
    inputs = {"observation": images.reshape(4, -1).astype(np.float32), "action_mask": masks}
    assert onnxruntime.InferenceSession(folder / "policy.onnx").run(None, inputs)[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_a_run_keeps_the_layout_and_scale_that_it_began_with(name, tmp_path, monkeypatch):
    flags = "--env-id quiz_envs:Board-v0 --channels 2 --env-kwargs shape=[7,7,20]"
    with monkeypatch.context() as released:  # which took the board for 7 frames, and recorded no bounds
        released.setattr("cleanrl_utils.storage.run_spaces.image_layout", lambda space: (7, 7, 20, 1))
        released.setattr("cleanrl_utils.storage.run_spaces.pixel_bounds", lambda spaces: [[0], [255]])
        whole = launcher(name).train(tmp_path / "whole", flags)
        stopped = launcher(name).stopped(tmp_path / "stopped", flags)
    config = read_json(stopped / "config.json")
    del config["spaces"]["pixel_bounds"]
    (stopped / "config.json").write_text(json.dumps(config))
    assert same_weights(resume(load(name), stopped), whole)
    spaces = read_json(stopped / "config.json")["spaces"]
    assert (spaces["image"], spaces["pixel_bounds"]) == ([7, 7, 20, 1], [[0], [255]])
