"""ppo_pixels.py: how it reads an observation's parts, its maths, and what it learns, saves and exports."""

import json
import math
from contextlib import closing

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from helpers import Recorder, evaluate, only_run, python, read_json, resume, same_weights, weights
from pytest import approx
from scripts import launcher

from cleanrl import ppo_pixels as script
from cleanrl_utils import policy
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.envs.image_parts import read_envs
from cleanrl_utils.errors import UserError

TINY = launcher("ppo_pixels")
DASHBOARD = "--env-id picture_envs:Dashboard-v0 --env-kwargs"
NOISE = "--env-id picture_envs:Noise-v0 --env-kwargs"
LEARNING = "--total-timesteps 2560 --num-envs 8 --num-steps 16 --hidden-size 32 --learning-rate 0.01 --gamma 0"


def opened(flags):
    args = TINY.args(flags)
    envs = gym_vector.training_envs(script.make_env, args, takes=script.TAKES)
    return args, closing(envs), read_envs(envs, args.frame_stack, args.layouts)


def score(folder):
    return read_json(folder / "result.json")["eval_return"]


# Reading


def test_each_part_is_read_by_its_shape_and_said_so():
    _, envs, reading = opened(f"{NOISE} kind=nested --frame-stack 2")
    envs.thing.close()
    assert str(reading).strip("[]").split("; ") == [
        "action: float32 (2,) as a vector of 2",
        "arm.depth: float32 (2, 5, 9) as a 5 x 9 image with 2 channels first",
        "arm.grip: int64 () as a one-hot vector of 3",
        "board: int64 (5, 6) as a 5 x 6 image with 3 channels last",
        "planes: bool (5, 5, 2) as a 5 x 5 image with 2 channels last",
        "state: float32 () as a vector of 1",
    ]
    assert reading.shapes == {"image_0": (5, 9, 4), "image_1": (5, 6, 6), "image_2": (5, 5, 4), "vector": (12,)}


def test_splitting_gives_each_pixel_its_place_and_keeps_bytes():
    _, closer, reading = opened(f"{NOISE} kind=nested --num-envs 1 --num-steps 16")
    with closer as envs:
        flat, _ = envs.reset(seed=1)
        obs = envs.spread.team.first.seen[0]
    parts = reading.split(torch.from_numpy(flat)[:, None])
    assert [part.dtype for part in parts.values()] == [torch.float32, torch.uint8, torch.uint8, torch.float64]
    np.testing.assert_array_equal(parts["image_0"][0], obs["arm"]["depth"].transpose(1, 2, 0))
    np.testing.assert_array_equal(parts["image_1"][0], np.eye(3)[obs["board"]])
    np.testing.assert_array_equal(parts["image_2"][0], obs["planes"])
    assert parts["vector"][0].tolist() == [*obs["action"], *np.eye(3)[obs["arm"]["grip"] + 1], obs["state"]]


@pytest.mark.parametrize(("flags", "pixel"), [("", [0, 1, 2, 3, 4]), ("observation=first", [0, 25, 50, 75, 100])])
def test_a_flag_settles_an_ambiguous_layout(flags, pixel):
    _, closer, reading = opened(f"{NOISE} kind=cube --layouts {flags}")
    closer.thing.close()
    assert reading.split(torch.arange(125.0)[None, None])["image_0"][0, 0, 0].tolist() == pixel


def test_a_run_that_goes_on_from_another_keeps_its_layout(tmp_path):
    first = TINY.train(tmp_path, f"{NOISE} kind=cube --layouts observation=first")
    second = TINY.train(tmp_path, f"{NOISE} kind=cube --init-from {first}")
    assert "channels first" in read_json(second / "config.json")["parts"]


@pytest.mark.parametrize(
    ("shape", "strides", "features"),
    [
        ((5, 5, 1), [(1, 1), (1, 1)], 5 * 5 * 2),
        ((16, 16, 3), [(2, 2), (1, 1)], 8 * 8 * 2),
        ((84, 84, 9), [(4, 4), (2, 2)], 10 * 10 * 4),
        ((128, 128, 3), [(4, 4), (2, 2), (2, 2)], 8 * 8 * 4),
        ((5, 127, 1), [(1, 4), (1, 2), (1, 2)], 5 * 8 * 4),
    ],
)
def test_an_encoder_fits_its_image_and_sees_every_pixel(shape, strides, features):
    layers = script.encoder(shape, TINY.args())
    assert [layer.stride for layer in layers[:-2:2]] == strides
    assert layers[-1].in_features == features
    for weight in layers.parameters():
        weight.data.abs_()
    image = torch.ones(1, shape[2], *shape[:2], requires_grad=True)
    layers(image).sum().backward()
    assert (image.grad > 0).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{NOISE} kind=orders", "orders is a Words.*give --leave-out orders$"),
        (f"{NOISE} kind=tuple", "part_0 is a Text.*give --leave-out part_0$"),
        (f"{NOISE} kind=orders --leave-out order", "no part order, only orders, picture"),
        (f"{NOISE} kind=orders --leave-out orders picture", "every part"),
        (f"{NOISE} kind=masked --leave-out action_mask", "--no-action-masks"),
        (f"{NOISE} kind=cube --layouts camera=first", "no part camera, only observation"),
        (f"{NOISE} kind=cube --layouts observation=middle", "one of first, last, vector"),
        (f"{NOISE} kind=cube --layouts observation=vector", "no part of .* is an image"),
        (f"{NOISE} kind=nested --layouts action=first", "two to four axes"),
        ("--env-id CartPole-v1", "trained by ppo.py"),
        ("--env-id Pendulum-v1", "trained by rpo_continuous_action.py"),
        ("--env-id dm_control/cartpole-balance-v0 --camera 2", "--camera must be below 2"),
        ("--camera 1", "--camera is for dm_control"),
    ],
)
def test_bad_input_names_the_remedy_and_leaves_no_folder(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        TINY.train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "dqn", "pqn", "ppo_atari_envpool", "sac_continuous_action"])
def test_a_script_without_convolutions_for_a_large_image_names_this_one(name, tmp_path):
    with pytest.raises(UserError, match=r"ppo_pixels\.py"):
        launcher(name).train(tmp_path, f"{NOISE} kind=large")
    assert not list(tmp_path.iterdir())


def test_a_stack_of_vectors_is_not_refused_as_an_image(tmp_path):
    assert read_json(launcher("ppo").train(tmp_path, f"{NOISE} kind=history") / "result.json")["steps"] == 96


# The maths


def test_pixels_lose_their_mean_and_are_scaled_by_their_channels_range():
    normaliser = script.ImageNormaliser((1, 2, 2), 0, 255)
    normaliser.observe(torch.tensor([[[[10, 7], [10, 7]]], [[[30, 7], [10, 7]]]], dtype=torch.uint8))
    normaliser.observe(torch.tensor([[[[50, 7], [10, 7]]]], dtype=torch.uint8))
    found = normaliser(torch.tensor([[[[45, 99], [255, 7]]]], dtype=torch.uint8))
    assert found.flatten().tolist() == approx([4 * (45 - 35) / 40, 0, 10, 0])


def test_only_what_is_not_one_hot_is_standardised():
    constant = script.VectorNormaliser(1)
    constant.observe(torch.full((3, 1), 0.1, dtype=torch.float64))
    assert constant(torch.tensor([[0.1]])) == 0  # float32's 0.1 is another number

    normaliser = script.VectorNormaliser(3)
    normaliser.observe(torch.tensor([[0, 1e8, 1e-9], [1, 1e8 + 0.5, 3e-9]], dtype=torch.float64))
    found = normaliser(torch.tensor([[1, 1e8 + 0.75, 5e-9]], dtype=torch.float64))
    assert found.tolist() == [approx([1, 2, 3], rel=1e-3)]


def test_each_image_is_shifted_by_itself_with_its_edge_repeated():
    torch.manual_seed(0)
    image = np.arange(24.0).reshape(3, 4, 2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    expected = {padded[i : i + 3, j : j + 4].tobytes() for i in range(3) for j in range(3)}
    assert {x.numpy().tobytes() for x in script.shifted(torch.tensor(image).expand(200, 3, 4, 2), 1)} == expected


def test_a_forbidden_choice_has_no_probability_entropy_or_gradient():
    head = script.Softmax(MultiDiscrete([2, 3], start=[0, 10]))
    outputs = torch.tensor([[1.0, 3, 1, 99, 1]]).log().requires_grad_()
    mask = torch.tensor([[True, True, True, False, True]])
    log_prob, entropy = head.log_prob_and_entropy(outputs, mask, torch.tensor([[1, 2]]))
    assert log_prob.exp().item() == approx(3 / 4 * 1 / 2)
    assert entropy.item() == approx(math.log(4) / 4 + 3 / 4 * math.log(4 / 3) + math.log(2))
    (log_prob + entropy).backward()
    assert outputs.grad.isfinite().all()
    assert outputs.grad[0, 3] == 0
    torch.manual_seed(0)
    samples = head(head.pick(outputs.expand(4000, 5), mask, sampling=True))
    assert samples[:, 0].float().mean() == approx(0.75, abs=0.03)
    assert set(samples[:, 1].tolist()) == {10, 12}


def test_box_actions_are_stretched_to_their_bounds():
    head = script.Gaussian(Box(np.float32([0, -np.inf]), np.float32([3000, np.inf])))
    assert head(torch.tensor([[0.5, 7], [2, -7]])).tolist() == [[2250, 7], [3000, -7]]
    log_prob, entropy = head.log_prob_and_entropy(torch.zeros(1, 2), None, torch.tensor([[1.0, 2]]))
    assert log_prob.item() == approx(-2.5 - math.log(2 * math.pi))
    assert entropy.item() == approx(1 + math.log(2 * math.pi))


@pytest.mark.parametrize(("ending", "last"), [("", 1 + 0.5 * 23), ("--env-kwargs image=True terminate_at=3", 1)])
def test_frames_stay_in_their_episode_and_a_time_limit_bootstraps_from_its_own(ending, last):
    """The picture is the episode's step, and the value has the two frames as its digits."""
    flags = "--env-id discrete_envs:Clock-v0 --env-kwargs image=True --frame-stack 2 --num-envs 1 --num-steps 4"
    args, closer, reading = opened(
        f"{flags} --gamma 0.5 --gae-lambda 0 --no-norm-reward --max-episode-steps 3 {ending}"
    )
    with closer as envs:
        agent = script.Agent(reading, envs.single_action_space, args)
        agent.outputs_and_values = lambda parts, *_: (
            torch.zeros(1, 2),
            parts["image_0"][:, 0, 0].float() @ torch.tensor([10.0, 1]),
        )
        envs.reset(seed=1)
        now = {"frames": torch.zeros(1, 2, 81), "mask": np.ones((1, 2), bool)}
        batch = script.roll_out(envs, now, agent, {}, Recorder(envs), args)
    assert batch["image_0"].dtype == torch.uint8
    assert batch["values"].tolist() == [0, 1, 12, 0]
    assert batch["returns"].tolist() == [1 + 0.5 * 1, 1 + 0.5 * 12, last, 1 + 0.5 * 1]


def test_the_loss_clips_a_ratio_only_where_that_would_pay():
    args, closer, reading = opened("--ent-coef 0.1 --vf-coef 2")
    with closer as envs:
        agent = script.Agent(reading, envs.single_action_space, args)
    agent.outputs_and_values = lambda *_: (torch.zeros(2, 2), torch.tensor([1.0, 2]))
    batch = {"mask": torch.ones(2, 2).bool(), "picks": torch.zeros(2, 1).long(), "returns": torch.tensor([1.0, 4])}
    batch |= {"log_probs": torch.full((2,), 0.25).log(), "advantages": torch.tensor([5.0, 1])}
    assert script.compute_loss(agent, batch, args)[0].item() == approx(-(1.2 - 2) / 2 - 0.1 * math.log(2) + 2 * 1)


# Whole runs


@pytest.mark.parametrize("actions", ["discrete", "multi masked=True", "binary", "box"])
def test_an_answer_that_needs_both_parts_is_learnt_with_each_kind_of_action(actions, tmp_path):
    folder = TINY.train(tmp_path, f"{DASHBOARD} actions={actions} {LEARNING}")
    assert score(folder) == 10
    assert evaluate(script, folder)["eval_return"] == 10


@pytest.mark.parametrize(
    "other",
    [
        "high=1",
        "high=1 dtype=bool first=True",
        "low=-5 high=3 dtype=float32",
        "low=64 high=66 dtype=float32 bounded=False",
        "actions=box",
    ],
)
def test_other_units_give_the_same_learning(other, tmp_path):
    usual, odd = (weights(TINY.train(tmp_path, f"{DASHBOARD} actions=unit {x}")) for x in ("", other))
    for name in (name for name in usual if name.startswith("agent.") and name.endswith(("weight", "log_std"))):
        np.testing.assert_allclose(odd[name], usual[name], atol=1e-5)


def test_so_do_they_after_a_warm_start(tmp_path):
    flags = f"--init-from {TINY.train(tmp_path, f'{DASHBOARD} actions=unit')} {DASHBOARD}"
    usual, odd = (TINY.train(tmp_path, f"{flags} {x}") for x in ("actions=unit", "actions=box high=1"))
    np.testing.assert_allclose(weights(odd)["agent.actor.weight"], weights(usual)["agent.actor.weight"], atol=1e-5)
    assert weights(odd)["agent.head.bounds"][1, 0] == 3000


def test_a_stack_of_frames_is_learnt_from_and_a_loaded_policy_keeps_it(tmp_path):
    flags = "--env-id picture_envs:Flash-v0 --frame-stack 2 --eval-episodes 20 --total-timesteps 1280"
    folder = TINY.train(tmp_path, f"{LEARNING} {flags}")
    assert score(folder) == 1
    act = policy.load(folder)
    for bit in (0, 1, 0):
        act(np.full((5, 5), 200 * bit, np.uint8), first=True)
        assert act(np.full((5, 5), 100, np.uint8)) == bit


def test_a_stopped_run_goes_on_exactly_whenever_it_evaluates(tmp_path):
    flags = f"{NOISE} kind=nested --frame-stack 3 --random-shift 1"
    whole = TINY.train(tmp_path / "whole", f"{flags} --eval-interval 16 --eval-sampling")
    assert same_weights(resume(script, TINY.stopped(tmp_path / "cut", flags)), whole)
    assert not same_weights(TINY.train(tmp_path / "still", f"{flags} --random-shift 0"), whole)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "options", "flags", "inputs"),
    [
        ("Noise", "kind=nested", "--frame-stack 2", "action arm.depth arm.grip board planes state state_"),
        pytest.param("Noise", "kind=tuple", "--leave-out part_0", "part_1 part_2", marks=SLOW),
        pytest.param("Noise", "kind=orders", "--leave-out orders", "picture", marks=SLOW),
        pytest.param("Noise", "kind=masked", "", "action_mask picture", marks=SLOW),
        pytest.param("Noise", "kind=cube", "", "observation", marks=SLOW),
        pytest.param("Dashboard", "actions=box", "--frame-stack 2", "camera gauge state", marks=SLOW),
        pytest.param("Dashboard", "actions=multi masked=True", "", "camera gauge action_mask", marks=SLOW),
    ],
)
def test_the_loaded_policy_and_the_onnx_file_take_the_envs_own_parts(task, options, flags, inputs, tmp_path):
    flags = f"--env-id picture_envs:{task}-v0 --env-kwargs {options} {flags} --hidden-size 32 --export-onnx"
    flags += " --learning-rate 1e-9"  # the first weights tell observations apart
    folder, args = TINY.train(tmp_path, flags), TINY.args(flags)
    act, session = policy.load(folder), onnxruntime.InferenceSession(folder / "policy.onnx")
    assert [x.name for x in session.get_inputs()] == inputs.split()
    parts = json.loads(session.get_modelmeta().custom_metadata_map["spaces"])["observation"]
    memory = session.get_inputs()[-1]
    given = {}
    if "--frame-stack" in flags:
        given[memory.name] = np.zeros((1, memory.shape[1]), "f8" if "double" in memory.type else "f4")
    env = gym.make(args.env_id, **args.env_kwargs).unwrapped
    obs, _ = env.reset(seed=0)
    actions = []
    for step in range(9):
        mask = env.action_masks() if "masked=True" in options else None
        given |= {} if mask is None else {"action_mask": mask[None]}
        for name, part in zip(inputs.split(), parts, strict=False):
            value = obs
            for key in part["keys"]:
                value = value[key]
            given[name] = np.asarray(value)[None]
        (action,), *state = session.run(None, given)
        np.testing.assert_allclose(action, act(obs, mask, first=step == 0), rtol=1e-4, atol=1e-6)
        assert env.action_space.contains(action)
        given |= {memory.name: state[0]} if state else {}
        obs = env.step(action)[0]
        actions.append(action.tobytes())
    assert len(set(actions)) > 1


@pytest.mark.slow
def test_dm_control_is_seen_through_its_camera_and_filmed(tmp_path):
    flags = "--env-id dm_control/cartpole-swingup-v0 --screen-size 24 --max-episode-steps 40 --action-repeat 8"
    done = python(script.__file__, *TINY.argv(tmp_path, f"{flags} --num-workers 1"))
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    folder = only_run(tmp_path)
    assert "uint8 (24, 24, 3) as a 24 x 24 image" in done.stdout
    assert weights(folder)["agent.normalisers.image_0.mean"].shape == (24, 24, 9)
    assert weights(folder)["agent.normalisers.image_0.mean"].std() > 0.05
    filmed = python(script.__file__, "--evaluate", folder, "--capture-video")
    assert json.loads(filmed.stdout)["eval_return"] == approx(score(folder)), filmed.stderr
    with imageio.get_reader(folder / "videos/eval-0.mp4") as reader:
        assert len(list(reader.iter_data())) == 40 // 8
    resumed = python(script.__file__, "--resume", folder, "--total-timesteps", 112)
    assert resumed.returncode == 0, resumed.stderr
    assert "afresh" not in resumed.stdout
    assert "new episodes" not in resumed.stdout
