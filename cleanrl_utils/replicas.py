"""A pure JAX training step, run side by side: for several seeds on one device, or for one seed on several devices."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from cleanrl_utils import cli, jax_setup
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder
from cleanrl_utils.training import Run, WarmStart
from cleanrl_utils.training.run import iterate


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _part(tree: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def _replicated(function: Callable[..., Any], seeds: int, devices: list[Any], compiled: bool) -> Callable[..., Any]:
    """`function(schedule, state, learning_rate)` over the state's leading axis."""

    def once(schedule: Any, state: Any, learning_rate: Any) -> Any:
        return jax.tree.map(lambda x: x[None], function(schedule, jax.tree.map(lambda x: x[0], state), learning_rate))

    axes = (None, 0, None)
    if len(devices) > 1:
        return jax.pmap(function, "devices", in_axes=axes, devices=devices, donate_argnums=1)
    mapped = jax.vmap(function, axes) if seeds > 1 else once
    return jax.jit(mapped, donate_argnums=1) if compiled else jax.disable_jit()(mapped)


class _Agent:
    """One seed's agent, as a run saves it."""

    def __init__(self, replicas: "Replicas", index: int) -> None:
        self.replicas = replicas
        self.rows = slice(index * len(replicas.devices), (index + 1) * len(replicas.devices))

    def value(self) -> Any:
        return _part(self.replicas.state.agent, self.rows.start)

    def state_dict(self) -> dict[str, Any]:
        return jax_setup.to_arrays(self.value())

    def load_state_dict(self, arrays: dict[str, Any]) -> None:
        self.fill(self.replicas.state.agent, jax_setup.from_arrays(self.value(), arrays))

    def fill(self, whole: Any, own: Any) -> None:
        """Until the first step, the state is in NumPy arrays."""
        for column, rows in zip(jax.tree.leaves(whole), jax.tree.leaves(own), strict=True):
            column[self.rows] = rows


class _Own(_Agent):
    """The rest of its state, which differs from device to device."""

    run: Run

    def value(self) -> Any:
        return _part(self.replicas.state[1:], self.rows)

    def load_state_dict(self, arrays: dict[str, Any]) -> None:
        devices = range(len(self.replicas.devices))
        if len(next(iter(arrays.values()))) == len(devices):
            own = jax_setup.from_arrays(self.value(), arrays)
        else:
            print("The number of devices has changed: the learner goes on exactly, with new episodes.")
            own = _stacked([self.replicas.initial_state(self.run.args.seed, i, self.run.step)[1:] for i in devices])
        self.fill(self.replicas.state[1:], own)


class Replicas:
    """The state is a named tuple whose first field, `agent`, is the same on all of a seed's devices."""

    def __init__(self, args: Any, devices: list[Any]) -> None:
        self.args = args
        self.settings = settings = Settings.of(args)
        self.seeds = [replace(args, seed=settings.seed + i) for i in range(settings.num_seeds)]
        if settings.resume:
            self.seeds = [replace(args, seed=x, resume=str(path)) for x, path in run_folder.companions(settings.resume)]
        self.devices = devices if len(self.seeds) == 1 and settings.compile else devices[:1]
        self.require_shared("num_envs", settings.num_envs)

    def require_shared(self, name: str, size: int) -> None:
        """Refuse a flag's size that the devices cannot share out evenly."""
        require(size % len(self.devices) == 0, f"{cli.flag(name)} must be a multiple of {len(self.devices)} devices")

    def build(self, initial_state: Callable[..., Any], iteration: Callable[..., Any], sim: Any) -> None:
        """`initial_state(seed, device, *entropy)` and `iteration(state, learning_rate)` also get `sim` and `args`."""
        self.sim = sim
        if not self.settings.compile:
            sim.compile_physics()
        self.initial_state = partial(initial_state, sim=sim, args=self.args)
        self.state = _stacked([self.initial_state(x.seed, i) for x in self.seeds for i in range(len(self.devices))])
        transform = partial(_replicated, seeds=len(self.seeds), devices=self.devices, compiled=self.settings.compile)
        self.iteration = jax_setup.Compiled(iteration, self.args, transform, {"sim": sim})

    @contextmanager
    def runs(
        self,
        algorithm: str,
        script: str,
        state: dict[str, Any],
        policy_of: Callable[[Any], Any],
        total: int,
        warm_start: WarmStart | None = None,
    ) -> Iterator[list[Run]]:
        """A run for each seed. The first is opened last, so that it gets the stop signal; it has the launcher's key."""
        setup: dict[str, Any] = {"device": ",".join(map(str, self.devices)), "backend": self.sim.backend}
        setup |= {"time_limit": self.sim.time_limit, "spaces": self.sim.spaces()}
        if len(self.seeds) > 1 and not self.settings.resume:
            setup["group"] = uuid.uuid4().hex[:12]
        self.all: list[Run] = []
        for index, args in enumerate(self.seeds):
            agent = _Agent(self, index)
            own = _Own(self, index)
            policy = partial(lambda agent: jax_setup.to_arrays(policy_of(agent.value())), agent)
            keyless = {"run_key": None} if index else {}
            own.run = Run(
                args,
                algorithm,
                script,
                {"modules": agent, "own": own, **state},
                policy,
                total,
                warm_start,
                **setup,
                **keyless,
            )
            self.all.append(own.run)
        with ExitStack() as stack:
            for run in reversed(self.all):
                stack.enter_context(run)
            yield self.all

    def iterations(self, checkpoint_interval: int) -> Iterator[float]:
        """As `Run.iterations`."""
        first = self.all[0]
        for progress in iterate(self.all, checkpoint_interval):
            vars(self.args).update(vars(first.args))  # flags that an earlier process had changed
            yield progress
            for run in self.all:
                vars(run.args).update(vars(self.args), seed=run.args.seed, resume=run.args.resume)

    def step(self, learning_rate: float) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each seed's `info`, in order of transition, and its metrics."""
        self.sim.require_unchanged()
        self.state, infos, metrics = self.iteration(self.state, np.float32(learning_rate))
        results = []
        for run in self.all:
            rows = run.state["modules"].rows
            info = jax.tree.map(lambda x: x.swapaxes(0, 1) if x.ndim > 1 else x, _part(infos, rows))
            results.append((info, _part(metrics, rows.start)))
        return results

    def agent(self, run: Run) -> Any:
        return run.state["modules"].value()
