"""Loads quantized weights straight into registers, and dequantizes them there.

The weights are the problem's B but the MMA's first operand, so accumulators are transposed.
A lane takes 32 codes of one row, and the groups of lanes take neighbouring tiles. That is not
the instruction's order along K, but any order will do if A follows it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anygemm.backends.amd.isa.buffers import Buffer
from anygemm.backends.amd.isa.lanes import CONVERTIBLE, widen
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import can_rebase
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import PART_TYPES, convert_exact, decode_scale_in_range
from anygemm.common.scaling import (
    Accumulator,
    Dequant,
    can_fold,
    constant_run,
    plain_dequant,
    unshifted,
)
from anygemm.common.scheduler import Tile
from anygemm.formats import dtypes, e8m0
from anygemm.lang import COLUMNS, Index, Value, bf16, current, f32, lane, u32, vector
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Dense, Packed

TILE_K = 32


def supports(gpu: Gpu, problem: Problem) -> bool:
    """Whether A has aligned 16-bit rows, and B is quantized along K with scales that fit."""
    a, b = problem.a, problem.b
    if not (isinstance(a, Dense) and a.dtype in dtypes.HALVES and isinstance(b, Packed)):
        return False
    if b.transposed or not (
        a.kind.aligned and a.kind.axis == COLUMNS and can_rebase(gpu, problem, may_gather=True)
    ):
        return False
    type = PART_TYPES[a.dtype]
    if not isinstance(mma := gpu.matrix_instruction(type), Matrix):
        return False
    promotes = constant_run(b.kind) % wave_k(mma) == 0 and not b.layout.format.offset
    return can_fold(b.layout.format, type) or promotes


def mma_and_dequant(gpu: Gpu, problem: Problem) -> tuple[Matrix, Dequant]:
    assert isinstance(problem.a, Dense)
    type = PART_TYPES[problem.a.dtype]
    mma = gpu.matrix_instruction(type)
    dequant = plain_dequant(problem.b.kind, type, gpu.keeps_subnormals)
    assert isinstance(mma, Matrix) and dequant is not None
    return mma, dequant


def wave_k(mma: Matrix) -> int:
    """Gives the length of K that a wave covers when each lane has loaded its 32 codes."""
    return TILE_K * mma.shape[2] // mma.a.slot_count


def lane_origin(mma: Matrix) -> tuple[Value, Value]:
    """Gives this lane's row, and where its 32 values start along K."""
    return lane() % PANEL, lane() // PANEL * TILE_K % wave_k(mma)


def panels(tile: Tile, first_row: Value, rows: int) -> list[tuple[Tile, PackedLoader, Value]]:
    """Gives the half of the tile, the weights and the first row of each panel that a wave takes."""
    found = [(x, x.b) for x in tile.halves if isinstance(x.b, PackedLoader)]
    return [(half, b, first_row + j) for half, b in found for j in range(0, rows, PANEL)]


def load_weights(b: PackedLoader, mma: Matrix, first_row: Value, k: Index) -> tuple[Value, Value]:
    """Gives this lane's codes and scales of one panel. Past either edge, the codes are zeros."""
    layout = b.matrix.layout
    panel, (row, column) = b.matrix.codes_from(first_row, k), lane_origin(mma)
    codes, tile = Buffer.over(*panel), column // TILE_K * layout.tile_bytes
    chunks = range(0, layout.words, layout.chunk_words)
    offsets = (tile + layout.word_offset(row, 0, word) for word in chunks)
    words = vector([codes.load(u32.x(layout.chunk_words), at, slc=True) for at in offsets])
    return words, b.matrix.load_scales(first_row + row, k + column, 0)


def dequantize(b: PackedLoader, words: Value, scale_codes: Value) -> Value:
    """Gives this lane's 32 values, by v_cvt_scalef32 on gfx950."""
    format, dequant = b.matrix.format, b.dequant
    assert dequant is not None
    if "gfx950" not in current().target.features or format.element not in CONVERTIBLE:
        return b.values(words, scale_codes)
    scales = unshifted(decode_scale_in_range(scale_codes, format.scale), b.shift)
    # The conversion can apply only one scale, and only a power of two.
    if dequant.type == bf16 and (not dequant.folds or (format.scale == e8m0 and len(scales) == 1)):
        return widen(words, format.element, scales if dequant.folds else 1.0, bf16)
    values = widen(words, format.element, 1.0, f32)
    values = values * b.matrix.per_slot(scales) if dequant.folds else values
    return convert_exact(values, dequant.type)


def accumulate(
    acc: Accumulator, mma: Matrix, frags: Iterable[Sequence[Value]], tile: Tile, *corner: Index
) -> None:
    """Multiplies pairs of fragments of B and A, which start at the row, column and k `corner`."""
    promotes = isinstance(tile.b, PackedLoader) and tile.b.promotes
    partial = acc.partial(promotes)
    for b_frag, a_frag in frags:
        partial.value = mma(b_frag, a_frag, partial.value)
    if promotes:
        acc.promote(partial.value, promotion.of_both(tile, mma.c.transposed(), *corner))
