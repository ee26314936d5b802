"""The engine `mujoco`: C MuJoCo, on all cores. Its results do not depend on their number."""

import functools
from typing import Any

import jax
import mujoco
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from mujoco.batch import Batch, SimulationError

from cleanrl_utils import machine
from cleanrl_utils.envs.playground.physics import Layout

_WEIGHTS = ("body_invweight0", "dof_invweight0", "tendon_invweight0")  # MJX keeps these when masses change
_DIVERGED = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]


class _Sims:
    """The simulations for one number of envs."""

    def __init__(self, model: mujoco.MjModel, layout: Layout, count: int) -> None:
        self.model = model
        self.layout = layout
        self.batch = Batch(model, count, machine.cores())
        self.inputs = [(self.batch.bind(name), start, stop) for name, start, stop in layout.inputs]
        self.outputs = [self.batch.bind(name) for name, *_ in layout.outputs]
        self.models = np.zeros(0)  # the varied fields, as they were last written

    def set_models(self, rows: np.ndarray) -> None:
        models = rows[:, self.layout.varied[0][1] :]
        if np.array_equal(models, self.models):
            return
        self.models = models.copy()
        self.write_models(rows)
        self.batch.set_const()  # C MuJoCo has the mass matrix of a simple body ready made
        for name in _WEIGHTS:
            self.batch.expand(name)[:] = getattr(self.model, name)
        self.write_models(rows)

    def write_models(self, rows: np.ndarray) -> None:
        for name, start, stop in self.layout.varied:
            field = self.batch.expand(name)
            field[:] = rows[:, start:stop].reshape(field.shape)

    def run(self, rows: np.ndarray, substeps: int) -> np.ndarray:
        if self.layout.varied:
            self.set_models(rows)
        for field, start, stop in self.inputs:
            field[:] = rows[:, start:stop].reshape(field.shape)
        self.batch.warning[:] = 0
        failed: list[int] = []
        try:
            self.batch.step(nstep=substeps) if substeps else self.batch.forward()
        except SimulationError as error:
            failed = list(error.ids)
        results = np.concatenate([field.reshape(len(rows), -1) for field in self.outputs], axis=1, dtype=np.float32)
        results[self.batch.warning[:, _DIVERGED, 1].any(1)] = np.nan  # MuJoCo has reset these by itself
        results[failed] = np.nan
        return results


class MujocoEngine:
    def __init__(self, model: mujoco.MjModel, layout: Layout) -> None:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND  # MJX has none either, and finding them takes time
        self.width = layout.outputs[-1][2]
        self.sims = functools.cache(functools.partial(_Sims, model, layout))

    def __call__(self, rows: Array, substeps: int) -> Array:
        def simulate(rows: Any) -> np.ndarray:
            return self.sims(rows.shape[0]).run(np.asarray(rows), substeps)

        def simulate_in_place(context: object, results: Any, rows: Any) -> None:
            np.asarray(results)[:] = simulate(rows)

        results = jax.ShapeDtypeStruct((len(rows), self.width), np.float32)
        if jax.default_backend() != "cpu":
            return jax.pure_callback(simulate, results, rows)
        # pure_callback has XLA's pool copy large inputs, and waits for ever if it is itself running on the only thread.
        return buffer_callback(simulate_in_place, results)(rows)
