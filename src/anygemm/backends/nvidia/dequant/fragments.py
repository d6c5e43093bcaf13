"""Dequantizes a warp's 16 x 64 tile of weights in registers, into an MMA's A fragments.

A code whose fields are put where a 16-bit float has its own reads as its value over a fixed
power of two. One multiplication, by the scale times that power, then makes a pair exact.
An integer in a float's low byte reads as a subnormal, and one FMA takes its zero point off too.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygemm.backends.nvidia.dequant.bit_tricks import is_e2m1, looked_up, placed, placed_integers
from anygemm.backends.nvidia.dequant.scales import (
    TileScales,
    deferred_shift,
    pieces_in_global,
)
from anygemm.backends.nvidia.ptx.sm80 import (
    ldmatrix,
    movmatrix,
    prmt,
)
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import decode_finite, encode_finite
from anygemm.common.scaling import bias_correction
from anygemm.formats import e4m3, e8m0
from anygemm.lang.math import power_of_two
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import from_lane, lane
from anygemm.lang.types import bf16, f8, f32, i32, u8, u16, u32
from anygemm.lang.values import Index, Value, constant, fma, vector

MMA_K = 16
"""The K of one 16-bit MMA."""


def stored_fragments(codes: Pointer) -> Value:
    """Loads an E4M3 tile's two k32 fragments, which are stored in the order that `wgmma` takes."""
    half, word, line = lane() // 8 % 2, lane() // 16, lane() % 8
    places = (codes.advance((4 * half + word + first) * 128 + line * 16) for first in (0, 2))
    return vector([ldmatrix(place, 4) for place in places])


class WeightTile:
    """One packed tile in a warp's registers."""

    def __init__(self, loader: PackedLoader, words: list[Value], scales: TileScales) -> None:
        """`words` has the fragment of the lane's first row, and then that of its second."""
        assert loader.dequant is not None
        self._loader, self._dequant, self._words = loader, loader.dequant, words
        self._layout, self.scales = loader.matrix.layout, scales
        # FP6 becomes E4M3 through bfloat16 pairs that have its fields where its bias puts them.
        is_fp8 = loader.dequant.type == f8
        self._element = self._layout.format.element
        self._type = type = bf16 if is_fp8 else loader.dequant.type
        self._correction = bias_correction(self._element, type)
        self._exponent = type.bias
        """A code's bits, read as a float, are multiplied by two to this power."""
        if not self._layout.format.is_integer:
            self._exponent = (self._correction or 0) - deferred_shift(loader.dequant)
        self._factors: list[Sequence[Value] | Value] = []
        if self._dequant.folds:
            shift = loader.shift + (bf16.bias - e4m3.bias) * is_fp8
            self._factors = [scales.folded(half, type, self._exponent - shift) for half in range(2)]
        elif self._dequant.rescales:
            self._factors = [scales.powers(half, self._exponent) for half in range(2)]

    @classmethod
    def from_shared(cls, loader: PackedLoader, codes: Pointer, scales: TileScales) -> WeightTile:
        layout, words = loader.matrix.layout, list[Value]()
        while left := layout.format.element.bits - len(words):
            some = min(1 << left.bit_length() - 1, 4)
            words.extend(ldmatrix(codes.advance(len(words) * 128 + lane() % (8 * some) * 16), some))
        if layout.shares_word:
            words = [
                *words[: layout.words - 1],
                words[-1],
                *words[layout.words - 1 : -1],
                words[-1] >> 8,
            ]
        return cls(loader, words, scales)

    @classmethod
    def from_global(cls, loader: PackedLoader, row: Index, column: Index) -> WeightTile:
        matrix = loader.matrix
        frags = (matrix.load_words(row + lane() // 4 + half, column, lane() % 4) for half in (0, 8))
        words = [word for frag in frags for word in frag]
        return cls(
            loader, words, TileScales(loader, pieces_in_global(matrix, row, column), row, column)
        )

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

    def _e4m3_tables(self) -> list[Value]:
        """Gives, for each word, the codes of the eight magnitudes times its scale.

        Scales in range differ in their last five bits, and the lane of that number has the table.
        """
        top, scales = self._dequant.max_folded, self.scales.loaded["scales"].view(u32)
        exponent = top - ((top + e8m0.bias + self._loader.shift - lane()) & 31)
        values = constant(self._element.values[:8].tolist(), f32) * power_of_two(exponent, f32)
        mine = encode_finite(values, e4m3).to(u8).view(u32)
        owners = ((scales >> 8 * i).view(i32) for i in range(len(self._words)))
        return [vector([from_lane(half, owner) for half in mine]) for owner in owners]

    def _pair(self, half: int, pair: int) -> Value:
        layout, element, type = self._layout, self._element, self._type
        words = self._words[half * layout.words :][: layout.words]
        if layout.format.is_integer:
            return self._integer_pair(words, half, pair)
        if self._correction is None:
            codes = self._loader.matrix.codes(vector(words))
            raw = decode_finite(codes[2 * pair : 2 * pair + 2], element).to(type)
        else:
            raw = placed(words, layout, pair, type)
        return raw * self._factor(half, pair) if self._factors or self._exponent else raw

    def _integer_pair(self, words: list[Value], half: int, pair: int) -> Value:
        """Gives (code - zero point) * factor, exactly. The two codes lie in one block."""
        raw, place = placed_integers(words, self._layout, pair, self._type)
        factor, zeros = self._factor(half, pair), self.scales.entries[half].zero_points()
        zero = zeros[self._layout.group_of(2 * pair) % len(zeros)].to(u16).view(self._type)
        return fma(raw, factor * 2.0**-place if place else factor, -zero * factor)

    def _factor(self, half: int, pair: int) -> Value:
        if not self._factors:
            return constant(2.0**self._exponent, self._type.x(2))
        return vector([self._factors[half][self._layout.group_of(2 * pair + i)] for i in range(2)])
