"""Brax's PPO with the settings of ppo_playground_jax.py's flags. It runs in .venv-brax, since it needs an older JAX.

    .venv-brax/bin/python benchmark/speed/brax_peer.py SETTINGS_JSON

The last line of output lists (unix time, transitions so far) at the end of each iteration.
"""

import json
import sys
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
from brax.training.agents.ppo import networks, train
from mujoco_playground import registry, wrapper

SAME_NAME = (
    *("num_envs", "unroll_length", "batch_size", "num_minibatches", "num_updates_per_batch", "normalize_observations"),
    *("reward_scaling", "discounting", "learning_rate", "clipping_epsilon", "entropy_cost", "max_grad_norm", "seed"),
)


def main(args: SimpleNamespace) -> None:
    config, marks = registry.get_default_config(args.env_id), []
    per_iteration = args.batch_size * args.num_minibatches * args.unroll_length

    def mark(step: int, _: object, params: Any) -> None:
        jax.block_until_ready(params)
        if step:
            marks.append((time.time(), int(step)))

    train.train(
        registry.load(args.env_id, config_overrides={"impl": "jax"}),
        num_timesteps=args.total_timesteps,
        episode_length=config.episode_length,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        network_factory=partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=args.policy_hidden_layer_sizes,
            value_hidden_layer_sizes=args.value_hidden_layer_sizes,
        ),
        num_evals=args.total_timesteps // per_iteration + 1,  # this only sets when `mark` is called
        run_evals=False,
        policy_params_fn=mark,
        **{name: getattr(args, name) for name in SAME_NAME},
    )
    print(json.dumps(marks))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
