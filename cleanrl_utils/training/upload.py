"""--upload-model: checked before a run starts, and done once it has finished."""

from pathlib import Path
from typing import Any


def require_possible(args: Any) -> None:
    from cleanrl_utils import hub

    hub._repository(vars(args), args.hf_entity, args.hf_private)


def upload_finished(folder: Path, args: Any) -> None:
    from cleanrl_utils import hub

    hub._upload_trained(folder, args)
