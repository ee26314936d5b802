"""Filling in a Slurm template for the launcher's jobs, and submitting it."""

import math
import re
import shlex
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils import storage
from cleanrl_utils.benchmark.jobs import Job, make_folder
from cleanrl_utils.errors import UserError, require

PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
NEEDS = {
    "gpus_per_task": "--slurm-gpus-per-task",
    "total_gpus": "--slurm-gpus-per-task",
    "total_cpus": "--slurm-total-cpus",
    "cpus_per_task": "--slurm-total-cpus",
    "cpus_per_gpu": "--slurm-total-cpus and a --slurm-gpus-per-task above 0",
}


@dataclass
class Resources:
    """What each run asks for. None where the user did not say."""

    gpus_per_task: int | None
    total_cpus: int | None
    tasks: int | None
    nodes: int | None


def fill(template: str, jobs: list[Job], workers: int, asked: Resources) -> str:
    """Array task i has env i // len_seeds and seed i % len_seeds. Every word is quoted for bash."""
    gpus, cpus, tasks = asked.gpus_per_task, asked.total_cpus, asked.tasks or 1
    env_ids = list(dict.fromkeys(job.env_id for job in jobs))
    seeds = sorted({job.seed for job in jobs})
    keys = [job.key for job in sorted(jobs, key=lambda job: (env_ids.index(job.env_id), job.seed))]
    values = {
        "array": f"0-{len(jobs) - 1}" + (f"%{workers}" if workers else ""),
        "env_ids": f"({shlex.join(env_ids)})",
        "seeds": f"({' '.join(map(str, seeds))})",
        "run_keys": f"({' '.join(keys)})",
        "len_seeds": len(seeds),
        "command": shlex.join(jobs[0].command),
        "gpus_per_task": gpus,
        "ntasks": tasks,
        "total_gpus": None if gpus is None else gpus * tasks,
        "total_cpus": cpus,
        "cpus_per_task": math.ceil(cpus / tasks) if cpus else None,
        "cpus_per_gpu": math.ceil(cpus / (gpus * tasks)) if cpus and gpus else None,
        "nodes": f"#SBATCH --nodes={asked.nodes}" if asked.nodes else "",
    }
    used = PLACEHOLDER.findall(template)
    for name in used:
        require(name in values, f"the template's {{{{{name}}}}} is not one of {', '.join(values)}")
        require(values[name] is not None, f"the template's {{{{{name}}}}} needs {NEEDS.get(name)}")
    require("command" in used, "--slurm-template-path: the template has no {{command}}")
    if "run_keys" not in used:
        print("The template has no {{run_keys}}: interrupted runs will start again, not resume.", file=sys.stderr)
    if "ntasks" in used and tasks > 1:
        print(
            f"With --slurm-ntasks {tasks}, a plain srun in this template starts {tasks} copies of each run. "
            "Unless the program shares its work among Slurm's tasks, write `srun --ntasks=1`.",
            file=sys.stderr,
        )
    return PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def write_script(template: Path, jobs: list[Job], workers: int, asked: Resources) -> Path:
    script = Path("slurm", f"{uuid.uuid4()}.slurm")
    try:
        text = fill(template.read_text(encoding="utf-8-sig"), jobs, workers, asked)
    except OSError as error:
        raise UserError(f"--slurm-template-path: cannot read {template} ({error.strerror})") from None
    except UnicodeError:
        raise UserError(f"--slurm-template-path: {template} is not UTF-8; save it as that") from None
    make_folder(Path("slurm/logs"), "launch from another folder")
    with storage.replacing(script) as file:
        file.write(text.encode(errors="surrogateescape"))
    return script


def submit(script: Path, env: dict[str, str]) -> str:
    try:
        done = subprocess.run(["sbatch", "--parsable", str(script)], env=env, capture_output=True, text=True)
    except OSError:
        raise UserError(f"sbatch is not installed here; submit {script} from a login node") from None
    require(done.returncode == 0, f"sbatch refused {script}: {done.stderr.strip()}")
    return done.stdout.strip().partition(";")[0]
