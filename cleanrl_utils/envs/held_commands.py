"""How fast a robot goes when it is told to keep going one way. One that only stands can still track well on average."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import evaluation
from cleanrl_utils.envs.robot_vector import RobotEnvs, State

SHARES = {  # of the highest commands: forward, left and anticlockwise
    "forward_speed": (0.8, 0, 0),
    "backward_speed": (-0.8, 0, 0),
    "left_speed": (0, 0.8, 0),
    "right_speed": (0, -0.8, 0),
    "left_turn_speed": (0, 0, 0.8),
    "right_turn_speed": (0, 0, -0.8),
    "rest_speed": (0, 0, 0),
}
ENVS = 2 * len(SHARES)
_STEPS = 400


def speeds(
    envs: RobotEnvs, policy: nn.Module, highest: Tensor, motion: Callable[[State], dict[str, Tensor]], seed: int
) -> dict[str, np.ndarray]:
    """The mean speed along each command from second 2 to 8, and 0 after a fall. At rest, that of the joints.

    `motion` gives the base's `velocity` and `gyro` in its own frame, and the joints' `speeds`.
    """
    shares = highest.new_tensor(list(SHARES.values())).repeat(ENVS // len(SHARES), 1)
    envs.set_info("command", (shares * highest).tolist())
    obs, _ = envs.reset(seed=seed)
    player = evaluation.Player(policy)
    standing = True
    rows = []
    with evaluation.deployed(seed) as acting:
        for _ in range(min(_STEPS, envs.time_limit)):
            now = motion(envs.now.state)
            actual = torch.cat([now["velocity"][:, :2], now["gyro"][:, 2:]], 1)
            along = standing * (actual * shares.sign()).sum(1)
            rows.append(torch.where(shares.any(1), along, now["speeds"].abs().mean(1)))
            obs, _, terminated, _, _ = envs.step(acting(player, obs))
            standing = standing & ~terminated
    means = torch.stack(rows[len(rows) // 4 :]).mean(0).reshape(-1, len(SHARES))
    return dict(zip(SHARES, means.T.cpu().numpy(), strict=True))
