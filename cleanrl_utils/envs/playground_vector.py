"""From a torch script's `make_env` to a vector env, on the fastest simulator that is still that Playground task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from cleanrl_utils import machine, playground, pools, run_folder, screen
from cleanrl_utils.envs import _ports, playground_task
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.tensors import ToTorch
from cleanrl_utils.errors import require

MakeEnv = Callable[[Any, bool], Any]  # (args, training)
_programs: dict[Any, Any] = {}  # compiled steps of stock tasks, for the next evaluation or run in this process


def training_envs(make_env: MakeEnv, args: Any, restarts: Restarts, device: torch.device) -> VectorEnv:
    """--num-envs envs, in tensors on `device`: on MJX or Warp, or on a CPU on EnvPool's port if there is one."""
    playground.jax_device(device.index)
    if args.capture_video or getattr(args, "render_interval", 0):
        screen.check_rendering(make_env(args, False).mj_model)
    return _vector_env(make_env(args, True), args, _fastest(args, device), args.num_envs, restarts, device)


def _fastest(args: Any, device: torch.device) -> str:
    if args.env_backend != "auto":
        return str(args.env_backend)
    portable = device.type == "cpu" and pools.is_faithful(f"playground/{args.task}")
    portable &= not args.use_domain_randomization
    if args.resume:
        portable = run_folder.read_config(Path(args.resume), "--resume").get("backend") == "envpool"
    return "envpool" if portable and pools.task_name(f"playground/{args.task}") else "jax"


def evaluation_envs(make_env: MakeEnv, args: Any, device: torch.device, fastest: bool = False) -> VectorEnv:
    """Envs with seeds of their own. Unless `fastest`, they are Playground's while a run trains, on whatever it does."""
    playground.jax_device(device.index)
    backend = args.env_backend if args.evaluate else "jax"
    if fastest and not (args.capture_video or args.render):
        backend = _fastest(args, device)
    if args.evaluate and (args.capture_video or args.render):
        require(backend != "envpool", "--render and --capture-video need --env-backend jax")
    if args.evaluate and args.capture_video:
        screen.check_rendering(make_env(args, False).mj_model)
    count = 1 if args.render else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
    return _vector_env(make_env(args, False), args, backend, count, None, device)


def _vector_env(env: Any, args: Any, backend: str, count: int, restarts: Restarts | None, device: Any) -> VectorEnv:
    training = restarts is not None
    stream = (machine._rank(), int(training)) if hasattr(args, "device_rank") else (int(training),)
    task = playground_task._untouched(env)
    change = None
    if backend == "envpool":
        require(
            pools.task_name(f"playground/{args.task}"), f"EnvPool has no port of {args.task}; use --env-backend jax"
        )
        require(not (training and args.use_domain_randomization), "--use-domain-randomization needs --env-backend jax")
        if task is None or task.name != args.task:
            change = "make_env wraps or changes the task"
        elif keys := _ports.options_for(task)[1]:
            change = f"make_env changes {keys[0]}"
        else:
            return ToTorch(_ports.PortBridge(task, args, count, stream, restarts or Restarts()), device)
        require(args.env_backend == "auto", f"--env-backend envpool cannot be used, since {change}")
    import jax

    from cleanrl_utils.envs._mjx_torch import MjxBridge, Program
    from cleanrl_utils.envs.mjx import MjxEnvs

    randomised = training and args.use_domain_randomization
    key = task and (task.name, str(task.config), count, randomised, device, playground_task._action_limit(args))
    if (program := _programs.get(key)) is None:
        with jax.default_device(playground.jax_device(device.index)):
            program = Program(MjxEnvs(env, args, count, restarts, privileged=True), playground_task._action_limit(args))
        if key:
            _programs[key] = program
    return MjxBridge(program, args, restarts or Restarts(), stream, device, not_envpool=change)
