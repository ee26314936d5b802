"""The discrete scripts' maths, against values worked out by hand."""

import math
from collections import deque
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from helpers import Recorder
from scripts import launcher

from cleanrl import dqn, ppo, ppo_lstm, pqn
from cleanrl import ppo_atari_envpool as atari
from cleanrl_utils import optim
from cleanrl_utils.envs import gym_vector, pixels

BYTES = pixels.Bounds(low=np.float32([0]), span=np.float32([255]))
CLOCK = "--env-id discrete_envs:Clock-v0 --num-envs 2 --num-steps 4 --max-episode-steps 3 --gamma 0.5"
ENDINGS = pytest.mark.parametrize("terminates", [False, True], ids=["time limit", "termination"])


def started(script, flags):
    args = launcher(script.__name__.removeprefix("cleanrl.")).args(flags)
    envs = gym_vector.training_envs(script.make_env, args, takes=script.TAKES)
    return args, envs, envs.reset(seed=1)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_components_are_summed_and_a_forbidden_choice_counts_for_nothing(dtype):
    """The softmaxes are (1/4, 3/4, padding) and (1/2, forbidden, 1/2)."""
    allowed = ppo.Menu(MultiDiscrete([2, 3])).allowed(torch.tensor([[True, True, True, False, True]]))
    logits = torch.tensor([[0, math.log(3), 50, 7, 99, 7]], dtype=dtype, requires_grad=True)
    log_prob, entropy = ppo.log_prob_and_entropy(logits, allowed, torch.tensor([[1, 2]]))
    assert log_prob.item() == pytest.approx(math.log(3 / 8), abs=2e-3)
    assert entropy.item() == pytest.approx(math.log(4) / 4 + 3 / 4 * math.log(4 / 3) + math.log(2), abs=2e-3)
    (gradient,) = torch.autograd.grad(log_prob + 100 * entropy, logits)
    assert gradient.isfinite().all() and gradient[0, [2, 4]].tolist() == [0, 0]


def test_samples_follow_the_masked_softmax():
    args, envs, obs = started(ppo, "--env-id discrete_envs:Clock-v0 --num-steps 2000 --total-timesteps 1e4")
    policy = ppo.Policy(1, Discrete(2), args)
    policy.actor[-1].weight.data.zero_()
    policy.actor[-1].bias.data[1] = math.log(3)
    torch.manual_seed(0)
    with closing(envs):
        rollout = ppo.roll_out(envs, obs, np.ones((len(obs), 2), bool), policy, Recorder(envs), args)
    assert rollout["picks"].float().mean() == pytest.approx(0.75, abs=0.03)


def test_ppos_loss():
    """Ratios 2 and 1/2 with advantages 1 and -1 are clipped to 1.2 and 0.8. The values are 0, against returns 1, 3."""
    args = launcher("ppo").args("--no-norm-adv --no-clip-vloss")
    agent = ppo.Agent(1, ppo.Policy(1, Discrete(2), args).actor, args)
    batch = {"obs": torch.zeros(2, 1), "allowed": torch.ones(2, 1, 2).bool(), "picks": torch.tensor([[0], [1]])}
    batch |= {"log_probs": torch.tensor([0.25, 1]).log(), "advantages": torch.tensor([1.0, -1])}
    loss, metrics = ppo.compute_loss(agent, batch | {"returns": torch.tensor([1.0, 3])}, args)
    assert loss.item() == pytest.approx(-0.2 - 0.01 * math.log(2) + 0.5 * 2.5) and metrics["clipfrac"] == 1


@ENDINGS
def test_ppo_bootstraps_from_the_true_last_observation(terminates):
    """With V(step) = step and no trace, the target is 1 + (step + 1) / 2."""
    args, envs, obs = started(ppo, f"{CLOCK} --no-norm-obs --gae-lambda 0 --env-kwargs terminate_at={3 * terminates}")
    policy = ppo.Policy(1, Discrete(2), args)
    agent = ppo.Agent(1, policy.actor, args)
    agent.critic = torch.nn.Identity()
    with closing(envs):
        rollout = ppo.roll_out(envs, obs, np.ones((2, 2), bool), policy, Recorder(envs), args)
    assert ppo.make_batch(agent, rollout, "cpu", args)["returns"][::2].tolist() == [
        1.5,
        2,
        1 if terminates else 2.5,
        1.5,
    ]


@ENDINGS
def test_the_pixel_script_does_too(terminates):
    args, envs, obs = started(atari, f"{CLOCK} --gae-lambda 0 --env-kwargs image=True terminate_at={3 * terminates}")
    agent = atari.Agent(81, Discrete(2), pixels.layout_of_envs(envs), BYTES, args)
    agent.logits_and_values = lambda obs, bf16=False: (torch.zeros(len(obs), 2), obs[:, 0].float())
    with closing(envs):
        batch = atari.roll_out(envs, obs, np.ones((2, 2), bool), agent, games := deque(), Recorder(envs), args)
    assert batch["returns"][::2].tolist() == [1.5, 2, 1 if terminates else 2.5, 1.5] and list(games) == [3, 3]


@ENDINGS
def test_pqns_returns(terminates):
    """max Q(step) = step, and gamma = lambda = 1/2, so G = 1 + (the next G + step + 1) / 4 within an episode."""
    args, envs, obs = started(pqn, f"{CLOCK} --q-lambda 0.5 --env-kwargs terminate_at={3 * terminates}")
    agent = pqn.Agent(1, Discrete(2), None, None, args)
    agent.q = torch.nn.Linear(1, 2, bias=False)
    agent.q.weight.data = torch.tensor([[1.0], [-1]])
    with closing(envs):
        batch = pqn.roll_out(envs, obs, None, agent, 1.0, deque(), Recorder(envs), args)
    assert batch["returns"][::2].tolist() == ([1.6875, 1.75, 1, 1.5] if terminates else [1.78125, 2.125, 2.5, 1.5])


@ENDINGS
def test_the_memory_is_cleared_by_an_episodes_end_and_not_for_its_bootstrap(terminates):
    args, envs, obs = started(
        ppo_lstm, f"{CLOCK} --gae-lambda 0 --no-norm-obs --no-norm-reward --env-kwargs terminate_at={3 * terminates}"
    )
    policy = ppo_lstm.Policy(1, Discrete(2), args)
    now = obs, np.ones((2, 2), bool), np.zeros((2, policy.state_size), np.float32)
    with closing(envs):
        batch = ppo_lstm.roll_out(envs, now, policy, None, Recorder(envs), args)
    memory, values = torch.zeros(1, policy.state_size), []
    for step in range(4):
        h, memory = policy.agent.step(torch.full((1, 1), float(step)), memory)
        values.append(policy.agent.critic(h).item())
    following = [values[1], values[2], 0 if terminates else values[3], values[1]]
    assert batch["returns"][:4].tolist() == pytest.approx([1 + x / 2 for x in following], abs=1e-6)
    assert batch["begins"].tolist() == [True, False, False, True] * 2 and not batch["memories"][3].any()


@pytest.mark.parametrize("flags", ["", "--env-id discrete_envs:Match-v0 --env-kwargs kind=multi masks=info"])
def test_every_ratio_is_1_before_an_iterations_first_step(flags, tmp_path, monkeypatch):
    learn, largest = ppo_lstm.learn, []

    def checked(agent, optimiser, batch, args):
        h = agent.replay(batch["obs"], batch["memories"], batch["begins"])
        log_probs, _ = ppo_lstm.log_prob_and_entropy(agent.actor(h), batch["allowed"], batch["picks"])
        largest.append((log_probs - batch["log_probs"]).abs().max().item())
        assert batch["begins"].sum() > args.num_envs
        return learn(agent, optimiser, batch, args)

    monkeypatch.setattr(ppo_lstm, "learn", checked)
    launcher("ppo_lstm").train(tmp_path, f"{flags} --num-steps 16 --total-timesteps 192 --learning-rate 0.05")
    assert len(largest) == 6 and max(largest) < 1e-5


def test_gradients_reach_back_to_an_episodes_start_and_no_further():
    agent = ppo_lstm.Agent(1, 2, args := launcher("ppo_lstm").args())
    obs = torch.ones(5, 1, requires_grad=True)
    h = agent.replay(obs, torch.zeros(5, 2 * args.lstm_hidden_size), torch.tensor([1, 1, 0, 0, 1]).bool())
    assert torch.autograd.grad(h[3].sum(), obs)[0].bool().flatten().tolist() == [False, True, True, True, False]


def test_dqns_loss():
    """Q(s) = (s, 2s), and the target network's is (3s, -s). The targets are 1 + 6 / 2, and 1 after a termination."""
    agent = dqn.Agent(torch.nn.Linear(1, 2, bias=False), dqn.Args())
    agent.q.weight.data, agent.target.weight.data = torch.tensor([[[1.0], [2]], [[3], [-1]]])
    batch = {"obs": torch.ones(2, 1), "next_obs": torch.full((2, 1), 2.0), "picks": torch.tensor([1.0, 0])}
    batch |= {"rewards": torch.ones(2), "terminated": torch.tensor([0.0, 1])}
    loss, metrics = dqn.compute_loss(agent, batch, launcher("dqn").args("--gamma 0.5"))
    assert (loss.item(), metrics["q_values"].item()) == (2, 1.5)


def test_dqn_stores_the_true_last_observation_and_no_termination_at_a_time_limit():
    args, envs, obs = started(dqn, "--env-id discrete_envs:Clock-v0 --max-episode-steps 3")
    replay, policy = dqn.ReplayBuffer(1, 2, args), dqn.Policy(1, Discrete(2), args)
    with closing(envs):
        for _ in range(4):
            obs, _ = dqn.step_envs(envs, obs, None, policy, 0.5, np.random.default_rng(0), replay, Recorder(envs))
    assert replay.columns["next_obs"][:4, 0].tolist() == [1, 2, 3, 1] and not replay.columns["terminated"][:4].any()


def test_epsilon_falls_and_then_stays():
    assert [dqn.epsilon_at(x, dqn.Args()) for x in (0, 0.25, 0.5, 1)] == pytest.approx([1, 0.525, 0.05, 0.05])
    assert dqn.epsilon_at(0, dqn.Args(exploration_fraction=0)) == pytest.approx(0.05)


def test_radam_is_torchs():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    optimiser, reference = optim.RAdam([ours], 0.1), torch.optim.RAdam([theirs], 0.1)
    for _ in range(20):
        optimiser.descend(ours.pow(4).sum() / 9)
        reference.zero_grad()
        (theirs.pow(4).sum() / 9).backward()
        reference.step()
        torch.testing.assert_close(ours, theirs)


def test_the_atari_networks_have_the_published_sizes():
    layout = pixels.Layout(4, 84, 84, 1)
    convolutions = 8224 + 32_832 + 36_928
    count = sum(x.numel() for x in atari.Agent(28_224, Discrete(4), layout, BYTES, atari.Args()).parameters())
    assert count == convolutions + 3137 * 512 + 513 * 5
    args = pqn.parse_args(["--env-id", "Pong-v5"])
    norms = [x for x in pqn.Agent(28_224, Discrete(4), layout, BYTES, args).q if isinstance(x, torch.nn.LayerNorm)]
    assert [x.normalized_shape for x in norms] == [(32, 20, 20), (64, 9, 9), (64, 7, 7), (512,)]
    assert (args.num_envs, args.end_e, args.exploration_fraction, args.total_timesteps) == (8, 0.01, 0.1, 10**7)


def test_pixels_keep_their_places():
    frames = torch.arange(2 * 3 * 4 * 3).view(1, 2, 3, 4, 3)
    images = atari.Channels(pixels.Layout(2, 3, 4, 3), BYTES)(frames.flatten(1)) * 255
    torch.testing.assert_close(images, frames.permute(0, 1, 4, 2, 3).flatten(1, 2).float())


@pytest.mark.parametrize("swing, scale", [(60, 60 * math.sqrt(2 / 7)), (2, 8)])
def test_normalised_pixels_lose_their_background_and_share_one_scale(swing, scale):
    channels = atari.Channels(pixels.Layout(1, 2, 2, 1), BYTES)
    obs = torch.tensor([[87, 87, 87, 100 + swing], [87, 87, 87, 100 - swing]], dtype=torch.uint8)
    channels.observe(obs)
    assert channels(obs)[0].flatten().tolist() == pytest.approx([0, 0, 0, swing / scale])
