"""Saving and restoring a script's state: a dict of objects, each of which is restored in place.

This goes as far as each `state_dict`. What the objects hold beyond that is for `_attributes`.
"""

import operator
import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def is_torch(value: Any, *names: str) -> bool:
    """Whether it is of one of these classes, such as "nn.Module". A JAX script never imports torch."""
    torch = sys.modules.get("torch")
    return bool(torch) and isinstance(value, tuple(operator.attrgetter(name)(torch) for name in names))


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return is_torch(value, "Tensor") or ("jax" in sys.modules and isinstance(value, sys.modules["jax"].Array))


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) or is_torch(value, "Generator")


def is_mutable(value: Any) -> bool:
    is_jax = is_array(value) and not isinstance(value, np.ndarray) and not is_torch(value, "Tensor")
    return not (is_jax or isinstance(value, (*PLAIN, tuple, frozenset)))


def same(first: Any, second: Any) -> bool:
    """Whether two arrays hold the same numbers, wherever they are."""
    first, second = (x.detach().cpu().double() if is_torch(x, "Tensor") else x for x in (first, second))
    return np.array_equal(np.asarray(first), np.asarray(second), equal_nan=True)


def saves_itself(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself. Playground's go as far as they are loaded."""
    yield env
    is_bare = isinstance(env, gym.Env | VectorEnv) and env.unwrapped is env
    if not is_bare and "env" in vars(env):
        yield from layers(env.env)


def capture_layers(env: Any) -> dict[str, list[Any]]:
    """The state of each layer that has any, by its class, so that a wrapper can be added before resuming."""
    saved: dict[str, list[Any]] = {}
    for layer in layers(env):
        if hasattr(layer, "state_dict"):
            saved.setdefault(_kind(layer), []).append(layer.state_dict())
    return saved


def restore_layers(env: Any, saved: dict[str, list[Any]]) -> None:
    unused = {kind: list(states) for kind, states in saved.items()}
    for layer in layers(env):
        if hasattr(layer, "load_state_dict") and unused.get(_kind(layer)):
            layer.load_state_dict(unused[_kind(layer)].pop(0))


def _kind(layer: Any) -> str:
    return "unwrapped" if layer.unwrapped is layer else type(layer).__name__


def joined(state: dict[str, Any]) -> dict[str, Any]:
    """The state, with a dict of "modules" as one module. Anything else in that dict is left to `_attributes`."""
    parts = state.get("modules")
    if not isinstance(parts, dict):
        return state
    modules = {name: part for name, part in parts.items() if is_torch(part, "nn.Module")}
    return state | {"modules": sys.modules["torch"].nn.ModuleDict(modules)} if modules else state


def capture(value: Any) -> Any:
    """Plain values, arrays and containers of those. Any other object is None."""
    if isinstance(value, PLAIN) or is_array(value) or isinstance(value, set | frozenset):
        return value
    if isinstance(value, VectorEnv):
        return capture_layers(value)
    if saves_itself(value):
        return value.state_dict()
    if is_generator(value):
        return _generator_state(value)
    if isinstance(value, dict):
        return {key: capture(item) for key, item in value.items()}
    if isinstance(value, deque):
        return deque(map(capture, value), value.maxlen)
    if isinstance(value, list | tuple):
        build: Any = getattr(value, "_make", list if isinstance(value, list) else tuple)  # a named tuple's
        return build(map(capture, value))
    return None


def restore(value: Any, saved: Any) -> Any:
    """`value` with its saved content or, if it cannot be changed in place, what replaces it."""
    if isinstance(value, PLAIN):
        return saved
    if isinstance(value, VectorEnv):
        restore_layers(value, saved)
    elif saves_itself(value):
        value.load_state_dict(_as_tensors(saved) if is_torch(value, "nn.Module") else saved)
    elif is_generator(value):
        _set_generator_state(value, saved)
    elif is_array(value):
        return _restore_array(value, saved) if is_array(saved) else saved
    elif isinstance(value, CONTAINERS):
        return _restore_container(value, saved)
    return value


def _restore_array(value: Any, saved: Any) -> Any:
    if is_torch(value, "Tensor"):
        tensor = sys.modules["torch"].as_tensor(saved, device=value.device)
        if tensor.shape != value.shape or tensor.is_floating_point() != value.is_floating_point():
            return tensor
        if not tensor.equal(value):  # a constant may be a view that cannot be written to
            value.detach().copy_(tensor)
    elif not isinstance(value, np.ndarray):
        return sys.modules["jax"].numpy.asarray(saved)
    elif value.shape == saved.shape and value.flags.writeable and np.can_cast(np.asarray(saved).dtype, value.dtype):
        value[...] = saved
    else:
        return saved
    return value


def _restore_container(value: Any, saved: Any) -> Any:
    if not isinstance(saved, CONTAINERS) or isinstance(saved, dict) != isinstance(value, dict):
        return saved
    items: Any = saved
    if isinstance(value, dict):
        own = value.__getitem__ if isinstance(value, defaultdict) else value.get
        items = {key: restore(own(key), item) for key, item in items.items()}
    elif not isinstance(value, set | frozenset):
        earlier = _distinct(value)
        items = [restore(next(earlier, None), item) for item in saved]
    if isinstance(value, tuple | frozenset):
        return getattr(value, "_make", type(value))(items)
    value.clear()
    value.extend(items) if isinstance(value, list | deque) else value.update(items)
    return value


def _distinct(items: Any) -> Iterator[Any]:
    """With None for a repeated array, as in `[zeros] * 4`, which could not take four values."""
    seen = set()
    for item in items:
        yield None if id(item) in seen and is_array(item) else item
        seen.add(id(item))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _as_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    from_numpy = sys.modules["torch"].from_numpy
    return {name: from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}


class Generators:
    """The global random number generators. `device` is torch's, in a torch script."""

    def __init__(self, device: Any = None) -> None:
        self.torch: dict[str, Any] = {}
        if "torch" in sys.modules:
            self.torch["cpu"] = sys.modules["torch"]
            if device is not None and device.type == "cuda":
                self.torch["cuda"] = sys.modules["torch"].cuda

    def state_dict(self) -> dict[str, Any]:
        states = {kind: module.get_rng_state() for kind, module in self.torch.items()}
        return {"python": random.getstate(), "numpy": np.random.get_state(), **states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "python" in state:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
        for kind in self.torch.keys() & state.keys():
            self.torch[kind].set_rng_state(sys.modules["torch"].as_tensor(state[kind]))
