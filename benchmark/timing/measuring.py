"""What the speed benchmarks share: watching a process, reading its pace, the machine's peak, and writing a table."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl_utils import machine, spreadsheet
from cleanrl_utils.errors import require


def run_process(command: list[str], **variables: str) -> tuple[str, float]:
    """The output of a command, and the peak memory in MB of it and its children together."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process, peak = psutil.Popen(command, env={**os.environ, **variables}, stdout=out, stderr=err), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        out.seek(0)
        err.seek(0)
        require(process.returncode == 0, f"{' '.join(command[:3])} failed:\n{err.read()[-2000:]}")
        return out.read(), peak / 1e6


def logged_marks(folder: Path) -> list[tuple[float, int]]:
    """The (unix time, transitions so far) at which a run logged its speed."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return [(event.wall_time, event.step) for event in events.Scalars("charts/SPS")]


def peak_flops(gpu: bool = False) -> float:
    """The best rate of torch's large square products: float32 on the CPU, and bfloat16 on a GPU."""
    import torch
    from torch.utils.benchmark import Timer

    size, dtype = (8192, torch.bfloat16) if gpu else (2048, torch.float32)
    x = torch.randn(size, size, dtype=dtype, device="cuda" if gpu else "cpu")
    timer = Timer("x @ x", globals={"x": x}, num_threads=machine.cores())
    return 2 * size**3 / min(timer.timeit(3).mean for _ in range(4))


def write_table(rows: list[dict[str, Any]], path: Path, title: str) -> None:
    """Save the rows as CSV, and print them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    spreadsheet.write_rows(path, [list(rows[0]), *(list(row.values()) for row in rows)])
    table = Table(*(name.replace("_", "\n") for name in rows[0]), title=title)
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(width=160).print(table)
