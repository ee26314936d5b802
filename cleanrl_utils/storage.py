"""Files that are replaced atomically, and trees of arrays that are saved without pickle."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from cleanrl_utils.errors import UserError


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
        raise UserError(f"cannot write {path} ({error.strerror}); check the disk's space and permissions") from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def save_tree(path: Path, tree: dict[str, Any]) -> None:
    """Write nested dicts and lists of JSON values, arrays and tensors as an .npz: the arrays, and `tree` as JSON."""
    arrays: dict[str, Any] = {}

    def set_aside(leaf: Any) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name] = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
        return {"__array__": name}

    outline = np.frombuffer(json.dumps(tree, default=set_aside).encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, tree=outline, **arrays)


def load_tree(path: Path, without: str | None = None) -> dict[str, Any]:
    """The inverse of `save_tree`, with NumPy arrays for tensors, less one top-level key. Checksums reveal damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            outline = json.dumps({k: v for k, v in dict(json.loads(arrays["tree"].tobytes())).items() if k != without})
            return dict(json.loads(outline, object_hook=lambda x: arrays[x["__array__"]] if "__array__" in x else x))
    except FileNotFoundError:
        raise UserError(f"{path} is missing; a run started with --no-save-model cannot be reopened") from None
    except (OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError, zipfile.BadZipFile):
        raise UserError(f"{path} is damaged or was not written by a run; restore it or start a new run") from None
