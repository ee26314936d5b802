"""Observations that are images: Atari's games, and the layout of any image's flattened pixels."""

from typing import Any, NamedTuple

from cleanrl_utils.envs.atari import Game as Game
from cleanrl_utils.envs.envpool.pools import is_game as is_game
from cleanrl_utils.storage import run_spaces


class Layout(NamedTuple):
    """The order of an image's flattened pixels."""

    frames: int
    height: int
    width: int
    colours: int


def layout_of_envs(envs: Any) -> Layout | None:
    """None if they do not observe an image."""
    image = run_spaces.of_envs(envs).get("image")
    return Layout(*image) if image else None


def layout_of_run(folder: str) -> Layout | None:
    """The images that a run was trained on, if it recorded them."""
    spaces = run_spaces.of_run(folder)
    return Layout(*spaces["image"]) if spaces and "image" in spaces else None
