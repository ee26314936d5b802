"""rlops's statistics, against values worked out by hand."""

import numpy as np
from helpers import python
from pytest import approx

from cleanrl_utils.rlops import stats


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
