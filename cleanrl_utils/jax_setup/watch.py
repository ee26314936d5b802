"""Noticing that a Python value has changed since JAX compiled a function with it. JAX has no guards of its own."""

import functools
import inspect
import operator
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cleanrl_utils.storage.capturing import PLAIN

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT = object()


def _is_users(path: str | None, module: str | None) -> bool:
    """The scripts count as the user's, also when they are installed."""
    package = (module or "").partition(".")[0]
    if package in ("cleanrl", "__main__"):
        return True
    is_installed = "site-packages" in str(path) or "dist-packages" in str(path)  # also outside this environment
    return package != "cleanrl_utils" and bool(path) and not (is_installed or str(path).startswith(_LIBRARIES))


def _is_users_class(kind: type) -> bool:
    return _is_users(getattr(inspect.getmodule(kind), "__file__", None), kind.__module__)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class Watch:
    """All that the code of `function` can reach by name: from `inputs`, its globals, its closure and its defaults.

    It goes through the user's own functions, classes and modules, and notices a value or an object that is replaced, a
    container that changes length, and a NumPy array that is written to.
    """

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...] = ()) -> None:
        self.seen: dict[int, Any] = {}
        self.names: set[Any] = set()  # those in the code that has been reached
        self.namespaces: list[Mapping[str, Any]] = []  # of modules, classes and objects, which are read by name
        self.places: dict[tuple[int, Any], tuple[Callable[[], Any], str]] = {}
        self.containers: list[tuple[Any, int, str]] = []
        self.arrays: list[tuple[np.ndarray, bytes, str]] = []
        for value in (function, *inputs):
            self.follow(value, "an input")
        count = -1
        while count != len(self.places):  # more code brings more names
            count = len(self.places)
            for namespace in list(self.namespaces):
                self.note_named(namespace, self.names & namespace.keys())
        self.readers = [reader for reader, _ in self.places.values()]
        self.firsts = [reader() for reader in self.readers]

    def note(self, holder: Any, key: Any, reader: Callable[[], Any], name: str) -> None:
        if (id(holder), key) not in self.places:
            self.places[id(holder), key] = reader, name
            self.follow(reader(), name)

    def note_named(self, namespace: Mapping[Any, Any], names: Any) -> None:
        for name in list(names):
            self.note(namespace, name, functools.partial(namespace.get, name, _ABSENT), str(name))

    def follow(self, value: Any, name: str) -> None:
        if isinstance(value, PLAIN) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, FunctionType):
            self.follow_function(value)
        elif isinstance(value, MethodType):
            self.follow((value.__func__, value.__self__), name)
        elif isinstance(value, functools.partial):
            self.follow((value.func, value.args, value.keywords), name)
        elif isinstance(value, property):
            self.follow(value.fget, name)
        elif isinstance(value, np.ndarray):
            self.arrays.append((value, value.tobytes(), name))
        elif isinstance(value, dict | list | tuple | deque | set):
            self.follow_container(value, name)
        elif isinstance(value, ModuleType):
            self.follow_module(value)
        elif isinstance(value, type):
            self.follow_class(value)
        elif hasattr(value, "__dict__") and not hasattr(value, "__array__"):
            self.namespaces.append(vars(value))
            if _is_users_class(type(value)):  # an attribute of its class may come to be shadowed
                self.note_named(vars(value), [key for key, x in vars(type(value)).items() if isinstance(x, PLAIN)])
            self.follow((type(value), vars(value).get("__wrapped__")), name)
            if not _is_users_class(type(value)):  # a library's object, such as a config, reads its own attributes
                self.note_named(vars(value), [key for key, x in vars(value).items() if isinstance(x, dict)])
        else:
            self.follow(type(value), name)
            self.follow(getattr(value, "__wrapped__", None), name)
            for slot, _ in inspect.getmembers_static(type(value), inspect.ismemberdescriptor):
                if _is_users_class(type(value)):
                    self.note(value, slot, functools.partial(getattr, value, slot, _ABSENT), slot)

    def follow_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.follow(getattr(function, "__wrapped__", None), function.__name__)
        if not _is_users(code.co_filename, function.__globals__.get("__name__")):
            return
        names = {name for part in _codes(code) for name in part.co_names}
        self.names |= names | {x for part in _codes(code) for x in part.co_consts if isinstance(x, str)}
        self.note_named(function.__globals__, names & function.__globals__.keys())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.note(cell, None, functools.partial(_contents, cell), name)
        self.follow((function.__defaults__, function.__kwdefaults__), f"a default of {function.__name__}")
        self.namespaces.append(vars(function))

    def follow_container(self, container: Any, name: str) -> None:
        if isinstance(container, tuple):
            for item in container:
                self.follow(item, name)
            self.follow(type(container), name)
        elif isinstance(container, dict):
            self.containers.append((container, len(container), name))
            self.note_named(container, container)
        elif isinstance(container, set):
            self.note(container, None, functools.partial(frozenset, container), name)
        else:
            self.containers.append((container, len(container), name))
            for i in range(len(container)):
                self.note(container, i, functools.partial(operator.getitem, container, i), name)

    def follow_module(self, module: ModuleType) -> None:
        if _is_users(getattr(module, "__file__", None), module.__name__) or not hasattr(module, "__file__"):
            self.namespaces.append(vars(module))

    def follow_class(self, kind: type) -> None:
        if _is_users_class(kind):
            self.namespaces.append(vars(kind))
            self.names |= {"__call__", "__init__", "__getitem__", "__getattr__", "setup"}
            self.follow(kind.__bases__, kind.__name__)

    def changed(self) -> str | None:
        """The name of a value that has changed, or None."""
        for container, length, name in self.containers:
            if len(container) != length:
                return name
        for array, content, name in self.arrays:
            if array.tobytes() != content:
                return name
        now = list(map(operator.call, self.readers))  # loops in C, since this runs at every step
        if all(map(operator.is_, now, self.firsts)):
            return None
        for value, first, (_, name) in zip(now, self.firsts, self.places.values(), strict=True):
            if value is not first and not _equal(value, first):
                return name
        return None


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _equal(value: Any, first: Any) -> bool:
    if isinstance(value, tuple) and isinstance(first, tuple):
        return len(value) == len(first) and all(x is y or _equal(x, y) for x, y in zip(value, first, strict=True))
    return isinstance(value, (*PLAIN, frozenset)) and isinstance(first, (*PLAIN, frozenset)) and bool(value == first)
