"""Interpolation, padding and permuted copies."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_all_near, assert_near, launches, run
from tests.kernels.helpers import permuted
from torch_backprop.layers.resampling.pixel_shuffle import permuted_copy

pytestmark = pytest.mark.usefixtures("always")


def test_interpolation_modes_of_one_size_do_not_share_a_table():
    x = torch.randn(2, 3, 5, 7)
    for mode in ("nearest-exact", "bilinear", "nearest"):
        with launches() as names:
            assert_near(tb.nn.functional.interpolate(x, (8, 9), mode=mode), F.interpolate(x, (8, 9), mode=mode))
        assert names == ["resampling.in_panels"]


@given(permuted(), st.data(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rearranging(x, data, dtype):
    x, order = x.to(dtype)[..., ::2], tuple(data.draw(st.permutations(range(x.dim()))))
    with launches() as names:
        got = permuted_copy(x, order)
    assert names == ["permutation.gather"]
    assert torch.equal(got, x)
    assert got.stride() == permuted_copy.__wrapped__(x, order).stride()


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layer", [torch.nn.Upsample(scale_factor=1.7, mode="bilinear"), torch.nn.CircularPad2d(3)])
def test_resampling_in_many_bands(layer, form):
    x = torch.randn(2, 70, 90, 61).to(memory_format=form).requires_grad_()
    with launches() as names:
        assert_all_near(run(tb.convert(copy.deepcopy(layer)), x, ours=True), run(layer, x, ours=False))
    assert sum(name.startswith("resampling") for name in names) == 2
