"""A replay that runs as one pass, or stands in for a copy, gives the bits of the tensor that it replaces."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, launches, run
from torch_backprop.core import destination, save_packed
from torch_backprop.layers import rectifiers

pytestmark = pytest.mark.usefixtures("always")

# Each is (how, whether it ends in a chain). `h` and `g` come from norms, and `x` is held by a convolution.
ENDINGS = {
    "relu": (lambda h, g, x: h.relu(), True),
    "residual": (lambda h, g, x: h.add_(g.add_(x).relu_()).relu_(), True),
    "used twice": (lambda h, g, x: h * h.sigmoid() + F.hardtanh(h), True),
    "in place": (lambda h, g, x: F.hardswish(F.silu(h, inplace=True), inplace=True), True),
    "broadcast": (lambda h, g, x: x.mean((2, 3), keepdim=True) * F.gelu(h), True),
    "after dropout": (lambda h, g, x: F.leaky_relu(F.dropout(h)).tanh(), True),
    "after cat": (lambda h, g, x: torch.cat([x[:, :3], x[:, 3:]], 1).relu().tanh(), True),
    "scaled sum": (lambda h, g, x: torch.add(h, g, alpha=2), False),
    "softmax": (lambda h, g, x: h.softmax(1), False),
    "pad": (lambda h, g, x: F.pad(h, (1, 1)), False),
}


def model_for(how):
    def forward(m, x):
        x = m.stem(x)
        return m.last(how(m.norm(m.first(x)), m.other(m.second(x)), x))

    convolutions = {name: nn.Conv2d(8, 8, 1) for name in ("stem", "first", "second", "last")}
    return Call(forward, **convolutions, norm=nn.BatchNorm2d(8), other=nn.GroupNorm(2, 8))


def replayed_and_stored(model, x):
    """The results each way, and the kernels that the first ran."""
    model, twin = tb.convert(model), tb.convert(copy.deepcopy(model))
    torch.manual_seed(1)
    with launches() as names:
        got = run(model, x, ours=True)
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return got, run(twin, x, ours=True), names


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_a_chain_gives_the_same_bits(name, form):
    how, chained = ENDINGS[name]
    model = model_for(how)
    model.other = nn.BatchNorm2d(8)
    x = torch.randn(5, 8, 23, 16).to(memory_format=form).requires_grad_()
    got, want, names = replayed_and_stored(model, x)
    assert all(one is other or torch.equal(one, other) for one, other in zip(got, want, strict=True))
    assert ("chain_loops.run" in names) == chained


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_may_start_anywhere_in_a_row(dtype):
    x = torch.randn(3, 8, 37, 41, dtype=dtype, requires_grad=True)
    got, want, names = replayed_and_stored(model_for(ENDINGS["residual"][0]).to(dtype), x)
    assert all(map(torch.equal, got, want))
    assert "chain_loops.run" in names


@pytest.mark.parametrize(
    "edit",
    [lambda y: y * 2, lambda y: y.mul_(2), lambda y: (rectifiers.rectified(-y, out=y), y)[1], lambda y: y.flip(0)],
)
def test_an_edited_forward_is_replayed_as_written(edit, monkeypatch):
    def forward(ctx, x):
        y, mask = rectifiers.rectified(x, out=destination(ctx))
        save_packed(ctx, mask)
        return edit(y)

    monkeypatch.setattr(rectifiers.ReLUFunction, "forward", staticmethod(forward))
    got, want, names = replayed_and_stored(model_for(ENDINGS["relu"][0]), torch.randn(4, 8, 6, 6, requires_grad=True))
    assert_all_near(got, want, 1e-12)
    assert "chain_loops.run" not in names


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Mish, nn.Hardswish, nn.ELU, nn.SELU, nn.CELU])
def test_an_op_in_place_makes_no_copy_of_an_input_that_can_be_replayed(activation):
    def derivatives(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            y = model(x)
        copies = [event for event in profile.events() if event.key == "aten::clone" and len(event.input_shapes[0]) == 4]
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return [y, dx, *torch.autograd.grad(dx.square().sum(), x)], [event.input_shapes[0] for event in copies]

    stock = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), activation(), nn.Conv2d(4, 2, 1)).double()
    ours, x = tb.convert(copy.deepcopy(stock)), torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    ours[2].inplace = True
    got, copies = derivatives(ours)
    assert [4, 4, 5, 5] not in copies
    assert_all_near(got, derivatives(stock)[0])
    assert_all_near(run(ours, x, ours=True)[:2], run(stock, x, ours=False)[:2])
