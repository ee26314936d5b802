"""The parts of an observation: those that no network can read, and discrete ones that leave their space."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.errors import EnvError
from cleanrl_utils.storage.run_spaces import choices, is_image

Part = tuple[tuple[Any, ...], Any]  # the keys that lead to it through dicts and tuples, and its space


def leaves(space: gym.Space, keys: tuple[Any, ...] = ()) -> Iterator[Part]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, (*keys, key))
    else:
        yield keys, space


def _name(keys: tuple[Any, ...]) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in keys)


def pictures(space: gym.Space, side: int = 5) -> Iterator[Part]:
    """The parts that can only be images, with at least this side. A small table of floats may be stacked vectors."""
    for keys, part in leaves(space):
        is_table = len(part.shape or ()) == 2 and np.dtype(part.dtype).kind == "f"
        if is_image(part, max(side, 64) if is_table else side):
            yield keys, part


def can_flatten(space: gym.Space) -> bool:
    try:
        return bool(space.is_np_flattenable and gym.spaces.flatdim(space) >= 0)
    except NotImplementedError:  # a package's own space
        return False


def require_flat(space: gym.Space) -> None:
    for keys, part in leaves(space):
        if not can_flatten(part):
            remedy = "turn it into a Box with gym.wrappers.TransformObservation"
            if keys:
                outer: Any = space
                named = outer.items() if isinstance(space, gym.spaces.Dict) else enumerate(outer)
                others = [key for key, x in named if can_flatten(x)]
                remedy = f"drop it with `env = gym.wrappers.FilterObservation(env, {others})`" if others else remedy
            what = f"{_name(keys)} is a {type(part).__name__}, which cannot be flattened"
            raise EnvError(f"--env-id: {what}; in a copy's make_env, {remedy}")


class DiscreteParts:
    """Flattening would fail on a value outside its space, or take it for another."""

    def __init__(self, space: gym.Space) -> None:
        self.parts = []
        for keys, part in leaves(space):
            if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                sizes, first = choices(part)
                self.parts.append((keys, part, list(map(range, first, first + sizes))))

    def check(self, obs: Any) -> None:
        for keys, space, ranges in self.parts:
            value = obs
            for key in keys:
                value = value[key]
            numbers = [value] if type(value) is int else np.ravel(value).tolist()
            if not all(number in allowed for number, allowed in zip(numbers, ranges, strict=False)):
                what = f"{_name(keys)} is {np.asarray(value).tolist()}, outside its {space}"
                raise EnvError(f"--env-id: {what}; declare a space that holds every value, an episode's last too")
