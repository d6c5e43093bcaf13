"""How a quantized operand enters a fast product, and for which scales that is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from anygemm.formats import FixedPointType, Format, NumberType, dtypes
from anygemm.lang import Type, Value, bf16, f16, f32, maximum
from anygemm.lang.math import power_of_two
from anygemm.layout import Exponents
from anygemm.operand import DenseKind, Kind, PackedKind

HIGHEST = 24
"""The exponent of the greatest ordinary scale. It bounds what an underflow can lose."""
LOWEST = -126


class Decoding(NamedTuple):
    """Elements become `type`. Either their scales are folded in, or they multiply the sums."""

    format: Format
    type: Type
    folds: bool = True
    top: int = HIGHEST
    """Folded scales are all divided by one power of two, so that no exponent exceeds this."""
    bottom: int = LOWEST
    """The exponent of the finest step that the type, and the instructions on it, keep."""
    highest: int = HIGHEST

    def shift(self, scales: Exponents) -> Any:
        """The exponent of that power of two."""
        if not self.folds or self.top == HIGHEST:
            return 0
        scale = self.format.scale
        if isinstance(scale, NumberType) and scale.emax <= (8 if self.type == f16 else HIGHEST):
            return scale.emax - self.top
        # Types with few exponents need small scales raised, too.
        return maximum(scales.high - self.top, 0 if self.type == bf16 else LOWEST // 2)

    def finest(self, scales: Exponents) -> Any:
        """The exponent of the last bit of the least value, once shifted."""
        scale = self.format.scale
        scale_bits = scale.mantissa_bits if self.type == f16 and self.folds else 0
        least = int(math.log2(self.format.element.min_positive))
        return scales.low + (least - scale_bits) - self.shift(scales)


def is_ordinary(operands: Sequence[tuple[Decoding, Exponents]]) -> Any:
    """Whether these decodings are exact. If not, the product is taken in float64."""
    finest = [decoding.finest(scales) for decoding, scales in operands]
    conditions = [sum(finest) >= LOWEST]
    for (decoding, scales), last_bit in zip(operands, finest, strict=True):
        bottom = decoding.bottom if decoding.folds else LOWEST
        conditions += [scales.high <= decoding.highest, last_bit >= bottom]
    return reduce(and_, conditions)


def can_fold(format: Format, type: Type) -> bool:
    """Whether an element times a scale has few enough digits, and room for its scales."""
    element, scale = format.element, format.scale
    if type.bits > 16:
        return True
    digits = element.mantissa_bits + 1 + (scale.mantissa_bits and scale.mantissa_bits + 1)
    room = type == bf16 or element.exponent_bits < 5
    return isinstance(scale, NumberType) and digits <= type.mantissa_bits + 1 and room


def constant_run(kind: PackedKind) -> int:
    """How far along K a scale stays the same."""
    format = kind.layout.format
    return format.block_rows if kind.transposed else format.block_length


def half_type(a: Kind, b: Kind, step: int, types: Sequence[Type] = (bf16, f16)) -> Type | None:
    """The 16-bit type that holds both operands exactly, if sums can be scaled every `step`."""
    for type in types:
        narrow = (type.dtype, dtypes.int8, *dtypes.FP8)
        if all(
            kind.dtype in narrow
            if isinstance(kind, DenseKind)
            else can_fold(kind.layout.format, type) or constant_run(kind) % step == 0
            for kind in (a, b)
        ):
            return type
    return None


def plain_decoding(kind: Kind, type: Type, keeps_subnormals: bool = True) -> Decoding | None:
    """For decoders that work in float32, and then convert."""
    if isinstance(kind, DenseKind):
        return None
    format = kind.layout.format
    if type != f16:
        return Decoding(format, type, can_fold(format, type))
    bottom = -24 if keeps_subnormals else -14
    return Decoding(format, type, can_fold(format, type), 13 - format.element.emax, bottom)


def placing_error(element: NumberType, type: Type) -> int | None:
    """With a code's fields put where a float has its own, the value is too small by 2**this.

    None if that does not work: for integers, or if the top exponent would read as infinity.
    """
    too_wide = type == f16 and element.emax + element.bias > 30
    if isinstance(element, FixedPointType) or too_wide:
        return None
    return type.bias - element.bias


def unshifted(scales: Value, shift: Value | int) -> Value:
    """Float32 scales over 2**shift."""
    if isinstance(shift, int):
        return scales * 2.0**-shift if shift else scales
    return scales * power_of_two(-shift, f32)
