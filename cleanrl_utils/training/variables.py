"""Following a script's variables, so that after `agent = Agent(...)` a run saves the new agent."""

import dis
import inspect
from types import FrameType
from typing import Any

from cleanrl_utils.errors import require
from cleanrl_utils.storage import capturing, walking
from cleanrl_utils.storage.capturing import is_torch


def script_frame(script: str) -> FrameType | None:
    """Of the script's function that is running, which is usually `train`."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__file__") != script:
        frame = frame.f_back
    return frame


class Variables:
    """Knows which of the frame's variables held `state`, its entries, the entries of its dicts, and `policy`."""

    def __init__(self, frame: FrameType | None, state: dict[str, Any], policy: Any) -> None:
        self.frame = frame
        self.state = state
        self.policy = policy
        self.modules = state.get("modules")
        self.held = self.now()
        entries: dict[tuple[str, ...], Any] = {(): state} | {(key,): entry for key, entry in state.items()}
        for key, entry in state.items():
            if _is_mapping(entry):
                entries |= {(key, inner): part for inner, part in entry.items()}
        variables = {route: self.variable_of(entry, *route[-1:]) for route, entry in entries.items()}
        self.links = {route: variable for route, variable in variables.items() if variable}  # () is the state itself
        self.followed = {route: entries[route] for route in self.links}
        self.policy_variable = self.variable_of(policy, "policy")
        self.policy_path = next((path for path, part in self.submodules() if part is policy), None)
        self.policy_is_learnt = self.shares_weights()

    def now(self) -> dict[str, Any]:
        return dict(self.frame.f_locals) if self.frame else {}

    def variable_of(self, value: Any, key: Any = None) -> str | None:
        """Where several hold it, the one that is called as its key is, or else the first to be assigned."""
        if self.frame is None or isinstance(value, capturing.PLAIN):
            return None
        stores = [step.argval for step in dis.get_instructions(self.frame.f_code) if step.opname.startswith("STORE")]
        return next((name for name in (key, *stores, *self.held) if self.held.get(name) is value), None)

    def submodules(self) -> list[tuple[str, Any]]:
        modules = capturing.joined(self.state).get("modules")
        return list(modules.named_modules()) if is_torch(modules, "nn.Module") else []  # type: ignore[union-attr]

    def shares_weights(self) -> bool:
        """Whether the policy has any part that is in the state."""
        parts = set(self.policy.modules()) if is_torch(self.policy, "nn.Module") else set()
        return any(part in parts for _, part in self.submodules())

    def follow(self) -> None:
        """Bring `state` up to date."""
        self.held = self.now()
        for route, variable in self.links.items():
            old = self.followed[route]
            if _takes_the_place(new := self.held.get(variable), old):
                self.put(route, old, new)
                self.followed[route] = new

    def follow_policy(self) -> None:
        """After `follow`, bring `policy` up to date, or stop if it has been left behind."""
        old = self.policy
        if self.policy_variable:
            new = self.held.get(self.policy_variable)
            self.policy = new if _takes_the_place(new, old) else old
        elif self.policy_path is not None:
            self.policy = dict(self.submodules()).get(self.policy_path, old)
        modules, self.modules = self.modules, self.state.get("modules")
        if is_torch(old, "nn.Module"):
            left_behind = self.policy_is_learnt and not self.shares_weights()
            remedy = f"set `{self.policy_variable or 'policy'}` again"
        else:
            left_behind = self.modules is not modules and self.policy is old
            remedy = "set the agent's `value` instead"
        require(not left_behind, f"the agent or its actor has been replaced, but not the policy; {remedy}")

    def put(self, route: tuple[str, ...], old: Any, new: Any) -> None:
        """Unless the script has itself put something else there."""
        if not route:
            self.state = new
            return
        holder = self.state if len(route) == 1 else self.state.get(route[0])
        if _is_mapping(holder) and dict(holder).get(route[-1]) is old:  # type: ignore[arg-type]
            holder[route[-1]] = new  # type: ignore[index]


def _takes_the_place(new: Any, old: Any) -> bool:
    """Rather than being something else under the same name, as after `state = agent.state_dict()`."""
    if new is old:
        return False
    if _is_mapping(old):
        return isinstance(new, type(old)) and (walking.is_data(old) or all(key in new for key in old))
    kinds = (lambda x: is_torch(x, "nn.Module"), walking.is_optimiser, capturing.is_array)
    return type(new) is type(old) or any(kind(new) and kind(old) for kind in kinds)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or is_torch(value, "nn.ModuleDict")
