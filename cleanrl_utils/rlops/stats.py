"""Curves, the aggregates of Agarwal et al. 2021 (arxiv.org/abs/2108.13264), and the regression test.

Score arrays are [..., run, task], so that a statistic handles a whole stack of bootstrap samples at once.
SciPy is imported where it is used, since that takes longer than starting rlops.
"""

from collections.abc import Callable

import numpy as np

GRID = 10_000  # points at which curves are compared


def smooth(values: np.ndarray, window: int) -> np.ndarray:
    """A centred moving average, shorter at the edges, that skips NaN."""
    index, known = np.arange(len(values)), np.isfinite(values)
    low, high = np.maximum(index - window // 2, 0), np.minimum(index + (window + 1) // 2, len(values))
    sums, counts = (np.concatenate([[0], np.cumsum(x)]) for x in (np.where(known, values, 0), known))
    with np.errstate(invalid="ignore"):
        return np.where(known, (sums[high] - sums[low]) / (counts[high] - counts[low]), np.nan)


def mean_curve(runs: list[tuple[np.ndarray, np.ndarray]], rolling: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid, and the smoothed mean and population standard deviation over runs (x, y), each in its own range."""
    grid = np.linspace(min(x.min() for x, _ in runs), max(x.max() for x, _ in runs), GRID)
    curves = np.ma.masked_invalid([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in runs])
    mean, std = curves.mean(0), curves.std(0)
    return grid, smooth(mean.filled(np.nan), rolling), smooth(std.filled(np.nan), rolling)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    from scipy.stats import trim_mean

    return trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


AGGREGATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Median": lambda scores: np.median(scores.mean(-2), axis=-1),
    "IQM": interquartile_mean,
    "Mean": lambda scores: scores.mean((-2, -1)),
    "Optimality gap": lambda scores: 1 - np.minimum(scores, 1).mean((-2, -1)),
}


def performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The share of all runs that score above each threshold."""
    return np.stack([(scores > threshold).mean((-2, -1)) for threshold in thresholds], axis=-1)


def probability_of_improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The chance that a run of `first` beats a run of `second` on a random task. A tie counts as half."""
    return ((1 + np.sign(first[..., :, None, :] - second[..., None, :, :])) / 2).mean((-3, -2, -1))


def bootstrap(statistic: Callable[..., np.ndarray], samples: list[np.ndarray], reps: int) -> np.ndarray:
    """[estimate, low, high], with a 95% percentile interval. Runs are resampled within each task, from a fixed seed.

    SciPy's bootstrap has no strata, and refuses a task with a single run.
    """
    rng = np.random.default_rng(0)
    results = []
    for done in range(0, reps, 500):  # in chunks, to bound the memory
        picks = [rng.integers(len(x), size=(min(500, reps - done), *x.shape)) for x in samples]
        results.append(statistic(*(x[rows, np.arange(x.shape[1])] for x, rows in zip(samples, picks, strict=True))))
    return np.array([statistic(*samples), *np.percentile(np.concatenate(results), [2.5, 97.5], axis=0)])


def p_worse(candidate: np.ndarray, baseline: np.ndarray) -> float:
    """The one-sided p-value of Welch's t-test that the candidate's mean is lower."""
    from scipy.stats import ttest_ind_from_stats

    if candidate.var() == baseline.var() == 0:  # the test is undefined, and the means decide
        return float(1 + np.sign(candidate.mean() - baseline.mean())) / 2
    first, second = ((x.mean(), x.std(ddof=1), len(x)) for x in (candidate, baseline))
    return float(ttest_ind_from_stats(*first, *second, equal_var=False, alternative="less").pvalue)


def combine(p_values: list[float]) -> float:
    """Stouffer's combination, which notices a loss that is small on each task but present on many."""
    from scipy.stats import combine_pvalues

    return float(combine_pvalues(np.clip(p_values, 1e-12, 1 - 1e-12), method="stouffer").pvalue)
