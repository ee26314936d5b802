"""What has run on a GPU, from the queue's results: every item for docs/gpu.md, and every script for the README."""

from pathlib import Path
from typing import Any

from benchmark.gpu import results
from benchmark.gpu.items import CHECKS, ITEMS

Table = list[list[str]]
KINDS = {"check": "checked", "speed": "timed", "cpu": "timed", "learn": "trained to its goal"}


def _text(value: str) -> str:
    return " ".join(value.split()).replace("|", r"\|")


def tables(root: Path) -> dict[str, Table]:
    newest: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results.read(root / "benchmark/results/gpu.jsonl"):
        current = result["script_version"] == results.version(result["script"])
        newest[result["item"], result["card"]] = result | {"current": current}

    items = [["Item", "Card", "Result"]]
    for name in ITEMS:
        for (_, card), result in (pair for pair in newest.items() if pair[0][0] == name):
            age = "" if result["current"] else ", in an earlier version of the script"
            items.append([f"`{name}`", _text(card), f"{result['status'].capitalize()}{age}: {_text(result['figure'])}"])
    if unrun := [f"`{name}`" for name in ITEMS if all(item != name for item, _ in newest)]:
        items.append([", ".join(unrun), "None", "**Not run**"])

    states: dict[str, list[str]] = {}
    for script in sorted(CHECKS):
        own = [x for x in newest.values() if x["script"] == script and x["current"] and x["item"] != "check_bridge"]
        shown = []
        for result in own:
            kind = KINDS.get(result["item"].split("_")[0], "checked")
            short = kind == KINDS["learn"] and result["status"] != "ok"
            shown.append(
                "an item fails" if result["status"] == "failed" else "trained short of its goal" if short else kind
            )
        state = ", ".join(dict.fromkeys(shown)).capitalize() or "Not run in its present form"
        states.setdefault(state, []).append(f"`{script}.py`")
    scripts = [["All" if len(states) == 1 else ", ".join(names), state] for state, names in states.items()]
    return {"gpu_items": items, "gpu_scripts": [["Scripts", "On a GPU"], *scripts]}
