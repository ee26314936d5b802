"""FastTD3 on Gymnasium, dm_control, HumanoidBench and Isaac Lab: Seo et al. 2025, arxiv.org/abs/2505.22642

TD3 with many envs, large batches and distributional critics. Each env explores with a noise level of its own, and the
critics may see privileged observations. `--agent fasttd3_simbav2` uses the networks of arxiv.org/abs/2502.15280.

    python cleanrl/fasttd3_continuous_action.py --env-id h1hand-stand-v0    # the published sizes, for a GPU
    python cleanrl/fasttd3_continuous_action.py --env-id dm_control/walker-run-v0 --preset fast    # for a CPU

Departures from the authors' code: a time limit bootstraps from the true last observation in Isaac Lab too; an n-step
window ends at the newest slot; running variances are exact; the actor learns at any --policy-frequency; checkpoints
hold everything.
"""

import importlib.util
import json
import logging
import math
import re
import sys
import time
from contextlib import ExitStack, closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import cli, distributed, export, machine, pools, run_folder, workers
from cleanrl_utils.errors import UserError, install_hint, require, short_errors

ALGORITHM = "fasttd3"  # a run folder opens only in a script with the same value


@dataclass
class Args:
    env_id: str = "h1hand-stand-v0"  # a Gymnasium, dm_control, HumanoidBench or Isaac Lab id; also spelt --env_name
    agent: Literal["fasttd3", "fasttd3_simbav2"] = "fasttd3"  # the networks
    preset: Literal["fast"] | None = None  # settings tuned for time to a good score on a CPU
    total_timesteps: int = 150_000  # ITERATIONS, as in FastTD3: each is one step of all --num-envs envs
    seed: int = 1  # seed of the weights, the noise and the episodes
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run folder's name
    runs_dir: str = "runs"  # where run folders are written
    resume: str | None = None  # continue this run folder with its own flags
    checkpoint_path: str | None = None  # start a new run from this run folder's weights and normalisers
    evaluate: str | None = None  # play this run folder's policy instead of training
    render: bool = False  # with --evaluate, play in a window
    num_eval_envs: int = 128  # evaluation envs stepped side by side
    eval_episodes: int | None = None  # episodes per evaluation; by default one per evaluation env; 0 turns it off
    eval_interval: int = 5000  # iterations between evaluations; 0 evaluates only at the end
    render_interval: int = 0  # iterations between filmed evaluations; 0 leaves it to --capture-video
    save_interval: int = 5000  # iterations between checkpoints; 0 saves only on stopping
    save_model: bool = True  # write the policy and the checkpoint
    save_replay: bool = False  # put the replay buffer in the checkpoint even if it is over 2 GB
    capture_video: bool = False  # film the first env in every evaluation
    export_onnx: bool = False  # write policy.onnx, from raw observation to action
    track: bool = False  # mirror the log to Weights & Biases; also spelt --use_wandb
    wandb_project_name: str = "FastTD3"  # the W&B project; also spelt --project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    device_rank: int = 0  # which GPU; under torchrun, the first one
    compile: bool = True  # compile acting, sampling and the updates; turn off to use a debugger
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "reduce-overhead"  # torch.compile's mode for the updates on a GPU
    )
    amp: bool = True  # mixed precision on a GPU
    amp_dtype: Literal["bf16", "fp16"] = "bf16"  # fp16 adds loss scaling
    torch_deterministic: bool = True  # make cuDNN deterministic
    measure_burnin: int = 3  # iterations of learning before `speed` is timed

    env_backend: Literal["auto", "gymnasium", "envpool"] = "auto"  # auto: EnvPool for several envs, if it has the task
    num_workers: int | None = None  # further processes that step Gymnasium envs; by default one per further core
    max_episode_steps: int | None = None  # time limit; by default the task's own, or 1000 if it registers none
    action_bounds: float = 1.0  # where the task has no bounds, as in Isaac Lab, actions lie within plus or minus this
    num_envs: int = 128  # envs stepped side by side, in each process
    short_envs: float = 0.0  # share of the envs that restart after a tenth of the time limit, to practise starts
    buffer_size: int = 51_200  # replay slots PER ENV
    batch_size: int = 32_768  # samples per update, the same number from each env
    num_steps: int = 1  # the n of n-step returns
    learning_starts: int = 10  # iterations before the first update
    num_updates: int = 2  # critic steps per iteration
    policy_frequency: int = 2  # critic steps per actor step
    gamma: float = 0.99  # discount factor
    tau: float = 0.1  # how far the target critics move after each critic step
    policy_noise: float = 0.001  # standard deviation of the noise on the target action
    noise_clip: float = 0.5  # limit on that noise
    use_cdq: bool = True  # clipped double Q: learn from the lower critic, not each from its own target
    disable_bootstrap: bool = False  # treat a time limit as a termination
    num_atoms: int = 101  # points of the value distribution
    v_min: float = -250.0  # its lowest point
    v_max: float = 250.0  # its highest point; the task's values must fit below it
    std_min: float = 0.001  # each episode's exploration noise is drawn from here...
    std_max: float = 0.4  # ...to here
    critic_learning_rate: float = 3e-4  # at the start of the cosine schedule
    critic_learning_rate_end: float = 3e-4  # at its end
    actor_learning_rate: float = 3e-4  # at the start of the cosine schedule
    actor_learning_rate_end: float = 3e-4  # at its end
    weight_decay: float = 0.1  # AdamW's decay, on all parameters
    saturation_penalty: float = 0.0  # cost of the actor's squared output before tanh, where gradients can vanish
    use_grad_norm_clipping: bool = False  # clip gradients to --max-grad-norm
    max_grad_norm: float = 0.0  # 0 does not clip
    critic_hidden_dim: int = 1024  # width of each critic
    actor_hidden_dim: int = 512  # width of the actor
    init_scale: float = 0.01  # standard deviation of the plain actor's last weights
    critic_num_blocks: int = 2  # residual blocks in each SimbaV2 critic
    actor_num_blocks: int = 1  # residual blocks in the SimbaV2 actor
    obs_normalization: bool = True  # standardise observations
    reward_normalization: bool = False  # scale rewards so that returns fit between --v-min and --v-max

    def check(self) -> None:
        """Refuse impossible values."""
        counts = ("total_timesteps", "num_envs", "num_eval_envs", "batch_size", "num_steps", "num_updates")
        for name in (*counts, "policy_frequency", "max_episode_steps", "critic_learning_rate", "actor_learning_rate"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{cli.flag(name)} must be above 0")
        for name, value in vars(self).items():
            if type(value) in (int, float) and name not in ("v_min", "v_max"):
                require(0 <= value < math.inf, f"{cli.flag(name)} must be 0 or more")
        for name in ("gamma", "tau"):
            require(getattr(self, name) <= 1, f"{cli.flag(name)} must be from 0 to 1")
        for name in ("num_atoms", "critic_hidden_dim", "actor_hidden_dim"):
            require(getattr(self, name) >= 4, f"{cli.flag(name)} must be at least 4")
        require(-math.inf < self.v_min < self.v_max < math.inf, "--v-min must be below --v-max")
        require(self.v_min < 0 < self.v_max or not self.reward_normalization, "--v-min and --v-max must enclose 0")
        require(self.action_bounds > 0, "--action-bounds must be above 0")
        require(not self.env_id.startswith("MTBench-"), f"--env-id {self.env_id} is trained by fasttd3_multitask.py")
        require(self.short_envs < 1, "--short-envs must be at least 0 and below 1")
        require(self.std_min <= self.std_max, "--std-min must be at most --std-max")
        require(self.buffer_size >= self.num_steps, "--buffer-size must be at least --num-steps")
        needs_episodes = self.evaluate or self.capture_video or self.render_interval
        require(self.eval_episodes != 0 or not needs_episodes, "--eval-episodes must be above 0")


def support(limit: float) -> dict[str, Any]:
    return {"v_min": -float(limit), "v_max": float(limit)}


def envs_each(count: int) -> dict[str, Any]:
    return {"num_envs": count, "num_eval_envs": count}


HUMANOID_BENCH, ISAAC = ("h1hand-", "h1-"), ("Isaac-",)
SUITES: dict[str, dict[str, Any]] = {
    "HumanoidBench": {"total_timesteps": 100_000},
    "Isaac Lab": {"total_timesteps": 100_000, "buffer_size": 10_240, "num_atoms": 251} | envs_each(4096) | support(10),
}
FRANKA = {"total_timesteps": 20_000, "num_updates": 8, "action_bounds": 3.0} | support(50)
VELOCITY = {"total_timesteps": 50_000, "num_steps": 8, "num_updates": 4}
TASKS: dict[str, dict[str, Any]] = {
    "h1hand-reach-v0": support(2000),
    "h1hand-balance_simple-v0": {"total_timesteps": 200_000},
    "h1hand-balance_hard-v0": {"total_timesteps": 1_000_000},
    "h1hand-pole-v0": {"total_timesteps": 150_000},
    "h1hand-truck-v0": {"total_timesteps": 500_000} | support(1000),
    "h1hand-maze-v0": support(1000),
    "h1hand-push-v0": {"total_timesteps": 1_000_000} | support(1000),
    "h1hand-basketball-v0": {"total_timesteps": 250_000} | support(2000),
    "h1hand-window-v0": {"total_timesteps": 250_000},
    "h1hand-package-v0": support(10_000),
    "Isaac-Lift-Cube-Franka-v0": FRANKA | envs_each(1024) | {"std_max": 0.8, "disable_bootstrap": True},
    "Isaac-Open-Drawer-Franka-v0": FRANKA,
    "Isaac-Velocity-Flat-H1-v0": VELOCITY | {"total_timesteps": 75_000},
    "Isaac-Velocity-Flat-G1-v0": VELOCITY,
    "Isaac-Velocity-Rough-H1-v0": VELOCITY | {"buffer_size": 5120},
    "Isaac-Velocity-Rough-G1-v0": VELOCITY | {"buffer_size": 5120},
    "Isaac-Repose-Cube-Allegro-Direct-v0": support(500),
    "Isaac-Repose-Cube-Shadow-Direct-v0": support(500),
}
FAST = {
    "total_timesteps": 20_000,
    "num_envs": 32,
    "num_eval_envs": 10,
    "short_envs": 0.5,
    "batch_size": 256,
    "gamma": 0.98,
    "num_steps": 3,
    "num_updates": 2,
    "use_cdq": False,
    "weight_decay": 0.0,
    "std_min": 0.05,
    "std_max": 0.3,
    "critic_hidden_dim": 256,
    "actor_hidden_dim": 256,
    "critic_learning_rate": 1e-3,
    "actor_learning_rate": 1e-3,
    "critic_learning_rate_end": 1e-4,
    "actor_learning_rate_end": 1e-4,
}
FAST_SIMBA = {"critic_hidden_dim": 64, "actor_hidden_dim": 64}  # its blocks are 4 times as wide
FAST_DM_CONTROL = {"v_min": 0.0, "v_max": 50.0, "num_atoms": 51, "reward_normalization": False}
UNIT_REWARDS = re.compile(r"dm_control/|h1(hand)?-(stand|walk|run)-")  # from 0 to 1, which that support fits
FAST_HUMANOID = {
    "total_timesteps": 24_000,
    "num_envs": 8,  # a step takes 3 ms
    "short_envs": 0.0,
    "num_updates": 1,
    "gamma": 0.97,
    "num_steps": 5,
    "use_cdq": True,
    "policy_noise": 0.1,
    "std_min": 0.1,
    "actor_learning_rate": 3e-4,
    "saturation_penalty": 0.02,
}


def presets(args: Args) -> cli.Presets:
    """The values that replace the defaults, weakest first. The command line overrides them all."""
    suite = "HumanoidBench" if args.env_id.startswith(HUMANOID_BENCH) else "Isaac Lab" * args.env_id.startswith(ISAAC)
    chosen = {f"suite {suite}": SUITES[suite]} if suite else {}
    chosen |= {f"task {args.env_id}": TASKS[args.env_id]} if args.env_id in TASKS else {}
    if args.preset == "fast":
        own_support = any("v_max" in values for values in chosen.values())  # if not, rewards are scaled to fit
        chosen["preset fast"] = FAST | ({} if own_support else support(10) | {"reward_normalization": True})
        chosen["preset fast"] |= FAST_DM_CONTROL if UNIT_REWARDS.match(args.env_id) else {}
        chosen["preset fast"] |= FAST_HUMANOID if suite == "HumanoidBench" else {}
        chosen["preset fast"] |= FAST_SIMBA if args.agent == "fasttd3_simbav2" else {}
    return chosen


def parse_args(argv: list[str] | None = None) -> Args:
    return cli.parse_args(Args, argv, ALGORITHM, presets, __doc__)


# Environments. An observation is one vector: what the actor sees, followed by what only the critics see.

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # next observation, reward, terminated, truncated
HUMANOID_BENCH_INSTALL = """HumanoidBench needs an older MuJoCo, and so a virtual environment of its own. In a new one:
    pip install '.[jax]' && pip uninstall -y mujoco mujoco-core mujoco-studio mujoco-studio-wasm
    pip install mujoco==3.1.6 dm-control==1.0.20
    git clone https://github.com/carlosferrazza/humanoid-bench && pip install --no-deps -e humanoid-bench"""
ISAAC_INSTALL = """Isaac Lab needs an NVIDIA GPU and a Python 3.11 environment of its own. In a new one:
    pip install 'isaaclab[isaacsim,all]==2.3.2.post1'    # with the package index that its guide names
    pip install --no-deps . && pip install tyro psutil google-crc32c"""


def make_env(env_id: str, render_mode: str | None = None) -> Any:
    """One Gymnasium env, with no time limit: `Envs` keeps that."""
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    retired = re.fullmatch(r"\w+-v[23]|Pusher-v4", env_id) and f"{env_id[:-1]}5" in gym.registry
    require(not retired, f"--env-id {env_id} is retired from Gymnasium; use {env_id[:-1]}5")
    try:
        if env_id.startswith("dm_control/"):
            import shimmy  # noqa: F401  (registers the ids)

            logging.getLogger("absl").setLevel(logging.ERROR)
        if suite := pools.DM_CONTROL_ID.fullmatch(env_id):  # "random" fixes the springs that lqr draws when built
            options.update(task_kwargs={"time_limit": math.inf, "random": 0}, render_kwargs={"camera_id": 0})
        env: Any = gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError) as error:
        remedy = install_hint("box2d") if "Box2D" in str(error) else "check the id, and that its module can be imported"
        raise UserError(f"--env-id {env_id}: {str(error).split(', you can')[0]} ({remedy})") from None
    if suite and not render_mode:  # quadruped-escape would open a GL context on every reset
        env.unwrapped.physics._make_rendering_contexts = lambda: None
    return env


class HumanoidBench(gym.Wrapper):
    """Its goals come from NumPy's global generator, and its own `render` is written for an older Gymnasium."""

    def __init__(self, env_id: str, render_mode: str | None) -> None:
        require(importlib.util.find_spec("humanoid_bench"), HUMANOID_BENCH_INSTALL)
        require(importlib.import_module("mujoco").mj_version() < 320, HUMANOID_BENCH_INSTALL)
        try:
            env = gym.make(f"humanoid_bench:{env_id}", -1, disable_env_checker=True, render_mode=render_mode)
        except gym.error.Error as error:
            raise UserError(f"--env-id {env_id}: {error}") from None
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        np.random.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        return self.get_wrapper_attr("mujoco_renderer").render(self.render_mode)


def make_task(env_id: str, render_mode: str | None = None) -> Any:
    return HumanoidBench(env_id, render_mode) if env_id.startswith(HUMANOID_BENCH) else make_env(env_id, render_mode)


class GymnasiumSim:
    """Gymnasium envs stepped in turn. An episode is its seed and its actions, so replaying those restores it."""

    def __init__(self, envs: list[Any], keys: list[str] | None) -> None:
        self.envs, self.keys, self.space = envs, keys, envs[0].observation_space
        self.actions: list[list[np.ndarray]] = [[] for _ in envs]

    def flatten(self, obs: Any) -> Any:
        if self.keys:  # the same as Gymnasium's flattening, and quicker
            return np.concatenate([obs[key] for key in self.keys], axis=None)
        return gym.spaces.flatten(self.space, obs)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        for i in ids:
            self.actions[i] = []
        return np.array([self.flatten(self.envs[i].reset(seed=x)[0]) for i, x in zip(ids, seeds, strict=True)], float)

    def step_one(self, i: int, action: np.ndarray) -> tuple[Any, float, bool, bool]:
        self.actions[i].append(action.copy())
        try:
            obs, reward, terminated, truncated, _ = self.envs[i].step(action)
        except RuntimeError as error:
            if type(error).__name__ != "PhysicsError":  # dm_control's way to report a NaN state
                raise
            return np.full(gym.spaces.flatdim(self.space), np.nan), np.nan, False, False
        return self.flatten(obs), reward, terminated, truncated

    def step(self, actions: np.ndarray) -> Step:
        steps = [self.step_one(i, actions[i]) for i in range(len(actions))]
        obs, rewards, terminated, truncated = zip(*steps, strict=True)
        return np.array(obs, float), np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class EnvPoolSim:
    """EnvPool's threads, giving Gymnasium's observation vector. Resets are explicit, so no step is a reset."""

    def __init__(self, env_id: str, keys: list[str] | None, time_limit: int) -> None:
        self.env_id, self.keys, self.time_limit = env_id, keys, time_limit
        self.pool: Any = None

    def flatten(self, obs: Any) -> np.ndarray:
        parts = [obs[key] for key in self.keys] if self.keys else [obs]  # EnvPool has more keys, in another order
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=float)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        if self.pool is None:  # a pool takes seeds only when it is made, and the first reset is of every env
            self.pool = pools.make(self.env_id, seeds, max_episode_steps=self.time_limit)
        obs, info = self.pool.reset(ids.astype(np.int32))
        return self.flatten(obs)[np.argsort(info["env_id"])]

    def step(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        return self.flatten(obs), rewards.astype(float), terminated, truncated

    def close(self) -> None:
        self.pool = None


def make_share(env_id: str, count: int, keys: list[str] | None, first: Any = None) -> GymnasiumSim:
    return GymnasiumSim([first or make_task(env_id), *(make_task(env_id) for _ in range(count - 1))], keys)


def play_again(sim: GymnasiumSim, seeds: list[int], episodes: list[np.ndarray]) -> np.ndarray:
    obs = sim.reset(np.arange(len(seeds)), seeds)
    for i, episode in enumerate(episodes):
        for action in episode:
            obs[i] = sim.step_one(i, action)[0]
    return obs


class WorkerSim:
    """Gymnasium envs, shared out between this process and its workers."""

    def __init__(self, env_id: str, first: Any, count: int, keys: list[str] | None, processes: int) -> None:
        self.shares = np.array_split(np.arange(count), min(count, processes))
        members = [(env_id, len(share), keys, None if share[0] else first) for share in self.shares]
        self.team = workers.Team(make_share, members)

    def reset(self, ids: np.ndarray, seeds: list[int]) -> np.ndarray:
        owned = [(np.isin(ids, share), share[0]) for share in self.shares]
        inputs = [(ids[own] - offset, np.array(seeds)[own].tolist()) for own, offset in owned]
        return np.concatenate([obs for obs in self.team.map(GymnasiumSim.reset, inputs) if len(obs)])

    def step(self, actions: np.ndarray) -> Any:
        steps = self.team.map(GymnasiumSim.step, [(actions[share],) for share in self.shares])
        return [np.concatenate(parts) for parts in zip(*steps, strict=True)]

    def episodes(self) -> list[np.ndarray]:
        return [np.array(actions) for share in self.team.map(attrgetter("actions")) for actions in share]

    def play_again(self, seeds: list[int], episodes: list[np.ndarray]) -> np.ndarray:
        inputs = [([seeds[i] for i in share], [episodes[i] for i in share]) for share in self.shares]
        return np.concatenate(self.team.map(play_again, inputs))

    def close(self) -> None:
        self.team.first.close()
        self.team.close()


class HostSim:
    """Either simulator on the CPU, in tensors on the learner's device, with a seed for each env and episode."""

    def __init__(self, args: Args, count: int, device: torch.device, training: bool) -> None:
        filming = not training and (args.capture_video or (args.render_interval and not args.evaluate))
        env = make_task(args.env_id, "human" if args.render else "rgb_array" if filming else None)
        backend = args.env_backend if training or args.evaluate else "gymnasium"  # every run is judged on Gymnasium
        suits = training and count > 1 and pools.is_faithful(args.env_id)
        wanted = backend == "envpool" or (backend == "auto" and suits)
        pooled = wanted and not args.env_id.startswith(HUMANOID_BENCH) and pools.task_name(args.env_id)
        require(pooled or backend != "envpool", f"EnvPool lacks {args.env_id}; use --env-backend gymnasium")
        require(not (pooled and env.render_mode), "--render and --capture-video need --env-backend gymnasium")
        self.render, self.space, self.backend = env.render, env.action_space, "envpool" if pooled else "gymnasium"
        require(isinstance(self.space, gym.spaces.Box), f"--env-id {args.env_id} has actions {self.space}; use a Box")
        require(env.observation_space.is_np_flattenable, f"--env-id {args.env_id} must observe a Box or a Dict of them")
        self.obs_size = self.critic_obs_size = gym.spaces.flatdim(env.observation_space)
        self.time_limit = args.max_episode_steps or gym.spec(env.unwrapped.spec.id).max_episode_steps or 1000
        self.fps = 1 / env.unwrapped.dt if hasattr(env.unwrapped, "dt") else env.metadata.get("render_fps", 30)
        parts = env.observation_space.spaces if isinstance(env.observation_space, gym.spaces.Dict) else {}
        keys = list(parts) if all(isinstance(part, gym.spaces.Box) for part in parts.values()) else None
        self.envs: EnvPoolSim | WorkerSim
        if pooled:  # its limit lies beyond ours, because it hides a termination that falls on its last step
            self.envs = EnvPoolSim(args.env_id, keys, self.time_limit + 1)
            env.close()
        else:
            processes = machine.cores() if args.num_workers is None else args.num_workers + 1
            self.envs = WorkerSim(args.env_id, env, count, keys, processes)
        self.count, self.device, self.close = count, device, self.envs.close

    def seeds(self, ids: Any) -> list[int]:
        sequences = (np.random.SeedSequence([*self.entropy, int(i), int(self.episodes[i])]) for i in ids)
        return [int(sequence.generate_state(1)[0]) >> 1 for sequence in sequences]

    def seed(self, entropy: list[int]) -> None:
        """Forget all episodes. The next `reset` must be of every env."""
        self.entropy, self.episodes = entropy, np.zeros(self.count, np.int64)
        self.obs = np.zeros((self.count, self.obs_size), np.float32)
        if isinstance(self.envs, EnvPoolSim):
            self.envs.close()  # the next pool takes the new seeds

    def step(self, actions: Tensor) -> list[Tensor]:
        host_actions = actions.cpu().numpy().astype(self.space.dtype).reshape(self.count, *self.space.shape)
        self.obs[:], rewards, *flags = self.envs.step(host_actions.clip(self.space.low, self.space.high))
        return [torch.tensor(x, device=self.device) for x in (self.obs, rewards.astype(np.float32), *flags)]

    def reset(self, ended: Tensor) -> Tensor:
        self.episodes[ids := np.flatnonzero(ended.cpu().numpy())] += 1
        self.obs[ids] = self.envs.reset(ids, self.seeds(ids))
        require(np.isfinite(self.obs).all(), "--env-id: the env's reset() gave a NaN or infinite observation")
        return torch.tensor(self.obs, device=self.device)

    def state_dict(self) -> dict[str, Any] | None:
        if not isinstance(self.envs, WorkerSim):
            return None
        return {"entropy": self.entropy, "episodes": self.episodes, "obs": self.obs, "actions": self.envs.episodes()}

    def restore(self, state: dict[str, Any] | None) -> bool:
        if not (state and isinstance(self.envs, WorkerSim)):
            return False
        self.entropy, self.episodes = state["entropy"], state["episodes"]
        self.obs[:] = self.envs.play_again(self.seeds(range(self.count)), state["actions"])
        return np.array_equal(self.obs, state["obs"])


class IsaacSim:
    """Isaac Lab, written against its 2.3 source. A process can hold only one, so evaluation borrows it."""

    running: ClassVar["IsaacSim | None"] = None
    backend = "isaac"

    def __init__(self, args: Args, count: int, device: torch.device) -> None:
        require(importlib.util.find_spec("isaaclab"), ISAAC_INSTALL)
        require(args.env_backend == "auto", f"--env-backend must be auto for {args.env_id}")
        from isaaclab.app import AppLauncher

        self.app = AppLauncher(headless=True, device=str(device)).app  # the tasks cannot be imported before this
        from isaaclab_tasks.utils.parse_cfg import parse_env_cfg

        try:
            config = parse_env_cfg(args.env_id, device=str(device), num_envs=count)
        except gym.error.Error as error:
            raise UserError(f"--env-id {args.env_id}: {error}") from None
        config.seed = int(np.random.SeedSequence([args.seed, distributed.rank()]).generate_state(1)[0]) >> 1
        if args.max_episode_steps:  # the task rounds this up to whole steps
            config.episode_length_s = (args.max_episode_steps - 0.5) * config.sim.dt * config.decimation
        wrapped: Any = gym.make(args.env_id, cfg=config, render_mode=None)
        self.env = wrapped.unwrapped
        spaces = self.env.single_observation_space.spaces
        self.groups = [name for name in ("policy", "critic") if name in spaces]
        flat = all(isinstance(spaces[name], gym.spaces.Box) and len(spaces[name].shape) == 1 for name in self.groups)
        require(flat, f"--env-id {args.env_id} must observe vectors, not images or separate terms")
        self.obs_size, self.critic_obs_size = spaces["policy"].shape[0], sum(spaces[x].shape[0] for x in self.groups)
        self.space = gym.spaces.Box(-np.inf, np.inf, self.env.single_action_space.shape)
        self.count, self.time_limit = count, self.env.max_episode_length
        self.reset_envs, self.env._reset_idx = self.env._reset_idx, self.observe_then_reset
        IsaacSim.running = self

    def join(self, groups: dict[str, Tensor]) -> Tensor:
        return torch.cat([groups[name] for name in self.groups], dim=1).float()

    def observe(self) -> Tensor:
        manager = getattr(self.env, "observation_manager", None)  # the "direct" tasks have none
        return self.join(manager.compute() if manager else self.env._get_observations())

    def observe_then_reset(self, ids: Tensor) -> None:
        """Isaac Lab resets inside its step, before it observes. This keeps the true last observation."""
        self.last_obs = self.observe() if self.stepping else None
        self.reset_envs(ids)

    def seed(self, entropy: list[int]) -> None:
        """Start every env again. Isaac Lab draws from torch's global generator, which is the learner's to seed."""
        self.stepping = False
        self.obs = self.join(self.env.reset()[0])
        self.fresh = torch.ones(self.count, dtype=torch.bool, device=self.obs.device)

    def stagger(self) -> None:
        self.env.episode_length_buf.random_(self.time_limit)

    def step(self, actions: Tensor) -> list[Tensor]:
        self.stepping, self.last_obs = True, None
        groups, rewards, terminated, truncated, _ = self.env.step(actions)
        self.obs, self.fresh = self.join(groups), terminated | truncated
        next_obs = self.obs if self.last_obs is None else torch.where(self.fresh[:, None], self.last_obs, self.obs)
        return [next_obs, rewards.clone(), terminated.clone(), truncated.clone()]  # it reuses these three

    def reset(self, ended: Tensor) -> Tensor:
        if (cut := ended & ~self.fresh).any():  # a short or broken episode, which the task knows nothing of
            self.reset_envs(cut.nonzero().flatten())
            self.obs = torch.where(cut[:, None], self.observe(), self.obs)
        return self.obs.nan_to_num(0, 0, 0)

    def state_dict(self) -> None:
        return None

    def restore(self, state: None) -> bool:
        return False

    def close(self) -> None:
        if IsaacSim.running:
            IsaacSim.running = None
            self.env.close()


def finite_bounds(space: gym.spaces.Box, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Each action's lowest and highest value. A missing bound is placed so that the range is 2 x `scale`."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    has_low, has_high = low > -1e9, high < 1e9  # MuJoCo writes "unbounded" as 1e10
    low = np.where(has_low, low, np.where(has_high, high - 2 * scale, -scale))
    return low, np.where(has_high, high, low + 2 * scale)


class Bounds(nn.Module):
    """Clips actions to [-1, 1], and stretches that to the task's range."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.middle, self.radius = (nn.Buffer(torch.tensor(x / 2).float()) for x in (high + low, high - low))

    def forward(self, actions: Tensor) -> Tensor:
        return self.middle + self.radius * actions.clamp(-1, 1)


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
        count = args.num_envs if training else min(args.num_eval_envs, args.eval_episodes or args.num_eval_envs)
        self.sim: Any
        if args.env_id.startswith(ISAAC):
            self.sim = IsaacSim.running or IsaacSim(args, count, device)
        else:
            self.sim = HostSim(args, count, device, training)
        self.count, self.backend, self.time_limit = self.sim.count, self.sim.backend, self.sim.time_limit
        self.bounds = Bounds(*finite_bounds(self.sim.space, args.action_bounds)).to(device)
        self.obs_size, self.critic_obs_size = self.sim.obs_size, self.sim.critic_obs_size
        self.device, self.action_size = device, len(self.bounds.middle)
        self.whole = torch.arange(self.count, device=device) < self.count - training * int(args.short_envs * self.count)
        self.limits = torch.where(self.whole, self.time_limit, math.ceil(self.time_limit / 10))
        self.entropy = [args.seed, distributed.rank(), int(training)]
        self.stagger = training and self.backend == "isaac"
        self.nonfinite_resets = torch.zeros((), dtype=torch.int64, device=device)

    def start(self, epoch: int = 0) -> None:
        """New episodes in every env, from seeds of their own for each run, process, purpose and epoch."""
        self.sim.seed([*self.entropy, epoch])
        self.returns, self.lengths = torch.zeros(2, self.count, device=self.device)
        self.obs = self.sim.reset(torch.ones_like(self.whole))
        self.staggered = torch.full_like(self.whole, self.stagger)  # these first episodes time out early
        if self.stagger:
            self.sim.stagger()

    @machine.one_torch_thread()
    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """The transition, whose `next_obs` is the true last one where an episode ended. Those envs start again."""
        obs, rewards, terminated, truncated = self.sim.step(self.bounds(actions))
        step = end_episodes((self.obs, self.returns, self.lengths), obs, rewards, terminated, self.limits * ~truncated)
        step |= {"obs": self.obs, "actions": actions, "scored": step["ended"]}
        self.obs, self.returns, self.lengths = obs, step["returns"], step["lengths"]
        if step["ended"].any():
            step["scored"] = step["ended"] & self.whole & (terminated | ~self.staggered)
            self.obs, self.staggered = self.sim.reset(step["ended"]), self.staggered & ~step["ended"]
            self.returns, self.lengths = (torch.where(step["ended"], 0, x) for x in (self.returns, self.lengths))
            self.nonfinite_resets += step["broken"].sum()
        return step

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name).cpu() for name in ("obs", "returns", "lengths", "nonfinite_resets")}
        return {"counters": counters, "sim": self.sim.state_dict()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Bring back the unfinished episodes if the simulator allows it, and say whether it did."""
        restored = self.sim.restore(state["sim"])
        for name in state["counters"] if restored else ["nonfinite_resets"]:
            setattr(self, name, torch.tensor(state["counters"][name], device=self.device))
        return bool(restored)


# Networks


def plain_network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    widths, layers = (inputs, hidden, hidden // 2, hidden // 4), nn.Sequential()
    for width_in, width_out in pairwise(widths):
        layers.extend([nn.Linear(width_in, width_out), nn.ReLU()])
    return layers.append(nn.Linear(widths[-1], outputs))


def unit_length(x: Tensor) -> Tensor:
    return x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-8)


def orthogonal(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.orthogonal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Scaler(nn.Module):
    """A learnt gain per feature. As in FastTD3 it starts at init squared, where the SimbaV2 paper's starts at init."""

    def __init__(self, size: int, init: float, scale: float) -> None:
        super().__init__()
        self.gain, self.factor = nn.Parameter(torch.full((size,), init * scale)), init / scale

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.gain * self.factor).to(x.dtype)


class SimbaBlock(nn.Module):
    """A step along the unit sphere, towards the output of a wide layer."""

    def __init__(self, hidden: int, blocks: int) -> None:
        super().__init__()
        gain = math.sqrt(2 / hidden) / 2
        self.widen = nn.Sequential(orthogonal(hidden, 4 * hidden), Scaler(4 * hidden, gain, gain), nn.ReLU())
        self.narrow, self.step_size = orthogonal(4 * hidden, hidden), Scaler(hidden, 1 / (blocks + 1), hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return unit_length(x + self.step_size(unit_length(self.narrow(self.widen(x) + 1e-8)) - x))


class SimbaNetwork(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, blocks: int) -> None:
        super().__init__()
        gain = math.sqrt(2 / hidden)
        self.embed = nn.Sequential(orthogonal(inputs + 1, hidden), Scaler(hidden, gain, gain))
        self.blocks = nn.Sequential(*(SimbaBlock(hidden, blocks) for _ in range(blocks)))
        self.head = nn.Sequential(
            orthogonal(hidden, hidden), Scaler(hidden, 1.0, 1.0), orthogonal(hidden, outputs, True)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = unit_length(nn.functional.pad(x, (0, 1), value=3))  # the constant keeps the input's length recoverable
        return self.head(self.blocks(unit_length(self.embed(x))))


class Normaliser(nn.Module):
    """A running mean and population variance in float64, shared by all processes."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(size).double()), nn.Buffer(torch.ones(size).double())
        self.count, self.enabled = nn.Buffer(torch.zeros(1).double()), enabled

    def update(self, rows: Tensor) -> None:
        if self.enabled:
            deviations = rows - self.mean
            sums, squares = distributed.reduce(torch.stack([deviations.sum(0), deviations.square().sum(0)]))
            total = self.count + len(rows) * distributed.size()
            self.var.copy_(((self.count * self.var + squares) / total - (sums / total).square()).clamp(min=0))
            self.mean.add_(sums / total)
            self.count.copy_(total)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.float()) / (self.var.float().sqrt() + 0.01) if self.enabled else x


class RewardScaler(nn.Module):
    """Divides by the spread of the discounted return, or by more if the largest return would leave the support."""

    def __init__(self, support_limit: float) -> None:
        super().__init__()
        self.moments, self.largest, self.support_limit = Normaliser(1), nn.Buffer(torch.zeros(())), support_limit

    def update(self, returns: Tensor) -> None:
        self.moments.update(returns[:, None])
        self.largest.copy_(distributed.reduce(torch.maximum(self.largest, returns.abs().max()), maximum=True))

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / torch.maximum(self.moments.var.float().sqrt() + 1e-8, self.largest / self.support_limit)


class Policy(nn.Module):
    """What acts and is exported: the raw `state` observation to an action in [-1, 1]."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.obs_size, self.normaliser = obs_size, Normaliser(obs_size, args.obs_normalization)
        network: Any
        if args.agent == "fasttd3":
            network = plain_network(obs_size, args.actor_hidden_dim, action_size)
            nn.init.normal_(network[-1].weight, std=args.init_scale)
            nn.init.zeros_(network[-1].bias)
        else:
            network = SimbaNetwork(obs_size, args.actor_hidden_dim, action_size, args.actor_num_blocks)
        self.actor = nn.Sequential(network, nn.Tanh())

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(self.normaliser(obs)).float()


class Critics(nn.Module):
    """Two independent critics. The result is logits [critic, sample, atom]."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        sizes = inputs, args.critic_hidden_dim, args.num_atoms
        self.networks = nn.ModuleList(
            plain_network(*sizes) if args.agent == "fasttd3" else SimbaNetwork(*sizes, args.critic_num_blocks)
            for _ in range(2)
        )

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([obs, actions], dim=1)
        return torch.stack([network(inputs) for network in self.networks]).float()


class Agent(nn.Module):
    """The weights and statistics, which are the same in every process."""

    def __init__(self, obs_size: int, critic_obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.policy, self.critics = Policy(obs_size, action_size, args), Critics(critic_obs_size + action_size, args)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.critic_normaliser = Normaliser(critic_obs_size, args.obs_normalization)
        self.asymmetric = critic_obs_size > obs_size  # if not, the critics share the actor's statistics
        self.reward_scaler = RewardScaler(min(abs(args.v_min), abs(args.v_max)))
        self.support = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.num_atoms), persistent=False)


# The maths


class Replay:
    """A ring of [slot, env] on the device. Each observation is stored once, since the critics' holds the actor's."""

    def __init__(self, envs: Envs, args: Args) -> None:
        widths = {"obs": [envs.critic_obs_size], "next_obs": [envs.critic_obs_size], "actions": [envs.action_size]}
        self.slots = min(args.buffer_size, args.total_timesteps)
        self.bytes = self.slots * envs.count * (4 * (2 * envs.critic_obs_size + envs.action_size + 1) + 2)
        machine.require_memory(self.bytes, "the replay buffer", "--buffer-size or --num-envs", envs.device.index)
        self.columns = {
            name: torch.empty(self.slots, envs.count, *widths.get(name, []), dtype=dtype, device=envs.device)
            for dtype, names in ((torch.float32, [*widths, "rewards"]), (torch.bool, ["terminated", "ended"]))
            for name in names
        }
        self.written = 0

    def add(self, step: dict[str, Tensor]) -> None:
        for name, column in self.columns.items():
            column[self.written % self.slots] = step[name]
        self.written += 1

    def cut(self) -> None:
        """End every episode at the newest slot, as a time limit would."""
        self.columns["ended"][(self.written - 1) % self.slots] = True

    def state_dict(self) -> dict[str, Any]:
        """The filled slots, in pieces, so that restoring them does not hold the buffer twice."""
        pieces = {name: list(column[: self.written].cpu().chunk(16)) for name, column in self.columns.items()}
        return {"written": self.written, "pieces": pieces}

    def restore(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        for name, pieces in state["pieces"].items():
            end = min(self.written, self.slots)
            while pieces:
                self.columns[name][end - len(pieces[-1]) : end] = torch.from_numpy(pieces[-1])
                end -= len(pieces.pop())


def sample_windows(
    columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> dict[str, Tensor]:
    """An n-step transition per number in `uniform` [sample, env]. It stops at an episode's end or the newest slot."""
    (slots, count), offsets = columns["ended"].shape, torch.arange(args.num_steps, device=uniform.device)
    youngest = torch.where(full, 0, args.num_steps - 1)  # until the ring is full, every window has room for n slots
    ages = youngest + (uniform.double() * (written.clamp(max=slots) - youngest)).long().flatten()
    env = torch.arange(count, device=uniform.device).repeat(len(uniform))
    window = (written - 1 - (ages[:, None] - offsets).clamp(min=0)) % slots  # [sample, n]
    stops = columns["ended"][window, env[:, None]] | (offsets >= ages[:, None])
    last_offset = torch.where(stops, offsets, args.num_steps - 1).amin(1)
    first, last = window[:, 0], (window[:, 0] + last_offset) % slots
    rewards = torch.where(offsets <= last_offset[:, None], columns["rewards"][window, env[:, None]], 0)
    no_future = columns["ended" if args.disable_bootstrap else "terminated"][last, env]
    return {
        "obs": columns["obs"][first, env],
        "actions": columns["actions"][first, env],
        "rewards": (args.gamma**offsets * rewards).sum(1),
        "discounts": torch.where(no_future, 0, args.gamma ** (last_offset + 1)),
        "next_obs": columns["next_obs"][last, env],
    }


def project_distribution(probabilities: Tensor, values: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share each probability between the two atoms around its value (Bellemare et al. 2017). [..., atom]"""
    atoms = probabilities.shape[-1]
    position = ((values - v_min) * ((atoms - 1) / (v_max - v_min))).clamp(0, atoms - 1).expand_as(probabilities)
    below = position.floor().clamp(max=atoms - 2)
    upper_share = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities - upper_share)
    return projected.scatter_add(-1, below.long() + 1, upper_share)


def critic_loss(agent: Agent, batch: dict[str, Tensor], noise: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """The sum of the critics' cross-entropies, and the mean of the first target for each sample."""
    with torch.no_grad():
        noise = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
        next_actions = (agent.policy.actor(batch["next_obs"]) + noise).clamp(-1, 1)  # there is no target actor
        probabilities = agent.targets(batch["next_critic_obs"], next_actions).softmax(-1)
        values = (batch["rewards"][:, None] + batch["discounts"][:, None] * agent.support).clamp(args.v_min, args.v_max)
        means = (probabilities * values).sum(-1, keepdim=True)  # projection keeps them
        if args.use_cdq:
            probabilities = torch.where(means[0] < means[1], probabilities[0], probabilities[1])
        targets = project_distribution(probabilities, values, args.v_min, args.v_max)
    log_probabilities = agent.critics(batch["critic_obs"], batch["actions"]).log_softmax(-1)
    return -(targets * log_probabilities).sum(-1).mean(-1).sum(), means[0]


def actor_loss(agent: Agent, batch: dict[str, Tensor], args: Args) -> Tensor:
    before_tanh = agent.policy.actor[:-1](batch["obs"]).float()
    values = (agent.critics(batch["critic_obs"], before_tanh.tanh()).softmax(-1) * agent.support).sum(-1)
    values = torch.minimum(values[0], values[1]) if args.use_cdq else values.mean(0)
    return (args.saturation_penalty * before_tanh.square().sum(-1) - values).mean()


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class AdamW(nn.Module):
    """AdamW (Loshchilov and Hutter 2019) with clipping and fp16's loss scaling. It compiles into the loss's graph."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.first, self.second = (
            nn.ParameterList(nn.Parameter(torch.zeros_like(p), requires_grad=False) for p in network.parameters())
            for _ in range(2)
        )
        self.steps, self.lr = nn.Buffer(torch.zeros((), dtype=torch.int64)), nn.Buffer(torch.zeros(()))
        self.loss_scale = nn.Buffer(torch.tensor(2.0**16))

    def minimise(self, loss: Tensor, network: nn.Module, args: Args, scaled: bool = False) -> Tensor:
        """Take one step, and return the gradient's norm. A scaled step that overflows changes only the scale."""
        parameters = list(network.parameters())
        grads = distributed.average(list(torch.autograd.grad(loss * self.loss_scale if scaled else loss, parameters)))
        with torch.no_grad():
            grads = [grad / self.loss_scale for grad in grads] if scaled else grads
            norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
            if args.use_grad_norm_clipping and args.max_grad_norm:
                grads = [grad * (args.max_grad_norm / (norm + 1e-6)).clamp(max=1) for grad in grads]
            go: Any = norm.isfinite() if scaled else 1
            if scaled:  # the scale halves on an overflow, and doubles over 2000 steps without one
                self.loss_scale.mul_(torch.where(go, 2 ** (1 / 2000), 0.5))
                grads = [torch.where(go, grad, 0) for grad in grads]
            self.steps.add_(go)
            lr, steps = self.lr * go, self.steps.clamp(min=1)
            step_size, second_correction = lr / (1 - 0.9**steps), 1 / (1 - 0.999**steps)
            for parameter, grad, first, second in zip(parameters, grads, self.first, self.second, strict=True):
                first.lerp_(grad, go * (1 - 0.9))
                second.lerp_(grad.square(), go * (1 - 0.999))
                parameter.mul_(1 - lr * args.weight_decay)
                parameter.sub_(step_size * first / ((second * second_correction).sqrt() + 1e-8))
        return norm


# Training. These four functions are what is compiled. Random numbers come in as arguments, so that compiled and eager
# runs use the same ones.


def precision(args: Args, like: Tensor) -> torch.autocast:
    dtype = torch.bfloat16 if args.amp_dtype == "bf16" else torch.float16
    return torch.autocast(like.device.type, dtype, enabled=args.amp and like.is_cuda)


@torch.no_grad()
def act(policy: Policy, obs: Tensor, noise: Tensor, args: Args) -> Tensor:
    policy.normaliser.update(obs[:, : policy.obs_size])
    with precision(args, obs):
        return policy(obs[:, : policy.obs_size]) + noise


@torch.no_grad()
def make_batch(
    agent: Agent, columns: dict[str, Tensor], written: Tensor, uniform: Tensor, full: Tensor, args: Args
) -> dict[str, Tensor]:
    """Sample, add the observations to the statistics, and normalise."""
    batch = sample_windows(columns, written, uniform, full, args)
    raw = torch.cat([batch["obs"], batch["next_obs"]])
    agent.policy.normaliser.update(raw[:, : agent.policy.obs_size])
    seen = critic_seen = agent.policy.normaliser(raw[:, : agent.policy.obs_size])
    if agent.asymmetric:
        agent.critic_normaliser.update(raw)
        critic_seen = agent.critic_normaliser(raw)
    batch["obs"], batch["next_obs"] = seen.chunk(2)
    batch["critic_obs"], batch["next_critic_obs"] = critic_seen.chunk(2)
    batch["raw_rewards"] = batch["rewards"]
    return batch | {"rewards": agent.reward_scaler(batch["rewards"])} if args.reward_normalization else batch


CRITIC_METRICS = ("qf_loss", "qf_max", "qf_min", "critic_grad_norm", "buffer_rewards")
ACTOR_METRICS = ("actor_loss", "actor_grad_norm")


def critic_step(agent: Agent, optimiser: AdamW, batch: dict[str, Tensor], noise: Tensor, args: Args) -> Tensor:
    with precision(args, noise):
        loss, means = critic_loss(agent, batch, noise, args)
    norm = optimiser.minimise(loss, agent.critics, args, args.amp and args.amp_dtype == "fp16" and loss.is_cuda)
    with torch.no_grad():
        for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            target.lerp_(online, args.tau)
    return torch.stack([loss.detach(), means.max(), means.min(), norm, batch["raw_rewards"].mean()])


def actor_step(agent: Agent, optimiser: AdamW, batch: dict[str, Tensor], args: Args) -> Tensor:
    with precision(args, batch["obs"]):
        loss = actor_loss(agent, batch, args)
    norm = optimiser.minimise(loss, agent.policy, args, args.amp and args.amp_dtype == "fp16" and loss.is_cuda)
    return torch.stack([loss.detach(), norm])


class Learner:
    """One process's share of a run: the two halves of an iteration, and all that a checkpoint holds."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.envs = args, device, Envs(args, device, training=True)
        self.replay = Replay(self.envs, args)
        torch.manual_seed(int(np.random.SeedSequence([args.seed, distributed.rank()]).generate_state(1)[0]))
        self.agent = Agent(self.envs.obs_size, self.envs.critic_obs_size, self.envs.action_size, args)
        self.critic_adam, self.actor_adam = AdamW(self.agent.critics), AdamW(self.agent.policy)
        self.modules = nn.ModuleDict({"agent": self.agent, "critic": self.critic_adam, "actor": self.actor_adam})
        distributed.copy_from_rank_zero(self.modules.to(device))
        self.noise_scales, self.discounted_returns = self.draw_noise_scales(), torch.zeros(args.num_envs, device=device)
        self.iteration, self.updates, self.refill = 0, 0, 0
        self.metrics: dict[tuple[str, ...], Tensor] = {}
        self.compiled = args.compile and machine.can_compile()

        def compiled(function: Any, mode: str) -> Any:
            return machine.compile_torch(function, device.type == "cuda", mode) if self.compiled else function

        self.act, self.make_batch = compiled(act, "default"), compiled(make_batch, "default")
        self.critic_step, self.actor_step = (compiled(step, args.compile_mode) for step in (critic_step, actor_step))

    def draw_noise_scales(self) -> Tensor:
        return torch.empty(self.args.num_envs, 1, device=self.device).uniform_(self.args.std_min, self.args.std_max)

    def collect(self) -> dict[str, Tensor]:
        """One step of every env, into the replay buffer."""
        noise = self.noise_scales * torch.randn(self.envs.count, self.envs.action_size, device=self.device)
        step = self.envs.step(self.act(self.agent.policy, self.envs.obs, noise, self.args))
        self.replay.add(step)
        self.noise_scales = torch.where(step["ended"][:, None], self.draw_noise_scales(), self.noise_scales)
        if self.args.reward_normalization:
            self.agent.reward_scaler.update(returns := self.args.gamma * self.discounted_returns + step["rewards"])
            self.discounted_returns = torch.where(step["ended"], 0, returns)
        return step

    def sample(self) -> dict[str, Tensor]:
        uniform = torch.rand(max(1, self.args.batch_size // self.envs.count), self.envs.count, device=self.device)
        written = torch.full((), self.replay.written, device=self.device)
        return self.make_batch(
            self.agent, self.replay.columns, written, uniform, written >= self.args.buffer_size, self.args
        )

    def update(self, batch: dict[str, Tensor]) -> None:
        args, noise = self.args, torch.randn_like(batch["actions"])
        self.updates += 1  # below, .clone() because a CUDA graph reuses its output
        self.metrics[CRITIC_METRICS] = self.critic_step(self.agent, self.critic_adam, batch, noise, args).clone()
        if self.updates % args.policy_frequency == 0:
            self.metrics[ACTOR_METRICS] = self.actor_step(self.agent, self.actor_adam, batch, args).clone()

    def iterate(self) -> dict[str, Tensor]:
        """Collect and learn. On a GPU nothing in here waits for a result."""
        args, step, progress = self.args, self.collect(), self.iteration / self.args.total_timesteps
        self.critic_adam.lr.fill_(cosine(args.critic_learning_rate, args.critic_learning_rate_end, progress))
        self.actor_adam.lr.fill_(cosine(args.actor_learning_rate, args.actor_learning_rate_end, progress))
        if self.iteration > args.learning_starts and self.replay.written >= args.num_steps:
            for _ in range(args.num_updates):
                self.update(self.sample())
        self.iteration += 1
        return step

    def read_metrics(self) -> dict[str, float]:
        """The latest metrics under their published names. Stops the run if it has diverged."""
        metrics = {k: x for names, values in self.metrics.items() for k, x in zip(names, values.tolist(), strict=True)}
        finite = torch.stack([x.isfinite().all() for x in self.agent.state_dict().values()]).all()
        require(finite, "the loss is no longer finite; the last good checkpoint is kept. Try lower learning rates")
        return metrics | {"critic_lr": self.critic_adam.lr.item(), "actor_lr": self.actor_adam.lr.item()}

    def state_dict(self) -> dict[str, Any]:
        """Complete on rank 0, which gathers what each process has of its own."""
        rng = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
        own: dict[str, Any] = {"envs": self.envs.state_dict(), "rng": {self.device.type: rng}}
        own |= {"noise_scales": self.noise_scales.cpu(), "discounted_returns": self.discounted_returns.cpu()}
        keep = self.args.save_replay or self.replay.bytes * distributed.size() <= 2e9
        own["replay"] = self.replay.state_dict() if keep else None
        counters = {"iteration": self.iteration, "updates": self.updates}
        counters["refill"] = max(self.refill, min(self.replay.written, self.replay.slots))
        return {"modules": self.modules.state_dict(), "counters": counters, "ranks": distributed.gather(own)}

    def restore(self, saved: dict[str, Any]) -> None:
        count = len(saved["ranks"])
        require(count == distributed.size(), f"--resume: this run needs torchrun --nproc-per-node {count}")
        own = saved["ranks"][distributed.rank()]
        load_weights(self.modules, saved["modules"])
        vars(self).update(saved["counters"])
        self.noise_scales.copy_(torch.from_numpy(own["noise_scales"]))
        if (rng := own["rng"].get(self.device.type)) is not None:
            (torch.cuda if self.device.type == "cuda" else torch).set_rng_state(torch.from_numpy(rng))
        if own["replay"]:
            self.replay.restore(own["replay"])
        self.envs.start()  # whatever is drawn once per run comes out the same again
        if self.envs.restore(own["envs"]):
            self.discounted_returns.copy_(torch.from_numpy(own["discounted_returns"]))
        else:
            print("The simulator's state cannot be restored: the learner goes on exactly, with new episodes.")
            self.envs.start(epoch=self.iteration)
            self.replay.cut()


def load_weights(module: nn.Module, arrays: dict[str, np.ndarray], prefix: str = "") -> None:
    names = [name for name in arrays if name.startswith(prefix)]
    module.load_state_dict({name.removeprefix(prefix): torch.from_numpy(arrays[name]) for name in names})


def warm_start(agent: Agent, folder: str, args: Args) -> None:
    """Take another run's weights and normalisers."""
    config = run_folder.read_config(Path(folder), "--checkpoint-path")
    require(config["algorithm"] == ALGORITHM, f"--checkpoint-path {folder} was written by {config['script']}")
    for name in ("agent", "critic_hidden_dim", "actor_hidden_dim", "num_atoms", "v_min", "v_max", "obs_normalization"):
        require(
            config["args"][name] == getattr(args, name),
            f"--checkpoint-path needs {cli.flag(name)} {config['args'][name]}",
        )
    with run_folder.restoring(folder, "checkpoint") as saved:
        load_weights(agent, saved["modules"], "agent.")


def prepare(args: Args) -> torch.device:
    """Check whatever would otherwise fail only once the work is done, and choose the device."""
    args.check()
    require(not (args.render and args.capture_video), "give --render or --capture-video, not both")
    filming = args.capture_video or bool(args.render_interval and not args.evaluate)
    require(not (args.env_id.startswith(ISAAC) and (filming or args.render)), "Isaac Lab is run without rendering")
    machine.choose_gl(filming, args.render)
    if args.export_onnx:
        export.require_onnx()
    if filming:
        with export.checking_video(), closing(make_task(args.env_id, "rgb_array")) as env:
            env.reset()
            require(np.ndim(env.render()) == 3, f"--capture-video: {args.env_id} renders no RGB frames")
    device = distributed.choose_device(args.cuda, args.device_rank)
    torch.set_num_threads(machine.cores())
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return device


def train(args: Args) -> Path | None:
    """Train, or continue `args.resume`, and return the run folder. Under torchrun, only rank 0 has one."""
    device = prepare(args)
    with distributed.joined(device), ExitStack() as stack:
        if device.type == "cpu" and args.batch_size * args.critic_hidden_dim**2 > 4e9:
            print("warning: on a CPU these sizes take seconds per update. Use --preset fast.", file=sys.stderr)
        learner = Learner(args, device)
        stack.callback(learner.envs.sim.close)
        if eval_envs := Envs(args, device, training=False) if args.eval_episodes != 0 else None:
            stack.callback(eval_envs.sim.close)
        if args.resume:
            with run_folder.restoring(args.resume, "checkpoint") as saved:
                learner.restore(saved)
            del saved
        else:
            if args.checkpoint_path:
                warm_start(learner.agent, args.checkpoint_path, args)
            learner.envs.start()
        setup: dict[str, Any] = {"device": str(device), "backend": learner.envs.backend}
        setup |= {"compiled": learner.compiled, "processes": distributed.size()}
        setup |= {"time_limit": learner.envs.time_limit, "replay_gb": float(f"{learner.replay.bytes / 1e9:.3g}")}
        total = args.total_timesteps * args.num_envs * distributed.size()
        with distributed.on_rank_zero(run_folder.open_run(args, ALGORITHM, __file__, total, **setup)) as run:
            learn(learner, eval_envs, run, args)
        return run.folder if run else None


def learn(learner: Learner, eval_envs: Envs | None, run: run_folder.Run | None, args: Args) -> None:
    """The loop. Every process takes the same branches, since most of them exchange something."""
    per_iteration, policy = args.num_envs * distributed.size(), learner.agent.policy
    unlogged: list[Tensor] = []  # [ended, return, length] of each step, left on the device until it is time to log
    timed_from: tuple[int, float] | None = None

    def due(interval: int) -> bool:
        return interval > 0 and learner.iteration % interval == 0

    def stopping() -> bool:
        return distributed.anyone(run and run.stop_signal)

    def log_episodes() -> None:
        ranks = distributed.gather(torch.stack(unlogged).cpu()) if unlogged else []
        if run and ranks:
            ended, returns, lengths = torch.cat(ranks, dim=2).transpose(0, 1).flatten(1)  # in order of transition
            for i in ended.nonzero().flatten().tolist():
                step = learner.iteration * per_iteration - len(ended) + i + 1
                run.logger.episode(step, returns[i].item(), int(lengths[i]))
        unlogged.clear()

    def log(values: dict[str, float]) -> None:
        log_episodes()
        if run:
            run.logger.scalars(learner.iteration * per_iteration, values)

    def save() -> None:
        log_episodes()
        learner.read_metrics()
        state = learner.state_dict() if args.save_model else {}
        if run:
            run.save(learner.iteration * per_iteration, state, bounded(policy, learner.envs).state_dict())

    def log_evaluation(film: bool) -> float | None:
        if not eval_envs:
            return None
        video = run.folder / "videos" / f"step-{learner.iteration * per_iteration}.mp4" if run and film else None
        score, length = (distributed.reduce(play(policy, eval_envs, args, video).mean(1)) / distributed.size()).tolist()
        log({"eval/episodic_return": score, "eval_avg_return": score, "eval_avg_length": length})
        if eval_envs.sim is learner.envs.sim:  # it was borrowed, so no window or return may run on from before
            learner.envs.start()
            learner.replay.cut()
            learner.discounted_returns.zero_()
        return float(score)

    if learner.replay.written < learner.refill:
        print(
            f"The replay buffer was not saved (see --save-replay): refilling it with {learner.refill} uncounted steps."
        )
        while learner.replay.written < learner.refill and not stopping():
            learner.collect()
    if not args.resume:
        save()
    while learner.iteration < args.total_timesteps and not stopping():
        step = learner.iterate()
        unlogged.append(torch.stack([step["scored"], step["returns"], step["lengths"]]))
        last = learner.iteration == args.total_timesteps
        if not timed_from and learner.metrics and learner.iteration > args.learning_starts + args.measure_burnin:
            timed_from = learner.iteration, time.monotonic()
        if due(100) or last:
            metrics = learner.read_metrics() | {"env_rewards": step["rewards"].mean().item()}
            metrics["frame"] = learner.iteration * per_iteration
            metrics["charts/nonfinite_resets"] = distributed.reduce(learner.envs.nonfinite_resets).item()
            if timed_from:
                metrics["speed"] = (learner.iteration - timed_from[0]) / (time.monotonic() - timed_from[1])
            log(metrics | {"charts/SPS": int(metrics["frame"] / run.logger.seconds()) if run else 0})
        if run and (timed_from or last):
            run.logger.progress(learner.iteration * per_iteration)
        if (due(args.eval_interval) or due(args.render_interval)) and not last:
            log_evaluation(args.capture_video or due(args.render_interval))
        if due(args.save_interval) and not last:
            save()
    save()
    if learner.iteration == args.total_timesteps:
        eval_return = log_evaluation(args.capture_video or args.render_interval > 0)
        if run:
            if args.export_onnx:
                export_onnx(policy, learner.envs, run.folder)
            print(json.dumps(run.finish(learner.iteration * per_iteration, eval_return)))


@torch.no_grad()
def play(policy: Policy, envs: Envs, args: Args, video: Path | None = None) -> Tensor:
    """[returns, lengths] without noise, with frozen statistics. Each round counts the first episode of each env."""
    episodes, rounds = args.eval_episodes or envs.count, []
    with export.video(video, envs.sim.fps) if video else nullcontext() as add_frame:
        for epoch in range(math.ceil(episodes / envs.count)):
            envs.start(epoch)
            results = torch.zeros(2, envs.count, device=envs.device)  # a length of 0 marks an unfinished episode
            while not results[1].all():
                if add_frame and not results[1, 0]:
                    add_frame(envs.sim.render())
                if args.render:
                    envs.sim.render()
                    time.sleep(1 / envs.sim.fps)
                step = envs.step(policy(envs.obs[:, : policy.obs_size]))
                first_end = step["ended"] & (results[1] == 0)
                results = torch.where(first_end, torch.stack([step["returns"], step["lengths"]]), results)
            rounds.append(results)
    return torch.cat(rounds, dim=1)[:, :episodes].cpu().double()


def bounded(policy: Policy, envs: Envs) -> nn.Sequential:
    """What is saved and exported: the raw observation to an action in the task's own units."""
    return nn.Sequential(policy, envs.bounds)


def export_onnx(policy: Policy, envs: Envs, folder: Path) -> None:
    mean, std = policy.normaliser.mean.cpu().numpy(), policy.normaliser.var.sqrt().cpu().numpy()
    examples = np.random.default_rng(0).normal(mean, std, (64, len(mean)))
    export.write_onnx(deepcopy(bounded(policy, envs)).cpu(), examples, folder / "policy.onnx")


def evaluate(args: Args) -> dict[str, float]:
    """Play the policy saved in `args.evaluate`."""
    device, folder = prepare(args), Path(str(args.evaluate))
    envs = Envs(replace(args, num_eval_envs=1) if args.render else args, device, training=False)
    with closing(envs.sim):
        with run_folder.restoring(str(folder), "policy") as saved:
            load_weights(bounded(policy := Policy(envs.obs_size, envs.action_size, args), envs), saved)
        if args.export_onnx:
            export_onnx(policy, envs, folder)
        video = folder / "videos/eval.mp4" if args.capture_video else None
        returns = play(policy.to(device), envs, args, video)[0].numpy()
    return {"eval_return": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), "episodes": len(returns)}


if __name__ == "__main__":
    with short_errors():
        arguments = parse_args()
        if arguments.evaluate:
            print(json.dumps(evaluate(arguments)))
        else:
            train(arguments)
