"""rlops's statistics beside the rliable package's, which is not installed on Python 3.14."""

import numpy as np
import pytest
from pytest import approx

from cleanrl_utils.rlops import stats

library = pytest.importorskip("rliable.library")
metrics = pytest.importorskip("rliable.metrics")

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.gamma(2, 0.4, (6, 7)), RNG.gamma(2, 0.3, (5, 7))  # [run, task]
THEIRS = {
    "Median": metrics.aggregate_median,
    "IQM": metrics.aggregate_iqm,
    "Mean": metrics.aggregate_mean,
    "Optimality gap": metrics.aggregate_optimality_gap,
}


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
