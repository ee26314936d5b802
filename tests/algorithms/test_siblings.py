"""Scripts repeat each other on purpose. What they repeat must not drift apart."""

import ast
import io
import re
import tokenize

import pytest
from helpers import ROOT
from scripts import TINY

RECIPE = "TASKS FAST FAST_DM_CONTROL sizes networks budget"
FASTTD3 = """
    Batch critic_loss actor_loss project_distribution cosine NETWORK_FLAGS Normaliser plain_network unit_length
    orthogonal Scaler SimbaBlock SimbaNetwork ReplayBuffer sample_windows sample precision act
    update_critics update_actor
"""
SHARED = {
    ("fasttd3_playground", "fasttd3_continuous_action"): f"{FASTTD3} RewardScaler Policy Critics Agent make_batch",
    ("fasttd3_playground", "fasttd3_multitask"): f"{FASTTD3} export_onnx",
    ("ppo_continuous_action", "fasttd3_continuous_action"): "make_env",
    ("ppo_continuous_action", "ddpg_continuous_action"): "make_env",
    ("ppo_playground", "sac_playground"): "make_env Normaliser",
    ("ppo_playground", "ppo_playground_jax"): RECIPE,
    ("ddpg_continuous_action", "ddpg_jax"): "make_env FAST presets ReplayBuffer explore step_envs score",
}


def definitions(script):
    source = (ROOT / "cleanrl" / f"{script}.py").read_text()
    found, lines = {}, source.splitlines()
    for node in ast.parse(source).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        found[getattr(target, "name", getattr(target, "id", None))] = "\n".join(
            lines[node.lineno - 1 : node.end_lineno]
        )
    return found


@pytest.mark.parametrize("scripts", SHARED, ids="-".join)
def test_shared_definitions_are_identical(scripts):
    first, second = map(definitions, scripts)
    for name in SHARED[scripts].split():
        assert first[name] == second[name]


def test_the_ddpg_scripts_have_the_same_flags():
    in_torch, in_jax = (re.sub(" +#.*", "", definitions(x)["Args"]) for x in ("ddpg_continuous_action", "ddpg_jax"))
    assert re.sub(r" +(export_onnx|torch_deterministic):.*\n", "", in_torch) == in_jax


@pytest.mark.parametrize("script", TINY)
def test_a_script_stays_short_and_comes_to_its_loss_early(script):
    source = (ROOT / "cleanrl" / f"{script}.py").read_text()
    layout = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}
    tokens = [x for x in tokenize.generate_tokens(io.StringIO(source).readline) if x.type not in layout]
    limits = {"fasttd3": 7500, "playground": 6000, "ddpg": 4000, "": 4400}
    assert len(tokens) <= next(limit for word, limit in limits.items() if word in script)
    first_loss = source[: re.search(r"^def \w+_loss", source, re.M).start()].count("\n") + 1
    assert first_loss <= (300 if "playground" in script else 200)
