"""From a torch script's `make_env` to a vector env, on the fastest simulator that is still that Playground task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from cleanrl_utils import machine, playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.common import screen
from cleanrl_utils.envs.envpool import pools, ports
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.tensors import ToTorch
from cleanrl_utils.errors import require
from cleanrl_utils.flags import RunFlags, Settings
from cleanrl_utils.storage import run_folder

MakeEnv = Callable[[Any, bool], Any]  # (args, training)
_programs: dict[Any, Any] = {}  # compiled steps of stock tasks, for the next evaluation or run in this process


def training_envs(
    make_env: MakeEnv, args: Any, restarts: Restarts, device: torch.device, stream: int | None = None
) -> VectorEnv:
    """--num-envs envs, in tensors on `device`: on MJX or Warp, or on a CPU on EnvPool's port if there is one.

    Each `stream` has seeds of its own. A script that torchrun spreads gives its process's rank.
    """
    settings = Settings.of(args)
    playground.jax_device(device.index)
    if settings.films:
        screen.check_rendering(make_env(args, False).mj_model)
    return _vector_env(
        make_env(args, True), args, _fastest(settings, device), settings.num_envs, restarts, device, stream
    )


def _fastest(settings: Settings, device: torch.device) -> str:
    if settings.env_backend != "auto":
        return str(settings.env_backend)
    portable = device.type == "cpu" and pools.is_faithful(f"playground/{settings.task}")
    portable &= not settings.use_domain_randomization
    if settings.resume:
        portable = run_folder.read_config(Path(settings.resume), "--resume").get("backend") == "envpool"
    return "envpool" if portable and pools.task_name(f"playground/{settings.task}") else "jax"


def evaluation_envs(
    make_env: MakeEnv, args: Any, device: torch.device, fastest: bool = False, stream: int | None = None
) -> VectorEnv:
    """Envs with seeds of their own. Unless `fastest`, they are Playground's while a run trains, on whatever it does."""
    settings = Settings.of(args)
    playground.jax_device(device.index)
    backend = settings.env_backend if settings.evaluate else "jax"
    if fastest and not (settings.capture_video or settings.render):
        backend = _fastest(settings, device)
    if settings.evaluate and (settings.capture_video or settings.render):
        require(backend != "envpool", "--render and --capture-video need --env-backend jax")
    if settings.evaluate and settings.capture_video:
        screen.check_rendering(make_env(args, False).mj_model)
    count = 1 if settings.render else min(settings.num_eval_envs, settings.eval_episodes or settings.num_eval_envs)
    return _vector_env(make_env(args, False), args, backend, count, None, device, stream)


def _vector_env(
    env: Any, args: Any, backend: str, count: int, restarts: Restarts | None, device: Any, rank: int | None
) -> VectorEnv:
    settings = Settings.of(args)
    training = restarts is not None
    if rank is None and not isinstance(args, RunFlags) and "device_rank" in vars(args):  # a copy that gives no stream
        rank = machine.rank()
    stream = (int(training),) if rank is None else (rank, int(training))
    task = playground_task.untouched(env)
    change = None
    if backend == "envpool":
        require(
            pools.task_name(f"playground/{settings.task}"),
            f"EnvPool has no port of {settings.task}; use --env-backend jax",
        )
        require(
            not (training and settings.use_domain_randomization), "--use-domain-randomization needs --env-backend jax"
        )
        if task is None or task.name != settings.task:
            change = "make_env wraps or changes the task"
        elif keys := ports.options_for(task)[1]:
            change = f"make_env changes {keys[0]}"
        else:
            return ToTorch(ports.PortBridge(task, settings, count, stream, restarts or Restarts()), device)
        require(settings.env_backend == "auto", f"--env-backend envpool cannot be used, since {change}")
    import jax

    from cleanrl_utils.envs.mjx import MjxEnvs
    from cleanrl_utils.envs.playground.bridge import MjxBridge, Program

    randomised = training and settings.use_domain_randomization
    key = task and (task.name, str(task.config), count, randomised, device, settings.action_limit)
    if (program := _programs.get(key)) is None:
        with jax.default_device(playground.jax_device(device.index)):
            program = Program(MjxEnvs(env, settings, count, restarts, privileged=True), settings.action_limit)
        if key:
            _programs[key] = program
    return MjxBridge(program, settings, restarts or Restarts(), stream, device, not_envpool=change)
