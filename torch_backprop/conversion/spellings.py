"""The other ways in which models spell the functions that have twins."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core.routing import route
from torch_backprop.nn import functional as ours


def _named(*names: str) -> list[Any]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *options: function(input, *options, inplace=True)


def _with_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, dim, dtype=None: function(input, dim, dtype=dtype)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch hands a mode the options by keyword, and always means `return_indices=True`."""

    def with_indices(
        input: Tensor,
        size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return pool(input, size, stride, padding, dilation, ceil_mode, True)

    return with_indices


def _adaptive_with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, output_size, return_indices=False: pool(input, output_size, True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """How GPT-2 spells a linear layer."""
    if mat1.dim() == mat2.dim() == 2 and input.shape == mat2.shape[1:]:
        return ours.linear(mat1, mat2.T, input)
    return torch.addmm(input, mat1, mat2)


# These are no faster than PyTorch's, so they run only where there is a backward pass to take part in.
route(ours.add, *_named("add", "__add__", "__radd__"), only_with_gradients=True)
route(ours.add_, *_named("add_", "__iadd__"), only_with_gradients=True)
route(ours.multiply, *_named("mul", "multiply", "__mul__", "__rmul__"), only_with_gradients=True)
route(ours.multiply_, *_named("mul_", "multiply_", "__imul__"), only_with_gradients=True)
route(ours.cat, *_named("cat", "concat", "concatenate"), only_with_gradients=True)

route(ours.matmul, *_named("matmul", "__matmul__"))
route(ours.linear, *_named("addmm"), through=lambda _: _addmm)
route(ours.relu, *_named("relu"))
route(ours.selu, torch.selu)
route(ours.celu, torch.celu)
route(ours.sigmoid, *_named("sigmoid"), torch.special.expit)
route(ours.tanh, *_named("tanh"))
route(ours.sign, *_named("sign"))
route(ours.round, *_named("round"))
route(ours.flatten, *_named("flatten"))
route(ours.softmax, *_named("softmax"), through=_with_dtype)
route(ours.log_softmax, *_named("log_softmax"), through=_with_dtype)
for _name in ("relu", "leaky_relu", "elu", "celu", "selu", "hardtanh", "threshold"):
    route(getattr(ours, _name), getattr(F, f"{_name}_"), *_named(f"{_name}_"), through=_in_place)
for _name in ("max_pool1d", "max_pool2d", "max_pool3d"):
    route(getattr(ours, _name), getattr(torch, _name))
    route(getattr(ours, _name), getattr(F, f"{_name}_with_indices"), through=_with_indices)
    _name = f"adaptive_{_name}"
    route(getattr(ours, _name), getattr(F, f"{_name}_with_indices"), through=_adaptive_with_indices)
