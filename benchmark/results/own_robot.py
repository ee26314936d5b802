"""Train ppo_own_robot.py's fast preset on Menagerie's robots, on one thread, and drive each policy in plain MuJoCo.

Run it again to continue. Times are the processor's, for the whole process.
"""

import csv
import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl import ppo_own_robot as script
from cleanrl_utils import cli
from cleanrl_utils.envs import held_commands, robots
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.machine import processor
from cleanrl_utils.storage import spreadsheet

CASES = {  # the file, further flags, and seeds on which nothing was chosen
    "Go1": ("unitree_go1/scene.xml", "", (5, 6, 7)),
    "G1": ("unitree_g1/scene_mjx.xml", "", (6, 7, 8)),
    "Berkeley": ("berkeley_humanoid/scene.xml", "", (6, 7, 8)),
    "Go1-randomised": ("unitree_go1/scene.xml", "--randomise --exp-name own_robot_randomised", (5,)),
    "H1": ("unitree_h1/scene.xml", "", (6,)),
    "Spot": ("boston_dynamics_spot/scene_arm.xml", "", (5,)),
}
MOVES = [name for name, shares in held_commands.SHARES.items() if any(shares)]
RANDOM_COMMANDS = 40


@dataclass
class Args:
    only: list[str] = field(default_factory=lambda: list(CASES))  # the robots
    seeds: list[int] = field(default_factory=list)  # by default each robot's own
    runs_dir: Path = Path("runs/own_robot")  # where the runs are kept
    output: Path = Path("benchmark/results/own_robot.csv")  # the table, whose other rows stay


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(name: str, seed: int, place: Path) -> None:
    """It leaves one finished run in `place`, and its cost in cost.csv."""
    file, flags, _ = CASES[name]
    flags = f"--robot {file} {flags} --preset fast --no-cuda --seed {seed} --eval-episodes 100 --num-eval-envs 100"
    before = _children_seconds()
    command = [sys.executable, script.__file__, *flags.split(), "--runs-dir", str(place)]
    require(subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) == 0, f"{name} failed on seed {seed}")
    minutes = round((_children_seconds() - before) / 60, 1)
    spreadsheet.write_rows(place / "cost.csv", [["cpu_minutes", "processor"], [minutes, processor.name()]])


def in_plain_mujoco(folder: Path, file: str) -> dict[str, float]:
    """The example on the robot's own file, for 20 seconds under each of the held commands and of some random ones."""
    args = script.parse_args(["--evaluate", str(folder)])
    blueprint = robots.Blueprint(robots.kept(str(folder)), args.corrections)
    script.export_onnx(script.load_policy(str(folder), args), blueprint, args, folder)

    from cleanrl_utils.envs.mjcf import files
    from examples.drive_robot import drive

    shares = np.array([*held_commands.SHARES.values(), *np.random.default_rng(0).uniform(-1, 1, (RANDOM_COMMANDS, 3))])
    commands = shares * [blueprint.top_speed, blueprint.top_speed / 2, 1]
    scene = str(files.require_found(file))
    outcomes = [drive(str(folder / "policy.onnx"), scene, command.tolist(), 20) for command in commands]
    row = {
        "plain_tracking": np.mean([outcome["tracking"] for outcome in outcomes[-RANDOM_COMMANDS:]]),
        "plain_falls": np.mean([outcome["fell"] for outcome in outcomes]),
    }
    for name, command, outcome in zip(MOVES, commands, outcomes, strict=False):
        row[f"plain_{name}"] = outcome["velocity"] @ np.sign(command) * (not outcome["fell"])
        row[f"told_{name}"] = abs(command).sum()
    return row


def measure(name: str, seed: int, runs: Path) -> dict[str, Any]:
    place = runs / f"{name}-{seed}"
    if not (place / "cost.csv").exists():
        train(name, seed, place)
    folder = max(place.glob("*/result.json")).parent
    result = json.loads((folder / "result.json").read_text())
    scores = {key.removeprefix("eval_"): value for key, value in result.items() if key.startswith("eval_")}
    figures = {key: round(float(x), 3) for key, x in (scores | in_plain_mujoco(folder, CASES[name][0])).items()}
    return {"robot": name, "seed": seed, "steps": result["steps"]} | figures | read_rows(place / "cost.csv")[0]


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def main(args: Args) -> None:
    require(CASES.keys() >= set(args.only), f"--only takes some of {', '.join(CASES)}")
    rows = {(row["robot"], int(row["seed"])): row for row in read_rows(args.output)}
    for name in args.only:
        for seed in args.seeds or CASES[name][2]:
            row = rows[name, seed] = measure(name, seed, args.runs_dir)
            print(row)
            ordered = sorted(rows, key=lambda key: (list(CASES).index(key[0]), key[1]))
            spreadsheet.write_rows(args.output, [list(row), *([rows[key][x] for x in row] for key in ordered)])


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
