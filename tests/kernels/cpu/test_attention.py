"""Attention at awkward lengths and widths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import Call, assert_all_near
from tests.kernels.helpers import channels, on_both_paths

pytestmark = pytest.mark.usefixtures("always")


lengths = st.sampled_from([2, 5, 16, 47, 49, 130, 300])


@given(
    lengths,
    lengths,
    channels,
    channels,
    st.sampled_from(["none", "causal", "added", "boolean"]),
    st.sampled_from([0, 0.3]),
)
def test_attention(queries, keys, width, value_width, masking, rate):
    q, k, v = (
        torch.randn(2, queries, 3, width).transpose(1, 2),
        torch.randn(2, 1, keys, width),
        torch.randn(3, keys, value_width),
    )
    mask = {"added": torch.randn(queries, keys), "boolean": torch.rand(2, 1, 1, keys) < 0.8}.get(masking)
    attend = tb.nn.functional.scaled_dot_product_attention
    module = Call(lambda _, *qkv: attend(*qkv, mask, rate, masking == "causal"))
    got, want, names = on_both_paths(module, *[each.requires_grad_() for each in (q, k, v)])
    assert {"attention.forward", "attention.backward"} <= names
    assert_all_near(got, want)
