"""The docs' table of Playground's tasks, from benchmark/playground_tasks.csv and the script's presets."""

import csv
from pathlib import Path

from cleanrl import ppo_playground_jax as ppo

ROOT = Path(__file__).parents[2]


def task_table() -> str:
    titles = ["Task", "Actor, critic, actions", "Time limit", "Randomiser", "Brax preset", "SLM-Lab preset"]
    lines = [titles, ["---"] * len(titles)]
    with (ROOT / "benchmark/playground_tasks.csv").open() as file:
        for row in csv.DictReader(file):
            flags = vars(args := ppo.Args(env_id=row["env_id"])).copy()
            for values in ppo.presets(args).values():
                flags |= values
            sizes = ", ".join(row[name] for name in ("observations", "privileged", "actions"))
            brax = f"{flags['total_timesteps'] // 10**6}M, {flags['num_envs']} envs, γ {flags['discounting']}"
            slm_lab = f"`{row['slm_lab_preset']}`"
            lines.append([row["env_id"], sizes, row["time_limit"], row["randomiser"], brax, slm_lab])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
