"""Released names of the three FastTD3 scripts."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import export, screen
from cleanrl_utils.compat import _adam, _fasttd3_learner, _playground_envs, _tensor_envs
from cleanrl_utils.compat._binding import bind
from cleanrl_utils.compat._playground_task import FastTd3Variant
from cleanrl_utils.envs import humanoid_bench, isaac
from cleanrl_utils.envs._envpool import EnvPoolSim
from cleanrl_utils.envs._host import Step
from cleanrl_utils.envs._share import GymnasiumSim
from cleanrl_utils.envs.metaworld import ENV_BYTES, FPS, MetaWorld
from cleanrl_utils.shared_training import take_weights


def warm_start(script: Any, agent: Any, folder: str, args: Any) -> None:
    take_weights(agent, "agent", script.ALGORITHM, replace(args, checkpoint_path=folder), script.NETWORK_FLAGS)


def play(policy: Any, envs: Any, args: Any, video: Path | None = None) -> Tensor:
    def draw() -> None:
        envs.sim.render()
        time.sleep(1 / envs.sim.fps)

    if not video:
        return _playground_envs.play_rounds(policy, envs, args, draw if args.render else None)
    with export.video(video, envs.sim.fps) as add_frame:
        return _playground_envs.play_rounds(policy, envs, args, lambda: add_frame(envs.sim.render()))


def bounded(policy: Any, envs: Any) -> nn.Sequential:
    """What is saved and exported: the raw observation to an action in the task's own units."""
    return nn.Sequential(policy, envs.bounds)


def export_onnx(script: Any, policy: Any, envs: Any, folder: Path) -> None:
    script.write_onnx(bounded(policy, envs), folder)


@torch.no_grad()
def play_tasks(policy: Any, envs: Any, args: Any, video: Path | None = None) -> Tensor:
    """[returns, steps to the first success, successes] without noise, with frozen statistics."""
    episodes, rounds, stride = args.eval_episodes or envs.count, [], 3
    view: Any = nullcontext()
    if video or args.render:
        view = export.video(video, FPS / stride) if video else screen.frames_window(FPS / stride)
    with view as show:
        envs.start(rendering=bool(show))
        for number in range(math.ceil(episodes / envs.count)):
            if number:
                envs.restart()
            returns, lengths, succeeded = results = torch.zeros(3, envs.count, device=envs.device)
            playing = torch.ones(envs.count, dtype=torch.bool, device=envs.device)
            for t in range(envs.time_limit):
                if show and (args.render or not number) and t % stride == 0:
                    show(envs.sim.render())
                step = envs.step(policy(envs.obs))
                returns += playing * step["rewards"]
                lengths += playing * (1 - succeeded)
                succeeded.masked_fill_(playing & step["success"], 1)
                playing &= ~step["ended"]
            rounds.append(results)
    return torch.cat(rounds, dim=1)[:, :episodes].cpu().double()


def success_rates(successes: Tensor, envs: Any) -> dict[str, float]:
    """The mean over the tasks that were played, and then each task's own."""
    played = torch.arange(len(successes)) % envs.count % len(envs.tasks)
    rates = {f"success_rate/{envs.tasks[i]}": successes[played == i].mean().item() for i in played.unique().tolist()}
    return {"success_rate": float(np.mean(list(rates.values())))} | rates


def adapters(script: Any) -> dict[str, Any]:
    learner, envs = _fasttd3_learner, _tensor_envs
    names = bind(
        script,
        *(learner.critic_step, learner.actor_step, learner.Learner, learner.learn, warm_start),
        *(_adam.AdamW, _adam.load_weights, envs.end_episodes, _playground_envs.prepare),
        Replay=learner.replay_class(script),
        CRITIC_METRICS=learner.CRITIC_METRICS,
        ACTOR_METRICS=learner.ACTOR_METRICS,
    )
    if hasattr(script.Args, "task"):
        own = {"Envs": _playground_envs.FastTd3Envs, "Variant": FastTd3Variant}
        return names | _playground_envs.shared(script) | bind(script, **own)
    if hasattr(script.Args, "task_embedding_dim"):
        more = {"Envs": envs.MetaWorldEnvs, "Learner": learner.MultitaskLearner, "play": play_tasks}
        return names | bind(script, MetaWorld, success_rates, **more, FPS=FPS, ENV_BYTES=ENV_BYTES)
    return names | bind(
        script,
        *(
            humanoid_bench.HumanoidBench,
            GymnasiumSim,
            EnvPoolSim,
            envs.WorkerSim,
            envs.HostSim,
            isaac.IsaacSim,
            envs.Envs,
        ),
        *(envs.make_task, envs.make_share, envs.play_again, play, bounded, export_onnx),
        Step=Step,
        HUMANOID_BENCH_INSTALL=humanoid_bench.INSTALL,
        ISAAC_INSTALL=isaac.INSTALL,
    )
