"""16-bit activations through a buffer that starts at a tile's corner, however large the matrix."""

from __future__ import annotations

from dataclasses import dataclass

from anygemm.backends.amd.buffers import OUTSIDE, Buffer
from anygemm.common.loaders import DenseLoader
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scheduler import Tile
from anygemm.lang import Index, Type, Value, i32, where


@dataclass(frozen=True, eq=False)
class Activations:
    buffer: Buffer
    type: Type
    row_bytes: Value
    rows: Value
    columns: Value

    LENGTH = 8

    @classmethod
    def at(cls, tile: Tile, k: Value) -> Activations:
        assert isinstance(tile.a, DenseLoader)
        matrix = tile.a.matrix
        buffer, type = Buffer.over(matrix.at(tile.row, k)), PART_TYPES[matrix.kind.dtype]
        return cls(
            buffer, type, matrix.strides[0].to(i32), tile.stop_row - tile.row, tile.k_stop - k
        )

    def load(self, row: Value, column: Index) -> Value:
        """16 bytes; zeros outside the matrix."""
        offset = row * self.row_bytes + column * self.type.size
        inside = (row < self.rows) & (column < self.columns)
        return self.buffer.load(self.type.x(self.LENGTH), where(inside, offset, OUTSIDE))
