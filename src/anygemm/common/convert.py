"""Kernels that rearrange: each function is one thread's work, given its index.

They read "x" and write "y"; one of the two may be quantized.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from anygemm.common.bits import move_bits
from anygemm.common.dense import DenseMatrix, Extents, batch_digits
from anygemm.common.numbers import decode, decode_scale, is_not_finite, narrow, widen
from anygemm.common.packed import PackedMatrix, header
from anygemm.formats import FixedPointType, Format, NumberType
from anygemm.lang.control import when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.math import exponent_of
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.types import f32, f64, i32, u8, u32
from anygemm.lang.values import Value, ceil_div, fold, maximum, where
from anygemm.problem.layout import EXPONENT_ORIGIN, NOT_FINITE, PANEL, Layout
from anygemm.problem.operand import DenseKind

COPY_BYTES = 16
REPACK_CODES = 32


class ConversionKind(NamedTuple):
    """What such a kernel is compiled for."""

    dense: DenseKind
    layout: Layout
    batch_rank: int

    def matrices(self, number: Value) -> tuple[DenseMatrix, PackedMatrix]:
        """A dense "x" and a quantized "y", at that place in the batch."""
        batch = batch_digits(number, self.batch_rank)
        source = DenseMatrix.declare("x", self.dense, shape(), batch)
        return source, PackedMatrix.declare("y", self.layout, shape(), batch)


class Frag(NamedTuple):
    matrix: Value
    batch: list[Value]
    row: Value
    column: Value
    """Its tile's."""
    number: Value


def shape() -> Extents:
    return argument("rows", i32), argument("columns", i32)


def digits(index: Value, *sizes: Value | int) -> list[Value]:
    """Lowest first. The last is what is left."""
    found = []
    for size in sizes:
        found.append((index % size).to(i32))
        index //= size
    return [*found, index]


def find_frag(index: Value, conversion: ConversionKind) -> Frag:
    """Padding has fragments too. Neighbouring threads get neighbouring words."""
    layout, (rows, columns) = conversion.layout, shape()
    sizes = layout.frags, PANEL, ceil_div(columns, layout.tile_k), ceil_div(rows, PANEL)
    number, row, tile, panel, matrix = digits(index, *sizes)
    batch = batch_digits(matrix, conversion.batch_rank)
    return Frag(matrix, batch, panel * PANEL + row, tile * layout.tile_k, number)


def raise_to(place: Pointer, x: Value) -> None:
    """An atomic maximum. A plain look comes first, since most of them change nothing."""
    with when(x > place.load()):
        place.atomic("max", x)


def note_frags(target: PackedMatrix, frags: Sequence[tuple[Value, Value]]) -> None:
    """Widens the header's range of exponents to take in these codes and their scales."""
    groups = [_padded_to_power_of_two(slots) for slots in target.layout.scale_groups]
    found = [
        header_words(fold(or_, codes[slots]), scale, target.format)
        for codes, scales in frags
        for slots, scale in zip(groups, scales, strict=True)
    ]
    raise_header(target, [reduce(maximum, candidates) for candidates in zip(*found, strict=True)])


def raise_header(target: PackedMatrix, words: Iterable[Value]) -> None:
    for i, word in enumerate(words):
        raise_to(header(target.name) + i, word.to(u32))


def header_words(any_code: Value, scales: Value, format: Format) -> tuple[Value, Value]:
    """The least that the header may hold for blocks, given the OR of each one's codes."""
    mask = 0xFF if isinstance(format.element, FixedPointType) else format.element.magnitude_mask
    sizes = abs(decode_scale(scales, format.scale))
    # Every subnormal counts as 2**-127, which is out of the ordinary already.
    exponents = exponent_of(sizes)
    low = where((any_code & mask != 0) & (sizes > 0), EXPONENT_ORIGIN - exponents, 0)
    return low, where(sizes != sizes, NOT_FINITE, exponents) + EXPONENT_ORIGIN


def clear(index: Value) -> None:
    pointer_argument("y", u32)[index] = 0


def copy(index: Value, source: DenseKind, target: DenseKind, batch_rank: int) -> None:
    axis, count = target.axis, max(COPY_BYTES // source.dtype.itemsize, 1)
    along, across, matrix = digits(index, ceil_div(shape()[axis], count), shape()[1 - axis])
    batch = batch_digits(matrix, batch_rank)
    at = (across, along * count) if axis == COLUMNS else (along * count, across)
    bits = DenseMatrix.declare("x", source, shape(), batch).load(*at, count, axis)
    if source.dtype != target.dtype:
        bits = narrow(widen(bits, source.dtype, f32), target.dtype)
    DenseMatrix.declare("y", target, shape(), batch).store(*at, bits, axis)


def repack(
    index: Value, kinds: tuple[DenseKind, DenseKind], bits: tuple[int, int], rank: int
) -> None:
    """Rows of codes, from a stream with `bits[0]` for each to one with `bits[1]`."""
    rows, columns = shape()
    piece, row, matrix = digits(index, ceil_div(columns, REPACK_CODES), rows)
    batch = batch_digits(matrix, rank)
    source, target = (
        DenseMatrix.declare(name, kind, (rows, ((columns.to(u32) * n + 7) // 8).to(i32)), batch)
        for name, kind, n in zip("xy", kinds, bits, strict=True)
    )
    old, new = (REPACK_CODES * n // 8 for n in bits)
    words = source.load(row, piece * old, old, COLUMNS).view(u32)
    every = ((code, bit) for code in range(REPACK_CODES) for bit in range(min(bits)))
    moves = [(divmod(c * bits[0] + b, 32), divmod(c * bits[1] + b, 32)) for c, b in every]
    target.store(row, piece * new, move_bits(words, moves, new // 4).view(u8), COLUMNS)


def store_scales(index: Value, conversion: ConversionKind) -> None:
    """One block of the padded grid."""
    grid = argument("grid_rows", i32), argument("grid_columns", i32)
    padded = argument("padded_grid_columns", i32), argument("padded_grid_rows", i32)
    column, row, matrix = digits(index, *padded)
    batch = batch_digits(matrix, conversion.batch_rank)
    code = DenseMatrix.declare("x", conversion.dense, grid, batch).load(row, column, 1, COLUMNS)
    PackedMatrix.declare("y", conversion.layout, shape(), batch).scale_pointer(row, column).store(
        code
    )


def load_scales(index: Value, conversion: ConversionKind) -> None:
    grid = argument("grid_rows", i32), argument("grid_columns", i32)
    column, row, matrix = digits(index, grid[1], grid[0])
    batch = batch_digits(matrix, conversion.batch_rank)
    code = (
        PackedMatrix.declare("x", conversion.layout, shape(), batch)
        .scale_pointer(row, column)
        .load()
    )
    DenseMatrix.declare("y", conversion.dense, grid, batch).write(row, column, code, COLUMNS)


def store_codes(index: Value, conversion: ConversionKind) -> None:
    """The scales are in place already."""
    _, batch, row, column, frag = find_frag(index, conversion)
    source = DenseMatrix.declare("x", conversion.dense, shape(), batch)
    target = PackedMatrix.declare("y", conversion.layout, shape(), batch)
    element = target.format.element
    codes = target.gather(lambda at, n: source.load(row, at, n, COLUMNS), column, frag).to(u32)
    target.store_codes(row, column, frag, codes)
    note_frags(target, [(codes, target.load_scales(row, column, frag))])
    if element.nan_code is not None:
        high = where(is_not_finite(codes, element), NOT_FINITE + EXPONENT_ORIGIN, 0)
        raise_to(header("y") + 1, fold(maximum, high).to(u32))


def load_codes(index: Value, conversion: ConversionKind) -> None:
    _, batch, row, column, frag = find_frag(index, conversion)
    source = PackedMatrix.declare("x", conversion.layout, shape(), batch)
    codes = source.codes(source.load_words(row, column, frag)).to(u8)
    _scatter(
        source, DenseMatrix.declare("y", conversion.dense, shape(), batch), row, column, frag, codes
    )


def dequantize(
    index: Value, conversion: ConversionKind, block_scales: bool, tensor_scale: bool
) -> None:
    """A product that applies either kind of scale itself leaves it out."""
    _, batch, row, column, frag = find_frag(index, conversion)
    source = PackedMatrix.declare("x", conversion.layout, shape(), batch)
    format, words = source.format, source.load_words(row, column, frag)
    tensor_scale &= format.tensor_scale
    if block_scales:
        short = isinstance(format.scale, NumberType) and conversion.dense.dtype.itemsize <= 4
        type = f32 if short and not tensor_scale else f64
        values = source.exact_values(words, source.load_scales(row, column, frag), type)
    else:
        values = decode(source.codes(words), format.element)
    if tensor_scale:
        values *= source.tensor_scale().load().to(f64)
    target = DenseMatrix.declare("y", conversion.dense, shape(), batch)
    _scatter(source, target, row, column, frag, narrow(values, conversion.dense.dtype))


def _scatter(
    source: PackedMatrix, target: DenseMatrix, row: Value, column: Value, frag: Value, bits: Value
) -> None:
    for at, slots in source.runs(column, frag, len(bits)):
        target.store(row, at, bits[slots], COLUMNS)


def _padded_to_power_of_two(slots: list[int]) -> list[int]:
    return (slots * 2)[: 1 << (len(slots) - 1).bit_length()]
