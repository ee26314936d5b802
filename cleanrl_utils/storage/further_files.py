"""A run's files that no import statement shows: modules that it imports by a computed name, and robots' models."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.storage import imports, withholding

_MODELS = ".xml", ".urdf", ".mjz"
_INCLUDE = re.compile(rb"""<include\s+file\s*=\s*["']([^"']+)""")
_STARTED = time.time()


def texts(value: Any) -> Iterator[str]:
    """All the strings in a flag's value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts(item)


def is_model(text: str) -> bool:
    return text.endswith(_MODELS)


def _loaded_modules(script: Path) -> set[Path]:
    """The user's own in this process, if it is the script's. Those that a library has generated are on no path."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    if not main or Path(main).resolve() != script:
        return set()
    on_the_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    places = [script.parent, Path.cwd(), *(Path(folder).resolve() for folder in on_the_path)]
    found = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and imports.is_users(Path(file)):
            path = Path(file).resolve()
            if any(map(path.is_relative_to, places)) and path in imports.files(name):
                found.add(path)
    return set(filter(imports.is_users, found))


def _models_named_in(module: Path) -> Iterator[Path]:
    """One that has been written since the start is the run's output."""
    for name in filter(is_model, withholding.texts_in(module.read_bytes())):
        name = name.lstrip("/") if not os.path.isfile(name) else name  # as in f"{HERE}/robot.xml"
        folders = module.parent, *filter(os.path.isdir, module.parent.glob("*")), Path.cwd()
        path = next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
        if path and path.stat().st_mtime < _STARTED:
            yield path


def _with_included(model: Path) -> set[Path]:
    found = {model.resolve()}
    waiting = [model]
    while waiting:
        path = waiting.pop()
        names = map(os.fsdecode, _INCLUDE.findall(path.read_bytes()))
        places = {(folder / name).resolve() for name in names for folder in (model.parent, path.parent)}
        new = set(filter(os.path.isfile, places)) - found
        found |= new
        waiting += new
    return found


def of_run(script: Path, flags: Mapping[str, Any], known: Iterable[Path]) -> list[str]:
    """From the working folder, without the `known` modules. Call it once the envs and the networks are built."""
    script = script.resolve()
    known = {script, *known}
    modules = _loaded_modules(script) - known
    models = [Path(text) for text in texts(dict(flags)) if is_model(text) and os.path.isfile(text)]
    models += [model for module in modules | known if module.exists() for model in _models_named_in(module)]
    return sorted(map(os.path.relpath, modules.union(*map(_with_included, models))))
