"""Work through the queue of GPU measurements, in order, and stop in time. The status is 1 if an item failed.

An item is left out if it has a result for this card and this version of its script. Commit the results, and run
`python -m docs.drawing` to bring the docs up to date.
"""

import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmark.gpu import pack, results, schedule
from benchmark.gpu.items import ITEMS, Item
from cleanrl_utils import cli, machine
from cleanrl_utils.errors import require, short_errors


@dataclass
class Args:
    minutes: float = 9.5  # everything has stopped by then; training goes on from its checkpoint in the next call
    only: list[str] = field(default_factory=list)  # items by name, or by the start of it
    cuda: bool = True  # --no-cuda rehearses the queue on the CPU, at tiny sizes
    work: Path = Path("runs/gpu_check")  # the folder for logs and checkpoints
    output: Path | None = None  # by default benchmark/results/gpu.jsonl, or for a rehearsal a file in --work
    jobs: int | None = None  # items that compile side by side; by default three for every four cores
    pack: Path | None = None  # instead, write into this folder what a host without a network needs
    python: str = "3.12"  # with --pack, that host's Python


def chosen(only: list[str]) -> list[Item]:
    """The items that --only picks, in the queue's order."""
    names: set[str] = set()
    for word in only or [""]:
        found = {word} if word in ITEMS else {name for name in ITEMS if name.startswith(word)}
        require(found, f"--only {word}: the items are {', '.join(ITEMS)}")
        names |= found
    return [item for name, item in ITEMS.items() if name in names]


def main(args: Args) -> None:
    deadline = time.monotonic() + 60 * args.minutes
    if args.pack:
        print(f"{args.pack}: {pack.write(args.pack, args.python) / 1e6:.1f} MB")
        return
    require(0 < args.minutes < 1e6, "--minutes must be above 0")
    require(args.jobs is None or args.jobs > 0, "--jobs must be above 0")
    wanted = chosen(args.only)
    output = args.output or (results.COMMITTED if args.cuda else args.work / "rehearsal.jsonl")
    card = results.card(args.cuda)
    done = {result["item"] for result in results.read(output) if results.stands(result, card)}
    waiting = [item for item in wanted if item.name not in done]
    print(f"{card}: {len(wanted) - len(waiting)} of {len(wanted)} items have a result in {output}", flush=True)
    jobs = args.jobs or max(1, machine.cores() * 3 // 4)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the items' processes are stopped too
    outcomes = schedule.run(waiting, schedule.Host(card, args.cuda, args.work, output), jobs, deadline)
    sys.exit("failed" in outcomes.values())


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
