import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl_utils import storage

ROOT = Path(__file__).parents[2]
TINY = (
    "--env-id toy_envs:Target-v0 --no-compile --no-cuda --num-steps 16 --num-minibatches 2 --update-epochs 2 "
    "--total-timesteps 96 --eval-episodes 2"
)


def argv(runs, flags=""):
    """A command line for a tiny run. `flags` replace the tiny defaults."""
    return [*TINY.split(), "--runs-dir", str(runs), *shlex.split(flags)]


def tiny_args(script, flags=""):
    args = script.parse_args(argv("unused", flags))
    args.check()
    return args


def train(script, runs, flags=""):
    return script.train(script.parse_args(argv(runs, flags)))


def resume(script, folder, flags=""):
    return script.train(script.parse_args(["--resume", str(folder), *flags.split()]))


def evaluate(script, folder, flags=""):
    return script.evaluate(script.parse_args(["--evaluate", str(folder), *flags.split()]))


def user_env(**variables):
    """The environment of a user's shell, in which the toy envs can be imported."""
    env = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "DISPLAY")}
    return {**env, "PYTHONPATH": str(ROOT / "tests/support"), **variables}


def python(*words, cwd=None, prefix=(), **variables):
    command = [*prefix, sys.executable, *map(str, words)]
    return subprocess.run(command, env=user_env(**variables), cwd=cwd, capture_output=True, text=True, timeout=600)


def only_run(runs):
    (folder,) = Path(runs).iterdir()
    return folder


def read_json(path):
    return json.loads(path.read_text())


def scalars(folder, tag):
    """Every (step, value) of a tag as written, read by TensorBoard's loader with nothing purged."""
    events = (e for path in sorted(folder.glob("events.*")) for e in LegacyEventFileLoader(str(path)).Load())
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def weights(folder):
    """The networks, normaliser and optimiser in a run's checkpoint."""
    return storage.load_tree(folder / "checkpoint.npz")["state"]["modules"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
