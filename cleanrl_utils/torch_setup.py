"""One call that makes the machine ready for a torch script."""

import sys
import warnings
from typing import Any

import numpy as np
import torch

from cleanrl_utils import distributed, machine
from cleanrl_utils.errors import require_extra
from cleanrl_utils.flags import Settings
from cleanrl_utils.machine import processor

# On a GPU, torch advises against what the scripts choose: exact float32, small softmaxes, and an LSTM cell's weights.
_ADVICE = r"\s*(TensorFloat32 tensor cores|Online softmax is disabled|RNN module weights are not part)"


def set_up(
    args: Any, work: int | None = None, hashed_seed: bool = False, tf32: bool = False, draws: bool = False
) -> torch.device:
    """Choose the device, threads and precision, seed every generator, and check the tools that the flags ask for.

    `work` is a batch's size times a layer's width: small products gain nothing from more threads. `hashed_seed` gives
    torch a seed of its own in each of torchrun's processes. `tf32` allows a GPU's coarser float32 products.
    `draws` says that the env may need GL for its observations.
    """
    settings = Settings.of(args)
    if draws:
        machine.choose_gl(True, settings.render)
    machine.set_up(settings)
    if settings.export_onnx:
        require_extra("--export-onnx", "onnx", "onnx", "onnxscript", "onnxruntime")
    device = distributed.choose_device(settings.cuda, settings.device_rank)
    if settings.bf16:
        args.bf16 = processor.can_use_bf16(settings, device.type == "cpu", settings.compile and machine.can_compile())
    if device.type == "cuda" and work is not None and work < 32768 and not settings.evaluate:
        print("With networks and batches this small, the CPU may be faster: try --no-cuda.", file=sys.stderr)
    torch.set_num_threads(machine.cores() if work is None else max(1, min(machine.cores(), work // 32768)))
    torch.set_float32_matmul_precision("high" if tf32 and device.type == "cuda" else "highest")
    warnings.filterwarnings("ignore", _ADVICE, UserWarning)
    torch.backends.cudnn.deterministic = settings.torch_deterministic
    hashed = np.random.SeedSequence([settings.seed, machine.rank()]).generate_state(1)[0]
    torch.manual_seed(int(hashed) if hashed_seed else settings.seed)
    return device
