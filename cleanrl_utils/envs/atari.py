"""Atari's games on EnvPool: as a vector env, and as a step that JAX can compile into a rollout."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils import export
from cleanrl_utils.envs.common import screen, task_kinds
from cleanrl_utils.envs.common.bridge import NEW_EPISODES, Bridge
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.envpool.tape import Tape
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.evaluation import Scores
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_spaces

Array = Any  # JAX's, which a torch script does not import
_FPS = 60


def make(env_id: str, seeds: list[int], **options: Any) -> Any:
    """A pool with an emulator for each seed."""
    if not pools.is_game(env_id):
        close = ", ".join(difflib.get_close_matches(env_id, pools.games(), cutoff=0.5) or ["Breakout-v5"])
        raise UserError(
            f"--env-id {env_id} is not one of EnvPool's games; try {close}{task_kinds.whose(env_id, but='atari')}"
        )
    return pools.make(env_id, seeds, **options)


def _play_again(pool: Any, tape: Tape, saved: dict[str, Any], obs: np.ndarray, resets_are_steps: bool) -> bool:
    """Bring a new pool and its first `obs` to where the saved games stood. Sticky actions cannot be repeated."""
    if pool.config["repeat_action_probability"] or saved["obs"].shape != obs.shape:
        return False

    def take(outcome: tuple[Any, ...]) -> None:
        obs[outcome[-1]["env_id"]] = outcome[0].reshape(-1, *obs.shape[1:])

    def next_life(ids: np.ndarray) -> None:
        if not resets_are_steps:
            take(pool.step(np.zeros(len(ids), np.int32), ids))

    tape.play(saved["tape"], lambda ids: take(pool.reset(ids)), lambda *inputs: take(pool.step(*inputs)), next_life)
    return np.array_equal(obs, saved["obs"])


class Game(gym.Env):
    """Stands for an Atari game, all of whose envs are one pool. `options` are EnvPool's, under --env-kwargs."""

    def __init__(self, env_id: str, args: object, **options: Any) -> None:
        settings = Settings.of(args)
        refusal = "--env-kwargs cannot set the time limit; give --max-episode-steps"
        require("max_episode_steps" not in settings.env_kwargs, refusal)
        self.env_id = env_id
        self.options = options | settings.env_kwargs
        if settings.max_episode_steps:
            self.options["max_episode_steps"] = min(settings.max_episode_steps, 2**31 - 2)
        with pools.library() as envpool:
            known = envpool.make_spec(env_id).config._asdict()
            if unknown := self.options.keys() - known.keys():
                raise UserError(f"--env-kwargs {min(unknown)}: EnvPool's games take {', '.join(known)}")
            try:
                spec = envpool.make_spec(env_id, **self.options)
            except TypeError:
                raise UserError(
                    f"--env-kwargs {settings.env_kwargs}: a value has another type than EnvPool's"
                ) from None
        self.config = spec.config
        self.observation_space = spec.gymnasium_observation_space
        self.action_space = spec.gymnasium_action_space


class AtariBridge(Bridge):
    """Flat uint8 observations. No step that the script sees is a reset.

    A score is that of a whole game, unclipped. With `episodic_life`, a lost life ends an episode only in training.
    """

    def __init__(self, game: Game, count: int, stream: tuple[int, ...], render_mode: str | None) -> None:
        pixels = gym.spaces.Box(0, 255, (math.prod(game.observation_space.shape or ()),), np.uint8)
        setup = {"backend": "envpool", "time_limit": game.config.max_episode_steps}
        setup["sticky_actions"] = game.config.repeat_action_probability
        super().__init__(count, pixels, game.action_space, stream, **setup)
        self.metadata["raw_observation_space"] = game.observation_space
        self.game = game
        self.options = game.options | ({"render_mode": "rgb_array"} if render_mode else {})
        self.pool: Any = None
        self.scores = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.lives = np.zeros(count, np.int64)
        self.tape = Tape(count)
        self.obs: np.ndarray | None = None

    def start_all(self) -> np.ndarray:
        seeds = np.random.SeedSequence([self.seed, *self.stream, self.round]).generate_state(self.num_envs) >> 1
        self.pool = make(self.game.env_id, seeds.tolist(), **self.options)
        self.scores[:] = 0
        self.lengths[:] = 0
        self.tape = Tape(self.num_envs)
        self.obs = self._begun(*self.pool.reset())
        return self.obs

    def _begun(self, frames: np.ndarray, *rest: Any) -> np.ndarray:
        outcome = rest[-1]
        self.lives[outcome["env_id"]] = outcome["lives"]
        return frames[np.argsort(outcome["env_id"])].reshape(len(frames), -1)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = actions.astype(np.int32)
        self.tape.step(actions)
        frames, rewards, stopped, timed_out, outcome = self.pool.step(actions)
        obs = frames.reshape(self.num_envs, -1)
        over = outcome["terminated"] > 0
        splits_lives = self.game.config.episodic_life and self.stream[-1]
        terminated = over | ((outcome["lives"] < self.lives) & (stopped | timed_out) & bool(splits_lives))
        self.lives[:] = outcome["lives"]
        self.scores += outcome["reward"]
        self.lengths += 1
        self.steps += 1
        info: dict[str, Any] = {}
        if len(ids := np.flatnonzero(stopped | timed_out)):
            finished = over | timed_out
            info = {"final_obs": obs, "_final_obs": terminated | timed_out, "_episode": finished}
            info["episode"] = {"r": self.scores.copy(), "l": self.lengths.copy()}
            self.scores[finished] = 0
            self.lengths[finished] = 0
            obs = obs.copy()
            # The step after an end is EnvPool's own reset. Unlike reset(), it goes on with a game that has lives left.
            obs[ids] = self._begun(*self.pool.step(np.zeros(len(ids), np.int32), ids.astype(np.int32)))
            self.tape.reset(ids, afresh=finished[ids])
        self.obs = obs
        return obs, rewards.astype(float), terminated, timed_out, info

    def save_episodes(self) -> dict[str, Any] | None:
        counters = {name: getattr(self, name) for name in ("obs", "scores", "lengths", "lives")}
        return None if self.obs is None else {"tape": self.tape.state_dict(), **counters}

    def restore_episodes(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        if not saved:
            return None
        obs = self.start_all()
        if not _play_again(self.pool, self.tape, saved, obs, resets_are_steps=False):
            return None
        for name in ("scores", "lengths", "lives"):
            getattr(self, name)[:] = saved[name]
        return obs

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        fps = _FPS / self.game.config.frame_skip
        with export.video(video, fps) if video else screen.frames_window(fps) as show:
            yield lambda: show(self.pool.render([0])[0])

    def close_extras(self, **kwargs: object) -> None:
        self.pool = None


# For a rollout that JAX compiles. The step after an episode's end ignores its action and returns the next start:
# EnvPool's compiled interface has no other mode.


def spaces(pool: Any, args: object) -> run_spaces.Spaces:
    """For a run to record. With --evaluate, the game must fit that run's."""
    own = run_spaces.describe(pool.observation_space, pool.action_space)
    if run := Settings.of(args).evaluate:
        run_spaces.recorded_or(lambda: own, run)
        run_spaces.require_fit(run, own, "--evaluate")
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
    from envpool.python.lax import XlaMixin  # the pool lacks it if a torch script was first to import EnvPool

    obs, info = pool.reset()
    handle, _, _, pool_step = XlaMixin.xla(pool)
    zeros = partial(np.zeros, len(pool))
    arrays: Any = handle, obs, zeros(bool), info["lives"], zeros(np.float32), zeros(np.int32)
    return Games(*arrays), pool_step


class History:
    """What --resume needs in order to go on with the games of a compiled rollout."""

    def __init__(self, count: int) -> None:
        self.tape = Tape(count)
        self.first_step = 0  # the run's step when the pool was made
        self.over = np.zeros(count, bool)  # the next step of these envs begins a new game
        self.pool: Any = None  # compiled code holds only its address
        self.games: Games | None = None
        self.saved: dict[str, Any] = {}

    def start(self, make_pool: Callable[[int], Any], step: int) -> tuple[Games, Any]:
        """As `start_games`, but where the saved games stood. `make_pool` takes a number for the seeds."""
        import jax.numpy as jnp

        if saved := self.saved:
            self.pool = make_pool(saved["first_step"])
            games, pool_step = start_games(self.pool)
            if _play_again(self.pool, self.tape, saved, games.obs.copy(), resets_are_steps=True):
                self.first_step = saved["first_step"]
                self.over = np.array(saved["over"])
                # Under --no-compile, NumPy's arrays would be rounded otherwise than those of an unbroken run.
                self.games = Games(games.handle, *(jnp.array(saved[name]) for name in Games._fields[1:]))
                return self.games, pool_step
        if step:
            print(NEW_EPISODES)
        self.tape = Tape(len(self.over))
        self.first_step = step
        self.pool = make_pool(step)
        self.games, pool_step = start_games(self.pool)
        return self.games, pool_step

    def add(self, games: Games, steps: dict[str, Array]) -> None:
        """After a rollout. `steps` has its "actions", and what `step_games` gave."""
        self.games = games
        columns = (np.asarray(steps[name]).reshape(-1, len(self.over)) for name in ("actions", "real", "finished"))
        for actions, real, finished in zip(*columns, strict=True):
            self.tape.step(actions)
            if len(ids := np.flatnonzero(~real)):
                self.tape.reset(ids, afresh=self.over[ids])
            self.over = finished

    def state_dict(self) -> dict[str, Any]:
        if self.games is None:
            return self.saved
        arrays = dict(zip(Games._fields[1:], self.games[1:], strict=True))
        return {"tape": self.tape.state_dict(), "first_step": self.first_step, "over": self.over, **arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state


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
    scores = scores * ~finished
    lengths = lengths * ~finished
    return Games(handle, obs, step["ended"], info["lives"], scores, lengths), step


def info(steps: dict[str, Array]) -> dict[str, Any]:
    """What a run records of some steps: the games that ended, with their unclipped scores."""
    return {"episode": {"r": steps["scores"], "l": steps["lengths"]}, "_episode": steps["finished"]}


def play(pool: Any, act: Callable[[np.ndarray], np.ndarray], videos: Sequence[Path], window: bool) -> Scores:
    """One whole game in each env. The first is filmed or shown."""
    obs = pool.reset()[0].copy()
    scores, lengths = np.zeros((2, len(pool)))
    playing = np.ones(len(pool), bool)
    fps = _FPS / 4
    with export.video(videos[0], fps) if videos else screen.frames_window(fps) if window else nullcontext() as show:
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
