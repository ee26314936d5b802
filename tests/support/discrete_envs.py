"""Small environments with discrete actions. Use them as `discrete_envs:Match-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

SPACES = {  # each with the number of choices, and the first, of its components
    "discrete": (Discrete(4, start=-1), [4], [-1]),
    "multi": (MultiDiscrete([[3], [5]], start=[[0], [10]]), [3, 5], [0, 10]),
    "binary": (MultiBinary(3), [2, 2, 2], [0, 0, 0]),
}


class Match(gym.Env):
    """It shows a choice for each component, and pays the share that are matched. A forbidden choice is an error.

    `masks` is how it forbids some wrong choices: by method, info or obs, or not at all. `fault` spoils the mask.
    """

    def __init__(self, kind="discrete", masks=None, fault=None):
        self.action_space, self.sizes, self.first = SPACES[kind]
        self.observation_space = Dict(target=MultiDiscrete(self.sizes))
        self.masks, self.fault = masks, fault
        if masks == "method":
            self.action_masks = self.given
        if masks == "obs":
            self.observation_space["action_mask"] = MultiBinary(sum(self.sizes))

    def given(self):
        mask = np.concatenate(self.allowed).astype(np.int8)
        return {"empty": 0 * mask, "short": mask[1:], "scores": 2 * mask}.get(self.fault, mask)

    def show(self, is_reset=False):
        self.target = self.np_random.integers(self.sizes)
        self.allowed = [(self.np_random.random(n) < 0.5) | (not self.masks) for n in self.sizes]
        for allowed, right in zip(self.allowed, self.target, strict=True):
            allowed[right] = True
        mask = {"action_mask": self.given()}
        is_left_out = self.fault == ("not at reset" if is_reset else "not after steps")
        obs = {"target": self.target} | (mask if self.masks == "obs" else {})
        return obs, mask if self.masks == "info" and not is_left_out else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(is_reset=True)

    def step(self, action):
        assert self.action_space.contains(action)
        picks = np.ravel(action) - self.first
        assert self.fault or all(allowed[x] for allowed, x in zip(self.allowed, picks, strict=True)), "forbidden"
        reward = np.mean(picks == self.target)
        obs, info = self.show()
        return obs, reward, False, False, info


class Clock(gym.Env):
    """It observes the step and pays 1, and may terminate. With `image`, the step is a picture's brightness."""

    action_space = Discrete(2)

    def __init__(self, terminate_at=None, image=False):
        self.terminate_at = terminate_at
        self.observation_space = Box(0, 255, (9, 9), np.uint8) if image else Box(0, 255, (1,))

    def observe(self):
        return np.full(self.observation_space.shape, self.steps, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == self.terminate_at, False, {}


class Cue(gym.Env):
    """It shows a bit once, and pays 1 if the third action names it. Without memory, the mean return is 0.5."""

    observation_space = Discrete(3)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.steps = self.np_random.integers(2), 0
        return self.bit, {}

    def step(self, action):
        self.steps += 1
        return 2, float(self.steps == 3 and action == self.bit), self.steps == 3, False, {}


class Lamp(gym.Env):
    """A picture with its top or its bottom lit. It pays 1 for naming which."""

    action_space = Discrete(2, start=5)

    def __init__(self, shape=(12, 10, 3)):
        self.observation_space = Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        picture = np.zeros(self.observation_space.shape, np.uint8)
        np.array_split(picture, 2, axis=picture.shape.index(12))[self.side][:] = 255
        return picture, {}

    def step(self, action):
        reward = float(action == 5 + self.side)
        return self.reset()[0], reward, False, False, {}


for name, time_limit in {"Match": 10, "Clock": 3, "Cue": 3, "Lamp": 10}.items():
    gym.register(f"{name}-v0", f"{__name__}:{name}", max_episode_steps=time_limit, disable_env_checker=True)
