"""Put a finished run on the Hugging Face Hub.

    python -m cleanrl_utils.hub RUN [--hf-entity NAME] [--hf-private]

The repository is <entity>/<env id>-<exp name>-seed<seed>. The token is HF_TOKEN, or the one from `hf auth login`.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import tyro

from cleanrl_utils import cli, policy
from cleanrl_utils.errors import short_errors
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder, script_copies
from cleanrl_utils.training import upload


@dataclass
class Args:
    run: tyro.conf.Positional[Path]  # the run folder
    hf_entity: str | None = None  # the user or organisation; by default the run's own, or else the token's owner
    hf_private: bool = False  # make the repository private
    name: str | None = None  # another name for the repository


def main(argv: list[str]) -> str:
    args = cli.parse_flags(Args, argv, __doc__)[0]
    config = run_folder.read_config(args.run, "the run")
    settings = Settings.of(SimpleNamespace(**config["args"]))
    settings.hf_entity = args.hf_entity or settings.hf_entity
    settings.hf_private |= args.hf_private
    stock = script_copies.stock(args.run, config)
    return upload.send(args.run, settings, policy.imported(stock) if stock else None, args.name)


if __name__ == "__main__":
    with short_errors():
        print(main(sys.argv[1:]))
