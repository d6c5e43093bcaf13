"""One operand's share of a stage: its tensor maps, its TMA loads and its place in smem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby, product

from anygemm.arrays import VECTOR_BYTES
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.dequant.scales import Stream
from anygemm.backends.nvidia.ptx import sm80, tma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES, TensorMap
from anygemm.backends.nvidia.ptx.wgmma import SmemDescriptor, fence_operand
from anygemm.common.dense import DenseMatrix
from anygemm.formats.format import Plane
from anygemm.lang import (
    COLUMNS,
    ROWS,
    Index,
    Pointer,
    Value,
    argument,
    ceil_div,
    i32,
    i64,
    minimum,
    otherwise,
    round_up,
    u32,
    when,
)
from anygemm.lang.values import clamp
from anygemm.problem.dynamic import is_multiple
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments, Dense, DenseKind, Operand, Packed, PackedKind

MAX_BATCH_RANK = 2
MAX_GATHERED_BYTES = VECTOR_BYTES << 32


def suits_tma(x: Dense) -> bool:
    """Whether its rows start on 16 bytes, as TMA needs. They may end anywhere."""
    axis = x.kind.axis
    steps = (*x.strides[:-2], x.strides[-1 - axis])
    repeats_a_line = steps[-1] == 0 and x.shape[-1 - axis] > 1
    fits = all(
        0 <= step < 1 << 40 and is_multiple(step, VECTOR_BYTES) for step in (x.offset, *steps)
    )
    return x.aligned and x.kind.contiguous and fits and not repeats_a_line


def tma_can_load(x: Operand) -> bool:
    if len(x.batch) > MAX_BATCH_RANK or min(x.strides[:-2], default=0) < 0:
        return False
    return isinstance(x, Packed) or (
        suits_tma(x) and (x.kind.axis == COLUMNS or x.dtype.itemsize == 2)
    )


def dense_map(name: str, x: Dense, lines: int) -> Arguments:
    """Describes a tensor map whose box is `lines` rows of one 128-byte swizzle atom."""
    axis, size = x.kind.axis, x.dtype.itemsize
    extents = x.shape[axis - 2], x.shape[-1 - axis]
    box = SWIZZLE_BYTES // size, lines
    return _map(name, x, x.offset, size, extents, (x.strides[-1 - axis],), box, swizzled=True)


def batch_coordinates(name: str, batch: Sequence[Value]) -> list[Value]:
    """Gives a map's coordinates in the batch. An axis that is broadcast has only one entry."""
    return [digit * argument(f"{name}_steps{i}", i32) for i, digit in enumerate(batch)][::-1]


@dataclass(frozen=True)
class DenseStage:
    """A dense operand's `rows` by `block_k`, in 128-byte swizzle atoms."""

    name: str
    kind: DenseKind
    rows: int
    block_k: int
    row_step: int = 0
    """If this is not 0, a tile may load only its first rows, in boxes this tall."""

    @property
    def k_major(self) -> bool:
        return self.kind.axis == COLUMNS

    @property
    def box_rows(self) -> int:
        return (self.row_step or self.rows) if self.k_major else TILE_K

    @property
    def size(self) -> int:
        return self.rows * self.block_k * self.kind.dtype.itemsize

    @property
    def loaded_bytes(self) -> int:
        return self.size

    def maps(self, x: Operand) -> Arguments:
        assert isinstance(x, Dense)
        return dense_map(f"{self.name}_map", x, self.box_rows)

    def prefetch_maps(self) -> None:
        tma.prefetch_map(tma.tensor_map(f"{self.name}_map"))

    def load(
        self,
        stage: Pointer,
        row: Value,
        k: Value,
        batch: list[Value],
        full: Pointer,
        height: Value | None = None,
    ) -> None:
        name, line_length = f"{self.name}_map", SWIZZLE_BYTES // self.kind.dtype.itemsize
        for i, line in product(
            range(0, self.rows, self.box_rows), range(self.block_k // line_length)
        ):
            at = [k + line * line_length, row + i][:: 1 if self.k_major else -1]
            target = stage.advance((line * self.rows + i) * SWIZZLE_BYTES)
            with when(i < height) if i and height is not None else nullcontext():
                tma.load(target, tma.tensor_map(name), at + batch_coordinates(name, batch), full)

    def descriptors(self, stage: Pointer, row: Index) -> list[SmemDescriptor]:
        """Gives the descriptor of each MMA along K, which takes 32 bytes."""
        first = SmemDescriptor.swizzled(stage.advance(row * SWIZZLE_BYTES), self.k_major)
        step = 32 if self.k_major else 16 * SWIZZLE_BYTES
        lines = range(0, self.size, self.rows * SWIZZLE_BYTES)
        return [first.advance(line + i * step) for line in lines for i in range(4)]


class GatheredRows:
    """Copies a tile's rows of x from where they lie into a `DenseStage`, 16 bytes to a thread.

    Four warps must keep up with the MMAs, so a copy may take only an instruction or two. Each
    thread holds its rows' offsets in 32 bits, and rows past the group's last repeat that one.
    """

    def __init__(
        self, stage: DenseStage, x: DenseMatrix, first_row: Value, member: Value, threads: int
    ) -> None:
        self._stage, self._x, self._rows = stage, x, x.shape[0] - first_row
        self._line, self._chunk = member // 8, member % 8
        pitch = (x.strides[0] // VECTOR_BYTES).to(u32)
        self._offsets = {
            first: x.permutations[ROWS][
                minimum(first_row + first + self._line, x.shape[0] - 1)
            ].view(u32)
            * pitch
            for first in range(0, stage.rows, threads // 8)
        }

    def load(self, stage: Pointer, k: Value) -> None:
        left = self._x.shape[1] - k - self._chunk * 8
        with when(k + self._stage.block_k <= self._x.shape[1]):
            self._copy(stage, k, lambda column: VECTOR_BYTES)
        with otherwise():
            self._copy(stage, k, lambda column: clamp((left - column) * 2, 0, VECTOR_BYTES))

    def _copy(self, stage: Pointer, k: Value, size: Callable[[int], Index]) -> None:
        start, step = self._x.start + (k + self._chunk * 8), self._stage.box_rows
        for top, lines in groupby(self._offsets, lambda first: first // step * step):
            with when(top < self._rows):
                for first in lines:
                    # If they were hoisted, the addresses would not fit the producer's registers.
                    source = start.advance(
                        fence_operand(self._offsets[first]).to(i64) * VECTOR_BYTES
                    )
                    chunk = self._chunk ^ (first % 8 + self._line) % 8
                    target = stage.advance(self._line * SWIZZLE_BYTES + chunk * VECTOR_BYTES)
                    for atom, column in enumerate(
                        range(0, self._stage.block_k, SWIZZLE_BYTES // 2)
                    ):
                        at = target.advance((atom * self._stage.rows + first) * SWIZZLE_BYTES)
                        sm80.cp_async(at, source + column, size(column))


@dataclass(frozen=True)
class PackedStage:
    """A quantized operand's `rows` by `block_k`: packed tiles, panel by panel, for each plane."""

    name: str
    kind: PackedKind
    rows: int
    block_k: int
    streams: tuple[Stream, ...] = ()

    @property
    def grid(self) -> tuple[int, int]:
        """The number of panels, and of tiles in each."""
        rows, columns = (self.rows, self.block_k)[:: -1 if self.kind.transposed else 1]
        return rows // PANEL, columns // TILE_K

    @property
    def planes(self) -> tuple[Stream, ...]:
        layout = self.kind.layout
        return Stream(layout.format.planes[0], TILE_K, layout.tile_bytes), *self.streams

    def box(self, stream: Stream) -> tuple[int, int]:
        """Gives the pieces in a panel, and the panels, that one TMA load moves."""
        return self._pieces(stream), self._panels(stream)

    @property
    def loaded_bytes(self) -> int:
        return sum(map(self._bytes, self.planes))

    @property
    def size(self) -> int:
        return sum(round_up(self._bytes(stream), 128) for stream in self.planes)

    def maps(self, x: Operand) -> Arguments:
        assert isinstance(x, Packed)
        regions, (rows, columns) = {y.plane: y for y in x.geometry.regions}, x.stored.shape[-2:]
        found: Arguments = {}
        for stream in self.planes:
            (plane, span, size), (_, offset, panel) = stream, regions[stream.plane]
            stop = rows + x.row_origin * (stream.rows > 1)
            extents = size // 8, ceil_div(columns, span), ceil_div(stop, stream.rows * PANEL)
            name, box = self._map_name(plane), (size // 8, *self.box(stream))
            found |= _map(
                name, x, x.offset + offset, 8, extents, (size, panel), box, swizzled=False
            )
        return found

    def prefetch_maps(self) -> None:
        for stream in self.planes:
            tma.prefetch_map(tma.tensor_map(self._map_name(stream.plane)))

    def load(self, stage: Pointer, row: Value, k: Value, batch: list[Value], full: Pointer) -> None:
        top, left = (k, row) if self.kind.transposed else (row, k)
        for stream, target in zip(self.planes, self._starts(stage), strict=True):
            name = self._map_name(stream.plane)
            origin = argument(f"{self.name}_row_origin", i64).to(i32) if stream.rows > 1 else 0
            at: list[Index] = [
                0,
                left // stream.span,
                (top + origin) // stream.rows // PANEL,
                *batch_coordinates(name, batch),
            ]
            tma.load(target, tma.tensor_map(name), at, full)

    def tile(
        self, stage: Pointer, panel: Index, tile: Index, top: Index = 0
    ) -> tuple[Pointer, dict[Plane, Pointer]]:
        """Gives where one tile has its codes, and its piece of each streamed plane.

        `top` is the stage's first stored row, plus the matrix's `row_origin`.
        """
        pieces = {}
        for x, start in zip(self.planes, self._starts(stage), strict=True):
            down = (
                panel
                if x.rows == 1
                else (top + panel * PANEL) // x.rows // PANEL - top // x.rows // PANEL
            )
            pieces[x.plane] = start.advance(
                (down * self._pieces(x) + tile // (x.span // TILE_K)) * x.size
            )
        return pieces.pop(self.planes[0].plane), pieces

    def _panels(self, stream: Stream) -> int:
        """Where rows share their entries, a stage may straddle two of the plane's panels."""
        return self.grid[0] if stream.rows == 1 else 2

    def _pieces(self, stream: Stream) -> int:
        return ceil_div(self.grid[1] * TILE_K, stream.span)

    def _bytes(self, stream: Stream) -> int:
        return self._panels(stream) * self._pieces(stream) * stream.size

    def _starts(self, stage: Pointer) -> list[Pointer]:
        sizes = [round_up(self._bytes(stream), 128) for stream in self.planes]
        return [stage.advance(sum(sizes[:i])) for i in range(len(sizes))]

    def _map_name(self, plane: Plane) -> str:
        return f"{self.name}_{plane.name}_map"


class CoreMatrixStage(PackedStage):
    """FP8 codes as `wgmma`'s B operand: a tile is already made of core matrices.

    Each tile along K is a load of its own, so that all rows are evenly spaced.
    """

    def box(self, stream: Stream) -> tuple[int, int]:
        return 1, self.grid[0]

    def load(self, stage: Pointer, row: Value, k: Value, batch: list[Value], full: Pointer) -> None:
        name = self._map_name(self.planes[0].plane)
        for tile in range(self.grid[1]):
            at: list[Index] = [0, k // TILE_K + tile, row // PANEL, *batch_coordinates(name, batch)]
            tma.load(stage.advance(tile * self.rows * TILE_K), tma.tensor_map(name), at, full)

    def descriptors(self, stage: Pointer, row: int) -> list[SmemDescriptor]:
        """Gives the descriptor of each MMA along K."""
        matrix = 8 * 16
        first = SmemDescriptor.plain(stage.advance(row * TILE_K), matrix, 8 * TILE_K)
        return [
            first.advance(t * self.rows * TILE_K + at)
            for t in range(self.grid[1])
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
