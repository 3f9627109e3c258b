"""Dropout, of single elements or of whole channels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import apply, twin
from torch_backprop.core.application import stand_in
from torch_backprop.layers.dropout import ChannelDropoutFunction, DropoutFunction
from torch_backprop.layers.noise import new_key


@twin(F.dropout, DropoutFunction, nn.Dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not 0 <= p <= 1:
        return NotImplemented
    if not training or p == 0:
        return input
    return stand_in(DropoutFunction, _dropout, input, float(p), inplace=inplace)


def _dropout(x: Tensor, p: float, inplace: bool = False) -> Tensor:
    return apply(DropoutFunction, x, *new_key(x.device), p, inplace=inplace)


def _channel_dropout(dims: int, stock: Any, module: type[nn.Module]) -> Any:
    def functional(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        unbatched = input.dim() == dims + 1 and dims != 2  # PyTorch reads that one as a batch of lines, and warns
        if not (0 <= p <= 1 and (input.dim() == dims + 2 or unbatched)):
            return NotImplemented
        if not training or p == 0:
            return input
        return apply(ChannelDropoutFunction, input, *new_key(input.device), float(p), dims, inplace=inplace)

    return twin(stock, ChannelDropoutFunction, module)(functional)


dropout1d = _channel_dropout(1, F.dropout1d, nn.Dropout1d)
dropout2d = _channel_dropout(2, F.dropout2d, nn.Dropout2d)
dropout3d = _channel_dropout(3, F.dropout3d, nn.Dropout3d)
