"""dm_control's tasks where dm_control is not installed: EnvPool's versions of them, as Gymnasium envs."""

import importlib.util
import sys
from fnmatch import fnmatch
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs.envpool import compared, pools
from cleanrl_utils.errors import require

INSTALL = "pip install --no-deps dm-control==1.0.54"  # without labmaze, which has no wheel from Python 3.13 on
_UNSEEN = {  # parts that EnvPool gives every task of a domain, and dm_control does not give these
    "dog-[!f]*": "ball_state target_position",
    "fish-upright": "target",
    "humanoid-run_pure_state": "com_velocity extremities head_height joint_angles torso_vertical",
    "humanoid-*": "position",
    "quadruped-escape": "ball_state target_position",
    "quadruped-fetch": "origin rangefinder",
    "quadruped-*": "ball_state origin rangefinder target_position",
}
_SECONDS = {  # of a step, by domain; 0.02 in the others
    **dict.fromkeys(("acrobot", "cartpole", "cheetah", "manipulator", "stacker"), 0.01),
    **dict.fromkeys(("humanoid", "walker"), 0.025),
    **dict.fromkeys(("lqr", "swimmer"), 0.03),
    "dog": 0.015,
    "fish": 0.04,
}
_NO_LIMIT = 2**31 - 1


def is_needed() -> bool:
    return not importlib.util.find_spec("dm_control")


def require_dm_control(what: str) -> None:
    require(not is_needed(), f"{what} needs dm_control itself, which is not installed; add it with `{INSTALL}`")


def register(env_id: str, render_mode: str | None, options: dict[str, Any]) -> None:
    if doubt := compared.doubt(env_id):
        reason = doubt if pools.task_name(env_id) else "it has no task of that name"
        require_dm_control(f"EnvPool cannot stand in ({reason}), so --env-id {env_id}")
    if options:
        require_dm_control("--env-kwargs")
    if render_mode == "human":
        require_dm_control("--render")
    if env_id not in gym.registry:
        print(f"dm_control is not installed, so EnvPool simulates {env_id}.", file=sys.stderr)
        gym.register(env_id, partial(SuiteTask, env_id))


class SuiteTask(gym.Env):
    """It has dm_control's spaces, so a policy from either plays in the other. Their seeds give other episodes."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]

    def __init__(self, env_id: str, render_mode: str | None = None) -> None:
        if render_mode:
            pools.load_egl()
        name = env_id.removeprefix("dm_control/").removesuffix("-v0")
        unseen = next((parts.split() for pattern, parts in _UNSEEN.items() if fnmatch(name, pattern)), [])
        with pools.library() as envpool:
            spec = envpool.make_spec(pools.task_name(env_id))
            parts = spec.gymnasium_observation_space
            self.action_space = spec.gymnasium_action_space
        shapes = {key: parts[key].shape for key in sorted(parts) if key not in unseen}  # its own bounds are wrong
        unbounded = partial(gym.spaces.Box, -np.inf, np.inf, dtype=np.float64)
        self.observation_space = gym.spaces.Dict({key: unbounded(shape) for key, shape in shapes.items()})
        self.env_id = env_id
        self.render_mode = render_mode
        self.dt = _SECONDS.get(name.partition("-")[0], 0.02)
        self.pool: Any = None

    def seen(self, obs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {key: obs[key][0, ...] for key in self.observation_space}  # type: ignore[attr-defined]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or self.pool is None:  # a pool takes its seed only when it is made
            view = {"render_mode": "rgb_array", "render_camera_id": 0, "render_width": 320, "render_height": 240}
            seeds = [int(self.np_random.integers(2**31))]
            self.pool = pools.make(self.env_id, seeds, max_episode_steps=_NO_LIMIT, **view if self.render_mode else {})
        return self.seen(self.pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, rewards, terminated, _, _ = self.pool.step(np.asarray(action, float)[None])
        return self.seen(obs), float(rewards[0]), bool(terminated[0]), False, {}

    def render(self) -> Any:
        return self.pool.render()[0]

    def close(self) -> None:
        self.pool = None
