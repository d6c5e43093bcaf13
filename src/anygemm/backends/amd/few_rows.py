"""Few rows times quantized weights. Nothing passes through LDS until the waves add their sums.

A block owns a few panels of weights, and its waves split K.
"""

from __future__ import annotations

from anygemm.backends.amd import weights
from anygemm.backends.amd.activations import Activations
from anygemm.backends.amd.weights import SPAN, Strand
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.finish import sum_over_waves
from anygemm.backends.gpu.tiled import ordinary_scales
from anygemm.lang import Kernel, Variable, block, f32, loop, vector, wave
from anygemm.layout import PANEL
from anygemm.parts.factors import PackedFactor
from anygemm.parts.product import Decodings, Product
from anygemm.problem import ProblemKind

ROWS = 16
WAVES = 8


def few_rows(gpu: Gpu, kind: ProblemKind, decodings: Decodings, panels: int) -> Kernel:
    mma = decodings[1] and gpu.matrix_instruction(decodings[1].type)
    assert mma
    depth = weights.depth(mma)
    with Kernel("few_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        product = Product(kind, decodings)
        with ordinary_scales(gpu, product):
            tile = product.tile(block(), ROWS, panels * PANEL)
            assert isinstance(tile.b, PackedFactor)
            columns = [tile.column + panel * PANEL for panel in range(panels)]
            sums = [Variable(0, f32.x(mma.c.slot_count)) for _ in columns]
            row, first = weights.place(mma)
            with loop(tile.k_start + wave() * depth, tile.k_stop, WAVES * depth) as k:
                strands = [Strand.load(tile.b, mma, column, k) for column in columns]
                x = Activations.at(tile, k)
                pieces = vector([x.load(row, first + at) for at in range(0, SPAN, x.LENGTH)])
                for total, strand, column in zip(sums, strands, columns, strict=True):
                    operands = strand.fragments(tile.b, mma), pieces.split(mma.b.slot_count)
                    weights.accumulate(total, mma, *operands, tile, (tile.row, column, k))
            fragments = [[total.value for total in sums]]
            sum_over_waves(tile.output(), mma.c.transposed(), fragments, (tile.row, tile.column))
    return kernel
