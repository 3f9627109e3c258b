"""The im2col, grouped and 1x1 convolutions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, launches, run
from tests.kernels.helpers import channels, formats
from torch_backprop.core.layout import memory_format

pytestmark = pytest.mark.usefixtures("always")


@st.composite
def convolutions(draw):
    dims, depthwise, groups = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.sampled_from([1, 1, 3]))
    taps, stride, dilation = (
        [draw(st.integers(1, most)) for _ in range(dims)] for most in (5 if dims < 3 else 2, 3, 2)
    )
    padding, inputs = [draw(st.integers(0, 3)) for _ in range(dims)], draw(channels) + depthwise
    size = [
        gap * (each - 1) + draw(st.integers(1, (300, 40, 6)[dims - 1]))
        for each, gap in zip(taps, dilation, strict=True)
    ]
    options = (
        inputs * (1 if depthwise else groups),
        inputs if depthwise else draw(channels) * groups,
        taps,
        stride,
        padding,
        dilation,
        inputs if depthwise else groups,
    )
    x = torch.randn(draw(st.integers(1, 5)), *size, options[0]).movedim(-1, 1)
    return getattr(torch.nn, f"Conv{dims}d")(*options), x.contiguous() if depthwise == draw(
        st.booleans()
    ) or not depthwise else x


@settings(max_examples=150)
@given(convolutions())
def test_im2col_and_depthwise_convolution(layer_and_input):
    layer, x = layer_and_input
    with launches() as names:
        got = run(tb.convert(layer), x.requires_grad_(), ours=True)
    if memory_format(x) == torch.contiguous_format:
        assert (
            sum(
                name.startswith(("convolution.im2col", "convolution.grouped", "convolution.winograd", "matmul.gemm"))
                for name in names
            )
            == 3
        )
    assert_all_near(got[:3], run(tb.revert(layer).double(), x.double(), ours=False)[:3])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("inputs", "side", "taps"), [(300, 8, 1), (7, 40, 1), (3, 16, 7), (2, 28, 7), (5, 7, 7)])
def test_im2col_convolution_in_blocks_of_whole_images(inputs, side, taps, bias):
    layer, x = torch.nn.Conv2d(inputs, 21, taps, padding=taps // 2, bias=bias), torch.randn(22, inputs, side, side)
    with launches() as names:
        got = run(tb.convert(layer), x.requires_grad_(), ours=True)
    assert sum(name.startswith("convolution.im2col") for name in names) == 3
    assert_all_near(got, run(tb.revert(layer).double(), x.double(), ours=False))


@given(channels, channels, st.sampled_from([(1, 1), (3, 7), (20, 31)]), formats, formats, st.booleans())
def test_one_by_one_convolution(inputs, outputs, size, form, weight_form, transposed):
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    model = Call(lambda m, x: torch.cat([x, m.layer(x[:, 1:])], 1), layer=kind(inputs + 1, outputs + 1, 1))
    x = torch.randn(3, inputs + 2, *size).to(memory_format=form).requires_grad_()
    with launches() as names:
        got = run(tb.convert(model.to(memory_format=weight_form)), x, ours=True)
    assert form == torch.contiguous_format or names.count("matmul.gemm.product") >= 2  # dy is contiguous
    assert_all_near(got, run(tb.revert(model).double(), x.double(), ours=False))


@pytest.mark.parametrize("groups", [1, 20])
def test_bfloat16_convolution_rounds_only_its_results(groups):
    layer, x = (
        torch.nn.Conv2d(20, 20, 3, groups=groups).bfloat16(),
        torch.randn(3, 20, 9, 9).bfloat16().requires_grad_(),
    )
    with launches() as names:
        got = run(tb.convert(layer), x, ours=True)
    assert sum(name.startswith(("convolution.winograd.loops", "convolution.grouped")) for name in names) == 3
    assert_all_near(got, run(tb.revert(layer).double(), x.double(), ours=False), 2**-8)


@settings(max_examples=40)
@given(st.sampled_from([4, 8]), st.integers(2, 5), st.integers(1, 3), st.integers(1, 2), formats, st.data())
def test_narrow_groups_keep_to_themselves(width, groups, stride, dilation, form, data):
    taps, padding, *size = (data.draw(st.integers(*each)) for each in ((1, 4), (0, 2), (7, 19), (7, 19)))
    layer = torch.nn.Conv2d(width * groups, width * groups, (3, taps), stride, padding, dilation, groups)
    x = torch.randn(3, width * groups, *size).to(memory_format=form)
    with launches() as names:
        got = run(tb.convert(layer), x.requires_grad_(), ours=True)
    assert sum(name.startswith("convolution.grouped") for name in names) == 3
    spoilt = layer(x.index_fill(1, torch.arange(width), torch.nan))
    assert_all_near(got, run(tb.revert(layer).double(), x.double(), ours=False))
    assert torch.equal(spoilt[:, width:], got[0][:, width:])
