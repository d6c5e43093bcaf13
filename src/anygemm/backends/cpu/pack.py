"""Copies a block of an operand into scratch. This swallows every stride, type and format."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anygemm.backends.cpu.dequant import StoredTile
from anygemm.backends.cpu.isa import prefetch
from anygemm.common.loaders import ComplexLoader, DenseLoader, Loader, PackedLoader
from anygemm.lang import COLUMNS, ROWS, Pointer, Type, loop, otherwise, when
from anygemm.lang.values import Index, Value, minimum, round_up, transpose
from anygemm.problem.layout import PANEL

Pair = tuple[Value, Value]
LINES_AHEAD = 2


class Scratch(NamedTuple):
    """Scratch with sides that are multiples of 32, since whole vectors and tiles are written."""

    at: Callable[[Index, Index], Pointer]
    """Gives the address of a row and a k. Each `vector` is contiguous along `axis`."""
    axis: int
    vector: Type


def pack(loader: Loader, origin: Pair, size: Pair, buffer: Scratch) -> None:
    """Copies `size` rows and k from `origin`, with zeros for what lies outside the operand."""
    if isinstance(loader, PackedLoader):
        _dequantize_tiles(loader, origin, size, buffer)
    elif loader.axis == buffer.axis:
        _copy_lines(loader, origin, (0, 0), size, buffer)
    else:
        _transpose_squares(loader, origin, size, buffer)


def _pair(along: Index, across: Index, axis: int) -> tuple[Index, Index]:
    """Orders a position along and across `axis` as (row, k)."""
    return (along, across) if axis == ROWS else (across, along)


def _prefetch(loader: DenseLoader, origin: Pair, place: tuple[Index, Index]) -> None:
    """A line is too short for the hardware's prefetcher."""
    if loader.matrix.kind.contiguous and not isinstance(loader, ComplexLoader):
        prefetch(loader.matrix.at(origin[0] + place[0], origin[1] + place[1]), level=2)


def _copy_lines(
    loader: DenseLoader, origin: Pair, start: tuple[Index, Index], stop: Pair, buffer: Scratch
) -> None:
    axis, lanes = buffer.axis, buffer.vector.length
    with loop(start[1 - axis], stop[1 - axis]) as line, loop(start[axis], stop[axis], lanes) as at:
        row, k = _pair(at, line, axis)
        values = loader.load(origin[0] + row, origin[1] + k, lanes, axis, buffer.vector.element)
        buffer.at(row, k).store(values)
        _prefetch(loader, origin, _pair(at, line + LINES_AHEAD, axis))


def _transpose_squares(loader: DenseLoader, origin: Pair, size: Pair, buffer: Scratch) -> None:
    axis, side = loader.axis, buffer.vector.length
    with loop(0, size[1 - axis], side) as across, loop(0, size[axis], side) as along:
        row, k = _pair(along, across, axis)
        stop = minimum(row + side, size[0]), minimum(k + side, size[1])
        if not loader.matrix.kind.contiguous:
            _copy_lines(loader, origin, (row, k), stop, buffer)
            return
        room = [extent - first for extent, first in zip(loader.shape, origin, strict=True)]
        with when((row + side <= room[0]) & (k + side <= room[1])):
            places = (_pair(along, across + line, axis) for line in range(side))
            load = partial(loader.load, count=side, axis=axis, type=buffer.vector.element)
            lines = [load(origin[0] + i, origin[1] + j, inside=True) for i, j in places]
            for line in range(side, 2 * side):
                _prefetch(loader, origin, _pair(along, across + line, axis))
            for line, values in enumerate(transpose(lines)):
                buffer.at(*_pair(along + line, across, axis)).store(values)
        with otherwise():
            _copy_lines(loader, origin, (row, k), stop, buffer)


def _dequantize_tiles(loader: PackedLoader, origin: Pair, size: Pair, buffer: Scratch) -> None:
    lanes, tile_k = buffer.vector.length, loader.matrix.layout.tile_k
    (top, left), (rows, columns) = loader.stored(*origin), loader.stored(*size)
    # Rounding a size up must not lead into a panel or a tile that is not there.
    rows = minimum(rows, round_up(loader.matrix.shape[0], PANEL) - top)
    columns = minimum(columns, loader.matrix.shape[1] - left)
    lanes_lie_along = COLUMNS if loader.transposed else ROWS
    with loop(0, rows, lanes) as row, loop(0, columns, tile_k) as column:
        tile = StoredTile(loader, top + row, left + column, lanes)
        decoded = (values for pair in range(tile_k // 2) for values in tile.columns(pair))
        for first in range(0, tile_k, lanes):
            square = (next(decoded).to(buffer.vector) for _ in range(lanes))
            square = (loader.with_scales_along_k(x, top + row, lanes) for x in square)
            if lanes_lie_along == buffer.axis:
                for i, values in enumerate(square):
                    buffer.at(*loader.stored(row, column + first + i)).store(values)
            else:
                for i, values in enumerate(transpose(list(square))):
                    buffer.at(*loader.stored(row + i, column + first)).store(values)
