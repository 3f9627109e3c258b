"""Odd arguments give the result, the layout or the error of stock PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import assert_near, our_nodes
from torch_backprop.inspection.isolation import tensors_in


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [case for case in CASES if case.name[0].isupper()], ids=lambda case: case.name)
@pytest.mark.parametrize("fault", ["empty", "extra dimension", "one short", "integers"])
def test_odd_inputs_give_the_result_or_the_error_of_stock(case, fault, always):
    change = {
        "empty": lambda x: x[:0] if x.dim() else x,
        "extra dimension": lambda x: x[None, None],
        "one short": lambda x: x[:, 1:] if x.dim() > 1 else x,
        "integers": lambda x: x.long(),
    }[fault]
    first, *rest = case.inputs(dtype=torch.float32)
    inputs, outcomes = [change(first), *(map(change, rest) if fault == "empty" else rest)], []
    for ours in (True, False):
        try:
            outcomes.append([(y.shape, y.dtype) for y in tensors_in(case.module(ours, dtype=torch.float32)(*inputs))])
        except Exception as error:
            outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.max_pool3d(x, 2, return_indices=True)[0],
        lambda F, x: F.interpolate(x, 3, mode="area"),
        lambda F, x: F.interpolate(x, 3),
    ],
)
def test_autocast_treats_some_forms_of_one_function_differently(call):
    x = torch.randn(1, 2, 4, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        assert call(tb.nn.functional, x).dtype is call(F, x).dtype


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.rrelu(x, training=True),
        lambda F, x: F.pad(x, (1,) * 6, "reflect"),
        lambda F, x: F.pad(x, (1,) * 6, "replicate"),
        lambda F, x: F.huber_loss(x, x.double(), reduction="none"),
    ],
)
def test_results_whose_layout_or_dtype_does_not_follow_the_usual_rule(function):
    x = torch.randn(2, 5, 6, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    got, want = function(tb.nn.functional, x), function(F, x)
    assert (got.stride(), got.dtype) == (want.stride(), want.dtype)


@pytest.mark.parametrize("name", ["mse_loss", "huber_loss", "binary_cross_entropy", "soft_margin_loss"])
def test_unreduced_losses_of_an_expanded_input_have_the_strides_of_stock(name):
    x = torch.rand(3, 1, 5, 6, requires_grad=True).expand(3, 4, 5, 6)
    target = torch.rand(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    got, want = (getattr(each, name)(x, target, reduction="none") for each in (tb.nn.functional, F))
    assert our_nodes(got)
    assert got.stride() == want.stride()
    assert_near(got, want)


def test_a_float16_lstm_under_autocast_keeps_its_state_wide():
    stock, x = nn.LSTM(4, 3).half(), torch.randn(5, 2, 4).half()
    with torch.autocast("cpu", torch.bfloat16):
        want, got = stock(x)[0], tb.convert(stock)(x)[0]
    assert our_nodes(got)
    assert got.dtype is want.dtype
