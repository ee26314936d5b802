"""The docs' tables of scores, from recorded runs and published figures. A table's first row is its titles."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.results.bands import BANDS, limits
from cleanrl.fasttd3_multitask import MT10
from cleanrl_utils.errors import require
from cleanrl_utils.rlops import local, stats
from cleanrl_utils.rlops.model import DEFAULT_METRIC, LoggedRun

Table = list[list[str]]
PPO, RPO, WALKER = "ppo_continuous_action", "rpo_continuous_action", "dm_control/walker-run-v0"
EVALUATION = "eval/episodic_return"
RACERS = {"flashsac": "FlashSAC", "fasttd3": "FastTD3", "rpo": "RPO", "sbx_sac": "SBX's SAC"}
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


def spread(values: np.ndarray) -> str:
    return each([values.mean(), values.std()], " ± ")


def short(env_id: str) -> str:
    return env_id.removeprefix("dm_control/").removesuffix("-v0")


def seconds_to(score: float, run: LoggedRun, window: int, metric: str = DEFAULT_METRIC) -> float:
    """When the mean of the last `window` points first reached `score`. NaN if it never did."""
    series = run.load(metric, "global_step")
    points = zip(series.steps, series.seconds, strict=True)
    return next((seconds for step, seconds in points if series.score(window, step) >= score), np.nan)


def flashsac(results: Results) -> Table:
    table = [["Task", "Transitions", "Evaluation, by seed", "Minutes, by seed"]]
    for env_id in results.tasks("flashsac_fast"):
        steps, scores, seconds = (
            results.final("flashsac_fast", env_id, x) for x in ("steps", "eval_return", "seconds")
        )
        table.append([short(env_id), f"{steps.max():,}", each(scores), each(seconds / 60)])
    return table


def race(results: Results) -> Table:
    table = [["Agent", "Transitions", "Minutes", "Minutes to 500", "Evaluation"]]
    for name, title in RACERS.items():
        (run,) = results.runs(f"race_{name}", WALKER)
        minutes = each([run.result["seconds"] / 60]), each([seconds_to(500, run, 10) / 60])
        cells = [title, f"{run.result['steps']:,}", *minutes, each([run.result["eval_return"]])]
        table.append([cell.replace("nan", "not reached") for cell in cells])
    return table


def ppo(results: Results) -> Table:
    table = [["Task", "Mean ± std", "Seeds 1, 2, 3", "CleanRL's published score"]]
    for env_id in ("HalfCheetah-v4", "dm_control/cheetah-run-v0"):
        scores = results.trained(PPO, env_id)
        table.append(
            [short(env_id), spread(scores), each(scores), each(results.published(PPO, env_id, "1000000"), " ± ")]
        )
    return table


def rpo_published(results: Results) -> Table:
    table = [["Task", "PPO", "RPO, α 0.5", "RPO, α 0.01"]]
    for env_id in (WALKER, "Pendulum-v1", "dm_control/reacher-easy-v0", "dm_control/reacher-hard-v0", "Hopper-v4"):
        figures = [results.published(x, env_id, alpha=alpha) for x, alpha in ((PPO, ""), (RPO, "0.5"), (RPO, "0.01"))]
        table.append([short(env_id), *(each(figure[:1]) for figure in figures)])
    return table


def rpo_walker(results: Results) -> Table:
    table = [["Seed", "Score at 3M steps", "Evaluation", "Minutes", "Minutes to 384"]]
    keys = ("train_return", "eval_return", "seconds")
    rows = np.array([[*map(x.result.get, keys), seconds_to(384, x, 100)] for x in results.runs(RPO, WALKER)])
    rows[:, 2:] /= 60
    table += [[str(seed), *(each([x]) for x in row)] for seed, row in enumerate(rows, 1)]
    return [*table, ["Mean ± std", *map(spread, rows.T)]]


def rpo_against_ppo(results: Results) -> Table:
    table = [["Task", "PPO, 2M", "RPO, 2M", "Published PPO, 1M", "Published PPO, 8M", "Published RPO, 8M"]]
    ours = [np.transpose([results.trained(name, env_id) for env_id in SIX_IDS]) for name in ("ppo_fast", "rpo_fast")]
    keys = ((PPO, "1000000", ""), (PPO, "8000000", ""), (RPO, "8000000", "0.5"))
    theirs = [np.array([results.published(script, env_id, *rest) for env_id in SIX_IDS]) for script, *rest in keys]
    for i, task in enumerate(SIX):
        table.append([task, *(spread(x[:, i]) for x in ours), *(each(x[i], " ± ") for x in theirs)])
    means = [x.mean(0) for x in ours] + [x[:, 0] for x in theirs]
    table.append(
        ["Interquartile mean of the tasks' means", *(f"{stats.interquartile_mean(x[None]):.0f}" for x in means)]
    )
    intervals = [stats.bootstrap(stats.interquartile_mean, [x], 10_000) for x in ours]
    cells = [f"**{value:.0f}** ({low:.0f}–{high:.0f})" for value, low, high in intervals]
    return [*table, ["Interquartile mean of all runs (95% interval)", *cells, "", "", ""]]


def rpo_against_ppo_evaluations(results: Results) -> Table:
    table = [["Task", "PPO's evaluation", "RPO's evaluation", "Minutes a run"]]
    for env_id in SIX_IDS:
        scores, seconds = (
            [results.final(x, env_id, key) for x in ("ppo_fast", "rpo_fast")] for key in ("eval_return", "seconds")
        )
        table.append([short(env_id), *map(each, scores), f"{np.mean(seconds) / 60:.0f}"])
    return table


def ddpg(results: Results) -> Table:
    table = [["Task", "Script", "Steps", "Training", "CleanRL's training at 1M, three seeds", "Final evaluation"]]
    for title, name, original in (("torch", "ddpg_continuous_action", ""), ("JAX", "ddpg_jax", "_jax")):
        for env_id in results.tasks(name):
            steps = f"{results.final(name, env_id, 'steps')[0] / 1e6:.1f}M"
            trained, evaluated = (each(results.final(name, env_id, x)) for x in ("train_return", "eval_return"))
            published = results.published(f"ddpg_continuous_action{original}", env_id, "1000000")
            table.append([env_id, title, steps, trained, each(published, " ± "), evaluated])
    return table


def ddpg_fast(results: Results) -> Table:
    table = [["Script", "Published settings (s)", "`--preset fast` (s)", "Its final evaluation"]]
    for title, *names in (("torch", "ddpg_continuous_action", "ddpg_fast"), ("JAX", "ddpg_jax", "ddpg_jax_fast")):
        times = [each([seconds_to(5000, run, 10) for run in results.runs(name, "HalfCheetah-v4")]) for name in names]
        scores = each(results.final(names[1], "HalfCheetah-v4", "eval_return"))
        table.append([title, *(cell.replace("nan", "not reached") for cell in times), scores])
    return table


def against_sb3(results: Results) -> Table:
    table = [["Algorithm", "Ours (seeds 1, 2, 3)", "Stable-Baselines3", "p that ours is worse"]]
    for name in ("sac", "td3"):
        pair = f"{name}_small", f"sb3_{name}_small"
        ours, theirs = (results.final(x, "HalfCheetah-v4", "eval_return") for x in pair)
        scores = [f"{spread(x)} ({each(x)})" for x in (ours, theirs)]
        table.append([name.upper(), *scores, f"{stats.p_worse(ours, theirs):.2f}"])
    return table


def fasttd3(results: Results) -> Table:
    table = [["Task", "Agent", "Seeds 1, 2, 3", "Minutes a run"]]
    plain = [("fasttd3_playground", task) for task in ("CartpoleBalance", "CheetahRun", "Go1JoystickFlatTerrain")]
    for name, env_id in [("fasttd3_simbav2", "CartpoleBalance"), *plain]:
        scores, seconds = (results.final(name, env_id, key) for key in ("eval_return", "seconds"))
        table.append([env_id, "SimbaV2" if "simba" in name else "plain", each(scores), f"{seconds.mean() / 60:.0f}"])
    return table


def fasttd3_walker(results: Results) -> Table:
    table = [["Seed", "Evaluation", "Minutes", "Minutes to an evaluation of 500"]]
    for run in results.runs("fasttd3_continuous_action", WALKER):
        minutes = run.result["seconds"] / 60, seconds_to(500, run, 1, EVALUATION) / 60
        table.append([str(run.config["seed"]), *(each([x]) for x in (run.result["eval_return"], *minutes))])
    return table


def humanoid(results: Results) -> Table:
    series = results.runs("fasttd3_continuous_action", "h1hand-stand-v0")[0].load(EVALUATION, "global_step")
    return [
        ["Transitions", *(f"{x / 1000:.0f}k" for x in series.steps)],
        ["Evaluation", *(each([x]) for x in series.values)],
    ]


def mt10(results: Results) -> Table:
    run = results.runs("fasttd3_multitask", "MTBench-meta-world-v2-mt10")[0]
    tags = {task: f"eval/success_rate/{task}" for task in MT10.split()} | {"**Mean**": "eval/success_rate"}
    series = {title: run.load(tag, "global_step") for title, tag in tags.items()}
    mean = series["**Mean**"]
    shown = [0, (len(mean.steps) - 1) // 2, -1]
    titles = [f"{mean.seconds[i] / 60:.0f} minutes, {mean.steps[i] / 1e6:.2f}M transitions" for i in shown]
    return [["Task", *titles], *([title, *(f"{x.values[i]:.0%}" for i in shown)] for title, x in series.items())]


def playground(results: Results) -> Table:
    tasks = ["CartpoleBalance", "CartpoleSwingup", "CheetahRun"]
    table = [["Script", *tasks]]
    for script, count in (("ppo_playground_jax", 3), ("ppo_playground", 3), ("sac_playground", 2)):
        cells = [each(results.final(f"{script}_fast", task, "eval_return")) for task in tasks[:count]]
        table.append([f"`{script}.py`", *cells, *[""] * (len(tasks) - count)])
    published = [each(results.published("slm_lab_ppo", task, steps="")) for task in tasks]
    return [*table, ["SLM-Lab's PPO: training return after 65M to 100M steps", *published]]


def tuned(results: Results) -> Table:
    table = [["Settings", "Training score, seeds 1, 2, 3", "Evaluation"]]
    for name, title in (("fresh-4", "The winner"), ("fresh-0", "`--preset fast`")):
        env_id = "dm_control/hopper-stand-v0"
        table.append([title, each(results.trained(name, env_id)), each(results.final(name, env_id, "eval_return"))])
    return table


def gait(scores: dict[str, Any], prefix: str = "eval_") -> list[str]:
    keys = "eval_return", f"{prefix}tracking_share", f"{prefix}fall_rate"
    return [format(float(scores[key]), form) for key, form in zip(keys, (".1f", ".2f", ".0%"), strict=True)]


def locomotion(results: Results) -> Table:
    table = [["Seed", "Return", "Tracking", "Falls", "Minutes", "First evaluation of 25 or more"]]
    for run in results.runs("ppo_locomotion", "Go1JoystickFlatTerrain"):
        series = run.load(EVALUATION, "global_step")
        passed = series.values >= 25
        times = zip(series.steps[passed], series.seconds[passed], strict=True)
        first = next((f"{step / 1e6:.1f}M transitions, {seconds / 60:.0f} minutes" for step, seconds in times), "none")
        table.append([str(run.config["seed"]), *gait(run.result), f"{run.result['seconds'] / 60:.0f}", first])
    return table


def robots(results: Results) -> Table:
    table = [["Task", "Transitions", "Minutes", "Return, tracking, falls", "Standing still", "SLM-Lab's PPO"]]
    standing = {row["task"]: row for row in read_rows(results.folder / "standing.csv")}
    for task in results.tasks("ppo_locomotion"):
        result = results.runs("ppo_locomotion", task)[0].result
        still = gait(standing[task], prefix="")
        cost = f"{result['steps'] / 1e6:.0f}M", f"{result['seconds'] / 60:.0f}"
        table.append([task, *cost, ", ".join(gait(result)), ", ".join(still)])
        table[-1].append(f"{results.published('slm_lab_ppo', task, steps='')[0]:.1f}")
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


def discrete_published(results: Results) -> Table:
    table = [["Script", "CartPole-v1", "CleanRL's", "Acrobot-v1", "CleanRL's"]]
    for script in ("ppo", "dqn", "pqn"):
        table.append([f"`{script}.py`"])
        for env_id in ("CartPole-v1", "Acrobot-v1"):
            published = results.published(script, env_id, "500000")
            table[-1] += [spread(results.trained(script, env_id)), each(published, " ± ")]
    return table


def discrete_fast(results: Results) -> Table:
    table = [["Task", "Script", "Seeds 1, 2, 3"]]
    scripts = {"ppo_discrete_fast": "ppo", "ppo_lstm_fast": "ppo_lstm", "dqn_fast": "dqn", "pqn_fast": "pqn"}
    found = {(run.config["env_id"], run.config["exp_name"]) for run in results.all_runs}
    for env_id, name in sorted(pair for pair in found if pair[1] in scripts):
        scores = results.final(name, env_id, "eval_return")
        table.append([env_id.split(":")[-1], f"`{scripts[name]}.py`", each(scores)])
    return table


def atari(results: Results) -> Table:
    table = [["Game", "Script", "Steps", "Last 20 training games", "Evaluation"]]
    torch = "Pong-v5", "ppo_atari_fast", "`ppo_atari_envpool.py --preset fast`"
    jax = "Breakout-v5", "ppo_atari_envpool_xla_jax", "`ppo_atari_envpool_xla_jax.py`"
    for game, name, title in (torch, jax):
        run = results.runs(name, game)[0]
        games = run.load(DEFAULT_METRIC, "global_step")
        figures = games.score(20, games.steps[-1]), run.result["eval_return"]
        table.append([game, title, f"{run.config['total_timesteps']:,}", *(each([x]) for x in figures)])
    return table


def bands(results: Results) -> Table:
    table = [["Script", "Task", "Recorded scores", "Band"]]
    for script, band in BANDS.items():
        scores = results.final(band.experiment, band.env_id, band.score)
        table.append([f"`{script}.py`", band.env_id.split(":")[-1], each(scores), each([*limits(scores)], " to ")])
    return table


def presets(results: Results) -> Table:
    rows = read_rows(results.folder / "presets.csv")
    table = {"Script": ["Script", *dict.fromkeys(row["task"] for row in rows)]}
    for row in rows:
        fast, defaults = (f"{float(row[name]):,.1f}" for name in ("fast", "defaults"))
        table.setdefault(row["script"], [f"`{row['script']}.py`"]).append(f"**{fast}** / {defaults}")
    return list(table.values())


def tables(results: Results) -> dict[str, Table]:
    makers = [ppo, rpo_published, rpo_walker, rpo_against_ppo, rpo_against_ppo_evaluations, ddpg, ddpg_fast]
    makers += [fasttd3, fasttd3_walker, humanoid, mt10, playground, discrete_published, discrete_fast, atari]
    makers += [against_sb3, flashsac, race, tuned, locomotion, robots, own_robot, bands, presets]
    return {maker.__name__: maker(results) for maker in makers}
