"""FastTD3 and its Playground wrapper: the published sizes on a GPU, and `--preset fast` on a CPU."""

import dataclasses
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmark.speed.measuring import peak_flops, write_table
from cleanrl import fasttd3_playground as fasttd3
from cleanrl_utils import compiling, optim, storage, torch_setup
from cleanrl_utils.envs import playground_vector

GPU = torch.cuda.is_available()
MODES = ["default", "reduce-overhead", "max-autotune"] if GPU else ["default"]


def settings(*flags: str) -> tuple[fasttd3.Args, torch.device]:
    args = fasttd3.parse_args([*([] if GPU else ["--preset", "fast"]), *flags])
    return args, torch_setup.set_up(args, hashed_seed=True, tf32=True)


class Parts:
    """What the script's `train` builds, so that each part of its loop can be timed alone."""

    def __init__(self, args: fasttd3.Args, device: torch.device) -> None:
        envs = playground_vector.training_envs(fasttd3.make_env, args, fasttd3.Restarts(args.short_envs), device)
        self.args, self.sizes = args, fasttd3.Sizes.of(envs)
        self.agent = fasttd3.Agent(*self.sizes, args).to(device)
        self.explorer = fasttd3.Explorer(envs, self.agent, fasttd3.ReplayBuffer(self.sizes, device, args), args)
        self.adams = [optim.AdamW(x.parameters(), args.weight_decay) for x in (self.agent.critics, self.agent.policy)]
        for adam in self.adams:
            adam.lr.fill_(args.critic_learning_rate)
        self.updates = 0
        self.explorer.start()
        for _ in range(args.learning_starts):
            self.explorer.step()

    def compiling(self) -> AbstractContextManager[None]:
        return compiling.switched_on(self.args.compile_mode if GPU else None) if self.args.compile else nullcontext()

    def sample(self) -> fasttd3.Batch:
        return fasttd3.sample(self.agent, self.explorer.replay, self.args)

    def update(self, batch: fasttd3.Batch) -> None:
        fasttd3.update_critics(self.agent, self.adams[0], batch, torch.randn_like(batch["actions"]), self.args)
        self.updates += 1
        if self.updates % self.args.policy_frequency == 0:
            fasttd3.update_actor(self.agent, self.adams[1], batch, self.args)

    def iterate(self) -> None:
        self.explorer.step()
        for _ in range(self.args.num_updates):
            self.update(self.sample())


def seconds(work: Callable[[], object], calls: int) -> float:
    """Per call, including the wait for the GPU to finish the last."""
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


def time_round(learner: Parts) -> dict[str, float]:
    """Milliseconds per iteration: of the whole, and of each part when it runs alone."""
    with learner.compiling():
        seconds(learner.iterate, 20)
        batch, updates = learner.sample(), learner.args.num_updates
        return {
            "iteration_ms": 1e3 * seconds(learner.iterate, 100),
            "simulator_ms": 1e3 * seconds(learner.explorer.step, 40),
            "sampling_ms": 1e3 * seconds(learner.sample, 40) * updates,
            "update_ms": 1e3 * seconds(lambda: learner.update(batch), 40) * updates,
        }


def memory_per_announced_byte(learner: Parts) -> float:
    """How far the peak grows when a replay buffer of 1.9 GB is filled, sampled and saved."""
    small = learner.explorer.replay
    slots = int(1.9e9 * small.size / small.bytes)
    args = dataclasses.replace(learner.args, buffer_size=slots, total_timesteps=slots)
    before = torch.cuda.memory_allocated() if GPU else psutil.Process().memory_info().rss
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    replay = fasttd3.ReplayBuffer(learner.sizes, learner.agent.support.device, args)
    for _ in range(slots):
        replay.add(**{name: small.newest(name) for name in small.columns})
    fasttd3.sample(learner.agent, replay, args)
    with tempfile.TemporaryDirectory() as folder:
        storage.save_tree(Path(folder, "checkpoint.npz"), replay.state_dict())
    peak = torch.cuda.max_memory_allocated() if GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak - before) / replay.bytes


def compiled_learners(flags: list[str], modes: list[str]) -> dict[str, Parts]:
    """An eager learner and one for each of torch.compile's `modes`, each past its first iterations."""
    learners = {}
    for mode in ["eager", *modes]:
        learners[mode] = Parts(*settings(*flags, *(["--no-compile"] if mode == "eager" else ["--compile-mode", mode])))
        with learners[mode].compiling():
            seconds(learners[mode].iterate, 4)
    return learners


def compare(learners: dict[str, Parts], rounds: int) -> list[dict[str, Any]]:
    args = learners["eager"].args
    with FlopCounterMode(display=False) as counter:
        for _ in range(args.policy_frequency):
            learners["eager"].update(learners["eager"].sample())
    flops, peak = counter.get_total_flops() * args.num_updates / args.policy_frequency, peak_flops(GPU)
    timed = [{mode: time_round(learner) for mode, learner in learners.items()} for _ in range(rounds)]
    rows: list[dict[str, Any]] = []
    for mode in learners:
        row = {name: round(statistics.median(x[mode][name] for x in timed), 2) for name in timed[0][mode]}
        rows.append({"mode": mode, **row, "steps_per_second": round(1e3 * args.num_envs / row["iteration_ms"])})
        rows[-1]["times_eager"] = round(rows[0]["iteration_ms"] / row["iteration_ms"], 2)
        rows[-1]["update_share_of_peak"] = round(1e3 * flops / row["update_ms"] / peak, 2)
        rows[-1]["peak_gflops"] = round(peak / 1e9)
    return rows


def learner_speed(env_id: str, rounds: int, output: Path) -> None:
    learners = compiled_learners(["--env-id", env_id, "--no-bf16"], MODES)
    write_table(compare(learners, rounds), output / f"speed_fasttd3_{'cuda' if GPU else 'cpu'}.csv", env_id)
    print(f"Peak memory grows by {memory_per_announced_byte(learners['eager']):.2f} times the announced replay size.")


def wrapper_speed(env_id: str, rounds: int, output: Path) -> None:
    """The bridge's steps over one time limit, against the task's bare steps plus one reset per episode that ended."""
    args, device = settings("--env-id", env_id, "--env-backend", "jax")
    envs: Any = playground_vector.training_envs(fasttd3.make_env, args, fasttd3.Restarts(), device)
    import jax

    from cleanrl_utils import dlpack

    sim = envs.program.sim
    reset = jax.jit(lambda keys: sim.like_a_start(jax.vmap(sim.task.reset)(keys)))
    step = jax.jit(lambda *inputs: sim.like_a_start(jax.vmap(sim.task.step)(*inputs)), donate_argnums=0)
    keys = jax.device_put(jax.random.split(jax.random.PRNGKey(0), sim.count), envs.jax_device)
    torch.manual_seed(0)
    actions = list((0.5 * torch.randn(envs.time_limit, sim.count, sim.action_size, device=device)).clamp(-1, 1))
    jax_actions = [dlpack.to_jax(x, envs.jax_device) for x in actions]

    def bare(length: int, wait: bool) -> tuple[float, float]:
        """Seconds for a reset and for the steps. A policy must wait for each observation; a queue of steps need not."""
        began = time.perf_counter()
        state = jax.block_until_ready(reset(keys))
        ready = time.perf_counter()
        for x in jax_actions[:length]:
            state = step(state, x)
            if wait:
                state.reward.block_until_ready()
        jax.block_until_ready(state)
        return ready - began, time.perf_counter() - ready

    def one_round(length: int) -> dict[str, float]:
        envs.reset(seed=args.seed)
        began = time.perf_counter()
        episodes = (
            torch.stack([torch.logical_or(*envs.step(x)[2:4]) for x in actions[:length]]).sum().item() / sim.count
        )
        wrapped = time.perf_counter() - began
        (one_reset, awaited), (_, queued) = bare(length, wait=True), bare(length, wait=False)
        resets = episodes * one_reset
        times = {"wrapped_s": wrapped, "awaited_steps_s": awaited, "queued_steps_s": queued, "resets_s": resets}
        ratios = {"ratio_awaited": wrapped / (awaited + resets), "ratio_queued": wrapped / (queued + resets)}
        return {"episodes_per_env": episodes, **times, **ratios}

    one_round(2)
    timed = [one_round(envs.time_limit) for _ in range(rounds)]
    row = {"envs": sim.count, **{name: round(statistics.median(x[name] for x in timed), 2) for name in timed[0]}}
    write_table([row], output / f"speed_{args.task}_wrapper_{device.type}.csv", env_id)
