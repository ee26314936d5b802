"""Spellings, presets and bad input."""

import importlib.util
import json
import re
import sys

import pytest
from helpers import ROOT, argv, python, read_json, train
from scripts import TINY, load

from cleanrl import ppo_continuous_action as ppo
from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import flags as shared_flags
from cleanrl_utils import machine
from cleanrl_utils.errors import UserError


def test_the_defaults_are_the_published_ones(script):
    args = script.parse_args(["--env-id", "Walker2d-v4"])
    args.check()
    published = {
        **{"seed": 1, "learning_rate": 3e-4, "num_envs": 1, "num_steps": 2048, "anneal_lr": True, "gamma": 0.99},
        **{"gae_lambda": 0.95, "num_minibatches": 32, "update_epochs": 10, "norm_adv": True, "clip_coef": 0.2},
        **{"clip_vloss": True, "ent_coef": 0, "vf_coef": 0.5, "max_grad_norm": 0.5, "target_kl": None},
        **{"minibatch_size": 64, "hidden_size": 64, "track": False, "capture_video": False},
        **({"total_timesteps": 1_000_000} if script is ppo else {"total_timesteps": 8_000_000, "rpo_alpha": 0.5}),
    }
    assert {name: getattr(args, name) for name in published} == published


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--no-cuda", "cuda", False),
        ("--no_cuda", "cuda", False),
        ("--cuda False", "cuda", False),
        ("--cuda=false", "cuda", False),
        ("--capture_video --seed 1", "capture_video", True),
        ("--track True", "track", True),
        ("--total-timesteps 1e6", "total_timesteps", 1_000_000),
        ("--total_timesteps=2.5e5", "total_timesteps", 250_000),
        ("--total-timesteps 1_000_000", "total_timesteps", 1_000_000),
        ("--max-episode-steps 1e2", "max_episode_steps", 100),
        ("--exp_name=a_b", "exp_name", "a_b"),
        ("--exp-name 1e6", "exp_name", "1e6"),
        ("--save-model", "save_model", True),
    ],
)
def test_spellings(flags, name, value):
    assert getattr(rpo.parse_args(flags.split()), name) == value


@pytest.mark.parametrize(
    "flags", ["--total-timesteps 1.5", "--total-timesteps inf", "--seed", "--gama 1", "--preset x"]
)
def test_what_does_not_parse(flags):
    with pytest.raises(SystemExit, match="2"):
        rpo.parse_args(flags.split())


@pytest.mark.parametrize(
    ("flags", "alpha"),
    [
        ("--env-id dm_control/reacher-hard-v0", 0.5),
        ("--env-id InvertedPendulum-v4", 0.5),
        ("--env-id InvertedDoublePendulum-v4", 0.01),
        ("--env-id Reacher-v5", 0.01),
        ("--env-id Pusher-v5", 0.01),
        ("--env-id Humanoid-v5 --preset fast", 0.4),
        ("--env-id Ant-v4 --preset fast", 0.01),
        ("--env-id Ant-v4 --preset fast --rpo-alpha 0.5", 0.5),  # given, although it equals the default
    ],
)
def test_precedence(flags, alpha):
    assert rpo.parse_args(flags.split()).rpo_alpha == alpha


@pytest.mark.parametrize(("flags", "expected"), [("", (0, 0.99)), ("--preset fast", (0.01, 0.99))])
def test_cartpole_swingup_has_fast_values_of_its_own(script, flags, expected):
    args = script.parse_args(f"--env-id dm_control/cartpole-swingup-v0 {flags}".split())
    assert (args.ent_coef, args.gamma) == expected and args.short_envs == 0


def test_the_fast_preset_updates_more_often_on_the_dog(script):
    dog, walker = (
        script.parse_args(["--preset", "fast", "--env-id", f"dm_control/{x}-run-v0"]) for x in ("dog", "walker")
    )
    assert (dog.num_steps, dog.gae_lambda, walker.num_steps, walker.gae_lambda) == (32, 0.8, 128, 0.95)


@pytest.mark.parametrize(
    ("task", "expected"), [("finger-turn_hard", (0.75, 0)), ("cartpole-swingup_sparse", (0, 0.01))]
)
def test_the_fast_preset_suits_the_kind_of_task(script, task, expected):
    args = script.parse_args(["--env-id", f"dm_control/{task}-v0", "--preset", "fast"])
    assert (args.short_envs, args.ent_coef) == expected


@pytest.mark.parametrize(
    ("task", "correlation"), [("hopper-stand", 0.85), ("cartpole-swingup_sparse", 0.85), ("walker-run", 0)]
)
def test_rpos_fast_preset_correlates_its_noise_where_the_reward_is_hard_to_find(task, correlation):
    assert rpo.parse_args(["--env-id", f"dm_control/{task}-v0", "--preset", "fast"]).noise_correlation == correlation


def test_the_summary_shows_what_was_applied(capsys):
    args = rpo.parse_args(["--env-id", "Ant-v5", "--preset", "fast", "--num-envs", "1", "--no-stagger"])
    summary = capsys.readouterr().out
    assert (args.num_envs, args.stagger, args.gamma) == (1, False, 0.98)
    assert "task Ant-v5: rpo_alpha=0.01" in summary and f"gamma={args.gamma}" in summary and "num_envs" not in summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Pendulm-v1", "--env-id Pendulm-v1.*Pendulum"),
        ("--env-id dm_control/walker-rn-v0 --num-envs 2", "--env-id.*walker-run"),
        ("--env-id no_such_module:Env-v0", "--env-id.*no_such_module"),
        ("--env-id Hopper-v2", "retired.*Hopper-v5"),
        ("--env-id Pusher-v4", "retired.*Pusher-v5"),
        ("--env-id CartPole-v1", "Discrete.*Box"),
        ("--env-backend envpool", "--env-backend gymnasium"),
        ("--num-envs 0", "--num-envs must be from 1 to 262,144"),
        ("--num-minibatches 9", "--num-minibatches must be at most half"),
        ("--total-timesteps 15", "--total-timesteps must be at least.*16"),
        ("--num-envs 200 --num-steps 1e6 --total-timesteps 1e12", "GB.*lower --num-envs or --num-steps"),
        ("--gamma 1.5", "--gamma"),
        ("--short-envs 1", "--short-envs"),
        ("--learning-rate nan", "--learning-rate"),
        ("--seed -1", "--seed"),
        ("--cuda=maybe", "--cuda takes True or False"),
        ("--render", "add --evaluate"),
        ("--resume nowhere", "--resume nowhere has no readable config.json"),
        ("--resume a --evaluate b", "not both"),
        ("--capture-video", "--capture-video"),
        ("--capture-video --eval-episodes 0", "--eval-episodes"),
        (f"--runs-dir {__file__}/runs", "cannot write.*--runs-dir"),
    ],
)
def test_bad_input_names_the_flag_and_leaves_no_folder(script, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(script, tmp_path, flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flags", "extra"), [("--track", "wandb"), ("--export-onnx", "onnx")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, flags, extra):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *x: None if name == extra else find_spec(name, *x))
    with pytest.raises(UserError, match=rf"{flags}.*pip install '\.\[{extra}\]'"):
        train(rpo, tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_a_process_without_box2d_exits_with_one_line(tmp_path):
    hide = "import runpy, sys; sys.modules['Box2D'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    done = python("-c", hide, rpo.__file__, *argv(tmp_path, "--env-id BipedalWalker-v3"))
    assert done.returncode == 1 and not list(tmp_path.iterdir())
    assert done.stderr.count("\n") == 1 and "pip install '.[box2d]'" in done.stderr


def test_help_loads_no_simulator_or_compiler(script):
    done = python("-X", "importtime", script.__file__, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--gae-lambda" in done.stdout and "torch" in imported
    assert not imported & {"mujoco", "dm_control", "envpool", "jax", "wandb", "tensorboard", "torch._dynamo"}


@pytest.mark.skipif(sys.platform != "linux", reason="EGL is chosen on Linux")
def test_the_users_variables_win(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    machine.choose_gl(video=True, window=False)
    assert (machine.os.environ["MUJOCO_GL"], machine.cores()) == ("osmesa", 5)


@pytest.mark.parametrize("name", TINY)
def test_every_flag_can_come_from_a_wandb_sweep_agent(name):
    """An agent passes `--name=value`, with Python's own text for the value."""
    script = load(name)
    wanted = vars(script.parse_args([]))
    wanted |= {key: not x for key, x in wanted.items() if isinstance(x, bool) and key != "render"}
    wanted |= {key: [3, 5] for key, x in wanted.items() if isinstance(x, list)}
    wanted |= {key: ["map", "wind"] for key in wanted.keys() & {"hf_publish", "leave_out"}}
    wanted |= {key: {"wind": True, "map": "a b"} for key in wanted.keys() & {"env_kwargs"}}
    assert vars(script.parse_args([f"--{key}={value}" for key, value in wanted.items()])) == wanted


def test_print_flags_shows_what_a_run_would_have(capsys):
    with pytest.raises(SystemExit, match="0"):
        rpo.parse_args(["--env-id", "Ant-v5", "--print-flags", "--discounting", "0.5"])
    printed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (printed["flags"]["rpo_alpha"], printed["flags"][printed["aliases"]["discounting"]]) == (0.01, 0.5)


def test_the_docs_list_every_flag_that_the_utilities_read():
    section = (ROOT / "docs/scripts.md").read_text().split("## The flags that the utilities read")[1].split("\n## ")[0]
    assert (
        set(re.findall(r"`(\w+)`", section))
        == vars(shared_flags.Settings()).keys() - vars(shared_flags.RunFlags()).keys()
    )


def test_a_run_with_a_flag_that_has_since_gone_still_opens(tmp_path):
    folder = train(rpo, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["args"]["long_gone"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    assert rpo.parse_args(["--resume", str(folder)]).num_steps == 16


def test_env_kwargs_add_inside_a_dict_too(tmp_path):
    folder = train(rpo, tmp_path, "--eval-episodes 0")
    config = read_json(folder / "config.json")
    config["args"]["env_kwargs"] = {"road": {"lanes": 4, "cars": 9, "map": str(folder / "config.json")}}
    (folder / "config.json").write_text(json.dumps(config))
    played = ["--evaluate", str(folder), "--env-kwargs"]
    assert rpo.parse_args([*played, "road={'cars':1,'map':'unset'}"]).env_kwargs == {"road": {"lanes": 4, "cars": 1}}
    with pytest.raises(UserError, match="files that came with a run"):
        rpo.parse_args([*played, "road={'cars':1}"])


def test_env_kwargs_add_to_a_runs_own_and_to_a_presets(tmp_path):
    folder = train(rpo, tmp_path, "--env-id Pendulum-v1 --env-kwargs g=3 --eval-episodes 0")
    played = ["--evaluate", str(folder), "--env-kwargs", "other=1"]
    assert rpo.parse_args(played).env_kwargs == {"g": 3, "other": 1}
    assert rpo.parse_args([*played, "g=4"]).env_kwargs == {"g": 4, "other": 1}
    assert rpo.parse_args([*played, "--env-id", "Other-v0"]).env_kwargs == {"g": 3, "other": 1}
    assert rpo.parse_args([*played, "g=unset"]).env_kwargs == {"other": 1}
    args = load("fasttd3_playground").parse_args(
        ["--env-id", "BallInCup", "--preset", "fast", "--env-kwargs", "sim_dt=0.001"]
    )
    assert args.env_kwargs == {"action_repeat": 4, "sim_dt": 0.001}
