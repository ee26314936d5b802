"""What the GPU queue has measured of today's scripts."""

from pathlib import Path

from benchmark.gpu import results
from benchmark.gpu.items import ITEMS
from docs.drawing.score_tables import Table


def _text(value: str) -> str:
    return " ".join(value.split()).replace("|", r"\|")


def tables(root: Path) -> dict[str, Table]:
    recorded = results.read(root / "benchmark/results/gpu.jsonl")
    current = [x for x in recorded if x["item"] in ITEMS and x["script_version"] == results.version(x["script"])]
    newest = {(x["item"], x["card"]): x for x in current}
    table = [["Item", "Card", "Result"]]
    for (name, card), result in newest.items():
        table.append([f"`{name}`", _text(card), f"{result['status'].capitalize()}: {_text(result['figure'])}"])
    if unrun := ITEMS.keys() - {name for name, _ in newest}:
        table.append([f"{len(unrun)} of {len(ITEMS)}", "None", "Not run on today's code"])
    return {"gpu_items": table}
