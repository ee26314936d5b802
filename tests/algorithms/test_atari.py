"""PPO on Atari, against the real emulator."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from helpers import Launcher, evaluate, only_run, python, read_json, resume, same_weights, scalars, weights

from cleanrl import ppo_atari_envpool_xla_jax as atari
from cleanrl_utils import hns
from cleanrl_utils.errors import UserError

TINY = (
    "--no-cuda --num-envs 2 --num-steps 8 --num-minibatches 2 --update-epochs 1 --total-timesteps 48 "
    "--max-episode-steps 10 --eval-episodes 2"
)
PLAIN = "--no-mask-reset-steps --no-bootstrap-time-limits"
# A stand-in for the network where only the bookkeeping is tested: random actions, and values that tell frames apart.
PROBE = SimpleNamespace(apply=lambda _, obs: (np.zeros((len(obs), 4)), obs.astype("int32").sum((1, 2, 3)) % 97 / 10))
ATARI = Launcher(atari, TINY)
argv, tiny_args, train = ATARI.argv, ATARI.args, ATARI.train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("atari"))


def test_the_defaults_are_the_published_ones():
    args = atari.parse_args([])
    args.check()
    published = {"env_id": "Breakout-v5", "learning_rate": 2.5e-4, "clip_coef": 0.1, "ent_coef": 0.01, "vf_coef": 0.5}
    published |= {"total_timesteps": 10_000_000, "update_epochs": 4, "max_episode_steps": 108_000}
    assert (published | {"clip_vloss": False, "repeat_action_probability": 0}).items() <= vars(args).items()
    assert (args.batch_size, args.minibatch_size) == (1024, 256)


def rollouts(args, count):
    games, pool_step = atari.atari.start_games(pool := atari.make_pool(args, args.num_envs, 1))
    gather, batches = jax.jit(partial(atari.collect, pool_step=pool_step, network=PROBE, args=args)), []
    for i in range(count):
        games, batch = jax.device_get(gather(None, games, jax.random.PRNGKey(i)))
        batches.append({name: x.reshape(args.num_steps, len(pool), *x.shape[1:]) for name, x in batch.items()})
    return batches


@pytest.mark.parametrize("flags", ["", PLAIN])
def test_masks_targets_and_scores_match_a_plain_loop_on_a_second_emulator(flags):
    args = tiny_args(f"--num-envs 3 --num-steps 50 --total-timesteps 1e4 --max-episode-steps 150 {flags}")
    pool, seen = atari.make_pool(args, 3, 1), set()
    obs, info = pool.reset()
    lives, resetting, scores = info["lives"].copy(), [False] * 3, [0.0] * 3
    for batch in rollouts(args, 12):
        deltas, cuts = np.zeros((2, 50, 3))
        for t in range(50):
            assert np.array_equal(batch["obs"][t], obs)
            values = PROBE.apply(None, obs)[1]
            obs, rewards, terminated, truncated, info = pool.step(batch["actions"][t])
            for i, next_value in enumerate(PROBE.apply(None, obs)[1]):
                events = {"game over": info["terminated"][i], "life": info["lives"][i] < lives[i], "cap": truncated[i]}
                event = next((name for name, happened in events.items() if happened), None)
                assert bool(event) == (terminated[i] or truncated[i])
                bootstrap = not event or (event == "cap" and not flags)
                deltas[t, i], cuts[t, i] = rewards[i] + 0.99 * bootstrap * next_value - values[i], bool(event)
                assert batch["counts"][t, i] == (bool(flags) or not resetting[i])
                scores[i] += info["reward"][i]
                assert batch["finished"][t, i] == (event == "game over" or truncated[i])
                if batch["finished"][t, i]:
                    assert (batch["scores"][t, i], batch["lengths"][t, i]) == (scores[i], info["elapsed_step"][i])
                    seen.add("points" if scores[i] else None)
                    scores[i] = 0
                lives[i], resetting[i] = info["lives"][i], bool(event)
                seen.add(event)
        for t in reversed(range(49)):
            deltas[t] += 0.99 * 0.95 * (1 - cuts[t]) * deltas[t + 1]
        np.testing.assert_allclose(batch["advantages"], deltas, atol=1e-4)
        np.testing.assert_allclose(batch["returns"], deltas + batch["values"], atol=1e-4)
    assert seen == {None, "life", "game over", "cap", "points"}


def test_the_learner_sees_clipped_rewards_and_the_log_whole_ones():
    (batch,) = rollouts(
        tiny_args("--env-id SpaceInvaders-v5 --num-steps 200 --total-timesteps 400 --max-episode-steps 200"), 1
    )
    assert batch["rewards"].max() == 1 and (batch["scores"][-1] >= 5 * batch["rewards"].sum(0)).all()


@pytest.mark.parametrize(("flags", "value_loss"), [("", 0.25 * (1 + 0.25)), ("--clip-vloss", 0.25 * (1.9**2 + 0.25))])
def test_the_loss_worked_out_by_hand(flags, value_loss):
    """Ratios 2 and 1 with standardised advantages +1 and -1. The third sample is a reset step, and changes nothing."""
    network = SimpleNamespace(apply=lambda params, _: params)
    params = np.zeros((3, 2), np.float32), np.array([1, 0.5, 7], np.float32)
    batch = {"obs": 0, "counts": [True, True, False], "actions": [0, 1, 0], "log_probs": np.log([0.25, 0.5, 1e-30])}
    batch |= {"advantages": [5.0, 1, 99], "returns": [2.0, 0, 99], "values": [0, 0.5, 99]}
    batch = {name: jax.numpy.array(x) for name, x in batch.items()}
    grads, metrics = jax.grad(atari.compute_loss, has_aux=True)(params, batch, network, tiny_args(flags))
    policy_loss, entropy = -(1.1 - 1) / 2, np.log(2)
    expected = [policy_loss - 0.01 * entropy + 0.5 * value_loss, policy_loss, value_loss, entropy, (1 - np.log(2)) / 2]
    assert [metrics[name] for name in ("loss", "policy_loss", "value_loss", "entropy", "approx_kl")] == pytest.approx(
        expected, rel=1e-5
    )
    assert grads[0][1].any() and not grads[0][2].any() and grads[1][1] and not grads[1][2]


@pytest.mark.parametrize(("size", "channels", "kernel", "stride"), [(84, 4, 8, 4), (20, 32, 4, 2), (9, 64, 3, 1)])
def test_the_matrix_products_are_the_convolutions_that_a_gpu_gets(monkeypatch, size, channels, kernel, stride):
    rng = np.random.default_rng(0)
    inputs = [
        rng.normal(size=shape).astype("f") for shape in ((2, size, size, channels), (kernel, kernel, channels, 5))
    ]
    as_products = atari.convolve(*inputs, stride)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(as_products, atari.convolve(*inputs, stride), atol=2e-4)
    assert as_products[1, 1, 0, 3] == pytest.approx(
        (inputs[0][1, stride:][:kernel, :kernel] * inputs[1][..., 3]).sum(), abs=1e-3
    )


@pytest.mark.slow
def test_all_57_games_start():
    assert len(hns.reference()) == 57
    for game in hns.reference():
        pool = atari.make_pool(tiny_args(f"--env-id {game}-v5"), 1)
        pool.reset()
        assert pool.step(np.zeros(1, int))[0].shape == (1, 4, 84, 84)


def test_each_game_is_logged_once_with_the_published_tags(finished):
    assert scalars(finished, "charts/episodic_length") == [(19, 10), (20, 10), (41, 10), (42, 10)]
    assert scalars(finished, "charts/avg_episodic_length") == [(32, 10), (48, 10)]  # none before a game has ended
    assert [x for _, x in scalars(finished, "charts/learning_rate")] == pytest.approx(
        [2.5e-4, 2.5e-4 * 2 / 3, 2.5e-4 / 3]
    )
    assert {"sticky_actions": 0, "time_limit": 10}.items() <= read_json(finished / "config.json").items()


@pytest.mark.slow
def test_filming_changes_nothing_and_the_video_is_in_colour(finished, tmp_path):
    done = python("-X", "importtime", atari.__file__, *argv(tmp_path, "--capture-video --eval-interval 16"))
    assert done.returncode == 0 and same_weights(only_run(tmp_path), finished)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    with imageio.get_reader(only_run(tmp_path) / "videos/step-48.mp4") as reader:
        frames = np.array(list(reader.iter_data()), float)
    assert frames.shape == (10, 210, 160, 3) and np.ptp(frames, axis=3).max() > 100
    assert abs(frames[-1] - frames[0]).max() > 40


@pytest.mark.slow
def test_eager_training_matches_compiled(tmp_path, monkeypatch):
    """With a smooth activation: rounding can flip a ReLU whose input is next to 0, and Adam then magnifies that."""
    monkeypatch.setattr(atari.nn, "relu", jax.nn.silu)
    eager, compiled = (weights(train(tmp_path, f"{x} --eval-episodes 0")) for x in ("--no-compile", "--compile"))
    for name in compiled:
        np.testing.assert_allclose(eager[name], compiled[name], atol=1e-5, err_msg=name)


def test_resuming_restores_the_learner_and_target_kl_skips_epochs(tmp_path, capsys):
    folder = resume(atari, ATARI.stopped(tmp_path, "--update-epochs 3 --target-kl 1e-30 --learning-rate 0.002", 1))
    assert "new episodes" not in capsys.readouterr().out and weights(folder)["adam.1.0.count"] == 3 * 2
    assert [step for step, _ in scalars(folder, "losses/loss")] == [16, 32, 48]


def test_evaluation_plays_whole_games_and_stops_at_the_cap(finished):
    assert evaluate(atari, finished)["eval_return"] == read_json(finished / "result.json")["eval_return"]
    result = evaluate(atari, finished, "--eval-episodes 5 --max-episode-steps 400 --eval-sampling")
    assert result["episodes"] == 5 and 0 < result["eval_return"] < 6


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_render_plays_in_a_window(finished):
    shown = python(atari.__file__, "--evaluate", finished, "--render", prefix=("xvfb-run", "-a"))
    assert shown.returncode == 0 and json.loads(shown.stdout.splitlines()[-1])["episodes"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id BreakoutNoFrameskip-v4", "--env-id.*try Breakout-v5"),
        ("--env-id CartPole-v1", "not one of EnvPool's games"),
        ("--num-minibatches 3", "--num-minibatches must divide"),
        ("--repeat-action-probability 2", "--repeat-action-probability"),
        ("--num-steps 1e6 --total-timesteps 1e12", "GB.*lower --num-envs"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, flags)
    assert not list(tmp_path.iterdir())
