"""The copies of its script that a run folder keeps, and whether the script at hand is the one that it ran."""

import importlib.util
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils import storage
from cleanrl_utils.errors import require

# (script, flag, value) -> the script that has since taken over such runs
_MOVED = {("ppo_playground.py", "recipe", "slm_lab"): "ppo_playground_slm_lab.py"}


def _todays_name(config: dict[str, Any]) -> str:
    for (name, flag, value), successor in _MOVED.items():
        if config["script"] == name and config["args"].get(flag) == value:
            return successor
    return str(config["script"])


def _names(folder: Path, name: str) -> Any:
    stem = Path(name).stem
    return itertools.chain([folder / f"{stem}.py"], (folder / f"{stem}.{n}.py" for n in itertools.count(2)))


def keep(script: Path, folder: Path) -> str:
    """Copy the script into the folder, beside any earlier versions, and return the copy's name."""
    code = script.read_bytes()
    copy = next(path for path in _names(folder, script.name) if not path.exists() or path.read_bytes() == code)
    if not copy.exists():
        with storage.replacing(copy) as file:
            file.write(code)
    return str(copy.name)


def compare(script: Path, folder: Path, config: dict[str, Any], resuming: bool) -> None:
    """Refuse to resume with another script, and warn when evaluating with one. An edit alone is only mentioned."""
    last = last_copy(folder, config)
    if last and last.read_bytes() == script.read_bytes():
        return
    if script.name not in (config["script"], _todays_name(config)):
        other = f"{folder} was trained by {config['script']}, whose code differs from {script.name}"
        remedy = f"use {config['script']}" + (f", of which {last} is a copy" if last else "")
        require(not resuming, f"--resume {other}; {remedy}")
        print(f"warning: {other}, so its policy may act differently here; {remedy}.", file=sys.stderr)
    elif last:
        kept = "Both versions are kept in the folder." if resuming else f"The code that ran is {last}."
        print(f"{script.name} has been edited since this run was saved. {kept}", file=sys.stderr)


def stock_folder() -> Path:
    """Where the package's own scripts are."""
    spec = importlib.util.find_spec("cleanrl")
    assert spec and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations))).resolve()


def copies(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    return list(itertools.takewhile(Path.exists, _names(folder, str(config["script"]))))


def last_copy(folder: Path, config: dict[str, Any]) -> Path | None:
    """The folder's copy of the code that ran last."""
    kept = copies(folder, config)
    return next((path for path in kept if path.name == config.get("script_copy")), kept[-1] if kept else None)


def stock(folder: Path, config: dict[str, Any]) -> Path | None:
    """The package's script that has the same name as the run's, or else the same code."""
    scripts = {path.name: path for path in stock_folder().glob("[!_]*.py")}
    code = copy.read_bytes() if (copy := last_copy(folder, config)) else None
    return scripts.get(_todays_name(config)) or next((x for x in scripts.values() if x.read_bytes() == code), None)


def find(folder: Path, config: dict[str, Any], named: str | Path | None, how: str) -> Path:
    """The script that plays a run: the user's if they have `named` it, and never one that the folder chose."""
    if named is not None:
        require(Path(named).is_file() and Path(named).suffix == ".py", f"the script {named} is not a Python file")
        return Path(named).resolve()
    found = stock(folder, config)
    require(found, f"{folder} was trained by {config['script']}, a modified copy; name your own file with {how}")
    assert found
    return found
