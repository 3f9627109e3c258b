"""Turning a pointwise formula into Triton's source, by running it on values that write down what is done to them."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state

FLOAT, INTEGER, MASK = "tl.float32", "tl.uint32", "tl.int1"


class Value:
    """A variable of the kernel. `lines` is the code so far, which all its variables share."""

    def __init__(self, lines: list[str], expression: str, kind: str) -> None:
        self.lines, self.name, self.kind = lines, f"v{len(lines)}", kind
        lines.append(f"{self.name} = {expression}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _FUNCTIONS or kwargs:
            raise NotImplementedError(f"{getattr(function, '__name__', function)} has no meaning in a kernel")
        return _FUNCTIONS[function](*args)

    def __bool__(self) -> bool:
        raise NotImplementedError("a kernel cannot branch on a value: use torch.where")

    def __neg__(self) -> Value:
        return _binary("*", -1.0, self)

    def __invert__(self) -> Value:
        return _binary("==", self, 0) if self.kind == MASK else _binary("^", self, 0xFFFFFFFF)

    def __pow__(self, exponent: Any) -> Any:
        if exponent not in (1, 2, 3, 4) if isinstance(exponent, (int, float)) else True:
            raise NotImplementedError("only small whole powers have a meaning in a kernel")
        return math.prod([self] * (int(exponent) - 1), start=self)  # type: ignore[call-overload]


def trace(function: Any, args: list[Value]) -> Any:
    """Another formula that it calls is traced too."""
    return with_attribute(state, "chain", lambda target, given: target.function(*given[2:]), function, *args)


def _kind(value: Any) -> str:
    if isinstance(value, Value):
        return value.kind
    return {bool: MASK, int: INTEGER, float: FLOAT}[type(value)]


def _text(value: Any, kind: str) -> str:
    """The value as this kind."""
    if isinstance(value, Value):
        return value.name if value.kind == kind else f"tl.cast({value.name}, {kind})"
    if kind == FLOAT:
        return f"({float(value)!r})" if math.isfinite(value) else f"float('{value}')"
    return f"tl.full((), {int(value)}, {kind})"


def _common(*values: Any) -> str:
    kinds = set(map(_kind, values))
    return FLOAT if FLOAT in kinds else INTEGER if INTEGER in kinds else MASK


def _lines(*values: Any) -> list[str]:
    return next(value.lines for value in values if isinstance(value, Value))


def _binary(symbol: str, a: Any, b: Any) -> Value:
    kind, is_arithmetic = _common(a, b), symbol in ("+", "-", "*")
    hashing = INTEGER in [each.kind for each in (a, b) if isinstance(each, Value)]
    kind = FLOAT if symbol == "/" or (is_arithmetic and not hashing) else kind
    result = MASK if symbol in _COMPARISONS.values() else kind
    return Value(_lines(a, b), f"{_text(a, kind)} {symbol} {_text(b, kind)}", result)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and": "&", "or": "|", "xor": "^", "rshift": ">>"}
for _name, _symbol in (_OPERATORS | _COMPARISONS).items():
    setattr(Value, f"__{_name}__", lambda a, b, symbol=_symbol: _binary(symbol, a, b))
for _name, _symbol in _OPERATORS.items():
    setattr(Value, f"__r{_name}__", lambda b, a, symbol=_symbol: _binary(symbol, a, b))


def where(condition: Any, chosen: Any, other: Any) -> Any:
    kind = _common(chosen, other) if isinstance(chosen, Value) or isinstance(other, Value) else FLOAT
    expression = f"tl.where({_text(condition, MASK)}, {_text(chosen, kind)}, {_text(other, kind)})"
    return Value(_lines(condition, chosen, other), expression, kind)


def _built_in(name: str) -> Any:
    return lambda x: Value(x.lines, f"tl.{name}(tl.cast({x.name}, {FLOAT}))", FLOAT)


absolute, exp, log = map(_built_in, ("abs", "exp", "log"))


# Triton's interpreter cannot run the GPU's own versions of these, so they would go untested.


def expm1(x: Any) -> Any:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return where(absolute(x) < 0.35, series, exp(x) - 1)


def tanh(x: Any) -> Any:
    grown = expm1(2 * absolute(x))
    size = where(grown < 2, grown / (grown + 2), 1 - 2 / (grown + 2))
    return where(x < 0, -size, size)


def log1p(x: Any) -> Any:
    """Kahan's way: the error made in rounding 1 + x cancels in the quotient."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


_FUNCTIONS: dict[Any, Any] = {
    **{torch.abs: absolute, torch.exp: exp, torch.log: log, torch.erf: _built_in("erf"), torch.sqrt: _built_in("sqrt")},
    **{torch.expm1: expm1, torch.tanh: tanh, torch.log1p: log1p, torch.where: where},
    torch.sigmoid: lambda x: 1 / (1 + exp(-x)),
}
