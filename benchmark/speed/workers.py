"""A slow Python env with and without worker processes."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmark.speed.measuring import logged_marks, run_process, write_table

ROOT = Path(__file__).parents[2]
FLAGS = "--num-envs 8 --num-steps 64 --num-minibatches 8 --total-timesteps 1536 --eval-episodes 0 --no-cuda"


def steps_per_second(env_id: str, flags: str) -> float:
    script = ROOT / "cleanrl/rpo_continuous_action.py"
    with tempfile.TemporaryDirectory() as runs:
        words = [
            "--env-id",
            env_id,
            "--env-kwargs",
            "seconds=0.005",
            *FLAGS.split(),
            *flags.split(),
            "--runs-dir",
            runs,
        ]
        run_process([sys.executable, str(script), *words], PYTHONPATH=str(ROOT))
        (began, first), *_, (ended, last) = logged_marks(next(Path(runs).iterdir()))
    return (last - first) / (ended - began)


def main(env_id: str, rounds: int, output: Path) -> None:
    pairs = [(steps_per_second(env_id, "--num-workers 0"), steps_per_second(env_id, "")) for _ in range(rounds)]
    alone, shared = map(statistics.median, zip(*pairs, strict=True))
    row = {"one_process": round(alone), "default": round(shared), "ratio": round(shared / alone, 2)}
    write_table([row], output / "speed_workers.csv", "Steps per second")
