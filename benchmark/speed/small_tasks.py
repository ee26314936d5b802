"""Five small tasks of different kinds, on which no preset was tuned, and a task that needs memory."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class Steer(gym.Env):
    """A point observes its place and a random goal, moves up to 0.1 along each axis, and pays minus the distance."""

    observation_space = gym.spaces.Box(-3, 3, (4,))

    def __init__(
        self,
        bounds: Any = ((-1, -1), (1, 1)),
        scale: float = 1,
        unpaid: int = 0,
        cliff: bool = False,
        seconds: float = 0,
    ) -> None:
        self.low, self.high = np.array(bounds, np.float32)
        self.action_space = gym.spaces.Box(self.low, self.high)
        self.scale, self.unpaid, self.cliff = scale, unpaid, cliff
        self.seconds = seconds  # of processor time that each step spends in Python

    def observe(self) -> np.ndarray:
        return np.concatenate([self.place, self.goal], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.goal, self.steps = np.zeros(2), self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        until = time.process_time() + self.seconds if self.seconds else 0
        while until and time.process_time() < until:
            pass
        push = 2 * (action - self.low) / (self.high - self.low) - 1
        drift = 0.08 * (self.place - self.goal) if self.cliff else 0  # away from the goal
        self.place = (self.place + 0.1 * push + drift).clip(-3, 3)
        self.steps += 1
        distance = float(np.linalg.norm(self.place - self.goal))
        if self.cliff:
            return self.observe(), 1.0, distance > 1.5, False, {}
        return self.observe(), -self.scale * distance * (self.steps > self.unpaid), False, False, {}


TASKS: dict[str, tuple[int, dict[str, Any]]] = {  # time limit, and what sets it apart
    "ShortEpisodes": (10, {}),
    "LateReward": (100, {"unpaid": 80}),
    "EarlyTermination": (100, {"cliff": True}),
    "UnevenBounds": (50, {"bounds": ((0, -0.01), (100, 0.01))}),
    "LargeRewards": (50, {"scale": 1000}),
}
for name, (time_limit, options) in TASKS.items():
    gym.register(f"{name}-v0", f"{__name__}:Steer", max_episode_steps=time_limit, kwargs=options)


def cartpole_without_velocities(**options: Any) -> gym.Env:
    """The RL Zoo's CartPoleNoVel: the two velocities are always 0."""
    env = CartPoleEnv(**options)
    kept = np.array([1, 0, 1, 0], np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * kept, env.observation_space)


gym.register("CartPoleNoVel-v1", f"{__name__}:cartpole_without_velocities", max_episode_steps=500)
