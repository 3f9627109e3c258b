"""Asking what a run of values holds."""

import math

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, device_function, load


@device_function
def is_zero(data: Array, start: int, count: int) -> bool:
    """It stops at the first other value, so a dense run costs one cache line."""
    done = 0
    while done < count and not simd.mask_bits(load(data, start + done, count - done) != 0.0):
        done += LANES
    return done >= count


@device_function
def is_between(data: Array, start: int, count: int, low: float, high: float) -> bool:
    """Strictly, and so never for NaN. Zero must lie between the two."""
    outside = 0
    for done in range(0, count, LANES):
        values = load(data, start + done, count - done)
        outside |= simd.mask_bits(~((values > low) & (values < high)))
    return not outside


@device_function
def is_finite(data: Array, start: int, count: int) -> bool:
    return is_between(data, start, count, -math.inf, math.inf)
