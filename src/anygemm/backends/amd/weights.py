"""Quantized weights from memory straight into registers, decoded there as A fragments.

A lane takes 32 codes of one row, and the groups of lanes take neighbouring tiles. That is not
the instruction's order along K, but any order will do if the activations follow it.
"""

from __future__ import annotations

from typing import NamedTuple

from anygemm.backends.amd.buffers import Buffer
from anygemm.backends.amd.lanes import CONVERTIBLE, widen
from anygemm.backends.gpu import promotion
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import convert_exact, decode_scale_in_range
from anygemm.common.scaling import unshifted
from anygemm.common.scheduler import Tile
from anygemm.formats import e8m0
from anygemm.lang.control import Variable
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.threads import lane
from anygemm.lang.trace import current
from anygemm.lang.types import bf16, f32, u32
from anygemm.lang.values import Index, Value, fma, vector
from anygemm.problem.layout import PANEL

TILE_K = 32


def depth(mma: MatrixInstruction) -> int:
    """Of K, that a wave's fragments cover."""
    return TILE_K * mma.shape[2] // mma.a.slot_count


def place(mma: MatrixInstruction) -> tuple[Value, Value]:
    """This lane's row, and where its 32 values start along K."""
    return lane() % PANEL, lane() // PANEL * TILE_K % depth(mma)


class Frag(NamedTuple):
    words: Value
    scales: Value

    @classmethod
    def load(
        cls, weights: PackedLoader, mma: MatrixInstruction, first_row: Value, k: Index
    ) -> Frag:
        """From a panel. Past the end of either axis, the buffer gives zeros."""
        matrix, layout = weights.matrix, weights.matrix.layout
        panel, (row, column) = matrix.codes_from(first_row, k), place(mma)
        codes, tile = Buffer.over(*panel), column // TILE_K * layout.tile_bytes
        chunks = range(0, layout.words, layout.chunk_words)
        offsets = (tile + layout.word_offset(row, 0, word) for word in chunks)
        words = vector([codes.load(u32.x(layout.chunk_words), at, slc=True) for at in offsets])
        return cls(words, matrix.load_scales(first_row + row, k + column, 0))

    def fragments(self, weights: PackedLoader, mma: MatrixInstruction) -> list[Value]:
        return self._values(weights).split(mma.a.slot_count)

    def _values(self, weights: PackedLoader) -> Value:
        format, dequant = weights.matrix.format, weights.dequant
        assert dequant is not None
        if "gfx950" not in current().target.features or format.element not in CONVERTIBLE:
            return weights.values(*self)
        scales = unshifted(decode_scale_in_range(self.scales, format.scale), weights.shift)
        if dequant.type == bf16 and (
            not dequant.folds or (format.scale == e8m0 and len(scales) == 1)
        ):
            return widen(self.words, format.element, scales if dequant.folds else 1.0, bf16)
        values = widen(self.words, format.element, 1.0, f32)
        return convert_exact(
            values * weights.matrix.per_slot(scales) if dequant.folds else values, dequant.type
        )


def accumulate(
    total: Variable,
    mma: MatrixInstruction,
    weights: list[Value],
    activations: list[Value],
    tile: Tile,
    corner: tuple[Index, Index, Index],
) -> None:
    """Adds a fragment's worth of K to one fragment of sums, at a row, a column and a k."""
    promotes = isinstance(tile.b, PackedLoader) and tile.b.promotes
    partial = Variable(0, total.type) if promotes else total
    for a, b in zip(weights, activations, strict=True):
        partial.value = mma(a, b, partial.value)
    if promotes:
        total.value = fma(
            partial.value, promotion.of_both(tile, mma.c.transposed(), *corner), total.value
        )
