"""The formulas of PPO and RPO, against values worked out by hand or an independent implementation."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
import toy_envs
from helpers import tiny_args
from pytest import approx

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import compiling, optim


def column(*values):
    return np.array(values)[:, None]


def test_correlated_noise_keeps_its_variance_and_forgets_geometrically(script):
    torch.manual_seed(0)
    noise = script.exploration_noise(20_000, 2, script.Args(num_steps=3, noise_correlation=0.8))
    expected = [[1, 0.8, 0.64], [0.8, 1, 0.8], [0.64, 0.8, 1]]
    assert noise.flatten(1).cov().numpy() == approx(np.array(expected), abs=0.03)


@pytest.mark.parametrize(
    ("terminated", "ended", "expected"),
    [
        # gamma = lambda = 0.5. With every bootstrap the deltas are 1 + 10 - 10, 2 + 20 - 20 and 4 + 4 - 30.
        (False, False, [1 + 0.25 * (2 - 5.5), 2 - 5.5, -22]),
        (False, True, [1 + 0.25 * 2, 2, -22]),  # a time limit keeps the bootstrap and cuts the trace
        (True, True, [1 + 0.25 * -18, -18, -22]),  # termination drops both
    ],
)
def test_gae(script, terminated, ended, expected):
    rollout = {
        "rewards": column(1.0, 2, 4),
        "terminated": column(False, terminated, False),
        "ended": column(False, ended, False),
    }
    args = script.Args(gamma=0.5, gae_lambda=0.5)
    advantages = script.compute_gae(rollout, column(10.0, 20, 30), column(20.0, 40, 8), args)
    assert advantages[:, 0] == approx(expected)


def test_moments_match_numpy_on_uneven_batches(script):
    rng = np.random.default_rng(0)
    batches = [rng.normal(1e6, 0.1, (size, 3)) for size in (1, 7, 1, 300, 2)]
    moments = np.zeros(3), np.ones(3), 0
    for batch in batches:
        moments = script.merge_moments(*moments, batch)
    assert moments[0] == approx(np.concatenate(batches).mean(0), rel=1e-14)
    assert moments[1] == approx(np.concatenate(batches).var(0), rel=1e-7)


def test_the_policy_keeps_counting_past_2_to_the_31(script):
    args = tiny_args(script, "--env-id toy_envs:Counter-v0")
    policy = script.Policy(1, toy_envs.Counter.action_space, args)
    policy.count.fill_(2**32 - 1)
    policy.observe(torch.tensor([[2.0**32]], dtype=torch.float64))
    assert (policy.count.item(), policy.mean.item()) == (2**32, 1)
    assert policy.var.item() == approx((2**32 - 1 + 2**64) / 2**32 - 1, rel=1e-14)  # E[x^2] - mean^2


def test_reward_scaling_restarts_its_return_after_the_last_reward(script):
    state = {"returns": np.zeros(1), "moments": (0.0, 1.0, 1)}
    scaled = script.scale_rewards(column(2.0, 3, 6), column(False, True, False), state, gamma=0.5)
    # The returns are 2, 0.5 * 2 + 3 = 4 and then, in a new episode, 6; the prior is one sample of 0 with variance 1.
    variances = [(1 + 2) / 2, (1 + 8) / 3, (1 + 20) / 4]
    assert scaled[:, 0] == approx(np.array([2, 3, 6]) / np.sqrt(variances))
    quiet = {"returns": np.zeros(1), "moments": (0.0, 1e-6, 1e12)}
    assert script.scale_rewards(column(-1.0), column(False), quiet, gamma=0.5).item() == -10


def test_log_prob_matches_torch(script):
    actions, mean, log_std = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = torch.distributions.Normal(mean, log_std.exp()).log_prob(actions).sum(-1)
    torch.testing.assert_close(script.gaussian_log_prob(actions, mean, log_std), expected)


def two_samples(script, args):
    """An agent that says N(0, 1) and a value of 0, and two samples whose ratios are 2 and 1/2."""
    at_mean = -0.5 * math.log(2 * math.pi)
    batch = {
        "obs": [[0.0], [0.0]],
        "actions": [[0.0], [0.0]],
        "mean_noise": [[0.0], [0.0]],
        "log_probs": [at_mean - math.log(2), at_mean + math.log(2)],
        "advantages": [3.0, 1.0],
        "values": [-1.0, 1.0],
        "returns": [1.0, 2.0],
    }
    return script.Agent(1, 1, args), {name: torch.tensor(value) for name, value in batch.items()}


@pytest.mark.parametrize(
    ("flags", "policy_loss", "value_loss"),
    [
        ("--no-norm-adv --no-clip-vloss", -(1.2 * 3 + 0.5 * 1) / 2, (1 + 4) / 4),
        # The advantages become +-1/sqrt(2). The clipped values are -0.8 and 0.8, and the larger error counts.
        ("", -(1.2 - 0.8) / math.sqrt(2) / 2, (1.8**2 + 4) / 4),
    ],
)
def test_loss(script, flags, policy_loss, value_loss):
    args = tiny_args(script, f"{flags} --ent-coef 0.1")
    loss, metrics = script.compute_loss(*two_samples(script, args), args)
    entropy = 1.4189385
    assert loss.item() == approx(policy_loss - 0.1 * entropy + 0.5 * value_loss, abs=1e-6)
    expected = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    expected |= {"old_approx_kl": 0, "approx_kl": 0.25, "clipfrac": 1}
    assert {name: x.item() for name, x in metrics.items()} == approx(expected, abs=1e-6)


def test_rpo_shifts_the_mean_and_leaves_the_entropy():
    args = tiny_args(rpo)
    agent, batch = two_samples(rpo, args)
    batch["mean_noise"] = torch.tensor([[0.4], [-0.2]])
    metrics = {name: x.item() for name, x in rpo.compute_loss(agent, batch, args)[1].items()}
    assert metrics["old_approx_kl"] == approx((0.4**2 / 2 + 0.2**2 / 2) / 2, abs=1e-6)
    assert metrics["entropy"] == approx(1.4189385)


def random_batch(size):
    torch.manual_seed(0)
    batch = {"obs": torch.randn(size, 3), "actions": torch.randn(size, 2), "mean_noise": torch.rand(size, 2) - 0.5}
    batch |= {name: torch.randn(size) for name in ("values", "advantages", "returns")}
    return {**batch, "log_probs": -0.5 * batch["actions"].square().sum(-1) - math.log(2 * math.pi)}


def spy_on_update(script, args, kl=0.0):
    calls = []

    def step(agent, optimiser, batch, rows, args):
        calls.append((rows, batch["mean_noise"][rows]))
        return {"approx_kl": torch.tensor(kl), "clipfrac": torch.tensor(float(len(calls)))}

    batch = random_batch(args.batch_size)
    with mock.patch.object(script, "gradient_step", step):
        return calls, script.learn(script.Agent(3, 2, args), None, batch, args), batch


def test_rpo_noise_is_uniform_and_fresh_for_each_sample_dimension_and_epoch():
    calls, _, _ = spy_on_update(rpo, tiny_args(rpo, "--num-steps 90 --rpo-alpha 0.3"))
    noise = torch.cat([noise for _, noise in calls])
    assert len(noise.unique()) == 2 * 90 * 2
    assert -0.3 <= noise.min() < -0.28 and 0.28 < noise.max() <= 0.3


def test_each_epoch_sees_every_sample_once_and_keeps_the_remainder(script):
    calls, metrics, batch = spy_on_update(script, tiny_args(script, "--num-steps 7 --num-minibatches 2"))
    assert [len(rows) for rows, _ in calls] == [3, 3, 1] * 2
    first, second = torch.cat([rows for rows, _ in calls]).view(2, 7).tolist()
    assert sorted(first) == sorted(second) == list(range(7)) and first != second
    assert metrics["losses/clipfrac"] == 3.5  # the mean of all six minibatches
    assert metrics["losses/explained_variance"] == approx(1 - batch["advantages"].var() / batch["returns"].var())


@pytest.mark.parametrize(("kl", "steps"), [(0.01, 4), (0.03, 2)])
def test_target_kl_stops_after_a_whole_epoch(script, kl, steps):
    assert len(spy_on_update(script, tiny_args(script, "--target-kl 0.02"), kl)[0]) == steps


def learner(script, agent):
    agent = copy.deepcopy(agent)
    return agent, optim.Adam(agent.parameters(), 1e-3, epsilon=1e-5)


@pytest.mark.parametrize("max_grad_norm", [0.05, 100])
def test_a_step_is_torch_adam_after_torch_clipping(script, max_grad_norm):
    args, batch = tiny_args(script, f"--max-grad-norm {max_grad_norm}"), random_batch(16)
    reference = script.Agent(3, 2, args)
    agent, optimiser = learner(script, reference)
    adam = torch.optim.Adam(reference.parameters(), 1e-3, eps=1e-5)
    for _ in range(20):
        script.gradient_step(agent, optimiser, batch, torch.arange(16), args)
        adam.zero_grad()
        script.compute_loss(reference, batch, args)[0].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm)
        adam.step()
    torch.testing.assert_close(agent.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_cuda)]
)
def test_compiled_steps_are_one_graph_and_agree_with_eager(device):
    args = tiny_args(rpo)
    batch = {name: x.to(device) for name, x in random_batch(160).items()}
    start = rpo.Agent(3, 2, args).to(device)
    eager, compiled = learner(rpo, start), learner(rpo, start)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with compiling.switched_on("reduce-overhead" if device == "cuda" else None):
        for i, rows in enumerate(torch.arange(160, device=device).split(8)):
            for _, optimiser in (eager, compiled):
                optimiser.lr.fill_(1e-3 * (1 - i / 20))
            expected = rpo.gradient_step.__wrapped__(*eager, batch, rows, args)
            torch.testing.assert_close(rpo.gradient_step(*compiled, batch, rows, args), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(compiled[0].state_dict(), eager[0].state_dict(), atol=1e-5, rtol=1e-4)
    assert (compiled[0].log_std - start.log_std).abs().min() > 1e-4
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["graph_break"]
