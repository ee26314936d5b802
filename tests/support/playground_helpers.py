"""Tiny runs of the scripts for Playground's PPO and SAC. They share one task and env count."""

import pytest
from helpers import Launcher
from playground_flags import ENVS, PPO, SAC, SLM_LAB

from cleanrl import ppo_playground, ppo_playground_jax, ppo_playground_slm_lab, sac_playground

TINY = {ppo_playground_jax: PPO, ppo_playground: f"{PPO} --no-compile", sac_playground: f"{SAC} --no-compile"}
TINY[ppo_playground_slm_lab] = f"{SLM_LAB} --no-compile"
each_script = pytest.mark.parametrize("script", TINY, ids=["ppo_jax", "ppo", "sac", "slm_lab"])
each_torch_script = pytest.mark.parametrize("script", [ppo_playground, sac_playground], ids=["ppo", "sac"])


def tiny(script):
    return Launcher(script, f"{ENVS} {TINY[script]}")
