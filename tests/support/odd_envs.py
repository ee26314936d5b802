"""Envs with the oddities that users' own have. `Steady` pays 1 a step, for the ten steps of its own clock."""

import multiprocessing
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Steady(gym.Env):
    observation_space = Box(-1, 1, (3,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=10, pay=1.0, delay=0.0):
        self.length, self.pay, self.delay = length, pay, delay

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        if self.delay:  # even a sleep of 0 gives the core away on a busy machine
            time.sleep(self.delay)
        return self.observe(), self.pay, False, self.clock == self.length, {}


class Arrays(Steady):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, np.array([reward]), np.array([terminated]), np.array([[truncated]]), info


class FourValues(Steady):
    def step(self, action):
        obs, reward, _, done, info = super().step(action)
        return obs, reward, done, info


class TwoRewards(Steady):
    def step(self, action):
        return self.observe(), np.ones(2), False, False, {}


class BareReset(Steady):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class WrongShape(Steady):
    observation_space = Box(-1, 1, (4,))


class Fractions(Steady):
    observation_space = Dict(level=Box(0, 9, (1,), np.int64), mode=Discrete(2))

    def observe(self):
        return {"level": np.array([2.75]), "mode": 1}


class Gears(Steady):
    """Pays its integer action."""

    action_space = Box(0, 3, (1,), np.int32)

    def step(self, action):
        self.pay = float(action[0])
        return super().step(action)


class Sensor(Steady):
    observation_space = Box(0, np.inf, (3,))

    def observe(self):
        return np.float32([1, 1, np.inf if self.clock == 3 else 1])


class RareNan(Steady):
    """Each instance breaks in its second episode."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.pay = np.nan if self.episode == 2 else 1.0
        return super().reset(seed=seed)


class Unseeded(Steady):
    def reset(self, *, seed=None, options=None):
        self.length = 1 + os.urandom(1)[0] % 9
        return super().reset(seed=int.from_bytes(os.urandom(4)))

    def step(self, action):
        assert self.clock < self.length, "step() after the end"
        return super().step(action)


class Lone(Steady):
    running = False

    def __init__(self):
        assert not Lone.running, "one to a process"
        Lone.running = True
        super().__init__()

    def close(self):
        Lone.running = False


class Reports(Steady):
    """Succeeds in every second episode. It also reports episodes of its own, as a monitor does."""

    episode = 0

    def step(self, action):
        *step, _ = super().step(action)
        self.episode += step[3]
        more = {"label": "text", "path": np.zeros(3), "episode": {"r": -1}}
        return *step, {"is_success": np.bool_(self.episode % 2), "distance": np.array([self.clock / 4]), **more}


class Raises(Steady):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25 and multiprocessing.parent_process() and not os.environ.get("MENDED"):
            raise LookupError("the user's own fault")
        return super().step(action)


class Camera(Steady):
    observation_space = Box(0, 255, (8, 8, 3), np.uint8)

    def observe(self):
        return np.zeros((8, 8, 3), np.uint8)


class Lopsided(Steady):
    action_space = Box(np.float32([0, -0.01]), np.float32([100, 0.01]))


for env in (Steady, *Steady.__subclasses__()):
    gym.register(f"{env.__name__}-v0", env)
