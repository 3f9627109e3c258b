"""A formula writes over a spare tensor only where the rest of `forward` could not see the difference."""

import pytest
import torch

import torch_backprop as tb
from tests.helpers import assert_near
from torch_backprop.core import Function, apply, destination, pointwise


@pointwise
def mixed(a, b):
    return 2 * a + b


@pointwise
def both(a):
    return 2 * a, 3 * a


def last(ctx, x):
    return mixed(x, x)


def then_saved(ctx, x):
    y, other = both(x)
    ctx.save_for_backward(other)
    return y


def told_to(ctx, x):
    y = mixed(x, 1.0, out=destination(ctx))
    ctx.note = y.shape
    return y


def then_read(ctx, x):
    return mixed(x, 1.0) + x


def nested(ctx, x):
    return torch.mul(x, mixed(x, 1.0))


def second_result(ctx, x):
    _, y = both(x)
    return y


def then_used_for_a_mask(ctx, x):
    y = mixed(x, 1.0)
    ctx.save_for_backward(x > 0)
    return y


def overlapping(ctx, x):
    return mixed(x, x[:1])


def in_a_helper(ctx, x):
    return last(ctx, x) + x


OVERWRITING = (last, then_saved, told_to)


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize(
    "forward", [*OVERWRITING, then_read, nested, second_result, then_used_for_a_mask, overlapping, in_a_helper]
)
def test_in_place_gives_the_same_result(forward, rows):
    op, x = type("Op", (Function,), {"forward": staticmethod(forward)}), torch.randn(rows, 40)
    want, version = apply(op, x), x._version
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert apply(op, x, inplace=True) is x
    assert_near(x, want)
    assert x._version > version
    if rows > 3:
        assert ("aten::copy_" not in {event.key for event in profile.key_averages()}) == (forward in OVERWRITING)


@pytest.mark.parametrize(
    "call",
    [
        *[
            lambda F, x, name=name: getattr(F, name)(x, inplace=True)
            for name in ("relu", "leaky_relu", "relu6", "hardsigmoid", "dropout", "dropout1d")
        ],
        lambda F, x: F.rrelu(x, training=True, inplace=True),
        lambda F, x: F.add_(x, 2),
    ],
)
def test_our_ops_in_place_copy_nothing(call):
    x = torch.randn(3000, 40, requires_grad=True).clone()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        call(tb.nn.functional, x)
    assert not [
        event for event in profile.events() if event.key == "aten::copy_" and event.input_shapes[0] == [3000, 40]
    ]
