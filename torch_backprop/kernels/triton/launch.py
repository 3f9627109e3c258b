"""Launching a Triton kernel so that a new shape compiles nothing.

Triton would compile again for each integer that is 1 or a multiple of 16. That is switched off. What a kernel must know
about a size, to load several elements at once, is a constant with few values, and its first use compiles them all.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from torch_backprop.core.layout import Layout

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MOST = (1 << 31) - (1 << 16)  # elements that 32-bit indices reach, with room for a last tile


class Kernel:
    """Call it as `kernel(grid, *arguments, **constants)`. The first argument is a tensor.

    Only the `streamed` pointers, those of the large tensors, are compiled for their alignment.
    """

    def __init__(self, function: Callable[..., None], streamed: Sequence[str], warps: int = 4) -> None:
        parameters = inspect.signature(function).parameters
        loose = [name for name in parameters if name not in streamed and not name.isupper()]
        self.jit, self.warps = triton.jit(function, do_not_specialize=loose), warps
        self._constants = [name for name in parameters if name.isupper()]
        given = [each for name, each in parameters.items() if not name.isupper()]
        self._pointers = [slot for slot, each in enumerate(given) if each.annotation not in (int, float)]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Triton's own search for the compiled kernel takes longer than the launch, so it is made only once."""
        index = args[0].get_device()
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(grid, *args, **constants)
        values, tensors = [constants[name] for name in self._constants], [args[slot] for slot in self._pointers]
        key = index, *values, *[None if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in tensors]
        if (compiled := self._compiled.get(key)) is None:  # as it always is in the interpreter
            self._compiled[key] = self.jit[grid](*args, num_warps=self.warps, **constants)
        else:
            compiled[(*grid, 1, 1)[:3]](*args, *values)


def kernel(streamed: str, warps: int = 4) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, streamed.split(), warps)


def vector_for(size: int) -> int:
    """How many elements of a row of this size can be loaded at once."""
    return 1 if size % 8 else 8


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@functools.cache
def processors(device: torch.device) -> int:
    """The interpreter stands for an A100."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 108


def conforming(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, in this layout."""
    return tensor if layout.matches(tensor) else tensor.new_empty_strided(*layout).copy_(tensor)
