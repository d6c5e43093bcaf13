"""A quantized matrix inside a kernel. Rows and columns here are the stored ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anygemm.common.bits import move_bits, packing_moves
from anygemm.common.dense import Extents, matrix_start
from anygemm.common.numbers import decode, decode_scale
from anygemm.formats import Format
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.types import Type, f32, f64, i64, u32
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

    @classmethod
    def declare(
        cls, name: str, layout: Layout, shape: Extents, batch: Sequence[Value]
    ) -> PackedMatrix:
        return cls(layout, name, matrix_start(name, batch), shape)

    @property
    def format(self) -> Format:
        return self.layout.format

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
        return vector([pointer.load(self.layout.chunk_words) for pointer in pointers])

    def store_codes(self, row: Index, column: Index, frag: Index, codes: Value) -> None:
        words = move_bits(codes, packing_moves(self.layout), self.layout.words)
        chunks = words.split(self.layout.chunk_words)
        for pointer, chunk in zip(self.word_pointers(row, column, frag), chunks, strict=True):
            pointer.store(chunk)

    def store_row(self, row: Index, column: Index, frags: Sequence[Value]) -> None:
        """Stores the codes of all fragments of a tile's row. Words that adjoin go together."""
        if len(frags) == 1:
            self.store_codes(row, column, 0, frags[0])
            return
        words = [move_bits(codes, packing_moves(self.layout), self.layout.words) for codes in frags]
        for i, pointer in enumerate(self.word_pointers(row, column, 0)):
            pointer.store(vector([of_frag[i] for of_frag in words]))

    def codes(self, words: Value) -> Value:
        moves = ((new, old) for old, new in packing_moves(self.layout))
        return move_bits(words, moves, len(self.layout.columns))

    # Scales

    def scale_pointer(self, grid_row: Index, grid_column: Index) -> Pointer:
        offset = self._size("scales_start") + grid_row // PANEL * self._size("scales_panel")
        panel = self.start.advance(offset).cast(Type("uint", 8 * self.format.scale_dtype.itemsize))
        index: Value = self.layout.scale_index(grid_row % PANEL, as_value(grid_column).to(i64))
        return panel + index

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

    def scale_of(self, row: Index, column: Index) -> Pointer:
        """Points to an element's scale. An element past the edge has the edge's."""
        row, column = (minimum(at, n - 1) for at, n in zip((row, column), self.shape, strict=True))
        return self.scale_pointer(row // self.format.block_rows, column // self.format.block_length)

    def load_scales(self, row: Index, column: Index, frag: Index) -> Value:
        """Loads the scale for each of a fragment's `scale_groups`."""
        layout = self.layout
        first = column + frag * layout.frag_step
        pointers = (self.scale_of(row, first + layout.columns[g[0]]) for g in layout.scale_groups)
        return vector([pointer.load() for pointer in pointers]).to(u32)

    def per_slot(self, per_group: Value) -> Value:
        group_of = {slot: i for i, group in enumerate(self.layout.scale_groups) for slot in group}
        return per_group[[group_of[slot] for slot in sorted(group_of)]]

    def tensor_scale(self) -> Pointer:
        return self.start.advance(self._size("tensor_scale_start")).cast(f32)

    def exact_values(self, words: Value, scales: Value, type: Type = f64) -> Value:
        """Dequantizes a fragment, whatever its scales are, but leaves out the tensor scale."""
        factors = decode_scale(scales, self.format.scale).to(type)
        return decode(self.codes(words), self.format.element).to(type) * self.per_slot(factors)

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
        return argument(f"{self.name}_{field}", i64)
