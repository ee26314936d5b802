"""Failures that a user can fix, reported as one short message."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the flag or file at fault, and the remedy."""


class EnvError(UserError):
    """An env breaks Gymnasium's interface."""


def require(condition: object, message: str) -> None:
    """Stop with `message`, and no traceback, unless `condition` holds."""
    if not condition:
        raise UserError(message)


def install_hint(extra: str) -> str:
    """The end of an error message that says how to install an extra."""
    return f"in the cleanrl-fast checkout, run: pip install '.[{extra}]'"


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """Check that optional modules are installed, without the cost of importing them."""
    for module in modules:
        require(importlib.util.find_spec(module), f"{purpose} needs the {module} package; {install_hint(extra)}")


@contextmanager
def importing(extra: str) -> Iterator[None]:
    """Around a script's imports from an extra: exit with the install command if one is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"error: this script needs the {error.name} package; {install_hint(extra)}")


@contextmanager
def short_errors() -> Iterator[None]:
    """Exit without a traceback on a UserError or Ctrl-C. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
