"""The copies of its script that a run folder keeps, and whether the script at hand is the one that it ran."""

import itertools
import sys
from pathlib import Path
from typing import Any

from cleanrl_utils import storage
from cleanrl_utils.errors import require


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
    copies = list(itertools.takewhile(Path.exists, _names(folder, config["script"])))
    last = next((path for path in copies if path.name == config.get("script_copy")), copies[-1] if copies else None)
    if last and last.read_bytes() == script.read_bytes():
        return
    if script.name != config["script"]:
        other = f"{folder} was trained by {config['script']}, whose code differs from {script.name}"
        remedy = f"use {config['script']}" + (f", of which {last} is a copy" if last else "")
        require(not resuming, f"--resume {other}; {remedy}")
        print(f"warning: {other}, so its policy may act differently here; {remedy}.", file=sys.stderr)
    elif last:
        kept = "Both versions are kept in the folder." if resuming else f"The code that ran is {last}."
        print(f"{script.name} has been edited since this run was saved. {kept}", file=sys.stderr)
