"""--init-from: another run's weights and statistics, as the start of a new one."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import _state, cli, run_folder
from cleanrl_utils.errors import UserError, require

_BOUNDS = re.compile(r"(^|\.)(low|high|centre|scale|middle|radius|start)$")  # they belong to the env
_SHAPING = re.compile("hidden|blocks|bins|atoms|expansion|cdq|recipe|privileged")  # flags that size a network


def _fresh(modules: Any) -> set[str]:
    """The names of what the new run keeps its own of: the optimisers' state, and the actions' bounds."""
    names = modules.state_dict()
    if not hasattr(modules, "named_modules"):  # JAX
        return {name for name in names if re.match(r"\w*adam\.|bounds\.", name)}
    optimisers = tuple(f"{name}." for name, part in modules.named_modules() if hasattr(part, "descend"))
    bounds = {name for name, _ in modules.named_buffers() if _BOUNDS.search(name)}
    return bounds | {name for name in names if name.startswith(optimisers)}


def _misfit(what: str, config: dict[str, Any], args: Any) -> UserError:
    theirs = {name: x for name, x in config["args"].items() if _SHAPING.search(name) and x != getattr(args, name, x)}
    needed = " ".join(f"{cli.flag(name)} {' '.join(map(str, np.ravel(x)))}" for name, x in theirs.items())
    remedy = f"give {needed}" if needed else "use the same networks, and an env of the same shapes"
    return UserError(f"--init-from {args.init_from} {what}; {remedy}")


def take(state: dict[str, Any], algorithm: str, args: Any) -> None:
    """Fill `state["modules"]`, and any `scaler` of rewards, in whose units the critic has learnt."""
    config = run_folder.read_config(Path(args.init_from), "--init-from")
    siblings = {"ppo", "rpo"}  # they differ only in the loss
    same = config["algorithm"] == algorithm or {config["algorithm"], algorithm} == siblings
    require(same, f"--init-from {args.init_from} was written by another algorithm's script ({config['script']})")
    saved = run_folder._read(Path(args.init_from), "checkpoint")["state"]
    saved = saved | saved.get("ranks", [{}])[0]
    modules = state["modules"]
    own = modules.state_dict()
    fresh = _fresh(modules)
    for name in own.keys() - fresh:
        if name not in saved["modules"]:
            raise _misfit(f"has no {name}", config, args)
        if (shape := saved["modules"][name].shape) != tuple(own[name].shape):
            raise _misfit(f"has a {name} of shape {shape}, not {tuple(own[name].shape)}", config, args)
    if len(saved["modules"]) > len(own):
        raise _misfit("has larger networks", config, args)
    _state.restore(modules, {name: x if name in fresh else saved["modules"][name] for name, x in own.items()})
    if "moments" in state.get("scaler", {}):
        state["scaler"]["moments"] = tuple(saved["scaler"]["moments"])
    if scaler := getattr(state.get("explorer"), "scaler", None):
        _state.restore(scaler, {name: saved["explorer"][f"scaler.{name}"] for name in scaler.state_dict()})
