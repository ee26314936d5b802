"""The items that time nothing: whether a script, and the bridge between JAX and torch, give the right result."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import storage
from gpu.worker import Job

TOLERANCE = 0.05  # on the distance between the two runs' weights, as a share of how far training moved them


def parameters(folder: Path) -> np.ndarray:
    """All of a policy's weights. Its statistics are left out, since they move far more."""
    state = storage.load_tree(folder / "policy.npz")["state"]
    learnt = [np.ravel(x) for name, x in state.items() if name.endswith(("weight", "bias")) or "params" in name]
    return np.concatenate(learnt)


def agree(job: Job) -> dict[str, Any]:
    """A few updates, eager and compiled, must give the same weights. The compiled run then resumes."""
    (length,) = job.lengths
    save = storage.save_tree
    starts: list[np.ndarray] = []

    def keep_first_policy(path: Path, tree: dict[str, Any]) -> None:
        save(path, tree)
        if path.name == "policy.npz" and not starts:
            starts.append(parameters(path.parent))

    storage.save_tree = keep_first_policy
    with tempfile.TemporaryDirectory() as runs:
        short = f"--total-timesteps {length} --eval-episodes 0"
        eager, compiled = (job.train(Path(runs), f"{short} --compile {mode}") for mode in (False, True))
        job.require_gpu(compiled)
        before = parameters(compiled)
        difference = float(np.linalg.norm(parameters(eager) - before) / np.linalg.norm(parameters(eager) - starts[0]))
        steps = json.loads((compiled / "result.json").read_bytes())["steps"]
        job.script.train(job.script.parse_args(["--resume", str(compiled), "--total-timesteps", str(2 * length)]))
        config = json.loads((compiled / "config.json").read_bytes())
        faults = {
            "it was not compiled": not config["compiled"],
            "compiled and eager differ": not difference < TOLERANCE,
            "it did not resume": config["resumed_at"] != [steps] or np.array_equal(parameters(compiled), before),
        }
    fault = next((fault for fault, found in faults.items() if found), None)
    figure = f"{fault or 'resumes'}; compiled and eager are {difference:.0e} of their movement apart"
    return {"status": "failed" if fault else "ok", "figure": figure, "numbers": {"difference": difference}}


def bridge(job: Job) -> dict[str, Any]:
    import torch

    from cleanrl_utils import jax_setup

    jax_device = jax_setup.devices(job.cuda)[0]
    from cleanrl_utils import dlpack

    tensor = torch.arange(1024.0, device="cuda:0" if job.cuda else "cpu")
    array = dlpack.to_jax(tensor, jax_device)
    back = dlpack.to_torch(doubled := array * 2, tensor.device)
    shared = (array.unsafe_buffer_pointer(), doubled.unsafe_buffer_pointer()) == (tensor.data_ptr(), back.data_ptr())
    if shared and torch.equal(back, tensor * 2):
        return {"status": "ok", "figure": "JAX and torch share memory"}
    return {"status": "failed", "figure": "an array was copied or changed"}
