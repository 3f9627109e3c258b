"""Which path a call may take. Kernels, bit packing and replay need real memory and nobody tracing the ops."""

import os

import torch
from torch import Tensor

from torch_backprop.core import private

_POLICY = "TORCH_BACKPROP_KERNELS"

# Below these element counts the bookkeeping costs more than it gains.
KERNEL_ELEMENTS = 1 << 13
SAVING_ELEMENTS = 1 << 13


def kernel_policy() -> str:
    policy = os.environ.get(_POLICY) if torch.compiler.is_compiling() else private.environment_variable(_POLICY)
    if not policy:
        return "auto"
    if policy.lower() not in ("auto", "always", "never"):
        raise ValueError(f"TORCH_BACKPROP_KERNELS must be auto, always or never, not {policy!r}")
    return policy.lower()


def forced() -> bool:
    """Should tuned paths run even where they are slower? Tests use this to reach them with small inputs."""
    return kernel_policy() == "always"


def eager() -> bool:
    """Do ops run directly, unseen by any compiler, tracer, transform or dispatch mode?"""
    return not (torch.compiler.is_compiling() or private.transforms_active() or private.tracer_active())


def plain(tensor: Tensor) -> bool:
    """Is this an ordinary tensor whose values lie in its storage?"""
    kind = type(tensor)
    return (
        (kind is Tensor or not private.overrides_operators(kind))
        and tensor.layout is torch.strided
        and private.has_own_memory(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg())
    )


def readable(tensor: Tensor) -> bool:
    """May Python look at the values, without stalling a GPU or misleading a tracer?"""
    return eager() and tensor.is_cpu and plain(tensor)


def worth_saving(tensor: Tensor) -> bool:
    """Is this tensor worth packing or replaying?"""
    return (tensor.numel() >= SAVING_ELEMENTS or (forced() and tensor.numel() > 0)) and plain(tensor)


def kernel_sized(elements: int, least: int = KERNEL_ELEMENTS) -> bool:
    policy = kernel_policy()
    return policy != "never" and elements >= (1 if policy == "always" else least)


def kernel_can_read(tensor: Tensor) -> bool:
    """Kernels record no history, so a backward pass that is itself differentiated runs the formulas."""
    return tensor.is_cpu and not (tensor.requires_grad and torch.is_grad_enabled()) and plain(tensor)


def differentiating() -> bool:
    """Is this backward pass itself being differentiated? Saved intermediates have no history: recompute them if so."""
    return torch.is_grad_enabled() or private.transforms_active()


def without_history(x: Tensor) -> Tensor:
    """`x`, for computing an argument whose dependence on `x` the op's own backward accounts for.

    Exporters drop a custom backward and differentiate `forward` instead, so they get to see the dependence.
    """
    return x if torch.compiler.is_compiling() or private.tracer_active() else x.detach()
