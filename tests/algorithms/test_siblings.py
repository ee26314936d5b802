"""Scripts repeat each other on purpose. What they repeat must not drift apart."""

import ast
import re

import pytest
from helpers import ROOT

RECIPE = "TASKS FAST sizes networks budget"
PLAYGROUND = "Normaliser score log_evaluation export_onnx evaluate"
FASTTD3 = """
    Batch critic_loss actor_loss project_distribution cosine WARM_START Normaliser plain_network unit_length
    orthogonal Scaler SimbaBlock SimbaNetwork ReplayBuffer sample_windows sample precision act
    update_critics update_actor clipped_share keep_in_range
"""
FLASHSAC = """
    Agent Batch critic_loss actor_loss alpha_loss squash project_distribution learning_rate Linear BatchNorm Block
    Network project_weights Actor Critics RewardScaler ReplayBuffer make_batch act hold_lengths precision update_actor
    update_critics learn log_evaluation export_onnx clipped_share keep_in_range
"""
OFF_POLICY = "TASKS make_env mlp Critic Batch step_envs score export_onnx load_policy evaluate"
SOFTMAX = "make_env Menu masked pick log_prob_and_entropy score load_policy evaluate"
SHARED = {
    ("ppo", "ppo_continuous_action"): "mlp compute_gae merge_moments scale_rewards gradient_step",
    ("ppo_locomotion", "ppo_own_robot"): "ramp_at Normaliser gaussian_log_prob compute_gae gradient_step learn",
    ("ppo", "ppo_lstm"): f"{SOFTMAX} compute_gae merge_moments scale_rewards",
    ("ppo", "ppo_atari_envpool"): "pick compute_gae gradient_step learn",
    ("ppo", "ppo_pixels"): "compute_gae merge_moments scale_rewards gradient_step",
    ("pqn", "ppo_atari_envpool"): "masked convolutions export_onnx load_policy evaluate",
    ("pqn", "dqn"): "epsilon_at masked",
    ("dqn", "ddpg_continuous_action"): "move_towards",
    ("flashsac_continuous_action", "flashsac_playground"): FLASHSAC,
    ("flashsac_continuous_action", "ppo_continuous_action"): "make_env",
    ("ddpg_continuous_action", "sac_continuous_action"): OFF_POLICY,
    ("fasttd3_playground", "fasttd3_continuous_action"): f"{FASTTD3} RewardScaler Policy Critics Agent make_batch",
    ("fasttd3_playground", "fasttd3_multitask"): f"{FASTTD3} export_onnx",
    ("ppo_continuous_action", "fasttd3_continuous_action"): "make_env",
    ("ppo_continuous_action", "ddpg_continuous_action"): "make_env TASKS",
    ("ppo_playground", "sac_playground"): PLAYGROUND,
    ("ppo_playground", "ppo_playground_slm_lab"): PLAYGROUND,
    ("sac_playground", "ppo_playground_slm_lab"): "make_env",
    ("ppo_playground", "ppo_playground_jax"): RECIPE,
    ("ddpg_continuous_action", "ddpg_jax"): "make_env TASKS FAST presets ReplayBuffer explore step_envs score",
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


def test_rpo_differs_from_ppo_only_where_the_algorithms_do():
    ppo, rpo = map(definitions, ("ppo_continuous_action", "rpo_continuous_action"))
    changed = {name for name in rpo.keys() - {None} if rpo[name] != ppo.get(name)}
    assert changed == {"ALGORITHM", "Args", "compute_loss", "learn", "FAST", "ALPHAS", "presets"}


def test_td3_differs_from_ddpg_only_where_the_algorithms_do():
    ddpg, td3 = map(definitions, ("ddpg_continuous_action", "td3_continuous_action"))
    changed = {name for name in td3.keys() - {None} if td3[name] != ddpg.get(name)}
    maths = {"target_actions", "td_targets", "critic_loss", "actor_loss", "gradient_steps"}
    assert changed == {"ALGORITHM", "Args", "Agent", "train", *maths}
    assert td3["train"].replace('torch.randn_like(batches["actions"]), ', "") == ddpg["train"]


def test_the_ddpg_scripts_have_the_same_flags():
    in_torch, in_jax = (re.sub(" +#.*", "", definitions(x)["Args"]) for x in ("ddpg_continuous_action", "ddpg_jax"))
    assert re.sub(r" +torch_deterministic:.*\n", "", in_torch) == in_jax
