"""A batch of Playground envs on MJX, Warp or C MuJoCo, as pure functions that can be compiled into a learner."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cleanrl_utils import playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs.common import screen
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.playground import NeedsMjx, backends, observations
from cleanrl_utils.errors import UserError, require
from cleanrl_utils.flags import Settings
from cleanrl_utils.jax_setup.watch import Watch
from cleanrl_utils.storage import capturing, run_spaces

_POSE = ("qpos", "mocap_pos", "mocap_quat")


class Episodes(NamedTuple):
    """The changing part of a batch of envs."""

    states: Any  # the task's own
    spares: Any  # one unused start for each env...
    used: Array  # ...unless this is set
    ended: Array  # these start again before their next step
    returns: Array
    lengths: Array
    limits: Array
    key: Array  # of the next spares
    models_key: Array  # of the randomised models; it never changes


class Variant(NamedTuple):
    """What a run's flags make of a task."""

    backend: str
    randomised: bool
    stored_size: int | None

    @classmethod
    def of(cls, settings: Settings, training: bool) -> "Variant":
        randomised = settings.use_domain_randomization and (training or bool(settings.evaluate))
        return cls(backends.chosen(settings), randomised, observations.stored_size(settings))


def only_if(condition: Callable[[Any], Array], change: Callable[[Any], Any], value: Any) -> Any:
    """`change` must make `condition` false. Unlike a `cond`, this loop is really skipped under `vmap` too."""
    return jax.lax.while_loop(condition, change, value)


def _with_model(env: Any, model: Any) -> Any:
    """A copy of `env` and its wrappers that simulates `model`."""
    clone = object.__new__(type(env))
    vars(clone).update(vars(env))
    if "env" in vars(env):
        vars(clone)["env"] = _with_model(env.env, model)
    else:
        clone._mjx_model = model
    return clone


class MjxEnvs:
    """Each env keeps a spare start, and new spares are drawn only when some env needs a second one."""

    def __init__(self, env: Any, args: Any, count: int, restarts: Restarts | None, privileged: bool) -> None:
        """Training has `restarts`, and evaluation has none."""
        settings = Settings.of(args)
        self.count = count
        self.task = env
        self.privileged = privileged
        self.repeat = env._config.action_repeat
        self.backend, randomised, stored_size = Variant.of(settings, restarts is not None)
        self.randomise = playground.randomiser(settings.task) if randomised else None
        missing = "its module has no domain_randomize" if ":" in settings.task else "Playground has no randomiser"
        require(self.randomise or not randomised, f"--use-domain-randomization: {missing} for {settings.task}")
        try:
            self.trace()
        except NeedsMjx as error:
            if settings.env_backend in backends.ENGINES:
                raise
            print(f"The physics runs on MJX, which is slower: {error.what}.", file=sys.stderr)
            self.backend = "jax"
            self.trace()
        parts = observations.parts(self.shapes.obs)
        self.obs_size = parts["state"].shape[1]
        self.privileged &= observations.PRIVILEGED in parts
        self.privileged_alone = self.privileged and stored_size in (0, parts[observations.PRIVILEGED].shape[1])
        if self.privileged and not self.privileged_alone:  # a stored run goes on as it was trained
            self.privileged_alone = observations.repeats_state(env, self.physics if self.backend == "mujoco" else None)
        self.metrics = tuple(sorted(name for name, x in self.shapes.metrics.items() if jnp.shape(x) == (count,)))
        self.raw_observation_space = playground_task.observed(self.obs_size, isinstance(self.shapes.obs, dict))
        self.critic_obs_size = jax.eval_shape(self.observation, self.shapes).shape[1]
        self.action_size = env.action_size
        self.time_limit = self.steps_per_episode(settings)
        wrappers = playground_task.added_wrappers(env)
        self.watches = [Watch(type(layer).step, (layer,)) for layer in wrappers]
        self.first_limits, self.usual_limits = (restarts or Restarts()).limits(count, self.time_limit)

    def trace(self) -> None:
        self.physics = None if self.backend == "jax" else backends.physics(self.task, self.backend)
        self.reset = jax.jit(partial(self.draw_starts))  # traced once, for the shapes here and for the program later
        self.shapes = self.reset.eval_shape(*[jax.random.PRNGKey(0)] * 2)

    def spaces(self) -> run_spaces.Spaces:
        actions = gym.spaces.Box(-1, 1, (self.action_size,))
        return run_spaces.describe(self.raw_observation_space, actions, self.critic_obs_size)

    def steps_per_episode(self, settings: Settings) -> int:
        steps = settings.max_episode_steps or self.task._config.get("episode_length")
        require(steps, f"--env-id {settings.task} has no episode_length in its config; give --max-episode-steps")
        return math.ceil(steps / self.repeat)

    def require_unchanged(self) -> None:
        """Call before each compiled step, which has frozen the Python values that the wrappers use."""
        for name in filter(None, (watch.changed() for watch in self.watches)):
            raise UserError(
                f"{name} has changed, but a wrapper of this task is compiled with it; keep it in `state.info`"
            )

    def compile_physics(self) -> None:
        """For an eager learner. Physics without compiling would take minutes a step."""
        for name in ("restart", "step"):
            setattr(self, name, jax.disable_jit(False)(jax.jit(getattr(self, name))))

    def observation(self, states: Any) -> Any:
        parts = observations.parts(states.obs)
        if not self.privileged:
            return parts["state"]
        if self.privileged_alone:
            return parts[observations.PRIVILEGED]
        return jnp.concatenate([parts["state"], parts[observations.PRIVILEGED]], axis=1)

    def measured(self, states: Any) -> Array:
        """[env, metric], for the names in `metrics`."""
        columns = [states.metrics[name] for name in self.metrics]
        return jnp.nan_to_num(jnp.column_stack([jnp.zeros((self.count, 0)), *columns]), posinf=0, neginf=0)

    def observe(self, envs: Episodes) -> Array:
        return jnp.nan_to_num(self.observation(envs.states), posinf=0, neginf=0)

    def each_env(self, method: str, models_key: Array, *inputs: Any) -> Any:
        """The task's `reset` or `step` for every env, each with its own model if they differ."""
        models = axes = None
        if self.randomise:
            models, axes = self.randomise(self.task.mjx_model, jax.random.split(models_key, self.count))

        def call(model: Any, *inputs: Any) -> Any:
            return getattr(_with_model(self.task, self.task.mjx_model if model is None else model), method)(*inputs)

        with self.physics.routed() if self.physics else nullcontext():
            return jax.vmap(call, (axes, *[0] * len(inputs)))(models, *inputs)

    def draw_starts(self, models_key: Array, key: Array) -> Any:
        return self.each_env("reset", models_key, jax.random.split(key, self.count))

    def like_a_start(self, states: Any) -> Any:
        """Tasks mix Python numbers into their state, whose drifting types a loop would refuse."""
        return jax.tree.map(lambda x, shape: x.astype(shape.dtype), states, self.shapes)

    def _repeated(self, models_key: Array, states: Any, actions: Array) -> tuple[Any, Array, Array, Array, Array]:
        """States, observations, rewards, scores and terminations. Nothing counts after an env has terminated."""
        scored = any(isinstance(x, playground_task.RecordScore) for x in capturing.layers(self.task))

        def once(states: Any, _: None) -> tuple[Any, Any]:
            lent = {playground_task.SCORE: jnp.zeros(self.count)} if scored else {}
            states = self.each_env("step", models_key, states.replace(info=states.info | lent), actions)
            scores = states.info.pop(playground_task.SCORE) if scored else states.reward
            states = self.like_a_start(states)
            return states, (self.observation(states), states.reward, scores, states.done > 0)

        states, (obs, rewards, scores, done) = jax.lax.scan(once, states, length=self.repeat)
        alive = done.cumsum(0) == done
        last_obs = obs[alive.sum(0) - 1, jnp.arange(self.count)] if self.repeat > 1 else obs[0]
        return states, last_obs, jnp.where(alive, rewards, 0).sum(0), jnp.where(alive, scores, 0).sum(0), done.any(0)

    def start(self, *entropy: int) -> Episodes:
        """Envs that have all just ended, so that `restart` draws their starts."""
        blank = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.shapes)
        every = np.ones(self.count, bool)
        zeros = np.zeros(self.count, np.float32)
        keys = np.random.SeedSequence(entropy).generate_state(4).reshape(2, 2)
        arrays: Any = every, every, zeros, zeros.astype(np.int32), self.first_limits.astype(np.int32), *keys
        return Episodes(blank, blank, *arrays)

    def restart(self, envs: Episodes) -> Episodes:
        """Begin a new episode wherever one has ended."""

        def draw(envs: Episodes) -> Episodes:
            key, subkey = jax.random.split(envs.key)
            spares = self.like_a_start(self.reset(envs.models_key, subkey))
            return envs._replace(spares=spares, used=envs.used & False, key=key)

        def swap(envs: Episodes) -> Episodes:
            return self.take_spares(only_if(lambda envs: (envs.ended & envs.used).any(), draw, envs))

        return only_if(lambda envs: envs.ended.any(), swap, envs)

    def take_spares(self, envs: Episodes) -> Episodes:
        """`restart`, when every env that has ended still has its spare."""

        def select(ended: Array, start: Any, state: Any) -> Any:
            chosen = jax.tree.map(lambda *x: jnp.where(ended, *x), *(s.replace(data=None) for s in (start, state)))
            return chosen.replace(data=state.data.where(ended, start.data))

        states = jax.vmap(select)(envs.ended, envs.spares, envs.states)
        return envs._replace(states=states, used=envs.used | envs.ended, ended=envs.ended & False)

    def step(self, envs: Episodes, actions: Array) -> tuple[Episodes, dict[str, Array]]:
        """The transition, with the true `next_obs`. A broken env is cut at its last good state, as by a time limit."""
        states, next_obs, rewards, scores, terminated = self._repeated(envs.models_key, envs.states, actions)
        # NaN, or beyond what MuJoCo calls a number
        broken = ~((abs(next_obs) < 1e10).all(1) & (abs(rewards) < 1e10) & (abs(scores) < 1e10))
        terminated &= ~broken
        returns = envs.returns + jnp.where(broken, 0, scores)
        lengths = envs.lengths + 1
        ended = terminated | broken | (lengths >= envs.limits)
        transition = {
            "next_obs": jnp.where(broken[:, None], self.observe(envs), next_obs),
            "rewards": jnp.where(broken, 0, rewards),
            "terminated": terminated,
            "ended": ended,
            "returns": returns,
            "lengths": lengths,
            "broken": broken,
            "means": jnp.where(broken[:, None], 0, self.measured(states)).mean(0),
            "scored": ended & ~broken & (envs.limits == self.time_limit),
        }
        envs = envs._replace(returns=jnp.where(ended, 0, returns), lengths=jnp.where(ended, 0, lengths))
        return envs._replace(
            states=states, ended=ended, limits=jnp.where(ended, self.usual_limits, envs.limits)
        ), transition

    def info(self, envs: Episodes, transitions: Any) -> dict[str, Any]:
        """What a run records of one step, or of a stack of them that ended at `envs`."""
        info = {
            "episode": {"r": transitions["returns"], "l": transitions["lengths"]},
            "_episode": transitions["scored"],
            "means": {self.metrics: transitions["means"]},
        }
        return info | {"nonfinite": transitions["broken"], "_final_obs": transitions["ended"]}

    def pose(self, envs: Episodes) -> screen.Pose:
        """Of the first env."""
        return {name: getattr(envs.states.data, name)[0] for name in _POSE}

    def screen(self, video: Path | None, on_key: Any = None) -> AbstractContextManager[Callable[[Any], None]]:
        """A function to call with each step's pose. It adds to `video`, or else draws in a window."""
        model, dt = self.task.mj_model, self.task.dt * self.repeat
        return screen.filming(model, dt, video) if video else screen.window(model, dt, on_key)
