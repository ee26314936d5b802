"""The three engines under a Playground task: C MuJoCo, Warp and MJX."""

import os
from unittest import mock

import jax
import mujoco
import numpy as np
import pytest
import torch
from fasttd3_helpers import CPU, tiny_args
from helpers import ROOT, only_run, python, read_json, resume, same_weights, transitions
from mujoco import mjx
from playground_helpers import each_script, tiny
from scripts import quick_for
from test_playground_tasks import TASKS

from cleanrl import fasttd3_playground as fasttd3
from cleanrl import ppo_playground_jax
from cleanrl_utils import jax_setup, machine, playground
from cleanrl_utils.envs import playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.envs.mjx import MjxEnvs

CHEETAH = "--env-id CheetahRun"
# The engines find other contact points on a box, and Go1's model stops the solver after one iteration.
OTHER_CONTACTS = ("Aero", "Apollo", "Berkeley", "G1", "Go1", "Leap")


def make(flags, make_env=fasttd3.make_env):
    return playground_vector.training_envs(make_env, tiny_args(flags), Restarts(), CPU)


def played(task, backend, steps=8, contacts=True, converged=False):
    """The same starts and small random actions on any engine."""
    playground.jax_device(None)
    args = ppo_playground_jax.parse_args(["--env-id", task, "--env-backend", backend])
    env = ppo_playground_jax.make_env(args, False)
    if not contacts:
        env.mj_model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    if converged:
        env.mj_model.opt.iterations = env.mj_model.opt.ls_iterations = 50
        env.unwrapped._mjx_model = mjx.put_model(env.mj_model, impl="jax")
    sim = MjxEnvs(env, args, 16, None, privileged=True)
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (steps, sim.count, sim.action_size)).astype("f")
    return jax.device_get(jax.jit(lambda envs: jax.lax.scan(sim.step, sim.restart(envs), actions)[1])(sim.start(0)))


def gaps(ours, theirs):
    """For the median env: how far its observations and its rewards are apart, as a share of their size."""
    found = []
    for name, axes in (("next_obs", (0, 2)), ("rewards", 0)):
        size = abs(theirs[name]).mean() + 1e-3
        found.append(float(np.median(abs(ours[name] - theirs[name]).mean(axes)) / size))
    return found


def gap(task, contacts=True):
    ours, theirs = (played(task, backend, contacts=contacts, converged=not contacts) for backend in ("mujoco", "jax"))
    jax.clear_caches()
    assert not ours["broken"].any()
    return max(gaps(ours, theirs))


@pytest.mark.parametrize("task", quick_for("CartpoleSwingup", among=TASKS))
def test_c_mujoco_steps_each_task_as_mjx_does(task):
    if task.startswith(OTHER_CONTACTS):
        assert gap(task, contacts=False) < 1e-4
    else:
        assert gap(task) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("task", ["CartpoleSwingup", "CheetahRun"])
def test_warp_steps_as_c_mujoco_does(task):
    assert max(gaps(played(task, "warp"), played(task, "mujoco"))) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("terrain", "limit"), [("Flat", 1e-4), ("Rough", 0.05)])
def test_warp_steps_go1_as_c_mujoco_does_once_the_solver_converges(terrain, limit):
    ours, theirs = (played(f"Go1Joystick{terrain}Terrain", backend, converged=True) for backend in ("warp", "mujoco"))
    assert max(gaps(ours, theirs)) < limit


@pytest.mark.slow
def test_warp_makes_room_and_loses_no_contact():
    roomy = played("WalkerRun", "warp")
    from cleanrl_utils.envs.playground import on_warp

    with mock.patch.dict(on_warp.FIRST_ROOM, contacts=1, constraints=2):
        cramped = played("WalkerRun", "warp")
    assert max(gaps(cramped, roomy)) < 1e-3


@pytest.mark.parametrize(("task", "backend"), [("CartpoleBalance", "jax"), ("CheetahRun", "mujoco")])
def test_auto_takes_the_faster_engine(task, backend):
    assert make(f"--env-id {task}").metadata["setup"]["backend"] == backend


def test_the_number_of_cores_changes_nothing(monkeypatch):
    def on(cores):
        monkeypatch.setattr(machine, "cores", lambda: cores)
        return played("HopperHop", "mujoco", steps=30)

    np.testing.assert_equal(on(1), on(3))


# torch's sums are rounded differently on each number of threads.
WITH_ONE_THREAD_FOR_TORCH = """
import runpy, sys, torch
torch.set_num_threads(1)
torch.set_num_threads = lambda count: None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ppo_playground_jax", "ppo_playground"])
def test_a_seed_gives_the_same_weights_on_one_core_and_on_two(script, tmp_path):
    flags = f"{CHEETAH} --preset fast --total-timesteps 16384 --eval-episodes 0 --no-cuda"
    launcher = [] if script.endswith("_jax") else ["-c", WITH_ONE_THREAD_FOR_TORCH]
    for cores in "12":
        command = [*launcher, ROOT / f"cleanrl/{script}.py", *flags.split(), "--runs-dir", tmp_path / cores]
        python(*command, OMP_NUM_THREADS=cores).check_returncode()
    assert same_weights(*(only_run(tmp_path / cores) for cores in "12"))


def test_a_large_batch_does_not_wait_for_xlas_only_thread(tmp_path):
    flags = "--env-id HumanoidWalk --preset fast --action-repeat 1 --total-timesteps 24576 --eval-episodes 0 --no-cuda"
    script = ROOT / "cleanrl/ppo_playground_jax.py"
    python(script, *flags.split(), "--runs-dir", tmp_path, prefix=("timeout", "-s", "KILL", "300")).check_returncode()


def test_xla_has_no_pool_of_threads_for_mjx_to_deadlock(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "2"})
    jax_setup.configure(False, **playground.PRECISION)
    assert os.environ["PJRT_NPROC"] == "1"


def test_a_change_to_the_mjx_model_reaches_c_mujoco():
    def weightless(args, training):
        env = fasttd3.make_env(args, training)
        env._mjx_model = env.mjx_model.tree_replace({"opt.gravity": 0 * env.mjx_model.opt.gravity})
        return env

    stock = transitions(make("--env-id PendulumSwingup --env-backend mujoco"), 4)
    changed = transitions(make("--env-id PendulumSwingup --env-backend mujoco", weightless), 4)
    assert not torch.allclose(stock["next_obs"][-1], stock["obs"][0])
    assert torch.allclose(changed["next_obs"][-1], changed["obs"][0])


@pytest.mark.parametrize(
    ("task", "along_y", "about_z"),
    [
        ("Brick", 1, 0),
        ("HeavierBrick", 1 / 3, 0),
        ("LopsidedBrick", 1.6, -6),
        ("Brick --use-domain-randomization", 1.6, -6),
    ],
)
@pytest.mark.parametrize("backend", ["mujoco", pytest.param("warp", marks=pytest.mark.slow)])
def test_a_change_to_a_simple_body_takes_effect(backend, task, along_y, about_z):
    """Accelerations. With the centre 0.1 along x, the torque is -0.1, and the moment of inertia is 1 / 60."""
    envs = make(f"--env-id bricks:{task} --env-backend {backend}")
    speeds = transitions(envs, 1)["next_obs"][0, 0]
    assert (speeds / 0.01).tolist() == pytest.approx([0, along_y, 0, 0, 0, about_z], abs=1e-4)


def test_a_simple_body_whose_centre_varies_needs_mjx_if_the_task_has_no_file(capsys):
    envs = make("--env-id bricks:FilelessBrick --use-domain-randomization")
    assert envs.metadata["setup"]["backend"] == "jax"
    assert 'simple="false"' in capsys.readouterr().err


def test_a_simulation_that_c_mujoco_resets_counts_as_broken():
    envs = make(f"{CHEETAH} --max-episode-steps 99")
    envs.reset(seed=0)
    states = envs.envs.states
    data = states.data.replace(qvel=states.data.qvel.at[2].set(9e9))  # a number still, but its acceleration is not
    envs.envs = envs.envs._replace(states=states.replace(data=data))
    assert envs.step(torch.zeros(4, 6))[-1]["nonfinite"].tolist() == [False, False, True, False]


@each_script
def test_a_run_on_c_mujoco_resumes_exactly(script, tmp_path):
    flags = "--env-id own_tasks:Slider --use-domain-randomization --eval-episodes 0"
    whole = tiny(script).train(tmp_path / "whole", flags)
    resume(script, cut := tiny(script).stopped(tmp_path / "cut", flags))
    assert same_weights(whole, cut)


@pytest.mark.parametrize("backend", ["mujoco", pytest.param("warp", marks=pytest.mark.slow)])
def test_seeds_side_by_side_are_the_runs_that_they_would_be_alone(backend, tmp_path):
    flags = f"--env-id own_tasks:Slider --use-domain-randomization --env-backend {backend}"
    _, second = tiny(ppo_playground_jax).train(tmp_path, f"{flags} --num-seeds 2")
    alone = tiny(ppo_playground_jax).train(tmp_path, f"{flags} --seed 2")
    scores = [read_json(folder / "result.json")["eval_return"] for folder in (second, alone)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
