"""The items that are timed. Each compiles first, and then takes its turn."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from benchmark.gpu import pacing
from benchmark.gpu.worker import Job
from cleanrl_utils import storage
from cleanrl_utils.training import Run

SECONDS_TO_SAVE = 25  # training is told to stop this long before its time is up


def _outcome(met: bool, figure: str, **numbers: Any) -> dict[str, Any]:
    return {"status": "ok" if met else "missed", "figure": figure, "numbers": numbers}


def _backend(run: Run) -> str:
    return str((run.envs.metadata["setup"] if run.envs else run.setup)["backend"])


def _rate(job: Job, take_turn: Callable[[], Any], more: str = "") -> tuple[float, str]:
    """The script's transitions per second, and its simulator. The first fifth of the turn is not counted."""
    marks: list[tuple[float, int]] = []
    backends = []

    def mark(run: Run) -> None:
        elapsed = time.monotonic() - marks[0][0] if marks else 0
        if not marks or elapsed > job.timed_seconds * (0.2, 1.0)[len(marks) - 1]:
            marks.append((pacing.now(), run.step))
        if len(marks) == 3:
            job.require_gpu(run, more)
            backends.append(_backend(run))
            raise pacing.Enough

    with tempfile.TemporaryDirectory() as runs, pacing.following(job.lengths[0], take_turn, mark):
        job.train(Path(runs), f"--eval-episodes 0 --no-save-model {more}")
    _, (began, first), (ended, last) = marks
    return (last - first) / (ended - began), backends[0]


def rate(job: Job) -> dict[str, Any]:
    speed, backend = _rate(job, job.take_turn)
    figure = f"{speed:,.0f} steps/s on {backend}, of {job.item.goal:,.0f}"
    return _outcome(speed >= job.item.goal, figure, steps_per_second=speed)


def padded_rate(job: Job) -> dict[str, Any]:
    """With the sizes of every matrix product padded for the tensor cores, as from 101 atoms to 104."""
    from torch._inductor import config

    with mock.patch.object(config, "force_shape_pad", True):
        return rate(job)


def against_brax(job: Job) -> dict[str, Any]:
    """Both compile. Then Brax's PPO is timed on the same simulator, and ours straight after."""
    args = job.script.parse_args(job.flags)
    peer: list[float] = []

    def time_the_peer() -> None:
        from benchmark.speed import brax_peer

        def mark(step: int) -> None:
            if not marks:
                job.take_turn()
            marks.append((time.monotonic(), step))
            if len(marks) > 2 and marks[-1][0] - marks[0][0] > job.timed_seconds:
                raise pacing.Enough

        marks: list[tuple[float, int]] = []
        with suppress(pacing.Enough):
            brax_peer.run(args, mark, iterations_between_marks=5 if job.cuda else 1)
        peer.append((marks[-1][1] - marks[1][1]) / (marks[-1][0] - marks[1][0]))

    speed, backend = _rate(job, time_the_peer)
    figure = f"{speed:,.0f} steps/s on {backend}, {speed / peer[0]:.2f}× Brax's {peer[0]:,.0f}"
    return _outcome(speed >= job.item.goal * peer[0], figure, steps_per_second=speed, brax=peer[0])


def against_cpu(job: Job) -> dict[str, Any]:
    """The same run on the GPU and on this host's CPU."""
    gpu, _ = _rate(job, job.take_turn)
    cpu, _ = _rate(job, lambda: None, "--no-cuda")
    figure = f"{gpu:,.0f} steps/s, and {cpu:,.0f} on the host's CPU"
    return _outcome(gpu >= cpu, figure, gpu=gpu, cpu=cpu)


def bridge_cost(job: Job) -> dict[str, Any]:
    from benchmark.gpu.stepping import Steppers

    steppers = Steppers(job.script, job.flags)
    job.require_gpu(steppers.envs.metadata["setup"])
    job.take_turn()
    rates = steppers.rates(job.timed_seconds / 4)
    cost = rates["bare"] / rates["bridge"] - 1
    figure = f"{rates['bridge']:,.0f} steps/s, and {rates['bare']:,.0f} bare: the bridge costs {cost:.0%}"
    if "stock" in rates:
        figure += f". Bare through MJX's own link to Warp, {rates['stock']:,.0f}"
    return _outcome(cost <= job.item.goal, figure, **rates)


class _Learning:
    """A run's evaluations, each with the seconds that it has trained for. They go on from call to call."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.file = job.folder / "progress.json"
        self.curve = json.loads(self.file.read_bytes())["numbers"]["curve"] if self.file.exists() else []
        self.launched = time.monotonic()
        self.began = self.deadline = 0.0
        self.backend = ""

    def take_turn(self) -> None:
        self.start_up = time.monotonic() - self.launched
        self.deadline = self.job.take_turn() - SECONDS_TO_SAVE + time.monotonic()
        self.began = time.monotonic() - (self.curve[-1][0] if self.curve else 0)

    def evaluated(self, run: Run, score: float) -> None:
        if self.began:
            self.job.require_gpu(run)
            self.backend = _backend(run)
            self.curve.append((round(time.monotonic() - self.began, 1), run.step, round(score, 2)))
            storage.write_json(self.file, self.outcome("unfinished"))
            if score >= self.job.item.goal:
                raise pacing.Enough

    def stop_in_time(self, run: Run) -> None:
        if time.monotonic() > self.deadline and not run.is_stopping():
            os.kill(os.getpid(), signal.SIGTERM)

    def outcome(self, otherwise: str) -> dict[str, Any]:
        if not self.backend:
            return {"status": "unfinished", "figure": "it goes on from its checkpoint in the next call"}
        seconds, steps, _ = self.curve[-1]
        best = max(score for *_, score in self.curve)
        spent = f"{steps:,} steps and {seconds:,.0f} s on {self.backend}"
        reached = best >= self.job.item.goal
        figure = f"{best:.1f} after {spent}" if reached else f"at best {best:.1f} of {self.job.item.goal:g}, in {spent}"
        numbers = {"score": best, "steps": steps, "seconds": seconds, "start_up": self.start_up, "curve": self.curve}
        return {"status": "ok" if reached else otherwise, "figure": figure, "numbers": numbers}


def learn(job: Job) -> dict[str, Any]:
    """Train until an evaluation reaches the goal, from where the last call stopped."""
    learning = _Learning(job)
    log_evaluation = Run.log_evaluation

    def watch(run: Run, scores: Any, *more: Any) -> None:
        log_evaluation(run, scores, *more)
        learning.evaluated(run, float(scores.returns.mean()))

    os.environ["CLEANRL_RUN_KEY"] = job.item.name
    following = pacing.following(job.lengths[0], learning.take_turn, learning.stop_in_time)
    try:
        with mock.patch.object(Run, "log_evaluation", watch), following:
            job.train(job.folder / "runs", "--checkpoint-interval 0")
    except SystemExit:
        return learning.outcome("unfinished")
    return learning.outcome("missed")


def walk(job: Job) -> dict[str, Any]:
    """A robot's whole run, since its rewards ramp up. The iterations that compile are counted at the others' rate."""
    marks: list[tuple[float, int]] = []

    def mark(run: Run) -> None:
        job.require_gpu(run)
        if not marks or run.step >= run.total:
            marks.append((pacing.now(), run.step))

    with tempfile.TemporaryDirectory() as runs, pacing.following(job.lengths[0], job.take_turn, mark):
        result = json.loads((job.train(Path(runs)) / "result.json").read_bytes())
    (began, first), (ended, steps) = marks
    seconds = (ended - began) * steps / (steps - first)
    tracking, falls = result["eval_tracking_share"], result["eval_fall_rate"]
    figure = f"tracking {tracking:.2f} and {falls:.0%} of falls, after {steps:,} steps and {seconds:.0f} s"
    met = tracking >= 0.8 and falls <= 0.05 and seconds <= job.item.goal
    return _outcome(met, figure, **(result | {"seconds": seconds}))
