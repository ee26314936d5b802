"""Released names of ppo_continuous_action.py and rpo_continuous_action.py."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.compat import _adam, _gym_envs
from cleanrl_utils.compat._binding import bind
from cleanrl_utils.errors import require

METRICS = ("policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac")


def ppo_loss(script: Any, agent: Any, batch: dict[str, Tensor], args: Any) -> tuple[Tensor, Tensor]:
    loss, metrics = script.compute_loss(agent, batch, args)
    return loss, torch.stack([metrics[name] for name in METRICS]).detach()


def minibatch_step(
    script: Any, agent: Any, optimiser: Any, batch: dict[str, Tensor], rows: Tensor, args: Any
) -> Tensor:
    metrics = script.gradient_step(agent, optimiser, batch, rows, args)
    return torch.stack([metrics[name] for name in METRICS])


@torch.no_grad()
def collect(script: Any, envs: Any, policy: Any, std: Tensor, steps: int, act: Any = None) -> dict[str, np.ndarray]:
    """A rollout of arrays [step, env, ...], with normalised observations and unclipped actions."""
    raw_obs, rows, last_obs = torch.from_numpy(envs.obs), [], []  # raw_obs shares its memory with envs.obs
    for noise in torch.randn(steps, len(raw_obs), len(std)) * std:
        obs, actions, bounded_actions = (act or script.act)(policy, raw_obs, noise)
        rewards, terminated, ended = envs.step(bounded_actions.numpy())
        rows.append((obs, actions, rewards, terminated, ended))
        if len(ids := ended.nonzero()[0]):
            last_obs.append(policy.observe(raw_obs[ids]))
            envs.reset(ids)
    columns = zip(("obs", "actions", "rewards", "terminated", "ended"), zip(*rows, strict=True), strict=True)
    rollout = {name: torch.stack(x).numpy() if torch.is_tensor(x[0]) else np.array(x) for name, x in columns}
    rollout["next_obs"] = np.concatenate([rollout["obs"][1:], policy.normalise(raw_obs)[None].numpy()])
    if last_obs:
        rollout["next_obs"][rollout["ended"]] = torch.cat(last_obs).numpy()
    return rollout


def update(agent: Any, optimiser: Any, batch: dict[str, Tensor], step: Any, args: Any) -> dict[str, float]:
    """Run the epochs with `step`, which is `minibatch_step` compiled or not, and return what to log."""
    device, history = agent.log_std.device, []
    for _ in range(args.update_epochs):
        if (alpha := getattr(args, "rpo_alpha", None)) is not None:
            noise = torch.zeros(batch["actions"].shape)
            batch["mean_noise"] = (noise.uniform_(-alpha, alpha) if alpha else noise).to(device)
        for rows in torch.randperm(args.batch_size).to(device).split(args.minibatch_size):
            history.append(step(agent, optimiser, batch, rows, args).clone())  # a CUDA graph reuses its output
        if args.target_kl is not None and history[-1][METRICS.index("approx_kl")] > args.target_kl:
            break
    metrics = dict(zip(METRICS, history[-1].tolist(), strict=True))
    metrics["clipfrac"] = torch.stack(history)[:, METRICS.index("clipfrac")].mean().item()
    finite = all(map(math.isfinite, metrics.values())) and all(p.isfinite().all() for p in agent.parameters())
    require(finite, "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate")
    variance = batch["returns"].var().item()
    metrics["explained_variance"] = 1 - batch["advantages"].var().item() / variance if variance else math.nan
    return {f"losses/{name}": value for name, value in metrics.items()}


def play(script: Any, policy: Any, args: Any, videos: list[Path]) -> list[float]:
    return list(script.score(policy, args, videos).returns.tolist()) if args.eval_episodes else []


def adapters(script: Any) -> dict[str, Any]:
    functions = ppo_loss, minibatch_step, collect, update, play, _adam.load_weights
    return _gym_envs.shared(script) | bind(script, *functions, Adam=_adam.PpoAdam, METRICS=METRICS)
