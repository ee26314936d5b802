"""A user's own Playground task, as --env-id module:Name."""

import numpy as np
import onnxruntime
import pytest
import torch
from copies import PLAYGROUND
from fasttd3_helpers import CPU, tiny_args
from helpers import evaluate, read_json, scalars, transitions
from playground_helpers import tiny
from scripts import launcher, load, quick_for

from cleanrl import fasttd3_playground as fasttd3
from cleanrl import ppo_playground_jax
from cleanrl_utils.envs import Sizes, playground_vector
from cleanrl_utils.envs.limits import Restarts
from cleanrl_utils.errors import UserError

SLIDER = "--env-id own_tasks:Slider"


def make(flags):
    return playground_vector.training_envs(fasttd3.make_env, tiny_args(flags), Restarts(), CPU)


@pytest.mark.parametrize("name", PLAYGROUND)
def test_every_script_trains_it_and_logs_its_metrics(name, tmp_path):
    folder = launcher(name).train(tmp_path, SLIDER)
    config = read_json(folder / "config.json")
    assert config["backend"] == "mujoco"
    assert config["spaces"]["obs_size"] == 2
    assert {value for _, value in scalars(folder, "task/half")} == {0.5}
    assert all(0 < value < 1 for _, value in scalars(folder, "task/reward/near"))
    assert evaluate(load(name), folder)["eval_return"] == read_json(folder / "result.json")["eval_return"]


@pytest.mark.parametrize(
    ("task", "sizes"), [("Slider", (2, 5, 1)), ("Repeating", (2, 3, 1)), ("Unprivileged", (2, 2, 1))]
)
def test_the_actor_reads_the_state_and_the_critic_has_each_number_once(task, sizes):
    envs = make(f"--env-id own_tasks:{task}")
    obs = transitions(envs, 3, action=0.5)["next_obs"][-1]
    assert Sizes.of(envs) == sizes
    np.testing.assert_array_equal(obs[:, :2], envs.envs.states.obs["state"])


@pytest.mark.parametrize(
    ("history", "sizes"), quick_for((3, (96, 96 + 105)), among=[(1, (32, 105)), (3, (96, 96 + 105))])
)
def test_a_stock_task_whose_state_is_a_history(history, sizes):
    assert Sizes.of(make(f"--env-id LeapCubeRotateZAxis --env-kwargs history_len={history}"))[:2] == sizes


def test_a_registered_task_has_its_own_config():
    assert make("--env-id own_tasks:Wide").config.width == 9
    assert make("--env-id Wide --env-kwargs width=3").config.width == 3
    assert make(SLIDER).config.width == 0.2


def test_its_randomiser_gives_each_env_a_mass_and_both_engines_agree():
    def positions(flags):
        return transitions(make(f"{SLIDER} {flags}"), 4, action=1.0)["next_obs"][-1, :, 0]

    plain, varied = positions(""), positions("--use-domain-randomization")
    assert len(plain.unique()) == 1
    assert len(varied.unique()) == 4
    assert (varied < plain).all()
    torch.testing.assert_close(varied, positions("--use-domain-randomization --env-backend jax"))


def test_evaluation_is_randomised_only_when_that_is_asked(tmp_path):
    for flags in ("", "--use-domain-randomization"):
        folder = tiny(ppo_playground_jax).train(tmp_path, f"{SLIDER} --learning-rate 0.1 {flags}")
        score = read_json(folder / "result.json")["eval_return"]
        assert evaluate(ppo_playground_jax, folder)["eval_return"] == score
    assert evaluate(ppo_playground_jax, folder, "--use-domain-randomization")["eval_return"] != score


def test_any_field_that_a_task_writes_or_reads_crosses_to_the_engine():
    ours, mjx = (transitions(make(f"--env-id own_tasks:Pushed --env-backend {x}"), 4) for x in ("mujoco", "jax"))
    assert (ours["next_obs"][-1] > 0).all()
    torch.testing.assert_close(ours, mjx)


def test_a_field_that_was_not_brought_is_an_error():
    envs = make(SLIDER)
    envs.reset(seed=0)
    with pytest.raises(UserError, match=r"data\.xpos is not brought"):
        _ = envs.envs.states.data.xpos


def test_a_task_that_needs_mjx_gets_it_or_is_refused(capsys):
    assert make("--env-id own_tasks:Inquisitive").metadata["setup"]["backend"] == "jax"
    assert "The physics runs on MJX" in capsys.readouterr().err
    with pytest.raises(UserError, match="only MJX has it; use --env-backend jax"):
        make("--env-id own_tasks:Inquisitive --env-backend mujoco --num-envs 2")


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("own_tasks:Nameless", r"reads obs\['state'\], and the task gives joints"),
        ("own_tasks:RAIL", "has no MjxEnv class or registered task RAIL"),
        ("tasks/own.py:Slider", "write module:Name"),
        ("toy_envs:Target-v0", "is not a Playground task"),
    ],
)
def test_a_task_that_cannot_be_used_is_refused(env_id, message):
    with pytest.raises(UserError, match=message):
        make(f"--env-id {env_id}")


@pytest.mark.slow
def test_it_is_learnt_and_the_exported_policy_needs_only_the_state(tmp_path):
    import mujoco
    from own_tasks import RAIL

    flags = f"{SLIDER} --preset fast --total-timesteps 5e5 --export-onnx --runs-dir {tmp_path}"
    (folder,) = ppo_playground_jax.train(ppo_playground_jax.parse_args(flags.split()))
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    model = mujoco.MjModel.from_xml_string(RAIL)
    data = mujoco.MjData(model)
    for _ in range(50):
        data.ctrl = session.run(None, {"observation": np.float32([[data.qpos[0], 0.5]])})[0][0]
        mujoco.mj_step(model, data, 2)
    assert data.qpos[0] == pytest.approx(0.5, abs=0.2)
