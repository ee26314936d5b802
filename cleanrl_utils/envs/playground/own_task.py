"""A user's own Playground task, named as `module:Name`."""

import copy
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict
from mujoco_playground._src.mjx_env import MjxEnv

from cleanrl_utils.errors import UserError, require


def module_of(task: str) -> ModuleType:
    """Importing it may register tasks."""
    name = task.partition(":")[0]
    require(all(part.isidentifier() for part in name.split(".")), f"--env-id {task}: write module:Name, with no path")
    if os.getcwd() not in sys.path:  # `python cleanrl/x.py` would look only beside the script
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"--env-id {task}: there is no module {name} in this folder or on PYTHONPATH") from None


def class_of(task: str) -> type:
    module = module_of(task)
    classes = {
        name: x for name, x in vars(module).items() if inspect.isclass(x) and issubclass(x, MjxEnv) and x is not MjxEnv
    }
    name = task.partition(":")[2]
    others = f"; it has {', '.join(classes)}" if classes else ""
    require(
        name in classes, f"--env-id {task}: {module.__name__} has no MjxEnv class or registered task {name}{others}"
    )
    return classes[name]


def function_beside(task: str, cls: type | None, name: str) -> Any:
    """The function of this name on the class, in the module that --env-id names, or in the class's own module."""
    places = cls, module_of(task), inspect.getmodule(cls)
    return next((getattr(place, name) for place in places if hasattr(place, name)), None)


def default_config(task: str, cls: type) -> ConfigDict:
    """The default of the class's `config` argument, or else `default_config()`."""
    parameter = inspect.signature(cls).parameters.get("config")
    if parameter and isinstance(parameter.default, ConfigDict):
        return copy.deepcopy(parameter.default)
    function = function_beside(task, cls, "default_config")
    require(function, f"--env-id {task} has no config; define default_config() in its module")
    return copy.deepcopy(function())
