"""A task's model for another engine than MJX, with the changes that the task has made to it.

C MuJoCo takes short cuts for a body that was compiled as "simple", such as a free cube. They no longer hold once its
mass or its centre has been changed.
"""

import copy
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from cleanrl_utils.envs.playground import NeedsMjx

FRAMES = {"body_ipos", "body_iquat", "jnt_pos", "jnt_axis"}  # a simple body has these fixed
_SHORT_CUTS = ("dof_M0", "body_sameframe", "geom_sameframe", "site_sameframe", "bvh_aabb")
_SPARSITY = ("body_simple", "dof_simplenum", "M_rownnz", "M_rowadr", "M_colind", "mapM2M", "mapM2D", "mapD2M")


def as_mjx_has_it(env: Any) -> mujoco.MjModel:
    """A copy of the task's model, with whatever has been changed in its MJX form."""
    model = copy.copy(env.mj_model)
    for path in MODEL_FIELDS:
        *parent, name = path.split(".")
        owner, source = (model.opt, env.mjx_model.opt) if parent else (model, env.mjx_model)
        if name in type(source).__dataclass_fields__:
            own, theirs = np.asarray(getattr(owner, name)), np.asarray(getattr(source, name))
            if own.size == theirs.size and (own.ravel().astype(theirs.dtype) != theirs.ravel()).any():
                setattr(owner, name, theirs.reshape(own.shape) if own.ndim else theirs.item())
    try:
        return _with_new_short_cuts(model)
    except mujoco.FatalError:  # a simple body's centre has been moved
        return _with_new_short_cuts(without_simple_bodies(model, env))


def _with_new_short_cuts(model: mujoco.MjModel) -> mujoco.MjModel:
    """mj_setConst also changes constants that MJX keeps, so it works on a copy."""
    fresh = copy.copy(model)
    mujoco.mj_setConst(fresh, mujoco.MjData(fresh))
    for name in _SHORT_CUTS:
        setattr(model, name, getattr(fresh, name))
    return model


def without_simple_bodies(model: mujoco.MjModel, env: Any) -> mujoco.MjModel:
    """The same model with a full mass matrix. That has other sizes, so the task's file is compiled again."""
    refusal = NeedsMjx('the task moves the centre of a body that lacks simple="false", and `xml_path` is not its model')
    try:
        assets = getattr(env.unwrapped, "_model_assets", None)
        spec = mujoco.MjSpec.from_file(str(env.xml_path), assets=assets)
        for body in spec.bodies:
            body.simple = False
        general = spec.compile()
    except ValueError as error:
        raise refusal from error
    for field in MODEL_FIELDS:
        *parent, name = field.split(".")
        owner, source = (general.opt, model.opt) if parent else (general, model)
        if name not in _SPARSITY:
            if np.shape(getattr(owner, name)) != np.shape(getattr(source, name)):
                raise refusal
            setattr(owner, name, getattr(source, name))
    return general
