"""Gymnasium's envs as one vector env, spread over this process and its workers."""

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs import choices
from cleanrl_utils.envs.common import task_kinds
from cleanrl_utils.envs.common.bridge import HostBridge, Step
from cleanrl_utils.envs.gymnasium import workers
from cleanrl_utils.envs.gymnasium.share import Description, Make, Share, as_actions
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import EnvError, UserError
from cleanrl_utils.storage import run_spaces

# The steps after which an episode with no time limit is taken never to end. The second is for evaluating many envs.
_ENDLESS, _ENDLESS_IN_MANY = 200_000, 40_000


class Spread:
    """Envs shared out between this process and its workers. `counts` has this process's share first."""

    def __init__(self, make: Make, counts: list[int]) -> None:
        self.bounds = np.cumsum([0, *counts]).tolist()
        self.args = make.keywords["args"]
        self.flags = dict(vars(self.args))  # as the workers know them
        self.team = workers.Team(Share, [(make, count) for count in counts])
        try:
            self.description: Description = self.joined(Share.describe)[0]
        except Exception:
            self.close(orderly=False)
            raise

    def split(self, rows: Any) -> list[Any]:
        return [rows[start:end] for start, end in zip(self.bounds, self.bounds[1:], strict=False)]

    def joined(self, method: Callable[..., Any], *columns: Any) -> list[Any]:
        """Give each process its part of the `columns`, which have a row per env, and join the results."""
        inputs = list(zip(*map(self.split, columns), strict=True)) or None
        return [row for part in self.team.map(method, inputs) for row in part]

    def of_some(self, method: Callable[..., Any], ids: np.ndarray, *columns: Any) -> list[Any]:
        """The same for some envs, in rising order. `method` also gets their numbers within its share."""
        cuts = np.searchsorted(ids, self.bounds).tolist()
        parts = zip(self.bounds, cuts, cuts[1:], strict=False)
        inputs = [(ids[start:end] - first, *(x[start:end] for x in columns)) for first, start, end in parts]
        return [row for part in self.team.map(method, inputs) for row in part]

    def step(self, actions: np.ndarray) -> Any:
        if vars(self.args) != self.flags:  # a wrapper may read a flag that is on a schedule
            self.flags = dict(vars(self.args))
            self.team.map(Share.set_flags, [(self.flags,)] * (len(self.bounds) - 1))
        steps = self.team.map(_step, [(part,) for part in self.split(actions)])
        return [np.concatenate(parts) for parts in zip(*filter(None, steps), strict=True)]

    def close(self, orderly: bool = True) -> None:
        if orderly:
            with suppress(Exception):
                self.team.map(Share.close)
        self.team.first.close()
        self.team.close()


def _step(share: Share, actions: np.ndarray) -> Step | None:
    return share.step(actions) if len(actions) else None


class GymnasiumBridge(HostBridge):
    def __init__(self, spread: Spread, stream: tuple[int, ...], restarts: Restarts, **setup: Any) -> None:
        task = spread.description
        count = spread.bounds[-1]
        limit = task.time_limit or (_ENDLESS if stream[-1] or count <= 10 else _ENDLESS_IN_MANY)
        restarts = restarts if task.time_limit else restarts._replace(stagger=False)
        setup |= {"backend": "gymnasium", "time_limit": limit, "workers": len(spread.team.workers) or None}
        obs_size = gym.spaces.flatdim(task.observation_space)
        super().__init__(count, obs_size, task.action_space, stream, restarts, **setup)
        self.metadata["setup"]["time_limit"] = task.time_limit
        self.metadata["render_fps"] = task.fps
        self.metadata["raw_observation_space"] = task.observation_space
        self.spread = spread
        self.stepper = spread if spread.team.workers else spread.team.first
        self.layers: list[dict[str, Any]] = [{}] * self.num_envs  # the wrappers' own state, as last saved
        self.unplayed: dict[int, int] = {}  # the seed of each env that has not been stepped since its reset

    def begin(self, ids: np.ndarray) -> np.ndarray:
        seeds = dict(zip(ids.tolist(), self.seeds(ids), strict=True))
        if seeds.items() <= self.unplayed.items():  # a second reset would make an env skip a scenario of its own
            return self.obs[ids]
        self.unplayed = seeds
        return np.array(self.spread.of_some(Share.reset, ids, list(seeds.values())))

    def advance(self, actions: np.ndarray) -> Step:
        self.unplayed = {}
        step: Step = self.stepper.step(as_actions(actions, self.single_action_space))
        if not self.spread.description.time_limit and self.steps + 1 >= self.time_limit:
            _, _, terminated, truncated = step
            if ((self.lengths + 1 >= self.time_limit) & ~terminated & ~truncated).any():
                what = f"has no time limit, and has not ended an episode in {self.time_limit:,} steps"
                raise EnvError(f"--env-id: the env {what}; give --max-episode-steps, also with --resume or --evaluate")
        return step

    def report(self, ids: np.ndarray, info: dict[str, Any]) -> None:
        for i, (score, length, found) in zip(ids, self.spread.of_some(Share.results, ids), strict=True):
            info["episode"]["r"][i] = score
            info["episode"]["l"][i] = length
            self._add_info(info, {"final_info": found}, i)
            if not np.isfinite(score):  # an outer wrapper has hidden it from the learner
                info.setdefault("nonfinite", np.zeros(self.num_envs, bool))[i] = True
                info["_episode"][i] = False

    def save_episodes(self) -> dict[str, Any]:
        if self.failed:
            return {"layers": self.layers}
        actions, self.layers = map(list, zip(*self.spread.joined(Share.save), strict=True))
        return {"counters": self.counters(), "actions": actions, "layers": self.layers}

    def restore_episodes(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        saved = saved or {}
        self.unplayed = {}
        self.layers = saved.get("layers", self.layers)
        for name in self.spread.description.unsavable:
            print(f"The wrapper's {name} could not be saved, so it starts afresh.")
        restored = False
        if saved.get("actions") is not None and saved["counters"]["obs"].shape == self.obs.shape:
            self.restore_counters(saved["counters"])
            obs = np.array(self.spread.joined(Share.play_again, self.seeds(self.ids), saved["actions"]))
            restored = np.array_equal(obs.astype(saved["counters"]["obs"].dtype), self.obs)
        self.spread.team.map(Share.restore_layers, [(part,) for part in self.spread.split(self.layers)])
        return self.obs.copy() if restored else None

    def render(self) -> Any:
        return self.spread.joined(Share.render)

    def close_extras(self, **kwargs: Any) -> None:
        self.spread.close(orderly=not self.failed)


class MaskingBridge(GymnasiumBridge):
    """If the env has masks, `info["action_mask"]` is [env, choice], for the observation that is returned with it.

    `wanted` is the script's --action-masks, or None if it has no such flag. With `last_masks`, a time limit also brings
    `info["final_action_mask"]`, which is for `info["final_obs"]`.
    """

    def __init__(
        self,
        spread: Spread,
        stream: tuple[int, ...],
        restarts: Restarts,
        wanted: bool | None,
        last_masks: bool,
        **setup: Any,
    ) -> None:
        super().__init__(spread, stream, restarts, **setup)
        self.wanted = wanted
        self.last_masks = last_masks
        self.at_limit: dict[int, Any] = {}  # the masks of the envs that the latest step has truncated
        self.sizes = choices(self.single_action_space)[0]
        self.source: str | None = None
        self.unsure = False  # whether the first step may yet bring a mask

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        found = self.spread.joined(Share.mask_sources)[0]
        if found and self.wanted is None and self.stream[-1]:
            print(f"warning: this script ignores the env's {found}{task_kinds.for_masks()}.", file=sys.stderr)
        self.source = found if self.wanted else None
        self.unsure = bool(self.wanted and not found)
        self.metadata["setup"]["action_masks"] = self.source
        return obs, self._with_masks(info)

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.at_limit = {}
        obs, rewards, terminated, truncated, info = super().step(actions)
        if self.unsure and any(self.spread.joined(Share.mask_sources)):
            raise EnvError("--env-id: step() gives an action mask, and reset() must give one too")
        self.unsure = False
        return obs, rewards, terminated, truncated, self._with_last_masks(self._with_masks(info))

    def advance(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated = super().advance(actions)
        if self.source and self.last_masks:
            cut = (truncated | (self.lengths + 1 >= self.limits)) & ~terminated
            if cut.any():
                masks = self.spread.joined(Share.masks, [self.source if x else None for x in cut])
                self.at_limit = {int(i): copy.deepcopy(masks[i]) for i in np.flatnonzero(cut)}  # a reset may reuse it
        return obs, rewards, terminated, truncated

    def _with_last_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.at_limit:
            info["final_action_mask"] = masks = info["action_mask"].copy()
            for i, mask in self.at_limit.items():
                masks[i] = True
                with suppress(UserError):  # an env that knows that it is over may give no mask, or an empty one
                    masks[i] = run_spaces.joined_masks([mask], self.sizes)[0]
        return info

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.source:
            self.failed = True
            masks = self.spread.joined(Share.masks, [self.source] * self.num_envs)
            try:
                info["action_mask"] = run_spaces.joined_masks(masks, self.sizes)
            except UserError as error:
                raise EnvError(f"--env-id: {self.source} {error}") from None
            self.failed = False
        return info
