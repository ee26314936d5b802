"""One of the check's runs: the script as `__main__`, with a snapshot of its state after some iterations."""

import json
import runpy
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cleanrl_utils import storage
from cleanrl_utils.check.gradients import Gradients
from cleanrl_utils.storage import capturing, walking
from cleanrl_utils.training import Run

_ENOUGH_ITERATIONS = 4
_ENOUGH_PASSES = 24


class Orders(NamedTuple):
    place: str  # for the snapshots and notes.json
    first_update: int = 0  # the step at which the first iteration that learns ends
    stop: Literal["when learning", "halfway"] | None = None
    nudge: bool = False  # whether to give the first weights a rounding error


def _flat(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, capturing.CONTAINERS) and not isinstance(value, set | frozenset):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{name}.{key}")
    elif capturing.is_torch(value, "Tensor"):
        yield name, value.detach().cpu().double().numpy()
    elif capturing.is_array(value) or isinstance(value, bool | int | float | np.number):
        yield name, np.asarray(value, float)


class Watcher:
    """Of the first run that the script opens, which with several seeds is one of them."""

    def __init__(self, orders: Orders, run: Run) -> None:
        self.orders = orders
        self.run = run
        self.script = run.checkpoint.variables.frame.f_globals  # type: ignore[union-attr]
        self.gradients = None if run.args.compile else Gradients(self.script)
        self.notes: dict[str, Any] = {"first_update": 0, "enough": run.args.total_timesteps}
        self.learning = 0  # iterations so far in which it has learnt
        self.names: dict[int, str] = {}
        self.kept: list[Any] = []  # what `names` has the ids of
        if orders.nudge:
            self.nudge()

    def nudge(self) -> None:
        rng = np.random.default_rng(0)
        modules = capturing.joined(self.run.state)["modules"]
        weights = dict(capturing.capture(modules))
        for name, x in self.run.checkpoint.weights().items():
            if "float" in str(x.dtype):
                factors = 1 + 1e-6 * rng.normal(size=tuple(x.shape))
                weights[name] = x * (x.new_tensor(factors) if hasattr(x, "new_tensor") else factors.astype(x.dtype))
        capturing.restore(modules, weights)

    def began(self) -> None:
        config = json.loads((self.run.folder / "config.json").read_bytes())
        self.notes |= {"folder": str(self.run.folder), "backend": config.get("backend"), "compiled": config["compiled"]}
        self.notes["on_cpu"] = "cpu" in config["device"].lower()
        self.snapshot()

    def iterated(self) -> None:
        run = self.run
        width = run.step - run.began
        if self.orders.stop == "when learning":
            return self.pilot()
        halfway = (self.orders.first_update + run.total - width) // 2
        since = [(run.step - mark) // width for mark in (self.orders.first_update, halfway)]
        if run.step >= run.total or since[0] in (0, 1, 2, 4, 8, 16) or since[1] in (0, 1, 2):
            self.snapshot()
        if self.orders.stop == "halfway" and run.step >= halfway:
            self.snapshot()
            signal.raise_signal(signal.SIGTERM)

    def pilot(self) -> None:
        assert self.gradients
        if self.gradients.passes:
            self.learning += 1
            self.notes["first_update"] = self.notes["first_update"] or self.run.step
        if self.learning >= _ENOUGH_ITERATIONS and self.gradients.passes >= _ENOUGH_PASSES:
            unit = max(1, round(self.run.total / self.run.args.total_timesteps))  # some scripts count iterations
            self.notes["enough"] = self.run.step // unit
            signal.raise_signal(signal.SIGTERM)

    def snapshot(self) -> None:
        run = self.run
        run.checkpoint.variables.follow()
        places = run.checkpoint.attributes.places()
        optimisers = [walking.dotted(route) + "." for route, x in places.items() if walking.is_optimiser(x.value)]
        state = {name: value for name, value in capturing.joined(run.state).items() if value is not run.envs}
        attributes = {walking.dotted(route): x for route, x in run.checkpoint.attributes.state_dict()["values"].items()}
        values = dict(pair for key, x in (capturing.capture(state) | attributes).items() for pair in _flat(x, key))
        parameters = {
            walking.dotted(route) for route, x in places.items() if capturing.is_torch(x.value, "nn.Parameter")
        }
        learnt = parameters | {f"modules.{name}" for name in run.checkpoint.weights()}
        groups: dict[str, dict[str, np.ndarray]] = {"weights": {}, "rest": {}}
        for name, value in values.items():
            is_weight = name in learnt and not name.startswith(tuple(optimisers))
            groups["weights" if is_weight else "rest"][name.removeprefix("modules.")] = value
        storage.save_tree(Path(self.orders.place, f"{run.step}.npz"), groups)
        self.name_parameters(places)

    def name_parameters(self, places: dict[walking.Route, walking.Place]) -> None:
        """Those that the state leaves out are named after the script's variables."""
        modules = {
            name: x for name, x in self.run.checkpoint.variables.held.items() if capturing.is_torch(x, "nn.Module")
        }
        found = [(f"{name}.{key}", x) for name, module in modules.items() for key, x in module.named_parameters()]
        found += [(name, x) for name, x in self.run.checkpoint.variables.held.items()]
        found += [(walking.dotted(route).removeprefix("modules."), place.value) for route, place in places.items()]
        for name, value in found:
            if capturing.is_torch(value, "nn.Parameter") and id(value) not in self.names:
                self.names[id(value)] = name
                self.kept.append(value)

    def write_notes(self) -> None:
        if self.gradients:
            self.notes |= {"with_gradient": self.gradients.count(), "unmoved": self.gradients.unmoved(self.names)}
        storage.write_json(Path(self.orders.place, "notes.json"), self.notes)


def main(orders: Orders, script: str, flags: list[str]) -> None:
    start, end_iteration = Run.begin, Run.end_iteration
    watchers: list[Watcher] = []

    def watched_start(run: Run) -> None:
        is_first = not watchers
        if is_first:
            watchers.append(Watcher(orders, run))
        start(run)
        if is_first:
            watchers[0].began()

    def watched_end(run: Run, *inputs: Any, **keywords: Any) -> None:
        end_iteration(run, *inputs, **keywords)
        if run is watchers[0].run:
            watchers[0].iterated()

    Run.begin, Run.end_iteration = watched_start, watched_end  # type: ignore[method-assign, assignment]
    sys.argv = [script, *flags]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        for watcher in watchers:
            watcher.write_notes()


if __name__ == "__main__":
    main(Orders(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3:])
