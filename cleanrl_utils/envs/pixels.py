"""Observations that are images: Atari's games on EnvPool, and the layout of any image's flattened pixels."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils import _spaces, export, machine, pools, screen
from cleanrl_utils.envs._host import Bridge
from cleanrl_utils.errors import UserError, require

_FPS = 60


def _games() -> list[str]:
    with pools._envpool() as envpool:
        return [name for name, spec in envpool.registration.registry.specs.items() if spec[0] == "envpool.atari"]


def is_game(env_id: str) -> bool:
    """Whether it is one of EnvPool's Atari games, such as Pong-v5."""
    return env_id.endswith("-v5") and env_id not in gym.registry and env_id in _games()


class Layout(NamedTuple):
    """The order of an image's flattened pixels."""

    frames: int
    height: int
    width: int
    colours: int


def layout_of_envs(envs: Any) -> Layout | None:
    """None if they do not observe an image."""
    image = _spaces.of_envs(envs).get("image")
    return Layout(*image) if image else None


def layout_of_run(folder: str) -> Layout | None:
    """The images that a run was trained on, if it recorded them."""
    spaces = _spaces.of_run(folder)
    return Layout(*spaces["image"]) if spaces and "image" in spaces else None


class Game(gym.Env):
    """Stands for an Atari game, all of whose envs are one pool. `options` are EnvPool's, under --env-kwargs."""

    def __init__(self, env_id: str, args: Any, **options: Any) -> None:
        require(
            "max_episode_steps" not in args.env_kwargs,
            "--env-kwargs cannot set the time limit; give --max-episode-steps",
        )
        self.env_id = env_id
        self.options = options | args.env_kwargs
        if args.max_episode_steps:
            self.options["max_episode_steps"] = min(args.max_episode_steps, 2**31 - 2)
        with pools._envpool() as envpool:
            known = envpool.make_spec(env_id).config._asdict()
            if unknown := self.options.keys() - known.keys():
                raise UserError(f"--env-kwargs {min(unknown)}: EnvPool's games take {', '.join(known)}")
            try:
                spec = envpool.make_spec(env_id, **self.options)
            except TypeError:
                raise UserError(f"--env-kwargs {args.env_kwargs}: a value has another type than EnvPool's") from None
        self.config = spec.config
        self.observation_space = spec.gymnasium_observation_space
        self.action_space = spec.gymnasium_action_space


class _AtariBridge(Bridge):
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

    def _start(self) -> np.ndarray:
        seeds = np.random.SeedSequence([self.seed, *self.stream, self.round]).generate_state(self.num_envs) >> 1
        sizes = {"num_envs": self.num_envs, "num_threads": min(self.num_envs, machine.cores())}
        with pools._envpool() as envpool:
            self.pool = envpool.make_gymnasium(self.game.env_id, **self.options | sizes, env_seed=seeds.tolist())
        self.scores[:] = 0
        self.lengths[:] = 0
        return self._begun(*self.pool.reset())

    def _begun(self, frames: np.ndarray, *rest: Any) -> np.ndarray:
        outcome = rest[-1]
        self.lives[outcome["env_id"]] = outcome["lives"]
        return frames[np.argsort(outcome["env_id"])].reshape(len(frames), -1)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        frames, rewards, stopped, timed_out, outcome = self.pool.step(actions.astype(np.int32))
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
        return obs, rewards.astype(float), terminated, timed_out, info

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        fps = _FPS / self.game.config.frame_skip
        with export.video(video, fps) if video else screen.frames_window(fps) as show:
            yield lambda: show(self.pool.render([0])[0])

    def close_extras(self, **kwargs: Any) -> None:
        self.pool = None
