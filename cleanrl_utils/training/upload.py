"""Putting a finished run on the Hugging Face Hub. --upload-model is checked before a run starts, and done after it."""

import fnmatch
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import withholding
from cleanrl_utils.storage.hub_client import talking
from cleanrl_utils.training import model_card

_REPLACED = ["events.out.tfevents.*", "replay.mp4", "policy.onnx"]  # an earlier upload's would belong to another run


def _repository(settings: Settings, name: str | None = None) -> str:
    """The repository's id, once it is known that the token can write there."""
    name = name or re.sub(
        r"[/:]", "-", f"{withholding.shown_id(settings.env_id)}-{settings.exp_name}-seed{settings.seed}"
    )
    is_valid = re.fullmatch(r"\w([\w.-]{0,94}\w)?", name, re.ASCII) and not re.search(r"--|\.\.|\.git$", name)
    rule = "a name is up to 96 ASCII letters, digits, '_', and single '-' or '.' between them"
    require(is_valid, f"the Hub's repository cannot be named {name!r}, as {rule}; change --exp-name or --name")
    with talking("cannot upload") as api:
        account = api.whoami()
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        require(role != "read", "the Hub's token can only read; make one that can write, and set HF_TOKEN")
        owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", []))]
        owner = next((x for x in owners if x.lower() == (settings.hf_entity or owners[0]).lower()), None)
        require(owner, f"--hf-entity {settings.hf_entity}: this token belongs only to {', '.join(owners)}")
        repository = f"{owner}/{name}"
        if not settings.uploads_in_public and api.repo_exists(repository):
            remedy = "add --hf-public, make it private, or use another name"
            require(api.repo_info(repository).private, f"{repository} exists and is public; {remedy}")
    return repository


def send(folder: Path, settings: Settings, script: ModuleType | None, name: str | None = None) -> str:
    """Upload a finished run, and return the id that --evaluate and `policy.load` take, with its revision."""
    repository = _repository(settings, name)
    content = model_card.files(folder, repository, script, settings.hf_publish)
    with talking(f"cannot upload to {repository}") as api:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        api.create_repo(repository, private=not settings.uploads_in_public, exist_ok=True)
        present = api.list_repo_files(repository)
        ours = [file for pattern in _REPLACED for file in fnmatch.filter(present, pattern)]
        deletions = [CommitOperationDelete(file) for file in ours if file not in content]
        additions = [CommitOperationAdd(file, data) for file, data in content.items()]
        commit = api.create_commit(repository, [*deletions, *additions], commit_message="Upload a trained policy")
    return f"hf://{repository}@{commit.oid}"


def require_possible(args: object) -> None:
    """Check the token, the repository's name, and the names in --hf-publish."""
    model_card.asked_for(Settings.of(args).hf_publish, vars(args))
    _repository(Settings.of(args))


def upload_finished(folder: Path, args: object) -> None:
    """Upload the run that has just been trained with `args`."""
    script = sys.modules.get(type(args).__module__)
    try:
        uploaded = send(folder, Settings.of(args), script if hasattr(script, "presets") else None)
    except UserError as error:
        again = shlex.join(["python", "-m", "cleanrl_utils.hub", str(folder)])
        raise UserError(f"{error}. The run is saved; try again with: {again}") from None
    print(f"Uploaded as {uploaded}", file=sys.stderr)
