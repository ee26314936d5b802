"""Observations that are images: Atari's games, and the layout and bounds of any image's flattened pixels."""

from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.envs.atari import Game as Game
from cleanrl_utils.envs.envpool.pools import is_game as is_game
from cleanrl_utils.storage import run_spaces


class Layout(NamedTuple):
    """The order of an image's flattened pixels."""

    frames: int
    height: int
    width: int
    colours: int


class Bounds(NamedTuple):
    """`(pixels - low) / span` lies in [0, 1]. Each is float32, with one number for all pixels or one for each."""

    low: np.ndarray
    span: np.ndarray


def layout_of_envs(envs: Any) -> Layout | None:
    """None if they do not observe an image."""
    image = run_spaces.of_envs(envs).get("image")
    return Layout(*image) if image else None


def layout_of_run(folder: str) -> Layout | None:
    """The images that a run was trained on, if it recorded them."""
    spaces = run_spaces.of_run(folder)
    return Layout(*spaces["image"]) if spaces and "image" in spaces else None


def bounds_of_envs(envs: Any) -> Bounds:
    """Those that their observation space declares."""
    return _bounds(run_spaces.of_envs(envs))


def bounds_of_run(folder: str) -> Bounds:
    """Those that a run was trained with."""
    return _bounds(run_spaces.of_run(folder))


def _bounds(spaces: run_spaces.Spaces | None) -> Bounds:
    low, high = (np.array(x, np.float32) for x in run_spaces.pixel_bounds(spaces))
    return Bounds(low, np.maximum(high - low, 1))
