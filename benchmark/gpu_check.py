"""Check every installed script on a GPU, and print a Markdown table. The status is 1 if a check failed or timed out.

Each script makes a few updates eagerly and compiled, and the weights are compared. Both runs then go on to be timed.
Scripts compile side by side, and take turns at being timed. The sizes are small: `speed.py` measures published ones.
"""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from cleanrl_utils import cli, machine, storage
from cleanrl_utils.errors import require, short_errors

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


@dataclass
class Args:
    only: list[str] = field(default_factory=lambda: ["bridge", *CHECKS])  # what to check
    cuda: bool = True  # --no-cuda runs the same checks on the CPU
    seconds: int = 570  # what has not finished by then is reported as timed out
    inside: Path | None = None  # for internal use: run one check, in this folder


def parameters(folder: Path) -> np.ndarray:
    """All of a policy's weights. Its statistics are left out, since they move far more."""
    state = storage.load_tree(folder / "policy.npz")["state"]
    learnt = [np.ravel(x) for name, x in state.items() if name.endswith(("weight", "bias")) or "params" in name]
    return np.concatenate(learnt)


def check_script(name: str, cuda: bool, place: Path) -> dict[str, Any]:
    from measuring import logged_marks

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


def run_apart(name: str, args: Args, place: str, deadline: float) -> dict[str, Any]:
    """One check in a process of its own, so that a crash or a hang costs only its row."""
    needs = ["jax"] if name == "bridge" else CHECKS[name][0]
    if missing := [module for module in needs if not importlib.util.find_spec(module)]:
        return {"Result": f"skipped: no {missing[0]}"}
    command = [sys.executable, __file__, "--only", name, "--cuda", str(args.cuda), "--inside", place]
    env = {"OMP_NUM_THREADS": str(min(2, machine.cores())), **os.environ}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return {"Result": f"FAILED: timed out; try --only {name}"}
    if done.returncode:
        print(f"{name}:\n{done.stderr[-2000:]}", file=sys.stderr)
        return {"Result": f"FAILED: exit code {done.returncode}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main(args: Args) -> None:
    require(set(args.only) <= {"bridge", *CHECKS}, f"--only takes bridge, {', '.join(CHECKS)}")
    if args.inside:
        (name,) = args.only
        print(json.dumps(check_bridge(args.cuda) if name == "bridge" else check_script(name, args.cuda, args.inside)))
        return
    deadline = time.monotonic() + args.seconds
    import torch

    require(not args.cuda or torch.cuda.is_available(), "torch finds no GPU; --no-cuda runs the checks on the CPU")
    with tempfile.TemporaryDirectory() as place, ThreadPoolExecutor(max(1, min(6, machine.cores() // 2))) as pool:
        rows = list(pool.map(lambda name: {"Check": name} | run_apart(name, args, place, deadline), args.only))
    titles = ["Check", "Device", "Difference", "Eager steps/s", "Compiled steps/s", "Result"]
    card = torch.cuda.get_device_name() if args.cuda else "No GPU"
    print(f"{card}, {machine.cores()} cores, torch {torch.__version__}\n")
    for cells in (titles, ["---"] * len(titles), *([row.get(title, "") for title in titles] for row in rows)):
        print(f"| {' | '.join(cells)} |")
    sys.exit(any(row["Result"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    with short_errors():
        main(cli.parse_flags(Args, sys.argv[1:], __doc__)[0])
