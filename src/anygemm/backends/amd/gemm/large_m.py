"""Large M: many rows of 16-bit A times quantized weights.

Each wave dequantizes its own panels of weights in registers, and multiplies them by all the
block's rows of A, which come through LDS. An iteration issues the next loads, multiplies what
the last one loaded, then writes A to LDS and waits at a barrier. The epilogue goes through LDS.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygemm.backends.amd.gemm import dequant
from anygemm.backends.amd.gemm.a_loader import ALoader
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.base import Backend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.generic import gemm_launch, range_checked, splits_to_fill
from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.backends.split_k import split_k
from anygemm.common.loaders import PackedLoader
from anygemm.common.scaling import Accumulator
from anygemm.common.scheduler import Dequants, Gemm, Tile
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import shared_scope
from anygemm.lang.threads import barrier, block, thread, wave
from anygemm.lang.trace import Kernel, current
from anygemm.lang.types import f32, u32
from anygemm.lang.values import Value, where
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL
from anygemm.runtime.plan import KernelKey, Plan

WAVES = 4
WAVE_N = 2 * PANEL
"""The rows of weights that a wave has. In a gated product, half are the gate's and half up's."""


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    mma: Matrix


def plans(backend: Backend, gpu: Gpu, problem: Problem) -> Iterator[Plan]:
    """Gives a plan for any M, after one with split-K if CUs would idle."""
    if not dequant.supports(gpu, problem):
        return
    mma, weights = dequant.mma_and_dequant(gpu, problem)
    # A wave of 32 holds twice the accumulators in each lane, which leaves no room for promotion.
    has_room = weights.folds or gpu.target.wave_size == 64
    block_m, block_k = 128 if problem.rows_together > 64 and has_room else 64, dequant.wave_k(mma)
    stages = min(gpu.smem_capacity // tile_bytes(mma.operand, (block_m, block_k), COLUMNS), 2)
    block_n = WAVES * WAVE_N // len(problem.kind.weight_names)
    config = Config(block_m, block_n, block_k, stages, mma)
    summary = f"weights dequantized in registers, tiles of {block_m} x {block_n}, on {mma.name}"

    def plan(problem: Problem) -> Plan:
        key = KernelKey(many_rows, (gpu, problem.kind, (None, weights), config))
        launch = gemm_launch(gpu, key, problem, (block_m, block_n))
        return Plan(f"many_rows {block_m}x{block_n}", summary, (launch,))

    if (splits := splits_to_fill(gpu, problem, (block_m, block_n))) > 1:
        yield split_k(backend, problem, splits, plan)
    yield plan(problem)


def many_rows(gpu: Gpu, kind: ProblemKind, dequants: Dequants, config: Config) -> Kernel:
    with Kernel("many_rows", gpu.target, WAVES * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile, width = (
                gemm.tile(block(), config.block_m, config.block_n),
                config.block_n // WAVES,
            )
            with shared_scope():
                accs = _main_loop(
                    config, tile, dequant.panels(tile, tile.column + wave() * width, width)
                )
            lefts = [
                wave() * width + j // width * config.block_n + j % width
                for j in range(0, WAVE_N, PANEL)
            ]
            bands = [
                [(0, left, x.value) for left, x in zip(lefts, line, strict=True)] for line in accs
            ]
            layout, origin = config.mma.c.transposed(), (tile.row, tile.column)
            finish_in_bands(tile.epilogue(), layout, bands, origin, (PANEL, WAVES * WAVE_N))
    return kernel


def _main_loop(
    config: Config, tile: Tile, panels: list[tuple[Tile, PackedLoader, Value]]
) -> list[list[Accumulator]]:
    assert isinstance(tile.b, PackedLoader)
    (block_m, _, block_k, stages, mma), layout = config, tile.b.matrix.layout
    rows = range(0, block_m, PANEL)
    lds = SmemTile.allocate(mma.operand, (block_m, block_k), COLUMNS, stages)
    accs = [[Accumulator(f32.x(mma.c.slot_count)) for _ in panels] for _ in rows]
    per_row = block_k // ALoader.VECTOR
    my_rows = range(0, block_m, current().threads // per_row)
    my_row, my_k = thread() // per_row, thread() % per_row * ALoader.VECTOR
    word_counts = layout.words, len(layout.scale_groups) * len(layout.format.block_planes)
    previous = [[Variable(0, u32.x(count)) for count in word_counts] for _ in panels]

    stop = where(tile.k_stop > tile.k_start, tile.k_stop + block_k, 0)
    with loop(tile.k_start, stop, block_k) as k:
        a, stage = ALoader(tile, k), k // block_k % stages
        next_a = [a.load(my_row + row, my_k) for row in my_rows]
        next_b = [dequant.load_weights(b, mma, column, k) for _, b, column in panels]

        with when(k > tile.k_start):
            values = (dequant.dequantize(tile.b, x.value, scales.value) for x, scales in previous)
            fragments = [x.split(mma.a.slot_count) for x in values]
            mine = lds.copy(stages - 1 - stage).corner(*dequant.lane_origin(mma))
            for row, line in zip(rows, accs, strict=True):
                a_frags = mine.at(row, 0).load(dequant.TILE_K).split(mma.b.slot_count)
                for acc, b_frags, (half, _, column) in zip(line, fragments, panels, strict=True):
                    frags = zip(b_frags, a_frags, strict=True)
                    dequant.accumulate(acc, mma, frags, half, tile.row + row, column, k - block_k)

        if stages == 1:
            barrier()  # Every wave must have read the only stage before it is overwritten.
        for row, loaded in zip(my_rows, next_a, strict=True):
            lds.copy(stage).corner(my_row, my_k).at(row, 0).store(loaded)
        for (words, scales), weights in zip(previous, next_b, strict=True):
            words.value, scales.value = weights
        barrier()
    return accs
