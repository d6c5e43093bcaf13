"""Many rows times quantized weights.

Each wave decodes its own panels of weights in registers, and meets them with all the block's
rows of activations, which come through LDS. The next step's loads are issued first.
"""

from __future__ import annotations

from anygemm.backends.amd import weights
from anygemm.backends.amd.activations import Activations
from anygemm.backends.amd.weights import SPAN, Strand
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.finish import finish_in_bands
from anygemm.backends.gpu.shared_tile import SharedTile, tile_bytes
from anygemm.backends.gpu.tiled import ordinary_scales
from anygemm.lang import (
    COLUMNS,
    Kernel,
    MatrixInstruction,
    Value,
    Variable,
    barrier,
    block,
    current,
    f32,
    loop,
    shared_scope,
    thread,
    u32,
    wave,
    when,
    where,
)
from anygemm.layout import PANEL
from anygemm.parts.factors import PackedFactor
from anygemm.parts.product import Decodings, Product, Tile
from anygemm.problem import ProblemKind

WAVES = 4
PANELS = 2
"""For each wave."""
COLUMNS_PER_BLOCK = WAVES * PANELS * PANEL


def many_rows(gpu: Gpu, kind: ProblemKind, decodings: Decodings, rows: int) -> Kernel:
    mma = decodings[1] and gpu.matrix_instruction(decodings[1].type)
    assert mma
    with Kernel("many_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        product = Product(kind, decodings)
        with ordinary_scales(gpu, product):
            tile = product.tile(block(), rows, COLUMNS_PER_BLOCK)
            left = wave() * (PANELS * PANEL)
            with shared_scope():
                sums = _multiply(gpu, mma, tile, rows, tile.column + left)
            bands = [[(0, left + j * PANEL, x.value) for j, x in enumerate(line)] for line in sums]
            origin, shape = (tile.row, tile.column), (PANEL, COLUMNS_PER_BLOCK)
            finish_in_bands(tile.output(), mma.c.transposed(), bands, origin, shape)
    return kernel


def _multiply(
    gpu: Gpu, mma: MatrixInstruction, tile: Tile, rows: int, left: Value
) -> list[list[Variable]]:
    assert isinstance(tile.b, PackedFactor)
    depth, columns = weights.depth(mma), [left + panel * PANEL for panel in range(PANELS)]
    buffers = min(gpu.shared_limit // tile_bytes(mma.operand, (rows, depth), COLUMNS), 2)
    held = SharedTile.allocate(mma.operand, (rows, depth), COLUMNS, buffers)
    sums = [[Variable(0, f32.x(mma.c.slot_count)) for _ in columns] for _ in range(0, rows, PANEL)]
    per_row = depth // Activations.LENGTH
    my_rows = range(0, rows, current().threads // per_row)
    my_row, my_column = thread() // per_row, thread() % per_row * Activations.LENGTH
    layout = tile.b.matrix.layout
    kept = [
        [Variable(0, u32.x(n)) for n in (layout.words, len(layout.scale_groups))] for _ in columns
    ]

    with loop(tile.k_start, where(tile.k_stop > tile.k_start, tile.k_stop + depth, 0), depth) as k:
        x, turn = Activations.at(tile, k), k // depth % buffers
        pieces = [x.load(my_row + row, my_column) for row in my_rows]
        strands = [Strand.load(tile.b, mma, column, k) for column in columns]

        with when(k > tile.k_start):
            decoded = [
                Strand(words.value, scales.value).fragments(tile.b, mma) for words, scales in kept
            ]
            mine = held.copy(buffers - 1 - turn).corner(*weights.place(mma))
            for i, line in enumerate(sums):
                activations = mine.at(i * PANEL, 0).load(SPAN).split(mma.b.slot_count)
                for total, fragments, column in zip(line, decoded, columns, strict=True):
                    corner = tile.row + i * PANEL, column, k - depth
                    weights.accumulate(total, mma, fragments, activations, tile, corner)

        if buffers == 1:
            barrier()
        for row, piece in zip(my_rows, pieces, strict=True):
            held.copy(turn).corner(my_row, my_column).at(row, 0).store(piece)
        for (words, scales), strand in zip(kept, strands, strict=True):
            words.value, scales.value = strand
        barrier()
    return sums
