"""One item's process: `python -m benchmark.gpu.worker ITEM FOLDER CUDA`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from benchmark.gpu.items import ITEMS, Item
from cleanrl_utils import storage


class Job:
    """What a measure is given."""

    def __init__(self, item: Item, folder: Path, cuda: bool) -> None:
        self.item = item
        self.folder = folder
        self.cuda = cuda
        self.flags = f"{item.flags} {'' if cuda else item.tiny} --cuda {cuda}".split()
        self.lengths = item.lengths if cuda else item.tiny_lengths or item.lengths
        self.timed_seconds = 8 if cuda else 0.5  # for a rate

    @property
    def script(self) -> Any:
        return importlib.import_module(f"cleanrl.{self.item.script}")

    def train(self, runs: Path, more: str = "") -> Path:
        folder = self.script.train(self.script.parse_args([*self.flags, "--runs-dir", str(runs), *more.split()]))
        return Path(folder[0] if isinstance(folder, list) else folder)

    def take_turn(self) -> float:
        """Wait until the card is free. Returns the seconds that are then left."""
        (self.folder / "ready").touch()
        return float(sys.stdin.readline())

    def require_gpu(self, run: Any, flags: str = "") -> None:
        """`run` is a `Run`, or what one has recorded of its devices."""
        setup = run if isinstance(run, dict) else run.setup | (run.envs.metadata["setup"] if run.envs else {})
        devices = ", ".join(str(setup[key]) for key in ("device", "jax_device") if key in setup)
        if self.cuda and "--no-cuda" not in flags and "cpu" in devices.lower():
            raise RuntimeError(f"it ran on {devices}")


def main(name: str, folder: Path, cuda: bool) -> None:
    from benchmark.gpu import checks, measures

    item = ITEMS[name]
    measure = getattr(checks, item.measure, None) or getattr(measures, item.measure)
    storage.write_json(folder / "outcome.json", measure(Job(item, folder, cuda)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "True")
