"""From what `make_env` returned for a lab's task to its bridge."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from cleanrl_utils.envs import gym_task
from cleanrl_utils.envs.common import screen, task_kinds
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings


def check_rendering(env_id: str) -> None:
    require(env_id.startswith(task_kinds.MJLAB), "Isaac Lab is run without rendering")
    gym_task.make(env_id)  # which names the remedy if mjlab is missing
    import mujoco

    screen.check_rendering(mujoco.MjModel.from_xml_string("<mujoco/>"))


def bridge(
    env: gym.Env, settings: Settings, training: bool, count: int, restarts: Restarts, device: Any, filmed: bool
) -> VectorEnv:
    is_mjlab = settings.env_id.startswith(task_kinds.MJLAB)
    lab = "mjlab" if is_mjlab else "Isaac Lab"
    task: Any = env.unwrapped
    is_bare = isinstance(task, gym_task.Unbuilt) and not gym_task.added_wrappers(env)
    require(is_bare, f"{lab} steps all envs at once, so make_env cannot wrap one; wrap the vector env")
    require(settings.env_backend == "auto", f"--env-backend must be auto for {settings.env_id}")
    require(not settings.use_domain_randomization, f"drop --use-domain-randomization: {lab}'s tasks have their own")
    if is_mjlab:
        require(not settings.render, "--render has no window for mjlab; use --capture-video")
        from cleanrl_utils.envs.labs.mjlab_bridge import MjlabBridge

        return MjlabBridge(task.config, settings, training, count, restarts, device, "rgb_array" if filmed else None)
    require(not settings.env_kwargs, "--env-kwargs cannot change an Isaac Lab task; wrap the vector env")
    require(not settings.render, "Isaac Lab is run without rendering")
    from cleanrl_utils.envs.labs.isaac import IsaacBridge

    return IsaacBridge(settings, training, count, restarts, device)
