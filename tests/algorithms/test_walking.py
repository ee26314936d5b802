"""A Go1 that ppo_locomotion.py has trained on C MuJoCo walks on MJX, under a user's command, and in plain MuJoCo."""

import importlib
import shutil
from contextlib import closing

import pytest
import torch
from helpers import ROOT, Launcher, evaluate, read_json

from cleanrl import ppo_locomotion as locomotion
from cleanrl_utils import evaluation
from cleanrl_utils.envs import joystick, playground_vector
from cleanrl_utils.envs.mjcf import files

pytestmark = pytest.mark.slow
UP, LEFT, SPACE = 265, 263, 32  # GLFW's codes


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    flags = "--preset fast --total-timesteps 2.5e6 --eval-interval 0 --export-onnx"
    return Launcher(locomotion, flags).train(tmp_path_factory.mktemp("walker"))


def test_it_scores_as_well_on_mjx(walker):
    trained = read_json(walker / "result.json")
    moved = evaluate(locomotion, walker, "--env-backend jax")
    assert moved["eval_return"] == pytest.approx(trained["eval_return"], rel=0.1)
    assert moved["tracking_share"] > 0.75


def test_it_follows_the_keys(walker):
    args = locomotion.parse_args(f"--evaluate {walker} --env-backend jax --eval-episodes 1".split())
    act = evaluation.Player(locomotion.load_policy(str(walker), args))
    plain = playground_vector.evaluation_envs(locomotion.make_env, args, torch.device("cpu"), fastest=False)
    with closing(joystick.Steered(plain, (0, 0, 0), window=False)) as envs:
        obs = envs.reset(seed=0)[0]
        for keys, command in (([UP] * 3, [0.75, 0, 0]), ([SPACE, LEFT, LEFT], [0, 0, 0.5]), ([SPACE], [0, 0, 0])):
            for key in keys:
                envs.unwrapped.on_key(key)
            seen = torch.stack([(obs := envs.step(act(obs))[0])[0].clone() for _ in range(150)])[50:]
            assert (seen[:, 45:48] == torch.tensor(command)).all()
            assert seen[:, [0, 1, 5]].mean(0).tolist() == pytest.approx(command, abs=0.2)


@pytest.mark.parametrize(("command", "condim"), [((1, 0, 0), 6), ((-0.5, 0, 0), 6), ((0, 0, 0.8), 3)])
def test_its_onnx_file_drives_the_robot_in_plain_mujoco(walker, command, condim, monkeypatch, tmp_path):
    """Menagerie's feet, with a `condim` of 6, resist twisting. Playground's, on which it learnt to turn, do not."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    driver = importlib.import_module("drive_robot")
    folder = shutil.copytree(files.locate("unitree_go1/scene.xml").parent, tmp_path / "go1")
    (folder / "go1.xml").write_text((folder / "go1.xml").read_text().replace('condim="6"', f'condim="{condim}"'))
    outcome = driver.drive(str(walker / "policy.onnx"), str(folder / "scene.xml"), command)
    assert not outcome["fell"]
    assert outcome["velocity"] == pytest.approx(command, abs=0.2)
