"""The docs' tables of whole suites. A task has one seed there, so the intervals are over tasks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cleanrl_utils.rlops import stats
from docs.drawing.score_tables import PPO, RPO, Results, Table, each, read_rows, short

OURS = ("ppo_fast", "rpo_fast")
ON_MJX = ("ppo_playground_jax_fast", "sac_playground_fast", "fasttd3_playground")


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


def costs(result: dict[str, Any]) -> list[str]:
    return [f"{result['steps'] / 1e6:.1f}M", f"{result['seconds'] / 60:.0f}"]


def dm_control(results: Results) -> Table:
    table = [["Task", "Steps", "Minutes", "PPO", "RPO", "Published PPO, 8M", "Published RPO, 8M"]]
    for env_id, scores in dm_control_scores(results).items():
        cost = costs(results.runs("rpo_fast", env_id)[0].result)
        table.append([short(env_id), *cost, *(each([x]) for x in scores)])
    return table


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
    for name in ON_MJX:
        for task in set(results.tasks(name)) - {"Go1JoystickFlatTerrain"}:  # which has a table of its own
            result = results.runs(name, task)[0].result
            attempts.append({"task": task, "script": name.removesuffix("_fast"), "steps": result["steps"]})
            attempts[-1] |= {"minutes": result["seconds"] / 60, "evaluation": result["eval_return"]}
    return attempts


def playground_best(results: Results) -> Table:
    best = {row["task"]: row for row in sorted(playground_attempts(results), key=lambda row: row["evaluation"])}
    table = [["Task", "Script", "Transitions", "Minutes", "Evaluation", "Action of zero", "SLM-Lab's training"]]
    close = 0
    for task, row in sorted(best.items()):
        (theirs,) = results.published("slm_lab_ppo", task, steps="")
        is_close = row["evaluation"] >= theirs - 0.1 * abs(theirs)
        close += is_close
        score = f"**{each([row['evaluation']])}**" if is_close else each([row["evaluation"]])
        cost = f"{row['steps'] / 1e6:.1f}M", f"{row['minutes']:.0f}"
        zero = each([row["zero"]]) if "zero" in row else ""
        table.append([task, f"`{row['script']}.py`", *cost, score, zero, each([theirs])])
    return [*table, ["Within 10% of SLM-Lab's, or above", "", "", "", f"{close} of {len(best)}", "", ""]]


def tables(results: Results) -> dict[str, Table]:
    makers = dm_control, dm_control_summary, playground_best
    return {maker.__name__: maker(results) for maker in makers}
