"""A trained policy as a plain function, for your own program.

from cleanrl_utils import policy

act = policy.load("runs/Pendulum-v1__rpo_continuous_action__1__1700000000")
action = act(observation)
"""

import importlib.util
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cleanrl_utils import cli, evaluation
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import imports, run_folder, run_spaces, script_copies


def load(run: str | Path, script: str | Path | None = None, sampling: bool = False) -> Callable[..., np.ndarray]:
    """A function from what the env observes, once or as a batch, to the action without noise. It runs on the CPU.

    A policy that was trained with masks needs `act(observation, mask=...)`. One with memory keeps it between calls, and
    clears it for `act(observation, first=True)`, or for the rows of a batch where `first` is true. With `sampling`,
    a softmax policy draws its actions as under --eval-sampling, from torch's generator.

    `run` is a run folder, or `hf://owner/name@revision`. No code is taken from it: if a modified copy of a script
    trained it, give your copy's path as `script`. Bad input raises `cleanrl_utils.errors.UserError`.
    """
    folder = cli.local(str(run))
    config = run_folder.read_config(Path(folder), "the run")
    module = imported(script_copies.find(Path(folder), config, script, "script=PATH"))
    require(hasattr(module, "load_policy"), f"{module.__file__} has no load_policy(folder, args); copy today's from it")
    args = module.parse_args(["--evaluate", folder, "--no-cuda"])
    env_module = imports.module_in(args.env_id)
    require(
        "spaces" in config or not env_module or env_module in sys.modules,
        f"{folder} does not record its env's spaces, so the env must be made: import {env_module} first",
    )
    torch = sys.modules.get("torch")
    with torch.random.fork_rng(devices=[]) if torch else nullcontext():  # a new network draws its first weights
        network = module.load_policy(folder, args)
    spaces = run_spaces.of_run(folder)
    assert spaces
    is_torch = hasattr(network, "named_parameters")
    require(not sampling or (is_torch and "eval_sampling" in vars(args)), "this policy cannot sample its actions")
    keywords = {"sampling": True} if sampling else {}
    forward = evaluation.Player(network.eval(), **keywords) if is_torch else lambda rows, mask, first: network(rows)
    dtype = np.float64 if getattr(network, "takes_float64", False) else np.float32

    def act(observation: Any, mask: Any = None, first: Any = False) -> np.ndarray:
        rows, is_batch = run_spaces.inputs(observation, spaces)
        require(np.isfinite(rows).all(), "the observation has a NaN or infinite value")
        require(
            np.shape(first) in ((), (len(rows),)), "first must be true, false, or one of those for each observation"
        )
        if mask is None and spaces.get("masked") and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if mask is None:
            require(not spaces.get("masked"), "this policy was trained with action masks; call act(observation, mask)")
        else:
            require(Settings.of(args).action_masks is not None, "this policy cannot take an action mask")
            mask = _mask_rows(mask if is_batch else [mask], len(rows), spaces)
        outputs = forward(rows.astype(dtype), mask, np.asarray(first, bool))
        actions = run_spaces.actions(np.asarray(outputs), spaces)
        return actions if is_batch else actions[0]

    return act


def _mask_rows(masks: Any, count: int, spaces: run_spaces.Spaces) -> np.ndarray:
    require(len(masks) == count, "give one mask for each observation")
    try:
        return run_spaces.joined_masks(masks, np.ravel(spaces["action"]["classes"]))
    except UserError as error:
        raise UserError(f"the mask {error}") from None


def imported(path: Path) -> ModuleType:
    if path.parent == script_copies.stock_folder():
        return importlib.import_module(f"cleanrl.{path.stem}")
    spec = importlib.util.spec_from_file_location(f"_script_{uuid.uuid4().hex}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it is run
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    return module
