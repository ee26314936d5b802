"""ONNX, video, the window, W&B and the progress bar."""

import json
import os
import pty
import shutil
import subprocess
import sys
import termios
from contextlib import suppress

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import argv, evaluate, only_run, python, same_weights, scalars, train, user_env

from cleanrl import rpo_continuous_action as rpo


def test_onnx_maps_raw_observations_to_the_policys_actions(tmp_path):
    flags = "--env-id toy_envs:Counter-v0 --rescale-actions --learning-rate 0.05 --export-onnx"
    folder = train(rpo, tmp_path, flags)
    (folder / "policy.onnx").unlink()
    evaluate(rpo, folder, "--export-onnx")
    policy = rpo.load_policy(str(folder), rpo.parse_args(["--evaluate", str(folder)]))
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    for count in (1, 50):
        obs = np.random.default_rng(0).normal(5, 30, (count, 2)).astype(np.float32)
        (actions,) = session.run(["action"], {"observation": obs})
        np.testing.assert_allclose(actions, policy(torch.from_numpy(obs)), atol=1e-4)
    assert actions.std(0).min() > 0.01 and (actions >= [-1, 0.0999]).all() and (actions <= [0.3001, 50]).all()


def assert_shows_motion(path, length):
    with imageio.get_reader(path) as reader:
        frames = [frame.astype(float) for frame in reader.iter_data()]
    assert len(frames) == length and (np.abs(frames[-1] - frames[0]) > 40).sum() > 300


@pytest.mark.parametrize(
    "task",
    [
        "dm_control/walker-run-v0",
        pytest.param("HalfCheetah-v5 --env-backend envpool", marks=pytest.mark.slow),
        "Pendulum-v1",
    ],
)
def test_the_third_video_shows_motion_and_filming_changes_nothing(tmp_path, task):
    flags = f"--env-id {task} --max-episode-steps 8 --eval-interval 32"
    onnx = "--export-onnx" if "walker" in task else ""  # loads Triton, which must get on with the GL driver
    done = python(rpo.__file__, *argv(tmp_path / "filmed", f"{flags} --capture-video {onnx}"))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    filmed, plain = only_run(tmp_path / "filmed"), train(rpo, tmp_path, flags)
    assert sorted(os.listdir(filmed / "videos")) == ["step-32.mp4", "step-64.mp4", "step-96.mp4"]
    assert_shows_motion(filmed / "videos/step-96.mp4", 8)
    assert same_weights(filmed, plain)
    assert scalars(filmed, "eval/episodic_return") == scalars(plain, "eval/episodic_return")


@pytest.mark.slow
def test_evaluate_films_every_episode(tmp_path):
    folder = train(rpo, tmp_path, "--env-id Hopper-v5 --max-episode-steps 20")
    done = python(rpo.__file__, "--evaluate", folder, "--eval-episodes", 3, "--capture-video")
    assert json.loads(done.stdout.splitlines()[-1])["episodes"] == 3
    assert_shows_motion(folder / "videos/eval-2.mp4", 20)


@pytest.mark.parametrize("backend", ["disable", "no-such-gl"])
def test_video_without_gl_stops_before_training(tmp_path, backend):
    flags = "--env-id dm_control/walker-run-v0 --capture-video"
    done = python(rpo.__file__, *argv(tmp_path, flags), MUJOCO_GL=backend)
    assert done.returncode == 1 and "libegl1" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
def test_render_plays_in_a_window_and_needs_a_display(tmp_path):
    folder = train(rpo, tmp_path, "--env-id dm_control/cartpole-swingup-v0 --max-episode-steps 5")
    shown = python(rpo.__file__, "--evaluate", folder, "--render", prefix=("xvfb-run", "-a"))
    assert shown.returncode == 0 and json.loads(shown.stdout.splitlines()[-1]) == evaluate(rpo, folder)
    assert "--render needs a display" in python(rpo.__file__, "--evaluate", folder, "--render").stderr


def wandb_records(path):
    """The records of an offline W&B file: a LevelDB log, whose blocks are 32 KiB, of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(message)
            message = b""


def test_wandb_mirrors_the_log_inside_the_run_folder(tmp_path):
    flags = "--track --wandb-project-name trial --num-envs 2"
    done = python(rpo.__file__, *argv("runs", flags), cwd=tmp_path, WANDB_TAGS="idea")
    assert done.returncode == 0 and os.listdir(tmp_path) == ["runs"]
    folder = only_run(tmp_path / "runs")
    records = list(wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb"))))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name, list(run.tags)) == ("trial", folder.name, ["idea"])
    assert {item.key: item.value_json for record in records for item in record.config.update}["num_envs"] == "2"
    rows = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item} for record in records]
    mirrored = [(row["global_step"], row["charts/episodic_return"]) for row in rows if "charts/episodic_return" in row]
    episodes = np.array(scalars(folder, "charts/episodic_return"))
    logging_step = np.ceil(episodes[:, 0] / 32) * 32
    means = [(step, episodes[logging_step == step, 1].mean()) for step in (32, 64, 96)]
    assert len(episodes) == 8
    np.testing.assert_allclose(mirrored, means, rtol=1e-6)
    listed = [json.loads(x)["last"] for row in rows if (x := row.get("episodes/charts/episodic_return"))]
    np.testing.assert_allclose(np.concatenate(listed), episodes, rtol=1e-6)


def test_a_terminal_gets_a_bar_and_a_file_gets_plain_lines(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process = subprocess.Popen([sys.executable, rpo.__file__, *argv(tmp_path)], env=user_env(), stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # reading fails once the other end is closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait() == 0 and all(part in screen for part in (b"100%", b"step/s", b"return -", b"<00:00"))
    logged = python(rpo.__file__, *argv(tmp_path))
    assert "global_step=96, episodic_return=-" in logged.stdout and logged.stderr == ""
