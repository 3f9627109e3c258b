"""The matrix product, on operands with any strides."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near, launches
from tests.kernels.helpers import in_float64
from torch_backprop.layers import linear

pytestmark = pytest.mark.usefixtures("always")


@given(*[st.sampled_from([1, 2, 7, 16, 33, 100, 300, 600])] * 3, st.booleans(), st.booleans(), st.integers(1, 2))
def test_product(rows, depth, columns, flip_a, flip_b, gap):
    a = torch.randn(depth, rows).T if flip_a else torch.randn(rows, depth * gap)[:, ::gap]
    b = torch.randn(columns, depth * gap)[:, ::gap].T if flip_b else torch.randn(depth, columns)
    bias = torch.randn(columns, 2)[:, 0]
    with launches() as names:
        assert_near(linear.product(a, b, bias), linear.product.__wrapped__(*in_float64(a, b, bias)))
    assert names == ["matmul.gemm.product"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, torch.t, lambda b: b.repeat_interleave(2, 1)[:, ::2]])
def test_large_products_run_on_onednn(arrange):
    a, b, bias = torch.randn(1025, 1027), arrange(torch.randn(1027, 1027)), torch.randn(1027)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = linear.product(a, b, bias)
    assert any("mkldnn" in event.key for event in profile.key_averages())
    assert_near(got, linear.product.__wrapped__(*in_float64(a, b, bias)))
