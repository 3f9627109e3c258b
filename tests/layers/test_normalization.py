"""Where norms lose precision, or use the wrong statistics."""

import copy

import pytest
import torch
from torch import nn

import torch_backprop as tb
from tests.helpers import assert_all_near, assert_near, kernels, run


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.InstanceNorm2d(4, affine=True)], ids=str
)
def test_norms_with_zero_weights_and_a_large_mean(layer, policy):
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([0, -1.2, 1e-9, 0.7]))
    x = (torch.randn(3, 4, 5, 4) + 30).requires_grad_()
    assert_all_near(
        run(tb.convert(copy.deepcopy(layer)), x, ours=True), run(copy.deepcopy(layer).double(), x.double(), ours=False)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype, policy):
    x = ((torch.randn(3000, 16) + 1) * 400).to(dtype).requires_grad_()
    for layer in (nn.BatchNorm1d(16), nn.RMSNorm(16, eps=1e-5)):
        got = run(tb.convert(copy.deepcopy(layer)).to(dtype), x, ours=True)
        assert_all_near(got[:3], run(layer.double(), x.double(), ours=False)[:3])


def test_batch_norm_backward_follows_the_mode_and_statistics_of_its_own_forward():
    results = []
    for layer in (tb.nn.BatchNorm1d(3), nn.BatchNorm1d(3)):
        torch.manual_seed(0)
        x = torch.randn(5, 3, requires_grad=True)
        y = layer.train()(x)
        layer.eval()
        results.append([*torch.autograd.grad(y.sin().sum(), (x, layer.weight)), *layer.buffers()])
    assert_all_near(*results)


def test_batch_norm_where_a_dimension_of_size_one_hides_the_layout():
    x, dy = torch.randn(8, 12, 1, 19).transpose(1, -1), torch.randn(8, 19, 1, 12)
    y = (norm := tb.nn.BatchNorm2d(19))(x)
    y.backward(dy)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_near(norm.bias.grad, dy.sum((0, 2, 3)))


def test_a_norms_formula_sums_a_constant_gradient_accurately():
    x = torch.randn(1024, 8, 16, requires_grad=True)
    with kernels("never"):
        tb.nn.functional.batch_norm(x, None, None, torch.rand(8), None, True).backward(
            torch.tensor(0.7313).expand_as(x)
        )
    assert x.grad.abs().max() < 1e-6


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_the_mean_of_sparse_data_keeps_its_precision(form):
    x = torch.randn(4, 16, 64, 64)
    x, mean = (x * (x.abs() > 2)).contiguous(memory_format=form), torch.zeros(16)
    tb.nn.functional.batch_norm(x, mean, torch.ones(16), training=True, momentum=1)
    assert (mean - x.double().mean((0, 2, 3))).abs().max() < 2e-8
