"""torch.compile's settings, chosen for a quick start and for little work around each call."""

import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from cleanrl_utils import machine, processor


def set_up() -> None:
    """Call this before torch's compiler is first imported. A user's variables always win."""
    cache = machine.cache_dir("torch")
    with suppress(OSError):  # with a read-only home, torch falls back on the temporary folder
        cache.mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    if sys.platform == "linux" and platform.machine() == "x86_64":
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares a trial build, which any g++ for torch passes

    import torch._dynamo

    torch._dynamo.config.trace_autograd_ops = True
    torch._dynamo.config.enable_aot_compile = True  # off by default in torch 2.11


def _cpu_options(bf16: bool = False) -> dict[str, Any]:
    from cleanrl_utils._cpu_graph import CpuPass

    options: dict[str, Any] = {
        "post_grad_custom_post_pass": CpuPass(bf16, processor.prefers_onednn()),
        "cpp.use_decompose_tanh": True,  # by way of exp, which is twice as fast
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
        "size_asserts": False,
        "use_joint_graph_passes": False,  # loading their patterns, which are for attention, takes seconds
    }
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        options["compile_threads"] = min(machine.cores(), 4)  # each runs a g++ of some 300 MB
    return options


def compile_graph(
    function: Callable[..., Any], mode: str | None, bf16: bool = False, dynamic: bool | None = False
) -> Callable[..., Any]:
    """`mode` is for a GPU, where torch compiles in worker processes, one for each core. On a CPU it is None."""
    set_up()
    if mode:
        return torch.compile(function, dynamic=dynamic, mode=mode)
    return torch.compile(function, dynamic=dynamic, options=_cpu_options(bf16))


def compile_unchecked(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
    """A small CPU function, for `inputs` and others like them, without torch's checks on each call."""
    set_up()
    from torch._dynamo.aot_compile_types import SerializableCallable
    from torch._inductor.compile_fx import compile_fx

    options = _cpu_options()
    options["cpp.threads"] = 1  # a second would spin afterwards, on a core that the simulator needs

    def backend(graph: Any, examples: Any) -> Any:
        """Inductor with its caches, which `aot_compile` turns off for the sake of a file that is not wanted here."""
        with torch._functorch.config.patch(
            bypass_autograd_cache_key=False, bundled_autograd_cache=False, strict_autograd_cache=False
        ):
            kernels: Any = compile_fx(graph, examples, config_patches=options)
        methods = dict.fromkeys(SerializableCallable.__abstractmethods__) | {"__call__": staticmethod(kernels)}
        return type("Kernels", (SerializableCallable,), methods)()

    traced: Any = torch.compile(function, dynamic=False, fullgraph=True, backend=backend)
    try:
        compiled = traced.aot_compile((inputs, {}))
    except (RuntimeError, AttributeError) as error:  # an edited function may need a graph break
        reason = str(error).partition("\n")[0][:100]
        print(f"{function.__name__} is not one graph ({reason}): slower.", file=sys.stderr)
        return compile_graph(function, None)
    compiled.disable_guard_check()
    return compiled
