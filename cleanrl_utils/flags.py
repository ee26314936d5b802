"""The flags that all scripts share, and types that carry a range: `size: Annotated[int, Range(2, 64)] = 8`."""

import ast
import inspect
import json
import math
import typing
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tyro

from cleanrl_utils.errors import require
from cleanrl_utils.storage import run_folder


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


@dataclass
class RunFlags:
    """The base of a script's `Args`, which can give any of these another default."""

    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    seed: Seed = 1  # seed of the weights, the noise and the episodes
    exp_name: str = ""  # name of the experiment, part of the run folder's name; by default the script's
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    init_from: str | None = None  # start from this run folder's weights and statistics
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    eval_episodes: EpisodeCount = 10  # episodes per evaluation; 0 turns evaluation off
    eval_interval: Natural = 1_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: Natural = 100_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    capture_video: bool = False  # film each evaluation
    export_onnx: bool = False  # write policy.onnx, from raw observation to action
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    upload_model: bool = False  # put the finished run on the Hugging Face Hub
    hf_entity: str | None = None  # its user or organisation there
    hf_private: bool = False  # make its repository private
    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # compile acting and learning; turn off to use a debugger

    def __post_init__(self) -> None:
        self.exp_name = self.exp_name or Path(inspect.getfile(type(self))).stem

    def check(self) -> None:
        """Refuse impossible values."""
        check(self)


@dataclass
class Settings(RunFlags):
    """All that the utilities read of a script's flags. Where a script lacks one, it has the default given here."""

    env_id: str = ""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    env_backend: str = "auto"
    max_episode_steps: int | None = None
    num_envs: int = 1
    num_eval_envs: int = 1
    num_workers: int | None = None
    num_seeds: int = 1
    action_masks: bool | None = None  # None: the script cannot obey a mask
    action_limit: float = 1.0  # of a Playground task's actions, which have no bounds of their own
    privileged_critic: bool = True
    use_domain_randomization: bool = False
    render_interval: int = 0
    save_replay: bool = False
    bf16: bool = False
    overlap: bool = False
    compile_mode: str = "reduce-overhead"
    device_rank: int = 0
    torch_deterministic: bool = True

    @classmethod
    def of(cls, args: object) -> Self:
        """`args` need not derive from `RunFlags`."""
        given = vars(args)
        own = {flag.name: given[flag.name] for flag in fields(cls) if flag.name in given}
        return cls(**{"init_from": given.get("checkpoint_path"), **own})  # FastTD3's name for it

    @property
    def task(self) -> str:
        """The name of a Playground task."""
        return self.env_id.removeprefix("playground/")

    @property
    def films(self) -> bool:
        return self.capture_video or bool(self.render_interval and not self.evaluate)


def _within(hint: Any) -> Iterator[Any]:
    for part in typing.get_args(hint):
        yield part
        yield from _within(part)


def marks(cls: type, kind: type) -> Iterator[tuple[str, Any]]:
    """(name of a flag, annotation) for each annotation of one kind."""
    for name, hint in typing.get_type_hints(cls, include_extras=True).items():
        yield from ((name, mark) for mark in _within(hint) if isinstance(mark, kind))


def check(args: object) -> None:
    """Refuse a flag outside its range, any NaN or infinity, and shared flags that contradict each other."""
    settings = Settings.of(args)
    folder = settings.resume or settings.evaluate
    saved = run_folder.read_config(Path(folder), "run")["args"] if folder else {}
    ranges = dict(marks(type(args), Range))
    for name, value in vars(args).items():
        if name in saved and saved[name] == value:  # a run keeps whatever it was allowed to start with
            continue
        flag = "--" + name.replace("_", "-")
        for number in value if isinstance(value, list | tuple) else [value]:
            require(not isinstance(number, float) or math.isfinite(number), f"{flag} must be a finite number")
            if name in ranges and number is not None:
                require(number in ranges[name], f"{flag} must be {ranges[name]}")
    require(settings.eval_episodes != 0 or not (settings.evaluate or settings.films), "--eval-episodes must be above 0")
    require(not (settings.render and settings.capture_video), "give --render or --capture-video, not both")
    require(settings.save_model or not settings.upload_model, "--upload-model needs --save-model")
