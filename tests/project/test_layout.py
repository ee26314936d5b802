"""The utilities keep to their floors, have no circle of imports, and leave each other's private names alone."""

import ast
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, python

FLOORS = [  # from the bottom
    "torch_setup jax_setup machine distributed storage flags flag_grid cli errors",
    "evaluation export policy replay optim compiling dlpack",
    "training shared_training replicas",
    "envs playground",
    "benchmark rlops tuner hub hns new enjoy check",
]
FLOOR_OF = {name: height for height, names in enumerate(FLOORS) for name in names.split()}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "cleanrl_utils").rglob("*.py")
}


def imported(module):
    """(module, name or None) for each import of the package's own, wherever it stands."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cleanrl_utils"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in TREES else (node.module, alias.name)


def floor(module):
    return FLOOR_OF[module.split(".")[1]]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names(module):
    """Those that it defines, as a function, a class, a variable or an attribute of its own objects."""
    for node in ast.walk(TREES[module]):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif is_stored and isinstance(node, ast.Name):
            yield node.id
        elif is_stored and isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_module_imports_from_a_higher_floor():
    modules = TREES.keys() - {"cleanrl_utils"}
    assert [(x, other) for x in modules for other, _ in imported(x) if floor(other) > floor(x)] == []


def test_there_is_no_circle():
    order = TopologicalSorter({module: {other for other, _ in imported(module)} for module in TREES}).static_order()
    assert set(order) == TREES.keys()


@pytest.mark.parametrize("package", FLOOR_OF)
def test_no_module_uses_anothers_private_name(package):
    ours = {name for module in TREES for name in private_names(module) if is_private(name)}
    for module in (x for x in TREES if x.split(".")[1:2] == [package]):
        used = {node.attr for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)}
        assert (used & ours) - set(private_names(module)) == set(), module
        for other, name in imported(module):
            assert not is_private(name or other.rpartition(".")[2]), module


def test_no_script_imports_mujoco_before_its_flags_have_chosen_a_gl_backend():
    imports = "; ".join(f"import cleanrl.{path.stem}" for path in ROOT.glob("cleanrl/[!_]*.py"))
    done = python("-c", f"{imports}; import sys; print('mujoco' in sys.modules)")
    assert done.stdout.split() == ["False"], done.stderr
