"""The items that are timed. Each compiles first, and then takes its turn."""

import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmark.gpu.worker import Job
from benchmark.speed.measuring import logged, logged_marks
from cleanrl_utils.storage import run_folder
from cleanrl_utils.training import Run

SECONDS_TO_SAVE = 25  # training is told to stop this long before its time is up


def _outcome(met: bool, figure: str, **numbers: Any) -> dict[str, Any]:
    return {"status": "ok" if met else "missed", "figure": figure, "numbers": numbers}


def _rate(job: Job, more: str) -> float:
    """Transitions per second, over the later half of a run's log."""
    with tempfile.TemporaryDirectory() as runs:
        folder = job.train(Path(runs), f"--eval-episodes 0 --no-save-model {more}")
        if "--no-cuda" not in more:
            job.require_gpu(run_folder.read_config(folder, "the run"))
        marks = logged_marks(folder)
    (began, first), (ended, last) = marks[(len(marks) - 1) // 2], marks[-1]
    return (last - first) / (ended - began)


def fasttd3_speed(job: Job) -> dict[str, Any]:
    from benchmark.speed import fasttd3

    mode = job.script.parse_args(job.flags).compile_mode
    learners = fasttd3.compiled_learners(job.flags, [mode])
    job.take_turn()
    eager, compiled = fasttd3.compare(learners, rounds=3 if job.cuda else 1)
    parts = {name: compiled[f"{name}_ms"] for name in ("simulator", "sampling", "update")}
    shares = ", ".join(f"{name} {ms / sum(parts.values()):.0%}" for name, ms in parts.items())
    figure = (
        f"{compiled['steps_per_second']:,} steps/s, {compiled['times_eager']}× eager ({shares}); "
        f"the update has {compiled['update_share_of_peak']:.0%} of the peak"
    )
    met = compiled["times_eager"] >= 2 and compiled["update_share_of_peak"] >= 0.35
    return _outcome(met, figure, eager=eager, compiled=compiled)


def against_simulator(job: Job) -> dict[str, Any]:
    """PPO's whole iteration, beside the bare task's steps with random actions in as many envs."""
    import jax

    script = job.script
    args = script.parse_args(job.flags)
    args.check()
    _rate(job, f"--total-timesteps {2 * args.per_iteration}")  # this compiles it
    sim = script.MjxEnvs(script.make_env(args, True), args, args.num_envs, None, args.privileged_critic)
    key = jax.random.PRNGKey(0)
    actions = jax.random.uniform(key, (args.unroll_length, sim.count, sim.action_size), minval=-1, maxval=1)

    def step(states: Any, actions: Any) -> tuple[Any, None]:
        return sim.like_a_start(jax.vmap(sim.task.step)(states, actions)), None

    unroll = jax.jit(lambda states: jax.lax.scan(step, states, actions)[0])
    starts = sim.like_a_start(sim.reset(key, key))
    jax.block_until_ready(unroll(starts))
    job.take_turn()
    began = time.perf_counter()
    for _ in range(5):
        jax.block_until_ready(unroll(starts))
    bare = 5 * args.unroll_length * sim.count / (time.perf_counter() - began)
    rate = _rate(job, f"--total-timesteps {12 * args.per_iteration}")
    figure = f"{rate:,.0f} steps/s on {sim.backend}, {rate / bare:.0%} of the bare simulator's {bare:,.0f}"
    return _outcome(rate >= 0.7 * bare, figure, steps_per_second=rate, simulator=bare)


def against_cpu(job: Job) -> dict[str, Any]:
    """The same run on the GPU and on this host's CPU."""
    (length,) = job.lengths
    runs = [f"--total-timesteps {length}", f"--total-timesteps {length} --no-cuda"]
    for more in runs:
        _rate(job, more)
    job.take_turn()
    gpu, cpu = (_rate(job, more) for more in runs)
    figure = f"{gpu:,.0f} steps/s, and {cpu:,.0f} on the host's CPU"
    return _outcome(gpu >= cpu, figure, gpu=gpu, cpu=cpu)


def learn(job: Job) -> dict[str, Any]:
    """Train until an evaluation reaches the goal, from where the last call stopped. A run of `lengths` compiles it."""
    runs = job.folder / "runs"
    with tempfile.TemporaryDirectory() as trial:
        job.require_gpu(
            run_folder.read_config(
                job.train(Path(trial), f"--total-timesteps {job.lengths[0]} --no-save-model"), "the run"
            )
        )
    seconds = job.take_turn() - SECONDS_TO_SAVE
    log_evaluation = Run.log_evaluation
    reached: list[float] = []

    def stop() -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    def watch(run: Run, scores: Any, *more: Any) -> None:
        log_evaluation(run, scores, *more)
        if scores.returns.mean() >= job.item.goal and not reached:
            reached.extend([float(scores.returns.mean()), run.step, run.opened.logger.seconds()])
            stop()

    Run.log_evaluation = watch  # type: ignore[method-assign, assignment]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until the run takes the signal over, it has nothing to save
    os.environ["CLEANRL_RUN_KEY"] = job.item.name
    timer = threading.Timer(max(0, seconds), stop)
    with suppress(SystemExit):
        timer.start()
        job.train(runs)
    timer.cancel()
    if reached:
        score, steps, took = reached
        figure = f"{score:.1f} after {steps:,.0f} steps and {took / 60:.1f} min"
        return _outcome(True, figure, score=score, steps=steps, seconds=took)
    folder = run_folder.find(runs, job.item.name)
    try:
        evaluations = logged(folder, "eval/episodic_return") if folder else []
    except KeyError:
        evaluations = []
    if not folder or not evaluations:
        return {"status": "unfinished", "figure": "it goes on from its checkpoint in the next call"}
    best = max(event.value for event in evaluations)
    figure = f"at best {best:.1f} in {evaluations[-1].step:,} steps, of {job.item.goal:,.0f}"
    status = "missed" if (folder / "result.json").exists() else "unfinished"
    return {"status": status, "figure": figure, "numbers": {"score": best, "steps": evaluations[-1].step}}
