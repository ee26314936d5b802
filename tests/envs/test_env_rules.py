"""An env ends its own episodes, an observation that cannot be read is named, and the env that runs is the user's."""

import json
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from copies import each_gymnasium_script, wrapping
from helpers import evaluate, only_run, read_json, resume, skip_without_box2d, tiny_args
from scripts import DISCRETE, launcher, load

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.envs import Takes, gym_vector
from cleanrl_utils.envs.envpool import compared
from cleanrl_utils.envs.gymnasium import bridge
from cleanrl_utils.errors import UserError

RPO = "rpo_continuous_action"
SALARY = "--env-id quiz_envs:Salary-v0 --max-episode-steps None --eval-episodes 1"


def score(folder):
    return read_json(folder / "result.json")["eval_return"]


@each_gymnasium_script
def test_an_env_without_a_limit_ends_its_own_episodes(name, tmp_path):
    assert score(launcher(name).train(tmp_path, f"{SALARY} --env-kwargs steps=1100")) == 1100


def test_its_first_episodes_are_scored_under_stagger_and_short_envs_are_refused(tmp_path):
    folder = launcher(RPO).train(tmp_path, f"{SALARY} --env-kwargs steps=40 --num-envs 2 --stagger")
    assert read_json(folder / "result.json")["train_return"] == 40
    with pytest.raises(UserError, match=r"--short-envs.*--max-episode-steps"):
        launcher(RPO).train(tmp_path, f"{SALARY} --num-envs 2 --short-envs 0.5")


@pytest.mark.parametrize("patience", [50, 200], ids=["in training", "in evaluation"])
def test_one_that_never_ends_stops_the_run_which_goes_on_with_a_limit(patience, tmp_path, monkeypatch):
    monkeypatch.setattr(bridge, "_ENDLESS", patience)
    with pytest.raises(UserError, match=f"in {patience} steps; give --max-episode-steps"):
        launcher(RPO).train(tmp_path, SALARY)
    folder = only_run(tmp_path)
    assert not (folder / "result.json").exists()
    assert score(resume(rpo, folder, "--max-episode-steps 7")) == 7


def test_a_released_run_keeps_the_limit_that_was_assumed_for_it(tmp_path):
    folder = launcher(RPO).stopped(tmp_path, f"{SALARY} --env-kwargs steps=1100 --max-episode-steps 1000")
    config = read_json(folder / "config.json")
    config["args"]["max_episode_steps"] = None
    (folder / "config.json").write_text(json.dumps(config))
    assert score(resume(rpo, folder)) == 1000
    assert evaluate(rpo, folder)["eval_return"] == 1000
    assert evaluate(rpo, folder, "--max-episode-steps 2000")["eval_return"] == 1100


@pytest.mark.parametrize("name", DISCRETE)
def test_a_space_that_cannot_be_flattened_is_named_with_its_remedy(name, tmp_path):
    with pytest.raises(UserError, match=r"obs\['orders'\] is a Words.*FilterObservation\(env, \['answer'\]\)"):
        launcher(name).train(tmp_path, "--env-id quiz_envs:Orders-v0")
    assert not list(tmp_path.iterdir())


def test_that_remedy_works(copy_of, tmp_path):
    script = copy_of("ppo", wrapping("env = gym.wrappers.FilterObservation(env, ['answer'])"))
    folder = launcher("ppo", script).train(tmp_path, "--env-id quiz_envs:Orders-v0")
    assert read_json(folder / "config.json")["spaces"]["obs_size"] == 4


@pytest.mark.parametrize("after", [0, 1, 3])
@pytest.mark.parametrize(
    ("stray", "message"),
    [("floor=4", r"obs\['floor'\] is 4"), ("floor=-1", r"obs\['floor'\] is -1"), ("cell=[3,0]", r"obs\['cell'\]")],
)
def test_a_value_outside_a_discrete_space_is_named(stray, message, after, tmp_path):
    with pytest.raises(UserError, match=f"{message}.*outside its .*Discrete.*declare a space"):
        launcher("ppo").train(tmp_path, f"--env-id quiz_envs:Stray-v0 --env-kwargs after={after} {stray}")


@pytest.mark.parametrize("task", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_ales_raw_frames_are_refused_with_the_id_that_has_the_preprocessing(task, tmp_path):
    pytest.importorskip("ale_py")
    for name in ("ppo_atari_envpool", "pqn", "dqn"):
        with pytest.raises(UserError, match=r"raw frame.*--env-id Pong-v5"):
            launcher(name).train(tmp_path, f"--env-id ale_py:{task}")
    assert score(launcher("dqn").train(tmp_path, f"--env-id ale_py:{task} --env-kwargs obs_type=ram")) == 0


def setup(task, flags=""):
    args = tiny_args(rpo, f"--env-id {task} --num-envs 2 --num-workers 0 {flags}")
    takes = Takes((gym.spaces.Box, gym.spaces.Discrete), image_parts=True)
    with closing(gym_vector.training_envs(rpo.make_env, args, takes=takes)) as envs:
        return envs.metadata["setup"]


def test_auto_hands_envpool_only_the_compared_tasks():
    skip_without_box2d("CarRacing-v3")
    assert "not known to match" in setup("CarRacing-v3")["not_envpool"]


def test_auto_takes_only_the_compared_versions_of_envpool(monkeypatch):
    assert setup("Pendulum-v1")["backend"] == "envpool"
    monkeypatch.setattr(compared, "VERSIONS", ("0.8.4",))
    assert "has not been compared" in setup("Pendulum-v1")["not_envpool"]
    assert setup("Pendulum-v1", "--env-backend envpool")["backend"] == "envpool"


def test_a_resumed_run_keeps_its_simulator(tmp_path, monkeypatch):
    folder = launcher(RPO).stopped(tmp_path, "--num-envs 2")
    monkeypatch.setattr(compared, "VERSIONS", ())
    assert read_json(resume(load(RPO), folder) / "config.json")["backend"] == "envpool"


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        ("Pendulum-v1", "gymnasium.envs.classic_control.pendulum.PendulumEnv._get_obs", lambda env: np.zeros(3, "f")),
        ("Pendulum-v1", "gymnasium.envs.classic_control.pendulum.DEFAULT_X", 0.1),
        ("Acrobot-v1", "gymnasium.envs.classic_control.acrobot.AcrobotEnv.LINK_MASS_1", 9.0),
        ("Hopper-v5", "gymnasium.envs.mujoco.hopper_v5.HopperEnv.is_healthy", property(lambda env: True)),
        ("Hopper-v5", "gymnasium.envs.mujoco.mujoco_env.MujocoEnv.do_simulation", lambda *_: None),
        ("dm_control/cheetah-run-v0", "dm_control.suite.cheetah.Cheetah.get_reward", lambda *_: 1.0),
        ("dm_control/cheetah-run-v0", "dm_control.suite.cheetah._RUN_SPEED", 2),
    ],
)
def test_a_patch_to_the_envs_class_or_module_is_a_change(task, name, value, monkeypatch):
    assert setup(task)["backend"] == "envpool"
    monkeypatch.setattr(name, value)
    assert name.startswith(setup(task)["not_envpool"].removesuffix(" has been patched"))
    with pytest.raises(UserError, match="has been patched"):
        setup(task, "--env-backend envpool")


def test_so_are_other_arguments_in_the_registry(monkeypatch):
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "kwargs", {"g": 3.0})
    assert setup("Pendulum-v1")["backend"] == "gymnasium"
