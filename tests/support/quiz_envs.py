"""Envs that ask a fresh question at each of ten steps, in units and under rules that no stock task has."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Quiz(gym.Env):
    """Shows one of `answers` numbers, and pays 1 for naming it."""

    def __init__(self, answers=4, steps=10):
        self.answers, self.steps = answers, steps
        self.observation_space = spaces.Discrete(answers)
        self.action_space = spaces.Discrete(answers)

    def ask(self):
        self.answer = int(self.np_random.integers(self.answers))
        return self.show()

    def show(self):
        return self.answer

    def mark(self, action):
        return float(action == self.answer)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), {}

    def step(self, action):
        reward = self.mark(action)
        self.asked += 1
        return self.ask(), reward, self.asked == self.steps, False, {}


class Valves(Quiz):
    """Shows where between its bounds each valve should stand, from -0.5 to 0.5, and charges the mean miss."""

    def __init__(self, low=(-1, -1), high=(1, 1), steps=10):
        super().__init__(steps=steps)
        self.observation_space = spaces.Box(-1, 1, (len(low),))
        self.action_space = spaces.Box(np.array(low, float), np.array(high, float), dtype=np.float64)

    def show(self):
        self.places = self.np_random.uniform(-0.5, 0.5, self.observation_space.shape).astype(np.float32)
        return self.places

    def mark(self, action):
        space = self.action_space
        assert space.contains(action)
        return -np.abs(2 * (action - space.low) / np.maximum(space.high - space.low, 1e-9) - 1 - self.places).mean()


class Salary(Valves):
    """Pays the same at every step. With no `steps`, it never ends."""

    def __init__(self, pay=1.0, steps=None, discrete=False):
        super().__init__(steps=steps)
        self.pay = pay
        self.action_space = spaces.Discrete(2) if discrete else self.action_space

    def mark(self, action):
        return self.pay


class Gauge(Quiz):
    """Reads `origin` or a half more, which is a variance of 1/16."""

    def __init__(self, discrete=True, origin=200_000):
        super().__init__(answers=2)
        self.origin = origin
        self.observation_space = spaces.Box(0, 1e9, (1,), np.float64)
        self.action_space = self.action_space if discrete else spaces.Box(-1, 1, (1,))

    def show(self):
        return np.array([self.origin + self.answer / 2])

    def mark(self, action):
        return float((np.sum(action) > 0) == self.answer)


class Lookup(Quiz):
    """Shows one of many keys beside a gauge, and pays for the key's parity."""

    def __init__(self, keys=300, discrete=True):
        super().__init__(answers=keys)
        self.observation_space = spaces.Dict(gauge=spaces.Box(0, 100, (1,)), key=spaces.Discrete(keys))
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def show(self):
        return {"gauge": self.np_random.uniform(40, 60, 1).astype(np.float32), "key": self.answer}

    def mark(self, action):
        return float((np.sum(action) > 0) == self.answer % 2)


class Board(Quiz):
    """Lights one of four columns of an image, from `low` to `high`. With `masked`, a wrong answer is forbidden."""

    def __init__(self, shape=(6, 8, 1), low=0, high=1, masked=False):
        super().__init__()
        self.observation_space = spaces.Box(*(np.full(shape, x, np.uint8) for x in (low, high)), dtype=np.uint8)
        if masked:
            self.action_masks = lambda: np.arange(4) != (self.answer + 1) % 4

    def show(self):
        space = self.observation_space
        image = space.low.copy()
        image[:, 2 * self.answer] = space.high[:, 2 * self.answer]
        return image

    def mark(self, action):
        assert not hasattr(self, "action_masks") or self.action_masks()[action], "forbidden"
        return super().mark(action)


class Cards(gym.Env):
    """Each of four cards can be taken once, and pays 1. The mask is one array that changes, and is empty at the end."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(0, 1, (5, 5), np.uint8)

    def __init__(self):
        self.left = np.ones(4, bool)

    def reset(self, *, seed=None, options=None):
        self.left[:] = True
        return np.ones((5, 5), np.uint8), {"action_mask": self.left}

    def step(self, action):
        assert self.left[action], "forbidden"
        self.left[action] = False
        return np.ones((5, 5), np.uint8), 1.0, not self.left.any(), False, {"action_mask": self.left}


class Words(gym.Space):
    """A package's own space, like MiniGrid's mission."""

    def contains(self, x):
        return isinstance(x, str)


class Orders(Quiz):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(answer=spaces.Discrete(4), orders=Words())

    def show(self):
        return {"answer": self.answer, "orders": "name it"}


class Stray(Quiz):
    """After `after` steps, one part of its observation leaves its space."""

    def __init__(self, after=3, floor=0, cell=(0, 0)):
        super().__init__()
        self.observation_space = spaces.Dict(cell=spaces.MultiDiscrete([3, 3]), floor=spaces.Discrete(4))
        self.after, self.floor, self.cell = after, floor, cell

    def show(self):
        floor, cell = (self.floor, self.cell) if self.asked == self.after else (0, (0, 0))
        return {"cell": np.array(cell), "floor": floor}


for env in (Quiz, Valves, Salary, Gauge, Lookup, Board, Cards, Orders, Stray):
    gym.register(f"{env.__name__}-v0", f"{__name__}:{env.__name__}")
