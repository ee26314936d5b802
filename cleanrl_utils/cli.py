"""Reading a command line into a dataclass of flags."""

import ast
import dataclasses
import fnmatch
import json
import os
import sys
import time
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, TypeVar

import tyro

from cleanrl_utils import machine, storage
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.flags import Alias, Settings, marks
from cleanrl_utils.machine import console
from cleanrl_utils.storage import code_version, provenance, run_folder

T = TypeVar("T")
Presets = Mapping[str, Mapping[str, Any]]  # name -> flag values; a later preset overrides an earlier one
Table = Mapping[str, Mapping[str, Any]]  # ids' patterns -> flag values

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Flags that ask for something once. A later command on the same run does not inherit them.
ONE_OFF = {"resume", "evaluate", "render"}
# Flags that cannot change what is learnt, and so may differ from those that a run was started with.
ADJUSTABLE = ONE_OFF | provenance.OUTWARD
ADJUSTABLE |= {
    *("cuda", "compile", "torch_deterministic", "runs_dir", "num_workers"),
    *("capture_video", "export_onnx", "eval_episodes", "eval_interval", "eval_sampling", "checkpoint_interval"),
    *("save_interval", "render_interval", "num_eval_envs", "save_replay", "compile_mode", "device_rank"),
}
# Spellings that every script takes, unless it has a flag or an `Alias` of that name. New ones belong to their script.
ALIASES = {
    **{"env_name": "env_id", "use_wandb": "track", "project": "wandb_project_name", "impl": "env_backend"},
    **{"num_timesteps": "total_timesteps", "episode_length": "max_episode_steps"},
    **{"domain_randomization": "use_domain_randomization"},
}
# One idea that the originals name differently. A script has its own original's name, and takes the other too.
SYNONYMS = [("gamma", "discounting"), ("ent_coef", "entropy_cost"), ("clip_coef", "clipping_epsilon")]
SYNONYMS += [("checkpoint_interval", "save_interval"), ("unbounded_scale", "action_bounds")]
SYNONYMS += [("init_from", "checkpoint_path")]
WITHOUT_ENV = "--without-env"  # beside --evaluate: only the policy is wanted
_HUB = "hf://"


def flag(name: str) -> str:
    """A field's name as it is typed: `num_envs` is `--num-envs`."""
    return "--" + name.replace("_", "-")


def matching(table: Table, env_id: str) -> dict[str, Any]:
    """The values of each row whose pattern matches the whole id, as in a shell. Later rows win.

    A key is one or more patterns between spaces, such as "Ant-v? dm_control/dog-*".
    """
    values: dict[str, Any] = {}
    for key, row in table.items():
        if any(fnmatch.fnmatchcase(env_id, pattern) for pattern in key.split()):
            values |= row
    return values


def _plain_integer(text: str) -> str:
    """`1e6` as `1000000`. What is not a whole number is left for the parser to refuse."""
    try:
        number = Decimal(text)
        number = number if number.adjusted() < 100 else Decimal("1e100").copy_sign(number)  # beyond every range
        return str(int(number)) if number == number.to_integral_value() else text
    except (InvalidOperation, OverflowError):
        return text


def _items(text: str) -> list[str] | None:
    """The items of `[64, 64]`, which is how a W&B sweep agent passes a list."""
    with suppress(ValueError, SyntaxError):
        if isinstance(value := ast.literal_eval(text), list | tuple):
            return [str(item) for item in value]
    return None


def _aliases(cls: type) -> dict[str, str]:
    types = typing.get_type_hints(cls)
    aliases = ALIASES | {a: b for pair in SYNONYMS for a, b in (pair, pair[::-1])}
    aliases |= {alias.name: name for name, alias in marks(cls, Alias)}
    return {alias: name for alias, name in aliases.items() if alias not in types}


def require_distinct(names: Iterable[str], aliases: Mapping[str, str], source: str) -> None:
    """Refuse a flag together with another name for it, since only one of their values would count."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        first = seen.setdefault(aliases.get(name, name), name)
        require(first == name, f"{source} names one flag twice, as {flag(first)} and {flag(name)}; leave one out")


def known_flags(cls: type, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A run's flags under the names that `cls` has for them, without those that have since gone.

    A flag that is newer than the run has the value that its field's metadata gives as "formerly", if there is one.
    """
    names = typing.get_type_hints(cls)
    synonyms = {a: b for pair in SYNONYMS for a, b in (pair, pair[::-1]) if a not in names and b not in recorded}
    renamed = {synonyms.get(name, name): value for name, value in recorded.items()}
    former = {x.name: x.metadata["formerly"] for x in dataclasses.fields(cls) if "formerly" in x.metadata}
    return former | {name: value for name, value in renamed.items() if name in names}


def parse_flags(cls: type[T], argv: Sequence[str], description: str | None = None) -> tuple[T, set[str]]:
    """Parse `argv`, also in the spellings `--env_id`, `--cuda False` and `1e6`. Also returns the names it gave."""
    types = typing.get_type_hints(cls)
    aliases = _aliases(cls)
    words: list[str] = []
    given = set()
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        head, equals, value = word.partition("=")
        name = head.removeprefix("--").replace("-", "_")
        positive = aliases.get(name.removeprefix("no_"), name.removeprefix("no_"))
        negated = name not in types and name.startswith("no_") and types.get(positive) is bool
        name = positive if negated else aliases.get(name, name)
        if not word.startswith("--") or name not in types:
            words.append(word)
            continue
        given.add(name)
        if types[name] is bool:
            if not equals:
                value = rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"
            require(value.lower() in BOOLEANS, f"{flag(name)} takes True or False, not {value!r}")
            words.append(flag(name if BOOLEANS[value.lower()] != negated else f"no_{name}"))
        elif types[name] in (int, int | None) and (equals or rest):
            words += [flag(name), _plain_integer(value if equals else rest.pop(0))]
        elif typing.get_origin(types[name]) in (list, tuple) and (items := _items(value)) is not None:
            words += [flag(name), *items]
        else:
            words.append(flag(name) + equals + value)
    return tyro.cli(cls, args=words, description=description), given


def parse_args(
    cls: type[T], argv: Sequence[str] | None, algorithm: str, presets: Callable[[T], Presets], description: str | None
) -> T:
    """A script's flags: the command line over the presets for a new run, or over the saved flags for an old one."""
    console.survive_closed_output()
    words = list(sys.argv[1:] if argv is None else argv)
    script = Path(sys._getframe(1).f_code.co_filename)
    own_words = [word for word in words if word != "--print-flags"]
    args: Any = _resolved(cls, own_words, script, algorithm, presets, description)
    code = {} if args.evaluate else code_version.note(script, Settings.of(args).env_id)
    if "--print-flags" in words:
        args.check()
        aliases = {alias: name for alias, name in _aliases(cls).items() if name in vars(args)}
        print(json.dumps({"flags": vars(args), "aliases": aliases, "script": script, "code": code}, default=str))
        sys.exit(0)
    return args


def local(run: str, copy_to: Path | None = None) -> str:
    """A run's folder. One on the Hub is downloaded first."""
    if not run.startswith(_HUB):
        return run
    from cleanrl_utils.storage import hub_client

    return str(hub_client.download(run, copy_to))


def _resolved(
    cls: type[T],
    argv: Sequence[str],
    script: Path,
    algorithm: str,
    presets: Callable[[T], Presets],
    description: str | None,
) -> T:
    parsed, names = parse_flags(cls, [word for word in argv if word != WITHOUT_ENV], description)
    flags = dict(vars(parsed))
    given = {name: flags[name] for name in names}
    require(not (flags["resume"] and flags["evaluate"]), "give --resume or --evaluate, not both")
    require(flags["evaluate"] or not flags["render"], "--render shows a saved policy: add --evaluate RUN")
    require(not (flags["evaluate"] and given.get("upload_model")), "to upload a run: python -m cleanrl_utils.hub RUN")
    for name in given.keys() & {"init_from", "checkpoint_path", "resume"}:
        require(not str(given[name]).startswith(_HUB), f"{flag(name)} needs a checkpoint, and the Hub holds none")
    if is_from_hub := (flags["evaluate"] or "").startswith(_HUB):
        writes = flags["capture_video"] or flags.get("export_onnx")
        given["evaluate"] = local(flags["evaluate"], Path(flags["runs_dir"], "hub") if writes else None)

    folder = flags["resume"] or given.get("evaluate", flags["evaluate"])
    if not folder and (found := _launched_earlier(Path(flags["runs_dir"]), script)):
        if (found / "result.json").exists():
            print(f"{found} is finished.")
            sys.exit(0)
        folder = given["resume"] = str(found)
    if not folder:
        chosen = [(name, values) for name, values in presets(parsed).items() if values]
        for index, (name, values) in enumerate(chosen):
            stronger = given.keys() | {key for _, later in chosen[index + 1 :] for key in later}
            applied = {key: value for key, value in values.items() if key not in stronger}
            if "env_kwargs" in values and "env_kwargs" in given:
                applied["env_kwargs"] = _added(values["env_kwargs"], given["env_kwargs"])
            print(f"{name}:", ", ".join(f"{key}={value}" for key, value in applied.items()) or "all overridden")
            flags.update(applied)
        return cls(**flags)

    source = "--evaluate" if flags["evaluate"] else "--resume"
    config = run_folder.read_config(Path(folder), source)
    other = f"{source} {folder} was written by another script ({config['script']}); use that one"
    require(config["algorithm"] == algorithm, other)
    saved = {name: value for name, value in known_flags(cls, config["args"]).items() if name not in ONE_OFF}
    if not provenance.is_own(Path(folder), config):
        saved = _of_a_copied_run(Path(folder), saved, given)
    if WITHOUT_ENV not in argv:
        _require_withheld(config, given)
    if "env_kwargs" in given:
        given["env_kwargs"] = _added(saved.get("env_kwargs", {}), given["env_kwargs"])
    adjustable = ADJUSTABLE | {"total_timesteps"}
    if given.get("bf16") is False:  # the way to go on, on a processor that lacks it
        adjustable.add("bf16")
    if config.get("time_limit", 0) is None:  # the way to go on, with an env that turns out never to end
        adjustable.add("max_episode_steps")
    if flags["evaluate"]:
        adjustable = ADJUSTABLE | {"seed", "env_backend", "max_episode_steps", "env_id", "env_kwargs", "command"}
        adjustable |= {"use_domain_randomization", "randomise"}
        env_id = saved.get("env_id", "")
        imports = is_from_hub and ":" in env_id and "env_id" not in given
        require(not imports, f"the run's env imports a module; if you trust it, add --env-id {env_id}")
        asked_anew = "track", "capture_video", "export_onnx", "env_backend", "use_domain_randomization"
        saved |= {name: flags[name] for name in asked_anew if name in flags}
        saved["eval_episodes"] = saved.get("eval_episodes") or flags["eval_episodes"]
    for name in sorted((given.keys() & saved.keys()) - adjustable):
        require(given[name] == saved[name], f"{source} keeps the run's own {flag(name)} ({saved[name]}); leave it out")
    return cls(**saved | given)


def _kept(earlier: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The earlier --env-kwargs that the given ones leave as they are, also inside a dict."""
    kept = {name: value for name, value in earlier.items() if name not in given}
    for name in earlier.keys() & given.keys():
        if isinstance(earlier[name], dict) and isinstance(given[name], dict):
            kept[name] = _kept(earlier[name], given[name])
    return kept


def _added(earlier: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """--env-kwargs on top of a run's or a preset's, also inside a dict. `name=unset` removes one of those."""
    joined = dict(earlier)
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(joined.get(name), dict):
            joined[name] = _added(joined[name], value)
        elif value == "unset" and name in joined:
            del joined[name]
        else:
            joined[name] = value
    return joined


def _launched_earlier(runs_dir: Path, script: Path) -> Path | None:
    """The run of this code that has the launcher's key. If an edit has been undone, it becomes the newest again."""
    runs = run_folder.with_key(runs_dir, os.environ.get("CLEANRL_RUN_KEY"))
    for folder, config in sorted(runs, key=lambda run: not (run[0] / "result.json").exists()):
        if code_version.ran(folder, config, script, code_version.of(script, str(config["args"].get("env_id")))):
            if folder != runs[0][0] and not machine.rank():
                storage.write_json(folder / "config.json", config | {"launched": time.time()})
            return folder
    if runs:
        print(f"{runs[0][0]} ran other code, so this is a new run.")
    return None


def _of_a_copied_run(folder: Path, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Its flags, without those that would send anything anywhere. What the user has repeated is trusted."""
    env_id = "" if "env_id" in given else saved.get("env_id")
    options = _kept(saved.get("env_kwargs", {}), given.get("env_kwargs", {}))
    provenance.require_harmless(folder, {"env_id": env_id, "env_kwargs": options})
    dropped = [flag(name) for name in ("track", "upload_model") if saved.get(name) and name not in given]
    if dropped and "resume" in given:
        print(f"{folder} was not made here, so it goes on without {' and '.join(dropped)}.", file=sys.stderr)
    return {name: value for name, value in saved.items() if name not in provenance.OUTWARD}


def _require_withheld(config: dict[str, Any], given: dict[str, Any]) -> None:
    """Without the values that its upload left out, a run would be scored under other settings."""
    is_same_env = given.get("env_id") in (None, config["args"].get("env_id"))
    for withheld in config.get("withheld", ()):
        name, _, option = withheld.partition(".")
        is_given = (option in given.get(name, {}) or not is_same_env) if option else name in given
        words = f"{flag(name)} {option}=..." if option else f"{flag(name)} ..."
        require(is_given, f"the run was uploaded without one of its values; add {words}")


def main(parse_args: Callable[[], Any], train: Callable[[Any], object], evaluate: Callable[[Any], object]) -> None:
    """A script's main block: train, or print an evaluation as JSON."""
    with short_errors():
        args = parse_args()
        if args.evaluate:
            print(json.dumps(evaluate(args)))
        else:
            train(args)
