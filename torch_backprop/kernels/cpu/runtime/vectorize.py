"""Turning a formula's Python source into a function of vectors."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from numba.core.errors import UnsupportedError

from torch_backprop.core import pointwise
from torch_backprop.kernels import edits
from torch_backprop.kernels.cpu.runtime import simd, vector_math

_NUMBERS = (bool, int, float)


class Vectorized:
    """A formula in which `torch` means `vector_math`, along with every function and constant that it names."""

    def __init__(self, formula: Callable[..., Any], name: str = "") -> None:
        self._code: list[str] = []
        self.name = name or formula.__name__
        self.formula, self.function = formula, self._translate(formula)
        self.identity = "\n".join(self._code)

    def _translate(self, function: Any) -> Any:
        code = function.__code__
        if function.__closure__:
            raise UnsupportedError(f"{function.__name__} is a closure")
        constants = [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]
        self._code.append(f"{code.co_code.hex()} {constants} {code.co_names} {function.__defaults__}")
        namespace = {"__name__": function.__module__}
        for name in filter(function.__globals__.__contains__, edits.names_in(code)[1]):
            value = function.__globals__[name]
            value = value.function if isinstance(value, pointwise) else value
            if isinstance(value, types.FunctionType):
                value = self._translate(value)
            elif isinstance(value, _NUMBERS):
                self._code.append(f"{name} = {value!r}")
            elif not isinstance(value, types.ModuleType):
                raise UnsupportedError(f"{function.__name__} reads {name}, which is neither a number nor a function")
            namespace[name] = vector_math if value is torch else value
        return simd.inlined(types.FunctionType(code, namespace, function.__name__, function.__defaults__))


def vectorize(function: Callable[..., Any]) -> Vectorized:
    """The same object until something that the function reaches is replaced."""
    return _vectorize(function, edits.reach(function))


@functools.cache
def _vectorize(function: Callable[..., Any], reach: edits.Reach) -> Vectorized:
    return Vectorized(function)
