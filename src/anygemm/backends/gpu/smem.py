"""A matrix in shared memory, and fragments of it in a wave's lanes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anygemm.lang import ROWS, Index, LaneLayout, Pointer, Type, Value, lane, shared, vector


def pitch(type: Type, extent: int) -> int:
    """Pads a line, which puts neighbouring lines in different banks."""
    return extent + max(16 // type.size, 4)


def tile_bytes(type: Type, shape: tuple[int, int], axis: int) -> int:
    return pitch(type, shape[axis]) * shape[1 - axis] * type.size


@dataclass(frozen=True, eq=False)
class SmemTile:
    start: Pointer
    shape: tuple[int, int]
    axis: int
    """The axis along which elements are contiguous."""

    @classmethod
    def allocate(cls, type: Type, shape: tuple[int, int], axis: int, copies: int = 1) -> SmemTile:
        return cls(shared(type, copies * tile_bytes(type, shape, axis) // type.size), shape, axis)

    def copy(self, which: Index) -> SmemTile:
        size = tile_bytes(self.start.type, self.shape, self.axis)
        return replace(self, start=self.start.advance(which * size))

    def corner(self, row: Index, column: Index) -> SmemTile:
        """Moves the origin there, so that further offsets can be constants."""
        return replace(self, start=self.at(row, column))

    def at(self, row: Index, column: Index) -> Pointer:
        along, across = (row, column) if self.axis == ROWS else (column, row)
        return self.start + (across * pitch(self.start.type, self.shape[self.axis]) + along)

    def vector_origin(self, index: Value, length: int) -> tuple[Value, Value]:
        """Gives the row and column of a vector, when the tile is cut into vectors of `length`."""
        per_line = self.shape[self.axis] // length
        along, across = index % per_line * length, index // per_line
        return (along, across) if self.axis == ROWS else (across, along)

    def load(self, layout: LaneLayout, row: Index, column: Index) -> Value:
        held: dict[int, Value] = {}
        for place, slots in self._vectors(layout, row, column):
            held |= zip(slots, place.load(len(slots)), strict=True)
        return vector([held[slot] for slot in range(layout.slot_count)])

    def store(self, layout: LaneLayout, row: Index, column: Index, fragment: Value) -> None:
        for place, slots in self._vectors(layout, row, column):
            place.store(fragment[slots])

    def _vectors(
        self, layout: LaneLayout, row: Index, column: Index
    ) -> list[tuple[Pointer, list[int]]]:
        """Groups this lane's slots into vectors that are contiguous in shared memory."""
        steps = [mode.size for mode in layout.slots if mode[1 + self.axis] == 1]
        length = min(steps[0] if steps else 1, 16 // self.start.type.size)
        groups: dict[tuple[int, ...], list[int]] = {}
        for slot in range(layout.slot_count):
            first = list(layout.offset(slot))
            first[self.axis] -= first[self.axis] % length
            groups.setdefault(tuple(first), []).append(slot)
        i, j = layout.origin(lane())
        mine = self.corner(i, j).corner(row, column)
        return [(mine.at(*first), slots) for first, slots in groups.items()]
