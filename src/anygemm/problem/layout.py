"""How a quantized matrix lies in memory. It is private, and each back end picks its own.

    tensor   | header | matrix 0 | matrix 1 | ...
    matrix   | codes | scales | zero points | ...     the format's planes, one after another
    plane    | panel 0 | panel 1 | ...                a panel is 16 rows

             <- tile_k ->
            +------------+------------+--
    panel   |   tile 0   |   tile 1   | ...           each tile's bytes are contiguous
            +------------+------------+--

    a tile's row   | 0 0 1 1 2 2 3 3 0 0 1 1 ...      which fragment has each column (NVIDIA's)
    fragment       | word 0 | word 1 | ...            what one thread loads and dequantizes

A fragment's codes are its slots, and `bit` says where a slot's bits are. Its words lie in chunks,
which alternate with those of the other rows. Padding is zero. The arithmetic here works on
Python's integers and on a kernel's alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from anygemm.caching import cached_property
from anygemm.formats import Format
from anygemm.formats.format import Plane

PANEL = 16
HEADER_BYTES = 128
"""The header starts with the range of the scales' exponents: see `Exponents`."""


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


class PlaneRegion(NamedTuple):
    """Where a plane starts in its matrix, and the size of one of its panels, in bytes."""

    plane: Plane
    start: int
    panel: int


class Geometry(NamedTuple):
    regions: tuple[PlaneRegion, ...]
    matrix: int
    """The bytes of all planes."""


@dataclass(frozen=True)
class Layout:
    """Each row of a tile is a bit stream, as `pack` gives; the rows take turns, a chunk each."""

    format: Format
    chunk_words: int = 1

    tile_k: ClassVar[int] = 32
    frags: ClassVar[int] = 1
    frag_step: ClassVar[int] = 0
    """Columns from one fragment's first code to the next one's."""
    columns: ClassVar[tuple[int, ...]] = tuple(range(32))
    """The column of each slot of a fragment, counted from its first."""

    @property
    def revision(self) -> int:
        """Exported PyTorch programs hold these bytes, and name the revision that they are in."""
        return 1

    def bit(self, slot: int, bit: int) -> int:
        """Where a code's bit is, among its fragment's words."""
        return slot * self.format.element.bits + bit

    def word_offset(self, row: Any, frag: Any, word: Any) -> Any:
        """Gives the bytes from the start of a tile to one word of a fragment."""
        chunk, within = divmod(word, self.chunk_words)
        return ((chunk * PANEL + row) * self.chunk_words + within) * 4

    def chunk_offset(self, row: Any, column: Any) -> Any:
        """Bytes from the start of the panel, to the chunk that starts at that code."""
        word = column % self.tile_k * self.format.element.bits // 32
        chunks = word // self.chunk_words * self.word_offset(0, 0, self.chunk_words)
        return column // self.tile_k * self.tile_bytes + chunks + self.word_offset(row, 0, 0)

    def entry_index(self, plane: Plane, row: Any, block: Any) -> Any:
        """Gives the position of a block's scale, or of another plane's entry, in its panel."""
        return block * PANEL + row

    @property
    def words(self) -> int:
        """The number of 32-bit words in a fragment, counting one that it shares."""
        return -(-len(self.columns) * self.format.element.bits // 32)

    @property
    def shares_word(self) -> bool:
        """Whether rows r and r + 8 share their last word, of which r has bytes 0 and 2."""
        return len(self.columns) * self.format.element.bits % 32 > 0

    @property
    def tile_bytes(self) -> int:
        return PANEL * self.tile_k * self.format.element.bits // 8

    @cached_property
    def blocks_per_tile(self) -> int:
        return self.per_tile(self.format.planes[1])

    @cached_property
    def scale_groups(self) -> list[list[int]]:
        """The slots of a fragment that always share a scale."""
        granule = math.gcd(self.format.block_length, self.tile_k)
        groups: dict[tuple[int, ...], list[int]] = {}
        for slot, column in enumerate(self.columns):
            starts = (frag * self.frag_step for frag in range(self.frags))
            groups.setdefault(tuple((s + column) // granule for s in starts), []).append(slot)
        return list(groups.values())

    def group_of(self, slot: int) -> int:
        return next(i for i, slots in enumerate(self.scale_groups) if slot in slots)

    @property
    def run(self) -> int:
        """How many slots in a row hold neighbours."""
        breaks = (slot for slot, column in enumerate(self.columns) if slot != column)
        return next(breaks, len(self.columns))

    def padded(self, plane: Plane, rows: int, columns: int) -> tuple[int, int]:
        """Gives the shape in which a plane of a matrix is stored: whole panels and whole tiles."""
        down, across = plane.shape((rows, columns))
        return _round_up(down, PANEL), _round_up(across, self.per_tile(plane))

    def geometry(self, rows: int, columns: int) -> Geometry:
        regions, end = [], 0
        for plane in self.format.planes:
            down, across = self.padded(plane, rows, columns) if plane.is_tiled else (0, 0)
            regions.append(PlaneRegion(plane, end, across * (PANEL * plane.bits // 8)))
            end += down // PANEL * regions[-1].panel
            if not plane.is_tiled:
                end += math.prod(plane.shape((1, _round_up(columns, 8)))) * plane.bits // 8
        return Geometry(tuple(regions), _round_up(end, HEADER_BYTES))

    def per_tile(self, plane: Plane) -> int:
        """Gives a plane's entries along a tile's row, or 1 if they do not fit it exactly."""
        return (
            self.tile_k // plane.block[1] if plane.block and not self.tile_k % plane.block[1] else 1
        )


def _round_up(x: int, multiple: int) -> int:
    return -(-x // multiple) * multiple
