"""Lane layouts: which lane of a wave holds which element of a tile, as data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from anygemm.lang.values import Value

ROWS, COLUMNS = 0, 1

Number = TypeVar("Number", int, Value)


class Mode(NamedTuple):
    """A layout mode, as in CuTe: `size` coordinates, `rows` and `columns` apart in the tile."""

    size: int
    rows: int = 0
    columns: int = 0


@dataclass(frozen=True)
class LaneLayout:
    """Maps a lane and a slot, which is a position in the lane's fragment, to a row and column.

    Each index is split over its modes, fastest first, and their offsets add up. A mode with no
    stride duplicates elements.
    """

    lanes: tuple[Mode, ...]
    slots: tuple[Mode, ...]

    @property
    def shape(self) -> tuple[int, int]:
        modes = self.lanes + self.slots
        return (
            1 + sum((mode.size - 1) * mode.rows for mode in modes),
            1 + sum((mode.size - 1) * mode.columns for mode in modes),
        )

    @property
    def lane_count(self) -> int:
        return math.prod(mode.size for mode in self.lanes)

    @property
    def slot_count(self) -> int:
        return math.prod(mode.size for mode in self.slots)

    @property
    def run(self) -> tuple[int, int]:
        """The number of consecutive slots that hold adjacent elements, and the axis they lie on."""
        first = self.slots[0] if self.slots else Mode(1)
        if first.rows + first.columns != 1:
            return 1, COLUMNS
        return first.size, ROWS if first.rows else COLUMNS

    def origin(self, lane: Number) -> tuple[Number, Number]:
        """The row and column of a lane's first slot."""
        return _place(lane, self.lanes)

    def offset(self, slot: int) -> tuple[int, int]:
        """The row and column of a slot, relative to its lane's origin."""
        return _place(slot, self.slots)

    def runs(self) -> list[tuple[int, int]]:
        """The offset of the first slot of each run of adjacent elements."""
        return [self.offset(slot) for slot in range(0, self.slot_count, self.run[0])]

    def places(self) -> list[list[tuple[int, int]]]:
        """The row and column of every element, indexed as [lane][slot]."""
        offsets = [self.offset(slot) for slot in range(self.slot_count)]
        origins = (self.origin(lane) for lane in range(self.lane_count))
        return [[(row + i, column + j) for i, j in offsets] for row, column in origins]

    def transposed(self) -> LaneLayout:
        def swap(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(Mode(size, columns, rows) for size, rows, columns in modes)

        return LaneLayout(swap(self.lanes), swap(self.slots))


def _place(index: Number, modes: tuple[Mode, ...]) -> tuple[Number, Number]:
    row = column = index * 0
    for mode in modes:
        row += index % mode.size * mode.rows
        column += index % mode.size * mode.columns
        index //= mode.size
    return row, column
