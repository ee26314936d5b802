"""Check every installed script on a GPU, and print a Markdown table. The status is 1 if a check failed or timed out.

Each script makes a few updates eagerly and compiled, and the weights are compared. Both runs then go on to be timed.
Scripts compile side by side, and take turns at being timed. The sizes are small: `speed.py` measures published ones.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu.checks import CHECKS, check_bridge, check_script

from cleanrl_utils import cli, machine
from cleanrl_utils.errors import require, short_errors


@dataclass
class Args:
    only: list[str] = field(default_factory=lambda: ["bridge", *CHECKS])  # what to check
    cuda: bool = True  # --no-cuda runs the same checks on the CPU
    seconds: int = 570  # what has not finished by then is reported as timed out
    inside: Path | None = None  # for internal use: run one check, in this folder


def run_apart(name: str, args: Args, place: str, deadline: float) -> dict[str, Any]:
    """One check in a process of its own, so that a crash or a hang costs only its row."""
    needs = ["jax"] if name == "bridge" else CHECKS[name][0]
    if missing := [module for module in needs if not importlib.util.find_spec(module)]:
        return {"Result": f"skipped: no {missing[0]}"}
    command = [sys.executable, __file__, "--only", name, "--cuda", str(args.cuda), "--inside", place]
    env = {"OMP_NUM_THREADS": str(min(2, machine.cores())), **os.environ}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return {"Result": f"FAILED: timed out; try --only {name}"}
    if done.returncode:
        print(f"{name}:\n{done.stderr[-2000:]}", file=sys.stderr)
        return {"Result": f"FAILED: exit code {done.returncode}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main(args: Args) -> None:
    require(set(args.only) <= {"bridge", *CHECKS}, f"--only takes bridge, {', '.join(CHECKS)}")
    if args.inside:
        (name,) = args.only
        print(json.dumps(check_bridge(args.cuda) if name == "bridge" else check_script(name, args.cuda, args.inside)))
        return
    deadline = time.monotonic() + args.seconds
    import torch

    require(not args.cuda or torch.cuda.is_available(), "torch finds no GPU; --no-cuda runs the checks on the CPU")
    with tempfile.TemporaryDirectory() as place, ThreadPoolExecutor(max(1, min(6, machine.cores() // 2))) as pool:
        rows = list(pool.map(lambda name: {"Check": name} | run_apart(name, args, place, deadline), args.only))
    titles = ["Check", "Device", "Difference", "Eager steps/s", "Compiled steps/s", "Result"]
    card = torch.cuda.get_device_name() if args.cuda else "No GPU"
    print(f"{card}, {machine.cores()} cores, torch {torch.__version__}\n")
    for cells in (titles, ["---"] * len(titles), *([row.get(title, "") for title in titles] for row in rows)):
        print(f"| {' | '.join(cells)} |")
    sys.exit(any(row["Result"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
