"""The folder in which torch keeps compiled code between runs."""

import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

import filelock

from cleanrl_utils import machine
from cleanrl_utils.machine import processor

_ELF_HEADER = struct.Struct("=4s36xQ10xHH")  # the mark, and the section table's place, row size and rows


def prepare() -> None:
    """Choose a lasting folder for this processor, unless the user has, and clear out what a stopped compiler left."""
    with suppress(OSError):  # with a read-only home, torch falls back on the temporary folder
        (own := machine.cache_dir("torch") / processor.kind()).mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(own))
    if sys.platform == "linux" and (folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR")):
        remove_unfinished(Path(folder))


def _is_whole(binary: Path) -> bool:
    """The section table comes last."""
    with binary.open("rb") as file:
        mark, place, size, rows = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0"))
    return mark == b"\x7fELF" and 0 < place + size * rows <= binary.stat().st_size


def remove_unfinished(folder: Path) -> None:
    """The linker writes in place, and torch takes any file that exists as built. It holds a lock while it builds."""
    for binary in folder.glob("??/*o"):
        with suppress(OSError):  # which includes a lock that is taken
            if binary.suffix in (".so", ".o") and not _is_whole(binary):
                with filelock.FileLock(folder / "locks" / f"{binary.name.partition('.')[0]}.lock", timeout=0):
                    if not _is_whole(binary):
                        binary.unlink()
