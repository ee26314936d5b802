"""What all simulators on the CPU share: seeds, time limits, scores, autoreset, NaN recovery, and being saved."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from cleanrl_utils import export
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import EnvError

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # next observation, reward, terminated, truncated
NEW_EPISODES = "The simulator's state cannot be restored: the learner goes on exactly, with new episodes."
_LARGEST = 1e18  # beyond this, a number's square is infinite in float32
_COUNTERS = ("obs", "returns", "episodes", "lengths", "limits")


class Bridge(VectorEnv):
    """After `load_state_dict`, the next `reset` goes on with the saved episodes, and sets `info["continued"]`.

    `reset`'s option "round" picks other episodes for the same seed. `stream` keeps apart the seeds of training and
    evaluation, and of torchrun's processes.
    """

    def __init__(self, count: int, obs_space: Any, action_space: Any, stream: tuple[int, ...], **setup: Any) -> None:
        self.num_envs = count
        self.single_observation_space = obs_space
        self.single_action_space = action_space
        self.stream = stream
        self.time_limit: int = setup["time_limit"]
        self.metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, "setup": setup}
        self.seed = 0
        self.round = 0
        self.steps = 0
        self.resumed: tuple[Any, dict[str, Any]] | None = None

    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        return gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        return gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        resumed, self.resumed = self.resumed, None
        if resumed:
            return resumed
        self.round = (options or {}).get("round", self.round + 1 if seed is None else 0)
        self.seed = self.seed if seed is None else seed
        return self.start_all(), {}

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "round": self.round, "steps": self.steps, "episodes": self.save_episodes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        self.round = state["round"]
        self.steps = state["steps"]
        obs = self.restore_episodes(state["episodes"])
        self.resumed = obs, {"continued": True}
        if obs is None:
            print(NEW_EPISODES)
            self.round = self.steps
            self.resumed = self.start_all(), {}

    def start_all(self) -> Any:
        """Begin an episode in every env, from `seed`, `stream` and `round`, and return the observations."""
        raise NotImplementedError

    def save_episodes(self) -> Any:
        return None

    def restore_episodes(self, saved: Any) -> Any:
        """The observations at which the saved episodes stand, or None if they cannot be brought back."""
        return None


class HostBridge(Bridge):
    """In NumPy arrays. A simulator supplies `_begin` and `_advance`, and never resets by itself."""

    def __init__(
        self, count: int, obs_size: int, action_space: Any, stream: tuple[int, ...], restarts: Restarts, **setup: Any
    ) -> None:
        super().__init__(count, gym.spaces.Box(-np.inf, np.inf, (obs_size,), np.float64), action_space, stream, **setup)
        self.first_limits, self.usual_limits = restarts.limits(count, self.time_limit)
        self.ids = np.arange(count)
        self.obs = np.zeros((count, obs_size))
        self.returns = np.zeros(count)
        self.episodes = np.zeros(count, np.int64)  # how many each env has begun
        self.lengths = np.zeros(count, np.int64)
        self.limits = self.usual_limits.copy()
        self.failed = False  # whether the simulator raised an error, which leaves its episodes beyond saving

    def begin(self, ids: np.ndarray) -> np.ndarray:
        """Reset these envs, and return their observations."""
        raise NotImplementedError

    def advance(self, actions: np.ndarray) -> Step:
        """New arrays, which the caller may keep and change."""
        raise NotImplementedError

    def report(self, ids: np.ndarray, info: dict[str, Any]) -> None:
        """Add what the simulator knows of these episodes, which have just been scored, to `info`."""

    def seeds(self, ids: np.ndarray) -> list[int]:
        """A seed of its own for each run, stream, round, env and episode."""
        if len(self.stream) == 1:  # here a round is told by the number of its first episode
            keys = [[self.seed, *self.stream, int(i), self.round + int(self.episodes[i])] for i in ids]
        else:
            keys = [[self.seed, *self.stream, self.round, int(i), int(self.episodes[i])] for i in ids]
        return [int(np.random.SeedSequence(key).generate_state(1)[0]) >> 1 for key in keys]

    def start_all(self) -> np.ndarray:
        self.episodes[:] = 0
        self._restart(self.ids)
        self.limits[:] = self.first_limits
        return self.obs.copy()

    def _restart(self, ids: np.ndarray) -> None:
        self.episodes[ids] += 1
        self.returns[ids] = 0
        self.lengths[ids] = 0
        self.limits[ids] = self.usual_limits[ids]
        self.obs[ids] = self.begin(ids)
        if not np.isfinite(self.obs).all():
            raise EnvError("--env-id: the env's reset() gave a NaN or infinite observation")

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.failed = True
        obs, rewards, terminated, truncated = self.advance(actions)
        broken = None
        if (
            not (flat := obs.ravel()).dot(flat) + rewards.dot(rewards) < _LARGEST**2
        ):  # cut the episode at its last good state
            broken = ~((abs(obs) < _LARGEST).all(1) & (abs(rewards) < _LARGEST))
            obs[broken] = self.obs[broken]
            rewards[broken] = 0
            terminated = terminated & ~broken
            truncated = truncated | broken
        self.obs[:] = obs
        self.returns += rewards
        self.lengths += 1
        self.steps += 1
        truncated |= self.lengths >= self.limits
        info = {}
        if 1 in terminated.tobytes() or 1 in truncated.tobytes():  # with few envs, far quicker than any()
            info = self._end_episodes(terminated | truncated, broken)
            obs = self.obs.copy()
        self.failed = False
        return obs, rewards, terminated, truncated, info

    def _end_episodes(self, ended: np.ndarray, broken: np.ndarray | None) -> dict[str, Any]:
        info: dict[str, Any] = {"final_obs": self.obs.copy(), "_final_obs": ended}
        info["episode"] = {"r": self.returns.copy(), "l": self.lengths.copy()}
        info["_episode"] = ended & (self.limits == self.time_limit)
        if broken is not None:
            info["nonfinite"] = broken
            info["_episode"] &= ~broken
        self.report(np.flatnonzero(info["_episode"]), info)
        self._restart(np.flatnonzero(ended))
        return info

    def counters(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _COUNTERS}

    def restore_counters(self, saved: dict[str, np.ndarray]) -> None:
        for name in saved.keys() & _COUNTERS:
            getattr(self, name)[:] = saved[name]

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        """Yield a function to call at each step. It adds a frame to `video`, or else draws in real time."""
        fps = self.metadata["render_fps"]
        due = 0.0
        with export.video(video, fps) if video else nullcontext() as add_frame:

            def show() -> None:
                nonlocal due
                frame: Any = self.render()
                if add_frame:
                    add_frame(frame[0])
                else:
                    time.sleep(max(0, due - time.monotonic()))
                    due = time.monotonic() + 1 / fps

            yield show
