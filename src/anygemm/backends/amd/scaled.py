"""Block-scaled times block-scaled, on the instructions that take codes and scales as they are.

A panel is already in the order of its fragments, so it is copied into LDS unchanged, by a
buffer that ends where the panel does. There are two stages: while one is multiplied, the
loads for the other are on their way. gfx950 loads straight into LDS.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from anygemm.backends.amd.buffers import Buffer, wait_for_loads
from anygemm.backends.amd.matrix import Matrix
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.generic import range_checked
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scheduler import Dequants, Gemm, Tile
from anygemm.formats import ue4m3
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import LaneLayout
from anygemm.lang.memory import Pointer, shared, shared_scope
from anygemm.lang.threads import barrier, block, lane, wave
from anygemm.lang.trace import Kernel, current
from anygemm.lang.types import f32, u8, u32
from anygemm.lang.values import Index, Value, vector
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL, Layout

STEP = 128
"""Of K, in one instruction."""


class Shape(NamedTuple):
    rows: int
    columns: int
    waves: tuple[int, int]
    depth: int

    def panel_bytes(self, layout: Layout) -> tuple[int, int]:
        """Of a panel's codes and of its scales, in one stage."""
        tiles = self.depth // layout.tile_k
        return tiles * layout.tile_bytes, tiles * layout.blocks_per_tile * PANEL

    def shared_bytes(self, a: Layout, b: Layout) -> int:
        return (
            2
            * (self.rows * sum(self.panel_bytes(a)) + self.columns * sum(self.panel_bytes(b)))
            // PANEL
        )


def scaled(gpu: Gpu, kind: ProblemKind, dequants: Dequants, mma: Matrix, shape: Shape) -> Kernel:
    with Kernel("scaled", gpu.target, math.prod(shape.waves) * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), shape.rows, shape.columns)
            # A wave's panels are spread over the tile, so that each band of rows has one of each.
            down, across = shape.waves
            mine = wave() // across, wave() % across
            with shared_scope():
                acc = _multiply(mma, tile, shape, mine)
            bands = [
                [
                    (mine[0] * PANEL, (j * across + mine[1]) * PANEL, x.value)
                    for j, x in enumerate(line)
                ]
                for line in acc
            ]
            finish_in_bands(
                tile.epilogue(),
                mma.c,
                bands,
                (tile.row, tile.column),
                (down * PANEL, shape.columns),
            )
    return kernel


def _multiply(
    mma: Matrix, tile: Tile, shape: Shape, mine: tuple[Value, Value]
) -> list[list[Variable]]:
    a, b = (
        _Panels(tile.a, tile.row, shape.rows, shape),
        _Panels(tile.b, tile.column, shape.columns, shape),
    )
    rows, columns = range(0, a.count, shape.waves[0]), range(0, b.count, shape.waves[1])
    acc = [[Variable(0, f32.x(mma.c.slot_count)) for _ in columns] for _ in rows]

    _settle(a.fetch(tile.k_start, 0) + b.fetch(tile.k_start, 0))
    with loop(tile.k_start, tile.k_stop, shape.depth) as k:
        stage = (k - tile.k_start) // shape.depth % 2
        fetched = a.fetch(k + shape.depth, 1 - stage) + b.fetch(k + shape.depth, 1 - stage)
        left, right = a.reader(mma, mma.a, stage, mine[0]), b.reader(mma, mma.b, stage, mine[1])
        for step in range(0, shape.depth, STEP):
            rights = [right(panel, step) for panel in columns]
            for panel, line in zip(rows, acc, strict=True):
                a_codes, a_scales = left(panel, step)
                for total, (b_codes, b_scales) in zip(line, rights, strict=True):
                    total.value = mma(a_codes, b_codes, total.value, a_scales, b_scales)
        _settle(fetched)
    return acc


def _settle(fetched: list[Callable[[], None]]) -> None:
    for deposit in fetched:
        deposit()
    if not fetched:
        wait_for_loads()
    barrier()


class _Panels:
    """Both stages of one operand, in LDS."""

    def __init__(self, factor: Loader, first_row: Value, rows: int, shape: Shape) -> None:
        assert isinstance(factor, PackedLoader)
        self._matrix, self._first_row, self.count = factor.matrix, first_row, rows // PANEL
        self._waves, self._sizes = math.prod(shape.waves), shape.panel_bytes(factor.matrix.layout)
        self._memory = [shared(u8, 2 * self.count * size) for size in self._sizes]

    def fetch(self, k: Value, stage: Index) -> list[Callable[[], None]]:
        """Starts this wave's loads. It gives the stores that must follow, if any must."""
        deposits = []
        for panel in (wave() + first for first in range(0, self.count, self._waves)):
            row = self._first_row + panel * PANEL
            sources = self._matrix.codes_from(row, k), self._matrix.scales_from(row, k)
            for source, target, size in zip(
                sources, self._places(stage, panel), self._sizes, strict=True
            ):
                deposits += _copy(Buffer.over(*source), target, size)
        return deposits

    def reader(
        self, mma: Matrix, fragment: LaneLayout, stage: Value, first_panel: Value
    ) -> Callable[[int, int], tuple[Value, Value]]:
        """Gives a lane's codes and scales, for a panel from the wave's first and a k."""
        layout, scales = self._matrix.layout, mma.scales
        assert scales is not None
        codes_at, scales_at = self._places(stage, first_panel)
        codes_at = codes_at.advance(layout.chunk_offset(*fragment.origin(lane()))).cast(u32)
        scales_at += layout.scale_index(*scales.layout.origin(lane()))
        run_words = fragment.run[0] * layout.format.element.bits // 32

        def read(panel: int, k: int) -> tuple[Value, Value]:
            runs = (
                panel * self._sizes[0] + layout.chunk_offset(0, k + at) for _, at in fragment.runs()
            )
            words = range(0, run_words, layout.chunk_words)
            chunks = (
                codes_at.advance(run + layout.word_offset(0, 0, word))
                for run in runs
                for word in words
            )
            first = scales_at + panel * self._sizes[1]
            blocks = (k // layout.format.block_length + i for i in range(scales.layout.slot_count))
            bytes = vector([first[layout.scale_index(0, each)] for each in blocks])
            if layout.format.scale == ue4m3:
                bytes &= ue4m3.magnitude_mask  # the hardware would take bit 7 for a sign
            held = bytes.to(u32) if len(bytes) == 1 else bytes.view(scales.type)
            return vector([chunk.load(layout.chunk_words) for chunk in chunks]), held

        return read

    def _places(self, stage: Index, panel: Index) -> list[Pointer]:
        pairs = zip(self._memory, self._sizes, strict=True)
        return [start.advance((stage * self.count + panel) * size) for start, size in pairs]


def _copy(source: Buffer, target: Pointer, size: int) -> list[Callable[[], None]]:
    wave_size, deposits = current().target.wave_size, []
    each = 16 if size > 4 * wave_size else 4
    for first in range(0, size, each * wave_size):
        at = first + lane() * each
        if "gfx950" in current().target.features:
            with when(at < size):
                source.load_to_shared(target.advance(first), each, at)
        else:
            deposits.append(
                _deposit(target.advance(at), source.load(u32.x(each // 4), at), at < size)
            )
    return deposits


def _deposit(place: Pointer, words: Value, exists: Value) -> Callable[[], None]:
    def deposit() -> None:
        with when(exists):
            place.cast(u32).store(words)

    return deposit
