"""Measure a script's speed and memory. Run it on a quiet machine.

python -m benchmark.speed                               # RPO beside Stable-Baselines3 and SBX
python -m benchmark.speed --algorithm ddpg              # both DDPG scripts beside the same peers; also td3 and sac
python -m benchmark.speed --algorithm discrete          # PPO, DQN and recurrent PPO beside the same and sb3-contrib
python -m benchmark.speed --algorithm solving           # PPO's time to solve two tasks, beside the RL Zoo's settings
python -m benchmark.speed --algorithm atari             # PPO on Atari beside Stable-Baselines3
python -m benchmark.speed --algorithm images            # ppo_pixels.py beside its MultiInputPolicy
python -m benchmark.speed --algorithm image_scores      # that script's scores, with a seed for each round
python -m benchmark.speed --algorithm ppo_playground    # both PPO scripts for Playground beside Brax
python -m benchmark.speed --algorithm native            # Playground on C MuJoCo beside Brax and the release
python -m benchmark.speed --algorithm engines           # its smallest tasks on C MuJoCo and on MJX
python -m benchmark.speed --algorithm robots            # ppo_own_robot.py's task on top of its physics
python -m benchmark.speed --algorithm fasttd3           # FastTD3 compiled and eager, on a GPU if there is one
python -m benchmark.speed --algorithm playground --env-id Go1JoystickFlatTerrain    # the cost of fresh starts
python -m benchmark.speed --algorithm products          # the peak: matrix products by each library
python -m benchmark.speed --algorithm flashsac          # FlashSAC's update against that peak
python -m benchmark.speed --algorithm presets           # the off-policy fast presets with --overlap and --bf16
python -m benchmark.speed --algorithm memory            # the off-policy scripts' memory as their buffers fill
python -m benchmark.speed --algorithm workers           # a slow env with and without worker processes
python -m benchmark.speed --algorithm rlops             # an rlops comparison beside TensorBoard's reader, once
python -m benchmark.speed --algorithm release           # every script beside the release
python -m benchmark.speed --algorithm internals         # scripts with and without each use of torch's private API
"""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import require, short_errors

BENCHMARKS = {  # module, function, default task
    "rpo": ("rpo", "main", "dm_control/walker-run-v0"),
    **{name: ("off_policy", name, "HalfCheetah-v4") for name in ("ddpg", "td3", "sac")},
    "discrete": ("discrete", "speed", "CartPole-v1"),
    "solving": ("discrete", "time_to_solve", ""),
    "atari": ("atari", "main", "Breakout-v5"),
    "images": ("images", "speed", ""),
    "image_scores": ("images", "scores", ""),
    "ppo_playground": ("playground", "main", "CartpoleBalance"),
    "native": ("native", "main", ""),
    "engines": ("native", "engines", ""),
    "robots": ("robots", "main", ""),
    "fasttd3": ("fasttd3", "learner_speed", "CheetahRun"),
    "playground": ("fasttd3", "wrapper_speed", "CheetahRun"),
    "products": ("measuring", "product_speed", ""),
    "flashsac": ("flashsac", "main", "HalfCheetah-v4"),
    "presets": ("presets", "main", "dm_control/walker-run-v0"),
    "memory": ("off_policy", "buffer_memory", "HalfCheetah-v4"),
    "workers": ("workers", "main", "benchmark.speed.small_tasks:ShortEpisodes-v0"),
    "rlops": ("rlops", "main", ""),
    "internals": ("release", "internals", ""),
    "release": ("release", "main", ""),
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
    measure = getattr(importlib.import_module(f"benchmark.speed.{module}"), function)
    measure(args.env_id or env_id, args.rounds, args.output)


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
