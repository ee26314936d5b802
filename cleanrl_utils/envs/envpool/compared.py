"""The tasks on which EnvPool agreed with the task's own simulator, in tests/envs/test_fidelity.py.

Left out, since EnvPool differs: dm_control's finger, whose contacts are far softer in its older MuJoCo, and the
cartpoles with two or three poles, whose upper poles start with a tenth of the spread.
"""

import importlib.metadata

VERSIONS = ("1.2.5", "1.2.7")
_DM_CONTROL = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}
_MUJOCO = """
    Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Reacher Swimmer Walker2d
"""
_OTHERS = """
    Pusher-v5 Acrobot-v1 CartPole-v0 CartPole-v1 MountainCar-v0 MountainCarContinuous-v0 Pendulum-v1
    BipedalWalker-v3 BipedalWalkerHardcore-v3 LunarLander-v3 LunarLanderContinuous-v3
"""
TASKS = [f"dm_control/{domain}-{task}-v0" for domain, tasks in _DM_CONTROL.items() for task in tasks.split()]
TASKS += [f"{task}-v{version}" for task in _MUJOCO.split() for version in (4, 5)]
TASKS += _OTHERS.split()


def doubt(env_id: str) -> str | None:
    """Why `--env-backend auto` does not hand this task to EnvPool, or None if it may."""
    if env_id not in TASKS:
        return "it is not known to match on this task"
    version = importlib.metadata.version("envpool")
    return None if version in VERSIONS else f"its version {version} has not been compared"
