"""Flags as the words of a command, and with several values, as --sweep and --space take them."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from cleanrl_utils.errors import UserError, require


def key(flag: str) -> str:
    """`--learning-rate=1`, `learning-rate` and `learning_rate` are one flag."""
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def flags_in(command: Iterable[str]) -> set[str]:
    return {key(word) for word in command if word.startswith("--")}


def split(text: str, source: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise UserError(f"{source} cannot be split into words ({error}); check its quotes") from None


def assignments(texts: list[str], source: str) -> dict[str, str]:
    """What follows `NAME=` in each text, by flag."""
    found: dict[str, str] = {}
    for text in texts:
        name, _, values = text.partition("=")
        require(re.fullmatch(r"\w[\w.-]*", name) and values, f"{source} {text}: write NAME=VALUE,VALUE")
        require(key(name) not in ("env_id", "seed"), f"{source} cannot vary {name}, which has flags of its own")
        require(key(name) not in found, f"{source} names {name} twice")
        found[key(name)] = values
    return found


def choices(name: str, text: str, source: str) -> list[str]:
    values = [value.strip() for value in text.split(",")]
    require(all(values) and len(set(values)) == len(values), f"{source} {name}={text} has an empty or repeated value")
    return values


def words(flags: Mapping[str, Any]) -> tuple[str, ...]:
    """As a command line. A list is several words."""
    line: list[str] = []
    for name, value in flags.items():
        flag = "--" + key(name).replace("_", "-")
        parts = list(value) if isinstance(value, list | tuple) else [value]
        line += [f"{flag}={parts[0]}"] if len(parts) == 1 else [flag, *map(str, parts)]
    return tuple(line)
