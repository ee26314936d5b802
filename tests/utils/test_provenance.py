"""A run folder from elsewhere chooses no code and sends nothing, and one's own needs no extra flag."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import TINY, Launcher, evaluate, read_json, resume

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils import policy, storage
from cleanrl_utils.errors import UserError
from cleanrl_utils.storage import provenance, withholding

RPO = Launcher(rpo, f"{TINY} --env-id Pendulum-v1 --max-episode-steps 10")
ENVS = """
import gymnasium
open("imported", "w").close()
gymnasium.register("Own-v0", "gymnasium.envs.classic_control:PendulumEnv")
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget()


def forget():
    Path("imported").unlink(missing_ok=True)
    for name in [name for name in sys.modules if name.split(".")[0] in ("runs", "lab_envs", "tool")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return RPO.stopped(tmp_path_factory.mktemp("runs"))


def theirs(stopped, spaces=True, **flags):
    folder = shutil.copytree(stopped, Path("runs/theirs"))
    config = read_json(folder / "config.json")
    config["args"] |= flags
    (folder / "config.json").write_text(json.dumps(config if spaces else config | {"spaces": None}))
    return folder


@pytest.mark.parametrize("reopen", [resume, evaluate, lambda script, folder: policy.load(folder)])
@pytest.mark.parametrize(
    ("file", "code"), [("runs/theirs/helper", ENVS), ("runs/helper", ENVS), ("tool", "open('imported', 'w').close()")]
)
def test_a_folder_imports_nothing_but_the_users_envs(stopped, reopen, file, code):
    folder = theirs(stopped, spaces=False, env_id=f"{file.replace('/', '.')}:Pendulum-v1")
    Path(f"{file}.py").write_text(code)
    with pytest.raises(UserError, match="if you trust that code, add --env-id"):
        reopen(rpo, folder)
    assert not Path("imported").exists()


@pytest.mark.parametrize("prefix", ["", "playground/"])
def test_nor_as_a_playground_task(stopped, prefix):
    folder = theirs(stopped)
    (folder / "helper.py").write_text("class Walk(MjxEnv): ...")
    with pytest.raises(UserError, match=r"asks to import runs\.theirs\.helper"):
        provenance.require_harmless(folder, {"env_id": f"{prefix}runs.theirs.helper:Walk"})
    shutil.copy(folder / "helper.py", "lab_envs.py")
    provenance.require_harmless(folder, {"env_id": f"{prefix}lab_envs:Walk"})


def test_nor_does_it_from_inside_or_through_its_checkpoint_or_its_options(stopped, monkeypatch):
    folder = theirs(stopped, env_kwargs={"task": ["runs.theirs.helper:Task"]})
    (folder / "helper.py").write_text(ENVS)
    with pytest.raises(UserError, match="add --env-kwargs"):
        evaluate(rpo, folder)
    shutil.copy(stopped / "config.json", folder)
    checkpoint = storage.load_tree(folder / "checkpoint.npz", exact=True)
    checkpoint["state"]["run"]["flags"] = {"env_id": "helper:Own-v0"}
    storage.save_tree(folder / "checkpoint.npz", checkpoint)
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match="asks to import helper"):
        resume(rpo, ".")
    assert not Path("imported").exists()


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_an_env_that_the_user_names_or_keeps_apart_from_runs_is_imported(stopped):
    folder = theirs(stopped, env_id="runs.theirs.helper:Own-v0")
    (folder / "helper.py").write_text(ENVS)
    resume(rpo, folder, "--env-id runs.theirs.helper:Own-v0")
    forget()
    assert evaluate(rpo, folder)["episodes"] == 2  # the run is now the user's own
    shutil.rmtree(folder)
    Path("lab_envs.py").write_text(ENVS)
    assert (resume(rpo, theirs(stopped, env_id="lab_envs:Own-v0")) / "result.json").exists()


def test_only_the_original_goes_on_sending(stopped, capsys):
    folder = theirs(stopped, track=True, upload_model=True, hf_public=True, wandb_entity="them")
    args = rpo.parse_args(["--resume", str(folder)])
    assert (args.track, args.upload_model, args.hf_public, args.wandb_entity) == (False, False, False, None)
    assert "without --track and --upload-model" in capsys.readouterr().err
    config = read_json(folder / "config.json")
    storage.write_json(folder / "config.json", config | {"stamp": provenance.stamp(folder, config["args"])})
    assert rpo.parse_args(["--resume", str(folder.rename("moved"))]).upload_model
    assert not rpo.parse_args(["--resume", str(shutil.copytree("moved", "copied"))]).upload_model


@pytest.mark.parametrize(
    ("env_id", "shown"),
    [
        ("/home/ada/dog.xml", "dog.xml"),
        ("/home/ada/robots/dog/scene.xml", "dog/scene.xml"),
        ("../ada/dog.xml", "dog.xml"),
        ("dog/scene.xml", "dog/scene.xml"),
        ("dm_control/dog-run-v0", "dm_control/dog-run-v0"),
    ],
)
def test_a_robots_path_is_published_without_its_owner(env_id, shown):
    assert withholding.split({"env_id": env_id}, (), ())[0] == {"env_id": shown}


def test_what_is_compared_elsewhere_keeps_its_settings_and_loses_its_secrets():
    options = {"apiKey": "k", "db": "pg://me:pw@db/x?token=t&size=2", "xml": f"{Path.home()}/a.xml", "spin": 2}
    expected = {"apiKey": "(withheld)", "db": "pg://db/x?&size=2", "xml": "~/a.xml", "spin": 2}
    assert withholding.masked({"env_kwargs": options, "map": "8x8"}) == {"env_kwargs": expected, "map": "8x8"}
