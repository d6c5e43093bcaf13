"""Kernels that copy, pack, unpack and dequantize, each as the work of the thread at an index.

They read "x" and write "y"; one of the two may be quantized.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.common.bits import move_bits
from anygemm.common.dense import DenseMatrix, Extents, batch_digits, matrix_start
from anygemm.common.header import note_frags, note_not_finite
from anygemm.common.numbers import PART_TYPES, narrow, widen
from anygemm.common.packed import PackedMatrix
from anygemm.formats import NumberType
from anygemm.formats.dtypes import DType
from anygemm.formats.format import Plane
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument, pointer_argument
from anygemm.lang.types import f32, f64, i32, u8, u32
from anygemm.lang.values import Value, ceil_div, where
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import DenseKind

COPY_BYTES = 16
REPACK_CODES = 32

Fragment = tuple[Value, Value, Value]
"""A stored row, its tile's first column, and the fragment's number."""


class ConversionKind(NamedTuple):
    """The static description of a conversion, for which its kernels are compiled."""

    dense: DenseKind
    layout: Layout
    batch_rank: int

    def dense_matrix(self, name: str, matrix: Value, extents: Extents | None = None) -> DenseMatrix:
        batch = batch_digits(matrix, self.batch_rank)
        return DenseMatrix.declare(name, self.dense, extents or shape(), batch)

    def packed_matrix(self, name: str, matrix: Value) -> PackedMatrix:
        batch = batch_digits(matrix, self.batch_rank)
        return PackedMatrix.declare(name, self.layout, shape(), batch)

    def matrices(self, matrix: Value) -> tuple[DenseMatrix, PackedMatrix]:
        """Declares a dense "x" and a quantized "y", at that index in the batch."""
        return self.dense_matrix("x", matrix), self.packed_matrix("y", matrix)


def shape() -> Extents:
    return argument("rows", i32), argument("columns", i32)


def grid_shape() -> Extents:
    return argument("grid_rows", i32), argument("grid_columns", i32)


def digits(index: Value, *sizes: Value | int) -> list[Value]:
    """Splits an index into mixed-radix digits, lowest first. The last is what is left."""
    found = []
    for size in sizes:
        found.append((index % size).to(i32))
        index //= size
    return [*found, index]


def find_chunk(index: Value, block_k: int) -> tuple[Value, Value, Value]:
    """Gives the matrix, first row and first column of a chunk: `block_k` columns of a panel."""
    rows, columns = shape()
    chunk, panel, matrix = digits(index, ceil_div(columns, block_k), ceil_div(rows, PANEL))
    return matrix, panel * PANEL, chunk * block_k


def find_block(index: Value, grid: str) -> tuple[Value, Value, Value]:
    """Gives the matrix, row and column of a block of scales, in "grid" or in "padded_grid"."""
    sizes = argument(f"{grid}_columns", i32), argument(f"{grid}_rows", i32)
    column, row, matrix = digits(index, *sizes)
    return matrix, row, column


def _find_frag(index: Value, layout: Layout) -> tuple[Value, Value, Value, Value]:
    """Gives a matrix, row, tile column and fragment, so that neighbours get adjoining words."""
    frag, row, tile = digits(index, layout.frags, PANEL)
    matrix, top, column = find_chunk(tile, layout.tile_k)
    return matrix, top + row, column, frag


def clear(index: Value) -> None:
    pointer_argument("y", u32)[index] = 0


def copy(
    index: Value, source: DenseKind, target: DenseKind, batch_rank: int, gathers: bool
) -> None:
    axis, count = target.axis, max(COPY_BYTES // source.dtype.itemsize, 1)
    along, across, matrix = digits(index, ceil_div(shape()[axis], count), shape()[1 - axis])
    batch = batch_digits(matrix, batch_rank)
    at = (across, along * count) if axis == COLUMNS else (along * count, across)
    x = DenseMatrix.declare("x", source, shape(), batch)
    bits = (x.gathered("x_rows") if gathers else x).load(*at, count, axis)
    if source.dtype != target.dtype:
        bits = narrow(widen(bits, source.dtype, f32), target.dtype)
    DenseMatrix.declare("y", target, shape(), batch).store(*at, bits, axis)


def repack(
    index: Value, kinds: tuple[DenseKind, DenseKind], bits: tuple[int, int], rank: int
) -> None:
    """Copies a run of codes from a stream with `bits[0]` for each to one with `bits[1]`."""
    rows, columns = shape()
    run, row, matrix = digits(index, ceil_div(columns, REPACK_CODES), rows)
    batch = batch_digits(matrix, rank)
    source, target = (
        DenseMatrix.declare(name, kind, (rows, ((columns.to(u32) * n + 7) // 8).to(i32)), batch)
        for name, kind, n in zip("xy", kinds, bits, strict=True)
    )
    old, new = (REPACK_CODES * n // 8 for n in bits)
    words = source.load(row, run * old, old, COLUMNS).view(u32)
    every = ((code, bit) for code in range(REPACK_CODES) for bit in range(min(bits)))
    moves = [(divmod(c * bits[0] + b, 32), divmod(c * bits[1] + b, 32)) for c, b in every]
    target.store(row, run * new, move_bits(words, moves, new // 4).view(u8), COLUMNS)


def store_entries(index: Value, conversion: ConversionKind, plane: Plane) -> None:
    """Copies one block's entry, such as its scale, to a plane's padded grid."""
    grid, (matrix, row, column) = grid_shape(), find_block(index, "padded_grid")
    code = conversion.dense_matrix("x", matrix, grid).load(row, column, 1, COLUMNS)
    conversion.packed_matrix("y", matrix).entry_pointer(plane, row, column).store(code)


def load_entries(index: Value, conversion: ConversionKind, plane: Plane) -> None:
    grid, (matrix, row, column) = grid_shape(), find_block(index, "grid")
    code = conversion.packed_matrix("x", matrix).entry_pointer(plane, row, column).load()
    conversion.dense_matrix("y", matrix, grid).write(row, column, code, COLUMNS)


def store_codes(index: Value, conversion: ConversionKind) -> None:
    """Packs one fragment, whose scales are in place already."""
    matrix, row, column, frag = _find_frag(index, conversion.layout)
    source, target = conversion.matrices(matrix)
    codes = target.gather(lambda at, n: source.load(row, at, n, COLUMNS), column, frag).to(u32)
    target.store_codes(row, column, frag, codes)
    note_frags(target, [(codes, target.load_scales(row, column, frag))])
    note_not_finite(target, codes)


def load_codes(index: Value, conversion: ConversionKind) -> None:
    matrix, row, column, frag = _find_frag(index, conversion.layout)
    source = conversion.packed_matrix("x", matrix)
    codes = source.codes(source.load_words(row, column, frag)).to(u8)
    _scatter(source, conversion.dense_matrix("y", matrix), row, column, frag, codes)


def dequantize(
    index: Value, conversion: ConversionKind, block_scales: bool, tensor_scale: bool
) -> None:
    """Decodes one fragment. A product that applies either kind of scale itself leaves it out."""
    matrix, row, column, frag = _find_frag(index, conversion.layout)
    source = conversion.packed_matrix("x", matrix)
    values = _values(source, (row, column, frag), conversion.dense, block_scales, tensor_scale)
    _scatter_values(source, conversion.dense_matrix("y", matrix), (row, column, frag), values)


def take(index: Value, conversion: ConversionKind, dtype: DType, rank: int) -> None:
    """Decodes one fragment of a chosen row. A row that is not there gives NaN."""
    (rows, columns), layout, count = shape(), conversion.layout, argument("taken_count", i32)
    frag, tile, place = (
        x.to(i32) for x in digits(index, layout.frags, ceil_div(columns, layout.tile_k))
    )
    number = matrix_start("taken", batch_digits(place, rank)).cast(PART_TYPES[dtype]).load()
    number = where(number < 0, number + rows, number)
    exists, column = (number >= 0) & (number < rows), tile * layout.tile_k
    source = conversion.packed_matrix("x", index)
    values = _values(source, (where(exists, number, 0).to(i32), column, frag), conversion.dense)
    target = conversion.dense_matrix("y", index, (count, columns))
    _scatter_values(source, target, (place, column, frag), where(exists, values, math.nan))


def _values(
    source: PackedMatrix,
    at: Fragment,
    dense: DenseKind,
    block_scales: bool = True,
    tensor_scale: bool = True,
) -> Value:
    format, words, scales = source.format, source.load_words(*at), source.load_scales(*at)
    tensor_scale &= bool(format.tensor_scale)
    if block_scales:
        short = isinstance(format.scale, NumberType) and dense.dtype.itemsize <= 4
        values = source.exact_values(words, scales, f32 if short and not tensor_scale else f64)
    else:
        values = source.slot_entries(scales, in_range=False).elements(source.codes(words))
    return values * source.tensor_scales(at[0]) if tensor_scale else values


def _scatter_values(source: PackedMatrix, target: DenseMatrix, at: Fragment, values: Value) -> None:
    if source.format.permuted:
        target = target.permuted(COLUMNS, source.permutation())
    _scatter(source, target, *at, narrow(values, target.kind.dtype))


def _scatter(
    source: PackedMatrix, target: DenseMatrix, row: Value, column: Value, frag: Value, bits: Value
) -> None:
    for at, slots in source.runs(column, frag, len(bits)):
        target.store(row, at, bits[slots], COLUMNS)
