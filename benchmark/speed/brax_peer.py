"""Brax's PPO on Playground's stock task, with the settings of ppo_playground_jax.py's flags.

    python -m benchmark.speed.brax_peer --env-id WalkerRun --preset fast --env-backend jax

Like our scripts, it leaves a log in --runs-dir with a point of `charts/SPS` for each iteration. Only its time is real.
"""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from cleanrl import ppo_playground_jax
from cleanrl_utils import jax_setup, playground

SAME_NAME = (
    *("num_envs", "unroll_length", "batch_size", "num_minibatches", "num_updates_per_batch", "normalize_observations"),
    *("reward_scaling", "discounting", "learning_rate", "clipping_epsilon", "entropy_cost", "max_grad_norm", "seed"),
)


def stock_task(name: str, impl: str) -> Any:
    config = playground.default_config(name)
    config.impl = impl
    task = playground.load(name, config)
    if impl == "warp":
        # MJX 4.2 hands these bit masks to JAX, which refuses an int of over 31 bits. Warp turns a float back.
        masks = {key: x for key, x in vars(task.mjx_model._impl).items() if re.fullmatch(r"sensor_\w+_types", key)}
        changes = {f"_impl.{key}": float(mask) for key, mask in masks.items()}
        task._mjx_model = task.mjx_model.tree_replace(changes | {"opt._impl.warn_overflow": 0})
    return task


def _device_put_replicated(tree: Any, devices: list[Any]) -> Any:
    """JAX has dropped this, and Brax 0.14.2 calls it."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(jax.numpy.stack([x] * len(devices)), sharding), tree)


def run(args: Any, mark: Callable[[int], None], iterations_between_marks: int = 1) -> None:
    """Train, and call `mark` with the transitions so far. It is on MJX, unless --env-backend is warp."""
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import wrapper

    task = stock_task(args.task, "warp" if args.env_backend == "warp" else "jax")

    def report(step: int, _: object, params: Any) -> None:
        jax.block_until_ready(params)
        if step:
            mark(int(step))

    with (
        mock.patch.dict(vars(jax), device_put_replicated=_device_put_replicated),
        jax.default_matmul_precision("high"),  # TF32 on a GPU, as our networks have
    ):
        train.train(
            task,
            num_timesteps=args.total_timesteps,
            episode_length=task._config.episode_length,
            wrap_env_fn=wrapper.wrap_for_brax_training,
            network_factory=partial(
                networks.make_ppo_networks,
                policy_hidden_layer_sizes=args.policy_hidden_layer_sizes,
                value_hidden_layer_sizes=args.value_hidden_layer_sizes,
                value_obs_key="privileged_state" if args.privileged_critic else "state",
            ),
            num_evals=args.total_timesteps // (iterations_between_marks * args.per_iteration)
            + 1,  # sets only the marks
            run_evals=False,
            policy_params_fn=report,
            **{name: getattr(args, name) for name in SAME_NAME},
        )


if __name__ == "__main__":
    flags = ppo_playground_jax.parse_args()
    jax_setup.set_up(flags)
    log = EventFileWriter(str(Path(flags.runs_dir, "brax")))

    def log_mark(step: int) -> None:
        log.add_event(
            Event(wall_time=time.time(), step=step, summary={"value": [{"tag": "charts/SPS", "simple_value": 0}]})
        )
        log.flush()

    run(flags, log_mark)
