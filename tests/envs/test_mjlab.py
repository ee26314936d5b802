"""The real mjlab, on the CPU. These run in its own environment: `make test-mjlab`."""

import json
import math
import random
from contextlib import closing

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from copies import wrapping
from helpers import Launcher, evaluate, python, read_json, resume, same_weights, scalars, transitions

from cleanrl import fasttd3_continuous_action as fasttd3
from cleanrl import flashsac_continuous_action as flashsac
from cleanrl import ppo_continuous_action, ppo_playground, sac_playground
from cleanrl_utils import policy
from cleanrl_utils.envs import Sizes, gym_task, gym_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError

pytestmark = pytest.mark.slow
pytest.importorskip("mjlab", reason="needs mjlab's own environment")

GO1 = "--env-id Mjlab-Velocity-Flat-Unitree-Go1"
CARTPOLE = "--env-id Mjlab-Cartpole-Balance"
SHARED = "--no-compile --num-envs 4 --max-episode-steps 5 --eval-episodes 2"
NARROW = "--critic-hidden-dim 16 --actor-hidden-dim 16 --batch-size 16"
FASTTD3 = Launcher(fasttd3, f"{SHARED} {NARROW} --total-timesteps 12 --learning-starts 2 --num-steps 2")
FLASHSAC = Launcher(flashsac, f"{SHARED} {NARROW} --total-timesteps 48 --learning-starts 16")
PPO = Launcher(ppo_playground, f"{SHARED} --total-timesteps 48 --unroll-length 4 --batch-size 2 --num-minibatches 2")
CPU = torch.device("cpu")


def make(flags, edit=None, training=True):
    """`edit` changes the config, as a user's make_env may."""

    def make_env(env_id, render_mode, args, training):
        env = gym_task.make(env_id, render_mode, args)
        if edit:
            edit(env.config)
        return env

    before = random.getstate()
    args = FASTTD3.args(flags)
    random.setstate(before)  # tyro draws from it
    if training:
        return closing(gym_vector.training_envs(make_env, args, Restarts(args.short_envs), CPU))
    return closing(gym_vector.evaluation_envs(make_env, args, False, 4, CPU))


def counting(config):
    """The actor sees the episode's step, now and a step ago, and the critic 100 more. Env 0 falls on its second."""
    from mjlab.managers import ObservationTermCfg, RewardTermCfg, TerminationTermCfg

    def step(env):
        return env.episode_length_buf.float()

    def falls(env):
        return (step(env) == 2) & (torch.arange(env.num_envs) == 0)

    config.observations["actor"].terms = {"step": ObservationTermCfg(func=lambda x: step(x)[:, None], history_length=2)}
    config.observations["critic"].terms = {"step": ObservationTermCfg(func=lambda x: step(x)[:, None] + 100)}
    config.terminations["fall"] = TerminationTermCfg(func=falls)
    config.rewards = {
        "time": RewardTermCfg(func=step, weight=20),  # a step takes 1/20 s
        "fall": RewardTermCfg(func=lambda env: falls(env).float(), weight=-200),
    }


def test_an_episodes_end_keeps_the_true_last_observation():
    with make(f"{CARTPOLE} --max-episode-steps 3", counting, training=False) as envs:
        steps = transitions(envs, 4)
    assert Sizes.of(envs) == (2, 3, 1)
    assert steps["obs"][:, 1].tolist() == [[0, 0, 100], [0, 1, 101], [1, 2, 102], [0, 0, 100]]
    assert steps["next_obs"][:, 1].tolist() == [[0, 1, 101], [1, 2, 102], [2, 3, 103], [0, 1, 101]]
    assert steps["next_obs"][:, 0].tolist() == [[0, 1, 101], [1, 2, 102]] * 2


@pytest.mark.parametrize("finite", [False, True])
def test_a_time_limit_is_no_fall_unless_the_horizon_is_finite(finite):
    flags = f"{CARTPOLE} --max-episode-steps 3 --env-kwargs is_finite_horizon={finite}"
    with make(flags, counting, training=False) as envs:
        steps = transitions(envs, 4)
    assert steps["ended"].T.tolist() == [[False, True, False, True], [False, False, True, False]]
    assert steps["terminated"].T.tolist() == [[False, True, False, True], [False, False, finite, False]]
    np.testing.assert_allclose(steps["returns"].T, [[0, -7, 0, -7], [0, 0, 6, 0]], rtol=1e-6)


def test_the_reward_terms_are_means_per_step():
    with make(CARTPOLE, counting, training=False) as envs:
        envs.reset(seed=1)
        envs.step(torch.zeros(2, 1))
        ((names, means),) = envs.step(torch.zeros(2, 1))[-1]["means"].items()
    assert dict(zip(names, means.tolist(), strict=True)) == pytest.approx({"reward/time": 2, "reward/fall": -5})


def test_starts_are_staggered_and_only_whole_episodes_are_scored():
    with make(f"{CARTPOLE} --num-envs 32 --short-envs 0.25") as envs:
        steps = transitions(envs, 10)
    assert set(steps["ended"][:, :24].int().argmax(0).tolist()) == {0, 1, 2, 3, 4}
    assert steps["lengths"][:, :24].sum(0).tolist() == [5] * 24
    assert steps["ended"][:, 24:].all()
    assert not steps["lengths"][:, 24:].any()


def test_the_physics_is_the_bare_envs_until_the_last_step():
    from mjlab.envs import ManagerBasedRlEnv

    with make(GO1, training=False) as envs:
        steps = transitions(envs, 5, action=1.0)
        config = gym_task.make("Mjlab-Velocity-Flat-Unitree-Go1").config
        config.scene.num_envs = 2
        envs.randomness.seed(1, 0, 0)
        with envs.randomness:
            bare = ManagerBasedRlEnv(config, "cpu")
        envs.randomness.seed(1, 0, 0, 1)
        with envs.randomness:
            bare.reset()
            expected = [(groups, paid.clone()) for groups, paid, *_ in (bare.step(torch.ones(2, 12)) for _ in range(5))]
    assert steps["ended"][-1].all()
    for step, (groups, paid) in enumerate(expected):
        torch.testing.assert_close(steps["next_obs"][step], torch.cat([groups["actor"], groups["critic"]], 1))
        torch.testing.assert_close(steps["rewards"][step], paid)


def test_a_nan_state_is_cut_and_leaves_the_other_env_alone():
    with make(CARTPOLE, training=False) as envs:
        before, _ = envs.reset(seed=1)
        envs.lab.sim.data.qvel[0] = math.nan
        obs, rewards, terminated, truncated, info = envs.step(torch.zeros(2, 1))
        after = envs.step(torch.zeros(2, 1))[-1]
    assert info["nonfinite"].tolist() == truncated.tolist() == [True, False]
    assert not (terminated | info["_episode"] | after["nonfinite"]).any()
    assert torch.equal(info["final_obs"][0], before[0])
    assert obs.isfinite().all()
    assert rewards[0] == 0


def test_seeds_keep_apart_and_the_learners_generators_are_left_alone():
    def starts(seed, training):
        with make(f"{CARTPOLE} --num-envs 2 --seed {seed}", training=training) as envs:
            return transitions(envs, 7, seed=seed)["obs"]

    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    first = starts(1, True)
    assert torch.equal(first, starts(1, True))
    assert not torch.isin(first[0, :, 0], starts(2, True)[0, :, 0]).any()
    assert not torch.isin(first[0, :, 0], starts(1, False)[0, :, 0]).any()
    assert draws(lambda: starts(1, True)) == draws(lambda: None)


def test_evaluation_keeps_the_stock_reward_and_takes_other_changes():
    flags = f"{CARTPOLE} --env-kwargs rewards.time.weight=40 terminations.fall=None"
    with make(flags, counting) as envs:
        assert envs.lab.reward_manager.get_term_cfg("time").weight == 40
    with make(flags, counting, training=False) as envs:
        steps = transitions(envs, 2)
    assert steps["rewards"][0].tolist() == pytest.approx([1, 1])
    assert not steps["terminated"].any()


def test_a_curriculum_is_resumed_and_evaluation_stays_at_its_first_stage():
    def hastened(config):
        config.curriculum["command_vel"].params["velocity_stages"][1]["step"] = 2
        generator = config.scene.terrain.terrain_generator
        generator.sub_terrains = {"flat": generator.sub_terrains["flat"]}

    def fastest(envs):
        return envs.lab.command_manager.get_term("twist").cfg.ranges.lin_vel_x[1]

    flags = "--env-id Mjlab-Velocity-Rough-Unitree-Go1 --max-episode-steps 2"
    with make(flags, hastened) as envs:
        transitions(envs, 3)
        envs.lab.scene.terrain.terrain_levels[:] = torch.tensor([9, 7, 0, 3])
        saved = envs.state_dict()
    with make(flags, hastened) as envs:
        envs.load_state_dict(saved)
        terrain = envs.lab.scene.terrain
        assert fastest(envs) == 2
        assert terrain.terrain_levels.tolist() == [9, 7, 0, 3]
        places = envs.lab.scene["robot"].data.root_link_pos_w - terrain.terrain_origins[[9, 7, 0, 3], 0]
        assert places.abs().max() < 0.6
    with make(flags, hastened, training=False) as envs:
        transitions(envs, 3)
        assert fastest(envs) == 1


@pytest.mark.parametrize(
    ("launcher", "longer"), [(FASTTD3, 16), (FLASHSAC, 64), (PPO, 64)], ids=["fasttd3", "flashsac", "ppo"]
)
def test_go1_trains_resumes_and_is_exported(launcher, longer, tmp_path):
    folder = resume(launcher.script, launcher.train(tmp_path, GO1), f"--total-timesteps {longer} --export-onnx")
    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    assert config["backend"] == "mjlab"
    assert (config["spaces"]["obs_size"], config["spaces"]["critic_obs_size"]) == (48, 48 + 72)
    assert result["steps"] == 64
    assert 0 < scalars(folder, "task/reward/upright")[-1][1] <= 0.02  # its weight is 1, and a step takes 0.02 s
    assert evaluate(launcher.script, folder)["eval_return"] == result["eval_return"]

    obs = np.random.default_rng(0).normal(size=(5, 48)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(None, {"observation": obs})
    np.testing.assert_allclose(policy.load(folder)({"actor": obs}), actions, atol=1e-4)
    assert abs(actions).max() <= 2


@pytest.mark.parametrize("launcher", [FASTTD3, FLASHSAC, PPO], ids=["fasttd3", "flashsac", "ppo"])
def test_evaluating_does_not_change_training(launcher, tmp_path):
    often = launcher.train(tmp_path, f"{CARTPOLE} --eval-interval {4 if launcher is FASTTD3 else 16}")
    assert len(scalars(often, "eval/episodic_return")) == 3
    assert same_weights(often, launcher.train(tmp_path, f"{CARTPOLE} --eval-episodes 0"))


def motion(folder):
    """G1, standing at the origin."""
    sizes = {"joint_pos": [29], "joint_vel": [29], "body_pos_w": [30, 3], "body_quat_w": [30, 4]}
    sizes |= {"body_lin_vel_w": [30, 3], "body_ang_vel_w": [30, 3]}
    arrays = {name: np.zeros([50, *size]) for name, size in sizes.items()}
    arrays["body_pos_w"][..., 2] = 0.8
    arrays["body_quat_w"][..., 0] = 1
    np.savez(folder / "motion.npz", **arrays)
    return f"--env-kwargs commands.motion.motion_file={folder / 'motion.npz'}"


@pytest.mark.parametrize(
    "task",
    [
        "Cartpole-Swingup",
        "Lift-Cube-Yam",
        "Tracking-Flat-Unitree-G1",
        "Tracking-Flat-Unitree-G1-No-State-Estimation",
        "Velocity-Flat-Unitree-G1",
        "Velocity-Rough-Unitree-G1",
        "Velocity-Rough-Unitree-Go1",
    ],
)
def test_the_other_tasks_train(task, tmp_path):
    flags = f"--env-id Mjlab-{task} --total-timesteps 6 --eval-episodes 0 {motion(tmp_path) * ('Tracking' in task)}"
    folder = FASTTD3.train(tmp_path / "runs", flags)
    assert scalars(folder, "charts/nonfinite_resets") == [(24, 0)]
    assert math.isfinite(scalars(folder, "qf_loss")[0][1])


def test_a_users_own_task_trains(tmp_path, monkeypatch):
    from mjlab.tasks import registry

    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    counting(config := registry.load_env_cfg("Mjlab-Cartpole-Balance"))
    registry.register_mjlab_task("Mine", config, config, registry.load_rl_cfg("Mjlab-Cartpole-Balance"))
    folder = PPO.train(tmp_path, "--env-id mjlab/Mine")
    assert read_json(folder / "result.json")["eval_return"] == pytest.approx((-7 + 15) / 2)


def test_it_is_filmed(tmp_path):
    folder = PPO.train(tmp_path, GO1)
    done = python(ppo_playground.__file__, "--evaluate", folder, "--capture-video")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["eval_return"] == pytest.approx(read_json(folder / "result.json")["eval_return"])
    with imageio.get_reader(folder / "videos/eval.mp4") as reader:
        frames = np.array(list(reader.iter_data()), float)
    assert len(frames) == 5
    assert abs(frames[-1] - frames[0]).max() > 40


@pytest.mark.parametrize(
    ("launcher", "flags", "message"),
    [
        (FASTTD3, "--env-id Mjlab-Velocity-Flat-Go1", "did you mean Mjlab-Velocity-Flat-Unitree-Go1"),
        (FASTTD3, "--env-id Mjlab-Lift-Cube-Yam-Rgb", "observes camera"),
        (FLASHSAC, "--env-id Mjlab-Lift-Cube-Yam-Depth", "observes camera"),
        (PPO, "--env-id Mjlab-Multi-Cube-Seg-Yam", "observes camera"),
        (PPO, "--env-id Mjlab-Tracking-Flat-Unitree-G1", "--env-kwargs commands.motion.motion_file="),
        (FASTTD3, f"{GO1} --env-kwargs rewards.posse.weight=1", "In place of posse it has track_linear_velocity"),
        (FASTTD3, f"{GO1} --env-kwargs rewards.pose.weight=high", "a value like 1.0"),
        (FASTTD3, f"{GO1} --env-kwargs rewards.pose=1", "one of its fields"),
        (FASTTD3, f"{GO1} --env-kwargs decimation=0", "decimation"),
        (FASTTD3, f"{GO1} --env-kwargs scene.num_envs=8", "--num-envs"),
        (FASTTD3, f"{CARTPOLE} --env-kwargs observations.actor.concatenate_terms=False", "must be vectors"),
        (FASTTD3, f"{GO1} --env-backend envpool", "--env-backend must be auto"),
        (PPO, f"{GO1} --action-repeat 2", "decimation"),
        (PPO, f"{GO1} --use-domain-randomization", "have their own"),
        (Launcher(ppo_continuous_action, ""), GO1, "ppo_playground.py"),
        (Launcher(sac_playground, ""), GO1, "ppo_playground.py"),
    ],
)
def test_bad_input_names_the_remedy_and_leaves_no_folder(launcher, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        launcher.train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_a_wrapper_that_would_be_ignored_is_refused(copy_of, tmp_path):
    script = copy_of("fasttd3_continuous_action", wrapping("env = gym.wrappers.ClipReward(env, 0, 1)"))
    with pytest.raises(UserError, match="wrap the vector env"):
        Launcher(script, FASTTD3.flags).train(tmp_path / "runs", CARTPOLE)
