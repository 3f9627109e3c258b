"""What `torch.<name>` means inside a compiled formula: the same function, on one vector."""

import math

from torch_backprop.kernels.simd import Vector, inlined, llvm_function, reinterpreted, splat, where

__all__ = ["abs", "exp", "log", "log1p", "sigmoid", "sqrt", "where"]

abs = llvm_function("fabs")
sqrt = llvm_function("sqrt")
_round = llvm_function("rint")

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_INTEGER_IN_LOW_BITS = 1.5 * 2**23


@inlined
def _power_of_two(n: Vector) -> Vector:
    return reinterpreted((reinterpreted(n + _INTEGER_IN_LOW_BITS) + 127) << 23)


@inlined
def exp(x: Vector) -> Vector:
    """2^n exp(r), with |r| <= ln(2) / 2 and Taylor's series for exp(r). Results below 1e-38 become 0."""
    clamped = where(x > 89.0, 89.0, where(x < -87.3, 0.0, x))  # making a subnormal number is very slow
    n = _round(clamped * (1 / math.log(2)))
    r = clamped - n * _LN2_HIGH - n * _LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    top = n > 127.0
    return where(x < -87.3, 0.0, where(top, series + series, series) * _power_of_two(n - top))


@inlined
def log(x: Vector) -> Vector:
    """n ln 2 + log(m), with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    x = splat(x)
    subnormal = x < 2.0**-126
    bits = reinterpreted(where(subnormal, x * 2.0**23, x)) + (0x3F800000 - 0x3F3504F3)
    n = splat(bits >> 23) - where(subnormal, 150.0, 127.0)
    m = reinterpreted((bits & 0x7FFFFF) + 0x3F3504F3)
    s = (m - 1) / (m + 1)
    t = s * s
    y = n * _LN2_HIGH + (n * _LN2_LOW + s * (2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9))))))
    return where((x > 0.0) & (x < math.inf), y, where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x)))


@inlined
def log1p(x: Vector) -> Vector:
    """Kahan's way: the error made in rounding 1 + x cancels in the quotient."""
    rounded = 1 + x
    return where((rounded == 1.0) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))
