"""The items that time nothing: whether a script, and the bridge between JAX and torch, give the right result."""

from pathlib import Path
from typing import Any

from benchmark.gpu.worker import Job
from cleanrl_utils.check import check


def agree(job: Job) -> dict[str, Any]:
    """`python -m cleanrl_utils.check`, on a few updates."""
    (length,) = job.lengths
    findings, config = check(Path(job.script.__file__), [*job.flags, "--total-timesteps", str(length)])
    job.require_gpu(config)
    faults = [finding.text for finding in findings if not finding.passed]
    return {"status": "failed" if faults else "ok", "figure": "; ".join(faults) or "passes the check for copies"}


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
