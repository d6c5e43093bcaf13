"""The general GPU product: any types, formats and strides.

For each step along K, a block fetches its tiles of A and B into registers, multiplies the
previous ones from shared memory meanwhile, then decodes the new ones into shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.finish import finish_in_bands
from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.gpu.tiling import Tiling, careful_tiling
from anygemm.lang import (
    ROWS,
    Kernel,
    MatrixInstruction,
    Pointer,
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
from anygemm.parts.packed import PackedMatrix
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
    mine, sums_type = _Wave.of(tiling, mma), mma.accumulator.x(mma.c.slot_count)
    sums = [[Variable(0, sums_type) for _ in mine.columns] for _ in mine.rows]

    rebase = gpu.rebased if tiling.rebases else None

    with shared_scope():
        a, b = (
            SharedTile.allocate(tiling.type, (side, depth), factor.axis, tiling.buffers)
            for side, factor in zip(tiling.shape, (tile.a, tile.b), strict=True)
        )
        stop = where(tile.k_stop > tile.k_start, tile.k_stop + depth, 0)
        with loop(tile.k_start, stop, depth) as k:
            turn = k // depth % tiling.buffers
            fetched = _fetch(tile.a, tile.row, k, a.copy(turn), rebase)
            fetched += _fetch(tile.b, tile.column, k, b.copy(turn), rebase)
            with when((k > tile.k_start) & mine.works):
                left, right = (x.copy(tiling.buffers - 1 - turn) for x in (a, b))
                _multiply(gpu, mma, tile, tiling, mine, sums, left, right, k - depth)
            if tiling.buffers == 1:
                barrier()
            for deposit in fetched:
                deposit()
            barrier()

    output = tile.output()
    if tiling.rebases:
        output.d = output.d.rebased(gpu.rebased, tile.row, tile.column)
    bands = [
        [(mine.row, mine.column + j, x.value) for j, x in zip(mine.columns, line, strict=True)]
        for line in sums
    ]
    band = mine.rows.step, tiling.shape[1]
    finish_in_bands(output, mma.c, bands, (tile.row, tile.column), band, mine.works)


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
    chain = tiling.scale_every or mma.shape[2]
    with loop(0, tiling.depth, tiling.unroll) as start:
        a, b = a.corner(mine.row, start), b.corner(mine.column, start)
        for k in range(0, tiling.unroll, chain):
            steps = range(k, k + chain, mma.shape[2])
            lefts = [[gpu.load_fragment(a, mma.a, row, at) for at in steps] for row in mine.rows]
            for j, column in enumerate(mine.columns):
                rights = [gpu.load_fragment(b, mma.b, column, at) for at in steps]
                for i, row in enumerate(mine.rows):
                    total = sums[i][j]
                    partial = Variable(0, total.type) if tiling.scale_every else total
                    for left, right in zip(lefts[i], rights, strict=True):
                        partial.value = mma(left, right, partial.value)
                    if tiling.scale_every:
                        corner = tile.row + mine.row + row, tile.column + mine.column + column
                        scales = scaling.of_both(tile, mma.c, *corner, first_k + start + k)
                        total.value = fma(partial.value, scales, total.value)


def _fetch(
    factor: Factor,
    row: Value,
    k: Value,
    into: SharedTile,
    rebase: Callable[[Pointer], Pointer] | None,
) -> list[Callable[[], None]]:
    """Starts this thread's loads. Each function that it gives decodes one, and stores it."""
    if isinstance(factor, DenseFactor):
        if rebase:
            factor = replace(factor, matrix=factor.matrix.rebased(rebase, row, k))
        size = factor.matrix.start.type.size
        length = min(16 // size, 32 // into.start.type.size, into.shape[into.axis])
        count = math.prod(into.shape) // length
        return [_fetch_vector(factor, row, k, into, length, *piece) for piece in _pieces(count)]
    count = math.prod(into.shape) // len(factor.matrix.layout.columns)
    codes = factor.matrix.rebased(rebase, *factor.stored(row, k)) if rebase else factor.matrix
    return [_fetch_strand(factor, codes, row, k, into, *piece) for piece in _pieces(count)]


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
    factor: PackedFactor,
    codes: PackedMatrix,
    row: Value,
    k: Value,
    into: SharedTile,
    piece: Value,
    exists: Value,
) -> Callable[[], None]:
    matrix, layout = factor.matrix, factor.matrix.layout
    (top, left), (height, _) = factor.stored(row, k), factor.stored(*into.shape)
    strand, line = piece % layout.strands, piece // layout.strands
    i, j = line % height, line // height * layout.span
    words = Variable(0, matrix.words_type)
    with when((top + i < matrix.shape[0]) & (left + j < matrix.shape[1])):
        words.value = codes.load_words(top + i, left + j, strand)
    scales = matrix.load_scales(top + i, left + j, strand)

    def deposit() -> None:
        with when(exists):
            values = factor.values(words.value, scales)
            for at, slots in matrix.runs(j, strand, 16 // values.type.element.size):
                into.at(*factor.stored(i, at)).store(values[slots])

    return deposit
