"""CSV files as spreadsheets save them, and text that stays text when a spreadsheet opens it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError

Row = tuple[int, list[str]]  # the line number, and the cells
FORMULA = ("=", "+", "-", "@", "\t", "\r")
_OPENING = 1 << 15  # bytes; a table's header is expected within them


def as_text(cell: object) -> object:
    """Text that a spreadsheet would take for a formula, behind the apostrophe that stops it."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip("'").startswith(FORMULA) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(FORMULA) else cell


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    with storage.replacing(path) as file:
        file.write(text.getvalue().encode())


def _read_text(path: Path, size: int = -1) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(size) + file.readline(size)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _split(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}; look above it for an unclosed quote") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def find_delimiter(path: Path, is_known: Callable[[list[str]], bool]) -> str | None:
    """The one under which the caller recognises most of the opening rows. None if it recognises none at all."""
    opening = _read_text(path, _OPENING)
    known = {x: sum(is_known(cells) for _, cells in _split(path, opening, x)) for x in ",;\t|"}
    return max(known, key=known.__getitem__) if any(known.values()) else None


def read_rows(path: Path, is_known: Callable[[list[str]], bool]) -> list[Row]:
    """The rows that are not empty, split at the delimiter that gives the most rows that the caller recognises."""
    return _split(path, _read_text(path), find_delimiter(path, is_known) or ",")


def parse_numbers(cells: list[tuple[str, str]]) -> list[float]:
    """Read (place, text) pairs that share one decimal mark, a point or a comma. An ambiguous table is refused."""
    texts = [re.sub(r"[\s'’]", "", text).replace("−", "-") for _, text in cells]
    readings, misfits = [], []
    for mark, group in (".,", ",."):
        number = re.compile(rf"[+-]?(?=.*\d)(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?")
        misfits.append([cell for cell, text in zip(cells, texts, strict=True) if not number.fullmatch(text)])
        if not misfits[-1]:
            readings.append([float(text.replace(group, "").replace(mark, ".")) for text in texts])
    if not readings:
        place, text = min(misfits, key=len)[0]
        raise UserError(f"{place}: {text!r} is not a number, or not written like the others")
    for (place, text), first, second in zip(cells, readings[0], readings[-1], strict=True):
        if first != second:
            raise UserError(f"{place}: {text!r} may be {first:g} or {second:g}; save it with two decimals")
        if not math.isfinite(first):
            raise UserError(f"{place}: {text!r} is too large")
    return readings[0]
