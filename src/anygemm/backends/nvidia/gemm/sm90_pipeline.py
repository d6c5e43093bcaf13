"""The TMA pipeline and the warp roles that Hopper's kernels share.

Each stage of the ring has two `mbarrier`s. The producer waits on `empty`, and its TMA loads
complete `full`. Consumers wait on `full`, and each of their warps then arrives on `empty`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import gemm_launch
from anygemm.backends.nvidia.chip import RESERVED_SMEM
from anygemm.backends.nvidia.dequant.fragments import WeightTile
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.dequant.scales import TileScales
from anygemm.backends.nvidia.gemm import sm90_epilogue
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.gemm.sm90_loads import (
    DenseStage,
    GatheredRows,
    OperandStage,
    PackedStage,
)
from anygemm.backends.nvidia.ptx import pdl, sm80, tma, wgmma
from anygemm.backends.nvidia.ptx.tma import Mbarriers
from anygemm.backends.nvidia.ptx.wgmma import MMA_M, WARPGROUP
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import header
from anygemm.common.scheduler import Gemm, Tile, count_tiles
from anygemm.formats.format import Plane
from anygemm.lang.control import Variable, loop, otherwise, when
from anygemm.lang.memory import Pointer, argument, shared, shared_scope
from anygemm.lang.threads import barrier, block, lane, thread, wave
from anygemm.lang.types import i32, u8
from anygemm.lang.values import Index, Value, ceil_div, minimum, round_up, where
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import HEADER_BYTES, PANEL
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import KernelKey, Launch


class Work(NamedTuple):
    """A tile of D, and the part of K that this block sums for it."""

    tile: Tile
    k_start: Value
    k_stop: Value


class Pipeline:
    """The ring of stages, and one thread's position in it.

    Making it initializes the barriers, lets PDL dependents launch and synchronizes the block.
    """

    def __init__(self, config: Config, x: OperandStage, b: OperandStage) -> None:
        self.config, self.x, self.b = config, x, b
        self._halves = halves_of(b, config)
        self._full, self._empty = (Mbarriers.allocate(config.stages) for _ in range(2))
        self.stage, self._phase = Variable(0), Variable(0)
        pdl.launch_dependents()
        with when(thread() < config.stages):
            self._full.init(thread(), 1 + config.gathers * config.producer_threads)
            self._empty.init(thread(), 4 * config.consumers)
            tma.fence_mbarrier_init()
        with when(thread() == config.consumers * WARPGROUP):
            for operand in [x] * (not config.gathers) + self._halves:
                operand.prefetch_maps()
            if isinstance(b, PackedStage):
                sm80.prefetch(header("b"), HEADER_BYTES)
        barrier()

    @contextmanager
    def producer(self, gemm: Gemm, consumer_registers: int) -> Iterator[Work]:
        """Runs its body for each of the block's tiles, in lane 0 of the first non-consumer warp.

        If x is gathered, all the producer's threads run it, and that lane alone starts TMA loads.
        """
        config = self.config
        # A cluster's epilogue lays the accumulators over the stages.
        with shared_scope() if config.cluster_k > 1 else nullcontext():
            self._x = shared(u8, config.stages * self.x.size, align=1024)
            self._b = shared(u8, config.stages * config.halves * self.b.size, align=1024)
        first = block() // config.cluster_k
        self._tiles = first, gemm.tile_count, argument("blocks", i32) // config.cluster_k
        self._registers = consumer_registers if config.consumers == 2 else 160
        with when(wave() >= 4 * config.consumers):
            if config.blocks_per_sm == 1:
                spare = 504 - 2 * consumer_registers if config.consumers == 2 else 32
                wgmma.setmaxnreg(spare, more=False)
            with (
                when((wave() == 4 * config.consumers) | config.gathers),
                loop(*self._tiles) as index,
            ):
                work = self._work(gemm, index)
                with when((lane() == 0) | config.gathers):
                    yield work
            if config.gathers:  # A thread must outlive its copies.
                sm80.cp_async_commit()
                sm80.cp_async_wait_and_syncwarp(0)

    @contextmanager
    def consumers(self, gemm: Gemm) -> Iterator[Work]:
        """Runs its body for the same tiles, then drains the stores. It must follow `producer`."""
        with otherwise():
            if self.config.blocks_per_sm == 1:
                wgmma.setmaxnreg(self._registers, more=True)
            with loop(*self._tiles) as index:
                work = self._work(gemm, index)
                yield work._replace(tile=work.tile.half(wave() >= 4))
            sm90_epilogue.drain(self.config)

    def producer_acquire(self, tile: Tile | None) -> None:
        """Waits until the stage is empty, and tells its `full` barrier what bytes to expect.

        Those are a tile's operands, or with None, something else that takes the place of x.
        """
        stage, config = self.stage.value, self.config
        self._empty.wait(stage, self._phase.value ^ 1)
        size: Index = 0 if config.gathers else self.x.loaded_bytes
        if tile and config.row_step:
            size = size // config.block_m * self._height(tile)
        with self._one_producer():
            self._full.arrive_expect_tx(
                stage, size + (config.halves * self.b.loaded_bytes if tile else 0)
            )

    def tma_load(self, tile: Tile, k: Value) -> None:
        stage = self.stage.value
        with self._one_producer():
            for half, b in enumerate(self._halves):
                b.load(
                    self.smem(stage, half)[1], tile.column, k, tile.batch, self._full.start + stage
                )
        if not self.config.gathers:
            height = [self._height(tile)] if self.config.row_step else []
            self.x.load(
                self.smem(stage)[0], tile.row, k, tile.batch, self._full.start + stage, *height
            )

    def gather(self, rows: GatheredRows, k: Value) -> None:
        rows.load(self.smem(self.stage.value)[0], k)
        self._full.arrive_after_cp_async(self.stage.value)

    def tma_load_in_place_of_x(self, other: DenseStage, tile: Tile, k: Value) -> None:
        stage = self.stage.value
        other.load(self.smem(stage)[0], tile.row, k, tile.batch, self._full.start + stage)

    def consumer_wait(self) -> None:
        self._full.wait(self.stage.value, self._phase.value)
        if self.config.gathers:
            tma.fence_proxy_async()

    def consumer_release(self, stage: Value) -> None:
        with when(lane() == 0):
            self._empty.arrive(stage)

    def _height(self, tile: Tile) -> Value:
        return minimum(
            round_up(tile.stop_row - tile.row, self.config.row_step), self.config.block_m
        )

    def _one_producer(self) -> AbstractContextManager[None]:
        is_first = thread() == self.config.consumers * WARPGROUP
        return when(is_first) if self.config.gathers else nullcontext()

    def advance(self) -> None:
        wraps = self.stage.value == self.config.stages - 1
        self.stage.value = where(wraps, 0, self.stage.value + 1)
        self._phase.value ^= wraps.to(i32)

    def smem(self, stage: Value, half: Index | None = None) -> tuple[Pointer, Pointer]:
        """Gives where a stage has its activations and its weights: by default, this consumer's."""
        halves = self.config.halves
        number = stage * halves + (wave() // 4 % halves if half is None else half)
        return self._x.advance(stage * self.x.size), self._b.advance(number * self.b.size)

    def mma_tile_start(self, mma_tile: int) -> Value:
        """Gives the first row of weights, within the block's, of one of this warpgroup's m64s."""
        return (wave() // 4 // self.config.halves * self.config.mma_tiles + mma_tile) * MMA_M

    def first_column(self, tile: Tile, mma_tile: int) -> Value:
        """Gives the first of the 16 columns of D that this warp has in an MMA tile."""
        return tile.column + self.mma_tile_start(mma_tile) + wave() % 4 * PANEL

    def weight_tiles(
        self, tile: Tile, stage: Value, mma_tile: int, k: Value
    ) -> Callable[[int], WeightTile]:
        """Gives a function that loads this warp's `i`th packed tile along K from a stage, once."""
        b, loader, start = self.b, tile.b, self.mma_tile_start(mma_tile)
        assert isinstance(b, PackedStage) and isinstance(loader, PackedLoader)
        length = math.gcd(loader.matrix.format.block_length, self.config.block_k)
        tiles_per_block = 1 if loader.transposed else max(length // TILE_K, 1)

        top, left = loader.stored(tile.column, k)

        def place(i: int) -> tuple[Index, Index]:
            return (
                (i * PANEL, start)
                if loader.transposed
                else (start + wave() % 4 * PANEL, i * TILE_K)
            )

        def pointers(i: int) -> tuple[Pointer, dict[Plane, Pointer]]:
            row, column = place(i)
            return b.tile(
                self.smem(stage)[1], row // PANEL, column // TILE_K, top + loader.matrix.row_origin
            )

        @cache
        def scales(i: int) -> TileScales:
            row, column = place(i)
            return TileScales(loader, pointers(i)[1], top + row, left + column)

        return cache(
            lambda i: WeightTile.from_shared(
                loader, pointers(i)[0], scales(i - i % tiles_per_block)
            )
        )

    def scales(self, tile: Tile, mma_tile: int, k: Value, rows: range) -> Value:
        """Loads the scales that promote an MMA tile's accumulator, for these rows of D's tile."""
        layout = wgmma.acc_layout(len(rows)).transposed()
        return promotion.of_both(
            tile, layout, tile.row + rows.start, self.first_column(tile, mma_tile), k
        )

    def _work(self, gemm: Gemm, index: Value) -> Work:
        config = self.config
        tile = gemm.tile(index, *config.shape)
        k_stop = tile.k_stop
        if tile.is_grouped:  # The grid has more tiles than the groups may need.
            k_stop = where(tile.row < tile.stop_row, k_stop, tile.k_start)
        if config.cluster_k == 1:
            return Work(tile, tile.k_start, k_stop)
        iterations, rank = (
            ceil_div(k_stop - tile.k_start, config.block_k),
            block() % config.cluster_k,
        )
        start, stop = (
            tile.k_start + iterations * (rank + i) // config.cluster_k * config.block_k
            for i in range(2)
        )
        return Work(tile, start, stop)


def halves_of(b: OperandStage, config: Config) -> list[OperandStage]:
    return [replace(b, name=name) for name in ("b", "up")[: config.halves]]


def fitted(
    gpu: Gpu, problem: Problem, config: Config, stages: Sequence[OperandStage]
) -> Config | None:
    """Picks the best epilogue, and as many stages as then fit. Gives None for fewer than two."""
    config = config._replace(tma_store_m=sm90_epilogue.tma_store_m(problem, config))
    for_epilogue = sm90_epilogue.smem_bytes(problem, config)
    room = (gpu.smem_capacity + RESERVED_SMEM) // config.blocks_per_sm - 3 * RESERVED_SMEM
    for_stages = room - for_epilogue * (config.cluster_k == 1)
    count = min(for_stages // (stages[0].size + config.halves * stages[1].size), 8)
    return config._replace(stages=count) if count >= 2 and for_epilogue <= room else None


def persistent_launch(
    gpu: Gpu, key: KernelKey, problem: Problem, config: Config, maps: Arguments
) -> Launch:
    """Launches blocks that stay and take tile after tile, or else one cluster for each tile."""
    tile = config.shape
    blocks = count_tiles(problem, *tile) * config.cluster_k
    if config.cluster_k == 1:
        blocks = min(blocks, gpu.sm_count * config.blocks_per_sm)
    maps |= sm90_epilogue.maps(problem, config)
    return gemm_launch(gpu, key, problem, tile, blocks, config.cluster_k, **maps)
