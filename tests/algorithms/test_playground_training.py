"""Whole runs of Playground's PPO and SAC, and the envs that are compiled into the JAX script."""

import json
import re
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    ROOT,
    Launcher,
    evaluate,
    only_run,
    python,
    read_json,
    resume,
    same_weights,
    scalars,
    stopping,
    weights,
    without_replay,
)
from playground_helpers import ENVS, TINY, each_script, each_torch_script, tiny

from cleanrl import ppo_playground as ppo
from cleanrl import ppo_playground_jax as ppo_jax
from cleanrl import ppo_playground_slm_lab as slm_lab
from cleanrl import sac_playground as sac
from cleanrl_utils import enjoy, policy, storage
from cleanrl_utils.errors import UserError


@each_script
def test_resuming_is_exact_and_evaluation_changes_nothing(script, tmp_path):
    flags = "--env-id playground/CartpoleBalance"
    cut = tiny(script).stopped(tmp_path / "cut", f"{flags} --eval-episodes 0")
    resume(script, cut)
    whole = tiny(script).train(tmp_path, f"{flags} --eval-interval 24 --eval-episodes 6")
    episodes = scalars(whole, "charts/episodic_return")
    assert same_weights(cut, whole) and scalars(cut, "charts/episodic_return") == episodes
    assert [step for step, _ in episodes] == [20 * i - j for i in (1, 2, 3, 4) for j in (3, 2, 1, 0)]
    assert all(3 < score <= 5 for _, score in episodes)  # unscaled
    assert [step for step, _ in scalars(whole, "eval/episodic_return")] == [24, 48, 72, 96]
    played = evaluate(script, whole)
    assert (played["eval_return"], played["episodes"]) == (read_json(whole / "result.json")["eval_return"], 6)


@pytest.mark.slow
def test_the_compiled_envs_keep_the_last_observation_start_afresh_and_recover_from_nan():
    ppo_jax.jax_setup.set_up(args := tiny(ppo_jax).args())
    sim, steps = ppo_jax.MjxEnvs(ppo_jax.make_env(args, True), args, 4, ppo_jax.Restarts(0.25, False, 2), False), []
    sim.compile_physics()
    envs, actions, bare = sim.start(1), np.full((4, 1), 0.5, "f"), jax.jit(jax.vmap(sim.task.step))
    for t in range(10):
        envs = sim.restart(envs)
        if t == 6:
            qvel = envs.states.data.qvel.at[1].set(np.nan)
            envs = envs._replace(states=envs.states.tree_replace({"data.qvel": qvel}))
        obs, expected = envs.states.obs, bare(envs.states, actions).obs
        envs, step = sim.step(envs, actions)
        np.testing.assert_allclose(
            step["next_obs"], np.where(np.isnan(expected).any(1)[:, None], obs, expected), atol=1e-6
        )
        steps.append(step | {"obs": obs})
    steps = jax.tree.map(lambda *x: np.stack(x), *steps)
    assert [np.flatnonzero(x).tolist() for x in steps["ended"].T] == [[4, 9], [4, 6], [4, 9], [1, 3, 5, 7, 9]]
    assert steps["scored"].sum(0).tolist() == [2, 1, 2, 0] and not steps["terminated"].any()
    assert steps["broken"].sum() == 1 and np.isfinite(steps["returns"]).all()
    assert len(np.unique(steps["obs"][steps["lengths"] == 1], axis=0)) == 2 + 3 + 2 + 5


@pytest.mark.slow
def test_seeds_in_one_process_are_ordinary_independent_runs_that_resume_together(tmp_path, monkeypatch):
    flags = "--num-seeds 2 --seed 9 --eval-episodes 0"
    whole, alone = (
        tiny(ppo_jax).train(tmp_path / "whole", flags),
        tiny(ppo_jax).train(tmp_path, "--seed 10 --eval-episodes 0"),
    )
    for name, array in weights(alone).items():
        np.testing.assert_allclose(weights(whole[1])[name], array, atol=1e-4, rtol=1e-3)
    assert not same_weights(*whole) and [read_json(x / "config.json")["args"]["seed"] for x in whole] == [9, 10]
    monkeypatch.setenv("CLEANRL_RUN_KEY", "one")
    with stopping(2):
        tiny(ppo_jax).train(tmp_path / "cut", flags)
    cut = tiny(ppo_jax).train(tmp_path / "cut", flags)
    assert len(list((tmp_path / "cut").iterdir())) == 2 and all(map(same_weights, cut, whole))
    moved = whole[1].rename(tmp_path / "moved")
    assert resume(ppo_jax, moved, "--total-timesteps 120") == [moved]


def test_the_jax_script_starts_without_torch():
    python("-c", "import sys, cleanrl.ppo_playground_jax; assert 'torch' not in sys.modules").check_returncode()


ON_TWO_DEVICES = """
import sys, jax, numpy as np
from cleanrl import ppo_playground_jax as ppo

def checked(replicas, learning_rate, step=ppo.Replicas.step):
    results = step(replicas, learning_rate)
    assert all(len(x) == 2 and (x[0] == x[1]).all() for x in map(np.array, jax.tree.leaves(replicas.state.agent)))
    return results

ppo.Replicas.step = checked
ppo.train(ppo.parse_args())
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_one_seed_shards_over_two_devices_without_torch_and_resumes_on_one(tmp_path, capsys):
    done = python(
        "-c",
        ON_TWO_DEVICES,
        *tiny(ppo_jax).argv(tmp_path, "--eval-episodes 0"),
        JAX_NUM_CPU_DEVICES="2",
        OMP_NUM_THREADS="2",
    )
    assert done.returncode == 0 and "device=cpu:0,cpu:1" in done.stdout, done.stderr
    folder = only_run(tmp_path)
    state = storage.load_tree(folder / "checkpoint.npz")["state"]
    assert len(np.unique(state["own"]["0.states.obs"].reshape(2 * 2, -1), axis=0)) == 4
    assert state["modules"]["moments.samples"] == 96 and len(scalars(folder, "charts/episodic_return")) == 16
    resume(ppo_jax, folder, "--total-timesteps 120")
    assert "number of devices has changed" in capsys.readouterr().out


@pytest.mark.slow
@each_script
def test_compiled_training_matches_eager(script, tmp_path):
    flags = "--eval-episodes 0 --total-timesteps 264" if script is sac else "--eval-episodes 0 --total-timesteps 120"
    eager, compiled = (
        weights(tiny(script).train(tmp_path, f"{flags} {mode}")) for mode in ("--no-compile", "--compile")
    )
    for name, array in eager.items():
        np.testing.assert_allclose(compiled[name], array, atol=2e-4, rtol=2e-3, err_msg=name)
    assert max(x for name, x in eager.items() if name.endswith((".steps", "0.count"))) == 20


@pytest.mark.parametrize(("script", "flags"), [(ppo, ""), (slm_lab, "--preset loco_precise"), (sac, "")])
def test_go1_trains_with_a_privileged_critic_and_exports_a_policy_without(script, flags, tmp_path, capsys):
    flags += " --env-id Go1JoystickFlatTerrain --privileged-critic --eval-episodes 0"
    folder = resume(script, tiny(script).train(tmp_path, flags), "--total-timesteps 144 --export-onnx")
    assert "backend=mujoco" in (out := capsys.readouterr().out) and "new episodes" not in out
    assert weights(folder)["policy.normaliser.mean"].shape == (123,)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    assert session.run(None, {"observation": np.zeros((3, 48), "f")})[0].shape == (3, 12)


@pytest.mark.parametrize("script", [ppo, slm_lab], ids=["ppo", "slm_lab"])
def test_torchs_optimisers_can_stand_in_and_resume(script, copy_of, tmp_path):
    name = script.__name__.removeprefix("cleanrl.")
    ours = re.search(r"optim\.Adam\((\w+)\.parameters.*", (ROOT / f"cleanrl/{name}.py").read_text())
    copy = copy_of(name, (ours[0], f"torch.optim.RMSprop({ours[1]}.parameters())"))
    edited = Launcher(copy, f"{ENVS} {TINY[script]} --eval-episodes 0")
    whole = edited.train(tmp_path)
    assert not any(key.startswith("adams.") for key in weights(whole))
    assert same_weights(resume(copy, edited.stopped(tmp_path / "cut")), whole)


@pytest.fixture
def released_slm_lab_run(tmp_path):
    """The ppo_playground.py of c4e2297 wrote it, with --preset vnorm."""
    shutil.unpack_archive(ROOT / "tests/format_2/ppo_playground_slm_lab.zip", tmp_path)
    return only_run(tmp_path / "runs")


def test_a_released_run_of_slm_labs_recipe_plays_and_resumes(released_slm_lab_run, tmp_path):
    folder = released_slm_lab_run
    expected = read_json(tmp_path / "expected.json")
    assert evaluate(slm_lab, folder)["eval_return"] == pytest.approx(expected["stopped"], rel=1e-4)
    resume(slm_lab, folder)
    assert read_json(folder / "result.json")["eval_return"] == pytest.approx(
        expected["resumed"]["eval_return"], rel=1e-3
    )
    norms = {key: np.linalg.norm(x.astype(float)) for key, x in weights(folder).items()}
    assert norms == pytest.approx(expected["weight_norms"], rel=1e-3, abs=1e-5)
    assert read_json(folder / "config.json")["script"] == "ppo_playground_slm_lab.py"


def test_enjoy_and_load_find_its_new_script(released_slm_lab_run, monkeypatch):
    folder = released_slm_lab_run
    commands = []
    monkeypatch.setattr("os.execv", lambda _, command: commands.append(command))
    enjoy.main([str(folder)])
    assert commands[0][1].endswith("ppo_playground_slm_lab.py")
    obs = np.ones((1, 5), "f")
    np.testing.assert_array_equal(policy.load(folder)(obs), policy.load(folder, slm_lab.__file__)(obs))


def test_neither_recipe_takes_the_others_run(released_slm_lab_run, tmp_path):
    folder = released_slm_lab_run
    for use in (resume, evaluate, lambda script, run: policy.load(run, script.__file__)):
        with pytest.raises(UserError, match=r"use ppo_playground_slm_lab\.py"):
            use(ppo, folder)
    with pytest.raises(UserError, match="needs --recipe slm_lab"):
        tiny(ppo).train(tmp_path / "warm", f"--init-from {folder}")
    shutil.unpack_archive(ROOT / "tests/format_2/ppo_playground.zip", tmp_path / "brax")
    with pytest.raises(UserError, match=r"use ppo_playground\.py"):
        evaluate(slm_lab, only_run(tmp_path / "brax/runs"))


@pytest.mark.parametrize("flags", ["--preset vnorm", "--recipe slm_lab"])
def test_the_old_command_line_names_the_new_script(flags, tmp_path):
    with pytest.raises(UserError, match=r"use ppo_playground_slm_lab\.py"):
        tiny(ppo).train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


@each_torch_script
def test_short_and_staggered_episodes_are_not_logged(script, tmp_path):
    folder = tiny(script).train(tmp_path, "--short-envs 0.5 --short-length 2 --stagger --eval-episodes 0")
    assert scalars(folder, "charts/episodic_length") == [(step, 5) for step in (18, 29, 38, 49, 58, 69, 78, 89)]


def test_sac_stores_the_last_observation_and_refills_a_buffer_that_was_not_saved(tmp_path, capsys):
    folders = (
        tiny(sac).train(tmp_path / "whole", f"--total-timesteps 24 --eval-episodes 0 --max-episode-steps {x}")
        for x in (5, 99)
    )
    saved = (
        storage.load_tree(folder / "checkpoint.npz", exact=True)["state"]["replay"]["pieces"] for folder in folders
    )
    limited, endless = ({name: torch.cat(x) for name, x in pieces.items()} for pieces in saved)
    assert torch.equal(limited["next_obs"][:20], endless["next_obs"][:20]) and not limited["terminated"][:24].any()
    assert (limited["obs"][20:24] != endless["obs"][20:24]).any(1).all()
    with without_replay():
        folder = tiny(sac).stopped(tmp_path / "cut", "--eval-episodes 0")
    resume(sac, folder)
    assert "refilling it with 48 uncounted" in capsys.readouterr().out
    assert [weights(folder)[f"{name}_adam.steps"] for name in ("critic", "actor", "alpha")] == [6, 6, 6]


@pytest.mark.slow
@pytest.mark.parametrize("script", [ppo, ppo_jax], ids=["ppo", "ppo_jax"])
def test_evaluate_films_in_a_new_process(script, tmp_path):
    folder = tiny(script).train(tmp_path)
    done = python(script.__file__, "--evaluate", folder, "--capture-video")
    assert json.loads(done.stdout.splitlines()[-1])["eval_return"] == read_json(folder / "result.json")["eval_return"]
    assert (folder / "videos/eval.mp4").stat().st_size > 1000


@each_script
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CheetaRun", "did you mean CheetahRun"),
        ("--total-timesteps 23", "--total-timesteps must be at least 24"),
        ("--short-envs 1", "--short-envs"),
        ("--action-repeat 0", "--action-repeat"),
        ("--use-domain-randomization", "no randomiser"),
        ("--env-id own_tasks:Slidr", "no MjxEnv class or registered task Slidr; it has Slider"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(script, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        tiny(script).train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "task", "target"),
    [
        *[(script, "CartpoleBalance", 950) for script in (ppo_jax, ppo, sac)],
        *[(script, "CartpoleSwingup", 750) for script in (ppo_jax, ppo, sac)],
        *[(script, "CheetahRun", 300) for script in (ppo_jax, ppo)],  # seeds find gaits worth 400 to 875
    ],
)
def test_the_fast_preset_learns(tmp_path, script, task, target):
    script.train(script.parse_args(["--env-id", task, "--preset", "fast", "--no-cuda", "--runs-dir", str(tmp_path)]))
    assert read_json(only_run(tmp_path) / "result.json")["eval_return"] > target
