"""Failures that a user can fix, reported as one short message."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATORS = re.compile(r"can't allocate memory|out of memory|std::bad_alloc", re.I)  # torch's and XLA's words


class UserError(Exception):
    """The message names the flag or file at fault, and the remedy."""


class EnvError(UserError):
    """An env breaks Gymnasium's interface."""


def require(condition: object, message: str) -> None:
    """Stop with `message`, and no traceback, unless `condition` holds."""
    if not condition:
        raise UserError(message)


def is_out_of_memory(error: object) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_ALLOCATORS.search(str(error))))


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
    """Exit without a traceback on a UserError, Ctrl-C or a lack of memory. A bug keeps its traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError, ValueError) as error:
        if re.search(r"^KeyboardInterrupt", str(error), re.MULTILINE):  # JAX wraps one that falls in a callback
            sys.exit(130)
        if not is_out_of_memory(error):
            raise
        asked = "".join(f" on asking for {size}" for size in re.findall(r"[\d.]+ ?(?:bytes|[KMGT]iB)", str(error))[:1])
        sys.exit(f"error: memory ran out{asked}; lower the networks' width, the batch, --num-envs or --buffer-size")
