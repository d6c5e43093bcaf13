"""The frame of Hopper's `wgmma` kernels: one thread runs tensor copies, and warpgroups multiply.

Only `wgmma`'s A operand may come from registers, so a block computes a transposed tile of D:
the weights are A, and the activations, "x", stay in shared memory as B. Blocks either stay
and take tile after tile, or form a cluster that splits one tile's K.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.nvidia.dequant.fragments import WeightTile, deferred_shift
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.gemm import sm90_epilogue
from anygemm.backends.nvidia.gemm.sm90_epilogue import SLAB
from anygemm.backends.nvidia.gemm.sm90_loads import OperandStage, PackedStage
from anygemm.backends.nvidia.ptx import pdl, sm80, tma, wgmma
from anygemm.backends.nvidia.ptx.tma import Mbarriers
from anygemm.backends.nvidia.ptx.wgmma import WARPGROUP
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import header
from anygemm.common.scheduler import Gemm, Tile
from anygemm.lang.control import Variable, loop, otherwise, when
from anygemm.lang.memory import Pointer, argument, shared, shared_scope
from anygemm.lang.threads import barrier, block, lane, thread, wave
from anygemm.lang.types import i32, u8
from anygemm.lang.values import Index, Value, ceil_div, where
from anygemm.problem.layout import HEADER_BYTES, PANEL


class Shape(NamedTuple):
    rows: int
    """Of activations."""
    slabs: int
    """Of weights, for each warpgroup."""
    lines: int
    """128 bytes of K each, in one stage."""
    stages: int = 0
    splits: int = 1
    """Of K, over a cluster."""
    copied_rows: int = 0
    """If not 0, D leaves by tensor copies of this many rows."""
    blocks_per_sm: int = 1
    groups: int = 2
    """Warpgroups that multiply."""

    @property
    def columns(self) -> int:
        return self.groups * self.slabs * SLAB

    @property
    def threads(self) -> int:
        """A lone block has one more whole warpgroup, only to take over its registers."""
        return self.groups * WARPGROUP + (WARPGROUP if self.blocks_per_sm == 1 else 32)


class Work(NamedTuple):
    tile: Tile
    k_start: Value
    k_stop: Value


class Pipeline:
    """A ring of stages, and one thread's place in it. Making it sets the block up."""

    def __init__(self, shape: Shape, x: OperandStage, b: OperandStage, depth: int) -> None:
        self.shape, self.x, self.b, self.depth = shape, x, b, depth
        self._full, self._empty = Mbarriers.allocate(shape.stages), Mbarriers.allocate(shape.stages)
        self.stage, self._phase = Variable(0), Variable(0)
        pdl.launch_dependents()
        with when(thread() < shape.stages):
            self._full.initialise(thread(), 1)
            self._empty.initialise(thread(), 4 * shape.groups)
            tma.fence_mbarrier_init()
        with when(thread() == shape.groups * WARPGROUP):
            x.prefetch_maps()
            b.prefetch_maps()
            if isinstance(b, PackedStage):
                sm80.prefetch(header("b"), HEADER_BYTES)
        barrier()
        pdl.wait()

    def run(
        self, gemm: Gemm, multiply: Callable[[Work], list[Value]], registers: int = 232
    ) -> None:
        """`multiply` gives each slab's sums, with this many registers if there are two groups."""
        shape = self.shape
        if shape.splits > 1:
            with shared_scope():  # the sums will be laid over the stages
                self._allocate()
        else:
            self._allocate()
        tiles = block() // shape.splits, gemm.tile_count, argument("blocks", i32) // shape.splits
        spare = 504 - 2 * registers
        if shape.groups == 3:
            registers, spare = 160, 32
        with when(wave() >= 4 * shape.groups):
            if shape.blocks_per_sm == 1:
                wgmma.setmaxnreg(spare, more=False)
            with when(wave() == 4 * shape.groups), loop(*tiles) as index:
                work = self._work(gemm, index)
                with when(lane() == 0):
                    self._fill(work)
        with otherwise():
            if shape.blocks_per_sm == 1:
                wgmma.setmaxnreg(registers, more=True)
            with loop(*tiles) as index:
                work = self._work(gemm, index)
                self._store(work.tile, multiply(work))
            if shape.copied_rows:
                tma.wait_for_stores()
            if shape.splits > 1:
                tma.cluster_barrier()  # the others may still be reading this block's sums

    def memory(self, stage: Value) -> tuple[Pointer, Pointer]:
        """Of the activations and of the weights."""
        return self._x.advance(stage * self.x.size), self._b.advance(stage * self.b.size)

    def wait_until_full(self) -> None:
        self._full.wait(self.stage.value, self._phase.value)

    def advance(self) -> None:
        wraps = self.stage.value == self.shape.stages - 1
        self.stage.value = where(wraps, 0, self.stage.value + 1)
        self._phase.value ^= wraps.to(i32)

    def release(self, stage: Value) -> None:
        with when(lane() == 0):
            self._empty.arrive(stage)

    def slab_start(self, slab: int) -> Value:
        return (wave() // 4 * self.shape.slabs + slab) * SLAB

    def first_column(self, tile: Tile, slab: int) -> Value:
        """Of this warp's sums."""
        return tile.column + self.slab_start(slab) + wave() % 4 * PANEL

    def weight_tile(self, tile: Tile, stage: Value, slab: int, k: Value, number: int) -> WeightTile:
        """One of the stored tiles, along K, that hold this warp's weights."""
        assert isinstance(self.b, PackedStage) and isinstance(tile.b, PackedLoader)
        row: Index
        column: Index
        if tile.b.transposed:
            row, column = number * PANEL, self.slab_start(slab)
        else:
            row, column = self.slab_start(slab) + wave() % 4 * PANEL, number * TILE_K
        top, left = tile.b.stored(tile.column, k)
        places = self.b.tile(self.memory(stage)[1], row // PANEL, column // TILE_K)
        return WeightTile.from_shared(tile.b, *places, top + row, left + column)

    def scales(self, tile: Tile, slab: int, k: Value, rows: range) -> Value:
        """The unfolded ones, for a slab's sums over those rows of the tile."""
        layout = wgmma.acc_layout(len(rows)).transposed()
        return promotion.of_both(
            tile, layout, tile.row + rows.start, self.first_column(tile, slab), k
        )

    def _allocate(self) -> None:
        self._x = shared(u8, self.shape.stages * self.x.size, align=1024)
        self._b = shared(u8, self.shape.stages * self.b.size, align=1024)

    def _work(self, gemm: Gemm, index: Value) -> Work:
        shape = self.shape
        tile = gemm.tile(index, shape.rows, shape.columns)
        k_stop = (
            where(tile.row < tile.stop_row, tile.k_stop, tile.k_start)
            if tile.is_grouped
            else tile.k_stop
        )
        if shape.splits == 1:
            return Work(tile, tile.k_start, k_stop)
        steps, rank = ceil_div(k_stop - tile.k_start, self.depth), block() % shape.splits
        start, stop = (
            tile.k_start + steps * (rank + i) // shape.splits * self.depth for i in range(2)
        )
        return Work(tile, start, stop)

    def _fill(self, work: Work) -> None:
        tile = work.tile
        with loop(work.k_start, work.k_stop, self.depth) as k:
            stage = self.stage.value
            self._empty.wait(stage, self._phase.value ^ 1)
            self._full.arrive_expect_tx(stage, self.x.copied_bytes + self.b.copied_bytes)
            x_memory, b_memory = self.memory(stage)
            self.b.load(b_memory, tile.column, k, tile.batch, self._full.start + stage)
            self.x.load(x_memory, tile.row, k, tile.batch, self._full.start + stage)
            self.advance()

    def _store(self, tile: Tile, acc: list[Value]) -> None:
        shape, origin = self.shape, (tile.row, tile.column)
        dequant = tile.b.dequant if isinstance(tile.b, PackedLoader) else None
        epilogue = tile.epilogue(deferred_shift(dequant) if dequant else 0)
        if shape.splits > 1:
            sm90_epilogue.sum_over_cluster(epilogue, acc, origin, shape.groups, shape.splits)
        elif shape.copied_rows:
            sm90_epilogue.by_tensor_copies(
                epilogue, acc, origin, shape.groups, shape.copied_rows, tile.batch
            )
        else:
            sm90_epilogue.by_bands(epilogue, acc, origin, shape.groups)
