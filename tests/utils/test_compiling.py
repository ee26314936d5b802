"""A compiled function never freezes a Python value, and gives what it gives eagerly."""

import functools
import gc
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import knobs
import numpy as np
import pytest
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import nn

from cleanrl_utils import compiling, jax_setup, optim
from cleanrl_utils.errors import UserError, short_errors

SCALE = 1.0
TABLE = {"offset": 0.0}
UNUSED = 0


@dataclass
class Flags:
    weight: float = 1.0
    repeats: int = 1
    gains: list = field(default_factory=lambda: [1.0])
    compile: bool = True


class Net(nn.Module):
    shared = 0.0

    def __init__(self):
        super().__init__()
        self._private = 1.0
        self.inner = nn.Sequential(nn.Identity())
        self.inner.temperature = 1.0

    def forward(self, x):
        return (
            self.inner(x) * self.inner.temperature * self._private * SCALE * knobs.scale + TABLE["offset"] + Net.shared
        )


def run(net, x, args):
    return net(x) * args.weight * args.gains[0]


CHANGES = {
    "flag": lambda patch, net, flags: patch.setattr(flags, "weight", 2.0),
    "item of a flag": lambda patch, net, flags: flags.gains.__setitem__(0, 2.0),
    "NumPy number": lambda patch, net, flags: patch.setattr(net.inner, "temperature", np.float32(2)),
    "private attribute": lambda patch, net, flags: patch.setattr(net, "_private", 2.0),
    "class attribute": lambda patch, net, flags: patch.setattr(Net, "shared", 2.0),
    "global": lambda patch, net, flags: patch.setitem(globals(), "SCALE", 2.0),
    "item of a global": lambda patch, net, flags: patch.setitem(TABLE, "offset", 2.0),
    "another module's": lambda patch, net, flags: patch.setattr(knobs, "scale", 2.0),
    "layer": lambda patch, net, flags: net.inner.__setitem__(0, nn.Tanh()),
    "hook": lambda patch, net, flags: net.inner[0].register_forward_hook(lambda *both: both[-1] + 1),
    "pre-hook": lambda patch, net, flags: net.register_forward_pre_hook(lambda _, x: x[0] + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_wherever_the_value_is_kept(change, tracing_only, monkeypatch):
    act, net, flags = compiling.compiled(small=True)(run), Net(), Flags()
    with compiling.switched_on():
        assert [act(net, torch.ones(1), flags) for _ in range(2)] == [1, 1]
        CHANGES[change](monkeypatch, net, flags)
        assert act(net, torch.ones(1), flags) == run(net, torch.ones(1), flags) != 1


def test_a_graph_is_dropped_with_what_it_guards(tracing_only):
    """A new function can be given the address of one that has gone."""
    apply = compiling.compiled()(lambda x, kind: x * kind.gain)
    with compiling.switched_on():
        kind = type("Kind", (), {"gain": 2})
        assert apply(torch.ones(()), kind) == 2
        del kind
        gc.collect()
        assert apply(torch.ones(()), type("Kind", (), {"gain": 3})) == 3


def test_a_schedule_is_followed_with_few_compilations(capsys):
    """This one is really compiled."""
    act, net, flags = compiling.compiled(small=True)(run), Net(), Flags()
    with compiling.switched_on():
        for step in range(1, 12):
            net.inner.temperature = step / 2
            assert act(net, torch.ones(2), flags).tolist() == [step / 2] * 2
    errors = capsys.readouterr().err
    assert "eagerly" not in errors
    assert errors.count("again") <= 2


def test_a_value_that_cannot_be_an_input_ends_in_eager_mode_with_the_remedy(tracing_only, capsys):
    repeat, flags = compiling.compiled()(lambda x, args: sum(x for _ in range(args.repeats))), Flags()
    with compiling.switched_on():
        for flags.repeats in range(1, 12):
            assert repeat(torch.ones(1), flags).item() == flags.repeats
    assert capsys.readouterr().err.count("fill_()") == 1


def test_no_setting_of_torchs_outlives_a_call(tracing_only):
    with compiling.switched_on():
        compiling.compiled()(torch.neg)(torch.ones(1))
        assert not torch._dynamo.config.trace_autograd_ops


def descend(weight, adam):
    return optim.descend(adam, weight.square().sum())


def test_without_torchs_private_parts_the_stock_compiler_takes_the_same_steps(tracing_only, monkeypatch):
    monkeypatch.setattr(compiling, "_internals", lambda: None)
    weight = nn.Parameter(torch.ones(1))
    adam = optim.Adam([weight], 0.1, betas=(0, 0))  # each step is then the learning rate
    with compiling.switched_on():
        norms = [compiling.compiled()(descend)(weight, adam).item() for _ in range(3)]
    assert norms == pytest.approx([2, 1.8, 1.6])


def test_an_error_in_the_function_is_the_eager_one(tracing_only):
    with compiling.switched_on(), pytest.raises(RuntimeError, match="must match the size") as caught:
        compiling.compiled()(lambda x, y: x + y)(torch.ones(2), torch.ones(3))
    assert type(caught.value) is RuntimeError


# JAX


def weighted(x, args):
    return x * args.weight * SCALE * args.repeats


def test_in_jax_a_float_flag_becomes_an_input_and_other_values_are_followed_or_refused(capsys):
    function = jax_setup.compiled(weighted, flags := Flags())
    for flags.weight in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0):
        assert function(jnp.ones(())) == flags.weight
    assert capsys.readouterr().err.count("again") == 1
    with pytest.raises(UserError, match=r"repeats keeps changing.*float flag"):
        for flags.repeats in range(2, 9):
            assert function(jnp.ones(())) == 6 * flags.repeats


class Knob:
    level = 1.0

    def read(self):
        return self.level


KNOB = Knob()
WRITTEN = np.ones(())
REPLACED = jnp.ones(())
ACTIVATION = jnp.abs
PARTIAL = functools.partial(lambda box: box[0], BOX := [1.0])


def body(x, _):
    return x * SCALE, None


def product(x, args, given):
    x = jax.lax.scan(given.body, x, length=1)[0]
    return ACTIVATION(x * knobs.scale * KNOB.read() * WRITTEN * REPLACED * PARTIAL() * args.gains[0] * given.level)


CACHED = "under scan", "array written to"
JAX_CHANGES = {
    "under scan": lambda patch, flags, given: patch.setitem(globals(), "SCALE", 2.0),
    "another module's": lambda patch, flags, given: patch.setattr(knobs, "scale", 2.0),
    "class attribute": lambda patch, flags, given: patch.setattr(Knob, "level", 2.0),
    "new attribute": lambda patch, flags, given: patch.setitem(vars(KNOB), "level", 2.0),
    "array written to": lambda patch, flags, given: WRITTEN.fill(2),
    "array replaced": lambda patch, flags, given: patch.setitem(globals(), "REPLACED", jnp.zeros(())),
    "function": lambda patch, flags, given: patch.setitem(globals(), "ACTIVATION", jnp.negative),
    "in a partial": lambda patch, flags, given: BOX.__setitem__(0, 2.0),
    "item of a flag": lambda patch, flags, given: flags.gains.__setitem__(0, 2.0),
    "fixed input": lambda patch, flags, given: patch.setattr(given, "level", 2.0),
}


@pytest.mark.parametrize("change", JAX_CHANGES)
def test_in_jax_a_change_is_followed_wherever_the_value_is_kept(change, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", jax.clear_caches if change in CACHED else list)  # spares other tests
    monkeypatch.setitem(globals(), "WRITTEN", np.ones(()))
    BOX[0] = 1.0
    given = Knob()
    given.body = functools.partial(body)  # JAX keeps a trace for each function
    function = jax_setup.compiled(product, flags := Flags(), given=given)
    assert function(1.0) == 1
    JAX_CHANGES[change](monkeypatch, flags, given)
    with jax.disable_jit():
        expected = product(1.0, flags, given)
    assert function(1.0) == expected != 1


def test_in_jax_a_closures_variable_that_keeps_changing_is_named_and_others_do_not_count(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", list)
    width = 0
    function = jax_setup.compiled(lambda x, args: x * width, Flags())
    for count in range(9):
        monkeypatch.setitem(globals(), "UNUSED", count)
        assert function(1.0) == 0
    with pytest.raises(UserError, match="width keeps changing"):
        for width in range(9):
            assert function(1.0) == width


def test_in_jax_a_branch_on_a_scheduled_flag_names_the_remedy():
    function = jax_setup.compiled(lambda x, args: x if args.weight else -x, flags := Flags())
    function(1.0)
    flags.weight = 0.5
    with pytest.raises(UserError, match=r"weight changes while training.*jnp\.where"):
        function(1.0)


def test_ctrl_c_inside_a_callback_of_jaxs_exits_without_a_traceback():
    def interrupted(*buffers):
        raise KeyboardInterrupt

    call = buffer_callback(interrupted, jax.ShapeDtypeStruct((), jnp.float32))
    with pytest.raises(SystemExit, match="130"), short_errors():
        np.asarray(jax.jit(call)(1.0))
