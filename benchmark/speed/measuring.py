"""What the speed benchmarks share: watching a process, reading its pace, the machine's peak, and writing a table."""

import csv
import json
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl_utils import machine
from cleanrl_utils.errors import require
from cleanrl_utils.machine import processor
from cleanrl_utils.storage import spreadsheet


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


def for_a_peer(args: Any) -> str:
    """A script's flags as JSON, with the sizes that it derives from them."""
    derived = [name for name, member in vars(type(args)).items() if isinstance(member, property)]
    return json.dumps(vars(args) | {name: getattr(args, name) for name in derived})


def logged(folder: Path, tag: str) -> list[Any]:
    return EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars(tag)


def logged_marks(folder: Path) -> list[tuple[float, int]]:
    """The (unix time, transitions so far) at which a run logged its speed."""
    return [(event.wall_time, event.step) for event in logged(folder, "charts/SPS")]


def cpu_product_rates(bf16: bool = False) -> dict[str, float]:
    """FLOP/s of square products on all cores, at its best size, for each library that a script could use."""
    import numpy as np
    import torch

    torch.set_num_threads(machine.cores())
    rates: dict[str, float] = {}
    for size in (256, 512, 1024, 2048):
        x = torch.randn(size, size, dtype=torch.bfloat16 if bf16 else torch.float32)
        paths: dict[str, Callable[[], object]] = {"torch": partial(torch.mm, x, x)}
        if not bf16:
            paths["NumPy"] = partial(np.matmul, x.numpy(), x.numpy())
        if torch.backends.mkldnn.is_available():
            paths["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, x, x, None, "none", [], "")
        calls = max(1, (1024 // size) ** 3)
        for name, product in paths.items():
            seconds = min(timeit.repeat(product, number=calls, repeat=5)) / calls
            rates[name] = max(rates.get(name, 0), 2 * size**3 / seconds)
    return rates


def peak_flops(gpu: bool = False) -> float:
    """The best rate of matrix products: float32 by any library on the CPU, and bfloat16 on a GPU."""
    import torch
    from torch.utils.benchmark import Timer

    if not gpu:
        return max(cpu_product_rates().values())
    x = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return 2 * 8192**3 / min(Timer("x @ x", globals={"x": x}).timeit(3).mean for _ in range(4))


def product_speed(env_id: str, rounds: int, output: Path) -> None:
    rows = []
    for bf16 in (False, True) if processor.has_bf16() else (False,):
        timed = [cpu_product_rates(bf16) for _ in range(rounds)]
        for name in timed[0]:
            best = round(max(rates[name] for rates in timed) / 1e9)
            rows.append({"library": name, "precision": "bf16" if bf16 else "fp32", "gflops": best})
    write_table(rows, output / "speed_products.csv", "Matrix products", keep_other_processors=True)


def write_table(rows: list[dict[str, Any]], path: Path, title: str, keep_other_processors: bool = False) -> None:
    """Save the rows as CSV, each with the processor, and print them."""
    saved = [[*row.values(), processor.name(), machine.cores()] for row in rows]
    if keep_other_processors and path.exists():
        earlier = csv.DictReader(path.read_text().splitlines())
        saved += [list(row.values()) for row in earlier if row["processor"] != processor.name()]
    path.parent.mkdir(parents=True, exist_ok=True)
    spreadsheet.write_rows(path, [[*rows[0], "processor", "cores"], *saved])
    table = Table(*(name.replace("_", "\n") for name in rows[0]), title=title)
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(width=160).print(table)
