"""An edit to anything that a formula reaches takes effect at every size."""

import shutil
import sys
import types

import pytest
import torch

import torch_backprop as tb
from tests.helpers import ROOT, assert_near, kernels, launches, python
from tests.kernels import write_tested
from tests.kernels.test_back_ends import calls, copied
from torch_backprop.core import pointwise
from torch_backprop.kernels import edits, failures
from torch_backprop.kernels.aten.pointwise import ELEMENTWISE
from torch_backprop.layers import normalization
from torch_backprop.layers.activations import relu, softmax
from torch_backprop.layers.recurrent import cells

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as written", "ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _warnings_as_new(monkeypatch):
    monkeypatch.setattr(failures._Warned, "already", False)
    failures.report_edit.cache_clear()


def test_the_kernels_were_tested_against_the_formulas_as_they_stand():
    """After changing a formula and its kernel, run `python -m tests.kernels.write_tested`."""
    assert edits.TESTED.read_text() == write_tested.text()


class Reached(BaseException):
    pass


def edited(*args, **kwargs):
    raise __import__("sys").modules["tests.kernels.test_edits"].Reached


def is_reached(target, args):
    try:
        target.run(args[1], copied(args[2:]), None) if isinstance(target, pointwise) else target(*copied(args))
    except Reached:
        return True
    return False


def functions_run_by(target, args):
    """Found by watching the formula run, so this does not share the blind spots of `Reach`."""
    codes = set()
    with kernels("never"):
        sys.setprofile(lambda frame, event, _: codes.add(frame.f_code))
        try:
            is_reached(target, args)
        finally:
            sys.setprofile(None)
    return {FUNCTIONS[code] for code in codes if code in FUNCTIONS}


def functions_in(namespace):
    for value in namespace.values():
        value = next((getattr(value, name) for name in ("function", "fget", "__func__") if hasattr(value, name)), value)
        if getattr(value, "__module__", "").startswith(write_tested.MATHEMATICS) and not isinstance(value, tuple):
            yield from functions_in(vars(value)) if isinstance(value, type) else [value]


FUNCTIONS = {
    function.__code__: function
    for name, module in list(sys.modules.items())
    if name.startswith(write_tested.MATHEMATICS)
    for function in functions_in(vars(module))
    if isinstance(function, types.FunctionType) and not function.__closure__
}


@pytest.mark.parametrize("target", write_tested.formulas(), ids=lambda target: target.__name__)
def test_a_change_to_each_function_that_a_formula_runs_is_seen(target, always, monkeypatch):
    examples = {function: args for args in calls()[target] for function in functions_run_by(target, args)}
    assert target.function in examples
    for function, args in examples.items():
        assert not is_reached(target, args)
        with monkeypatch.context() as patch:
            patch.setattr(function, "__code__", edited.__code__)
            assert is_reached(target, args), function


def layer_norm_gradient(functional):
    x = torch.arange(64 * 300.0).view(64, 300).sin().requires_grad_()
    with launches() as names:
        return torch.autograd.grad(functional.layer_norm(x, (300,)), x, x.detach().exp())[0], names


def test_a_replaced_method_runs_with_a_warning_and_the_kernel_returns_afterwards(monkeypatch):
    right, names = layer_norm_gradient(tb.nn.functional)
    assert any(name.startswith("norms.") for name in names)
    average = normalization.Scheme.average
    with monkeypatch.context() as patch:
        patch.setattr(normalization.Scheme, "average", lambda self, values: 2 * average(self, values))
        with pytest.warns(UserWarning, match="Scheme.average was edited"):
            got, _ = layer_norm_gradient(tb.nn.functional)
        with kernels("never"):
            assert_near(got, layer_norm_gradient(tb.nn.functional)[0])
        assert not torch.allclose(got, right)
    assert layer_norm_gradient(tb.nn.functional)[1] == names


def test_a_formulas_function_can_be_replaced_for_all_its_callers(monkeypatch):
    q, k, v = (torch.randn(2, 4, 128, 32, requires_grad=True) for _ in range(3))
    monkeypatch.setattr(softmax.softmax_backward, "function", lambda dy, y, dim: torch.zeros_like(dy))
    tb.nn.functional.scaled_dot_product_attention(q, k, v).sum().backward()
    assert v.grad.any()
    assert not q.grad.any()


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_plain_function_may_replace_a_formula_that_takes_a_packed_mask(size, monkeypatch):
    monkeypatch.setattr(relu, "relu_backward", lambda dy, off: dy * ~off + 0.5 * off.float() * dy)
    x = torch.randn(size, requires_grad=True)
    tb.nn.functional.relu(x).sum().backward()
    assert torch.equal(x.grad, torch.where(x > 0, 1, 0.5))


def test_an_edit_that_looks_at_the_whole_tensor_gets_all_of_it(monkeypatch):
    monkeypatch.setattr(relu.relu_backward, "function", lambda dy, off: dy - dy.mean())
    x, dy = torch.ones(1 << 20, requires_grad=True), torch.arange(float(1 << 20))
    tb.nn.functional.relu(x).backward(dy)
    assert_near(x.grad, dy - dy.mean())


def test_our_own_pointwise_formulas_may_all_run_in_slices():
    for target in write_tested.formulas():
        assert not isinstance(target, pointwise) or edits.reach(target).outside_names <= ELEMENTWISE, target.__name__


def halved_state(gates, before):
    i, f, g, o = gates
    return 0.5 * o * torch.tanh(f * before[1] + i * g), f * before[1] + i * g


def test_an_edited_cell_is_compiled_into_the_kernel(monkeypatch):
    layer, x = tb.nn.LSTM(8, 64), torch.randn(20, 32, 8)
    before = layer(x)[0]
    monkeypatch.setattr(cells.LSTMCell, "next_state", staticmethod(halved_state))
    with launches() as names:
        got = layer(x)[0]
    assert "recurrent.forward" in names
    assert_near(got[0], before[0] / 2)


AT_BOTH_SIZES = """
import os, torch, torch_backprop as tb
from torch_backprop.layers import linear
product, linear.product = linear.product, None  # replaced while the back end loads
tb.nn.functional.relu(torch.ones(100))
linear.product = product
assert any(each.device == "cpu" for each in product.implementations)

def gradient(F, call):
    torch.manual_seed(0)
    x = torch.randn(4, 4, 64, 64, requires_grad=True)
    y = call(F, x)
    return torch.cat([y.flatten(), torch.autograd.grad(y, x, torch.randn_like(y))[0].flatten()]).detach()

for call in (
    lambda F, x: F.group_norm(x, 2),
    lambda F, x: F.scaled_dot_product_attention(x, x, x),
    lambda F, x: F.cross_entropy(x, torch.ones(4, 64, 64, dtype=torch.long), reduction="none"),
):
    results = []
    for os.environ["TORCH_BACKPROP_KERNELS"] in ("auto", "never"):
        results.append(gradient(tb.nn.functional, call))
    assert torch.allclose(*results, atol=1e-4)
    assert not torch.allclose(results[0], gradient(torch.nn.functional, call), atol=1e-2)
"""


def test_edits_to_the_source_are_seen_and_comments_are_not_edits(tmp_path):
    layers = (
        shutil.copytree(ROOT / "torch_backprop", tmp_path / "torch_backprop", ignore=shutil.ignore_patterns("*.nb?"))
        / "layers"
    )
    for name, old, new in (
        ("normalization.py", "return sums / (self", "return 2 * sums / (self"),
        ("activations/softmax.py", "return y * (dy -", "return 3 * y * (dy -"),
        ("activations/softmax.py", "return (low - low.exp()", "return (2 * low - low.exp()"),
        ("linear.py", "    return a @ b if bias", '    """A docstring."""\n    # A comment\n    return a @ b if bias'),
    ):
        text = (layers / name).read_text()
        assert old in text
        (layers / name).write_text(text.replace(old, new))
    program = AT_BOTH_SIZES + "assert not tb.kernels.edits.Reach(product).edited"
    warned = python("-c", program, cwd=tmp_path, PYTHONPATH=str(tmp_path)).stderr
    assert all(f"{name} was edited" in warned for name in ("Scheme.means_from", "softmax_backward", "log_softmax"))
