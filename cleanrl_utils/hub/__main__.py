"""Put a finished run on the Hugging Face Hub.

    python -m cleanrl_utils.hub RUN [--hf-entity NAME] [--hf-public] [--hf-publish NAME ...]

The repository is <entity>/<env id>-<exp name>-seed<seed>. The token is HF_TOKEN, or the one from `hf auth login`.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import tyro

from cleanrl_utils import cli, policy
from cleanrl_utils.errors import short_errors
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import provenance, run_folder, script_copies
from cleanrl_utils.training import upload


@dataclass
class Args:
    run: tyro.conf.Positional[Path]  # the run folder
    hf_entity: str | None = None  # the user or organisation; by default the run's own, or else the token's owner
    hf_public: bool = False  # let anyone see the repository, which is otherwise private
    hf_private: bool = False  # keep it private, though the run had --hf-public
    hf_publish: list[str] = field(default_factory=list)  # the flags and --env-kwargs whose text may be uploaded
    name: str | None = None  # another name for the repository


def main(argv: list[str]) -> str:
    args = cli.parse_flags(Args, argv, __doc__)[0]
    config = run_folder.read_config(args.run, "the run")
    is_own = provenance.is_own(args.run, config)
    flags = {name: x for name, x in config["args"].items() if is_own or name not in provenance.OUTWARD}
    settings = Settings.of(SimpleNamespace(**flags))
    settings.hf_entity = args.hf_entity or settings.hf_entity
    settings.hf_publish = args.hf_publish or settings.hf_publish
    settings.hf_public = args.hf_public or settings.uploads_in_public
    settings.hf_private = args.hf_private
    stock = script_copies.stock(args.run, config)
    return upload.send(args.run, settings, policy.imported(stock) if stock else None, args.name)


if __name__ == "__main__":
    with short_errors():
        print(main(sys.argv[1:]))
