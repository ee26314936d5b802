"""Noticing that a Python value has changed since a function was compiled with it."""

import inspect
from collections.abc import Callable, Mapping
from operator import itemgetter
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
        self.holders: list[tuple[Any, list[Any]]] = []
        self.lengths: list[tuple[Any, int]] = []
        for value in (self.function, *inputs):
            self.follow(value)
        self.places: list[tuple[Any, list[Any], Callable[[Any], Any], Any]] = []  # holder, keys, getter, first values
        for holder, keys in self.holders:
            if plain := [key for key in keys if is_plain(holder[key]) and (key in self.names or not named)]:
                self.places.append((holder, plain, getter := itemgetter(*plain), getter(holder)))
        held = ((holder, key, holder[key]) for holder, keys in self.holders for key in keys if key in self.names)
        self.arrays = [place for place in held if arrays and hasattr(place[2], "shape") and not is_plain(place[2])]

    def note(self, holder: Any, keys: list[Any]) -> None:
        self.holders.append((holder, keys))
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
        for holder, keys, getter, first in self.places:
            try:
                if getter(holder) == first:
                    continue
            except (LookupError, ValueError, RuntimeError):  # it is gone, or has become an array
                return keys[-1]
            firsts = first if len(keys) > 1 else [first]
            return next(key for key, old in zip(keys, firsts, strict=True) if holder[key] != old)
        for holder, length in self.lengths:
            if len(holder) != length:
                return f"the length of a {type(holder).__name__}"
        for holder, key, array in self.arrays:
            if holder[key] is not array:
                return key
        return None
