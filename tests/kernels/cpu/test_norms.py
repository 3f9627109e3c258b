"""The norms' statistics and backward pass."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, launches, run
from torch_backprop.layers import normalization

pytestmark = pytest.mark.usefixtures("always")


@st.composite
def norms(draw):
    groups, size = draw(st.sampled_from([1, 2, 5])), draw(st.lists(st.sampled_from([2, 5, 16, 41]), max_size=2))
    count, affine = groups * draw(st.sampled_from([3, 8, 19])), draw(st.booleans())
    x = torch.randn(draw(st.integers(4, 7)), *size, count).movedim(-1, 1) + 3
    x = x.contiguous() if draw(st.booleans()) else x
    layers = [
        (tb.nn.BatchNorm2d if len(size) == 2 else tb.nn.BatchNorm1d)(count, affine=affine).train(draw(st.booleans())),
        tb.nn.LayerNorm(x.shape[1:], elementwise_affine=affine),
        *([tb.nn.RMSNorm(x.shape[1:], 1e-5, affine)] if x.is_contiguous() else []),
        *([tb.nn.GroupNorm(groups, count, affine=affine)] if size else []),
    ]
    layer = draw(st.sampled_from(layers))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer, x


@settings(max_examples=150)
@given(norms(), st.booleans())
def test_norms(layer_and_input, sliced):
    layer, x = layer_and_input
    how = (lambda m, x: torch.cat([x, m.layer(x)], 1)) if sliced else (lambda m, x: m.layer(x))
    with launches() as names:
        got = run(Call(how, layer=copy.deepcopy(layer)), x.requires_grad_(), ours=True)
    assert sum(name.startswith("norms.loops.differentiate") for name in names) == (layer.training or layer.affine)
    assert_all_near(got, run(Call(how, layer=tb.revert(layer).double()), x.double(), ours=False))


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("values", ["far from zero", "outliers first", "constant"])
def test_statistics_in_one_pass_do_not_cancel(values, form):
    x = torch.randn(64, 3, 64, 64) * (values != "constant") + (1e5 + 0.1 if values != "outliers first" else 0)
    if values == "outliers first":  # wherever a guess of the mean might look
        x[:, :, 0, :16][::4] = 1e4
    arguments = normalization.Scheme((0, 2, 3), (0, 2, 3), 1e-5), None, None, 0.0
    with launches() as names:
        got = normalization.statistics(x.to(memory_format=form), *arguments)
    assert names
    assert_all_near(got, normalization.statistics.__wrapped__(x.double(), *arguments), 2e-6)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [0, 77])
def test_running_averages_take_a_value_that_is_not_finite_as_stock_does(form, value, place):
    x, layers = torch.randn(6, 8, 10, 10), (tb.nn.BatchNorm2d(8), torch.nn.BatchNorm2d(8))
    x.view(-1)[place] = value
    with launches() as names:
        got, want = ([layer(x.to(memory_format=form)), *layer.buffers()] for layer in layers)
    assert any(name.startswith("norms.statistics") for name in names)
    assert_all_near(got, want)
