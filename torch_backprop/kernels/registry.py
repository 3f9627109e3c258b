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

# How many elements make a kernel worthwhile depends on how slow its formula is.
_FEW, _SOME, _MANY = 1 << 10, 1 << 13, 1 << 15

# formula: (kernel, the fewest elements that it runs on, fingerprint of the formula that it was tested against)
KERNELS = {
    "product": ("products.product", _MANY, "e03d6d46"),
    "convolve": ("convolution.convolve", _MANY, "61b959cf"),
    "convolve_transposed": ("convolution.convolve_transposed", _MANY, "bd49c0d7"),
    "weight_gradient": ("convolution.weight_gradient", _MANY, "d28e08c5"),
    "window_maxima": ("pooling.window_maxima", _FEW, "42643baf"),
    "route_to_maxima": ("pooling.route_to_maxima", _FEW, "6a0af6a9"),
    "attend": ("attention.attend", _SOME, "7feb1ed9"),
    "attend_backward": ("attention.attend_backward", _SOME, "f1e30e36"),
    "run_forward": ("recurrent.run_forward", _SOME, "c7d43ed1"),
    "recall": ("recurrent.recall", _SOME, "793ade08"),
    "run_backward": ("recurrent.run_backward", _SOME, "f4662abb"),
    "resample": ("resampling.resample", _FEW, "d9896ffa"),
    "resample_adjoint": ("resampling.resample_adjoint", _FEW, "13ce9c21"),
}

# Library primitives that come next, on any device and under any tracer.
PRIMITIVES: dict[str, Callable[..., Any]] = {"weight_gradient": primitives.weight_gradient}


@functools.cache
def fingerprint(formula: Callable[..., Any]) -> str:
    """A digest of the formula and the layers' helpers that it calls, apart from comments, docstrings and formatting."""
    definition = ast.parse(inspect.getsource(formula)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    words = []
    for node in (node for statement in body for node in ast.walk(statement)):
        values = [value for _, value in ast.iter_fields(node) if isinstance(value, (str, int, float))]
        words.append(f"{type(node).__name__} {values}")
        if isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute)):
            called = node.func.value if isinstance(node.func, ast.Attribute) else node.func  # `times` in `times.sum`
            helper = inspect.unwrap(formula.__globals__.get(getattr(called, "id", ""), len))
            if inspect.isfunction(helper) and ".layers." in helper.__module__ and helper.__name__ not in KERNELS:
                words.append(fingerprint(helper))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


@functools.cache
def _load(path: str) -> Callable[..., Any]:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _suits_kernels(tensor: Tensor) -> bool:
    return (tensor.dtype is torch.float32 or not tensor.is_floating_point()) and paths.kernel_can_read(tensor)


def accelerated(formula: Callable[P, R]) -> Callable[P, R]:
    """Let a kernel stand in for this formula on large inputs. A kernel declines by returning `NotImplemented`."""
    path, least, tested = KERNELS.get(formula.__name__, ("", 0, ""))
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
            if min(sizes) and paths.kernel_sized(max(sizes), least) and all(map(_suits_kernels, tensors)):
                result = _load(path)(*args, **kwargs)
        if result is NotImplemented and primitive is not None and paths.kernel_policy() != "never":
            result = primitive(*args, **kwargs)
        return formula(*args, **kwargs) if result is NotImplemented else result

    return choose
