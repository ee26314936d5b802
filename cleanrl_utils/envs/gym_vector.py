"""From a script's `make_env` to a vector env, on the fastest simulator that is still that env."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils import _spaces, _state, export, machine, pools
from cleanrl_utils.envs import DISCRETE, Takes, _names, _stock, _takes, gym_task, pixels
from cleanrl_utils.envs._envpool import EnvPoolBridge
from cleanrl_utils.envs._gymnasium import GymnasiumBridge, MaskingBridge, Spread
from cleanrl_utils.envs._share import Make, Share, completed, seconds_per_step
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError, require

MakeEnv = Callable[[str, str | None, Any, bool], gym.Env]  # (env_id, render_mode, args, training)
_CONTINUOUS = Takes((gym.spaces.Box,))
_SLOW_STEP = 1e-3  # seconds; an env that takes longer is worth a worker's memory and start-up


def training_envs(
    make_env: MakeEnv, args: Any, restarts: Restarts | None = None, device: Any = None, takes: Takes = _CONTINUOUS
) -> VectorEnv:
    """--num-envs envs. With a torch `device`, they work in tensors on it, and each torchrun process has its own."""
    if args.capture_video or getattr(args, "render_interval", 0):
        _check_rendering(make_env, args)
    return _vector_env(make_env, args, True, args.num_envs, restarts or Restarts(), device, None, takes)


def evaluation_envs(
    make_env: MakeEnv, args: Any, filmed: bool, count: int = 1, device: Any = None, takes: Takes = _CONTINUOUS
) -> VectorEnv:
    """Envs with seeds of their own. While a run trains they are Gymnasium's, whatever it trains on."""
    if args.capture_video and args.evaluate:
        _check_rendering(make_env, args)
    count = 1 if args.render else min(count, args.eval_episodes or count)
    render_mode = "human" if args.render else "rgb_array" if filmed else None
    return _vector_env(make_env, args, False, count, Restarts(), device, render_mode, takes)


def spaces(make_env: MakeEnv, args: Any) -> tuple[int, Any]:
    """The length of the env's flattened observation, and its action space. With --evaluate, those of that run."""

    def measure() -> _spaces.Spaces:
        if args.env_id.startswith(_names.ISAAC):
            import torch

            with closing(
                evaluation_envs(make_env, args, False, 1, torch.device("cuda" if args.cuda else "cpu"))
            ) as envs:
                return _spaces.of_envs(envs)
        with closing(_make(make_env, args, False, None)) as env:
            _takes.check(env, args, False, Takes((gym.spaces.Box, *DISCRETE)))
            return _spaces.describe(env.observation_space, env.action_space)

    found = _spaces.recorded_or(measure, args)
    return found["obs_size"], _spaces.action_space(found)


def _make(make_env: MakeEnv, args: Any, training: bool, render_mode: str | None) -> gym.Env:
    env = make_env(args.env_id, render_mode, args, training)
    require(isinstance(env, gym.Env), f"make_env must return a gymnasium.Env, and returned {type(env).__name__}")
    return completed(env, args.max_episode_steps)


def _check_rendering(make_env: MakeEnv, args: Any) -> None:
    require(not args.env_id.startswith(_names.ISAAC), "Isaac Lab is run without rendering")
    if pixels.is_game(args.env_id):  # the emulator draws without GL
        return
    with export.checking_video(), closing(_make(make_env, args, False, "rgb_array")) as env:
        env.reset(seed=0)
        frame: Any = env.render()
        require(np.ndim(frame) == 3, f"--capture-video: {args.env_id} renders no RGB frames")


def _vector_env(
    make_env: MakeEnv,
    args: Any,
    training: bool,
    count: int,
    restarts: Restarts,
    device: Any,
    render_mode: str | None,
    takes: Takes,
) -> VectorEnv:
    make = partial(_make, make_env, args=args, training=training, render_mode=render_mode)
    stream = (int(training),) if device is None else (machine._rank(), int(training))
    if args.env_id.startswith(_names.ISAAC):
        return _isaac(make_env(args.env_id, None, args, training), args, training, count, restarts, device)
    if takes.images is not False and pixels.is_game(args.env_id):
        game = make_env(args.env_id, None, args, training)
        remedy = "wrap the vector env, or change the Game's options"
        require(
            isinstance(game, pixels.Game), f"EnvPool steps all games at once, so make_env cannot wrap one; {remedy}"
        )
        require(args.env_backend != "gymnasium", "--env-backend gymnasium has no Atari games under EnvPool's names")
        return pixels._AtariBridge(game, count, stream, render_mode)
    backend = args.env_backend if training or args.evaluate else "gymnasium"
    wanted = backend == "envpool" or (backend == "auto" and training and count > 1 and pools.is_faithful(args.env_id))
    envs: VectorEnv | None = None
    change = None
    if wanted and pools.task_name(args.env_id):
        require(not render_mode, "--render and --capture-video need --env-backend gymnasium")
        with closing(Share(make, 1)) as share:
            change = _stock.change(share.envs[0], args.env_id)
            task = share.describe()[0]
        gc.collect()  # dm_control's envs are cycles, of 30 MB each
        require(not change or backend == "auto", f"--env-backend envpool cannot be used, since {change}")
        if not change:
            _takes.check(task, args, training, takes)
            envs = EnvPoolBridge(args.env_id, task, count, stream, restarts)
    if envs is None:
        require(backend != "envpool", f"EnvPool lacks {args.env_id}; use --env-backend gymnasium")
        spread = _spread(make, count, args.num_workers, always=device is not None)
        try:
            _takes.check(spread.description, args, training, takes)
            if training and spread.description.is_wrapped:
                _refuse_learning_wrappers(make_env, args)
        except UserError:
            spread.close()
            raise
        if isinstance(spread.description.action_space, DISCRETE):
            envs = MaskingBridge(spread, stream, restarts, getattr(args, "action_masks", None), not_envpool=change)
        else:
            envs = GymnasiumBridge(spread, stream, restarts, not_envpool=change)
    if device is None:
        return envs
    from cleanrl_utils.envs.tensors import ToTorch

    return ToTorch(envs, device)


def _refuse_learning_wrappers(make_env: MakeEnv, args: Any) -> None:
    """On an env like evaluation's. A wrapper that only training has, such as a curriculum, may do as it likes."""
    generators = _state.Generators()
    before = generators.state_dict()
    make = partial(_make, make_env, args=args, training=False, render_mode=None)
    with closing(_spread(make, 1, None, always=False)) as spread:
        spread.team.map(Share.refuse_learning_wrappers)
    generators.load_state_dict(before)


def _isaac(env: gym.Env, args: Any, training: bool, count: int, restarts: Restarts, device: Any) -> VectorEnv:
    require(device is not None, f"--env-id {args.env_id} needs a GPU loop{_names.whose(args.env_id)}")
    stock = isinstance(env.unwrapped, gym_task._Unbuilt) and not gym_task._added_wrappers(env) and not args.env_kwargs
    require(
        stock, "Isaac Lab steps all envs at once, so make_env and --env-kwargs cannot change it; wrap the vector env"
    )
    require(not args.render, "Isaac Lab is run without rendering")
    from cleanrl_utils.envs.isaac import IsaacBridge

    return IsaacBridge(args, training, count, restarts, device)


def _plans(make: Make, count: int, workers: int | None, always: bool) -> Iterator[list[int]]:
    """How many envs each process might get, this one first, from the best plan to the last resort."""
    processes = min(count, machine.cores() if workers is None else workers + 1)
    if processes > 1 and (workers or always or seconds_per_step(make) > _SLOW_STEP):
        yield [len(share) for share in np.array_split(np.arange(count), processes)]
    if processes == 1 or workers is None:  # a worker cannot make an env that was registered by hand in this process
        yield [count]
    if count > 1 or Share.alive:  # some simulators allow one instance to a process
        yield [0] + [1] * count if Share.alive else [1] * count


def _spread(make: Make, count: int, workers: int | None, always: bool) -> Spread:
    errors: list[Exception] = []
    for counts in _plans(make, count, workers, always):
        try:
            if errors and len(counts) > 2:  # before starting many workers, see that one is any help
                Spread(make, [0, 1]).close()
            return Spread(make, counts)
        except Exception as error:
            if isinstance(error, UserError) and len(counts) == 1:
                raise
            errors.append(error)
    raise errors[0]
