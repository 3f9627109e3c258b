"""At a kink, a loss takes the side that PyTorch takes."""

import pytest
import torch
from torch import nn

from tests.helpers import same_as_stock


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss", [nn.L1Loss(), nn.SmoothL1Loss(beta=0.5), nn.SmoothL1Loss(beta=0.0), nn.HuberLoss(delta=0.5)], ids=str
)
def test_loss_kinks_and_broadcast_targets(loss, policy):
    x = torch.tensor([0.0, 1, -1, 0.5, -0.5])
    same_as_stock(loss, x, torch.zeros(5))
    same_as_stock(loss, x[:, None], x)


def test_margin_losses_take_stocks_side_exactly_at_the_margin(policy):
    x, minus = torch.tensor([0.5, 0.5, 2.0]), -torch.ones(3)
    same_as_stock(nn.HingeEmbeddingLoss(0.5), x, minus)
    same_as_stock(nn.MarginRankingLoss(0.5), torch.zeros(3), x, minus)
