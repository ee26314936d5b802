"""Meta-World's tasks on EnvPool, many at once.

An observation is Meta-World's, goal included, followed by a one-hot task. Env i has task i mod T.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils import export, machine
from cleanrl_utils.envs import Sizes
from cleanrl_utils.envs.common import screen, task_kinds
from cleanrl_utils.envs.common.bridge import HostBridge, Step
from cleanrl_utils.envs.envpool import pools
from cleanrl_utils.envs.envpool.tape import Tape
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.tensors import ToTorch
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_spaces

STATE_SIZE = 39
ACTION_SIZE = 4
FPS = 80
_OWN_LIMIT = 500
ENV_BYTES = 23_000_000


class MetaWorld:
    """An EnvPool for each task, all stepping at once. Resets are explicit, so no step is a reset."""

    def __init__(self, tasks: list[str], seeds: np.ndarray, rendering: bool = False) -> None:
        self.shares = [np.arange(first, len(seeds), len(tasks)) for first in range(min(len(tasks), len(seeds)))]
        options: dict[str, Any] = {
            "partially_observable": False,
            "max_episode_steps": _OWN_LIMIT + 1,  # the bridge keeps the limit
        }
        if rendering:
            options |= {"render_mode": "rgb_array", "render_width": 128, "render_height": 128}
        self.pools = [
            pools.make(f"MetaWorld/{task}-v3", seeds[share].tolist(), **options)
            for task, share in zip(tasks, self.shares, strict=False)
        ]
        self.obs = np.zeros((len(seeds), STATE_SIZE + len(tasks)), np.float32)
        self.obs[:, STATE_SIZE:] = np.eye(len(tasks))[np.arange(len(seeds)) % len(tasks)]

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        """The observations, the rewards, and which envs are succeeding. No task terminates."""
        for pool, share in zip(self.pools, self.shares, strict=True):
            pool.send(actions[share].clip(-1, 1))
        rewards, success = np.zeros((2, len(actions)), np.float32)
        for pool, share in zip(self.pools, self.shares, strict=True):
            obs, reward, _, _, info = pool.recv()
            ids = share[info["env_id"]]
            self.obs[ids, :STATE_SIZE], rewards[ids], success[ids] = obs, reward, info["success"]
        return [self.obs, rewards, success > 0]

    def step_some(self, actions: np.ndarray, ids: np.ndarray) -> None:
        for pool, share in zip(self.pools, self.shares, strict=True):
            if len(own := np.flatnonzero(np.isin(share, ids))):
                obs, *_, info = pool.step(actions[np.isin(ids, share)].clip(-1, 1), own.astype(np.int32))
                self.obs[share[info["env_id"]], :STATE_SIZE] = obs

    def reset(self, ended: np.ndarray) -> np.ndarray:
        for pool, share in zip(self.pools, self.shares, strict=True):
            if ended[share].any():
                obs, info = pool.reset(np.flatnonzero(ended[share]).astype(np.int32))
                self.obs[share[info["env_id"]], :STATE_SIZE] = obs
        return self.obs

    def render(self) -> np.ndarray:
        """The first env of each task, in rows of five."""
        frames = [pool.render([0])[0] for pool in self.pools]
        frames += [frames[0] * 0] * (-len(frames) % 5)
        return np.vstack([np.hstack(frames[i : i + 5]) for i in range(0, len(frames), 5)])


class _MetaWorldBridge(HostBridge):
    """In training, each env's first episode is cut short at random, as in MTBench."""

    def __init__(self, tasks: list[str], count: int, time_limit: int, training: bool, rendering: bool) -> None:
        stream = machine.rank(), int(training)
        actions = gym.spaces.Box(-1, 1, (ACTION_SIZE,))
        setup = {"backend": "envpool", "time_limit": time_limit}
        super().__init__(count, STATE_SIZE + len(tasks), actions, stream, Restarts(), **setup)
        self.tasks = tasks
        self.training = training
        self.rendering = rendering
        self.succeeded = np.zeros(count, bool)
        self.steps_to_success = np.zeros(count)
        self.sim: Any = None
        self.tape = Tape(count)

    def start_all(self) -> np.ndarray:
        rng = np.random.default_rng([self.seed, *self.stream, self.round])
        if self.training or not self.round or self.sim is None:  # later rounds of an evaluation go on in the same pools
            self.sim = None  # the old ones must go first: there may not be room for both
            self.sim = MetaWorld(self.tasks, rng.integers(2**31, size=self.num_envs), self.rendering)
        self.first_limits = self.time_limit - self.training * rng.integers(self.time_limit, size=self.num_envs)
        obs = super().start_all()
        self.tape = Tape(self.num_envs)
        return obs

    def begin(self, ids: np.ndarray) -> np.ndarray:
        self.succeeded[ids] = False
        self.steps_to_success[ids] = 0
        self.tape.reset(ids)
        return np.nan_to_num(self.sim.reset(np.isin(self.ids, ids))[ids], posinf=0, neginf=0)

    def advance(self, actions: np.ndarray) -> Step:
        self.tape.step(actions)
        obs, rewards, success = self.sim.step(actions)
        self.steps_to_success += ~self.succeeded
        self.succeeded |= success
        return obs.astype(float), rewards.astype(float), np.zeros_like(success), np.zeros_like(success)

    def report(self, ids: np.ndarray, info: dict[str, Any]) -> None:
        numbers = {"is_success": self.succeeded.copy(), "steps_to_success": self.steps_to_success.copy()}
        info["final_info"] = numbers | {f"_{name}": info["_episode"] for name in numbers}

    def save_episodes(self) -> dict[str, Any] | None:
        progress = {"succeeded": self.succeeded, "steps_to_success": self.steps_to_success}
        return {"counters": self.counters(), "tape": self.tape.state_dict(), **progress} if self.sim else None

    def restore_episodes(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        if not saved or "tape" not in saved or saved["counters"]["obs"].shape != self.obs.shape:
            return None
        self.start_all()

        def reset(ids: np.ndarray) -> None:
            self.sim.reset(np.isin(self.ids, ids))

        self.tape.play(saved["tape"], reset, self.sim.step_some, reset)
        self.restore_counters(saved["counters"])
        self.succeeded[:] = saved["succeeded"]
        self.steps_to_success[:] = saved["steps_to_success"]
        return self.obs.copy() if np.array_equal(self.sim.obs, self.obs) else None

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        stride, steps = 3, itertools.count()
        with export.video(video, FPS / stride) if video else screen.frames_window(FPS / stride) as add_frame:
            yield lambda: None if next(steps) % stride else add_frame(self.sim.render())

    def close_extras(self, **kwargs: Any) -> None:
        self.sim = None


def _check_rendering() -> None:
    with export.checking_video():
        sim = MetaWorld(["Reach"], np.zeros(1, int), rendering=True)
        sim.reset(np.ones(1, bool))
        sim.render()


def _evaluation_count(tasks: list[str], args: Any) -> int:
    settings = Settings.of(args)
    most = len(tasks) if settings.render else settings.num_eval_envs
    return int(min(most, most if settings.eval_episodes is None else settings.eval_episodes))


def _require_room(envs: int) -> None:
    machine.require_memory(envs * ENV_BYTES, "Meta-World", "--num-envs and --num-eval-envs, or use --preset fast")


def require_known(env_id: str, known: Collection[str]) -> None:
    """Refuse an id that is not in `known`, and name the script that takes it."""
    other = task_kinds.whose(env_id, but="metaworld")
    require(env_id in known, f"--env-id must be {' or '.join(known)}, not {env_id}{other}")


def sizes(tasks: list[str], args: Any) -> Sizes:
    """The sizes that the run in --evaluate was trained with."""
    size = run_spaces.recorded_or(
        lambda: run_spaces.of_envs(_MetaWorldBridge(tasks, 1, 1, False, False)), Settings.of(args).evaluate
    )["obs_size"]
    return Sizes(size, size, ACTION_SIZE)


def training_envs(tasks: list[str], args: Any, device: Any) -> VectorEnv:
    """--num-envs envs that share out the tasks, with tensors on `device`."""
    settings = Settings.of(args)
    _require_room(settings.num_envs + _evaluation_count(tasks, args))
    if settings.films:
        _check_rendering()
    return ToTorch(
        _MetaWorldBridge(tasks, settings.num_envs, settings.max_episode_steps or _OWN_LIMIT, True, False), device
    )


def evaluation_envs(tasks: list[str], args: Any, filmed: bool, device: Any) -> VectorEnv:
    """An episode's last `info` has `is_success`, for any step of it, and `steps_to_success`."""
    settings = Settings.of(args)
    _require_room(count := _evaluation_count(tasks, args))
    if settings.evaluate and (filmed or settings.render):
        _check_rendering()
    return ToTorch(
        _MetaWorldBridge(tasks, count, settings.max_episode_steps or _OWN_LIMIT, False, filmed or settings.render),
        device,
    )
