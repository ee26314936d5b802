"""Each env's time limits, where some restart early."""

import math
from typing import NamedTuple

import numpy as np


class Restarts(NamedTuple):
    """Episodes that are cut short in training. They end as time limits do, and are never scored."""

    short_envs: float = 0.0  # the share of the envs whose episodes are all short
    stagger: bool = False  # whether each env's first episode is cut, so that time limits do not fall together
    short_length: int | None = None  # by default, a tenth of the time limit

    def limits(self, count: int, time_limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Each env's limit for its first episode, and for later ones. The envs with whole episodes come first."""
        ids = np.arange(count)
        whole = count - int(self.short_envs * count)
        usual = np.where(ids < whole, time_limit, min(self.short_length or math.ceil(time_limit / 10), time_limit))
        first = np.ceil(usual * (ids % whole + 1) / whole).astype(int) if self.stagger else usual
        return first, usual
