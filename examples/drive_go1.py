"""Drive Go1 in plain MuJoCo with a policy.onnx from ppo_locomotion.py, and print how fast it went.

    python examples/drive_go1.py --policy runs/RUN/policy.onnx --command 1 0 0

Playground supplies only the model. `drive` is all that a robot's own program needs.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import onnxruntime

from cleanrl_utils import cli, playground
from cleanrl_utils.envs import playground_task
from cleanrl_utils.errors import require, short_errors

TASK = "Go1JoystickFlatTerrain"
ACTION_SCALE = 0.5  # radians
SUBSTEPS = 5  # of 4 ms, so the policy acts at 50 Hz


@dataclass
class Args:
    policy: Path  # from --export-onnx
    command: tuple[float, float, float] = (1.0, 0.0, 0.0)  # forward and left in m/s, and turn in rad/s
    seconds: float = 10.0  # of simulated time; the first is left out of the mean


def drive(model: Any, session: Any, args: Args) -> dict[str, Any]:
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.keyframe("home").id)
    mujoco.mj_forward(model, data)
    home = data.qpos[7:].copy()
    state = np.zeros((1, 13), np.float32)
    velocities = []
    while data.time < args.seconds:
        linear = data.sensor("local_linvel").data
        gyro = data.sensor("gyro").data
        gravity = -data.site("imu").xmat[6:]
        unused = np.zeros(12)  # the policy puts its own last action here
        row = np.concatenate([linear, gyro, gravity, data.qpos[7:] - home, data.qvel[6:], unused, args.command])
        action, state = session.run(None, {"observation": row[None].astype(np.float32), "state": state})
        data.ctrl[:] = home + ACTION_SCALE * action[0]
        mujoco.mj_step(model, data, SUBSTEPS)
        if data.time > 1:
            velocities.append([*linear[:2], gyro[2]])
    return {"velocity": np.mean(velocities, 0).round(3).tolist(), "upright": bool(data.sensor("upvector").data[2] > 0)}


def main(args: Args) -> dict[str, Any]:
    require(args.policy.is_file(), f"there is no {args.policy}; write it with --evaluate RUN --export-onnx")
    require(2 <= args.seconds < np.inf, "--seconds must be at least 2")
    session = onnxruntime.InferenceSession(args.policy)
    require([x.shape[1] for x in session.get_inputs()] == [48, 13], f"{args.policy} is not a policy for Go1")
    playground.jax_device(None)
    return drive(playground.load(TASK, playground_task.default_config(TASK, "jax")).mj_model, session, args)


if __name__ == "__main__":
    with short_errors():
        print(json.dumps(main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])))
