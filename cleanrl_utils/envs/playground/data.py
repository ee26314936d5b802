"""What a task gets in place of `mjx.Data` when another engine runs its physics: the state, and the fields it reads."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco import mjx

from cleanrl_utils.envs.playground import NeedsMjx

STATE = ("time", "qpos", "qvel", "act", "history", "plastic", "qacc_warmstart", "ctrl", "mocap_pos", "mocap_quat")
CONTROLS = ("qfrc_applied", "xfrc_applied", "eq_active")  # inputs too, but only of a task that uses them
_UNOFFERED = ("_impl", "plugin_state", "userdata", "qfrc_inverse")
OFFERED = tuple(field.name for field in dataclasses.fields(mjx.Data) if field.name not in _UNOFFERED)

_recorders: list[set[str]] = []


@contextmanager
def recording() -> Iterator[set[str]]:
    """Yield a set, which gets the name of each field that is read or replaced in here."""
    _recorders.append(set())
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


@jax.tree_util.register_pytree_with_keys_class
class Data:
    """To use a field that it does not hold is an error, so no value is ever stale."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    @classmethod
    def initial(cls, model: mujoco.MjModel, names: set[str]) -> "Data":
        """As `mjx.make_data`: the model's defaults, with zeros for all that is derived from them."""
        own = mujoco.MjData(model)
        fields = {}
        for name in filter(names.__contains__, OFFERED):
            value = np.asarray(getattr(own, name), bool if name == "eq_active" else np.float32)
            value = value if name in STATE + CONTROLS else np.zeros_like(value)
            fields[name] = jnp.asarray(value.reshape(len(value), 3, 3) if name.endswith("mat") else value)
        return cls(fields)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("__") or not (name in mjx.Data.__dataclass_fields__ or hasattr(mjx.Data, name)):
            raise AttributeError(f"a task's data has no field {name}")
        if name not in self.fields:
            reason = "no `reset` or `step` of the env reads it" if name in OFFERED else "only MJX has it"
            raise NeedsMjx(f"data.{name} is not brought from the simulator, since {reason}")
        for names in _recorders:
            names.add(name)
        return self.fields[name]

    def replace(self, **changes: Any) -> "Data":
        for name in changes:
            getattr(self, name)
        return Data(self.fields | changes)

    def tree_replace(self, changes: dict[str, Any]) -> "Data":
        return self.replace(**changes)

    def where(self, condition: Array, other: "Data") -> "Data":
        return jax.tree.map(lambda own, others: jnp.where(condition, others, own), self, other)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in self.fields.items()], tuple(self.fields)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Data":
        return cls(dict(zip(names, values, strict=True)))
