"""Brings a tile of any operand into shared memory. All threads of the block share the work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.packed import PackedMatrix
from anygemm.lang import Value, Variable, constant, current, i32, minimum, thread, when

PendingStore = tuple[Value, Callable[[], None]]
"""A condition, and a store to shared memory of what was loaded, put off to hide the latency."""


def store_pending(pending: list[PendingStore]) -> None:
    for condition, store in pending:
        with when(condition):
            store()


def fetch(
    gpu: Gpu, loader: Loader, row: Value, k: Value, into: SmemTile, cp_async: bool, rebases: bool
) -> list[PendingStore]:
    """Issues this thread's loads and gives their stores. With `cp_async`, there are none."""
    size, type = math.prod(into.shape), into.start.type
    if isinstance(loader, PackedLoader):
        codes = loader.matrix
        codes = codes.rebased(gpu.rebased, *loader.stored(row, k)) if rebases else codes
        frags = _my_share(size // len(codes.layout.columns))
        return [(exists, _fetch_frag(loader, codes, row, k, into, i)) for i, exists in frags]

    matrix = loader.matrix.rebased(gpu.rebased, row, k) if rebases else loader.matrix
    dense, axis = replace(loader, matrix=matrix), into.axis
    length = min(16 // matrix.start.type.size, 32 // type.size, into.shape[axis])
    length = 1 if cp_async and not matrix.kind.aligned else length
    vectors = [(into.vector_origin(i, length), exists) for i, exists in _my_share(size // length)]

    def load(i: Value, j: Value) -> Callable[[], None]:
        bits = dense.fetch(row + i, k + j, length, axis)
        return lambda: into.at(i, j).store(dense.values(bits, row + i, k + j, axis, type))

    if not cp_async:
        return [(exists, load(*origin)) for origin, exists in vectors]
    for (i, j), exists in vectors:
        with when(exists):
            inside = (row + i < matrix.shape[0]) & (k + j < matrix.shape[1])
            gpu.cp_async(into.at(i, j), matrix.at(row + i, k + j), length * type.size, inside)
    return []


def _my_share(count: int) -> Iterator[tuple[Value, Value]]:
    """Gives this thread's indices below `count`, and whether each exists."""
    for first in range(0, count, current().threads):
        yield minimum(thread() + first, count - 1), thread() + first < count


def _fetch_frag(
    loader: PackedLoader, codes: PackedMatrix, row: Value, k: Value, into: SmemTile, index: Value
) -> Callable[[], None]:
    matrix, layout = loader.matrix, loader.matrix.layout
    (top, left), (height, _) = loader.stored(row, k), loader.stored(*into.shape)
    frag, line = index % layout.frags, index // layout.frags
    i, j = line % height, line // height * layout.tile_k
    words = Variable(0, matrix.words_type)
    with when((top + i < matrix.shape[0]) & (left + j < matrix.shape[1])):
        words.value = codes.load_words(top + i, left + j, frag)
    scales = matrix.load_scales(top + i, left + j, frag)

    def store() -> None:
        columns = left + j + frag * layout.frag_step + constant(layout.columns, i32)
        ks = loader.stored(top + i, columns)[1]
        values = loader.with_scales_along_k(loader.values(words.value, scales), top + i)
        values = loader.without_padding(values, ks)
        for at, slots in matrix.runs(j, frag, 16 // values.type.element.size):
            into.at(*loader.stored(i, at)).store(values[slots])

    return store
