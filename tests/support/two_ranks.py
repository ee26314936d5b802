"""Run under torchrun by test_fasttd3_training.py: one whole run, and one that is stopped and resumed."""

import os
import signal
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from fasttd3_helpers import CPU, train
from helpers import only_run, resume

from cleanrl import fasttd3_playground as fasttd3
from cleanrl_utils import distributed
from cleanrl_utils.training import Run

root, end_iteration, stop_at = Path(sys.argv[1]), Run.end_iteration, None


def checked(run, interval, show):
    ranks = distributed.gather({name: part.state_dict() for name, part in run.state["modules"].items()})
    if ranks:
        torch.testing.assert_close(*ranks, atol=0, rtol=0)
    if run.iteration == stop_at:
        os.kill(os.getpid(), signal.SIGTERM)
    end_iteration(run, interval, show)


Run.end_iteration = checked
with distributed.joined(CPU):
    distributed.joined = lambda device: nullcontext()  # the three runs share one group
    train(root / "whole", "--eval-interval 3 --save-interval 4")
    stop_at = 7
    with suppress(SystemExit):
        train(root / "cut")
    resume(fasttd3, only_run(root / "cut"))
