"""A Playground task's own code on another engine than MJX.

While the task is traced, its calls of MJX become calls of the engine. Each takes all envs and all substeps at once, as
one array with a row for each env. It writes the whole state in and reads it back, so it is a pure function.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco import mjx
from mujoco.batch import MODEL_FIELDS

from cleanrl_utils import machine
from cleanrl_utils.envs.playground import NeedsMjx, data, models
from cleanrl_utils.envs.playground.data import Data

with machine.hiding("torch"):  # which Playground would import, for a wrapper of its own
    from mujoco_playground._src import mjx_env

Columns = tuple[tuple[str, int, int], ...]  # each field's name, and where it starts and stops in a row


class Layout(NamedTuple):
    inputs: Columns  # of the data...
    varied: Columns  # ...followed, in the same row, by the model's fields that differ between envs
    outputs: Columns


Engine = Callable[[Array, int], Array]  # rows, substeps -> rows. With 0 substeps it is `forward`


def _columns(arrays: dict[str, Any], start: int = 0) -> Columns:
    stops = start + np.cumsum([np.size(x) for x in arrays.values()], dtype=int)
    return tuple(
        (name, int(stop - np.size(x)), int(stop)) for (name, x), stop in zip(arrays.items(), stops, strict=True)
    )


def _row(arrays: dict[str, Any]) -> Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in arrays.values()])


def _over_all_axes(call: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Under `vmap`, however deep, `call` still gets one array [env, column]."""

    @jax.custom_batching.custom_vmap
    def batched(rows: Array) -> Array:
        return call(rows)

    @batched.def_vmap
    def merged(size: int, _: object, rows: Array) -> tuple[Array, bool]:
        results = batched(rows.reshape(-1, rows.shape[-1]))
        return results.reshape(size, -1, results.shape[-1]), True

    return batched


class Physics:
    """The physics of one env, since a process may hold others on other engines."""

    def __init__(self, env: Any, make_engine: Callable[[mujoco.MjModel, Layout], Engine]) -> None:
        self.env = env
        self.stock = env.mjx_model
        self.model = models.as_mjx_has_it(env)
        self.engine = functools.cache(lambda layout: make_engine(self.model_for(layout), layout))
        self.names = set(data.OFFERED)
        with self.routed(), data.recording() as used:
            jax.eval_shape(lambda key: env.step(env.reset(key), jnp.zeros(env.action_size)), jax.random.PRNGKey(0))
        self.names = used | set(data.STATE)

    def model_for(self, layout: Layout) -> mujoco.MjModel:
        frames_vary = any(name in models.FRAMES for name, *_ in layout.varied)
        if frames_vary and self.model.dof_simplenum.any():
            return models.without_simple_bodies(self.model, self.env)
        return self.model

    @contextmanager
    def routed(self) -> Iterator[None]:
        """Trace the task in here."""
        calls: dict[str, Any] = {
            "make_data": lambda *_, **__: Data.initial(self.model, self.names),
            "forward": lambda m, d: self.advance(m, d, 0),
            "step": lambda m, d: self.advance(m, d, 1),
        }

        def step(model: mjx.Model, data: Data, action: Array, n_substeps: int = 1) -> Data:
            return self.advance(model, data.replace(ctrl=action), n_substeps)

        with mock.patch.multiple(mjx, **calls), mock.patch.object(mjx_env, "step", step):
            yield

    def varied(self, model: mjx.Model) -> dict[str, Array]:
        """The fields that a randomiser, or the task, has replaced."""
        structures: Any = jax.tree.structure(model), jax.tree.structure(self.stock)
        if structures[0] != structures[1]:
            raise NeedsMjx("the task steps a model of another structure than its `mjx_model`")
        pairs = zip(jax.tree.leaves_with_path(model), jax.tree.leaves(self.stock), strict=True)
        found = {jax.tree_util.keystr(path)[1:]: x for (path, x), stock in pairs if x is not stock and x.size}
        for name, value in found.items():
            if name not in MODEL_FIELDS or value.size != np.size(attrgetter(name)(self.model)):
                raise NeedsMjx(f"the model's {name} cannot differ between envs")
        return found

    def advance(self, model: mjx.Model, before: Data, substeps: int) -> Data:
        if not isinstance(before, Data):
            raise NeedsMjx("the task steps data that it did not make in `reset`")
        fields = {name: x for name, x in before.fields.items() if np.size(x)}
        inputs = {name: x for name, x in fields.items() if name in data.STATE + data.CONTROLS}
        outputs = {name: x for name, x in fields.items() if name not in ("ctrl", *data.CONTROLS)}
        varied = self.varied(model)
        state = _row(inputs)
        layout = Layout(_columns(inputs), _columns(varied, len(state)), _columns(outputs))
        sound = (abs(state) < mujoco.mjMAXVAL).all()  # no engine is given a state that has diverged
        state = jnp.where(sound, state, _row(Data.initial(self.model, set(inputs)).fields))
        call = _over_all_axes(lambda rows: self.engine(layout)(rows, substeps))
        row = jnp.where(sound, call(_row({"state": state} | varied)[None])[0], math.nan)
        after = {name: row[start:stop].reshape(np.shape(outputs[name])) for name, start, stop in layout.outputs}
        return Data(before.fields | after)
