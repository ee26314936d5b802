"""Copy one of the scripts into your folder, to try an idea in it.

python -m cleanrl_utils.new rpo_continuous_action my_idea.py
"""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from cleanrl_utils import cli
from cleanrl_utils.errors import UserError, require, short_errors
from cleanrl_utils.storage import script_copies

SCRIPTS = {path.stem: path for path in sorted(script_copies.stock_folder().glob("[!_]*.py"))}
_NAME = tyro.conf.arg(
    constructor=tyro.extras.literal_type_from_choices(SCRIPTS), metavar="SCRIPT", help=", ".join(SCRIPTS)
)


@dataclass
class Args:
    script: tyro.conf.Positional[Annotated[str, _NAME]]
    copy: tyro.conf.Positional[Path | None] = None  # a new .py file; by default my_SCRIPT.py


def main(argv: list[str]) -> None:
    name = [Path(word).stem for word in argv[:1]]  # a script's path will do
    args = cli.parse_flags(Args, name + argv[1:], __doc__)[0]
    copy = args.copy or Path(f"my_{args.script}.py")
    require(copy.suffix == ".py", f"the copy's name must end in .py, and {copy} does not")
    try:
        with copy.open("xb") as file:
            file.write(SCRIPTS[args.script].read_bytes())
    except OSError as error:
        raise UserError(f"cannot write {copy} ({error.strerror}); choose another name") from None
    print(f"Wrote {copy}. For its flags: python {shlex.quote(str(copy))} --help")


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
