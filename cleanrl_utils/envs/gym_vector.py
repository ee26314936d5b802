"""From a script's `make_env` to a vector env, on the fastest simulator that is still that env."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from cleanrl_utils import export, machine
from cleanrl_utils.envs import DISCRETE, Takes
from cleanrl_utils.envs.common import other_bounds, task_kinds
from cleanrl_utils.envs.envpool import compared, pools
from cleanrl_utils.envs.gymnasium import space_check
from cleanrl_utils.envs.gymnasium.bridge import GymnasiumBridge, MaskingBridge, Spread
from cleanrl_utils.envs.gymnasium.share import Make, Share, completed, seconds_per_step
from cleanrl_utils.envs.labs import vector as labs
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import capturing, run_folder, run_spaces

MakeEnv = Callable[[str, str | None, Any, bool], gym.Env]  # (env_id, render_mode, args, training)
_CONTINUOUS = Takes((gym.spaces.Box,))
_SLOW_STEP = 1e-3  # seconds; an env that takes longer is worth a worker's memory and start-up


def training_envs(
    make_env: MakeEnv, args: Any, restarts: Restarts | None = None, device: Any = None, takes: Takes = _CONTINUOUS
) -> VectorEnv:
    """--num-envs envs. With a torch `device`, they work in tensors on it, and each torchrun process has its own."""
    settings = Settings.of(args)
    if settings.films:
        _check_rendering(make_env, args)
    return _vector_env(make_env, args, True, settings.num_envs, restarts or Restarts(), device, None, takes)


def evaluation_envs(
    make_env: MakeEnv, args: Any, filmed: bool, count: int = 1, device: Any = None, takes: Takes = _CONTINUOUS
) -> VectorEnv:
    """Envs with seeds of their own. While a run trains they are Gymnasium's, whatever it trains on."""
    settings = Settings.of(args)
    if settings.capture_video and settings.evaluate:
        _check_rendering(make_env, args)
    count = 1 if settings.render else min(count, settings.eval_episodes or count)
    render_mode = "human" if settings.render else "rgb_array" if filmed else None
    return _vector_env(make_env, args, False, count, Restarts(), device, render_mode, takes)


def spaces(make_env: MakeEnv, args: Any) -> tuple[int, Any]:
    """The length of the env's flattened observation, and its action space. With --evaluate, those of that run."""
    settings = Settings.of(args)

    def measure() -> run_spaces.Spaces:
        if settings.env_id.startswith(task_kinds.LABS):
            import torch

            with closing(
                evaluation_envs(make_env, args, False, 1, torch.device("cuda" if settings.cuda else "cpu"))
            ) as envs:
                return run_spaces.of_envs(envs)
        with closing(_make(make_env, args, False, None)) as env:
            space_check.check(env, settings, False, Takes((gym.spaces.Box, *DISCRETE)))
            return run_spaces.describe(env.observation_space, env.action_space)

    found = run_spaces.recorded_or(measure, settings.evaluate)
    return found["obs_size"], run_spaces.action_space(found)


def _make(make_env: MakeEnv, args: Any, training: bool, render_mode: str | None) -> gym.Env:
    settings = Settings.of(args)
    env = make_env(settings.env_id, render_mode, args, training)
    require(isinstance(env, gym.Env), f"make_env must return a gymnasium.Env, and returned {type(env).__name__}")
    return completed(env, settings)


def _check_rendering(make_env: MakeEnv, args: Any) -> None:
    settings = Settings.of(args)
    if settings.env_id.startswith(task_kinds.LABS):
        return labs.check_rendering(settings.env_id)
    if pools.is_game(settings.env_id):  # the emulator draws without GL
        return
    with export.checking_video(), closing(_make(make_env, args, False, "rgb_array")) as env:
        env.reset(seed=0)
        frame: Any = env.render()
        require(np.ndim(frame) == 3, f"--capture-video: {settings.env_id} renders no RGB frames")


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
    settings = Settings.of(args)
    make = partial(_make, make_env, args=args, training=training, render_mode=render_mode)
    stream = (int(training),) if device is None else (machine.rank(), int(training))
    if settings.env_id.startswith(task_kinds.LABS):
        require(device is not None, f"--env-id {settings.env_id} needs a GPU loop{task_kinds.whose(settings.env_id)}")
        unbuilt = make_env(settings.env_id, None, args, training)
        return labs.bridge(unbuilt, settings, training, count, restarts, device, filmed=render_mode == "rgb_array")
    if takes.images is not False and pools.is_game(settings.env_id):
        from cleanrl_utils.envs import atari

        game: Any = make_env(settings.env_id, None, args, training)
        remedy = "wrap the vector env, or change the Game's options"
        require(isinstance(game, atari.Game), f"EnvPool steps all games at once, so make_env cannot wrap one; {remedy}")
        require(settings.env_backend != "gymnasium", "--env-backend gymnasium has no Atari games under EnvPool's names")
        return atari.AtariBridge(game, count, stream, render_mode)
    backend = settings.env_backend if training or settings.evaluate else "gymnasium"
    wanted = backend == "envpool" or (backend == "auto" and training and count > 1)
    wanted = wanted and bool(pools.task_name(settings.env_id))
    envs: VectorEnv | None = None
    change = _doubt(settings) if wanted and backend == "auto" else None
    if wanted and not change:
        from cleanrl_utils.envs.envpool import stock_task
        from cleanrl_utils.envs.envpool.bridge import EnvPoolBridge

        require(not render_mode, "--render and --capture-video need --env-backend gymnasium")
        with closing(Share(make, 1)) as share:
            change = stock_task.change(share.envs[0], settings.env_id)
            task = share.describe()[0]
        gc.collect()  # dm_control's envs are cycles, of 30 MB each
        require(not change or backend == "auto", f"--env-backend envpool cannot be used, since {change}")
        if not change:
            space_check.check(task, settings, training, takes)
            envs = EnvPoolBridge(settings.env_id, task, count, stream, restarts)
    if envs is None:
        require(backend != "envpool", f"EnvPool lacks {settings.env_id}; use --env-backend gymnasium")
        spread = _spread(make, count, settings.num_workers, always=device is not None)
        try:
            space_check.check(spread.description, settings, training, takes)
            unsized = restarts.short_envs and not (spread.description.time_limit or restarts.short_length)
            require(not unsized, "--short-envs needs a time limit, and the env has none; give --max-episode-steps")
            if training and spread.description.is_wrapped:
                _refuse_learning_wrappers(make_env, args)
        except UserError:
            spread.close()
            raise
        if isinstance(spread.description.action_space, DISCRETE):
            envs = MaskingBridge(spread, stream, restarts, settings.action_masks, takes.last_masks, not_envpool=change)
        else:
            envs = GymnasiumBridge(spread, stream, restarts, not_envpool=change)
    if earlier := settings.resume or settings.init_from:
        envs.metadata["earlier_run"] = earlier, bool(settings.resume)
    if settings.evaluate:
        envs = other_bounds.as_in_run(envs, settings.evaluate)
    if device is None:
        return envs
    from cleanrl_utils.envs.tensors import ToTorch

    return ToTorch(envs, device)


def _doubt(settings: Settings) -> str | None:
    """Why `auto` keeps even the stock task from EnvPool. A run that is resumed keeps its simulator."""
    if not settings.resume:
        return compared.doubt(settings.env_id)
    was = run_folder.read_config(Path(settings.resume), "--resume").get("backend")
    return None if was == "envpool" else "the run began without it"


def _refuse_learning_wrappers(make_env: MakeEnv, args: Any) -> None:
    """On an env like evaluation's. A wrapper that only training has, such as a curriculum, may do as it likes."""
    generators = capturing.Generators()
    before = generators.state_dict()
    make = partial(_make, make_env, args=args, training=False, render_mode=None)
    with closing(_spread(make, 1, None, always=False)) as spread:
        spread.team.map(Share.refuse_learning_wrappers)
    generators.load_state_dict(before)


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
