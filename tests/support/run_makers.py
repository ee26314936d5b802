"""Run folders with chosen curves, in the layouts that rlops reads."""

import json
import uuid

from cleanrl_utils.training.logger import Logger


def own_run(
    root,
    name,
    env_id,
    seed,
    values,
    *,
    steps=None,
    finished=True,
    tags=(),
    stamp=1,
    backend="gymnasium",
    metric="charts/episodic_return",
    code=None,
    **args,
):
    """A folder of this project's, written by its own logger. One point every ten steps unless `steps` says where."""
    folder = root / f"{env_id.replace('/', '-')}__{name.replace('/', '-')}__{seed}__{stamp}"
    folder.mkdir(parents=True)
    steps = list(range(10, 10 * len(values) + 1, 10)) if steps is None else steps
    config = {
        **{"format_version": 1, "algorithm": "ppo", "script": "ppo.py", "run_id": uuid.uuid4().hex, "run_key": None},
        **{"tags": list(tags), "backend": backend, "device": "cpu", "code": code},
        "args": {"exp_name": name, "env_id": env_id, "seed": seed, "track": False, **args},
    }
    logger = Logger(folder, config, steps[-1], None)
    for step, value in zip(steps, values, strict=True):
        logger.scalars(int(step), {metric: value})
    logger.close()
    (folder / ".lock").touch()
    (folder / "ppo.py").write_text("raise SystemExit('a record, which no tool runs')")
    (folder / "config.json").write_text(json.dumps(config))
    if finished:
        (folder / "result.json").write_text(json.dumps({"steps": int(steps[-1]), "seconds": 60.0 * seed}))
    return folder


def foreign_run(folder, tag, values, first_step=10, stride=10, **settings):
    """A folder written by torch's SummaryWriter: with CleanRL's table if there are settings, else as SB3 leaves it."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        if settings:
            rows = "\n".join(f"|{key}|{value}|" for key, value in settings.items())
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
        for index, value in enumerate(values):
            writer.add_scalar(tag, value, first_step + stride * index)
    return folder
