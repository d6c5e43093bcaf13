"""How a quantized operand's scales enter a product, and the range check that keeps that exact.

Fast kernels hold `element * scale` in a narrow type and accumulate in float32, which is exact
only while the scales are neither huge nor tiny. Each tensor's header has the least and the
greatest exponent of its scales, and `scales_in_range` checks those two. If the check fails, the
product takes the float64 fallback: slow, but right for any scales, NaN included.

Take MXFP4 weights in float16, with scales from 2**-9 to 2**-4. NVIDIA's dequantization has room
for scales up to 2**1, so `shift` is -4 - 1 = -5: each scale is multiplied by 2**5, and the
epilogue divides by that again. E2M1's least value is 2**-1, so the last bit of any weight is
2**(-9 - 1 + 5) = 2**-5. Float16 keeps 2**-24, and the check passes. With one scale of 2**-30,
that bit would be 2**-26, and the fallback runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from anygemm.formats import FixedPointType, Format, IntegerType, NumberType, dtypes
from anygemm.lang import Type, Value, bf16, f16, f32, maximum
from anygemm.lang.control import Variable
from anygemm.lang.math import power_of_two
from anygemm.lang.values import fma
from anygemm.problem.layout import Exponents
from anygemm.problem.operand import DenseKind, Kind, PackedKind

MAX_EXPONENT = 24
"""The greatest exponent that a scale in range may have. It bounds what an underflow can lose."""
MIN_EXPONENT = -126


class ScaleMode(Enum):
    OPERAND = "The scales are folded into the dequantized elements, before the MMA."
    ACCUMULATOR = "A partial accumulator is scaled and added to the main one: it is promoted."
    RESCALED = "The one accumulator is kept in units of the current block's scale."
    HARDWARE = "A block-scaled MMA takes the scales as operands."
    FLOAT64 = "The fallback multiplies elements by scales in float64."

    @classmethod
    def folded_if(cls, can_fold: bool) -> ScaleMode:
        return cls.OPERAND if can_fold else cls.ACCUMULATOR


class Accumulator(Variable):
    """Registers that MMAs add to, which start at zero."""

    def __init__(self, type: Type) -> None:
        super().__init__(0, type)

    def partial(self, is_promoted: bool = True) -> Variable:
        """Gives what the MMAs of one promotion interval add to: this one, if there is none."""
        return Variable(0, self.type) if is_promoted else self

    def promote(self, partial: Value, scales: Value | float) -> None:
        self.value = fma(partial, scales, self.value)


class Dequant(NamedTuple):
    """How one operand enters a fast kernel: its elements become `type`."""

    format: Format
    type: Type
    mode: ScaleMode
    max_folded: int = MAX_EXPONENT
    """Folded scales are all divided by one power of two, so that no exponent exceeds this."""
    min_bit: int = MIN_EXPONENT
    """The exponent of the last bit that the type, and the instructions on it, keep."""
    max_scale: int = MAX_EXPONENT
    """The greatest exponent that a scale may have before that division."""

    @property
    def folds(self) -> bool:
        return self.mode is ScaleMode.OPERAND

    @property
    def rescales(self) -> bool:
        return self.mode is ScaleMode.RESCALED

    def shift(self, scales: Exponents) -> Any:
        """Gives the exponent of the power of two that divides the folded scales."""
        if not (self.folds or self.rescales) or self.max_folded == MAX_EXPONENT:
            return 0
        scale = self.format.scale
        if isinstance(scale, NumberType) and scale.emax <= (
            8 if self.type == f16 else MAX_EXPONENT
        ):
            return scale.emax - self.max_folded
        # Types with few exponents need small scales raised, too.
        return maximum(scales.high - self.max_folded, 0 if self.type == bf16 else MIN_EXPONENT // 2)

    def last_bit(self, scales: Exponents) -> Any:
        """Gives the exponent of the last bit of the least value, once it is shifted."""
        scale = self.format.scale
        scale_bits = scale.mantissa_bits if self.type == f16 and self.folds else 0
        least = int(math.log2(self.format.element.min_positive))
        return scales.low + (least - scale_bits) - self.shift(scales)


def scales_in_range(operands: Sequence[tuple[Dequant, Exponents]]) -> Any:
    """The range check: whether these operands can be dequantized and multiplied exactly."""
    last_bit = [dequant.last_bit(scales) for dequant, scales in operands]
    conditions = [sum(last_bit) >= MIN_EXPONENT]
    for (dequant, scales), exponent in zip(operands, last_bit, strict=True):
        min_bit = dequant.min_bit if dequant.folds or dequant.rescales else MIN_EXPONENT
        conditions += [scales.high <= dequant.max_scale, exponent >= min_bit]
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
    """The 16-bit type that holds both operands exactly, if promotion can come every `step`."""
    if all(isinstance(kind, PackedKind) and kind.layout.format.offset for kind in (a, b)):
        return None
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


def plain_dequant(kind: Kind, type: Type, keeps_subnormals: bool = True) -> Dequant | None:
    """Suits a kernel that dequantizes in float32 and then converts. A dense operand has none."""
    if isinstance(kind, DenseKind):
        return None
    format = kind.layout.format
    mode = ScaleMode.folded_if(can_fold(format, type))
    if type != f16:
        return Dequant(format, type, mode)
    min_bit = -24 if keeps_subnormals else -14
    return Dequant(format, type, mode, 13 - format.element.emax, min_bit)


def bias_correction(element: NumberType, type: Type) -> int | None:
    """With a code's fields put where a float has its own, the value is too small by 2**this.

    None if that does not work: for integers, or if the top exponent would read as infinity.
    """
    too_wide = type == f16 and element.emax + element.bias > 30
    if isinstance(element, FixedPointType | IntegerType) or too_wide:
        return None
    return type.bias - element.bias


def unshifted(scales: Value, shift: Value | int) -> Value:
    """Float32 scales over 2**shift."""
    if isinstance(shift, int):
        return scales * 2.0**-shift if shift else scales
    return scales * power_of_two(-shift, f32)
