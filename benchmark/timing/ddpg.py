"""Both DDPG scripts beside Stable-Baselines3 and SBX, with the published settings on the CPU, for speed.py.

Each contender is a process of its own, run in interleaved rounds. The table gives the median round.
"""

import dataclasses
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from cleanrl import ddpg_continuous_action as ddpg
from cleanrl_utils.errors import require
from timing.measuring import logged_marks, peak_flops, run_process, write_table

SCRIPTS, PEERS = ("ddpg_continuous_action", "ddpg_jax"), ("sb3", "sbx")
LEARNING_STARTS, TIMED_FROM, STEPS = 1000, 1500, 5500  # compiling is over by TIMED_FROM


def run_script(name: str, env_id: str, *flags: str) -> tuple[list[tuple[float, int]], float, float]:
    """A script's (time, step) marks, its peak memory in MB, and the size in MB that it announced for its buffer."""
    with tempfile.TemporaryDirectory() as runs:
        command = [sys.executable, str(Path(ddpg.__file__).with_stem(name)), "--env-id", env_id, "--runs-dir", runs]
        _, peak = run_process([*command, "--eval-episodes", "0", "--no-cuda", *flags])
        folder = next(Path(runs).iterdir())
        return logged_marks(folder), peak, 1e3 * json.loads((folder / "config.json").read_text())["replay_gb"]


def steps_per_second(contender: str, args: ddpg.Args) -> float:
    if contender in SCRIPTS:
        marks, _, _ = run_script(
            contender, args.env_id, f"--learning-starts={LEARNING_STARTS}", f"--total-timesteps={STEPS}"
        )
    else:
        command = [sys.executable, str(Path(__file__).with_name("peers.py")), f"{contender}-ddpg"]
        output, _ = run_process([*command, json.dumps(dataclasses.asdict(args))], CUDA_VISIBLE_DEVICES="")
        marks = json.loads(output.splitlines()[-1])
    (first_time, first_step), *_, (last_time, last_step) = (mark for mark in marks if mark[1] >= TIMED_FROM)
    rate = (last_step - first_step) / (last_time - first_time)
    print(f"{contender}: {rate:.0f} steps/s", flush=True)
    return rate


def flops_per_step(args: ddpg.Args) -> float:
    """The matrix products that the algorithm needs, as torch counts them."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    env = ddpg.make_env(args.env_id)
    obs_size, bounds = ddpg.gym.spaces.flatdim(env.observation_space), ddpg.finite_bounds(env.action_space, 1)
    columns = ddpg.ReplayBuffer(obs_size, len(bounds[0]), args).columns
    batches: Any = {
        name: torch.zeros(args.policy_frequency, args.batch_size, *x.shape[1:]) for name, x in columns.items()
    }
    with FlopCounterMode(display=False) as counter:
        ddpg.gradient_steps(ddpg.Agent(obs_size, *bounds, args), batches, args)
    return counter.get_total_flops() / args.policy_frequency


def memory(name: str, env_id: str) -> dict[str, int]:
    """Peak memory of runs that fill a small and a large buffer, then take some updates and save."""
    row: dict[str, int] = {}
    for size, steps in (("small", 2000), ("large", 300_000)):
        _, peak, replay = run_script(name, env_id, f"--learning-starts={steps - 100}", f"--total-timesteps={steps}")
        row |= {f"{size}_replay_mb": round(replay), f"{size}_peak_mb": round(peak)}
    return row


def main(env_id: str, rounds: int, output: Path) -> None:
    require(importlib.util.find_spec("sbx"), "the peers are missing; use `make speed`, or `pip install sbx-rl`")
    args = ddpg.Args(env_id, total_timesteps=STEPS, learning_starts=LEARNING_STARTS)
    timed = [{name: steps_per_second(name, args) for name in (*SCRIPTS, *PEERS)} for _ in range(rounds)]
    rates = {name: statistics.median(x[name] for x in timed) for name in timed[0]}
    flops, peak = flops_per_step(args), peak_flops()
    rows: list[dict[str, Any]] = []
    for name, rate in rates.items():
        rows.append({"contender": name, "steps_per_second": round(rate)})
        rows[-1] |= {"slowest": round(min(x[name] for x in timed)), "fastest": round(max(x[name] for x in timed))}
        rows[-1] |= {f"times_{peer}": round(rate / rates[peer], 2) for peer in PEERS}
        rows[-1]["share_of_peak"] = round(rate * flops / peak, 2)
    write_table(rows, output / "speed_ddpg.csv", f"{env_id}, {flops / 1e6:.0f} MFLOP a step, {peak / 1e9:.0f} GFLOP/s")
    write_table([{"script": x, **memory(x, env_id)} for x in SCRIPTS], output / "memory_ddpg.csv", env_id)
