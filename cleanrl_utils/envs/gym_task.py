"""One Gymnasium env: making it from an id, and recording its score."""

import importlib.util
import logging
import math
import os
import re
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.envs.envpool import pools, suite
from cleanrl_utils.envs.gymnasium.checked import Checked
from cleanrl_utils.envs.gymnasium.humanoid_bench import HumanoidBench
from cleanrl_utils.envs.labs import mjlab_config
from cleanrl_utils.errors import UserError, install_hint, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import capturing, run_folder

_SUITES_TIME_LIMIT = 1000  # of dm_control and HumanoidBench, where a task registers none


class RecordScore(RecordEpisodeStatistics):
    """An episode's score is the sum of the rewards that pass here, whatever outer wrappers make of them.

    Unlike its base, it sums in float64, and accepts an env that reports episodes of its own.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env if is_trusted(env) else Checked(env))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.episode_returns += float(reward)
        self.episode_lengths += 1
        if terminated or truncated:
            info = {**info, "episode": {"r": self.episode_returns, "l": self.episode_lengths}}
        return obs, reward, terminated, truncated, info


class Unbuilt(gym.Env):
    """Stands for a task of Isaac Lab or mjlab, all of whose envs are one simulator. mjlab's `config` can be edited."""

    observation_space = action_space = gym.spaces.Box(-math.inf, math.inf, (1,))

    def __init__(self, env_id: str) -> None:
        self.config = mjlab_config.load(env_id) if env_id.startswith(task_kinds.MJLAB) else None


# Wrappers that leave the task as it is.
_NEUTRAL: tuple[type, ...] = (RecordScore, RecordEpisodeStatistics, TimeLimit, Checked, HumanoidBench)
_NEUTRAL += (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def added_wrappers(env: gym.Env) -> list[Any]:
    return [layer for layer in capturing.layers(env) if isinstance(layer, gym.Wrapper) and type(layer) not in _NEUTRAL]


def is_trusted(env: gym.Env) -> bool:
    """Whether what it returns has been checked, or comes straight from a simulator that we test."""
    for layer in capturing.layers(env):
        if isinstance(layer, Checked):
            return True
        if isinstance(layer, gym.Wrapper) and type(layer) not in _NEUTRAL:
            return False
    return type(env.unwrapped).__module__.startswith(("gymnasium.envs.", "shimmy.", "humanoid_bench.", suite.__name__))


def limited(env: gym.Env, steps: int | None, otherwise: int | None = None) -> gym.Env:
    """With a limit of `steps`, or else the one that its id registers, or else `otherwise`, if there is any."""
    name = getattr(env.unwrapped.spec, "id", "")
    own = getattr(gym.registry.get(name), "max_episode_steps", None)
    if name.startswith(("dm_control/", *task_kinds.HUMANOID_BENCH)):
        own = own or _SUITES_TIME_LIMIT
    steps = steps or own or otherwise
    return TimeLimit(env, steps) if steps else env


def recorded_limit(settings: Settings) -> int | None:
    """The time limit that the run in --resume or --evaluate had on this env."""
    if not (run := settings.resume or settings.evaluate):
        return None
    config = run_folder.read_config(Path(run), "the run")
    return config.get("time_limit") if config["args"].get("env_id") == settings.env_id else None


def _register_dm_control(env_id: str) -> None:
    with redirect_stdout(None):  # where it warns of the mazes, which need labmaze
        import shimmy  # noqa: F401  (registers the ids)

    logging.getLogger("absl").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Setting the shape", module="dm_control")  # at each step, from NumPy 2.5
    is_locomotion = env_id.startswith(("dm_control/Cmu", "dm_control/Rodent"))
    reason = "needs labmaze, which has wheels only up to Python 3.12"
    require(not is_locomotion or importlib.util.find_spec("labmaze"), f"--env-id {env_id} {reason}")


def _bare(env_id: str, render_mode: str | None, options: dict[str, Any]) -> gym.Env:
    if env_id.startswith(task_kinds.HUMANOID_BENCH):
        return HumanoidBench(env_id, render_mode, **options)
    retired = re.fullmatch(r"\w+-v[23]|Pusher-v4", env_id) and f"{env_id[:-1]}5" in gym.registry
    require(not retired, f"--env-id {env_id} is retired from Gymnasium; use {env_id[:-1]}5")
    if ":" in env_id and os.getcwd() not in sys.path:  # `python cleanrl/x.py` would look only beside the script
        sys.path.append(os.getcwd())
    given = ", ".join(options)
    stands_in = env_id.startswith("dm_control/") and suite.is_needed()
    if stands_in:
        suite.register(env_id, render_mode, options)
    options = options | ({"render_mode": render_mode} if render_mode else {})
    of_suite = pools.DM_CONTROL_ID.fullmatch(env_id) and not stands_in
    try:
        if env_id.startswith("dm_control/") and not stands_in:
            _register_dm_control(env_id)
        if of_suite:  # "random" fixes the springs that lqr draws when built
            options["task_kwargs"] = {"time_limit": math.inf, "random": 0} | options.get("task_kwargs", {})
            options["render_kwargs"] = {"camera_id": 0} | options.get("render_kwargs", {})
        env: Any = gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        remedy = install_hint("box2d") if "Box2D" in str(error) else "check the id, and that its module can be imported"
        reason = str(error).split(", you can")[0]
        raise UserError(f"--env-id {env_id}: {reason} ({remedy}){task_kinds.whose(env_id, but='box')}") from None
    except TypeError as error:
        if not (
            found := re.search(
                r"unexpected keyword argument '(\w+)'|missing \d+ required.*?(?= was raised|$)", str(error)
            )
        ):
            raise
        if found[1] == "render_mode":
            raise UserError(
                f"--capture-video and --render need an env that takes render_mode, unlike {env_id}"
            ) from None
        remedy = f"; if that is a run's or a preset's, give {found[1]}=unset" if found[1] else ""
        raise UserError(f"--env-kwargs {given}: the constructor of {env_id} reports: {found[0]}{remedy}") from None
    if of_suite and not render_mode:  # quadruped-escape would open a GL context on every reset
        env.unwrapped.physics._make_rendering_contexts = lambda: None
    return env


def make(env_id: str, render_mode: str | None = None, args: object = None) -> gym.Env:
    """`gym.make` for any id that the scripts take. With `args`, it has their --env-kwargs and time limit."""
    if env_id.startswith(task_kinds.LABS):
        return Unbuilt(env_id)
    if args is None:
        return _bare(env_id, render_mode, {})
    settings = Settings.of(args)
    options = dict(settings.env_kwargs)
    require("max_episode_steps" not in options, "--env-kwargs cannot set the time limit; give --max-episode-steps")
    env: Any = _bare(env_id, render_mode, options)
    if type(env) is gym.wrappers.OrderEnforcing:  # a bridge always resets first, and each layer costs time at each step
        env = env.env
    return limited(env if is_trusted(env) else Checked(env), settings.max_episode_steps, recorded_limit(settings))
