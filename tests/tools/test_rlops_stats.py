"""rlops's statistics, against values worked out by hand and the rliable package."""

import numpy as np
from helpers import python
from pytest import approx
from rliable import library, metrics

from cleanrl_utils.rlops import stats

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.gamma(2, 0.4, (6, 7)), RNG.gamma(2, 0.3, (5, 7))  # [run, task]
THEIRS = {
    "Median": metrics.aggregate_median,
    "IQM": metrics.aggregate_iqm,
    "Mean": metrics.aggregate_mean,
    "Optimality gap": metrics.aggregate_optimality_gap,
}


def test_smoothing_is_centred_and_shorter_at_the_edges():
    assert stats.smooth(np.array([0.0, 3, 6, 0, 9]), 3).tolist() == [1.5, 3, 3, 5, 4.5]


def test_a_curve_ignores_logging_density_and_ends_with_its_run():
    dense, sparse = np.linspace(0, 10, 1001), np.array([0.0, 5])
    grid, mean, std = stats.mean_curve([(dense, dense), (sparse, sparse + 2)], 1)
    both = grid <= 5
    assert mean[both] == approx(grid[both] + 1) and std[both] == approx(1)
    assert mean[~both] == approx(grid[~both]) and not std[~both].any()


def test_aggregates_by_hand():
    scores = np.array([[0.0, 0.2, 0.4, 3.0], [0.2, 0.4, 1.2, 5.0]])
    values = {name: statistic(scores) for name, statistic in stats.AGGREGATES.items()}
    assert values == approx({"Median": 0.55, "IQM": 0.55, "Mean": 1.3, "Optimality gap": 3.8 / 8})
    assert stats.probability_of_improvement(np.array([[1.0], [2.0]]), np.array([[1.0], [0.0]])) == 3.5 / 4


def test_aggregates_and_intervals_agree_with_rliable():
    np.random.seed(0)
    points, intervals = library.get_interval_estimates(
        {"x": FIRST}, lambda scores: np.array([f(scores) for f in THEIRS.values()]), reps=4000
    )
    ours = np.array([stats.bootstrap(stats.AGGREGATES[name], [FIRST], 20_000) for name in THEIRS]).T
    assert ours[0] == approx(points["x"], abs=1e-12)
    assert ours[1:] == approx(intervals["x"], abs=0.02)


def test_profile_and_improvement_agree_with_rliable():
    thresholds = np.linspace(0, 2, 9)
    profile = library.score_distributions(FIRST, thresholds)
    assert stats.performance_profile(FIRST, thresholds) == approx(profile)
    tied = FIRST.round(1), SECOND.round(1)
    assert stats.probability_of_improvement(*tied) == approx(metrics.probability_of_improvement(*tied))


def test_the_bootstrap_is_stratified():
    constant_within_tasks = np.tile(np.arange(7.0), (5, 1))
    assert stats.bootstrap(stats.AGGREGATES["Mean"], [constant_within_tasks], 600).tolist() == [3, 3, 3]


def test_welch_and_stouffer_by_hand():
    # Two seeds each: t = -1 / sqrt(2) on 2 degrees of freedom, where p = 1/2 + t / (2 sqrt(2 + t²)).
    assert stats.p_worse(np.array([0.0, 2]), np.array([1.0, 3])) == approx(0.5 - 0.5 / np.sqrt(5))
    # A constant baseline: t = -1 on one degree of freedom, which is Cauchy's distribution.
    assert stats.p_worse(np.array([0.0, 2]), np.array([2.0, 2, 2])) == approx(0.25)
    assert [stats.p_worse(np.full(2, x), np.ones(2)) for x in (0.0, 1.0, 2.0)] == [0, 0.5, 1]
    assert stats.combine([0.158655] * 4) == approx(0.02275, abs=1e-5)  # four times z = -1 is z = -2


def test_starting_rlops_does_not_import_scipy():
    done = python("-c", "import sys, cleanrl_utils.rlops.__main__; print('scipy' in sys.modules)")
    assert done.stdout == "False\n"
