"""Loads 16-bit A through a buffer that starts at the tile's corner, however large the matrix."""

from __future__ import annotations

from anygemm.backends.amd.isa.buffers import OUTSIDE, Buffer
from anygemm.common.loaders import DenseLoader
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scheduler import Tile
from anygemm.lang import COLUMNS, Index, Value, i32, where


class ALoader:
    """A tile's rows of A, from `k` on."""

    VECTOR = 8
    """The elements in one load, which are 16 bytes."""

    def __init__(self, tile: Tile, k: Value) -> None:
        assert isinstance(tile.a, DenseLoader)
        matrix = tile.a.matrix
        self._matrix = matrix
        self._buffer = None if matrix.permutations else Buffer.over(matrix.at(tile.row, k))
        self._type, self._row_bytes = PART_TYPES[matrix.kind.dtype], matrix.strides[0].to(i32)
        self._origin, self._shape = (tile.row, k), (tile.stop_row - tile.row, tile.k_stop - k)

    def load(self, row: Value, column: Index) -> Value:
        """Gives one vector, or zeros outside the matrix."""
        if self._buffer is None:  # Gathered rows may lie too far apart for one buffer.
            at = self._origin[0] + row, self._origin[1] + column
            return self._matrix.load(*at, self.VECTOR, COLUMNS).view(self._type)
        offset = row * self._row_bytes + column * self._type.size
        inside = (row < self._shape[0]) & (column < self._shape[1])
        return self._buffer.load(self._type.x(self.VECTOR), where(inside, offset, OUTSIDE))
