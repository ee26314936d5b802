"""Saving all that the objects in a state hold beyond their `state_dict`s, or naming what cannot be saved.

Arrays, containers, generators and optimisers are always saved. A plain value is saved once it has changed, so a
constant still comes from the code and the flags. An object cannot be rebuilt, since a run folder never chooses code.
"""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import VectorEnv

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.storage import capturing, walking
from cleanrl_utils.storage.capturing import is_array, is_torch
from cleanrl_utils.storage.walking import Place, Route, dotted, is_data, is_plain

_OF_LEARNING = ("grad", "requires_grad", "training")
_DATA = "data"


class Attributes:
    """`root()` gives what to look in, and `saved_apart()` the things in it that `capturing.capture` is given.

    Without `learning`, it leaves out optimisers, gradients and modes, as a policy does.
    """

    def __init__(
        self,
        root: Callable[[], Any],
        saved_apart: Callable[[], Any] = dict,
        ignored: Iterable[Any] = (),
        learning: bool = True,
    ) -> None:
        self.root = root
        self.saved_apart = saved_apart
        self.ignored = list(ignored)
        self.learning = learning
        places = self.places()
        covered = _covered(saved_apart())
        self.first_kinds = {route: _kind(x.value) for route, x in places.items()}
        self.first_plain = {route: x.value for route, x in places.items() if is_plain(x.value)}
        self.first_shapes = {route: tuple(x.value.shape) for route, x in places.items() if is_array(x.value)}
        self.first_covered = {route for route, x in places.items() if id(x.value) in covered}
        self.awaited: dict[Route, str] = {}  # objects that were swapped in before the run was saved

    def places(self) -> dict[Route, Place]:
        found = {place.route: place for place in walking.walk(self.root(), self.ignored)}
        if self.learning:
            return found
        optimisers = {route for route, place in found.items() if walking.is_optimiser(place.value)}
        return {route: x for route, x in found.items() if not (_within(route, optimisers) or _is_of_learning(x))}

    def unsavable(self) -> list[str]:
        """Such as "replay.counter (a count)"."""
        opaque = [place for place in self.places().values() if walking.is_opaque(place.value)]
        return [f"{dotted(place.route)} (a {type(place.value).__name__})" for place in opaque]

    def state_dict(self) -> dict[str, Any]:
        places = self.places()
        covered = _covered(self.saved_apart())
        kinds = {route: kind for route, x in places.items() if (kind := _kind(x.value)) != _DATA}
        swapped = {route for route, kind in kinds.items() if kind != self.first_kinds.get(route)}
        swapped |= {route for route, kind in self.first_kinds.items() if kind != _DATA and route not in kinds}
        swapped = {route for route in swapped if not _within(route[:-1], swapped)}
        values = {}
        lost = set()
        for route, place in places.items():
            if inside := _within(route, swapped):
                if _holds_state(place.value) or walking.is_opaque(place.value):
                    lost.add(inside[0])
                if not _holds_state(place.value) or id(place.value) in covered:
                    continue
            if self.needs_saving(place, covered):
                values[route] = capturing.capture(place.value)
        return {
            "values": values,
            "kinds": kinds,
            "swapped": sorted(swapped, key=dotted),
            "lost": sorted(lost, key=dotted),  # swapped in, and with a state of their own
            "first_shapes": {route: self.first_shapes[route] for route in values if route in self.first_shapes},
            "on_gpu": [route for route in values if getattr(places[route].value, "is_cuda", False)],
        }

    def needs_saving(self, place: Place, covered: set[int]) -> bool:
        route, value = place.route, place.value
        if is_plain(value):
            return route not in self.first_plain or repr(value) != repr(self.first_plain[route])
        if id(value) in covered and (route in self.first_covered or not is_data(value)):
            return False
        return _holds_state(value)

    def load_state_dict(self, saved: dict[str, Any], wanted: Callable[[Route], bool] = bool) -> None:
        places = self.places()
        self.awaited = {route: saved["kinds"].get(route, _DATA) for route in saved["swapped"] if wanted(route)}
        self.awaited = self.missing(places)
        for route in saved["lost"]:
            if route in self.awaited:
                raise UserError(f"{unbuildable(route)}, so it cannot be restored; make it before the run starts")
        written = _covered(self.saved_apart())
        for route, value in saved["values"].items():
            if not wanted(route) or _within(route, self.awaited) or route[:-1] not in places:
                continue
            place = places.get(route, Place(route, places[route[:-1]].value, None))
            if _is_of_learning(place) and not self.learning:
                continue
            if route in saved["on_gpu"] and sys.modules["torch"].cuda.is_initialized():
                value = value.cuda()
            first_shape = saved["first_shapes"].get(route)
            if first_shape is not None and is_array(place.value) and tuple(place.value.shape) != tuple(first_shape):
                _restore_resized(place, value)
                continue
            is_shared = is_data(place.value) and id(place.value) in written
            written.add(id(place.value))
            restored = capturing.restore(copy.deepcopy(place.value) if is_shared else place.value, value)
            if restored is not place.value or route not in places:
                place.put(restored)

    def missing(self, places: dict[Route, Place]) -> dict[Route, str]:
        kinds = {route: _kind(places[route].value) for route in self.awaited if route in places}
        return {route: kind for route, kind in self.awaited.items() if kinds.get(route, _DATA) != kind}

    def require_swaps(self, remedy: str) -> None:
        """Stop unless the script has by now swapped in the same objects as it had before."""
        for route, kind in self.missing(self.places()).items() if self.awaited else ():
            was = "had been removed" if kind == _DATA else f"had become {kind}"
            raise UserError(f"{dotted(route) or 'the policy'} {was} when the run was saved; {remedy}")
        self.awaited = {}


def unbuildable(route: Route) -> str:
    return f"{dotted(route)} is an object that was made during the run"


def _within(route: Route, others: Any) -> list[Route]:
    """Those of `others` that are this route, or lead to it."""
    return [route[:length] for length in range(len(route) + 1) if route[:length] in others]


def _is_of_learning(place: Place) -> bool:
    return is_torch(place.holder, "Tensor", "nn.Module") and place.route[-1] in _OF_LEARNING


def _holds_state(value: Any) -> bool:
    if is_plain(value) or is_torch(value, "nn.Module"):  # a module's tensors have places of their own
        return False
    return is_data(value) or is_array(value) or capturing.is_generator(value) or capturing.saves_itself(value)


def _kind(value: Any) -> str:
    """What an object is, in words that are the same in every process."""
    if is_data(value) or isinstance(value, capturing.CONTAINERS):
        return _DATA
    if walking.is_constant(value):
        return str(value)
    kind = value if walking.is_code(value) else type(value)
    name = getattr(kind, "__name__", type(value).__name__)
    name = f"torch's {name}" if str(getattr(kind, "__module__", "")).startswith("torch") else name
    parts = vars(value) if is_torch(value, "nn.Module") else {}
    hooks = sum(len(part) for key, part in parts.items() if key.endswith(("forward_hooks", "forward_pre_hooks")))
    return f"{name} with {hooks} forward hook{'s' * (hooks > 1)}" if hooks else name


def _covered(value: Any) -> set[int]:
    """The ids of what `capturing.capture` saves."""
    parts: Any = ()
    if is_torch(value, "nn.Module"):
        parts = value.state_dict(keep_vars=True).values()
    elif isinstance(value, VectorEnv):
        return set(map(id, capturing.layers(value)))
    elif walking.is_ring(value):
        parts = value.columns.values()
    elif isinstance(value, capturing.CONTAINERS):
        parts = value.values() if isinstance(value, dict) else value
    return {id(value)}.union(*(_covered(part) for part in parts if not isinstance(part, capturing.PLAIN)))


def _restore_resized(place: Place, saved: Any) -> None:
    """The flags have given this array another size. A longer run has a larger ring, whose first rows are the same."""
    ring, array = place.holder, place.value
    by_row = walking.is_ring(ring) and array.shape[:1] == (ring.size,) and array.shape[1:] == saved.shape[1:]
    shapes = f"has shape {tuple(array.shape)}, and was saved with {tuple(saved.shape)}"
    require(by_row, f"{dotted(place.route)} {shapes}; keep the flags that give it its size")
    rows = min(len(array), len(saved))
    capturing.restore(array[:rows], saved[:rows])
