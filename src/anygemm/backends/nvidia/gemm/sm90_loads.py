"""Operands that tensor copies bring in: the maps that the host makes, and the kernel's side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from anygemm.arrays import VECTOR_BYTES
from anygemm.backends.nvidia.dequant.fragments import streamed_scale_bytes
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import tma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES, TensorMap
from anygemm.backends.nvidia.ptx.wgmma import SmemDescriptor
from anygemm.lang import COLUMNS, Index, Pointer, Value, argument, ceil_div, i32, round_up
from anygemm.problem.dynamic import is_multiple
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments, Dense, DenseKind, Operand, Packed, PackedKind

MAX_BATCH_RANK = 2


def has_aligned_lines(x: Dense) -> bool:
    """As copies need. A line may end anywhere."""
    axis = x.kind.axis
    steps = (*x.strides[:-2], x.strides[-1 - axis])
    repeats_a_line = steps[-1] == 0 and x.shape[-1 - axis] > 1
    fits = all(
        0 <= step < 1 << 40 and is_multiple(step, VECTOR_BYTES) for step in (x.offset, *steps)
    )
    return x.aligned and x.kind.contiguous and fits and not repeats_a_line


def dense_map(name: str, x: Dense, lines: int) -> Arguments:
    """A box is `lines` swizzled lines."""
    axis, size = x.kind.axis, x.dtype.itemsize
    extents = x.shape[axis - 2], x.shape[-1 - axis]
    box = SWIZZLE_BYTES // size, lines
    return _map(name, x, x.offset, size, extents, (x.strides[-1 - axis],), box, swizzled=True)


def batch_places(name: str, batch: Sequence[Value]) -> list[Value]:
    """An axis that is broadcast has one entry in the map."""
    return [digit * argument(f"{name}_steps{i}", i32) for i, digit in enumerate(batch)][::-1]


@dataclass(frozen=True)
class DenseStage:
    """One stage of a dense operand: `rows` by `lines` swizzled lines' worth of K."""

    name: str
    kind: DenseKind
    rows: int
    lines: int

    @property
    def along_k(self) -> bool:
        return self.kind.axis == COLUMNS

    @property
    def box_rows(self) -> int:
        return self.rows if self.along_k else TILE_K

    @property
    def size(self) -> int:
        return self.rows * self.lines * SWIZZLE_BYTES

    @property
    def copied_bytes(self) -> int:
        return self.size

    def maps(self, x: Operand) -> Arguments:
        assert isinstance(x, Dense)
        return dense_map(f"{self.name}_map", x, self.box_rows)

    def prefetch_maps(self) -> None:
        tma.prefetch_map(tma.tensor_map(f"{self.name}_map"))

    def load(self, stage: Pointer, row: Value, k: Value, batch: list[Value], done: Pointer) -> None:
        name, line_length = f"{self.name}_map", SWIZZLE_BYTES // self.kind.dtype.itemsize
        for line, i in product(range(self.lines), range(0, self.rows, self.box_rows)):
            at = [k + line * line_length, row + i][:: 1 if self.along_k else -1]
            target = stage.advance((line * self.rows + i) * SWIZZLE_BYTES)
            tma.load(target, tma.tensor_map(name), at + batch_places(name, batch), done)

    def operands(self, stage: Pointer, row: Index) -> list[SmemDescriptor]:
        """For each 32 bytes of K."""
        first = SmemDescriptor.swizzled(stage.advance(row * SWIZZLE_BYTES), self.along_k)
        step = 32 if self.along_k else 16 * SWIZZLE_BYTES
        lines = range(0, self.size, self.rows * SWIZZLE_BYTES)
        return [first.advance(line + i * step) for line in lines for i in range(4)]


@dataclass(frozen=True)
class PackedStage:
    """One stage of quantized weights: stored tiles, panel by panel, then their scales."""

    name: str
    kind: PackedKind
    rows: int
    lines: int

    @property
    def grid(self) -> tuple[int, int]:
        """Panels and tiles."""
        rows, columns = (self.rows, self.lines * TILE_K)[:: -1 if self.kind.transposed else 1]
        return rows // PANEL, columns // TILE_K

    @property
    def box(self) -> tuple[int, int]:
        """What one copy moves of that."""
        return self.grid

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of a tile's codes and of its scales, by their maps' names."""
        layout = self.kind.layout
        sizes = {"codes": layout.tile_bytes, "scales": streamed_scale_bytes(layout)}
        return {f"{self.name}_{part}_map": size for part, size in sizes.items() if size}

    @property
    def copied_bytes(self) -> int:
        return self.grid[0] * self.grid[1] * sum(self.parts.values())

    @property
    def size(self) -> int:
        return round_up(self.copied_bytes, 128)

    def maps(self, x: Operand) -> Arguments:
        assert isinstance(x, Packed)
        geometry, (rows, columns) = x.geometry, x.stored.shape[-2:]

        found: Arguments = {}
        for (name, size), (_, offset, panel) in zip(
            self.parts.items(), geometry.regions, strict=False
        ):
            extents = size // 8, ceil_div(columns, TILE_K), ceil_div(rows, PANEL)
            box = size // 8, *self.box[::-1]
            found |= _map(
                name, x, x.offset + offset, 8, extents, (size, panel), box, swizzled=False
            )
        return found

    def prefetch_maps(self) -> None:
        for name in self.parts:
            tma.prefetch_map(tma.tensor_map(name))

    def load(self, stage: Pointer, row: Value, k: Value, batch: list[Value], done: Pointer) -> None:
        top, left = (k, row) if self.kind.transposed else (row, k)
        for name, target in zip(self.parts, self.tile(stage, 0, 0), strict=False):
            places: list[Index] = [0, left // TILE_K, top // PANEL, *batch_places(name, batch)]
            tma.load(target, tma.tensor_map(name), places, done)

    def tile(self, stage: Pointer, panel: Index, tile: Index) -> tuple[Pointer, Pointer]:
        """Its codes and its scales."""
        layout, number = self.kind.layout, panel * self.grid[1] + tile
        scales = stage.advance(self.grid[0] * self.grid[1] * layout.tile_bytes)
        return stage.advance(number * layout.tile_bytes), scales.advance(
            number * streamed_scale_bytes(layout)
        )


class CoreMatrixStage(PackedStage):
    """FP8 codes as `wgmma`'s B operand: a tile is already made of the matrices that it reads.

    Each tile along K is a copy of its own, so that all rows are evenly spaced.
    """

    @property
    def box(self) -> tuple[int, int]:
        return self.grid[0], 1

    def load(self, stage: Pointer, row: Value, k: Value, batch: list[Value], done: Pointer) -> None:
        (name,) = self.parts
        for tile in range(self.lines):
            places: list[Index] = [0, k // TILE_K + tile, row // PANEL, *batch_places(name, batch)]
            tma.load(stage.advance(tile * self.rows * TILE_K), tma.tensor_map(name), places, done)

    def operands(self, stage: Pointer, row: int) -> list[SmemDescriptor]:
        """For each 32 of K."""
        matrix = 8 * 16
        first = SmemDescriptor.plain(stage.advance(row * TILE_K), matrix, 8 * TILE_K)
        return [
            first.advance(t * self.rows * TILE_K + at)
            for t in range(self.lines)
            for at in (0, 2 * matrix)
        ]


OperandStage = DenseStage | PackedStage


def _map(
    name: str,
    x: Operand,
    offset: int,
    element_bytes: int,
    extents: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzled: bool,
) -> Arguments:
    steps = x.strides[:-2]
    extents += x.without_repeats.batch[::-1]
    strides = tuple(stride or VECTOR_BYTES for stride in strides + steps[::-1])
    map = TensorMap(
        x.base, offset, element_bytes, extents, strides, box + (1,) * len(steps), swizzled
    )
    return {name: map} | {f"{name}_steps{i}": int(step != 0) for i, step in enumerate(steps)}
