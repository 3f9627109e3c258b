"""On an accelerator, a converted model leaves its small calls to PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, kernels, our_nodes, run
from torch_backprop.conversion import sizes
from torch_backprop.core import Function, devices, routing
from torch_backprop.layers.activations import gated

SMALL, LARGE = (4, 8), (64, 8)


@pytest.fixture(autouse=True)
def _small_is_under_a_kibibyte(device, monkeypatch):
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "aten" if device == "cpu" else "auto")
    monkeypatch.setattr(devices, "small_bytes", lambda _: 1024)


def ours_in(model, shape, device):
    return {node._forward_cls.__name__ for node in our_nodes(model.to(device)(torch.randn(shape, device=device)))}


def layers(source=nn):
    return nn.Sequential(source.Linear(8, 8), source.GELU(), source.Linear(8, 1), source.Tanh())


def test_each_call_goes_by_its_own_tensors(device):
    model, x = tb.convert(layers()), torch.randn(LARGE, device=device, requires_grad=True)
    assert ours_in(model, SMALL, device) == set()
    assert ours_in(model, LARGE, device) == {"LinearFunction", "GELUFunction"}
    assert_all_near(run(model, x, ours=True), run(tb.revert(copy.deepcopy(model)), x, ours=False))


def test_the_larger_operand_and_all_the_pieces_count(device):
    model = tb.convert(Call(lambda m, x: (m.first(x[:1]) * x, torch.cat([m.first(x[:4])] * 16)), first=nn.Linear(8, 8)))
    assert ours_in(model, LARGE, device) == {"MultiplyFunction", "ConcatenateFunction"}


def test_twins_rules_and_policies_hold_at_every_size(device):
    assert len(ours_in(tb.convert(layers(tb.nn)), SMALL, device)) == 3
    assert "AttentionFunction" in ours_in(tb.nn.TransformerEncoderLayer(8, 2, 8), SMALL, device)
    for policy in ("never", "always"):
        with kernels(policy):
            assert len(ours_in(tb.convert(layers()), SMALL, device)) == 3
    tb.use_rule(model := tb.convert(layers()), tb.rules.FeedbackAlignment())
    assert ours_in(model, SMALL, device)


@pytest.mark.filterwarnings("ignore:.*runs as written")
@pytest.mark.parametrize("part", ["backward", "formula"])
def test_an_edit_takes_effect_at_every_size(part, device, monkeypatch):
    model, x = tb.convert(layers()).to(device), torch.randn(SMALL, device=device, requires_grad=True)
    (want,) = torch.autograd.grad(model(x).sum(), x)
    backward, formula = gated.GELUFunction.backward, gated.gelu_backward.function
    if part == "backward":
        monkeypatch.setattr(gated.GELUFunction, "backward", staticmethod(lambda ctx, dy: backward(ctx, 2 * dy)))
    else:
        monkeypatch.setattr(gated.gelu_backward, "function", lambda dy, x: formula(2 * dy, x))
    assert ours_in(model, SMALL, device) == {"GELUFunction"}
    assert_all_near(torch.autograd.grad(model(x).sum(), x), [2 * want])


def test_every_op_is_watched_for_edits_through_some_twin():
    def family(op):
        return [op, *[each for child in op.__subclasses__() for each in family(child)]]

    homes = ("torch_backprop.layers", "torch_backprop.losses")
    passes = {op.backward for op in family(Function) if op.backward.__module__.startswith(homes)}
    reached = [part for twin in routing.OPS for part in sizes.reach_of(twin).parts.values()]
    assert [each.__qualname__ for each in passes if each not in reached] == []
    assert [twin.__name__ for twin in routing.OPS if sizes.reach_of(twin).edited] == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_checkpoint_draws_the_same_mask_twice(shape, reentrant, device):
    block = Call(lambda _, x: F.dropout(x, 0.5))
    model = tb.convert(Call(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block))
    (y := model(x := torch.ones(shape, device=device, requires_grad=True))).sum().backward()
    assert torch.equal(x.grad, y)
