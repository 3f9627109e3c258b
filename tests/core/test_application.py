"""Ops in place, and under torch.func."""

import pytest
import torch

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, assert_all_near, run
from torch_backprop.inspection.isolation import tensors_in


@pytest.mark.parametrize("name", ["relu", "silu", "elu", "dropout"])
def test_in_place_refuses_a_leaf_before_changing_it(name, always):
    x = torch.randn(50, requires_grad=True)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        getattr(tb.nn.functional, name)(x, inplace=True)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in CASES
        if case.name.startswith(("Linear(", "Conv", "Max", "A", "B", "Layer", "Group", "Pix", "Embedding(", "Up"))
    ],
    ids=lambda case: case.name,
)
def test_outputs_may_be_edited_in_place(case, always):
    results = []
    for ours in (True, False):
        module = Call(lambda m, *inputs: next(tensors_in(m.layer(*inputs))).add_(0.25).relu_(), layer=case.module(ours))
        results.append(run(module, *case.inputs(), ours=ours))
    assert_all_near(*results)


def test_forward_mode_twice_is_refused():
    with pytest.raises(NotImplementedError, match="hessian"):
        torch.func.jacfwd(torch.func.jacfwd(tb.nn.Tanh()))(torch.randn(3))
