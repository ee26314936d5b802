"""Envs whose observations have pictures among their parts."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from quiz_envs import Quiz, Words

ACTIONS = {
    "discrete": Discrete(2, start=5),
    "multi": MultiDiscrete([[2], [3]], start=[[0], [10]]),
    "binary": MultiBinary(2),
    "box": Box(np.float32([0, -0.05]), np.float32([3000, 0.05])),
    "unit": Box(-1, 1, (2,)),
}


class Dashboard(Quiz):
    """A picture has its top or its bottom lit, and a gauge far from zero reads low or high. It pays for their XOR.

    The answer is the upper half of the first action's range. With `masked`, the last choice of all is forbidden.
    """

    def __init__(self, actions="discrete", dtype="uint8", low=0, high=255, bounded=True, first=False, masked=False):
        super().__init__(answers=2)
        self.dtype, self.low, self.high, self.first = dtype, low, high, first
        ends = (low, high) if bounded else (-np.inf, np.inf)
        picture = Box(*ends, (2, 6, 7) if first else (6, 7, 2), np.dtype(dtype).type)
        self.observation_space = Dict(camera=picture, gauge=Box(0, 1e9, (1,), np.float64))
        self.action_space = ACTIONS[actions]
        if masked:
            self.action_masks = lambda: np.arange(5) < 4

    def show(self):
        side = int(self.np_random.integers(2))
        picture = np.full((6, 7, 2), self.low, self.dtype)
        picture[3 * side : 3 * side + 3, :, 0] = self.high
        gauge = np.array([1e8 + (side ^ self.answer) / 2])
        return {"camera": picture.transpose(2, 0, 1) if self.first else picture, "gauge": gauge}

    def mark(self, action):
        space, first = self.action_space, np.ravel(action)[0]
        assert space.contains(action)
        assert not hasattr(self, "action_masks") or np.ravel(action)[1] != 12, "forbidden"
        if isinstance(space, Box):
            return float((first > (space.low[0] + space.high[0]) / 2) == self.answer)
        return float(first - np.ravel(getattr(space, "start", 0))[0] == self.answer)


OBSERVATIONS = {
    "nested": Dict(
        action=Box(-1, 1, (2,)),
        arm=Dict(depth=Box(0, np.inf, (2, 5, 9)), grip=Discrete(3, start=-1)),
        board=MultiDiscrete(np.full((5, 6), 3)),
        planes=Box(0, 1, (5, 5, 2), bool),
        state=Box(-1, 1, ()),
    ),
    "masked": Dict(action_mask=MultiBinary(4), picture=Box(0, 255, (5, 5), np.uint8)),
    "tuple": Tuple([Text(5), Box(0, 255, (5, 5, 3), np.uint8), Discrete(2)]),
    "orders": Dict(orders=Words(), picture=Box(0, 255, (5, 5, 3), np.uint8)),
    "cube": Box(0, 255, (5, 5, 5), np.uint8),
    "large": Dict(camera=Box(0, 1, (3, 32, 32)), speed=Box(0, 1, (1,))),
    "history": Box(-1, 1, (30, 60)),
}


class Noise(Quiz):
    """It shows samples of one of OBSERVATIONS."""

    def __init__(self, kind):
        super().__init__()
        self.observation_space = OBSERVATIONS[kind]
        self.kind = kind

    def show(self):
        if self.kind == "orders":
            return {"orders": "name it", "picture": self.np_random.integers(256, size=(5, 5, 3), dtype=np.uint8)}
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        obs = self.observation_space.sample()
        return obs | {"action_mask": np.eye(4, dtype=np.int8)[self.answer]} if self.kind == "masked" else obs


class Flash(gym.Env):
    """Its first picture is dark or bright, and the next is grey. It pays 1 if the second action names the first."""

    observation_space = Box(0, 255, (5, 5), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.steps = int(self.np_random.integers(2)), 0
        return np.full((5, 5), 200 * self.bit, np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full((5, 5), 100, np.uint8), float(self.steps == 2 and action == self.bit), self.steps == 2, False, {}


for env in (Dashboard, Noise, Flash):
    gym.register(f"{env.__name__}-v0", f"{__name__}:{env.__name__}")
