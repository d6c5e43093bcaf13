"""Dequantizes a warp's 16 x 64 tile of weights in registers, into an MMA's A fragments.

A code whose fields are put where a 16-bit float has its own reads as its value over a fixed
power of two. One multiplication, by the scale times that power, then makes a pair exact.
"""

from __future__ import annotations

from anygemm.backends.nvidia.dequant.bit_tricks import is_e2m1, looked_up, placed
from anygemm.backends.nvidia.ptx.sm80 import (
    ldmatrix,
    movmatrix,
    prmt,
)
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import decode_finite, decode_scale_in_range, encode_finite
from anygemm.common.scaling import Dequant, ScaleMode, bias_correction, can_fold
from anygemm.formats import NumberType, e4m3, e8m0
from anygemm.lang.math import power_of_two
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import from_lane, lane
from anygemm.lang.types import Type, bf16, f8, f16, f32, i16, i32, u8, u32
from anygemm.lang.values import Index, Value, as_value, constant, maximum, vector
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import PackedKind

MMA_K = 16
"""The K of one 16-bit MMA."""


def dequant(kind: PackedKind, type: Type, may_fold: bool = True) -> Dequant:
    format = kind.layout.format
    correction = bias_correction(format.element, type) or 0
    # The scale times the correction, and the values themselves, must stay finite.
    top = min(type.bias - correction, type.bias - 2 - format.element.emax, 24)
    return Dequant(
        format,
        type,
        ScaleMode.folded_if(may_fold and can_fold(format, type)),
        top,
        -24 if type == f16 else -126,
    )


def streamed_scale_bytes(layout: Layout) -> int:
    """Gives the bytes of a tile's scales, or 0 if they are looked up in global memory instead."""
    format = layout.format
    is_short = isinstance(format.scale, NumberType) and format.block_length in (16, 32, 64)
    return PANEL * layout.blocks_per_tile if is_short and format.block_rows == 1 else 0


def deferred_shift(dequant: Dequant) -> int:
    """Gives the bias correction that the epilogue makes. In float16 it is safe to leave it."""
    is_deferred = dequant.type == f16 and not dequant.folds
    return (bias_correction(dequant.format.element, f16) or 0) if is_deferred else 0


def stored_fragments(codes: Pointer) -> Value:
    """Loads an E4M3 tile's two k32 fragments, which are stored in the order that `wgmma` takes."""
    half, word, line = lane() // 8 % 2, lane() // 16, lane() % 8
    places = (codes.advance((4 * half + word + first) * 128 + line * 16) for first in (0, 2))
    return vector([ldmatrix(place, 4) for place in places])


class WeightTile:
    """One packed tile in a warp's registers, from a stored row and column."""

    def __init__(
        self, loader: PackedLoader, words: list[Value], scales: Pointer, row: Index, column: Index
    ) -> None:
        assert loader.dequant is not None
        self._loader, self._dequant, self._words = loader, loader.dequant, words
        self._layout = layout = loader.matrix.layout
        # FP6 becomes E4M3 through bfloat16 pairs that have its fields where its bias puts them.
        is_fp8 = loader.dequant.type == f8
        self._element, self._type = layout.format.element, bf16 if is_fp8 else loader.dequant.type
        self._shift = loader.shift + (bf16.bias - e4m3.bias) * is_fp8
        self._correction = bias_correction(self._element, self._type)
        self._row, self._column = row + lane() // 4, column
        self._scale_bytes = None
        if streamed_scale_bytes(layout):
            count = 2 * layout.blocks_per_tile
            self._scale_bytes = (scales.cast(u8) + lane() // 4 * count).load(count)
        self._factors = [self._folded_scales(half) for half in range(2) if self._dequant.folds]

    @classmethod
    def from_shared(
        cls, loader: PackedLoader, codes: Pointer, scales: Pointer, row: Index, column: Index
    ) -> WeightTile:
        words: list[Value] = []
        for first in range(0, count := 2 * loader.matrix.layout.words, 4):
            some = min(count - first, 4)
            words.extend(ldmatrix(codes.advance(first * 128 + lane() % (8 * some) * 16), some))
        return cls(loader, words, scales, row, column)

    @classmethod
    def from_global(cls, loader: PackedLoader, row: Index, column: Index) -> WeightTile:
        matrix = loader.matrix
        frags = (matrix.load_words(row + lane() // 4 + half, column, lane() % 4) for half in (0, 8))
        scales = matrix.scale_pointer(row, column // matrix.format.block_length)
        return cls(loader, [word for frag in frags for word in frag], scales, row, column)

    def fragment(self, step: int) -> Value:
        """Gives the A fragment of the 16 columns from `16 * step`."""
        return vector([self._pair(half, 2 * step + p) for p in range(2) for half in range(2)])

    def transposed_fragment(self, step: int) -> Value:
        """Gives the same 16 x 16 values, with those columns as its rows."""
        pairs = (self._pair(half, 2 * step + p) for half in range(2) for p in range(2))
        return vector([movmatrix(pair) for pair in pairs])

    def e4m3_words(self) -> list[Value]:
        """Gives this lane's values times their scales, in the words that an FP8 tile would have."""
        if is_e2m1(self._element):
            blocks = zip(self._words, self._e4m3_tables(), strict=True)
            return [word for codes, table in blocks for word in looked_up(codes, table)]
        pairs = [self._pair(half, pair).view(u32) for half in range(2) for pair in range(8)]
        # Raises the fields by four bits, up to the sign, so that each top byte is a code.
        raised = [pair + (pair & 0x7FFF7FFF) * 15 for pair in pairs]
        return [prmt(raised[i], raised[i + 1], (5, 1, 7, 3)) for i in range(0, len(raised), 2)]

    def e4m3_fragments(self) -> Value:
        """Gives the tile as two k32 fragments of E4M3."""
        words = self.e4m3_words()
        return vector([words[4 * half + word] for word in range(4) for half in range(2)])

    def row_scales(self, step: int) -> Value:
        """Gives the float32 scale for each slot of a 16 x 8 accumulator."""
        group = self._group_of(4 * step)
        codes = vector([self._scale_codes(half)[group] for half in range(2)])
        return decode_scale_in_range(codes, self._layout.format.scale)[[0, 0, 1, 1]]

    def _e4m3_tables(self) -> list[Value]:
        """Gives, for each word, the codes of the eight magnitudes times its scale.

        Scales in range differ in their last five bits, and the lane of that number has the table.
        """
        assert self._scale_bytes is not None
        top, scales = self._dequant.max_folded, self._scale_bytes.view(u32)
        exponent = top - ((top + e8m0.bias + self._loader.shift - lane()) & 31)
        values = constant(self._element.values[:8].tolist(), f32) * power_of_two(exponent, f32)
        mine = encode_finite(values, e4m3).to(u8).view(u32)
        owners = ((scales >> 8 * i).view(i32) for i in range(len(self._words)))
        return [vector([from_lane(half, owner) for half in mine]) for owner in owners]

    def _pair(self, half: int, pair: int) -> Value:
        layout, element, type = self._layout, self._element, self._type
        words = self._words[half * layout.words :][: layout.words]
        if self._correction is None:
            codes = self._loader.matrix.codes(vector(words))
            raw = decode_finite(codes[2 * pair : 2 * pair + 2], element).to(type)
        else:
            raw = placed(words, layout, pair, type)
        if self._dequant.folds:
            factors = self._factors[half]
            return raw * vector([factors[self._group_of(2 * pair + side)] for side in range(2)])
        return raw * 2.0**self._correction if self._correction and type == bf16 else raw

    def _group_of(self, slot: int) -> int:
        return next(i for i, slots in enumerate(self._layout.scale_groups) if slot in slots)

    def _scale_codes(self, half: int) -> Value:
        if self._scale_bytes is None:
            return self._loader.matrix.load_scales(self._row + 8 * half, self._column, lane() % 4)
        return self._scale_bytes.split(self._layout.blocks_per_tile)[half].to(u32)

    def _folded_scales(self, half: int) -> list[Value]:
        """Gives each scale of a row, times the bias correction, over 2**shift."""
        scale, type, count = self._layout.format.scale, self._type, self._layout.blocks_per_tile
        exponent = (self._correction or 0) - self._shift
        assert isinstance(scale, NumberType)
        in_pairs = scale == e8m0 or bias_correction(scale, type) is not None
        if self._scale_bytes is None or count == 1 or not in_pairs:
            values = decode_scale_in_range(self._scale_codes(half), scale)
            # Two steps, since each half of the exponent fits a float32.
            lower = as_value(exponent) >> 1
            return list(
                (values * power_of_two(lower, f32) * power_of_two(exponent - lower, f32)).to(type)
            )
        words = self._scale_bytes.view(u32)
        places = range(half * count, (half + 1) * count)
        pairs = (_scale_pair(words[i // 4], i % 2, scale, type, exponent) for i in places)
        return [pair[i % 4 // 2] for i, pair in zip(places, pairs, strict=True)]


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
