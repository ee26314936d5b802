"""Types for a script's flags. Each carries its range, as any flag can: `size: Annotated[int, Range(2, 64)] = 8`."""

import ast
import json
import math
import typing
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from cleanrl_utils import run_folder
from cleanrl_utils.errors import require


@dataclass(frozen=True)
class Range:
    """From `low` to `high`, or strictly `above` and `below`."""

    low: float = -math.inf
    high: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and self.above < value < self.below

    def __str__(self) -> str:
        if math.isfinite(self.high - self.low):
            return f"from {self.low:,} to {self.high:,}"
        words = {"above": self.above, "at least": self.low, "below": self.below, "at most": self.high}
        return " and ".join(f"{word} {bound:,}" for word, bound in words.items() if math.isfinite(bound))


@dataclass(frozen=True)
class Alias:
    """Another name for a flag: `env_id: Annotated[str, Alias("env_name")]`."""

    name: str


def _keywords(words: list[str]) -> dict[str, Any]:
    """`wind=0.1 map=small`, or one dict in JSON or Python. Values are as config.json will give them back."""
    if len(words) == 1 and words[0].lstrip().startswith("{"):
        with suppress(ValueError):
            return dict(json.loads(words[0]))
        with suppress(ValueError, SyntaxError, TypeError):
            return dict(json.loads(json.dumps(ast.literal_eval(words[0].strip()))))
    keywords = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and all(part.isidentifier() for part in name.split("."))):
            raise ValueError(f"write name=value, not {word}")
        keywords[name] = text
        with suppress(ValueError):
            keywords[name] = json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError):
            keywords[name] = json.loads(json.dumps(ast.literal_eval(text)))
    return keywords


_KEYWORDS = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="[NAME=VALUE ...]",
    instance_from_str=_keywords,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [f"{name}={x!r}" for name, x in value.items()],
)

# The upper limits are far above any published setting. They stop a mistyped size before it fills the memory.
Count = Annotated[int, Range(1, 10**6)]
Steps = Annotated[int, Range(1, 10**18)]
Natural = Annotated[int, Range(0, 10**18)]
Seed = Annotated[int, Range(0, 2**32 - 1)]
Width = Annotated[int, Range(1, 2**14)]
EnvCount = Annotated[int, Range(1, 2**18)]
BatchSize = Annotated[int, Range(1, 2**22)]
EpisodeCount = Annotated[int, Range(0, 10**6)]
Atoms = Annotated[int, Range(2, 4096)]
Few = Annotated[int, Range(0, 1024)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, below=1)]
Keywords = Annotated[dict[str, Any], _KEYWORDS]


def _within(hint: Any) -> Iterator[Any]:
    for part in typing.get_args(hint):
        yield part
        yield from _within(part)


def _marks(cls: type, kind: type) -> Iterator[tuple[str, Any]]:
    """(name of a flag, annotation) for each annotation of one kind."""
    for name, hint in typing.get_type_hints(cls, include_extras=True).items():
        yield from ((name, mark) for mark in _within(hint) if isinstance(mark, kind))


def check(args: Any) -> None:
    """Refuse a flag outside its range, any NaN or infinity, and shared flags that contradict each other."""
    folder = args.resume or args.evaluate
    saved = run_folder.read_config(Path(folder), "run")["args"] if folder else {}
    ranges = dict(_marks(type(args), Range))
    for name, value in vars(args).items():
        if name in saved and saved[name] == value:  # a run keeps whatever it was allowed to start with
            continue
        flag = "--" + name.replace("_", "-")
        for number in value if isinstance(value, list | tuple) else [value]:
            require(not isinstance(number, float) or math.isfinite(number), f"{flag} must be a finite number")
            if name in ranges and number is not None:
                require(number in ranges[name], f"{flag} must be {ranges[name]}")
    needs_episodes = args.evaluate or args.capture_video or getattr(args, "render_interval", 0)
    require(args.eval_episodes != 0 or not needs_episodes, "--eval-episodes must be above 0")
    require(not (args.render and args.capture_video), "give --render or --capture-video, not both")
    require(args.save_model or not getattr(args, "upload_model", False), "--upload-model needs --save-model")
