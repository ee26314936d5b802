"""Tune a script's flags, then check the winner against the defaults on fresh seeds.

    python -m cleanrl_utils.tuner --command "python my_idea.py --preset fast" --env-ids Hopper-v5 --workers 2 \\
        --space learning-rate=1e-4..3e-3:log gamma=0.9..0.999:near1 update-epochs=2..10 num-steps=16,32,64

The same command again goes on with the study, or starts a new one if the code has been edited. Run in several places at
once, it shares the study between them.
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import optuna

from cleanrl_utils import cli, flag_grid
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.machine import console
from cleanrl_utils.rlops.model import DEFAULT_METRIC, literal
from cleanrl_utils.tuner import Tuner, search_space


@dataclass
class Args:
    command: str  # the training command as one string, without --env-id and --seed
    space: list[str]  # NAME=LOW..HIGH, which may end in :log or :near1, or NAME=A,B,C
    env_ids: list[str] = field(default_factory=list)  # the ids to tune on. Several need scales, as ID=LOW..HIGH
    env_id: str | None = None  # one id, as the launcher passes it
    num_trials: int = 30  # trials in the study, over all its workers; the first has the defaults
    num_seeds: int = 2  # seeds in each trial
    test_seeds: int = 5  # fresh seeds for the winner and for the defaults
    workers: int = 1  # runs at a time here
    metric: str = DEFAULT_METRIC  # a tag of the log
    metric_last_n_average_window: int | None = None  # points in a run's score; by default, as in rlops
    direction: Literal["maximize", "minimize"] = "maximize"  # of the metric
    aggregation_type: Literal["average", "median", "max", "min"] = "average"  # over envs
    time_to: float | None = None  # minimise the seconds until this score, instead of optimising the final one
    prune: bool = True  # stop a trial whose score so far is below three quarters of the complete ones
    study_name: str | None = None  # by default, it is made from the command, the space and the objective
    studies_dir: Path = Path("studies")  # where each study has its folder
    seed: int = 1  # of the sampler


def target_scores(args: Args) -> dict[str, list[float] | None]:
    scales: dict[str, list[float] | None] = {}
    for text in args.env_ids:
        env_id, equals, scale = text.partition("=")
        ends = [literal(end) for end in scale.split("..")]
        numbers = all(isinstance(end, int | float) for end in ends)
        require(not equals or numbers, f"--env-ids {text}: write ID, or ID=LOW..HIGH")
        require(env_id not in scales, f"--env-ids lists {env_id} twice")
        scales[env_id] = ends if equals else None
    if args.env_id:
        scales.setdefault(args.env_id, None)
    require(scales, "give --env-ids")
    return scales


def study_name(args: Args, command: tuple[str, ...], scales: object) -> str:
    """The same wherever the study is the same, whatever the budget and the workers."""
    script = next((Path(word).stem for word in command if word.endswith(".py")), "study")
    objective = args.metric, args.metric_last_n_average_window, args.direction, args.aggregation_type, args.time_to
    digest = jobs.digest([*command[1:], *sorted(args.space), str((scales, args.num_seeds, objective))])
    return f"{re.sub(r'[^A-Za-z0-9]', '_', script)[:80]}-{digest[:8]}"


def main(argv: list[str]) -> None:
    console.survive_closed_output()
    args = cli.parse_flags(Args, argv, __doc__)[0]
    command = flag_grid.split(args.command, "--command")
    require(command, "--command must not be empty")
    scales = target_scores(args)
    tuner = Tuner(
        list(command),
        args.metric,
        scales,
        search_space.parse(args.space, search_space.ask_script(command, next(iter(scales))).flags),
        args.direction,
        args.aggregation_type,
        args.metric_last_n_average_window,
        pruner=None if args.prune else optuna.pruners.NopPruner(),
        study_name=args.study_name or study_name(args, command, scales),
        time_to=args.time_to,
        workers=args.workers,
        test_seeds=args.test_seeds,
        seed=args.seed,
        studies_dir=args.studies_dir,
    )
    tuner.tune(args.num_trials, args.num_seeds)


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
