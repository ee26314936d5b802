"""Refusing a wrapper that learns from observations. Evaluation, `policy.load` and ONNX would lack what it learnt."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.utils.env_checker import data_equivalence

from cleanrl_utils import _places, _state
from cleanrl_utils.envs import gym_task
from cleanrl_utils.errors import UserError

_GYMNASIUMS = gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation


def _refusal(wrapper: Any) -> UserError:
    return UserError(
        f"the wrapper {type(wrapper).__name__} changes observations by what it saw in earlier episodes, which a saved "
        "policy would lack. Remove it, and keep the statistics in the policy, as rpo_continuous_action.py does"
    )


def refuse_gymnasiums(env: Any) -> None:
    """In one env or a vector env. Statistics that have been frozen are constants, and are allowed."""
    for layer in _state.layers(env):
        if isinstance(layer, _GYMNASIUMS) and layer.update_running_mean:
            raise _refusal(layer)


def refuse_any(env: gym.Env, play: Callable[[], object]) -> None:
    """Refuse a wrapper that is given the same steps twice, and makes other observations of them. It spoils `env`.

    `play` takes a few steps from a fixed seed. Random numbers are the same both times, so noise does not count.
    """
    layers = list(_state.layers(env))[::-1]
    wrappers = gym_task._added_wrappers(env)
    own = [vars(wrapper) for wrapper in wrappers]
    reached = [place.value for place in _places.walk(own, ignored=layers)]
    generators = [_state.Generators(), *filter(_state.is_generator, reached)]
    start = _state.capture(generators)
    seen = [_recorded(layer) for layer in layers]
    for _ in range(2):
        play()
        _state.restore(generators, start)
    for layer, observations in zip(layers, seen, strict=True):
        half = len(observations) // 2
        if not data_equivalence(observations[:half], observations[half:], exact=True):
            if layer in wrappers:
                raise _refusal(layer)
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
