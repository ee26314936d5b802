"""FlashSAC's update on random transitions, as a share of the processor's peak."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmark.speed.measuring import peak_flops, write_table
from cleanrl import flashsac_continuous_action as flashsac
from cleanrl_utils import compiling, torch_setup
from cleanrl_utils.machine import processor

SETTINGS = {"published sizes": [], "`--preset fast`": ["--preset", "fast"]}


def time_update(flags: list[str], bf16: bool, rounds: int) -> tuple[float, float]:
    """The FLOP of matrix products in an update, and its seconds. Every other update moves the actor."""
    args = flashsac.parse_args([*flags, "--no-cuda", "--buffer-size", "10000"])
    device = torch_setup.set_up(args)
    obs_size, space = flashsac.gym_vector.spaces(flashsac.make_env, args)
    sizes = flashsac.Sizes(obs_size, obs_size, len(space.low))
    agent = flashsac.Agent(sizes, args)
    scaler = flashsac.RewardScaler(args.normalized_G_max)
    replay = flashsac.ReplayBuffer(sizes, device, args)
    for _ in range(100):
        replay.add(**{name: torch.rand(column.shape[1:]).to(column.dtype) for name, column in replay.columns.items()})

    def seconds(updates: int) -> float:
        began = time.perf_counter()
        for number in range(updates):
            flashsac.learn(agent, replay, scaler, number, args)
        return (time.perf_counter() - began) / updates

    with FlopCounterMode(display=False) as counter:
        seconds(2)
    with compiling.switched_on(bf16=bf16):
        seconds(2)
        updates = 2 * round(1 + 1 / seconds(2))
        return counter.get_total_flops() / 2, statistics.median(seconds(updates) for _ in range(rounds))


def main(env_id: str, rounds: int, output: Path) -> None:
    rows: list[dict[str, Any]] = []
    for name, flags in SETTINGS.items():
        for bf16 in (False, True) if processor.has_bf16() else (False,):
            torch.compiler.reset()
            flops, seconds = time_update([*flags, "--env-id", env_id], bf16, rounds)
            rows.append({"sizes": name, "precision": "bf16" if bf16 else "fp32", "gflop": round(flops / 1e9, 2)})
            rows[-1] |= {
                "update_ms": round(1e3 * seconds, 1),
                "share_of_peak": round(flops / seconds / peak_flops(), 2),
            }
    write_table(rows, output / "speed_flashsac.csv", env_id)
