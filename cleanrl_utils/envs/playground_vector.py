"""From a torch script's `make_env` to a vector env that runs the Playground task's own code."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from cleanrl_utils import machine, playground
from cleanrl_utils.envs import gym_vector, playground_task
from cleanrl_utils.envs.common import screen, task_kinds
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.flags import RunFlags, Settings

MakeEnv = Callable[[Any, bool], Any]  # (args, training)
_programs: dict[Any, Any] = {}  # compiled steps of unwrapped tasks, for the next evaluation or run in this process


def training_envs(
    make_env: MakeEnv, args: Any, restarts: Restarts, device: torch.device, stream: int | None = None
) -> VectorEnv:
    """--num-envs envs, in tensors on `device`.

    Each `stream` has seeds of its own. A script that torchrun spreads gives its process's rank.
    """
    settings = Settings.of(args)
    if settings.env_id.startswith(task_kinds.MJLAB):
        return gym_vector.training_envs(_as_in_gymnasium(make_env), args, restarts, device)
    playground.jax_device(device.index)
    if settings.films:
        screen.check_rendering(make_env(args, False).mj_model)
    return _vector_env(make_env(args, True), args, settings.num_envs, restarts, device, stream)


def evaluation_envs(
    make_env: MakeEnv, args: Any, device: torch.device, fastest: bool = True, stream: int | None = None
) -> VectorEnv:
    """Envs with seeds of their own, on the engine that training has, whatever `fastest` is."""
    settings = Settings.of(args)
    if settings.env_id.startswith(task_kinds.MJLAB):
        count = settings.num_eval_envs
        return gym_vector.evaluation_envs(_as_in_gymnasium(make_env), args, settings.films, count, device)
    playground.jax_device(device.index)
    if settings.evaluate and settings.capture_video:
        screen.check_rendering(make_env(args, False).mj_model)
    count = 1 if settings.render else min(settings.num_eval_envs, settings.eval_episodes or settings.num_eval_envs)
    return _vector_env(make_env(args, False), args, count, None, device, stream)


def _as_in_gymnasium(make_env: MakeEnv) -> gym_vector.MakeEnv:
    return lambda env_id, render_mode, args, training: make_env(args, training)


def _vector_env(env: Any, args: Any, count: int, restarts: Restarts | None, device: Any, rank: int | None) -> VectorEnv:
    import jax

    from cleanrl_utils.envs.mjx import MjxEnvs, Variant
    from cleanrl_utils.envs.playground.bridge import MjxBridge, Program

    settings = Settings.of(args)
    training = restarts is not None
    if rank is None and not isinstance(args, RunFlags) and "device_rank" in vars(args):  # a copy that gives no stream
        rank = machine.rank()
    stream = (int(training),) if rank is None else (rank, int(training))
    task = playground_task.untouched(env)
    key = task and (task.name, str(task.config), Variant.of(settings, training), count, device, settings.action_limit)
    if (program := _programs.get(key)) is None:
        with jax.default_device(playground.jax_device(device.index)):
            program = Program(MjxEnvs(env, settings, count, restarts, privileged=True), settings.action_limit)
        if key:
            _programs[key] = program
    return MjxBridge(program, settings, restarts or Restarts(), stream, device)
