"""Scripts repeat each other on purpose. What they repeat must not drift apart."""

import ast

import pytest
from helpers import ROOT

GYMNASIUM = "make_env GymnasiumSim EnvPoolSim"
PLAYGROUND = "JaxSim choose_backend end_episodes play"
RECIPE = "TASKS FAST FAST_DM_CONTROL METRICS sizes networks budget"
FASTTD3 = """
    end_episodes plain_network unit_length orthogonal Scaler SimbaBlock SimbaNetwork Normaliser Replay sample_windows
    project_distribution critic_loss actor_loss cosine AdamW precision act critic_step actor_step
    load_weights warm_start
"""
SINGLE_TASK = "RewardScaler Policy Critics Agent make_batch Learner"
SHARED = {
    ("fasttd3_playground", "fasttd3_continuous_action"): f"{FASTTD3} {SINGLE_TASK}",
    ("fasttd3_playground", "fasttd3_multitask"): FASTTD3,
    ("ppo_continuous_action", "fasttd3_continuous_action"): GYMNASIUM,
    ("ddpg_jax", "fasttd3_continuous_action"): "finite_bounds",
    ("fasttd3_playground", "ppo_playground"): PLAYGROUND,
    (
        "ppo_playground",
        "sac_playground",
    ): f"{PLAYGROUND} make_task EnvPoolSim episode_limits Envs Normaliser Adam prepare",
    ("ppo_playground", "ppo_playground_jax"): f"{RECIPE} make_task episode_limits",
    ("ppo_continuous_action", "ddpg_continuous_action"): GYMNASIUM,
    ("ddpg_continuous_action", "ddpg_jax"): f"{GYMNASIUM} FAST presets finite_bounds Envs Replay collect METRICS play",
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


@pytest.mark.parametrize(("name", "only_in_torch"), [("Args", ("onnx", "torch_")), ("train", ("onnx",))])
def test_the_ddpg_scripts_have_the_same_flags_and_loop(name, only_in_torch):
    in_torch, in_jax = (definitions(x)[name].splitlines() for x in ("ddpg_continuous_action", "ddpg_jax"))
    assert [line for line in in_torch if not any(word in line for word in only_in_torch)] == in_jax
