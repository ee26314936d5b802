"""Finding a patch to an env's class or module, by comparing each with a second copy from its file."""

import importlib.util
import sys
from typing import Any

import numpy as np

from cleanrl_utils.storage import capturing

_OF_TASKS = ("gymnasium.envs.", "shimmy.", "dm_control.suite.", "dm_control.rl.")
_SKIPPED = {"metadata", "_abc_impl", "__slotnames__", "__annotations__", "__builtins__", "__warningregistry__"}


def find(env: Any) -> str | None:
    """The first name, in the modules that define this unwrapped env, that is not as its file has it."""
    inner = getattr(env, "_env", None)  # dm_control's, inside Shimmy's
    parts = [env, inner, getattr(inner, "task", None), getattr(inner, "physics", None)]
    names = {kind.__module__ for part in parts for kind in type(part).__mro__}
    for name in sorted(name for name in names if name.startswith(_OF_TASKS)):
        module: Any = sys.modules[name]
        fresh = importlib.util.module_from_spec(module.__spec__)
        module.__spec__.loader.exec_module(fresh)
        for key in sorted(vars(fresh).keys() - _SKIPPED):
            if not _alike(getattr(module, key, None), getattr(fresh, key)):
                return f"{name}.{key}"
    return None


def _alike(live: Any, fresh: Any) -> bool:
    if live is fresh:
        return True
    if type(live).__qualname__ != type(fresh).__qualname__:
        return False
    if isinstance(fresh, type):
        return _alike(*({key: x for key, x in vars(kind).items() if key not in _SKIPPED} for kind in (live, fresh)))
    if isinstance(fresh, dict):
        return live.keys() == fresh.keys() and all(_alike(live[key], fresh[key]) for key in fresh)
    if isinstance(fresh, list | tuple):
        return len(live) == len(fresh) and all(map(_alike, live, fresh))
    if isinstance(fresh, (*capturing.PLAIN, np.ndarray)):
        return np.array_equal(np.asarray(live), fresh)
    if hasattr(fresh, "__code__"):
        return live.__code__ == fresh.__code__ and _alike(live.__defaults__, fresh.__defaults__)
    if isinstance(fresh, property):
        return _alike(live.fget, fresh.fget)
    return not isinstance(fresh, staticmethod | classmethod) or _alike(live.__func__, fresh.__func__)
