"""Masks, strides and memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import INF, Call, assert_near, same_as_stock


def test_a_query_that_sees_no_key(policy):
    visible = torch.ones(4, 4, dtype=torch.bool).tril()
    visible[2] = False
    for mask in (visible, torch.zeros(4, 4).masked_fill(~visible, -INF)):
        same_as_stock(lambda *qkv, mask=mask: F.scaled_dot_product_attention(*qkv, mask), *torch.randn(3, 2, 2, 4, 6))


def test_attention_holds_no_matrix_of_weights_even_with_dropout():
    layer = tb.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5)
    short, long = (tb.summary(layer, torch.randn(length, 1, 8)).held for length in (1024, 2048))
    assert long <= 2 * short


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_in_inference_gives_zeros_at_padding_as_stock_does():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = Call(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder).eval()
    inputs = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        want = model(*inputs)
        assert_near(tb.convert(model)(*inputs), want)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (2, 0, 1, 3), (2, 1, 0, 3), (1, 0, 2)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_attention_lays_its_output_out_as_stock_does(order, key_heads, policy):
    shape = (2, 4, 5, 8)[-len(order) :]
    q = torch.empty_permuted(shape, order).normal_().requires_grad_()
    k = torch.randn(*shape[:-3], key_heads, 5, 8)
    got, want = (each.scaled_dot_product_attention(q, k, k, enable_gqa=True) for each in (tb.nn.functional, F))
    assert_near(got, want)
    assert got.stride() == want.stride()
