"""Which parts of an observation are images, and cutting those out of a bridge's flat vectors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.envs.gymnasium import parts
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.storage import run_spaces
from cleanrl_utils.storage.run_spaces import Image, Part, Spaces

_LAYOUTS = "first", "last", "vector"


class Reading:
    """How a run reads its observations. `shapes` has those of what `split` returns, without the batch."""

    def __init__(self, spaces: Spaces, frames: int) -> None:
        self.spaces = spaces
        self.frames = frames
        self.obs_size = spaces["obs_size"]
        self.images: dict[str, tuple[int, int, Image]] = {}  # with each one's first column, and the one after its last
        self.others: list[tuple[int, int]] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.bounds: dict[str, list[float]] = {}  # that each image's space declares, or 0 and 1 if it has none
        edges = itertools.accumulate(map(run_spaces.width, spaces["observation"]), initial=0)
        for (start, stop), image in zip(itertools.pairwise(edges), spaces["images"], strict=True):
            if image:
                planes, height, width, colours = image["layout"]
                self.images[name := f"image_{len(self.images)}"] = start, stop, image
                self.shapes[name] = height, width, frames * planes * colours
                self.bounds[name] = image["bounds"]
            else:
                self.others.append((start, stop))
        if self.others:
            self.shapes["vector"] = (frames * sum(stop - start for start, stop in self.others),)

    def split(self, obs: Tensor) -> dict[str, Tensor]:
        """From [batch, frame, feature] to images [batch, height, width, channel], and the rest as one "vector".

        An image of uint8 or bool comes as uint8, and any other as float32. The vector is float64.
        """
        found = {}
        for name, (start, stop, image) in self.images.items():
            pixels = obs[..., start:stop].to(torch.uint8 if image["is_bytes"] else torch.float32, copy=True)
            found[name] = pixels.unflatten(2, image["layout"]).flatten(1, 2).permute(0, 2, 3, 1, 4).flatten(3)
        if self.others:
            found["vector"] = torch.cat([obs[..., start:stop] for start, stop in self.others], 2).flatten(1).double()
        return {name: part.contiguous() for name, part in found.items()}

    def row_bytes(self) -> int:
        """The memory of one observation, once it is split."""
        return sum(part.nbytes for part in self.split(torch.zeros(1, self.frames, self.obs_size)).values())

    def __str__(self) -> str:
        described = map(_described, self.spaces["observation"], self.spaces["dtypes"], self.spaces["images"])
        return f"[{'; '.join(described)}]"


def _described(part: Part, dtype: str, image: Image | None) -> str:
    given = f"{run_spaces.short_name(part['keys'])}: {dtype} {tuple(part['shape'])}"
    if not image:
        return f"{given} as a {'one-hot ' * ('classes' in part)}vector of {run_spaces.width(part)}"
    planes, height, width, colours = image["layout"]
    order = "" if planes * colours == 1 else " first" if colours == 1 else " last"
    return f"{given} as a {height} x {width} image with {planes * colours} channel{'s' * bool(order)}{order}"


def read_envs(envs: Any, frames: int, layouts: Mapping[str, Any]) -> Reading:
    """Decide how to read each part, and leave that with the envs, for their run to record.

    `layouts` is --layouts. A run that goes on from another reads the same parts as that one did.
    """
    raw = envs.metadata["raw_observation_space"]
    spaces = run_spaces.of_envs(envs)
    names = [run_spaces.short_name(part["keys"]) for part in spaces["observation"]]
    for name, layout in layouts.items():
        require(name in names, f"--layouts: the observation has no part {name}, only {', '.join(names)}")
        require(layout in _LAYOUTS, f"--layouts: {name} must be one of {', '.join(_LAYOUTS)}, not {layout}")
    leaves = [leaf for _, leaf in parts.leaves(raw)]
    chosen = _earlier_layouts(envs, spaces) | dict(layouts)
    images = [_image(name, leaf, chosen.get(name)) for name, leaf in zip(names, leaves, strict=True)]
    other = task_kinds.for_spaces(None, envs.single_action_space)
    require(any(images), f"--env-id: no part of {raw} is an image of 5 x 5 or more, or named in --layouts{other}")
    envs.metadata["reading"] = {"images": images, "dtypes": [np.dtype(leaf.dtype).name for leaf in leaves]}
    return Reading(run_spaces.of_envs(envs), frames)


def read_run(folder: str, frames: int) -> Reading:
    spaces = run_spaces.of_run(folder)
    assert spaces
    return Reading(spaces, frames)


def _earlier_layouts(envs: Any, spaces: Spaces) -> dict[str, str]:
    if "earlier_run" not in envs.metadata:
        return {}
    folder, is_same_run = envs.metadata["earlier_run"]
    theirs = run_spaces.of_run(folder, "--resume" if is_same_run else "--init-from")
    if not (theirs and "images" in theirs and theirs["observation"] == spaces["observation"]):
        return {}
    pairs = zip(theirs["observation"], theirs["images"], strict=True)
    return {run_spaces.short_name(part["keys"]): image["channels"] if image else "vector" for part, image in pairs}


def _image(name: str, space: Any, channels: str | None) -> Image | None:
    if channels == "vector" or not (channels or run_spaces.is_image(space)):
        return None
    shape = run_spaces.grid_shape(space)
    require(2 <= len(shape) <= 4, f"--layouts: {name} is a {space}, and an image has two to four axes")
    is_one_hot = isinstance(space, gym.spaces.MultiDiscrete)
    require(not (is_one_hot and channels == "first"), f"--layouts: {name} is one-hot, with its channels last")
    channels = "last" if is_one_hot else channels or run_spaces.channels_of(shape)
    low, high = (float(space.low.min()), float(space.high.max())) if isinstance(space, gym.spaces.Box) else (0, 1)
    bounds = [low, high] if math.isfinite(high - low) and 0 < high - low < 1e9 else [0.0, 1.0]
    is_bytes = not isinstance(space, gym.spaces.Box) or space.dtype in (np.uint8, bool)
    return Image(channels=channels, layout=list(run_spaces.layout(shape, channels)), bounds=bounds, is_bytes=is_bytes)


def leave_out(env: gym.Env, names: Sequence[str]) -> gym.Env:
    """`env` without the parts in --leave-out. One that no network can read, such as a text, must be among them."""
    found = {run_spaces.short_name(keys): (keys, leaf) for keys, leaf in parts.leaves(env.observation_space)}
    for name in names:
        require(name in found, f"--leave-out: the observation has no part {name}, only {', '.join(found)}")
    require("action_mask" not in names, "--leave-out action_mask would hide the mask; to ignore it, --no-action-masks")
    kept = {name: part for name, part in found.items() if name not in names}
    require(kept, "--leave-out names every part of the observation")
    unreadable = [name for name, (_, leaf) in kept.items() if leaf.shape is None or not parts.can_flatten(leaf)]
    if unreadable:
        what = " and ".join(f"{name} is a {type(kept[name][1]).__name__}" for name in unreadable)
        remedy = f"give --leave-out {' '.join([*names, *unreadable])}"
        remedy = remedy if len(unreadable) < len(kept) else "draw it as an image, with a wrapper in a copy's make_env"
        raise UserError(f"--env-id: the observation's {what}, which no network here reads; {remedy}")
    if not names:
        return env
    space = _narrowed(env.observation_space, [keys for keys, _ in kept.values()])
    return gym.wrappers.TransformObservation(env, partial(_picked, space), space)


def _narrowed(space: Any, routes: list[tuple[Any, ...]]) -> Any:
    """A Tuple becomes a Dict of its numbers, so that each part keeps its key."""
    if routes == [()]:
        return space
    inner = {first: [keys[1:] for keys in routes if keys[0] == first] for first, *_ in routes}
    return gym.spaces.Dict([(key, _narrowed(space[key], rest)) for key, rest in inner.items()])


def _picked(space: Any, obs: Any) -> Any:
    return {key: _picked(part, obs[key]) for key, part in space.items()} if isinstance(space, gym.spaces.Dict) else obs
