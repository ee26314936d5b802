"""Copy one of the scripts into your folder, to try an idea in it.

python -m cleanrl_utils.new rpo_continuous_action my_idea.py
"""

import argparse
import shlex
import sys
from pathlib import Path

from cleanrl_utils.errors import UserError, require, short_errors
from cleanrl_utils.storage import script_copies


def main(argv: list[str]) -> None:
    scripts = {path.stem: path for path in sorted(script_copies.stock_folder().glob("[!_]*.py"))}
    parser = argparse.ArgumentParser("python -m cleanrl_utils.new", description="Copy a script into your folder.")
    parser.add_argument("script", type=lambda x: Path(x).stem, choices=scripts, metavar="SCRIPT", help="%(choices)s")
    parser.add_argument("copy", type=Path, nargs="?", metavar="COPY", help="a new .py file; by default my_SCRIPT.py")
    args = parser.parse_args(argv)
    copy = args.copy or Path(f"my_{args.script}.py")
    require(copy.suffix == ".py", f"the copy's name must end in .py, and {copy} does not")
    try:
        with copy.open("xb") as file:
            file.write(scripts[args.script].read_bytes())
    except OSError as error:
        raise UserError(f"cannot write {copy} ({error.strerror}); choose another name") from None
    print(f"Wrote {copy}. For its flags: python {shlex.quote(str(copy))} --help")


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
