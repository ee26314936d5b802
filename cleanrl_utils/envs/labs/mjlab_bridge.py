"""mjlab 1.6: Isaac Lab's kind of task, on MuJoCo Warp. It runs on a CPU too."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers.curriculum_manager import NullCurriculumManager
from torch import Tensor

from cleanrl_utils import export, machine
from cleanrl_utils.envs.labs import mjlab_config
from cleanrl_utils.envs.labs.bridge import LabBridge, Step, seconds
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.flags import Settings
from cleanrl_utils.machine import console
from cleanrl_utils.storage.capturing import Generators


class _OwnRandomness:
    """mjlab draws from the global generators. In `with`, they go on from its last draw, and then are the learner's."""

    def __init__(self, device: torch.device) -> None:
        self.generators = Generators(device)
        self.set_aside = self.generators.state_dict()

    def seed(self, *key: int) -> None:
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        with self:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)

    def _swap(self, *_: object) -> None:
        current = self.generators.state_dict()
        self.generators.load_state_dict(self.set_aside)
        self.set_aside = current

    __enter__ = __exit__ = _swap


def _configure(config: Any, settings: Settings, training: bool, count: int) -> None:
    changes = {path: x for path, x in settings.env_kwargs.items() if training or not path.startswith("rewards.")}
    mjlab_config.override(config, changes)  # evaluation keeps the stock reward
    mjlab_config.check(config, settings.env_id)
    config.scene.num_envs = count
    config.seed = None
    config.auto_reset = False  # so a step returns the true last observation
    if settings.max_episode_steps:
        config.episode_length_s = seconds(settings.max_episode_steps, config.sim.mujoco.timestep * config.decimation)


class MjlabBridge(LabBridge):
    """A task's curriculum moves only in training, and is saved. Evaluation stays at its first stage."""

    def __init__(
        self,
        config: Any,
        settings: Settings,
        training: bool,
        count: int,
        restarts: Restarts,
        device: torch.device,
        render_mode: str | None,
    ) -> None:
        _configure(config, settings, training, count)
        stream = machine.rank(), int(training)
        self.randomness = _OwnRandomness(device)
        self.randomness.seed(settings.seed, *stream)  # for the terrain, and each env's own friction and masses
        is_first = training or settings.evaluate
        waiting = console.compiling(settings.env_id) if is_first else nullcontext()
        with self.randomness, waiting, redirect_stdout(io.StringIO()):  # mjlab prints pages of tables
            env = ManagerBasedRlEnv(config, str(device), render_mode)
            env.sim.forward()  # on a CPU, Warp compiles each kernel at its first use
            self.ids = torch.arange(count, device=device)
            env.curriculum_manager.compute(self.ids)
        super().__init__(env, "actor", "mjlab", training, restarts, device)
        self.stream = stream
        self.finite_horizon = config.is_finite_horizon
        self.reward_dt = env.step_dt if config.scale_rewards_by_dt else 1.0
        self.curriculum = env.curriculum_manager if training else NullCurriculumManager()

    def start_all(self) -> Tensor:
        self.randomness.seed(self.seed, *self.stream, self.round + 1)  # a key that ends in 0 would repeat the first
        with self.randomness:
            return super().start_all()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with self.randomness:
            return super().step(actions)

    def begin_all(self) -> Tensor:
        self.lab.curriculum_manager = NullCurriculumManager()  # it would take these for failed episodes
        groups, _ = self.lab.reset()
        self.lab.curriculum_manager = self.curriculum
        return self.join(groups)

    def advance(self, actions: Tensor) -> Step:
        groups, rewards, terminated, truncated, _ = self.lab.step(actions)
        return self.join(groups), rewards, terminated, truncated

    def begin(self, ended: Tensor, obs: Tensor) -> Tensor:
        if not len(ids := self.ids[ended]):
            return obs
        groups, _ = self.lab.reset(env_ids=ids)
        return torch.where(ended[:, None], self.join(groups), obs)  # the other rows have new noise

    def save_episodes(self) -> dict[str, Any]:
        """Only what the curriculum has reached."""
        return {"levels": getattr(self.lab.scene.terrain, "terrain_levels", None)}

    def restore_episodes(self, saved: dict[str, Any]) -> None:
        self.lab.common_step_counter = self.steps
        with self.randomness:
            self.curriculum.compute(self.ids)
            if saved["levels"] is not None:
                terrain = self.lab.scene.terrain
                terrain.terrain_levels[:] = torch.as_tensor(saved["levels"])
                stay = torch.zeros_like(self.ids)
                terrain.update_env_origins(self.ids, move_up=stay, move_down=stay)

    @contextmanager
    def watching(self, video: Path) -> Iterator[Callable[[], None]]:
        """Yield a function to call at each step, which adds a frame of the first env to `video`."""
        with export.video(video, 1 / self.lab.step_dt) as add_frame:
            yield lambda: add_frame(self.lab.render())

    def close_extras(self, **kwargs: Any) -> None:
        self.lab.close()
