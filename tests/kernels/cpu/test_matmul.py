"""The matrix product, on operands with any strides."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near, launches
from tests.kernels.helpers import in_float64
from torch_backprop.kernels.cpu.matmul import widening, zero_rows
from torch_backprop.layers import linear

pytestmark = pytest.mark.usefixtures("always")


@given(*[st.sampled_from([1, 2, 7, 16, 33, 100, 300, 600])] * 3, st.booleans(), st.booleans(), st.integers(1, 2))
def test_product(rows, depth, columns, flip_a, flip_b, gap):
    a = torch.randn(depth, rows).T if flip_a else torch.randn(rows, depth * gap)[:, ::gap]
    b = torch.randn(columns, depth * gap)[:, ::gap].T if flip_b else torch.randn(depth, columns)
    bias = torch.randn(columns, 2)[:, 0]
    with launches() as names:
        assert_near(linear.product(a, b, bias), linear.product.__wrapped__(*in_float64(a, b, bias)))
    assert names[-1] == "matmul.gemm.product"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, torch.t, lambda b: b.repeat_interleave(2, 1)[:, ::2]])
def test_large_products_run_on_onednn(arrange):
    a, b, bias = torch.randn(1025, 1027), arrange(torch.randn(1027, 1027)), torch.randn(1027)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = linear.product(a, b, bias)
    assert any("mkldnn" in event.key for event in profile.key_averages())
    assert_near(got, linear.product.__wrapped__(*in_float64(a, b, bias)))


@given(
    *[st.sampled_from([5, 64, 600])] * 2,
    st.sampled_from([0, 0.1, 0.5]),
    st.sampled_from([None, torch.nan, torch.inf]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_zero_rows_are_left_out(inputs, outputs, share, spoiler, dtype):
    x, weight, dy = (torch.randn(shape, dtype=dtype) for shape in ((150, inputs), (outputs, inputs), (150, outputs)))
    dy[torch.rand(150) >= share] = 0
    dy[3, -1] = 1e-30
    if spoiler:
        x[torch.randint(150, (3,)), 1] = weight[-1, 2] = spoiler
    bias, sizes = torch.randn(inputs, dtype=dtype), []
    spy = lambda a, *others: sizes.append(a.shape) or linear.product(a, *others)  # noqa: E731
    with mock.patch.multiple(zero_rows, product=spy, _GATHERED=1):
        assert_near(linear.product(dy, weight, bias), linear.product.__wrapped__(*in_float64(dy, weight, bias)))
        assert sizes[0][0] <= 150 * share + 32
        assert_near(linear.product(dy.T, x), linear.product.__wrapped__(*in_float64(dy.T, x)))
        assert sizes[-1][1] <= 150 * share + 32


@pytest.mark.parametrize("sizes", [(700, 30, 20), (20, 700, 30), (30, 20, 700)])
def test_bfloat16_is_widened_a_block_at_a_time(sizes, monkeypatch):
    monkeypatch.setattr(widening, "ELEMENTS", 1)
    a, b, bias = (torch.randn(shape, dtype=torch.bfloat16) for shape in (sizes[:2], sizes[1:], sizes[2:]))
    with launches() as names:
        assert_near(linear.product(a, b, bias), linear.product.__wrapped__(*in_float64(a, b, bias)), 3e-3)
    assert names.count("matmul.gemm.product") == 3
