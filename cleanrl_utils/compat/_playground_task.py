"""`Variant` and `make_task`, which Playground's scripts had in two forms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cleanrl_utils import playground
from cleanrl_utils.compat._binding import Bound
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.limits import Restarts


@dataclass(frozen=True)
class Variant:
    """A task and the changes made to it."""

    task: str
    action_repeat: int | None = None
    randomised: bool = False


@dataclass(frozen=True)
class FastTd3Variant(Bound):
    """A task and the changes made to it."""

    task: str
    pushes: bool = False
    tuned_reward: bool = False
    randomised: bool = False


def config_of(variant: Any, impl: str) -> Any:
    config = playground_task.default_config(variant.task, impl)
    if isinstance(variant, Variant):
        config.action_repeat = variant.action_repeat or config.action_repeat
        return config
    if variant.task in variant.script.HUMANOIDS and not variant.pushes:
        config.push_config.enable, config.push_config.magnitude_range = False, [0.0, 0.0]
    if variant.tuned_reward:
        config.reward_config.scales.update(variant.script.TUNED_REWARD)
    return config


def make_task(variant: Any, impl: str, count: int) -> Any:
    task = playground.load(variant.task, config_of(variant, impl))
    if impl == "warp":
        from cleanrl_utils.envs import mjx

        mjx._fit_warp(task, variant.task, count)
    return task


def episode_limits(count: int, time_limit: int, args: Any, training: bool) -> tuple[np.ndarray, np.ndarray]:
    restarts = Restarts(args.short_envs, getattr(args, "stagger", False), getattr(args, "short_length", None))
    return (restarts if training else Restarts()).limits(count, time_limit)
