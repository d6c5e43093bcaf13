"""Lane layouts: which lane of a wave holds which element of a tile, as data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from anygemm.lang.values import Value

ROWS, COLUMNS = 0, 1

Number = TypeVar("Number", int, Value)


class Mode(NamedTuple):
    """One digit of a mixed-radix index: it has `size` values, each a step through the tile."""

    size: int
    rows: int = 0
    columns: int = 0


@dataclass(frozen=True)
class LaneLayout:
    """An element's place is the sum of its lane's digits and its slot's, lowest digit first.

    A slot is a position in the lane's vector. A digit with no step duplicates elements.
    """

    lanes: tuple[Mode, ...]
    slots: tuple[Mode, ...]

    @property
    def shape(self) -> tuple[int, int]:
        digits = self.lanes + self.slots
        return (
            1 + sum((digit.size - 1) * digit.rows for digit in digits),
            1 + sum((digit.size - 1) * digit.columns for digit in digits),
        )

    @property
    def lane_count(self) -> int:
        return math.prod(digit.size for digit in self.lanes)

    @property
    def slot_count(self) -> int:
        return math.prod(digit.size for digit in self.slots)

    @property
    def run(self) -> tuple[int, int]:
        """How many slots in a row hold neighbours, and along which axis."""
        first = self.slots[0] if self.slots else Mode(1)
        if first.rows + first.columns != 1:
            return 1, COLUMNS
        return first.size, ROWS if first.rows else COLUMNS

    def origin(self, lane: Number) -> tuple[Number, Number]:
        """The row and column of a lane's first slot."""
        return _place(lane, self.lanes)

    def offset(self, slot: int) -> tuple[int, int]:
        """A slot's row and column from its lane's origin."""
        return _place(slot, self.slots)

    def runs(self) -> list[tuple[int, int]]:
        """The offset of each run."""
        return [self.offset(slot) for slot in range(0, self.slot_count, self.run[0])]

    def places(self) -> list[list[tuple[int, int]]]:
        """The row and column of every [lane][slot]."""
        offsets = [self.offset(slot) for slot in range(self.slot_count)]
        origins = (self.origin(lane) for lane in range(self.lane_count))
        return [[(row + i, column + j) for i, j in offsets] for row, column in origins]

    def transposed(self) -> LaneLayout:
        def swap(digits: tuple[Mode, ...]) -> tuple[Mode, ...]:
            return tuple(Mode(size, columns, rows) for size, rows, columns in digits)

        return LaneLayout(swap(self.lanes), swap(self.slots))


def _place(index: Number, digits: tuple[Mode, ...]) -> tuple[Number, Number]:
    row = column = index * 0
    for digit in digits:
        row += index % digit.size * digit.rows
        column += index % digit.size * digit.columns
        index //= digit.size
    return row, column
