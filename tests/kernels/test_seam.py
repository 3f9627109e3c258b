"""Which kernel runs, and who can tell."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_backprop as tb
from tests.helpers import assert_near, kernels, launches, run

pytestmark = pytest.mark.usefixtures("always")


@pytest.mark.parametrize(
    ("policy", "size", "expected"), [("auto", 10, False), ("auto", 10**5, True), ("never", 10**5, False)]
)
def test_the_policy_picks_the_path(policy, size, expected):
    with kernels(policy), launches() as names:
        tb.nn.functional.relu(torch.randn(size))
    assert bool(names) == expected


def test_an_unknown_policy_is_refused():
    with kernels("sometimes"), pytest.raises(ValueError, match="auto, aten, always, never or fused"):
        tb.nn.functional.relu(torch.randn(3))


def test_tracers_see_the_formula_and_not_a_kernel():
    model = tb.convert(torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU()))
    example, x = torch.randn(2, 2, 6, 6), torch.randn(2, 2, 6, 6, requires_grad=True)
    want = run(model, x, ours=True)
    tracers = (
        lambda m: make_fx(m)(example),
        lambda m: torch.export.export(m, (example,)).module(),
        torch.fx.symbolic_trace,
    )
    for trace in tracers:
        y = trace(copy.deepcopy(model))(x)
        assert_near(y, want[0])
        assert_near(torch.autograd.grad(y, x, torch.ones_like(y))[0], torch.autograd.grad(model(x).sum(), x)[0])


def test_kernels_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tb.nn.Conv2d(2, 2, 3)(torch.randn(1, 2, 8, 8))
    assert "torch_backprop::convolution.winograd.loops.convolve" in {event.key for event in profile.key_averages()}
