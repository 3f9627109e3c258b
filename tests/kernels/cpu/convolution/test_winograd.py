"""Winograd convolution against direct convolution, exact zeros and ties included."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_all_near, assert_near, launches, run
from tests.kernels.helpers import channels, formats, in_float64
from torch_backprop.layers import convolution

pytestmark = pytest.mark.usefixtures("always")


def unit_geometry(padding=(1, 1)):
    return convolution.Geometry((1, 1), padding, (1, 1), 1)


@settings(max_examples=150)
@given(
    st.integers(1, 5),
    channels,
    channels,
    st.tuples(*[st.integers(1, 21)] * 2),
    st.tuples(*[st.integers(0, 3)] * 2),
    formats,
    formats,
    st.sampled_from([(3, 1), (5, 1), (3, 2), (4, 2)]),
)
def test_winograd(batch, inputs, outputs, size, padding, form, weight_form, algorithm):
    taps, stride = algorithm
    padding = padding if stride == 1 else (1, 1)
    size = [max(side, taps - 2 * pad) for side, pad in zip(size, padding, strict=True)]
    x = torch.randn(batch, inputs, *size).to(memory_format=form)
    weight, bias = torch.randn(outputs, inputs, taps, taps).to(memory_format=weight_form), torch.randn(outputs)
    geometry = unit_geometry(padding)._replace(stride=(stride, stride))
    dy = torch.randn(geometry.output_shape(x.shape, weight.shape)).to(memory_format=form)
    for formula, args in (
        (convolution.convolve, (x, weight, bias, geometry)),
        (convolution.convolve_transposed, (dy, weight, None, x.shape, geometry)),
        (convolution.weight_gradient, (dy, x, weight.shape, geometry)),
    ):
        with launches() as names:
            got = formula(*args)
        assert any("winograd" in name for name in names)
        assert_near(got, formula.__wrapped__(*in_float64(*args)))
    stock = F.conv2d(x, weight, bias, stride, padding)
    assert convolution.convolve(x, weight, bias, geometry).stride() == stock.stride()


@pytest.mark.parametrize(
    "shape", [(1, 9, 10, 9, 301), (1, 17, 16, 150, 6), (70, 5, 7, 4, 4), (2, 400, 200, 5, 5), (50, 70, 130, 8, 8)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_in_many_blocks_and_slices(shape, stride):
    batch, inputs, outputs, *size = shape
    stock, x = torch.nn.Conv2d(inputs, outputs, 3, stride, 1), torch.randn(batch, inputs, *size).requires_grad_()
    with launches() as names:
        got = run(tb.convert(stock), x, ours=True)
    assert (names.count("convolution.winograd.ties.restore"), names.count("convolution.winograd.sums.repair")) == (
        2,
        1,
    )  # none of the three declined
    assert_all_near(got, run(tb.revert(stock).double(), x.double(), ours=False))


def strokes(background):
    """Thick bars and a diagonal band on a flat ground, as in handwriting."""
    x = torch.full((4, 1, 27, 26), background)
    x[:2, :, 5:12, 3:20], x[1:, :, 9:22, 11:17] = torch.rand(2, 1, 7, 17), 1.0
    x[3, 0] = torch.where((torch.arange(27)[:, None] + torch.arange(26) - 26).abs() < 5, 0.75, background)
    return x


@pytest.mark.parametrize("background", [0.0, -0.42])
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("norm", [torch.nn.Identity, torch.nn.BatchNorm2d])
@pytest.mark.parametrize("geometry", [(3,), (3, 2, 1), (4, 2, 1)])
def test_flat_backgrounds_and_zero_biases_break_ties_as_stock_does(background, form, norm, geometry):
    nn = torch.nn
    first, second = nn.Conv2d(1, 20, 3, padding=1), nn.Conv2d(20, 18, *geometry)
    nn.init.zeros_(first.bias), nn.init.zeros_(second.bias)
    model = nn.Sequential(first, norm(20), nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(3, 2))
    x = strokes(background).to(memory_format=form).requires_grad_()
    want = run(model, x, ours=False)
    # Stock's float32 weight gradient is itself 1e-5 out here, and its float64 convolution does not keep the ties in dx.
    want[2] = run(copy.deepcopy(model).double(), x.double(), ours=False)[2]
    with launches() as names:
        got = run(tb.convert(model), x, ours=True)
    assert names.count("convolution.winograd.loops.convolve") == 4
    assert_all_near(got[:3], want[:3])
    assert torch.equal(got[0] == 0, want[0] == 0)


def test_the_input_gradient_is_exactly_zero_outside_the_receptive_field():
    dy = torch.zeros(2, 5, 12, 12)
    dy[0, 3, 6, 5] = 1
    with launches() as names:
        dx = convolution.convolve_transposed(dy, torch.randn(5, 4, 3, 3), None, (2, 4, 12, 12), unit_geometry())
    assert "convolution.winograd.ties.restore" in names
    assert dx.count_nonzero() == dx[0, :, 5:8, 4:7].count_nonzero() == 4 * 9


@settings(max_examples=200)
@given(st.sampled_from([(3, 1), (3, 2), (4, 2)]), st.integers(0, 3), st.booleans(), formats, st.data())
def test_one_repeated_or_empty_field_in_a_noisy_image_is_found(algorithm, padding, transposed, form, data):
    (taps, stride), x = algorithm, torch.randn(1, 19, 14, 17)
    top, left, down, across = (data.draw(st.integers(0, most)) for most in (3, 14, 11, 14))
    patch = x[..., top : top + 3, left : left + 3].clone() * data.draw(st.sampled_from([0, 1]))
    x[..., top : top + 3, left : left + 3] = x[..., down : down + 3, across : across + 3] = patch
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    layer = tb.convert(kind(19, 19, taps, stride, padding if stride == 1 else 1, bias=False))
    with launches() as names:
        got = layer(x.to(memory_format=form))[0, 0].flatten()
    assert "convolution.winograd.ties.restore" in names
    want = tb.revert(layer).double()(x.double())[0, 0].flatten()
    assert not got[want == 0].any()
    assert (got[:, None] == got)[(want[:, None] - want).abs() < 1e-13].all()


@pytest.mark.parametrize("kind", ["identity", "laplacian", "pruned"])
def test_filters_that_make_their_own_zeros_stay_exact(kind):
    x, weight = torch.randn(2, 4, 13, 13).relu().round(), torch.randn(4, 4, 3, 3)
    if kind == "identity":
        torch.nn.init.dirac_(weight)
    elif kind == "laplacian":
        weight[2] = torch.tensor([[1, 1, 1], [1, -8, 1], [1, 1, 1]])
    else:
        weight[1, 1:] = 0
    with launches() as names:
        assert torch.equal(tb.nn.functional.conv2d(x, weight), F.conv2d(x, weight))
    assert names == ["convolution.winograd.loops.convolve"]  # which declined


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spreads_no_further_than_in_stock(value):
    x, layer = torch.randn(2, 3, 12, 12), torch.nn.Conv2d(3, 4, 3)
    x[1, 2, 0, 5] = value
    want = run(layer, x.requires_grad_(), ours=False)
    with launches() as names:
        assert_all_near(run(tb.convert(layer), x, ours=True), want)
    assert {"convolution.winograd.loops.convolve", "convolution.winograd.loops.correlate"} <= set(names)
