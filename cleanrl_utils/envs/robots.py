"""A legged robot from its MJCF file: `Blueprint` is what was read from it, and `Robot` is what a task computes with."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import machine
from cleanrl_utils.errors import require
from cleanrl_utils.flags import Settings
from cleanrl_utils.storage import run_folder

KEPT = run_folder.ROBOT
PERIOD = 0.02  # seconds between the policy's steps
_SLOWEST_GAIT = 1.7  # Hz; with longer steps, a tall robot sways and is slow to obey
_TILE = 24  # cells on each side of the uneven ground, which then repeats


@dataclass
class Corrections:
    """What the user knows better than the file. A name may be part of several joints' or feet's names, or "all"."""

    keyframe: str | None = None
    home: Mapping[str, Any] = field(default_factory=dict)
    feet: str = ""
    drive: str = ""
    kp: Mapping[str, Any] = field(default_factory=dict)
    kd: Mapping[str, Any] = field(default_factory=dict)
    action_scale: Mapping[str, Any] = field(default_factory=dict)
    pose_weights: Mapping[str, Any] = field(default_factory=dict)
    phases: Mapping[str, Any] = field(default_factory=dict)
    mirror: bool = True
    top_speed: float | None = None
    gait_frequency: float | None = None
    step_height: float | None = None


class Variation(NamedTuple):
    """How each env's robot differs from the file's. None leaves a thing as it is."""

    friction: Tensor | None = None  # [env], of every contact
    masses: Tensor | None = None  # [env, body], factors on masses and inertias
    payload: Tensor | None = None  # [env], added to the base, as a share of the robot's mass
    centre: Tensor | None = None  # [env, 3], metres added to the base's centre of mass
    kp: Tensor | None = None  # [env, servo], factors
    kd: Tensor | None = None


class Feet(NamedTuple):
    """[env, foot, 3], in the world's frame."""

    position: Tensor
    up: Tensor  # the direction that points straight up at home
    velocity: Tensor


def into_frame(quaternion: Tensor, vector: Tensor) -> Tensor:
    """A vector of the world, as the body with this orientation sees it."""
    w, axis = quaternion[..., :1], quaternion[..., 1:]
    twice = 2 * torch.linalg.cross(vector, axis)
    return vector + w * twice + torch.linalg.cross(twice, axis)


@dataclass
class Robot:
    """One scene's robot, on a device. "Joints" are the driven ones, in the file's order."""

    height: float  # of the base at home
    top_speed: float
    gait_frequency: float
    step_height: float
    bodies: int
    base_qpos: int  # where the base's position and orientation begin in MuJoCo's qpos...
    base_qvel: int  # ...and its velocity and spin in qvel
    cell: float  # metres between the points of `tile`
    tile: Tensor | None  # [y, x], the heights of uneven ground
    qpos: Tensor  # all of it, at home
    qvel: Tensor  # zeros
    upright: Tensor  # [3], the direction of gravity at home, in the base's frame
    ctrl: Tensor  # each servo's target at home, with those of the joints first
    in_qpos: Tensor  # [joint], places
    in_qvel: Tensor
    home: Tensor  # [joint]
    scale: Tensor  # [joint], the size of an ordinary move of its target
    low: Tensor  # [joint], of its target
    high: Tensor
    limits: Tensor  # [2, joint], of its angle
    pose_weights: Tensor  # [joint]
    feet: Tensor  # [foot, 3], at home
    phases: Tensor  # [foot], where in the clock's cycle it is planted
    lifting: Tensor  # [foot, joint], the change of angles that raises it by the step height
    turning: Tensor  # [foot, joint], the change for each radian that it turns about the base
    has_ankle: Tensor  # [foot], 1 if its leg has the joints to keep it level
    mirror: Tensor | None  # [joint, joint], swaps left and right

    def base(self, qpos: Tensor, qvel: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Its position, quaternion and velocity in the world's frame, and its spin in its own."""
        pose, twist = qpos[:, self.base_qpos :], qvel[:, self.base_qvel :]
        return pose[:, :3], pose[:, 3:7], twist[:, :3], twist[:, 3:6]

    def readings(self, sensordata: Tensor) -> tuple[Feet, Tensor]:
        """The feet, and the joints' torques."""
        feet, torques = sensordata.split([9 * len(self.feet), len(self.home)], 1)
        return Feet(*feet.unflatten(1, (3, -1, 3)).unbind(1)), torques

    def above_ground(self, points: Tensor) -> Tensor:
        """The heights of points [..., 3]."""
        if self.tile is None:
            return points[..., 2]
        cells = (points[..., :2] / self.cell).nan_to_num(0, 0, 0)
        x, y = cells.floor().long().unbind(-1)
        across, along = (cells - cells.floor()).unbind(-1)
        corners = [self.tile[(y + j) % _TILE, (x + i) % _TILE] for j in (0, 1) for i in (0, 1)]
        below = corners[0] + across * (corners[1] - corners[0]) + along * (corners[3] - corners[1])
        above = corners[0] + along * (corners[2] - corners[0]) + across * (corners[3] - corners[2])
        return points[..., 2] - torch.where(across > along, below, above)  # MuJoCo makes two triangles of a cell

    def on_the_map(self, qpos: Tensor) -> Tensor:
        """The same place on uneven ground, but in its middle copy, so that no robot walks off the edge."""
        if self.tile is None:
            return qpos
        before, xy, after = qpos.tensor_split([self.base_qpos, self.base_qpos + 2], 1)
        side = _TILE * self.cell
        return torch.cat([before, xy - side * (xy / side).round(), after], 1)


class Scene(NamedTuple):
    model: Any  # an MjModel
    substeps: int  # in a PERIOD
    robot: Robot


def source(args: object) -> Path:
    """The run's own copy under --resume and --evaluate, unless another robot is named. It imports MuJoCo."""
    settings = Settings.of(args)
    machine.choose_gl(settings.films, settings.render)

    from cleanrl_utils.envs.mjcf import files

    folder = settings.resume or settings.evaluate
    if folder and run_folder.read_config(Path(folder), "run")["args"]["env_id"] == settings.env_id:
        return kept(folder)
    return files.require_found(settings.env_id)


def kept(folder: str) -> Path:
    require(Path(folder, KEPT).is_file(), f"{folder} has lost its {KEPT}; restore it")
    return Path(folder, KEPT)


class Blueprint:
    """All that is inferred from the file at `path`."""

    def __init__(self, path: Path, given: Corrections) -> None:
        machine.choose_gl(video=False, window=False)  # unless that has been chosen

        from cleanrl_utils.envs.mjcf import files, servos
        from cleanrl_utils.envs.mjcf.anatomy import Anatomy, corrected, matching

        self.path = path
        self.packed = files.packed(path)  # for a run folder. Packing rounds numbers, so a new run uses this form too
        self.spec = files.read(path, self.packed)
        model = self.spec.compile()
        self.anatomy = body = Anatomy(model, given.keyframe, given.home, _words(given.feet))
        self.servos = servos.read(body, given.kp, given.kd)
        actuated = body.names(body.actuated)
        more = [body.actuated[i] for word in _words(given.drive) for i in matching(actuated, word, "--drive")]
        self.driven = sorted({*body.legs, *more})
        self.joints = body.names(self.driven)
        self.feet = [model.body(foot.body).name for foot in body.feet]
        self.places = [body.actuated.index(joint) for joint in self.driven]  # in `servos`
        self.home = body.data.qpos[model.jnt_qposadr[self.driven]]
        self.limits = np.where(model.jnt_limited[self.driven], model.jnt_range[self.driven].T, [[-1e3], [1e3]])

        # A soft servo needs a far target for the same torque.
        scale = (0.3 + 0.25 * servos.load(body) / self.servos.kp[self.places]).clip(max=0.6)
        scale = np.minimum(scale, np.ptp(self.limits, axis=0) / 2)
        self.scale = corrected(scale, self.joints, given.action_scale, "--action-scale")
        require((self.scale > 0).all(), "--action-scale must be above 0")
        self.low = np.maximum(self.home - 3 * self.scale, self.servos.low[self.places])
        self.high = np.minimum(self.home + 3 * self.scale, self.servos.high[self.places])
        for name, home, low, high in zip(self.joints, self.home, *self.limits, strict=True):
            require(low - 0.01 <= home <= high + 0.01, f"{name} is outside its range at home; correct it with --home")
        self.pose_weights = corrected(body.pose_weights(self.driven), self.joints, given.pose_weights, "--pose-weights")
        self.phases = corrected(body.phases(), self.feet, given.phases, "--phases") % 1
        self.mirror, self.unmirrored = self._mirror(given.mirror)
        self.top_speed = given.top_speed or min(1, (2 if len(self.feet) == 2 else 3.5) * body.height)
        natural = 0.42 * math.sqrt(9.81 / body.height)
        self.gait_frequency = given.gait_frequency or max(natural, _SLOWEST_GAIT)
        self.step_height = given.step_height or min(0.09 * math.sqrt(body.height), 0.25 * body.height)

    def _mirror(self, wanted: bool) -> tuple[np.ndarray | None, str]:
        """The joints' matrix, or why there is none. A mirrored robot is half a cycle on."""
        found = self.anatomy.mirror(self.driven)
        if not wanted:
            return None, "--no-mirror was given"
        if found is None:
            return None, "at home, the robot is not symmetric about its base's x-z plane"
        if not np.allclose((found.feet @ self.phases - self.phases) % 1, 0.5):
            return None, "left and right feet are not half a cycle apart"
        return found.joints, ""

    def summary(self) -> str:
        """What is printed at the start. Each heading is the flag that corrects it."""
        body, servos = self.anatomy, self.servos
        keyframe = "none" if body.keyframe is None else body.model.key(body.keyframe).name or body.keyframe
        mass = body.model.body_subtreemass[body.base]
        lines = [
            f"{self.path}: {mass:.1f} kg, with its base {body.height:.3f} m high, keyframe {keyframe}",
            "feet, with their phases: " + ", ".join(map("{}={:g}".format, self.feet, self.phases)),
            f"top-speed {self.top_speed:.2f} m/s, gait-frequency {self.gait_frequency:.2f} Hz, "
            f"step-height {self.step_height:.3f} m",
        ]
        width = max(map(len, self.joints))
        lines.append(f"{'drive':{width}}    home       kp      kd  torque  action-scale  pose-weights  mirror")
        for i, (name, at) in enumerate(zip(self.joints, self.places, strict=True)):
            partner = ""
            if self.mirror is not None:
                other = abs(self.mirror[i]).argmax()
                partner = "-+"[int(self.mirror[i, other] > 0)] + self.joints[other]
            gains = f"{servos.kp[at]:8.1f}{' *'[int(servos.inferred[at])]}{servos.kd[at]:7.2f} {servos.limit[at]:7.1f}"
            scales = f"{self.scale[i]:13.2f} {self.pose_weights[i]:13g}"
            lines.append(f"{name:{width}} {self.home[i]:7.3f} {gains} {scales}  {partner}")
        if servos.inferred[self.places].any():
            lines.append("* not the file's gains: it has a torque motor there, or a servo too weak to stand on")
        if self.unmirrored:
            lines.append(f"There is no mirror, since {self.unmirrored}.")
        if held := [name for name in body.names(body.actuated) if name not in self.joints]:
            lines.append(f"held at home: {', '.join(held)}")
        return "\n".join(lines)

    def deployment(self) -> dict[str, Any]:
        """For policy.onnx. The driven joints come first."""
        from cleanrl_utils.envs.mjcf import deployment
        from cleanrl_utils.envs.mjcf.servos import Servos

        body = self.anatomy
        order = [*self.places, *(i for i in range(len(body.actuated)) if i not in self.places)]
        servos = Servos(*(column[order] for column in self.servos))
        servos.low[: len(self.driven)] = self.low
        servos.high[: len(self.driven)] = self.high
        return deployment.describe(body.model, body.data.qpos, [body.actuated[i] for i in order], servos) | {
            "driven_joints": len(self.driven),
            "action_scale": None,  # the actions are the targets
            "control_period": PERIOD,
            "gait_frequency": self.gait_frequency,
            "model_sha256": hashlib.sha256(self.packed).hexdigest(),
        }

    def scene(self, device: torch.device, substeps: int | None, bumps: float = 0, meshes: bool = False) -> Scene:
        """The light model with so many `substeps`, or else the whole one at its own time step.

        `bumps` is the height of uneven ground, as a share of the robot's. `meshes` are for showing it.
        """
        from cleanrl_utils.envs.mjcf import files, scenes

        body = self.anatomy
        spec = files.read(self.path, self.packed, meshes=True) if meshes else self.spec.copy()
        scenes.equip(spec, body, self.servos, self.driven)
        if meshes:
            scenes.add_camera(spec, body)
        is_light = substeps is not None
        if is_light:
            scenes.lighten(spec, body, self.driven)
        substeps = substeps or math.ceil(PERIOD / spec.option.timestep - 1e-6)
        spec.option.timestep = PERIOD / substeps
        tile = None
        if bumps:
            tile = np.random.default_rng(0).uniform(size=(_TILE, _TILE))
            tile = bumps * body.height * (tile - tile.min()) / np.ptp(tile)
            scenes.roughen(spec, tile, 0.75 * body.height)
        model = spec.compile()
        if is_light:
            scenes.allow_long_steps(model)
        return Scene(model, substeps, self._robot(model, tile, device))

    def _robot(self, model: Any, tile: np.ndarray | None, device: torch.device) -> Robot:
        def floats(values: Any) -> Any:
            return None if values is None else torch.tensor(np.array(values), dtype=torch.float32, device=device)

        body = self.anatomy
        qpos = np.concatenate([body.data.joint(model.joint(i).name).qpos for i in range(model.njnt)])
        joints = [model.joint(name).id for name in self.joints]
        places = body.model.jnt_qposadr[self.driven]
        turned = [(body.moving(foot, turn=0.05), body.moving(foot, turn=-0.05)) for foot in body.feet]
        free = model.body(body.model.body(body.base).name).jntadr[0]
        return Robot(
            height=body.height,
            top_speed=self.top_speed,
            gait_frequency=self.gait_frequency,
            step_height=self.step_height,
            bodies=model.nbody,
            base_qpos=int(model.jnt_qposadr[free]),
            base_qvel=int(model.jnt_dofadr[free]),
            cell=0.75 * body.height,
            tile=floats(tile),
            qpos=floats(qpos),
            qvel=floats(np.zeros(model.nv)),
            upright=floats(-body.frame[2]),
            ctrl=floats(qpos[model.jnt_qposadr[model.actuator_trnid[:, 0]]]),
            in_qpos=torch.tensor(model.jnt_qposadr[joints].tolist(), device=device),
            in_qvel=torch.tensor(model.jnt_dofadr[joints].tolist(), device=device),
            home=floats(self.home),
            scale=floats(self.scale),
            low=floats(self.low),
            high=floats(self.high),
            limits=floats(self.limits),
            pose_weights=floats(self.pose_weights),
            feet=floats([body.data.geom_xpos[foot.geoms].mean(0) for foot in body.feet]),
            phases=floats(self.phases),
            lifting=floats([body.moving(foot, rise=self.step_height)[places] for foot in body.feet]),
            turning=floats([(left - right)[places] / 0.1 for left, right in turned]),
            has_ankle=floats([foot.has_ankle for foot in body.feet]),
            mirror=floats(self.mirror),
        )


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def legs(args: object, given: Corrections) -> int | None:
    """For choosing a preset. None if there is no such file, which training will then say."""
    settings = Settings.of(args)
    machine.choose_gl(settings.films, settings.render)

    from cleanrl_utils.envs.mjcf import anatomy, files

    if path := files.locate(settings.env_id):
        return len(anatomy.Anatomy(files.read(path).compile(), given.keyframe, given.home, _words(given.feet)).feet)
    return None
