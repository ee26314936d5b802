"""The items that time nothing: whether a script, and the bridge between JAX and torch, give the right result."""

from pathlib import Path
from typing import Any
from unittest import mock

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


def warp_agrees(job: Job) -> dict[str, Any]:
    """A cheetah's first steps on Warp, whose buffers start too small, and on C MuJoCo."""
    import numpy as np

    from cleanrl_utils import jax_setup, playground

    job.require_gpu({"jax_device": jax_setup.devices(job.cuda, **playground.PRECISION)[0]})
    import jax

    from cleanrl_utils.envs.mjx import MjxEnvs
    from cleanrl_utils.envs.playground import on_warp

    observed = []
    for backend in ("warp", "mujoco"):
        args = job.script.parse_args(["--env-id", "CheetahRun", "--env-backend", backend])
        with mock.patch.dict(on_warp.FIRST_ROOM, contacts=1, constraints=4):
            sim = MjxEnvs(job.script.make_env(args, False), args, 64, None, privileged=False)
            envs = jax.jit(sim.restart)(sim.start(0))
            actions = jax.random.uniform(jax.random.PRNGKey(0), (10, sim.count, sim.action_size), minval=-1)
            observed.append(np.asarray(jax.lax.scan(sim.step, envs, actions)[1]["next_obs"]))
    apart = float(np.median(abs(observed[0] - observed[1]).max((0, 2))))
    figure = f"the median env's observations are {apart:.0e} from C MuJoCo's, over 10 steps"
    return {"status": "ok" if apart < 1e-2 else "failed", "figure": figure}
