"""A Playground task in which a robot follows a command: its reward term by term, its falls, and steering it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor

from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.errors import require

_KEYS = {  # GLFW's code: what it adds to the command, which is (forward, leftward, anticlockwise)
    265: (0.25, 0, 0),  # up
    264: (-0.25, 0, 0),  # down
    266: (0, 0.25, 0),  # page up
    267: (0, -0.25, 0),  # page down
    263: (0, 0, 0.25),  # left
    262: (0, 0, -0.25),  # right
}
_SPACE = 32


def require_listed(task: str, robots: Collection[str]) -> None:
    """Refuse a task that is not among `robots`, and name the script that takes it."""
    remedy = f"use one of {', '.join(robots)}, or add it there"
    require(task in robots, f"--env-id {task} is not in the script's ROBOTS; {remedy}{task_kinds.whose(task)}")


def deployment(env: Any) -> dict[str, Any]:
    """For policy.onnx: the robot of one of Playground's envs, as `robots.Blueprint.deployment` gives a user's own."""
    from cleanrl_utils.envs.mjcf import deployment, servos

    model = env.mj_model
    joints = model.actuator_trnid[:, 0].tolist()
    home = np.array(env._init_q, float)  # only the task knows which keyframe it takes
    return deployment.describe(model, home, joints, servos.of_file(model, joints)) | {
        "driven_joints": len(joints),
        "action_scale": env.config.action_scale,  # target = home + action_scale x action
        "control_period": env.dt,
    }


class RewardTerms(VectorWrapper):
    """Adds `info["terms"]`: the task's reward terms by name, weighted, but before its time step and its clip at 0.

    What wrappers in `make_env` add to the reward is the term "wrappers". An episode's log gains each term's sum as
    `reward/<name>`, its `tracking_share`, and as `fall_rate` whether it ended in a fall.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.bridge = cast(Any, env.unwrapped)
        config = self.bridge.config
        require(config.action_repeat == 1, "a reward can be taken apart only if the task's action_repeat is 1")
        self.weights = dict(config.reward_config.scales)
        self.dt = config.ctrl_dt
        sim = self.bridge.program.sim
        self.places = {name: sim.metrics.index(f"reward/{name}") for name in self.weights}
        self.is_wrapped = bool(sim.watches)
        self.sums: dict[tuple[str, ...], Tensor] = {}  # [name, env], over each env's episode so far
        self.restored: dict[str, Any] = {}
        self.ended = torch.zeros(0)
        self.metadata["reported"] = "tracking_share", "fall_rate"

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.restored = self.state_dict() if info.get("continued") else {}
        self.sums = {}
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        outcome: Any = self.env.step(actions)
        obs, rewards, terminated, truncated, info = outcome
        self.ended = terminated | truncated
        columns = self.bridge.measured.unbind(1)
        terms = {name: columns[place] for name, place in self.places.items()}
        if self.is_wrapped:
            terms["wrappers"] = rewards / self.dt - torch.stack(list(terms.values())).sum(0).clamp(min=0)
        self.add(info, tuple(f"reward/{name}" for name in terms), torch.stack(list(terms.values())) * self.dt)
        share = terms["tracking_lin_vel"] / (self.weights["tracking_lin_vel"] or 1)
        self.tally(info, {"tracking_share": share, "fall_rate": terminated, "steps": torch.ones_like(share)})
        if final := info.get("final_info"):
            final["tracking_share"] = final["tracking_share"] / final.pop("steps")
        return obs, rewards, terminated, truncated, info | {"terms": terms}

    def tally(self, info: dict[str, Any], values: Mapping[str, Tensor]) -> None:
        """Add the last step's values to their sums, which `info` hands to the log where an episode has ended."""
        self.add(info, tuple(values), torch.stack(list(values.values())))

    def add(self, info: dict[str, Any], names: tuple[str, ...], rows: Tensor) -> None:
        """All names go together, since on a GPU each operation costs the same whatever its size."""
        if names not in self.sums:
            earlier = [torch.as_tensor(self.restored.get(name, 0.0)).expand(self.num_envs) for name in names]
            self.sums[names] = torch.stack(earlier).to(rows.device)
        sums = self.sums[names] = self.sums[names] + rows
        if "final_obs" in info:
            final = info.setdefault("final_info", {})
            final.update(zip(names, sums.unbind(), strict=True))
            final.update({f"_{name}": self.ended for name in names})
            self.sums[names] = sums.masked_fill(self.ended, 0)

    def state_dict(self) -> dict[str, Any]:
        rows = {name: row for names, sums in self.sums.items() for name, row in zip(names, sums, strict=True)}
        return self.restored | rows

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = dict(state)
        self.sums = {}


class Steered(VectorWrapper):
    """The user's command in place of the task's own, from an episode's second observation on. Keys change it."""

    def __init__(self, env: VectorEnv, command: Sequence[float], window: bool) -> None:
        super().__init__(env)
        self.bridge = cast(Any, env.unwrapped)
        self.command = np.array(command, float)
        self.bridge.on_key = self.press
        if window:
            print("Up and down: speed. Left and right: turn. Page up and page down: sideways. Space: stop.")

    def press(self, key: int) -> None:
        if key == _SPACE or key in _KEYS:
            self.command = np.zeros(3) if key == _SPACE else self.command + _KEYS[key]
            print("command: {:g} m/s forward, {:g} m/s left, {:g} rad/s anticlockwise".format(*self.command))

    def step(self, actions: Any) -> Any:
        self.bridge.set_info("command", self.command)
        return self.env.step(actions)
