"""Tying an adapter to the script that it serves."""

import inspect
from types import MethodType
from typing import Any, ClassVar


class Bound:
    """A class that reaches its script as `self.script`."""

    script: ClassVar[Any]


def bind(script: Any, *adapters: Any, **named: Any) -> dict[str, Any]:
    """The adapters by name. A `Bound` class, or a function whose first parameter is `script`, is given the script."""
    names = {adapter.__name__: adapter for adapter in adapters} | named
    for name, adapter in names.items():
        if inspect.isclass(adapter) and issubclass(adapter, Bound):
            names[name] = type(name, (adapter,), {"script": script, "__module__": script.__name__})
        elif inspect.isfunction(adapter) and next(iter(inspect.signature(adapter).parameters), None) == "script":
            names[name] = MethodType(adapter, script)
    return names
