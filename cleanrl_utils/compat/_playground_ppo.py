"""Released names of ppo_playground.py. They take the recipe from the flags."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import machine
from cleanrl_utils.compat._adam import PlaygroundAdam, load_weights
from cleanrl_utils.compat._binding import Bound, bind

METRICS = ("training/total_loss", "training/policy_loss", "training/v_loss", "training/entropy_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def mlp(script: Any, widths: list[int], args: Any) -> nn.Sequential:
    return script.swish_network(widths, script.lecun_uniform if args.recipe == "brax" else script.orthogonal)


def classes(script: Any) -> dict[str, type]:
    class Policy(script.TanhPolicy):
        def __init__(self, envs: Any, args: Any) -> None:
            self.squashed = args.recipe == "brax"
            super().__init__(envs, args, script.lecun_uniform if self.squashed else script.orthogonal)
            self.kind = script.TanhPolicy if self.squashed else script.ClippedPolicy

        def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
            return self.kind.distribution(self, obs)

        def bound(self, samples: Tensor) -> Tensor:
            return self.kind.bound(self, samples)

        def log_slope(self, samples: Tensor) -> Tensor:
            return self.kind.log_slope(self, samples)

    class Agent(nn.Module):
        """All that an update reads and changes."""

        def __init__(self, envs: Any, args: Any) -> None:
            super().__init__()
            self.policy = Policy(envs, args)
            self.critic = mlp(script, [envs.critic_obs_size, *args.value_hidden_layer_sizes, 1], args)
            self.target_moments, self.recipe = script.Normaliser(1), args.recipe
            epsilon = 1e-8 if args.recipe == "brax" else 1e-5
            self.adams = nn.ModuleList(PlaygroundAdam(group, args.learning_rate, epsilon) for group in self.groups())

        def groups(self) -> list[list[nn.Parameter]]:
            """The parameters whose gradients are clipped together."""
            actor, critic = list(self.policy.parameters()), list(self.critic.parameters())
            return [actor + critic] if self.recipe == "brax" else [actor, critic]

    return {"Policy": Policy, "Agent": Agent}


def entropy(mean: Tensor, std: Tensor, noise: Tensor, squashed: bool) -> Tensor:
    """The Gaussian's entropy, plus log tanh' at one sample if it is squashed."""
    samples = mean + std * noise
    log_slope = 2 * (math.log(2) - samples - nn.functional.softplus(-2 * samples)) if squashed else 0
    return (std.log() + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)


def ppo_losses(script: Any, agent: Any, batch: dict[str, Tensor], noise: Tensor, args: Any) -> tuple[Tensor, ...]:
    values = agent.critic(batch["obs"]).squeeze(-1)
    if args.recipe == "brax":
        inputs = batch["rewards"], values.detach(), batch["ended"], args.discounting, args.gae_lambda
        targets, advantages = script.compute_targets(*inputs)
        batch = batch | {"obs": batch["obs"][:-1], "targets": targets, "advantages": advantages}
        values = values[:-1]
    losses = script.compute_losses(agent, batch, values, noise, 0.25 if args.recipe == "brax" else 0.5, args)
    return losses["policy_loss"], losses["v_loss"], losses["entropy_loss"]


def act(script: Any, policy: Any, raw_obs: Tensor, noise: Tensor, args: Any) -> tuple[Tensor, ...]:
    return tuple(script.RECIPES[args.recipe].act(policy, raw_obs[:, : len(policy.normaliser.mean)], noise, args))


def make_batch(script: Any, agent: Any, rollout: dict[str, Tensor], args: Any) -> dict[str, Tensor]:
    used = {name: rollout[name][..., : rollout["seen"].shape[-1]] for name in ("obs", "next_obs")}
    return dict(script.RECIPES[args.recipe].make_batch(agent, rollout | used, args))


def minibatch_step(script: Any, agent: Any, batch: dict[str, Tensor], noise: Tensor, args: Any) -> Tensor:
    losses = torch.stack(list(script.RECIPES[args.recipe].step(agent, batch, noise, args).values()))
    return torch.cat([losses.sum()[None], losses])


class Learner(Bound):
    """The two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Any, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, self.script.Envs(args, device, training=True)
        floats = 8 * (self.envs.sim.sizes[1] + self.envs.action_size)
        machine.require_memory(4 * floats * args.per_iteration, "a rollout", "--batch-size or --num-envs", device.index)
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        self.agent, self.steps, self.metrics = (
            self.script.Agent(self.envs, args).to(device),
            0,
            torch.zeros(len(METRICS)),
        )
        self.act, self.step, self.compiled = (
            self.script.act,
            self.script.minibatch_step,
            args.compile and machine.can_compile(),
        )
        if self.compiled:
            self.act = machine.compile_torch(self.script.act, device.type == "cuda", "default")
            self.step = machine.compile_torch(self.script.minibatch_step, device.type == "cuda")

    @machine.one_torch_thread()
    def collect(self) -> dict[str, Tensor]:
        """An iteration's transitions, [step, env, ...], on the device."""
        envs, steps = self.envs, []
        for _ in range(self.args.per_iteration // envs.count):
            noise = torch.randn(envs.count, envs.action_size, device=self.device)
            actions, samples, log_probs, seen = self.act(self.agent.policy, envs.obs, noise, self.args)
            steps.append(envs.step(actions) | {"samples": samples, "log_probs": log_probs, "seen": seen})
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    def update(self, batch: dict[str, Tensor]) -> None:
        history = []
        for _ in range(self.args.num_updates_per_batch):
            for sequences in torch.randperm(batch["ended"].shape[1], device=self.device).split(self.args.batch_size):
                minibatch = {name: column.index_select(1, sequences) for name, column in batch.items()}
                metrics = self.step(self.agent, minibatch, torch.randn_like(minibatch["samples"]), self.args)
                history.append(metrics.clone())  # a CUDA graph reuses its output
        self.metrics = torch.stack(history).mean(0)

    def iterate(self, progress: float) -> Tensor:
        """Collect and learn. Returns [scored, return, length] for each step and env."""
        self.learning_rate = self.args.learning_rate * (1 - (1 - self.args.final_lr_share) * progress)
        for adam in self.agent.adams:
            adam.get_buffer("lr").fill_(self.learning_rate)
        self.update(self.script.make_batch(self.agent, rollout := self.collect(), self.args))
        self.steps += self.args.per_iteration
        return torch.stack([rollout["scored"], rollout["returns"], rollout["lengths"]])

    def read_metrics(self) -> dict[str, float]:
        return dict(zip(METRICS, self.metrics.tolist(), strict=True)) | {"charts/learning_rate": self.learning_rate}

    def state_dict(self) -> dict[str, Any]:
        state = {
            "modules": self.agent.state_dict(),
            "envs": self.envs.state_dict(),
            "rng": self.script.random_state(self.device),
        }
        return {**state, "steps": self.steps}

    def restore(self, saved: dict[str, Any]) -> None:
        load_weights(self.agent, saved["modules"])
        self.script.restore_random_state(saved["rng"], self.device)
        self.steps = saved["steps"]
        self.envs.restore(saved["envs"], epoch=self.steps)


def adapters(script: Any) -> dict[str, Any]:
    functions = mlp, entropy, ppo_losses, act, make_batch, minibatch_step
    return bind(script, *functions, Learner, METRICS=METRICS, DIVERGED=DIVERGED) | classes(script)
