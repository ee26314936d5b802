"""On EnvPool, a resumed run goes on with the very episodes that it was in."""

import jax
import numpy as np
import pytest
from helpers import read_json, resume, same_weights, scalars, skip_without_box2d, stopping
from scripts import launcher, load

from cleanrl_utils import storage
from cleanrl_utils.envs import atari
from cleanrl_utils.envs.envpool.tape import Tape

SHORT = "--env-backend envpool --num-envs 3 --num-steps 16 --total-timesteps 384"
RUNS = {
    "cartpole": ("ppo", f"{SHORT} --env-id CartPole-v1 --max-episode-steps 25"),
    "lander": ("ppo", f"{SHORT} --env-id LunarLander-v3 --max-episode-steps 25"),
    "walker": ("rpo_continuous_action", f"{SHORT} --env-id dm_control/walker-run-v0 --max-episode-steps 25 --stagger"),
    "hopper": ("rpo_continuous_action", f"{SHORT} --env-id Hopper-v5 --max-episode-steps 25"),
    "fasttd3": ("fasttd3_continuous_action", "--env-backend envpool --max-episode-steps 3 --total-timesteps 12"),
    "metaworld": ("fasttd3_multitask", "--max-episode-steps 3 --total-timesteps 12"),
    "atari": ("ppo_atari_envpool", "--env-id Breakout-v5 --max-episode-steps 27 --total-timesteps 128"),
    "atari_jax": ("ppo_atari_envpool_xla_jax", "--max-episode-steps 27 --total-timesteps 128"),
}


@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * (x == "atari_jax")) for x in RUNS])
def test_a_run_that_is_stopped_twice_ends_as_an_unbroken_one(case, tmp_path, capsys):
    name, flags = RUNS[case]
    skip_without_box2d(flags)
    flags += " --eval-episodes 0"
    folder = launcher(name).stopped(tmp_path / "cut", flags, iteration=4)
    with stopping(6):
        resume(load(name), folder)
    resume(load(name), folder)
    whole = launcher(name).train(tmp_path, flags)
    assert read_json(folder / "config.json")["backend"] == "envpool"
    assert "new episodes" not in capsys.readouterr().out
    assert same_weights(folder, whole)
    assert scalars(folder, "charts/episodic_return") == scalars(whole, "charts/episodic_return") != []


def through_a_file(state, tmp_path):
    storage.save_tree(tmp_path / "state.npz", state)
    return storage.load_tree(tmp_path / "state.npz", exact=True)


def breakout(**options):
    game = atari.Game("Breakout-v5", load("ppo_atari_envpool").Args(), episodic_life=True, **options)
    return atari.AtariBridge(game, 2, (1,), None)


def test_a_game_goes_on_after_lost_lives_and_earlier_games(tmp_path):
    first, second = breakout(), breakout()
    actions = np.random.default_rng(0).integers(4, size=(700, 2))
    first.reset(seed=3)
    for row in actions[:400]:
        first.step(row)
    assert first.tape.later_resets and first.tape.opening.min() > 5
    second.load_state_dict(through_a_file(first.state_dict(), tmp_path))
    assert second.reset()[1] == {"continued": True}
    for row in actions[400:]:
        np.testing.assert_equal(first.step(row), second.step(row))


def test_so_does_one_in_a_compiled_rollout(tmp_path):
    def rollouts(history, step, actions):
        games, pool_step = history.start(lambda seed: atari.make("Breakout-v5", [seed, 7], episodic_life=True), step)
        roll = jax.jit(lambda games, rows: jax.lax.scan(lambda x, a: atari.step_games(x, a, pool_step), games, rows))
        for rows in actions:
            games, steps = roll(games, rows)
            history.add(games, steps | {"actions": rows})
            yield jax.device_get((games[1:], steps))

    actions = np.random.default_rng(0).integers(4, size=(7, 100, 2), dtype=np.int32)
    first, second = atari.History(2), atari.History(2)
    unbroken = rollouts(first, 0, actions)
    for _ in range(4):
        next(unbroken)
    assert first.tape.later_resets and first.tape.opening.min() > 5
    second.load_state_dict(through_a_file(first.state_dict(), tmp_path))
    np.testing.assert_equal(list(rollouts(second, 800, actions[4:])), list(unbroken))


def test_sticky_actions_get_new_episodes(tmp_path, capsys):
    first, second = (breakout(repeat_action_probability=0.25) for _ in range(2))
    first.reset(seed=3)
    second.load_state_dict(through_a_file(first.state_dict(), tmp_path))
    assert "new episodes" in capsys.readouterr().out


def test_only_unfinished_episodes_are_kept():
    tape = Tape(2)
    for step in range(1, 11):
        tape.step(np.full(2, step))
        tape.reset(np.flatnonzero([step % 3 == 0, step % 7 == 0]))
    saved = tape.state_dict()
    assert saved["actions"][:, 0].tolist() == [8, 9, 10]
    assert (saved["began"].tolist(), saved["opening"].tolist()) == ([2, 0], [4, 2])
