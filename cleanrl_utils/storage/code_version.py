"""Which code a run ran: its script, the user's own modules that this imports, and those of its env."""

import ast
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from cleanrl_utils.storage import further_files, imports, script_copies

# A digest for "script", "imports" and "env", empty where there are no such files. A part that a run did not record is
# absent. The versions of a run that was resumed after an edit are joined by "+". Each of a run's further files is a
# part too, under a name that does not give its path away.
Code = dict[str, str]
_PARTS = "script", "imports", "env"
_FURTHER = "file-"
_noted: dict[tuple[Path, str], Code] = {}


def _is_remark(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _outline(node: Any) -> Any:
    """Without docstrings and empty fields, so that it is the same in every Python, unlike `ast.dump`."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_remark(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node)}
        return type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}
    return node


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def _of_file(path: Path) -> str:
    try:
        source = path.read_bytes() if path.is_file() else b""
    except OSError:
        return "unreadable"
    try:
        if further_files.is_model(path.name):
            return _digest(ElementTree.canonicalize(source, strip_text=True))
        return _digest(_outline(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # such as a compiled extension
        return _digest(source)


def _of_files(paths: Iterable[Path]) -> str:
    named = sorted((path.name, _of_file(path)) for path in paths)
    return _digest(named) if named else ""


def _modules(script: Path, env_id: str) -> tuple[set[Path], set[Path]]:
    """The user's own files that the script leads to, and those that only the env's id does."""
    script = script.resolve()
    imported = imports.users_files([script], script.parent) | imports.of_program_around(script)
    return imported - {script}, imports.of_env(env_id, script.parent) - imported


def of(script: Path, env_id: str) -> Code:
    """As the files are now."""
    imported, of_env = _modules(script, env_id)
    return {"script": _of_file(script), "imports": _of_files(imported), "env": _of_files(of_env)}


def note(script: Path, env_id: str) -> Code:
    """Call this as a script starts, since it may be edited again before the run has a folder."""
    _noted[script.resolve(), env_id] = code = of(script, env_id)
    return code


def of_further(names: Iterable[str]) -> Code:
    """As these files are now."""
    return {_FURTHER + _digest(name): _of_file(Path(name)) for name in names}


def further_parts(code: Code) -> Code:
    return {part: version for part, version in code.items() if part.startswith(_FURTHER)}


def further_names(config: Mapping[str, Any]) -> list[str]:
    return list(further_files.texts(config.get("code_files")))


def running(script: Path, flags: Mapping[str, Any]) -> tuple[Code, list[str]]:
    """The code of this process's run, and the names of its further files."""
    env_id = flags["env_id"]
    names = further_files.of_run(script, flags, itertools.chain(*_modules(script, env_id)))
    code = _noted.get((script.resolve(), env_id)) or of(script, env_id)
    return code | of_further(names), names


def is_mixed(code: Code) -> bool:
    return any("+" in version for version in code.values())


def label(code: Code) -> str:
    """A short name for all but the env's part."""
    further = further_parts(code)
    files = _digest(sorted(further.items())) + "+" * is_mixed(further) if further else ""
    return "-".join(filter(None, [code["script"], code.get("imports"), files]))


def _joined(versions: Iterable[str]) -> str:
    return "+".join(version for version, _ in itertools.groupby(versions))


def checked(value: Any) -> Code:
    """What a file gives as a run's code, or nothing if it is not that."""
    is_code = isinstance(value, dict) and "script" in value
    return {part: str(x) for part, x in value.items() if part in _PARTS or part.startswith(_FURTHER)} if is_code else {}


def recorded(folder: Path, config: Mapping[str, Any]) -> Code:
    """Formats 1 and 2 have only the copies of the script."""
    if code := checked(config.get("code")):
        return code
    copies = script_copies.copies(folder, config)
    return {"script": _joined(map(_of_file, copies))} if copies else {}


def continued(earlier: Code, now: Code) -> Code:
    """Of a run that goes on under `now`."""
    return earlier | {part: _joined([*earlier.get(part, x).split("+"), x]) for part, x in now.items()}


def same(first: Code, second: Code) -> bool:
    """As far as both are known."""
    return all(first[part] == second[part] for part in first.keys() & second.keys())


def _edited_after(paths: Iterable[Path], moment: Path) -> bool:
    return any(path.stat().st_mtime > moment.stat().st_mtime for path in paths)


def ran(folder: Path, config: Mapping[str, Any], script: Path, code: Code) -> bool:
    """Whether a run is of this code alone. Modules that it did not record must be older than it."""
    own = recorded(folder, config)
    if "imports" in own:
        return own == code | of_further(further_names(config))
    modules = itertools.chain(*_modules(script, str(config["args"].get("env_id"))))
    return same(own, code) and not _edited_after(modules, folder / "config.json")


def scripts_in(command: Sequence[str]) -> list[Path]:
    """The Python files that a command names, as paths or after -m, also inside a quoted command."""
    words = [part for word in command for part in (word, *word.split())]
    found = [Path(word).resolve() for word in words if word.endswith(".py") and os.path.isfile(word)]
    for word, module in itertools.pairwise(words):
        if word == "-m" and module != "-m" and (files := imports.files(f"{module}.__main__")):
            found += [files[-1]] if files[-1].stem in ("__main__", module.rpartition(".")[2]) else []
    return list(dict.fromkeys(found))


def of_command(command: Sequence[str], env_id: str) -> str:
    """One digest, for a program that keeps no run folder."""
    return _digest([of(script, env_id) for script in scripts_in(command)])


def command_is_older(command: Sequence[str], env_id: str, moment: Path) -> bool:
    """Whether none of its files has been written to since that one."""
    files = [path for x in scripts_in(command) for path in itertools.chain([x], *_modules(x, env_id))]
    return not _edited_after(files, moment)
