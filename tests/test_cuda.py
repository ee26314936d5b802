"""The GPU paths. Skipped without a GPU; with one, run `pytest tests/test_cuda.py` on its own."""

import json
from contextlib import ExitStack

import fasttd3_helpers
import numpy as np
import pytest
import torch
from helpers import argv, only_run, python, read_json, train, weights

from cleanrl import fasttd3_playground as fasttd3
from cleanrl_utils import playground
from cleanrl_utils.training import Run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def bridge():
    device = playground.jax_device(0)
    if device.platform != "gpu":
        pytest.skip("needs the jax-cuda extra, and a process in which no test has put JAX on the CPU")
    from cleanrl_utils import dlpack

    return dlpack, device


def test_ppo_with_cuda_graphs_matches_the_cpu_and_resumes_there(script, tmp_path):
    on_cpu = train(script, tmp_path / "cpu")
    done = python(script.__file__, *argv(tmp_path / "gpu", "--cuda --compile"), TORCH_LOGS="cudagraphs")
    assert done.returncode == 0 and "device=cuda" in done.stdout, done.stderr
    assert "Recording" in done.stderr and "skipping cudagraphs" not in done.stderr and "is slower" not in done.stderr
    folder = only_run(tmp_path / "gpu")
    for name, array in weights(on_cpu).items():
        np.testing.assert_allclose(weights(folder)[name], array, atol=1e-4, rtol=1e-3)
    assert (
        python(script.__file__, "--resume", folder, "--no-cuda", "--no-compile", "--total-timesteps", 192).returncode
        == 0
    )


def test_the_bridge_shares_gpu_memory_and_copies_across_devices(bridge, capsys):
    dlpack, device = bridge
    tensor = torch.ones(64, device=GPU)
    array = dlpack.to_jax(tensor, device)
    result = array + 1
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    assert dlpack.to_torch(result, GPU).data_ptr() == result.unsafe_buffer_pointer()
    assert "Copying" not in capsys.readouterr().err
    assert dlpack.to_torch(dlpack.to_jax(torch.ones(3), device), torch.device("cpu")).tolist() == [1, 1, 1]
    assert capsys.readouterr().err.count("Copying") == 2


def test_the_bridge_is_safe_when_either_stream_lags(bridge):
    """Each side drops what it was lent while its kernels are still queued, and the lender allocates again at once."""
    import jax

    dlpack, device = bridge
    size, big = 1 << 20, jax.device_put(np.eye(4096, dtype="f"), device)
    fill = jax.jit(lambda x, value: jax.numpy.full(size, value * x[0, 0]))
    slow = jax.jit(lambda x: x @ x @ x @ x)
    read = jax.jit(lambda late, x: (x * late[0, 0]).max())
    in_torch, in_jax = [], []
    for value in range(30):
        tensor = dlpack.to_torch(fill(big, float(value)), GPU)
        torch.cuda._sleep(10_000_000)
        in_torch.append(tensor.max())
        del tensor
    torch.cuda.synchronize()
    for value in range(30):
        in_jax.append(read(slow(big), dlpack.to_jax(torch.full((size,), float(value), device=GPU), device)))
    assert [x.item() for x in in_torch] == [x.item() for x in in_jax] == list(range(30))
    for _ in range(3):
        torch.cuda.synchronize()
        jax.block_until_ready(slow(big))
        dlpack.to_torch(big, GPU)
    assert len(dlpack._loans) <= 3


@pytest.mark.parametrize("agent", ["fasttd3", "fasttd3_simbav2"])
def test_fasttd3_with_cuda_graphs_matches_eager(bridge, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)  # TF32 would hide a real difference
    fasttd3_helpers.check_compiled_matches_eager(tmp_path, f"--cuda --no-amp --agent {agent}", 2e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_an_iteration_in_mixed_precision_never_waits_for_the_gpu(bridge, dtype, tmp_path, monkeypatch):
    import jax

    torch._dynamo.reset()
    end_iteration = Run.end_iteration

    def watched(run, interval, show):
        """From iteration 21 to 40, in which nothing is logged."""
        end_iteration(run, interval, show)
        if run.iteration == 20:
            torch.cuda.set_sync_debug_mode("error")
            guards.callback(torch.cuda.set_sync_debug_mode, "default")
            guards.enter_context(jax.transfer_guard("disallow"))
        if run.iteration == 40:
            guards.close()

    monkeypatch.setattr(Run, "end_iteration", watched)
    with ExitStack() as guards:
        folder = fasttd3_helpers.train(tmp_path, f"--cuda --compile --amp-dtype {dtype} --total-timesteps 41")
    assert weights(folder)["critic.steps"] > 60
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert not torch._dynamo.utils.counters["graph_break"]


def test_fasttd3_trains_under_torchrun_with_nccl_then_resumes_and_plays(bridge, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    flags = fasttd3_helpers.argv(tmp_path, "--cuda --compile")
    done = python(*torchrun, "--local-addr", "127.0.0.1", fasttd3.__file__, *flags)
    assert done.returncode == 0 and done.stdout.count("device=cuda:0") == 2, done.stderr
    folder = only_run(tmp_path)
    done = python(fasttd3.__file__, "--resume", folder, "--total-timesteps", 24, "--no-compile", "--export-onnx")
    assert done.returncode == 0, done.stderr
    played = json.loads(python(fasttd3.__file__, "--evaluate", folder, "--no-cuda").stdout.splitlines()[-1])
    assert played["eval_return"] == pytest.approx(read_json(folder / "result.json")["eval_return"], rel=1e-3)


def test_with_jax_on_the_cpu_it_warns_and_copies(tmp_path):
    done = python(fasttd3.__file__, *fasttd3_helpers.argv(tmp_path, "--cuda"), JAX_PLATFORMS="cpu")
    assert done.returncode == 0 and done.stderr.count("JAX is on the CPU") == 1, done.stderr
    assert "Copying from cpu to cuda:0" in done.stderr
