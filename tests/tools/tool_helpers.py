"""What the tools' tests share."""

import os
import subprocess
import sys

from helpers import user_env


def python_unheard(*words, cwd):
    """The exit status of a command whose output and errors go to a pipe that is already closed."""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, env=user_env(), cwd=cwd, stdout=pipe, stderr=pipe, timeout=120).returncode
