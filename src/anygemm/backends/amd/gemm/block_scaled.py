"""Block-scaled A times block-scaled B, on the MFMA or WMMA that takes codes and scales as they are.

Load      A panel is already in the order of its fragments, so its codes and scales are copied
          into LDS unchanged, by a buffer that ends where the panel does. gfx950 loads straight
          into LDS, and gfx1250 through registers.
Multiply  An iteration issues the loads of one of two stages, and multiplies the other. The
          last iteration's loads are not used.
Wait      It then waits for its loads, and at a barrier.
Store     Through LDS, a band of rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from anygemm.backends.amd.isa import matrix
from anygemm.backends.amd.isa.buffers import Buffer, wait_for_loads
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.fetch import PendingStore, store_pending
from anygemm.backends.gpu.generic import gemm_launch, range_checked
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scaling import Accumulator, Dequant, ScaleMode
from anygemm.common.scheduler import Dequants, Gemm, Tile, count_tiles
from anygemm.formats import Format, NumberType, e8m0, ue4m3
from anygemm.lang.control import loop, when
from anygemm.lang.layouts import LaneLayout
from anygemm.lang.memory import Pointer, shared, shared_scope
from anygemm.lang.threads import barrier, block, lane, wave
from anygemm.lang.trace import Kernel, current
from anygemm.lang.types import f32, u8, u32
from anygemm.lang.values import Index, Value, vector
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Packed
from anygemm.runtime.plan import KernelKey, Plan

STAGES = 2


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    waves: tuple[int, int]
    """The waves along M and along N."""

    def panel_bytes(self, layout: Layout) -> tuple[int, int]:
        """Gives the bytes of a panel's codes and of its scales, in one stage."""
        tiles = self.block_k // layout.tile_k
        return tiles * layout.tile_bytes, tiles * layout.blocks_per_tile * PANEL

    def lds_bytes(self, a: Layout, b: Layout) -> int:
        a_panel, b_panel = sum(self.panel_bytes(a)), sum(self.panel_bytes(b))
        return STAGES * (self.block_m * a_panel + self.block_n * b_panel) // PANEL


def supports(gpu: Gpu, a: Packed, b: Packed) -> bool:
    """Whether both operands are quantized along K, in formats that one instruction takes."""
    x, y, features = a.layout.format, b.layout.format, gpu.target.features
    elements, scales = (x.element, y.element), (x.scale, y.scale)
    if a.transposed or b.transposed or x.block != y.block:
        return False
    if "gfx1250" in features:
        return x.block in ((1, 16), (1, 32)) and matrix.has_scaled_wmma(elements, scales)
    is_mx = scales == (e8m0, e8m0) and x.block == (1, 32)
    return "gfx950" in features and is_mx and {*elements} <= {*matrix.SCALED_ELEMENTS}


def _instruction(gpu: Gpu, a: Format, b: Format) -> Matrix:
    if "gfx950" in gpu.target.features:
        return matrix.scaled_mfma(a.element, b.element)
    assert isinstance(a.scale, NumberType) and isinstance(b.scale, NumberType)
    return matrix.scaled_wmma(a.element, b.element, (a.scale, b.scale), a.block_length)


def plans(gpu: Gpu, problem: Problem) -> Iterator[Plan]:
    a, b = problem.a, problem.b
    if problem.up or not (isinstance(a, Packed) and isinstance(b, Packed) and supports(gpu, a, b)):
        return
    mma, is_wave64 = _instruction(gpu, a.layout.format, b.layout.format), gpu.target.wave_size == 64
    small, large = Config(64, 64, 256, (2, 2)), Config(256, 256 if is_wave64 else 128, 256, (2, 4))
    if not is_wave64 or large.lds_bytes(a.layout, b.layout) > gpu.smem_capacity:
        large = large._replace(block_k=128)
    fills = 2 * count_tiles(problem, large.block_m, large.block_n) >= gpu.sm_count
    dequants = tuple(Dequant(x.layout.format, f32, ScaleMode.HARDWARE) for x in (a, b))
    for config in (large, small) if fills and problem.rows_together > 128 else (small, large):
        block_m, block_n, block_k, _ = config
        key = KernelKey(scaled, (gpu, problem.kind, dequants, mma, config))
        summary = f"tiles of {block_m} x {block_n} x {block_k}, on {mma.name}"
        launch = gemm_launch(gpu, key, problem, (block_m, block_n))
        yield Plan(f"scaled {block_m}x{block_n}", summary, (launch,))


def scaled(gpu: Gpu, kind: ProblemKind, dequants: Dequants, mma: Matrix, config: Config) -> Kernel:
    waves_m, waves_n = config.waves
    with Kernel("scaled", gpu.target, waves_m * waves_n * gpu.target.wave_size) as kernel:
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), config.block_m, config.block_n)
            # A wave's panels are spread over the tile, so that each band of rows has one of each.
            wave_m, wave_n = wave() // waves_n, wave() % waves_n
            with shared_scope():
                accs = _main_loop(config, mma, tile, wave_m, wave_n)
            bands = [
                [(wave_m * PANEL, (j * waves_n + wave_n) * PANEL, x.value) for j, x in line]
                for line in map(enumerate, accs)
            ]
            origin, band = (tile.row, tile.column), (waves_m * PANEL, config.block_n)
            finish_in_bands(tile.epilogue(), mma.c, bands, origin, band)
    return kernel


def _main_loop(
    config: Config, mma: Matrix, tile: Tile, wave_m: Value, wave_n: Value
) -> list[list[Accumulator]]:
    block_m, block_n, block_k, (waves_m, waves_n) = config
    a, b = _Panels(config, tile.a, tile.row, block_m), _Panels(config, tile.b, tile.column, block_n)
    a_panels, b_panels = range(0, a.count, waves_m), range(0, b.count, waves_n)
    accs = [[Accumulator(f32.x(mma.c.slot_count)) for _ in b_panels] for _ in a_panels]

    def wait_for_stage(pending: list[PendingStore]) -> None:
        store_pending(pending)
        if not pending:  # The loads went straight into LDS.
            wait_for_loads()
        barrier()

    wait_for_stage([*a.fetch(tile.k_start, 0), *b.fetch(tile.k_start, 0)])
    with loop(tile.k_start, tile.k_stop, block_k) as k:
        stage = (k - tile.k_start) // block_k % STAGES
        pending = [*a.fetch(k + block_k, 1 - stage), *b.fetch(k + block_k, 1 - stage)]
        read_a, read_b = a.reader(mma, mma.a, stage, wave_m), b.reader(mma, mma.b, stage, wave_n)
        for mma_k in range(0, block_k, mma.shape[2]):
            b_frags = [read_b(panel, mma_k) for panel in b_panels]
            for panel, line in zip(a_panels, accs, strict=True):
                a_codes, a_scales = read_a(panel, mma_k)
                for acc, (b_codes, b_scales) in zip(line, b_frags, strict=True):
                    acc.value = mma(a_codes, b_codes, acc.value, a_scales, b_scales)
        wait_for_stage(pending)
    return accs


class _Panels:
    """Both stages of one operand's codes and scales, in LDS."""

    def __init__(self, config: Config, loader: Loader, first_row: Value, rows: int) -> None:
        assert isinstance(loader, PackedLoader)
        self._matrix, self._first_row, self.count = loader.matrix, first_row, rows // PANEL
        self._waves, self._sizes = math.prod(config.waves), config.panel_bytes(loader.matrix.layout)
        self._lds = [shared(u8, STAGES * self.count * size) for size in self._sizes]

    def fetch(self, k: Value, stage: Index) -> Iterator[PendingStore]:
        """Issues this wave's loads, and gives the stores to LDS that must follow, if any must."""
        for panel in (wave() + first for first in range(0, self.count, self._waves)):
            row = self._first_row + panel * PANEL
            sources = self._matrix.codes_from(row, k), self._matrix.scales_from(row, k)
            for source, to, size in zip(sources, self._at(stage, panel), self._sizes, strict=True):
                yield from _copy(Buffer.over(*source), to, size)

    def reader(
        self, mma: Matrix, frag: LaneLayout, stage: Value, first_panel: Value
    ) -> Callable[[int, int], tuple[Value, Value]]:
        """Gives a function that reads a lane's codes and scales, at a panel and a k from there."""
        layout, scales = self._matrix.layout, mma.scales
        assert scales is not None
        codes_at, scales_at = self._at(stage, first_panel)
        codes_at = codes_at.advance(layout.chunk_offset(*frag.origin(lane()))).cast(u32)
        scales_at += layout.entry_index(
            layout.format.plane("scales"), *scales.layout.origin(lane())
        )
        words = range(0, frag.run[0] * layout.format.element.bits // 32, layout.chunk_words)

        def read(panel: int, k: int) -> tuple[Value, Value]:
            runs = (panel * self._sizes[0] + layout.chunk_offset(0, k + i) for _, i in frag.runs())
            chunks = (run + layout.word_offset(0, 0, word) for run in runs for word in words)
            first = scales_at + panel * self._sizes[1]
            blocks = (k // layout.format.block_length + i for i in range(scales.layout.slot_count))
            bytes = vector(
                [
                    first[layout.entry_index(layout.format.plane("scales"), 0, each)]
                    for each in blocks
                ]
            )
            if layout.format.scale == ue4m3:
                bytes &= ue4m3.magnitude_mask  # The hardware would take bit 7 for a sign.
            held = bytes.to(u32) if len(bytes) == 1 else bytes.view(scales.type)
            return vector([codes_at.advance(at).load(layout.chunk_words) for at in chunks]), held

        return read

    def _at(self, stage: Index, panel: Index) -> list[Pointer]:
        pairs = zip(self._lds, self._sizes, strict=True)
        return [start.advance((stage * self.count + panel) * size) for start, size in pairs]


def _copy(source: Buffer, target: Pointer, size: int) -> Iterator[PendingStore]:
    wave_size = current().target.wave_size
    lane_bytes = 16 if size > 4 * wave_size else 4
    for first in range(0, size, lane_bytes * wave_size):
        at = first + lane() * lane_bytes
        if "gfx950" in current().target.features:
            with when(at < size):
                source.load_to_shared(target.advance(first), lane_bytes, at)
        else:
            to, words = target.advance(at).cast(u32), source.load(u32.x(lane_bytes // 4), at)
            yield at < size, partial(to.store, words)
