"""Small M: a few rows of 16-bit A times quantized weights.

A block owns one or two panels of weights, and its waves split K. Each wave loads both operands
straight into registers, and dequantizes and multiplies there, with no barrier in the main loop.
The waves then add their accumulators through LDS, and the block stores the tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygemm.backends.amd.gemm import dequant
from anygemm.backends.amd.gemm.a_loader import ALoader
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import sum_over_waves
from anygemm.backends.gpu.generic import gemm_launch, range_checked
from anygemm.common.scaling import Accumulator
from anygemm.common.scheduler import Dequants, Gemm, count_tiles
from anygemm.lang import Kernel, block, f32, loop, vector, wave
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL
from anygemm.runtime.plan import KernelKey, Plan

BLOCK_M = 16
WAVES = 8


class Config(NamedTuple):
    block_n: int
    mma: Matrix


def supports(gpu: Gpu, problem: Problem) -> bool:
    return dequant.supports(gpu, problem) and problem.rows_together <= 2 * BLOCK_M


def plans(gpu: Gpu, problem: Problem) -> Iterator[Plan]:
    if not supports(gpu, problem):
        return
    mma, weights = dequant.mma_and_dequant(gpu, problem)
    block_n = 2 * PANEL if count_tiles(problem, BLOCK_M, 2 * PANEL) >= gpu.sm_count else PANEL
    block_n = PANEL if problem.up else block_n
    key = KernelKey(few_rows, (gpu, problem.kind, (None, weights), Config(block_n, mma)))
    summary = f"weights dequantized in registers, K over {WAVES} waves, on {mma.name}"
    yield Plan("few_rows", summary, (gemm_launch(gpu, key, problem, (BLOCK_M, block_n)),))


def few_rows(gpu: Gpu, kind: ProblemKind, dequants: Dequants, config: Config) -> Kernel:
    mma, wave_k = config.mma, dequant.wave_k(config.mma)
    with Kernel("few_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), BLOCK_M, config.block_n)
            panels = dequant.panels(tile, tile.column, config.block_n)
            accs = [Accumulator(f32.x(mma.c.slot_count)) for _ in panels]
            row, lane_k = dequant.lane_origin(mma)
            with loop(tile.k_start + wave() * wave_k, tile.k_stop, WAVES * wave_k) as k:
                loaded = [dequant.load_weights(b, mma, column, k) for _, b, column in panels]
                a, starts = ALoader(tile, k), range(0, dequant.TILE_K, ALoader.VECTOR)
                a_values = vector([a.load(row, lane_k + start) for start in starts])
                for acc, weights, (half, b, column) in zip(accs, loaded, panels, strict=True):
                    b_frags = dequant.dequantize(b, *weights).split(mma.a.slot_count)
                    frags = zip(b_frags, a_values.split(mma.b.slot_count), strict=True)
                    dequant.accumulate(acc, mma, frags, half, tile.row, column, k)
            totals = [[acc.value for acc in accs]]
            sum_over_waves(tile.epilogue(), mma.c.transposed(), totals, (tile.row, tile.column))
    return kernel
