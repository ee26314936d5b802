"""FastTD3's maths, against values worked out by hand and plain loops."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, tiny_args
from pytest import approx
from torch import nn, tensor

from cleanrl import fasttd3_playground as fasttd3


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.0, [0, 0, 1, 0, 0]),
        (0.5, [0, 0, 0.75, 0.25, 0]),
        (-4.0, [1, 0, 0, 0, 0]),
        (4.0, [0, 0, 0, 0, 1]),
        (99.0, [0, 0, 0, 0, 1]),
        (-99.0, [1, 0, 0, 0, 0]),
    ],
)
def test_projection_on_an_atom_between_atoms_and_beyond_the_ends(value, expected):
    projected = fasttd3.project_distribution(torch.full((1, 5), 0.2), torch.full((1, 5), value), -4, 4)
    assert projected[0].tolist() == approx(expected)


def test_projection_is_the_triangular_formula_and_keeps_the_clipped_mean():
    torch.manual_seed(0)
    probabilities, values, support = (
        torch.randn(2, 50, 11).softmax(-1),
        8 * torch.randn(50, 11),
        torch.linspace(-5, 15, 11),
    )
    projected = fasttd3.project_distribution(probabilities, values, -5, 15)
    shares = (1 - (values.clamp(-5, 15)[..., None] - support).abs() / 2).clamp(min=0)
    torch.testing.assert_close(projected, (probabilities[..., None] * shares).sum(-2))
    torch.testing.assert_close(projected @ support, (probabilities * values.clamp(-5, 15)).sum(-1))


class Fixed(nn.Module):
    """Critics whose distributions are given."""

    def __init__(self, *probabilities):
        super().__init__()
        self.logits = tensor(probabilities).log()[:, None]

    def forward(self, obs, actions):
        self.actions = actions
        return self.logits


def losses(flags):
    """Atoms -1, 0, 1; a reward of 0.5 and a discount of 0.5 move them to 0, 0.5, 1."""
    args = tiny_args(f"--v-min -1 --v-max 1 --policy-noise 0.2 --noise-clip 0.3 {flags}")
    actor = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())  # its actions are (0, 0, 0.9): tanh(1.47222)
    agent = SimpleNamespace(support=tensor([-1.0, 0, 1]), policy=SimpleNamespace(actor=actor))
    agent.targets = Fixed([0.2, 0.2, 0.6], [0.6, 0.2, 0.2])  # projected: (0, 0.3, 0.7) and (0, 0.7, 0.3)
    agent.critics = Fixed([0.25, 0.5, 0.25], [0.1, 0.1, 0.8])  # means 0 and 0.7
    batch = dict.fromkeys(("obs", "next_obs", "critic_obs", "next_critic_obs", "actions"), tensor([[0, 0, 1.47222]]))
    batch |= {"rewards": tensor([0.5]), "discounts": tensor([0.5])}
    loss, means, _ = fasttd3.critic_loss(agent, batch, tensor([[1.0, -9, 1]]), args)
    assert agent.targets.actions[0].tolist() == approx([0.2, -0.3, 1]) and means.item() == approx(0.7)
    return loss.item(), fasttd3.actor_loss(agent, batch, args).item()


def test_the_losses_with_and_without_clipped_double_q():
    second = -0.7 * math.log(0.1) - 0.3 * math.log(0.8)
    assert losses("") == approx((-0.7 * math.log(0.5) - 0.3 * math.log(0.25) + second, 0), abs=1e-6)
    assert losses("--no_use_cdq") == approx((-0.3 * math.log(0.5) - 0.7 * math.log(0.25) + second, -0.35))


def test_the_saturation_penalty_counts_the_output_before_tanh():
    critic, actor = losses("--no_use_cdq --saturation-penalty 0.1")
    assert (critic, actor) == approx((losses("--no_use_cdq")[0], -0.35 + 0.216743), abs=1e-6)  # 0.1 x 1.47222^2


@pytest.mark.parametrize(("n", "written", "bootstrap"), [*itertools.product((1, 3), (4, 7, 17), (True, False))])
def test_every_window_equals_a_plain_loop(n, written, bootstrap):
    args = tiny_args(
        f"--num-steps {n} --gamma 0.5 --total-timesteps 99 --num-envs 3 --disable-bootstrap {not bootstrap}"
    )
    replay = fasttd3.ReplayBuffer(fasttd3.Sizes(1, 1, 1), CPU, args)
    replay.columns["rewards"].fill_(math.nan)  # what a slot held before it was written must not matter
    rng = np.random.default_rng(written)
    rewards, ended = rng.normal(size=(written, 3)), rng.random((written, 3)) < 0.3
    terminated = ended & (rng.random((written, 3)) < 0.5)
    ended[-1], terminated[-1] = [False, True, True], [False, False, True]
    for t in range(written):
        flags = {"ended": tensor(ended[t]), "terminated": tensor(terminated[t])}
        replay.add(obs=t, actions=-t, next_obs=t + 0.5, rewards=tensor(rewards[t]), **flags)
    uniform = torch.linspace(0, 1 - 2**-24, 70)[:, None].expand(70, 3)
    batch = fasttd3.sample_windows(replay.columns, tensor(written), uniform, tensor(written >= 7), args)
    starts = batch["obs"].flatten().long().tolist()
    assert set(starts) == set(range(written - 7, written) if written >= 7 else range(written - n + 1))
    for row, start in enumerate(starts):
        env, last = row % 3, start
        while last < min(start + n, written) - 1 and not ended[last, env]:
            last += 1
        discount = 0 if (terminated if bootstrap else ended)[last, env] else 0.5 ** (last - start + 1)
        total = sum(0.5 ** (t - start) * rewards[t, env] for t in range(start, last + 1))
        got = [batch[name][row].item() for name in ("actions", "next_obs", "rewards", "discounts")]
        assert got == approx([-start, last + 0.5, total, discount], abs=1e-6)
    assert replay.bytes == sum(column.nbytes for column in replay.columns.values())


def test_running_moments_match_numpy_also_past_two_to_the_31():
    rows = np.random.default_rng(0).normal(1000, 3, (500, 2)).astype(np.float32)
    normaliser = fasttd3.Normaliser(2)
    for part in np.split(rows, [1, 4, 300]):
        normaliser.update(tensor(part))
    assert normaliser.mean.numpy() == approx(rows.mean(0, float), rel=1e-12)
    assert normaliser.var.numpy() == approx(rows.var(0, float), rel=1e-9)
    assert normaliser(tensor(rows)).numpy() == approx((rows - rows.mean(0, float)) / (rows.std(0) + 0.01), abs=1e-4)
    big = fasttd3.Normaliser(1)
    big.count.fill_(2**33)
    big.update(tensor([[2.0**16]]))
    assert (big.count.item(), big.var.item()) == (2**33 + 1, approx(1.5))


def test_rewards_are_scaled_by_the_spread_or_by_the_largest_return():
    for limit, divisor in ((10, 3), (1, 5)):
        scaler = fasttd3.RewardScaler(limit)
        scaler.update(tensor([-5.0, 1]))
        scaler.update(tensor([1.0, -5]))
        assert scaler(tensor([30.0])).item() == approx(30 / divisor)


@pytest.mark.parametrize("max_norm", [0, 0.1])
def test_adamw_equals_torchs(max_norm):
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    adam, reference = (
        fasttd3.optim.AdamW(ours.parameters(), 0.1),
        torch.optim.AdamW(theirs.parameters(), lr=0.01, weight_decay=0.1),
    )
    adam.lr.fill_(0.01)
    for step, x in enumerate(torch.randn(20, 5, 3)):
        if step == 10:  # an overflow under loss scaling changes nothing but the scale
            scale = adam.loss_scale.item()
            adam.scaled = True
            adam.descend(ours(x).sum() * 1e38, max_norm)
            assert adam.loss_scale == scale / 2
        adam.scaled = step % 2 == 1
        norm = adam.descend(ours(x).square().mean(), max_norm)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or math.inf))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_cosine_schedule():
    assert [fasttd3.cosine(5, 1, x) for x in (0, 1 / 3, 0.5, 1)] == approx([5, 4, 3, 1])


def test_simba_follows_its_formulas():
    network, x = fasttd3.SimbaNetwork(3, 8, 2, blocks=1), torch.randn(3)
    embed, _, widen, _, narrow, _, head, _, out, bias = network.parameters()
    k = math.sqrt(2 / 8)

    def unit(x):
        return x / (x.norm() + 1e-8)

    h = unit(k**2 * embed @ unit(torch.cat([x, tensor([3.0])])))
    m = unit(narrow @ (((k / 2) ** 2 * widen @ h).relu() + 1e-8))
    torch.testing.assert_close(network(x), out @ head @ unit(h + 0.5**2 * (m - h)) + bias)
    torch.testing.assert_close(widen.T @ widen, torch.eye(8))
