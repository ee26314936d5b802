"""A task's kind, judged by its id or its spaces. `cleanrl/tasks.toml` has the scripts for each."""

import re
import tomllib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from cleanrl_utils.envs import DISCRETE
from cleanrl_utils.envs.gymnasium import parts
from cleanrl_utils.storage import script_copies
from cleanrl_utils.storage.run_spaces import image_layout

HUMANOID_BENCH = ("h1hand-", "h1-")
ISAAC = ("Isaac-",)
MJLAB = ("Mjlab-", "mjlab/")  # the second goes before a name of a user's own
LABS = ISAAC + MJLAB
_PLAYGROUND = re.compile(
    r"(playground/)?(Acrobot|BallInCup|Cartpole|Cheetah|Finger|Fish|Hopper|Humanoid|Pendulum|PointMass|Reacher|Swimmer"
    r"|Walker|Apollo|Barkour|Berkeley|G1|Go1|H1|Op3|Spot|T1|Aero|Aloha|Leap|Panda)([A-Z]\w*|(?<=Cup|ass))"
)


def envpools_game(env_id: str) -> str:
    """Pong-v5, for any id of that game."""
    return re.sub(r"^(.*:)?(ALE/)?|(NoFrameskip|Deterministic)?-v\d$", "", env_id) + "-v5"


def _is_atari(env_id: str) -> bool:
    games = (Path(__file__).parents[2] / "atari_human_random.csv").read_text()
    return ":" not in env_id.removeprefix("ale_py:") and f"\n{envpools_game(env_id)}," in games


def _sentence(kind: str | None) -> str:
    scripts = tomllib.loads((script_copies.stock_folder() / "tasks.toml").read_text())
    return f". A task of that kind is trained by {scripts[kind]}" if kind else ""


def _of_spaces(observations: Any, actions: Any) -> str | None:
    if isinstance(actions, gym.spaces.Discrete) and image_layout(observations):
        return "image"
    if observations is not None and any(parts.pictures(observations)):
        return "image_parts"
    if isinstance(actions, gym.spaces.Discrete):
        return "discrete"
    if isinstance(actions, DISCRETE):
        return "multi_discrete"
    return "box" if isinstance(actions, gym.spaces.Box) else None


def _of_id(env_id: str, may_make: bool) -> str | None:
    suites = {"metaworld": ("MTBench-",), "humanoid_bench": HUMANOID_BENCH, "isaac": ISAAC, "mjlab": MJLAB}
    for kind, starts in suites.items():
        if env_id.startswith(starts):
            return kind
    if env_id.endswith((".xml", ".mjz")):
        return "robot"
    if _PLAYGROUND.fullmatch(env_id):
        return "playground"
    if _is_atari(env_id):
        return "atari"
    if may_make and env_id in gym.registry and not env_id.startswith("dm_control/"):
        with suppress(gym.error.Error, ImportError, TypeError), closing(gym.make(env_id)) as env:
            return _of_spaces(env.observation_space, env.action_space)
    return "box" if env_id.startswith("dm_control/") or ":" in env_id or env_id in gym.registry else None


def for_spaces(observations: Any, actions: Any) -> str:
    """The end of an error message: the scripts for an env with these spaces."""
    return _sentence(_of_spaces(observations, actions))


def for_masks() -> str:
    return _sentence("discrete")


def whose(env_id: str, but: str = "") -> str:
    """The end of an error message: the scripts for this kind of task, or nothing if that kind is `but`."""
    kind = _of_id(env_id, may_make=but != "box")
    return _sentence(None if kind == but else kind)
