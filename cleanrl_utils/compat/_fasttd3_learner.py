"""FastTD3's `Learner` and its loop, on the scripts' own networks and losses."""

import json
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import distributed, export, machine, run_folder
from cleanrl_utils.compat._adam import AdamW, load_weights
from cleanrl_utils.compat._binding import Bound
from cleanrl_utils.errors import require

CRITIC_METRICS = ("qf_loss", "qf_max", "qf_min", "critic_grad_norm", "buffer_rewards")
ACTOR_METRICS = ("actor_loss", "actor_grad_norm")


def replay_class(script: Any) -> type:
    class Replay(script.ReplayBuffer):
        def __init__(self, envs: Any, args: Any) -> None:
            super().__init__(envs, envs.device, replace(args, num_envs=envs.count))
            self.slots = self.size

        def add(self, step: dict[str, Tensor]) -> None:
            super().add(**step)

        def cut(self) -> None:
            self.newest("ended").fill_(True)

        def restore(self, state: dict[str, Any]) -> None:
            self.load_state_dict(state)

    return Replay


def _set_up(optimiser: AdamW, like: Tensor, args: Any) -> AdamW:
    optimiser.weight_decay = args.weight_decay
    optimiser.scaled = args.amp and args.amp_dtype == "fp16" and like.is_cuda
    return optimiser


def critic_step(
    script: Any, agent: Any, optimiser: AdamW, batch: dict[str, Tensor], noise: Tensor, args: Any
) -> Tensor:
    metrics = script.update_critics(agent, _set_up(optimiser, noise, args), batch, noise, args)
    return torch.stack([metrics[name] for name in CRITIC_METRICS])


def actor_step(script: Any, agent: Any, optimiser: AdamW, batch: dict[str, Tensor], args: Any) -> Tensor:
    metrics = script.update_actor(agent, _set_up(optimiser, batch["obs"], args), batch, args)
    return torch.stack([metrics[name] for name in ACTOR_METRICS])


class Learner(Bound):
    """One process's share of a run: the two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Any, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, self.script.Envs(args, device, training=True)
        self.replay = self.script.Replay(self.envs, args)
        torch.manual_seed(int(np.random.SeedSequence([args.seed, distributed.rank()]).generate_state(1)[0]))
        self.agent = self.make_agent()
        self.critic_adam, self.actor_adam = AdamW(self.agent.critics), AdamW(self.agent.policy)
        self.modules = nn.ModuleDict({"agent": self.agent, "critic": self.critic_adam, "actor": self.actor_adam})
        distributed.copy_from_rank_zero(self.modules.to(device))
        self.noise_scales, self.discounted_returns = self.draw_noise_scales(), torch.zeros(args.num_envs, device=device)
        self.iteration, self.updates, self.refill = 0, 0, 0
        self.metrics: dict[tuple[str, ...], Tensor] = {}
        self.compiled = args.compile and machine.can_compile()

        def compiled(function: Any, mode: str) -> Any:
            return machine.compile_torch(function, device.type == "cuda", mode) if self.compiled else function

        self.act, self.make_batch = compiled(self.script.act, "default"), compiled(self.script.make_batch, "default")
        self.critic_step, self.actor_step = (
            compiled(step, args.compile_mode) for step in (self.script.critic_step, self.script.actor_step)
        )

    def make_agent(self) -> Any:
        return self.script.Agent(self.envs.obs_size, self.envs.critic_obs_size, self.envs.action_size, self.args)

    def draw_noise_scales(self) -> Tensor:
        return torch.empty(self.args.num_envs, 1, device=self.device).uniform_(self.args.std_min, self.args.std_max)

    def collect(self) -> dict[str, Tensor]:
        """One step of every env, into the replay buffer."""
        noise = self.noise_scales * torch.randn(self.envs.count, self.envs.action_size, device=self.device)
        step = self.envs.step(self.act(self.agent.policy, self.envs.obs, noise, self.args))
        self.replay.add(step)
        self.noise_scales = torch.where(step["ended"][:, None], self.draw_noise_scales(), self.noise_scales)
        if self.args.reward_normalization:
            returns = self.args.gamma * self.discounted_returns + step["rewards"]
            self.agent.reward_scaler.update(returns, *([self.envs.one_hot] if hasattr(self.envs, "tasks") else []))
            self.discounted_returns = torch.where(step["ended"], 0, returns)
        return step

    def sample(self) -> dict[str, Tensor]:
        uniform = torch.rand(max(1, self.args.batch_size // self.envs.count), self.envs.count, device=self.device)
        written = torch.full((), self.replay.written, device=self.device)
        return self.make_batch(
            self.agent, self.replay.columns, written, uniform, written >= self.args.buffer_size, self.args
        )

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, self.critic_adam, batch, noise, args).clone()
        if self.updates % args.policy_frequency == 0:
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, self.actor_adam, batch, args).clone()

    def iterate(self) -> dict[str, Tensor]:
        """Collect and learn. On a GPU nothing in here waits for a result."""
        args, step, progress = self.args, self.collect(), self.iteration / self.args.total_timesteps
        self.critic_adam.lr.fill_(
            self.script.cosine(args.critic_learning_rate, args.critic_learning_rate_end, progress)
        )
        self.actor_adam.lr.fill_(self.script.cosine(args.actor_learning_rate, args.actor_learning_rate_end, progress))
        if self.iteration > args.learning_starts and self.replay.written >= args.num_steps:
            for _ in range(args.num_updates):
                self.update(self.sample())
        self.iteration += 1
        return step

    def read_metrics(self) -> dict[str, float]:
        """The latest metrics under their published names. Stops the run if it has diverged."""
        metrics = {k: x for names, values in self.metrics.items() for k, x in zip(names, values.tolist(), strict=True)}
        finite = torch.stack([x.isfinite().all() for x in self.agent.state_dict().values()]).all()
        require(finite, "the loss is no longer finite; the last good checkpoint is kept. Try lower learning rates")
        return metrics | {"critic_lr": self.critic_adam.lr.item(), "actor_lr": self.actor_adam.lr.item()}

    def state_dict(self) -> dict[str, Any]:
        """Complete on rank 0, which gathers what each process has of its own."""
        rng = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
        own: dict[str, Any] = {"rng": {self.device.type: rng}} | self.env_state()
        own |= {"noise_scales": self.noise_scales.cpu(), "discounted_returns": self.discounted_returns.cpu()}
        keep = self.args.save_replay or self.replay.bytes * distributed.size() <= 2e9
        own["replay"] = self.replay.state_dict() if keep else None
        counters = {"iteration": self.iteration, "updates": self.updates}
        counters["refill"] = max(self.refill, min(self.replay.written, self.replay.slots))
        return {"modules": self.modules.state_dict(), "counters": counters, "ranks": distributed.gather(own)}

    def env_state(self) -> dict[str, Any]:
        return {"envs": self.envs.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        count = len(saved["ranks"])
        require(count == distributed.size(), f"--resume: this run needs torchrun --nproc-per-node {count}")
        own = saved["ranks"][distributed.rank()]
        load_weights(self.modules, saved["modules"])
        vars(self).update(saved["counters"])
        self.noise_scales.copy_(torch.from_numpy(own["noise_scales"]))
        if (rng := own["rng"].get(self.device.type)) is not None:
            (torch.cuda if self.device.type == "cuda" else torch).set_rng_state(torch.from_numpy(rng))
        if own["replay"]:
            self.replay.restore(own["replay"])
        self.restore_envs(own)

    def restore_envs(self, own: dict[str, Any]) -> None:
        self.envs.start()  # whatever is drawn once per run comes out the same again
        if self.envs.restore(own["envs"]):
            self.discounted_returns.copy_(torch.from_numpy(own["discounted_returns"]))
        else:
            print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
            self.envs.start(epoch=self.iteration)
            self.replay.cut()


class MultitaskLearner(Learner):
    def make_agent(self) -> Any:
        return self.script.Agent(self.envs.obs_size, self.envs.action_size, self.args)

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, self.critic_adam, batch, noise, args).clone()
        self.agent.critics.embedding.limit_length()
        if self.updates % args.policy_frequency == 0:
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, self.actor_adam, batch, args).clone()
            self.agent.policy.embedding.limit_length()

    def env_state(self) -> dict[str, Any]:
        return {"nonfinite_resets": self.envs.nonfinite_resets.item()}

    def restore_envs(self, own: dict[str, Any]) -> None:
        print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
        self.envs.nonfinite_resets += own["nonfinite_resets"]
        self.envs.start(epoch=self.iteration)
        self.replay.cut()


def learn(script: Any, learner: Any, eval_envs: Any, run: run_folder.Run | None, args: Any) -> None:
    """The loop. Every process takes the same branches, since most of them exchange something."""
    per_iteration, policy = args.num_envs * distributed.size(), learner.agent.policy
    unlogged: list[Tensor] = []  # [ended, return, length] of each step, left on the device until it is time to log
    saved_policy = nn.Sequential(policy, learner.envs.bounds) if hasattr(learner.envs, "bounds") else policy
    timed_from: tuple[int, float] | None = None

    def due(interval: int) -> bool:
        return interval > 0 and learner.iteration % interval == 0

    def stopping() -> bool:
        return distributed.anyone(run and run.stop_signal)

    def log_episodes() -> None:
        ranks = distributed.gather(torch.stack(unlogged).cpu()) if unlogged else []
        if run and ranks:
            ended, returns, lengths = torch.cat(ranks, dim=2).transpose(0, 1).flatten(1)  # in order of transition
            for i in ended.nonzero().flatten().tolist():
                step = learner.iteration * per_iteration - len(ended) + i + 1
                run.logger.episode(step, returns[i].item(), int(lengths[i]))
        unlogged.clear()

    def log(values: dict[str, float]) -> None:
        log_episodes()
        if run:
            run.logger.scalars(learner.iteration * per_iteration, values)

    def save() -> None:
        log_episodes()
        learner.read_metrics()
        state = learner.state_dict() if args.save_model else {}
        if run:
            run.save(learner.iteration * per_iteration, state, saved_policy.state_dict())

    def log_evaluation(film: bool) -> float | None:
        if not eval_envs:
            return None
        video = run.folder / "videos" / f"step-{learner.iteration * per_iteration}.mp4" if run and film else None
        results = distributed.reduce(script.play(policy, eval_envs, args, video)) / distributed.size()
        score, length = results.mean(1)[:2].tolist()
        rates = script.success_rates(results[2], eval_envs) if len(results) > 2 else {}
        values = {"eval/episodic_return": score, "eval_avg_return": rates.get("success_rate", score)}
        log(values | {"eval_avg_length": length} | {f"eval/{name}": rate for name, rate in rates.items()})
        if eval_envs.sim is learner.envs.sim:  # it was borrowed, so no window or return may run on from before
            learner.envs.start()
            learner.replay.cut()
            learner.discounted_returns.zero_()
        return float(score)

    if learner.replay.written < learner.refill:
        print(
            f"The replay buffer was not saved (see --save-replay): refilling it with {learner.refill} uncounted steps."
        )
        while learner.replay.written < learner.refill and not stopping():
            learner.collect()
    if not args.resume:
        save()
    while learner.iteration < args.total_timesteps and not stopping():
        step = learner.iterate()
        unlogged.append(torch.stack([step["scored"], step["returns"], step["lengths"]]))
        last = learner.iteration == args.total_timesteps
        if not timed_from and learner.metrics and learner.iteration > args.learning_starts + args.measure_burnin:
            timed_from = learner.iteration, time.monotonic()
        if due(100) or last:
            metrics = learner.read_metrics() | {"env_rewards": step["rewards"].mean().item()}
            metrics["frame"] = learner.iteration * per_iteration
            metrics["charts/nonfinite_resets"] = distributed.reduce(learner.envs.nonfinite_resets).item()
            if timed_from:
                metrics["speed"] = (learner.iteration - timed_from[0]) / (time.monotonic() - timed_from[1])
            log(metrics | {"charts/SPS": int(metrics["frame"] / run.logger.seconds()) if run else 0})
        if run and (timed_from or last):
            run.logger.progress(learner.iteration * per_iteration)
        if (due(args.eval_interval) or due(args.render_interval)) and not last:
            log_evaluation(args.capture_video or due(args.render_interval))
        if due(args.save_interval) and not last:
            save()
    save()
    if learner.iteration == args.total_timesteps:
        eval_return = log_evaluation(args.capture_video or args.render_interval > 0)
        if run:
            if args.export_onnx:
                export.write_policy(saved_policy, policy.normaliser.mean, policy.normaliser.var, run.folder)
            print(json.dumps(run.finish(learner.iteration * per_iteration, eval_return)))
