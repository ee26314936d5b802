"""Which script takes which task, judged by its id alone."""

import re
from pathlib import Path

HUMANOID_BENCH = ("h1hand-", "h1-")
ISAAC = ("Isaac-",)
_PLAYGROUND = re.compile(
    r"(playground/)?(Acrobot|BallInCup|Cartpole|Cheetah|Finger|Fish|Hopper|Humanoid|Pendulum|PointMass|Reacher|Swimmer"
    r"|Walker|Apollo|Barkour|Berkeley|G1|Go1|H1|Op3|Spot|T1|Aero|Aloha|Leap|Panda)([A-Z]\w*|(?<=Cup|ass))"
)


def _is_atari(env_id: str) -> bool:
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d$", "", env_id)
    return f"\n{game}-v5," in (Path(__file__).parents[1] / "atari_human_random.csv").read_text()


def whose(env_id: str, but: str = "") -> str:
    """The end of an error message: the scripts for this kind of task, or nothing if those include `but`."""
    import gymnasium as gym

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
        scripts = "ppo_atari_envpool_xla_jax.py"
    elif env_id.startswith("dm_control/") or ":" in env_id or env_id in gym.registry:
        scripts = "rpo_continuous_action.py or another *_continuous_action.py script"
    return f". A task of that kind is trained by {scripts}" if scripts and not (but and but in scripts) else ""
