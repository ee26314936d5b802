"""Where a run's numbers go: the TensorBoard file, W&B and the console."""

import json
import math
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cleanrl_utils.errors import UserError
from cleanrl_utils.machine import compile_clock
from cleanrl_utils.storage import DISK_REMEDY, withholding
from cleanrl_utils.storage.event_records import COMPILE_TAG, EPISODES_PREFIX

SECONDS_BETWEEN_LINES = 30  # when the output is a file, not a terminal
_RETURN = "charts/episodic_return"
_SCORED = 100  # episodes


def start_wandb(folder: Path, config: dict[str, Any]) -> Any:
    """The W&B run that mirrors a run folder."""
    import wandb

    args = config["args"]
    shown = withholding.masked(args)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ.setdefault(name, str(folder.resolve() / "wandb"))
    try:
        run = wandb.init(
            project=args["wandb_project_name"],
            entity=args["wandb_entity"],
            name=folder.name,
            id=config["run_id"],
            resume="allow",
            reinit="create_new",  # one process may train several seeds
            dir=folder,
            tags=config.get("tags"),
            settings=wandb.Settings(x_disable_meta=shown != args),  # its metadata has the command line
        )
    except (wandb.Error, ValueError) as error:
        raise UserError(f"--track: {error} Run `wandb login`, or set WANDB_MODE=offline") from None
    run.config.update(
        {**shown, "backend": config.get("backend"), "cleanrl_code": config.get("code")}, allow_val_change=True
    )
    run.define_metric("*", step_metric="global_step")
    return run


def _whole_records(path: Path, size: int) -> int:
    """Where to cut an event file so that it has at most `size` bytes, and does not end in half a record."""
    length = path.stat().st_size
    if size <= length:  # a checkpoint's size is the end of a record
        return size
    end = 0
    with path.open("rb") as file:
        while (after := end + 16 + int.from_bytes(file.read(8), "little")) <= length:  # length, data and two checksums
            end = file.seek(after)
    return end


class Logger:
    """Writes one event file per run. Given a checkpoint, it cuts the file back to that moment, so no step repeats."""

    def __init__(self, folder: Path, config: dict[str, Any], total_steps: int, checkpoint: dict | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.wandb = start_wandb(folder, config) if config["args"]["track"] else None
        fresh = {"file": f"events.out.tfevents.{int(time.time())}", "size": 0, "seconds": 0.0, "returns": []}
        saved: Any = checkpoint["log"] if checkpoint else fresh
        step = checkpoint["step"] if checkpoint else 0
        self.total_steps = total_steps
        self.unsent: dict[str, list[tuple[int, float]]] = {}  # by tag, (step, value) of episodes that W&B lacks
        self.last_episode = step
        self.last_step = step
        self.bar: tqdm | None = None
        self.returns: deque[float] = deque(saved["returns"], maxlen=_SCORED)
        self.started, self.last_line = time.monotonic() - saved["seconds"], -math.inf
        self.compile_origin = compile_clock.seconds() - saved.get("compile_seconds", 0.0)
        self.compile_logged = 0.0
        self.event = event_pb2.Event
        self.path = folder / Path(saved["file"]).name
        with self._writing():
            self.file = self.path.open("ab")
            self.file.seek(self.file.truncate(_whole_records(self.path, saved["size"])))
        self.records = RecordWriter(self.file)
        if self.file.tell():  # marks the pause, which readers leave out of the elapsed time
            self._write(step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
            return
        self._write(0, file_version="brain.Event:2")
        table = "|param|value|\n|-|-|\n" + "\n".join(f"|{key}|{value}|" for key, value in config["args"].items())
        text = {"dtype": "DT_STRING", "string_val": [table.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._write(
            0, summary={"value": [{"tag": "hyperparameters/text_summary", "tensor": text, "metadata": metadata}]}
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write {self.path} ({error.strerror}); {DISK_REMEDY}") from None

    def _write(self, step: int, **content: Any) -> None:
        with self._writing():
            self.records.write(self.event(wall_time=time.time(), step=step, **content).SerializeToString())

    def seconds(self) -> float:
        """Time spent in this run, before and after any resume."""
        return time.monotonic() - self.started

    def compile_seconds(self) -> float:
        """The part of `seconds` that went on compiling."""
        return compile_clock.seconds() - self.compile_origin

    def train_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write_scalars(step, values)
        if self.wandb:
            self._mirror(step, values)

    def _write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.last_step = step
        self._write_compile_time()
        self._write(step, summary={"value": [{"tag": tag, "simple_value": float(x)} for tag, x in values.items()]})

    def _write_compile_time(self) -> None:
        if (total := self.compile_seconds()) != self.compile_logged:
            self.compile_logged = total
            self._write(self.last_step, summary={"value": [{"tag": COMPILE_TAG, "simple_value": total}]})

    def _mirror(self, step: int, values: Mapping[str, float]) -> None:
        """One row for W&B, with the mean of the episodes since the last. A row takes half a millisecond to send."""
        row: dict[str, Any] = {COMPILE_TAG: self.compile_seconds()}
        for tag, points in self.unsent.items():
            row[tag] = statistics.fmean(value for _, value in points)
            last = points[-_SCORED:] if tag == _RETURN else []
            row[EPISODES_PREFIX + tag] = json.dumps({"count": len(points), "last": last})
        self.unsent.clear()
        assert self.wandb
        self.wandb.log({**row, **values, "global_step": step})

    def episode(self, step: int, episodic_return: float, length: int, more: Mapping[str, float] | None = None) -> None:
        self.returns.append(episodic_return)
        values = {_RETURN: episodic_return, "charts/episodic_length": length, **(more or {})}
        self._write_scalars(step, values)
        if self.wandb:
            self.last_episode = step
            for tag, value in values.items():
                self.unsent.setdefault(tag, []).append((int(step), float(value)))

    def progress(self, step: int) -> None:
        """Move the bar on a terminal. In a log file, print a plain line now and then."""
        with self._writing():
            self.file.flush()
        score = f"{self.train_return():.1f}" if self.returns else "none yet"
        if sys.stderr.isatty():
            if self.bar is None:  # made after the first update, so that compiling does not distort the time left
                self.bar = tqdm(total=self.total_steps, initial=step, unit="step", unit_scale=True, dynamic_ncols=True)
            self.bar.set_postfix_str(f"return {score}", refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES or step >= self.total_steps:
            self.last_line = time.monotonic()
            print(f"global_step={step}, episodic_return={score}, SPS: {int(step / self.seconds())}", flush=True)

    def state(self) -> dict[str, Any]:
        """Put the log on disk, and return what a checkpoint needs in order to continue it."""
        self._write_compile_time()
        with self._writing():
            self.file.flush()
            os.fsync(self.file.fileno())
        times = {"seconds": self.seconds(), "compile_seconds": self.compile_seconds()}
        return {"file": Path(self.file.name).name, "size": self.file.tell(), "returns": list(self.returns), **times}

    def close(self) -> None:
        with suppress(OSError):  # whatever matters was flushed by a checkpoint or the result
            self.file.close()
        if self.bar is not None:
            self.bar.close()
        if self.wandb:
            if self.unsent:
                self._mirror(self.last_episode, {})
            self.wandb.finish(exit_code=int(sys.exc_info()[0] is not None))
