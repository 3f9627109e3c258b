"""What a GPU would run, as far as it can be tested without one. Tests that take `device` do the rest."""

import os
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import assert_all_near, kernels, our_nodes, run
from torch_backprop.core import Context, private
from torch_backprop.core.state import state
from torch_backprop.core.variants import as_tuple
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.kernels import inductor
from torch_backprop.layers.activations.relu import relu

# Generating code for every formula takes several minutes. Tracing them finds nearly all faults.
BACKEND = os.environ.get("TEST_COMPILE_BACKEND", "eager")


def one_for_each_function():
    seen = set()
    for case in CASES:
        ops = {private.function_of(node) for node in our_nodes(case.module(True)(*case.inputs()))}
        if ops - seen or "causal" in case.name or case.name.startswith(("LSTM(", "GRU(")):
            yield case
        seen |= ops


@pytest.fixture
def backend():
    return BACKEND


@pytest.fixture
def fused(monkeypatch, backend):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs, backend=backend))
    monkeypatch.setattr(inductor, "_compiled", {})
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "fused")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", list(one_for_each_function()), ids=lambda case: case.name)
def test_each_formula_compiles_whole(case, fused, device):
    """One that does not would warn, which is an error here."""
    got = run(case.module(True, device, torch.float32), *case.inputs(device, torch.float32), ours=True)
    with kernels("never"):
        assert_all_near(
            got, run(case.module(True, device, torch.float32), *case.inputs(device, torch.float32), ours=True)
        )


def small_cnn(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.3), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)
    return tb.convert(nn.Sequential(*layers)).to(device, memory_format=torch.channels_last)


def test_a_fused_model_replays_and_takes_new_sizes_without_compiling_for_each(fused, device):
    counts = []
    for side in (12, 14, 18, 21, 25):
        x = torch.randn(side - 8, 3, side + 10, side + 10, device=device, requires_grad=True)
        got = run(small_cnn(device), x, ours=True)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        with kernels("never"):
            want = run(small_cnn(device), x, ours=True)
        assert_all_near(got[:3] + got[4:], want[:3] + want[4:])  # a bias before a norm gets only rounding errors
    assert counts[0] < counts[-2] == counts[-1]
    summary = tb.summary(small_cnn(device), x)
    assert summary.held < 0.5 * summary.stock_held


@pytest.mark.parametrize("backend", ["inductor"])
def test_generated_code_gives_values_and_a_packed_mask(fused, device):
    x = torch.randn(40, 9, device=device)
    y, mask = relu(x)
    assert torch.equal(y, x.relu())
    assert mask.packed.numel() < x.numel() / 4
    assert all(inductor._compiled.values())


def test_a_fused_formula_writes_to_its_destination(fused):
    x = torch.randn(40, 9)
    want = x.relu()
    assert relu(x, out=x)[0] is x
    assert torch.equal(x, want)


@pytest.mark.parametrize("backend", [lambda *_: 1 / 0])
def test_where_compiling_fails_the_formula_runs_as_written(fused):
    x = torch.randn(9)
    with pytest.warns(UserWarning, match="torch.compile failed"):
        assert torch.equal(tb.nn.Tanh()(x), x.tanh())
    assert torch.equal(tb.nn.Tanh()(x), x.tanh())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.skipif(torch.__version__ < "2.14" and not torch.cuda.is_available(), reason="indexing them needs a driver")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_both_passes_on_fake_cuda_tensors(case):
    """They have a device and no values, so a stray CPU tensor raises, as does whatever would wait for a GPU."""
    calls = []
    spy = types.SimpleNamespace(want=lambda _: False, replace=lambda *call: calls.append(call) or call)
    with mock.patch.object(state, "rules", spy):
        case.module(True, dtype=torch.float32)(*case.inputs(dtype=torch.float32))
    assert calls
    for op, args in calls:
        needs = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with torch.no_grad():
            want = passes(op, [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args], needs)
            with FakeTensorMode():
                got = passes(op, private.map_tensors(on_fake_cuda, list(args)), needs)
        assert [(each.shape, each.dtype, "cuda") for each in want] == [
            (each.shape, each.dtype, each.device.type) for each in got
        ]


def on_fake_cuda(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")


def passes(op, args, needs):
    ctx = Context(needs)
    outputs = as_tuple(op.forward(ctx, *args))
    return list(tensors_in([outputs, op.backward(ctx, *map(torch.ones_like, outputs))]))
