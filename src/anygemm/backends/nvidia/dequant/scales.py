"""A tile's scales, zero points and offsets: how they reach a lane, and what it makes of them.

A scale that cannot be folded whole is `power * unit`. The power of two goes into the dequantized
weights, exactly, and the accumulator counts in the unit:

    bfloat16    power = the scale's sign and exponent      unit = its significand, in [1, 2)
    float16     power = 1, as there are few exponents      unit = the scale

A scale of zero has a power of zero, so no unit is ever zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx.sm80 import prmt
from anygemm.common.blocks import BlockEntries
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import PackedMatrix
from anygemm.common.scaling import MAX_EXPONENT, Dequant, ScaleMode, bias_correction, can_fold
from anygemm.formats import NumberType, e8m0
from anygemm.formats.format import Plane
from anygemm.lang.math import power_of_two
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import lane
from anygemm.lang.types import Type, bf16, f16, f32, i16, u32
from anygemm.lang.values import Index, Value, as_value, constant, maximum, vector, where
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import PackedKind

MIN_UNIT = -56
"""The least exponent of a unit in float16. A smaller one might make the accumulator overflow."""
_SIGN_AND_EXPONENT, _ONE = 0xFF800000, 0x3F800000


def dequant(
    kind: PackedKind, type: Type, may_fold: bool = True, may_rescale: bool = False
) -> Dequant:
    format = kind.layout.format
    correction = type.bias if format.is_integer else bias_correction(format.element, type) or 0
    # The scale times the correction, and the values themselves, must stay finite.
    top = min(type.bias - correction, type.bias - 2 - format.element.emax, MAX_EXPONENT)
    folds = may_fold and can_fold(format, type)
    if folds or not may_rescale:
        return Dequant(format, type, ScaleMode.folded_if(folds), top, -24 if type == f16 else -126)
    if type == bf16:
        return Dequant(format, type, ScaleMode.RESCALED, top, -120)
    min_bit = MIN_UNIT + int(math.log2(format.element.min_positive))
    return Dequant(format, type, ScaleMode.RESCALED, min_bit=min_bit)


def deferred_shift(dequant: Dequant) -> int:
    """Gives the exponent of the power of two by which fragments are too small until the epilogue.

    An integer reads as a subnormal, which the greatest power of two cannot quite raise to 1.
    """
    if dequant.format.is_integer:
        return dequant.type.mantissa_bits - 1
    is_deferred = dequant.type == f16 and not dequant.folds
    return (bias_correction(dequant.format.element, f16) or 0) if is_deferred else 0


class Stream(NamedTuple):
    """A plane whose entries travel through shared memory with the codes."""

    plane: Plane
    span: int
    """The columns that one piece covers: a tile, or else one block."""
    size: int
    """The bytes of a piece, which has 16 rows of the plane."""

    @property
    def rows(self) -> int:
        """The rows of weights that share an entry."""
        assert self.plane.block is not None
        return self.plane.block[0]


def streams(kind: PackedKind) -> tuple[Stream, ...]:
    """Gives none if the entries are to be looked up in global memory instead."""
    layout, found = kind.layout, []
    for plane in layout.format.block_planes:
        assert plane.block is not None
        rows, length = plane.block
        fits = length >= 16 and length.bit_count() == 1 and (rows == 1 or rows % PANEL == 0)
        if not fits or (kind.transposed and (rows > 1 or length > TILE_K)):
            return ()
        found.append(
            Stream(plane, max(length, TILE_K), PANEL * layout.per_tile(plane) * plane.bits // 8)
        )
    return tuple(found)


def pieces_in_global(matrix: PackedMatrix, row: Index, column: Index) -> dict[Plane, Pointer]:
    """Points to the piece of each streamed plane that covers a stored row and column."""
    layout = matrix.layout
    return {
        x.plane: matrix.entry_pointer(
            x.plane,
            matrix.grid_row(x.plane, row) // PANEL * PANEL,
            column // x.span * layout.per_tile(x.plane),
        )
        for x in streams(PackedKind(layout, transposed=False))
    }


class TileScales:
    """The entries of a tile at a stored row and column. A lane's two rows are its two halves.

    Each method gives an element for each of the layout's `scale_groups`.
    """

    def __init__(
        self, loader: PackedLoader, streamed: dict[Plane, Pointer], row: Index, column: Index
    ) -> None:
        assert loader.dequant is not None
        self._loader, self._dequant, self._layout = loader, loader.dequant, loader.matrix.layout
        self._row, self._column = row + lane() // 4, column
        self.loaded: dict[str, Value] = {}
        """Each streamed plane's entries for both halves."""
        for plane, piece in streamed.items():
            assert plane.block is not None
            count, entries = self._layout.per_tile(plane), piece.cast(Type("uint", plane.bits))
            if plane.block[0] == 1:
                self.loaded[plane.name] = (entries + lane() // 4 * (2 * count)).load(2 * count)
            else:
                index = self._layout.entry_index(
                    plane, loader.matrix.grid_row(plane, row) % PANEL, 0
                )
                self.loaded[plane.name] = vector([(entries + index).load(count)] * 2)
        self.entries = [
            BlockEntries(self._layout.format, cache(partial(self._load, half))) for half in range(2)
        ]

    def by_slot(self, of_half: Sequence[Value], step: int) -> Value:
        """Picks what each slot of a 16 x 8 accumulator has, for the MMA from column `16 * step`."""
        return vector([x[self._layout.group_of(4 * step)] for x in of_half])[[0, 0, 1, 1]]

    def powers(self, half: int, exponent: int) -> Value:
        """Gives the scales' powers times 2**exponent, over 2**shift, in the MMA's type."""
        scales = self.entries[half].scales()
        if self._dequant.type == f16:
            return where(abs(scales) >= 2.0**MIN_UNIT, constant(2.0**exponent, f16), 0)
        powers = (scales.view(u32) & _SIGN_AND_EXPONENT).view(f32)
        return (powers * power_of_two(as_value(exponent - self._loader.shift), f32)).view(bf16)[
            1::2
        ]

    def units(self, step: int, previous: Value) -> Value:
        """Gives each half's unit for the MMA from column `16 * step`."""
        scales = self.by_slot([x.scales() for x in self.entries], step)[[0, 2]]
        if self._dequant.type == f16:
            return where(abs(scales) >= 2.0**MIN_UNIT, scales, previous)
        return (scales.view(u32) & ~_SIGN_AND_EXPONENT | _ONE).view(f32)

    def folded(self, half: int, type: Type, exponent: Index) -> list[Value]:
        """Gives the whole scales times 2**exponent."""
        scale, count = self._layout.format.scale, self._layout.blocks_per_tile
        assert isinstance(scale, NumberType)
        in_pairs = scale == e8m0 or bias_correction(scale, type) is not None
        if not self.loaded or count == 1 or not in_pairs:
            # Two steps, since each half of the exponent fits a float32.
            values, lower = self.entries[half].scales(), as_value(exponent) >> 1
            return list(
                (values * power_of_two(lower, f32) * power_of_two(exponent - lower, f32)).to(type)
            )
        words = self.loaded["scales"].view(u32)
        places = range(half * count, (half + 1) * count)
        pairs = (_scale_pair(words[i // 4], i % 2, scale, type, exponent) for i in places)
        return [pair[i % 4 // 2] for i, pair in zip(places, pairs, strict=True)]

    def _load(self, half: int, plane: Plane) -> Value:
        layout = self._layout
        if plane.name not in self.loaded:
            row = self._row + 8 * half
            return self._loader.matrix.blocks_of(row, self._column, lane() % 4).load(plane)
        count = layout.per_tile(plane)
        picks = [half * count + layout.columns[g[0]] * count // TILE_K for g in layout.scale_groups]
        return self.loaded[plane.name][picks].to(u32)


def _scale_pair(word: Value, first: int, scale: NumberType, type: Type, exponent: Index) -> Value:
    """Gives the scales in bytes `first` and `first + 2` of a word, each times 2**exponent."""
    exponent += type.bias - scale.bias
    if scale == e8m0:
        codes = prmt(word, constant(0, u32), (first, 4, first + 2, 4))
        if type == f16:  # the scale of a block of zeros may lie below its range
            codes = maximum(codes.view(i16), (-as_value(exponent)).to(i16)).view(u32)
        step = 1 << type.mantissa_bits
        return (codes * step + as_value(exponent).view(u32) * (0x10001 * step)).view(type)
    codes = word >> 8 * first & scale.magnitude_mask * 0x10001
    assert isinstance(exponent, int)
    pair = (codes << (type.mantissa_bits - scale.mantissa_bits)).view(type)
    if exponent > type.bias:
        pair, exponent = pair * 2.0**type.bias, exponent - type.bias
    return pair * 2.0**exponent
