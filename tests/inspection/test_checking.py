import copy
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, launches
from tests.inspection import mistakes

PLANTED = [
    pytest.param(*each, id=f"{each[2]} {shape}")
    for shape in ((2, 3, 4), (4, 16, 768))
    for each in mistakes.planted(shape)
    if shape[0] == 2 or not each[2].startswith("linear")
]


@pytest.mark.parametrize(("function", "inputs", "mistake", "cause"), PLANTED)
def test_planted_mistakes_are_caught_and_explained(function, inputs, mistake, cause):
    report = tb.check(function, *inputs)
    assert report.ok == (cause is None), report
    assert cause is None or report.findings[0].cause == cause, report
    assert not report.undecided


@pytest.mark.parametrize("case", [case for case in CASES if case.true_gradient], ids=lambda case: case.name)
@pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])
def test_no_false_alarm_on_the_table_of_cases(case, ours, device):
    report = tb.check(case.module(ours, device, torch.float32), *case.inputs(device, torch.float32))
    assert report.ok, report
    assert report.errors
    assert not report.undecided


def positive_definite():
    a = torch.randn(4, 4)
    return a @ a.T + torch.eye(4)


def in_float32(x):
    return x.float().tanh().to(x.dtype)


HONEST = {
    "kinks": lambda: (F.relu, torch.randn(50).round()),
    "all at a kink": lambda: (torch.abs, torch.zeros(5)),
    "kinks that cancel": lambda: (lambda x: x.relu() - (-x).relu(), torch.zeros(5)),
    "ties": lambda: (nn.MaxPool1d(2), torch.ones(2, 3, 8)),
    "dropout": lambda: (nn.Dropout(), torch.randn(9, 9)),
    "noise that depends on the dtype": lambda: (lambda x: x * torch.rand_like(x), torch.randn(9, 9)),
    "python's generator": lambda: (lambda x: x * random.random() * np.random.rand(), torch.randn(9)),
    "a bias before BatchNorm": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True)),
        torch.randn(4, 2, 6, 6),
    ),
    "tiny gradients": lambda: (lambda x: 1e-30 * x.sin(), torch.randn(9)),
    "huge gradients": lambda: (lambda x: 1e25 * x.sin(), torch.randn(9)),
    "saturated": lambda: (torch.sigmoid, torch.linspace(-30, 30, 9)),
    "probabilities": lambda: (
        F.binary_cross_entropy,
        torch.tensor([1e-6, 0.5, 0.999]).requires_grad_(),
        torch.tensor([1.0, 0, 0]),
    ),
    "above one": lambda: (torch.acosh, torch.rand(9) + 1.01),
    "logarithms": lambda: (torch.log, torch.logspace(-12, 3, 9)),
    "cholesky": lambda: (torch.linalg.cholesky, positive_definite()),
    "masked with -inf": lambda: (
        lambda x: x.masked_fill(torch.eye(3) > 0, -torch.inf).log_softmax(1),
        torch.randn(3, 3),
    ),
    "float32 inside": lambda: (in_float32, torch.randn(5)),
    "float32 weights in a closure": lambda: (lambda x, layer=nn.Linear(4, 3): layer(x).tanh(), torch.randn(2, 4)),  # noqa: B008
    "in place": lambda: (torch.Tensor.exp_, torch.randn(5)),
    "bfloat16": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).bfloat16(),
        torch.randn(4, 8).bfloat16(),
    ),
    "tuples and integers": lambda: (
        lambda x, index: (x.sort(), {"picked": x[index]}),
        torch.randn(5),
        torch.tensor([1, 1]),
    ),
    "a list": lambda: (torch.cat, [torch.randn(2), torch.randn(3)]),
    "sparse gradients": lambda: (nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)).eval(), torch.randn(2, 4)),
    "a method": lambda: (nn.LSTM(3, 4).forward, torch.randn(5, 2, 3)),
    "complex results": lambda: (torch.fft.rfft, torch.randn(8)),
}


@pytest.mark.parametrize("name", HONEST)
def test_no_false_alarm_on_awkward_functions(name):
    report = tb.check(*HONEST[name]())
    assert report.ok, report
    assert report.errors
    assert not report.undecided


def test_float32_code_is_still_caught_out():
    report = tb.check(lambda x: in_float32(x) + 0.05 * (x - x.detach()), torch.randn(5))
    assert not report.ok


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, own=torch.Generator(): x * torch.rand(5, generator=own), "different results"),  # noqa: B008
        (lambda x: 1 + 1e-13 * x.double().sin(), "lost in rounding"),
        (lambda x: x * torch.nan, "finite"),
        (lambda x: x.argmax(), "no gradient"),
    ],
)
def test_it_says_when_it_cannot_decide(function, reason):
    with pytest.warns(UserWarning, match="cannot decide"):
        report = tb.assert_gradients(function, torch.randn(5))
    assert reason in report.undecided[0]


class Wrapped(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.function = mistakes.layer_norm(mistake)
        self.weight, self.bias = nn.Parameter(torch.ones(6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


@pytest.mark.parametrize(
    "mistake", ["no variance term", "swapped", "view on dy", "writes into dy", "cache on the class"]
)
def test_in_a_model_it_names_the_layer(mistake):
    inner = nn.Sequential(nn.Linear(6, 6), Wrapped(mistake), nn.ReLU(True))
    report = tb.check(nn.Sequential(nn.Linear(3, 6), Wrapped(None), inner, nn.Linear(6, 2)), torch.randn(2, 4, 3))
    assert {finding.layer for finding in report.findings} == {"2.1 (Wrapped)"}
    assert "In layer 2.1 (Wrapped)" in str(report)


def test_a_containers_own_code_is_blamed():
    block = Call(lambda m, x: m.layer(x) + x.detach(), layer=nn.Linear(3, 3))
    report = tb.check(nn.Sequential(nn.Linear(3, 3), block), torch.randn(4, 3))
    assert [finding.layer for finding in report.findings] == ["1 (Call)"]


def test_the_report_and_the_assertion():
    x, weight, bias = torch.randn(5, 3, 4), torch.ones(4), torch.zeros(4)
    with pytest.raises(AssertionError, match=r"weight is off by 93%(.|\n)*15 times too small"):
        tb.assert_gradients(mistakes.layer_norm("mean for the sum"), x, weight, bias)
    report = tb.check(mistakes.layer_norm("swapped"), x, weight, bias)
    stored = json.loads(json.dumps(report.to_dict()))
    assert not report
    assert (stored["ok"], [each["argument"] for each in stored["findings"]]) == (False, ["weight", "bias"])
    assert "right" in str(tb.assert_gradients(F.softmax, x, dim=1))


def test_second_order_on_request():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * (2 * x).exp()
            return (2 * x).exp()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.slope

    x = torch.randn(4, 6)
    assert tb.check(Exp, x).ok
    assert [(each.argument, each.cause) for each in tb.check(Exp, x, second_order=True).findings] == [
        ("x", "second order")
    ]
    for layer in (tb.nn.LayerNorm(6), tb.nn.Linear(6, 2), nn.ReLU()):
        report = tb.check(layer, x, second_order=True)
        assert report.ok, report
        assert not report.undecided


def test_the_callers_dtype_reaches_the_kernels():
    with launches() as names:
        assert tb.check(tb.nn.LayerNorm(64), torch.randn(32, 64)).ok
    assert "norms.loops.differentiate_rows" in names


def test_nothing_of_the_callers_changes():
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), Wrapped("saved tensor overwritten"), nn.Dropout())
    x = torch.randn(4, 3, requires_grad=True)
    before = copy.deepcopy(
        [model.state_dict(), x, torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]]
    )
    parameters = list(model.parameters())
    with torch.no_grad():
        assert not tb.check(model, x).ok
    torch.testing.assert_close(
        [model.state_dict(), x, torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]],
        before,
        rtol=0,
        atol=0,
    )
    assert all(now is old and now.grad is None for now, old in zip(model.parameters(), parameters, strict=True))
    assert x.grad is None


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="function or a module"):
        tb.check(nn.ReLU, torch.randn(3))
    with pytest.raises(ValueError, match="no floating-point tensor"):
        tb.check(torch.neg, torch.arange(3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tb.check(nn.Linear(3, 3), torch.randn(2, 4))
