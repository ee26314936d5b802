"""The discrete scripts learn, obey masks, resume, and hand over their policies."""

from contextlib import closing

import discrete_envs
import numpy as np
import onnxruntime
import pytest
from helpers import Launcher, evaluate, read_json, resume, same_weights, scalars
from scripts import DISCRETE, launcher, load

from cleanrl import ppo_atari_envpool as atari
from cleanrl_utils import policy
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.errors import UserError

MATCH = "--env-id discrete_envs:Match-v0"
QUICK = "--num-envs 8 --num-steps 16 --update-epochs 4 --total-timesteps 2560 --learning-rate 0.01 --hidden-size 32"
QUICK += " --gamma 0 --eval-episodes 10"
each_ppo = pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])


def score(folder):
    return read_json(folder / "result.json")["eval_return"]


@pytest.mark.parametrize("kind", discrete_envs.SPACES)
def test_ppo_learns_each_kind_of_action(kind, tmp_path):
    assert score(launcher("ppo").train(tmp_path, f"{MATCH} {QUICK} --env-kwargs kind={kind}")) == 10


def test_only_the_script_with_memory_recalls_a_cue(tmp_path):
    flags = f"--env-id discrete_envs:Cue-v0 {QUICK} --gamma 0.9 --total-timesteps 4096 --eval-episodes 40"
    assert score(launcher("ppo").train(tmp_path, flags)) < 0.75
    folder = launcher("ppo_lstm").train(tmp_path, f"{flags} --export-onnx")
    assert score(folder) == 1

    act, session = policy.load(folder), onnxruntime.InferenceSession(folder / "policy.onnx")
    state = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for step, obs in enumerate([[0, 1], [2, 2], [2, 2]]):
        actions = act(np.array(obs), first=step == 0)
        exported, state = session.run(None, {"observation": np.eye(3, dtype=np.float32)[obs], "state": state})
    assert actions.tolist() == exported.tolist() == [0, 1]
    assert [act(x, first=x < 2) for x in (1, 2, 2, 0, 2, 2)][2::3] == [1, 0]


@pytest.mark.parametrize(
    "name, flags",
    [
        ("dqn", "--total-timesteps 1000 --train-frequency 2 --batch-size 32 --target-network-frequency 20"),
        ("pqn", "--total-timesteps 2560 --num-envs 8 --num-steps 16 --update-epochs 4"),
    ],
)
def test_q_learning_learns(name, flags, tmp_path):
    folder = launcher(name).train(tmp_path, f"{MATCH} {flags} --hidden-sizes 32 --gamma 0.5 --learning-rate 0.02")
    assert score(folder) == 10 and scalars(folder, "losses/q_values")[-1][1] == pytest.approx(2, abs=0.35)


@pytest.mark.parametrize("name, shape", [("ppo_atari_envpool", "12,10,3"), ("pqn", "2,12,10")])
def test_a_users_images_are_learnt_and_exported(name, shape, tmp_path):
    flags = f"--env-id discrete_envs:Lamp-v0 --env-kwargs shape=[{shape}] --num-envs 8 --num-steps 8 --gamma 0"
    flags += " --update-epochs 4 --total-timesteps 1024 --learning-rate 0.01 --channels 8 --export-onnx"
    folder = launcher(name).train(tmp_path, flags)
    env = discrete_envs.Lamp(map(int, shape.split(",")))
    obs = env.reset(seed=0)[0]
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    (exported,) = session.run(None, {"observation": obs.reshape(1, -1).astype(np.float32)})
    assert score(folder) == 10 and policy.load(folder)(obs) == exported[0] == 5 + env.side


@each_ppo
@pytest.mark.parametrize("kind, masks", [("discrete", "method"), ("multi", "info"), ("binary", "obs")])
def test_no_forbidden_action_is_taken_in_training_evaluation_or_after_resuming(name, kind, masks, tmp_path):
    flags = f"{MATCH} --env-kwargs kind={kind} masks={masks}"
    whole = launcher(name).train(tmp_path / "whole", flags)
    assert same_weights(resume(load(name), launcher(name).stopped(tmp_path / "cut", flags)), whole)
    with pytest.raises(AssertionError, match="forbidden"):
        launcher(name).train(tmp_path / "ignored", f"{flags} --no-action-masks")


def test_masks_come_from_workers(tmp_path):
    flags = f"{MATCH} --env-kwargs masks=method --num-workers"
    assert same_weights(*(launcher("ppo").train(tmp_path, f"{flags} {count}") for count in (0, 1)))


@each_ppo
def test_taxis_mask_reaches_the_loader_and_the_onnx_file(name, tmp_path):
    folder = launcher(name).train(tmp_path, "--env-id Taxi-v4 --export-onnx")
    act, masks = policy.load(folder), np.eye(6, dtype=bool)
    assert act(np.arange(6), masks).tolist() == list(range(6)) and act(7, masks[4], first=True) == 4
    inputs = {"observation": np.eye(6, 500, dtype=np.float32), "action_mask": masks}
    inputs |= {"state": np.zeros((6, 16), np.float32)} if name == "ppo_lstm" else {}
    assert onnxruntime.InferenceSession(folder / "policy.onnx").run(None, inputs)[0].tolist() == list(range(6))
    with pytest.raises(UserError, match="trained with action masks"):
        act(7)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("empty", "allows no action"),
        ("short", "has 3 entries, and must have 4"),
        ("scores", "must be true or 1"),
        ("not at reset", r"reset\(\) must give one too"),
        ("not after steps", "is missing after some steps"),
    ],
)
def test_a_faulty_mask_is_explained(fault, message, tmp_path):
    with pytest.raises(UserError, match=message):
        launcher("ppo").train(tmp_path, f"{MATCH} --env-kwargs masks=info 'fault={fault}'")


def test_a_copy_without_the_flag_for_masks_says_that_it_ignores_them(copy_of, tmp_path, capsys):
    script = copy_of("pqn", ("    action_masks: bool", "    unused: bool"))
    launcher("pqn", script).train(tmp_path / "runs", "--env-id Taxi-v4")
    assert capsys.readouterr().err.count("ignores the env's") == 1


@pytest.mark.parametrize(
    "name, task, other",
    [
        ("rpo_continuous_action", "CartPole-v1", "ppo.py, ppo_lstm.py, dqn.py or pqn.py"),
        ("sac_playground", "CartPole-v1", "ppo.py"),
        ("ppo", "Pendulum-v1", "rpo_continuous_action.py"),
        ("dqn", "discrete_envs:Match-v0 --env-kwargs kind=multi", "ppo.py or ppo_lstm.py"),
        ("ppo_atari_envpool", "CartPole-v1", "ppo.py"),
        ("sac_continuous_action", "discrete_envs:Lamp-v0", "ppo_atari_envpool.py"),
    ],
)
def test_the_wrong_kind_of_env_names_the_right_script(name, task, other, tmp_path):
    with pytest.raises(UserError, match=f"trained by {other}"):
        launcher(name).train(tmp_path, f"--env-id {task}")


@pytest.mark.parametrize("name", DISCRETE)
def test_a_stopped_run_goes_on_exactly_and_plays_as_it_scored(name, tmp_path):
    flags = "--env-backend gymnasium" + " --env-id discrete_envs:Lamp-v0" * ("atari" in name)
    whole = launcher(name).train(tmp_path / "whole", flags)
    cut = launcher(name).stopped(tmp_path / "cut", flags, iteration=9 if name == "dqn" else 2)
    assert same_weights(resume(load(name), cut), whole) and evaluate(load(name), cut)["eval_return"] == score(whole)


@pytest.mark.parametrize("training, limit, episodes", [(True, 9999, 3), (False, 9999, 1), (True, 400, 2)])
def test_a_lost_life_ends_a_training_episode_and_only_a_whole_game_is_scored(training, limit, episodes):
    args = Launcher(atari, f"--env-id SpaceInvaders-v5 --num-envs 1 --screen-size 8 --max-episode-steps {limit}").args()
    options = {"takes": atari.TAKES} | ({} if training else {"filmed": False})
    make = gym_vector.training_envs if training else gym_vector.evaluation_envs
    with closing(make(atari.make_env, args, **options)) as envs:
        envs.reset(seed=1)
        info, rewards, ends = {}, [], 0
        while not np.any(info.get("_episode")) and len(rewards) < 5000:
            _, reward, terminated, truncated, info = envs.step(np.array([1]))
            rewards.append(reward[0])
            ends += terminated[0] or truncated[0]
    assert ends == episodes and truncated[0] == (len(rewards) == limit) == (limit == 400) and max(rewards) == 1
    assert info["episode"]["r"][0] >= 5 * sum(rewards) and info["episode"]["l"][0] == len(rewards)


def test_a_game_that_times_out_is_scored_and_filmed(tmp_path):
    folder = launcher("pqn").train(tmp_path, "--env-id Pong-v5 --screen-size 21 --channels 2 --capture-video")
    assert {x for _, x in scalars(folder, "charts/episodic_length")} == {10} and list(folder.glob("videos/*.mp4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, task, least",
    [
        ("ppo", "CartPole-v1", 475),
        ("ppo", "Taxi-v4", 7),
        ("ppo_lstm", "popgym:popgym-RepeatPreviousEasy-v0", 0.9),
        ("dqn", "Acrobot-v1", -110),
        ("pqn", "Acrobot-v1", -110),
    ],
)
def test_the_fast_preset_learns(name, task, least, tmp_path):
    assert score(Launcher(load(name), f"--preset fast --env-id {task} --eval-episodes 50").train(tmp_path)) >= least
