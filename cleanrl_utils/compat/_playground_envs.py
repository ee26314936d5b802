"""The `Envs` of Playground's torch scripts, whose step returns a dict of tensors."""

import functools
import math
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import (
    distributed,
    machine,
    playground,
    pools,
    run_folder,
    screen,
    torch_setup,
)
from cleanrl_utils.compat._adam import load_weights
from cleanrl_utils.compat._binding import Bound, bind
from cleanrl_utils.compat._playground_task import config_of, episode_limits, make_task
from cleanrl_utils.compat._tensor_envs import end_episodes
from cleanrl_utils.envs import playground_task
from cleanrl_utils.envs._ports import options_for
from cleanrl_utils.errors import require


class JaxSim:
    """MJX or Warp. Each env keeps a spare start, and new spares are drawn only when some env needs a second one."""

    def __init__(self, variant: Any, impl: str, count: int, device: torch.device) -> None:
        self.device, self.jax_device, self.count = device, playground.jax_device(device.index), count
        import jax

        from cleanrl_utils import dlpack

        self.jax, self.dlpack = jax, dlpack
        self.models = self.model_axes = self.randomise = None  # without randomisation, the one model is compiled in
        with jax.default_device(self.jax_device):
            self.task, key = make_task(variant, impl, count), jax.random.PRNGKey(0)
            if variant.randomised:
                self.randomise = playground.randomiser(variant.task)
                require(self.randomise, f"--use-domain-randomization: Playground has no randomiser for {variant.task}")
                self.models, self.model_axes = self.randomise(self.task.mjx_model, jax.random.split(key, count))
        self.repeat, self.episode_length = self.task._config.action_repeat, self.task._config.episode_length
        self.draw_starts = jax.jit(lambda models, key: self.each_env("reset", models, jax.random.split(key, count)))
        self.shapes = self.draw_starts.eval_shape(self.models, key)
        obs = self.shapes.obs if isinstance(self.shapes.obs, dict) else {"state": self.shapes.obs}
        self.sizes = obs["state"].shape[1], self.observation(self.shapes).shape[1], self.task.action_size
        self.advance_compiled = jax.jit(self.advance, donate_argnums=1)
        self.restart_compiled = jax.jit(self.restart, donate_argnums=(1, 2))

    @staticmethod
    def observation(state: Any) -> Any:
        return state.obs["privileged_state"] if isinstance(state.obs, dict) else state.obs  # it begins with "state"

    def each_env(self, method: str, models: Any, *inputs: Any) -> Any:
        """The task's `reset` or `step` for every env, each with its own model if they differ."""

        def call(model: Any, *inputs: Any) -> Any:
            task = copy(self.task)
            task._mjx_model = self.task.mjx_model if model is None else model
            return getattr(task, method)(*inputs)

        return self.jax.vmap(call, (self.model_axes, *[0] * len(inputs)))(models, *inputs)

    def like_a_start(self, state: Any) -> Any:
        """Tasks mix Python numbers into their state, whose drifting types would make JAX compile again."""
        return self.jax.tree.map(lambda x, shape: x.astype(shape.dtype), state, self.shapes)

    def advance(self, models: Any, state: Any, actions: Any) -> tuple[Any, ...]:
        def repeat(state: Any, _: None) -> tuple[Any, Any]:
            state = self.like_a_start(self.each_env("step", models, state, actions.clip(-1, 1)))
            return state, (state.reward, state.done > 0)

        state, (rewards, done) = self.jax.lax.scan(repeat, state, length=self.repeat)
        rewards = self.jax.numpy.where(done.cumsum(0) == done, rewards, 0)  # none after a termination
        return state, self.observation(state), rewards.sum(0), done.any(0)

    def restart(self, models: Any, state: Any, spares: Any, ended: Any) -> tuple[Any, ...]:
        jax = self.jax

        def draw(starts: Any, used: Any, key: Any) -> tuple[Any, Any, Any]:
            key, subkey = jax.random.split(key)
            return self.like_a_start(self.draw_starts(models, subkey)), used & False, key

        def select(ended: Any, start: Any, state: Any) -> Any:
            chosen = jax.tree.map(
                lambda *x: jax.numpy.where(ended, *x), *(s.replace(data=None) for s in (start, state))
            )
            return chosen.replace(data=state.data.where(ended, start.data))

        def swap(carry: Any) -> Any:
            state, (starts, used, key), ended = carry
            starts, used, key = jax.lax.cond((ended & used).any(), draw, lambda *same: same, starts, used, key)
            return jax.vmap(select)(ended, starts, state), (starts, used | ended, key), ended & False

        # This loop runs once or not at all. Unlike a `cond`, it copies nothing when it is skipped.
        state, spares, _ = jax.lax.while_loop(lambda carry: carry[2].any(), swap, (state, spares, ended))
        return state, spares, self.observation(state)

    def seed(self, seeds: np.ndarray) -> None:
        """Forget all episodes. The next `reset` must be of every env."""
        jax = self.jax
        with jax.default_device(self.jax_device):
            if self.randomise:
                keys = jax.random.split(jax.numpy.asarray(seeds[2:4]), self.count)
                self.models = jax.device_put(self.randomise(self.task.mjx_model, keys)[0], self.jax_device)
        blank = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.shapes)
        self.state, self.spares = blank, (blank, np.ones(self.count, bool), seeds[:2])
        self.restore(self.state_dict())

    def step(self, actions: Tensor) -> list[Tensor]:
        actions_jax = self.dlpack.to_argument(actions, self.jax_device)
        self.state, *outputs = self.advance_compiled(self.models, self.state, actions_jax)
        return [self.dlpack.to_torch(x, self.device) for x in outputs]

    def reset(self, ended: Tensor) -> Tensor:
        ended_jax = self.dlpack.to_argument(ended, self.jax_device)
        self.state, self.spares, obs = self.restart_compiled(self.models, self.state, self.spares, ended_jax)
        return self.dlpack.to_torch(obs, self.device)

    def overflows(self) -> int:
        """How many envs have lost contacts or constraints to Warp's fixed buffers."""
        flags = getattr(self.state.data._impl, "overflow", 0)
        return int(np.count_nonzero(np.asarray(flags) & 0b11111))  # the higher bits are not about these buffers

    def pose(self) -> screen.Pose:
        return {name: np.array(getattr(self.state.data, name))[0] for name in ("qpos", "mocap_pos", "mocap_quat")}

    def state_dict(self) -> list[np.ndarray]:
        return [np.array(leaf) for leaf in self.jax.tree.leaves((self.state, self.spares))]

    def restore(self, leaves: list[np.ndarray]) -> bool:
        arrays = [self.jax.numpy.array(leaf, device=self.jax_device) for leaf in leaves]
        self.state, self.spares = self.jax.tree.unflatten(self.jax.tree.structure((self.state, self.spares)), arrays)
        return True


first_jax_sim = functools.cache(JaxSim)  # copies of one share its compiled functions


class EnvPoolSim:
    """EnvPool's C++ ports of the robot tasks. Resets are explicit, so no step is a reset."""

    def __init__(self, variant: Any, count: int, device: torch.device) -> None:
        self.env_id, self.count, self.device = f"playground/{variant.task}", count, device
        require(pools.task_name(self.env_id), f"EnvPool has no port of {variant.task}; use --env-backend jax")
        require(not variant.randomised, "--use-domain-randomization needs --env-backend jax")
        config = config_of(variant, "jax")
        self.repeat, self.episode_length = config.action_repeat, config.episode_length
        self.options = options_for(playground_task.Task(variant.task, config))[0] | {"max_episode_steps": 2**31 - 1}
        self.pool = pools.make(self.env_id, [0], **self.options)
        obs = self.pool.reset()[0]
        seen = obs["state"] if isinstance(obs, dict) else obs
        self.sizes = seen.shape[1], self.observation(obs).shape[1], self.pool.action_space.shape[0]

    @staticmethod
    def observation(obs: Any) -> np.ndarray:
        return obs["privileged_state"] if isinstance(obs, dict) else obs

    def seed(self, seeds: np.ndarray) -> None:
        self.pool = pools.make(self.env_id, (seeds[: self.count] >> 1).tolist(), **self.options)
        self.obs = np.zeros((self.count, self.sizes[1]), np.float32)

    def step(self, actions: Tensor) -> list[Tensor]:
        rewards, done = np.zeros(self.count, np.float32), np.zeros(self.count, bool)
        host_actions = actions.cpu().numpy().clip(-1, 1)
        for _ in range(self.repeat):
            if len(ids := np.flatnonzero(~done).astype(np.int32)):
                obs, reward, terminated, _, info = self.pool.step(host_actions[ids], ids)
                self.obs[ids := info["env_id"]], done[ids] = self.observation(obs), terminated
                rewards[ids] += reward
        return [torch.tensor(x, device=self.device) for x in (self.obs, rewards, done)]

    def reset(self, ended: Tensor) -> Tensor:
        if len(ids := np.flatnonzero(ended.cpu().numpy()).astype(np.int32)):
            obs, info = self.pool.reset(ids)
            self.obs[info["env_id"]] = self.observation(obs)
        return torch.tensor(self.obs, device=self.device)

    def overflows(self) -> int:
        return 0

    def state_dict(self) -> None:
        return None

    def restore(self, state: None) -> bool:
        return False


def choose_backend(args: Any, device: torch.device, training: bool) -> str:
    if not training and not args.evaluate:  # every run is judged and filmed on Playground itself
        return "warp" if args.env_backend == "warp" else "jax"
    if args.env_backend != "auto":
        return args.env_backend
    if args.resume:
        return str(run_folder.read_config(Path(args.resume), "--resume")["backend"])
    portable = training and device.type == "cpu" and not args.use_domain_randomization
    return "envpool" if portable and pools.task_name(f"playground/{args.task}") else "jax"


class Envs(Bound):
    """Episodes on any simulator: their seeds, time limits and scores, all on the learner's device."""

    def __init__(self, args: Any, device: torch.device, training: bool) -> None:
        self.count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.backend, self.device = choose_backend(args, device, training), device
        variant, self.entropy = self.variant_and_entropy(args, training)
        self.sim: Any
        if self.backend == "envpool":
            self.sim = EnvPoolSim(variant, self.count, device)
        else:
            self.sim = copy(first_jax_sim(variant, self.backend, self.count, device))
        self.obs_size, full_size, self.action_size = self.sim.sizes
        self.critic_obs_size = full_size if getattr(args, "privileged_critic", True) else self.obs_size
        self.time_limit = math.ceil((args.max_episode_steps or self.sim.episode_length) / self.sim.repeat)
        limits = episode_limits(self.count, self.time_limit, args, training)
        self.first_limits, self.usual_limits = (torch.tensor(x, device=device) for x in limits)
        self.scored = self.usual_limits == self.time_limit
        self.limits = self.first_limits
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)
        fused = training and args.compile and device.type == "cpu" and machine.can_compile()
        self.end_episodes = machine.compile_torch_once(end_episodes) if fused else end_episodes

    def variant_and_entropy(self, args: Any, training: bool) -> tuple[Any, list[int]]:
        randomised = training and args.use_domain_randomization
        return self.script.Variant(args.task, args.action_repeat, randomised), [args.seed, int(training)]

    def start(self, epoch: int = 0) -> None:
        """New episodes in every env, from seeds of their own for each run, purpose and epoch."""
        self.sim.seed(np.random.SeedSequence([*self.entropy, epoch]).generate_state(self.count + 4))
        (self.returns, self.lengths), self.limits = torch.zeros(2, self.count, device=self.device), self.first_limits
        self.obs = self.sim.reset(torch.ones(self.count, dtype=torch.bool, device=self.device)).nan_to_num(0, 0, 0)

    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """The transition, whose `next_obs` is the true last one where an episode ended. Those envs start again."""
        obs, rewards, terminated = self.sim.step(actions)
        step = self.end_episodes((self.obs, self.returns, self.lengths), obs, rewards, terminated, self.limits)
        step |= {"obs": self.obs, "actions": actions, "scored": step["ended"]}
        self.obs, self.returns, self.lengths = obs, step["returns"], step["lengths"]
        if obs.is_cuda or step["ended"].any():  # on a GPU, asking would mean waiting
            step["scored"] = step["ended"] & (self.limits == self.time_limit)
            self.obs = self.sim.reset(step["ended"]).nan_to_num(0, 0, 0)
            self.returns, self.lengths = (torch.where(step["ended"], 0, x) for x in (self.returns, self.lengths))
            self.limits = torch.where(step["ended"], self.usual_limits, self.limits)
            self.nonfinite_resets += step["broken"].sum()
        return step

    def state_dict(self) -> dict[str, Any]:
        names = ("obs", "returns", "lengths", "limits", "nonfinite_resets")
        return {"counters": {name: getattr(self, name).cpu() for name in names}, "sim": self.sim.state_dict()}

    def restore(self, state: dict[str, Any], epoch: int) -> None:
        """Bring back the unfinished episodes if the simulator allows it, or else start those of a new epoch."""
        self.start()  # this draws the same randomised models again
        if not (restored := self.sim.restore(state["sim"])):
            print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
            self.start(epoch)
        for name in state["counters"] if restored else ["nonfinite_resets"]:
            setattr(self, name, torch.tensor(state["counters"][name], device=self.device))


class FastTd3Envs(Envs):
    def variant_and_entropy(self, args: Any, training: bool) -> tuple[Any, list[int]]:
        changes = (args.use_tuned_reward, args.use_domain_randomization) if training else ()
        variant = self.script.Variant(args.task, args.use_push_randomization, *changes)
        return variant, [args.seed, distributed.rank(), int(training)]

    def start(self, epoch: int = 0) -> None:
        self.first_limits = self.usual_limits = self.limits  # a program may have set its own
        super().start(epoch)

    def restore(self, state: dict[str, Any]) -> bool:  # type: ignore[override]
        """Bring back the unfinished episodes if the simulator allows it, and say whether it did."""
        restored = self.sim.restore(state["sim"])
        for name in state["counters"] if restored else ["nonfinite_resets"]:
            setattr(self, name, torch.tensor(state["counters"][name], device=self.device))
        return bool(restored)


@torch.no_grad()
def play_rounds(policy: Any, envs: Any, args: Any, show: Callable[[], object] | None) -> Tensor:
    episodes, rounds = args.eval_episodes or envs.count, []
    for epoch in range(math.ceil(episodes / envs.count)):
        envs.start(epoch)
        results = torch.zeros(2, envs.count, device=envs.device)  # a length of 0 marks an unfinished episode
        while not results[1].all():
            if show and not results[1, 0]:
                show()
            step = envs.step(policy(envs.obs[:, : policy.obs_size]))
            first_end = step["ended"] & (results[1] == 0)
            results = torch.where(first_end, torch.stack([step["returns"], step["lengths"]]), results)
        rounds.append(results)
    return torch.cat(rounds, dim=1)[:, :episodes].cpu().double()


def play(policy: Any, envs: Any, args: Any, video: Path | None = None) -> Tensor:
    if not (video or args.render):
        return play_rounds(policy, envs, args, None)
    model, dt = envs.sim.task.mj_model, envs.sim.task.dt * envs.sim.repeat
    with screen.filming(model, dt, video) if video else screen.window(model, dt) as show:
        return play_rounds(policy, envs, args, lambda: show(envs.sim.pose()))


def prepare(args: Any) -> torch.device:
    args.check()
    with torch.random.fork_rng([]):  # seeding was left to the learner
        device = torch_setup.set_up(args, tf32=True)
    if hasattr(args, "task"):
        playground.jax_device(device.index)
        playground.registry_for(args.task)
    return device


def shared(script: Any) -> dict[str, Any]:
    functions = make_task, choose_backend, end_episodes, play, prepare, load_weights
    return bind(script, JaxSim, EnvPoolSim, *functions, first_jax_sim=first_jax_sim)
