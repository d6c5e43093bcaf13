"""Brings a tile of any operand into shared memory. All threads of the block share the work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.gpu.tiling import Tiling
from anygemm.common.loaders import DenseLoader, Loader, PackedLoader
from anygemm.common.packed import PackedMatrix
from anygemm.lang import ROWS, Value, Variable, current, minimum, thread, when

Deposit = Callable[[], None]


def fetch(
    gpu: Gpu, tiling: Tiling, factor: Loader, row: Value, k: Value, into: SmemTile, copies: bool
) -> list[Deposit]:
    """Starts this thread's loads, or if it `copies`, its copies. What it gives ends the loads."""
    if isinstance(factor, PackedLoader):
        codes = (
            factor.matrix.rebased(gpu.rebased, *factor.stored(row, k))
            if tiling.rebases
            else factor.matrix
        )
        count = math.prod(into.shape) // len(codes.layout.columns)
        return [_fetch_strand(factor, codes, row, k, into, *piece) for piece in _pieces(count)]

    if tiling.rebases:
        factor = replace(factor, matrix=factor.matrix.rebased(gpu.rebased, row, k))
    matrix, type = factor.matrix, into.start.type
    length = min(16 // matrix.start.type.size, 32 // type.size, into.shape[into.axis])
    length = 1 if copies and not matrix.kind.aligned else length
    vectors = [
        (*_place(into, length, piece), exists)
        for piece, exists in _pieces(math.prod(into.shape) // length)
    ]
    if not copies:
        return [_fetch_vector(factor, row, k, into, length, *vector) for vector in vectors]
    for i, j, exists in vectors:
        with when(exists):
            inside = (row + i < matrix.shape[0]) & (k + j < matrix.shape[1])
            gpu.cp_async(into.at(i, j), matrix.at(row + i, k + j), length * type.size, inside)
    return []


def _pieces(count: int) -> Iterator[tuple[Value, Value]]:
    """This thread's share of `count`, and whether each exists."""
    for first in range(0, count, current().threads):
        yield minimum(thread() + first, count - 1), thread() + first < count


def _place(into: SmemTile, length: int, piece: Value) -> tuple[Value, Value]:
    per_line = into.shape[into.axis] // length
    along, across = piece % per_line * length, piece // per_line
    return (along, across) if into.axis == ROWS else (across, along)


def _fetch_vector(
    factor: DenseLoader,
    row: Value,
    k: Value,
    into: SmemTile,
    length: int,
    i: Value,
    j: Value,
    exists: Value,
) -> Deposit:
    bits = factor.fetch(row + i, k + j, length, into.axis)

    def deposit() -> None:
        with when(exists):
            into.at(i, j).store(factor.values(bits, row + i, k + j, into.axis, into.start.type))

    return deposit


def _fetch_strand(
    factor: PackedLoader,
    codes: PackedMatrix,
    row: Value,
    k: Value,
    into: SmemTile,
    piece: Value,
    exists: Value,
) -> Deposit:
    matrix, layout = factor.matrix, factor.matrix.layout
    (top, left), (height, _) = factor.stored(row, k), factor.stored(*into.shape)
    frag, line = piece % layout.frags, piece // layout.frags
    i, j = line % height, line // height * layout.tile_k
    words = Variable(0, matrix.words_type)
    with when((top + i < matrix.shape[0]) & (left + j < matrix.shape[1])):
        words.value = codes.load_words(top + i, left + j, frag)
    scales = matrix.load_scales(top + i, left + j, frag)

    def deposit() -> None:
        with when(exists):
            values = factor.values(words.value, scales)
            for at, slots in matrix.runs(j, frag, 16 // values.type.element.size):
                into.at(*factor.stored(i, at)).store(values[slots])

    return deposit
