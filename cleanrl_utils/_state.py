"""Saving and restoring a script's state: a dict of objects, each of which is restored in place."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils.errors import require


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    yield env
    if hasattr(vars(env).get("env"), "step") and env.unwrapped is not env:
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


def check(state: dict[str, Any]) -> None:
    for name, value in state.items():
        in_place = isinstance(value, dict | list | deque | set | np.ndarray | np.random.Generator | VectorEnv)
        require(
            in_place or hasattr(value, "load_state_dict") or hasattr(value, "copy_"),
            f"the state's {name!r} cannot be restored in place: keep it in a dict, or give its class "
            "state_dict and load_state_dict",
        )


def capture(value: Any) -> Any:
    if isinstance(value, VectorEnv):
        return capture_layers(value)
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: capture(item) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [capture(item) for item in value]
    return value


def restore(value: Any, saved: Any) -> Any:
    """`value` with its saved content or, if it cannot be changed in place, what replaces it."""
    if isinstance(value, VectorEnv):
        restore_layers(value, saved)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(_as_tensors(saved) if hasattr(value, "named_parameters") else saved)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, dict):
        for key, item in saved.items():
            value[key] = restore(value.get(key), item)
    elif isinstance(value, list):
        value[:] = [restore(value[i] if i < len(value) else None, item) for i, item in enumerate(saved)]
    elif isinstance(value, deque):
        value.clear()
        value.extend(saved)
    elif isinstance(value, set):
        value.clear()
        value.update(saved)
    elif isinstance(value, np.ndarray) and value.shape == np.shape(saved):
        value[...] = saved
    elif hasattr(value, "copy_"):
        tensor = sys.modules["torch"].as_tensor(saved, device=value.device)
        if tensor.shape != value.shape:
            return tensor
        value.detach().copy_(tensor)
    else:
        return saved
    return value


def _as_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    from_numpy = sys.modules["torch"].from_numpy
    return {name: from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}


class Generators:
    """The global random number generators. `device` is torch's, in a torch script."""

    def __init__(self, device: Any) -> None:
        self.torch: dict[str, Any] = {}
        if device is not None:
            self.torch["cpu"] = sys.modules["torch"]
            if device.type == "cuda":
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
