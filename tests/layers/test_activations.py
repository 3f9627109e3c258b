"""Kinks, tails and values that are not finite."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import INF, NAN, assert_near, same_as_stock

PIECEWISE = [
    nn.ReLU(),
    nn.LeakyReLU(0.1),
    nn.PReLU(),
    nn.ReLU6(),
    nn.Hardtanh(),
    nn.Threshold(0.5, 2),
    nn.Hardshrink(),
    nn.Softshrink(),
    nn.Hardsigmoid(),
    nn.Hardswish(),
]
SMOOTH = [
    nn.Sigmoid(),
    nn.Tanh(),
    nn.SiLU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Mish(),
    nn.ELU(0.5),
    nn.CELU(2),
    nn.SELU(),
    nn.Softplus(5),
    nn.Softplus(0.5, 2),
    nn.LogSigmoid(),
    nn.Softsign(),
    nn.Tanhshrink(),
]


@pytest.mark.parametrize("layer", PIECEWISE + SMOOTH, ids=str)
def test_kinks_and_tails(layer, policy):
    sizes = torch.tensor([0, 1e-4, 0.5, 1, 3, 4, 6, 19.9, 20.1, 89, 200, 1e4])
    same_as_stock(layer, torch.cat([sizes, -sizes]).repeat(8))


@pytest.mark.parametrize(
    "layer",
    [nn.ReLU(), nn.LeakyReLU(0.1), nn.Threshold(0.5, 2), nn.Hardshrink(), nn.Hardtanh(), nn.Sigmoid(), nn.Tanh()],
    ids=str,
)
def test_inputs_that_are_not_finite(layer, policy):
    same_as_stock(layer, torch.tensor([NAN, INF, -INF, 1]).repeat(16))


@pytest.mark.parametrize("layer", PIECEWISE + SMOOTH, ids=str)
def test_nan_is_never_hidden(layer, policy):
    assert tb.convert(copy.deepcopy(layer))(torch.full((20,), NAN)).isnan().all()


def test_relu_selects_an_infinite_gradient_and_never_multiplies_it(policy):
    x = torch.tensor([-1.0, 0, 2], requires_grad=True)
    tb.nn.functional.relu(x).backward(torch.tensor([INF, NAN, INF]))
    assert x.grad.tolist() == [0, 0, INF]


def test_tanh_gelu_has_a_finite_second_derivative_far_out():
    x = torch.tensor([-1e10, 1e10], requires_grad=True)
    (first,) = torch.autograd.grad(tb.nn.functional.gelu(x, approximate="tanh").sum(), x, create_graph=True)
    assert torch.autograd.grad(first, x, x.detach())[0].tolist() == [0, 0]


def test_a_saturated_tanh_keeps_its_last_bit(always):
    x = torch.linspace(3, 10, 4096)
    assert (tb.nn.functional.tanh(x) - x.double().tanh()).abs().max() <= 2**-25 * 1.1


def test_tanh_gelu_has_a_finite_slope_where_its_cubic_overflows(policy):
    x = torch.tensor([-1e16, 1e16], requires_grad=True)
    tb.nn.functional.gelu(x, approximate="tanh").sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.elu(x),
        lambda F, x: F.smooth_l1_loss(x, torch.zeros_like(x), beta=2.0),
        lambda F, x: F.huber_loss(-x, torch.zeros_like(x), delta=2.0),
        lambda F, x: F.gaussian_nll_loss(x + 1, torch.zeros_like(x), x, eps=1.0, reduction="none"),
    ],
)
def test_second_derivatives_at_a_kink_and_below_a_floor(function):
    def second(functional):
        x = torch.tensor([0.0, 0.5, 2.0], dtype=torch.float64, requires_grad=True)
        (first,) = torch.autograd.grad(function(functional, x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    assert_near(second(tb.nn.functional), second(F))
