"""Every script beside its released self: the steady rate and the peak memory, at the same moment."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmark.speed.measuring import logged_marks, write_table
from cleanrl_utils.errors import require

ROOT = Path(__file__).parents[2]
RELEASE = "c4e2297"
WALKER = "--env-id dm_control/walker-run-v0"
CHEETAH = "--env-id HalfCheetah-v4 --learning-starts 100"
CARTPOLE = "--env-id CartpoleBalance --preset fast"
LONG = "--total-timesteps 1e8"
CASES = {  # script and settings: flags
    ("rpo_continuous_action", "walker-run"): WALKER,
    ("rpo_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast",
    ("ppo_continuous_action", "HalfCheetah"): "",
    ("ppo", "CartPole"): LONG,
    ("ppo_lstm", "CartPole"): LONG,
    ("dqn", "CartPole"): "--learning-starts 100 --total-timesteps 1e7 --exploration-fraction 0",
    ("pqn", "CartPole"): LONG,
    ("ddpg_continuous_action", "HalfCheetah"): CHEETAH,
    ("ddpg_jax", "HalfCheetah"): CHEETAH,
    ("td3_continuous_action", "HalfCheetah"): CHEETAH,
    ("sac_continuous_action", "HalfCheetah"): CHEETAH,
    ("fasttd3_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast",
    ("fasttd3_multitask", "MT10, fast"): "--preset fast",
    ("fasttd3_playground", "CartpoleBalance, fast"): CARTPOLE,
    ("flashsac_continuous_action", "walker-run, fast"): f"{WALKER} --preset fast --learning-starts 512",
    ("flashsac_playground", "CartpoleBalance, fast"): f"{CARTPOLE} --learning-starts 512",
    ("ppo_playground", "CartpoleBalance, fast"): f"{CARTPOLE} {LONG}",
    ("ppo_playground_jax", "CartpoleBalance, fast"): f"{CARTPOLE} {LONG}",
    ("sac_playground", "CartpoleBalance, fast"): f"{CARTPOLE} --learning-starts 512",
    ("ppo_locomotion", "Go1, fast"): "--preset fast",
    ("ppo_atari_envpool", "Breakout, fast"): "--preset fast",
    ("ppo_atari_envpool_xla_jax", "Breakout"): "",
}
WITHOUT = {  # a part of cleanrl_utils/compiling/internals.py: the case that it is kept for, and code that takes it out
    "Gradients in the graph": (
        ("rpo_continuous_action", "walker-run"),
        "tracing = internals.tracing; internals.tracing = lambda gradients: tracing(False)",
    ),
    "Calling a graph straight after its guards": (
        ("ppo", "CartPole"),
        "wrappers = lambda x: (f.whole for f in compiling._session.functions.values() if f.graphs is x and f.shapes)\n"
        "internals.Graphs.guarded = lambda graphs, _: next(wrappers(graphs), None)",
    ),
    "The pass over products, and the CPU's options": (
        ("flashsac_continuous_action", "walker-run, fast"),
        "internals.cpu_options = lambda bf16, one_thread: {}",
    ),
}
SECONDS = 12  # the least time over which a rate is taken


class Side(NamedTuple):
    root: Path
    prelude: str = ""  # code that runs before the script
    program: Path | None = None  # what runs in the script's place


def start(side: Side, script: str, flags: str, core: int, runs: Path) -> psutil.Popen:
    code = f"{side.prelude}\nimport runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    program = side.program or side.root / "cleanrl" / f"{script}.py"
    command = ["taskset", "-c", str(core), sys.executable, "-c", code, str(program)]
    command += [*flags.split(), "--no-cuda", "--eval-episodes", "0", "--runs-dir", str(runs)]
    return psutil.Popen(command, cwd=side.root, stdout=subprocess.DEVNULL)


def marks_so_far(runs: Path) -> list[tuple[float, int]]:
    """From the second logged point on."""
    with suppress(KeyError, StopIteration, FileNotFoundError):
        return logged_marks(next(runs.glob("*/events.*")).parent)[1:]
    return []


def measure(sides: list[Side], script: str, flags: str, core: int) -> list[tuple[float, float]]:
    """The steps per second and peak MB of each side, while they take turns on one core."""
    with tempfile.TemporaryDirectory() as place, ExitStack() as stack:
        folders = [Path(place, "first"), Path(place, "second")]
        processes = [start(side, script, flags, core, runs) for side, runs in zip(sides, folders, strict=True)]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        windows: list[list[tuple[float, int]]] = [[]]
        while not all(len(window) > 1 and window[-1][0] - window[0][0] > SECONDS for window in windows):
            time.sleep(4)
            require(all(process.poll() is None for process in processes), f"{script} ended before it was timed")
            if all(marks := [marks_so_far(runs) for runs in folders]):
                both_steady = max(own[0][0] for own in marks)
                windows = [[mark for mark in own if mark[0] >= both_steady] for own in marks]
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    peaks = [int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6 for status in statuses]
    rates = [(window[-1][1] - window[0][1]) / (window[-1][0] - window[0][0]) for window in windows]
    return list(zip(rates, peaks, strict=True))


def compare(sides: list[Side], case: tuple[str, str], rounds: int, names: tuple[str, str]) -> dict[str, object]:
    """Sharing a core, the two meet the same drift in its speed. The rounds go side by side, a core to each."""
    cores = sorted(os.sched_getaffinity(0))
    require(rounds <= len(cores), f"--rounds must be at most {len(cores)}, the number of cores")
    with ThreadPoolExecutor(rounds) as pool:
        pairs = list(pool.map(partial(measure, sides, case[0], CASES[case]), cores[:rounds]))
    ratios = [second[0] / first[0] for first, second in pairs]
    row: dict[str, object] = {"script": f"`{case[0]}.py`", "settings": case[1]}
    row["ratio"] = round(statistics.geometric_mean(ratios), 3)
    row |= {"lowest": round(min(ratios), 3), "highest": round(max(ratios), 3)}
    for side, name in enumerate(names):
        row[f"{name}_steps_per_second"] = round(statistics.fmean(pair[side][0] for pair in pairs))
        row[f"{name}_peak_mb"] = round(statistics.fmean(pair[side][1] for pair in pairs))
    return row


@contextmanager
def unpacked() -> Iterator[Path]:
    """The release's own tree."""
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        require(archive.returncode == 0, f"this benchmark needs the commit {RELEASE}; run `git fetch --unshallow`")
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        yield Path(release)


def main(only: str, rounds: int, output: Path) -> None:
    rows = []
    with unpacked() as release:
        for case in (case for case in CASES if only in case[0]):
            rows.append(compare([Side(release), Side(ROOT)], case, rounds, ("release", "now")))
            write_table(rows, output / "speed_release.csv", f"Beside {RELEASE}")


def internals(only: str, rounds: int, output: Path) -> None:
    """What each use of torch's private API earns."""
    rows = []
    for part, (case, code) in WITHOUT.items():
        prelude = f"from cleanrl_utils import compiling; internals = compiling._internals()\n{code}"
        rows.append({"part": part} | compare([Side(ROOT, prelude), Side(ROOT)], case, rounds, ("without", "with")))
        write_table(rows, output / "speed_internals.csv", "torch's private API")
