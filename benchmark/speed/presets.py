"""What --overlap and --bf16 give the fast presets of FastTD3 and FlashSAC, in interleaved rounds."""

import statistics
from pathlib import Path

from benchmark.speed.measuring import write_table
from benchmark.speed.off_policy import run_script
from cleanrl_utils.machine import processor

RUNS = {  # script: the flags of a run of some ten seconds
    "fasttd3_continuous_action": "--total-timesteps 900",
    "flashsac_continuous_action": "--total-timesteps 20000 --learning-starts 1000",
}


def steps_per_second(script: str, env_id: str, flags: str) -> float:
    marks, _, _ = run_script(script, env_id, "--preset=fast", *RUNS[script].split(), *flags.split())
    (first_time, first_step), (last_time, last_step) = marks[1], marks[-1]  # compiling is over by the second
    return (last_step - first_step) / (last_time - first_time)


def main(env_id: str, rounds: int, output: Path) -> None:
    variants = ["--no-bf16 --no-overlap", "--no-bf16 --overlap"]
    variants += ["--bf16 --no-overlap", "--bf16 --overlap"] * processor.has_bf16()
    rows = []
    for script in RUNS:
        timed = [{flags: steps_per_second(script, env_id, flags) for flags in variants} for _ in range(rounds)]
        rates = {flags: statistics.median(x[flags] for x in timed) for flags in variants}
        for flags, rate in rates.items():
            ratio = round(rate / rates[variants[0]], 2)
            rows.append({"script": script, "flags": f"`{flags}`", "steps_per_second": round(rate), "ratio": ratio})
    write_table(rows, output / "speed_presets.csv", env_id)
