"""The peers of the scripts for discrete actions, each run as a process by discrete.py.

    python -m benchmark.speed.discrete_peers sb3|sbx ppo|ppo_lstm|dqn SETTINGS_JSON    # with a script's flags
    python -m benchmark.speed.discrete_peers zoo ENV_ID '[SEED, DEADLINE]'             # the RL Zoo's, until solved

The last line of output is (unix time, transitions so far): for each iteration, or at the end with whether it is solved.
"""

import importlib
import json
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

ZOO: dict[str, dict[str, Any]] = {  # RL Zoo 22e3ff2
    "CartPole-v1": {
        "envs": 8,
        "steps": 100_000,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": lambda left: 1e-3 * left,
        "clip_range": lambda left: 0.2 * left,
    },
    "LunarLander-v3": {
        "envs": 16,
        "steps": 1_000_000,
        "n_steps": 1024,
        "batch_size": 64,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
}


class Encoder(BaseFeaturesExtractor):
    """The layer that ppo_lstm.py has before its LSTM."""

    def __init__(self, observation_space: gym.Space, width: int) -> None:
        super().__init__(observation_space, width)
        self.layer = torch.nn.Linear(gym.spaces.flatdim(observation_space), width)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layer(obs).tanh()


def ppo_model(library: str, script: str, args: SimpleNamespace) -> Any:
    from benchmark.speed.peers import make_simulator, pool_as_vec_env

    envs = pool_as_vec_env(make_simulator(args))
    if args.norm_obs or args.norm_reward:
        envs = VecNormalize(envs, norm_obs=args.norm_obs, norm_reward=args.norm_reward, gamma=args.gamma)
    same = ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm", "seed")
    settings = {name: getattr(args, name) for name in same}
    settings |= {"n_steps": args.num_steps, "batch_size": args.minibatch_size, "n_epochs": args.update_epochs}
    settings |= {"clip_range": args.clip_coef, "clip_range_vf": args.clip_coef, "device": "cpu"}
    if script == "ppo_lstm":
        network = {"lstm_hidden_size": args.lstm_hidden_size, "shared_lstm": True, "enable_critic_lstm": False}
        network |= {"features_extractor_class": Encoder, "features_extractor_kwargs": {"width": args.hidden_size}}
        recurrent = importlib.import_module("sb3_contrib").RecurrentPPO
        return recurrent("MlpLstmPolicy", envs, policy_kwargs={**network, "net_arch": []}, **settings)
    ppo = importlib.import_module("sbx").PPO if library == "sbx" else PPO
    return ppo("MlpPolicy", envs, policy_kwargs={"net_arch": [args.hidden_size] * 2}, **settings)


def dqn_model(library: str, args: SimpleNamespace) -> Any:
    same = ("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "exploration_fraction")
    return importlib.import_module("sbx" if library == "sbx" else "stable_baselines3").DQN(
        "MlpPolicy",
        gym.make(args.env_id, disable_env_checker=True),
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_final_eps=args.end_e,
        policy_kwargs={"net_arch": args.hidden_sizes},
        seed=args.seed,
        device="cpu",
        **{name: getattr(args, name) for name in same},
    )


def solve(env_id: str, seed: int, deadline: float) -> tuple[float, int, bool]:
    """Train until the mean of the last 100 training episodes reaches Gymnasium's threshold, or time is up."""
    settings = dict(ZOO[env_id])
    envs = make_vec_env(env_id, settings.pop("envs"), seed)
    steps = settings.pop("steps")
    goal: Any = gym.spec(env_id).reward_threshold
    model: Any = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def solved() -> bool:
        episodes = model.ep_info_buffer
        return len(episodes) == 100 and statistics.fmean(x["r"] for x in episodes) >= goal

    def go_on(peer_locals: dict[str, Any], peer_globals: dict[str, Any]) -> bool:
        return time.time() < deadline and not (peer_locals["dones"].any() and solved())

    model.learn(steps, callback=go_on)
    return time.time(), model.num_timesteps, solved()


def main(library: str, name: str, settings: str) -> Any:
    torch.set_num_threads(1)  # products this small gain nothing from threads
    if library == "zoo":
        return solve(name, *json.loads(settings))
    from benchmark.speed.peers import timed_learning

    args = SimpleNamespace(**json.loads(settings))
    model = dqn_model(library, args) if name == "dqn" else ppo_model(library, name, args)
    return timed_learning(model, args.total_timesteps)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
