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


@given(
    lengths,
    lengths,
    st.sampled_from([(2, 3, -1, -1), (3, -1, -1), (2, 1, 1, -1), (-1, -1)]),
    st.sampled_from([None, -torch.inf, torch.finfo(torch.float32).min]),
    st.sampled_from([None, "q", "k", "v", "mask"]),
    st.data(),
)
def test_hidden_keys_and_idle_queries(queries, keys, shape, hidden, spoiled, data):
    shape = *shape[:-2], queries if shape[-2] < 0 else 1, keys
    seen = torch.arange(keys) < torch.randint(data.draw(st.integers(1, keys)) + 1, (*shape[:-1], 1))
    seen[..., 0] |= hidden not in (None, -torch.inf)  # in float64, scores would show beside that number
    given = {name: torch.randn(2, 3, queries if name == "q" else keys, 9) for name in "qkv"}
    given["mask"] = seen if hidden is None else torch.randn(shape).masked_fill(~seen, hidden)
    if spoiled and given[spoiled].is_floating_point():
        given[spoiled].view(-1)[-1] = torch.nan
    first, last = (data.draw(st.integers(0, queries)) for _ in range(2))
    attend = tb.nn.functional.scaled_dot_product_attention
    module = Call(lambda _, *args: attend(*args)[:, :, first:last])
    got, want, names = on_both_paths(module, *[x.requires_grad_(x.is_floating_point()) for x in given.values()])
    assert "attention.backward" in names
    assert_all_near(got, want)
