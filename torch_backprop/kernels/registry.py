"""Which hand-written kernel stands in for which formula."""

import ast
import functools
import hashlib
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.kernels import primitives

P = ParamSpec("P")
R = TypeVar("R")

# formula: (kernel, fingerprint of the formula that the kernel was tested against)
KERNELS = {
    "product": ("products.product", "e03d6d46"),
    "convolve": ("convolution.convolve", "61b959cf"),
    "convolve_transposed": ("convolution.convolve_transposed", "bd49c0d7"),
    "weight_gradient": ("convolution.weight_gradient", "d28e08c5"),
    "window_maxima": ("pooling.window_maxima", "6511d05b"),
    "route_to_maxima": ("pooling.route_to_maxima", "2f899b87"),
    "attend": ("attention.attend", "6c8caf9a"),
    "attend_backward": ("attention.attend_backward", "efc49ac3"),
    "run_forward": ("recurrent.run_forward", "701a1550"),
    "recall": ("recurrent.recall", "023cb2d4"),
    "run_backward": ("recurrent.run_backward", "a5c1ecca"),
    "resample": ("resampling.resample", "d9896ffa"),
    "resample_adjoint": ("resampling.resample_adjoint", "13ce9c21"),
}

# Library primitives that come next, on any device and under any tracer.
PRIMITIVES: dict[str, Callable[..., Any]] = {"weight_gradient": primitives.weight_gradient}


def fingerprint(formula: Callable[..., Any]) -> str:
    """A digest of the formula's code that ignores comments, docstring, formatting and Python version."""
    definition = ast.parse(inspect.getsource(formula)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    words = [
        f"{type(node).__name__} {[value for _, value in ast.iter_fields(node) if isinstance(value, (str, int, float))]}"
        for statement in body
        for node in ast.walk(statement)
    ]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


@functools.cache
def _load(path: str) -> Callable[..., Any]:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _suits_kernels(tensor: Tensor) -> bool:
    return (tensor.dtype is torch.float32 or not tensor.is_floating_point()) and paths.kernel_can_read(tensor)


def accelerated(formula: Callable[P, R]) -> Callable[P, R]:
    """Let a kernel stand in for this formula on large inputs. A kernel declines by returning `NotImplemented`."""
    path, tested = KERNELS.get(formula.__name__, ("", ""))
    if fingerprint(formula) != tested:  # an edit must take effect on large inputs too
        warnings.warn(f"{formula.__name__} was edited, so it runs as written, without its kernel", stacklevel=2)
        return formula
    primitive = PRIMITIVES.get(formula.__name__)

    @functools.wraps(formula)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        result = NotImplemented
        if paths.eager():
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            sizes = [tensor.numel() for tensor in tensors]
            if min(sizes) and paths.kernel_sized(max(sizes)) and all(map(_suits_kernels, tensors)):
                result = _load(path)(*args, **kwargs)
        if result is NotImplemented and primitive is not None and paths.kernel_policy() != "never":
            result = primitive(*args, **kwargs)
        return formula(*args, **kwargs) if result is NotImplemented else result

    return choose
