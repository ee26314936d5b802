"""Soft Actor-Critic (SAC) on MuJoCo Playground: Haarnoja et al. 2018, arxiv.org/abs/1812.05905

Twin critics learn the value of reward plus entropy, a tanh-normal actor climbs it, and the weight of the entropy tunes
itself. The settings are SLM-Lab's data-rich ones: many envs, few large updates, and replay on the learner's device.

    python cleanrl/sac_playground.py --env-id CheetahRun --preset DR256         # for a GPU
    python cleanrl/sac_playground.py --env-id CartpoleSwingup --preset fast    # for a CPU

Departures from SLM-Lab: every episode starts afresh, task state included, and has the task's own length and action
repeat; a time limit bootstraps from the true last observation.
"""

import functools
import json
import math
import sys
from contextlib import nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import cli, export, machine, playground, pools, run_folder, screen
from cleanrl_utils.errors import require, short_errors

ALGORITHM = "sac_playground"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "CartpoleBalance"  # a Playground task, with or without "playground/"; also spelt --env_name
    preset: Literal["fast", "DR128", "DR256", "DR512"] | None = None  # fast is for a CPU; the defaults are DR128
    total_timesteps: int = 20_000_000  # transitions over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    num_eval_envs: int = 128  # evaluation envs stepped side by side
    eval_episodes: int | None = None  # episodes per evaluation; by default one per evaluation env; 0 turns it off
    eval_interval: int = 2_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 2_000_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    capture_video: bool = False  # film the first env in every evaluation
    export_onnx: bool = False  # write policy.onnx, from raw observation to action
    track: bool = False  # mirror the log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # compile acting and the updates; turn off to use a debugger
    torch_deterministic: bool = True  # make cuDNN deterministic

    env_backend: Literal["auto", "jax", "warp", "envpool"] = "auto"  # auto: MJX, or on a CPU EnvPool if it has the task
    max_episode_steps: int | None = None  # time limit in the task's own steps; by default the task's
    action_repeat: int | None = None  # the task's own steps per transition; by default the task's
    use_domain_randomization: bool = False  # give each training env a perturbed model of its own
    privileged_critic: bool = False  # show the critic the task's privileged observations, if it has any
    stagger: bool = False  # cut each env's first episode short, so that time limits do not all fall together
    short_envs: float = 0.0  # share of the envs that restart early, to practise starts
    short_length: int = 100  # transitions after which they restart
    num_envs: int = 128  # envs stepped side by side
    update_interval: int = 4  # steps of the envs in each iteration
    num_updates: int = 4  # critic steps in each iteration
    batch_size: int = 2048  # samples per update
    buffer_size: int = 2_000_000  # transitions kept for replay, over all envs
    learning_starts: int = 20_000  # transitions with uniformly random actions before learning
    hidden_size: int = 256  # width of the two hidden layers of the actor and of each critic
    normalize_observations: bool = True  # standardise observations
    gamma: float = 0.99  # discount factor
    tau: float = 0.005  # how far the target critics move
    policy_lr: float = 3e-4  # Adam's step size for the actor
    q_lr: float = 3e-4  # Adam's step size for the critics and the entropy's weight
    policy_frequency: int = 2  # after this many critic steps come as many actor steps, on the last batch
    target_network_frequency: int = 1  # critic steps between moves of the target critics
    autotune: bool = True  # tune the entropy's weight, from 1, towards an entropy of -1 per action
    alpha: float = 0.2  # the entropy's weight without --autotune

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        return self.num_envs * self.update_interval

    def check(self) -> None:
        """Refuse impossible values."""
        counts: tuple[str, ...] = ("num_envs", "num_eval_envs", "update_interval", "num_updates", "batch_size")
        counts += ("hidden_size", "policy_frequency", "target_network_frequency", "short_length", "max_episode_steps")
        for name in (*counts, "action_repeat", "policy_lr", "q_lr"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name, value in vars(self).items():
            require(type(value) not in (int, float) or 0 <= value < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "tau"):
            require(getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(self.short_envs < 1, "--short-envs must be at least 0 and below 1")
        require(self.eval_episodes != 0 or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        require(not (self.render and self.capture_video), "give --render or --capture-video, not both")
        require(self.buffer_size >= self.num_envs, "--buffer-size must be at least --num-envs")
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {self.per_iteration}")


LOCOMOTION = ("Apollo", "Barkour", "Berkeley", "G1", "Go1", "H1", "Op3", "Spot", "T1")
MANIPULATION = ("Aero", "Aloha", "Leap", "Panda")
PRESETS: dict[str, dict[str, Any]] = {
    "DR128": {"num_envs": 128, "num_updates": 4, "update_interval": 4, "batch_size": 2048, "learning_starts": 20_000},
    "DR256": {"num_envs": 256, "num_updates": 4, "update_interval": 16, "batch_size": 4096, "learning_starts": 50_000},
    "DR512": {"num_envs": 512, "num_updates": 8, "update_interval": 32, "batch_size": 8192, "learning_starts": 100_000},
    "fast": {
        **{"total_timesteps": 300_000, "num_envs": 32, "num_updates": 2, "update_interval": 2, "batch_size": 256},
        **{"learning_starts": 10_000, "hidden_size": 128, "policy_lr": 1e-3, "q_lr": 1e-3, "tau": 0.02},
        **{"stagger": True, "num_eval_envs": 32, "eval_interval": 100_000, "checkpoint_interval": 100_000},
    },
}
FAST_DM_CONTROL = {"action_repeat": 4, "gamma": 0.98}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    control = args.preset == "fast" and not args.task.startswith(LOCOMOTION + MANIPULATION)
    return {f"preset {args.preset}": PRESETS[args.preset] | (FAST_DM_CONTROL if control else {})} if args.preset else {}


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments. An observation is one vector: what the actor sees, followed by what only a critic may see.


@dataclass(frozen=True)
class Variant:
    """A task and the changes made to it."""

    task: str
    action_repeat: int | None = None
    randomised: bool = False


def make_task(variant: Variant, impl: str, count: int) -> Any:
    """Playground's own env, which is functional and unbatched."""
    name, config = variant.task, playground.registry_for(variant.task).get_default_config(variant.task)
    require("impl" in config or impl == "jax", f"{name} does not run on Warp; use --env-backend jax")
    if "impl" in config:
        config.impl = impl
    config.action_repeat = variant.action_repeat or config.action_repeat
    task = playground.load(name, config)
    if impl == "warp":  # its contact buffers serve all envs together, and come sized for Playground's own env count
        from mujoco_playground import locomotion

        own_count = 8192 if name in locomotion.ALL_ENVS or name.startswith(("Leap", "PandaRobotiq")) else 1024
        for size in {"naconmax", "naccdmax"} & set(task._config.keys()):
            task._config[size] = math.ceil(task._config[size] / own_count) * (count + 8)
        task._mjx_model = task.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})  # `overflows` counts them
    return task


class JaxSim:
    """MJX or Warp. Each env keeps a spare start, and new spares are drawn only when some env needs a second one."""

    def __init__(self, variant: Variant, impl: str, count: int, device: torch.device) -> None:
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

    def __init__(self, variant: Variant, count: int, device: torch.device) -> None:
        self.env_id, self.count, self.device = f"playground/{variant.task}", count, device
        require(pools.task_name(self.env_id), f"EnvPool has no port of {variant.task}; use --env-backend jax")
        require(not variant.randomised, "--use-domain-randomization needs --env-backend jax")
        config = playground.registry_for(variant.task).get_default_config(variant.task)
        self.repeat, self.episode_length = variant.action_repeat or config.action_repeat, config.episode_length
        self.options: dict[str, Any] = {"max_episode_steps": 2**31 - 1}  # `Envs` keeps the time limit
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


def choose_backend(args: Args, device: torch.device, training: bool) -> str:
    if not training and not args.evaluate:  # every run is judged and filmed on Playground itself
        return "warp" if args.env_backend == "warp" else "jax"
    if args.env_backend != "auto":
        return args.env_backend
    if args.resume:
        return str(run_folder.read_config(Path(args.resume), "--resume")["backend"])
    portable = training and device.type == "cpu" and not args.use_domain_randomization
    return "envpool" if portable and pools.task_name(f"playground/{args.task}") else "jax"


def episode_limits(count: int, time_limit: int, args: Args, training: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each env's time limit for its first episode, and for later ones. Only episodes with the full limit are scored."""
    ids, full_length = np.arange(count), count - training * int(args.short_envs * count)
    usual = np.where(ids < full_length, time_limit, min(args.short_length, time_limit))
    share = (ids % full_length + 1) / full_length if training and args.stagger else 1
    return np.ceil(usual * share).astype(int), usual


def end_episodes(
    before: tuple[Tensor, Tensor, Tensor], obs: Tensor, rewards: Tensor, terminated: Tensor, time_limit: Tensor | int
) -> dict[str, Tensor]:
    """Settle a step, given the (observation, return, length) before it. A broken env is cut at its last good state."""
    broken = ~((obs.abs() < 1e10).all(1) & (rewards.abs() < 1e10))  # NaN, or beyond what MuJoCo calls a number
    rewards, terminated = torch.where(broken, 0, rewards), terminated & ~broken
    step = {"next_obs": torch.where(broken[:, None], before[0], obs), "rewards": rewards, "terminated": terminated}
    step |= {"returns": before[1] + rewards, "lengths": before[2] + 1, "broken": broken}
    return step | {"ended": terminated | broken | (step["lengths"] >= time_limit)}


class Envs:
    """Episodes on any simulator: their seeds, time limits and scores, all on the learner's device."""

    def __init__(self, args: Args, device: torch.device, training: bool) -> None:
        self.count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.backend, self.device = choose_backend(args, device, training), device
        variant = Variant(args.task, args.action_repeat, training and args.use_domain_randomization)
        self.sim: Any
        if self.backend == "envpool":
            self.sim = EnvPoolSim(variant, self.count, device)
        else:
            self.sim = copy(first_jax_sim(variant, self.backend, self.count, device))
        self.obs_size, full_size, self.action_size = self.sim.sizes
        self.critic_obs_size = full_size if args.privileged_critic else self.obs_size
        self.time_limit = math.ceil((args.max_episode_steps or self.sim.episode_length) / self.sim.repeat)
        limits = episode_limits(self.count, self.time_limit, args, training)
        self.first_limits, self.usual_limits = (torch.tensor(x, device=device) for x in limits)
        self.entropy = [args.seed, int(training)]
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)
        fused = training and args.compile and device.type == "cpu" and machine.can_compile()
        self.end_episodes = machine.compile_torch_once(end_episodes) if fused else end_episodes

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


# Networks


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width_in, width_out in pairwise((inputs, hidden, hidden, outputs)):
        layers.extend([linear := nn.Linear(width_in, width_out), nn.ReLU()])
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
    layers.pop(-1)
    return layers


class Normaliser(nn.Module):
    """A running mean and population variance in float64 (Chan, Golub and LeVeque 1979)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(size).double()), nn.Buffer(torch.ones(size).double())
        self.count = nn.Buffer(torch.zeros(1).double())

    def update(self, rows: Tensor) -> None:
        deviations, total = rows - self.mean, self.count + len(rows)
        shift = deviations.sum(0) / total
        self.var.copy_(((self.count * self.var + deviations.square().sum(0)) / total - shift.square()).clamp(min=0))
        self.mean.add_(shift)
        self.count.copy_(total)

    def forward(self, x: Tensor) -> Tensor:
        """`x` may be only the first part of what was observed."""
        return (x - self.mean[: x.shape[-1]].float()) / self.var[: x.shape[-1]].float().sqrt().clamp(1e-6, 1e6)


class Policy(nn.Module):
    """What acts and is exported: the raw `state` observation to an action in [-1, 1]."""

    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        self.obs_size, self.normaliser = envs.obs_size, Normaliser(envs.critic_obs_size)
        self.actor = mlp(envs.obs_size, args.hidden_size, 2 * envs.action_size)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log probabilities. The actor sees only the first part of a normalised observation."""
        mean, spread = self.actor(obs[:, : self.obs_size]).chunk(2, dim=-1)
        log_std = -5 + 3.5 * (spread.tanh() + 1)  # from -5 to 2
        actions = (mean + log_std.exp() * noise).tanh()
        log_probs = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - (1 - actions.square() + 1e-6).log()
        return actions, log_probs.sum(-1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(self.normaliser(obs)).chunk(2, dim=-1)[0].tanh()


class Critics(nn.Module):
    """Two independent critics. The result is [critic, sample]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.networks = nn.ModuleList(mlp(inputs, args.hidden_size, 1) for _ in range(2))

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([obs, actions], dim=1)
        return torch.stack([network(inputs).squeeze(-1) for network in self.networks])


class Adam(nn.Module):
    """Gradient clipping and Adam (Kingma and Ba 2015). Unlike torch.optim's, it compiles into the loss's graph."""

    def __init__(self, parameters: list[nn.Parameter], learning_rate: float, epsilon: float = 1e-8) -> None:
        super().__init__()
        self.first = nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in parameters)
        self.second = nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in parameters)
        self.steps, self.lr = nn.Buffer(torch.zeros((), dtype=torch.int64)), nn.Buffer(torch.tensor(learning_rate))
        self.epsilon = epsilon

    def minimise(self, loss: Tensor, parameters: list[nn.Parameter], max_grad_norm: float | None = None) -> None:
        grads = list(torch.autograd.grad(loss, parameters))
        with torch.no_grad():
            if max_grad_norm:
                norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
                grads = [grad * (max_grad_norm / norm).clamp(max=1) for grad in grads]
            self.steps.add_(1)
            step_size, second_correction = self.lr / (1 - 0.9**self.steps), 1 / (1 - 0.999**self.steps)
            for parameter, grad, first, second in zip(parameters, grads, self.first, self.second, strict=True):
                first.lerp_(grad, 1 - 0.9)
                second.lerp_(grad.square(), 1 - 0.999)
                parameter.sub_(step_size * first / ((second * second_correction).sqrt() + self.epsilon))


class Agent(nn.Module):
    """All that an update reads and changes."""

    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        self.policy, self.critics = Policy(envs, args), Critics(envs.critic_obs_size + envs.action_size, args)
        self.targets, self.log_alpha = deepcopy(self.critics).requires_grad_(False), nn.Parameter(torch.zeros(()))
        self.actor_adam = Adam(list(self.policy.parameters()), args.policy_lr)
        self.critic_adam = Adam(list(self.critics.parameters()), args.q_lr)
        self.alpha_adam = Adam([self.log_alpha], args.q_lr)

    def alpha(self, args: Args) -> Tensor:
        return self.log_alpha.detach().exp() if args.autotune else torch.full_like(self.log_alpha, args.alpha)


# The maths

CRITIC_METRICS = ("losses/qf1_loss", "losses/qf2_loss", "losses/qf1_values", "losses/qf2_values", "losses/qf_loss")
ACTOR_METRICS = ("losses/actor_loss", "losses/alpha", "losses/alpha_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --q-lr and --policy-lr"
LARGEST_SAVED_REPLAY = 2e9  # bytes


class Replay:
    """A ring of transitions on the device."""

    def __init__(self, envs: Envs, args: Args) -> None:
        widths = {"obs": [envs.critic_obs_size], "next_obs": [envs.critic_obs_size], "actions": [envs.action_size]}
        self.size = min(args.buffer_size, args.total_timesteps) // envs.count * envs.count
        self.bytes = 4 * self.size * (2 * envs.critic_obs_size + envs.action_size + 2)
        machine.require_memory(self.bytes, "the replay buffer", "--buffer-size", envs.device.index)
        names = (*widths, "rewards", "terminated")
        self.columns = {name: torch.empty(self.size, *widths.get(name, []), device=envs.device) for name in names}
        self.written = 0

    def __len__(self) -> int:
        return min(self.written, self.size)

    def add(self, step: dict[str, Tensor]) -> None:
        start, count = self.written % self.size, len(step["obs"])
        for name, column in self.columns.items():
            column[start : start + count] = step[name][:, : column.shape[1]] if column.ndim > 1 else step[name]
        self.written += count

    def sample(self, count: int) -> dict[str, Tensor]:
        rows = torch.randint(len(self), (count,), device=self.columns["obs"].device)
        return {name: column.index_select(0, rows) for name, column in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """The filled rows, in pieces, so that restoring them does not hold the buffer twice."""
        pieces = {name: list(column[: len(self)].cpu().chunk(16)) for name, column in self.columns.items()}
        return {"written": self.written, "pieces": pieces}

    def restore(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, pieces in state["pieces"].items():
            end = len(self)
            while pieces:
                self.columns[name][end - len(pieces[-1]) : end] = torch.from_numpy(pieces[-1])
                end -= len(pieces.pop())


@torch.no_grad()
def soft_targets(agent: Agent, batch: dict[str, Tensor], noise: Tensor, args: Args) -> Tensor:
    """y = r + gamma (min Q'(s', a') - alpha log pi(a' | s')). Only termination removes the second term."""
    actions, log_probs = agent.policy.sample(next_obs := agent.policy.normaliser(batch["next_obs"]), noise)
    next_values = agent.targets(next_obs, actions).amin(0) - agent.alpha(args) * log_probs
    return batch["rewards"] + args.gamma * (1 - batch["terminated"]) * next_values


def actor_loss(agent: Agent, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    actions, log_probs = agent.policy.sample(obs, noise)
    return (agent.alpha(args) * log_probs - torch.minimum(*agent.critics(obs, actions))).mean()


def alpha_loss(agent: Agent, obs: Tensor, noise: Tensor) -> Tensor:
    """Lowers alpha while the entropy is above -1 per action."""
    with torch.no_grad():
        _, log_probs = agent.policy.sample(obs, noise)
    return -agent.log_alpha.exp() * (log_probs.mean() - noise.shape[1])


# Training. These three functions are what is compiled. Random numbers come in as arguments, so that compiled and eager
# runs use the same ones.


@torch.no_grad()
def act(policy: Policy, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    if args.normalize_observations:
        policy.normaliser.update(obs[:, : len(policy.normaliser.mean)])
    return policy.sample(policy.normaliser(obs[:, : policy.obs_size]), noise)[0]


def critic_step(agent: Agent, batch: dict[str, Tensor], noise: Tensor, move_targets: bool, args: Args) -> Tensor:
    values = agent.critics(agent.policy.normaliser(batch["obs"]), batch["actions"])
    errors = (values - soft_targets(agent, batch, noise, args)).square().mean(1)
    agent.critic_adam.minimise(errors.sum(), list(agent.critics.parameters()))
    with torch.no_grad():
        if move_targets:
            for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
                target.lerp_(online, args.tau)
        return torch.cat([errors, values.mean(1), errors.mean()[None]])


def actor_step(agent: Agent, raw_obs: Tensor, noises: Tensor, args: Args) -> Tensor:
    loss = actor_loss(agent, obs := agent.policy.normaliser(raw_obs), noises[0], args)
    agent.actor_adam.minimise(loss, list(agent.policy.parameters()))
    if not args.autotune:
        return torch.stack([loss.detach(), agent.alpha(args)])
    agent.alpha_adam.minimise(tuning_loss := alpha_loss(agent, obs, noises[1]), [agent.log_alpha])
    return torch.stack([loss, agent.alpha(args), tuning_loss]).detach()


class Learner:
    """The two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, Envs(args, device, training=True)
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        self.replay, self.agent = Replay(self.envs, args), Agent(self.envs, args).to(device)
        self.steps, self.updates, self.refill = 0, 0, 0
        self.metrics: dict[tuple[str, ...], Tensor] = {}
        self.compiled = args.compile and machine.can_compile()

        def compiled(function: Any, mode: str = "reduce-overhead") -> Any:
            return machine.compile_torch(function, device.type == "cuda", mode) if self.compiled else function

        self.act = compiled(act, "default")
        self.critic_step, self.actor_step = compiled(critic_step), compiled(actor_step)

    @machine.one_torch_thread()
    def collect(self) -> Tensor:
        """One step of every env, into the replay buffer. Returns [scored, return, length] for each env."""
        noise = torch.randn(self.envs.count, self.envs.action_size, device=self.device)
        actions = self.act(self.agent.policy, self.envs.obs, noise, self.args)  # this also updates the normaliser
        step = self.envs.step(actions.uniform_(-1, 1) if self.steps < self.args.learning_starts else actions)
        self.replay.add(step)
        return torch.stack([step["scored"], step["returns"], step["lengths"]])

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        move_targets = self.updates % args.target_network_frequency == 0
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, batch, noise, move_targets, args).clone()
        for _ in range(args.policy_frequency if self.updates % args.policy_frequency == 0 else 0):
            noises = torch.randn(2, *noise.shape, device=self.device)
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, batch["obs"], noises, args).clone()

    def iterate(self) -> Tensor:
        """Collect and learn. On a GPU nothing in here waits for a result."""
        episodes = torch.stack([self.collect() for _ in range(self.args.update_interval)], dim=1)
        for _ in range(self.args.num_updates if self.steps >= self.args.learning_starts else 0):
            self.update(self.replay.sample(self.args.batch_size))
        self.steps += self.args.per_iteration
        return episodes

    def read_metrics(self) -> dict[str, float]:
        """Without --autotune, there is no alpha_loss."""
        return {k: x for names, values in self.metrics.items() for k, x in zip(names, values.tolist(), strict=False)}

    def state_dict(self) -> dict[str, Any]:
        state = {"modules": self.agent.state_dict(), "envs": self.envs.state_dict(), "rng": random_state(self.device)}
        counters = {"steps": self.steps, "updates": self.updates, "refill": max(self.refill, len(self.replay))}
        keep = self.args.save_replay or self.replay.bytes <= LARGEST_SAVED_REPLAY
        return {**state, "counters": counters, "replay": self.replay.state_dict() if keep else None}

    def restore(self, saved: dict[str, Any]) -> None:
        load_weights(self.agent, saved["modules"])
        restore_random_state(saved["rng"], self.device)
        vars(self).update(saved["counters"])
        if saved["replay"]:
            self.replay.restore(saved["replay"])
        self.envs.restore(saved["envs"], epoch=self.steps)


def load_weights(module: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})


def random_state(device: torch.device) -> dict[str, Tensor]:
    return {device.type: torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()}


def restore_random_state(saved: dict[str, np.ndarray], device: torch.device) -> None:
    if device.type in saved:
        (torch.cuda if device.type == "cuda" else torch).set_rng_state(torch.from_numpy(saved[device.type]))


def prepare(args: Args) -> torch.device:
    """Check whatever would otherwise fail only once the work is done, and choose the device."""
    args.check()
    machine.choose_gl(args.capture_video, args.render)
    if args.export_onnx:
        export.require_onnx()
    device = torch.device("cuda:0" if args.cuda and torch.cuda.is_available() else "cpu")
    playground.jax_device(device.index)
    playground.registry_for(args.task)
    if args.evaluate and args.env_backend == "envpool":
        require(not (args.capture_video or args.render), "--render and --capture-video need --env-backend jax")
    if args.capture_video:
        screen.check_rendering(make_task(Variant(args.task), "jax", 1).mj_model)
    torch.set_num_threads(machine.cores())
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return device


def train(args: Args) -> Path:
    """Train, or continue `args.resume`, and return the run folder."""
    device = prepare(args)
    if device.type == "cpu" and args.batch_size * args.hidden_size > 500_000:
        print("warning: on a CPU these sizes take hours or days. Use --preset fast.", file=sys.stderr)
    learner = Learner(args, device)
    envs, policy = learner.envs, learner.agent.policy
    eval_envs = functools.cache(lambda: Envs(args, device, training=False))
    if args.resume:
        with run_folder.restoring(args.resume, "checkpoint") as saved:
            learner.restore(saved)
    else:
        envs.start()
    unlogged: list[Tensor] = []  # [scored, return, length] of each step, left on the device until it is time to log
    total, overflowed = args.total_timesteps // args.per_iteration * args.per_iteration, False

    def due(interval: int) -> bool:
        return interval > 0 and learner.steps % interval < args.per_iteration and learner.steps < total

    def log(values: dict[str, float]) -> None:
        if unlogged:
            scored, returns, lengths = torch.cat(unlogged, dim=1).cpu().flatten(1)  # in order of transition
            for i in scored.nonzero().flatten().tolist():
                run.logger.episode(learner.steps - len(scored) + i + 1, returns[i].item(), int(lengths[i]))
            unlogged.clear()
        if values:
            run.logger.scalars(learner.steps, values)

    def save() -> None:
        log({})
        require(all(x.isfinite().all() for x in learner.agent.state_dict().values()), DIVERGED)
        run.save(learner.steps, learner.state_dict() if args.save_model else {}, policy.state_dict())

    def log_evaluation() -> float | None:
        if args.eval_episodes == 0:
            return None
        video = run.folder / "videos" / f"step-{learner.steps}.mp4" if args.capture_video else None
        returns, lengths = play(policy, eval_envs(), args, video).numpy()
        values = {"eval/episodic_return": returns.mean(), "eval/episode_reward": returns.mean()}
        log(values | {"eval/episode_reward_std": returns.std(), "eval/avg_episode_length": lengths.mean()})
        return float(returns.mean())

    setup: dict[str, Any] = {"device": str(device), "jax_device": str(playground.jax_device(device.index))}
    setup |= {"backend": envs.backend, "compiled": learner.compiled, "time_limit": envs.time_limit}
    setup["replay_gb"] = float(f"{learner.replay.bytes / 1e9:.3g}")
    with run_folder.open_run(args, ALGORITHM, __file__, total, **setup) as run:
        if len(learner.replay) < (refill := learner.refill):
            print(f"The replay buffer was not saved (see --save-replay): refilling it with {refill} uncounted steps.")
            while len(learner.replay) < refill and not run.stop_signal:
                learner.collect()
        if not args.resume:
            save()
        while learner.steps < total and not run.stop_signal:
            unlogged.append(learner.iterate())
            if due(100 * args.num_envs) or learner.steps == total:
                values = learner.read_metrics() | {"charts/nonfinite_resets": envs.nonfinite_resets.item()}
                require(all(map(math.isfinite, values.values())), DIVERGED)
                values |= {"charts/overflows": envs.sim.overflows()} if envs.backend == "warp" else {}
                if values.get("charts/overflows") and not overflowed:
                    overflowed = True
                    print("warning: Warp ran out of room for contacts; see charts/overflows.", file=sys.stderr)
                log(values | {"charts/SPS": int(learner.steps / run.logger.seconds())})
                run.logger.progress(learner.steps)
            if due(args.eval_interval):
                log_evaluation()
            if due(args.checkpoint_interval):
                save()
        save()
        if learner.steps == total:
            eval_return = log_evaluation()
            if args.export_onnx:
                export_onnx(policy, run.folder)
            print(json.dumps(run.finish(total, eval_return)))
    return run.folder


@torch.no_grad()
def play(policy: Policy, envs: Envs, args: Args, video: Path | None = None) -> Tensor:
    """[returns, lengths] without noise, with frozen statistics. Each round counts the first episode of each env."""
    episodes, rounds = args.eval_episodes or envs.count, []
    view: Any = nullcontext()
    if video or args.render:
        model, dt = envs.sim.task.mj_model, envs.sim.task.dt * envs.sim.repeat
        view = screen.filming(model, dt, video) if video else screen.window(model, dt)
    with view as show:
        for epoch in range(math.ceil(episodes / envs.count)):
            envs.start(epoch)
            results = torch.zeros(2, envs.count, device=envs.device)  # a length of 0 marks an unfinished episode
            while not results[1].all():
                if show and not results[1, 0]:
                    show(envs.sim.pose())
                step = envs.step(policy(envs.obs[:, : policy.obs_size]))
                first_end = step["ended"] & (results[1] == 0)
                results = torch.where(first_end, torch.stack([step["returns"], step["lengths"]]), results)
            rounds.append(results)
    return torch.cat(rounds, dim=1)[:, :episodes].cpu().double()


def export_onnx(policy: Policy, folder: Path) -> None:
    policy = deepcopy(policy).cpu()
    mean, std = (x[: policy.obs_size].numpy() for x in (policy.normaliser.mean, policy.normaliser.var.sqrt()))
    export.write_onnx(policy, np.random.default_rng(0).normal(mean, std, (64, len(mean))), folder / "policy.onnx")


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    device, folder = prepare(args), Path(str(args.evaluate))
    with run_folder.restoring(str(folder), "policy") as saved:
        envs = Envs(replace(args, num_eval_envs=1) if args.render else args, device, training=False)
        load_weights(policy := Policy(envs, args), saved)
    if args.export_onnx:
        export_onnx(policy, folder)
    returns = play(policy.to(device), envs, args, folder / "videos/eval.mp4" if args.capture_video else None)[0].numpy()
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
