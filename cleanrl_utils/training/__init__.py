"""`Run`: a script's hold on its run folder while it trains. The loop, and all that happens in it, is the script's."""

from cleanrl_utils.training.checkpoint import WarmStart
from cleanrl_utils.training.run import Run

__all__ = ["Run", "WarmStart"]
