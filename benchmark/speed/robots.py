"""What ppo_own_robot.py's compiled task costs on top of the bare physics, in the processor's time on one thread."""

import os
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmark.speed.measuring import write_table
from cleanrl import ppo_own_robot as script
from cleanrl_utils import compiling, torch_setup
from cleanrl_utils.envs import robots

FILES = ("unitree_go1/scene.xml", "unitree_g1/scene_mjx.xml")
STEPS = 200


class _Timed:
    """A `mujoco.batch.Batch` that adds up the time of its steps."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.warning = batch.warning
        self.seconds = 0.0

    def step(self, nstep: int) -> None:
        began = time.process_time()
        self.batch.step(nstep=nstep)
        self.seconds += time.process_time() - began


def task_cost(file: str, rounds: int) -> dict[str, Any]:
    """Under random targets, with the fast preset's number of envs."""
    args = script.parse_args(f"--robot {file} --preset fast --no-cuda --no-save-model".split())
    device = torch_setup.set_up(args)
    envs, task = script.make_envs(robots.Blueprint(robots.source(args), args.corrections), args, device, training=True)
    physics: Any = envs.physics
    physics.batch = timed = _Timed(physics.batch)
    robot = task.robot
    targets = robot.home + args.initial_std * robot.scale * torch.randn(STEPS, args.num_envs, len(robot.home))
    bare, whole = [], []
    with compiling.switched_on():
        envs.reset(seed=0)
        for _ in range(1 + rounds):  # the first compiles
            timed.seconds, began = 0, time.process_time()
            for row in targets:
                envs.step(row)
            whole.append(time.process_time() - began)
            bare.append(timed.seconds)
    physics_us, step_us = (1e6 * statistics.median(x[1:]) / STEPS / args.num_envs for x in (bare, whole))
    return {"robot": file, "physics_us": round(physics_us, 1), "step_us": round(step_us, 1)}


def main(env_id: str, rounds: int, output: Path) -> None:
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        rows = [task_cost(file, rounds) for file in ([env_id] if env_id else FILES)]
        rows = [row | {"added": round(row["step_us"] / row["physics_us"] - 1, 3)} for row in rows]
        write_table(rows, output / "speed_robots.csv", "A robot's task on top of its physics")
