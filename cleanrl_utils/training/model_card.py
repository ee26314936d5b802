"""What a run shows on the Hugging Face Hub: its files, with no secret and no local path, and a model card."""

import io
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_utils import cli, flag_grid
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.storage import event_records, provenance, run_folder, script_copies, withholding

_PRIVATE = provenance.OUTWARD | {"runs_dir", "init_from", "checkpoint_path"}  # they name a place or an account
_OF_THE_CONFIG = {"format_version", "algorithm", "script", "script_copy", "run_id", "versions", "processor", "device"}
_OF_THE_CONFIG |= {"backend", "time_limit", "precision", "spaces", "total_steps", "resumed_at", "processes", "code"}
_STOCK_TEXTS = {"", "fast", "auto"}  # of the flags that every script has


def asked_for(names: Sequence[str], flags: dict[str, Any]) -> set[str]:
    """The names in --hf-publish, as `flags` or its --env-kwargs spell them."""
    known = (flags.keys() - _PRIVATE - {"env_kwargs"}) | flags.get("env_kwargs", {}).keys()
    for name in names:
        require(flag_grid.key(name) in known, f"--hf-publish {name}: name one of the run's flags or --env-kwargs")
    return set(map(flag_grid.key, names))


def _shared_config(folder: Path, config: dict[str, Any], publish: Sequence[str]) -> dict[str, Any]:
    copy = script_copies.last_copy(folder, config)
    public = _STOCK_TEXTS | withholding.texts_in(copy.read_bytes() if copy else b"")
    flags = {name: x for name, x in config["args"].items() if name not in _PRIVATE}
    shown, withheld = withholding.split(flags, public, asked_for(publish, flags))
    if withheld:
        names = " ".join(name.removeprefix("env_kwargs.") for name in withheld)
        print(f"These values stay here, unless --hf-publish names them: {names}", file=sys.stderr)
    kept = {key: x for key, x in config.items() if key in _OF_THE_CONFIG}
    return kept | {"args": shown, "withheld": withheld, "run_key": None}


def _shared_log(path: Path) -> bytes:
    """An event file without its table of flags."""
    writer = RecordWriter(kept := io.BytesIO())
    try:
        for record in event_records.records(path):
            if b"hyperparameters/text_summary" not in record:
                writer.write(record)
    except (EOFError, event_records.UnreadableError):
        raise UserError(f"{path} is damaged; restore it, or move it out of the folder") from None
    return kept.getvalue()


def _chosen_flags(flags: dict[str, Any], script: ModuleType) -> dict[str, Any]:
    """Those that differ from what the script and its presets would give, under the script's names for them."""
    known = cli.known_flags(script.Args, flags)
    usual = vars(script.Args())
    for values in script.presets(script.Args(**known)).values():
        usual |= values
    usual = json.loads(json.dumps(usual))
    return {name: x for name, x in known.items() if x != usual[name] or name in ("env_id", "seed")}


def command(path: str, flags: dict[str, Any], script: ModuleType | None) -> str:
    """The command that trains with these flags. Without the script's module, it spells out all of them."""
    chosen = _chosen_flags(flags, script) if script else flags
    shown = {name: x for name, x in chosen.items() if name not in _PRIVATE | cli.ONE_OFF}
    as_words = {name: json.dumps(x) if isinstance(x, dict) else x for name, x in shown.items()}
    return shlex.join(["python", path, *flag_grid.words(as_words)])


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def _text(words: str) -> str:
    """Markdown that reads as `words`."""
    return re.sub(r"([\\`*_\[\]<>&#|~$])", r"\\\1", " ".join(words.split()))


def _header(config: dict[str, Any], score: float | None) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    env_id = config["args"]["env_id"]
    tags = [env_id, "deep-reinforcement-learning", "reinforcement-learning", "custom-implementation"]
    task = "reinforcement-learning"
    dataset = re.sub(r"[^\w.-]", "-", env_id, flags=re.ASCII)  # the Hub refuses any other id
    results = None if score is None else [EvalResult(task, dataset, env_id, "mean_reward", f"{score:.2f}", task)]
    data = ModelCardData(library_name="cleanrl-fast", tags=tags, model_name=config["algorithm"], eval_results=results)
    return f"---\n{data.to_yaml()}\n---"


def _card(folder: Path, config: dict[str, Any], names: set[str], repository: str, module: ModuleType | None) -> str:
    result = json.loads((folder / "result.json").read_bytes())
    score = result["eval_return"]
    found = (
        "It was not evaluated." if score is None else f"Its mean return without exploration noise is **{score:.2f}**."
    )
    stock = script_copies.stock(folder, config)
    script = config["script_copy"] if config.get("script_copy") in names else config["script"]
    play = ["python", "-m", "cleanrl_utils.enjoy", f"hf://{repository}", *([] if stock else ["--script", script])]
    load = f"policy.load({f'hf://{repository}'!r}{'' if stock else f', script={script!r}'})"
    gone = config["args"].keys() - cli.known_flags(module.Args, config["args"]).keys() if module else set()
    lacking = sorted(gone - _PRIVATE - cli.ADJUSTABLE)
    sections = [
        _header(config, score),
        f"# {_text(config['algorithm'])} on {_text(config['args']['env_id'])}",
        f"A policy trained with cleanrl-fast for {result['steps']:,} transitions. {found}",
        f'<video src="/{repository}/resolve/main/replay.mp4" controls></video>' if "replay.mp4" in names else "",
        "## Play it",
        "" if stock else f"A modified script trained it. Download {_text(script)} and read it before you run it.",
        _fenced(shlex.join(play), "bash"),
        _fenced(f"from cleanrl_utils import policy\n\nact = {load}\naction = act(observation)", "python"),
        "## Train it",
        _fenced(command(f"cleanrl/{stock.name}" if stock else config["script"], config["args"], module), "bash"),
        f"The run also recorded {_text(', '.join(lacking))}, which that script lacks." if lacking else "",
        f"The values of {_text(', '.join(config['withheld']))} are not published." if config["withheld"] else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def files(folder: Path, repository: str, script: ModuleType | None, publish: Sequence[str] = ()) -> dict[str, bytes]:
    """The content of each file of the repository. `script` is the module that trained the run, if it is at hand."""
    config = run_folder.read_config(folder, "the run")
    require((folder / "result.json").exists(), f"{folder} is not finished; finish it with --resume first")
    run_folder.read(folder, "policy")
    flags = config["args"]
    config = _shared_config(folder, config, publish)
    paths = [folder / name for name in ("result.json", "policy.npz", "policy.onnx", run_folder.ROBOT)]
    paths += filter(None, [script_copies.last_copy(folder, config)])
    content = {path.name: path.read_bytes() for path in paths if path.exists()}
    content["config.json"] = json.dumps(config, indent=2).encode()
    if b"pkg.torch.onnx.stack_trace" in content.get("policy.onnx", b""):
        del content["policy.onnx"]
        print("policy.onnx holds local paths, so is left out. --evaluate RUN --export-onnx renews it.", file=sys.stderr)
    content |= {path.name: _shared_log(path) for path in folder.glob("events.out.tfevents.*")}
    if videos := list(folder.glob("videos/[!.]*.mp4")):
        content["replay.mp4"] = max(videos, key=os.path.getmtime).read_bytes()
    else:
        print("The run has no video for its card. --evaluate RUN --capture-video makes one.", file=sys.stderr)
    card = _card(folder, config, set(content), repository, script)
    if flags.get("init_from") or flags.get("checkpoint_path"):
        card += "\nIt began from another run's weights, which this command does not.\n"
    return content | {"README.md": card.encode()}
