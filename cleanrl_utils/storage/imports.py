"""Which files an import would run, found without running any of them."""

import ast
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_LIBRARIES = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]
_SITES = {"site-packages", "dist-packages"}
_ENTRY_POINT = re.compile(r"([\w.]+):[\w./-]+")  # "my_envs.maze:Maze", or an env id


def specs(module: str, beside: Path | None = None) -> list[ModuleSpec]:
    """Of its packages from the outermost on, and then of the module, as far as they exist."""
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [*([str(beside)] if beside else []), *sys.path, os.getcwd()])
    if spec is None or not spec.has_location:
        with suppress(ImportError, ValueError):  # an editable install has a finder of its own
            installed = importlib.util.find_spec(top)
            spec = installed if installed and installed.has_location else spec
    found = []
    while spec:
        found.append(spec)
        places = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(inner.pop(0), places) if inner else None
    return found


def files(module: str, beside: Path | None = None) -> list[Path]:
    return [Path(str(spec.origin)).resolve() for spec in specs(module, beside) if spec.has_location]


@functools.cache
def _installed_in(folder: str) -> set[Path]:
    """The packages that pip has put in a folder, as with --target."""
    lines = [line for record in Path(folder).glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines()]
    names = {os.fsdecode(re.split(rb"[/,]", line)[0]) for line in lines}
    return {Path(folder).resolve() / name for name in names if name}


def is_users(path: Path) -> bool:
    """Unlike an installed package's file."""
    if _SITES.intersection(path.parts):
        return False
    packages = [x for folder in sys.path if Path(folder).name not in _SITES for x in _installed_in(folder)]
    return {*_LIBRARIES, *packages}.isdisjoint([path, *path.parents])


def _named_by(path: Path, beside: Path | None) -> Iterator[Path]:
    """The files that this one imports, anywhere in it, or names in an entry point."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (file for name in names for file in files(name.name, beside))
            case ast.ImportFrom(module=module, names=names, level=level) if level < len(path.parts):
                package = path.parents[level - 1] if level else None
                for name in names:
                    dotted = ".".join(filter(None, [package.name if package else "", module, name.name]))
                    yield from files(dotted, package.parent if package else beside)
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield from files(module, beside)
            case ast.Constant(value=str(text)) if entry := _ENTRY_POINT.fullmatch(text):
                yield from files(entry[1], beside)


def users_files(first: Iterable[Path], beside: Path | None = None) -> set[Path]:
    """These, and all of the user's own that they lead to. `beside` is the script's folder."""
    found = set(first)
    waiting = list(found)
    while waiting:
        new = set(filter(is_users, _named_by(waiting.pop(), beside))) - found
        found |= new
        waiting += new
    return found


def of_program_around(script: Path) -> set[Path]:
    """The user's own files in the running program, if that imports the script and so may have changed it."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    main = Path(name).resolve() if name else None
    is_around = main and is_users(main) and script in _named_by(main, main.parent)
    return users_files([main], main.parent) if main and is_around else set()


def module_in(env_id: str) -> str:
    """The one that an id such as `my_envs:Maze-v0` or `playground/my_tasks:Walk` imports, or nothing."""
    return env_id.partition(":")[0].removeprefix("playground/") if ":" in env_id else ""


def of_env(env_id: str, beside: Path | None = None) -> set[Path]:
    """The user's own files behind an id."""
    module = module_in(env_id)
    return users_files(filter(is_users, files(module, beside)), beside) if module else set()
