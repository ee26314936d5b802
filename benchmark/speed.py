"""Measure a script's speed and memory. Run it on a quiet machine.

python benchmark/speed.py                        # RPO beside Stable-Baselines3 and SBX
python benchmark/speed.py --algorithm ddpg       # both DDPG scripts beside the same peers
python benchmark/speed.py --algorithm fasttd3    # FastTD3 compiled and eager, on a GPU if there is one
python benchmark/speed.py --algorithm playground --env-id Go1JoystickFlatTerrain    # the cost of fresh starts
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cleanrl_utils import cli
from cleanrl_utils.errors import require, short_errors


@dataclass
class Args:
    algorithm: Literal["rpo", "ddpg", "fasttd3", "playground"] = "rpo"  # what to measure
    env_id: str | None = None  # the task; by default the one in docs/speed.md
    rounds: int = 3  # timed rounds, of which the median is reported
    output: Path = Path("benchmark/results")  # the folder for the tables


def main(args: Args) -> None:
    require(args.rounds > 0, "--rounds must be above 0")
    if args.algorithm == "rpo":
        import speed_rpo

        speed_rpo.main(args.env_id or "dm_control/walker-run-v0", args.rounds, args.output)
    elif args.algorithm == "ddpg":
        import speed_ddpg

        speed_ddpg.main(args.env_id or "HalfCheetah-v4", args.rounds, args.output)
    else:
        import speed_fasttd3

        measure = speed_fasttd3.learner_speed if args.algorithm == "fasttd3" else speed_fasttd3.wrapper_speed
        measure(args.env_id or "CheetahRun", args.rounds, args.output)


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
