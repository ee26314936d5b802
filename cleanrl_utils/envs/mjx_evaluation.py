"""Evaluating a JAX policy on a Playground task, with a whole round of episodes as one compiled program."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils import evaluation
from cleanrl_utils.envs.common import screen
from cleanrl_utils.envs.mjx import Episodes, MjxEnvs
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_spaces


class Evaluator:
    """Plays the first episode of envs of its own. `act` is called as `act(policy, obs, sim, args)`."""

    def __init__(self, make_env: Callable[[Any, bool], Any], act: Callable[..., Array], args: Any) -> None:
        self.make_env = make_env
        self.act = act
        self.args = args
        self.settings = Settings.of(args)
        self.play_round = jax.jit(self.one_round)
        if self.settings.capture_video:
            screen.check_rendering(make_env(args, False).mj_model)

    @functools.cached_property
    def sim(self) -> MjxEnvs:
        settings = self.settings
        count = 1 if settings.render else min(settings.num_eval_envs, settings.eval_episodes or settings.num_eval_envs)
        return MjxEnvs(self.make_env(self.args, False), settings, count, None, settings.privileged_critic)

    def one_round(self, policy: Any, envs: Episodes) -> tuple[dict[str, Array], screen.Pose]:
        """Each env's totals, among them the task's own metrics, and the first env's poses."""

        def step(envs: Episodes, _: None) -> tuple[Episodes, Any]:
            after, transition = self.sim.step(envs, self.act(policy, self.sim.observe(envs), self.sim, self.args))
            score = jnp.where(transition["ended"], transition["returns"], 0)
            terms: dict[str, Any] = dict(zip(self.sim.metrics, self.sim.measured(after.states).T, strict=True))
            terms |= {"reward": score, "length": 1, "nonfinite": transition["broken"]}
            terms = {name: jnp.where(envs.ended, 0, x) for name, x in terms.items()}
            return after._replace(ended=envs.ended | after.ended), (terms, self.sim.pose(envs))

        _, (terms, poses) = jax.lax.scan(step, self.sim.restart(envs), length=self.sim.time_limit)
        return {name: x.sum(0) for name, x in terms.items()}, poses

    def play(self, policy: Any, seed: int, videos: Sequence[Path] = ()) -> evaluation.Scores:
        """The `numbers` are the sums of the task's metrics."""
        if self.settings.evaluate:
            run_spaces.require_fit(self.settings.evaluate, self.sim.spaces(), "--evaluate")
        count = self.sim.count
        wanted = self.settings.eval_episodes or count
        rounds = []
        with (
            self.sim.screen(videos[0] if videos else None) if videos or self.settings.render else nullcontext() as show
        ):
            for number in range(math.ceil(wanted / count)):
                totals, poses = jax.device_get(self.play_round(policy, self.sim.start(seed, 0, number)))
                rounds.append(totals)
                if show:
                    for step in range(totals["length"][0]):
                        show(jax.tree.map(itemgetter(step), poses))
        totals = {name: np.concatenate([x[name] for x in rounds], dtype=float)[:wanted] for name in rounds[0]}
        kept = np.flatnonzero(totals.pop("nonfinite") == 0)
        evaluation.require_enough(len(kept), wanted - len(kept))
        totals = {name: x[kept] for name, x in totals.items()}
        return evaluation.Scores(totals.pop("reward"), totals.pop("length"), kept % count, totals, wanted - len(kept))
