"""A queue of the memory that a kernel will need next, which its matrix products fetch a line at a time as they run.

A burst of prefetches stalls for as long as the loads themselves would. Spread over arithmetic, they are free.
"""

from typing import Any

import torch

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.simd import Array, device_function, inlined

PIECE = 2048  # bytes; a block of a product takes one
_MOST = 256  # pieces; more would push out of the cache what the products are using
_NEXT, _END, _FIRST = range(3)  # then the address and the bytes of each piece


def prefetch_queue() -> Scratch:
    return Scratch(_FIRST + 2 * _MOST, torch.int64)


@inlined
def clear_queue(queue: Array) -> None:
    queue[_NEXT] = queue[_END] = _FIRST


@device_function
def enqueue(queue: Array, data: Any, start: int, length: int, step: int, runs: int) -> None:
    """Add `runs` runs of `length` elements, which lie `step` apart."""
    length, runs = (length * runs, 1) if length >= step else (length, runs)
    size, end = length * data.itemsize, queue[_END]
    for run in range(runs):
        address = simd.address_of(data, start + run * step)
        for done in range(0, size, PIECE):
            if end == len(queue):
                break
            queue[end], queue[end + 1], end = address + done, min(size - done, PIECE), end + 2
    queue[_END] = end


@inlined
def dequeue(queue: Array) -> tuple[int, int]:
    at = queue[_NEXT]
    if at == queue[_END]:
        return simd.address_of(queue, 0), 0
    queue[_NEXT] = at + 2
    return queue[at], queue[at + 1]
