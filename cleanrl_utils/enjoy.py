"""Play any run, from a folder or from the Hugging Face Hub, with the script that trained it.

    python -m cleanrl_utils.enjoy RUN [--script PATH] [the script's flags]

RUN is a run folder or hf://owner/name@revision. --render plays in a window, and --capture-video films. No code is taken
from the run: if a modified copy of a script trained it, name your copy with --script.
"""

import argparse
import os
import sys
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import short_errors
from cleanrl_utils.storage import run_folder, script_copies


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(  # tyro would take RUN in `--render RUN` for the value of a flag it does not know
        usage=argparse.SUPPRESS, description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--script", metavar="PATH")
    own, flags = parser.parse_known_args(argv)
    folder = Path(cli.local(own.run))
    script = script_copies.find(folder, run_folder.read_config(folder, "the run"), own.script, "--script PATH")
    os.execv(sys.executable, [sys.executable, str(script), f"--evaluate={own.run}", *flags])


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
