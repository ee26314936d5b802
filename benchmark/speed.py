"""Measure a script's speed and memory. Run it on a quiet machine.

python benchmark/speed.py                               # RPO beside Stable-Baselines3 and SBX
python benchmark/speed.py --algorithm ddpg              # both DDPG scripts beside the same peers; also td3 and sac
python benchmark/speed.py --algorithm discrete          # PPO, DQN and recurrent PPO beside the same and sb3-contrib
python benchmark/speed.py --algorithm solving           # PPO's time to solve two tasks, beside the RL Zoo's settings
python benchmark/speed.py --algorithm atari             # PPO on Atari beside Stable-Baselines3
python benchmark/speed.py --algorithm ppo_playground    # both PPO scripts for Playground beside Brax
python benchmark/speed.py --algorithm fasttd3           # FastTD3 compiled and eager, on a GPU if there is one
python benchmark/speed.py --algorithm playground --env-id Go1JoystickFlatTerrain    # the cost of fresh starts
python benchmark/speed.py --algorithm products          # the peak: matrix products by each library
python benchmark/speed.py --algorithm flashsac          # FlashSAC's update against that peak
python benchmark/speed.py --algorithm presets           # the off-policy fast presets with --overlap and --bf16
python benchmark/speed.py --algorithm memory            # the off-policy scripts' memory as their buffers fill
python benchmark/speed.py --algorithm workers           # a slow env with and without worker processes
python benchmark/speed.py --algorithm release           # every script beside the release
python benchmark/speed.py --algorithm internals         # scripts with and without each use of torch's private API
"""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import require, short_errors

BENCHMARKS = {  # module, function, default task
    "rpo": ("timing.rpo", "main", "dm_control/walker-run-v0"),
    **{name: ("timing.off_policy", name, "HalfCheetah-v4") for name in ("ddpg", "td3", "sac")},
    "discrete": ("timing.discrete", "speed", "CartPole-v1"),
    "solving": ("timing.discrete", "time_to_solve", ""),
    "atari": ("timing.atari", "main", "Breakout-v5"),
    "ppo_playground": ("timing.playground", "main", "CartpoleBalance"),
    "fasttd3": ("timing.fasttd3", "learner_speed", "CheetahRun"),
    "playground": ("timing.fasttd3", "wrapper_speed", "CheetahRun"),
    "products": ("timing.measuring", "product_speed", ""),
    "flashsac": ("timing.flashsac", "main", "HalfCheetah-v4"),
    "presets": ("timing.presets", "main", "dm_control/walker-run-v0"),
    "memory": ("timing.off_policy", "buffer_memory", "HalfCheetah-v4"),
    "workers": ("timing.workers", "main", "small_tasks:ShortEpisodes-v0"),
    "internals": ("timing.release", "internals", ""),
    "release": ("timing.release", "main", ""),
}


@dataclass
class Args:
    algorithm: str = "rpo"  # one of those above
    env_id: str | None = None  # the task; by default the one in docs/speed.md. For `release`, part of a script's name
    rounds: int = 3  # timed rounds, of which the median is reported
    output: Path = Path("benchmark/results")  # the folder for the tables


def main(args: Args) -> None:
    require(args.rounds > 0, "--rounds must be above 0")
    require(args.algorithm in BENCHMARKS, f"--algorithm must be one of {', '.join(BENCHMARKS)}")
    module, function, env_id = BENCHMARKS[args.algorithm]
    getattr(importlib.import_module(module), function)(args.env_id or env_id, args.rounds, args.output)


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
