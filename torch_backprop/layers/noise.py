"""Random numbers as a hash of a key and a position, so that a rerun or a backward pass draws the same ones."""

import torch
from torch import Tensor

LOW_32_BITS = 0xFFFFFFFF
STEP = 0x61C88647


def new_key(device: torch.device) -> tuple[Tensor, ...]:
    """Drawn from PyTorch's generator, so the noise follows `torch.manual_seed` and survives checkpointing."""
    return torch.randint(1 << 32, (2,), device=device).unbind()


def skip(key1: Tensor, positions: int) -> Tensor:
    """The key that gives, from position 0, what this one gives from `positions` on."""
    return (key1 + positions * STEP % (1 << 32)) & LOW_32_BITS


def random_bits(position: Tensor, key1: Tensor, key2: Tensor) -> Tensor:
    """A uniform 32-bit number, mixed by shifts and multiplications."""
    noise = (position * STEP + key1) & LOW_32_BITS
    noise = ((noise ^ (noise >> 16)) * 0x21F0AAAD + key2) & LOW_32_BITS
    return ((noise ^ (noise >> 15)) * 0x735A2D97) & LOW_32_BITS
