"""The docs' tables of whole suites. A task has one seed there, so the intervals are over tasks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.rlops import stats
from docs.drawing.score_tables import PPO, RPO, Results, Table, each, millions, read_rows

OURS = ("ppo_fast", "rpo_fast")
RECORDED = ("ppo_playground_jax_fast", "sac_playground_fast", "fasttd3_playground", "ppo_locomotion")


def dm_control_scores(results: Results) -> dict[str, list[float]]:
    """For each task that both scripts have run: seed 1's training score of PPO and RPO, then the published ones."""
    shared = set(results.tasks("ppo_fast")) & set(results.tasks("rpo_fast"))
    scores = {}
    for env_id in sorted(shared):
        ours = [results.trained(name, env_id)[0] for name in OURS]
        theirs = results.published(PPO, env_id)[0], results.published(RPO, env_id, alpha="0.5")[0]
        scores[env_id] = [*ours, *theirs]
    return scores


def over_tasks(statistic: Callable[..., np.ndarray], values: np.ndarray, form: str) -> str:
    """A statistic of one value a task, and its 95% interval from resampling the tasks."""
    estimate, low, high = stats.bootstrap(statistic, [values[:, None]], 10_000)
    return f"{estimate:{form}} ({low:{form}}–{high:{form}})"


def chance_ahead(first: np.ndarray, second: np.ndarray) -> str:
    """The probability of improvement. Each task keeps its pair of scores."""
    pairs = zip(first.reshape(-1, 1, 1), second.reshape(-1, 1, 1), strict=True)
    wins = np.array([stats.probability_of_improvement(*pair) for pair in pairs])
    return over_tasks(stats.AGGREGATES["Mean"], wins, ".2f")


def dm_control_summary(results: Results) -> Table:
    ppo, rpo, their_ppo, their_rpo = columns = np.transpose(list(dm_control_scores(results).values()))
    return [
        [f"Over {len(ppo)} tasks", "PPO", "RPO", "Published PPO, 8M", "Published RPO, 8M"],
        ["Interquartile mean", *(over_tasks(stats.interquartile_mean, x, ".0f") for x in columns)],
        ["Chance of beating the published score", chance_ahead(ppo, their_ppo), chance_ahead(rpo, their_rpo), "", ""],
        ["Chance of beating the PPO beside it", "", chance_ahead(rpo, ppo), "", chance_ahead(their_rpo, their_ppo)],
    ]


def playground_attempts(results: Results) -> list[dict[str, Any]]:
    """Seed 1 of every script on every task, as rows of playground_scores.csv."""
    rows = [row for row in read_rows(results.folder / "playground_scores.csv") if row["seed"] == "1"]
    numbers = "steps", "minutes", "evaluation", "zero"
    attempts: list[dict[str, Any]] = [row | {name: float(row[name]) for name in numbers} for row in rows]
    for name in RECORDED:
        for task in results.tasks(name):
            result = results.runs(name, task)[0].result
            attempts.append({"task": task, "script": name.removesuffix("_fast"), "steps": result["steps"]})
            attempts[-1] |= {"minutes": result["seconds"] / 60, "evaluation": result["eval_return"]}
    return attempts


def playground_best(results: Results, tasks: list[str]) -> Table:
    attempts = [row for row in playground_attempts(results) if row["task"] in tasks]
    best = {row["task"]: row for row in sorted(attempts, key=lambda row: row["evaluation"])}
    zeros = {row["task"]: float(row["eval_return"]) for row in read_rows(results.folder / "standing.csv")}
    zeros |= {row["task"]: row["zero"] for row in attempts if "zero" in row}
    table = [["Task", "Script", "Steps", "Minutes", "Evaluation", "Zero", "SLM-Lab"]]
    close = 0
    for task, row in sorted(best.items()):
        (theirs,) = results.published("slm_lab_ppo", task, steps="")
        is_close = row["evaluation"] >= theirs - 0.1 * abs(theirs) and row["evaluation"] > zeros.get(task, -np.inf)
        close += is_close
        score = f"**{each([row['evaluation']])}**" if is_close else each([row["evaluation"]])
        cost = millions(row["steps"]), f"{row['minutes']:.0f}"
        zero = each([zeros[task]]) if task in zeros else ""
        table.append([task, f"`{row['script']}`", *cost, score, zero, each([theirs])])
    return [*table, ["In bold", "", "", "", f"{close} of {len(best)}", "", ""]]


def tables(results: Results) -> dict[str, Table]:
    tasks = [row["env_id"] for row in read_rows(Path(__file__).parents[2] / "benchmark/playground_tasks.csv")]
    return {
        "dm_control_summary": dm_control_summary(results),
        "playground_dm_control": playground_best(results, tasks[:25]),
        "playground_robots": playground_best(results, tasks[25:]),
    }
