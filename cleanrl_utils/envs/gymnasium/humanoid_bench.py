"""HumanoidBench's tasks as ordinary Gymnasium envs."""

import importlib.util
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.errors import UserError, require

INSTALL = """HumanoidBench needs an older MuJoCo, and so a virtual environment of its own. In a new one:
    pip install '.[jax]' && pip uninstall -y mujoco mujoco-core mujoco-studio mujoco-studio-wasm
    pip install mujoco==3.1.6 dm-control==1.0.20
    git clone https://github.com/carlosferrazza/humanoid-bench && pip install --no-deps -e humanoid-bench"""


class HumanoidBench(gym.Wrapper):
    """Its goals come from NumPy's global generator, and its own `render` is written for an older Gymnasium."""

    def __init__(self, env_id: str, render_mode: str | None, **options: Any) -> None:
        require(importlib.util.find_spec("humanoid_bench"), INSTALL)
        require(importlib.import_module("mujoco").mj_version() < 320, INSTALL)
        try:
            env = gym.make(f"humanoid_bench:{env_id}", -1, disable_env_checker=True, render_mode=render_mode, **options)
        except gym.error.Error as error:
            raise UserError(f"--env-id {env_id}: {error}") from None
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        np.random.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        return self.get_wrapper_attr("mujoco_renderer").render(self.render_mode)
