"""DDPG, TD3 and SAC beside Stable-Baselines3 and SBX, with the published settings on the CPU.

Each contender is a process of its own, run in interleaved rounds. The table gives the median round.
"""

import dataclasses
import importlib
import importlib.util
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import logged_marks, peak_flops, run_process, write_table
from cleanrl_utils.errors import require
from cleanrl_utils.machine import processor

PEERS = ("sb3", "sbx")
LEARNING_STARTS, TIMED_FROM, STEPS = 1000, 1300, 3300  # compiling is over by TIMED_FROM


def run_script(name: str, env_id: str, *flags: str) -> tuple[list[tuple[float, int]], float, float]:
    """A script's (time, step) marks, its peak memory in MB, and the size in MB that it announced for its buffer."""
    with tempfile.TemporaryDirectory() as runs:
        command = [sys.executable, "-m", f"cleanrl.{name}", "--env-id", env_id, "--runs-dir", runs]
        _, peak = run_process([*command, "--eval-episodes", "0", "--no-cuda", *flags])
        folder = next(Path(runs).iterdir())
        return logged_marks(folder), peak, 1e3 * json.loads((folder / "config.json").read_text())["replay_gb"]


def steps_per_second(contender: str, algorithm: str, args: Any) -> float:
    """`contender` is a peer, or a script's name with any further flags."""
    if contender not in PEERS:
        name, *flags = contender.split()
        flags += [f"--learning-starts={LEARNING_STARTS}", f"--total-timesteps={STEPS}"]
        marks, _, _ = run_script(name, args.env_id, *flags)
    else:
        command = [sys.executable, str(Path(__file__).with_name("peers.py")), f"{contender}-{algorithm}"]
        output, _ = run_process([*command, json.dumps(dataclasses.asdict(args))], CUDA_VISIBLE_DEVICES="")
        marks = json.loads(output.splitlines()[-1])
    (first_time, first_step), *_, (last_time, last_step) = (mark for mark in marks if mark[1] >= TIMED_FROM)
    rate = (last_step - first_step) / (last_time - first_time)
    print(f"{contender}: {rate:.0f} steps/s", flush=True)
    return rate


def flops_per_step(script: Any, args: Any) -> float:
    """The matrix products that the algorithm needs, as torch counts them."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    env = script.make_env(args.env_id)
    obs_size, bounds = script.gym.spaces.flatdim(env.observation_space), script.finite_bounds(env.action_space, 1)
    columns = script.ReplayBuffer(obs_size, len(bounds[0]), args).columns
    batches = {name: torch.zeros(args.policy_frequency, args.batch_size, *x.shape[1:]) for name, x in columns.items()}
    noise = {"ddpg": [], "td3": [batches["actions"]], "sac": [torch.stack([batches["actions"]] * 3)]}[script.ALGORITHM]
    with FlopCounterMode(display=False) as counter:
        script.gradient_steps(script.Agent(obs_size, *bounds, args), batches, *noise, args)
    return counter.get_total_flops() / args.policy_frequency


def memory(name: str, env_id: str) -> dict[str, int]:
    """Peak memory of runs that fill a small and a large buffer, then take some updates and save."""
    row: dict[str, int] = {}
    for size, steps in [("small", 2000), ("large", 300_000)] * 2:  # compiling takes memory, so the second round counts
        flags = [f"--learning-starts={steps - 100}", f"--total-timesteps={steps}"]
        _, peak, replay = run_script(name, env_id, *flags, *["--preset=fast"] * name.startswith("flashsac"))
        row |= {f"{size}_replay_mb": round(replay), f"{size}_peak_mb": round(peak)}
    return row


def compare(algorithm: str, env_id: str, rounds: int, output: Path) -> None:
    require(importlib.util.find_spec("sbx"), "the peers are missing; use `make speed`, or `pip install sbx-rl`")
    scripts = [f"{algorithm}_continuous_action", *["ddpg_jax"] * (algorithm == "ddpg")]
    contenders = [*scripts, *(f"{name} --bf16" for name in scripts if processor.has_bf16()), *PEERS]
    script = importlib.import_module(f"cleanrl.{scripts[0]}")
    args = script.Args(env_id=env_id, total_timesteps=STEPS, learning_starts=LEARNING_STARTS)
    timed = [{name: steps_per_second(name, algorithm, args) for name in contenders} for _ in range(rounds)]
    rates = {name: statistics.median(x[name] for x in timed) for name in timed[0]}
    flops, peak = flops_per_step(script, args), peak_flops()
    rows: list[dict[str, Any]] = []
    for name, rate in rates.items():
        rows.append({"contender": name, "steps_per_second": round(rate)})
        rows[-1] |= {"slowest": round(min(x[name] for x in timed)), "fastest": round(max(x[name] for x in timed))}
        rows[-1] |= {f"times_{peer}": round(rate / rates[peer], 2) for peer in PEERS}
        rows[-1]["share_of_peak"] = round(rate * flops / peak, 2)
    title = f"{env_id}, {flops / 1e6:.0f} MFLOP a step, {peak / 1e9:.0f} GFLOP/s"
    write_table(rows, output / f"speed_{algorithm}.csv", title)


def buffer_memory(env_id: str, rounds: int, output: Path) -> None:
    scripts = ["ddpg_jax", *(f"{name}_continuous_action" for name in ("ddpg", "td3", "sac", "flashsac"))]
    write_table([{"script": x, **memory(x, env_id)} for x in scripts], output / "memory_replay.csv", env_id)


ddpg, td3, sac = (partial(compare, name) for name in ("ddpg", "td3", "sac"))
