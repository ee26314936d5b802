"""ppo_pixels.py or its peer, each run as a process by images.py.

    python -m benchmark.speed.image_contenders ours|sb3 SECONDS [the script's flags]

A peer stops after SECONDS of CPU time, or with 0 at --total-timesteps. The last line of output has the returns of the
evaluation, and (CPU seconds, transitions so far) for each iteration.
"""

import json
import os
import sys
from contextlib import closing
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from cleanrl import ppo_pixels as script
from cleanrl_utils import evaluation
from cleanrl_utils.envs import gym_vector
from cleanrl_utils.training import Run

Marks = list[tuple[float, int]]


def cpu_seconds() -> float:
    """Of this process since its launch, and of the compilers that it has run."""
    return sum(os.times()[:4])


def ours(args: script.Args) -> tuple[Marks, list[float]]:
    marks: Marks = []
    returns: list[float] = []
    log, log_evaluation = Run.log, Run.log_evaluation

    def timed(run: Run, metrics: dict[str, Any]) -> None:
        log(run, metrics)
        marks.append((cpu_seconds(), run.step))

    def scored(run: Run, scores: evaluation.Scores) -> None:
        log_evaluation(run, scores)
        returns[:] = scores.returns.tolist()

    with mock.patch.multiple(Run, log=timed, log_evaluation=scored):
        script.train(args)
    return marks, returns


def as_dict(args: script.Args) -> gym.Env:
    """MultiInputPolicy takes only a Dict."""
    env = script.make_env(args.env_id, None, args, True)
    if isinstance(env.observation_space, gym.spaces.Dict):
        return env
    return gym.wrappers.TransformObservation(env, lambda x: {"image": x}, gym.spaces.Dict(image=env.observation_space))


def same_network(args: script.Args) -> dict[str, Any]:
    """The script's layers, up to its actor and critic."""
    from stable_baselines3.common.preprocessing import is_image_space
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, spaces: Any) -> None:
            super().__init__(spaces, width := args.hidden_size)
            self.turned = {name for name, x in spaces.items() if is_image_space(x)}  # it has put their channels first
            shapes = {name: np.roll(x.shape, -1 * (name in self.turned)).tolist() for name, x in spaces.items()}
            self.encoders = nn.ModuleDict({name: script.encoder(shape, args) for name, shape in shapes.items()})
            self.trunk = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())

        def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
            parts = {name: x if name in self.turned else x.movedim(-1, 1) for name, x in obs.items()}
            return self.trunk(sum(layers(parts[name]) for name, layers in self.encoders.items()))

    return {"features_extractor_class": Extractor, "net_arch": []}


def peer(args: script.Args, seconds: float) -> tuple[Marks, list[float]]:
    """With the script's network, batches and settings."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    marks: Marks = []

    class Stopwatch(BaseCallback):
        def _on_step(self) -> bool:
            return not (seconds and marks and marks[-1][0] > seconds)

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps:
                marks.append((cpu_seconds(), self.model.num_timesteps))

    def learning_rate(steps_left: float) -> float:
        return args.learning_rate * (max(0, 1 - cpu_seconds() / seconds) if seconds else steps_left)

    envs: Any = DummyVecEnv([partial(as_dict, args)] * args.num_envs)
    settings = {name: getattr(args, name) for name in ("gamma", "gae_lambda", "ent_coef", "max_grad_norm")}
    settings |= {"n_steps": args.num_steps, "batch_size": args.minibatch_size, "n_epochs": args.update_epochs}
    settings |= {"learning_rate": learning_rate, "clip_range": args.clip_coef, "policy_kwargs": same_network(args)}
    settings["vf_coef"] = args.vf_coef / 2  # its value loss lacks the half
    envs = VecNormalize(envs, norm_obs=False, gamma=args.gamma)
    model = PPO("MultiInputPolicy", envs, seed=args.seed, device="cpu", **settings)
    model.learn(10**12 if seconds else args.total_timesteps, callback=Stopwatch())
    if not args.eval_episodes:
        return marks, []
    with closing(gym_vector.evaluation_envs(script.make_env, args, False, takes=script.TAKES)) as games:
        shape = games.metadata["raw_observation_space"].shape

        def act(obs: np.ndarray) -> np.ndarray:
            return model.predict({"image": obs.reshape(-1, *shape)}, deterministic=True)[0]

        return marks, evaluation.play(games, act, args).returns.tolist()


def main(contender: str, seconds: str, *flags: str) -> dict[str, Any]:
    args = script.parse_args(list(flags))
    marks, returns = ours(args) if contender == "ours" else peer(args, float(seconds))
    return {"marks": marks, "returns": returns}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
