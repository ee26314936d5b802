"""The engine `warp`. MuJoCo Warp keeps its own arrays, and all substeps of all envs are one CUDA graph.

Its buffers for contacts and constraints are of a fixed size. A call that fills one is made again with twice the room,
so no contact is ever lost.
"""

from operator import attrgetter
from typing import Any

import mujoco
import warp as wp
from jax import Array
from mujoco.mjx.third_party import mujoco_warp

from cleanrl_utils.envs.playground.physics import Layout
from cleanrl_utils.errors import require

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # or it prints a line for each of a hundred kernels

Full = mujoco_warp.OverflowType
FIRST_ROOM = {"contacts": 16, "constraints": 64, "matches": 64}  # for each env; the matches are a contact sensor's
_TOO_LITTLE = {
    "contacts": Full.BROADPHASE | Full.NARROWPHASE | Full.CCD,
    "constraints": Full.NEFC | Full.NJMAX_NNZ,
    "matches": Full.CONTACT_MATCH,
}
_MOST_ROOM = 8192
_QUATERNIONS = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat", "site_xmat": "site_xquat"}
Rows: Any = wp.array2d(dtype=float)
Quaternions: Any = wp.array2d(dtype=wp.quat)
Switches: Any = wp.array2d(dtype=bool)
Flags: Any = wp.array(dtype=int)
kernel = wp.kernel(enable_backward=False)


@kernel
def _take(rows: Rows, start: int, field: Rows) -> None:
    env, i = wp.tid()  # type: ignore[misc]
    field[env, i] = rows[env, start + i]


@kernel
def _take_switches(rows: Rows, start: int, field: Switches) -> None:
    env, i = wp.tid()  # type: ignore[misc]
    field[env, i] = rows[env, start + i] > 0.0


@kernel
def _give(rows: Rows, start: int, field: Rows) -> None:
    env, i = wp.tid()  # type: ignore[misc]
    rows[env, start + i] = field[env, i]


@kernel
def _give_matrices(rows: Rows, start: int, field: Quaternions) -> None:
    env, i = wp.tid()  # type: ignore[misc]
    q = field[env, i]
    matrix = wp.quat_to_matrix(wp.quat(q[1], q[2], q[3], q[0]))  # MuJoCo has w first, and Warp last
    for k in range(9):
        rows[env, start + 9 * i + k] = matrix[k // 3, k % 3]  # type: ignore[index]


@kernel
def _gather_flags(flags: Flags, joint: Flags) -> None:
    if flags[wp.tid()] != 0:
        wp.atomic_or(joint, 0, flags[wp.tid()])


class _Worlds:
    """The arrays and graphs for one number of envs, on the current device."""

    def __init__(self, model: mujoco.MjModel, layout: Layout, count: int, room: dict[str, int]) -> None:
        self.layout = layout
        self.room = dict(room)
        self.model = mujoco_warp.put_model(model, {name: count for name, *_ in layout.varied if "." not in name})
        self.model.opt.warn_overflow = 0
        self.model.opt.contact_sensor_maxmatch = room["matches"]
        for name in (name.removeprefix("opt.") for name, *_ in layout.varied if "." in name):
            setattr(self.model.opt, name, wp.zeros(count, getattr(self.model.opt, name).dtype))
        self.data = mujoco_warp.make_data(model, count, nconmax=room["contacts"], njmax=room["constraints"])
        self.inputs = wp.zeros((count, (layout.inputs + layout.varied)[-1][2]))
        self.outputs = wp.zeros((count, layout.outputs[-1][2]))
        self.flags = wp.zeros(1, int)
        self.flags_on_host = wp.zeros(1, int, device="cpu", pinned=wp.get_device().is_cuda)
        self.graphs: dict[int, Any] = {}

    def move(self, rows: Any, start: int, stop: int, field: Any, kernel: Any) -> None:
        """Between some columns of `rows` and a field, which is seen as plain numbers."""
        if kernel in (_take, _give):
            field = wp.array(ptr=field.ptr, dtype=float, shape=(len(rows), stop - start), device=field.device)
        wp.launch(kernel, field.shape, [rows, start, field])

    def launch(self, substeps: int) -> None:
        for name, start, stop in self.layout.inputs:
            kernel = _take_switches if name == "eq_active" else _take
            self.move(self.inputs, start, stop, getattr(self.data, name), kernel)
        for name, start, stop in self.layout.varied:
            self.move(self.inputs, start, stop, attrgetter(name)(self.model), _take)
        self.data.overflow.zero_()
        for call in [mujoco_warp.step] * substeps or [mujoco_warp.forward]:
            call(self.model, self.data)
        for name, start, stop in self.layout.outputs:
            kernel = _give_matrices if name in _QUATERNIONS else _give
            self.move(self.outputs, start, stop, getattr(self.data, _QUATERNIONS.get(name, name)), kernel)
        self.flags.zero_()
        wp.launch(_gather_flags, len(self.inputs), [self.data.overflow, self.flags])

    def run(self, inputs: Any, outputs: Any, substeps: int) -> int:
        """Returns Warp's flags, of all envs together."""
        wp.copy(self.inputs, inputs)
        if substeps in self.graphs:
            wp.capture_launch(self.graphs[substeps])
        else:
            self.launch(substeps)
            if inputs.device.is_cuda:  # its kernels have now been compiled
                with wp.ScopedCapture(force_module_load=False) as capture:
                    self.launch(substeps)
                self.graphs[substeps] = capture.graph
        wp.copy(outputs, self.outputs)
        wp.copy(self.flags_on_host, self.flags)  # `numpy` would also wait for torch's stream
        if inputs.device.is_cuda:
            wp.synchronize_stream()
        return int(self.flags_on_host.numpy()[0])


class WarpEngine:
    def __init__(self, model: mujoco.MjModel, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self.room = dict(FIRST_ROOM)
        self.worlds: dict[tuple[int, str], _Worlds] = {}

        def simulate(inputs: Rows, substeps: int, outputs: Rows) -> None:
            self.simulate(inputs, outputs, substeps)

        self.call = wp.jax_callable(simulate, graph_mode=wp.JaxCallableGraphMode.NONE)

    def __call__(self, rows: Array, substeps: int) -> Array:
        return self.call(rows, substeps, output_dims=(len(rows), self.layout.outputs[-1][2]))[0]

    def simulate(self, inputs: Any, outputs: Any, substeps: int) -> None:
        key = len(inputs), inputs.device.alias
        while True:
            if key not in self.worlds or self.worlds[key].room != self.room:
                self.worlds.pop(key, None)  # the old one must go first: there may not be room for both
                self.worlds[key] = _Worlds(self.model, self.layout, len(inputs), self.room)
            flags = self.worlds[key].run(inputs, outputs, substeps)
            full = [name for name, signs in _TOO_LITTLE.items() if flags & signs]
            if not full:
                return
            for name in full:
                self.room[name] *= 2
                require(self.room[name] <= _MOST_ROOM, f"an env has over {_MOST_ROOM} {name}; use --env-backend jax")
