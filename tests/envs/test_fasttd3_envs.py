"""Episodes on MJX, Warp and EnvPool."""

import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, started, tiny_args, train
from helpers import scalars

from cleanrl import fasttd3_playground as fasttd3
from cleanrl_utils import playground, pools

ROBOTS = ("Aero", "Aloha", "Apollo", "Barkour", "Berkeley", "G1", "Go1", "H1", "Leap", "Op3", "Panda", "Spot", "T1")


def all_tasks():
    playground.jax_device(None)
    return playground.registry_for("CheetahRun").ALL_ENVS


def rollout(envs, steps, action=0.5):
    envs.start()
    rows = [envs.step(torch.full((envs.count, envs.action_size), action)) for _ in range(steps)]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def test_time_limits_keep_the_last_observation_and_every_start_is_new():
    limited = rollout(fasttd3.Envs(tiny_args(), CPU, training=True), 16)
    endless = rollout(fasttd3.Envs(tiny_args("--max-episode-steps 99"), CPU, training=True), 6)
    assert limited["ended"].all(1).nonzero().flatten().tolist() == [4, 9, 14] and not limited["terminated"].any()
    assert torch.equal(limited["next_obs"][:5], endless["next_obs"][:5])
    assert torch.equal(limited["obs"][1:5], limited["next_obs"][:4])  # later steps have not written over these
    assert len(limited["obs"][::5].flatten(0, 1).unique(dim=0)) == 16
    assert torch.allclose(limited["returns"][9], limited["rewards"][5:10].sum(0))


def test_one_env_restarts_alone_and_a_nan_state_is_replaced():
    learner = started("--max-episode-steps 99")
    sim = learner.envs.sim
    for _ in range(3):  # the second and third times, env 1 has used its spare
        learner.iterate()
        sim.state = sim.state.tree_replace({"data.qvel": sim.state.data.qvel.at[1].set(np.nan)})
        step = learner.iterate()
        assert step["ended"].tolist() == [False, True, False, False] and not step["terminated"].any()
        assert (learner.envs.obs == step["next_obs"]).all(1).tolist() == [True, False, True, True]
    assert (np.asarray(sim.state.data.time) == 0).tolist() == [False, True, False, False]
    assert learner.envs.nonfinite_resets == 3 and learner.read_metrics()["qf_loss"] > 0
    assert all(column[:6].isfinite().all() for column in learner.replay.columns.values())


def test_short_envs_restart_early_and_are_never_scored(tmp_path):
    flags = "--short-envs 0.75 --max-episode-steps 20 --total-timesteps 20"
    ended = [rollout(fasttd3.Envs(tiny_args(flags), CPU, training), 20)["ended"] for training in (True, False)]
    assert [x.sum(0).tolist() for x in ended] == [[1, 10, 10, 10], [1, 1, 1, 1]]
    assert scalars(train(tmp_path, flags), "charts/episodic_length") == [(77, 20)]


def test_runs_and_evaluation_share_no_starts():
    envs = [fasttd3.Envs(tiny_args(f"--seed {seed}"), CPU, training) for seed in (1, 2) for training in (True, False)]
    assert len(torch.cat([rollout(x, 1)["obs"][0] for x in envs]).unique(dim=0)) == 16


def test_noise_levels_are_redrawn_only_when_an_episode_ends():
    learner = started("--std-min 2 --std-max 3")
    scales = torch.stack([(learner.collect(), learner.noise_scales)[1] for _ in range(6)])
    assert (scales[0] == scales[3]).all() and (scales[3] != scales[4]).all() and 2 <= scales.min() < scales.max() <= 3
    assert learner.replay.columns["actions"][:6].abs().max() > 1  # stored unclipped


def test_envpool_keeps_the_last_observation_and_hides_privileged_state_from_the_actor():
    learner = started("--env-id playground/Go1JoystickFlatTerrain --num-updates 2")
    assert (learner.envs.backend, learner.envs.sim.sizes) == ("envpool", (48, 123, 12))
    limited = rollout(learner.envs, 11)
    endless = rollout(started("--env-id Go1JoystickFlatTerrain --max-episode-steps 99").envs, 6)
    assert torch.equal(limited["next_obs"][:5], endless["next_obs"][:5]) and limited["ended"].sum() == 8
    assert len(limited["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 12  # commands are fresh
    assert not limited["obs"][::5, :, 33:45].any() and (limited["obs"][1, :, 33:45] != 0.25).all()  # last actions too
    for _ in range(4):
        learner.iterate()
    batch, agent = learner.sample(), learner.agent
    assert batch["obs"].shape == (16, 48) and batch["next_critic_obs"].shape == (16, 123)
    assert (agent.policy.normaliser.count, agent.critic_normaliser.count) == (4 * 4 + 3 * 32, 3 * 32)


def test_tuned_reward_and_pushes_reach_both_simulators():
    flags = "--env-id T1JoystickFlatTerrain --use_tuned_reward --num-envs 1"
    config = fasttd3.Envs(tiny_args(flags), CPU, training=True).sim.pool.config
    assert (config["orientation_scale"], config["push_enable"]) == (-5, False)
    for variant, expected in {(False, True): (False, -5), (True, False): (True, -1)}.items():
        config = fasttd3.make_task(fasttd3.Variant("T1JoystickFlatTerrain", *variant), "jax", 1)._config
        assert (config.push_config.enable, config.reward_config.scales.orientation) == expected


def test_an_action_repeat_counts_against_the_time_limit():
    envs = fasttd3.Envs(tiny_args("--env-id PandaRobotiqPushCube --max-episode-steps 8 --num-envs 1"), CPU, True)
    repeated = rollout(envs, 2)
    envs.sim.repeat, envs.limits = 1, 8
    single = rollout(envs, 8)
    assert repeated["ended"].flatten().tolist() == [False, True]
    assert torch.equal(repeated["next_obs"], single["next_obs"][3::4])
    assert torch.allclose(repeated["returns"][-1], single["returns"][-1])


def test_envpool_is_used_for_the_robots_only():
    assert len(all_tasks()) == 54
    assert all(bool(pools.task_name(f"playground/{task}")) == task.startswith(ROBOTS) for task in all_tasks())


def test_warps_buffers_grow_with_the_env_count():
    playground.jax_device(None)
    tasks = (fasttd3.make_task(fasttd3.Variant("Go1JoystickRoughTerrain"), "warp", count) for count in (8, 20_000))
    assert [task._config.naconmax for task in tasks] == [8 * 16, 8 * 20_008]


@pytest.mark.slow
def test_go1_on_mjx_with_randomised_models_restarts_its_task_state():
    envs = fasttd3.Envs(tiny_args("--env-id Go1JoystickFlatTerrain --use_domain_randomization"), CPU, training=True)
    steps = rollout(envs, 10)
    assert len(np.unique(envs.sim.models.body_mass.sum(1))) == 4 and steps["next_obs"].isfinite().all()
    assert len(steps["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 8
    assert (steps["next_obs"][4, :, 33:45] == 0.5).all() and not np.any(envs.sim.state.info["last_act"])
    assert np.array_equal(envs.sim.state.obs["state"], envs.obs[:, :48])


@pytest.mark.slow
def test_warp_steps_like_mjx():
    warp, mjx = (rollout(fasttd3.Envs(tiny_args(f"--env-backend {x}"), CPU, True), 12) for x in ("warp", "jax"))
    torch.testing.assert_close(warp, mjx, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "envpool"])
@pytest.mark.parametrize("index", range(54))
def test_every_task_passes_an_episode_end_and_takes_a_finite_update(index, backend):
    task = all_tasks()[index]
    if backend == "envpool" and not task.startswith(ROBOTS):
        pytest.skip("no port")
    learner = started(f"--env-id {task} --env-backend {backend}")
    assert torch.stack([learner.iterate()["ended"] for _ in range(6)]).any(0).all()
    assert np.isfinite(list(learner.read_metrics().values())).all() and learner.envs.nonfinite_resets == 0
    fasttd3.first_jax_sim.cache_clear()
