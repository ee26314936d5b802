"""Drive a robot in plain MuJoCo from its policy.onnx alone, and print how fast it went.

python examples/drive_robot.py runs/RUN/policy.onnx scene.xml --command 0.8 0 0
"""

import argparse
import json

import mujoco
import numpy as np
import onnxruntime


def drive(policy: str, scene: str, command: list[float], seconds: float = 10) -> dict:
    session = onnxruntime.InferenceSession(policy)
    robot = json.loads(session.get_modelmeta().custom_metadata_map["robot"])
    spec = mujoco.MjSpec.from_file(scene)
    if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    servos = [next(x for x in spec.actuators if x.target == name) for name in robot["joint_names"]]
    for servo, kp, kd, limit in zip(servos, robot["kp"], robot["kd"], robot["torque_limits"], strict=True):
        damping = spec.joint(servo.target).damping
        damping[0] = min(damping[0], kd)
        servo.set_to_position(kp, kd - damping[0])  # as on a real robot's drivers
        servo.gear[0], servo.ctrllimited = 1, False
        servo.forcelimited, servo.forcerange = bool(limit), [-(limit or 0), limit or 0]
    data = mujoco.MjData(model := spec.compile())
    for name, angle in [*zip(robot["joint_names"], robot["home"], strict=True), *robot["passive_home"].items()]:
        data.joint(name).qpos = angle
    base = data.joint(list(model.jnt_type).index(mujoco.mjtJoint.mjJNT_FREE))
    base.qpos = robot["base_home"]
    data.ctrl[controls := [servo.id for servo in servos]] = robot["home"]
    joints = [data.joint(name) for name in robot["joint_names"][: robot["driven_joints"]]]
    home, scale = np.array(robot["home"][: len(joints)]), robot["action_scale"]
    state, velocities, fell = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32), [], False
    for step in range(round(seconds / robot["control_period"])):
        mujoco.mju_quat2Mat(frame := np.zeros(9), base.qpos[3:])
        senses = {"gyro": base.qvel[3:], "gravity": -frame[6:], "command": command}
        senses |= {"angles": np.ravel([x.qpos for x in joints]) - home, "speeds": np.ravel([x.qvel for x in joints])}
        senses |= {"velocity": base.qvel[:3] @ frame.reshape(3, 3), "action": 0 * home}  # only for ppo_locomotion.py
        row = np.concatenate([senses[part["name"]] for part in robot["observation"]], dtype=np.float32)
        (action,), state = session.run(None, {"observation": row[None], "state": state})
        data.ctrl[controls[: len(joints)]] = home + scale * action if scale else action
        velocities.append([*senses["velocity"][:2], base.qvel[5]])
        fell |= bool(frame[8] < 0.5 or base.qpos[2] < robot["base_home"][2] / 2)
        while data.time + model.opt.timestep / 2 < (step + 1) * robot["control_period"]:
            mujoco.mj_step(model, data)
    mean = np.mean(velocities[len(velocities) // 5 :], 0).round(3).tolist()
    tracking = np.exp(-np.square(np.subtract(velocities, command)[:, :2]).sum(1) / 0.25).mean()
    return {"velocity": mean, "tracking": round(float(tracking), 3), "fell": fell}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="from --export-onnx of ppo_own_robot.py, or of ppo_locomotion.py on Go1")
    parser.add_argument("scene", help="the robot's own MJCF, or the run's robot.mjz")
    parser.add_argument("--command", type=float, nargs=3, default=[0.5, 0, 0], help="forward, left (m/s), turn (rad/s)")
    parser.add_argument("--seconds", type=float, default=10, help="the first fifth is left out of the mean")
    print(json.dumps(drive(**vars(parser.parse_args()))))
