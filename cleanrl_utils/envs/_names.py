"""Which script takes which task, judged by its id or its spaces."""

import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from cleanrl_utils.envs import DISCRETE, _image_layout

HUMANOID_BENCH = ("h1hand-", "h1-")
ISAAC = ("Isaac-",)
_FOR_BOXES = "rpo_continuous_action.py or another *_continuous_action.py script"
_FOR_IMAGES = "ppo_atari_envpool.py or pqn.py"
_PLAYGROUND = re.compile(
    r"(playground/)?(Acrobot|BallInCup|Cartpole|Cheetah|Finger|Fish|Hopper|Humanoid|Pendulum|PointMass|Reacher|Swimmer"
    r"|Walker|Apollo|Barkour|Berkeley|G1|Go1|H1|Op3|Spot|T1|Aero|Aloha|Leap|Panda)([A-Z]\w*|(?<=Cup|ass))"
)


def _is_atari(env_id: str) -> bool:
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d$", "", env_id)
    return f"\n{game}-v5," in (Path(__file__).parents[1] / "atari_human_random.csv").read_text()


def _sentence(scripts: str, but: str = "") -> str:
    return f". A task of that kind is trained by {scripts}" if scripts and not (but and but in scripts) else ""


def _scripts_for(observations: Any, actions: Any) -> str:
    if isinstance(actions, gym.spaces.Discrete):
        return _FOR_IMAGES if _image_layout(observations) else "ppo.py, ppo_lstm.py, dqn.py or pqn.py"
    if isinstance(actions, DISCRETE):
        return "ppo.py or ppo_lstm.py"
    return _FOR_BOXES if isinstance(actions, gym.spaces.Box) else ""


def for_spaces(observations: Any, actions: Any) -> str:
    """The end of an error message: the scripts for an env with these spaces."""
    return _sentence(_scripts_for(observations, actions))


def whose(env_id: str, but: str = "") -> str:
    """The end of an error message: the scripts for this kind of task, or nothing if those include `but`."""
    scripts = ""
    if env_id.startswith("MTBench-"):
        scripts = "fasttd3_multitask.py"
    elif env_id.startswith(HUMANOID_BENCH):
        scripts = "fasttd3_continuous_action.py or flashsac_continuous_action.py"
    elif env_id.startswith(ISAAC):
        scripts = "fasttd3_continuous_action.py"
    elif _PLAYGROUND.fullmatch(env_id):
        scripts = "ppo_playground.py, sac_playground.py, flashsac_playground.py or fasttd3_playground.py"
    elif _is_atari(env_id):
        scripts = f"ppo_atari_envpool_xla_jax.py, {_FOR_IMAGES}, with an id such as Pong-v5"
    elif env_id.startswith("dm_control/") or ":" in env_id or env_id in gym.registry:
        scripts = _FOR_BOXES
        if but != "rpo" and env_id in gym.registry and not env_id.startswith("dm_control/"):
            with suppress(gym.error.Error, ImportError, TypeError), closing(gym.make(env_id)) as env:
                scripts = _scripts_for(env.observation_space, env.action_space)
    return _sentence(scripts, but)
