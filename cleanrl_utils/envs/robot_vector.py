"""A task in plain torch and a robot's batched physics, as a vector env of tensors that never waits for a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_utils.compiling import compiled
from cleanrl_utils.envs.common import screen
from cleanrl_utils.envs.common.bridge import Bridge
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjcf.physics import Fields, Physics, Stepped
from cleanrl_utils.envs.robots import PERIOD, Feet, Robot, Scene, Variation
from cleanrl_utils.errors import require_extra
from cleanrl_utils.flags import Settings

State = dict[str, Tensor]  # [env, ...]: MuJoCo's qpos and qvel, and whatever else the task keeps


class Outcome(NamedTuple):
    state: State
    terms: dict[str, Tensor]  # [env]; the reward is their sum
    fell: Tensor
    tracking: Tensor  # from 0 to 1; an episode's mean is its `tracking_share`


class Task(Protocol):
    """Functions of all envs at once. In training they are compiled, and what they draw at random comes from torch."""

    def variation(self, count: int) -> Variation:
        """Drawn once, for the whole run."""

    def start(self, count: int) -> State:
        """New episodes."""

    def drive(self, state: State, actions: Tensor) -> tuple[State, Tensor]:
        """Before the physics: the state that it starts from, and the targets that reach the joints' servos."""

    def advance(self, state: State, actions: Tensor, feet: Feet, torques: Tensor) -> Outcome:
        """After the physics, which has replaced the state's qpos and qvel."""

    def observe(self, state: State) -> Tensor: ...


class _Episodes(NamedTuple):
    """[env, ...]"""

    state: State
    obs: Tensor
    warmstart: Tensor
    returns: Tensor
    tracking: Tensor
    lengths: Tensor
    limits: Tensor


def _select(mask: Tensor, chosen: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(mask.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


@compiled(graph=False)
def before_physics(task: Task, robot: Robot, state: State, actions: Tensor) -> tuple[State, Tensor]:
    state, targets = task.drive(state, actions)
    ctrl = torch.cat([targets, robot.ctrl[targets.shape[1] :].expand(len(targets), -1)], 1)
    return state | {"qpos": robot.on_the_map(state["qpos"])}, ctrl


@compiled(graph=False)
def after_physics(
    task: Task, robot: Robot, old: _Episodes, actions: Tensor, stepped: Stepped, held: State, time_limit: int
) -> tuple[_Episodes, Tensor, Tensor, Tensor, dict[str, Any]]:
    """Score the step, and begin new episodes where it ended one. A non-finite step is cut, as if by a time limit."""
    moved = old.state | {"qpos": stepped.qpos, "qvel": stepped.qvel}
    outcome = task.advance(moved, actions, *robot.readings(stepped.sensordata))
    state = outcome.state | held
    last_obs = task.observe(state)
    terms = torch.stack(list(outcome.terms.values()), 1)
    sound = torch.cat([stepped.qpos, stepped.qvel, last_obs, terms], 1).abs().sum(1) < 1e9  # false for a NaN
    terms = _select(sound, terms, 0.0)
    rewards = terms.sum(1)
    lengths = old.lengths + 1
    returns = old.returns + rewards
    tracking = old.tracking + _select(sound, outcome.tracking, 0.0)
    terminated = outcome.fell & sound
    truncated = (lengths >= old.limits) | ~sound
    ended = terminated | truncated
    info = {
        "final_obs": _select(sound, last_obs, old.obs),
        "_final_obs": ended,
        "episode": {"r": returns, "l": lengths},
        "_episode": ended & sound & (old.limits == time_limit),
        "nonfinite": ~sound,
        "terms": terms,
        "names": tuple(outcome.terms),
        "tracking": tracking - old.tracking,
        "tracking_share": tracking / lengths,
    }
    fresh = task.start(len(ended)) | held
    new = _Episodes(
        state={name: _select(ended, fresh[name], state[name]) for name in old.state},
        obs=_select(ended, task.observe(fresh), last_obs),
        warmstart=_select(~ended, stepped.warmstart, 0.0),
        returns=returns * ~ended,
        tracking=tracking * ~ended,
        lengths=lengths * ~ended,
        limits=old.limits.masked_fill(ended, time_limit),
    )
    return new, rewards, terminated, truncated, info


def model_fields(model: Any, variation: Variation) -> Fields:
    """The model's arrays that differ between envs."""
    friction, masses, payload, centre, kp, kd = (x if x is None else x.double().cpu().numpy() for x in variation)
    count = max((len(x) for x in variation if x is not None), default=0)
    base = model.jnt_bodyid[model.jnt_type == 0][0]  # of the free joint
    fields: Fields = {}

    def own(name: str) -> np.ndarray:
        return fields.setdefault(name, np.repeat(getattr(model, name)[None], count, 0))

    if friction is not None:
        own("geom_friction")[..., 0] = friction[:, None]
        if model.npair:
            own("pair_friction")[..., :2] = friction[:, None, None]
    if masses is not None:
        own("body_mass")[:] *= masses
        own("body_inertia")[:] *= masses[..., None]
    if payload is not None:
        mass = own("body_mass")[:, base]
        mass[:] = np.maximum(mass + payload * model.body_subtreemass[base], mass / 2)
    if centre is not None:
        own("body_mass")  # so that the constants are derived again
        own("body_ipos")[:, base] += centre
    if kp is not None:
        own("actuator_gainprm")[..., 0] *= kp
        own("actuator_biasprm")[..., 1] *= kp
    if kd is not None:
        own("actuator_biasprm")[..., 2] *= kd
        own("dof_damping")[:, model.jnt_dofadr[model.actuator_trnid[:, 0]]] *= kd
    return fields


def _physics(scene: Scene, count: int, varied: Fields, backend: str) -> Physics:
    if backend == "warp":
        require_extra("--env-backend warp, which is the default on a GPU,", "playground", "warp", "mujoco.mjx")
        from cleanrl_utils.envs.mjcf.on_warp import WarpPhysics

        return WarpPhysics(scene.model, count, scene.substeps, varied, scene.robot.home.device)
    from cleanrl_utils.envs.mjcf.on_batch import BatchPhysics

    return BatchPhysics(scene.model, count, scene.substeps, varied)


class RobotEnvs(Bridge):
    """Actions are the joints' targets. `seen` is how much of an observation a policy is given.

    A step's `info` has the reward's `terms` [env, term] and their `names`. `files` are kept in the run folder.
    """

    def __init__(
        self, scene: Scene, task: Task, args: object, training: bool, seen: int, files: dict[str, bytes] | None = None
    ) -> None:
        settings = Settings.of(args)
        self.scene = scene
        self.task = task
        self.training = training
        self.device = scene.robot.home.device
        self.held: State = {}
        self.on_key: Callable[[int], None] | None = None
        backend = settings.env_backend
        if backend == "auto":
            backend = "warp" if self.device.type == "cuda" else "mujoco"
        count = settings.num_envs if training else settings.num_eval_envs
        if not training and settings.render:
            count = 1
        if settings.capture_video:
            screen.check_rendering(scene.model)
        actions = gym.spaces.Box(scene.robot.low.cpu().numpy(), scene.robot.high.cpu().numpy())
        time_limit = settings.max_episode_steps or round(20 / PERIOD)
        super().__init__(count, None, actions, (int(not training),), backend=backend, time_limit=time_limit)
        self.seed = settings.seed
        with self._seeded():
            self.physics = _physics(scene, count, model_fields(scene.model, task.variation(count)), backend)
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, self.start_all().shape[1:])
        self.metadata |= {"actor_obs_size": seen, "reported": ("tracking_share", "fall_rate"), "files": files or {}}

    @contextmanager
    def _seeded(self, *purpose: int) -> Iterator[None]:
        """In here, torch's random numbers belong to this seed, stream and purpose."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            seed = int(np.random.SeedSequence([self.seed, *self.stream, *purpose]).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def start_all(self) -> Tensor:
        with self._seeded(1, self.round):
            state = {name: x.contiguous() for name, x in (self.task.start(self.num_envs) | self.held).items()}
            obs = self.task.observe(state)
        limits = torch.tensor(Restarts(stagger=self.training).limits(self.num_envs, self.time_limit)[0]).to(self.device)
        returns, tracking = (torch.zeros(self.num_envs, device=self.device) for _ in range(2))
        warmstart = torch.zeros_like(state["qvel"])
        self.now = _Episodes(state, obs, warmstart, returns, tracking, torch.zeros_like(limits), limits)
        return obs

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        robot = self.scene.robot
        state, ctrl = before_physics(self.task, robot, self.now.state, actions)
        stepped = self.physics.step(state["qpos"], state["qvel"], self.now.warmstart, ctrl)
        self.now, rewards, terminated, truncated, info = after_physics(
            self.task, robot, self.now._replace(state=state), actions, stepped, self.held, self.time_limit
        )
        self.steps += 1
        if not self.training:
            numbers = {"tracking_share": info["tracking_share"], "fall_rate": terminated.float()}
            info["final_info"] = numbers | {f"_{name}": info["_episode"] for name in numbers}
        return self.now.obs, rewards, terminated, truncated, info

    def set_info(self, name: str, value: Any) -> None:
        """From now on, hold this entry of the task's state at `value`: one for all envs, or a row for each."""
        own = self.now.state[name]
        self.held[name] = torch.tensor(value, dtype=own.dtype, device=self.device).expand_as(own)

    def save_episodes(self) -> Any:
        return self.now._asdict()

    def restore_episodes(self, saved: Any) -> Any:
        if saved["state"].keys() != self.now.state.keys():  # the task has been edited
            return None
        state = {name: torch.as_tensor(saved["state"][name], device=self.device) for name in self.now.state}
        rest = {name: torch.as_tensor(x, device=self.device) for name, x in saved.items() if name != "state"}
        self.now = _Episodes(state, **rest)
        return self.now.obs

    @contextmanager
    def watching(self, video: Path | None) -> Iterator[Callable[[], None]]:
        """Yield a function to call at each step. It adds the first env to `video`, or else shows it in a window."""
        model = self.scene.model
        with screen.filming(model, PERIOD, video) if video else screen.window(model, PERIOD, self.on_key) as show:
            yield lambda: show({"qpos": self.now.state["qpos"][0].cpu().numpy()})
