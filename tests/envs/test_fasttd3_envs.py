"""Playground's tasks in a torch script."""

import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, explorer, tiny_args, train
from helpers import scalars, transitions
from playground_helpers import tiny

from cleanrl import fasttd3_playground as fasttd3
from cleanrl import sac_playground as sac
from cleanrl_utils.envs import Sizes, mjx, playground_task, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError


def make(flags="", training=True, make_env=fasttd3.make_env):
    args = tiny_args(flags)
    if training:
        return playground_vector.training_envs(make_env, args, Restarts(args.short_envs), CPU)
    return playground_vector.evaluation_envs(make_env, args, CPU)


def rollout(envs, steps, seed=1):
    return transitions(envs, steps, 0.5, seed)


def test_time_limits_keep_the_last_observation_and_every_start_is_new():
    limited = rollout(make(), 16)
    endless = rollout(make("--max-episode-steps 99"), 6)
    assert limited["ended"].all(1).nonzero().flatten().tolist() == [4, 9, 14] and not limited["terminated"].any()
    assert torch.equal(limited["next_obs"][:5], endless["next_obs"][:5])
    assert torch.equal(limited["obs"][1:5], limited["next_obs"][:4])  # later steps have not written over these
    assert len(limited["obs"][::5].flatten(0, 1).unique(dim=0)) == 16
    assert torch.allclose(limited["returns"][9], limited["rewards"][5:10].sum(0))


@pytest.mark.parametrize("backend", ["jax", "mujoco", pytest.param("warp", marks=pytest.mark.slow)])
def test_one_env_restarts_alone_and_a_nan_state_is_replaced(backend):
    own = explorer(f"--max-episode-steps 99 --env-backend {backend}")
    for _ in range(3):  # the second and third times, env 1 has used its spare
        own.step()
        states = own.envs.envs.states
        own.envs.envs = own.envs.envs._replace(
            states=states.replace(data=states.data.replace(qvel=states.data.qvel.at[1].set(np.nan)))
        )
        *outcome, info = own.envs.step(own.choose())
        own.store(*outcome, info)
        assert own.replay.newest("ended").tolist() == info["nonfinite"].tolist() == [False, True, False, False]
        assert not own.replay.newest("terminated").any() and not info["_episode"].any()
        assert (own.obs == own.replay.newest("next_obs")).all(1).tolist() == [True, False, True, True]
    assert (np.asarray(own.envs.envs.states.data.time) == 0).tolist() == [False, True, False, False]
    assert all(column[:6].isfinite().all() for column in own.replay.columns.values())


def test_short_envs_restart_early_and_are_never_scored(tmp_path):
    flags = "--short-envs 0.75 --max-episode-steps 20 --total-timesteps 20"
    ended = [rollout(make(flags, training), 20)["ended"] for training in (True, False)]
    assert [x.sum(0).tolist() for x in ended] == [[1, 10, 10, 10], [1, 1, 1, 1]]
    assert scalars(train(tmp_path, flags), "charts/episodic_length") == [(77, 20)]


def test_runs_and_evaluation_share_no_starts():
    starts = [rollout(make("", training), 1, seed)["obs"][0] for seed in (1, 2) for training in (True, False)]
    assert len(torch.cat(starts).unique(dim=0)) == 16


def test_noise_levels_are_redrawn_only_when_an_episode_ends():
    own = explorer("--std-min 2 --std-max 3")
    scales = torch.stack([(own.step(), own.noise_scales.clone())[1] for _ in range(6)])
    assert (scales[0] == scales[3]).all() and (scales[3] != scales[4]).all() and 2 <= scales.min() < scales.max() <= 3
    assert own.replay.columns["actions"][:6].abs().max() > 1  # stored unclipped


def test_a_robot_keeps_its_last_observation_and_hides_privileged_state_from_the_actor():
    own = explorer("--env-id playground/Go1JoystickFlatTerrain")
    assert (own.envs.metadata["setup"]["backend"], Sizes.of(own.envs)) == ("mujoco", (48, 123, 12))
    own.step(), own.step()
    batch = fasttd3.sample(own.agent, own.replay, own.args)
    assert batch["obs"].shape == (16, 48) and batch["next_critic_obs"].shape == (16, 123)
    assert (own.agent.policy.normaliser.count, own.agent.critic_normaliser.count) == (2 * 4 + 32, 32)
    limited = rollout(own.envs, 11)
    endless = rollout(make("--env-id Go1JoystickFlatTerrain --max-episode-steps 99"), 6)
    assert torch.equal(limited["next_obs"][:5], endless["next_obs"][:5]) and limited["ended"].sum() == 8
    assert len(limited["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 12  # commands are fresh
    assert not limited["obs"][::5, :, 33:45].any() and (limited["obs"][1, :, 33:45] != 0.25).all()  # last actions too


def test_tuned_reward_and_pushes_reach_the_task():
    flags = "--env-id T1JoystickFlatTerrain --num-envs 1"
    for more, expected in {"--use-tuned-reward": (False, -5), "--use-push-randomization": (True, -1)}.items():
        config = fasttd3.make_env(tiny_args(f"{flags} {more}"), True)._config
        assert (config.push_config.enable, config.reward_config.scales.orientation) == expected


def test_an_action_repeat_counts_against_the_time_limit():
    flags = "--env-id PandaRobotiqPushCube --max-episode-steps 8 --num-envs 1"
    repeated, single = (
        rollout(
            playground_vector.training_envs(sac.make_env, tiny(sac).args(f"{flags} {more}"), Restarts(), CPU), steps
        )
        for more, steps in (("", 2), ("--action-repeat 1", 8))
    )
    assert repeated["ended"].flatten().tolist() == [False, True]
    assert torch.equal(repeated["next_obs"], single["next_obs"][3::4])
    assert torch.allclose(repeated["returns"][-1], single["returns"][-1])


class Counting:
    """Observes its step and pays it, and terminates on the second."""

    last = 2

    def __init__(self, env):
        self.env = env

    def step(self, state, action):
        steps = state.data.time + 1
        state = state.tree_replace({"data.time": steps})
        return state.replace(obs=0 * state.obs + steps, reward=steps, done=1.0 * (steps == self.last))

    def __getattr__(self, name):
        return getattr(self.env, name)


def test_under_action_repeat_nothing_counts_after_a_termination(no_physics, monkeypatch):
    def make_env(args, training):
        return playground_task.RecordScore(Counting(sac.make_env(args, training).env))

    envs = playground_vector.training_envs(make_env, tiny(sac).args("--action-repeat 4"), Restarts(), CPU)
    step = rollout(envs, 1)
    assert step["rewards"].tolist() == step["returns"].tolist() == [[1 + 2] * 4]
    assert step["terminated"].all() and (step["next_obs"] == 2).all()
    monkeypatch.setattr(Counting, "last", 3)
    with pytest.raises(UserError, match="last has changed"):
        rollout(envs, 1)


@pytest.mark.slow
def test_go1_with_randomised_models_restarts_its_task_state():
    envs = make("--env-id Go1JoystickFlatTerrain --use_domain_randomization")
    steps = rollout(envs, 10)
    sim, states = envs.program.sim, envs.envs.states
    models, _ = sim.randomise(sim.task.mjx_model, mjx.jax.random.split(envs.envs.models_key, 4))
    assert len(np.unique(models.body_mass.sum(1))) == 4 and steps["next_obs"].isfinite().all()
    assert len(steps["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 8
    assert (steps["next_obs"][4, :, 33:45] == 0.5).all() and not np.any(states.info["last_act"])
    assert np.array_equal(states.obs["state"], sim.observe(envs.envs)[:, :48])
