"""Whether a run folder was made here by this user, and what one that was not is allowed to ask for."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UserError
from cleanrl_utils.storage import further_files, imports

# Flags that send something off this machine, or say where to.
OUTWARD = {"track", "wandb_project_name", "wandb_entity"}
OUTWARD |= {"upload_model", "hf_entity", "hf_private", "hf_public", "hf_publish"}


def stamp(folder: Path, flags: Mapping[str, Any]) -> str:
    """It no longer fits once the folder is copied, or its env or destinations are edited."""
    vouched = {name: flags.get(name) for name in sorted(OUTWARD | {"env_id", "env_kwargs"})}
    return hashlib.sha256(json.dumps([folder.stat().st_ino, vouched]).encode()).hexdigest()[:16]


def is_own(folder: Path, config: Mapping[str, Any]) -> bool:
    is_users = sys.platform == "win32" or folder.stat().st_uid == os.getuid()
    return is_users and config.get("stamp") == stamp(folder, config["args"])


def _came_with_a_run(module: str, folder: Path) -> bool:
    """Whether it lies in any run's folder, or in a package that holds this run."""
    places = imports.files(module)
    places += [Path(x).resolve() for spec in imports.specs(module) for x in spec.submodule_search_locations or ()]
    around = {parent for place in places for parent in (place, *place.parents)}
    in_a_run = folder in around or any((x / "config.json").exists() and (x / "policy.npz").exists() for x in around)
    return in_a_run or any(map(folder.is_relative_to, places))


def _defines_envs(module: str) -> bool:
    """Unlike a program that does something else when it is imported."""
    sources = [path.read_bytes() for path in imports.users_files(imports.files(module)) if path.suffix == ".py"]
    return any((b"register" in source and b"gym" in source) or b"MjxEnv" in source for source in sources)


def _leads_to_a_run(text: str, folder: Path) -> bool:
    """As the name of a module, or as a path."""
    module = re.match(r"[\w-]+(?=:)|[\w-]+\.[\w.-]+", text)
    is_inside = os.path.isfile(text) and Path(text).resolve().is_relative_to(folder)
    return is_inside or bool(module and _came_with_a_run(module[0], folder))


def require_harmless(folder: Path, flags: Mapping[str, Any]) -> None:
    """Refuse an env, among these flags of a folder, that would import anything but the user's own envs."""
    folder = folder.resolve()
    module = imports.module_in(str(flags.get("env_id")))
    may_import = module and module not in sys.modules and imports.specs(module)
    if may_import and (_came_with_a_run(module, folder) or not _defines_envs(module)):
        remedy = f"if you trust that code, add --env-id {shlex.quote(flags['env_id'])}, or import it first"
        raise UserError(f"{folder} asks to import {module}, and was not made here; {remedy}")
    for name, value in dict(flags.get("env_kwargs") or {}).items():
        if any(_leads_to_a_run(text, folder) for text in further_files.texts(value)):
            remedy = f"if you trust them, add --env-kwargs {shlex.quote(f'{name}={value}')}"
            raise UserError(f"{folder} points its env at files that came with a run; {remedy}")
