"""Files that are replaced atomically, and trees of arrays that are saved without pickle."""

import functools
import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections import deque, namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from cleanrl_utils.errors import UserError, require

DISK_REMEDY = "check the disk's space and permissions"


@dataclass
class Deferred:
    """An array that is fetched only when it is needed, so that many of them are never in memory together."""

    fetch: Callable[[], np.ndarray]
    is_tensor: bool = False

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.fetch()


def free_bytes(folder: Path) -> int:
    """On the disk where this folder is, or will be."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    return shutil.disk_usage(nearest).free


def takes_writes(folder: Path) -> bool:
    """A quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**16))
    except OSError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` holds either all of its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); {DISK_REMEDY}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Replace a JSON file, whole or not at all."""
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def _outline(value: Any, arrays: dict[str, Any]) -> Any:
    """`value` as JSON, with its arrays set aside, and a mark on whatever JSON would lose."""
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _outline(item, arrays) for key, item in value.items()}
        return {"__items__": [[_outline(key, arrays), _outline(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [_outline(item, arrays) for item in value]
        if isinstance(value, deque):
            return {"__deque__": items, "maxlen": value.maxlen}
        if fields := getattr(value, "_fields", None):
            return {"__named__": items, "fields": fields}
        return items if isinstance(value, list) else {"__tuple__" if isinstance(value, tuple) else "__set__": items}
    if isinstance(value, bytes):
        return {"__bytes__": value.hex()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"__number__": value.item(), "dtype": value.dtype.name}
    name = str(len(arrays))
    if hasattr(value, "detach"):
        value = Deferred(functools.partial(_on_host, value), is_tensor=True)
    if isinstance(value, Deferred):
        arrays[name] = value
        return {"__array__": name, "tensor": value.is_tensor}
    arrays[name] = np.asarray(value)
    require(
        arrays[name].dtype != object,
        f"a {type(value).__name__} cannot be saved: give it a state_dict of numbers, text, arrays, lists and dicts",
    )
    return {"__array__": name, "tensor": False}


def _on_host(tensor: Any) -> np.ndarray:
    is_unknown_to_numpy = str(tensor.dtype) == "torch.bfloat16"
    return np.asarray((tensor.float() if is_unknown_to_numpy else tensor).detach().cpu())


@functools.cache
def _named_tuple(*fields: str) -> Any:
    """It stands in for a class of the user's, which a file must not choose."""
    return namedtuple("Saved", fields)


def _filled(value: Any, arrays: Any, exact: bool) -> Any:
    """The inverse of `_outline`."""
    match value:
        case list():
            return [_filled(item, arrays, exact) for item in value]
        case {"__array__": name}:
            is_tensor = exact and value.get("tensor") and "torch" in sys.modules
            return sys.modules["torch"].from_numpy(arrays[name]) if is_tensor else arrays[name]
        case {"__items__": items}:
            return {_filled(key, arrays, True): _filled(item, arrays, exact) for key, item in items}
        case {"__tuple__": items}:
            return (tuple if exact else list)(_filled(items, arrays, exact))
        case {"__named__": items, "fields": fields}:
            return _named_tuple(*fields)(*_filled(items, arrays, exact))
        case {"__deque__": items, "maxlen": longest}:
            return deque(_filled(items, arrays, exact), longest) if exact else _filled(items, arrays, exact)
        case {"__set__": items}:
            return set(_filled(items, arrays, True))
        case {"__bytes__": text}:
            return bytes.fromhex(text)
        case {"__number__": number, "dtype": dtype}:
            return np.array(number, dtype)[()] if exact else np.array(number, dtype)
        case dict():
            return {key: _filled(item, arrays, exact) for key, item in value.items()}
    return value


def save_tree(path: Path, tree: dict[str, Any]) -> None:
    """Write nested containers of numbers, text, arrays and tensors as an .npz: the arrays, and `tree` as JSON."""
    arrays: dict[str, Any] = {}
    outline = np.frombuffer(json.dumps(_outline(tree, arrays)).encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, tree=outline, **arrays)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing; a run started with --no-save-model cannot be reopened") from None
    except (OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError, zipfile.BadZipFile):
        raise UserError(f"{path} is damaged or was not written by a run; restore it or start a new run") from None


def load_tree(path: Path, without: str | None = None, exact: bool = False, deferring: bool = False) -> dict[str, Any]:
    """The inverse of `save_tree`, less one top-level key. Checksums reveal damage.

    Tensors come back as NumPy arrays and tuples as lists, unless `exact` is set. With `deferring`, the pieces of a
    replay buffer are `Deferred`, and the file stays open while they last.
    """

    def fetch(name: str) -> np.ndarray:
        with _reading(path):
            return np.asarray(arrays[name])

    def deferred(entry: dict[str, Any]) -> dict[str, Any]:
        if "written" in entry and isinstance(entry.get("pieces"), dict):
            for pieces in entry["pieces"].values():
                pieces[:] = [Deferred(functools.partial(fetch, piece["__array__"])) for piece in pieces]
        return entry

    with _reading(path):
        arrays = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False)
        outline = dict(json.loads(arrays["tree"].tobytes(), object_hook=deferred if deferring else None))
        return dict(_filled({key: item for key, item in outline.items() if key != without}, arrays, exact))
