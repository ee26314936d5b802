"""A Playground task for a torch script. The tensors share JAX's memory."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np
import torch
from jax import Array

from cleanrl_utils import dlpack, playground
from cleanrl_utils.envs.common.bridge import Bridge
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjx import Episodes, MjxEnvs
from cleanrl_utils.flags import Settings
from cleanrl_utils.machine import console


class Program:
    """The compiled calls. It holds no episodes or limits, so bridges can share it.

    States cross as plain lists of arrays: JAX would take MJX's own classes apart in Python, at every step.
    """

    def __init__(self, sim: MjxEnvs, action_limit: float = 1) -> None:
        self.sim = sim
        self.action_limit = action_limit
        self.structure: Any = jax.tree.structure(sim.shapes)
        self.restart = jax.jit(self._restart, donate_argnums=0)
        self.take_spares = jax.jit(self._take_spares, donate_argnums=0)
        self.step = jax.jit(self._step, donate_argnums=0)
        self.step_and_restart = jax.jit(self._step_and_restart, donate_argnums=0)

    def listed(self, envs: Episodes) -> Episodes:
        return envs._replace(states=jax.tree.leaves(envs.states), spares=jax.tree.leaves(envs.spares))

    def whole(self, envs: Episodes) -> Episodes:
        spares = self.structure.unflatten(envs.spares) if envs.spares else None
        return envs._replace(states=self.structure.unflatten(envs.states), spares=spares)

    def _restart(self, envs: Episodes) -> tuple[Episodes, Array]:
        envs = self.sim.restart(self.whole(envs))
        return self.listed(envs), self.sim.observe(envs)

    def _take_spares(self, envs: Episodes, spares: list[Array]) -> tuple[Episodes, Array]:
        envs = self.sim.take_spares(self.whole(envs._replace(spares=spares)))
        return self.listed(envs._replace(spares=None)), self.sim.observe(envs)

    def _step(self, envs: Episodes, actions: Array, limits: Any) -> tuple[Episodes, Array, dict[str, Any]]:
        """The outcome is one array, since each crossing to torch costs time: [env, observation + 3 + metrics]."""
        sim = copy.copy(self.sim)
        sim.usual_limits, sim.time_limit = limits
        envs, step = sim.step(self.whole(envs), actions.clip(-self.action_limit, self.action_limit))
        truncated = step["ended"] & ~step["terminated"]
        metrics = sim.measured(envs.states)
        outcome = jax.numpy.column_stack([step["next_obs"], step["rewards"], step["terminated"], truncated, metrics])
        return self.listed(envs), outcome, sim.info(envs, step)

    def _step_and_restart(self, envs: Episodes, actions: Array, limits: Any) -> tuple[Episodes, Array, dict[str, Any]]:
        """The next observation comes before the outcome."""
        envs, outcome, info = self._step(envs, actions, limits)
        envs, obs = self._restart(envs)
        return envs, jax.numpy.column_stack([obs, outcome]), info


class MjxBridge(Bridge):
    def __init__(
        self,
        program: Program,
        settings: Settings,
        restarts: Restarts,
        stream: tuple[int, ...],
        device: torch.device,
    ) -> None:
        sim = program.sim
        self.program = program
        self.device = device
        self.stepped = False
        self.expected: tuple[Any, ...] = ()
        self.measured = torch.zeros(0)  # [env, metric] of the last step, for the task's `metrics`
        self.config = sim.task._config
        self.on_key: Callable[[int], None] | None = None  # is told of each key that is pressed in the window
        self.jax_device = playground.jax_device(device.index)
        time_limit = sim.steps_per_episode(settings)
        first, usual = restarts.limits(sim.count, time_limit)
        self.first_limits: Any = first.astype(np.int32)
        self.limits = jax.device_put((usual, time_limit), self.jax_device)
        observations = gym.spaces.Box(-np.inf, np.inf, (sim.critic_obs_size,))
        setup = {"jax_device": str(self.jax_device), "backend": sim.backend, "time_limit": time_limit}
        actions = gym.spaces.Box(-program.action_limit, program.action_limit, (sim.action_size,))
        super().__init__(sim.count, observations, actions, stream, **setup)
        self.metadata["actor_obs_size"] = sim.obs_size
        self.metadata["raw_observation_space"] = sim.raw_observation_space

    @property
    def envs(self) -> Episodes:
        return self.program.whole(self.listed._replace(spares=self.spares))

    @envs.setter
    def envs(self, envs: Episodes) -> None:
        self._hold(self.program.listed(envs))

    def _hold(self, listed: Episodes) -> None:
        self.spares = listed.spares  # a step does not need them, and every array that crosses costs time
        self.listed = listed._replace(spares=[])

    def _take(self, envs: Episodes) -> torch.Tensor:
        self.envs = jax.tree.map(lambda x: jax.numpy.array(x, device=self.jax_device), envs)
        with console.compiling("the task's reset"):
            return self._restart()

    def _restart(self) -> torch.Tensor:
        listed, obs = self.program.restart(self.listed._replace(spares=self.spares))
        self._hold(listed)
        return dlpack.to_torch(obs, self.device)

    def _blank(self) -> Episodes:
        return self.program.sim.start(self.seed, *self.stream, self.round)._replace(limits=self.first_limits)

    def start_all(self) -> torch.Tensor:
        return self._take(self._blank())

    def expect(self, actions: torch.Tensor) -> None:
        """Hand the next step's actions over now, so that on a GPU it does not wait for what torch queues meanwhile."""
        self.expected = actions, actions._version, dlpack.to_argument(actions, self.jax_device)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.program.sim.require_unchanged()
        if not self.expected or self.expected[0] is not actions or self.expected[1] != actions._version:
            self.expect(actions)
        (*_, argument), self.expected = self.expected, ()
        with nullcontext() if self.stepped else console.compiling("the task's step"):
            outcome = self._step_on_cpu(argument) if self.device.type == "cpu" else self._step_on_gpu(argument)
        self.stepped = True
        self.steps += 1
        return outcome

    def _step_on_gpu(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """One call and one crossing, since to ask whether an episode has ended would mean waiting for the GPU."""
        listed, outcome, info = self.program.step_and_restart(
            self.listed._replace(spares=self.spares), actions, self.limits
        )
        self._hold(listed)
        size = self.program.sim.critic_obs_size
        columns = dlpack.to_torch(outcome, self.device).split([size, size, 1, 2, len(self.program.sim.metrics)], dim=1)
        obs, last_obs, rewards, flags, self.measured = columns
        terminated, truncated = (flags.T > 0).unbind()
        return obs.contiguous(), rewards[:, 0], terminated, truncated, info | {"final_obs": last_obs}

    def _step_on_cpu(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.listed, outcome, info = self.program.step(self.listed, actions, self.limits)
        array = np.asarray(outcome)
        size = self.program.sim.critic_obs_size
        parts = array[:, :size].copy(), array[:, size].copy(), array[:, size + 1] > 0, array[:, size + 2] > 0
        obs, rewards, terminated, truncated = map(torch.from_numpy, parts)
        self.measured = torch.from_numpy(array[:, size + 3 :].copy())
        if not (ended := parts[2] | parts[3]).any():
            return obs, rewards, terminated, truncated, {"means": info["means"]}
        if (ended & np.array(self.listed.used)).any():
            return self._restart(), rewards, terminated, truncated, info | {"final_obs": obs}
        self.listed, starts = self.program.take_spares(self.listed, self.spares)
        return torch.from_numpy(np.array(starts)), rewards, terminated, truncated, info | {"final_obs": obs}

    def set_info(self, name: str, value: Any) -> None:
        """Replace an entry of the task's own `state.info`, in every env."""
        envs = self.envs
        old = envs.states.info[name]
        envs.states.info[name] = jax.device_put(np.full(old.shape, value, old.dtype), self.jax_device)
        self.envs = envs

    def save_episodes(self) -> dict[str, list[np.ndarray]]:
        return {name: [np.array(x) for x in jax.tree.leaves(part)] for name, part in self.envs._asdict().items()}

    def restore_episodes(self, saved: dict[str, list[np.ndarray]] | None) -> torch.Tensor | None:
        if not saved or "states" not in saved:
            return None
        envs = self._blank()
        envs = envs._replace(ended=envs.ended & False)
        for name, arrays in saved.items():
            blanks, structure = jax.tree.flatten(getattr(envs, name))
            if [x.shape for x in blanks] != [x.shape for x in arrays]:  # a wrapper with a state has been added since
                return None
            typed = [np.asarray(x, blank.dtype) for x, blank in zip(arrays, blanks, strict=True)]
            envs = envs._replace(**{name: jax.tree.unflatten(structure, typed)})
        return self._take(envs)

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        with self.program.sim.screen(video, self.on_key) as show:
            yield lambda: show(jax.device_get(self.program.sim.pose(self.envs)))
