"""EnvPool runs dm_control's tasks where that is not installed. Here it is installed, and hidden."""

from contextlib import closing

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import pytest
from helpers import ROOT, only_run, python, read_json, same_weights
from scripts import launcher, quick_for

from cleanrl import ppo_pixels
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.envs import gym_task
from cleanrl_utils.envs.envpool import compared, suite
from cleanrl_utils.errors import UserError

TASKS = [task for task in compared.TASKS if task.startswith("dm_control/")]
WALKER = "dm_control/walker-run-v0"


@pytest.fixture
def hidden(monkeypatch):
    monkeypatch.setattr(suite, "is_needed", lambda: True)
    before = dict(gym.registry)
    for name in [name for name in before if name.startswith("dm_control/")]:
        del gym.registry[name]
    yield
    gym.registry.clear()
    gym.registry.update(before)


@pytest.mark.parametrize("task", quick_for(WALKER, "dm_control/humanoid-run_pure_state-v0", among=TASKS))
def test_a_task_has_dm_controls_spaces_and_time_step(task):
    with closing(gym_task.make(task)) as theirs, closing(suite.SuiteTask(task)) as ours:
        assert list(ours.observation_space.items()) == list(theirs.observation_space.items())
        assert ours.action_space == theirs.action_space
        assert ours.dt == pytest.approx(theirs.unwrapped.dt)
        assert ours.reset(seed=0)[0] in theirs.observation_space


def test_a_seed_gives_an_episode_and_the_task_has_no_limit_of_its_own():
    env = suite.SuiteTask("dm_control/pendulum-swingup-v0")
    first, other, again = (env.reset(seed=seed)[0]["orientation"] for seed in (1, 2, 1))
    assert (first == again).all()
    assert (first != other).all()
    assert not any(any(env.step(np.zeros(1))[2:4]) for _ in range(1100))


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (rpo, "--env-id dm_control/finger-spin-v0", "not known to match"),
        (rpo, "--env-id dm_control/RodentRunGaps-v0", "no task of that name"),
        (rpo, f"--env-id {WALKER} --env-kwargs visualize_reward=true", "--env-kwargs needs"),
        (ppo_pixels, f"--env-id {WALKER}", "a camera needs"),
    ],
)
def test_what_envpool_cannot_do_is_refused_with_the_remedy(hidden, script, flags, message, tmp_path):
    with pytest.raises(UserError, match=f"{message}.*pip install --no-deps dm-control"):
        script.train(script.parse_args([*flags.split(), "--runs-dir", str(tmp_path)]))


@pytest.mark.parametrize(("count", "backend"), [(1, "gymnasium"), (4, "envpool")])
def test_a_run_resumes_exactly(hidden, count, backend, tmp_path):
    tiny, flags = launcher("rpo_continuous_action"), f"--env-id {WALKER} --num-envs {count} --total-timesteps 256"
    whole = tiny.train(tmp_path / "whole", flags)
    cut = tiny.stopped(tmp_path / "cut", flags)
    rpo.train(rpo.parse_args(["--resume", str(cut)]))
    assert read_json(whole / "config.json")["backend"] == backend
    assert same_weights(whole, cut)


def test_a_run_is_filmed_without_dm_control_and_evaluates_with_it(tmp_path):
    code = "import runpy, sys; sys.modules['dm_control'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    flags = launcher("rpo_continuous_action").argv(tmp_path, f"--env-id {WALKER} --max-episode-steps 5 --capture-video")
    done = python("-c", code, ROOT / "cleanrl/rpo_continuous_action.py", *flags)
    assert done.returncode == 0, done.stderr
    assert f"EnvPool simulates {WALKER}" in done.stderr
    frames = iio.imread(next(only_run(tmp_path).glob("videos/*.mp4")))
    assert frames.std() > 10
    assert rpo.evaluate(rpo.parse_args(["--evaluate", str(only_run(tmp_path))]))["eval_return"] > 0
    done = python(
        "-c", code, ROOT / "cleanrl/rpo_continuous_action.py", "--evaluate", only_run(tmp_path), "--capture-video"
    )
    assert done.returncode == 0, done.stderr
