"""A user's own env gives the right result, or a message that names the cause."""

import shutil
from contextlib import closing
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
from copies import each_gymnasium_script, wrapping
from helpers import (
    ROOT,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    skip_without_box2d,
    tiny_args,
    weights,
)
from scripts import TINY, launcher, load

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import storage
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")  # the checker's
RPO = "rpo_continuous_action"


def flags_for(env, flags=""):
    return f"--env-id odd_envs:{env}-v0 --max-episode-steps 99 --num-workers 0 {flags}"


def train(name, runs, env, flags=""):
    return launcher(name).train(runs, flags_for(env, flags))


def result(folder):
    return read_json(folder / "result.json")


def make(flags):
    return closing(gym_vector.training_envs(rpo.make_env, tiny_args(rpo, flags)))


@each_gymnasium_script
@pytest.mark.parametrize("env", ["Arrays", "FourValues"])
def test_what_step_returns_is_tidied(name, env, tmp_path):
    done = result(train(name, tmp_path, env, "--num-envs 2"))
    assert (done["train_return"], done["eval_return"]) == (10, 10)


@each_gymnasium_script
@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ("BareReset", "", r"reset\(\) must return \(obs, info\)"),
        ("WrongShape", "", "does not fit the space"),
        ("TwoRewards", "", r"one reward.*shape \(2,\)"),
        ("Steady", "--env-kwargs wind=1", "--env-kwargs wind.*unexpected keyword argument 'wind'"),
    ],
)
def test_an_unusable_env_is_refused_and_leaves_no_folder(name, env, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(name, tmp_path, env, flags)
    assert not list(tmp_path.iterdir())


def test_fractions_in_an_integer_space_are_kept_and_gymnasiums_checker_speaks():
    with make("--env-id odd_envs:Fractions-v0") as envs, pytest.warns(UserWarning, match="dtype to be int64"):
        assert envs.reset(seed=0)[0].tolist() == [[2.75, 0, 1]]


def test_integer_actions_are_rounded():
    with make("--env-id odd_envs:Gears-v0 --num-envs 3") as envs:
        envs.reset(seed=0)
        assert envs.step(np.array([[2.999], [0.4], [1.6]]))[1].tolist() == [3, 0, 2]


@each_gymnasium_script
@pytest.mark.parametrize("env", ["Sensor", "Steady --env-kwargs pay=NaN"])
def test_an_env_that_keeps_giving_nan_fails_the_run(name, env, tmp_path, capsys):
    env, _, flags = env.partition(" ")
    with pytest.raises(UserError, match="cut for a NaN or infinite value, and 0 were not"):
        train(name, tmp_path, env, flags)
    folder = only_run(tmp_path)
    assert not (folder / "result.json").exists() and not scalars(folder, "charts/episodic_return")
    assert capsys.readouterr().err.count("Such episodes are cut") == 1
    with pytest.raises(UserError, match="2 of 2 evaluation episodes were cut"):
        evaluate(load(name), folder, "--eval-episodes 2")


@each_gymnasium_script
def test_a_rare_nan_is_counted_and_is_no_score(name, tmp_path):
    folder = train(name, tmp_path, "RareNan", "--num-envs 1 --env-kwargs length=4")
    assert (result(folder)["train_return"], result(folder)["nonfinite_resets"]) == (4, 1)
    assert scalars(folder, "charts/nonfinite_resets")[-1][1] == 1
    assert all(np.isfinite(x).all() for x in weights(folder).values())


def test_a_rare_nan_in_evaluation_is_left_out(capsys):
    args = tiny_args(rpo, "--env-id odd_envs:Steady-v0 --eval-episodes 3")
    with closing(gym_vector.evaluation_envs(rpo.make_env, args, filmed=False)) as envs:
        env, pays = envs.spread.team.first.envs[0].unwrapped, iter([1.0] * 13 + [np.nan] + [1.0] * 10)
        scores = rpo.evaluation.play(envs, lambda _: (setattr(env, "pay", next(pays)), np.zeros((1, 1)))[1], args)
    assert scores.summary() == {"eval_return": 10, "eval_return_std": 0, "episodes": 2, "nonfinite_resets": 1}
    assert "1 of 3 evaluation episodes" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["odd_envs:Camera-v0", "odd_envs:Lopsided-v0", "Pendulum-v1", "Humanoid-v5"])
def test_these_need_no_warning(task, capsys):
    with make(f"--env-id {task}"):
        assert capsys.readouterr().err == ""


@each_gymnasium_script
def test_an_env_that_ignores_its_seed_resumes_with_new_episodes(name, tmp_path, capsys):
    folder = launcher(name).stopped(tmp_path, flags_for("Unseeded", "--num-envs 4 --total-timesteps 192"))
    assert result(resume(load(name), folder))["steps"] >= 192 and "new episodes" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "envs"), [(RPO, 1), ("fasttd3_continuous_action", 2)])
def test_an_env_that_allows_one_instance_to_a_process_is_given_processes(name, envs, tmp_path):
    done = result(train(name, tmp_path, "Lone", f"--num-envs {envs} --eval-episodes 1"))
    assert (done["train_return"], done["eval_return"], odd_envs.Lone.running) == (10, 10, False)


@each_gymnasium_script
def test_env_kwargs_reach_the_env_and_stay_with_the_run(name, tmp_path):
    folder = train(name, tmp_path, "Steady", "--env-kwargs length=4 pay=0.5 --seed 2")
    assert read_json(folder / "config.json")["args"]["env_kwargs"] == {"length": 4, "pay": 0.5}
    assert result(folder)["train_return"] == evaluate(load(name), folder)["eval_return"] == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["a=true", "b=None", "c=(1, 2.5)", "d=8x8", "e='1'"],
            {"a": True, "b": None, "c": [1, 2.5], "d": "8x8", "e": "1"},
        ),
        (['{"a": {"b": 1}}'], {"a": {"b": 1}}),
        (["f=__import__('os').getpid()"], {"f": "__import__('os').getpid()"}),
    ],
)
def test_env_kwargs_are_read_as_values(words, expected):
    assert rpo.parse_args(["--env_kwargs", *words]).env_kwargs == expected
    with pytest.raises(SystemExit, match="2"):
        rpo.parse_args(["--env-kwargs", "wind"])


@pytest.mark.parametrize(
    ("task", "change"),
    [
        ("Pendulum-v1", "env.unwrapped.max_torque = 9"),
        ("Hopper-v5", "env.unwrapped.model.geom_friction[0, 0] = 3"),
        ("dm_control/cartpole-balance-v0", "env.unwrapped.physics.model.jnt_range[0, 1] = 9"),
        ("BipedalWalker-v3", "env.unwrapped.world.gravity = (0, -1)"),
        ("Pendulum-v1 --env-kwargs g=3", "pass"),
    ],
)
def test_envpool_does_not_stand_in_for_a_changed_task(task, change, copy_of):
    skip_without_box2d(task)
    args = tiny_args(rpo, f"--env-id {task} --num-envs 2 --num-workers 0")
    stock = SimpleNamespace(**vars(args) | {"env_kwargs": {}})
    changed = gym_vector.training_envs(copy_of(RPO, wrapping(change)).make_env, args)
    backends = [x.metadata["setup"]["backend"] for x in (gym_vector.training_envs(rpo.make_env, stock), changed)]
    changed.close()
    assert backends == ["envpool", "gymnasium"]


@each_gymnasium_script
def test_the_last_info_is_logged_and_success_becomes_a_rate(name, tmp_path):
    folder = train(name, tmp_path, "Reports", "--num-envs 1 --env-kwargs length=3 --eval-episodes 4")
    assert [x for _, x in scalars(folder, "info/is_success")][:3] == [1, 0, 1]
    assert [x for _, x in scalars(folder, "charts/success_rate")][:3] == pytest.approx([1, 1 / 2, 2 / 3])
    assert {x for _, x in scalars(folder, "info/distance")} == {0.75}
    rate = 1 if name.startswith(("fasttd3", "flashsac")) else 0.5  # which evaluate each episode in an env of its own
    assert scalars(folder, "eval/success_rate")[-1][1] == evaluate(load(name), folder)["success_rate"] == rate
    assert (result(folder)["train_return"], result(folder)["train_success_rate"]) == (3, 0.5)
    assert result(folder)["eval_success_rate"] == rate


def test_a_module_in_the_current_folder_is_found(tmp_path):
    shutil.copy(odd_envs.__file__, tmp_path / "my_envs.py")
    flags = launcher(RPO).argv("runs", "--env-id my_envs:Steady-v0 --num-envs 2 --num-workers 1")
    done = python(ROOT / f"cleanrl/{RPO}.py", *flags, cwd=tmp_path, PYTHONPATH="")
    assert done.returncode == 0 and result(only_run(tmp_path / "runs"))["eval_return"] == 10, done.stderr


@pytest.mark.parametrize("name", [RPO, "ddpg_continuous_action", "ddpg_jax"])
def test_a_slow_env_gets_workers_which_change_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    flags = "--env-id odd_envs:Steady-v0 --num-envs 2 --eval-episodes 0 --env-kwargs delay=0.002"
    slow, alone = (launcher(name).train(tmp_path, f"{flags} {more}") for more in ("", "--num-workers 0"))
    assert [read_json(x / "config.json")["workers"] for x in (slow, alone)] == [1, None] and same_weights(slow, alone)
    with make("--env-id odd_envs:Steady-v0 --num-envs 2") as quick:
        assert not quick.spread.team.workers


def test_an_env_that_workers_cannot_find_stays_in_this_process(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    spec = gym.envs.registration.EnvSpec("ByHand-v0", odd_envs.Steady, kwargs={"delay": 0.002})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with make("--env-id ByHand-v0 --num-envs 2") as envs:
        assert envs.reset(seed=0)[0].shape == (2, 3) and not envs.spread.team.workers


def test_a_worker_does_not_run_a_program_again(tmp_path):
    flags = launcher(RPO).argv("runs", flags_for("Steady", "--num-envs 2 --num-workers 1"))
    lines = f"from cleanrl import {RPO} as rpo", "print('begun')", f"rpo.train(rpo.parse_args({flags}))"
    (tmp_path / "program.py").write_text("\n".join(lines))
    done = python("program.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("begun") == 1 and "workers=1" in done.stdout, done.stderr


def test_a_flag_that_changes_reaches_wrappers_in_workers(copy_of):
    script = copy_of(RPO, wrapping("env = gym.wrappers.TransformReward(env, lambda reward: args.ent_coef)"))
    args = tiny_args(script, "--env-id odd_envs:Steady-v0 --num-envs 2 --num-workers 1")
    with closing(gym_vector.training_envs(script.make_env, args)) as envs:
        envs.reset(seed=0)
        args.ent_coef = 7.0
        assert envs.step(np.zeros((2, 1)))[1].tolist() == [7, 7]


def test_a_worker_that_raises_ends_the_run_with_its_traceback_and_a_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match=r"(?s)odd_envs\.py.*the user's own fault"):
        train(RPO, tmp_path, "Raises", "--num-envs 2 --num-workers 1 --checkpoint-interval 32 --total-timesteps 64")
    folder = only_run(tmp_path)
    assert storage.load_tree(folder / "checkpoint.npz")["step"] == 32 and weights(folder)["optimiser.steps"] == 4
    assert result(resume(rpo, folder))["steps"] == 64


KINDS = {
    "CheetahRun": "playground",
    "Pong-v5": "atari|pqn",
    "MTBench-meta-world-v2-mt10": "multitask",
    "dm_control/walker-run-v0": "continuous_action|ddpg|pixels",
}


@pytest.mark.parametrize("name", TINY)
def test_a_task_of_another_kind_names_its_script(name, tmp_path):
    for task, scripts in KINDS.items():
        if not any(word in name for word in scripts.split("|")):
            with pytest.raises(UserError, match=f"trained by .*({scripts})"):
                launcher(name).train(tmp_path, f"--env-id {task}")


@each_gymnasium_script
@pytest.mark.parametrize("task", ["odd_envs:Steady-v0", "Pendulum-v1", "dm_control/reacher-hard-v0"])
def test_the_fast_preset_cuts_no_episodes_of_a_task_that_it_was_not_tuned_on(name, task):
    assert not getattr(load(name).parse_args(["--preset", "fast", "--env-id", task]), "short_envs", 0)


def test_evaluation_resets_an_env_once_for_each_episode():
    """Counter observes how often it has been reset."""
    args, seen = tiny_args(rpo, "--env-id toy_envs:Counter-v0 --eval-episodes 3"), set()
    with closing(gym_vector.evaluation_envs(rpo.make_env, args, filmed=False)) as envs:
        rpo.evaluation.play(envs, lambda obs: seen.add(obs[0, 0]) or np.array([[0, 1.0]]), args)
    assert seen == {1, 2, 3}
