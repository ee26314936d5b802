"""The maths and presets of Playground's PPO and SAC, against values worked out by hand."""

import math
from functools import partial

import jax
import numpy as np
import pytest
import torch
from playground_helpers import tiny

from cleanrl import ppo_playground as ppo
from cleanrl import ppo_playground_jax as ppo_jax
from cleanrl import ppo_playground_slm_lab as slm_lab
from cleanrl import sac_playground as sac
from cleanrl_utils import playground

SIZES = ppo.Sizes(obs_size=2, critic_obs_size=3, action_size=2)  # the last observation is privileged
both = pytest.mark.parametrize(
    ("script", "array"), [(ppo, torch.tensor), (ppo_jax, jax.numpy.array)], ids=["torch", "jax"]
)


@both
def test_targets_and_advantages(script, array):
    """Deltas are 1, 0 and 3 with an end after the second step, or else 1, 1.5 and 3; gamma and lambda are a half."""
    rewards, values = array([[1.0, 1], [2, 2], [4, 4]]), array([[1.0, 1], [2, 2], [3, 3], [4, 4]])
    ended = array([[False, False], [True, False], [False, False]])
    targets, advantages = script.compute_targets(rewards, values, ended, 0.5, 0.5)
    assert targets.T.tolist() == [[2, 2, 6], [2.5625, 4.25, 6]]
    assert advantages.T.tolist() == [[1, 0, 3], [2.125, 3, 3]]


def test_the_entropy_of_a_tanh_normal():
    expected = math.log(2) + 0.5 * math.log(2 * math.pi * math.e) + math.log(1 - math.tanh(1.5) ** 2)
    inputs = [0.5], [2.0], [0.5]
    assert ppo_jax.tanh_entropy(*map(jax.numpy.array, inputs)) == pytest.approx(expected, abs=1e-6)
    assert ppo.tanh_entropy(*map(torch.tensor, inputs)) == pytest.approx(expected, abs=1e-6)


def as_flax(network):
    layers = {f"Dense_{i}": {"kernel": x.weight.T, "bias": x.bias} for i, x in enumerate(network[::2])}
    return {"params": jax.tree.map(lambda x: x.detach().numpy().copy(), layers)}


def twins(flags):
    """A torch agent, and a JAX agent with its weights."""
    torch.manual_seed(0)
    agent, args = ppo.Agent(SIZES, tiny(ppo).args(flags)), tiny(ppo_jax).args(flags)
    params = {"actor": as_flax(agent.policy.actor), "critic": as_flax(agent.critic)}
    return agent, ppo_jax.initial_agent(jax.random.PRNGKey(0), SIZES, args)._replace(params=params)


def random_rollout():
    rng = np.random.default_rng(0)
    rollout = {name: rng.normal(size=(6, 4, 3)).astype("f") for name in ("obs", "next_obs")}
    rollout |= {"samples": rng.normal(size=(6, 4, 2)).astype("f"), "rewards": rng.normal(size=(6, 4)).astype("f")}
    rollout |= {"log_probs": rng.normal(-3, 0.5, (6, 4)).astype("f"), "ended": rng.random((6, 4)) < 0.4}
    return rollout | {"terminated": rollout["ended"] & (rng.random((6, 4)) < 0.5)}


def test_a_time_limit_bootstraps_from_the_last_observation_and_termination_does_not():
    flags, rollout = "--no-normalize-observations --discounting 0.5 --reward-scaling 3", random_rollout()
    (agent, agent_jax), tensors = twins(flags), jax.tree.map(torch.tensor, rollout)
    last_values = agent.critic(tensors["next_obs"]).detach().numpy()[..., 0]
    for batch in (
        ppo.make_batch(agent, tensors, tiny(ppo).args(flags)),
        ppo_jax.make_batch(agent_jax, rollout, tiny(ppo_jax).args(flags)),
    ):
        for step, env in np.ndindex(6, 4):
            place = step % 3, step // 3 * 4 + env
            future = last_values[step, env] if rollout["ended"][step, env] > rollout["terminated"][step, env] else 0
            assert float(batch["rewards"][place]) == pytest.approx(
                3 * rollout["rewards"][step, env] + future / 2, abs=1e-5
            )
            assert np.array_equal(batch["obs"][place], rollout["obs"][step, env])
        assert np.array_equal(batch["obs"][3], rollout["next_obs"][2::3].reshape(8, 3))


def test_brax_loss_by_hand():
    """With zero weights, V = 0 and sigma = ln 2 + 0.001. The ratios are 2 and 1, the advantages +1 and -1."""
    agent, _ = twins("")
    for parameter in agent.parameters():
        parameter.data.zero_()
    log_std = math.log(math.log(2) + 0.001)
    log_prob = -2 * log_std - math.log(2 * math.pi)
    batch = {"obs": torch.zeros(2, 2, 3), "samples": torch.zeros(1, 2, 2), "ended": torch.zeros(1, 2).bool()}
    batch |= {"rewards": torch.tensor([[3.0, 1]]), "log_probs": torch.tensor([[log_prob - math.log(2), log_prob]])}
    losses = ppo.gradient_step(agent, batch, torch.zeros(1, 2, 2), tiny(ppo).args()).values()
    expected = [-(1.3 - 1) / 2, 0.25 * (9 + 1) / 2, -0.01 * (2 * log_std + math.log(2 * math.pi * math.e))]
    assert [x.item() for x in losses] == pytest.approx(expected, rel=1e-5)


def test_the_two_ppo_scripts_take_the_same_steps():
    flags, rollout = "--no-normalize-observations --max-grad-norm 0.5", random_rollout()
    (agent, agent_jax), args, args_jax = twins(flags), tiny(ppo).args(flags), tiny(ppo_jax).args(flags)
    batch = ppo.make_batch(agent, jax.tree.map(torch.tensor, rollout), args)
    arrays, (params, _, adam) = jax.tree.map(np.asarray, batch), agent_jax
    gradient = jax.jit(
        jax.grad(partial(ppo_jax.compute_loss, sim=SIZES, args=args_jax, average=lambda x: x), has_aux=True)
    )
    for noise in torch.randn(10, 3, 8, 2):
        grads, metrics = gradient(params, arrays, noise.numpy())
        changes, adam = ppo_jax.optimiser(args_jax).update(grads, adam)
        params = jax.tree.map(lambda old, change: old + 1e-3 * change, params, changes)
        for name, loss in ppo.gradient_step(agent, batch, noise, args).items():
            np.testing.assert_allclose(loss, metrics[name], rtol=1e-4, atol=1e-6)
    ours = {"actor": as_flax(agent.policy.actor), "critic": as_flax(agent.critic)}
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-6), ours, params)


def test_slm_labs_recipe_has_plain_gae_and_a_scaled_value_loss():
    args = tiny(slm_lab).args("--preset vnorm --discounting 0.5 --gae-lambda 0.5")
    agent = slm_lab.Agent(SIZES, args)
    for parameter in agent.parameters():
        parameter.data.zero_()
    rollout = {name: torch.tensor(x[:2, :1]) for name, x in random_rollout().items()}
    rollout |= {"rewards": torch.tensor([[2.0], [8]]), "ended": torch.zeros(2, 1).bool()}
    batch = slm_lab.make_batch(agent, rollout, args)
    assert batch["advantages"].tolist() == batch["targets"].tolist() == [4, 8]  # whose deviation is 2
    _, value_loss, entropy_loss = slm_lab.gradient_step(agent, batch, args).values()
    assert (value_loss.item(), entropy_loss.item()) == pytest.approx((0.5 * (4 + 16) / 2, -0.028379), rel=1e-4)


def test_only_the_critics_see_privileged_observations():
    obs, (agent, agent_jax) = torch.tensor([[1.0, 2, 3], [1, 2, 99]]), twins("")
    soft = sac.Agent(SIZES, tiny(sac).args())
    outputs = [*agent.policy.distribution(obs), *soft.policy.sample(obs, torch.ones(2, 2))]
    outputs += ppo_jax.distribution(agent_jax.params["actor"], obs.numpy(), SIZES, tiny(ppo_jax).args())
    assert all((x[0] == x[1]).all() for x in outputs)
    assert agent.critic(obs).diff(dim=0).all() and soft.critics(obs, torch.ones(2, 2)).diff().all()


def test_running_moments_match_numpy_also_past_two_billion_samples():
    batches = [np.random.default_rng(n).normal(n, 3, (n, 2)).astype("f") for n in (1, 7, 300)]
    normaliser, moments = ppo.Normaliser(2), ppo_jax.Moments(np.zeros(2), np.ones(2), jax.numpy.zeros(()))
    for rows in batches:
        normaliser.update(torch.tensor(rows))
        moments = ppo_jax.merge_moments(moments, rows)
    joined = np.concatenate(batches).astype(float)
    np.testing.assert_allclose([normaliser.mean, normaliser.var], [joined.mean(0), joined.var(0)], rtol=1e-12)
    np.testing.assert_allclose(moments[:2], [joined.mean(0), joined.var(0)], rtol=1e-5)
    late = ppo_jax.Moments(np.zeros(1), np.ones(1), jax.numpy.array(2.0**32))
    late = ppo_jax.merge_moments(late, np.full((2**20, 1), 4097, "f"))
    assert (late.mean[0], late.var[0], late.samples) == pytest.approx((1, 4096 + 4096 / 4097, 2**32 + 2**20))


def test_sac_by_hand():
    """Each critic is a constant, 3 and 5. The actor's mean is 0 and log sigma is -1.5, and the noise is 1."""
    args = tiny(sac).args("--gamma 0.5 --tau 0.25 --q-lr 0.01")
    agent = sac.Agent(SIZES, args)
    for parameter in agent.parameters():
        parameter.data.zero_()
    for critics in (agent.critics, agent.targets):
        for network, value in zip(critics.networks, (3, 5), strict=True):
            network[-1].bias.data.fill_(value)
    log_prob = 2 * (-0.5 + 1.5 - 0.5 * math.log(2 * math.pi) - math.log(1 - math.tanh(math.exp(-1.5)) ** 2 + 1e-6))
    obs, noise, target = torch.zeros(2, 3), torch.ones(2, 2), 1 + 0.5 * (3 - log_prob)
    batch = {
        "obs": obs,
        "next_obs": obs,
        "actions": noise,
        "rewards": torch.ones(2),
        "terminated": torch.tensor([0.0, 1]),
    }
    assert sac.actor_loss(agent, obs, noise, args).item() == pytest.approx(log_prob - 3)
    assert sac.alpha_loss(agent, obs, noise).item() == pytest.approx(2 - log_prob)
    errors = [((q - target) ** 2 + (q - 1) ** 2) / 2 for q in (3, 5)]
    assert [x.item() for x in sac.update_critics(agent, batch, noise, True, args).values()] == pytest.approx(
        [*errors, 3, 5, sum(errors) / 2]
    )
    assert agent.targets.networks[0][-1].bias.item() == pytest.approx(3 - 0.25 * 0.01)
    assert sac.update_actor(agent, obs, torch.ones(2, 2, 2), args)["losses/alpha"].item() == pytest.approx(
        math.exp(-0.01)
    )
    assert agent.alpha(tiny(sac).args("--no-autotune")).item() == pytest.approx(0.2)


def test_short_and_staggered_limits():
    assert np.array(ppo.Restarts(0.5, True, 4).limits(4, 10)).tolist() == [[5, 10, 2, 4], [10, 10, 4, 4]]
    assert (np.array(ppo.Restarts().limits(4, 10)) == 10).all()


def test_every_tasks_preset_is_playgrounds_own():
    playground.jax_device(None)
    from mujoco_playground import registry
    from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

    suites = {"dm_control_suite": dm_control_suite_params, "locomotion": locomotion_params}
    tasks = {
        x: params
        for suite, params in (suites | {"manipulation": manipulation_params}).items()
        for x in getattr(registry, suite).ALL_ENVS
        if x in registry.ALL_ENVS  # other tests register their own
    }
    assert len(tasks) == 54
    for task, params in tasks.items():
        theirs, args = params.brax_ppo_config(task), ppo_jax.parse_args(["--env_name", task])
        args.check()
        if task == "PendulumSwingup":  # Playground misspells this override, so that it never applies
            theirs.action_repeat, theirs.num_updates_per_batch = 4, 4
        nets = {"policy_hidden_layer_sizes": [32] * 4, "value_hidden_layer_sizes": [256] * 5}
        nets |= theirs.get("network_factory", {})
        expected = {"max_grad_norm": None, "clipping_epsilon": 0.3, "num_eval_envs": 128} | dict(theirs)
        expected |= {name: list(x) for name, x in nets.items() if name.endswith("sizes")}
        expected |= {"privileged_critic": nets.get("value_obs_key") == "privileged_state"}
        expected |= {"total_timesteps": theirs.num_timesteps // expected.pop("action_repeat")}
        shared = expected.keys() & vars(args).keys()
        assert {name: getattr(args, name) for name in shared} == {name: expected[name] for name in shared}, task
        segments = max(theirs.num_evals - 1, 1) * theirs.get("num_resets_per_eval", 10)
        between = math.ceil(args.total_timesteps / segments / args.per_iteration) * args.per_iteration // args.num_envs
        short = between * theirs.action_repeat < theirs.episode_length
        assert (args.short_length if args.short_envs else None) == (between if short else None), task


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (slm_lab, "--env-id Go1Handstand --preset loco_precise", {"privileged_critic": False, "per_iteration": 40_960}),
        (ppo, "--env-id playground/FingerSpin --preset fast", {"discounting": 0.95, "stagger": True}),
        (ppo_jax, "--env-id Go1Getup --preset fast", {"privileged_critic": True, "action_repeat": None}),
        (ppo_jax, "--num_timesteps 2e6 --impl warp", {"total_timesteps": 2_000_000, "env_backend": "warp"}),
        (ppo_jax, "--domain_randomization", {"use_domain_randomization": True}),
        (ppo, "--env-id ReacherHard --preset fast", {"short_envs": 0.75, "short_length": 50}),
        (ppo_jax, "--env-id PendulumSwingup --preset fast", {"short_envs": 0.75, "entropy_cost": 0.01}),
        (ppo_jax, "--env-id FingerSpin --preset fast", {"per_iteration": 4096, "entropy_cost": 0.02}),
        (ppo, "--env-id FingerTurnHard --preset fast", {"action_repeat": 4, "short_length": 25, "num_envs": 128}),
        (ppo, "--env-id WalkerWalk --preset fast", {"num_envs": 128, "num_updates_per_batch": 8}),
        (ppo_jax, "--env-id CartpoleSwingup --preset fast", {"short_envs": 0}),  # it pays late
        (ppo_jax, "--env-id BallInCup --preset fast", {"short_envs": 0.75, "action_repeat": 4, "discounting": 0.95}),
        (sac, "--env-id ReacherEasy --preset fast", {"short_envs": 0.75, "short_length": 25, "action_repeat": 4}),
        (sac, "--env-id CheetahRun --preset fast", {"action_repeat": 2, "total_timesteps": 600_000}),
        (sac, "--env-id ReacherEasy --preset DR256", {"short_envs": 0, "action_repeat": None}),
        (sac, "", sac.PRESETS["DR128"]),
        (sac, "--preset DR512", {"num_updates": 8, "per_iteration": 512 * 32, "batch_size": 8192}),
    ],
)
def test_presets_and_published_spellings(script, flags, expected):
    args = script.parse_args(flags.split())
    assert {name: getattr(args, name) for name in expected} == expected


def test_all_of_slm_labs_presets_are_possible():
    for preset in slm_lab.SPECS:
        slm_lab.parse_args(["--preset", preset]).check()
    assert len(slm_lab.SPECS) == 12
