"""EnvPool beside the simulator that it stands in for, on every task that `--env-backend auto` may hand to it.

Their random numbers differ, so each plays many short episodes with random actions, and the distributions are compared.
"""

from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import skip_without_box2d, tiny_args

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.envs import DISCRETE, Takes, finite_bounds, gym_vector, last_observations
from cleanrl_utils.envs.envpool import compared

EPISODES, STEPS = 64, 60


def episodes(envs, convert=np.asarray):
    """For each episode: its start, the mean and spread of each observation, its mean reward and its length."""
    rng, space, rounds = np.random.default_rng(0), envs.single_action_space, []
    low, high = ([-0.5], [space.n - 0.5]) if isinstance(space, DISCRETE) else finite_bounds(space, 1)
    for number in range(EPISODES // envs.num_envs):
        start = np.array(envs.reset(seed=1, options={"round": number})[0])
        playing, rows = np.ones(envs.num_envs, bool), []
        while playing.any() and len(rows) < STEPS:
            obs, rewards, terminated, truncated, info = envs.step(
                convert(rng.uniform(low, high, (len(start), len(low))))
            )
            row = np.column_stack([np.asarray(last_observations(obs, info)), np.asarray(rewards)])
            rows.append(np.where(playing[:, None], row, np.nan))
            playing &= ~np.asarray(terminated | truncated)
        obs, rewards = np.array(rows)[..., :-1], np.array(rows)[..., -1:]
        columns = {"start": start, "observation": np.nanmean(obs, 0), "spread": np.nanstd(obs, 0)}
        rounds.append(columns | {"reward": np.nanmean(rewards, 0), "length": np.isfinite(rewards).sum(0)})
    return {name: np.concatenate([x[name] for x in rounds], dtype=float) for name in rounds[0]}


def differences(first, second):
    """Columns whose means, or mean deviations, differ by six standard errors, by a fifth, and by more than rounding."""
    found = []
    for name in first:
        pair = first[name], second[name]
        for kind, (a, b) in {"mean": pair, "deviation": [abs(x - np.median(x, 0)) for x in pair]}.items():
            gap, size = abs(a.mean(0) - b.mean(0)), np.maximum(abs(a).mean(0), abs(b).mean(0))
            error = np.sqrt((a.var(0, ddof=1) + b.var(0, ddof=1)) / EPISODES)
            for i in np.flatnonzero((gap > 6 * error) & (gap > size / 5) & (gap > 1e-3)):
                found.append(f"{name}[{i}] {kind}: {a[:, i].mean():.3g} against {b[:, i].mean():.3g}")
    return found


def on_gymnasium(task, backend):
    args = tiny_args(rpo, f"--env-id {task} --rescale-actions --env-backend {backend} --num-envs 4 --num-workers 0")
    with closing(gym_vector.training_envs(rpo.make_env, args, takes=Takes((Box, *DISCRETE)))) as envs:
        return episodes(envs)


QUICK = ("Humanoid-v4", "dm_control/cartpole-two_poles-v0", "CartPole-v1", "Acrobot-v1", "LunarLander-v3")
DIFFERING = ["dm_control/cartpole-two_poles-v0", "dm_control/cartpole-three_poles-v0"]


@pytest.mark.parametrize(
    "task", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in compared.TASKS + DIFFERING]
)
def test_auto_hands_over_a_gymnasium_task_only_if_it_is_the_same(task):
    skip_without_box2d(task)
    found = differences(on_gymnasium(task, "gymnasium"), on_gymnasium(task, "envpool"))
    assert bool(found) == (task in DIFFERING), found  # so the comparison can tell
