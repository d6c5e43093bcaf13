"""Decodes and encodes numbers, by rules derived from a type's bit fields."""

from __future__ import annotations

import math

from anygemm.formats import FixedPointType, IntegerType, NumberType, ScaleType, dtypes, e8m0
from anygemm.formats.dtypes import DType
from anygemm.lang.trace import current
from anygemm.lang.types import Type, bf16, f16, f32, f64, i8, i32, i64, u8, u16, u32
from anygemm.lang.values import Value, clamp, constant, fma, maximum, minimum, where

_IEEE_HALF = NumberType("float16", 5, 10, 15, max_code=0x7BFF, nan_code=0x7E00, has_infinity=True)

PART_TYPES: dict[DType, Type] = {
    dtypes.float64: f64,
    dtypes.float32: f32,
    dtypes.float16: f16,
    dtypes.bfloat16: bf16,
    dtypes.complex64: f32,
    dtypes.complex128: f64,
    dtypes.int8: i8,
    dtypes.int32: i32,
    dtypes.int64: i64,
    dtypes.uint8: u8,
    **dict.fromkeys(dtypes.FP8, u8),
}
"""The kernel type of a dense element, or of each half of a complex one."""


def decode_finite(codes: Value, number: NumberType) -> Value:
    """Decodes u32 codes to float32, ignoring NaN, infinity and the bits above the code."""
    if isinstance(number, FixedPointType):
        return codes.to(i8).to(f32) * number.min_positive
    if isinstance(number, IntegerType):
        return (codes & number.magnitude_mask).view(i32).to(f32)
    fields = (codes & number.magnitude_mask) << (23 - number.mantissa_bits)
    if number == e8m0:
        return fields.view(f32)  # wrong for 2**-127, which only ever scales zeros here
    if current().target.is_gpu:
        # Read as a float32, the fields are the value over a power of two, subnormals too.
        return _with_sign(fields.view(f32), codes, number) * 2.0 ** (127 - number.bias)
    # CPUs may be slow on subnormals. So give every code a leading one, and take it off again
    # from those that have none: they are the ones for which that makes the value smaller.
    normal = (fields + ((127 - number.bias) << 23)).view(f32)
    return _with_sign(minimum(normal, fma(normal, 2.0, -number.min_normal)), codes, number)


def decode(codes: Value, number: NumberType) -> Value:
    """Decodes u32 codes to float32, NaN and infinity included."""
    values = decode_finite(codes, number)
    if number == e8m0:
        values = maximum(values, number.min_positive)
    if number.nan_code is None:
        return values
    special = constant(math.nan, values.type)
    if number.has_infinity:
        infinity = _with_sign(constant(math.inf, values.type), codes, number)
        special = where(codes & number.magnitude_mask == number.max_code + 1, infinity, special)
    return where(is_not_finite(codes, number), special, values)


def is_not_finite(codes: Value, number: NumberType) -> Value:
    """Tells which codes are NaN or infinity. The type must have a NaN."""
    if number.nan_code == number.sign_mask:
        return codes & 0xFF == number.sign_mask
    return codes & number.magnitude_mask > number.max_code


def decode_scale(codes: Value, scale: ScaleType) -> Value:
    """Decodes scales to float32. One that is not finite becomes NaN."""
    if isinstance(scale, NumberType):
        return decode(codes, scale)
    values = decode_scale_in_range(codes, scale)
    return where(abs(values) < math.inf, values, math.nan)


def decode_scale_in_range(codes: Value, scale: ScaleType) -> Value:
    if isinstance(scale, NumberType):
        return decode_finite(codes, scale)
    if scale.bits == 32:
        return codes.view(f32)
    return _from_half(codes.to(u16).view(PART_TYPES[dtypes.as_dtype(scale.name, "scale")]))


def encode_finite(x: Value, number: NumberType) -> Value:
    """Rounds floats to u32 codes: nearest-even, saturating. The caller deals with NaN."""
    if isinstance(number, FixedPointType):
        shifter = constant(1.5 * 2.0 ** (x.type.mantissa_bits - number.mantissa_bits), x.type)
        return (clamp(x, -number.max, number.max) + shifter).view(x.type.unsigned).to(u32) & 0xFF
    return _signed(_round_magnitude(x, number.max, number), x, number)


def widen(raw: Value, dtype: DType, type: Type) -> Value:
    """Gives the values, in another type, of dense elements' bits."""
    if dtype in dtypes.FP8:
        return convert(decode(raw.to(u32), dtypes.FP8[dtype]), type)
    return convert(raw.view(PART_TYPES[dtype]), type)


def narrow(x: Value, dtype: DType) -> Value:
    """Rounds values once, to dense elements' bits. FP8 saturates."""
    if dtype in dtypes.FP8:
        number = dtypes.FP8[dtype]
        return where(x != x, number.nan_code or 0, encode_finite(x, number)).to(u8)
    return convert(x, PART_TYPES[dtype]).view(PART_TYPES[dtype].unsigned)


def convert(x: Value, type: Type) -> Value:
    """Converts as `x.to(type)` does, even where the chip has no 16-bit float instructions."""
    if x.type.element == type:
        return x
    if x.type.element in (f16, bf16):
        return convert(_from_half(x), type)
    if type in (f16, bf16):
        return _to_half(_to_odd_f32(x) if x.type.element == f64 else x.to(f32), type)
    return x.to(type)


def convert_exact(x: Value, type: Type) -> Value:
    """Converts float32 values that the type holds exactly, so that nothing is rounded."""
    if type == bf16 and "bf16" not in current().target.features:
        return (x.view(u32) >> 16).to(u16).view(bf16)
    return convert(x, type)


def _from_half(x: Value) -> Value:
    bits = x.view(u16).to(u32)
    if x.type.element == bf16:
        return (bits << 16).view(f32)
    return x.to(f32) if "f16" in current().target.features else decode(bits, _IEEE_HALF)


def _to_half(x: Value, type: Type) -> Value:
    if repr(type) in current().target.features:
        return x.to(type)
    if type == bf16:
        bits = x.view(u32)
        codes = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:
        codes = _signed(_round_magnitude(x, 65536.0, _IEEE_HALF), x, _IEEE_HALF)
    return where(x != x, 0x7FFF, codes).to(u16).view(type)


def _to_odd_f32(x: Value) -> Value:
    """Truncates, and sets the last bit if anything was lost: a second rounding is then right."""
    nearest = x.to(f32)
    back = nearest.to(f64)
    truncated = nearest.view(u32) - (abs(back) > abs(x)).to(u32)
    return (truncated | (back != x).to(u32)).view(f32)


def _round_magnitude(x: Value, limit: float, number: NumberType) -> Value:
    """Gives the code for |x|, or for `limit` if that is less or x is NaN."""
    type, dropped = x.type, x.type.mantissa_bits - number.mantissa_bits
    size = minimum(abs(x).view(type.signed), constant(limit, type).view(type.signed))
    least = (number.emin + type.bias) << type.mantissa_bits
    exponent = maximum(size >> type.mantissa_bits << type.mantissa_bits, least)
    # Adding a power of two whose last place is the code's rounds the sum, and counts the steps.
    steps = size.view(type) + (exponent + (dropped << type.mantissa_bits)).view(type)
    codes = steps.view(type.unsigned).to(u32) + ((exponent - least) >> dropped).to(u32)
    return codes & number.magnitude_mask


def _signed(magnitudes: Value, x: Value, number: NumberType) -> Value:
    if not number.signed:
        return magnitudes
    top = x.view(x.type.unsigned) >> (x.type.bits - number.bits)
    codes = magnitudes | (top.to(u32) & number.sign_mask)
    return codes if number.has_negative_zero else where(magnitudes == 0, 0, codes)


def _with_sign(magnitudes: Value, codes: Value, number: NumberType) -> Value:
    if not number.signed:
        return magnitudes
    return (magnitudes.view(u32) | (codes << (32 - number.bits) & 1 << 31)).view(f32)
