"""What the tools' tests share."""

import csv
import os
import shlex
import subprocess
import sys

from helpers import user_env

from cleanrl_utils.rlops import __main__ as rlops
from cleanrl_utils.rlops import options


def python_unheard(*words, cwd):
    """The exit status of a command whose output and errors go to a pipe that is already closed."""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, env=user_env(), cwd=cwd, stdout=pipe, stderr=pipe, timeout=120).returncode


def compare(line):
    """({(label, env id): each seed's score}, the notes as one text), without drawing anything."""
    parsed, experiments = options.parse(shlex.split(line))
    comparison = rlops.compare(parsed, experiments)
    scores = {key: sorted(comparison.scores(*key, parsed.window).tolist()) for key in comparison.cells}
    return scores, "\n".join(comparison.notes)


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))
