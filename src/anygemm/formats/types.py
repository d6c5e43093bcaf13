"""Element and scale types: what each code means, and how a number rounds to one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.caching import cached_property

Codes = NDArray[np.uint8]


@dataclass(frozen=True, repr=False)
class NumberType:
    """A floating-point type of at most 8 bits: sign, exponent and mantissa, from the top."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    max_code: int
    """The code of the largest finite value."""
    nan_code: int | None = None
    """The code that `encode` gives to NaN."""
    signed: bool = True
    has_infinity: bool = False
    has_zero: bool = True

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return self.signed + self.magnitude_bits

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.magnitude_bits) - 1

    @property
    def sign_mask(self) -> int:
        return self.signed << self.magnitude_bits

    @property
    def has_negative_zero(self) -> bool:
        """Whether -0 has a code. The FNUZ types use that code for NaN."""
        return self.signed and self.nan_code != self.sign_mask

    @property
    def max(self) -> float:
        return float(self.values[self.max_code])

    @property
    def min_positive(self) -> float:
        return float(self.values[int(self.has_zero)])

    @property
    def min_normal(self) -> float:
        return 2.0**self.emin

    @property
    def emax(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def emin(self) -> int:
        return self.has_zero - self.bias

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """The value of every byte. Bits above the type's own are ignored."""
        codes = np.arange(256)
        magnitude = codes & self.magnitude_mask
        field = magnitude >> self.mantissa_bits
        fraction = magnitude % 2**self.mantissa_bits / 2**self.mantissa_bits
        leading_one = (field > 0) | (not self.has_zero)
        values = np.ldexp(leading_one + fraction, np.maximum(field - self.bias, self.emin))
        values[magnitude > self.max_code] = np.nan
        if self.has_infinity:
            values[magnitude == self.max_code + 1] = np.inf
        if self.nan_code is not None:
            values[self.nan_code] = np.nan
        return np.asarray(np.where(codes & self.sign_mask, -values, values))

    def is_nan(self, codes: ArrayLike) -> NDArray[np.bool_]:
        return np.isnan(self.decode(codes))

    def exponent(self, codes: ArrayLike) -> Codes:
        """The biased exponent field of each code."""
        return np.asarray((self.check(codes) & self.magnitude_mask) >> self.mantissa_bits, np.uint8)

    def check(self, codes: ArrayLike) -> Codes:
        """Gives `codes` as bytes, and refuses any that this type does not have."""
        return as_codes(codes, self.bits if self.signed else 8)

    def decode(self, codes: ArrayLike) -> NDArray[np.float32]:
        return self.values.astype(np.float32)[self.check(codes)]

    def encode(self, x: ArrayLike) -> Codes:
        wide = _as_float64(x)
        invalid = np.isnan(wide) if self.signed else ~np.isfinite(wide) | (wide < 0)
        if self.nan_code is None and invalid.any():
            raise ValueError(f"x holds NaN, which {self.name} has no code for; replace it first")
        codes = self._round(np.where(invalid, 0.0, wide))
        return np.where(invalid, self.nan_code or 0, codes).astype(np.uint8)

    def _round(self, x: NDArray[np.float64]) -> NDArray[Any]:
        # Magnitudes rise with their codes, so the nearest is found among the midpoints.
        ladder = self.values[: self.max_code + 1]
        midpoints = (ladder[:-1] + ladder[1:]) / 2
        below = np.searchsorted(midpoints, np.abs(x), side="left")
        above = np.searchsorted(midpoints, np.abs(x), side="right")
        magnitude = np.where(below % 2 == 0, below, above)
        negative = np.signbit(x) & (self.has_negative_zero | (magnitude > 0))
        return np.asarray(magnitude | negative * self.sign_mask)


class FixedPointType(NumberType):
    """OCP's INT8: a two's complement byte with six fraction bits."""

    @property
    def bits(self) -> int:
        return 8

    @cached_property
    def values(self) -> NDArray[np.float64]:
        return np.ldexp(np.arange(256).astype(np.int8).astype(np.float64), -self.mantissa_bits)

    def _round(self, x: NDArray[np.float64]) -> NDArray[Any]:
        steps = np.rint(np.clip(x, self.values.min(), self.max) / self.min_positive)
        return np.asarray(steps.astype(np.int64) % 256)


class IntegerType(NumberType):
    """An unsigned integer, whose code is its value. A format may subtract a zero point from it."""

    @cached_property
    def values(self) -> NDArray[np.float64]:
        return (np.arange(256) & self.magnitude_mask).astype(np.float64)

    def check(self, codes: ArrayLike) -> Codes:
        return as_codes(codes, self.bits)

    def encode(self, x: ArrayLike) -> Codes:
        return super().encode(np.clip(_as_float64(x), 0, self.max))


@dataclass(frozen=True, repr=False)
class FloatScale:
    """A block scale that is a plain float, and so may be negative."""

    name: str = "float32"
    bits: int = 32
    mantissa_bits: int = 23

    def __repr__(self) -> str:
        return self.name

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    @property
    def max_code(self) -> int:
        """The bits of the largest finite value."""
        return (2 * self.bias + 1 << self.mantissa_bits) - 1

    def round(self, x: NDArray[np.float64], how: np.ufunc) -> NDArray[np.int64]:
        """Gives the bits of numbers from 0 up, rounded by `np.rint` or `np.ceil`. It saturates."""
        exponent = np.frexp(np.maximum(x, 2.0 ** (1 - self.bias)))[1].astype(np.int64) - 1
        steps = how(np.ldexp(x, self.mantissa_bits - exponent)).astype(np.int64)
        below = exponent + self.bias - 1 << self.mantissa_bits
        return np.asarray(np.minimum(below + steps, self.max_code))


e2m1 = NumberType("e2m1", 2, 1, bias=1, max_code=0x07)
e2m3 = NumberType("e2m3", 2, 3, bias=1, max_code=0x1F)
e3m2 = NumberType("e3m2", 3, 2, bias=3, max_code=0x1F)
e4m3 = NumberType("e4m3", 4, 3, bias=7, max_code=0x7E, nan_code=0x7F)
e5m2 = NumberType("e5m2", 5, 2, bias=15, max_code=0x7B, nan_code=0x7F, has_infinity=True)
e4m3fnuz = NumberType("e4m3fnuz", 4, 3, bias=8, max_code=0x7F, nan_code=0x80)
e5m2fnuz = NumberType("e5m2fnuz", 5, 2, bias=16, max_code=0x7F, nan_code=0x80)
int8 = FixedPointType("int8", 0, 6, bias=1, max_code=0x7F)

e8m0 = NumberType("e8m0", 8, 0, 127, max_code=0xFE, nan_code=0xFF, signed=False, has_zero=False)
ue4m3 = NumberType("ue4m3", 4, 3, bias=7, max_code=0x7E, nan_code=0x7F, signed=False)
ue5m3 = NumberType("ue5m3", 5, 3, bias=15, max_code=0xFE, nan_code=0xFF, signed=False)
float32, float16, bfloat16 = (
    FloatScale(),
    FloatScale("float16", 16, 10),
    FloatScale("bfloat16", 16, 7),
)

ScaleType = NumberType | FloatScale

_INTEGERS = [IntegerType(f"uint{n}", 0, n, 0, 2**n - 1, signed=False) for n in range(2, 9)]
ELEMENTS = {t.name: t for t in (e2m1, e2m3, e3m2, e4m3, e5m2, e4m3fnuz, e5m2fnuz, int8, *_INTEGERS)}
FLOAT_SCALES = {t.name: t for t in (float32, float16, bfloat16)}
BYTE_SCALES = {t.name: t for t in (e8m0, ue4m3, ue5m3)}


def number_type(type: str | NumberType) -> NumberType:
    if isinstance(type, NumberType):
        return type
    known = ELEMENTS | BYTE_SCALES
    if not isinstance(type, str) or type not in known:
        raise ValueError(f"unknown number type {type!r}; choose from {', '.join(known)}")
    return known[type]


def encode(x: ArrayLike, type: str | NumberType) -> Codes:
    """Rounds each value once to the nearest code, a byte each. Ties go to even; it saturates."""
    return number_type(type).encode(x)


def decode(codes: ArrayLike, type: str | NumberType) -> NDArray[np.float32]:
    """Gives the exact value of each code."""
    return number_type(type).decode(codes)


def as_codes(codes: ArrayLike, bits: int) -> Codes:
    array = np.asarray(codes)
    if array.dtype == np.int8 and bits == 8:
        return array.view(np.uint8)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"codes must be integers, not {array.dtype}; use encode() on values")
    if array.size and (array.min() < 0 or array.max() >= 1 << bits):
        raise ValueError(f"codes of {bits} bits must lie in 0..{(1 << bits) - 1}")
    return array.astype(np.uint8, copy=False)


def _as_float64(x: ArrayLike) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
        return np.asarray(x).astype(np.float64, casting="same_kind")
