"""Tiny runs of the three scripts for Playground's PPO and SAC. They share one task and env count."""

import signal

import pytest
from helpers import only_run

from cleanrl import ppo_playground, ppo_playground_jax, sac_playground
from cleanrl_utils.logger import Logger

ENVS = "--no-cuda --num-envs 4 --num-eval-envs 4 --max-episode-steps 5 --total-timesteps 96 --short-envs 0"
PPO = (
    "--unroll-length 3 --batch-size 4 --num-minibatches 2 --num-updates-per-batch 2 --final-lr-share 0.5 "
    "--policy-hidden-layer-sizes 8 --value-hidden-layer-sizes 8"
)
SAC = "--update-interval 6 --num-updates 2 --batch-size 8 --buffer-size 50 --learning-starts 24 --hidden-size 8"
TINY = {ppo_playground_jax: PPO, ppo_playground: f"{PPO} --no-compile", sac_playground: f"{SAC} --no-compile"}
each_script = pytest.mark.parametrize("script", TINY, ids=["ppo_jax", "ppo", "sac"])
each_torch_script = pytest.mark.parametrize("script", [ppo_playground, sac_playground], ids=["ppo", "sac"])


def argv(script, runs, flags=""):
    return [*ENVS.split(), *TINY[script].split(), "--runs-dir", str(runs), *flags.split()]


def tiny_args(script, flags=""):
    return script.parse_args(argv(script, "unused", flags))


def train(script, runs, flags=""):
    """The run's folder, or a list of them for several seeds."""
    folders = script.train(script.parse_args(argv(script, runs, flags)))
    return folders[0] if isinstance(folders, list) and len(folders) == 1 else folders


def stop(script, runs, flags, monkeypatch):
    """Start a run, and send it SIGTERM when it first reports progress or, for SAC, learns."""
    owner, name = (script.Learner, "update") if script is sac_playground else (Logger, "progress")
    original = getattr(owner, name)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(owner, name, lambda *x: (signal.raise_signal(signal.SIGTERM), original(*x))[1])
        train(script, runs, flags)


def stopped(script, runs, flags, monkeypatch):
    stop(script, runs, flags, monkeypatch)
    return only_run(runs)
