"""The ways in which an env says which actions it allows. A mask has an entry for each choice of each component."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cleanrl_utils.errors import UserError, require

_METHOD, _INFO, _OBSERVATION = "action_masks()", 'info["action_mask"]', 'obs["action_mask"]'


def source(env: Any, obs: Any, info: dict[str, Any]) -> str | None:
    if env.has_wrapper_attr("action_masks"):
        return _METHOD
    if "action_mask" in info:
        return _INFO
    return _OBSERVATION if isinstance(obs, Mapping) and "action_mask" in obs else None


def read(env: Any, obs: Any, info: dict[str, Any], source: str) -> Any:
    if source == _METHOD:
        return env.get_wrapper_attr("action_masks")()
    return (info if source == _INFO else obs).get("action_mask")


def joined(masks: Any, sizes: np.ndarray) -> np.ndarray:
    """Some envs' masks as booleans [env, choice]. Each may be an array, or a list with an array for each component."""
    require(all(mask is not None for mask in masks), "is missing after some steps; give it after each")
    try:
        rows = np.array([np.concatenate(x, None) if isinstance(x, tuple | list) else np.ravel(x) for x in masks])
    except ValueError:
        raise UserError(f"must always have {sizes.sum()} entries") from None
    require(rows.shape[1] == sizes.sum(), f"has {rows.shape[1]} entries, and must have {sizes.sum()}: one a choice")
    allowed = rows == 1
    require((allowed | (rows == 0)).all(), "must be true or 1 where an action is allowed, and false or 0 elsewhere")
    some = np.logical_or.reduceat(allowed, sizes.cumsum() - sizes, axis=1)
    require(some.all(), "allows no action, or none for one component; end the episode there, or allow one")
    return allowed
