"""Noticing that a Python value has changed since a function was compiled with it."""

import inspect
from collections.abc import Callable, Mapping
from operator import getitem
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

PLAIN = (bool, int, float, str, type(None), np.generic)


def is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN)


class Watch:
    """The plain values that `function` can reach: in `inputs`, in its script's globals, and in whatever those hold.

    With `named`, only those whose names occur in the script's code along the way. With `arrays`, it also notices an
    array that is replaced by another.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], named: bool = False, arrays: bool = False
    ) -> None:
        self.function = inspect.unwrap(function)
        self.seen: set[int] = set()
        self.names: set[Any] = set()
        self.found: list[tuple[Any, list[Any]]] = []
        self.lengths: list[tuple[Any, int]] = []
        for value in (self.function, *inputs):
            self.follow(value)
        held = [(holder, key) for holder, keys in self.found for key in keys]
        plain = [(holder, key) for holder, key in held if is_plain(holder[key]) and (key in self.names or not named)]
        self.holders = [holder for holder, _ in plain]
        self.keys = [key for _, key in plain]
        self.firsts = [holder[key] for holder, key in plain]
        shaped = [(holder, key, holder[key]) for holder, key in held if arrays and hasattr(holder[key], "shape")]
        self.arrays = [place for place in shaped if place[1] in self.names and not is_plain(place[2])]

    def note(self, holder: Any, keys: list[Any]) -> None:
        self.found.append((holder, keys))
        for key in keys:
            self.follow(holder[key])

    def follow(self, value: Any) -> None:
        if is_plain(value) or id(value) in self.seen or isinstance(value, ModuleType):
            return
        self.seen.add(id(value))
        script = self.function.__globals__
        if isinstance(value, FunctionType):
            if (function := inspect.unwrap(value)).__globals__ is script:
                self.follow(function.__code__)
        elif isinstance(value, CodeType):
            self.names |= {*value.co_names, *filter(is_plain, value.co_consts)}
            self.note(script, [name for name in value.co_names if name in script])
            for constant in value.co_consts:
                self.follow(constant)
        elif isinstance(value, property):
            self.follow(value.fget)
        elif isinstance(value, Mapping):
            self.lengths.append((value, len(value)))
            self.note(value, list(value))
        elif isinstance(value, list | tuple):
            self.lengths += [(value, len(value))] * isinstance(value, list)
            self.note(value, list(range(len(value))))
        elif isinstance(value, type):
            if value.__module__ == script["__name__"]:
                self.note(vars(value), [name for name in vars(value) if name[:2] != "__" or name == "__call__"])
                self.follow(value.__bases__)
        elif hasattr(value, "__dict__") and not hasattr(value, "shape"):
            own = type(value).__module__ == script["__name__"]  # a library's private parts are its own business
            names = [name for name, x in vars(value).items() if name[0] != "_" or (own and is_plain(x))]
            self.note(vars(value), names)
            for child in vars(value).get("_modules", {}).values():  # a torch module's
                self.follow(child)
            self.follow(type(value))

    def changed(self) -> Any:
        """The name of a value that has changed, or None."""
        try:
            same = list(map(getitem, self.holders, self.keys)) == self.firsts  # one loop in C: this runs at every step
        except (LookupError, ValueError, RuntimeError):
            return "a value that is gone, or is now an array"
        if not same:
            return next(
                key for x, key, first in zip(self.holders, self.keys, self.firsts, strict=True) if x[key] != first
            )
        for holder, length in self.lengths:
            if len(holder) != length:
                return f"the length of a {type(holder).__name__}"
        for holder, key, array in self.arrays:
            if holder[key] is not array:
                return key
        return None
