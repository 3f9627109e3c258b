"""What `torch.<name>` means inside a compiled formula: the same function, on one vector."""

import math

from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.simd import Vector, inlined, llvm_function, reinterpreted, splat, where

__all__ = ["abs", "erf", "exp", "expm1", "log", "log1p", "sigmoid", "sqrt", "tanh", "where"]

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
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """n and exp(r) - 1, where x = n ln 2 + r and |r| <= ln(2) / 2, by Taylor's series."""
    n = _round(x * (1 / math.log(2)))
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, r + r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040))))))


@inlined
def exp(x: Vector) -> Vector:
    """2^(n - 1) times a polynomial fitted to 2 exp(r). Results below 2e-38 become 0, since subnormals are very slow."""
    x = simd.clamped(x, -87.5, 89.0)
    biased = x * (1 / math.log(2)) + (_INTEGER_IN_LOW_BITS + 126)
    n = biased - (_INTEGER_IN_LOW_BITS + 126)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    s = r * r
    rest = (0.99999987 + r * 0.33333041) + s * ((0.083336776 + r * 0.016737431) + s * 0.0027629204)
    return (2 + (2 * r + s * rest)) * reinterpreted(reinterpreted(biased) << 23)


@inlined
def expm1(x: Vector) -> Vector:
    n, series = _exp_parts(simd.clamped(x, -20.0, 89.0))
    top = n > 127.0
    power = _power_of_two(n - top)
    return (power * series + (power - 1)) * where(top, 2.0, 1.0)


@inlined
def tanh(x: Vector) -> Vector:
    """(1 - e) / (1 + e) for e = exp(-2 |x|). Near 1 that is taken as 1 - 2 e / (1 + e), which keeps the last bit."""
    n, series = _exp_parts(simd.clamped(-2 * abs(x), -20.0, 0.0))
    power, near_one = _power_of_two(n), n < -1.0
    shrunk = power * series + (power - 1)
    size = where(near_one, 2 * power * (1 + series), -shrunk) / (shrunk + 2)
    size = where(near_one, 1 - size, size)
    return where(x < 0.0, -size, size)


@inlined
def erf(x: Vector) -> Vector:
    """Abramowitz and Stegun's 7.1.26, as in PyTorch's own vector code: within 4e-7 of the truth."""
    t = 1 / (1 + 0.3275911 * abs(x))
    tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    size = 1 - tail * exp(-x * x)
    return where(x < 0.0, -size, size)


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
