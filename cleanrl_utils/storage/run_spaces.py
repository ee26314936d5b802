"""A run's observation and action spaces as plain data, so that its policy can be used without its simulator."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import gymnasium as gym
import numpy as np

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.storage import run_folder


class Part(TypedDict):
    """One array of a raw observation."""

    keys: list[Any]  # the way to it through dicts and tuples
    shape: list[int]
    classes: NotRequired[list[int]]  # each of its numbers becomes a one-hot vector of this length...
    start: NotRequired[list[int]]  # ...whose first place stands for this


class Image(TypedDict):
    """How a part is read as an image."""

    channels: str  # "first" or "last"
    layout: list[int]  # planes, height, width and colours
    bounds: list[float]
    is_bytes: bool  # whether uint8 holds it


class Spaces(TypedDict):
    observation: list[Part]  # in the order in which they are joined into the policy's input
    obs_size: int
    critic_obs_size: int
    action: dict[str, Any]  # shape and dtype; then low and high, with null for no bound, or classes and start
    image: NotRequired[list[int]]  # frames, height, width and colours, if the observation is a uint8 image
    pixel_bounds: NotRequired[list[list[int]]]  # its lows and its highs: one for all pixels, or one for each
    masked: NotRequired[bool]  # whether the policy was trained with action masks
    images: NotRequired[list[Image | None]]  # for each part, if the script looks for images among them...
    dtypes: NotRequired[list[str]]  # ...and the type in which the env gives it


_measured: dict[Path, Spaces] = {}  # of runs that have no record of their own


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each component of a discrete action: how many choices it has, and the value of its first."""
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(space.shape, 2).ravel(), np.zeros(space.shape, np.int64).ravel()
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)


def image_layout(space: Any) -> tuple[int, ...] | None:
    """(frames, height, width, colours) of a uint8 image or a stack of them, or None for any other observation."""
    if not (isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and 2 <= len(space.shape) <= 4):
        return None
    return layout(space.shape, channels_of(space.shape))


def layout(shape: tuple[int, ...], channels: str) -> tuple[int, ...]:
    """The same for any array of two to four axes, whose `channels` come "first" or "last"."""
    if len(shape) == 2:
        return (1, *shape, 1)
    frames = shape[0] if len(shape) == 4 else 1
    first, middle, last = shape[-3:]
    return (frames * first, middle, last, 1) if channels == "first" else (frames, first, middle, last)


def channels_of(shape: tuple[int, ...]) -> str:
    return "first" if len(shape) > 2 and _has_channels_first(*shape[-3:]) else "last"


def grid_shape(space: Any) -> tuple[int, ...]:
    """A part's shape once it is one-hot. Empty for a part whose flattened numbers form no grid."""
    if isinstance(space, gym.spaces.MultiDiscrete) and space.nvec.ndim > 1 and np.ptp(space.nvec) == 0:
        return (*space.shape, int(space.nvec.max()))
    return tuple(map(int, space.shape)) if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) else ()


def is_image(space: Any, side: int = 5) -> bool:
    """Whether one part, of any type, has the shape of an image with at least this height and width."""
    shape = grid_shape(space)
    if not 2 <= len(shape) <= 4:
        return False
    channels = "last" if isinstance(space, gym.spaces.MultiDiscrete) else channels_of(shape)
    return min(layout(shape, channels)[1:3]) >= side


def _has_channels_first(first: int, middle: int, last: int) -> bool:
    """The middle axis is a side of the image. The other side is the end that is more like it, unless that is tiny."""
    if middle in (first, last):
        return first != middle
    if min(first, last) <= 4:
        return first < last
    return abs(math.log(last / middle)) < abs(math.log(first / middle))


def pixel_bounds(spaces: Spaces | None) -> list[list[int]]:
    """A run of format 2 has no record of them, and took every image for one of 0 to 255."""
    return spaces["pixel_bounds"] if spaces and "pixel_bounds" in spaces else [[0], [255]]


def _parts(space: Any, keys: list[Any]) -> Iterator[Part]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from _parts(part, [*keys, key if isinstance(key, str | int) else str(key)])
    elif isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        classes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        start = np.ravel(space.start).tolist()
        yield Part(keys=keys, shape=list(np.shape(classes)), classes=np.ravel(classes).tolist(), start=start)
    else:  # one with no shape, such as a OneOf, must come as Gymnasium flattens it
        yield Part(keys=keys, shape=[gym.spaces.flatdim(space)] if space.shape is None else list(space.shape))


def describe(observation_space: Any, action_space: Any, critic_obs_size: int | None = None) -> Spaces:
    action = {"shape": list(action_space.shape), "dtype": action_space.dtype.name}
    if isinstance(action_space, gym.spaces.Box):
        for name in ("low", "high"):
            action[name] = [x if math.isfinite(x) else None for x in getattr(action_space, name).ravel().tolist()]
    else:
        action["classes"], action["start"] = (x.reshape(action_space.shape).tolist() for x in choices(action_space))
    size = gym.spaces.flatdim(observation_space)
    parts = list(_parts(observation_space, []))
    spaces = Spaces(observation=parts, obs_size=size, critic_obs_size=critic_obs_size or size, action=action)
    if image := image_layout(observation_space):
        spaces["image"] = list(image)
        ends = observation_space.low.ravel(), observation_space.high.ravel()
        spaces["pixel_bounds"] = [(x[:1] if (x == x[0]).all() else x).tolist() for x in ends]
    return spaces


def of_envs(envs: Any) -> Spaces:
    """A bridge flattens observations, and keeps their own space in its metadata. A wrapper may have resized them."""
    whole = gym.spaces.flatdim(envs.single_observation_space)
    seen = envs.metadata.get("actor_obs_size", whole)
    raw = envs.metadata.get("raw_observation_space", envs.single_observation_space)
    if gym.spaces.flatdim(raw) != seen:
        raw = gym.spaces.Box(-math.inf, math.inf, (seen,))
    spaces = describe(raw, envs.single_action_space, whole)
    if "image" in spaces and (earlier := envs.metadata.get("earlier_run")):
        _read_images_alike(spaces, *earlier)
    if envs.metadata.get("setup", {}).get("action_masks"):
        spaces["masked"] = True
    if reading := envs.metadata.get("reading"):  # the script's own, in place of our guess
        spaces.pop("image", None)
        spaces.pop("pixel_bounds", None)
        spaces.update(reading)
    return spaces


def _read_images_alike(spaces: Spaces, folder: str, is_same_run: bool) -> None:
    """Weights from an earlier run need its layout. Only a new run, on an image of other bounds, takes those."""
    theirs = of_run(folder, "--resume" if is_same_run else "--init-from")
    if theirs and "image" in theirs and theirs["observation"] == spaces["observation"]:
        spaces["image"] = theirs["image"]
        if is_same_run or "pixel_bounds" not in theirs:
            spaces["pixel_bounds"] = pixel_bounds(theirs)


def of_run(folder: str | Path, flag: str = "run") -> Spaces | None:
    recorded: Spaces | None = run_folder.read_config(Path(folder), flag).get("spaces")
    return recorded or _measured.get(Path(folder))


def recorded_or(measure: Callable[[], Spaces], run: str | None) -> Spaces:
    """Those of `run`, if there is one. For a run from before they were recorded, `measure` makes an env."""
    if not run:
        return measure()
    if recorded := run_folder.read_config(Path(run), "--evaluate").get("spaces"):
        return Spaces(**recorded)  # type: ignore[typeddict-item]
    _measured[Path(run)] = measure()
    return _measured[Path(run)]


def action_space(spaces: Spaces) -> Any:
    """A MultiBinary comes back as a MultiDiscrete."""
    action = spaces["action"]
    if "classes" in action:
        kind = gym.spaces.MultiDiscrete if action["shape"] else gym.spaces.Discrete
        return kind(action["classes"], start=action["start"])
    low = np.reshape([-math.inf if x is None else x for x in action["low"]], action["shape"])
    high = np.reshape([math.inf if x is None else x for x in action["high"]], action["shape"])
    dtype = np.dtype(action["dtype"]).type
    return gym.spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


def _name(part: Part) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in part["keys"])


def short_name(keys: Sequence[Any]) -> str:
    """A part's name in flags and in an ONNX file: "camera", "arm.camera", "part_0" in a Tuple, or "observation"."""
    return ".".join(f"part_{key}" if isinstance(key, int) else str(key) for key in keys) or "observation"


def width(part: Part) -> int:
    """How many of the flattened observation's numbers are this part's."""
    return sum(part["classes"]) if "classes" in part else math.prod(part["shape"])


def _listed(spaces: Spaces) -> str:
    return ", ".join(f"{_name(part)} {tuple(part['shape'])}" for part in spaces["observation"])


def require_fit(folder: str, own: Spaces, flag: str) -> None:
    """Refuse an env whose observations or actions the run's policy would misread."""
    if not (theirs := of_run(folder)):
        return
    both = f"was trained on {_listed(theirs)}, and this env gives {_listed(own)}"
    require(theirs["obs_size"] == own["obs_size"], f"{flag} {folder} {both}; use an env of the same shapes")
    sizes = [x["action"].get("classes", tuple(x["action"]["shape"])) for x in (theirs, own)]
    flat = [math.prod(size) if isinstance(size, tuple) else np.ravel(size).tolist() for size in sizes]
    both_sizes = f"has actions of size {sizes[0]}, and this env {sizes[1]}"
    require(flat[0] == flat[1], f"{flag} {folder} {both_sizes}; use an env of the same shapes")
    if theirs["observation"] != own["observation"]:
        their_names, names = ([_name(part) for part in x["observation"]] for x in (theirs, own))
        reordered = their_names != names and sorted(their_names) == sorted(names)
        require(not reordered, f"{flag} {folder} {both}; give the env's Dict space the same order")
        print(f"warning: {folder} {both}.", file=sys.stderr)


def _array(obs: Any, part: Part) -> np.ndarray:
    try:
        for key in part["keys"]:
            obs = obs[key]
    except (KeyError, IndexError, TypeError):
        raise UserError(f"the observation has no {_name(part)}") from None
    return np.asarray(obs)


def _rows(values: np.ndarray, part: Part) -> np.ndarray:
    """[observation, feature]"""
    rows = values.reshape(-1, math.prod(part["shape"]))
    if "classes" not in part:
        return rows
    places = rows - part["start"]
    known = (places >= 0) & (places < part["classes"]) & (places % 1 == 0)
    require(known.all(), f"{_name(part)} has a value that its space does not")
    return np.hstack([places[:, [i]] == np.arange(count) for i, count in enumerate(part["classes"])])


def inputs(obs: Any, spaces: Spaces) -> tuple[np.ndarray, bool]:
    """Raw observations as the policy's [observation, feature], and whether `obs` was a batch."""
    parts = spaces["observation"]
    if not isinstance(obs, Mapping | tuple):
        obs = np.asarray(obs)
        is_flat = obs.ndim in (1, 2) and obs.shape[-1] in (spaces["obs_size"], spaces["critic_obs_size"])
        if is_flat and (parts[0]["keys"] or (len(parts[0]["shape"]) == 1 and "classes" not in parts[0])):
            return np.atleast_2d(obs)[:, : spaces["obs_size"]], obs.ndim == 2
        require(not parts[0]["keys"], f"the observation has shape {obs.shape}; the policy takes {_listed(spaces)}")
    arrays = [_array(obs, part) for part in parts]
    batch = arrays[0].shape[: max(0, arrays[0].ndim - len(parts[0]["shape"]))][:1]
    for values, part in zip(arrays, parts, strict=True):
        expected = (*batch, *part["shape"])
        require(values.shape == expected, f"{_name(part)} has shape {values.shape}, not {expected}")
    return np.hstack([_rows(values, part) for values, part in zip(arrays, parts, strict=True)]), bool(batch)


def joined_masks(masks: Any, sizes: np.ndarray) -> np.ndarray:
    """Some envs' masks as booleans [env, choice]. Each may be an array, or a list with an array for each component."""
    require(all(mask is not None for mask in masks), "is missing after some steps; give it after each")
    try:
        rows = np.array([np.concatenate(x, None) if isinstance(x, tuple | list) else np.ravel(x) for x in masks])
    except ValueError:
        raise UserError(f"must always have {sizes.sum()} entries") from None
    require(rows.shape[1] == sizes.sum(), f"has {rows.shape[1]} entries, and must have {sizes.sum()}: one a choice")
    allowed = rows == 1
    require((allowed | (rows == 0)).all(), "must be true or 1 where an action is allowed, and false or 0 elsewhere")
    some = np.logical_or.reduceat(allowed, sizes.cumsum() - sizes, axis=1)
    require(some.all(), "allows no action, or none for one component; end the episode there, or allow one")
    return allowed


def actions(outputs: np.ndarray, spaces: Spaces) -> np.ndarray:
    """A batch of the policy's outputs, in the action's own shape, type and bounds."""
    action = spaces["action"]
    shaped = outputs.reshape(len(outputs), *action["shape"])
    if "low" in action:
        low, high = (np.array(action[name], float).reshape(action["shape"]) for name in ("low", "high"))
        shaped = np.where(shaped < low, low, np.where(shaped > high, high, shaped))  # a missing bound is NaN
    return (shaped if np.dtype(action["dtype"]).kind == "f" else np.rint(shaped)).astype(action["dtype"])
