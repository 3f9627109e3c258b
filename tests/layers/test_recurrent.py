"""Gradients that enter only through the final state."""

import torch
from torch import nn

from tests.helpers import Call, same_as_stock


def test_a_loss_on_the_final_cell_state_only():
    same_as_stock(Call(lambda m, x: m.lstm(x)[1][1], lstm=nn.LSTM(4, 3, 2, bidirectional=True)), torch.randn(5, 3, 4))
