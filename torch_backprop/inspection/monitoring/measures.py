"""Numbers that describe a tensor, whatever its size, scale or dtype."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import devices
from torch_backprop.core.layout import is_dense

_SAMPLE, _BINS = 1 << 14, 30

_RECTIFIERS = ("relu", "relu6", "threshold", "clampmin", "hardtanh", "hardswish")
_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1), "hardtanh": (-1, 1), "softsign": (-1, 1)}


def is_measurable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and not tensor.is_nested and tensor.numel() > 0


def local_values(tensor: Tensor) -> Tensor:
    """What this process stores of a sparse or sharded tensor."""
    if tensor.is_sparse:
        return tensor.detach().coalesce().values()
    return getattr(tensor, "to_local", tensor.detach)().detach()


def witness(tensor: Tensor) -> Tensor | float:
    """A number that is NaN if the tensor has a NaN, and otherwise infinite if it has an infinity."""
    if type(tensor) is not Tensor or tensor.is_sparse:
        tensor = local_values(tensor)
    if not tensor.is_cpu:
        return torch.linalg.vector_norm(tensor, math.inf).float() if tensor.numel() else 0.0
    total = tensor.sum().item()  # the fastest pass, but large values can overflow it
    return total if math.isfinite(total) else tensor.abs().max().item()


def norm(tensor: Tensor) -> Tensor:
    """In float64, where the squares of 1e25 and 1e-25 fit."""
    tensor = local_values(tensor)
    if tensor.is_cpu and tensor.dtype is torch.float32 and is_dense(tensor):  # without a float64 copy, if possible
        flat = tensor.as_strided((tensor.numel(),), (1,))
        if 1e-20 < (square := flat @ flat) < 1e30:
            return square.double().sqrt()
    if devices.has_float64(tensor.device) or not tensor.numel():
        return torch.linalg.vector_norm(tensor if tensor.numel() else tensor.cpu(), dtype=torch.float64)
    peak = tensor.abs().amax().float()  # the sum stays on the device, in a range that float32 holds
    scale = torch.where((peak > 0) & peak.isfinite(), peak, 1.0)
    return devices.in_float64(torch.stack([torch.linalg.vector_norm(tensor.float() / scale), scale])).prod()


def sample(tensor: Tensor) -> Tensor:
    """A float64 copy of at most 16,384 elements, always the same ones."""
    tensor = local_values(tensor)
    count = tensor.numel()
    if count <= _SAMPLE:
        return devices.in_float64(tensor, copy=True).reshape(-1)
    step = next(step for step in range(int(count * 0.618), count) if math.gcd(step, count) == 1)  # meets every channel
    flat = tensor.as_strided((count,), (1,)) if is_dense(tensor) else tensor.reshape(-1)
    return devices.in_float64(flat[torch.arange(_SAMPLE, device=tensor.device) * step % count])


def dead_share(y: Tensor, op: str) -> Tensor | None:
    """For a rectifier, the share of its units (features, or channels) that are 0 for the whole batch."""
    if op.lower() not in _RECTIFIERS or y.dim() == 0:
        return None
    y = y if y.dim() > 1 else y.unsqueeze(0)
    shares = []
    for units in (1, 2) if y.dim() == 3 else (1,):  # three dimensions may be (N, C, L) or (N, L, C)
        others = [dim for dim in range(y.dim()) if dim != units]
        shares.append(((y.amax(others) == 0) & (y.amin(others) == 0)).float().mean())
    return torch.stack(shares).max()


def saturated_share(values: Tensor, op: str, bounds: tuple[float, float] | None) -> Tensor | None:
    """For a bounded activation, the share of its outputs within 1% of a bound. A rectifier's 0 does not count."""
    if op.lower() not in _RANGES:
        return None
    low, high = bounds or _RANGES[op.lower()]
    margin = (high - low) / 100
    at_the_bottom = values < low + margin if low or op.lower() not in _RECTIFIERS else False
    return ((values > high - margin) | at_the_bottom).float().mean()


class Histogram(NamedTuple):
    """In the order that `add_histogram_raw` takes."""

    low: float
    high: float
    count: int  # type: ignore[assignment]
    total: float
    squares: float
    edges: list[float]
    counts: list[float]


def histogram(values: Tensor) -> Histogram | None:
    """Of the finite values, in bins that span them. The default bins end at 1e20, and lump all below 1e-12 together."""
    values = values[values.isfinite()].cpu()
    if not len(values):
        return None
    low, high = (each.item() for each in values.aminmax())
    bins = _BINS if high > low else 1
    places = ((values - low) / ((high - low) or 1) * bins).long().clamp(0, bins - 1)
    edges = [low + (high - low) * (place + 1) / bins for place in range(bins)]
    counts = places.bincount(minlength=bins).tolist()
    return Histogram(low, high, len(values), values.sum().item(), (values @ values).item(), edges, counts)
