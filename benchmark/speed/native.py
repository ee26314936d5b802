"""What running Playground's tasks on C MuJoCo gains. In each comparison the two sides take turns on one core."""

import csv
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmark.speed import release
from benchmark.speed.measuring import logged_marks, write_table
from benchmark.speed.playground import FLAGS
from benchmark.speed.release import ROOT, Side
from cleanrl import ppo_playground_jax as ppo
from cleanrl_utils import machine, playground
from cleanrl_utils.errors import require

AGAINST_BRAX = ("WalkerRun", "HumanoidWalk", "G1JoystickFlatTerrain")
BRIDGED = ("CheetahRun", "WalkerRun", "Go1JoystickFlatTerrain", "G1JoystickFlatTerrain")
SMALL = ("AcrobotSwingup", "BallInCup", "CartpoleSwingup", "FingerSpin", "PendulumSwingup", "PointMass", "ReacherEasy")
ENVS, STEPS = 256, 32  # as in the fast preset


def _core() -> int:
    return max(os.sched_getaffinity(0))


def _row(measure: str, task: str, ours: float, theirs: float) -> dict[str, Any]:
    return {
        "measure": measure,
        "task": task,
        "ours": round(ours),
        "theirs": round(theirs),
        "ratio": round(ours / theirs, 2),
    }


def against_brax(task: str) -> dict[str, Any]:
    sides = [Side(ROOT), Side(ROOT, program=ROOT / "benchmark/speed/brax_peer.py")]
    (ours, _), (theirs, _) = release.measure(sides, "ppo_playground_jax", f"--env-id {task} {FLAGS}", _core())
    return _row("Steps/s of `ppo_playground_jax.py`, and of Brax's PPO on MJX", task, ours, theirs)


def against_envpool(released: Path) -> dict[str, Any]:
    (ours, _), (theirs, _) = release.measure([Side(ROOT), Side(released)], "ppo_locomotion", "--preset fast", _core())
    measure = f"Steps/s of `ppo_locomotion.py`, and of {release.RELEASE} on EnvPool's port"
    return _row(measure, "Go1JoystickFlatTerrain", ours, theirs)


def _seconds_to_first_update(root: Path) -> float:
    """Of the processor's time, which is the wall clock's on a core of its own."""
    with tempfile.TemporaryDirectory() as place, ExitStack() as stack:
        with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=f"{place}/cache"):
            process = release.start(
                Side(root), "ppo_playground_jax", "--env-id WalkerRun --preset fast", _core(), Path(place)
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        while process.poll() is None:
            time.sleep(0.25)
            with suppress(KeyError, StopIteration):
                if logged_marks(next(Path(place).glob("*/events.*")).parent):
                    return sum(process.cpu_times()[:2])
        raise RuntimeError(f"ppo_playground_jax.py of {root} ended before its first update")


def start_up(released: Path) -> dict[str, Any]:
    measure = f"Seconds to the first update in JAX with an empty cache, and {release.RELEASE}'s"
    return _row(measure, "WalkerRun", _seconds_to_first_update(ROOT), _seconds_to_first_update(released))


def _stepper(task: str, backend: str) -> Callable[[], float]:
    """Each call takes random steps, and returns the processor's seconds."""
    playground.jax_device(None)
    import jax

    from cleanrl_utils.envs.mjx import MjxEnvs

    args = ppo.parse_args(["--env-id", task, "--env-backend", backend])
    sim = MjxEnvs(ppo.make_env(args, False), args, ENVS, None, privileged=False)
    actions = jax.random.uniform(jax.random.PRNGKey(0), (STEPS, ENVS, sim.action_size), minval=-0.5, maxval=0.5)
    starts = jax.jit(sim.restart)(sim.start(0))
    steps = jax.jit(lambda envs: jax.lax.scan(sim.step, envs, actions)[1]["next_obs"])

    def call() -> float:
        began = time.process_time()
        steps(starts).block_until_ready()
        return time.process_time() - began

    call()
    return call


def bridge_share(task: str, rounds: int) -> dict[str, Any]:
    """All that is not `mujoco.batch`'s own step: the callback, the copies, and the task's reward and observation."""
    call = _stepper(task, "mujoco")
    from cleanrl_utils.envs.playground.on_mujoco import Batch

    inside = []
    step = Batch.step

    def timed(batch: Any, **keywords: Any) -> None:
        began = time.process_time()
        step(batch, **keywords)
        inside.append(time.process_time() - began)

    with mock.patch.object(Batch, "step", timed):
        whole = sum(call() for _ in range(rounds))
    count = rounds * ENVS * STEPS
    return _row("Steps/s of the whole task, and of `mujoco.batch` alone", task, count / whole, count / sum(inside))


def main(only: str, rounds: int, output: Path) -> None:
    """With `only`, the table keeps its other rows."""
    require(machine.cores() == 1, "run this on one core: taskset -c 0 python -m benchmark.speed ...")
    path = output / "speed_native.csv"
    earlier = csv.DictReader(path.read_text().splitlines()) if only and path.exists() else []
    rows = {(row["measure"], row["task"]): row for row in earlier}
    with release.unpacked() as released:
        cases = {f"bridge-{task}": partial(bridge_share, task, rounds) for task in BRIDGED}
        cases["start-up"] = partial(start_up, released)
        cases["envpool"] = partial(against_envpool, released)
        cases |= {f"brax-{task}": partial(against_brax, task) for task in AGAINST_BRAX}
        require(cases.keys() >= set(only.split()), f"--env-id takes some of {' '.join(cases)}")
        for name in only.split() or cases:
            row = cases[name]()
            rows[row["measure"], row["task"]] = row
            write_table([{column: x[column] for column in row} for x in rows.values()], path, "Playground on C MuJoCo")


def engines(only: str, rounds: int, output: Path) -> None:
    """The smallest tasks, on which MJX may be the faster."""
    rows = []
    for task in SMALL:
        calls = [_stepper(task, backend) for backend in ("mujoco", "jax")]
        seconds = zip(*([call() for call in calls] for _ in range(rounds)), strict=True)
        ours, theirs = (ENVS * STEPS / statistics.median(own) for own in seconds)
        rows.append(_row("Steps/s on C MuJoCo, and on MJX", task, ours, theirs))
    write_table(rows, output / "speed_engines.csv", "Engines on a CPU")
