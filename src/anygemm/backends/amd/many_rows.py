"""Many rows times quantized weights.

Each wave decodes its own panels of weights in registers, and meets them with all the block's
rows of activations, which come through LDS. The next step's loads are issued first.
"""

from __future__ import annotations

from anygemm.backends.amd import weights
from anygemm.backends.amd.activations import Activations
from anygemm.backends.amd.weights import TILE_K, Frag
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.common.loaders import PackedLoader
from anygemm.common.scheduler import Dequants, Gemm, Tile
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import shared_scope
from anygemm.lang.threads import barrier, block, thread, wave
from anygemm.lang.trace import Kernel, current
from anygemm.lang.types import f32, u32
from anygemm.lang.values import Value, where
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL

WAVES = 4
PANELS = 2
"""For each wave."""
COLUMNS_PER_BLOCK = WAVES * PANELS * PANEL


def many_rows(gpu: Gpu, kind: ProblemKind, dequants: Dequants, rows: int) -> Kernel:
    mma = dequants[1] and gpu.matrix_instruction(dequants[1].type)
    assert mma
    with Kernel("many_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), rows, COLUMNS_PER_BLOCK)
            left = wave() * (PANELS * PANEL)
            with shared_scope():
                acc = _multiply(gpu, mma, tile, rows, tile.column + left)
            bands = [[(0, left + j * PANEL, x.value) for j, x in enumerate(line)] for line in acc]
            origin, shape = (tile.row, tile.column), (PANEL, COLUMNS_PER_BLOCK)
            finish_in_bands(tile.epilogue(), mma.c.transposed(), bands, origin, shape)
    return kernel


def _multiply(
    gpu: Gpu, mma: MatrixInstruction, tile: Tile, rows: int, left: Value
) -> list[list[Variable]]:
    assert isinstance(tile.b, PackedLoader)
    depth, columns = weights.depth(mma), [left + panel * PANEL for panel in range(PANELS)]
    buffers = min(gpu.smem_capacity // tile_bytes(mma.operand, (rows, depth), COLUMNS), 2)
    held = SmemTile.allocate(mma.operand, (rows, depth), COLUMNS, buffers)
    acc = [[Variable(0, f32.x(mma.c.slot_count)) for _ in columns] for _ in range(0, rows, PANEL)]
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
        frags = [Frag.load(tile.b, mma, column, k) for column in columns]

        with when(k > tile.k_start):
            decoded = [
                Frag(words.value, scales.value).fragments(tile.b, mma) for words, scales in kept
            ]
            mine = held.copy(buffers - 1 - turn).corner(*weights.place(mma))
            for i, line in enumerate(acc):
                activations = mine.at(i * PANEL, 0).load(TILE_K).split(mma.b.slot_count)
                for total, fragments, column in zip(line, decoded, columns, strict=True):
                    corner = tile.row + i * PANEL, column, k - depth
                    weights.accumulate(total, mma, fragments, activations, tile, corner)

        if buffers == 1:
            barrier()
        for row, piece in zip(my_rows, pieces, strict=True):
            held.copy(turn).corner(my_row, my_column).at(row, 0).store(piece)
        for (words, scales), frag in zip(kept, frags, strict=True):
            words.value, scales.value = frag
        barrier()
    return acc
