"""Put a finished run on the Hugging Face Hub.

    python -m cleanrl_utils.hub RUN [--hf-entity NAME] [--hf-private]

The repository is <entity>/<env id>-<exp name>-seed<seed>. The token is HF_TOKEN, or the one from `hf auth login`.
"""

import fnmatch
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from cleanrl_utils import cli
from cleanrl_utils.errors import UserError, require, require_extra, short_errors
from cleanrl_utils.hub import model_card
from cleanrl_utils.storage import run_folder

_NEEDED = ["config.json", "result.json", "policy.npz", "*.py"]  # the script is compared with yours, and never run
_REPLACED = ["events.out.tfevents.*", "replay.mp4", "policy.onnx"]  # an earlier upload's would belong to another run


@contextmanager
def _talking(what: str) -> Iterator[Any]:
    """Yield the Hub's client, and report its failures in a line."""
    require_extra("the Hugging Face Hub", "hub", "huggingface_hub")
    from huggingface_hub import HfApi, errors

    try:
        yield HfApi()
    except errors.LocalTokenNotFoundError:
        raise UserError(f"{what}: there is no token; set HF_TOKEN, or run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{what}: the repository has no such revision") from None
    except errors.RepositoryNotFoundError:
        raise UserError(f"{what}: there is no such repository, or it is private and needs HF_TOKEN") from None
    except (errors.HTTPError, errors.HFValidationError, OSError) as error:
        raise UserError(f"{what}: {' '.join(str(error).split())[:300]}") from None


def _repository(flags: dict[str, Any], entity: str | None, private: bool, name: str | None = None) -> str:
    """The repository's id, once it is known that the token can write there."""
    name = name or re.sub(r"[/:]", "-", f"{flags['env_id']}-{flags['exp_name']}-seed{flags['seed']}")
    is_valid = re.fullmatch(r"\w([\w.-]{0,94}\w)?", name, re.ASCII) and not re.search(r"--|\.\.|\.git$", name)
    rule = "up to 96 ASCII letters, digits, '_', and single '-' or '.' between them"
    require(
        is_valid, f"the Hub's repository cannot be named {name!r}, as a name is {rule}; change --exp-name or --name"
    )
    with _talking("cannot upload") as api:
        account = api.whoami()
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        require(role != "read", "the Hub's token can only read; make one that can write, and set HF_TOKEN")
        owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", []))]
        owner = next((x for x in owners if x.lower() == (entity or owners[0]).lower()), None)
        require(owner, f"--hf-entity {entity}: this token belongs only to {', '.join(owners)}")
        repository = f"{owner}/{name}"
        is_public = private and api.repo_exists(repository) and not api.repo_info(repository).private
        require(not is_public, f"--hf-private: {repository} exists and is public; make it private, or use another name")
    return repository


def _commit(folder: Path, repository: str, private: bool, script: Any) -> str:
    content = model_card.files(folder, repository, script)
    with _talking(f"cannot upload to {repository}") as api:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        api.create_repo(repository, private=private, exist_ok=True)
        present = api.list_repo_files(repository)
        ours = [name for pattern in _REPLACED for name in fnmatch.filter(present, pattern)]
        changes = [CommitOperationDelete(name) for name in ours if name not in content]
        additions = [CommitOperationAdd(name, data) for name, data in content.items()]
        commit = api.create_commit(repository, [*changes, *additions], commit_message="Upload a trained policy")
    return f"hf://{repository}@{commit.oid}"


def upload(run: str | Path, entity: str | None = None, private: bool = False, name: str | None = None) -> str:
    """Upload a finished run, and return the id that --evaluate and `policy.load` take, with its revision."""
    flags = run_folder.read_config(Path(run), "the run")["args"]
    private = private or flags.get("hf_private", False)
    return _commit(Path(run), _repository(flags, entity or flags.get("hf_entity"), private, name), private, None)


def _upload_trained(folder: Path, args: Any) -> None:
    script = sys.modules.get(type(args).__module__)
    try:
        repository = _repository(vars(args), args.hf_entity, args.hf_private)
        uploaded = _commit(folder, repository, args.hf_private, script if hasattr(script, "presets") else None)
    except UserError as error:
        again = shlex.join(["python", "-m", "cleanrl_utils.hub", str(folder)])
        raise UserError(f"{error}. The run is saved; try again with: {again}") from None
    print(f"Uploaded as {uploaded}", file=sys.stderr)


def download(run: str, copy_to: Path | None = None) -> Path:
    """The folder of `hf://owner/name[@revision]` in the Hub's cache, or a copy of it under `copy_to`."""
    found = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(.+))?", run)
    require(found, f"write a run on the Hub as hf://owner/name or hf://owner/name@revision, not {run}")
    assert found
    with _talking(f"cannot download {run}") as api:
        folder = Path(api.snapshot_download(found[1], revision=found[2], allow_patterns=_NEEDED))
        require((folder / "policy.npz").exists(), f"{run} holds no policy.npz, so it is not a run of cleanrl-fast")
        if copy_to:
            copy = copy_to / f"{found[1].replace('/', '__')}__{folder.name[:7]}"
            folder = shutil.copytree(folder, copy, dirs_exist_ok=True, copy_function=shutil.copyfile)
            print(f"{run} is copied to {folder}", file=sys.stderr)
    return folder


@dataclass
class Args:
    run: tyro.conf.Positional[str]  # the run folder
    hf_entity: str | None = None  # the user or organisation; by default the run's own, or else the token's owner
    hf_private: bool = False  # make the repository private
    name: str | None = None  # another name for the repository


def main(argv: list[str]) -> None:
    args = cli.parse_flags(Args, argv, __doc__)[0]
    print(upload(args.run, args.hf_entity, args.hf_private, args.name))


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
