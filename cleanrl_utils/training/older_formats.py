"""Checkpoints in formats 1 and 2, as the state that today's scripts name."""

from typing import Any

import numpy as np

from cleanrl_utils.flags import Settings


def _envs(saved: dict[str, Any], steps: int, settings: Settings) -> dict[str, Any]:
    counters, sim = saved.get("counters"), saved.get("sim")
    episodes: Any = None
    number = 0
    if isinstance(sim, list):  # MJX: the leaves of (states, (spares, used, key))
        *both, used, key = sim
        episodes = {"states": both[: len(both) // 2], "spares": both[len(both) // 2 :], "used": [used], "key": [key]}
        episodes |= {
            name: [saved["counters"][name]] for name in ("returns", "lengths", "limits") if name in saved["counters"]
        }
    elif sim:  # FastTD3 on Gymnasium
        number = sim["entropy"][-1]
        episodes = {"counters": saved["counters"] | {"episodes": sim["episodes"]}, "actions": sim["actions"]}
    elif saved.get("actions") is not None:
        episodes = {"counters": counters, "actions": saved["actions"]}
    return {"unwrapped": [{"seed": settings.seed, "round": number, "steps": steps, "episodes": episodes}]}


def _process(own: dict[str, Any], counters: dict[str, Any], steps: int, settings: Settings) -> dict[str, Any]:
    """What one process had. `counters` are the whole run's."""
    state: dict[str, Any] = {
        name: own[name] for name in ("modules", "scaler", "latest", "own", "noise_scales") if name in own
    }
    generators: dict[str, Any] = {}
    if isinstance(rng := own.get("rng"), dict) and "bit_generator" in rng:
        state["rng"] = rng
    elif rng is not None:
        generators = rng if isinstance(rng, dict) else {"cpu": rng}
    envs = own.get("envs", {})
    state["envs"] = _envs(envs, steps, settings)
    if "replay" in own:
        refill = counters.get("refill", own.get("refill", 0))
        state["replay"] = (own["replay"] or {"written": 0, "pieces": {}}) | {"refill": refill}
    if "updates" in counters:
        state["counts"] = {"updates": counters["updates"]}
    if "noise_scales" in own:
        state["discounted_returns"] = own.get("discounted_returns", 0 * own["noise_scales"][:, 0])
    nonfinite = (counters | own | envs.get("counters", {})).get("nonfinite_resets", 0)
    # How many episodes had ended was not kept, so the earlier cuts are taken to have been rare.
    episodes = {"ended": 100 * int(nonfinite), "nonfinite": int(nonfinite), "successes": []}
    return state | {"run": {"generators": generators, "episodes": episodes, "flags": {}}}


def _counters(modules: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """Those that format 2 lacks. SAC counted by its optimiser, and FlashSAC's norms began at their last rate."""
    if "targets.0.network.0.weight" in modules and "critic_adam.steps" in modules:
        return {("modules", "critic_steps"): modules["critic_adam.steps"]}
    norms = [name.split(".")[:-1] for name in modules if name.endswith("_norm.mean")]
    return {("modules", *norm, "batches"): np.array(100, np.float32) for norm in norms}


def upgraded(checkpoint: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """A checkpoint's state, in today's layout."""
    saved = checkpoint["state"]
    if checkpoint["format_version"] == 2 and (counters := _counters(saved["modules"])):
        nothing_else: dict[str, Any] = {"kinds": {}, "swapped": [], "lost": [], "first_shapes": {}, "on_gpu": []}
        saved["run"]["attributes"] = {"values": counters} | nothing_else
    if checkpoint["format_version"] > 1:
        return dict(saved)
    processes = saved.get("ranks", [saved])
    steps = checkpoint["step"] // (settings.num_envs * len(processes))
    first, *others = (_process(own, saved.get("counters", {}), steps, settings) for own in processes)
    return first | {"modules": saved["modules"], "other_processes": others}
