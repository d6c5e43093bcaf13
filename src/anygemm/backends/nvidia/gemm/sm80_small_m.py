"""Few rows times quantized weights, on `mma.sync`.

The weights are the instruction's A operand, so 8 rows of activations fill it. A block owns a
few panels of weights and its warps split K. Each warp runs its own pipeline of copies into
shared memory, so they meet only once, to add up their sums.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import sum_over_waves
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.dequant.fragments import (
    MMA_K,
    WeightTile,
    deferred_shift,
    streamed_scale_bytes,
)
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import pdl, sm80
from anygemm.common.dense import DenseMatrix
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import header
from anygemm.common.scheduler import FALLBACK, Dequants, Gemm, Tile
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import Pointer, shared, shared_scope
from anygemm.lang.threads import block, lane, thread, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import Type, f32, u8
from anygemm.lang.values import Index, Value, ceil_div, clamp, fma, minimum, where
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import HEADER_BYTES, PANEL, Layout
from anygemm.problem.operand import DenseKind


class Shape(NamedTuple):
    rows: int
    """Of activations."""
    panels: int
    warps: int
    stages: int
    """Each holds one tile of every panel."""
    prefetch: int = 0
    """Tiles of each panel that go to L2 while the kernel before this one drains."""
    per_sm: int = 0
    """If not 0, the most blocks on an SM. Blocks that start early would else pile up on a few."""

    def stage_bytes(self, layout: Layout) -> tuple[int, int, int]:
        """Codes, scales and activations."""
        codes, scales = self.panels * layout.tile_bytes, self.panels * streamed_scale_bytes(layout)
        return codes, scales, self.rows * (TILE_K * 2 + 16)

    def shared_bytes(self, layout: Layout) -> int:
        return self.warps * self.stages * sum(self.stage_bytes(layout))


class _Stage(NamedTuple):
    codes: Pointer
    scales: Pointer
    activations: SmemTile


def few_rows(
    gpu: Gpu, kind: ProblemKind, x_kind: DenseKind, dequants: Dequants, shape: Shape
) -> Kernel:
    assert dequants[1] is not None
    type, columns = dequants[1].type, shape.panels * PANEL
    per_sm = shape.per_sm or 16 // shape.warps
    with Kernel("few_rows", gpu.target, 32 * shape.warps, per_sm) as kernel:
        if shape.per_sm:
            with shared_scope():  # only to leave no room for one more block
                shared(u8, gpu.smem_capacity // (per_sm + 1) + 1)
        pdl.launch_dependents()
        if shape.prefetch and kind.output.alpha is None:
            _prefetch(Gemm(kind, FALLBACK).tile(block(), shape.rows, columns), shape)
        pdl.wait()
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), shape.rows, columns)
            x = DenseMatrix.declare("x", x_kind, (tile.stop_row, gemm.k), tile.batch)
            with when(tile.row < tile.stop_row):
                with shared_scope():
                    acc = _stream(tile, x, type, shape, promotion.interval(kind, dequants))
                epilogue = tile.epilogue(deferred_shift(dequants[1]))
                by_rows = [[total.value for total in line] for line in zip(*acc, strict=True)]
                sum_over_waves(
                    epilogue, sm80.ACC_LAYOUT.transposed(), by_rows, (tile.row, tile.column)
                )
    return kernel


def _stream(
    tile: Tile, x: DenseMatrix, type: Type, shape: Shape, interval: int | None
) -> list[list[Variable]]:
    weights = tile.b
    assert isinstance(weights, PackedLoader)
    sizes = shape.stage_bytes(weights.matrix.layout)
    memory = shared(u8, shape.warps * shape.stages * sum(sizes))
    mine = memory.advance(wave() * (shape.stages * sum(sizes)))

    def stage(number: Index) -> _Stage:
        start = mine.advance(number * sum(sizes))
        activations = SmemTile(
            start.advance(sum(sizes[:2])).cast(type), (shape.rows, TILE_K), COLUMNS
        )
        return _Stage(start, start.advance(sizes[0]), activations)

    acc = [[Variable(0, f32.x(4)) for _ in range(0, shape.rows, 8)] for _ in range(shape.panels)]
    first, stride = tile.k_start + wave() * TILE_K, shape.warps * TILE_K
    for ahead in range(shape.stages - 1):
        _copy(tile, x, shape, first + ahead * stride, stage(ahead))
    reading, filling = Variable(0), Variable(shape.stages - 1)
    with loop(first, tile.k_stop, stride) as k:
        sm80.cp_async_wait(shape.stages - 2)
        _copy(tile, x, shape, k + (shape.stages - 1) * stride, stage(filling.value))
        _multiply(tile, type, shape, interval, k, stage(reading.value), acc)
        filling.value = reading.value
        reading.value = where(reading.value == shape.stages - 1, 0, reading.value + 1)
    sm80.cp_async_wait(0)
    return acc


def _copy(tile: Tile, x: DenseMatrix, shape: Shape, k: Value, stage: _Stage) -> None:
    """One stage, 16 bytes to a lane. What lies past the end of K comes as zeros."""
    assert isinstance(tile.b, PackedLoader)
    matrix, layout = tile.b.matrix, tile.b.matrix.layout
    with when(k < tile.k_stop):
        for panel, row in enumerate(_panel_rows(tile, shape)):
            target, source = stage.codes.advance(panel * layout.tile_bytes), matrix.tile(row, k)
            for first in range(0, layout.tile_bytes, 32 * 16):
                at = first + lane() * 16
                with when(at < layout.tile_bytes):
                    sm80.cp_async(target.advance(at), source.advance(at), 16)

        if size := streamed_scale_bytes(layout):
            pieces = size // 16
            for first in range(0, shape.panels * pieces, 32):
                number, at = (first + lane()) // pieces, (first + lane()) % pieces * 16
                row = minimum(tile.column + number * PANEL, _last_panel(tile))
                scales = matrix.scale_pointer(row // PANEL * PANEL, 0)
                target = stage.scales.advance((first + lane()) * 16)
                with when(number < shape.panels):
                    sm80.cp_async(target, scales.advance(k // TILE_K * size + at), 16)

        for first in range(0, shape.rows, 4):
            row, at = first + lane() // 8, lane() % 8 * 8
            with when(row < minimum(tile.stop_row - tile.row, shape.rows)):
                target, source = stage.activations.at(row, at), x.at(tile.row + row, k + at)
                sm80.cp_async(target, source, clamp((x.shape[1] - k - at) * 2, 0, 16), keep=True)
    sm80.cp_async_commit()


def _multiply(
    tile: Tile,
    type: Type,
    shape: Shape,
    interval: int | None,
    k: Value,
    stage: _Stage,
    acc: list[list[Variable]],
) -> None:
    assert isinstance(tile.b, PackedLoader)
    mma, layout = sm80.mma(type), tile.b.matrix.layout
    steps_per_scale = math.gcd(interval or TILE_K, TILE_K) // MMA_K
    x = [_fragments(tile, shape, stage.activations, first) for first in range(0, shape.rows, 8)]
    for panel, (n, totals) in enumerate(zip(_panel_rows(tile, shape), acc, strict=True)):
        codes = stage.codes.advance(panel * layout.tile_bytes)
        scales = stage.scales.advance(panel * streamed_scale_bytes(layout))
        weights = WeightTile.from_shared(tile.b, codes, scales, n, k)
        for first in range(0, TILE_K // MMA_K, steps_per_scale):
            partials = [Variable(0, total.type) for total in totals] if interval else totals
            for step in range(first, first + steps_per_scale):
                fragment = weights.fragment(step)
                for partial, line in zip(partials, x, strict=True):
                    partial.value = mma(fragment, line[step].view(type), partial.value)
            for i, total in enumerate(totals if interval else ()):
                at = tile.row + 8 * i, k + first * MMA_K
                factor = promotion.slot_scales(tile.a, mma.c, COLUMNS, *at, is_aligned=False)
                if tile.b.promotes:
                    factor *= weights.row_scales(first)
                total.value = fma(partials[i].value, factor, total.value)


def _fragments(tile: Tile, shape: Shape, held: SmemTile, first_row: int) -> list[Value]:
    """Of 8 rows, for each step. Past the last row, it is read again."""
    row, column = sm80.FOUR_ALONG_K.origin(lane())
    row = minimum(first_row + row, minimum(tile.stop_row - tile.row, shape.rows) - 1)
    loaded = (sm80.ldmatrix(held.at(row, at + column), 4) for at in (0, 32))
    return [fragment for words in loaded for fragment in words.split(2)]


def _prefetch(tile: Tile, shape: Shape) -> None:
    assert isinstance(tile.b, PackedLoader)
    matrix, layout = tile.b.matrix, tile.b.matrix.layout
    row = tile.column + thread() * PANEL
    with when((thread() < shape.panels) & (row < matrix.shape[0])):
        tiles = minimum(ceil_div(matrix.shape[1], TILE_K), shape.prefetch)
        sm80.prefetch(header("b"), HEADER_BYTES)
        sm80.prefetch(matrix.tile(row, 0), tiles * layout.tile_bytes)
        if streamed_scale_bytes(layout):
            sm80.prefetch(matrix.scale_pointer(row, 0), tiles * streamed_scale_bytes(layout))


def _last_panel(tile: Tile) -> Value:
    return (tile.b.shape[0] - 1) // PANEL * PANEL


def _panel_rows(tile: Tile, shape: Shape) -> list[Value]:
    """Past the last panel, it is read again."""
    return [
        minimum(tile.column + panel * PANEL, _last_panel(tile)) for panel in range(shape.panels)
    ]
