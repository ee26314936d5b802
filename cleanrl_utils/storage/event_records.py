"""The records of a TensorBoard event file, read quickly and with their checksums verified."""

import struct
from collections.abc import Iterator
from pathlib import Path

from google_crc32c import value as crc32c

COMPILE_TAG = "time/compile_seconds"  # the total so far, logged before any point whose time includes it
EPISODES_PREFIX = "episodes/"  # on W&B, before a tag: JSON of how many episodes a row's mean is of, and the last ones


class UnreadableError(Exception):
    """Why a run's log is of no use, worded to follow the run's name."""


def _masked(chunk: bytes) -> int:
    crc = crc32c(chunk)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(path: Path, limit: int = -1) -> Iterator[bytes]:
    """Each record is a length, its checksum, the payload and its checksum. EOFError if the last is cut short."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from None
    length, checksum, at = struct.Struct("<Q").unpack_from, struct.Struct("<I").unpack_from, 0
    size = len(data)
    while at + 12 <= size:
        end = at + 12 + length(data, at)[0]
        cut_short = end + 4 > size
        if cut_short and _masked(data[at : at + 8]) == checksum(data, at + 8)[0]:
            break
        if cut_short or _masked(payload := data[at + 12 : end]) != checksum(data, end)[0]:
            raise UnreadableError(f"is damaged ({path.name} fails its checksum at byte {at})")
        yield payload
        at = end + 4
    if at < size:
        raise EOFError
