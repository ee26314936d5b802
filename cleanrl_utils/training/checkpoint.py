"""A script's state and policy, as the contents of checkpoint.npz and policy.npz."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils import evaluation, storage
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.replay import Ring
from cleanrl_utils.storage import capturing
from cleanrl_utils.storage.attributes import Attributes, unbuildable
from cleanrl_utils.training.variables import Variables, script_frame


def _is_finite(array: Any) -> bool:
    if hasattr(array, "is_cpu") and not (array.is_cpu and array.element_size() > 2):
        return bool(array.isfinite().all())
    return bool(np.isfinite(np.asarray(array)).all())  # several times as quick as torch, on a small tensor


class WarmStart(NamedTuple):
    """Under --init-from a run takes all of another's state but its envs, replay, generators, optimisers and `fresh`."""

    fresh: tuple[str, ...] = ()  # whole dotted names in the state, without "modules."
    same: tuple[str, ...] = ()  # flags that must be as the other run had them
    algorithms: tuple[str, ...] = ()  # those whose runs fit, beside the script's own


class Checkpoint:
    """It follows the variables of `script`'s running function, and does not look into the `ignored` objects."""

    def __init__(self, script: str, state: dict[str, Any], policy: Any, ignored: Iterable[object]) -> None:
        self.variables = Variables(script_frame(script), state, policy)
        self.attributes = Attributes(lambda: self.state, self.entries, ignored)
        self.of_policy = evaluation.attributes(lambda: self.variables.policy, ignored)
        self.has_lost = False  # whether the state has gained an object that --resume could not rebuild

    @property
    def state(self) -> dict[str, Any]:
        return self.variables.state

    def entries(self) -> dict[str, Any]:
        return capturing.joined(self.state)

    def require_savable(self) -> None:
        require("run" not in self.state, "the state's name 'run' is taken; choose another")
        for name, value in self.state.items():
            require(capturing.is_mutable(value), f"the state's {name!r} cannot be restored in place: keep it in a dict")
        for what in self.attributes.unsavable():
            remedy = "keep its state in numbers or arrays, or give its holder state_dict and load_state_dict"
            raise UserError(f"the state's {what} cannot be saved; {remedy}")

    def require_room(self, folder: Path, copies: int, save_replay: bool) -> None:
        """For the full replay buffers, beside the checkpoint that they replace. `folder` may already hold one."""
        rings = [value for value in self.state.values() if isinstance(value, Ring)]
        full = sum(ring.bytes * copies for ring in rings)
        replaced = full if save_replay else sum(min(ring.bytes * copies, ring.largest_saved) for ring in rings)
        there = sum(path.stat().st_size for path in folder.glob("checkpoint.npz"))
        needed = full + max(0, replaced - there)
        broken_off = sum(path.stat().st_size for path in folder.glob(".checkpoint.npz.partial"))  # it is written over
        free = storage.free_bytes(folder) + broken_off
        sizes = f"the replay buffer's checkpoints need {needed / 1e9:,.1f} GB and {folder} has {free / 1e9:,.1f}"
        require(needed <= free, f"{sizes}; check the disk's space, lower --buffer-size, or give --no-save-model")

    def weights(self) -> dict[str, Any]:
        """The arrays of the state's "modules"."""
        self.variables.follow()
        captured = capturing.capture(self.entries().get("modules", {}))
        return {name: x for name, x in captured.items() if capturing.is_array(x)}

    def nonfinite_weights(self) -> set[str]:
        return {name for name, x in self.weights().items() if not _is_finite(x)}

    def capture(self, copies: int, save_replay: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The checkpoint's state and the policy's file. `copies` is how many processes each have such a state."""
        self.variables.follow()
        self.variables.follow_policy()
        attributes = self.attributes.state_dict()
        if attributes["lost"] and not self.has_lost:
            self.has_lost = True
            what = unbuildable(attributes["lost"][0])
            print(f"{what}. To --resume, the script must make it before the run starts.", file=sys.stderr)
        saved: dict[str, Any] = {"run": {"attributes": attributes}}
        for name, value in self.entries().items():
            if isinstance(value, Ring):
                saved[name] = value.state_dict(rows=save_replay or value.filled_bytes * copies <= value.largest_saved)
            else:
                saved[name] = capturing.capture(value)
        policy = self.variables.policy
        weights = policy.state_dict() if hasattr(policy, "state_dict") else policy()
        return saved, {"state": weights, "attributes": self.of_policy.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        if "attributes" in saved["run"]:
            self.attributes.load_state_dict(saved["run"]["attributes"])
        for name, value in self.entries().items():
            if name in saved:
                require(capturing.restore(value, saved[name]) is value, f"the state's {name!r} has another shape")
            elif capturing.capture(value) is not None:
                print(f"The checkpoint has no {name!r}, so that starts afresh.")
        for name, weight in self.weights().items():
            restored = capturing.same(weight, saved["modules"].get(name, weight))
            require(restored, f"{name} shares its memory with another weight, which it did not when it was saved")
