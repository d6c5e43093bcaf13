"""A quantized matrix inside a kernel. Rows and columns here are the stored ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anygemm.common.bits import move_bits, packing_moves
from anygemm.common.blocks import BlockEntries
from anygemm.common.dense import Extents, matrix_start
from anygemm.formats import MAX_EXTENT, Format
from anygemm.formats.format import Plane
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.types import Type, f32, f64, i32, i64, u8, u32
from anygemm.lang.values import Index, Value, as_value, minimum, vector, where
from anygemm.problem.layout import PANEL, Exponents, Layout


def header(name: str) -> Pointer:
    return pointer_argument(name, u32)


def exponents(name: str) -> Exponents:
    words = header(name).load(2)
    return Exponents.from_header(words.view(words.type.signed))


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    layout: Layout
    name: str
    start: Pointer
    shape: Extents
    _instead: tuple[Value, PackedMatrix] | None = None

    @classmethod
    def declare(
        cls, name: str, layout: Layout, shape: Extents, batch: Sequence[Value]
    ) -> PackedMatrix:
        return cls(layout, name, matrix_start(name, batch), shape)

    @property
    def format(self) -> Format:
        return self.layout.format

    def unless(self, condition: Value, other: PackedMatrix) -> PackedMatrix:
        """Gives this matrix, or where the condition holds, another of its layout and shape."""
        start = Pointer(where(condition, other.start.address, self.start.address), self.start.type)
        return replace(self, start=start, _instead=(condition, other))

    # Codes

    def tile(self, row: Index, column: Index) -> Pointer:
        return self.start.advance(self._tile_offset(row, column)).cast(u32)

    def codes_from(self, row: Value, column: Index) -> tuple[Pointer, Value]:
        """Points to the rest of a panel from a tile on, and counts its bytes, if it is inside."""
        before = as_value(column // self.layout.tile_k).to(i64) * self.layout.tile_bytes
        return self.tile(row, column), where(
            row < self.shape[0], self._size("codes_panel") - before, 0
        )

    def word_pointers(self, row: Index, column: Index, frag: Index) -> list[Pointer]:
        """Points to each chunk of a fragment. `column` is its tile's."""
        tile, layout = self.tile(row, column), self.layout
        chunks = range(0, layout.words, layout.chunk_words)
        return [tile.advance(layout.word_offset(row % PANEL, frag, word)) for word in chunks]

    @property
    def words_type(self) -> Type:
        return u32.x(self.layout.words)

    def load_words(self, row: Index, column: Index, frag: Index) -> Value:
        pointers = self.word_pointers(row, column, frag)
        chunks = [pointer.load(self.layout.chunk_words) for pointer in pointers]
        if self.layout.shares_word:
            chunks[-1] >>= as_value(row & 8).view(u32)
        return vector(chunks)

    def store_codes(self, row: Index, column: Index, frag: Index, codes: Value) -> None:
        words = move_bits(codes, packing_moves(self.layout), self.layout.words)
        chunks = words.split(self.layout.chunk_words)
        pointers = self.word_pointers(row, column, frag)
        if self.layout.shares_word:
            first, last = pointers.pop().cast(u8) + row % PANEL // 8, chunks.pop()
            first[0], first[2] = last.to(u8), (last >> 16).to(u8)
        for pointer, chunk in zip(pointers, chunks, strict=True):
            pointer.store(chunk)

    def store_row(self, row: Index, column: Index, frags: Sequence[Value]) -> None:
        """Stores the codes of all fragments of a tile's row. Words that adjoin go together."""
        if len(frags) == 1 or self.layout.shares_word:
            for frag, codes in enumerate(frags):
                self.store_codes(row, column, frag, codes)
            return
        words = [move_bits(codes, packing_moves(self.layout), self.layout.words) for codes in frags]
        for i, pointer in enumerate(self.word_pointers(row, column, 0)):
            pointer.store(vector([of_frag[i] for of_frag in words]))

    def codes(self, words: Value) -> Value:
        moves = ((new, old) for old, new in packing_moves(self.layout))
        return move_bits(words, moves, len(self.layout.columns))

    # Scales, and the other planes that have an entry for each block

    def grid_row(self, plane: Plane, row: Index) -> Index:
        """Gives the row of a plane that has a stored row's entries."""
        assert plane.block is not None
        return row if plane.block[0] == 1 else (row + self.row_origin) // plane.block[0]

    @property
    def row_origin(self) -> Index:
        """See `Packed.row_origin`."""
        return self._size("row_origin").to(i32) if 1 < self.format.block_rows < MAX_EXTENT else 0

    def entry_pointer(self, plane: Plane, grid_row: Index, grid_column: Index) -> Pointer:
        start, size = (self._size(f"{plane.name}_{field}") for field in ("start", "panel"))
        panel = self.start.advance(start + grid_row // PANEL * size).cast(Type("uint", plane.bits))
        index: Value = self.layout.entry_index(
            plane, grid_row % PANEL, as_value(grid_column).to(i64)
        )
        return panel + index

    def scale_pointer(self, grid_row: Index, grid_column: Index) -> Pointer:
        return self.entry_pointer(self.format.plane("scales"), grid_row, grid_column)

    def scales_from(self, row: Value, column: Index) -> tuple[Pointer, Value]:
        """Does as `codes_from` does, for byte scales on blocks that fit a tile's row."""
        blocks = as_value(column // self.format.block_length)
        left = self._size("scales_panel") - blocks.to(i64) * PANEL
        return self.scale_pointer(row // PANEL * PANEL, blocks), where(row < self.shape[0], left, 0)

    def rebased(
        self, rebase: Callable[[Pointer], Pointer], row: Index, column: Index
    ) -> PackedMatrix:
        """Gives a matrix that loads codes near that tile through another kind of pointer."""
        return replace(
            self, start=rebase(self.tile(row, column)).advance(-self._tile_offset(row, column))
        )

    def entry_of(self, plane: Plane, row: Index, column: Index) -> Value:
        """Loads an element's entry in a plane. An element past the edge has the edge's."""
        assert plane.block is not None
        row, column = (minimum(at, n - 1) for at, n in zip((row, column), self.shape, strict=True))
        pointer = self.entry_pointer(plane, self.grid_row(plane, row), column // plane.block[1])
        return pointer.load().to(u32)

    def block_of(self, row: Index, column: Index) -> BlockEntries:
        return BlockEntries(self.format, lambda plane: self.entry_of(plane, row, column))

    def load_scales(self, row: Index, column: Index, frag: Index) -> Value:
        """Loads the `BlockEntries.bits` of a fragment's `scale_groups`."""
        return self.blocks_of(row, column, frag).bits()

    def blocks_of(self, row: Index, column: Index, frag: Index) -> BlockEntries:
        """Gives the entries of each of a fragment's `scale_groups`."""
        layout = self.layout
        starts = [
            column + frag * layout.frag_step + layout.columns[g[0]] for g in layout.scale_groups
        ]
        return BlockEntries(
            self.format, lambda plane: vector([self.entry_of(plane, row, at) for at in starts])
        )

    def slot_entries(self, scales: Value, in_range: bool) -> BlockEntries:
        """Gives the entries of each slot of a fragment, from what `load_scales` gave."""
        groups = BlockEntries.of(self.format, scales)
        return BlockEntries(self.format, lambda plane: self.per_slot(groups.load(plane)), in_range)

    def per_slot(self, per_group: Value) -> Value:
        return per_group[[self.layout.group_of(slot) for slot in range(len(self.layout.columns))]]

    def tensor_scale(self) -> Pointer:
        return self.start.advance(self._size("tensor_scale_start")).cast(f32)

    def tensor_scales(self, row: Index, count: int = 1) -> Value:
        """Loads the tensor scale of each of these rows, or the one that they all have."""
        if not self.format.scales_rows:
            return self.tensor_scale().load().to(f64)
        plane = self.format.plane("tensor_scale")
        return vector([self.entry_of(plane, row + i, 0) for i in range(count)]).view(f32).to(f64)

    def permutation(self) -> Pointer:
        return self.start.advance(self._size("permutation_start")).cast(i32)

    def exact_values(self, words: Value, scales: Value, type: Type = f64) -> Value:
        """Dequantizes a fragment, whatever its scales are, but leaves out the tensor scale."""
        entries = self.slot_entries(scales, in_range=False)
        return entries.scaled(entries.elements(self.codes(words)).to(type))

    # Fragments

    def runs(self, column: Index, frag: Index, longest: int) -> list[tuple[Index, slice]]:
        """Gives the column and the slots of each run of neighbours in a fragment."""
        layout = self.layout
        length, first = min(layout.run, longest), column + frag * layout.frag_step
        starts = range(0, len(layout.columns), length)
        return [(first + layout.columns[slot], slice(slot, slot + length)) for slot in starts]

    def gather(self, load: Callable[[Index, int], Value], column: Index, frag: Index) -> Value:
        """Fills a fragment's slots from a function that loads a run of a row."""
        runs = self.runs(column, frag, len(self.layout.columns))
        return vector([load(at, slots.stop - slots.start) for at, slots in runs])

    def _tile_offset(self, row: Index, column: Index) -> Value:
        tiles = as_value(column // self.layout.tile_k).to(i64)
        return row // PANEL * self._size("codes_panel") + tiles * self.layout.tile_bytes

    def _size(self, field: str) -> Value:
        mine = argument(f"{self.name}_{field}", i64)
        return (
            where(self._instead[0], self._instead[1]._size(field), mine) if self._instead else mine
        )
