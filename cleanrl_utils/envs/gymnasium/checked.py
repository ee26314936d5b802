"""A wrapper for envs that we know nothing of: it checks their first reset and step, and tidies what they return."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import passive_env_checker
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from cleanrl_utils.envs.gymnasium import parts
from cleanrl_utils.errors import EnvError


def _single(value: Any, what: str) -> Any:
    if np.size(value) != 1:
        raise EnvError(f"--env-id: step() must give one {what}, and gave an array of shape {np.shape(value)}")
    return value.item() if hasattr(value, "item") else np.asarray(value).item()


class Checked(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.unchecked = {"reset", "step"}

    def check(self, method: str, checker: Callable[[Any], object], result: tuple[Any, ...]) -> None:
        """Gymnasium's checker sees only the result, so that an error in the env itself keeps its traceback."""
        self.unchecked.remove(method)
        space: Any = self.observation_space
        answers: dict[str, Any] = {"reset": lambda seed=None, options=None: result, "step": lambda action: result}
        with suppress(LookupError, TypeError):  # an observation of another build is reported below
            parts.DiscreteParts(space).check(result[0])
        try:
            checker(SimpleNamespace(observation_space=space, **answers))
        except AssertionError as error:
            warnings.warn(str(error), stacklevel=2)
        try:
            flat: Any = gym.spaces.flatten(space, result[0]) if parts.can_flatten(space) else None
            fits = flat is None or np.size(flat) == gym.spaces.flatdim(space)
        except (LookupError, TypeError, ValueError):
            fits = False
        if not fits:
            seen = " ".join(repr(result[0]).split())[:200]
            raise EnvError(f"--env-id: {method}() gave the observation {seen}, which does not fit the space {space}")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise EnvError("--env-id: reset() must return (obs, info); add an empty dict, as in `return obs, {}`")
        result = result[0], result[1] or {}
        if "reset" in self.unchecked:
            self.check("reset", passive_env_checker.env_reset_passive_checker, result)
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        given: Any = self.env.step(action)
        if not isinstance(given, tuple | list) or len(given) not in (4, 5):
            raise EnvError("--env-id: step() must return (obs, reward, terminated, truncated, info)")
        obs, reward, *flags, info = given
        reward = reward if type(reward) is float else float(_single(reward, "reward"))
        flags = [flag if type(flag) is bool else bool(_single(flag, "end flag")) for flag in flags]
        result: Any = obs, reward, *flags, info or {}
        if "step" in self.unchecked:
            self.check("step", lambda env: passive_env_checker.env_step_passive_checker(env, action), result)
        return result if len(result) == 5 else convert_to_terminated_truncated_step_api(result)  # type: ignore[return-value]
