"""The check passes a sound copy, and names what is wrong with a faulty one."""

from pathlib import Path

import numpy as np
import pytest
from edits import ACT, CRITIC, EDITS, FLAGS, JAX, RPO, SAC, before_run, in_loop
from helpers import python
from scripts import TINY

from cleanrl_utils import storage
from cleanrl_utils.check import check, comparing
from cleanrl_utils.errors import UserError

SMALL = "--env-id Pendulum-v1 --no-cuda --num-steps 16 --num-minibatches 2 --update-epochs 2 --hidden-size 8"
# In each of the check's processes, torch traces but generates no code.
TRACING_ONLY = """
if __name__ == "__main__":
    compile = torch.compile
    torch.compile = lambda f, options, **rest: compile(f, backend="aot_eager", **rest)
"""
FAULTS = [
    (ACT, "    actions = policy.actor(obs) + noise * (1 + torch.compiler.is_compiling())\n"),
    before_run("unsaved = nn.Linear(1, 1)\nagent.extra = nn.Parameter(torch.zeros(()))"),
    in_loop("unsaved.bias.data += 1\nagent.critic[0].bias.data += unsaved.bias.data"),
    ("    return loss, metrics\n", "    return loss + agent.extra, metrics\n"),
    ("    evaluation.load(policy, folder, __file__)\n", ""),
]


def test_each_fault_has_its_line_and_the_status_is_1(copy_of):
    done = python("-m", "cleanrl_utils.check", copy_of(RPO, *FAULTS, before=TRACING_ONLY).__file__, *SMALL.split())
    compiling, resuming, evaluating, moving = done.stdout.splitlines()
    assert compiling.startswith("FAIL  compiled differs from eager, first in agent.")
    assert resuming.startswith("FAIL  a resumed run differs from an unbroken one, first in agent.")
    assert evaluating.startswith("FAIL  --evaluate gives")
    assert moving.startswith("FAIL  agent.extra has a gradient and did not move")
    assert done.returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["rnd", "batch_norm", "jax_priorities"])
def test_a_sound_copy_passes(edit, copy_of, tmp_path):
    name, changes, before = EDITS[edit]
    flags = f"{TINY[name]} {FLAGS[name]} --num-envs 2".split()
    done = python("-m", "cleanrl_utils.check", copy_of(name, *changes, before=before).__file__, *flags, cwd=tmp_path)
    assert [line[:4] for line in done.stdout.splitlines()] == ["ok  "] * 4, done.stdout + done.stderr
    assert done.returncode == 0
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_bias_whose_gradient_is_only_rounding_is_no_fault(copy_of):
    normalised = "self.network.insert(1, nn.BatchNorm1d(args.hidden_size))"
    script = copy_of(SAC, (CRITIC, f"{CRITIC}        {normalised}\n"))
    findings = check(Path(script.__file__), f"{TINY[SAC]} {FLAGS[SAC]}".split()).findings
    assert [finding.text for finding in findings if not finding.passed] == []


@pytest.mark.slow
def test_in_jax_a_network_whose_step_is_dropped_is_named(copy_of):
    script = copy_of(JAX, ("State(state.bounds, actor, critic,", "State(state.bounds, state.actor, critic,"))
    done = python("-m", "cleanrl_utils.check", script.__file__, *f"{TINY[JAX]} {FLAGS[JAX]}".split())
    assert "of actor_loss has a gradient and did not move" in done.stdout


def test_the_first_tensor_to_differ_is_named_with_its_step(tmp_path):
    def snapshots(name, *values):
        (tmp_path / name).mkdir()
        for step, (a, b) in enumerate(values):
            storage.save_tree(
                tmp_path / name / f"{step}.npz", {"weights": {"a": np.array([a]), "b": np.array([b])}, "rest": {}}
            )
        return tmp_path / name

    eager = snapshots("eager", (0, 0), (1, 1), (2, 2))
    other = snapshots("other", (0, 0), (1.01, 1.1), (5, 5))
    assert comparing.exactly(eager, other) == "a, at step 1"
    assert comparing.beyond_rounding(eager, other) == "b, at step 1: by 0.1, where training has moved it by 1"
    assert comparing.beyond_rounding(eager, other, nudged=other) is None


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"nothing\.py is not a file"):
        check(tmp_path / "nothing.py", [])


@pytest.mark.parametrize(("offset", "agrees"), [(1e-4, True), (1e-2, False)])
def test_a_running_mean_near_zero_is_judged_by_its_deviation(offset, agrees, tmp_path):
    for name, mean in (("eager", 1e-5), ("compiled", offset)):
        (tmp_path / name).mkdir()
        for step in (0, 1):
            weights = {"norm.mean": np.array([step * mean]), "norm.var": np.ones(1)}
            storage.save_tree(tmp_path / name / f"{step}.npz", {"weights": weights})
    assert (comparing.beyond_rounding(tmp_path / "eager", tmp_path / "compiled") is None) == agrees
