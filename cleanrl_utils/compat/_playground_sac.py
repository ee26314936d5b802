"""Released names of sac_playground.py."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.compat._adam import load_weights
from cleanrl_utils.compat._binding import Bound, bind

CRITIC_METRICS = ("losses/qf1_loss", "losses/qf2_loss", "losses/qf1_values", "losses/qf2_values", "losses/qf_loss")
ACTOR_METRICS = ("losses/actor_loss", "losses/alpha", "losses/alpha_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --q-lr and --policy-lr"


def replay_class(script: Any) -> type:
    class Replay(script.ReplayBuffer):
        def __init__(self, envs: Any, args: Any) -> None:
            super().__init__(envs, envs.device, replace(args, num_envs=envs.count))

        def add(self, step: dict[str, Tensor]) -> None:
            used = self.columns["obs"].shape[1]
            super().add(**step | {name: step[name][:, :used] for name in ("obs", "next_obs")})

        def restore(self, state: dict[str, Any]) -> None:
            self.load_state_dict(state)

    return Replay


def critic_step(
    script: Any, agent: Any, batch: dict[str, Tensor], noise: Tensor, move_targets: bool, args: Any
) -> Tensor:
    metrics = script.update_critics(agent, batch, noise, move_targets, args)
    return torch.stack([metrics[name] for name in CRITIC_METRICS])


def actor_step(script: Any, agent: Any, raw_obs: Tensor, noises: Tensor, args: Any) -> Tensor:
    metrics = script.update_actor(agent, raw_obs, noises, args)
    return torch.stack([metrics[name] for name in ACTOR_METRICS if name in metrics])


class Learner(Bound):
    """The two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Any, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, self.script.Envs(args, device, training=True)
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        self.replay, self.agent = self.script.Replay(self.envs, args), self.script.Agent(self.envs, args).to(device)
        self.steps, self.updates, self.refill = 0, 0, 0
        self.metrics: dict[tuple[str, ...], Tensor] = {}
        self.compiled = args.compile and machine.can_compile()

        def compiled(function: Any, mode: str = "reduce-overhead") -> Any:
            return machine.compile_torch(function, device.type == "cuda", mode) if self.compiled else function

        self.act = compiled(self.script.act, "default")
        self.critic_step, self.actor_step = compiled(self.script.critic_step), compiled(self.script.actor_step)

    @machine.one_torch_thread()
    def collect(self) -> Tensor:
        """One step of every env, into the replay buffer. Returns [scored, return, length] for each env."""
        noise = torch.randn(self.envs.count, self.envs.action_size, device=self.device)
        actions = self.act(self.agent.policy, self.envs.obs, noise, self.args)  # this also updates the normaliser
        step = self.envs.step(actions.uniform_(-1, 1) if self.steps < self.args.learning_starts else actions)
        self.replay.add(step)
        return torch.stack([step["scored"], step["returns"], step["lengths"]])

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        move_targets = self.updates % args.target_network_frequency == 0
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, batch, noise, move_targets, args).clone()
        for _ in range(args.policy_frequency if self.updates % args.policy_frequency == 0 else 0):
            noises = torch.randn(2, *noise.shape, device=self.device)
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, batch["obs"], noises, args).clone()

    def iterate(self) -> Tensor:
        """Collect and learn. On a GPU nothing in here waits for a result."""
        episodes = torch.stack([self.collect() for _ in range(self.args.update_interval)], dim=1)
        for _ in range(self.args.num_updates if self.steps >= self.args.learning_starts else 0):
            self.update(self.replay.sample(self.args.batch_size))
        self.steps += self.args.per_iteration
        return episodes

    def read_metrics(self) -> dict[str, float]:
        """Without --autotune, there is no alpha_loss."""
        return {k: x for names, values in self.metrics.items() for k, x in zip(names, values.tolist(), strict=False)}

    def state_dict(self) -> dict[str, Any]:
        state = {
            "modules": self.agent.state_dict(),
            "envs": self.envs.state_dict(),
            "rng": self.script.random_state(self.device),
        }
        counters = {"steps": self.steps, "updates": self.updates, "refill": max(self.refill, len(self.replay))}
        keep = self.args.save_replay or self.replay.bytes <= self.script.LARGEST_SAVED_REPLAY
        return {**state, "counters": counters, "replay": self.replay.state_dict() if keep else None}

    def restore(self, saved: dict[str, Any]) -> None:
        load_weights(self.agent, saved["modules"])
        self.script.restore_random_state(saved["rng"], self.device)
        vars(self).update(saved["counters"])
        if saved["replay"]:
            self.replay.restore(saved["replay"])
        self.envs.restore(saved["envs"], epoch=self.steps)


def adapters(script: Any) -> dict[str, Any]:
    constants = {"CRITIC_METRICS": CRITIC_METRICS, "ACTOR_METRICS": ACTOR_METRICS, "DIVERGED": DIVERGED}
    return bind(script, critic_step, actor_step, Learner, Replay=replay_class(script), **constants)
