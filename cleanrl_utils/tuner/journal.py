"""Optuna's journal file, kept readable when a write is cut short."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
from optuna.storages.journal import JournalFileBackend

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError

_FRAGMENT = re.compile(rb'(?m)^.+(?=\{"op_code":\d+,"worker_id":)')  # what precedes a record on its line


class _Held:
    """In place of Optuna's own lock, which outlasts a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Journal(JournalFileBackend):
    """Half a record is cut off the end. In the middle it is blanked out, so that the rest keep their places."""

    def __init__(self, path: Path) -> None:
        held: Any = _Held()
        super().__init__(str(path), held)
        self.path = path
        self.writing = filelock.FileLock(path.parent / "locks/journal")
        with self.writing, path.open("r+b") as file:
            for fragment in _FRAGMENT.finditer(file.read()):
                file.seek(fragment.start())
                file.write(b" " * len(fragment[0]))

    def _cut_unfinished(self) -> None:
        with self.path.open("r+b") as file, suppress(OSError):  # an empty file has no last byte
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            with self.writing:
                self._cut_unfinished()
                super().append_logs(logs)
        except OSError as error:
            raise UserError(f"cannot write {self.path} ({error.strerror}); {storage.DISK_REMEDY}") from None
