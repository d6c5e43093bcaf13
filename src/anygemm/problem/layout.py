"""How a quantized matrix lies in memory. It is private, and each back end picks its own.

    tensor = header | matrix | matrix | ...
    matrix = panels of codes | panels of scales | tensor scale

A panel is 16 rows, as tiles of `span` columns. One row of a tile is dealt out to
`fragments`: a fragment is the few words that one thread decodes. Padding is zero.
The arithmetic here works on Python's integers and on a kernel's alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from anygemm.caching import cached_property
from anygemm.formats import Format

PANEL = 16
HEADER_BYTES = 128
"""It starts with the range of the scales' exponents: see `Exponents`."""


class Exponents(NamedTuple):
    """floor(log2) of the least scale over codes that are not zero, and of the greatest scale.

    The header holds ORIGIN - low and ORIGIN + high, so both start at 0 and only ever rise.
    """

    low: Any
    high: Any

    @classmethod
    def from_header(cls, words: Any) -> Exponents:
        return cls(EXPONENT_ORIGIN - words[0], words[1] - EXPONENT_ORIGIN)


EXPONENT_ORIGIN = 256
NOT_FINITE = 1024
"""The `high` of a tensor that holds a NaN or an infinity."""


class Geometry(NamedTuple):
    """In bytes."""

    panel: int
    scale_panel: int
    scales_at: int
    tensor_scale_at: int
    matrix: int


@dataclass(frozen=True)
class Layout:
    """Each row of a tile is a bit stream, as `pack` gives; the rows take turns, a chunk each."""

    format: Format
    chunk_words: int = 1
    revision: int = 1
    """Programs that PyTorch exports hold these bytes. Older ones are read only to convert them."""

    tile_k: ClassVar[int] = 32
    frags: ClassVar[int] = 1
    frag_step: ClassVar[int] = 0
    """Columns from one fragment's first code to the next one's."""
    columns: ClassVar[tuple[int, ...]] = tuple(range(32))
    """Of each slot in a fragment, from its first."""

    def bit(self, slot: int, bit: int) -> int:
        """Where a code's bit is, among its fragment's words."""
        return slot * self.format.element.bits + bit

    def word_offset(self, row: Any, frag: Any, word: Any) -> Any:
        """Bytes from the start of the tile."""
        chunk, within = divmod(word, self.chunk_words)
        return ((chunk * PANEL + row) * self.chunk_words + within) * 4

    def chunk_offset(self, row: Any, column: Any) -> Any:
        """Bytes from the start of the panel, to the chunk that starts at that code."""
        word = column % self.tile_k * self.format.element.bits // 32
        chunks = word // self.chunk_words * self.word_offset(0, 0, self.chunk_words)
        return column // self.tile_k * self.tile_bytes + chunks + self.word_offset(row, 0, 0)

    def scale_index(self, row: Any, block: Any) -> Any:
        """Scales from the start of their panel."""
        return block * PANEL + row

    @property
    def words(self) -> int:
        """In a fragment."""
        return len(self.columns) * self.format.element.bits // 32

    @property
    def tile_bytes(self) -> int:
        return PANEL * self.tile_k * self.format.element.bits // 8

    @property
    def blocks_per_tile(self) -> int:
        """Along a row; 1 unless they fit it exactly."""
        length = self.format.block_length
        return 1 if self.tile_k % length else self.tile_k // length

    @cached_property
    def scale_groups(self) -> list[list[int]]:
        """The slots of a fragment that always share a scale."""
        granule = math.gcd(self.format.block_length, self.tile_k)
        groups: dict[tuple[int, ...], list[int]] = {}
        for slot, column in enumerate(self.columns):
            starts = (frag * self.frag_step for frag in range(self.frags))
            groups.setdefault(tuple((s + column) // granule for s in starts), []).append(slot)
        return list(groups.values())

    @property
    def run(self) -> int:
        """How many slots in a row hold neighbours."""
        breaks = (slot for slot, column in enumerate(self.columns) if slot != column)
        return next(breaks, len(self.columns))

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return _round_up(rows, PANEL), _round_up(columns, self.tile_k)

    def padded_grid(self, rows: int, columns: int) -> tuple[int, int]:
        grid_rows, grid_columns = self.format.scales_shape((rows, columns))
        return _round_up(grid_rows, PANEL), _round_up(grid_columns, self.blocks_per_tile)

    def geometry(self, rows: int, columns: int) -> Geometry:
        padded_rows, padded_columns = self.padded(rows, columns)
        grid_rows, grid_columns = self.padded_grid(rows, columns)
        panel = padded_columns // self.tile_k * self.tile_bytes
        scale_panel = grid_columns * PANEL * self.format.scale_dtype.itemsize
        scales_at = padded_rows // PANEL * panel
        end = scales_at + grid_rows // PANEL * scale_panel
        matrix = _round_up(end + 4 * self.format.tensor_scale, HEADER_BYTES)
        return Geometry(panel, scale_panel, scales_at, end, matrix)


def _round_up(x: int, multiple: int) -> int:
    return x + -x % multiple
