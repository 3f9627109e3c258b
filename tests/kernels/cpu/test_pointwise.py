"""Formulas compiled from their source."""

import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_near, kernels, launches
from tests.kernels.helpers import in_float64, permuted
from torch_backprop.core import pointwise
from torch_backprop.kernels import failures
from torch_backprop.kernels.aten.norms import squared_deviation
from torch_backprop.layers import dropout, noise, normalization
from torch_backprop.layers.activations import relu
from torch_backprop.layers.arithmetic import identity
from torch_backprop.memory.packing import Packed, pack, unpack

pytestmark = pytest.mark.usefixtures("always")


@given(permuted(), st.data())
def test_broadcasting_and_sums(x, data):
    dims = tuple(data.draw(st.sets(st.integers(0, x.dim() - 1), min_size=1)))
    mean, scale = x.mean(dims, keepdim=True), torch.randn([data.draw(st.sampled_from([1, size])) for size in x.shape])
    with launches() as names:
        got = normalization.normalize_forward(x, mean, scale, 1.0, 0.5)
        total = squared_deviation.sum(x, scale, dims=dims)
    assert len(names) == 3 or sum(size > 1 for size in x.shape) > 3  # the kernels have three loops
    assert_near(got, normalization.normalize_forward.function(*in_float64(x, mean, scale, 1.0, 0.5)))
    want = squared_deviation.function(*in_float64(x, scale)).sum(dims, keepdim=True)
    assert_near(total, want)


def test_long_sums_do_not_drift():
    x = torch.full((3, 2, 700, 700), 0.1)
    for each in (x, x.to(memory_format=torch.channels_last)):
        with launches() as names:
            assert_near(identity.sum(each, dims=(0, 2, 3)), x.double().sum((0, 2, 3), keepdim=True), 5e-7)
        assert names[0].startswith("identity.sum")


@given(permuted())
def test_masks_are_the_same_bits_on_both_paths(x):
    keys = noise.new_key(x.device)
    for make in (lambda x: relu.relu(x)[1], lambda x: dropout.keep_mask(x, *keys, 0.4)):
        mask = make(x)
        assert isinstance(mask, Packed)
        with kernels("never"):
            written = unpack(make(x))
        assert torch.equal(unpack(mask), written)
        assert torch.equal(pack(written).packed, mask.packed)


@pointwise
def exp(x):
    return torch.exp(x)


@pointwise
def log(x):
    return torch.log(x)


@pointwise
def log1p(x):
    return torch.log1p(x)


@pointwise
def expm1(x):
    return torch.expm1(x)


@pointwise
def tanh(x):
    return torch.tanh(x)


@pointwise
def erf(x):
    return torch.erf(x)


@pytest.mark.parametrize("formula", [exp, expm1, log, log1p, tanh, erf])
def test_vector_functions_are_right_to_a_few_units_in_the_last_place(formula):
    sizes = torch.cat(
        [torch.logspace(-44, 38, 4001), torch.linspace(0, 100, 20001), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([sizes, -sizes])
    with launches() as names:
        got = formula(x)
    assert names
    atol = 6e-7 if formula is erf else 2e-38  # erf is only ever added to 1
    torch.testing.assert_close(got, formula.function(x.double()).float(), rtol=6e-7, atol=atol, equal_nan=True)


SLOPE = 0.25


def leak(dy):
    return SLOPE * dy


def test_an_overridden_formula_is_compiled_in_its_turn(monkeypatch):
    @pointwise
    def leaky(dy, off):
        return torch.where(off, leak(dy), dy)

    monkeypatch.setattr(relu, "relu_backward", leaky)
    x = -torch.ones(100_000, requires_grad=True)
    for slope in (0.25, 0.5):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        with launches() as names:
            (dx,) = torch.autograd.grad(tb.nn.functional.relu(x).sum(), x)
        assert "leaky.evaluate" in names
        assert dx.unique().tolist() == [slope]


def test_a_formula_that_does_not_compile_runs_as_written(monkeypatch):
    monkeypatch.setattr(failures._Warned, "already", False)

    @pointwise
    def odd(x):
        return x.digamma()

    x = torch.rand(50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(odd(x), x.digamma())
        assert torch.equal(odd(x), x.digamma())
    assert ["its kernel failed" in str(each.message) for each in caught] == [True]
