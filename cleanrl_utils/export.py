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

from cleanrl_utils import storage
from cleanrl_utils.errors import UserError
from cleanrl_utils.storage import run_spaces

_EXAMPLES = 16  # on which a file with images is checked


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
def checking_video(flag: str = "--capture-video") -> Iterator[None]:
    """Around a trial rendering. A missing GL library surfaces as almost any exception, so all are caught."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) and "GL" not in str(error):
            raise
        raise UserError(
            f"{flag} cannot render ({str(error)[:200]}). MuJoCo needs EGL: "
            "`apt install libegl1 libgl1-mesa-dri`, and leave MUJOCO_GL unset"
        ) from None


def write_onnx(policy: Any, observations: np.ndarray, path: Path, about: dict[str, Any] | None = None) -> None:
    """Export a torch module from `observation` to `action`, for any batch size.

    A policy with memory also maps `state` to `next_state`, and one that was trained with masks takes `action_mask`.
    The file is written only if onnxruntime gives the module's own actions on `observations` (two rows or more).
    Each entry of `about` goes into its metadata, as JSON.
    """
    import torch

    inputs = {"observation": torch.as_tensor(observations, dtype=torch.float32)}
    rng = np.random.default_rng(0)
    if remembers := hasattr(policy, "state_size"):
        inputs["state"] = torch.tensor(rng.uniform(-1, 1, (len(observations), policy.state_size)), dtype=torch.float32)
    if (spaces := _recorded(path)) and spaces.get("masked"):
        inputs["action_mask"] = torch.tensor(rng.random((len(observations), np.sum(spaces["action"]["classes"]))) < 0.7)
    _export(policy, inputs, ["action", "next_state"] if remembers else ["action"], path, about)


def _export(policy: Any, inputs: dict[str, Any], outputs: list[str], path: Path, about: dict[str, Any] | None) -> None:
    import torch

    batched = torch.export.ShapesCollection()
    for tensor in inputs.values():
        batched[tensor] = {0: "batch"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            policy.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=batched.dynamic_shapes(policy, tuple(inputs.values())),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in (about or {}).items()})
    results = policy(*inputs.values())
    expected = [x.detach().numpy() for x in (results if len(outputs) > 1 else [results])]
    _write_checked(program.model_proto, {name: x.numpy() for name, x in inputs.items()}, expected, path)


def _recorded(path: Path) -> run_spaces.Spaces | None:
    return run_spaces.of_run(path.parent) if (path.parent / "config.json").exists() else None


def _write_checked(proto: Any, inputs: dict[str, np.ndarray], expected: list[np.ndarray], path: Path) -> None:
    import onnxruntime

    for node in proto.graph.node:
        del node.metadata_props[:]  # a stack trace, with this machine's paths
    if spaces := _recorded(path):
        proto.metadata_props.add(key="spaces", value=json.dumps(spaces))
    model = proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    pairs = zip(session.run(None, inputs), expected, strict=True)
    if not all(np.allclose(theirs, ours, rtol=1e-3, atol=1e-4) for theirs, ours in pairs):
        raise UserError("--export-onnx: onnxruntime disagrees with the policy; look for an operator that ONNX lacks")
    with storage.replacing(path) as file:
        file.write(model)


def write_policy(policy: Any, mean: Any, var: Any, folder: Path, about: dict[str, Any] | None = None) -> None:
    """Write a run's policy.onnx, and check it on observations with this mean and variance."""
    examples = np.random.default_rng(0).normal(mean.cpu().numpy(), var.sqrt().cpu().numpy(), (64, len(mean)))
    write_onnx(copy.deepcopy(policy).cpu(), examples, folder / "policy.onnx", about)


def write_by_parts(policy: Any, folder: Path) -> None:
    """Write a policy.onnx with an input for each part of the observation, in the env's own shape and type.

    `policy` takes them flattened. Its `state` and `action_mask` are as in `write_onnx`, but a part keeps its name, and
    any other input or output of that name gains an underscore.
    """
    import torch

    spaces: Any = run_spaces.of_run(folder)
    rng = np.random.default_rng(0)
    names = [run_spaces.short_name(part["keys"]) for part in spaces["observation"]]
    described = zip(names, spaces["observation"], spaces["dtypes"], spaces["images"], strict=True)
    inputs = {name: torch.from_numpy(_examples(rng, *about)) for name, *about in described}
    floats = torch.float64 if "float64" in spaces["dtypes"] else torch.float32
    state, *outputs = (name + "_" * (name in names) for name in ("state", "action", "next_state"))
    if remembers := hasattr(policy, "state_size"):
        inputs[state] = torch.tensor(rng.integers(2, size=(_EXAMPLES, policy.state_size)), dtype=floats)
    if spaces.get("masked") and "action_mask" not in inputs:
        inputs["action_mask"] = torch.tensor(rng.random((_EXAMPLES, np.sum(spaces["action"]["classes"]))) < 0.7)

    class ByParts(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.policy = copy.deepcopy(policy).cpu()

        def forward(self, *given: Any) -> Any:
            named = dict(zip(inputs, given, strict=True))
            columns = [_flat(named[name], part) for name, part in zip(names, spaces["observation"], strict=True)]
            more = {"state": named[state]} if remembers else {}
            if spaces.get("masked"):
                more["mask"] = named["action_mask"].flatten(1).bool()
            results = self.policy(torch.cat([column.to(floats) for column in columns], 1), **more)
            actions = _as_actions(results[0] if remembers else results, spaces["action"])
            return (actions, results[1]) if remembers else actions

    _export(ByParts(), inputs, outputs[: 1 + remembers], folder / "policy.onnx", None)


def _examples(rng: np.random.Generator, part: run_spaces.Part, dtype: str, image: Any) -> np.ndarray:
    if "classes" in part:
        values = part["start"] + rng.integers(part["classes"], size=(_EXAMPLES, len(part["classes"])))
        return values.reshape(_EXAMPLES, *part["shape"]).astype(dtype)
    low, high = image["bounds"] if image else (0, 1)
    numbers = rng.uniform(low, high, (_EXAMPLES, *part["shape"]))
    return (numbers if np.dtype(dtype).kind == "f" else np.rint(numbers)).astype(dtype)


def _flat(values: Any, part: run_spaces.Part) -> Any:
    """As Gymnasium flattens it."""
    rows = values.reshape(values.shape[0], -1)
    if "classes" not in part:
        return rows
    owners = np.repeat(np.arange(len(part["classes"])), part["classes"]).tolist()
    meanings = [first + i for first, count in zip(part["start"], part["classes"], strict=True) for i in range(count)]
    return (whole := rows.long())[:, owners] == whole.new_tensor(meanings)


def _as_actions(outputs: Any, action: dict[str, Any]) -> Any:
    import torch

    is_rounded = outputs.is_floating_point() and np.dtype(action["dtype"]).kind != "f"
    return (outputs.round() if is_rounded else outputs).to(getattr(torch, action["dtype"])).view(-1, *action["shape"])


def write_function(act: Callable[[Any], Any], mean: Any, var: Any, folder: Path) -> None:
    """The same for a JAX function of a batch of flattened observations."""
    from jax2onnx import to_onnx

    spaces = run_spaces.of_run(folder)
    assert spaces
    examples = np.random.default_rng(0).normal(mean, np.sqrt(var), (64, spaces["obs_size"])).astype(np.float32)
    expected = np.asarray(act(examples))
    with warnings.catch_warnings(action="ignore"):
        shapes = [("batch", spaces["obs_size"])]
        proto = to_onnx(lambda obs: act(obs), shapes, input_names=["observation"], output_names=["action"])
    _write_checked(proto, {"observation": examples}, [expected], folder / "policy.onnx")
