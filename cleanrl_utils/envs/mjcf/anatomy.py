"""What a model says of its robot: the base, the home pose, the feet, the legs, and which joints mirror each other."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from cleanrl_utils.envs.mjcf.files import FLOOR
from cleanrl_utils.errors import require

_FLIP = np.array([1, -1, 1])  # left for right
_HINGE, _SLIDE, _FREE = (int(getattr(mujoco.mjtJoint, f"mjJNT_{kind}")) for kind in ("HINGE", "SLIDE", "FREE"))


class Foot(NamedTuple):
    body: int
    geoms: list[int]  # those of its sole
    joints: list[int]  # the actuated ones, from the base down
    place: np.ndarray  # the middle of those geoms at home, in the base's frame

    @property
    def has_ankle(self) -> bool:
        """Whether its leg has the joints to keep it level."""
        return len(self.joints) > 4


class Mirror(NamedTuple):
    joints: np.ndarray  # the matrix that swaps left and right in a vector of the driven joints
    feet: np.ndarray


def matching(names: Sequence[str], word: str, flag: str) -> list[int]:
    """Where `word` is the name, or else part of it. "all" stands for every name."""
    exact = [i for i, name in enumerate(names) if name == word]
    places = exact or [i for i, name in enumerate(names) if word == "all" or word in name]
    require(places, f"{flag}: no name contains {word!r}; there are {', '.join(names)}")
    return places


def corrected(values: Any, names: Sequence[str], changes: Mapping[str, Any], flag: str) -> np.ndarray:
    """`values`, with a flag's NAME=NUMBER pairs applied in their order."""
    values = np.array(values, float)
    for word, number in changes.items():
        is_number = isinstance(number, int | float) and np.isfinite(number)
        require(is_number, f"{flag} {word}={number} must be a finite number")
        values[matching(names, word, flag)] = number
    return values


class Anatomy:
    """`data` has the robot at home, over the origin, and just touching the floor."""

    def __init__(
        self, model: mujoco.MjModel, keyframe: str | None, home: Mapping[str, Any], feet: Sequence[str]
    ) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        self.scalar_joints = np.flatnonzero(np.isin(model.jnt_type, [_HINGE, _SLIDE])).tolist()
        on_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        self.actuated = sorted(set(model.actuator_trnid[on_joint, 0].tolist()) & set(self.scalar_joints))
        free = np.flatnonzero(model.jnt_type == _FREE)
        require(len(free) == 1, f"--robot must have one free joint, on its base, and has {len(free)}")
        require(self.actuated, "--robot has no actuator on a joint; give each joint of the legs one")
        self.base = int(model.jnt_bodyid[free[0]])
        self.base_qpos = int(model.jnt_qposadr[free[0]])
        self.grounded = self._grounded()
        require(self.grounded, "--robot has no geom that can touch a floor; give its scene, or give its feet a contype")
        self.keyframe = self._choose_keyframe(keyframe, home)
        self.height = self._stand(self.keyframe, home)
        self.frame = self.data.xmat[self.base].reshape(3, 3).copy()
        require(self.frame[2, 2] > 0.8, "--robot: at home, the base's z axis must point up, and its x axis forward")
        self.feet = self._find_feet(feet)
        self.legs = sorted({joint for foot in self.feet for joint in foot.joints})

    def names(self, joints: Sequence[int]) -> list[str]:
        return [self.model.joint(joint).name for joint in joints]

    def local(self, point: np.ndarray) -> np.ndarray:
        return (point - self.data.xpos[self.base]) @ self.frame

    def _grounded(self) -> list[int]:
        """The robot's geoms that collide with the floor."""
        model, floor = self.model, self.model.geom(FLOOR)
        by_type = (model.geom_contype & floor.conaffinity) | (model.geom_conaffinity & floor.contype)
        paired = {*model.pair_geom1[model.pair_geom2 == floor.id], *model.pair_geom2[model.pair_geom1 == floor.id]}
        own = np.flatnonzero(model.body_rootid[model.geom_bodyid] == self.base).tolist()
        return [geom for geom in own if by_type[geom] or geom in paired]

    def _gaps(self) -> np.ndarray:
        """How far each of the `grounded` geoms is above the floor."""
        floor = self.model.geom(FLOOR).id
        return np.array([mujoco.mj_geomDistance(self.model, self.data, floor, x, 1e3, None) for x in self.grounded])

    def _stand(self, keyframe: int | None, home: Mapping[str, Any]) -> float:
        """Take up this pose, and return the base's height."""
        model, qpos = self.model, self.data.qpos
        qpos[:] = model.qpos0 if keyframe is None else model.key_qpos[keyframe]
        places = model.jnt_qposadr[self.scalar_joints]
        qpos[places] = corrected(qpos[places], self.names(self.scalar_joints), home, "--home")
        qpos[self.base_qpos :][:3] = 0, 0, 10
        mujoco.mj_kinematics(model, self.data)
        qpos[self.base_qpos + 2] -= self._gaps().min()
        mujoco.mj_forward(model, self.data)
        return float(qpos[self.base_qpos + 2])

    def _choose_keyframe(self, name: str | None, home: Mapping[str, Any]) -> int | None:
        """By default the first, or one that stands up to a tenth lower: bent knees make stepping easier."""
        names = [self.model.key(i).name for i in range(self.model.nkey)]
        if name is not None:
            require(name in names, f"--keyframe {name} is not in the file, which has {', '.join(names) or 'none'}")
            return names.index(name)
        remedy = "give its standing pose in radians, as in --home hip=-0.3 knee=0.6, or --home all=0"
        require(names or home, f"--robot has no keyframe; {remedy}")
        heights = [self._stand(i, {}) for i in range(len(names))]
        close = [i for i, height in enumerate(heights) if height >= 0.9 * heights[0]]
        return min(close, key=lambda i: round(heights[i], 3), default=None)

    def _chain(self, body: int) -> tuple[int, ...]:
        """The actuated joints between the base and a body."""
        if body == self.base:
            return ()
        own = [joint for joint in self.actuated if self.model.jnt_bodyid[joint] == body]
        return (*self._chain(self.model.body_parentid[body]), *own)

    def _find_feet(self, words: Sequence[str]) -> list[Foot]:
        model = self.model
        gaps = dict(zip(self.grounded, self._gaps(), strict=True))
        chains = {geom: self._chain(model.geom_bodyid[geom]) for geom in gaps}
        low = [geom for geom, gap in gaps.items() if gap < 0.07 * self.height]
        if words:
            bodies = sorted({model.body(model.geom_bodyid[geom]).name for geom in gaps})
            chosen = {bodies[i] for word in words for i in matching(bodies, word, "--feet")}
            low = [geom for geom in gaps if model.body(model.geom_bodyid[geom]).name in chosen]
        ends = {chains[geom] for geom in low}
        ends = {chain for chain in ends if not any(other[: len(chain)] == chain for other in ends - {chain})}
        found = f"--robot must stand on two legs or more with actuated joints, and stands on {len(ends - {()})}"
        require(
            len(ends) >= 2, f"{found}; give a standing pose with --keyframe or --home, or name the bodies in --feet"
        )
        feet = []
        for chain in sorted(ends):
            own = [geom for geom in low if chains[geom] == chain[: len(chains[geom])] and chains[geom]]  # a heel too
            sole = [geom for geom in own if gaps[geom] < min(map(gaps.__getitem__, own)) + 0.02 * self.height]
            place = self.local(self.data.geom_xpos[sole].mean(0))
            feet.append(Foot(int(model.geom_bodyid[sole[0]]), sole, list(chain), place))
        return feet

    def phases(self) -> np.ndarray:
        """Neighbours step in turn: a walk on two legs, a trot on four, and tripods on six."""
        places = np.array([foot.place for foot in self.feet])
        is_right = places[:, 1] < 0
        ahead = (is_right == is_right[:, None]) & (places[:, 0] > places[:, :1])
        return (ahead.sum(1) + is_right) % 2 / 2

    def pose_weights(self, driven: Sequence[int]) -> np.ndarray:
        """In each leg, the two joints that swing and lift the foot are nearly free, and the spreading one half so."""
        weights = dict.fromkeys(driven, 50.0) | dict.fromkeys(self.legs, 5.0)
        for foot in self.feet:
            axes = self.data.xaxis[foot.joints] @ self.frame
            arms = foot.place - self.local(self.data.xanchor[foot.joints])
            moves = np.where(self.model.jnt_type[foot.joints, None] == _HINGE, np.cross(axes, arms), axes)
            order = np.argsort(-np.hypot(moves[:, 0], moves[:, 2]))
            weights |= {foot.joints[i]: 0.01 for i in order[:2]}
            if len(order) > 2:
                weights[foot.joints[max(order[2:], key=lambda i: abs(moves[i, 1]))]] = 1.0
        return np.array([weights[joint] for joint in driven])

    def moving(self, foot: Foot, rise: float = 0, turn: float = 0) -> np.ndarray:
        """The change in qpos that raises a foot and turns it about the base, as nearly as its leg can."""
        model, data = self.model, copy.copy(self.data)
        places, speeds = model.jnt_qposadr[foot.joints], model.jnt_dofadr[foot.joints]
        limits = np.where(model.jnt_limited[foot.joints], model.jnt_range[foot.joints].T, [[-np.inf], [np.inf]])
        spin = np.array([0.0, 0, turn])  # what is still to do
        start = data.geom_xpos[foot.geoms].mean(0)
        goal = start + np.cross(spin, start) + np.array([0, 0, rise])
        weights = np.repeat([1 / self.height, foot.has_ankle], 3)
        jacobian = np.zeros((6, model.nv))
        for _ in range(50):  # damped least squares
            sole = data.geom_xpos[foot.geoms].mean(0)
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], sole, foot.body)
            rows = weights[:, None] * jacobian[:, speeds]
            errors = weights * np.concatenate([goal - sole, spin])
            step = np.linalg.solve(rows.T @ rows + 0.02 * np.eye(len(places)), rows.T @ errors)
            step = step.clip(*(limits - data.qpos[places]))
            data.qpos[places] += step
            spin -= jacobian[3:, speeds] @ step
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
        return data.qpos - self.data.qpos

    def mirror(self, driven: Sequence[int]) -> Mirror | None:
        """By the joints' places and axes at home, since names do not give the signs. None for a lopsided robot."""
        anchors = self.local(self.data.xanchor[driven]) / self.height
        axes = self.data.xaxis[driven] @ self.frame
        aligned = (axes * _FLIP) @ axes.T
        partners = _pairs(_mirrored_distances(anchors) + 1 - abs(aligned))
        feet = _pairs(_mirrored_distances(np.array([foot.place for foot in self.feet]) / self.height))
        if partners is None or feet is None:
            return None
        signs = np.sign(aligned) * np.where(self.model.jnt_type[driven] == _HINGE, -1, 1)
        return Mirror(partners * signs, feet)


def _mirrored_distances(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm((points * _FLIP)[:, None] - points, axis=-1)


def _pairs(misfits: np.ndarray) -> np.ndarray | None:
    """The matrix that gives each row its best column, if all of those fit and choose it in return."""
    pairs = np.eye(len(misfits))[misfits.argmin(1)]
    return pairs if np.array_equal(pairs, pairs.T) and misfits.min(1).max() < 0.06 else None
