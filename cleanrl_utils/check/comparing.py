"""Comparing the snapshots that two runs took at the same steps."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cleanrl_utils import storage

_OF_THE_MOVEMENT = 0.02  # how far apart two tensors may be, as a share of how far training has moved them
_OF_A_NUDGE = 5  # or as a multiple of how far a run drifts whose first weights had a rounding error
_OF_A_DEVIATION = 1e-3  # or, for a running mean, as a share of its deviation: the mean itself may be all rounding


def _load(place: Path, step: int) -> dict[str, dict[str, np.ndarray]]:
    return storage.load_tree(place / f"{step}.npz")


def _steps(*places: Path) -> Iterator[int]:
    yield from sorted(set.intersection(*({int(path.stem) for path in place.glob("*.npz")} for place in places)))


def exactly(first: Path, second: Path) -> str | None:
    """The name and the step of the first value that differs, if any does."""
    for step in _steps(first, second):
        ours, theirs = (x["weights"] | x["rest"] for x in (_load(first, step), _load(second, step)))
        for name in (name for name in ours if name in theirs):
            if not np.array_equal(ours[name], theirs[name], equal_nan=True):
                return f"{name}, at step {step}"
    return None


def beyond_rounding(first: Path, second: Path, nudged: Path | None = None) -> str | None:
    """The same for the networks' tensors alone, with room for rounding."""
    start = _load(first, 0)["weights"]
    for step in _steps(first, second):
        ours, theirs = (_load(place, step)["weights"] for place in (first, second))
        drifted = _load(nudged, step)["weights"] if nudged else ours
        for name, tensor in ours.items():
            movement = _distance(tensor, start.get(name, np.zeros_like(tensor)))
            rounding = 1e-6 * _distance(tensor, np.zeros_like(tensor)) + _OF_A_NUDGE * _distance(tensor, drifted[name])
            if name.endswith("mean") and (variance := ours.get(f"{name.removesuffix('mean')}var")) is not None:
                rounding += _OF_A_DEVIATION * np.sqrt(variance.sum())
            distance = _distance(tensor, theirs[name]) if name in theirs else np.inf
            if not distance <= _OF_THE_MOVEMENT * movement + rounding:
                return f"{name}, at step {step}: by {distance:.2g}, where training has moved it by {movement:.2g}"
    return None


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    if first.shape != second.shape:
        return np.inf
    first, second = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (first, second))
    return float(np.linalg.norm(first - second))
