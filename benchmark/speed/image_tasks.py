"""Small tasks with images among their observations, and MinAtar's games if it is installed."""

import importlib
import importlib.util
from typing import Any

import gymnasium as gym
import numpy as np


class Quadrant(gym.Env):
    """One pixel is lit, and naming its quadrant pays 1. An episode has ten pictures, so 10 is best and 2.5 is chance.

    With `speed`, a reading of 0 or 1 comes beside the picture, and is added to the answer. With `masked`, one wrong
    answer is forbidden.
    """

    action_space = gym.spaces.Discrete(4)

    def __init__(
        self, side: int = 16, colours: int = 3, top: int = 255, speed: bool = False, masked: bool = False
    ) -> None:
        self.picture = gym.spaces.Box(0, top, (side, side, colours), np.uint8)
        both = gym.spaces.Dict(camera=self.picture, speed=gym.spaces.Box(0, 3, (1,)))
        self.observation_space = both if speed else self.picture
        self.top, self.speed, self.masked = top, speed, masked

    def ask(self) -> tuple[Any, dict[str, Any]]:
        image = np.zeros(self.picture.shape, np.uint8)
        row, column = self.np_random.integers(len(image), size=2).tolist()
        image[row, column] = self.top
        shift = int(self.np_random.integers(2)) if self.speed else 0
        self.answer = (2 * (2 * row // len(image)) + 2 * column // len(image) + shift) % 4
        obs = {"camera": image, "speed": np.array([shift], np.float32)} if self.speed else image
        return obs, {"action_mask": np.arange(4) != (self.answer + 1) % 4} if self.masked else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self.ask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.masked and action == (self.answer + 1) % 4:
            raise ValueError("a forbidden action")
        reward = float(action == self.answer)
        self.steps += 1
        obs, info = self.ask()
        return obs, reward, self.steps == 10, False, info


TASKS: dict[str, dict[str, Any]] = {
    "CameraAndSpeed": {"speed": True},
    "MaskedImage": {"side": 12, "masked": True},
    "BinaryGrid": {"side": 8, "colours": 1, "top": 1},
}
for name, options in TASKS.items():
    gym.register(f"{name}-v0", f"{__name__}:Quadrant", kwargs=options)
if importlib.util.find_spec("minatar") and "MinAtar/Breakout-v1" not in gym.registry:
    importlib.import_module("minatar.gym").register_envs()
