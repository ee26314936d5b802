import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl_utils import evaluation, storage
from cleanrl_utils.envs import last_observations
from cleanrl_utils.replay import Ring
from cleanrl_utils.training import Run

ROOT = Path(__file__).parents[2]
TINY = (
    "--env-id toy_envs:Target-v0 --no-compile --no-cuda --num-steps 16 --num-minibatches 2 --update-epochs 2 "
    "--total-timesteps 96 --eval-episodes 2"
)


class Launcher:
    """Tiny runs of one script, in this process. The `flags` of each call replace the tiny ones."""

    def __init__(self, script, flags):
        self.script, self.flags = script, flags

    def argv(self, runs, flags=""):
        return [*self.flags.split(), "--no-cuda", "--runs-dir", str(runs), *shlex.split(flags)]

    def args(self, flags=""):
        args = self.script.parse_args(self.argv("unused", flags))
        args.check()
        return args

    def train(self, runs, flags=""):
        """The run's folder, or a list of them for several seeds."""
        folders = self.script.train(self.script.parse_args(self.argv(runs, flags)))
        return folders[0] if isinstance(folders, list) and len(folders) == 1 else folders

    def stopped(self, runs, flags="", iteration=2):
        with stopping(iteration):
            self.train(runs, flags)
        return only_run(runs)


@contextmanager
def stopping(iteration):
    """A run in here gets SIGTERM during this iteration, and must exit as it then should."""
    end_iteration = Run.end_iteration

    def signalled(run, *inputs, **keywords):
        if run.step == iteration * (run.step - run.began):
            signal.raise_signal(signal.SIGTERM)
        end_iteration(run, *inputs, **keywords)

    with mock.patch.object(Run, "end_iteration", signalled), pytest.raises(SystemExit, match="143"):
        yield


def without_replay():
    """Checkpoints in here leave the buffer's rows out, as do those of a large one that is then killed."""
    state_dict = Ring.state_dict
    return mock.patch.object(Ring, "state_dict", lambda ring, rows=True: state_dict(ring, rows=False))


class Recorder:
    """In place of a run, for a rollout. `finished` has each episode's (transition, score, length)."""

    def __init__(self, envs):
        self.width, self.step, self.finished, self.nonfinite = envs.num_envs, 0, [], 0

    def record(self, info):
        self.finished += [(self.step + x.place + 1, x.score, x.length) for x in evaluation.episodes(info)]
        self.nonfinite += evaluation.as_numpy(info.get("nonfinite", 0)).sum()
        self.step += self.width


def transitions(envs, steps, action=0.0, seed=1):
    """Steps of a vector env of tensors, as columns [step, env, ...]. `returns` and `lengths` are 0 unless scored."""
    import torch

    obs, rows = envs.reset(seed=seed)[0], []
    for _ in range(steps):
        row = {"obs": obs, "returns": torch.zeros(len(obs)), "lengths": torch.zeros(len(obs))}
        actions = torch.full((len(obs), *envs.single_action_space.shape), action)
        obs, row["rewards"], row["terminated"], truncated, info = envs.step(actions)
        for episode in evaluation.episodes(info):
            row["returns"][episode.place], row["lengths"][episode.place] = episode.score, episode.length
        rows.append(row | {"next_obs": last_observations(obs, info), "ended": row["terminated"] | truncated})
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def argv(runs, flags=""):
    """A command line for a tiny run of PPO or RPO, as are the next two."""
    return Launcher(None, TINY).argv(runs, flags)


def tiny_args(script, flags=""):
    return Launcher(script, TINY).args(flags)


def train(script, runs, flags=""):
    return Launcher(script, TINY).train(runs, flags)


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


def skip_without_box2d(flags):
    """Box2D has no wheel for Python 3.14. On an earlier one, its absence is a failure."""
    if sys.version_info >= (3, 14) and any(task in flags for task in ("BipedalWalker", "CarRacing", "LunarLander")):
        pytest.importorskip("Box2D")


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
