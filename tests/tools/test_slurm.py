"""Slurm job arrays: the filled template under bash, and a real one-node cluster."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, TINY, read_json, same_weights, train

from cleanrl import rpo_continuous_action as rpo
from cleanrl_utils.benchmark import __main__ as benchmark
from cleanrl_utils.benchmark import jobs
from cleanrl_utils.errors import UserError

CPU = ["--slurm-template-path", str(ROOT / "benchmark/slurm_cpu.template"), "--slurm-ntasks", "1"]
GPU = ["--slurm-template-path", str(ROOT / "benchmark/slurm_gpu.template"), "--slurm-ntasks", "2"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")


def written(*flags):
    assert benchmark.main(["--no-auto-tag", *flags]) == 0
    (script,) = Path("slurm").glob("*.slurm")
    return script


def test_each_array_task_gets_its_words_and_key():
    show = "import json, os, sys; print(json.dumps([os.environ['CLEANRL_RUN_KEY'], *sys.argv[1:]]))"
    command, env_ids = (sys.executable, "-c", show, "$HOME {{seeds}}"), ["a b", "$(touch hit)';*"]
    script = written(*CPU, "--slurm-total-cpus", "3", "--command", shlex.join(command), "--env-ids", *env_ids)
    assert "--array=0-5\n" in script.read_text() and Path("slurm/logs").is_dir()
    for task, (env_id, seed) in enumerate((env_id, seed) for env_id in env_ids for seed in (1, 2, 3)):
        srun = 'srun() { [ $1 = --cpus-per-task=3 ] && "${@:2}"; }'  # a DOUBLE
        line = f"{srun}; SLURM_ARRAY_TASK_ID={task}; . {script}"
        seen = json.loads(subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout)
        assert seen == [jobs.Job(command, env_id, seed).key, command[-1], "--env-id", env_id, "--seed", str(seed)]
    assert not Path("hit").exists()


def test_a_sweep_has_an_array_for_each_setting():
    flags = ["--slurm-total-cpus", "1", "--command", "x", "--env-ids", "A", "--sweep", "gamma=0.9,0.8"]
    assert benchmark.main(["--no-auto-tag", *CPU, *flags]) == 0
    texts = [path.read_text() for path in Path("slurm").glob("*.slurm")]
    assert sorted(text.splitlines()[-1].split()[3] for text in texts) == ["--gamma=0.8", "--gamma=0.9"]
    assert all("--array=0-2\n" in text for text in texts)


def test_the_gpu_template():
    numbers = ["--slurm-gpus-per-task", "2", "--slurm-total-cpus", "10", "--slurm-nodes", "1"]
    text = written(*GPU, *numbers, "--command", "x", "--env-ids", "A").read_text()
    assert text.count(" --cpus-per-task=10") == 2 and "#SBATCH --nodes=1\n" in text and "{{" not in text
    assert "--ntasks=1\n" in text and "--gpus-per-task=4\n" in text  # one copy of the run, with every GPU


def test_several_tasks_are_one_copy_with_all_the_cpus(capsys):
    text = written(*CPU[:-1], "4", "--slurm-total-cpus", "8", "--command", "x", "--env-ids", "A").read_text()
    assert "--ntasks=1\n" in text and "--cpus-per-task=8\n" in text
    assert not capsys.readouterr().err


def test_a_users_template_from_notepad(capsys):
    Path("mine").write_bytes("#!/bin/bash\r\n#SBATCH --ntasks={{ntasks}}\r\nsrun {{command}}\r\n".encode("utf-8-sig"))
    script = written("--slurm-template-path", "mine", "--slurm-ntasks", "3", "--command", "x", "--env-ids", "A")
    assert script.read_bytes() == b"#!/bin/bash\n#SBATCH --ntasks=3\nsrun x\n"
    assert "starts 3 copies" in capsys.readouterr().err


def test_a_tag_reaches_the_arrays_keys(monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "candidate")
    text = written(*CPU, "--slurm-total-cpus", "1", "--command", "x", "--env-ids", "A").read_text()
    assert f"run_keys=({jobs.Job(('x',), 'A', 1).key}-" in text


def test_a_missing_number_or_sbatch_is_named(monkeypatch):
    with pytest.raises(UserError, match="--slurm-gpus-per-task"):
        written(*GPU, "--command", "x", "--env-ids", "A")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="sbatch is not installed"):
        written(*CPU, "--slurm-total-cpus", "1", "--command", "x", "--env-ids", "A", "--workers", "1")


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output(line):
    return subprocess.run(line.split(), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """munged, slurmctld and slurmd on localhost, with ports and state of their own."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))) or os.geteuid():
        pytest.skip("needs root, and `apt install slurm-wlm munge`")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    host = socket.gethostname().split(".")[0]
    (key := tmp_path / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={ports[0]}
        SlurmdPort={ports[1]}
        SlurmUser={getpass.getuser()}
        AuthInfo=socket={tmp_path}/munge,cred_expire=10
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        SelectType=select/cons_tres
        SchedulerParameters=sched_interval=2,batch_sched_delay=0
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
        PartitionName=all Nodes=ALL Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:
        for daemon in (
            ["munged", "-F", "-f", f"--socket={tmp_path}/munge", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(daemon)).terminate)
            wait_for((tmp_path / "munge").exists, 10)
        wait_for(lambda: output("sinfo -h -o %t") == "idle", 60)
        stack.callback(output, "scancel --partition all")
        yield


@pytest.mark.slow
def test_a_requeued_job_resumes_on_a_real_cluster(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    long_run = "--total-timesteps 24000"
    command = shlex.join([sys.executable, rpo.__file__, *TINY.split()[2:], *long_run.split()])
    flags = ["--env-ids", "toy_envs:Target-v0", "--num-seeds", "2", "--workers", "1", "--slurm-total-cpus", "1"]
    written(*CPU, *flags, "--command", command)
    job = capsys.readouterr().out.split()[-1]
    wait_for(lambda: any("global_step" in log.read_text() for log in Path("slurm/logs").iterdir()))
    subprocess.run(["scontrol", "requeue", f"{job}_0"], check=True)  # what pre-emption does
    wait_for(lambda: len(list(Path("runs").glob("*/result.json"))) == 2)
    first, _ = sorted(Path("runs").iterdir())
    assert read_json(first / "config.json")["resumed_at"][0] > 0
    assert same_weights(first, train(rpo, tmp_path / "whole", long_run))
