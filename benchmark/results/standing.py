"""What standing still earns each robot of ppo_locomotion.py, on the evaluation episodes of a run with this seed."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.speed.measuring import write_table
from cleanrl import ppo_locomotion as locomotion
from cleanrl_utils import cli
from cleanrl_utils.envs import playground_task
from cleanrl_utils.errors import short_errors


@dataclass
class Args:
    seed: int = 1  # of the episodes
    output: Path = Path("benchmark/results/standing.csv")  # the table


def stand(task: str, seed: int) -> dict[str, Any]:
    args = locomotion.parse_args(["--env-id", task, "--seed", str(seed)])
    args.check()
    policy = locomotion.Policy(playground_task.sizes(locomotion.make_env, args), 0, args)
    policy.limit.zero_()  # an action of zero holds the home pose
    scores = locomotion.score(policy, args, []).summary()
    return {"task": task} | {key: round(scores[key], 3) for key in ("eval_return", "tracking_share", "fall_rate")}


if __name__ == "__main__":
    with short_errors():
        chosen = cli.parse_flags(Args, sys.argv[1:], __doc__)[0]
        write_table([stand(task, chosen.seed) for task in locomotion.ROBOTS], chosen.output, "Standing still")
