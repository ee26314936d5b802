"""Writing a video or an ONNX file."""

import copy
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import _spaces, storage
from cleanrl_utils.errors import UserError, require_extra


@contextmanager
def video(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB frame to an MP4. Frames stream to the encoder; none is kept in memory."""
    import imageio.v2 as imageio

    partial = path.with_name(f".partial-{path.name}")  # an earlier video stays until this one is whole
    try:
        path.parent.mkdir(exist_ok=True)
        partial.touch()
    except OSError as error:
        raise UserError(f"--capture-video cannot write {path} ({error.strerror}); copy the run elsewhere") from None
    try:
        with imageio.get_writer(partial, fps=fps, macro_block_size=2, ffmpeg_log_level="error") as writer:
            yield writer.append_data
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def checking_video() -> Iterator[None]:
    """Around a trial rendering. A missing GL library surfaces as almost any exception, so all are caught."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) and "GL" not in str(error):
            raise
        raise UserError(
            f"--capture-video cannot render ({str(error)[:200]}). MuJoCo needs EGL: "
            "`apt install libegl1 libgl1-mesa-dri`, and leave MUJOCO_GL unset"
        ) from None


def require_onnx() -> None:
    require_extra("--export-onnx", "onnx", "onnx", "onnxscript", "onnxruntime")


def write_onnx(policy: Any, observations: np.ndarray, path: Path) -> None:
    """Export a torch module from `observation` to `action`, for any batch size.

    The file is written only if onnxruntime gives the module's own actions on `observations` (two rows or more).
    """
    import torch

    example = torch.as_tensor(observations, dtype=torch.float32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            policy.eval(),
            (example,),
            input_names=["observation"],
            output_names=["action"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    _write_checked(program.model_proto, example.numpy(), policy(example).detach().numpy(), path)


def _write_checked(proto: Any, observations: np.ndarray, expected: np.ndarray, path: Path) -> None:
    import onnxruntime

    for node in proto.graph.node:
        del node.metadata_props[:]  # a stack trace, with this machine's paths
    if (path.parent / "config.json").exists() and (spaces := _spaces.of_run(path.parent)):
        proto.metadata_props.add(key="spaces", value=json.dumps(spaces))
    model = proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (actions,) = session.run(None, {"observation": observations})
    if not np.allclose(actions, expected, rtol=1e-3, atol=1e-4):
        raise UserError("--export-onnx: onnxruntime disagrees with the policy; look for an operator that ONNX lacks")
    with storage.replacing(path) as file:
        file.write(model)


def write_policy(policy: Any, mean: Any, var: Any, folder: Path) -> None:
    """Write a run's policy.onnx, and check it on observations with this mean and variance."""
    examples = np.random.default_rng(0).normal(mean.cpu().numpy(), var.sqrt().cpu().numpy(), (64, len(mean)))
    write_onnx(copy.deepcopy(policy).cpu(), examples, folder / "policy.onnx")


def write_function(act: Callable[[Any], Any], mean: Any, var: Any, folder: Path) -> None:
    """The same for a JAX function of a batch of flattened observations."""
    from jax2onnx import to_onnx

    spaces = _spaces.of_run(folder)
    assert spaces
    examples = np.random.default_rng(0).normal(mean, np.sqrt(var), (64, spaces["obs_size"])).astype(np.float32)
    expected = np.asarray(act(examples))
    with warnings.catch_warnings(action="ignore"):
        shapes = [("batch", spaces["obs_size"])]
        proto = to_onnx(lambda obs: act(obs), shapes, input_names=["observation"], output_names=["action"])
    _write_checked(proto, examples, expected, folder / "policy.onnx")
