"""Talking to the Hugging Face Hub, and downloading a run from it. `training.upload` puts one there."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UserError, require, require_extra
from cleanrl_utils.storage.run_folder import ROBOT

_NEEDED = ["config.json", "result.json", "policy.npz", ROBOT, "*.py"]  # a script is only compared with yours


@contextmanager
def talking(what: str) -> Iterator[Any]:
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
    except (errors.HTTPError, ValueError, OSError) as error:
        raise UserError(f"{what}: {' '.join(str(error).split())[:300]}") from None


def download(run: str, copy_to: Path | None = None) -> Path:
    """The folder of `hf://owner/name[@revision]` in the Hub's cache, or a copy of it under `copy_to`."""
    found = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(.+))?", run)
    require(found, f"write a run on the Hub as hf://owner/name or hf://owner/name@revision, not {run}")
    assert found
    with talking(f"cannot download {run}") as api:
        folder = Path(api.snapshot_download(found[1], revision=found[2], allow_patterns=_NEEDED))
        require((folder / "policy.npz").exists(), f"{run} holds no policy.npz, so it is not a run of cleanrl-fast")
        if copy_to:
            copy = copy_to / f"{found[1].replace('/', '__')}__{folder.name[:7]}"
            folder = shutil.copytree(folder, copy, dirs_exist_ok=True, copy_function=shutil.copyfile)
            print(f"{run} is copied to {folder}", file=sys.stderr)
    return folder
