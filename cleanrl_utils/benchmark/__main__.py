"""Run one command for several envs and seeds, on this machine or as a Slurm job array.

    python -m cleanrl_utils.benchmark --env-ids Hopper-v5 Ant-v5 --command "python my_idea.py" --workers 2

Each run is `<command> --env-id <id> --seed <seed>`. The same command again skips the runs that finished and resumes
those that were interrupted. Edited code, a new tag in WANDB_TAGS or in git, or a new pull request starts them afresh.
"""

import itertools
import json
import math
import os
import re
import shlex
import subprocess
import sys
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cleanrl_utils import cli, flag_grid, flags
from cleanrl_utils.benchmark import jobs, slurm
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.machine import console

_MOST_SETTINGS = 1000
_COMMIT_TAG = re.compile(r".+-\d+-g[0-9a-f]+")  # what `git describe` gives between tags


@dataclass
class Args:
    env_ids: list[str]  # the ids to run
    command: str  # the training command as one string, without --env-id and --seed
    num_seeds: Annotated[int, flags.Range(1, 10_000)] = 3  # seeds per id
    start_seed: int = 1  # the first seed
    workers: flags.Natural = 0  # runs at a time; 0 only prints them
    auto_tag: bool = True  # add the git version, and any GitHub pull request, to WANDB_TAGS
    log_dir: Path = Path("logs")  # where each local run's output is kept
    slurm_template_path: Path | None = None  # fill in this template and submit it, instead of running here
    slurm_gpus_per_task: Annotated[int, flags.Range(0, 10**6)] | None = None  # GPUs for each task
    slurm_total_cpus: flags.Count | None = None  # CPUs for each run
    slurm_ntasks: flags.Count | None = None  # tasks in each run; the stock templates pool their CPUs and GPUs
    slurm_nodes: flags.Count | None = None  # nodes for each run
    sweep: list[str] = field(default_factory=list)  # run every combination of these: learning-rate=1e-3,3e-4 gamma=...


def git(*words: str) -> str:
    """The command's output, or nothing where there is no git or no repository."""
    try:
        done = subprocess.run(["git", *words], capture_output=True, text=True)
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def version_tags() -> list[str]:
    commit = git("rev-parse", "HEAD")
    if not commit:
        return []
    untagged = f"no-tag-{git('rev-list', '--count', 'HEAD')}-g{git('rev-parse', '--short', 'HEAD')}"
    tags = [git("describe", "--tags") or untagged]
    if remote := re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(\.git)?/?$", git("remote", "get-url", "origin")):
        query = urllib.parse.urlencode({"q": f"repo:{remote[1]} is:pr {commit}"})
        try:
            with urllib.request.urlopen(f"https://api.github.com/search/issues?{query}", timeout=3) as reply:
                tags.append(f"pr-{json.load(reply)['items'][0]['number']}")
        except (OSError, ValueError, LookupError):
            pass  # offline, a private repository, or no pull request
    return tags


def _settings(sweep: list[str], command: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The words that each point of the grid adds to the command."""
    given = flag_grid.assignments(sweep, "--sweep")
    axes = {name: flag_grid.choices(name, text, "--sweep") for name, text in given.items()}
    cli.require_distinct(axes, cli.ALIASES | dict(cli.SYNONYMS), "--sweep")
    both = sorted(axes.keys() & flag_grid.flags_in(command))
    require(not both, f"leave {' and '.join(map(cli.flag, both))} out of --command: --sweep sets it")
    require(math.prod(map(len, axes.values())) <= _MOST_SETTINGS, f"--sweep has over {_MOST_SETTINGS:,} combinations")
    values = [[flag_grid.split(text, "--sweep") for text in texts] for texts in axes.values()]
    return [flag_grid.words(dict(zip(axes, point, strict=True))) for point in itertools.product(*values)]


def plan(args: Args) -> list[jobs.Job]:
    """The runs, seed by seed."""
    command = flag_grid.split(args.command, "--command")
    require(command and args.env_ids, "--command and --env-ids must not be empty")
    own = [cli.flag(name) for name in flag_grid.flags_in(command) & {"env_id", "seed"}]
    require(not own, f"leave {' and '.join(sorted(own))} out of --command: the launcher adds them")
    require(len(set(args.env_ids)) == len(args.env_ids), "--env-ids lists an id twice")
    seeds = range(args.start_seed, args.start_seed + args.num_seeds)
    runs = itertools.product(seeds, _settings(args.sweep, command), args.env_ids)
    return [jobs.Job(command + setting, env_id, seed, label=shlex.join(setting)) for seed, setting, env_id in runs]


def main(argv: list[str]) -> int:
    console.survive_closed_output()
    args = cli.parse_flags(Args, argv, __doc__)[0]
    flags.check(args)
    planned = plan(args)
    given = [tag.strip() for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag.strip()]
    automatic = version_tags() if args.auto_tag else []
    chosen = {*given, *(tag for tag in automatic if not _COMMIT_TAG.fullmatch(tag))}  # a mere commit restarts nothing
    planned = jobs.under_tags(planned, chosen, args.log_dir)
    env = {**os.environ, "WANDB_TAGS": ",".join(dict.fromkeys(given + automatic))}
    print(f"Tags: {env['WANDB_TAGS'] or 'none'}", *(shlex.join(job.argv) for job in planned), sep="\n", flush=True)
    if not env["WANDB_TAGS"]:
        del env["WANDB_TAGS"]
    numbers = args.slurm_gpus_per_task, args.slurm_total_cpus, args.slurm_ntasks, args.slurm_nodes
    if args.slurm_template_path:
        for command in dict.fromkeys(job.command for job in planned):  # a template has room for one command
            own = [job for job in planned if job.command == command]
            script = slurm.write_script(args.slurm_template_path, own, args.workers, slurm.Resources(*numbers))
            print(f"Wrote {script}")
            if args.workers:
                print(f"Submitted job {slurm.submit(script, env)}")
        if args.workers:
            return 0
    else:
        require(all(number is None for number in numbers), "the --slurm-* flags need --slurm-template-path")
        if args.workers:
            return jobs.run_all(planned, args.workers, args.log_dir, env)
    print("Nothing was started: --workers is 0.")
    return 0


if __name__ == "__main__":
    with short_errors():
        sys.exit(main(sys.argv[1:]))
