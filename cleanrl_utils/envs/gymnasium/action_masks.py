"""The ways in which an env says which actions it allows. A mask has an entry for each choice of each component."""

from collections.abc import Mapping
from typing import Any

_METHOD, _INFO, _OBSERVATION = "action_masks()", 'info["action_mask"]', 'obs["action_mask"]'


def source(env: Any, obs: Any, info: dict[str, Any]) -> str | None:
    if env.has_wrapper_attr("action_masks"):
        return _METHOD
    if "action_mask" in info:
        return _INFO
    return _OBSERVATION if isinstance(obs, Mapping) and "action_mask" in obs else None


def read(env: Any, obs: Any, info: dict[str, Any], source: str | None) -> Any:
    if source is None:
        return None
    if source == _METHOD:
        return env.get_wrapper_attr("action_masks")()
    return (info if source == _INFO else obs).get("action_mask")
