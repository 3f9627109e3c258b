"""The random layers draw what they should."""

import math

import pytest
import torch

import torch_backprop as tb
from tests.helpers import assert_near


@pytest.mark.parametrize("p", [0.001, 0.3, 1.0])
def test_dropout_rates_and_masks(p, policy):
    x = torch.ones(20, 50, 20, 20).to(memory_format=torch.channels_last).requires_grad_()
    y = tb.nn.functional.dropout(x, p)
    assert abs((y == 0).double().mean() - p) <= 5 * math.sqrt(p * (1 - p) / x.numel())
    assert y.max().item() == (pytest.approx(1 / (1 - p)) if p < 1 else 0)
    assert torch.equal(torch.autograd.grad(y, x, torch.ones(x.shape))[0], y)


def test_channel_dropout_and_rrelu_draw_what_they_should():
    y = tb.nn.Dropout2d(0.25)(torch.ones(100, 40, 3, 3))
    assert torch.equal(y.amin((2, 3)), y.amax((2, 3)))
    assert abs((y == 0).float().mean() - 0.25) < 0.03
    slopes = -tb.nn.RReLU(0.1, 0.3)(-torch.ones(50_000))
    assert_near(slopes.sort().values, torch.linspace(0.1, 0.3, 50_000), 0.01)


def test_vmap_can_draw_a_mask_for_each_sample():
    y = torch.func.vmap(tb.nn.Dropout(), randomness="different")(torch.ones(2, 100))
    assert not torch.equal(y[0], y[1])


def test_dropout_masks_look_independent():
    n, bound = 1 << 20, 5 / 2**10  # five standard deviations
    first, second = (tb.nn.functional.dropout(torch.ones(n), 0.5) - 1 for _ in range(2))
    assert first.mean().abs() < bound
    assert (first * second).mean().abs() < bound
    assert all(
        (first * first.roll(lag)).mean().abs() < bound for lag in (*range(1, 40), *(1 << bit for bit in range(6, 19)))
    )
