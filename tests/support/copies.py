"""A user's edited copies of the scripts."""

import importlib
import itertools
import sys

import knobs
import pytest
from helpers import ROOT
from scripts import TINY, quick_for

GYMNASIUM = [name for name in TINY if "continuous_action" in name or name == "ddpg_jax"]
PLAYGROUND = [name for name in TINY if "playground" in name]
TORCH = [name for name in TINY if not name.endswith("_jax")]
_KINDS = ("rpo_continuous_action", "ddpg_continuous_action", "fasttd3_continuous_action")
each_gymnasium_script = pytest.mark.parametrize("name", quick_for(*_KINDS, among=GYMNASIUM))
_numbers = itertools.count()


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Imports a copy of a script, with each edit (text, its replacement) made, and with `before` above its flags."""
    (place := tmp_path / "copies").mkdir()
    monkeypatch.syspath_prepend(place)
    monkeypatch.setattr(knobs, "scale", 1.0)  # put back afterwards, since some edits change it
    names = []

    def copy_of(name, *edits, before=""):
        source = (ROOT / "cleanrl" / f"{name}.py").read_text()
        for old, new in edits:
            assert old in source, old
            source = source.replace(old, new)
        names.append(f"my_idea_{next(_numbers)}")
        (place / f"{names[-1]}.py").write_text(source.replace("@dataclass\n", f"{before}\n\n@dataclass\n", 1))
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield copy_of
    for name in names:
        sys.modules.pop(name, None)


def use_backend(backend, monkeypatch):
    import torch

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile(f, backend=backend, **rest))
    torch.compiler.reset()


@pytest.fixture
def tracing_only(monkeypatch):
    """torch traces, guards and differentiates as usual, but generates no code, which would take most of a minute."""
    use_backend("aot_eager", monkeypatch)


def wrapping(*lines):
    """The edit that adds these lines to the end of make_env."""
    return "    return env\n", "".join(f"    {line}\n" for line in (*lines, "return env"))


def new_flag(declaration):
    return "    total_timesteps: ", f"    {declaration}\n    total_timesteps: "


@pytest.fixture
def no_physics(monkeypatch):
    """A DOUBLE for MJX's physics, which leaves the state as it is. Compiling the real one takes up to a minute."""
    from cleanrl_utils import playground
    from cleanrl_utils.envs import playground_vector

    playground.jax_device(None)
    playground.registry_for("CheetahRun")
    from mujoco import mjx

    for name in ("step", "forward"):
        monkeypatch.setattr(mjx, name, lambda _, data: data)
    monkeypatch.setattr(playground_vector, "_programs", {})
