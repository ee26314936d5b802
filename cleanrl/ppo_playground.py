"""PPO on MuJoCo Playground in torch: Schulman et al. 2017, arxiv.org/abs/1707.06347

By default this is Brax's recipe, as in ppo_playground_jax.py: a tanh-normal policy gathers short sequences, and each
minibatch of them takes its value targets from the current critic. SLM-Lab's presets use its recipe instead: a plain
Gaussian, GAE once per rollout, single transitions in minibatches, and each network's gradient clipped on its own.

    python cleanrl/ppo_playground.py --env-id Go1Handstand --preset loco_precise    # for a GPU
    python cleanrl/ppo_playground.py --env-id CheetahRun --preset fast              # for a CPU

Departures from both: every episode starts afresh, task state included; a time limit bootstraps from the true last
observation; the budget counts transitions and is never overshot; evaluation has no noise.
"""

import functools
import json
import math
import sys
from contextlib import nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import cli, export, machine, playground, pools, run_folder, screen
from cleanrl_utils.errors import require, short_errors

ALGORITHM = "ppo_playground"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "CartpoleBalance"  # a Playground task, with or without "playground/"; also spelt --env_name
    preset: str | None = None  # "fast", tuned for a CPU, or one of SLM-Lab's specs, such as vnorm or loco_precise
    total_timesteps: int = 60_000_000  # transitions over all envs, rounded down to whole iterations
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    num_eval_envs: int = 128  # evaluation envs stepped side by side
    eval_episodes: int | None = None  # episodes per evaluation; by default one per evaluation env; 0 turns it off
    eval_interval: int = 10_000_000  # transitions between evaluations; 0 evaluates only at the end
    checkpoint_interval: int = 10_000_000  # transitions between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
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
    short_envs: float = 0.9375  # share of the envs that restart early, in place of Brax's periodic resets
    short_length: int = 480  # transitions after which they restart
    num_envs: int = 2048  # envs stepped side by side
    unroll_length: int = 30  # transitions per sequence
    batch_size: int = 1024  # sequences per minibatch; in SLM-Lab's recipe, transitions
    num_minibatches: int = 32  # minibatches per epoch; SLM-Lab's recipe has as many as one unroll fills
    num_updates_per_batch: int = 16  # epochs
    policy_hidden_layer_sizes: list[int] = field(default_factory=lambda: [32] * 4)  # widths of the actor's layers
    value_hidden_layer_sizes: list[int] = field(default_factory=lambda: [256] * 5)  # widths of the critic's layers
    normalize_observations: bool = True  # standardise observations
    reward_scaling: float = 10.0  # factor on the rewards that the learner sees; logged returns are unscaled
    discounting: float = 0.995  # discount factor
    gae_lambda: float = 0.95  # trace decay of the value targets
    learning_rate: float = 1e-3  # Adam's step size
    final_lr_share: float = 1.0  # the learning rate falls linearly to this share of itself
    clipping_epsilon: float = 0.3  # how far the probability ratio may move before clipping
    entropy_cost: float = 0.01  # weight of the entropy bonus
    max_grad_norm: float | None = None  # limit on the gradient's norm
    recipe: Literal["brax", "slm_lab"] = "brax"  # the distribution, targets and optimiser; see the top of this file
    normalize_v_targets: bool = False  # inside the value loss, divide by the targets' running standard deviation

    @property
    def task(self) -> str:
        return self.env_id.removeprefix("playground/")

    @property
    def per_iteration(self) -> int:
        sequences = self.batch_size * self.num_minibatches if self.recipe == "brax" else self.num_envs
        return sequences * self.unroll_length

    def check(self) -> None:
        """Refuse impossible values."""
        require(self.preset in (None, "fast", *SPECS), f"--preset must be one of fast, {', '.join(SPECS)}")
        counts: tuple[str, ...] = (
            "num_envs",
            "num_eval_envs",
            "unroll_length",
            "batch_size",
            "num_minibatches",
            "num_updates_per_batch",
        )
        counts += ("short_length", "max_episode_steps", "action_repeat")
        for name in (*counts, "learning_rate", "clipping_epsilon", "max_grad_norm"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name, value in vars(self).items():
            require(type(value) not in (int, float) or 0 <= value < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("discounting", "gae_lambda"):
            require(getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        require(self.short_envs < 1, "--short-envs must be at least 0 and below 1")
        require(self.eval_episodes != 0 or not (self.evaluate or self.capture_video), "--eval-episodes must be above 0")
        require(not (self.render and self.capture_video), "give --render or --capture-video, not both")
        widths = self.policy_hidden_layer_sizes + self.value_hidden_layer_sizes
        require(
            min(widths, default=1) > 0, "--policy-hidden-layer-sizes and --value-hidden-layer-sizes must be above 0"
        )
        if self.recipe == "brax":
            whole = self.batch_size * self.num_minibatches % self.num_envs == 0
            require(whole, "--batch-size x --num-minibatches must be a multiple of --num-envs")
        else:
            require(self.per_iteration % self.batch_size == 0, "--batch-size must divide --num-envs x --unroll-length")
        require(self.total_timesteps >= self.per_iteration, f"--total-timesteps must be at least {self.per_iteration}")


def sizes(envs: int, unroll: int, batch: int, epochs: int) -> dict[str, Any]:
    return {"num_envs": envs, "unroll_length": unroll, "batch_size": batch, "num_updates_per_batch": epochs}


def networks(actor: list[int], critic: list[int] | None = None) -> dict[str, Any]:
    return {"policy_hidden_layer_sizes": actor, "value_hidden_layer_sizes": critic or [256] * 5}


def budget(millions: int, short_length: int | None = None) -> dict[str, Any]:
    """`short_length` is the time between Brax's periodic resets, where that is less than an episode."""
    restarts = {"short_envs": 0.9375, "short_length": short_length} if short_length else {"short_envs": 0.0}
    return {"total_timesteps": millions * 1_000_000, **restarts}


LOCOMOTION = ("Apollo", "Barkour", "Berkeley", "G1", "Go1", "H1", "Op3", "Spot", "T1")
MANIPULATION = ("Aero", "Aloha", "Leap", "Panda")
WIDE = networks([512, 256, 128], [512, 256, 128]) | {"privileged_critic": True}
GENTLE = {"clipping_epsilon": 0.2, "entropy_cost": 0.005}
GRASPING = {"learning_rate": 1e-3, "entropy_cost": 0.02}
# Playground 0.2.0's settings, by the start of a task's name; later entries win. The defaults are dm_control's.
TASKS: dict[tuple[str, ...], dict[str, Any]] = {
    ("Acrobot", "Swimmer", "WalkerRun"): budget(100, 960),
    ("BallInCup", "FingerSpin"): {"discounting": 0.95},
    ("Pendulum",): budget(15) | {"action_repeat": 4, "num_updates_per_batch": 4},
    LOCOMOTION + MANIPULATION: {"reward_scaling": 1.0, "discounting": 0.97, "learning_rate": 3e-4},
    LOCOMOTION: budget(100, 140) | sizes(8192, 20, 256, 4) | networks([128] * 4) | {"max_grad_norm": 1.0},
    ("Go1Joystick",): budget(200, 280) | WIDE,
    ("Go1Handstand", "Go1Footstand"): budget(100, 320) | WIDE,
    ("Go1Getup",): budget(50, 160) | WIDE,
    ("G1", "T1", "Apollo"): budget(200) | WIDE | GENTLE,
    ("Berkeley",): budget(150, 140) | WIDE | GENTLE,
    ("AlohaHandOver",): budget(100, 240)
    | sizes(2048, 15, 512, 8)
    | networks([256] * 3)
    | GRASPING
    | {"max_grad_norm": 1.0},
    ("AlohaSinglePegInsertion",): budget(75) | sizes(1024, 40, 512, 8) | networks([256] * 4),
    ("PandaOpenCabinet",): budget(40) | sizes(2048, 10, 512, 8) | GRASPING,
    ("PandaPickCube",): budget(20) | sizes(2048, 10, 512, 8) | GRASPING,
    ("PandaPickCubeCartesian",): {
        **budget(5) | sizes(1024, 10, 256, 8) | networks([256] * 2) | {"num_minibatches": 8, "reward_scaling": 0.1},
        **{"learning_rate": 5e-4, "entropy_cost": 0.0075, "max_grad_norm": 1.0},
    },
    ("PandaRobotiqPushCube",): {
        **budget(450) | sizes(8192, 100, 512, 8) | networks([64] * 4),
        **{"discounting": 0.994, "learning_rate": 6e-4, "num_eval_envs": 32},
    },
    ("Leap", "Aero"): budget(100) | sizes(8192, 40, 256, 4) | WIDE,
    ("LeapCubeReorient",): budget(200) | {"discounting": 0.99},
    ("Aero",): budget(300),
}
FAST = {
    **budget(2) | sizes(256, 32, 32, 4) | networks([64, 64], [128, 128]) | {"num_minibatches": 8, "stagger": True},
    **{"learning_rate": 2e-3, "final_lr_share": 0.05, "entropy_cost": 0.003, "max_grad_norm": 1.0},
    **{"num_eval_envs": 32, "eval_interval": 1_000_000, "checkpoint_interval": 1_000_000},
}
FAST_DM_CONTROL = {"discounting": 0.98, "reward_scaling": 0.1, "action_repeat": 2}  # unless the task has its own
# SLM-Lab's specs, at 96be393. Each replaces the task's settings.
SLM_LAB = budget(100) | {"recipe": "slm_lab", "reward_scaling": 1.0, "clipping_epsilon": 0.2, "max_grad_norm": 1.0}
CONTROL = SLM_LAB | sizes(2048, 30, 4096, 16) | networks([64] * 2, [256] * 3)
DECAY, VNORM = {"final_lr_share": 0.033}, {"normalize_v_targets": True, "batch_size": 2048}
ROBOT = SLM_LAB | sizes(2048, 20, 4096, 4) | networks([128] * 4) | {"discounting": 0.97, "learning_rate": 3e-4}
SPECS: dict[str, dict[str, Any]] = {
    "vnorm": CONTROL | VNORM | DECAY,
    "constlr": CONTROL,
    "vnorm_constlr": CONTROL | VNORM,
    "vnorm_constlr_clip03": CONTROL | VNORM | {"clipping_epsilon": 0.3},
    "fingerspin": CONTROL | DECAY | {"discounting": 0.95},
    "pendulum": CONTROL | DECAY | budget(25) | {"num_updates_per_batch": 4, "action_repeat": 4},
    "humanoid": CONTROL | VNORM | networks([256] * 2, [256] * 3) | {"reward_scaling": 10.0},
    "loco": ROBOT | {"clipping_epsilon": 0.3},
    "loco_go1": ROBOT | WIDE | {"clipping_epsilon": 0.3, "privileged_critic": False},
    "loco_precise": ROBOT | GENTLE,
    "manip_dexterous": ROBOT | WIDE | {"unroll_length": 40, "discounting": 0.99, "privileged_critic": False},
    "manip_aloha_peg": ROBOT | sizes(2048, 40, 4096, 8) | networks([256] * 4, [256] * 3),
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    if args.preset in SPECS:
        return {f"preset {args.preset}": SPECS[args.preset]}
    own = {name: x for starts, values in TASKS.items() if args.task.startswith(starts) for name, x in values.items()}
    chosen = {f"task {args.task}": own} if own else {}
    if args.preset == "fast":
        control = {} if args.task.startswith(LOCOMOTION + MANIPULATION) else FAST_DM_CONTROL
        chosen["preset fast"] = FAST | {name: x for name, x in control.items() if name not in own}
    return chosen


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


def mlp(widths: list[int], args: Args) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([linear := nn.Linear(inputs, outputs), nn.SiLU()])
        if args.recipe == "brax":
            nn.init.kaiming_uniform_(linear.weight, nonlinearity="linear")  # LeCun's uniform
        else:
            nn.init.orthogonal_(linear.weight, math.sqrt(2))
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
        self.actor = mlp([envs.obs_size, *args.policy_hidden_layer_sizes, 2 * envs.action_size], args)
        self.squashed = args.recipe == "brax"

    def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and deviation. The actor sees only the first part of a normalised observation."""
        mean, spread = self.actor(obs[..., : self.obs_size]).chunk(2, dim=-1)
        return mean, nn.functional.softplus(spread) + 0.001 if self.squashed else spread.clamp(-5, 2).exp()

    def bound(self, samples: Tensor) -> Tensor:
        return samples.tanh() if self.squashed else samples.clamp(-1, 1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.bound(self.distribution(self.normaliser(obs))[0])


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
        self.policy = Policy(envs, args)
        self.critic = mlp([envs.critic_obs_size, *args.value_hidden_layer_sizes, 1], args)
        self.target_moments, self.recipe = Normaliser(1), args.recipe
        epsilon = 1e-8 if args.recipe == "brax" else 1e-5
        self.adams = nn.ModuleList(Adam(group, args.learning_rate, epsilon) for group in self.groups())

    def groups(self) -> list[list[nn.Parameter]]:
        """The parameters whose gradients are clipped together."""
        actor, critic = list(self.policy.parameters()), list(self.critic.parameters())
        return [actor + critic] if self.recipe == "brax" else [actor, critic]


# The maths. Sequences are [step, sequence, ...].

METRICS = ("training/total_loss", "training/policy_loss", "training/v_loss", "training/entropy_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def gaussian_log_prob(samples: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Before tanh, whose Jacobian cancels in a ratio of probabilities."""
    return (-0.5 * ((samples - mean) / std).square() - std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


def entropy(mean: Tensor, std: Tensor, noise: Tensor, squashed: bool) -> Tensor:
    """The Gaussian's entropy, plus log tanh' at one sample if it is squashed."""
    samples = mean + std * noise
    log_slope = 2 * (math.log(2) - samples - nn.functional.softplus(-2 * samples)) if squashed else 0
    return (std.log() + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)


def compute_targets(
    rewards: Tensor, values: Tensor, ended: Tensor, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Value targets and advantages. `values` has one step more. At a time limit, `rewards` holds the bootstrap."""
    deltas = rewards + torch.where(ended, 0, gamma * values[1:]) - values[:-1]
    # G_t = delta_t + gamma lambda G_t+1, as one sum over the later steps of the same episode: a loop compiles slowly.
    steps, episodes = torch.arange(len(deltas), device=deltas.device), ended.cumsum(0) - ended.long()
    ahead = (steps - steps[:, None])[..., None]  # [t, later step, 1]
    same_episode = (ahead >= 0) & (episodes == episodes[:, None])
    traces = torch.where(same_episode, (gamma * gae_lambda) ** ahead.clamp(min=0) * deltas, 0).sum(1)
    later = nn.functional.pad(traces[1:], (0, 0, 0, 1))
    return values[:-1] + traces, deltas + torch.where(ended, 0, gamma * later)


def ppo_losses(agent: Agent, batch: dict[str, Tensor], noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The policy, value and entropy losses on a minibatch."""
    obs, values = batch["obs"], agent.critic(batch["obs"]).squeeze(-1)
    if args.recipe == "brax":  # the observations have one step more than the rest
        targets, advantages = compute_targets(
            batch["rewards"], values.detach(), batch["ended"], args.discounting, args.gae_lambda
        )
        obs, values = obs[:-1], values[:-1]
    else:
        targets, advantages = batch["targets"], batch["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    mean, std = agent.policy.distribution(obs)
    ratio = (gaussian_log_prob(batch["samples"], mean, std) - batch["log_probs"]).clamp(-20, 20).exp()
    clipped_ratio = ratio.clamp(1 - args.clipping_epsilon, 1 + args.clipping_epsilon)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    if args.normalize_v_targets:
        agent.target_moments.update(targets.reshape(-1, 1))
        scale = agent.target_moments.var.float().sqrt().clamp(min=1)
        targets, values = (targets / scale).clamp(-10, 10), (values / scale).clamp(-10, 10)
    value_loss = (0.25 if args.recipe == "brax" else 0.5) * (targets - values).square().mean()
    return policy_loss, value_loss, -args.entropy_cost * entropy(mean, std, noise, agent.policy.squashed).mean()


# Training. `act` and `minibatch_step` are what is compiled. Random numbers come in as arguments, so that compiled and
# eager runs use the same ones.


@torch.no_grad()
def act(policy: Policy, raw_obs: Tensor, noise: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The actions, the samples behind them with their log probabilities, and the normalised observations."""
    raw_obs = raw_obs[:, : len(policy.normaliser.mean)]
    if args.normalize_observations and args.recipe == "slm_lab":
        policy.normaliser.update(raw_obs)
    mean, std = policy.distribution(obs := policy.normaliser(raw_obs))
    samples = mean + std * noise
    return policy.bound(samples), samples, gaussian_log_prob(samples, mean, std), obs


@torch.no_grad()
def make_batch(agent: Agent, rollout: dict[str, Tensor], args: Args) -> dict[str, Tensor]:
    """Normalise a rollout, add the bootstrap of each time limit to its reward, and cut it into sequences."""
    normaliser, obs = agent.policy.normaliser, rollout["seen"]
    if args.recipe == "brax":  # its statistics take in the whole rollout before the updates
        if args.normalize_observations:
            normaliser.update(rollout["obs"][..., : obs.shape[-1]].flatten(0, 1))
        obs = normaliser(rollout["obs"][..., : obs.shape[-1]])
    next_obs = normaliser(rollout["next_obs"][..., : obs.shape[-1]])
    rewards, timed_out = args.reward_scaling * rollout["rewards"], rollout["ended"] & ~rollout["terminated"]
    rewards[timed_out] += args.discounting * agent.critic(next_obs[timed_out]).squeeze(-1)
    columns = {"obs": obs, "next_obs": next_obs, "rewards": rewards}
    columns |= {name: rollout[name] for name in ("samples", "log_probs", "ended")}
    batch = {name: torch.cat(x.split(args.unroll_length), dim=1) for name, x in columns.items()}
    batch["obs"] = torch.cat([batch["obs"], batch.pop("next_obs")[-1:]])
    if args.recipe == "brax":
        return batch
    values = agent.critic(batch["obs"]).squeeze(-1)
    targets, _ = compute_targets(batch["rewards"], values, batch["ended"], args.discounting, args.gae_lambda)
    batch |= {"obs": batch["obs"][:-1], "targets": targets, "advantages": targets - values[:-1]}
    return {name: x.flatten(0, 1)[None] for name, x in batch.items()}  # each transition is a sequence of its own


def minibatch_step(agent: Agent, batch: dict[str, Tensor], noise: Tensor, args: Args) -> Tensor:
    """Loss, gradient, clipping and Adam, which compile into one graph. Returns the METRICS."""
    policy_loss, value_loss, entropy_loss = ppo_losses(agent, batch, noise, args)
    total = policy_loss + value_loss + entropy_loss
    losses = [total] if args.recipe == "brax" else [policy_loss + entropy_loss, value_loss]
    adam: Any
    for adam, loss, parameters in zip(agent.adams, losses, agent.groups(), strict=True):
        adam.minimise(loss, parameters, args.max_grad_norm)
    return torch.stack([total, policy_loss, value_loss, entropy_loss]).detach()


class Learner:
    """The two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, Envs(args, device, training=True)
        floats = 8 * (self.envs.sim.sizes[1] + self.envs.action_size)
        machine.require_memory(4 * floats * args.per_iteration, "a rollout", "--batch-size or --num-envs", device.index)
        torch.manual_seed(int(np.random.SeedSequence(args.seed).generate_state(1)[0]))
        self.agent, self.steps, self.metrics = Agent(self.envs, args).to(device), 0, torch.zeros(len(METRICS))
        self.act, self.step, self.compiled = act, minibatch_step, args.compile and machine.can_compile()
        if self.compiled:
            self.act = machine.compile_torch(act, device.type == "cuda", "default")
            self.step = machine.compile_torch(minibatch_step, device.type == "cuda")

    @machine.one_torch_thread()
    def collect(self) -> dict[str, Tensor]:
        """An iteration's transitions, [step, env, ...], on the device."""
        envs, steps = self.envs, []
        for _ in range(self.args.per_iteration // envs.count):
            noise = torch.randn(envs.count, envs.action_size, device=self.device)
            actions, samples, log_probs, seen = self.act(self.agent.policy, envs.obs, noise, self.args)
            steps.append(envs.step(actions) | {"samples": samples, "log_probs": log_probs, "seen": seen})
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    def update(self, batch: dict[str, Tensor]) -> None:
        history = []
        for _ in range(self.args.num_updates_per_batch):
            for sequences in torch.randperm(batch["ended"].shape[1], device=self.device).split(self.args.batch_size):
                minibatch = {name: column.index_select(1, sequences) for name, column in batch.items()}
                metrics = self.step(self.agent, minibatch, torch.randn_like(minibatch["samples"]), self.args)
                history.append(metrics.clone())  # a CUDA graph reuses its output
        self.metrics = torch.stack(history).mean(0)

    def iterate(self, progress: float) -> Tensor:
        """Collect and learn. Returns [scored, return, length] for each step and env."""
        self.learning_rate = self.args.learning_rate * (1 - (1 - self.args.final_lr_share) * progress)
        for adam in self.agent.adams:
            adam.get_buffer("lr").fill_(self.learning_rate)
        self.update(make_batch(self.agent, rollout := self.collect(), self.args))
        self.steps += self.args.per_iteration
        return torch.stack([rollout["scored"], rollout["returns"], rollout["lengths"]])

    def read_metrics(self) -> dict[str, float]:
        return dict(zip(METRICS, self.metrics.tolist(), strict=True)) | {"charts/learning_rate": self.learning_rate}

    def state_dict(self) -> dict[str, Any]:
        state = {"modules": self.agent.state_dict(), "envs": self.envs.state_dict(), "rng": random_state(self.device)}
        return {**state, "steps": self.steps}

    def restore(self, saved: dict[str, Any]) -> None:
        load_weights(self.agent, saved["modules"])
        restore_random_state(saved["rng"], self.device)
        self.steps = saved["steps"]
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
    if device.type == "cpu" and args.per_iteration * args.num_updates_per_batch > 150_000:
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
    with run_folder.open_run(args, ALGORITHM, __file__, total, **setup) as run:
        if not args.resume:
            save()
        while learner.steps < total and not run.stop_signal:
            unlogged.append(learner.iterate(learner.steps / total))
            if due(args.per_iteration) or learner.steps == total:
                values = learner.read_metrics() | {"charts/nonfinite_resets": envs.nonfinite_resets.item()}
                require(all(map(math.isfinite, values.values())), DIVERGED)
                values |= {"charts/overflows": envs.sim.overflows()} if envs.backend == "warp" else {}
                if values.get("charts/overflows") and not overflowed:
                    overflowed = True
                    print("warning: Warp ran out of room for contacts; see charts/overflows.", file=sys.stderr)
                log(values | dict.fromkeys(("charts/SPS", "training/sps"), int(learner.steps / run.logger.seconds())))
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
