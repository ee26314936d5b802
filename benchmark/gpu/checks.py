"""The checks themselves. Each returns its row of the table, and runs in a process of its own."""

import importlib
import json
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from cleanrl_utils import storage

PPO = "--env-id Pendulum-v1 --env-backend gymnasium --num-steps 128 --num-minibatches 2 --update-epochs 2"
DDPG = "--env-id Pendulum-v1 --learning-starts 256"
BRAX = "--preset fast --unroll-length 8 --num-updates-per-batch 1"
FASTTD3 = "--preset fast --no-amp"  # mixed precision would hide a real difference; tests/test_cuda.py checks it
GYMNASIUM, JAX, PLAYGROUND = ["gymnasium"], ["jax", "flax", "optax"], ["jax", "mujoco_playground"]
CHECKS: dict[str, tuple[list[str], str, int, int]] = {  # modules, flags, --total-timesteps to compare and to time at
    "fasttd3_playground": (PLAYGROUND, f"{FASTTD3} --env-id CartpoleBalance", 16, 300),
    "ppo_playground_jax": (PLAYGROUND + JAX, BRAX, 2048, 8192),
    "ppo_playground": (PLAYGROUND, BRAX, 2048, 20_480),
    "sac_playground": (PLAYGROUND, "--preset fast --learning-starts 512", 832, 9600),
    "fasttd3_continuous_action": (GYMNASIUM, f"{FASTTD3} --env-id Pendulum-v1 --env-backend gymnasium", 16, 300),
    "fasttd3_multitask": (["envpool"], f"{FASTTD3} --num-envs 10", 16, 300),
    "ppo_atari_envpool_xla_jax": (["envpool", *JAX], "--num-steps 8 --update-epochs 1", 64, 256),
    "ppo_continuous_action": (GYMNASIUM, PPO, 256, 2048),
    "rpo_continuous_action": (GYMNASIUM, PPO, 256, 2048),
    "ddpg_continuous_action": (GYMNASIUM, DDPG, 266, 800),
    "ddpg_jax": (GYMNASIUM + JAX, DDPG, 266, 500),
}
TOLERANCE = 0.05  # on the distance between the two runs' weights, as a share of how far training moved them


def parameters(folder: Path) -> np.ndarray:
    """All of a policy's weights. Its statistics are left out, since they move far more."""
    state = storage.load_tree(folder / "policy.npz")["state"]
    learnt = [np.ravel(x) for name, x in state.items() if name.endswith(("weight", "bias")) or "params" in name]
    return np.concatenate(learnt)


def check_script(name: str, cuda: bool, place: Path) -> dict[str, Any]:
    from timing.measuring import logged_marks

    script, (_, flags, short, long) = importlib.import_module(f"cleanrl.{name}"), CHECKS[name]
    flags += f" --eval-episodes 0 --cuda {cuda} --runs-dir {place / name}"
    save = storage.save_tree
    starts: list[np.ndarray] = []

    def train(more: str) -> Path:
        folder = script.train(script.parse_args([*flags.split(), *more.split()]))
        return Path(folder[0] if isinstance(folder, list) else folder)

    def keep_first_policy(path: Path, tree: dict[str, Any]) -> None:
        save(path, tree)
        if path.name == "policy.npz" and not starts:
            starts.append(parameters(path.parent))

    storage.save_tree = keep_first_policy
    eager, compiled = (train(f"--total-timesteps {short} --compile {mode}") for mode in (False, True))
    moved, apart = (np.linalg.norm(parameters(eager) - x) for x in (starts[0], parameters(compiled)))
    config = json.loads((compiled / "config.json").read_text())
    devices = [config[key] for key in ("device", "jax_device") if key in config]
    row: dict[str, Any] = {"Device": ", ".join(devices), "Difference": f"{apart / moved:.0e}"}
    with filelock.FileLock(place / "timing.lock"):
        for title, mode in (("Eager steps/s", False), ("Compiled steps/s", True)):
            (began, first), *_, (ended, last) = logged_marks(train(f"--total-timesteps {long} --compile {mode}"))[-3:]
            row[title] = f"{(last - first) / (ended - began):,.0f}"
    faults = {"on the CPU": cuda and "cpu" in row["Device"], "not compiled": not config["compiled"]}
    faults["compiled and eager differ"] = not apart < TOLERANCE * moved
    return row | {"Result": next((f"FAILED: {fault}" for fault, found in faults.items() if found), "ok")}


def check_bridge(cuda: bool) -> dict[str, Any]:
    import torch

    from cleanrl_utils import jax_setup

    jax_device, tensor = jax_setup.devices(cuda)[0], torch.arange(1024.0, device="cuda:0" if cuda else "cpu")
    from cleanrl_utils import dlpack

    array = dlpack.to_jax(tensor, jax_device)
    back = dlpack.to_torch(doubled := array * 2, tensor.device)
    shared = (array.unsafe_buffer_pointer(), doubled.unsafe_buffer_pointer()) == (tensor.data_ptr(), back.data_ptr())
    result = "ok" if shared and torch.equal(back, tensor * 2) else "FAILED: copied or changed"
    return {"Device": f"{tensor.device}, {jax_device}", "Result": result}
