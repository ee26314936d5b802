"""A compiled function never freezes a Python value. The functions here are tiny, and are really compiled."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from cleanrl_utils import compiling, jax_setup
from cleanrl_utils._watch import Watch
from cleanrl_utils.errors import UserError

SCALE = 1.0
TABLE = {"offset": 0.0}
UNUSED = 0


@dataclass
class Flags:
    weight: float = 1.0
    repeats: int = 1
    compile: bool = True


class Net(torch.nn.Module):
    shared = 0.0

    def __init__(self):
        super().__init__()
        self._private = 1.0
        self.inner = torch.nn.Identity()
        self.inner.temperature = 1.0

    def forward(self, x):
        return x * self.inner.temperature * SCALE + TABLE["offset"] + Net.shared


def run(net, x, args):
    return net(x) * args.weight


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda patch, net, flags: patch.setattr(flags, "weight", 2.0), "weight"),
        (lambda patch, net, flags: patch.setattr(net.inner, "temperature", np.float32(2)), "temperature"),
        (lambda patch, net, flags: patch.setattr(Net, "shared", 2.0), "shared"),
        (lambda patch, net, flags: patch.setitem(globals(), "SCALE", 2.0), "SCALE"),
        (lambda patch, net, flags: patch.setitem(TABLE, "offset", 2.0), "offset"),
        (lambda patch, net, flags: patch.setattr(net, "_private", 2.0), "_private"),
        (lambda patch, net, flags: patch.setitem(TABLE, "new", 2.0), "the length of a dict"),
        (lambda patch, net, flags: patch.setitem(globals(), "UNUSED", 2), None),
    ],
)
def test_a_change_is_noticed_wherever_the_value_is_kept(change, name, monkeypatch):
    net, flags = Net(), Flags()
    watch = Watch(run, (net, torch.ones(1), flags))
    assert watch.changed() is None
    change(monkeypatch, net, flags)
    assert watch.changed() == name


def test_a_small_function_follows_a_schedule_with_few_compilations(capsys):
    act, net, flags = compiling.compiled(small=True)(run), Net(), Flags()
    with compiling.switched_on():
        for step in range(1, 9):
            net.inner.temperature = step / 2
            assert act(net, torch.ones(2), flags).tolist() == [step / 2] * 2
    assert "eagerly" not in capsys.readouterr().err


def test_a_value_that_cannot_be_an_input_ends_in_eager_mode_with_the_remedy(capsys, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, dynamic=None, **_: compile(f, dynamic=dynamic, backend="eager"))
    repeat, flags = compiling.compiled()(lambda x, args: sum(x for _ in range(args.repeats))), Flags()
    with compiling.switched_on():
        for flags.repeats in range(1, 9):
            assert repeat(torch.ones(1), flags).item() == flags.repeats
    assert capsys.readouterr().err.count("fill_()") == 1


def weighted(x, args):
    return x * args.weight * SCALE * args.repeats


def test_in_jax_a_float_flag_becomes_an_input_and_other_values_are_followed_or_refused(capsys, monkeypatch):
    function = jax_setup.compiled(weighted, flags := Flags())
    for flags.weight in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0):
        assert function(jnp.ones(())) == flags.weight
    assert capsys.readouterr().err.count("again") == 1
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert function(jnp.ones(())) == 12
    with pytest.raises(UserError, match=r"repeats keeps changing.*float flag"):
        for flags.repeats in range(2, 9):
            assert function(jnp.ones(())) == 12 * flags.repeats


def test_in_jax_an_array_that_is_replaced_is_followed(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", jnp.ones(2))
    function = jax_setup.compiled(weighted, Flags())
    function(1.0)
    monkeypatch.setitem(globals(), "SCALE", jnp.zeros(2))
    assert function(1.0).tolist() == [0, 0]


def test_in_jax_a_branch_on_a_scheduled_flag_names_the_remedy():
    function = jax_setup.compiled(lambda x, args: x if args.weight else -x, flags := Flags())
    function(1.0)
    flags.weight = 0.5
    with pytest.raises(UserError, match=r"weight changes while training.*jnp\.where"):
        function(1.0)
