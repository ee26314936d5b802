"""What earlier releases offered and today's code no longer needs. Nothing here is loaded until it is asked for."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any


class _Script:
    """A script's globals as attributes. Adapters work through it, so that those of a copy use the copy's code."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def __getattr__(self, name: str) -> Any:
        return self._names[name] if name in self._names else self._names["__getattr__"](name)


def released_names(family: str, script: dict[str, Any]) -> Callable[[str], Any]:
    """A module `__getattr__` that gives a script the names that it had in earlier releases."""

    @functools.cache
    def adapters() -> dict[str, Any]:
        return dict(importlib.import_module(f"{__name__}._{family}").adapters(_Script(script)))

    def look_up(name: str) -> Any:
        if name == "__all__":
            return [*(own for own in script if not own.startswith("_")), *adapters()]
        if name.startswith("_") or name not in adapters():
            raise AttributeError(f"module {script['__name__']!r} has no attribute {name!r}")
        return adapters()[name]

    return look_up


def _made_by(make_env: Callable[..., Any], *inputs: Any) -> Any:
    """A program may have put a `make_env(env_id, render_mode)` of its own in a script's place."""
    parameters = inspect.signature(make_env).parameters.values()
    takes_all = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    positional = sum(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    return make_env(*inputs[: None if takes_all else positional])


def _minimise(optimiser: Any, *inputs: Any, **keywords: Any) -> Any:
    return importlib.import_module(f"{__name__}._adam").minimise(optimiser, *inputs, **keywords)


def _upgraded(checkpoint: dict[str, Any], args: Any) -> dict[str, Any]:
    """A checkpoint's state, in the newest format."""
    if checkpoint["format_version"] > 1:
        return dict(checkpoint["state"])
    return dict(importlib.import_module(f"{__name__}._format_1").upgraded(checkpoint, args))
