"""Small environments whose right answers can be worked out by hand. Use them as `toy_envs:Counter-v0`."""

import multiprocessing
import os
import signal

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes (episode, step), and pays `step`. It terminates, times out or turns to NaN on a chosen step."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(np.array([-1.0, 0.1]), np.array([0.3, 50.0]), dtype=np.float64)

    def __init__(self, terminate_at=None, nan_at=None):
        self.terminate_at, self.nan_at, self.episode, self.actions, self.seeds = terminate_at, nan_at, 0, [], []

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        self.seeds.append(seed)
        return np.array([self.episode, 0.0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.steps += 1
        if self.steps == self.nan_at:
            return np.array([np.nan, np.inf]), np.nan, False, False, {}
        return (
            np.array([self.episode, self.steps], float),
            float(self.steps),
            self.steps == self.terminate_at,
            False,
            {},
        )


class Ranked(Counter):
    """One-step episodes that pay 1 in the first env made, 2 in the second, up to 4."""

    made = 0

    def __init__(self):
        super().__init__(terminate_at=1)
        self.rank, Ranked.made = Ranked.made % 4 + 1, Ranked.made + 1

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.rank, *rest


class Target(gym.Env):
    """Pays for an action near the observed target. Acting at random scores about -7 an episode, and the best 0.

    With TOY_SIGNAL="<step> <signal>", it sends its process that signal on that step.
    """

    observation_space = gym.spaces.Dict({"target": gym.spaces.Box(90, 110, (1,)), "parity": gym.spaces.Discrete(2)})
    action_space = gym.spaces.Box(-1, 1, (1,))
    total_steps = 0

    def observe(self):
        self.target = self.np_random.uniform(-1, 1)
        return {"target": np.array([100 + 10 * self.target], np.float32), "parity": self.np_random.integers(2)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.total_steps += 1
        step, _, name = os.environ.get("TOY_SIGNAL", "0").partition(" ")
        if self.total_steps == int(step):
            os.kill(os.getpid(), getattr(signal, name))
        reward = -abs(float(action[0]) - self.target)
        return self.observe(), reward, False, False, {}


class Aim(Target):
    """The same with a plain observation, for agents that have no normaliser."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def observe(self):
        super().observe()
        return np.array([self.target], np.float32)


class Unseedable(Target):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4)))


class Dies(Target):
    """Kills a worker process on its fifth step there."""

    def step(self, action):
        if self.total_steps == 4 and multiprocessing.parent_process():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


gym.register("Counter-v0", Counter, max_episode_steps=3)
gym.register("CounterEnds-v0", Counter, max_episode_steps=3, kwargs={"terminate_at": 2})
gym.register("CounterBoth-v0", Counter, max_episode_steps=3, kwargs={"terminate_at": 3})
gym.register("CounterNaN-v0", Counter, max_episode_steps=5, kwargs={"nan_at": 3})
gym.register("Endless-v0", Counter)
gym.register("Ranked-v0", Ranked)
gym.register("Target-v0", Target, max_episode_steps=10)
gym.register("Aim-v0", Aim, max_episode_steps=10)
gym.register("Unseedable-v0", Unseedable, max_episode_steps=10)
gym.register("Dies-v0", Dies, max_episode_steps=10)
