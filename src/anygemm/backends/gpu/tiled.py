"""The general GPU product: any types, formats and strides.

For each step along K, a block fetches its tiles of A and B into registers, multiplies the
previous ones from shared memory meanwhile, then decodes the new ones into shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.finish import Team, finish
from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.gpu.tiling import Tiling, careful_tiling
from anygemm.lang import (
    COLUMNS,
    ROWS,
    Kernel,
    MatrixInstruction,
    Value,
    Variable,
    argument,
    barrier,
    block,
    current,
    fma,
    i32,
    loop,
    minimum,
    otherwise,
    shared_scope,
    thread,
    wave,
    when,
    where,
)
from anygemm.parts.factors import DenseFactor, Factor, PackedFactor
from anygemm.parts.product import CAREFUL, Decodings, Product, Tile
from anygemm.problem import ProblemKind

Accumulators = list[list[Variable]]


def tiled(gpu: Gpu, kind: ProblemKind, decodings: Decodings, tiling: Tiling) -> Kernel:
    with Kernel("tiled", gpu.target, math.prod(tiling.waves) * gpu.target.wave_size) as kernel:
        gpu.begin()
        product = Product(kind, decodings)
        with ordinary_scales(gpu, product):
            _multiply_tile(gpu, product.tile(block(), *tiling.shape), tiling)
    return kernel


@contextmanager
def ordinary_scales(gpu: Gpu, product: Product) -> Iterator[None]:
    """Runs its body if the product's decodings are exact. If not, the grid works in float64."""
    verdict = product.is_ordinary
    if verdict is None:
        yield
        return
    with shared_scope(), when(verdict):
        yield
    with otherwise():
        careful, tiling = (
            Product(product.kind, CAREFUL, "careful_tiles"),
            careful_tiling(gpu, product.kind),
        )
        with loop(block(), careful.tile_count, argument("blocks", i32)) as index:
            _multiply_tile(gpu, careful.tile(index, *tiling.shape), tiling)
            barrier()


class _Wave(NamedTuple):
    """A wave's fragments are spread over the tile, so that each band of rows has one of each."""

    rows: list[Value]
    columns: list[Value]
    works: Value


def _multiply_tile(gpu: Gpu, tile: Tile, tiling: Tiling) -> None:
    mma, depth = tiling.instruction(gpu, tile.a.axis, tile.b.axis), tiling.depth
    number = wave()
    places = number // tiling.waves[1], number % tiling.waves[1]
    rows, columns = (
        [place * side + first for first in range(0, extent, waves * side)]
        for place, side, extent, waves in zip(
            places, mma.shape, tiling.shape, tiling.waves, strict=False
        )
    )
    mine = _Wave(rows, columns, number < math.prod(tiling.waves))
    sums = [[Variable(0, mma.accumulator.x(mma.c.slot_count)) for _ in columns] for _ in rows]

    with shared_scope():
        a, b = (
            SharedTile.allocate(tiling.type, (side, depth), factor.axis, tiling.buffers)
            for side, factor in zip(tiling.shape, (tile.a, tile.b), strict=True)
        )
        with loop(
            tile.k_start, where(tile.k_stop > tile.k_start, tile.k_stop + depth, 0), depth
        ) as k:
            turn = k // depth % tiling.buffers
            before = tiling.buffers - 1 - turn
            fetched = _fetch(tile.a, tile.row, k, a.copy(turn)) + _fetch(
                tile.b, tile.column, k, b.copy(turn)
            )
            with when((k > tile.k_start) & mine.works):
                _multiply(
                    gpu, mma, tile, tiling, mine, sums, a.copy(before), b.copy(before), k - depth
                )
            if tiling.buffers == 1:
                barrier()
            for deposit in fetched:
                deposit()
            barrier()

    output, band_rows = tile.output(), tiling.waves[0] * mma.shape[0]
    staged = SharedTile.allocate(mma.accumulator, (band_rows, tiling.shape[1]), output.axis)
    with loop(0, len(rows)) as band:
        for i, line in enumerate(sums):
            with when((band == i) & mine.works):
                for column, fragment in zip(columns, line, strict=True):
                    staged.store(mma.c, rows[0], column, fragment.value)
        barrier()
        finish(
            output,
            staged,
            (tile.row + band * band_rows, tile.column),
            Team(current().threads, thread()),
        )
        barrier()


def _multiply(
    gpu: Gpu,
    mma: MatrixInstruction,
    tile: Tile,
    tiling: Tiling,
    mine: _Wave,
    sums: Accumulators,
    a: SharedTile,
    b: SharedTile,
    first_k: Value,
) -> None:
    step = mma.shape[2]
    chain = tiling.scale_every or step
    with loop(0, tiling.depth, tiling.unroll) as start:
        for k in (start + offset for offset in range(0, tiling.unroll, chain)):
            ks = [k + offset for offset in range(0, chain, step)]
            lefts = [[gpu.load_fragment(a, mma.a, row, at) for at in ks] for row in mine.rows]
            for j, column in enumerate(mine.columns):
                rights = [gpu.load_fragment(b, mma.b, column, at) for at in ks]
                for i, row in enumerate(mine.rows):
                    total = sums[i][j]
                    if not tiling.scale_every:
                        total.value = mma(lefts[i][0], rights[0], total.value)
                        continue
                    partial = Variable(0, total.type)
                    for left, right in zip(lefts[i], rights, strict=True):
                        partial.value = mma(left, right, partial.value)
                    scales = scaling.slot_scales(
                        tile.a, mma.c, ROWS, tile.row + row, first_k + k, not tile.is_grouped
                    )
                    scales *= scaling.slot_scales(
                        tile.b, mma.c, COLUMNS, tile.column + column, first_k + k
                    )
                    total.value = fma(partial.value, scales, total.value)


def _fetch(factor: Factor, row: Value, k: Value, into: SharedTile) -> list[Callable[[], None]]:
    """Starts this thread's loads. Each function that it gives decodes one, and stores it."""
    if isinstance(factor, DenseFactor):
        size = factor.matrix.start.type.size
        length = min(16 // size, 32 // into.start.type.size, into.shape[into.axis])
        count = math.prod(into.shape) // length
        return [_fetch_vector(factor, row, k, into, length, *piece) for piece in _pieces(count)]
    count = math.prod(into.shape) // len(factor.matrix.layout.columns)
    return [_fetch_strand(factor, row, k, into, *piece) for piece in _pieces(count)]


def _pieces(count: int) -> Iterator[tuple[Value, Value]]:
    """This thread's share of `count`, and whether each exists."""
    for first in range(0, count, current().threads):
        yield minimum(thread() + first, count - 1), thread() + first < count


def _fetch_vector(
    factor: DenseFactor,
    row: Value,
    k: Value,
    into: SharedTile,
    length: int,
    piece: Value,
    exists: Value,
) -> Callable[[], None]:
    axis, per_line = into.axis, into.shape[into.axis] // length
    along, across = piece % per_line * length, piece // per_line
    i, j = (along, across) if axis == ROWS else (across, along)
    bits = factor.fetch(row + i, k + j, length, axis)

    def deposit() -> None:
        with when(exists):
            into.at(i, j).store(factor.values(bits, row + i, k + j, axis, into.start.type))

    return deposit


def _fetch_strand(
    factor: PackedFactor, row: Value, k: Value, into: SharedTile, piece: Value, exists: Value
) -> Callable[[], None]:
    matrix, layout = factor.matrix, factor.matrix.layout
    (top, left), (height, _) = factor.stored(row, k), factor.stored(*into.shape)
    strand, line = piece % layout.strands, piece // layout.strands
    i, j = line % height, line // height * layout.span
    words = Variable(0, matrix.words_type)
    with when((top + i < matrix.shape[0]) & (left + j < matrix.shape[1])):
        words.value = matrix.load_words(top + i, left + j, strand)
    scales = matrix.load_scales(top + i, left + j, strand)

    def deposit() -> None:
        with when(exists):
            values = factor.values(words.value, scales)
            for at, slots in matrix.runs(j, strand, 16 // values.type.element.size):
                into.at(*factor.stored(i, at)).store(values[slots])

    return deposit
