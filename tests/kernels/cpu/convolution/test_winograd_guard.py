"""Each result of a convolution is within 1e-4 of the sum of the sizes of its own terms, whatever lies near them."""

import pytest
import torch

from tests.helpers import launches
from torch_backprop.kernels.cpu.convolution import methods as kernel
from torch_backprop.layers import convolution

pytestmark = pytest.mark.usefixtures("always")
ALGORITHMS = [(3, 1), (5, 1), (3, 2), (4, 2)]


def pixels(shape, share):
    return torch.rand(shape[0], 1, *shape[2:]) < share


def filled(value):
    def make(shape):
        x = torch.randn(shape)
        x[0, :, 5:14, 7:] = value
        return x

    return make


DATA = {
    **{f"fill {value:g}": filled(value) for value in (-30.0, 300.0, -9999.0, 1e20)},
    "spikes": lambda shape: torch.where(torch.rand(shape) < 1e-4, 1e3 * torch.randn(shape).exp(), torch.randn(shape)),
    "positive": lambda shape: (2 * torch.randn(shape)).exp(),
    "decaying": lambda shape: torch.rand(shape) * torch.logspace(0, -30, shape[3]),
    "tiny": lambda shape: 1e-25 * filled(1e6)(shape),
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.03),
    "masked": lambda shape: torch.randn(shape) * pixels(shape, 0.05),
    "one loud channel": lambda shape: filled(1e4)(shape) * torch.tensor([1e6, *[1] * (shape[1] - 1)])[:, None, None],
}
FILTERS = {
    "normal": lambda weight: weight,
    "positive": lambda weight: weight.abs() + 1,
    "causal": lambda weight: (
        weight * (torch.arange(weight[0, 0].numel()) < weight[0, 0].numel() - 1).view(weight.shape[2:])
    ),
    "faint tap": lambda weight: weight * torch.tensor([1e-7, *[1] * (weight.shape[3] - 1)]),
    "deaf to one channel": lambda weight: weight * torch.tensor([1e-6, *[1] * (weight.shape[1] - 1)])[:, None, None],
}


def calls(taps, stride, make_x, make_dy, change, form=torch.contiguous_format, batch=6):
    geometry = convolution.Geometry((stride, stride), (1, 1), (1, 1), 1)
    x, weight = make_x((batch, 40, 23, 26)).to(memory_format=form), change(torch.randn(24, 40, taps, taps))
    dy = make_dy(geometry.output_shape(x.shape, weight.shape)).to(memory_format=form)
    return {
        "convolve": (x, weight, None, geometry),
        "convolve_transposed": (dy, weight, None, x.shape, geometry),
        "weight_gradient": (dy, x, weight.shape, geometry),
    }


def assert_within_bound(name, got, args):
    formula = getattr(convolution, name).__wrapped__
    want, sizes = (
        formula(*[how(arg) if torch.is_tensor(arg) else arg for arg in args])
        for how in (torch.Tensor.double, lambda x: x.double().abs())
    )
    assert ((got - want).abs() <= 1e-4 * sizes + 1e-37).all(), name


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
def test_the_bound_holds(algorithm, data):
    for change in FILTERS.values():
        for make_dy in (DATA[data], DATA["masked"]) if change is FILTERS["normal"] else (DATA[data],):
            for name, args in calls(*algorithm, DATA[data], make_dy, change).items():
                if name != "weight_gradient" or not (data == "fill 1e+20" and make_dy is DATA[data]):  # that overflows
                    with launches() as names:
                        got = getattr(convolution, name)(*args)
                    assert any("winograd" in each for each in names)
                    assert_within_bound(name, got, args)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
@pytest.mark.parametrize("make_x", [torch.randn, lambda shape: torch.randn(shape).relu(), filled(1e10)])
def test_ordinary_data_and_a_few_outliers_stay_with_winograd(algorithm, make_x, form):
    def make_dy(shape):
        dy = torch.randn(shape)
        dy[0] = 0
        dy[1, 3, 4, 5] = 100
        return dy

    for name, args in calls(*algorithm, make_x, make_dy, FILTERS["normal"], form, batch=64).items():
        got = getattr(kernel, name).plan(*args)(*args)
        assert got is not NotImplemented
        assert_within_bound(name, got, args)
