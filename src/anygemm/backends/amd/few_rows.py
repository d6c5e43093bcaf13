"""Few rows times quantized weights. Nothing passes through LDS until the waves add their sums.

A block owns a few panels of weights, and its waves split K.
"""

from __future__ import annotations

from anygemm.backends.amd import weights
from anygemm.backends.amd.activations import Activations
from anygemm.backends.amd.weights import TILE_K, Frag
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import sum_over_waves
from anygemm.backends.gpu.generic import range_checked
from anygemm.common.loaders import PackedLoader
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.lang import Kernel, Variable, block, f32, loop, vector, wave
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL

ROWS = 16
WAVES = 8


def few_rows(gpu: Gpu, kind: ProblemKind, dequants: Dequants, panels: int) -> Kernel:
    mma = dequants[1] and gpu.matrix_instruction(dequants[1].type)
    assert mma
    depth = weights.depth(mma)
    with Kernel("few_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), ROWS, panels * PANEL)
            assert isinstance(tile.b, PackedLoader)
            columns = [tile.column + panel * PANEL for panel in range(panels)]
            acc = [Variable(0, f32.x(mma.c.slot_count)) for _ in columns]
            row, first = weights.place(mma)
            with loop(tile.k_start + wave() * depth, tile.k_stop, WAVES * depth) as k:
                frags = [Frag.load(tile.b, mma, column, k) for column in columns]
                x = Activations.at(tile, k)
                pieces = vector([x.load(row, first + at) for at in range(0, TILE_K, x.LENGTH)])
                for total, frag, column in zip(acc, frags, columns, strict=True):
                    operands = frag.fragments(tile.b, mma), pieces.split(mma.b.slot_count)
                    weights.accumulate(total, mma, *operands, tile, (tile.row, column, k))
            fragments = [[total.value for total in acc]]
            sum_over_waves(tile.epilogue(), mma.c.transposed(), fragments, (tile.row, tile.column))
    return kernel
