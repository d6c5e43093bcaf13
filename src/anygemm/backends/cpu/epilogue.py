"""A task's running sums. They wait in scratch between blocks of K, a register tile at a time."""

from __future__ import annotations

from anygemm.backends.cpu.instructions import prefetch
from anygemm.common.scheduler import Tile
from anygemm.lang.control import loop, otherwise, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import Pointer, shared
from anygemm.lang.types import Type, i32, u32
from anygemm.lang.values import Index, Value, round_up

CACHE_LINE = 64


class Sums:
    def __init__(
        self, vector: Type, whole: bool, registers: tuple[int, int], limit: tuple[int, int]
    ) -> None:
        """`registers` is a register tile's rows and vectors; `limit`, a task's rows and columns.

        Integer products are `whole`: each block is exact in float32, and they add up in int32.
        """
        self.vector, self.whole = vector, whole
        self.rows, self.vectors = registers
        self.columns = self.vectors * vector.length
        self._band = self.rows * round_up(limit[1], self.columns)
        count = self._band * -(-limit[0] // self.rows)
        self._start = shared(u32 if whole else vector.element, count, align=CACHE_LINE)

    def prefetch(self, row: Index, column: Index) -> None:
        first = self._at(row, column)
        for offset in range(0, self.rows * self.vectors * self.vector.size, CACHE_LINE):
            prefetch(first.advance(offset), level=2)

    def add(self, row: Index, column: Index, acc: list[list[Value]], is_first: Value) -> None:
        first, lanes = self._at(row, column), self.vector.length
        values = [x for line in acc for x in line]
        values = [x.to(i32).view(u32) if self.whole else x for x in values]
        with when(is_first):
            for i, x in enumerate(values):
                first[i * lanes] = x
        with otherwise():
            for i, x in enumerate(values):
                first[i * lanes] = (first + i * lanes).load(lanes) + x

    def finish(self, tile: Tile, held_at: Index, row: Value, rows: Value, columns: Value) -> None:
        """Writes some rows of one band of register tiles to D."""
        epilogue, lanes = tile.epilogue(), self.vector.length
        with loop(0, rows) as i, loop(0, columns, lanes) as j:
            within = i * self.columns + j % self.columns
            x = (self._at(held_at, j - j % self.columns) + within).load(lanes)
            epilogue.store(
                tile.row + row + i, tile.column + j, x.view(i32) if self.whole else x, COLUMNS
            )

    def _at(self, row: Index, column: Index) -> Pointer:
        return self._start + (row // self.rows * self._band + column * self.rows)
