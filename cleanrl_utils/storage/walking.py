"""A walk over all that can be reached from an object: containers' items, objects' attributes, and modules' parts."""

import enum
import functools
import inspect
import logging
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl_utils.storage import capturing
from cleanrl_utils.storage.capturing import CONTAINERS, PLAIN, is_array, is_torch

Route = tuple[Any, ...]  # keys and attributes' names, from the root
_CONSTANTS = (enum.Enum, PurePath, np.dtype, range, slice, re.Pattern)
_NOT_STATE = (logging.Logger, gym.Space, weakref.ref, functools.partial, np.ufunc, type(Ellipsis))
_OF_EVERY_WRAPPER = {"env", "_saved_kwargs", "_cached_spec", "_metadata", "metadata"}


class Place(NamedTuple):
    route: Route
    holder: Any
    value: Any

    def put(self, value: Any) -> None:
        if isinstance(self.holder, CONTAINERS):
            self.holder[self.route[-1]] = value  # type: ignore[index]
        elif is_torch(self.holder, "nn.Module", "Tensor"):
            setattr(self.holder, self.route[-1], value)
        else:
            object.__setattr__(self.holder, self.route[-1], value)  # a frozen dataclass too


class _Unwrapped:
    """A wrapper's own attributes, without the env that it wraps."""

    def __init__(self, wrapper: Any) -> None:
        self.__dict__ = vars(wrapper)


def own_parts(wrappers: Iterable[Any]) -> dict[str, Any]:
    """Of those wrappers that have no `state_dict`, by their class, so that another can be added before resuming."""
    parts: dict[str, Any] = {}
    for wrapper in wrappers:
        if not capturing.saves_itself(wrapper):
            name = type(wrapper).__name__
            parts[name + "'" * sum(key.rstrip("'") == name for key in parts)] = _Unwrapped(wrapper)
    return parts


def dotted(route: Route) -> str:
    return ".".join(map(str, route))


def is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or (isinstance(value, tuple) and all(map(is_plain, value)))


def is_data(value: Any) -> bool:
    """Plain values and arrays, or containers of only those. A parameter is more: it has an identity."""
    if isinstance(value, CONTAINERS):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(isinstance(item, PLAIN) or is_data(item) for item in items)
    return isinstance(value, PLAIN) or (is_array(value) and not is_torch(value, "nn.Parameter"))


def is_code(value: Any) -> bool:
    is_wrapped = "__wrapped__" in getattr(value, "__dict__", ())  # as a compiled function is
    return inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value) or is_wrapped


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or is_torch(value, "dtype", "device")


def is_ring(value: Any) -> bool:
    return hasattr(type(value), "IN_STATE_DICT")


def is_optimiser(value: Any) -> bool:
    return is_torch(value, "optim.Optimizer", "optim.lr_scheduler.LRScheduler")


def is_opaque(value: Any) -> bool:
    """Whether it may hold state that cannot be seen, as an iterator or a library's compiled object does."""
    known = is_data, is_array, is_code, is_constant, capturing.is_generator, capturing.saves_itself
    if isinstance(value, (*CONTAINERS, *_NOT_STATE)) or any(test(value) for test in known):
        return isinstance(value, set | frozenset) and not is_data(value)
    return not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


@functools.cache
def _of_every_module() -> set[str]:
    return {*vars(sys.modules["torch"].nn.Module()), "_compiled_call_impl", "_is_full_backward_hook"} - {"training"}


def _parts(value: Any) -> dict[Any, Any]:
    """An object with a `state_dict` answers for its own attributes, unless it is a module or a ring."""
    if is_torch(value, "nn.Module"):
        own = {name: part for name, part in vars(value).items() if name not in _of_every_module()}
        tensors = value.named_parameters, value.named_buffers
        named = [pair for kind in tensors for pair in kind(recurse=False, remove_duplicate=False)]
        return dict(named) | dict(value.named_children()) | own
    if is_torch(value, "nn.Parameter") or (is_torch(value, "Tensor") and value.requires_grad and value.is_leaf):
        return {"requires_grad": value.requires_grad, "grad": value.grad}
    if is_torch(value, "optim.Optimizer"):
        return dict(enumerate(parameter for group in value.param_groups for parameter in group["params"]))
    if is_optimiser(value):
        return {"optimizer": value.optimizer}
    if is_ring(value):
        return {name: part for name, part in vars(value).items() if name not in value.IN_STATE_DICT}
    if isinstance(value, gym.vector.VectorEnv):
        return own_parts(list(capturing.layers(value))[:-1])
    if isinstance(value, _Unwrapped):
        return {name: part for name, part in vars(value).items() if name not in _OF_EVERY_WRAPPER}
    if is_data(value) or is_array(value) or is_code(value) or is_constant(value) or isinstance(value, _NOT_STATE):
        return {}
    if capturing.saves_itself(value) or capturing.is_generator(value) or isinstance(value, set | frozenset):
        return {}
    if isinstance(value, CONTAINERS):
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    slots = {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def _slots(value: Any) -> list[str]:
    members = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    return [name for name, _ in members if not name.startswith("__")]


def walk(root: Any, ignored: Iterable[Any] = ()) -> Iterator[Place]:
    """Nearest first. An object is met once, by its shortest route; data is met wherever it is held."""
    seen = {id(value): value for value in (root, *ignored)}
    waiting = [Place((), None, root)]
    for place in waiting:
        yield place
        for key, part in _parts(place.value).items():
            if id(part) not in seen and not is_torch(part, "distributions.Distribution"):
                if not is_data(part):
                    seen[id(part)] = part
                waiting.append(Place((*place.route, key if is_plain(key) else type(key).__name__), place.value, part))
