"""MJX and Warp for a torch script. The tensors share JAX's memory."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np
import torch
from jax import Array

from cleanrl_utils import dlpack, playground
from cleanrl_utils.envs._host import Bridge
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjx import Episodes, MjxEnvs


class Program:
    """The two compiled calls. It holds no episodes or limits, so bridges can share it."""

    def __init__(self, sim: MjxEnvs) -> None:
        self.sim = sim
        self.restart = jax.jit(self._restart, donate_argnums=0)
        self.step = jax.jit(self._step, donate_argnums=0)

    def _restart(self, envs: Episodes) -> tuple[Episodes, Array]:
        envs = self.sim.restart(envs)
        return envs, self.sim.observe(envs)

    def _step(self, envs: Episodes, actions: Array, limits: Any) -> tuple[Episodes, tuple[Array, ...], dict[str, Any]]:
        sim = copy.copy(self.sim)
        sim.usual_limits, sim.time_limit = limits
        envs, step = sim.step(envs, actions.clip(-1, 1))
        truncated = step["ended"] & ~step["terminated"]
        return envs, (step["next_obs"], step["rewards"], step["terminated"], truncated), sim.info(envs, step)


class MjxBridge(Bridge):
    def __init__(
        self,
        program: Program,
        args: Any,
        restarts: Restarts,
        stream: tuple[int, ...],
        device: torch.device,
        **setup: Any,
    ) -> None:
        sim = program.sim
        self.program = program
        self.device = device
        self.jax_device = playground.jax_device(device.index)
        time_limit = sim.steps_per_episode(args)
        first, usual = restarts.limits(sim.count, time_limit)
        self.first_limits: Any = first.astype(np.int32)
        self.limits = jax.device_put((usual, time_limit), self.jax_device)
        observations = gym.spaces.Box(-np.inf, np.inf, (sim.critic_obs_size,))
        setup |= {"jax_device": str(self.jax_device), "backend": sim.backend, "time_limit": time_limit}
        super().__init__(sim.count, observations, gym.spaces.Box(-1, 1, (sim.action_size,)), stream, **setup)
        self.metadata["actor_obs_size"] = sim.obs_size

    def _take(self, envs: Episodes) -> torch.Tensor:
        self.envs, obs = self.program.restart(jax.tree.map(lambda x: jax.numpy.array(x, device=self.jax_device), envs))
        return dlpack.to_torch(obs, self.device)

    def _blank(self) -> Episodes:
        return self.program.sim.start(self.seed, *self.stream, self.round)._replace(limits=self.first_limits)

    def _start(self) -> torch.Tensor:
        return self._take(self._blank())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.program.sim.require_unchanged()
        spares = self.envs.spares  # a step does not need them, and every array that crosses costs time
        argument = dlpack.to_argument(actions, self.jax_device)
        envs, arrays, info = self.program.step(self.envs._replace(spares=None), argument, self.limits)
        self.envs = envs._replace(spares=spares)
        obs, rewards, terminated, truncated = (dlpack.to_torch(x, self.device) for x in arrays)
        self.steps += 1
        if obs.is_cpu and not np.asarray(info["_final_obs"]).any():  # on a GPU, asking would mean waiting
            return obs, rewards, terminated, truncated, {"overflows": info["overflows"]} if "overflows" in info else {}
        self.envs, starts = self.program.restart(self.envs)
        return dlpack.to_torch(starts, self.device), rewards, terminated, truncated, info | {"final_obs": obs}

    def _save_episodes(self) -> dict[str, list[np.ndarray]]:
        return {name: [np.array(x) for x in jax.tree.leaves(part)] for name, part in self.envs._asdict().items()}

    def _restore_episodes(self, saved: dict[str, list[np.ndarray]] | None) -> torch.Tensor | None:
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
        with self.program.sim.screen(video) as show:
            yield lambda: show(jax.device_get(self.program.sim.pose(self.envs)))
