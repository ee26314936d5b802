"""Scripts repeat each other on purpose. What they repeat must not drift apart."""

import ast

import pytest
from helpers import ROOT

GYMNASIUM = "make_env GymnasiumSim EnvPoolSim"
SHARED = {
    ("ppo_continuous_action", "ddpg_continuous_action"): GYMNASIUM,
    ("ddpg_continuous_action", "ddpg_jax"): f"{GYMNASIUM} FAST presets finite_bounds Envs Replay collect METRICS play",
}


def definitions(script):
    source = (ROOT / "cleanrl" / f"{script}.py").read_text()
    nodes = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign))
    return {getattr(x, "name", None) or ast.unparse(x.targets[0]): ast.get_source_segment(source, x) for x in nodes}


@pytest.mark.parametrize("scripts", SHARED, ids="-".join)
def test_shared_definitions_are_identical(scripts):
    first, second = map(definitions, scripts)
    for name in SHARED[scripts].split():
        assert first[name] == second[name]


@pytest.mark.parametrize(("name", "only_in_torch"), [("Args", ("onnx", "torch_")), ("train", ("onnx",))])
def test_the_ddpg_scripts_have_the_same_flags_and_loop(name, only_in_torch):
    in_torch, in_jax = (definitions(x)[name].splitlines() for x in ("ddpg_continuous_action", "ddpg_jax"))
    assert [line for line in in_torch if not any(word in line for word in only_in_torch)] == in_jax
