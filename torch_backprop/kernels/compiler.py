"""Turning a formula's Python source into a function of vectors."""

import dis
import types
from collections.abc import Callable
from typing import Any

import torch
from numba.core.errors import UnsupportedError

from torch_backprop.kernels import simd, vector_math
from torch_backprop.kernels.formulas import pointwise

_NUMBERS = (bool, int, float)


class Vectorised:
    """A formula in which `torch` means `vector_math`, along with every function and constant that it names."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        self._bindings: list[tuple[dict[str, Any], str, Any]] = []
        self._code: list[str] = []
        self.function = self._translate(formula)
        self.identity = "\n".join(self._code)

    def is_current(self) -> bool:
        """False once something that the formula names has been replaced."""
        for namespace, name, value in self._bindings:  # noqa: SIM110 (every call of a formula comes through here)
            if namespace.get(name) is not value:
                return False
        return True

    def _translate(self, function: Any) -> Any:
        code = function.__code__
        if function.__closure__:
            raise UnsupportedError(f"{function.__name__} is a closure")
        constants = [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]
        self._code.append(f"{code.co_code.hex()} {constants} {code.co_names} {function.__defaults__}")
        read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
        namespace = {"__name__": function.__module__}
        for name in filter(function.__globals__.__contains__, dict.fromkeys(read)):
            value = function.__globals__[name]
            self._bindings.append((function.__globals__, name, value))
            value = value.function if isinstance(value, pointwise) else value
            if isinstance(value, types.FunctionType):
                value = self._translate(value)
            elif isinstance(value, _NUMBERS):
                self._code.append(f"{name} = {value!r}")
            elif not isinstance(value, types.ModuleType):
                raise UnsupportedError(f"{function.__name__} reads {name}, which is neither a number nor a function")
            namespace[name] = vector_math if value is torch else value
        return simd.inlined(types.FunctionType(code, namespace, function.__name__, function.__defaults__))
