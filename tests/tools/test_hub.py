"""Sharing, with the real client against a DOUBLE for the Hub on this machine."""

import dataclasses
import json
import shlex
import shutil
from pathlib import Path

import hub_server
import numpy as np
import pytest
import yaml
from helpers import evaluate, only_run, python, read_json, scalars, train
from huggingface_hub import HfApi, ModelCard, constants
from scripts import TINY, launcher, load

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import policy
from cleanrl_utils.errors import UserError
from cleanrl_utils.hub import __main__ as hub
from cleanrl_utils.storage import withholding
from cleanrl_utils.training import model_card

PENDULUM = "--env-id Pendulum-v1 --max-episode-steps 10"
NAME = "Pendulum-v1-rpo_continuous_action-seed1"


def upload(folder):
    return hub.main([str(folder)])


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every request of the client, in this process or one that it starts, goes to the double."""
    with hub_server.serving() as server:
        home = tmp_path / "hf"
        variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": "writer", "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}
        for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_HOME", str(home))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(rpo, tmp_path_factory.mktemp("runs"), PENDULUM)


def test_a_robot_goes_up_with_its_policy(server, tmp_path):
    folder = launcher("ppo_own_robot").train(tmp_path / "runs", "--upload-model --hf-entity lab")
    (name,) = server.repositories
    score = read_json(folder / "result.json")["eval_return"]
    assert evaluate(load("ppo_own_robot"), f"hf://{name}")["eval_return"] == pytest.approx(score)


def test_a_run_goes_up_after_training_and_plays_from_there(server, tmp_path):
    runs = tmp_path / "secret-place"
    flags = f"--env-id dm_control/cartpole-balance-v0 --max-episode-steps 5 --export-onnx --init-from {runs}/first"
    shutil.move(train(rpo, runs, flags.split(" --export")[0]), runs / "first")
    folder = train(rpo, runs, f"{flags} --upload-model --hf-entity lab --wandb-entity secret-team")
    name = "lab/dm_control-cartpole-balance-v0-rpo_continuous_action-seed1"
    repository = server.repositories[name]
    (log,) = folder.glob("events.*")
    own = {"README.md", "config.json", "result.json", "policy.npz", "policy.onnx", "rpo_continuous_action.py", log.name}
    assert repository.private and repository.files.keys() == own | {".gitattributes"}
    assert b"secret-place" in log.read_bytes()
    for file, content in repository.files.items():
        assert not any(word in content for word in (b"secret-", str(tmp_path).encode(), b"site-packages")), file
    (tmp_path / log.name).write_bytes(repository.files[log.name])
    assert scalars(tmp_path, "charts/episodic_return") == scalars(folder, "charts/episodic_return")

    score = read_json(folder / "result.json")["eval_return"]
    card = ModelCard(repository.files["README.md"].decode())
    assert card.data.eval_results[0].metric_value == f"{score:.2f}" and f"**{score:.2f}**" in card.text
    assert "dm_control/cartpole-balance-v0" in card.data.tags and "another run's weights" in card.text
    assert evaluate(rpo, f"hf://{name}")["eval_return"] == pytest.approx(score)
    obs = {"position": np.ones(3), "velocity": np.ones(2)}
    assert policy.load(f"hf://{name}")(obs) == policy.load(folder)(obs)


def test_a_revision_keeps_its_policy_and_a_new_upload_drops_the_old_video(server, finished, tmp_path):
    first = shutil.copytree(finished, tmp_path / "first")
    (first / "videos").mkdir()
    (first / "videos/step-96.mp4").write_bytes(b"film")
    pinned = upload(first)
    repository = server.repositories[f"user/{NAME}"]
    assert repository.private and repository.files["replay.mp4"] == b"film"
    assert b"replay.mp4" in repository.files["README.md"]
    second = train(rpo, tmp_path / "runs", f"{PENDULUM} --learning-rate 0.1")
    upload(second)
    assert "replay.mp4" not in repository.files and b"replay.mp4" not in repository.files["README.md"]
    actions = [policy.load(run)(np.ones(3)) for run in (pinned, first, f"hf://user/{NAME}", second)]
    assert actions[0] == actions[1] != actions[2] == actions[3]


@pytest.mark.slow
def test_the_commands_upload_and_play_a_run(server, finished, tmp_path):
    uploaded = python("-m", "cleanrl_utils.hub", finished, "--name", "mine")
    assert uploaded.stdout.strip() == f"hf://user/mine@{server.repositories['user/mine'].head}", uploaded.stderr
    played = python("-m", "cleanrl_utils.enjoy", uploaded.stdout.strip(), "--capture-video", cwd=tmp_path)
    score = json.loads(played.stdout.splitlines()[-1])["eval_return"]
    assert score == pytest.approx(read_json(finished / "result.json")["eval_return"])
    assert list(only_run(tmp_path / "runs/hub").glob("videos/*.mp4"))
    assert not list((tmp_path / "hf").rglob("*.mp4"))


@pytest.mark.parametrize(
    "token, flags, message",
    [
        (None, "", "no token"),
        ("wrong", "", "token"),
        ("reader", "", "can only read"),
        ("writer", "--hf-entity others", "--hf-entity others"),
        ("writer", "--exp-name 'my idea'", "--exp-name"),
        ("writer", "--exp-name a--b", "--exp-name"),
        ("writer", f"--exp-name {'a' * 90}", "--exp-name"),
        ("writer", "--no-save-model", "--save-model"),
        ("writer", "", "is public; add --hf-public"),
        ("writer", "--hf-public --hf-publish gama", "--hf-publish gama"),
    ],
)
def test_what_would_fail_is_refused_before_training(token, flags, message, server, tmp_path, monkeypatch):
    server.repositories[f"user/{NAME}"] = public = hub_server.Repository(private=False)
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(UserError, match=message):
        train(rpo, tmp_path / "runs", f"{PENDULUM} --upload-model {flags}")
    assert not (tmp_path / "runs").exists() and len(public.commits) == 1


def test_a_failed_upload_keeps_the_run_and_the_retry_stays_private(server, tmp_path):
    server.failing = True
    with pytest.raises(UserError, match="try again with") as failure:
        train(rpo, tmp_path / "runs", f"{PENDULUM} --upload-model --hf-private --hf-entity lab")
    server.failing = False
    server.repositories.clear()
    hub.main(shlex.split(str(failure.value).rpartition("cleanrl_utils.hub")[2]))
    assert server.repositories[f"lab/{NAME}"].private and "policy.npz" in server.repositories[f"lab/{NAME}"].files


def test_a_run_is_public_only_if_this_user_asks(server, tmp_path):
    folder = train(rpo, tmp_path / "runs", f"{PENDULUM} --upload-model --hf-public --hf-entity lab")
    assert not server.repositories[f"lab/{NAME}"].private
    upload(shutil.copytree(folder, tmp_path / "copy"))
    assert server.repositories[f"user/{NAME}"].private


SECRETS = {"api_key": 271828182, "db": "postgres://me:hunter2@db/x", "maps": ["data/ada/a.xml"], "word": "sesame"}


def test_secrets_stay_here_unless_they_are_named(server, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    config = read_json(folder / "config.json") | {"not_envpool": "db is postgres://me:hunter2@db/x"}
    config["args"] |= {"env_kwargs": SECRETS | {"g": 3.0}, "licence": "swordfish"}
    (folder / "config.json").write_text(json.dumps(config))
    upload(folder)
    files = server.repositories[f"user/{NAME}"].files
    for secret in (b"271828182", b"hunter2", b"/ada/", b"sesame", b"swordfish"):
        assert [name for name, content in files.items() if secret in content] == []
    assert json.loads(files["config.json"])["args"]["env_kwargs"] == {"g": 3.0}
    hub.main([str(folder), "--hf-publish", "word", "licence"])
    published = json.loads(server.repositories[f"user/{NAME}"].files["config.json"])["args"]
    assert published["env_kwargs"] == {"g": 3.0, "word": "sesame"}
    assert published["licence"] == "swordfish"


def test_a_run_is_not_scored_without_the_values_that_were_withheld(tmp_path):
    flags = "--env-id FrozenLake-v1 --env-backend gymnasium --env-kwargs map_name=8x8"
    folder = launcher("ppo").train(tmp_path / "runs", flags)
    with pytest.raises(UserError, match=r"add --env-kwargs map_name=\.\.\."):
        evaluate(load("ppo"), run := upload(folder))
    assert evaluate(load("ppo"), run, "--env-kwargs map_name=8x8") == evaluate(load("ppo"), folder)


@pytest.mark.parametrize("name", TINY)
def test_no_stock_value_is_withheld(name):
    script = load(name)
    public = model_card._STOCK_TEXTS | withholding.texts_in(Path(script.__file__).read_bytes())
    for words in ([], ["--preset", "fast"]):
        flags = {key: x for key, x in vars(script.parse_args(words)).items() if key not in model_card._PRIVATE}
        assert withholding.split(flags, public, ())[1] == []


def test_the_double_refuses_a_dataset_id_as_the_hub_does(server):
    server.repositories["user/x"] = hub_server.Repository(private=True)
    card = b"---\nmodel-index:\n- results:\n  - dataset: {type: 'my_envs:X-v0'}\n---\n"
    with pytest.raises(ValueError, match="required pattern"):
        HfApi().upload_file(path_or_fileobj=card, path_in_repo="README.md", repo_id="user/x")


def test_an_unfinished_run_stays_here(server, tmp_path):
    folder = launcher("rpo_continuous_action").stopped(tmp_path / "runs", "--upload-model")
    with pytest.raises(UserError, match="not finished"):
        upload(folder)
    assert not server.repositories


@pytest.mark.parametrize(
    "run, message",
    [
        ("hf://user/absent", "no such repository"),
        ("hf://user/other@v9", "no such revision"),
        ("hf://user/other", "not a run"),
        ("hf://other", "hf://owner/name"),
    ],
)
def test_a_wrong_id_is_explained(run, message, server):
    server.repositories["user/other"] = hub_server.Repository(private=False)
    with pytest.raises(UserError, match=message):
        policy.load(run)


def test_a_run_from_the_hub_cannot_choose_a_module_to_import(tmp_path):
    run = upload(train(rpo, tmp_path / "runs"))
    with pytest.raises(UserError, match="add --env-id toy_envs:Target-v0"):
        evaluate(rpo, run)
    assert evaluate(rpo, run, "--env-id toy_envs:Target-v0")["episodes"] == 2
    assert policy.load(run)({"target": [100], "parity": 1}).shape == (1,)


def test_users_text_stays_text_on_the_card(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    config = read_json(folder / "config.json")
    config["args"] |= {"env_id": "<b>x</b>: [a](b)", "env_kwargs": {"map": "``` $(ls)", "xml": "/home/me/robot.xml"}}
    (folder / "config.json").write_text(json.dumps(config))
    card = model_card.files(folder, "user/x", rpo, ["map"])["README.md"].decode()
    assert yaml.safe_load(card.split("---\n")[1])["tags"][0] == "<b>x</b>: [a](b)"
    assert r"# rpo on \<b\>x\</b\>: \[a\](b)" in card
    command = card.split("````bash\n")[1].split("\n````")[0]
    assert rpo.parse_args(shlex.split(command)[2:]).env_kwargs == {"map": "``` $(ls)"}


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("flags", ["", "--preset fast", "--preset fast --gamma 0.99 {tiny}"])
def test_the_cards_command_gives_the_runs_flags(name, flags):
    script = load(name)
    args = json.loads(json.dumps(dataclasses.asdict(script.parse_args(flags.format(tiny=TINY[name]).split()))))
    words = shlex.split(model_card.command(f"cleanrl/{name}.py", args, script))
    assert words[:2] == ["python", f"cleanrl/{name}.py"] and ("tiny" in flags or len(words) <= 5)
    assert json.loads(json.dumps(dataclasses.asdict(script.parse_args(words[2:])))) == args


def test_the_card_names_a_flag_that_has_gone_and_its_command_still_runs(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    config = read_json(folder / "config.json")
    config["args"] |= {"gamma": 0.5, "bygone": 3}
    (folder / "config.json").write_text(json.dumps(config))
    card = model_card.files(folder, "user/x", rpo)["README.md"].decode()
    command = card.split("```bash\n")[-1].split("\n```")[0]
    assert rpo.parse_args(shlex.split(command)[2:]).gamma == 0.5
    assert "also recorded bygone" in card
