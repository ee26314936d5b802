"""Tiny FastTD3 runs. They share one task and env count, so that the simulator is compiled once."""

import shlex

import torch

from cleanrl import fasttd3_playground as fasttd3

CPU = torch.device("cpu")
TINY = (
    "--env-id CartpoleBalance --no-cuda --no-compile --num-envs 4 --num-eval-envs 4 --max-episode-steps 5 "
    "--total-timesteps 12 --learning-starts 2 --buffer-size 7 --batch-size 16 --num-steps 2 --num-atoms 11 "
    "--critic-hidden-dim 16 --actor-hidden-dim 16 --critic-learning-rate-end 1e-5 --reward-normalization"
)


def argv(runs, flags=""):
    return [*TINY.split(), "--runs-dir", str(runs), *shlex.split(flags)]


def tiny_args(flags=""):
    return fasttd3.parse_args(argv("unused", flags))


def train(runs, flags=""):
    return fasttd3.train(fasttd3.parse_args(argv(runs, flags)))


def started(flags="", device=CPU):
    """A learner whose envs are ready to step."""
    learner = fasttd3.Learner(tiny_args(flags), device)
    learner.envs.start()
    return learner


def check_compiled_matches_eager(flags, device, tolerance):
    states = []
    for mode in ("--no-compile", "--compile"):
        learner = started(f"{flags} {mode}", device)
        first = torch.cat([x.detach().flatten() for x in learner.agent.parameters()])
        for _ in range(13):
            learner.iterate()
        assert learner.updates == 20 and learner.compiled == (mode == "--compile")
        states.append(learner.agent.state_dict())
    assert (torch.cat([x.detach().flatten() for x in learner.agent.parameters()]) - first).abs().max() > 10 * tolerance
    torch.testing.assert_close(*states, atol=tolerance, rtol=tolerance)
