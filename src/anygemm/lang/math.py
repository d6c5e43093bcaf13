"""Elementary functions of float32 and float64 values, good to a few units in the last place.

They are built from arithmetic alone, so every target has them and agrees on them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from anygemm.lang.types import Type, f32
from anygemm.lang.values import Value, clamp, constant, fma, maximum, minimum, where

# ln 2 is split in two, so that a small integer times the first part is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094172e-06


def power_of_two(exponent: Value, type: Type) -> Value:
    """Gives 2**exponent, which must be a normal number of the type."""
    return ((exponent.to(type.signed) + type.bias) << type.mantissa_bits).view(type)


def exponent_of(x: Value) -> Value:
    """Gives floor(log2(x)) for a positive normal x, and emin - 1 for a subnormal or 0."""
    return (x.view(x.type.signed) >> x.type.mantissa_bits) - x.type.bias


def exp(x: Value) -> Value:
    whole, rest = _reduced_expm1(x)
    # The power of two is applied as two factors, so that it can reach subnormals and infinity.
    half = whole >> 1
    return (rest + 1.0) * power_of_two(half, x.type) * power_of_two(whole - half, x.type)


def expm1(x: Value) -> Value:
    return where(abs(x) < 0.34, _reduced_expm1(x)[1], exp(x) - 1.0)


def log(x: Value) -> Value:
    type = x.type
    subnormal = x < 2.0 ** (1 - type.bias)
    normal = where(subnormal, x * 2.0**64, x)
    # This offset brings the significand into [1/sqrt 2, sqrt 2).
    lowest = constant(math.sqrt(0.5), type).view(type.signed)
    bits = abs(normal).view(type.signed)
    whole = (bits - lowest) >> type.mantissa_bits
    significand = (bits - (whole << type.mantissa_bits)).view(type)
    ratio = (significand - 1.0) / (significand + 1.0)
    terms = 5 if type.element == f32 else 11
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])
    twos = (whole - where(subnormal, constant(64, type.signed), 0)).to(type)
    result = fma(twos, _LN2_HIGH, fma(twos, _LN2_LOW, series))
    special = where(x == 0.0, -math.inf, where(x > 0.0, x, math.nan))
    return where((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))
    return where((rounded == 1.0) | (x == math.inf), x, corrected)


def tanh(x: Value) -> Value:
    grown = expm1(clamp(x, -20.0, 20.0) * 2.0)
    return grown / (grown + 2.0)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def erfc(x: Value) -> Value:
    z = minimum(_ERFC_LIMIT + 2, abs(x))
    t = 2.0 / (z + 2.0)
    degree = 11 if x.type.element == f32 else 24
    tail = t * _polynomial(fma(t, 2.0, -1.0), _erfc_coefficients(degree)) * exp(-(z * z))
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    terms = 7 if x.type.element == f32 else 13
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)
    ]
    return where(abs(x) < 0.5, x * _polynomial(x * x, series), 1.0 - erfc(x))


def _reduced_expm1(x: Value) -> tuple[Value, Value]:
    """Gives n and r such that exp(x) = 2**n * (1 + r)."""
    type = x.type
    limit = (type.bias + type.mantissa_bits + 3) * math.log(2)
    bounded = clamp(x, -limit, limit)
    # Adding this rounds to an integer, and leaves that in the low bits.
    shifter = constant(1.5 * 2.0**type.mantissa_bits, type)
    shifted = fma(minimum(maximum(x, -limit), limit), 1 / math.log(2), shifter)
    whole = shifted - shifter
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, bounded))
    terms = 7 if type.element == f32 else 13
    series = rest * _polynomial(rest, [1 / math.factorial(n + 1) for n in range(terms)])
    return shifted.view(type.signed) - shifter.view(type.signed), series


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


_ERFC_LIMIT = 26.0


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Fits erfc(z) * exp(z * z) / t, which is smooth in t = 2 / (2 + z), as a series in 2t - 1."""
    nodes = np.cos(np.pi * (np.arange(512) + 0.5) / 512)
    # Rounding z to float32 makes its square exact in float64.
    z = np.unique(np.float32(4 / (nodes + 1) - 2)).astype(np.float64)
    z = z[z < _ERFC_LIMIT]
    t = 2 / (2 + z)
    smooth = [math.erfc(value) * math.exp(value * value) for value in z] / t
    fit = np.polynomial.chebyshev.chebfit(2 * t - 1, smooth, degree)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit)]
