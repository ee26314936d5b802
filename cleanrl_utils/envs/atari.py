"""Atari on EnvPool, with a step that can be compiled into a rollout.

A lost life ends an episode but not the game. The step after an episode's end ignores its action and returns the next
start: EnvPool's compiled interface has no other mode.
"""

import difflib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils import _spaces, export, machine, screen
from cleanrl_utils.envs import _names, pixels
from cleanrl_utils.errors import UserError
from cleanrl_utils.evaluation import Scores

_FPS = 60 / 4


def make(env_id: str, seeds: list[int], **options: Any) -> Any:
    """A pool with an emulator for each seed."""
    import envpool

    if not pixels.is_game(env_id):
        close = ", ".join(difflib.get_close_matches(env_id, pixels._games(), cutoff=0.5) or ["Breakout-v5"])
        raise UserError(
            f"--env-id {env_id} is not one of EnvPool's games; try {close}{_names.whose(env_id, but='atari')}"
        )
    threads = min(len(seeds), machine.cores())
    return envpool.make_gymnasium(env_id, num_envs=len(seeds), num_threads=threads, env_seed=seeds, **options)


def spaces(pool: Any, args: Any) -> _spaces.Spaces:
    """For a run to record. With --evaluate, the game must fit that run's."""
    own = _spaces.describe(pool.observation_space, pool.action_space)
    if args.evaluate:
        _spaces.recorded_or(lambda: own, args)
        _spaces.require_fit(args.evaluate, own, "--evaluate")
    return own


class Games(NamedTuple):
    """What one step hands to the next."""

    handle: Array  # EnvPool's; passing it along keeps the steps in order
    obs: Array  # uint8 [env, 4, 84, 84]
    ended: Array  # the next step of these envs is a reset
    lives: Array
    scores: Array  # of the game so far, unclipped
    lengths: Array


def start_games(pool: Any) -> tuple[Games, Any]:
    """The first observations, and the pool's step function for compiled code."""
    obs, info = pool.reset()
    handle, _, _, pool_step = pool.xla()
    zeros = partial(np.zeros, len(pool))
    arrays: Any = handle, obs, zeros(bool), info["lives"], zeros(np.float32), zeros(np.int32)
    return Games(*arrays), pool_step


def step_games(games: Games, actions: Array, pool_step: Any) -> tuple[Games, dict[str, Array]]:
    """One step of every game, inside a compiled function."""
    handle, (obs, rewards, terminated, truncated, info) = pool_step(games.handle, actions)
    game_over = info["terminated"] > 0
    real = ~games.ended  # not a reset step
    scores = games.scores + info["reward"]
    lengths = games.lengths + real
    finished = real & (game_over | truncated)
    step = {"rewards": rewards, "ended": terminated | truncated, "real": real}
    step["timed_out"] = truncated & ~game_over & (info["lives"] >= games.lives)
    step |= {"finished": finished, "scores": scores, "lengths": lengths}
    scores = jnp.where(finished, 0, scores)
    lengths = jnp.where(finished, 0, lengths)
    return Games(handle, obs, step["ended"], info["lives"], scores, lengths), step


def info(steps: dict[str, Array]) -> dict[str, Any]:
    """What a run records of some steps: the games that ended, with their unclipped scores."""
    return {"episode": {"r": steps["scores"], "l": steps["lengths"]}, "_episode": steps["finished"]}


def play(pool: Any, act: Callable[[np.ndarray], np.ndarray], videos: Sequence[Path], window: bool) -> Scores:
    """One whole game in each env. The first is filmed or shown."""
    obs = pool.reset()[0].copy()
    scores, lengths = np.zeros((2, len(pool)))
    playing = np.ones(len(pool), bool)
    with export.video(videos[0], _FPS) if videos else screen.frames_window(_FPS) if window else nullcontext() as show:
        while playing.any():
            if show and playing[0]:
                show(pool.render([0])[0])
            frames, _, _, truncated, outcome = pool.step(act(obs)[playing], np.flatnonzero(playing))
            ids = outcome["env_id"]
            obs[ids] = frames
            scores[ids] += outcome["reward"]
            lengths[ids] += 1
            playing[ids] = ~truncated & (outcome["terminated"] == 0)
    return Scores(scores, lengths, np.arange(len(pool)), {})
