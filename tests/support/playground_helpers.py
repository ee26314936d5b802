"""Tiny runs of the scripts for Playground's PPO and SAC. They share one task and env count."""

import pytest
from helpers import Launcher

from cleanrl import ppo_playground, ppo_playground_jax, ppo_playground_slm_lab, sac_playground

ENVS = "--no-cuda --num-envs 4 --num-eval-envs 4 --max-episode-steps 5 --total-timesteps 96 --short-envs 0"
PPO = (
    "--unroll-length 3 --batch-size 4 --num-minibatches 2 --num-updates-per-batch 2 --final-lr-share 0.5 "
    "--policy-hidden-layer-sizes 8 --value-hidden-layer-sizes 8"
)
SLM_LAB = PPO.replace("length 3", "length 6").replace("size 4 --num-minibatches 2", "size 12 --normalize-v-targets")
SAC = "--update-interval 6 --num-updates 2 --batch-size 8 --buffer-size 50 --learning-starts 24 --hidden-size 8"
TINY = {ppo_playground_jax: PPO, ppo_playground: f"{PPO} --no-compile", sac_playground: f"{SAC} --no-compile"}
TINY[ppo_playground_slm_lab] = f"{SLM_LAB} --no-compile"
each_script = pytest.mark.parametrize("script", TINY, ids=["ppo_jax", "ppo", "sac", "slm_lab"])
each_torch_script = pytest.mark.parametrize("script", [ppo_playground, sac_playground], ids=["ppo", "sac"])


def tiny(script):
    return Launcher(script, f"{ENVS} {TINY[script]}")
