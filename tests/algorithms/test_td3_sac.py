"""TD3 and SAC: their maths against values worked out by hand, and whole runs. test_ddpg.py covers what they repeat."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import evaluate, read_json, resume, same_weights, scalars, weights
from scripts import launcher

from cleanrl import sac_continuous_action as sac
from cleanrl import td3_continuous_action as td3

TD3, SAC = launcher("td3_continuous_action"), launcher("sac_continuous_action")
each_script = pytest.mark.parametrize("tiny", [TD3, SAC], ids=["td3", "sac"])
LOW, HIGH = np.array([-1.0, 0.0]), np.array([1.0, 8.0])  # centres 0 and 4, scales 1 and 4
OBS = torch.zeros(2, 1)
BATCH = {"obs": OBS, "next_obs": OBS, "actions": torch.tensor([[0.0, 2], [0, 4]])}
BATCH |= {"rewards": torch.tensor([1.0, 2]), "terminated": torch.tensor([0.0, 1])}


@torch.no_grad()
def plain_agent(script, args):
    """The actor's outputs are 0. Q1 is the second action + 1, and Q2 is 6, in the targets too."""
    agent = script.Agent(1, LOW, HIGH, args)
    for parameter in agent.parameters():
        parameter.zero_()
    for first, second in (agent.critics, agent.target_critics if script is td3 else agent.targets):
        first.network[0].weight[0, -1] = first.network[2].weight[0, 0] = first.network[4].weight[0, 0] = 1
        first.network[4].bias.fill_(1)
        second.network[4].bias.fill_(6)
    return agent


def test_the_defaults_are_the_published_ones():
    shared = {"env_id": "Hopper-v4", "total_timesteps": 10**6, "buffer_size": 10**6, "gamma": 0.99, "tau": 0.005}
    shared |= {"batch_size": 256, "policy_frequency": 2, "num_envs": 1, "hidden_size": 256}
    own = {"learning_rate": 3e-4, "learning_starts": 25_000, "exploration_noise": 0.1}
    assert (shared | own | {"policy_noise": 0.2, "noise_clip": 0.5}).items() <= vars(td3.parse_args([])).items()
    own = {"policy_lr": 3e-4, "q_lr": 1e-3, "learning_starts": 5000, "target_network_frequency": 1}
    assert (shared | own | {"alpha": 0.2, "autotune": True}).items() <= vars(sac.parse_args([])).items()


def test_td3s_noise_is_clipped_then_scaled_and_each_action_keeps_its_own_bounds():
    actor = plain_agent(td3, args := TD3.args()).target_actor
    noise = torch.tensor([[1.0, 1], [9, -9]])
    assert td3.target_actions(actor, OBS, noise, args).tolist() == [pytest.approx([0.2, 4.8]), [0.5, 2]]
    loud = TD3.args("--noise-clip 2 --policy-noise 2")
    assert td3.target_actions(actor, OBS, noise, loud).tolist() == [[1, 8], [1, 0]]


def test_td3s_update():
    agent = plain_agent(td3, args := TD3.args("--gamma 0.5 --learning-rate 1e-9"))
    ongoing = BATCH | {"terminated": torch.zeros(2)}
    noise = torch.tensor([[0.0, -1], [0, 9]])  # second actions of 3.2 and 6, which Q1 values at 4.2 and 7
    assert td3.td_targets(agent, ongoing, noise, args).tolist() == pytest.approx([1 + 4.2 / 2, 2 + 6 / 2])
    metrics = td3.gradient_steps(agent, {name: x[None] for name, x in BATCH.items()}, noise[None], args)
    errors = (0.1**2 + 3**2) / 2, (2.9**2 + 4**2) / 2  # the targets are 3.1 and 2, Q1 is 3 and 5, and Q2 is 6
    expected = {"qf1_loss": errors[0], "qf2_loss": errors[1], "qf_loss": sum(errors) / 2}
    expected |= {"qf1_values": 4, "qf2_values": 6, "actor_loss": -5}
    assert {tag.removeprefix("losses/"): x.item() for tag, x in metrics.items()} == pytest.approx(expected)


def test_td3s_actor_climbs_the_first_critic_even_when_it_is_the_higher():
    agent = plain_agent(td3, args := TD3.args("--learning-rate 1e-9"))
    agent.critics[1].network[4].bias.data.fill_(-3)
    metrics = td3.gradient_steps(agent, {name: x[None] for name, x in BATCH.items()}, torch.zeros(1, 2, 2), args)
    assert metrics["losses/actor_loss"].item() == pytest.approx(-5)


# With outputs of 0, log sigma is -1.5. At the mean, each action has 1.5 - log(2 pi) / 2, less the log of its scale.
LOG_PROB = 3 - math.log(2 * math.pi) - math.log(4)


def test_sacs_density_is_in_the_envs_units():
    actor = plain_agent(sac, SAC.args()).actor
    half = math.atanh(0.5) * math.exp(1.5)  # the noise at which tanh is 0.5, and its slope 0.75
    actions, log_probs = actor.sample(OBS, torch.tensor([[0, 0], [0, half]]))
    assert actions.flatten().tolist() == pytest.approx([0, 4, 0, 6])
    assert log_probs.tolist() == pytest.approx([LOG_PROB, LOG_PROB - half**2 / 2 - math.log(0.75)], abs=1e-5)


@pytest.mark.parametrize(("flags", "alpha"), [("--alpha 0.3", 1), ("--alpha 0.3 --no-autotune", 0.3)])
def test_sacs_target_and_losses(flags, alpha):
    agent, still = plain_agent(sac, args := SAC.args(f"--gamma 0.5 {flags}")), torch.zeros(2, 2)
    targets = sac.td_targets(agent, BATCH, still, args)
    assert targets.tolist() == pytest.approx([1 + (5 - alpha * LOG_PROB) / 2, 2])
    assert sac.actor_loss(agent, OBS, still, args).item() == pytest.approx(alpha * LOG_PROB - 5)
    assert sac.alpha_loss(agent, OBS, still).item() == pytest.approx(2 - LOG_PROB)


def test_sacs_rates_and_the_turns_of_its_targets():
    """Adam's first steps move a weight by the rate each. Q2's bias is far above its targets, and so falls."""
    args = SAC.args("--gamma 0 --tau 0.25 --target-network-frequency 2 --q-lr 0.01 --policy-lr 0.001")
    agent = plain_agent(sac, args)
    sac.gradient_steps(agent, {name: torch.stack([x, x]) for name, x in BATCH.items()}, torch.zeros(3, 2, 2, 2), args)
    assert agent.critics[1].network[4].bias.item() == pytest.approx(5.98, abs=1e-5)
    assert agent.targets[1].network[4].bias.item() == pytest.approx(5.995, abs=1e-5)
    assert agent.actor.network[4].bias[1].item() == pytest.approx(0.002, rel=0.01)
    assert agent.log_alpha.item() == pytest.approx(-0.02, rel=0.01)


@each_script
def test_resuming_is_exact_and_the_log_has_the_published_tags(tiny, tmp_path):
    flags = "--learning-starts 12 --num-envs 2 --env-backend gymnasium --num-workers 0"
    whole = tiny.train(tmp_path / "whole", flags)
    assert same_weights(resume(tiny.script, tiny.stopped(tmp_path / "cut", flags, 9)), whole)
    steps = [int(weights(whole)[f"{name}_adam.steps"]) for name in ("critic", "actor")]
    assert steps == [42, 42 if tiny is SAC else 21]
    tags = ["qf1_loss", "qf2_loss", "qf_loss", "qf1_values", "qf2_values", "actor_loss"]
    assert all(scalars(whole, f"losses/{tag}") for tag in tags + ["alpha", "alpha_loss"] * (tiny is SAC))


@each_script
def test_it_learns_and_exports_what_it_plays(tiny, tmp_path):
    flags = "--env-id toy_envs:Aim-v0 --num-envs 2 --total-timesteps 1400 --hidden-size 32 --batch-size 64 --gamma 0"
    own = "--learning-rate 3e-3 --exploration-noise 0.3" if tiny is TD3 else "--policy-lr 3e-3 --q-lr 1e-2"
    folder = tiny.train(tmp_path, f"{flags} {own} --learning-starts 600 --checkpoint-interval 0")
    assert evaluate(tiny.script, folder, "--export-onnx")["eval_return"] > -1.5
    assert read_json(folder / "result.json")["train_return"] < -1.5
    actor = tiny.script.load_policy(str(folder), tiny.script.parse_args(["--evaluate", str(folder)]))
    obs = np.random.default_rng(0).normal(size=(9, actor.obs_size)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(folder / "policy.onnx").run(["action"], {"observation": obs})
    np.testing.assert_allclose(actions, actor.act(obs), atol=1e-4)
