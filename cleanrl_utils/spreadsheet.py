"""CSV files as spreadsheets save them, and text that stays text when a spreadsheet opens it."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from cleanrl_utils.errors import UserError

Row = tuple[int, list[str]]  # the line number, and the cells
FORMULA = ("=", "+", "-", "@", "\t", "\r")


def as_text(name: str) -> str:
    """A name that a spreadsheet would take for a formula, behind the apostrophe that stops it."""
    return f"'{name}" if name.lstrip("'").startswith(FORMULA) else name


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(FORMULA) else cell


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_rows(path: Path, is_known: Callable[[list[str]], bool]) -> list[Row]:
    """The rows that are not empty, split at the delimiter that gives the most rows that the caller recognises."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook; save it as CSV")
    readings = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(_decode(data), newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        readings.append([(line, cells) for line, cells in rows if any(cells)])
    return max(readings, key=lambda rows: sum(is_known(cells) for _, cells in rows), default=[])


def parse_numbers(cells: list[tuple[str, str]]) -> list[float]:
    """Read (place, text) pairs that share one decimal mark, a point or a comma. An ambiguous table is refused."""
    texts = [re.sub(r"[\s'’]", "", text).replace("−", "-") for _, text in cells]

    def pattern(mark: str, group: str) -> re.Pattern[str]:
        return re.compile(rf"[+-]?(?=.*\d)(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?")

    readings, misfits = [], []
    for mark, group in (".,", ",."):
        fits = pattern(mark, group).fullmatch
        misfits.append([cell for cell, text in zip(cells, texts, strict=True) if not fits(text)])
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
