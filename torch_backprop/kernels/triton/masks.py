"""Ops that save one bit an element when their formulas run on Triton, unless PyTorch's op is faster."""

from typing import Any

from torch import Tensor

from torch_backprop.core import apply
from torch_backprop.kernels.triton.launch import MOST
from torch_backprop.kernels.triton.trials import challenges
from torch_backprop.layers.activations import hard, relu
from torch_backprop.layers.dropout import DropoutFunction
from torch_backprop.layers.noise import new_key
from torch_backprop.memory.snapshots import constant


def _fits(x: Tensor, *_: Any) -> bool:
    return x.numel() <= MOST


for _op in (relu.ReLUFunction, relu.LeakyReLUFunction, hard.HardtanhFunction, hard.HardsigmoidFunction):
    challenges(_op, _fits)(lambda own, *args, **options: own(*args, **options))


@challenges(DropoutFunction, _fits)
def dropout(own: Any, x: Tensor, p: float, inplace: bool = False) -> Tensor:
    """The key comes from the device's generator, and stays on the device."""
    return apply(DropoutFunction, x, *map(constant, new_key(x.device)), p, inplace=inplace)
