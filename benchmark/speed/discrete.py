"""The scripts for discrete actions beside their peers on the CPU: steps a second, and time to solve.

Each contender is a process of its own, run in interleaved rounds.
"""

import importlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmark.speed.measuring import for_a_peer, logged, logged_marks, run_process, write_table
from cleanrl_utils.errors import require

Finish = tuple[float, int, bool]  # unix time, transitions, and whether the task was solved
# script: (its peers, flags for a short run, the step by which compiling is over)
RACES: dict[str, tuple[tuple[str, ...], dict[str, int], int]] = {
    "ppo": (("sb3", "sbx"), {"total_timesteps": 32 * 512}, 2 * 512),
    "dqn": (("sb3", "sbx"), {"total_timesteps": 20_000, "learning_starts": 1000}, 2000),
    "ppo_lstm": (("sb3",), {"total_timesteps": 16 * 1024}, 2 * 1024),
}
SOLVED = ("CartPole-v1", "LunarLander-v3")
PATIENCE = 5  # the peer is stopped once it has taken this many times as long as ppo.py


@contextmanager
def trained(script: str, **flags: Any) -> Iterator[Path]:
    """The folder of a finished run."""
    with tempfile.TemporaryDirectory() as runs:
        words = [f"--{name}={value}" for name, value in flags.items()]
        run_process([sys.executable, "-m", f"cleanrl.{script}", *words, f"--runs-dir={runs}", "--no-cuda"])
        yield next(Path(runs).iterdir())


def ask_peer(*words: str) -> Any:
    require(importlib.util.find_spec("sbx"), "the peers are missing; use `make speed`")
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[2])}
    output, _ = run_process([sys.executable, "-m", "benchmark.speed.discrete_peers", *words], **variables)
    return json.loads(output.splitlines()[-1])


def steps_per_second(contender: str, script: str, env_id: str) -> float:
    _, flags, timed_from = RACES[script]
    if contender == script:
        with trained(script, env_id=env_id, eval_episodes=0, **flags) as folder:
            marks = logged_marks(folder)
    else:
        args = importlib.import_module(f"cleanrl.{script}").Args(env_id=env_id, **flags)
        args.check()
        marks = ask_peer(contender, script, for_a_peer(args))
    (first_time, first_step), *_, (last_time, last_step) = (mark for mark in marks if mark[1] >= timed_from)
    rate = (last_step - first_step) / (last_time - first_time)
    print(f"{script}, {contender}: {rate:.0f} steps/s", flush=True)
    return rate


def speed(env_id: str, rounds: int, output: Path) -> None:
    rows: list[dict[str, Any]] = []
    for script, (peers, _, _) in RACES.items():
        timed = [{name: steps_per_second(name, script, env_id) for name in (script, *peers)} for _ in range(rounds)]
        medians = {name: statistics.median(x[name] for x in timed) for name in timed[0]}
        for name, median in medians.items():
            rates = [x[name] for x in timed]
            rows.append({"contender": "sb3-contrib" if (script, name) == ("ppo_lstm", "sb3") else name})
            rows[-1] |= {"steps_per_second": round(median), "slowest": round(min(rates)), "fastest": round(max(rates))}
            rows[-1]["script_times_this"] = round(medians[script] / median, 2)
    write_table(rows, output / "speed_discrete.csv", env_id)


def our_solving(env_id: str, seed: int) -> Finish:
    """When the mean of ppo.py's last 100 training episodes first reached Gymnasium's threshold, or else the end."""
    with trained("ppo", env_id=env_id, seed=seed, preset="fast", eval_episodes=0) as folder:
        episodes = logged(folder, "charts/episodic_return")
    means = np.convolve([x.value for x in episodes], np.full(100, 0.01), "valid")
    goal = gym.spec(env_id).reward_threshold
    solving = [x for x, mean in zip(episodes[99:], means, strict=True) if mean >= goal]
    last = solving[0] if solving else episodes[-1]
    return last.wall_time, last.step, bool(solving)


def columns(name: str, launched: float, finish: Finish) -> dict[str, Any]:
    moment, steps, solved = finish
    outcome = "solved" if solved else "not solved"
    return {f"{name}_seconds": round(moment - launched, 1), f"{name}_steps": steps, f"{name}_outcome": outcome}


def time_to_solve(env_id: str, rounds: int, output: Path) -> None:
    """A round is a seed. The clock starts at the launch of the process."""
    rows: list[dict[str, Any]] = []
    for task in [env_id] if env_id else SOLVED:
        require(task in SOLVED, f"--env-id must be one of {', '.join(SOLVED)}")
        with trained("ppo", env_id=task, preset="fast", total_timesteps=5000):  # it fills the compile cache
            pass
        for seed in range(1, rounds + 1):
            ours = columns("ours", time.time(), our_solving(task, seed))
            deadline = time.time() + PATIENCE * ours["ours_seconds"]
            sb3 = columns("sb3", time.time(), ask_peer("zoo", task, json.dumps([seed, deadline])))
            share = round(ours["ours_seconds"] / sb3["sb3_seconds"], 2)
            rows.append({"task": task, "seed": seed, **ours, **sb3, "share": share})
            print(rows[-1], flush=True)
    write_table(rows, output / "speed_solving.csv", "Time to solve")
