"""Labels that are ignored or out of range, and extreme logits and probabilities."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import INF, Call, assert_all_near, run, same_as_stock
from torch_backprop.losses import linear_cross_entropy


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
def test_a_label_out_of_range_raises(loss, label):
    with pytest.raises(IndexError, match="out of bounds"):
        getattr(tb.nn.functional, loss)(torch.randn(2, 5), torch.tensor([0, label]))


def test_masked_and_huge_logits(policy):
    x, labels = torch.randn(5, 300), torch.tensor([295, 2, 7, 9, -100])
    x[0, :290], x[1, 5:], x[4] = -INF, -INF, -INF
    x[2] *= 1e4
    x[3] += 1e6
    same_as_stock(nn.CrossEntropyLoss(reduction="none"), x, labels)
    same_as_stock(nn.Softmax(1), x)
    same_as_stock(nn.CrossEntropyLoss(), x, torch.full((5,), -100))


def test_an_ignored_label_stops_an_infinite_gradient():
    x = torch.randn(2, 3, requires_grad=True)
    tb.nn.functional.cross_entropy(x, torch.tensor([1, -100]), reduction="none").backward(torch.tensor([1, INF]))
    assert x.grad[1].tolist() == [0, 0, 0]


def test_certain_probabilities(policy):
    x, target = torch.tensor([0.0, 0, 1, 1, 0.5]), torch.tensor([0.0, 1, 0, 1, 0])
    same_as_stock(nn.BCELoss(reduction="none"), x, target)
    same_as_stock(lambda x: F.kl_div(x, target, reduction="sum"), -x)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_in_pieces(reduction, monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "LOGITS_ON_CPU", 1)
    x, table, labels = (
        torch.randn(300, 4, requires_grad=True),
        torch.randn(900, 4, requires_grad=True),
        torch.randint(900, (300,)),
    )
    ours = Call(
        lambda _, *inputs: tb.nn.functional.linear_cross_entropy(*inputs, reduction=reduction, label_smoothing=0.1)
    )
    stock = Call(
        lambda _, x, table, labels: F.cross_entropy(x @ table.T, labels, reduction=reduction, label_smoothing=0.1)
    )
    assert_all_near(run(ours, x, table, labels, ours=True), run(stock, x, table, labels, ours=False))
    assert tb.summary(ours, x, table, labels).held < 1000
