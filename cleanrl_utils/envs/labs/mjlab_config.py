"""An mjlab task's config: finding it by its id, and applying --env-kwargs."""

import dataclasses
import difflib
import importlib.util
import math
import os
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import require

_OURS = {"scene.num_envs": "--num-envs", "seed": "--seed", "auto_reset": "the bridge"}


def load(env_id: str) -> Any:
    """A new copy of the config that the task registers for training."""
    remedy = "in the cleanrl-fast checkout run `make mjlab`, and use .venv-mjlab/bin/python"
    require(importlib.util.find_spec("mjlab"), f"--env-id {env_id} needs mjlab, in an environment of its own; {remedy}")
    has_jit = hasattr(importlib.import_module("torch").jit, "script")
    require(has_jit, f"--env-id {env_id}: mjlab calls torch.jit.script, which this torch has dropped; {remedy}")
    import warp
    from mjlab.tasks import registry

    if os.environ.get("MJLAB_WARP_QUIET") != "0":
        warp.config.log_level = warp.LOG_WARNING  # or each kernel that is loaded gets a line on standard output

    name = env_id.removeprefix("mjlab/")
    tasks = registry.list_tasks()
    close = ", ".join(difflib.get_close_matches(name, tasks) or tasks)
    require(name in tasks, f"--env-id {env_id} is not an mjlab task; did you mean {close}?")
    return registry.load_env_cfg(name)


def _entries(node: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(node):
        return vars(node)
    return node if isinstance(node, dict) else {}


def _fits(own: Any, value: Any) -> bool:
    if isinstance(own, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(own) and all(map(_fits, own, value))
    if type(own) in (int, float):
        return type(value) in (int, float) and math.isfinite(value)
    return own is None or type(value) is type(own)


def override(config: Any, changes: dict[str, Any]) -> None:
    """Each key is a path through the config, such as rewards.pose.weight. None takes a term out of its dict."""
    for path, value in changes.items():
        require(path not in _OURS, f"--env-kwargs: {path} is set by {_OURS.get(path)}")
        parent = own = config
        for key in path.split("."):
            known = ", ".join(map(str, _entries(own))) or "nothing"
            require(key in _entries(own), f"--env-kwargs: the task has no {path}. In place of {key} it has {known}")
            parent, own = own, _entries(own)[key]
        if value is None and isinstance(parent, dict) and dataclasses.is_dataclass(own):
            del parent[key]
            continue
        like = "one of its fields" if _entries(own) else f"a value like {own!r}"
        require(_fits(own, value), f"--env-kwargs: {path} cannot be {value!r}; give {like}")
        _entries(parent)[key] = tuple(value) if isinstance(own, tuple) else value


def check(config: Any, env_id: str) -> None:
    """Refuse what no script can train, before the simulator is compiled."""
    is_whole = isinstance(config.decimation, int) and config.decimation > 0
    require(is_whole, "--env-kwargs: decimation must be a whole number above 0")
    require(config.sim.mujoco.timestep > 0, "--env-kwargs: sim.mujoco.timestep must be above 0")
    others = ", ".join(sorted(config.observations.keys() - {"actor", "critic"}))
    require(not others, f"--env-id {env_id} observes {others}; the scripts read only the vectors actor and critic")
    for name, command in config.commands.items():
        if hasattr(command, "motion_file"):
            remedy = f"give --env-kwargs commands.{name}.motion_file=FILE.npz, made by mjlab's csv_to_npz"
            missing = f"has no motion to track at {command.motion_file!r}"
            require(Path(command.motion_file).is_file(), f"--env-id {env_id} {missing}; {remedy}")
