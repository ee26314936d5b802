"""Compiling is timed apart, and is in no comparison."""

import time

import jax
import pytest
import torch
from helpers import read_json, resume
from scripts import launcher, load

from cleanrl_utils import compiling, jax_setup
from cleanrl_utils.machine import compile_clock
from cleanrl_utils.rlops import local
from cleanrl_utils.training import Run


def test_spans_within_a_span_count_once(monkeypatch):
    monkeypatch.setattr(compile_clock, "_spans", [])
    monkeypatch.setattr(compile_clock, "_total", 0.0)
    for span in [(0, 1), (3, 4), (5, 6), (2, 7)]:
        compile_clock.add(*span)
    assert compile_clock.seconds() == 6


def counted(function, *inputs):
    before = compile_clock.seconds()
    function(*inputs)
    return compile_clock.seconds() > before


def test_jax_counts_each_new_shape_and_no_other_call():
    jax_setup.configure(cuda=False)
    double = jax.jit(lambda x: 2 * x)
    assert [counted(double, torch.ones(size).numpy()) for size in (1, 1, 2)] == [True, False, True]


def test_so_does_torch(tracing_only):
    double = compiling.compiled()(lambda x: 2 * x)
    with compiling.switched_on():
        assert [counted(double, torch.ones(size)) for size in (1, 1, 2, 2)] == [True, False, True, False]


def test_rlops_leaves_it_out_before_and_after_a_resume(tmp_path, monkeypatch):
    begin = Run.begin

    def compiling_for_a_second(run):
        begin(run)
        with compile_clock.running():
            time.sleep(1)

    monkeypatch.setattr(Run, "begin", compiling_for_a_second)
    name = "rpo_continuous_action"
    result = read_json(resume(load(name), launcher(name).stopped(tmp_path)) / "result.json")
    series = local.find_runs([tmp_path], [])[0].load("eval/episodic_return", "global_step")
    assert result["compile_seconds"] == pytest.approx(2, abs=0.3)
    assert series.runtime == result["seconds"] - result["compile_seconds"]
    assert series.seconds[-1] == pytest.approx(series.runtime, abs=0.5)
