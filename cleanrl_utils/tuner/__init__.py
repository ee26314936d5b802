"""Tuning a script's flags with Optuna: `python -m cleanrl_utils.tuner`, or the `Tuner` class."""

from cleanrl_utils.errors import importing

with importing("tune"):
    from cleanrl_utils.tuner.search import Tuner

__all__ = ["Tuner"]
