"""The queue's results: one line of JSON each, in a file that only grows."""

import datetime
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from benchmark.gpu import pack
from benchmark.gpu.items import Item
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.machine import processor
from cleanrl_utils.training import folder

ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "benchmark/results/gpu.jsonl"
FINAL = ("ok", "missed")  # an item that "failed" or is "unfinished" runs again in the next call
_KEYS = {"item", "script", "script_version", "card", "status", "figure"}


def first_gpu() -> str:
    """The queue uses one card, so that every run in a comparison has the same devices."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def card(cuda: bool) -> str:
    if not cuda:
        return "No GPU"
    remedy = "--no-cuda rehearses the queue on the CPU"
    require(shutil.which("nvidia-smi"), f"there is no nvidia-smi; {remedy}")
    query = ["nvidia-smi", f"--id={first_gpu()}", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    require(done.returncode == 0, f"nvidia-smi finds no GPU; {remedy}")
    return done.stdout.strip()


def version(script: str, root: Path = ROOT) -> str:
    return hashlib.sha256((root / "cleanrl" / f"{script}.py").read_bytes()).hexdigest()[:12]


def stands(result: dict[str, Any], card: str) -> bool:
    """Whether it spares this card the item."""
    same = result["card"] == card and result["script_version"] == version(result["script"])
    return same and result["status"] in FINAL


def read(path: Path) -> list[dict[str, Any]]:
    found = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            found.append(result := dict(json.loads(line)))
            require(result.keys() >= _KEYS, "")
        except (ValueError, TypeError, UserError):
            raise UserError(f"line {number} of {path} is not a result; mend it or delete it") from None
    return found


def add(path: Path, item: Item, card: str, outcome: dict[str, Any]) -> None:
    """`outcome` has the status, the figure in words, and any numbers."""
    described = folder.describe(item.script, ROOT / "cleanrl" / f"{item.script}.py")
    packed = Path(os.environ.get("GPU_CHECK_PACK", ""), pack.CONTENTS)  # a copied tree has no history
    result = {"item": item.name, "script": item.script, "script_version": version(item.script), "card": card, **outcome}
    result["processor"] = processor.name()
    result["versions"] = described["versions"]
    result["commit"] = described["git_commit"] or (
        json.loads(packed.read_bytes())["commit"] if packed.exists() else None
    )
    result["date"] = datetime.date.today().isoformat()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")
