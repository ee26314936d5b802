"""What fasttd3_multitask.py adds to the learner, and its runs on EnvPool's Meta-World."""

import json
import shutil
import weakref

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, TINY
from helpers import (
    ROOT,
    Launcher,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    transitions,
    weights,
)
from test_fasttd3_training import LOCAL

from cleanrl import fasttd3_multitask as fasttd3
from cleanrl_utils.envs import metaworld
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.errors import UserError

MT10 = "MTBench-meta-world-v2-mt10"
MULTITASK = Launcher(fasttd3, f"{TINY} --env-id {MT10} --num-envs 10 --num-eval-envs 10")
argv, tiny_args, train = MULTITASK.argv, MULTITASK.args, MULTITASK.train
TEN = fasttd3.TASK_SETS[MT10]


def test_the_presets_and_task_sets_are_the_published_ones():
    suite = {
        "num_envs": 4096,
        "buffer_size": 2048,
        "num_steps": 8,
        "gamma": 0.97,
        "v_max": 10,
        "compile_mode": "default",
    }
    assert (suite | {"reward_normalization": True}).items() <= vars(fasttd3.parse_args([])).items()
    mt50 = fasttd3.parse_args(["--env_name", "MTBench-meta-world-v2-mt50"])
    assert (mt50.num_envs, mt50.gamma) == (8192, 0.99)
    ten, fifty = fasttd3.TASK_SETS.values()
    assert len(set(ten)) == 10 and len(set(fifty)) == 50 and set(ten) < set(fifty)
    assert all(pools.task_name(f"MetaWorld/{task}-v3") for task in fifty)


@pytest.mark.parametrize(("v_min", "limit"), [(0, 10), (-4, 4), (-20, 10)])
def test_scaled_returns_fit_the_nearer_end_of_the_support_unless_it_is_zero(v_min, limit):
    (args := fasttd3.parse_args(["--preset", "fast", f"--v-min={v_min}"])).check()
    assert fasttd3.Agent(49, 4, args).reward_scaler.support_limit == limit


def test_each_tasks_rewards_are_scaled_by_its_own_envs():
    """Task 0 has returns 1, 3, 5 and 7, and task 1 has -40 and -42. The second is limited by the support."""
    scaler, one_hot = fasttd3.RewardScaler(2, support_limit=10), torch.eye(2)[[0, 1, 0]]
    for returns in ([1.0, -42, 3], [7.0, -40, 5]):
        scaler.update(torch.tensor(returns), one_hot)
    assert scaler.var.tolist() == pytest.approx([5, 1]) and scaler.largest.tolist() == [7, 42]
    assert scaler(torch.ones(3), one_hot).tolist() == pytest.approx([5**-0.5, 1 / 4.2, 5**-0.5])


def test_the_embedding_replaces_a_normalised_one_hot_and_learns_only_its_row():
    embedding = fasttd3.TaskEmbedding(tiny_args("--task-embedding-dim 16"))
    obs = torch.cat([torch.randn(2, 39), (torch.eye(10)[[7, 2]] - 0.1) / 0.31], dim=1)
    seen = embedding(obs)
    assert torch.equal(seen, torch.cat([obs[:, :39], embedding.table[[7, 2]]], dim=1))
    seen.sum().backward()
    assert embedding.table.grad.any(1).nonzero().flatten().tolist() == [2, 7]
    assert embedding.table.norm(dim=1).tolist() == pytest.approx([1] * 10)


def test_envs_match_bare_pools_through_an_episode_end():
    envs = metaworld.training_envs(TEN, tiny_args("--num-envs 12 --max-episode-steps 3"), CPU)
    steps = transitions(envs, 7, 0.3)
    assert steps["obs"][0, :, 39:].argmax(1).tolist() == [*range(10), 0, 1]
    assert set(steps["ended"].int().argmax(0).tolist()) == {0, 1, 2} and not steps["terminated"].any()
    seed = int(np.random.default_rng([1, 0, 1, 0]).integers(2**31, size=12)[11])
    bare = pools.make("MetaWorld/DoorOpen-v3", [seed], partially_observable=False)
    obs, goals = bare.reset()[0], set()
    for t in range(7):
        next_obs, reward, *_ = bare.step(np.full((1, 4), 0.3, "f"))
        ours = [*steps["obs"][t, 11, :39], *steps["next_obs"][t, 11, :39], steps["rewards"][t, 11]]
        np.testing.assert_allclose(ours, [*obs[0], *next_obs[0], *reward], atol=1e-6)
        goals.add(tuple(obs[0, 36:]))
        obs = bare.reset()[0] if steps["ended"][t, 11] else next_obs
    assert len(goals) == 3 and set(steps["lengths"].flatten().tolist()) == {0, 3}


def test_success_is_counted_once_and_per_task():
    """A hand that moves to the goal solves Reach, and not the tasks that need an object to be picked up."""
    args = tiny_args("--max-episode-steps 80 --eval-episodes 18")
    envs = metaworld.evaluation_envs(TEN, args, False, CPU)
    scores = fasttd3.score(
        lambda obs: torch.nn.functional.pad(20 * (obs[:, 36:39] - obs[:, :3]), (0, 1)), envs, args, []
    )
    rates, steps = fasttd3.task_successes(scores, TEN), scores.numbers["steps_to_success"]
    assert len(steps) == 18 and scores.numbers["is_success"][[7, 17]].all() and (steps[[7, 17]] < 80).all()
    assert (rates["success_rate/Reach"], rates["success_rate/PickPlace"], steps[5]) == (1, 0, 80)
    assert rates.pop("success_rate") == pytest.approx(sum(rates.values()) / 10)


def test_old_simulators_are_dropped_before_new_ones_are_built(tmp_path, monkeypatch):
    alive, counts, build = weakref.WeakSet(), [], metaworld.MetaWorld.__init__

    def counted(sim, *inputs):
        counts.append(len(alive))
        alive.add(sim)
        build(sim, *inputs)

    monkeypatch.setattr(metaworld.MetaWorld, "__init__", counted)
    train(tmp_path, "--num-eval-envs 2 --eval-interval 4")
    assert counts == [0, 1, 1, 1]  # only the training envs


def test_a_run_logs_each_tasks_success_and_evaluation_changes_nothing(tmp_path, capsys):
    folder = train(tmp_path, "--eval-interval 6 --export-onnx")
    assert "not comparable" in capsys.readouterr().out and same_weights(folder, train(tmp_path, "--eval-episodes 0"))
    assert [step for step, _ in scalars(folder, "eval/success_rate/WindowOpen")] == [60, 120]
    assert scalars(folder, "eval_avg_return") == scalars(folder, "eval/success_rate")
    state = weights(resume(fasttd3, folder, "--total-timesteps 14 --eval-episodes 0"))
    assert state["agent.reward_scaler.count"].tolist() == [14] * 10 and state["critic.steps"] == 22
    online, target = (state[f"agent.{name}.embedding.table"] for name in ("critics", "targets"))
    assert not np.array_equal(online, target) and np.linalg.norm(online, axis=1).max() < 1 + 1e-6
    assert len(evaluate(fasttd3, folder)) == 3 + 1 + 10


@pytest.mark.slow
def test_the_video_shows_every_task(tmp_path):
    done = python(fasttd3.__file__, *argv(tmp_path, "--capture-video --max-episode-steps 9"))
    assert done.returncode == 0, done.stderr
    with imageio.get_reader(only_run(tmp_path) / "videos/step-120.mp4") as reader:
        frames = np.array(list(reader.iter_data()), float)
    assert frames.shape == (3, 2 * 128, 5 * 128, 3) and frames[0, 128:, -128:].std() > 10


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs a virtual screen")
def test_the_window_and_the_simulator_can_both_draw(tmp_path):
    flags = ["--evaluate", train(tmp_path), "--render", "--eval-episodes", 2]
    done = python(fasttd3.__file__, *flags, prefix=["xvfb-run", "-a"])
    assert done.returncode == 0 and json.loads(done.stdout.splitlines()[-1])["episodes"] == 2, done.stderr


@pytest.mark.slow
def test_mt50_trains_compiled_as_it_does_eagerly(tmp_path):
    flags = "--env-id MTBench-meta-world-v2-mt50 --num-envs 50 --eval-episodes 0 --total-timesteps 13"
    eager, compiled = (weights(train(tmp_path, f"{flags} {mode}")) for mode in ("--no-compile", "--compile"))
    for name, array in eager.items():
        np.testing.assert_allclose(compiled[name], array, atol=1e-3, rtol=1e-3, err_msg=name)


@pytest.mark.slow
def test_two_processes_share_each_tasks_reward_statistics(tmp_path):
    done = python("-m", "torch.distributed.run", *LOCAL, fasttd3.__file__, *argv(tmp_path), cwd=ROOT)
    assert json.loads(done.stdout.splitlines()[-1]) == read_json(only_run(tmp_path) / "result.json"), done.stderr
    assert weights(only_run(tmp_path))["agent.reward_scaler.count"].tolist() == [2 * 12] * 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id MT10", "must be MTBench-meta-world-v2-mt10 or"),
        ("--num-envs 9", "at least the number of tasks"),
        ("--num-envs 1e5", "GB.*--num-envs"),
        ("--max-episode-steps 501", "from 1 to 500"),
        ("--task-embedding-dim 0", "--task-embedding-dim"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, flags)
    assert not list(tmp_path.iterdir())
