"""Playground's tasks in a torch script: on MJX, Warp and EnvPool."""

import csv

import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, explorer, tiny_args, train
from helpers import ROOT, scalars, transitions
from playground_helpers import tiny

from cleanrl import fasttd3_playground as fasttd3
from cleanrl import sac_playground as sac
from cleanrl_utils import playground
from cleanrl_utils.envs import Sizes, mjx, playground_task, playground_vector
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError

ROBOTS = ("Aero", "Aloha", "Apollo", "Barkour", "Berkeley", "G1", "Go1", "H1", "Leap", "Op3", "Panda", "Spot", "T1")
TASK_ROWS = list(csv.DictReader((ROOT / "benchmark/playground_tasks.csv").read_text().splitlines()))


def all_tasks():
    playground.jax_device(None)
    return playground.registry_for("CheetahRun").ALL_ENVS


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


def test_one_env_restarts_alone_and_a_nan_state_is_replaced():
    own = explorer("--max-episode-steps 99")
    for _ in range(3):  # the second and third times, env 1 has used its spare
        own.step()
        states = own.envs.envs.states
        own.envs.envs = own.envs.envs._replace(
            states=states.tree_replace({"data.qvel": states.data.qvel.at[1].set(np.nan)})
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


def test_envpool_keeps_the_last_observation_and_hides_privileged_state_from_the_actor():
    own = explorer("--env-id playground/Go1JoystickFlatTerrain")
    assert (own.envs.metadata["setup"]["backend"], Sizes.of(own.envs)) == ("envpool", (48, 123, 12))
    own.step(), own.step()
    batch = fasttd3.sample(own.agent, own.replay, own.args)
    assert batch["obs"].shape == (16, 48) and batch["next_critic_obs"].shape == (16, 123)
    assert (own.agent.policy.normaliser.count, own.agent.critic_normaliser.count) == (2 * 4 + 32, 32)
    limited = rollout(own.envs, 11)
    endless = rollout(make("--env-id Go1JoystickFlatTerrain --max-episode-steps 99"), 6)
    assert torch.equal(limited["next_obs"][:5], endless["next_obs"][:5]) and limited["ended"].sum() == 8
    assert len(limited["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 12  # commands are fresh
    assert not limited["obs"][::5, :, 33:45].any() and (limited["obs"][1, :, 33:45] != 0.25).all()  # last actions too


def test_tuned_reward_and_pushes_reach_both_simulators():
    flags = "--env-id T1JoystickFlatTerrain --num-envs 1"
    config = make(f"{flags} --use_tuned_reward").unwrapped.pool.config
    assert (config["orientation_scale"], config["push_enable"]) == (-5, False)
    for more, expected in {"--use-tuned-reward": (False, -5), "--use-push-randomization": (True, -1)}.items():
        config = fasttd3.make_env(tiny_args(f"{flags} {more}"), True)._config
        assert (config.push_config.enable, config.reward_config.scales.orientation) == expected


def change_config(env):
    env.env.config.new_setting = 1.0


def change_model(env):
    env._mjx_model = env.mjx_model.tree_replace({"opt.gravity": env.mjx_model.opt.gravity / 6})


@pytest.mark.parametrize(("change", "reason"), [(change_config, "new_setting"), (change_model, "the task")])
def test_envpool_does_not_stand_in_for_a_changed_task(change, reason):
    def make_env(args, training):
        change(env := fasttd3.make_env(args, training))
        return env

    with pytest.raises(UserError, match=f"envpool cannot be used, since make_env.*changes {reason}"):
        make("--env-id Go1Handstand --env-backend envpool", make_env=make_env)


def test_an_action_repeat_counts_against_the_time_limit():
    flags = "--env-id PandaRobotiqPushCube --env-backend envpool --max-episode-steps 8 --num-envs 1"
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


def test_envpool_is_used_for_the_robots_only():
    assert len(all_tasks()) == 54
    assert all(bool(pools.task_name(f"playground/{task}")) == task.startswith(ROBOTS) for task in all_tasks())


def test_warps_buffers_grow_with_the_env_count():
    playground.jax_device(None)
    for count in (8, 20_000):
        task = fasttd3.make_env(tiny_args("--env-id Go1JoystickRoughTerrain --env-backend warp"), True)
        mjx._fit_warp(task, "Go1JoystickRoughTerrain", count)
        assert task._config.naconmax == 8 * (count + 8)


def test_warp_stages_its_graph_and_every_full_buffer_is_counted():
    from mujoco.mjx.third_party.mujoco_warp._src.types import OverflowType

    playground.jax_device(None)
    task = fasttd3.make_env(tiny_args("--env-id CartpoleBalance --env-backend warp"), True)
    modes = type(task.mjx_model.opt._impl.graph_mode)
    task._mjx_model = task.mjx_model.tree_replace({"opt._impl.graph_mode": modes.WARP})  # the default on a GPU
    mjx._fit_warp(task, "CartpoleBalance", 8)
    assert task.mjx_model.opt._impl.graph_mode == modes.WARP_STAGED
    counted = {flag.name for flag in OverflowType if flag & mjx._overflow_bits()}
    assert counted >= {"NEFC", "BROADPHASE", "NARROWPHASE", "HFIELD", "CONTACT_MATCH", "EPA_HORIZON"}
    assert not counted & {"ITERATIONS", "LS_ITERATIONS"}


@pytest.mark.slow
def test_go1_on_mjx_with_randomised_models_restarts_its_task_state():
    envs = make("--env-id Go1JoystickFlatTerrain --use_domain_randomization")
    steps = rollout(envs, 10)
    sim, states = envs.program.sim, envs.envs.states
    models, _ = sim.randomise(sim.task.mjx_model, mjx.jax.random.split(envs.envs.models_key, 4))
    assert len(np.unique(models.body_mass.sum(1))) == 4 and steps["next_obs"].isfinite().all()
    assert len(steps["obs"][::5, :, 45:48].flatten(0, 1).unique(dim=0)) == 8
    assert (steps["next_obs"][4, :, 33:45] == 0.5).all() and not np.any(states.info["last_act"])
    assert np.array_equal(states.obs["state"], sim.observe(envs.envs)[:, :48])


def warp_sizes(task):
    """This traces a reset, which hands the whole model to Warp."""
    args = tiny_args(f"--env-id {task} --env-backend warp")
    playground.jax_device(None)
    envs = mjx.MjxEnvs(fasttd3.make_env(args, True), args, 2, None, privileged=False)
    return envs.obs_size, envs.action_size


def test_warp_takes_a_model_whose_sensors_need_more_than_31_bits():
    assert warp_sizes("CheetahRun") == (17, 6)  # its speed sensor's type is 36


@pytest.mark.slow
@pytest.mark.parametrize("row", [row for row in TASK_ROWS if "warp" in row["backends"]], ids=lambda row: row["env_id"])
def test_warp_takes_every_task_that_lists_it(row):
    assert warp_sizes(row["env_id"]) == (int(row["observations"]), int(row["actions"]))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "tolerance"), [("CartpoleBalance", 1e-3), ("CheetahRun", 1e-2)])
def test_warp_steps_like_mjx(task, tolerance):
    """The cheetah has contacts, where the two solvers differ a little, and its reward comes from a sensor."""
    warp, jax = (rollout(make(f"--env-id {task} --env-backend {x}"), 12) for x in ("warp", "jax"))
    torch.testing.assert_close(warp, jax, atol=tolerance, rtol=1e-3)
    torch.testing.assert_close(warp["rewards"], jax["rewards"], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "envpool"])
@pytest.mark.parametrize("index", range(54))
def test_every_task_passes_an_episode_end_and_takes_a_finite_update(index, backend, tmp_path):
    task = all_tasks()[index]
    if backend == "envpool" and not task.startswith(ROBOTS):
        pytest.skip("no port")
    folder = train(tmp_path, f"--env-id {task} --env-backend {backend} --eval-episodes 0")
    assert len(scalars(folder, "charts/episodic_return")) >= 8 and np.isfinite(scalars(folder, "qf_loss")).all()
    assert scalars(folder, "charts/nonfinite_resets") == [(48, 0)]
    playground_vector._programs.clear()
