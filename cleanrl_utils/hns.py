"""Human-normalised Atari scores of each column of a result table: (score - random) / (human - random).

    python -m cleanrl_utils.hns [result_table.csv]

The random and human scores are those of Badia et al. 2020 (arxiv.org/abs/2003.13350), for 57 games.
"""

import argparse
import csv
import functools
import re
import statistics
import sys
from pathlib import Path

from cleanrl_utils import spreadsheet
from cleanrl_utils.errors import require, short_errors

MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
SUMMARY = re.compile(r"(grand )?(total|sum|average|mean|median)\b|#|(note|source)s?\b", re.I)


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


def read_table(path: Path) -> dict[str, dict[str, float]]:
    """Column -> game -> mean score. A cell is a number or `mean ± std`; columns named `..._std` are passed over."""

    def is_game(cells: list[str]) -> bool:
        return len(cells) > 1 and any(map(game_of, cells))

    rows = spreadsheet.read_rows(path, is_game)
    first = next((i for i, (_, cells) in enumerate(rows) if is_game(cells)), None)
    require(first is not None, f"{path} has no row that starts with an Atari game, such as Pong-v5")
    assert first is not None
    at = next(i for i, cell in enumerate(rows[first][1]) if game_of(cell))
    require(at < len(rows[first][1]) - 1, f"{path} has its games in the last column; move them before the scores")
    headers = [cells for _, cells in rows[:first] if any(cells[at + 1 :]) and not cells[0].lower().startswith("sep=")]
    require(headers, f"{path} has no header above line {rows[first][0]}; add a line that names the columns")
    header = headers[-1]
    scores_only = all(re.match(r"[-−]?\d|$", cell) for cell in header[at + 1 :])  # a first row whose game is misspelt?
    require(
        not re.search(r"-v\d+$", header[at]) and not (header[at] and scores_only and len(headers) > 1),
        f"{path}: {header[at]!r} is not one of the 57 games, or a header is missing",
    )
    columns = {i: spreadsheet.from_text(name) for i, name in enumerate(header) if i > at and name}
    columns = {i: name for i, name in columns.items() if not name.lower().endswith("_std")}
    require(len(set(columns.values())) == len(columns), f"{path} has two columns of the same name; rename one")

    lines: dict[str, int] = {}
    cells: dict[tuple[str, str], tuple[str, str]] = {}
    for line, row in rows[first:]:
        place, name = f"{path}, line {line}", row[at] if at < len(row) else ""
        if not (game := game_of(name)):
            if row == header or SUMMARY.match(name) or sum(map(bool, row)) == 1:  # a total, or a note under the table
                continue
            require(game, f"{place}: {name!r} is not one of the 57 Atari games; correct or remove the row")
        assert game is not None
        require(game not in lines, f"{place}: {game} is also on line {lines.get(game)}; keep one")
        require(
            not any(cell for i, cell in enumerate(row) if i > at and not (i < len(header) and header[i])),
            f"{place} has more cells than the header has names; with decimal commas, separate cells by semicolons",
        )
        lines[game] = line
        for i, column in columns.items():
            mean = re.split(r"Â?±|\+/-|\+-|¬±|\ufffd|\(n=", row[i] if i < len(row) else "")[0].strip().lstrip("'")
            if mean.lower() not in MISSING:
                cells[column, game] = f"{place}, column {column!r}", mean
    table: dict[str, dict[str, float]] = {}
    for (column, game), score in zip(cells, spreadsheet.parse_numbers(list(cells.values())), strict=True):
        table.setdefault(column, {})[game] = score
    require(table, f"{path} holds no scores")
    return {column: table[column] for column in columns.values() if column in table}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, default=Path("result_table.csv"), help="as rlops writes it")
    for column, scores in read_table(parser.parse_args(argv).table).items():
        values = [normalise(game, score) for game, score in scores.items()]
        print(f"{column}: median {statistics.median(values)}, mean {statistics.fmean(values):.3f}, {len(values)} games")
        if missing := sorted(reference().keys() - scores.keys()):
            shown = ", ".join(missing[:8]) + (" and more" if len(missing) > 8 else "")
            print(f"  not comparable with 57-game figures: no score for {shown}")


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
