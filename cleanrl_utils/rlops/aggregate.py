"""Conclusions across envs: --rliable's estimates, and the regression check."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from cleanrl_utils import hns
from cleanrl_utils.errors import require
from cleanrl_utils.rlops import stats
from cleanrl_utils.rlops.model import Comparison
from cleanrl_utils.rlops.options import Options


@dataclass
class Estimates:
    """Every array is [estimate, low, high] along its first axis. Dicts are by label."""

    aggregates: dict[str, dict[str, np.ndarray]]
    thresholds: np.ndarray
    profiles: dict[str, np.ndarray]
    improvement: dict[tuple[str, str], np.ndarray]  # (a, b) -> P(a > b)
    efficiency: dict[str, np.ndarray]  # the interquartile mean through training
    steps: dict[str, np.ndarray]  # where each point of `efficiency` lies, on average
    seconds: dict[str, np.ndarray]


def estimate(comparison: Comparison, options: Options) -> Estimates:
    labels = comparison.labels
    env_ids = [env_id for env_id in comparison.env_ids if all((x, env_id) in comparison.cells for x in labels)]
    require(env_ids, "--rliable needs an env on which every experiment has runs")
    if skipped := [env_id for env_id in comparison.env_ids if env_id not in env_ids]:
        comparison.notes.append(f"--rliable leaves out {', '.join(skipped)}, which not every experiment has")
    shares = np.arange(1, options.nsubsamples + 1) / options.nsubsamples
    series = [x for key in itertools.product(labels, env_ids) for x in comparison.cells[key].series]
    earliest = max(x.steps[0] / max(x.steps[-1], 1) for x in series)
    shares = shares[shares >= earliest]  # before its first point, a run has no score
    scores, steps, seconds = {}, {}, {}
    for label in labels:
        cells = [comparison.cells[label, env_id].series for env_id in env_ids]
        count = min(map(len, cells))
        if count < max(map(len, cells)):
            comparison.notes.append(f"--rliable uses the {count} oldest runs of {label} per env, as one has no more")
        if count < 3:
            comparison.notes.append(f"--rliable has only {count} runs of {label} per env: its intervals mean little")
        runs = [[cell[i] for cell in cells] for i in range(count)]
        scores[label] = np.array(  # [point, run, env]
            [[[x.score(options.window, share * x.steps[-1]) for x in row] for row in runs] for share in shares]
        )
        every = list(itertools.chain(*runs))
        steps[label] = shares * np.mean([x.steps[-1] for x in every])
        seconds[label] = np.mean([np.interp(shares * x.steps[-1], x.steps, x.seconds) for x in every], axis=0)

    if options.score_normalization_method == "atari":
        for env_id in env_ids:
            require(hns.game_of(env_id), f"{env_id} has no human score; use --rc.score-normalization-method maxmin")
        low, high = np.array([hns.reference()[str(hns.game_of(env_id))] for env_id in env_ids]).T
    else:
        pooled = np.concatenate(list(scores.values()), axis=1)
        low, high = pooled.min((0, 1)), pooled.max((0, 1))
    scores = {label: (x - low) / np.where(high == low, 1, high - low) for label, x in scores.items()}

    final = {label: x[-1] for label, x in scores.items()}
    top = options.normalized_score_threshold or min(8.0, max(1.0, *(x.max() for x in final.values())))
    thresholds = np.linspace(0, top, 101)
    profile = functools.partial(stats.performance_profile, thresholds=thresholds)
    reps = options.interval_estimates_num_bootstrap_reps
    profile_reps = options.performance_profile_num_bootstrap_reps
    curve_reps = options.sample_efficiency_num_bootstrap_reps
    return Estimates(
        aggregates={
            label: {name: stats.bootstrap(f, [x], reps) for name, f in stats.AGGREGATES.items()}
            for label, x in final.items()
        },
        thresholds=thresholds,
        profiles={label: stats.bootstrap(profile, [x], profile_reps) for label, x in final.items()},
        improvement={
            (b, a): stats.bootstrap(stats.probability_of_improvement, [final[b], final[a]], reps)
            for a, b in itertools.combinations(labels, 2)
        },
        efficiency={
            label: np.stack([stats.bootstrap(stats.interquartile_mean, [x], curve_reps) for x in xs], -1)
            for label, xs in scores.items()
        },
        steps=steps,
        seconds=seconds,
    )


def regressions(comparison: Comparison, window: int | None, significance: float) -> list[str]:
    """Where a later experiment is significantly worse than the first: on one env, or on all taken together.

    Each test is held to `significance` divided by the number of tests (Bonferroni).
    """
    labels = comparison.labels
    require(len(labels) > 1, "--check-regression needs two filters: the baseline, then the candidate")
    for label, env_id in itertools.product(labels, comparison.env_ids):
        cell = comparison.cells.get((label, env_id))
        require(cell and len(cell.runs) > 1, f"--check-regression needs two seeds or more of {label} on {env_id}")
    tests = {}
    for label in labels[1:]:
        p_values = []
        for env_id in comparison.env_ids:
            candidate, baseline = (comparison.scores(x, env_id, window) for x in (label, labels[0]))
            p_values.append(stats.p_worse(candidate, baseline))
            tests[f"{label} on {env_id}: {candidate.mean():.2f} against {baseline.mean():.2f}"] = p_values[-1]
        if len(p_values) > 1:
            tests[f"{label} over all envs"] = stats.combine(p_values)
    return [f"{what} (p = {p:.2g})" for what, p in tests.items() if p < significance / len(tests)]
