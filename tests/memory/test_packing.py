"""Packed masks and bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import launches
from tests.kernels.helpers import permuted
from torch_backprop.core import Function
from torch_backprop.memory.packing import pack, unpack

pytestmark = pytest.mark.usefixtures("always")


@given(permuted(), st.sampled_from([2, 3, 4, 9, 16]))
def test_packing_loses_nothing(x, limit):
    values = torch.empty_like(x, dtype=torch.uint8).random_(limit)
    with launches() as names:
        packed = pack(values, 1 if limit <= 2 else 2 if limit <= 4 else 4)
    assert names == ["packing.convert"]
    assert packed.packed.numel() <= values.numel() // 2 + 8
    assert torch.equal(unpack(packed), values)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, mask: torch.where(mask, x, 0.0),
        lambda x, mask: x * mask + mask * x + 2 * mask,
        lambda x, mask: x.masked_fill(~mask | (x > 1), 3),
        lambda x, mask: torch.stack([mask, mask & mask]).sum(),
        lambda x, mask: x[mask].sum() + mask[0].float().sum() + mask.shape[1],
        lambda x, mask: x.masked_fill(mask=mask == 0, value=1),
    ],
)
def test_a_packed_mask_can_be_used_as_a_tensor(use):
    x = torch.randn(7, 9)
    assert torch.equal(use(x, pack(x > 0)), use(x, x > 0))


@pytest.mark.parametrize(("most", "share"), [(1, 8), (3, 4), (15, 2), (16, 1)])
def test_small_bytes_are_saved_in_fewer_bits(most, share):
    class Scale(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(None, factors)
            return x * factors

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[1]

    x, factors, sizes = torch.ones(640, requires_grad=True), (torch.arange(640) % (most + 1)).byte(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.nbytes) or saved, lambda saved: saved
    ):
        Scale.apply(x).sum().backward()
    assert sizes == [640 // share]
    assert torch.equal(x.grad, factors.float())
