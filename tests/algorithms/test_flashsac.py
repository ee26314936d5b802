"""FlashSAC: its maths against values worked out by hand, its experience, and whole runs."""

import math

import numpy as np
import pytest
import torch
from helpers import evaluate, read_json, resume, same_weights, scalars, weights
from scripts import launcher

from cleanrl import flashsac_continuous_action as flashsac
from cleanrl import flashsac_playground
from cleanrl_utils.envs import Sizes

TINY, PLAYGROUND = launcher("flashsac_continuous_action"), launcher("flashsac_playground")
CPU = torch.device("cpu")


def close(tensor, expected, **tolerance):
    return tensor.flatten().tolist() == pytest.approx(expected, **tolerance or {"abs": 1e-4})


def random_batch(count=16):
    torch.manual_seed(0)
    obs, next_obs = torch.randn(2, count, 3)
    return {"obs": obs, "next_obs": next_obs + 2, "actions": torch.rand(count, 2)} | {
        "rewards": torch.zeros(count),
        "discounts": torch.zeros(count),
    }


def explored(flags, steps):
    args = TINY.args(flags)
    envs = flashsac.gym_vector.training_envs(flashsac.make_env, args, flashsac.Restarts(), CPU)
    sizes = Sizes.of(envs)
    actor = flashsac.Actor(sizes.obs_size, sizes.action_size, args)
    policy = flashsac.Policy(actor, *flashsac.finite_bounds(envs.single_action_space, 1))
    explorer = flashsac.Explorer(envs, flashsac.ReplayBuffer(sizes, CPU, args), args)
    explorer.start()
    noises = []
    for _ in range(steps):
        explorer.store(*envs.step(explorer.choose(policy, learning=True)))
        noises.append(explorer.noise[:, 0].clone())
    return explorer, torch.stack(noises)


def test_the_defaults_and_the_networks_sizes_are_the_published_ones():
    names = ("total_timesteps", "num_envs", "updates_per_interaction_step", "batch_size", "buffer_size")
    names += ("learning_starts", "gamma", "n_step", "amp")
    args, robots = flashsac.parse_args([]), flashsac_playground.parse_args([])
    assert [getattr(args, x) for x in names] == [10**6, 1, 1, 512, 10**6, 10_000, 0.99, 1, False]
    assert [getattr(robots, x) for x in names] == [50_000_896, 1024, 2, 2048, 10**7, 100_000, 0.97, 1, True]
    agent = flashsac.Agent(Sizes(17, 17, 6), args)
    millions = [sum(x.numel() for x in network.parameters()) / 1e6 for network in (agent.actor, agent.critics)]
    assert millions == pytest.approx([0.27, 2.17], abs=0.005)


def test_the_projection_of_weights():
    network = flashsac.Network(1, 2, 2, 0, 1, TINY.args())
    network.embed.weight.data = torch.tensor([[[3.0, 4], [0, 0]]])
    network.input_norm.gain.data = torch.tensor([[[1.0], [3]]])
    network.input_norm.offset.data = torch.tensor([[[2.0], [-2]]])  # the four squares sum to 18, and must sum to 2
    network.rms_gain.data = torch.tensor([[[1.0], [7]]])
    network.bias.data.fill_(9)
    flashsac.project_weights(network)
    assert close(network.embed.weight, [0.6, 0.8, 0, 0])
    assert close(network.input_norm.gain, [1 / 3, 1]) and close(network.input_norm.offset, [2 / 3, -2 / 3])
    assert close(network.rms_gain, [0.2, 1.4]) and close(network.bias, [9])


def test_batch_norms_two_modes():
    norm, x = flashsac.BatchNorm(1, 1), torch.tensor([[[1.0, 5]]])
    assert close(norm(x, batch_mode=False), [1, 5]) and close(norm.mean, [0])
    assert close(norm(x, batch_mode=True), [-1, 1])
    assert close(norm.mean, [3]) and close(norm.var, [8])
    assert close(norm(x, batch_mode=False), [-2 / 8**0.5, 2 / 8**0.5])


def test_batch_norm_averages_a_hundred_batches_and_then_forgets_also_far_from_zero():
    norm, x = flashsac.BatchNorm(1, 1), torch.tensor([[[200_000.0, 200_000.5]]])
    for shift in [0, 1] * 50:
        norm(x + shift, batch_mode=True)
    assert norm.mean.item() == pytest.approx(200_000.75, abs=1e-4)
    assert norm.var.item() == pytest.approx(0.125)
    norm(x, batch_mode=True)
    assert norm.mean.item() == pytest.approx(200_000.745, abs=1e-4)


def test_each_step_moves_only_its_own_statistics_by_both_halves_of_the_batch():
    agent, batch = flashsac.Agent(Sizes(3, 3, 2), args := TINY.args()), random_batch()
    actor, critics = agent.actor.network.input_norm, agent.critics.network.input_norm
    expected = torch.cat([batch["obs"], batch["next_obs"]]).mean(0).tolist()
    flashsac.update_actor(agent, batch, torch.randn(16, 2), args)
    assert close(actor.mean, expected) and not critics.mean.any()
    flashsac.update_critics(agent, batch, torch.randn(16, 2), args)
    assert close(actor.mean, expected) and close(critics.mean[1, :3], expected)


@torch.no_grad()
def test_the_losses_take_the_lower_critic_and_the_entropy():
    agent = flashsac.Agent(Sizes(3, 3, 2), args := TINY.args("--critic-num-bins 3 --temp-initial-value 0.5"))
    for network in (agent.actor, agent.critics, agent.targets):
        network.network.head.weight.zero_()
    agent.targets.network.bias.copy_(torch.tensor([[0.1, 0.1, 0.8], [0.5, 0.5, 0]]).log()[..., None])
    agent.critics.network.bias.copy_(torch.tensor([[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]]).log()[..., None])
    log_prob = 8 - math.log(2 * math.pi)  # of two actions at their mean, with a log sigma of -4
    batch = random_batch() | {"rewards": torch.full((16,), 0.25 * log_prob), "discounts": torch.full((16,), 0.5)}
    # The reward cancels the entropy term, so the second target's atoms, -5 and 0, move to -2.5 and 0: [0.25, 0.75, 0].
    loss, cost, _ = flashsac.critic_loss(agent, batch, torch.zeros(16, 2))
    assert close(cost[0], [0.5 * log_prob]) and close(loss, [(1.75 + 2) / 2 * math.log(2)])
    loss, entropy, _ = flashsac.actor_loss(agent, batch, torch.zeros(16, 2), args)
    assert close(loss, [0.5 * log_prob + 1.25]) and close(entropy, [-log_prob])
    assert close(flashsac.alpha_loss(agent.log_alpha, torch.tensor(1.0), 2, args), [0.5 * (1 + 2 * 0.478)], abs=1e-3)


def test_the_density_holds_where_tanh_saturates():
    mean = torch.tensor([[math.atanh(0.5)], [30.0]])
    actions, log_probs = flashsac.squash(mean, torch.zeros(2, 1), torch.zeros(2, 1))
    at_the_mean = -0.5 * math.log(2 * math.pi)
    assert close(actions, [0.5, 1]) and close(log_probs, [at_the_mean - math.log(0.75), at_the_mean + 60 - math.log(4)])


def test_values_on_an_atom_or_outside_the_support_keep_their_mass():
    atoms, values = torch.tensor([-5.0, 0, 5]), torch.tensor([[-9.0, 0, 9], [1, 5, -4]])
    projected = flashsac.project_distribution(torch.tensor([[0.2, 0.3, 0.5]] * 2), values, atoms)
    assert close(projected, [0.2, 0.3, 0.5, 0.4, 0.16 + 0.1, 0.04 + 0.3])


def test_the_reward_scale_is_the_spread_or_a_fifth_of_the_largest_return():
    scaler = flashsac.RewardScaler(5)
    scaler.update(torch.tensor([1.0, 3]))
    scaler.update(torch.tensor([5.0, 7]))
    assert close(scaler(torch.ones(1)), [5**-0.5])
    scaler = flashsac.RewardScaler(5)
    scaler.update(torch.tensor([-20.0, -19]))
    scaler.update(torch.tensor([-19.0, -19]))
    assert close(scaler(torch.ones(1)), [0.25])


def test_an_episodes_last_reward_stays_in_its_own_return():
    explorer, _ = explored("--env-id toy_envs:Counter-v0 --gamma 0.5 --max-episode-steps 3", 4)  # it pays 1, 2, 3, 1
    assert close(explorer.scaler.mean, [(1 + 2.5 + 4.25 + 1) / 4]) and close(explorer.scaler.largest, [4.25])


@pytest.mark.parametrize(
    ("task", "rewards", "discounts", "last"),
    [("Counter", [2, 3.5, 3], [0.25, 0.25, 0.5], [2, 3, 3]), ("CounterEnds", [2, 2, 2], [0, 0, 0], [2, 2, 2])],
)
def test_a_window_stops_at_its_episodes_end_with_its_own_discount(task, rewards, discounts, last):
    flags = f"--env-id toy_envs:{task}-v0 --gamma 0.5 --n-step 2 --no-normalize-reward --max-episode-steps 3"
    own, _ = explored(flags, 5)
    batch = flashsac.make_batch(own.replay.columns, torch.arange(3), torch.zeros(3).long(), own.scaler, own.args)
    assert close(batch["rewards"], rewards) and close(batch["discounts"], discounts)
    assert close(batch["next_obs"][:, 1], last)


def test_no_window_reaches_past_the_newest_slot():
    flags = "--env-id toy_envs:Endless-v0 --n-step 3 --buffer-size 5 --batch-size 200 --max-episode-steps 99"
    own, _ = explored(flags, 12)
    batch = flashsac.make_batch(own.replay.columns, *own.replay.draw(own.args), own.scaler, own.args)
    assert set(batch["obs"][:, 1].tolist()) == {7, 8, 9} and (batch["next_obs"][:, 1] == batch["obs"][:, 1] + 3).all()


def test_the_noises_repeat_law():
    lengths = flashsac.hold_lengths(torch.linspace(0, 1, 100_001), TINY.args()).float()
    assert close((lengths == 1).float().mean(), [0.631], abs=1e-3) and close(lengths.mean(), [2.13], abs=5e-3)
    assert lengths.max() == 16


def test_each_env_holds_its_own_noise_until_its_episode_ends():
    torch.manual_seed(0)
    _, noises = explored("--env-id toy_envs:Endless-v0 --num-envs 8 --max-episode-steps 100", 300)
    redrawn = noises[1:] != noises[:-1]
    assert redrawn[99::100].all() and close(redrawn.float().mean(), [1 / 2.13], abs=0.05)
    assert (redrawn[:, 0] != redrawn[:, 1]).float().mean() > 0.3


@pytest.mark.parametrize(("flag", "actor_rate"), [("", 2.25e-4), ("--full-actor-schedule", 1.5e-4)])
def test_a_fraction_of_an_update_adds_up_and_the_actors_schedule_stops_halfway(flag, actor_rate, tmp_path):
    flags = "--learning-starts 1 --updates-per-interaction-step 0.25 --total-timesteps 201 --eval-episodes 0"
    saved = weights(TINY.train(tmp_path, f"{flags} {flag}"))
    assert [saved[f"{name}_adam.steps"] for name in ("critic", "actor", "alpha")] == [50, 25, 25]
    assert [saved[f"{name}_adam.lr"] for name in ("critic", "actor")] == pytest.approx([1.5e-4, actor_rate], rel=0.03)
    np.testing.assert_allclose(np.linalg.norm(saved["critics.network.head.weight"], axis=-1), 1, rtol=1e-5)


def test_the_actor_reads_only_the_first_part_of_a_privileged_observation():
    actor, obs = flashsac_playground.Actor(2, 1, PLAYGROUND.args()), torch.randn(4, 5)
    assert torch.equal(actor(obs)[0], actor(obs[:, :2])[0])


@pytest.mark.parametrize("tiny", [TINY, pytest.param(PLAYGROUND, marks=pytest.mark.slow)], ids=["gym", "playground"])
def test_resuming_is_exact_and_the_saved_policy_plays_the_same(tiny, tmp_path):
    flags = "--learning-starts 16 --num-envs 4 --n-step 3 --no-use-cdq"
    whole = tiny.train(tmp_path / "whole", flags)
    assert same_weights(resume(tiny.script, tiny.stopped(tmp_path / "cut", flags, 9)), whole)
    assert evaluate(tiny.script, whole)["eval_return"] == pytest.approx(scalars(whole, "avg_return")[-1][1])


def test_it_learns_and_exports(tmp_path):
    flags = "--env-id toy_envs:Aim-v0 --num-envs 4 --total-timesteps 1800 --learning-starts 600 --batch-size 64"
    flags += " --gamma 0 --actor-hidden-dim 16 --critic-hidden-dim 32 --learning-rate-peak 1e-2 --checkpoint-interval 0"
    folder = TINY.train(tmp_path, f"{flags} --export-onnx")
    assert read_json(folder / "result.json")["eval_return"] > -1.5 and (folder / "policy.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env-id Pendulum-v1", (128, 0.98, 3, 0)),
        ("--env-id dm_control/humanoid-walk-v0 --total-timesteps 2e6", (256, 0.99, 5, 0.5)),
        ("--env-id dm_control/humanoid-stand-v0 --gamma 0.9", (128, 0.9, 5, 0)),
        ("--env-id HalfCheetah-v4 --total-timesteps 2e6", (256, 0.98, 3, 0.5)),
    ],
)
def test_the_fast_preset_follows_the_budget_and_the_task(flags, expected):
    args = flashsac.parse_args(f"--preset fast {flags}".split())
    assert (args.critic_hidden_dim, args.gamma, args.n_step, args.short_envs) == expected
