"""Which group, and which rows, each tile of a grouped product has.

Tiles are numbered group by group, and those of the spare rows come last. With a few groups, each
tile scans their sizes itself. With more, that would take time quadratic in their number, so one
scan writes a table, the schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add
from typing import NamedTuple

from anygemm.common.dense import matrix_start
from anygemm.common.numbers import PART_TYPES
from anygemm.formats.dtypes import DType
from anygemm.lang import (
    Index,
    Value,
    Variable,
    argument,
    ceil_div,
    current,
    i32,
    i64,
    lane,
    loop,
    maximum,
    minimum,
    vector,
    when,
    where,
)
from anygemm.lang.threads import from_lane, running_totals, uniform
from anygemm.lang.values import as_value, clamp
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import DenseKind, Kind

ENTRY_BYTES = 16
"""A tile's entry in a schedule is its `GroupTile`."""


class GroupTile(NamedTuple):
    group: Value
    """It is -1 for the rows that no group has, which give zeros."""
    row: Value
    """The tile's first row. Alignment may put that before the group's."""
    first: Value
    stop: Value


class Groups(NamedTuple):
    """The groups of the rows from `first_row` on. Sizes that overrun those rows are cut short."""

    size: Callable[[Value], Value]
    number: Value
    rows: Value
    first_row: Index = 0

    @classmethod
    def declare(cls, dtype: DType) -> Groups:
        sizes, stride = (
            matrix_start("sizes", []).cast(PART_TYPES[dtype]),
            argument("sizes_stride1", i64),
        )
        extents = (argument(name, i32) for name in ("batch0", "m", "first_row"))
        return cls(lambda group: sizes.advance(group * stride).load(), *extents)


def row_alignment(a: Kind) -> int:
    """A tile's first row is a multiple of this, even where a group's is not."""
    if isinstance(a, DenseKind):
        return 16 // a.dtype.itemsize if a.aligned and a.axis == 0 else 1
    return a.layout.tile_k if a.transposed else PANEL


def find(groups: Groups, tile_row: Value, block_m: Index, alignment: int) -> GroupTile:
    """Scans for one tile. All lanes of a wave must take part."""
    scan, found = _Scan(groups, block_m, alignment), [Variable(0) for _ in range(4)]
    with scan.each_group() as (mine, before, through):
        lanes_before = _of_lane(running_totals((through <= tile_row).to(i32), add), -1)
        with when((scan.tiles.value <= tile_row) & (lanes_before < current().target.wave_size)):
            for field, x in zip(found, scan.tile(mine, tile_row - before), strict=True):
                field.value = _of_lane(x, lanes_before)
    with when(tile_row >= scan.tiles.value):
        for field, x in zip(found, scan.spare_tile(tile_row), strict=True):
            field.value = x
    return GroupTile(*(field.value for field in found))


def look_up(tile_row: Value) -> GroupTile:
    entry = (matrix_start("schedule", []).cast(i32) + 4 * tile_row).load(4)
    return GroupTile(*map(uniform, entry))


def of_row(groups: Groups, row: Value) -> GroupTile:
    """Gives the tile of one row, whose group stands where a size otherwise would."""
    group = checked(groups.size(groups.first_row + row), groups.number, -1)
    return GroupTile(uniform(group), row, row, row + 1)


def checked(group: Value, number: Value, otherwise: Index) -> Value:
    return where((group >= 0) & (group < number), group.to(i32), otherwise)


def write_schedule(groups: Groups, name: str, alignment: int) -> None:
    """One wave writes the schedule of that name."""
    block_m, count = (argument(f"{name}_{field}", i32) for field in ("block_m", "tiles"))
    table, scan = matrix_start(name, []).cast(i32), _Scan(groups, block_m, alignment)
    with scan.each_group() as (mine, before, through), loop(before, through) as tile_row:
        table[4 * tile_row] = vector(scan.tile(mine, tile_row - before))
    with loop(scan.tiles.value + lane(), count, current().target.wave_size) as tile_row:
        table[4 * tile_row] = vector(scan.spare_tile(tile_row))


class _Scan:
    """Running totals of rows and of tiles, over a wave's worth of groups at a time."""

    def __init__(self, groups: Groups, block_m: Index, alignment: int) -> None:
        self._groups, self._block_m, self._alignment = groups, block_m, alignment
        self._rows, self.tiles = Variable(0), Variable(0)

    @contextmanager
    def each_group(self) -> Iterator[tuple[GroupTile, Value, Value]]:
        """Gives each lane a group's first tile, and the number of tiles before and through it."""
        groups, limit = self._groups, self._groups.first_row + self._groups.rows

        def add_rows(a: Value, b: Value) -> Value:
            return minimum(a + b, limit)

        with loop(0, groups.number, current().target.wave_size) as base:
            group = base + lane()
            size = clamp(groups.size(minimum(group, groups.number - 1)), 0, limit).to(i32)
            end = add_rows(
                self._rows.value, running_totals(where(group < groups.number, size, 0), add_rows)
            )
            begin = where(lane() == 0, self._rows.value, from_lane(end, maximum(lane() - 1, 0)))
            first = self._first_tile(group, begin, end)
            tiles = where(
                first.stop > first.first, ceil_div(first.stop - first.row, self._block_m), 0
            )
            through = self.tiles.value + running_totals(tiles, add)
            yield first, through - tiles, through
            self._rows.value, self.tiles.value = _of_lane(end, -1), _of_lane(through, -1)

    def tile(self, first: GroupTile, number: Value) -> GroupTile:
        return first._replace(row=first.row + number * self._block_m)

    def spare_tile(self, tile_row: Value) -> GroupTile:
        """The scan must be over."""
        limit = self._groups.first_row + self._groups.rows
        return self.tile(
            self._first_tile(as_value(-1), self._rows.value, limit), tile_row - self.tiles.value
        )

    def _first_tile(self, group: Value, begin: Value, end: Value) -> GroupTile:
        first, stop = (maximum(row - self._groups.first_row, 0) for row in (begin, end))
        return GroupTile(group, first // self._alignment * self._alignment, first, stop)


def _of_lane(x: Value, source: Index) -> Value:
    return uniform(from_lane(x, source & current().target.wave_size - 1))
