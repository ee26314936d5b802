"""Every discrete script obeys an env's masks, and PPO can sample in evaluation."""

from collections import deque
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import Recorder, evaluate, read_json
from scripts import DISCRETE, launcher, load, quick_for

from cleanrl import dqn, pqn
from cleanrl_utils import policy
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.errors import UserError

CARDS = "--env-id quiz_envs:Cards-v0"  # it raises an error on a forbidden action
IMAGE = np.ones((5, 5), np.uint8)


@pytest.mark.parametrize("name", DISCRETE)
def test_any_legal_play_takes_every_card(name, tmp_path):
    folder = launcher(name).train(tmp_path, f"{CARDS} --num-envs 2 --num-workers 0")
    result = read_json(folder / "result.json")
    assert (result["train_return"], result["eval_return"]) == (4, 4)
    act = policy.load(folder)
    assert [act(IMAGE, mask=mask) for mask in np.eye(4, dtype=bool)] == [0, 1, 2, 3]
    with pytest.raises(UserError, match="trained with action masks"):
        act(IMAGE)


@pytest.mark.parametrize("name", quick_for("dqn", among=["dqn", "pqn", "ppo_atari_envpool"]))
def test_the_onnx_file_takes_the_mask(name, tmp_path):
    session = onnxruntime.InferenceSession(launcher(name).train(tmp_path, f"{CARDS} --export-onnx") / "policy.onnx")
    inputs = {"observation": np.ones((4, 25), np.float32), "action_mask": np.eye(4, dtype=bool)}
    assert session.run(None, inputs)[0].tolist() == [0, 1, 2, 3]


def test_a_loaded_policy_finds_the_mask_in_the_observation(tmp_path):
    act = policy.load(launcher("dqn").train(tmp_path, "--env-id discrete_envs:Match-v0 --env-kwargs masks=obs"))
    assert [act({"target": [0], "action_mask": mask}) for mask in np.eye(4)] == [-1, 0, 1, 2]


def started(script, flags):
    args = launcher(script.ALGORITHM).args(f"{CARDS} {flags}")
    envs = gym_vector.training_envs(script.make_env, args, takes=script.TAKES)
    obs, info = envs.reset(seed=1)
    return args, envs, obs, info["action_mask"]


def constant_values():
    """Q is 4, 3, 2 and 1, so greedy play takes the cards in order."""
    layer = torch.nn.Linear(25, 4)
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([4.0, 3, 2, 1])
    return layer


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_dqns_target_is_the_best_allowed_value_also_at_a_time_limit(workers):
    args, envs, obs, mask = started(dqn, f"--max-episode-steps 2 --gamma 0.5 --num-envs 2 --num-workers {workers}")
    network, replay = dqn.Policy(25, Discrete(4), args), dqn.ReplayBuffer(25, 4, args)
    network.q = constant_values()
    with closing(envs):
        for _ in range(3):
            obs, mask = dqn.step_envs(envs, obs, mask, network, 0, np.random.default_rng(0), replay, Recorder(envs))
    batch = {name: torch.from_numpy(column[1:6:2]) for name, column in replay.columns.items()}
    assert dqn.td_targets(dqn.Agent(network.q, args), batch, args).tolist() == [2.5, 2, 2.5]


@pytest.mark.parametrize(("limit", "returns"), [(2, [2.5, 2, 2.5, 2, 2.5]), (9, [2.5, 2, 1.5, 1, 2.5])])
def test_pqns_target_is_too(limit, returns):
    flags = f"--max-episode-steps {limit} --gamma 0.5 --q-lambda 0 --num-envs 1 --num-steps 5"
    args, envs, obs, mask = started(pqn, flags)
    agent = pqn.Agent(25, Discrete(4), None, None, args)
    agent.q = constant_values()
    with closing(envs):
        assert pqn.roll_out(envs, obs, mask, agent, 0, deque(), Recorder(envs), args)["returns"].tolist() == returns


def test_dqn_explores_evenly_among_the_allowed():
    mask = np.tile([True, False, False, True], (4000, 1))
    shares = np.bincount(dqn.random_picks(4000, 4, mask, np.random.default_rng(0))) / 4000
    assert shares.tolist() == [pytest.approx(0.5, abs=0.03), 0, 0, pytest.approx(0.5, abs=0.03)]


def test_a_sample_follows_the_masked_softmax():
    torch.manual_seed(0)
    script = load("ppo_atari_envpool")
    logits = script.masked(torch.tensor([1.0, 3, 99]).log().expand(4000, 3), torch.tensor([True, True, False]))
    assert script.pick(logits, sampling=True).float().mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "ppo_atari_envpool"])
def test_a_sampled_evaluation_repeats_and_differs_from_the_likeliest(name, tmp_path):
    folder = launcher(name).train(tmp_path, "--env-id quiz_envs:Board-v0 --env-kwargs masked=True --eval-episodes 8")
    sampled = evaluate(load(name), folder, "--eval-sampling")
    assert sampled == evaluate(load(name), folder, "--eval-sampling")
    assert sampled != evaluate(load(name), folder)
    boards, masks = np.zeros((200, 6, 8, 1), np.uint8), np.tile([True, False, True, True], (200, 1))
    assert set(policy.load(folder, sampling=True)(boards, masks)) == {0, 2, 3}
    assert len(set(policy.load(folder)(boards, masks))) == 1
