"""Filling in a Slurm template for the launcher's jobs, and submitting it."""

import math
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.jobs import Job

PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
NEEDS = {
    "gpus_per_task": "--slurm-gpus-per-task",
    "ntasks": "--slurm-ntasks",
    "cpus_per_task": "--slurm-total-cpus and --slurm-ntasks",
    "cpus_per_gpu": "--slurm-total-cpus, --slurm-ntasks and a --slurm-gpus-per-task above 0",
}


def fill(
    template: str,
    jobs: list[Job],
    workers: int,
    gpus: int | None,
    cpus: int | None,
    tasks: int | None,
    nodes: int | None,
) -> str:
    """Array task i has env i // len_seeds and seed i % len_seeds. Every word is quoted for bash."""
    require(gpus is None or gpus >= 0, "--slurm-gpus-per-task must be 0 or more")
    for flag, number in (("--slurm-total-cpus", cpus), ("--slurm-ntasks", tasks), ("--slurm-nodes", nodes)):
        require(number is None or number > 0, f"{flag} must be above 0")
    env_ids, seeds = list(dict.fromkeys(job.env_id for job in jobs)), sorted({job.seed for job in jobs})
    keys = [Job(jobs[0].command, env_id, seed).key for env_id in env_ids for seed in seeds]
    values = {
        "array": f"0-{len(jobs) - 1}" + (f"%{workers}" if workers else ""),
        "env_ids": f"({shlex.join(env_ids)})",
        "seeds": f"({' '.join(map(str, seeds))})",
        "run_keys": f"({' '.join(keys)})",
        "len_seeds": len(seeds),
        "command": shlex.join(jobs[0].command),
        "gpus_per_task": gpus,
        "ntasks": tasks,
        "cpus_per_task": math.ceil(cpus / tasks) if cpus and tasks else None,
        "cpus_per_gpu": math.ceil(cpus / (gpus * tasks)) if cpus and gpus and tasks else None,
        "nodes": f"#SBATCH --nodes={nodes}" if nodes else "",
    }
    used = PLACEHOLDER.findall(template)
    for name in used:
        require(name in values, f"the template's {{{{{name}}}}} is not one of {', '.join(values)}")
        require(values[name] is not None, f"the template's {{{{{name}}}}} needs {NEEDS.get(name)}")
    require("command" in used, "--slurm-template-path: the template has no {{command}}")
    if "run_keys" not in used:
        print("The template has no {{run_keys}}: interrupted runs will start again, not resume.", file=sys.stderr)
    return PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def write_script(template: Path, jobs: list[Job], workers: int, *numbers: int | None) -> Path:
    script = Path("slurm", f"{uuid.uuid4()}.slurm")
    try:
        text = fill(template.read_text(), jobs, workers, *numbers)
        Path("slurm/logs").mkdir(parents=True, exist_ok=True)
        script.write_text(text)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--slurm-template-path: {error}") from None
    return script


def submit(script: Path, env: dict[str, str]) -> str:
    try:
        done = subprocess.run(["sbatch", "--parsable", str(script)], env=env, capture_output=True, text=True)
    except OSError:
        raise UserError(f"sbatch is not installed here; submit {script} from a login node") from None
    require(done.returncode == 0, f"sbatch refused {script}: {done.stderr.strip()}")
    return done.stdout.strip().partition(";")[0]
