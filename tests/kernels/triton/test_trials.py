"""A kernel gives way to PyTorch's op if it is wrong, slower or cannot compile."""

import pytest
import torch
import torch.nn.functional as F

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, run
from torch_backprop.core import devices, formula
from torch_backprop.kernels import calibration, failures
from torch_backprop.kernels.triton import launch, trials
from torch_backprop.layers.activations import relu

FUNCTIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cross_entropy": lambda x: F.cross_entropy(x, x.new_ones(len(x), dtype=torch.long)),
    "max_pool": lambda x: F.max_pool2d(x.view(1, 1, *x.shape), 2),
}


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, tmp_path):
    for name in ("_errors", "_won"):
        monkeypatch.setattr(trials, name, {})
    for each in list(formula.declared):
        monkeypatch.setattr(each, "choices", {})
    monkeypatch.setattr(failures._Warned, "already", False)
    monkeypatch.setattr(calibration, "choices", {})
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


def gives_stocks_results(name, device):
    model, x = Call(lambda _, x: FUNCTIONS[name](x)), torch.randn(16, 64, device=device, requires_grad=True)
    want = run(model, x, ours=False)
    assert_all_near(run(tb.convert(model), x, ours=True), want)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("fault", ["is wrong", "cannot compile"])
def test_a_faulty_kernel_never_gives_a_result(name, fault, gpu, monkeypatch):
    def faulty(kernel, grid, *args, run=launch.Kernel.__call__, **constants):
        if fault == "cannot compile":
            raise RuntimeError("no C compiler")
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
        before = [each.clone().view(torch.int32) for each in tensors]
        run(kernel, grid, *args, **constants)
        for each, old in zip(tensors, before, strict=True):
            each.mul_(1 if torch.equal(each.view(torch.int32), old) else 1.01)

    monkeypatch.setattr(launch.Kernel, "__call__", faulty)
    with pytest.warns(UserWarning, match="its kernel failed") as caught:
        gives_stocks_results(name, gpu)
    assert len([each for each in caught if "its kernel failed" in str(each.message)]) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("ratio", "expected"), [(2.0, False), (0.5, True)])
def test_the_faster_one_runs(name, ratio, expected, gpu, launched, monkeypatch):
    def time_ratio(prepare, _):
        for contender in prepare():
            contender()
        return ratio

    monkeypatch.setattr(trials, "paths", type("Unforced", (), {"forced": staticmethod(lambda: False)}))
    monkeypatch.setattr(calibration, "time_ratio", time_ratio)
    gives_stocks_results(name, gpu)
    assert bool(launched) == expected
    assert set(calibration.choices.values()) == {expected}


def test_a_trial_leaves_the_generator_and_the_running_averages_alone(gpu):
    results = []
    for _ in ("with trials", "without"):
        torch.manual_seed(0)
        model = tb.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout())).to(gpu)
        results.append([model(torch.randn(40, 8, device=gpu)), *model.buffers(), torch.rand(3, device=gpu)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_trial_runs_while_a_graph_is_captured(name, gpu, launched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "is_capturing", lambda _: True)
        gives_stocks_results(name, gpu)
    assert not launched
    gives_stocks_results(name, gpu)
    assert launched


def test_an_edited_formula_is_compiled(gpu, launched, monkeypatch):
    def guided(dy, off):
        return torch.where(off | (dy < 0), 0.0, dy)

    monkeypatch.setattr(relu.relu_backward, "function", guided)
    x, dy = torch.randn(2, 99, device=gpu)
    (dx,) = torch.autograd.grad(tb.nn.functional.relu(x.requires_grad_()), x, dy)
    assert torch.equal(dx, dy.relu() * (x > 0))
    assert launched == ["relu", "guided"]
