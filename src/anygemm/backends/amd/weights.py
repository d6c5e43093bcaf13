"""Quantized weights from memory straight into registers, decoded there as A fragments.

A lane takes 32 codes of one row, and the groups of lanes take neighbouring tiles. That is not
the instruction's order along K, but any order will do if the activations follow it.
"""

from __future__ import annotations

from typing import NamedTuple

from anygemm.backends.amd.buffers import Buffer
from anygemm.backends.amd.lanes import CONVERTIBLE, widen
from anygemm.backends.gpu import scaling
from anygemm.formats import e8m0
from anygemm.lang import (
    Index,
    MatrixInstruction,
    Value,
    Variable,
    bf16,
    current,
    f32,
    fma,
    lane,
    u32,
    vector,
)
from anygemm.layout import PANEL
from anygemm.parts.decoding import unshifted
from anygemm.parts.factors import PackedFactor
from anygemm.parts.numbers import convert_exact, decode_ordinary_scale
from anygemm.parts.product import Tile

SPAN = 32


def depth(mma: MatrixInstruction) -> int:
    """Of K, that a wave's strands cover."""
    return SPAN * mma.shape[2] // mma.a.slot_count


def place(mma: MatrixInstruction) -> tuple[Value, Value]:
    """This lane's row, and where its 32 values start along K."""
    return lane() % PANEL, lane() // PANEL * SPAN % depth(mma)


class Strand(NamedTuple):
    words: Value
    scales: Value

    @classmethod
    def load(
        cls, weights: PackedFactor, mma: MatrixInstruction, first_row: Value, k: Index
    ) -> Strand:
        """From a panel. Past the end of either axis, the buffer gives zeros."""
        matrix, layout = weights.matrix, weights.matrix.layout
        panel, (row, column) = matrix.codes_from(first_row, k), place(mma)
        codes, tile = Buffer.over(*panel), column // SPAN * layout.tile_bytes
        chunks = range(0, layout.words, layout.chunk_words)
        offsets = (tile + layout.word_offset(row, 0, word) for word in chunks)
        words = vector([codes.load(u32.x(layout.chunk_words), at, slc=True) for at in offsets])
        return cls(words, matrix.load_scales(first_row + row, k + column, 0))

    def fragments(self, weights: PackedFactor, mma: MatrixInstruction) -> list[Value]:
        return self._values(weights).split(mma.a.slot_count)

    def _values(self, weights: PackedFactor) -> Value:
        format, decoding = weights.matrix.format, weights.decoding
        assert decoding is not None
        if "gfx950" not in current().target.features or format.element not in CONVERTIBLE:
            return weights.values(*self)
        scales = unshifted(decode_ordinary_scale(self.scales, format.scale), weights.shift)
        if decoding.type == bf16 and (
            not decoding.folds or (format.scale == e8m0 and len(scales) == 1)
        ):
            return widen(self.words, format.element, scales if decoding.folds else 1.0, bf16)
        values = widen(self.words, format.element, 1.0, f32)
        return convert_exact(
            values * weights.matrix.per_slot(scales) if decoding.folds else values, decoding.type
        )


def accumulate(
    total: Variable,
    mma: MatrixInstruction,
    weights: list[Value],
    activations: list[Value],
    tile: Tile,
    corner: tuple[Index, Index, Index],
) -> None:
    """Adds a strand's worth of K to one fragment of sums, at a row, a column and a k."""
    scales_sums = isinstance(tile.b, PackedFactor) and tile.b.scales_sums
    partial = Variable(0, total.type) if scales_sums else total
    for a, b in zip(weights, activations, strict=True):
        partial.value = mma(a, b, partial.value)
    if scales_sums:
        total.value = fma(
            partial.value, scaling.of_both(tile, mma.c.transposed(), *corner), total.value
        )
