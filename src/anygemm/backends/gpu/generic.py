"""The general GPU product: any types, formats and strides.

For each step along K, a block starts to fetch its tiles of A and B, multiplies the previous
ones from shared memory meanwhile, then decodes the new ones into shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.fetch import fetch
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.gpu.tiling import Tiling, fallback_tiling
from anygemm.common.scheduler import FALLBACK, Dequants, Gemm, Tile, tile_arguments
from anygemm.lang.control import Variable, loop, otherwise, when
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.memory import argument, shared_scope
from anygemm.lang.threads import barrier, block, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import i32
from anygemm.lang.values import Value, fma, where
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.runtime.plan import KernelKey, Launch

Accumulators = list[list[Variable]]


def tiled(gpu: Gpu, kind: ProblemKind, dequants: Dequants, tiling: Tiling) -> Kernel:
    with Kernel("tiled", gpu.target, math.prod(tiling.waves) * gpu.target.wave_size) as kernel:
        gpu.begin()
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            _multiply_tile(gpu, gemm.tile(block(), *tiling.shape), tiling)
    return kernel


@contextmanager
def range_checked(gpu: Gpu, gemm: Gemm) -> Iterator[None]:
    """Runs its body if the product's decodings are exact. If not, the grid works in float64."""
    in_range = gemm.scales_in_range
    if in_range is None:
        yield
        return
    with shared_scope(), when(in_range):
        yield
    with otherwise():
        fallback, tiling = (
            Gemm(gemm.kind, FALLBACK, "fallback_tiles"),
            fallback_tiling(gpu, gemm.kind),
        )
        with loop(block(), fallback.tile_count, argument("blocks", i32)) as index:
            _multiply_tile(gpu, fallback.tile(index, *tiling.shape), tiling)
            barrier()


class _Wave(NamedTuple):
    """A wave's fragments are spread over the tile, so that each band of rows has one of each."""

    row: Value
    column: Value
    rows: range
    """Of its fragments, from its first."""
    columns: range
    works: Value

    @classmethod
    def of(cls, tiling: Tiling, mma: MatrixInstruction) -> _Wave:
        (down, across), (height, width, _) = tiling.waves, mma.shape
        rows, columns = (
            range(0, tiling.shape[0], down * height),
            range(0, tiling.shape[1], across * width),
        )
        return cls(
            wave() // across * height,
            wave() % across * width,
            rows,
            columns,
            wave() < down * across,
        )


def _multiply_tile(gpu: Gpu, tile: Tile, tiling: Tiling) -> None:
    mma, depth = tiling.instruction(gpu, tile.a.axis, tile.b.axis), tiling.depth
    mine, acc_type = _Wave.of(tiling, mma), mma.accumulator.x(mma.c.slot_count)
    acc = [[Variable(0, acc_type) for _ in mine.columns] for _ in mine.rows]

    with shared_scope():
        a, b = (
            SmemTile.allocate(tiling.type, (side, depth), factor.axis, tiling.buffers)
            for side, factor in zip(tiling.shape, (tile.a, tile.b), strict=True)
        )
        ahead = max(tiling.buffers - 1, 1)
        stop = where(tile.k_stop > tile.k_start, tile.k_stop + ahead * depth, 0)
        with loop(tile.k_start, stop, depth) as k:
            turn = k // depth % tiling.buffers
            fetched = fetch(gpu, tiling, tile.a, tile.row, k, a.copy(turn), tiling.copies[0])
            fetched += fetch(gpu, tiling, tile.b, tile.column, k, b.copy(turn), tiling.copies[1])
            with when((k >= tile.k_start + ahead * depth) & mine.works):
                left, right = (x.copy((turn + 1) % tiling.buffers) for x in (a, b))
                _multiply(gpu, mma, tile, tiling, mine, acc, left, right, k - ahead * depth)
            if tiling.buffers == 1:
                barrier()
            for deposit in fetched:
                deposit()
            if any(tiling.copies):
                gpu.cp_async_wait(ahead - 1)
            barrier()
        if ahead > 1:  # the sums are about to be laid over the last copies
            gpu.cp_async_wait(0)
            barrier()

    epilogue = tile.epilogue()
    if tiling.rebases:
        epilogue.d = epilogue.d.rebased(gpu.rebased, tile.row, tile.column)
    bands = [
        [(mine.row, mine.column + j, x.value) for j, x in zip(mine.columns, line, strict=True)]
        for line in acc
    ]
    band = mine.rows.step, tiling.shape[1]
    finish_in_bands(epilogue, mma.c, bands, (tile.row, tile.column), band, mine.works)


def _multiply(
    gpu: Gpu,
    mma: MatrixInstruction,
    tile: Tile,
    tiling: Tiling,
    mine: _Wave,
    acc: Accumulators,
    a: SmemTile,
    b: SmemTile,
    first_k: Value,
) -> None:
    chain = tiling.scale_every or mma.shape[2]
    with loop(0, tiling.depth, tiling.unroll) as start:
        a, b = a.corner(mine.row, start), b.corner(mine.column, start)
        for k in range(0, tiling.unroll, chain):
            steps = range(k, k + chain, mma.shape[2])
            lefts = [[gpu.load_fragment(a, mma.a, row, at) for at in steps] for row in mine.rows]
            for j, column in enumerate(mine.columns):
                rights = [gpu.load_fragment(b, mma.b, column, at) for at in steps]
                for i, row in enumerate(mine.rows):
                    total = acc[i][j]
                    partial = Variable(0, total.type) if tiling.scale_every else total
                    for left, right in zip(lefts[i], rights, strict=True):
                        partial.value = mma(left, right, partial.value)
                    if tiling.scale_every:
                        corner = tile.row + mine.row + row, tile.column + mine.column + column
                        scales = promotion.of_both(tile, mma.c, *corner, first_k + start + k)
                        total.value = fma(partial.value, scales, total.value)


def gemm_launch(
    gpu: Gpu,
    key: KernelKey,
    problem: Problem,
    shape: tuple[int, int],
    blocks: int = 0,
    cluster: int = 1,
    **extra: Any,
) -> Launch:
    """Launches a block for each tile of `shape`, or `blocks` persistent ones."""
    arguments = problem.arguments() | tile_arguments(problem, *shape) | extra
    fallback = fallback_tiling(gpu, problem.kind).shape
    arguments |= tile_arguments(problem, *fallback, name="fallback_tiles")
    arguments["blocks"] = blocks or arguments["tiles"]
    return Launch(key, arguments["blocks"], arguments, cluster)
