"""Tiny FastTD3 runs. They share one task and env count, so that the simulator is compiled once."""

import numpy as np
import torch
from helpers import Launcher, weights

from cleanrl import fasttd3_playground as fasttd3

CPU = torch.device("cpu")
TINY = (
    "--env-id CartpoleBalance --no-cuda --no-compile --num-envs 4 --num-eval-envs 4 --max-episode-steps 5 "
    "--total-timesteps 12 --learning-starts 2 --buffer-size 7 --batch-size 16 --num-steps 2 --num-atoms 11 "
    "--critic-hidden-dim 16 --actor-hidden-dim 16 --critic-learning-rate-end 1e-5 --reward-normalization"
)
PLAYGROUND = Launcher(fasttd3, TINY)
argv, tiny_args, train = PLAYGROUND.argv, PLAYGROUND.args, PLAYGROUND.train


def explorer(flags="", device=CPU):
    """The script's own, ready to step."""
    args = tiny_args(flags)
    fasttd3.torch_setup.set_up(args)
    envs = fasttd3.playground_vector.training_envs(fasttd3.make_env, args, fasttd3.Restarts(args.short_envs), device)
    sizes = fasttd3.Sizes.of(envs)
    made = fasttd3.Explorer(
        envs, fasttd3.Agent(*sizes, args).to(device), fasttd3.ReplayBuffer(sizes, device, args), args
    )
    made.start()
    return made


def check_compiled_matches_eager(runs, flags, tolerance):
    """Over 20 updates, which move the weights far more than the two differ."""
    modes = ("--total-timesteps 1", "--total-timesteps 13", "--total-timesteps 13 --compile")
    first, eager, compiled = (weights(train(runs, f"--eval-episodes 0 {flags} {mode}")) for mode in modes)
    names = [name for name in eager if name.startswith("agent.")]
    assert max(np.abs(eager[name] - first[name]).max() for name in names if "weight" in name) > 10 * tolerance
    for name in names:
        np.testing.assert_allclose(compiled[name], eager[name], atol=tolerance, rtol=tolerance, err_msg=name)
    assert compiled["critic.steps"] == 20
