"""The table of ratios, from the files that the speed benchmarks write. A table's first row is its titles."""

from collections.abc import Iterator
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

from docs.drawing.score_tables import Table, read_rows

PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "sb3-contrib": "sb3-contrib", "brax": "Brax"}
TASKS = {  # by file; its columns fill the braces
    "speed_rpo": "walker-run, {settings}",
    "speed_ddpg": "HalfCheetah",
    "speed_td3": "HalfCheetah",
    "speed_sac": "HalfCheetah",
    "speed_discrete": "CartPole",
    "speed_images": "{side}×{side}, fast",
    "speed_atari": "Breakout",
    "speed_ppo_CartpoleBalance": "CartpoleBalance, fast",
}
PROCESSORS = {"family 25, model 1;": "Zen 3", "family 26": "Zen 5", "model 106;": "Xeon 106", "model 167;": "Xeon 167"}
SCRIPTS = {"cleanrl-fast": "rpo_continuous_action"} | {
    path.stem: path.stem for path in Path(__file__).parents[2].glob("cleanrl/[!_]*.py")
}


class Ratio(NamedTuple):
    script: str
    task: str
    peer: str  # the faster one
    ours: float  # steps a second
    theirs: float
    processor: str


def _host(row: dict[str, str]) -> str:
    name = next((name for mark, name in PROCESSORS.items() if mark in row["processor"]), row["processor"])
    return f"{name}, {row['cores']}"


def _beside_peers(rows: list[dict[str, str]], task: str) -> Iterator[Ratio]:
    """In a file, some rows of ours are followed by those of their peers."""
    for i, row in enumerate(rows):
        if row["contender"] not in SCRIPTS:
            continue
        later = dropwhile(lambda x: x["contender"] not in PEERS, rows[i:])
        peer = max(takewhile(lambda x: x["contender"] in PEERS, later), key=lambda x: float(x["steps_per_second"]))
        rates = float(row["steps_per_second"]), float(peer["steps_per_second"])
        yield Ratio(SCRIPTS[row["contender"]], task.format(**row), PEERS[peer["contender"]], *rates, _host(row))


def ratios(results: Path) -> Iterator[Ratio]:
    for name, task in TASKS.items():
        yield from _beside_peers(read_rows(results / f"{name}.csv"), task)
    for row in read_rows(results / "speed_native.csv"):
        if "Brax" in row["measure"]:
            rates = float(row["ours"]), float(row["theirs"])
            yield Ratio("ppo_playground_jax", f"{row['task']}, fast", "Brax", *rates, _host(row))


def on_one_core(results: Path) -> dict[tuple[str, str], Ratio]:
    """The benchmarks that were repeated there, by script and task."""
    files = (results / "one_core").glob("*.csv")
    return {(x.script, x.task): x for path in files for x in _beside_peers(read_rows(path), TASKS[path.stem])}


def tables(results: Path) -> dict[str, Table]:
    whole = [["Script", "Task", "Steps/s", "Faster peer", "Ratio", "Processor, cores", "On one core"]]
    repeated = on_one_core(results)
    by_script: dict[str, list[Ratio]] = {}
    for x in ratios(results):
        whole.append([f"`{x.script}.py`", x.task, f"{x.ours:,.0f}", x.peer, f"{x.ours / x.theirs:.2f}", x.processor])
        alone = repeated.get((x.script, x.task))
        whole[-1].append(f"{alone.ours / alone.theirs:.2f}" if alone else "")
        by_script.setdefault(x.script, []).extend(filter(None, (x, alone)))
    brief = [["Script", "Steps a second, over the faster peer's"]]
    for script, own in by_script.items():
        ends = dict.fromkeys(f"{pick(x.ours / x.theirs for x in own):.1f}×" for pick in (min, max))
        peers = dict.fromkeys(x.peer for x in own)
        brief.append([f"`{script}.py`", f"{' to '.join(ends)} {' or '.join(peers)}"])
    return {"ratios": whole, "brief_ratios": brief}
