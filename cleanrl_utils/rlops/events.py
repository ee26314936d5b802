"""Reading one tag from TensorBoard event files."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from cleanrl_utils.rlops.model import Series
from cleanrl_utils.storage.event_records import COMPILE_TAG, UnreadableError, records

SMALL_RECORD = 32  # bytes; a resume marker is smaller than this
_OPENING = 1 << 16  # bytes


def _named_like_logs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*tfevents*") if path.is_file())


def _readable(path: Path, limit: int = -1) -> Iterator[Event]:
    """A file's events, up to any damage."""
    with suppress(EOFError, UnreadableError):
        yield from map(Event.FromString, records(path, limit))


def _ended(path: Path) -> float:
    return float(max(event.wall_time for event in _readable(path)))


def event_files(folder: Path) -> list[Path]:
    """A run's logs in the order in which they began. Of a log and its backups, the one that was written to last."""
    paths = _named_like_logs(folder)
    if len(paths) < 2:
        return paths
    copies: dict[float, list[Path]] = {}
    unreadable = []
    for path in paths:
        if (first := next(_readable(path, _OPENING), None)) is not None:
            copies.setdefault(first.wall_time, []).append(path)
        elif not any(other != path and other.name in path.name for other in paths):  # such as a compressed backup
            unreadable.append(path)
    return [max(same, key=_ended) if len(same) > 1 else same[0] for _, same in sorted(copies.items())] + unreadable


def opening_events(folder: Path) -> Iterator[Event]:
    """The first 64 KB of the first file: enough for the flags, and to see which tags are logged."""
    for path in event_files(folder)[:1]:
        yield from _readable(path, _OPENING)


def read_series(folder: Path, tag: str) -> tuple[Series, int]:
    """A tag's whole history, and the run's last step. Compiling, and pauses before a resume, take no time."""
    steps, seconds, values = array("d"), array("d"), array("d")
    needle = tag.encode()
    compile_needle = COMPILE_TAG.encode()
    elapsed = compiling = 0.0
    last_step = 0
    files = event_files(folder)
    notes = [f"has a copy of a log, which is ignored ({x.name})" for x in _named_like_logs(folder) if x not in files]
    if len(files) > 1:
        notes.append(f"was restarted or resumed ({len(files)} event files); a step logged twice counts once")
    for path in files:
        origin, previous, first_new = None, b"", len(steps)
        try:
            for payload in records(path):
                if origin is None:
                    origin = Event.FromString(payload).wall_time - elapsed
                if compile_needle in payload:
                    total = next((x.simple_value for x in Event.FromString(payload).summary.value), compiling)
                    origin, compiling = origin + total - compiling, total
                if needle in payload:  # much cheaper than parsing every record
                    event = Event.FromString(payload)
                    for item in event.summary.value[:]:  # a list is quicker to walk than protobuf's container
                        if item.tag == tag:
                            steps.append(event.step)
                            seconds.append(event.wall_time - origin)
                            values.append(item.simple_value or _scalar(item))
                elif len(payload) < SMALL_RECORD and previous:
                    event = Event.FromString(payload)
                    if event.session_log.status == SessionLog.START:
                        origin += event.wall_time - Event.FromString(previous).wall_time
                previous = payload
        except EOFError:
            notes.append(f"ends in the middle of a record ({path.name})")
        if origin is not None:
            last = Event.FromString(previous)
            elapsed, last_step = last.wall_time - origin, max(last_step, last.step)
        if 0 < first_new < len(steps):  # a later file replaces what an earlier one holds from its first step on
            keep = int(np.searchsorted(np.array(steps[:first_new]), steps[first_new]))
            del steps[keep:first_new], seconds[keep:first_new], values[keep:first_new]
    if not steps:
        logged = sorted({item.tag for event in opening_events(folder) for item in event.summary.value})
        raise UnreadableError(f"has no {tag} (it logs {', '.join(logged) or 'nothing'})")
    series = Series(np.array(steps), np.array(seconds), np.array(values), elapsed, notes=notes)
    return series, max(last_step, int(max(steps)))


def _scalar(item: Any) -> float:
    if not item.HasField("tensor"):
        return float(item.simple_value)
    from tensorboard.util.tensor_util import make_ndarray

    value = make_ndarray(item.tensor)
    return float(value.item()) if value.size == 1 and value.dtype.kind in "fiu" else np.nan
