"""Fused backward passes give the bits of unfused ones, and nobody who looks can tell."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near, launches
from torch_backprop.core import paths
from torch_backprop.kernels import failures
from torch_backprop.kernels.cpu.pointwise import composition
from torch_backprop.layers.activations import relu
from torch_backprop.memory import ownership

SHAPE = 6, 24, 21, 23  # rows and planes end in the middle of a vector, and of a word of bits


def block(m, x):
    h = F.silu(m.norm(m.first(x)), inplace=True)
    h = m.depthwise(h * h.mean((2, 3), keepdim=True).sigmoid())
    h = m.last(F.dropout(F.relu(m.groups(h)), 0.2))
    return F.gelu(m.rows(h)) * m.rows.weight


def gradients(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(x).float().square().sum()
    with launches() as names:
        loss.backward()
    return [each.grad for each in model.parameters()], names


def layers():
    convolutions = {"first": nn.Conv2d(24, 24, 1, bias=False), "last": nn.Conv2d(24, 24, 1)}
    norms = {"norm": nn.BatchNorm2d(24), "groups": nn.GroupNorm(4, 24), "rows": nn.LayerNorm(23)}
    return convolutions | norms | {"depthwise": nn.Conv2d(24, 24, 3, padding=1, groups=24)}


@pytest.mark.parametrize(
    ("dtype", "form"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
)
def test_fusing_changes_no_bit(dtype, form):
    model, x = tb.convert(Call(block, **layers()).to(dtype)), torch.randn(SHAPE).to(dtype, memory_format=form)
    with mock.patch.dict(paths.FUSION_ELEMENTS, clear=True):
        want, apart = gradients(model, x)
    for _ in range(3):
        got, fused = gradients(model, x)
        assert all(map(torch.equal, got, want))
    assert len(fused) <= len(apart) - 7
    assert not [name for name in fused if name.endswith(("lu_backward.evaluate", "sigmoid.evaluate"))]


def norm_and_relu(watch):
    def forward(m, x):
        h = m.norm(m.first(x))
        y = F.relu(h)
        m.seen = watch(h, y)
        return m.last(y)

    stock = Call(forward, **layers())
    return stock, tb.convert(copy.deepcopy(stock)), torch.randn(SHAPE)


def noting(register, pick=lambda dy: dy):
    seen = []
    register(lambda *given: seen.append(pick(*given)))
    return seen


WATCHERS = {
    "hook": lambda h, y: noting(h.register_hook),
    "hook after": lambda h, y: noting(y.register_hook),
    "view kept": lambda h, y: noting(y.register_hook, lambda dy: dy[1:]),
    "NumPy kept": lambda h, y: noting(y.register_hook, lambda dy: dy.numpy()),
    "storage kept": lambda h, y: noting(y.register_hook, lambda dy: dy.untyped_storage()),
    "prehook": lambda h, y: noting(h.grad_fn.register_prehook, lambda dys: dys[0]),
    "node's input": lambda h, y: noting(y.grad_fn.register_hook, lambda dxs, dys: dys[0]),
    "node's output": lambda h, y: noting(y.grad_fn.register_hook, lambda dxs, dys: dxs[0]),
    "retain_grad": lambda h, y: h.retain_grad() or [h],
    "backward(inputs=)": lambda h, y: [h],
}


@pytest.mark.parametrize("name", WATCHERS)
def test_whoever_watches_between_fused_layers_sees_pytorchs_gradient(name):
    def seen(model):
        model(x).square().sum().backward(inputs=[*model.seen, model.first.weight] if "inputs" in name else None)
        value = model.seen[0].grad if name in ("retain_grad", "backward(inputs=)") else model.seen[0]
        value = torch.empty(0).set_(value) if "storage" in name else torch.as_tensor(value)
        assert type(value) is torch.Tensor
        return value

    stock, ours, x = norm_and_relu(WATCHERS[name])
    for _ in range(3):
        assert_near(seen(ours), seen(stock), 1e-4)
    assert_near(ours.first.weight.grad, stock.first.weight.grad, 1e-3)


def test_autograd_grad_returns_a_plain_tensor():
    stock, ours, x = norm_and_relu(lambda h, y: h)
    for _ in range(3):
        got, want = (
            torch.autograd.grad(each(x).square().sum(), (each.seen, each.norm.weight)) for each in (ours, stock)
        )
        assert type(got[0]) is torch.Tensor
        assert_all_near(got, want, 1e-4)


def test_a_gradient_is_written_over_only_if_no_one_holds_it():
    assert ownership._unshared() is not None
    addresses, x, dy = [], torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    x.register_hook(lambda dx: addresses.append(dx.data_ptr()))
    before = dy.clone()
    tb.nn.functional.relu(x).backward(dy)
    assert torch.equal(dy, before)
    (y := tb.nn.functional.relu(x)).register_hook(lambda dy: addresses.append(dy.data_ptr()))
    y.neg().backward(dy)
    assert addresses[1] == addresses[2]


@pytest.mark.parametrize("shape", [SHAPE[-1:], SHAPE])
def test_a_parameter_may_be_stepped_as_soon_as_its_gradient_is_there(shape):
    stock = Call(lambda m, x: m.last(F.relu(m.norm(m.first(x))) * m.scale), **layers())
    stock.scale, x = nn.Parameter(torch.randn(shape)), torch.randn(SHAPE)
    ours = tb.convert(copy.deepcopy(stock))
    for model in (stock, ours):
        model.scale.register_post_accumulate_grad_hook(lambda scale: scale.data.neg_() is None or None)
        for _ in range(3):
            gradients(model, x)
    assert_near(ours.norm.weight.grad, stock.norm.weight.grad, 1e-4)


def test_an_edited_backward_gets_tensors(monkeypatch):
    _, ours, x = norm_and_relu(lambda h, y: None)
    gradients(ours, x), gradients(ours, x)
    monkeypatch.setattr(relu, "relu_backward", lambda dy, off: dy.mul(0))
    gradients(ours, x)
    assert not ours.norm.weight.grad.any()


def test_a_chain_that_cannot_be_compiled_runs_as_written(monkeypatch):
    model, x = tb.convert(Call(block, **layers())), torch.randn(7, *SHAPE[1:])
    want, _ = gradients(model, x)
    monkeypatch.setattr(composition.Expression, "_plan", None)
    monkeypatch.setattr(composition.Expression, "producer", property(lambda _: 1 / 0))
    monkeypatch.setattr(failures._Warned, "already", True)
    for _ in range(2):
        assert_near(gradients(model, x)[0][0], want[0], 1e-4)
