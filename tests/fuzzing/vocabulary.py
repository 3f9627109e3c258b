"""The names that a program's lines may use, on either side of the comparison."""

import contextlib
import functools
import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call
from torch_backprop.core.layout import extent
from torch_backprop.core.twins import TWINS
from torch_backprop.nn.twin_modules import TWIN_CLASSES

KINDS = {
    "normal": lambda x: x,
    "zeros": lambda x: x.relu(),
    "sparse": lambda x: x * (x.abs() > 2),
    "ties": lambda x: (2 * x).round() / 2,
    "offset": lambda x: x + 30,
    "outliers": lambda x: torch.where(x > 3.3, 1e4, x),
    "positive": lambda x: x.abs() + 0.1,
    "unit": lambda x: x.sigmoid(),
    "signs": lambda x: torch.where(x > 0, 1.0, -1.0),
}
LAYOUTS = {
    "plain": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x,
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
}


@functools.cache
def _pool():
    return torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))


def normal(seed, shape):
    """Copying is quicker than drawing."""
    count, pool = math.prod(shape), _pool()
    pool = pool if count < len(pool) else pool.repeat(count // len(pool) + 1)
    return pool[seed * 104729 % (len(pool) - count) :][:count].reshape(shape).clone()


def _with_our_draws(name):
    """PyTorch's arithmetic, with the numbers that our op draws. It must have been seeded in the same way."""
    ours = getattr(tb.nn.functional, name)

    def function(x, *options, inplace=False):
        if name == "rrelu" and not (options[2:] and options[2]):  # it draws nothing, and saves other tensors than this
            return F.rrelu(x, *options, inplace=inplace)
        getattr(F, name)(x.detach()[..., :1] if x.dim() else x.detach(), *options)  # for its errors
        torch.manual_seed(function.seed)
        wide = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype  # a GPU's mask depends on it
        ones = x.new_ones(extent(x), dtype=wide).as_strided(x.shape, x.stride())
        if name == "rrelu":
            factors = torch.where(x > 0, 1.0, -ours(-ones, *options))
            if not inplace:
                return (x * factors).to(x.dtype).contiguous()
        else:
            factors = ours(ones.clone() if inplace else ones, *options)
            if (factors == 1).all():  # PyTorch returns the input itself
                return x
        return x.mul_(factors) if inplace else (x * factors).to(x.dtype)

    return function


RANDOM = ("dropout", "dropout1d", "dropout2d", "dropout3d", "rrelu")


def names(side, salt=0, device="cpu"):
    """`side` is "ours", "stock", or "float64" for stock in that dtype. `salt` changes the data."""

    def dtype_for(dtype):
        return torch.float64 if side == "float64" else dtype

    def data(seed, shape, dtype, kind="normal", layout="plain", grad=True, scale=1):
        values = (KINDS[kind](normal(seed + salt, shape)) * scale).to(dtype).to(device, dtype_for(dtype))
        return LAYOUTS[layout](values).requires_grad_(grad)

    def integers(seed, low, high, shape):
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed + salt)).to(device)

    def layer(seed, module, dtype, how="convert"):
        for number, tensor in enumerate(module.parameters()):
            tensor.data = normal(seed + number + salt, tensor.shape) / math.sqrt(
                tensor[0].numel() if tensor.dim() else 1
            )
        module = module.to(dtype).to(device, dtype_for(dtype))
        if side == "ours" and how == "twin":
            for part in module.modules():
                part.__class__ = TWIN_CLASSES.get(type(part), type(part))
        elif side == "ours":
            tb.convert(module, exclude="" if how == "exclude" else None)
        return module

    def alone(function):
        """Calls it in a module that `convert` was told to exclude."""
        return layer(0, Call(lambda _: function()), torch.float32, "exclude")()

    draws = {name: _with_our_draws(name) for name in RANDOM}

    def seeded(seed, function):
        torch.manual_seed(seed)
        name = next((name for name in RANDOM if function is getattr(F, name)), None)
        if side == "ours" or name is None:
            return function
        draws[name].seed = seed
        return draws[name]

    def autocast(dtype):
        return contextlib.nullcontext() if side == "float64" else torch.autocast(device, dtype)

    helpers = types.SimpleNamespace(
        cast=lambda x, dtype: x.to(dtype_for(dtype)),
        twin=lambda function: TWINS.get(function, function) if side == "ours" else function,
    )
    functions = {each.__name__: each for each in (data, integers, layer, alone, seeded, autocast, checkpoint)}
    return {"torch": torch, "F": F, "nn": torch.nn, "np": np, "inf": math.inf, **functions, **vars(helpers)}
