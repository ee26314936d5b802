"""What is timed beside the scripts: a peer's learner, or the bare simulator, given a script's flags.

    python benchmark/speed/peers.py simulator|LIBRARY[-ALGORITHM] SETTINGS_JSON

LIBRARY is sb3 or sbx. ALGORITHM is ddpg, td3, sac or atari; without one it is PPO.
The last line of output lists (unix time, transitions so far) at the end of each iteration.
"""

import importlib
import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import machine
from cleanrl_utils.envs.envpool import pools

Marks = list[tuple[float, int]]


def make_simulator(args: SimpleNamespace) -> Any:
    """The same simulator that the script would choose."""
    if args.num_envs > 1:
        return pools.make(args.env_id, list(range(args.num_envs)))
    import shimmy  # noqa: F401  (registers dm_control's ids)

    return gym.make(args.env_id, disable_env_checker=True)


def run_simulator(args: SimpleNamespace) -> Marks:
    """Steps alone, with the clipped Gaussian actions of an untrained policy."""
    env, rng, marks = make_simulator(args), np.random.default_rng(0), []
    shape = (args.num_steps, *([args.num_envs] if args.num_envs > 1 else []), *env.action_space.shape)
    env.reset()
    for iteration in range(1, args.total_timesteps // args.batch_size + 1):
        for action in rng.normal(size=shape).clip(env.action_space.low, env.action_space.high):
            _, _, terminated, truncated, _ = env.step(action)
            if args.num_envs == 1 and (terminated or truncated):
                env.reset()
        marks.append((time.time(), iteration * args.batch_size))
    return marks


def pool_as_vec_env(pool: Any) -> Any:
    """An EnvPool behind Stable-Baselines3's interface, so that the peers get the fast simulator too."""
    from stable_baselines3.common.vec_env import VecEnv

    images = len(pool.observation_space.shape or ()) == 3

    def flatten(obs: Any) -> np.ndarray:
        if images:
            return obs
        parts = obs.values() if isinstance(obs, dict) else [obs]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    class PoolVecEnv(VecEnv):
        def reset(self) -> np.ndarray:
            return flatten(pool.reset()[0])

        def step_async(self, actions: np.ndarray) -> None:
            pool.send(actions)

        def step_wait(self) -> Any:
            obs, rewards, terminated, truncated, _ = pool.recv()
            obs, ended = flatten(obs), terminated | truncated
            infos: list[dict[str, Any]] = [{} for _ in obs]
            for i in ended.nonzero()[0]:
                infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": truncated[i]}
            if ended.any():
                obs[ended] = flatten(pool.reset(ended.nonzero()[0].astype(np.int32))[0])
            return obs, rewards, ended, infos

        def unused(self, *args: Any, **kwargs: Any) -> Any:
            return [None] * len(pool)

        close = get_attr = set_attr = env_method = env_is_wrapped = unused

    space = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(pool.observation_space),), np.float64)
    return PoolVecEnv(len(pool), pool.observation_space if images else space, pool.action_space)


def timed_learning(model: Any, steps: int) -> Marks:
    from stable_baselines3.common.callbacks import BaseCallback

    marks: Marks = []

    class Stopwatch(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps:
                marks.append((time.time(), self.model.num_timesteps))

    model.learn(steps, callback=Stopwatch())
    return [*marks, (time.time(), model.num_timesteps)]


def run_peer(library: str, args: SimpleNamespace) -> Marks:
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    sim = make_simulator(args)
    envs = pool_as_vec_env(sim) if args.num_envs > 1 else DummyVecEnv([lambda: gym.wrappers.FlattenObservation(sim)])
    ppo: Any
    tanh: Any
    if library == "sbx":
        import jax
        import sbx

        ppo, tanh = sbx.PPO, jax.nn.tanh
    else:
        import stable_baselines3

        ppo, tanh = stable_baselines3.PPO, torch.nn.Tanh
    if args.num_envs == 1:
        torch.set_num_threads(1)  # as in the published runs: products this small gain nothing from threads
    model = ppo(
        "MlpPolicy",
        VecNormalize(envs, gamma=args.gamma),
        learning_rate=args.learning_rate,
        n_steps=args.num_steps,
        batch_size=args.minibatch_size,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_coef,
        clip_range_vf=args.clip_coef if args.clip_vloss else None,
        ent_coef=args.ent_coef,
        vf_coef=args.vf_coef,
        max_grad_norm=args.max_grad_norm,
        policy_kwargs={"net_arch": [args.hidden_size] * 2, "activation_fn": tanh},
        seed=args.seed,
        device="cpu",
    )
    return timed_learning(model, args.total_timesteps // args.batch_size * args.batch_size)


def run_atari_peer(library: str, args: SimpleNamespace) -> Marks:
    """Its CnnPolicy is the same network, shared by the actor and the critic."""
    import envpool
    from stable_baselines3 import PPO

    threads = min(args.num_envs, machine.cores())
    pool = envpool.make_gymnasium(
        args.env_id, num_envs=args.num_envs, num_threads=threads, episodic_life=True, reward_clip=True
    )
    sizes = {"n_steps": args.num_steps, "batch_size": args.minibatch_size, "n_epochs": args.update_epochs}
    same = {name: getattr(args, name) for name in ("learning_rate", "ent_coef", "vf_coef", "max_grad_norm")}
    model = PPO("CnnPolicy", pool_as_vec_env(pool), clip_range=args.clip_coef, device="cpu", **sizes, **same)
    return timed_learning(model, args.total_timesteps)


def off_policy_model(library: str, algorithm: str, args: SimpleNamespace) -> Any:
    """The library's SAC or TD3. DDPG is its TD3 with one critic and no noise on the target action."""
    from stable_baselines3.common.noise import NormalActionNoise

    package = importlib.import_module("sbx" if library == "sbx" else "stable_baselines3")
    env = gym.wrappers.FlattenObservation(make_simulator(args))
    settings = {name: getattr(args, name) for name in ("buffer_size", "learning_starts", "batch_size", "tau", "gamma")}
    settings["train_freq"] = args.policy_frequency  # as in the scripts; SBX compiles these steps into one call
    settings["gradient_steps"] = args.policy_frequency
    settings["policy_kwargs"] = {"net_arch": [args.hidden_size] * 2, "n_critics": 1 if algorithm == "ddpg" else 2}
    if algorithm == "sac" and library == "sbx":
        return package.SAC("MlpPolicy", env, args.policy_lr, args.q_lr, seed=args.seed, device="cpu", **settings)
    if algorithm == "sac":
        model = package.SAC("MlpPolicy", env, args.q_lr, seed=args.seed, device="cpu", **settings)
        model._update_learning_rate = lambda optimizers: None  # it would give all three optimisers the same rate
        model.actor.optimizer.param_groups[0]["lr"] = args.policy_lr
        return model
    ones = np.ones(env.action_space.shape or ())
    settings["action_noise"] = NormalActionNoise(0 * ones, args.exploration_noise * ones)
    settings["policy_delay"] = args.policy_frequency
    settings["target_policy_noise"] = args.policy_noise if algorithm == "td3" else 0.0
    return package.TD3("MlpPolicy", env, args.learning_rate, seed=args.seed, device="cpu", **settings)


if __name__ == "__main__":
    machine.choose_gl(video=False, window=False)
    name, settings = sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2]))
    library, _, algorithm = name.partition("-")
    if name == "simulator":
        marks = run_simulator(settings)
    elif algorithm in ("ddpg", "td3", "sac"):
        marks = timed_learning(off_policy_model(library, algorithm, settings), settings.total_timesteps)
    else:
        marks = (run_atari_peer if algorithm == "atari" else run_peer)(library, settings)
    print(json.dumps(marks))
