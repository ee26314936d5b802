"""The docs' tables of scores, from recorded runs and published figures. A table's first row is its titles."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.rlops import local
from cleanrl_utils.rlops.model import DEFAULT_METRIC, LoggedRun

Table = list[list[str]]
PPO, RPO, WALKER = "ppo_continuous_action", "rpo_continuous_action", "dm_control/walker-run-v0"
SIX = ("cartpole-swingup", "pendulum-swingup", "finger-spin", "cheetah-run", "hopper-stand", "walker-walk")
SIX_IDS = [f"dm_control/{task}-v0" for task in SIX]


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        notes: list[str] = []
        self.all_runs = sorted(local.find_runs([folder], notes), key=lambda run: (run.config["seed"], run.created))
        require(not notes, "\n".join(notes))
        self.figures = read_rows(folder / "published.csv")

    def runs(self, name: str, env_id: str) -> list[LoggedRun]:
        """The newest run of each seed, as in rlops."""
        found = [run for run in self.all_runs if (run.config["exp_name"], run.config["env_id"]) == (name, env_id)]
        require(found, f"benchmark/results/ has no runs of {name} on {env_id}")
        return list({run.config["seed"]: run for run in found}.values())

    def tasks(self, name: str) -> list[str]:
        return sorted({run.config["env_id"] for run in self.all_runs if run.config["exp_name"] == name})

    def trained(self, name: str, env_id: str) -> np.ndarray:
        """The training score of each seed, as rlops and the tuner give it."""
        return np.array([run.load(DEFAULT_METRIC, "global_step").score() for run in self.runs(name, env_id)])

    def final(self, name: str, env_id: str, key: str) -> np.ndarray:
        """A value of result.json, for each seed."""
        return np.array([run.result[key] for run in self.runs(name, env_id)])

    def published(self, script: str, env_id: str, steps: str = "8000000", alpha: str = "") -> list[float]:
        """The mean and, if it is known, the standard deviation. Empty if there is no such figure."""
        key = [script, env_id, steps, alpha]
        rows = [row for row in self.figures if [row[x] for x in ("script", "env_id", "steps", "rpo_alpha")] == key]
        return [float(row[x]) for row in rows for x in ("mean", "std") if row[x]]


def each(values: np.ndarray | list[float], separator: str = ", ") -> str:
    """Whole numbers, unless all are small."""
    largest = max(map(abs, values), default=0)
    decimals = 0 if largest == 0 else 2 if largest < 2 else 1 if largest < 20 else 0
    return separator.join(f"{x:.{decimals}f}".replace("-", "−") for x in values)


def short(env_id: str) -> str:
    return env_id.removeprefix("dm_control/").removesuffix("-v0")


class Row(NamedTuple):
    """The recorded runs of one experiment on one task."""

    script: str  # with any flags that matter
    experiment: str
    env_id: str
    published: tuple[str, ...] = ()  # its key in published.csv: the script, the steps and RPO's alpha


def fast(script: str, experiment: str, *env_ids: str) -> list[Row]:
    return [Row(f"`{script}.py`, fast", experiment, env_id) for env_id in env_ids]


def as_published(script: str, steps: str, *env_ids: str, original: str = "") -> list[Row]:
    return [Row(f"`{script}.py`", script, env_id, (original or script, steps)) for env_id in env_ids]


def dm_control(*tasks: str) -> list[str]:
    return [f"dm_control/{task}-v0" for task in tasks]


CHEETAH = "HalfCheetah-v4"
SPARSE = "dm_control/cartpole-swingup_sparse-v0"
FLASHSAC_TASKS = dm_control("walker-run", "hopper-stand", "quadruped-walk", "humanoid-walk")
NO_VELOCITIES = "small_tasks:CartPoleNoVel-v1"
FAMILIES = {
    "ppo": [
        *as_published(PPO, "1000000", CHEETAH, *dm_control("cheetah-run")),
        Row(f"`{RPO}.py`, fast", RPO, WALKER, (RPO, "8000000", "0.5")),
        *(Row(f"`{RPO}.py`, fast", "rpo_fast", env_id, (RPO, "8000000", "0.5")) for env_id in SIX_IDS),
        Row(f"`{RPO}.py`, fast", "rpo_fast", SPARSE, (RPO, "8000000", "0.5")),
        Row(f"`{RPO}.py`, fast", "rpo_fast_whole", SPARSE, (RPO, "8000000", "0.5")),
    ],
    "off_policy": [
        *as_published("ddpg_continuous_action", "1000000", CHEETAH),
        *as_published(
            "ddpg_jax", "1000000", CHEETAH, "Hopper-v4", "Walker2d-v4", original="ddpg_continuous_action_jax"
        ),
        *fast("ddpg_continuous_action", "ddpg_fast", CHEETAH),
        *fast("ddpg_jax", "ddpg_jax_fast", CHEETAH),
        *fast("td3_continuous_action", "td3_fast", CHEETAH),
        *fast("sac_continuous_action", "sac_fast", CHEETAH),
        Row("`td3_continuous_action.py`, small", "td3_small", CHEETAH),
        Row("Stable-Baselines3's TD3, small", "sb3_td3_small", CHEETAH),
        Row("`sac_continuous_action.py`, small", "sac_small", CHEETAH),
        Row("Stable-Baselines3's SAC, small", "sb3_sac_small", CHEETAH),
    ],
    "distributional": [
        *fast("flashsac_continuous_action", "flashsac_fast", *FLASHSAC_TASKS, CHEETAH),
        *fast("fasttd3_continuous_action", "fasttd3_continuous_action", WALKER, "h1hand-stand-v0"),
        *fast("fasttd3_multitask", "fasttd3_multitask", "MTBench-meta-world-v2-mt10"),
    ],
    "discrete": [
        *as_published("ppo", "500000", "CartPole-v1", "Acrobot-v1"),
        *as_published("dqn", "500000", "CartPole-v1", "Acrobot-v1"),
        *as_published("pqn", "500000", "CartPole-v1", "Acrobot-v1"),
        *fast("ppo", "ppo_discrete_fast", "LunarLander-v3", "Taxi-v4", NO_VELOCITIES),
        *fast("ppo_lstm", "ppo_lstm_fast", NO_VELOCITIES, "popgym:popgym-RepeatPreviousEasy-v0"),
        *fast("ppo_atari_envpool", "ppo_atari_fast", "Pong-v5"),
        Row(
            "`ppo_atari_envpool_xla_jax.py --no-anneal-lr --eval-sampling`", "ppo_atari_envpool_xla_jax", "Breakout-v5"
        ),
    ],
}


def millions(steps: float) -> str:
    return f"{steps / 1e6:.2g}M"


def family(results: Results, rows: list[Row]) -> Table:
    """It has training scores only where there are published ones to set them beside."""
    compared = any(row.published for row in rows)
    table = [["Script", "Task", "Steps", "Minutes", "Evaluation", *["Training", "CleanRL's"] * compared]]
    for script, experiment, env_id, published in rows:
        steps, seconds, scores = (results.final(experiment, env_id, key) for key in ("steps", "seconds", "eval_return"))
        task = short(env_id).rpartition(":")[2]
        cells = [script, task, millions(steps.max()), f"{seconds.mean() / 60:.1f}"]
        table.append([*cells, each(scores)])
        if published:
            theirs = results.published(published[0], env_id, *published[1:])
            table[-1] += [each([results.trained(experiment, env_id).mean()]), each(theirs[:1])]
        elif compared:
            table[-1] += ["", ""]
    return table


def own_robot(results: Results) -> Table:
    table = [["Robot", "Seed", "Transitions", "Minutes", "Tracking, falls, speeds", "The same in plain MuJoCo"]]
    for row in read_rows(results.folder / "own_robot.csv"):
        moves = [key.removeprefix("told_") for key in row if key.startswith("told_")]
        table.append([row["robot"], row["seed"], f"{int(row['steps']) / 1e6:.1f}M", row["cpu_minutes"]])
        for prefix, tracking, falls in (("", "tracking_share", "fall_rate"), ("plain_", "tracking", "falls")):
            shares = [float(row[prefix + move]) / float(row[f"told_{move}"]) for move in moves]
            scores = f"{float(row[prefix + tracking]):.3f}, {float(row[prefix + falls]):.0%}"
            table[-1].append(f"{scores}, {min(shares):.2f}–{max(shares):.2f}")
    return table


def images(results: Results) -> Table:
    table = [["Task", "Steps", "Score", "CPU seconds"]]
    for path in sorted(results.folder.glob("images_*.csv")):
        for row in read_rows(path):
            task = path.stem.removeprefix("images_") + ", by Stable-Baselines3" * (row["contender"] == "sb3")
            table.append([task, millions(float(row["steps"])), row["scores"], row["cpu_seconds"]])
    return table


def tables(results: Results) -> dict[str, Table]:
    made = {name: family(results, rows) for name, rows in FAMILIES.items()}
    return made | {"own_robot": own_robot(results), "images": images(results)}
