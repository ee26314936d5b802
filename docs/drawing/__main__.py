"""Redraw the docs' figures and measured tables from benchmark/results/.

A table goes below its marker, `<!-- table: NAME -->`. Figures in running text are edited by hand.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils import cli, storage
from cleanrl_utils.errors import require, require_extra, short_errors
from docs.drawing import gpu_tables, score_tables, speed_tables, suite_tables
from docs.drawing.score_tables import SIX_IDS

MARKED = re.compile(r"<!-- table: (\S+) -->\n+(?:\|.*\n)*\n*")
FIGURES = {  # the file in docs/, and its arguments to rlops
    "rpo.png": [
        *("--filters", "ppo_fast?cl=PPO", "rpo_fast?cl=RPO"),
        *("--env-ids", *SIX_IDS),
        *("--ncols", "3", "--rolling", "500"),
        "--mix-code",  # a task is recorded again only when its preset changes
    ],
}


@dataclass
class Args:
    root: Path = Path(__file__).parents[2]  # the checkout
    check: bool = False  # write nothing, and fail if a page's tables are out of date


def markdown(table: list[list[str]]) -> str:
    titles, *rows = (f"| {' | '.join(cells)} |\n".replace("  ", " ") for cells in table)
    return titles + "|---" * len(table[0]) + "|\n" + "".join(rows)


def pages(root: Path) -> dict[Path, str]:
    """Each page as it should be."""
    results = score_tables.Results(root / "benchmark/results")
    made = score_tables.tables(results) | suite_tables.tables(results)
    made |= speed_tables.tables(results.folder) | gpu_tables.tables(root)
    tables = {name: markdown(table) for name, table in made.items()}
    texts = {path: path.read_text() for path in [root / "README.md", *sorted(root.glob("docs/*.md"))]}
    odd = {name for text in texts.values() for name in MARKED.findall(text)} ^ tables.keys()
    require(not odd, f"these have a table or a marker in docs/, but not both: {', '.join(sorted(odd))}")
    for path, text in texts.items():
        texts[path] = MARKED.sub(lambda x: f"<!-- table: {x[1]} -->\n\n{tables[x[1]]}\n", text).rstrip() + "\n"
    return texts


def draw_figures(root: Path) -> None:
    require_extra("drawing the figures", "plot", "matplotlib")
    from cleanrl_utils.rlops import figures, options
    from cleanrl_utils.rlops.__main__ import compare

    for name, arguments in FIGURES.items():
        chosen, experiments = options.parse(["--runs-dir", str(root / "benchmark/results"), *arguments])
        figure = figures.learning_curves(compare(chosen, experiments), False, chosen)
        with storage.replacing(root / "docs" / name) as file:
            figure.savefig(file, format="png")


def main(args: Args) -> None:
    stale = {path: text for path, text in pages(args.root).items() if text != path.read_text()}
    names = ", ".join(path.name for path in stale)
    if args.check:
        require(not stale, f"out of date: {names}. Run `python -m docs.drawing`")
        return
    draw_figures(args.root)
    for path, text in stale.items():
        with storage.replacing(path) as file:
            file.write(text.encode())
    print(f"Drew {', '.join(FIGURES)}. Pages changed: {names or 'none'}.")


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
