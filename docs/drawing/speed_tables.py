"""The tables of docs/speed.md, from the files that the speed benchmarks write. A table's first row is its titles."""

import csv
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

Table = list[list[str]]
SCRIPTS = [path.stem for path in Path(__file__).parents[2].glob("cleanrl/[!_]*.py")]
NAMES = {
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "brax": "Brax's PPO",
    "simulator": "Simulator alone",
    "tensorboard": "TensorBoard",
    "cleanrl-fast": "**Ours**",
    "rlops": "**rlops**",
    "eight_seeds": "`ppo_playground_jax.py --num-seeds 8`, all seeds together",
    "eager": "`--no-compile`",
    "default": "Compiled",
    "published": "Published, one env",
    "fast": "`--preset fast --short-envs 0`, 32 envs",
    **{x: f"**`{x}.py`**" for x in SCRIPTS},
    **{f"{x} --bf16": f"**`{x}.py --bf16`**" for x in SCRIPTS},
}
RATE = {"Contender": "{contender}", "Steps/s (range)": "{steps_per_second:,.0f} ({slowest:,.0f}–{fastest:,.0f})"}
OFF_POLICY = {
    **RATE,
    "× Stable-Baselines3": "{times_sb3:.2f}",
    "× SBX": "{times_sbx:.2f}",
    "Share of the fp32 peak": "{share_of_peak:.0%}",
}
LAYOUTS = {  # file: {title: the cell, as a format string over the file's columns}
    "speed_rpo": {
        "Settings": "{settings}",
        **RATE,
        "× faster peer, published": "{times_faster_peer:.1f}",
        "Start-up cold, warm (s)": "{startup_cold_s:.0f}, {startup_warm_s:.0f}",
        "Peak cold, warm (MB)": "{peak_cold_mb:,.0f}, {peak_warm_mb:,.0f}",
    },
    "speed_products": {
        "Processor": "{processor}",
        "Library": "{library}",
        "Precision": "{precision}",
        "GFLOP/s": "{gflops:.0f}",
    },
    **dict.fromkeys(("speed_ddpg", "speed_td3", "speed_sac"), OFF_POLICY),
    "speed_flashsac": {
        "Sizes": "{sizes}",
        "Precision": "{precision}",
        "GFLOP": "{gflop:.2f}",
        "Update (ms)": "{update_ms:.1f}",
        "Share of the fp32 peak": "{share_of_peak:.0%}",
    },
    "speed_presets": {
        "Script": "{script}",
        "Flags": "{flags}",
        "Steps/s": "{steps_per_second:,.0f}",
        "Ratio": "{ratio:.2f}",
    },
    "memory_replay": {
        "Script": "{script}",
        "Buffer (MB): small, large": "{small_replay_mb:.0f}, {large_replay_mb:.0f}",
        "Peak (MB): small, large": "{small_peak_mb:,.0f}, {large_peak_mb:,.0f}",
    },
    "speed_fasttd3_cpu": {
        "Mode": "{mode}",
        "Iteration (ms)": "{iteration_ms:.1f}",
        "Simulator and acting": "{simulator_ms:.1f}",
        "Sampling": "{sampling_ms:.1f}",
        "Update": "{update_ms:.1f}",
        "Update's share of the peak": "{update_share_of_peak:.0%}",
    },
    "speed_*_wrapper_cpu": {
        "Task": "{task}",
        "Wrapped (s)": "{wrapped_s:.2f}",
        "Bare, queued": "{queued_steps_s:.2f}",
        "Bare, awaited": "{awaited_steps_s:.2f}",
        "Resets": "{resets_s:.2f}",
        "Ratio, queued": "{ratio_queued:.2f}",
        "Ratio, awaited": "{ratio_awaited:.2f}",
    },
    "speed_ppo_CartpoleBalance": {
        **RATE,
        "× Brax": "{times_brax:.2f}",
        "First update cold, warm (s)": "{first_update_cold_s:.0f}, {first_update_warm_s:.0f}",
    },
    "speed_engines": {"Task": "{task}", "C MuJoCo": "{ours:,.0f}", "MJX": "{theirs:,.0f}", "Ratio": "{ratio:.2f}"},
    "speed_discrete": {**RATE, "The script is faster by": "{script_times_this:.2f}"},
    "speed_solving": {
        "Task": "{task}",
        "Seed": "{seed:.0f}",
        "`ppo.py --preset fast`": "{ours_outcome} after {ours_seconds:.1f} s, {ours_steps:,.0f} steps",
        "Stable-Baselines3": "{sb3_outcome} after {sb3_seconds:.1f} s, {sb3_steps:,.0f} steps",
        "Share of its time": "{share:.2f}",
    },
    "speed_atari": {
        **RATE,
        "× Stable-Baselines3": "{times_sb3:.2f}",
        "Start-up, cold (s)": "{startup_cold_s:.0f}",
        "Peak (MB)": "{peak_mb:,.0f}",
    },
    "speed_images": {"Picture": "{side:.0f} × {side:.0f} × 3", **RATE, "× Stable-Baselines3": "{times_sb3:.2f}"},
    "images_*": {
        "Task": "{task}",
        "Contender": "{contender}",
        "Transitions": "{steps:,.0f}",
        "Score, by seed": "{scores}",
        "Share of episodes paid": "{paid_shares}",
        "CPU seconds": "{cpu_seconds}",
    },
    "speed_release": {
        "Script": "{script}",
        "Settings": "{settings}",
        "Rate, over the release's (range)": "{ratio:.2f} ({lowest:.2f}–{highest:.2f})",
    },
    "speed_internals": {
        "Part": "{part}",
        "Script": "{script}",
        "Settings": "{settings}",
        "With, over without": "{ratio:.2f}",
    },
    "speed_robots": {
        "Robot": "{robot}",
        "Physics (µs)": "{physics_us:.1f}",
        "Whole step (µs)": "{step_us:.1f}",
        "Added": "{added:.0%}",
    },
    "speed_workers": {"One process": "{one_process:.0f}", "By default": "{default:.0f}", "Ratio": "{ratio:.2f}"},
    "rlops_speed": {
        "Reader": "{reader}",
        "Runs × points": "{runs:,.0f} × {points:,.0f}",
        "Seconds": "{seconds:.1f}",
        "Peak (MB)": "{peak_mb:,.0f}",
    },
}


def _value(cell: str) -> Any:
    with suppress(ValueError):
        return float(cell)
    return NAMES.get(cell, cell)


def tables(results: Path) -> dict[str, Table]:
    made = {name: [list(layout)] for name, layout in LAYOUTS.items()}
    files_by_host: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, layout in LAYOUTS.items():
        for path in sorted(results.glob(f"{name}.csv")):
            for row in csv.DictReader(path.read_text().splitlines()):
                values = {"task": path.stem.split("_")[1]} | {key: _value(cell) for key, cell in row.items()}
                made[name].append([cell.format(**values) for cell in layout.values()])
                files_by_host[row["processor"], row["cores"]].add(f"`{path.stem}`")
    hosts = [[*host, ", ".join(sorted(files))] for host, files in files_by_host.items()]
    return made | {"processors": [["Processor", "Cores", "Files in `benchmark/results/`"], *hosts]}
