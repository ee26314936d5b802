"""Refusing a wrapper that learns from observations. Evaluation, `policy.load` and ONNX would lack what it learnt."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.utils.env_checker import data_equivalence

from cleanrl_utils import evaluation
from cleanrl_utils.envs import gym_task
from cleanrl_utils.storage import capturing, walking


def refuse_any(env: gym.Env, play: Callable[[], object]) -> None:
    """Refuse a wrapper that is given the same steps twice, and makes other observations of them. It spoils `env`.

    `play` takes a few steps from a fixed seed. Random numbers are the same both times, so noise does not count.
    """
    layers = list(capturing.layers(env))[::-1]
    wrappers = gym_task.added_wrappers(env)
    own = [vars(wrapper) for wrapper in wrappers]
    reached = [place.value for place in walking.walk(own, ignored=layers)]
    generators = [capturing.Generators(), *filter(capturing.is_generator, reached)]
    start = capturing.capture(generators)
    seen = [_recorded(layer) for layer in layers]
    for _ in range(2):
        play()
        capturing.restore(generators, start)
    for layer, observations in zip(layers, seen, strict=True):
        half = len(observations) // 2
        if not data_equivalence(observations[:half], observations[half:], exact=True):
            if layer in wrappers:
                raise evaluation.learning_refusal(layer)
            return  # the task itself does not repeat


def _recorded(layer: Any) -> list[Any]:
    """A list that gets each observation that the layer gives from now on."""
    observations = []

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any, **keywords: Any) -> Any:
            result = method(*inputs, **keywords)
            observations.append(copy.deepcopy(result[0]))
            return result

        return call

    layer.reset = recording(layer.reset)
    layer.step = recording(layer.step)
    return observations
