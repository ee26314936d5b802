"""A Playground task's steps with no learner: through the bridge to torch, and bare."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from benchmark.gpu import pacing
from cleanrl_utils import torch_setup
from cleanrl_utils.envs import playground_vector
from cleanrl_utils.envs.limits import Restarts


class Steppers:
    """Each takes small random actions, and each bare step is waited for, as a policy must."""

    def __init__(self, script: Any, flags: list[str]) -> None:
        args = script.parse_args(flags)
        device = torch_setup.set_up(args)
        envs: Any = playground_vector.training_envs(script.make_env, args, Restarts(), device)
        self.envs = envs
        import jax

        from benchmark.speed import brax_peer

        sim = self.envs.program.sim
        self.actions = 0.1 * torch.randn(16, sim.count, sim.action_size, device=device)
        key = jax.random.PRNGKey(0)
        self.envs.reset(seed=0)
        actions = itertools.cycle(self.actions)
        self.steps: dict[str, Callable[[], object]] = {"bridge": lambda: self.envs.step(next(actions))}
        starts = jax.tree.map(jax.numpy.array, self.envs.envs.states)
        self.steps["bare"] = self.bare(lambda *inputs: sim.each_env("step", key, *inputs), starts)
        if sim.backend == "warp":
            stock = brax_peer.stock_task(args.task, "warp")
            starts = jax.jit(jax.vmap(stock.reset))(jax.random.split(key, sim.count))
            self.steps["stock"] = self.bare(jax.vmap(stock.step), starts)
        for step in self.steps.values():
            pacing.seconds_per_call(step, 0)

    def bare(self, step: Callable[[Any, Any], Any], starts: Any) -> Callable[[], None]:
        """Nothing resets a fallen robot here, so all start again after 50 steps."""
        import jax

        structure: Any = jax.tree.structure(starts)
        first = jax.tree.leaves(starts)

        def listed(leaves: list[Any], actions: Any) -> list[Any]:
            stepped = jax.tree.leaves(step(structure.unflatten(leaves), actions))
            return [new.astype(old.dtype) for new, old in zip(stepped, leaves, strict=True)]

        compiled = jax.jit(listed, donate_argnums=0)
        copy = jax.jit(lambda leaves: [jax.numpy.array(x, x.dtype) for x in leaves])
        actions = [jax.device_put(x) for x in self.actions.cpu().numpy()]
        numbers = itertools.count()
        leaves: list[Any] = []

        def call() -> None:
            number = next(numbers)
            leaves[:] = compiled(leaves if number % 50 else copy(first), actions[number % len(actions)])
            leaves[0].block_until_ready()

        return call

    def rates(self, seconds: float) -> dict[str, float]:
        return {name: self.envs.num_envs / pacing.seconds_per_call(step, seconds) for name, step in self.steps.items()}
