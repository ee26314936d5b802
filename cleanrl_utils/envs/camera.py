"""A dm_control task, seen through one of its cameras."""

from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import export
from cleanrl_utils.envs.envpool import pools, suite
from cleanrl_utils.errors import require


def has_cameras(env_id: str) -> bool:
    """Whether it is a task of dm_control's suite, which gives no image of its own."""
    return bool(pools.DM_CONTROL_ID.fullmatch(env_id))


class Camera(gym.ObservationWrapper):
    """Observes only a square RGB picture. It has no shadows or reflections, and coarse curves, to be quick on a CPU."""

    def __init__(self, env: gym.Env, number: int, size: int) -> None:
        super().__init__(env)
        suite.require_dm_control("A picture from a camera")
        import mujoco
        from dm_control.mujoco import engine

        require(env.render_mode != "human", "--render has no window beside a camera; use --capture-video")
        physics = env.unwrapped.physics  # type: ignore[attr-defined]
        require(number < physics.model.ncam, f"--camera must be below {physics.model.ncam}: the task has that many")
        vars(physics).pop("_make_rendering_contexts", None)  # gym_task.make keeps an env that is not filmed from GL
        quality = physics.model.vis.quality
        quality.shadowsize = 0
        quality.numslices, quality.numstacks, quality.numquads = 12, 6, 1
        if not env.render_mode:
            physics.model.vis.global_.offwidth = physics.model.vis.global_.offheight = size
        with export.checking_video("--camera"):
            self.camera = engine.Camera(physics, size, size, number)  # physics.render would make one for each picture
        self.camera.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        return self.camera.render().copy()

    def state_dict(self) -> dict[str, Any]:
        """A picture depends on the physics alone."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
