"""Released names of ppo_playground_jax.py."""

import json
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from cleanrl_utils import jax_setup, machine, playground, run_folder
from cleanrl_utils.compat._binding import Bound, bind
from cleanrl_utils.compat._playground_task import Variant, episode_limits, make_task
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjx import MjxEnvs, only_if
from cleanrl_utils.envs.mjx_evaluation import Evaluator
from cleanrl_utils.errors import require

METRICS = ("training/total_loss", "training/policy_loss", "training/v_loss", "training/entropy_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


class Simulator(MjxEnvs, Bound):
    def __init__(self, args: Any, count: int, training: bool) -> None:
        restarts = Restarts(args.short_envs, args.stagger, args.short_length) if training else None
        super().__init__(self.script.make_env(args, training), args, count, restarts, args.privileged_critic)
        if not args.compile:
            self.compile_physics()

    def advance(self, models_key: Array, states: Any, actions: Array) -> tuple[Any, Array, Array]:
        states, _, rewards, _, terminated = self._repeated(models_key, states, actions)
        return states, rewards, terminated


def ppo_loss(
    script: Any, params: Any, batch: Any, noise: Array, sim: Any, args: Any, average: Any
) -> tuple[Array, Array]:
    loss, metrics = script.compute_loss(params, batch, noise, sim, args, average)
    return loss, jax.numpy.stack([metrics[name.removeprefix("training/")] for name in METRICS])


def iterate(script: Any, state: Any, learning_rate: Array, sim: Any, args: Any) -> tuple[Any, dict[str, Array]]:
    state, info, metrics = script.iteration(state, learning_rate, sim, args)
    report = {"scored": info["_episode"], "returns": info["episode"]["r"], "lengths": info["episode"]["l"]}
    report |= {"metrics": jax.numpy.stack([metrics[name] for name in METRICS]), "broken": info["nonfinite"].sum()}
    return state, report | {"overflows": info.get("overflows", jax.numpy.zeros((), int))}


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def part(tree: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def replicated(function: Any, seeds: int, devices: list[Any], args: Any) -> Any:
    """`function` over a leading axis, which is that of one seed's devices, or that of the seeds on one device."""

    def once(*trees: Any) -> Any:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))

    if len(devices) > 1:
        return jax.pmap(function, "devices", devices=devices, donate_argnums=0)
    mapped = jax.vmap(function) if seeds > 1 else once
    return jax.jit(mapped, donate_argnums=0) if args.compile else jax.disable_jit()(mapped)


def starting_state(script: Any, sim: Any, devices: int, args: Any) -> tuple[Any, dict[str, int]]:
    """One seed's state, [device, ...], and its counters: new, or from `args.resume`."""
    key, *keys = np.random.SeedSequence(args.seed).generate_state(2 + 2 * devices).reshape(-1, 2)
    agent, counters = (
        jax.jit(partial(script.initial_agent, sim=sim, args=args))(key),
        {"steps": 0, "nonfinite_resets": 0},
    )
    own = stacked([(sim.start(args.seed, 1, device), key) for device, key in enumerate(keys)])
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            agent, counters = jax_setup.from_arrays(agent, saved["modules"]), saved["counters"]
            if saved["devices"] == devices:
                own = jax_setup.from_arrays(own, saved["own"])
            else:
                print("The number of devices has changed: the learner goes on exactly, with new episodes.")
                own = stacked([(sim.start(args.seed, 1, i, counters["steps"]), key) for i, key in enumerate(keys)])
    return script.State(stacked([agent] * devices), *own), counters


def prepare(args: Any) -> list[Any]:
    args.check()
    machine.choose_gl(args.capture_video, args.render)
    devices = jax_setup.devices(args.cuda, **playground.PRECISION)
    playground.registry_for(args.task)
    return devices


def learn(
    script: Any, step: Any, state: Any, seeds: list[tuple[run_folder.Run, Any, dict[str, int]]], total: int, args: Any
) -> None:
    """The loop. Each seed has a run, flags and counters, and a slice of the state's leading axis."""
    (first, _, progress), devices = seeds[0], len(state.key) // len(seeds)
    judge, overflowed = cache(lambda: script.Judge(args)), False

    def each_seed(tree: Any) -> list[Any]:
        """The first seed comes last: once its folder is saved or finished, all are."""
        return [(*seed, part(tree, slice(i * devices, (i + 1) * devices))) for i, seed in enumerate(seeds)][::-1]

    def due(interval: int) -> bool:
        return interval > 0 and progress["steps"] % interval < args.per_iteration and progress["steps"] < total

    def save() -> None:
        require(all(np.isfinite(x).all() for x in jax.tree.leaves(state.agent)), DIVERGED)
        for run, _, counters, own in each_seed(state):
            checkpoint = {"modules": jax_setup.to_arrays(agent := part(own.agent, 0)), "counters": counters}
            checkpoint |= {"devices": devices, "own": jax_setup.to_arrays((own.envs, own.key))}
            run.save(counters["steps"], checkpoint, jax_setup.to_arrays(script.policy_of(agent)))

    def log_evaluation(run: run_folder.Run, flags: Any, agent: Any) -> float | None:
        if args.eval_episodes == 0:
            return None
        video = run.folder / "videos" / f"step-{progress['steps']}.mp4" if args.capture_video else None
        totals = judge().play(script.policy_of(part(agent, 0)), flags.seed, video)
        values = {f"eval/episode_{name}": x.mean() for name, x in totals.items() if name != "length"}
        values |= {
            "eval/episode_reward_std": totals["reward"].std(),
            "eval/avg_episode_length": totals["length"].mean(),
        }
        run.logger.scalars(progress["steps"], values | {"eval/episodic_return": totals["reward"].mean()})
        return float(totals["reward"].mean())

    if not args.resume:
        save()
    while progress["steps"] < total and not first.stop_signal:
        learning_rate = args.learning_rate * (1 - (1 - args.final_lr_share) * progress["steps"] / total)
        state, reports = step(state, np.full(len(state.key), learning_rate, np.float32))
        require(np.isfinite(reports["metrics"]).all(), DIVERGED)
        for run, _, counters, report in each_seed(reports):
            scored, returns, lengths = (report[x].swapaxes(0, 1).ravel() for x in ("scored", "returns", "lengths"))
            for i in np.flatnonzero(scored).tolist():  # in order of transition
                run.logger.episode(counters["steps"] + i + 1, float(returns[i]), int(lengths[i]))
            counters["steps"] += args.per_iteration
            counters["nonfinite_resets"] += int(report["broken"].sum())
            values = dict(zip(METRICS, report["metrics"][0], strict=True)) | {"charts/learning_rate": learning_rate}
            values["charts/SPS"] = values["training/sps"] = int(counters["steps"] / run.logger.seconds())
            values |= {"charts/overflows": report["overflows"].sum()} if args.env_backend == "warp" else {}
            run.logger.scalars(counters["steps"], values | {"charts/nonfinite_resets": counters["nonfinite_resets"]})
        if np.any(reports["overflows"]) and not overflowed:
            overflowed = True
            print("warning: Warp ran out of room for contacts; see charts/overflows.", file=sys.stderr)
        first.logger.progress(progress["steps"])
        for run, flags, _, agent in each_seed(state.agent) if due(args.eval_interval) else ():
            log_evaluation(run, flags, agent)
        if due(args.checkpoint_interval):
            save()
    save()
    for run, flags, _, agent in each_seed(state.agent) if progress["steps"] == total else ():
        print(json.dumps(run.finish(total, log_evaluation(run, flags, agent))))


class Judge(Evaluator, Bound):
    def __init__(self, args: Any) -> None:
        super().__init__(self.script.make_env, self.script.best_actions, args)
        self.episodes = args.eval_episodes or self.sim.count

    def play(self, policy: dict[str, Any], seed: int, video: Path | None) -> dict[str, np.ndarray]:  # type: ignore[override]
        scores = super().play(policy, seed, [video] if video else [])
        return scores.numbers | {"reward": scores.returns, "length": scores.lengths}


def adapters(script: Any) -> dict[str, Any]:
    functions = ppo_loss, iterate, stacked, part, replicated, starting_state, prepare, learn
    tasks = Variant, make_task, episode_limits, only_if
    return bind(script, *functions, *tasks, Simulator, Judge, METRICS=METRICS, DIVERGED=DIVERGED)
