"""Copies a block of an operand into scratch. This swallows every stride, type and format."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anygemm.backends.cpu.decode import StoredTile
from anygemm.backends.cpu.instructions import prefetch
from anygemm.common.loaders import ComplexLoader, DenseLoader, Loader, PackedLoader
from anygemm.lang.control import loop, otherwise, when
from anygemm.lang.layouts import COLUMNS, ROWS
from anygemm.lang.memory import Pointer
from anygemm.lang.types import Type
from anygemm.lang.values import Index, Value, minimum, round_up, transpose
from anygemm.problem.layout import PANEL

Pair = tuple[Value, Value]
LINES_AHEAD = 2


class Buffer(NamedTuple):
    """Its sides must be multiples of 32, since whole vectors and tiles are written."""

    at: Callable[[Index, Index], Pointer]
    """By row and k."""
    axis: int
    """Along which a vector is contiguous."""
    type: Type
    """One vector."""


def pack(factor: Loader, origin: Pair, size: Pair, buffer: Buffer) -> None:
    """What lies outside the operand is zero."""
    if isinstance(factor, PackedLoader):
        _decode_tiles(factor, origin, size, buffer)
    elif factor.axis == buffer.axis:
        _copy_lines(factor, origin, (0, 0), size, buffer)
    else:
        _turn_squares(factor, origin, size, buffer)


def _pair(along: Index, across: Index, axis: int) -> tuple[Index, Index]:
    """As (row, k)."""
    return (along, across) if axis == ROWS else (across, along)


def _prefetch(factor: DenseLoader, origin: Pair, place: tuple[Index, Index]) -> None:
    """A line is too short for the hardware to do it."""
    if factor.matrix.kind.contiguous and not isinstance(factor, ComplexLoader):
        prefetch(factor.matrix.at(origin[0] + place[0], origin[1] + place[1]), level=2)


def _copy_lines(
    factor: DenseLoader, origin: Pair, start: tuple[Index, Index], stop: Pair, buffer: Buffer
) -> None:
    axis, lanes = buffer.axis, buffer.type.length
    with loop(start[1 - axis], stop[1 - axis]) as line, loop(start[axis], stop[axis], lanes) as at:
        row, k = _pair(at, line, axis)
        values = factor.load(origin[0] + row, origin[1] + k, lanes, axis, buffer.type.element)
        buffer.at(row, k).store(values)
        _prefetch(factor, origin, _pair(at, line + LINES_AHEAD, axis))


def _turn_squares(factor: DenseLoader, origin: Pair, size: Pair, buffer: Buffer) -> None:
    axis, side = factor.axis, buffer.type.length
    with loop(0, size[1 - axis], side) as across, loop(0, size[axis], side) as along:
        row, k = _pair(along, across, axis)
        stop = minimum(row + side, size[0]), minimum(k + side, size[1])
        if not factor.matrix.kind.contiguous:
            _copy_lines(factor, origin, (row, k), stop, buffer)
            return
        room = [extent - first for extent, first in zip(factor.shape, origin, strict=True)]
        with when((row + side <= room[0]) & (k + side <= room[1])):
            places = (_pair(along, across + line, axis) for line in range(side))
            type = buffer.type.element
            lines = [
                factor.load(origin[0] + i, origin[1] + j, side, axis, type, inside=True)
                for i, j in places
            ]
            for line in range(side, 2 * side):
                _prefetch(factor, origin, _pair(along, across + line, axis))
            for line, values in enumerate(transpose(lines)):
                buffer.at(*_pair(along + line, across, axis)).store(values)
        with otherwise():
            _copy_lines(factor, origin, (row, k), stop, buffer)


def _decode_tiles(factor: PackedLoader, origin: Pair, size: Pair, buffer: Buffer) -> None:
    lanes, span = buffer.type.length, factor.matrix.layout.tile_k
    (top, left), (rows, columns) = factor.stored(*origin), factor.stored(*size)
    # Rounding a size up must not lead into a panel or a tile that is not there.
    rows, columns = (
        minimum(rows, round_up(factor.matrix.shape[0], PANEL) - top),
        minimum(columns, factor.matrix.shape[1] - left),
    )
    lanes_lie_along = COLUMNS if factor.transposed else ROWS
    with loop(0, rows, lanes) as row, loop(0, columns, span) as column:
        tile = StoredTile(factor, top + row, left + column, lanes)
        decoded = (values for pair in range(span // 2) for values in tile.columns(pair))
        for first in range(0, span, lanes):
            square = (next(decoded).to(buffer.type) for _ in range(lanes))
            if lanes_lie_along == buffer.axis:
                for i, values in enumerate(square):
                    buffer.at(*factor.stored(row, column + first + i)).store(values)
            else:
                for i, values in enumerate(transpose(list(square))):
                    buffer.at(*factor.stored(row + i, column + first)).store(values)
