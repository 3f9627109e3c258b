"""Each kernel against its formula in float64, on awkward shapes and values. `test_back_ends.py` has every formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import INF, NAN, Call, assert_all_near, assert_near, kernels, run
from tests.kernels.triton.models import busy_model, inputs_for
from torch_backprop.kernels.triton.codegen import divisor_words
from torch_backprop.layers.activations import elu, relu, sigmoid
from torch_backprop.memory.packing import unpack


def against_the_formulas(layer, *inputs, tolerance=None):
    layer = layer if isinstance(layer, nn.Module) else Call(lambda _, *inputs, function=layer: function(*inputs))
    for parameter in layer.parameters():
        parameter.data = torch.randn_like(parameter).to(inputs[0].dtype).float()
    layer, inputs = tb.convert(layer).to(inputs[0].device), [x.requires_grad_(x.is_floating_point()) for x in inputs]
    exact = copy.deepcopy(layer).double()
    torch.manual_seed(0)
    got = run(layer, *inputs, ours=True)
    with kernels("never"):
        torch.manual_seed(0)
        want = run(exact, *[x.double() if x.is_floating_point() else x for x in inputs], ours=True)
    assert_all_near(got, want, tolerance)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 49, 1024, 50257, (1 << 30) + 1, (1 << 31) - 1])
def test_division_by_multiplying_is_exact(divisor):
    _, magic, shift = divisor_words(divisor)
    for number in (0, 1, divisor - 1, divisor, 12345678, (1 << 31) - 1, (1 << 31) // divisor * divisor - 1):
        assert (number * (magic % (1 << 32)) >> 32) + number >> shift == number // divisor


NORMS = {
    "planes": (lambda: nn.BatchNorm2d(3), [(5, 3, 7, 9), (70, 3, 2, 4), (5, 3, 72, 57)]),
    "columns": (lambda: nn.BatchNorm1d(70), [(3, 70), (1100, 70)]),
    "planes of groups": (lambda: nn.GroupNorm(2, 6), [(2, 6, 5, 3), (1, 6, 9001)]),
    "planes of instances": (lambda: nn.InstanceNorm1d(3, affine=True), [(2, 3, 600)]),
    "rows": (lambda: nn.LayerNorm(300), [(2, 19, 300), (1, 300)]),
    "rows, uncentred": (lambda: nn.RMSNorm((3, 8), 1e-5, elementwise_affine=False), [(17, 3, 8)]),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_with_a_mean_far_from_zero(name, gpu, launched):
    for shape in NORMS[name][1]:
        against_the_formulas(NORMS[name][0](), torch.randn(shape, device=gpu) + 20)
    walk = name.split()[0].rstrip(",")
    assert set(launched) == {f"{walk}_forward", f"{walk}_backward"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_of_half_precision_keeps_float32_parameters(dtype, gpu, launched):
    x = torch.randn(4, 9, 5, 6, device=gpu).to(dtype, memory_format=torch.channels_last)
    against_the_formulas(nn.BatchNorm2d(9), x)
    assert set(launched) == {"columns_forward", "columns_backward"}


def hostile_rows(width, device):
    x = 30 * torch.randn(9, width, device=device)
    x[1, 1:], x[2, : width - 1], x[3], x[4, 0], x[5, -1], x[6] = -INF, -INF, -INF, INF, NAN, x[6] + 1e4
    return x


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("width", [2, 300, 4100])
def test_softmax(function, width, gpu, launched):
    against_the_formulas(lambda x: function(x, -1), hostile_rows(width, gpu))
    assert launched == ["softmax_forward", "softmax_backward"]


@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("none", 0.0), ("sum", 0.2)])
@pytest.mark.parametrize("width", [3, 4100])
def test_cross_entropy(reduction, smoothing, width, gpu, launched):
    labels = torch.tensor([0, 0, width - 1, 1, 1, 1, 2, -100, 1], device=gpu)
    x = hostile_rows(width, gpu) if reduction == "none" else torch.randn(9, width, device=gpu)
    against_the_formulas(
        lambda *args: F.cross_entropy(*args, reduction=reduction, label_smoothing=smoothing), x, labels
    )
    assert launched == ["cross_entropy_forward", "cross_entropy_backward"]


def test_a_label_out_of_range_gives_nan_and_reads_nothing(gpu, monkeypatch):
    monkeypatch.setattr("torch_backprop.twins.arguments.readable", lambda _: False)
    x, labels = torch.randn(2, 5, device=gpu, requires_grad=True), torch.tensor([1, 1 << 40], device=gpu)
    tb.nn.functional.cross_entropy(x, torch.zeros_like(labels))  # a trial would give the label to PyTorch's op too
    loss = tb.nn.functional.cross_entropy(x, labels)
    assert loss.isnan()
    assert torch.autograd.grad(loss, x)[0].isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [(2,), (3, 2, 1), ((2, 9), (3, 1), (1, 4)), (3, 2, 0, 1, False, True)])
def test_max_pool_with_ties_and_nans(options, form, gpu, launched):
    x = torch.randn(2, 3, 10, 7, device=gpu).round()
    x[0, 0, 2:4, 2], x[1, 1] = NAN, -INF
    against_the_formulas(nn.MaxPool2d(*options), x.contiguous(memory_format=form))
    assert launched == ["max_pool_forward", "max_pool_backward"]


@pytest.mark.parametrize("count", [1, 9, 1024, 1031, 2049])
def test_a_mask_is_packed_as_on_the_cpu_and_the_result_may_overwrite_its_input(count, gpu):
    x = torch.randn(count, device=gpu)
    with kernels("always"):
        want, bits = relu.relu(x.to("cpu", copy=True))
    y, mask = relu.relu(x, out=x)
    assert y is x
    assert torch.equal(y.cpu(), want)
    assert torch.equal(mask.packed.cpu(), bits.packed)
    assert torch.equal(unpack(mask), x == 0)


def test_operands_with_any_strides(gpu, launched):
    x = torch.randn(5, 7, 33, device=gpu)
    for other in (x[:, :1], x[0, 0], x.transpose(0, 2).contiguous().transpose(0, 2), x[:1, :1, :1].expand(x.shape)):
        want = sigmoid.tanh_backward.function(x.double(), other.double())
        assert_near(sigmoid.tanh_backward(x, other), want)
    assert len(launched) == 4


def test_our_own_elementary_functions_are_exact_to_a_few_bits_everywhere(gpu):
    sizes = torch.logspace(-30, 1.9, 2000, device=gpu)
    x = torch.cat([sizes, -sizes, torch.tensor([0, INF, -INF, NAN], device=gpu)])
    for formula, options in ((sigmoid.tanh, ()), (elu.elu, (1.0, 1.0, 1.0)), (elu.softplus, (1.0, 20.0))):
        want = formula.function(x.double(), *options).float()
        torch.testing.assert_close(formula(x, *options), want, rtol=1e-5, atol=0, equal_nan=True)


def test_dropout_draws_the_formulas_mask(gpu, launched):
    against_the_formulas(nn.Dropout(0.9), torch.randn(3, 4, 20, 9, device=gpu).to(memory_format=torch.channels_last))
    assert launched == ["is_kept", "apply_mask", "apply_mask"]


def test_a_replay_is_one_launch(gpu, launched):
    model, inputs = tb.convert(busy_model()).to(gpu), inputs_for(2, 5, 6, device=gpu)
    exact = copy.deepcopy(model).double()
    torch.manual_seed(0)
    got = run(model, *inputs, ours=True)
    assert {"normalize_forward_silu", "normalize_forward_gelu_is_kept_apply_mask"} <= set(launched)
    assert any("normalize_forward" in name and name.endswith("add_relu") for name in launched)
    with kernels("never"):
        torch.manual_seed(0)
        want = run(exact, inputs[0].double(), inputs[1], ours=True)
    assert_near(*[torch.cat([each.flatten() for each in results]) for results in (got, want)])
