"""Human-normalised Atari scores of each column of a result table: (score - random) / (human - random).

    python -m cleanrl_utils.hns [result_table.csv]

The random and human scores are those of Badia et al. 2020 (arxiv.org/abs/2003.13350), for 57 games.
"""

import csv
import functools
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from cleanrl_utils import cli
from cleanrl_utils.errors import UserError, require, short_errors
from cleanrl_utils.machine import console
from cleanrl_utils.storage import spreadsheet

MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
SUMMARY = re.compile(r"(grand )?(total|sum|average|mean|median)\b|#|(note|source)s?\b", re.I)
_NUMBER = re.compile(r"[-−+]?[.,]?\d[\d\s.,'’]*([eE][-+]?\d+)?")


@functools.cache
def reference() -> dict[str, tuple[float, float]]:
    """Game -> (random, human)."""
    with Path(__file__).with_name("atari_human_random.csv").open() as file:
        rows = csv.DictReader(file)
        return {row["env_id"].removesuffix("-v5"): (float(row["random"]), float(row["human"])) for row in rows}


def game_of(env_id: str) -> str | None:
    """`Pong` for `Pong-v5`, `ALE/Pong-v5`, `PongNoFrameskip-v4` or `pong`."""
    bare = re.sub(r"^ale[/-]|(noframeskip|deterministic)?-v\d+$|[\s_]", "", env_id.lower())
    return next((game for game in reference() if game.lower() == bare), None)


def normalise(game: str, score: float) -> float:
    random, human = reference()[game]
    return (score - random) / (human - random)


def _is_game(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(game_of, cells))


def _cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def _mean(cell: str) -> str:
    """What comes before any ±. Empty if the cell says that there is no score."""
    mean = re.split(r"Â?±|\+/-|\+-|¬±|\ufffd|\(n=", cell)[0].strip().lstrip("'")
    return "" if mean.lower() in MISSING else mean


def _is_text(cells: list[str]) -> bool:
    """Whether these are remarks: most of what they hold is not a number. One mistyped score does not make them so."""
    means = list(filter(None, map(_mean, cells)))
    return 2 * sum(bool(_NUMBER.fullmatch(mean)) for mean in means) < len(means)


def _header(path: Path, above: list[spreadsheet.Row], line: int, at: int, side: range) -> list[str]:
    """The last row above the games that names a column on their `side`."""
    headers = [cells for _, cells in above if any(_cell(cells, i) for i in side)]
    headers = [cells for cells in headers if not cells[0].lower().startswith("sep=")]
    require(headers, f"{path} has no header above line {line}; add a line that names the columns")
    header = headers[-1]
    corner = _cell(header, at)
    scores_only = all(re.match(r"[-−]?\d|$", _cell(header, i)) for i in side)  # a first row whose game is misspelt?
    require(
        not re.search(r"-v\d+$", corner) and not (corner and scores_only and len(headers) > 1),
        f"{path}: {corner!r} is not one of the 57 games, or a header is missing",
    )
    return header


def _game_rows(path: Path, rows: list[spreadsheet.Row], header: list[str], at: int) -> dict[str, spreadsheet.Row]:
    games: dict[str, spreadsheet.Row] = {}
    for line, row in rows:
        place = f"{path}, line {line}"
        name = _cell(row, at)
        if game := game_of(name):
            if game in games:
                raise UserError(f"{place}: {game} is also on line {games[game][0]}; keep one")
            unnamed = [cell for i, cell in enumerate(row) if i > at and not _cell(header, i)]
            spilt = any(row[len(header) :]) or any(_NUMBER.fullmatch(_mean(cell)) for cell in unnamed)
            require(
                not spilt,
                f"{place} has more cells than the header has names; with decimal commas, separate cells by semicolons",
            )
            games[game] = line, row
        else:
            is_aside = row == header or SUMMARY.match(name or row[0]) or sum(map(bool, row)) == 1  # a total, or a note
            require(is_aside, f"{place}: {name!r} is not one of the 57 Atari games; correct or remove the row")
    return games


def read_table(path: Path) -> dict[str, dict[str, float]]:
    """Column -> game -> mean score. A cell is a number or `mean ± std`.

    The scores are to the right of the games, or else to their left. Remarks and `..._std` columns are passed over.
    """
    rows = spreadsheet.read_rows(path, _is_game)
    first = next((i for i, (_, cells) in enumerate(rows) if _is_game(cells)), None)
    if first is None:
        raise UserError(f"{path} has no row that starts with an Atari game, such as Pong-v5")
    at = next(i for i, cell in enumerate(rows[first][1]) if game_of(cell))
    body = [cells for _, cells in rows[first:] if game_of(_cell(cells, at))]
    width = max(map(len, body))
    by_column = [[_cell(row, i) for row in body] for i in range(width)]
    numeric = [i for i, cells in enumerate(by_column) if any(map(_mean, cells)) and not _is_text(cells)]
    side = range(at) if numeric and max(numeric) < at else range(at + 1, width)
    header = _header(path, rows[:first], rows[first][0], at, side)
    games = _game_rows(path, rows[first:], header, at)

    names = {i: spreadsheet.from_text(_cell(header, i)) for i in side if _cell(header, i)}
    for i, name in names.items():
        if _is_text(by_column[i]):
            print(f"note: {path}, column {name!r} holds mostly text, and is passed over", file=sys.stderr)
    columns = {i: name for i, name in names.items() if i in numeric and not name.lower().endswith("_std")}
    require(columns, f"{path} holds no scores")
    require(len(set(columns.values())) == len(columns), f"{path} has two columns of the same name; rename one")
    cells = {}
    for game, (line, row) in games.items():
        for i, column in columns.items():
            if mean := _mean(_cell(row, i)):
                cells[column, game] = f"{path}, line {line}, column {column!r}", mean
    table: dict[str, dict[str, float]] = {column: {} for column in columns.values()}
    for (column, game), score in zip(cells, spreadsheet.parse_numbers(list(cells.values())), strict=True):
        table[column][game] = score
    return table


@dataclass
class Args:
    table: tyro.conf.Positional[Path] = Path("result_table.csv")  # as rlops writes it


def main(argv: list[str]) -> None:
    console.survive_closed_output()
    for column, scores in read_table(cli.parse_flags(Args, argv, __doc__)[0].table).items():
        values = [normalise(game, score) for game, score in scores.items()]
        print(f"{column}: median {statistics.median(values)}, mean {statistics.fmean(values):.3f}, {len(values)} games")
        if missing := sorted(reference().keys() - scores.keys()):
            shown = ", ".join(missing[:8]) + (" and more" if len(missing) > 8 else "")
            print(f"  not comparable with 57-game figures: no score for {shown}")


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
