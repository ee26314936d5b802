"""All 54 of Playground's tasks, against the table that the docs are drawn from."""

import csv

import jax
import numpy as np
import pytest
from helpers import ROOT, scalars, weights
from playground_helpers import each_script, tiny
from scripts import quick_for

from cleanrl import ppo_playground_jax
from cleanrl_utils import playground
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjx import MjxEnvs

with (ROOT / "benchmark/playground_tasks.csv").open() as file:
    TASKS = {row["env_id"]: row for row in csv.DictReader(file)}


def test_the_table_lists_every_task():
    playground.jax_device(None)
    from mujoco_playground import registry

    assert sorted(TASKS) == sorted(registry.ALL_ENVS) and len(TASKS) == 54


@pytest.mark.parametrize("task", quick_for(*list(TASKS)[::4], among=TASKS))
def test_shapes(task):
    """Traces a step of the real task."""
    args = tiny(ppo_playground_jax).args(f"--env-id {task}")
    args.max_episode_steps, args.use_domain_randomization = None, (row := TASKS[task])["randomiser"] == "yes"
    sim = MjxEnvs(ppo_playground_jax.make_env(args, True), args, 4, Restarts(), privileged=True)
    _, step = jax.eval_shape(sim.step, sim.start(1), np.zeros((4, sim.action_size), "f"))
    sizes = sim.obs_size, step["next_obs"].shape[1], sim.action_size, sim.time_limit
    assert sizes == tuple(int(row[name]) for name in ("observations", "privileged", "actions", "time_limit"))
    assert step["rewards"].shape == step["ended"].shape == (4,)
    assert bool(playground.randomiser(task)) == (row["randomiser"] == "yes")


def check_run(folder):
    """96 transitions in 4 envs with a time limit of at most 5."""
    assert len(scalars(folder, "charts/episodic_return")) >= 16
    assert scalars(folder, "charts/nonfinite_resets")[-1] == (96, 0)
    assert all(np.isfinite(x).all() for x in weights(folder).values())
    assert any(x.any() for name, x in weights(folder).items() if ".mu." in name or ".first." in name)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_passes_episode_ends_and_takes_finite_updates(task, tmp_path):
    flags = "--use-domain-randomization" if TASKS[task]["randomiser"] == "yes" else ""
    check_run(tiny(ppo_playground_jax).train(tmp_path, f"--env-id {task} --eval-episodes 0 {flags}"))
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--env-backend warp", "--env-id Go1Getup --use-domain-randomization"])
@each_script
def test_warp_and_randomised_models(script, flags, tmp_path):
    check_run(tiny(script).train(tmp_path, f"{flags} --eval-episodes 0"))
