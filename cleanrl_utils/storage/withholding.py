"""Keeping keys, passwords and a user's paths out of what leaves this machine."""

import ast
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credentials?|auth(orization)?|(account|user)_?(id|name)?|(\b|_)pin)$",
    re.I,
)
_SECRET_IN_URL = re.compile(r"(?<=://)\S*@|(?<=[?&;\s])\w*(key|token|secret|passw(or)?d|pwd|sig)=[^&;\s]*", re.I)
_HOME_DEPTH = 2  # as in /home/ada


def _is_secret(name: str, value: Any) -> bool:
    return bool(_SECRET_NAME.search(name)) and not isinstance(value, bool | None)


def _is_plain(name: str, value: Any, public: Collection[str]) -> bool:
    if _is_secret(name, value):
        return False
    if isinstance(value, dict):
        return all(re.fullmatch(r"[\w.]+", key) and _is_plain(key, item, public) for key, item in value.items())
    if isinstance(value, list):
        return all(_is_plain(name, item, public) for item in value)
    return not isinstance(value, str) or value in public


def shown_id(env_id: str) -> str:
    """Of an id that is a path out of the working folder, only the file and its own folder, unless that is a home."""
    path = Path(env_id)
    if not (path.is_absolute() or ".." in path.parts):
        return env_id
    is_home = len(path.parent.parents) <= _HOME_DEPTH or path.parent.name in (Path.home().name, "..")
    return path.name if is_home else f"{path.parent.name}/{path.name}"


def texts_in(source: bytes) -> set[str]:
    """The strings that a script spells out, and so publishes anyway."""
    with suppress(SyntaxError, ValueError):
        constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
        return {value for value in constants if isinstance(value, str)}
    return set()


def split(flags: Mapping[str, Any], public: Collection[str], asked: Collection[str]) -> tuple[dict, list[str]]:
    """The flags to publish, and the names of the rest, such as `db_url` and `env_kwargs.api_key`.

    Any text may be a secret, so only that in `public` goes. So do numbers, unless their name is that of a secret.
    """
    shown: dict[str, Any] = {}
    withheld = []
    for name, value in flags.items():
        if name == "env_kwargs":
            shown[name] = {key: x for key, x in value.items() if key in asked or _is_plain(key, x, public)}
            withheld += [f"{name}.{key}" for key in value if key not in shown[name]]
        elif name == "env_id":  # it and the experiment's name are in the repository's name
            shown[name] = value if name in asked else shown_id(value)
        elif name in asked or name == "exp_name" or _is_plain(name, value, public):
            shown[name] = value
        else:
            withheld.append(name)
    return shown, withheld


def masked(value: Any, name: str = "") -> Any:
    """For where runs are compared by their flags, so that other text must stay: W&B, and result files."""
    if _is_secret(name, value):
        return "(withheld)"
    if isinstance(value, dict):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    if isinstance(value, str):
        return re.sub(rf"{re.escape(str(Path.home()))}(?=/|$)", "~", _SECRET_IN_URL.sub("", value))
    return value
