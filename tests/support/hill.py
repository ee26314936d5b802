"""A DOUBLE of a training script, for the tuner's tests: its curve is known, and it takes no time.

It has the scripts' own command line and run folder. Its return rises in 20 steps to 100 - (x - 3)^2 + seed % 2, times
the number in its env id.
"""

import math
import resource
import signal
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

from cleanrl_utils import cli, flags
from cleanrl_utils.storage import run_folder
from cleanrl_utils.training import folder

MISHAPS = {  # each happens once
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
    "full": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900)),
}


@dataclass
class Args:
    env_id: str = "Hill-1"
    seed: int = 1
    exp_name: str = "hill"
    runs_dir: str = "runs"
    resume: str | None = None
    evaluate: str | None = None
    render: bool = False
    track: bool = False
    save_model: bool = True
    x: Annotated[float, flags.Alias("position")] = 0.0
    gamma: float = 0.99
    count: int = 4
    sizes: list[int] = field(default_factory=lambda: [8])
    anneal: bool = True
    mishap: str = "none"
    pause: float = 0.0  # seconds a step
    gate: str | None = None  # after step 15, wait until this file exists

    def check(self):
        pass


def train(args):
    if args.mishap == "crash":
        sys.exit("it broke")
    if args.mishap in MISHAPS and not Path("happened").exists():
        Path("happened").touch()
        MISHAPS[args.mishap]()
    height = (100 - (args.x - 3) ** 2 + args.seed % 2) * float(args.env_id.rpartition("-")[2])
    script = Path(__file__)
    with (
        folder.locked(flags.Settings.of(args), script, 20) as path,
        folder.opened(path, asdict(args), "hill", script, 20, {}) as run,
    ):
        step = run_folder.read(Path(args.resume), "checkpoint")["step"] if args.resume else 0
        run.save(step, {}, {})
        while step < 20 and not run.stop_signal:
            assert run.logger.seconds() < 90, "nobody opened the gate"
            if step < 15 or not args.gate or Path(args.gate).exists():
                step += 1
                run.logger.scalars(step, {"eval/score": math.nan if args.mishap == "nan" else height * step / 20})
                run.logger.state()
            time.sleep(args.pause or 0.001)
        run.save(step, {}, {})
        if step == 20:
            run.finish(step, height)


if __name__ == "__main__":
    cli.main(lambda: cli.parse_args(Args, None, "hill", lambda args: {}, __doc__), train, print)
