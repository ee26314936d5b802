"""Released names of ddpg_continuous_action.py and ddpg_jax.py. Neither loads the other's framework."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.compat import _gym_envs
from cleanrl_utils.compat._binding import bind

METRICS = ("losses/qf1_loss", "losses/qf1_values", "losses/actor_loss")
DIVERGED = "the loss is no longer finite; the last good checkpoint is kept. Try a lower --learning-rate"


def replay_class(script: Any) -> type:
    class Replay(script.ReplayBuffer):
        def __init__(self, envs: Any, args: Any) -> None:
            super().__init__(envs.obs_size, len(envs.low), args)

        def restore(self, state: dict[str, Any]) -> None:
            self.load_state_dict(state)

    return Replay


def collect(script: Any, envs: Any, replay: Any, act: Any, rng: np.random.Generator, args: Any) -> None:
    obs = envs.obs.astype(np.float32)
    actions = script.explore(obs, act, envs.low, envs.high, rng, args)
    rewards, terminated, ended = envs.step(actions)
    replay.add(obs=obs, actions=actions, rewards=rewards, terminated=terminated, next_obs=envs.obs)
    if len(ids := ended.nonzero()[0]):
        envs.reset(ids)


def play(script: Any, act: Any, args: Any, videos: list[Path]) -> list[float]:
    return list(script.score(act, args, videos).returns.tolist()) if args.eval_episodes else []


def adapters(script: Any) -> dict[str, Any]:
    framework = importlib.import_module(
        f"{__name__}_{'torch' if hasattr(script.Args, 'torch_deterministic') else 'jax'}"
    )
    own = bind(script, collect, play, Replay=replay_class(script), METRICS=METRICS, DIVERGED=DIVERGED)
    return _gym_envs.shared(script) | own | dict(framework.adapters(script))
