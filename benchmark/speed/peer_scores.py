"""Train a peer's SAC or TD3 with the flags of our script, into a run folder that rlops can compare with ours.

    python -m benchmark.speed.peer_scores sb3|sbx sac|td3 [the script's flags]

The episodes are logged, and the policy is evaluated, by the same code as the script's. No model is saved.
"""

import dataclasses
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmark.speed.peers import off_policy_model
from cleanrl_utils import machine
from cleanrl_utils.errors import require, short_errors
from cleanrl_utils.training import Run

UNMATCHED = ("num_envs", "num_updates", "autotune", "target_network_frequency", "env_kwargs", "max_episode_steps")


def episode_info(peer_info: dict[str, Any]) -> dict[str, Any]:
    """What Stable-Baselines3's Monitor says of one env, in the form of a Gymnasium vector env's `info`."""
    if "episode" not in peer_info:
        return {}
    return {"_episode": np.ones(1, bool), "episode": {key: np.array([peer_info["episode"][key]]) for key in "rl"}}


def train(library: str, script: ModuleType, args: Any) -> Path:
    model = off_policy_model(library, script.ALGORITHM, args)

    def evaluate() -> None:
        run.log_evaluation(script.score(lambda obs: model.predict(obs, deterministic=True)[0], args, []))

    def after_step(peer_locals: dict[str, Any], peer_globals: dict[str, Any]) -> bool:
        next(iterations)
        run.record(episode_info(peer_locals["infos"][0]))
        if run.due(1000, or_last=True):
            run.log({})
        if args.eval_episodes and run.due(args.eval_interval):
            evaluate()
        return True

    total = args.total_timesteps // args.policy_frequency * args.policy_frequency
    with Run(args, f"{library}_{script.ALGORITHM}", __file__, {}, None, total, device="cpu") as run:
        iterations = run.iterations(0)
        model.learn(total, callback=after_step)
        if args.eval_episodes:
            evaluate()
        run.finish()
    return run.folder


def main(argv: list[str]) -> Path:
    require(argv[:1] in (["sb3"], ["sbx"]) and argv[1:2] in (["sac"], ["td3"]), __doc__)
    library, algorithm, *flags = argv
    require(importlib.util.find_spec("sbx"), "the peers are missing; run `make .venv/.peers`, or `pip install sbx-rl`")
    script = importlib.import_module(f"cleanrl.{algorithm}_continuous_action")
    args = script.parse_args([f"--exp-name={library}_{algorithm}", *flags])
    args.check()
    defaults = script.Args()
    for name in (*UNMATCHED, "resume", "evaluate"):
        same = getattr(args, name, None) == getattr(defaults, name, None)
        require(same, f"a peer cannot follow --{name.replace('_', '-')}")
    machine.choose_gl(video=False, window=False)
    return train(library, script, dataclasses.replace(args, save_model=False, compile=False))


if __name__ == "__main__":
    with short_errors():
        main(sys.argv[1:])
