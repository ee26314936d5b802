"""Episode boundaries, seeds and bounds, on toy envs and on the real simulators."""

import numpy as np
import pytest
import torch
from helpers import Recorder, evaluate, read_json, scalars, skip_without_box2d, tiny_args, train
from pytest import approx

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.limits import Restarts

DM_CONTROL = """acrobot-swingup acrobot-swingup_sparse ball_in_cup-catch cartpole-balance cartpole-balance_sparse
cartpole-swingup cartpole-swingup_sparse cartpole-two_poles cartpole-three_poles cheetah-run dog-stand dog-walk dog-trot
dog-run dog-fetch finger-spin finger-turn_easy finger-turn_hard fish-upright fish-swim hopper-stand hopper-hop
humanoid-stand humanoid-walk humanoid-run humanoid-run_pure_state humanoid_CMU-stand humanoid_CMU-walk humanoid_CMU-run
lqr-lqr_2_1 lqr-lqr_6_2 manipulator-bring_ball manipulator-bring_peg manipulator-insert_ball manipulator-insert_peg
pendulum-swingup point_mass-easy point_mass-hard quadruped-walk quadruped-run quadruped-escape quadruped-fetch
reacher-easy reacher-hard stacker-stack_2 stacker-stack_4 swimmer-swimmer6 swimmer-swimmer15 walker-stand walker-walk
walker-run"""
MUJOCO = (
    "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Reacher Swimmer Walker2d"
)
TASKS = [f"dm_control/{task}-v0" for task in DM_CONTROL.split()]
TASKS += [f"{task}-v{version}" for task in MUJOCO.split() for version in (4, 5)]
TASKS += ["Pusher-v5", "Pendulum-v1", "BipedalWalker-v3"]


def started(script, flags, training=True):
    args = tiny_args(script, flags)
    if training:
        envs = gym_vector.training_envs(script.make_env, args, Restarts(args.short_envs, args.stagger))
    else:
        envs = gym_vector.evaluation_envs(script.make_env, args, filmed=False)
    envs.reset(seed=args.seed)
    envs.log = Recorder(envs)
    return args, envs, script.Policy(envs.obs.shape[1], envs.single_action_space, args)


def collect(script, envs, policy, steps):
    std = torch.ones(envs.single_action_space.low.size)
    rollout = script.roll_out(envs, envs.obs.copy(), policy, std, envs.log, script.Args(num_steps=steps))
    return {name: np.asarray(column) for name, column in rollout.items()}


def raw_rollout(script, flags, steps):
    """A rollout whose statistics are too heavy to move, so that its observations are the raw ones."""
    args, envs, policy = started(script, flags)
    policy.count.fill_(1e30)
    return args, envs, collect(script, envs, policy, steps)


def bare(envs):
    return [env.unwrapped for env in envs.spread.team.first.envs]


def backend(envs):
    return envs.metadata["setup"]["backend"]


@pytest.mark.parametrize(
    ("env", "next_obs", "returns"),
    [
        # V(episode, step) = 10 episode + step, the reward is the step, gamma is 0.5 and lambda 0.
        ("Counter", [[1, 1], [1, 2], [1, 3], [2, 1]], [1 + 5.5, 2 + 6, 3 + 6.5, 1 + 10.5]),
        ("CounterEnds", [[1, 1], [1, 2], [2, 1], [2, 2]], [1 + 5.5, 2, 1 + 10.5, 2]),
        ("CounterBoth", [[1, 1], [1, 2], [1, 3], [2, 1]], [1 + 5.5, 2 + 6, 3, 1 + 10.5]),
        ("CounterNaN", [[1, 1], [1, 2], [1, 2], [2, 1]], [1 + 5.5, 2 + 6, 0 + 6, 1 + 10.5]),
    ],
)
def test_targets_at_episode_ends(script, env, next_obs, returns):
    args, _, rollout = raw_rollout(script, f"--env-id toy_envs:{env}-v0 --num-envs 2 --gamma 0.5 --gae-lambda 0", 4)
    agent = script.Agent(2, 2, args)
    agent.critic = torch.nn.Linear(2, 1)
    agent.critic.load_state_dict({"weight": torch.tensor([[10.0, 1.0]]), "bias": torch.zeros(1)})
    assert rollout["next_obs"][:, 1].tolist() == next_obs
    assert (rollout["obs"][..., 0] == rollout["next_obs"][..., 0]).all(), "a row joins two episodes"
    rollout |= {name: torch.from_numpy(rollout[name]) for name in ("obs", "next_obs", "actions")}
    assert script.make_batch(agent, rollout, args)["returns"].view(4, 2).T.tolist() == [returns, returns]


def test_statistics_see_each_observation_once_before_it_is_normalised(script):
    _, envs, policy = started(script, "--env-id toy_envs:Counter-v0")
    rollout = collect(script, envs, policy, 5)
    seen = np.array([0, 1, 2, 3, 0, 1])  # the last observation of an episode counts, and so does the next one's first
    assert (policy.count.item(), policy.mean[1].item()) == approx((6, seen.mean()), abs=1e-3)
    assert rollout["next_obs"][2, 0, 1] == approx((3 - 1.5) / seen[:4].std(), abs=1e-3)


@pytest.mark.parametrize("task", ["dm_control/cartpole-balance-v0", "Pendulum-v1"])
def test_envpool_never_steps_into_a_reset(script, task):
    flags = f"--env-id {task} --num-envs 3 --max-episode-steps 6 --stagger"
    _, envs, rollout = raw_rollout(script, flags, 12)
    assert backend(envs) == "envpool"
    assert [ended.nonzero()[0].tolist() for ended in rollout["ended"].T] == [[1, 7], [3, 9], [5, 11]]
    assert not rollout["terminated"].any()
    assert np.abs(rollout["next_obs"] - rollout["obs"])[..., :2].max() < 0.41  # positions never jump
    assert (np.diff(rollout["rewards"], axis=0) != 0).all(), "a reward was repeated"
    rewards = rollout["rewards"]
    whole = [(18, rewards[:6, 2]), (22, rewards[2:8, 0]), (29, rewards[4:10, 1]), (36, rewards[6:, 2])]
    assert envs.log.finished == [(step, approx(episode.sum()), 6) for step, episode in whole]


def test_short_envs_restart_early_as_time_limits_and_are_not_scored(script):
    flags = "--env-id Pendulum-v1 --num-envs 4 --max-episode-steps 20 --short-envs 0.5 --stagger"
    _, envs, rollout = raw_rollout(script, flags, 20)
    ends = [ended.nonzero()[0].tolist() for ended in rollout["ended"].T]
    assert ends == [[9], [19], [*range(0, 20, 2)], [*range(1, 20, 2)]] and not rollout["terminated"].any()
    assert envs.log.finished == [(78, approx(rollout["rewards"][:, 1].sum()), 20)]
    assert started(script, flags, training=False)[1].usual_limits.tolist() == [20]


def test_envpool_reports_a_fall_on_the_last_step_as_termination(script):
    def first_end(flags):
        torch.manual_seed(0)
        rollout = raw_rollout(script, f"--env-id InvertedPendulum-v5 --env-backend envpool {flags}", 60)[2]
        step = rollout["ended"].argmax()
        return step, rollout["terminated"][step, 0]

    step, terminated = first_end("")
    assert terminated and first_end(f"--max-episode-steps {step + 1}") == (step, True)
    assert first_end(f"--max-episode-steps {step}") == (step - 1, False)


@pytest.mark.parametrize("rescale", [False, True])
def test_uneven_bounds(script, rescale):
    _, envs, policy = started(script, f"--env-id toy_envs:Endless-v0 --rescale-actions {rescale}")
    sampled = collect(script, envs, policy, 200)["actions"][:, 0]
    centre, scale = ([-0.35, 25.05], [0.65, 24.95]) if rescale else (0, 1)
    expected = (centre + scale * sampled).clip([-1, 0.1], [0.3, 50])
    assert np.array(bare(envs)[0].actions) == approx(expected, abs=1e-5)
    assert sampled.min() < -2, "the learner keeps the unclipped sample"


def test_no_seed_is_shared_between_runs_envs_episodes_or_purposes(script):
    seeds = []
    for seed in (1, 2):
        for training in (True, False):
            _, envs, policy = started(script, f"--env-id toy_envs:Counter-v0 --num-envs 5 --seed {seed}", training)
            collect(script, envs, policy, 9)
            seeds += [seed for env in bare(envs) for seed in env.seeds]
    assert len(set(seeds)) == len(seeds) == 2 * (5 + 1) * 4


def test_envpool_runs_share_no_start():
    starts = [started(rpo, f"--env-id Pendulum-v1 --num-envs 6 --seed {seed}")[1].obs for seed in (1, 2, 1)]
    assert len(np.unique(np.concatenate(starts[:2]), axis=0)) == 12
    assert np.array_equal(starts[0], starts[2])


def test_a_dm_control_physics_error_resets_only_that_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning to a file
    _, envs, policy = started(rpo, "--env-id dm_control/cartpole-balance-v0 --num-envs 2 --env-backend gymnasium")
    bare(envs)[1].physics.data.qvel[:] = np.nan
    rollout = collect(rpo, envs, policy, 2)
    assert rollout["ended"].tolist() == [[False, True], [False, False]] and envs.log.nonfinite == 1
    assert all(np.isfinite(array).all() for array in rollout.values())


@pytest.mark.parametrize("task", ["dm_control/walker-run-v0", "dm_control/finger-spin-v0"])
def test_both_backends_give_the_same_vector(task):
    """EnvPool's own observation, put through Gymnasium's flattening, is what the policy sees."""
    _, envs, _ = started(rpo, f"--env-id {task} --env-backend envpool")
    space = rpo.make_env(task).observation_space
    obs = pools.make(task, envs.seeds(envs.ids)).reset()[0]
    assert list(obs) != list(space)
    assert np.array_equal(envs.obs[0], rpo.gym.spaces.flatten(space, {key: obs[key][0] for key in space}))


@pytest.mark.slow
def test_a_policy_trained_on_envpool_plays_on_gymnasium(tmp_path):
    flags = "--num-envs 16 --num-steps 64 --num-minibatches 4 --update-epochs 5 --learning-rate 2e-3 --rpo-alpha 0.1"
    task = "--env-id InvertedPendulum-v5 --max-episode-steps 200"
    folder = train(rpo, tmp_path, f"{task} {flags} --total-timesteps 40000")
    assert read_json(folder / "config.json")["backend"] == "envpool"
    for backend in ("gymnasium", "envpool"):
        assert evaluate(rpo, folder, f"--env-backend {backend}")["eval_return"] > 150  # random play scores about 5


def test_auto_keeps_the_finger_off_envpool(script):
    chosen = {
        flags: backend(started(script, f"--num-envs 2 --env-id dm_control/{flags}")[1])
        for flags in ("finger-spin-v0 --env-backend auto", "finger-spin-v0 --env-backend envpool")
    }
    assert list(chosen.values()) == ["gymnasium", "envpool"]


def test_a_task_with_no_time_limit_gets_one():
    assert started(rpo, "--env-id toy_envs:Endless-v0")[1].metadata["setup"]["time_limit"] is None
    _, envs, rollout = raw_rollout(rpo, "--env-id dm_control/lqr-lqr_2_1-v0 --rescale-actions", 1001)
    assert [length for _, _, length in envs.log.finished] == [1000] and np.abs(rollout["rewards"]).max() < 1e3


def test_a_longer_time_limit_reaches_dm_control():
    for backend in ("gymnasium", "envpool"):
        flags = f"--env-id dm_control/pendulum-swingup-v0 --env-backend {backend} --max-episode-steps 1003"
        assert [length for _, _, length in raw_rollout(rpo, flags, 1004)[1].log.finished] == [1003]


QUICK = {"dm_control/quadruped-escape-v0", "dm_control/lqr-lqr_6_2-v0", "Ant-v4", "Humanoid-v5", "BipedalWalker-v3"}


@pytest.mark.parametrize(
    "task", [task if task in QUICK else pytest.param(task, marks=pytest.mark.slow) for task in TASKS]
)
def test_every_task_trains_on_each_backend_and_plays_on_the_other(tmp_path, task):
    skip_without_box2d(task)
    for backend, other in (("gymnasium", "envpool"), ("envpool", "gymnasium")):
        folder = train(rpo, tmp_path, f"--env-id {task} --env-backend {backend} --max-episode-steps 9 --num-steps 48")
        assert len(scalars(folder, "charts/episodic_return")) >= 10
        assert scalars(folder, "charts/nonfinite_resets")[-1] == (96, 0)
        assert np.isfinite(evaluate(rpo, folder, f"--env-backend {other}")["eval_return"])
