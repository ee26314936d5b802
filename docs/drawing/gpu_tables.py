"""What has run on a GPU, from the queue's results: every item for docs/gpu.md, and every script for the README."""

from pathlib import Path
from typing import Any

from benchmark.gpu import results
from benchmark.gpu.items import CHECKS, ITEMS

Table = list[list[str]]
KINDS = dict.fromkeys(("speed", "cpu", "bridge"), "timed") | dict.fromkeys(("learn", "walk"), "trained to its goal")


def _text(value: str) -> str:
    return " ".join(value.split()).replace("|", r"\|")


def tables(root: Path) -> dict[str, Table]:
    newest: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results.read(root / "benchmark/results/gpu.jsonl"):
        current = result["script_version"] == results.version(result["script"])
        newest[result["item"], result["card"]] = result | {"current": current}

    names: dict[tuple[str, str], list[str]] = {}  # the items that have the same to say share a row
    for name in ITEMS:
        for (_, card), result in (pair for pair in newest.items() if pair[0][0] == name):
            age = "" if result["current"] else ", in an earlier version of the script"
            is_old_pass = name.startswith("check_") and result["status"] == "ok" and not result["current"]
            figure = "" if is_old_pass else f": {_text(result['figure'])}"
            names.setdefault((_text(card), f"{result['status'].capitalize()}{age}{figure}"), []).append(f"`{name}`")
    items = [["Item", "Card", "Result"], *([", ".join(same), *cells] for cells, same in names.items())]
    if unrun := [f"`{name}`" for name in ITEMS if all(item != name for item, _ in newest)]:
        items.append([f"The other {len(unrun)}", "None", "**Not run**"])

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
