"""Absurd values are refused at once, before anything is built."""

import dataclasses
import typing

import pytest
from helpers import python
from scripts import TINY, argv, launcher, load

from cleanrl_utils import machine
from cleanrl_utils.errors import UserError

# For these, any large whole number is harmless, or is compared with the memory once a row's size is known.
COUNTS = {"total_timesteps", "seed", "eval_interval", "checkpoint_interval", "save_interval", "render_interval"}
COUNTS |= {"max_episode_steps", "short_length", "buffer_size", "learning_starts", "measure_burnin"}
COUNTS |= {"target_network_frequency"}


def holds(hint, kind):
    return hint is kind or any(holds(part, kind) for part in typing.get_args(hint))


@pytest.mark.parametrize("name", TINY)
def test_every_numeric_flag_refuses_absurd_values(name):
    script, sound = load(name), launcher(name).args()
    tried = set()
    for flag, hint in typing.get_type_hints(script.Args).items():
        values = [float("nan"), float("inf"), -float("inf")] if holds(hint, float) else []
        if holds(hint, int):
            values = [-1, 10**30] + [10**8] * (flag not in COUNTS)
        for value in values:
            tried.add(flag)
            listed = [value] if typing.get_origin(hint) is list else value
            with pytest.raises(UserError, match=rf"^--{flag.replace('_', '-')} must be (a finite number|.*\d)"):
                dataclasses.replace(sound, **{flag: listed}).check()
    assert {flag for flag, value in vars(sound).items() if type(value) in (int, float)} <= tried


@pytest.mark.parametrize(
    ("name", "flags", "limit"),
    [
        ("rpo_continuous_action", "--hidden-size 1e6", "16,384"),
        ("ddpg_jax", "--batch-size 1e10", "4,194,304"),
        ("fasttd3_playground", "--num-atoms 1e9", "4,096"),
        ("sac_playground", "--num-envs 1e8", "262,144"),
        ("fasttd3_multitask", "--num-eval-envs 1e8", "262,144"),
        ("ppo_playground", "--eval-episodes 1e12", "1,000,000"),
        ("ppo_continuous_action", "--total-timesteps 1e999999", "1,000,000,000,000,000,000"),
    ],
)
def test_the_limit_is_stated(name, flags, limit, tmp_path):
    with pytest.raises(UserError, match=f"{flags.split()[0]} must be from . to {limit}$"):
        launcher(name).train(tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_a_process_under_a_memory_cap_refuses_in_one_line(tmp_path):
    flags = argv("rpo_continuous_action", f"--hidden-size 1e6 --runs-dir {tmp_path}")
    done = python(load("rpo_continuous_action").__file__, *flags, prefix=["prlimit", f"--data={2 << 30}"])
    assert (done.returncode, done.stderr) == (1, "error: --hidden-size must be from 1 to 16,384\n")


@pytest.mark.parametrize("width", [16_384, pytest.param(6000, marks=pytest.mark.slow)])
def test_an_allocation_that_fails_gives_one_line_and_no_folder(width, tmp_path):
    """The weights do not fit, or their first update does not."""
    flags = argv("rpo_continuous_action", f"--hidden-size {width} --runs-dir {tmp_path}")
    done = python(load("rpo_continuous_action").__file__, *flags, prefix=["prlimit", f"--data={2 << 30}"])
    assert done.stderr.startswith("error: memory ran out") and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in TINY if "atari" not in name and "playground" not in name])
def test_sizes_that_are_absurd_only_together_are_compared_with_the_memory(name, tmp_path):
    width = "--critic-hidden-dim" if name.startswith(("fasttd3", "flashsac")) else "--hidden-size"
    width += "s" * name.endswith(("qn", "locomotion", "robot"))
    batch = "--num-steps 1e6 --num-envs 4 --total-timesteps 1e7" if name[0] in "pr" else "--batch-size 4e6"
    with pytest.raises(UserError, match="GB"):
        launcher(name).train(tmp_path, f"{width} 16000 {batch}")


@pytest.mark.parametrize(
    "variables", [{"SLURM_MEM_PER_NODE": "1000"}, {"SLURM_MEM_PER_CPU": "250", "SLURM_CPUS_ON_NODE": "4"}]
)
def test_memory_is_compared_with_slurms_limit(variables, monkeypatch):
    machine.require_memory(1_100_000_000, "it", "--flag")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"needs 1\.1 GB and this job has 1\.0; lower --flag"):
        machine.require_memory(1_100_000_000, "it", "--flag")


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000\n", "job/step/memory.max": "max\n"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_containers_limit_is_read(line, files, tmp_path):
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{name}": x for name, x in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(machine._job_memory(tmp_path)) == [5000]
