"""Many rows on Hopper: tensor copies feed `wgmma`.

Only `wgmma`'s A operand may come from registers, so a block computes a transposed tile of D:
weights are decoded straight into A, and activations stay in shared memory as B. One thread
runs the copies; two warpgroups multiply. Blocks either stay and take tile after tile, or
form a cluster that splits one tile's K.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.tiled import ordinary_scales
from anygemm.backends.nvidia import hopper, stores
from anygemm.backends.nvidia import instructions as ptx
from anygemm.backends.nvidia.boxes import SPAN, DenseBoxes, PackedBoxes
from anygemm.backends.nvidia.hopper import SWIZZLE_BYTES, WARPGROUP, Barriers, SharedOperand
from anygemm.backends.nvidia.weights import STEP, WeightTile, unapplied_shift
from anygemm.lang import (
    Index,
    Kernel,
    Pointer,
    Value,
    Variable,
    argument,
    barrier,
    block,
    ceil_div,
    f32,
    fma,
    i32,
    lane,
    loop,
    otherwise,
    shared,
    shared_scope,
    thread,
    u8,
    vector,
    wave,
    when,
    where,
)
from anygemm.layout import HEADER_BYTES, PANEL
from anygemm.operand import DenseKind, Kind, PackedKind
from anygemm.parts.factors import PackedFactor
from anygemm.parts.numbers import PART_TYPES
from anygemm.parts.packed import header
from anygemm.parts.product import Decodings, Product, Tile
from anygemm.problem import ProblemKind

GROUPS = 2
"""Warpgroups that multiply."""
SLAB = 64
"""Rows of weights in one `wgmma`."""


class Shape(NamedTuple):
    rows: int
    """Of activations."""
    slabs: int
    """For each warpgroup."""
    lines: int
    """128 bytes of K each, in one stage."""
    stages: int
    splits: int = 1
    """Of K, over a cluster."""
    pairs: bool = False
    """Two blocks, side by side, share their copies of the activations."""
    copied_rows: int = 0
    """If not 0, D leaves by tensor copies of this many rows."""
    blocks_per_core: int = 1

    @property
    def columns(self) -> int:
        return GROUPS * self.slabs * SLAB

    @property
    def cluster(self) -> int:
        return self.splits * (1 + self.pairs)

    def boxes(self, x: DenseKind, b: Kind) -> tuple[DenseBoxes, DenseBoxes | PackedBoxes]:
        activations = DenseBoxes("x", x, self.rows, self.lines, 1 + self.pairs)
        if isinstance(b, PackedKind):
            return activations, PackedBoxes("b", b, self.columns, self.lines)
        return activations, DenseBoxes("b", b, self.columns, self.lines)


class _Pipeline:
    """A ring of stages, and one thread's place in it."""

    def __init__(self, shape: Shape, x: DenseKind, b: Kind) -> None:
        self.shape, self.type = shape, PART_TYPES[x.dtype]
        self.x, self.b = shape.boxes(x, b)
        self.depth = shape.lines * SWIZZLE_BYTES // self.type.size
        self.full, self.empty = Barriers.allocate(shape.stages), Barriers.allocate(shape.stages)
        self.stage, self.phase = Variable(0), Variable(0)
        self.rank = block() % shape.cluster

    def allocate(self) -> None:
        self._x = shared(u8, self.shape.stages * self.x.size, align=1024)
        self._b = shared(u8, self.shape.stages * self.b.size, align=1024)

    @property
    def memory(self) -> tuple[Pointer, Pointer]:
        stage = self.stage.value
        return self._x.advance(stage * self.x.size), self._b.advance(stage * self.b.size)

    def advance(self) -> None:
        wraps = self.stage.value == self.shape.stages - 1
        self.stage.value = where(wraps, 0, self.stage.value + 1)
        self.phase.value ^= wraps.to(i32)

    def release(self, stage: Value) -> None:
        """Each warp tells every block that fills this stage."""
        with when(lane() < 1 + self.shape.pairs):
            self.empty.arrive(stage, lane() if self.shape.pairs else None)


class _Work(NamedTuple):
    tile: Tile
    column: Value
    k_start: Value
    k_stop: Value


def many_rows(
    gpu: Gpu, kind: ProblemKind, x: DenseKind, decodings: Decodings, shape: Shape
) -> Kernel:
    # A whole third warpgroup is there only to hand its registers over.
    hands_over = shape.blocks_per_core == 1
    threads = GROUPS * WARPGROUP + (WARPGROUP if hands_over else 32)
    with Kernel("many_rows", gpu.target, threads, shape.blocks_per_core) as kernel:
        ptx.let_next_kernel_start()
        pipeline = _Pipeline(shape, x, kind.b)
        _set_up(pipeline, kind)
        ptx.wait_for_earlier_kernels()
        product = Product(kind, decodings)
        tiles = (
            block() // shape.cluster,
            product.tile_count,
            argument("blocks", i32) // shape.cluster,
        )
        with ordinary_scales(gpu, product):
            if shape.splits > 1:
                with shared_scope():
                    pipeline.allocate()
            else:
                pipeline.allocate()
            with when(wave() >= 4 * GROUPS):
                if hands_over:
                    hopper.set_registers(40, more=False)
                with when(thread() == GROUPS * WARPGROUP), loop(*tiles) as index:
                    _fill(pipeline, _work(pipeline, product, index))
            with otherwise():
                if hands_over:
                    hopper.set_registers(232, more=True)
                with loop(*tiles) as index:
                    work = _work(pipeline, product, index)
                    _store(
                        pipeline, work, _multiply(pipeline, work, scaling.interval(kind, decodings))
                    )
                if shape.copied_rows:
                    hopper.wait_until_boxes_are_read()
                if shape.cluster > 1:
                    hopper.cluster_barrier()  # the others may still reach into this block
    return kernel


def _set_up(pipeline: _Pipeline, kind: ProblemKind) -> None:
    shape = pipeline.shape
    with when(thread() < shape.stages):
        pipeline.full.initialise(thread(), 1)
        pipeline.empty.initialise(thread(), 4 * GROUPS * (1 + shape.pairs))
        hopper.publish_barriers()
    with when(thread() == GROUPS * WARPGROUP):
        pipeline.x.prefetch_maps()
        pipeline.b.prefetch_maps()
        if isinstance(kind.b, PackedKind):
            ptx.prefetch(header("b"), HEADER_BYTES)
    if shape.pairs:
        hopper.cluster_barrier()
    else:
        barrier()


def _work(pipeline: _Pipeline, product: Product, index: Value) -> _Work:
    shape, depth = pipeline.shape, pipeline.depth
    tile = product.tile(index, shape.rows, shape.columns * (1 + shape.pairs))
    column = tile.column + pipeline.rank * shape.columns if shape.pairs else tile.column
    if shape.splits == 1:
        return _Work(tile, column, tile.k_start, tile.k_stop)
    steps = ceil_div(tile.k_stop, depth)
    start, stop = (steps * (pipeline.rank + i) // shape.splits * depth for i in range(2))
    return _Work(tile, column, start, stop)


def _fill(pipeline: _Pipeline, work: _Work) -> None:
    tile, x, b = work.tile, pipeline.x, pipeline.b
    with loop(work.k_start, work.k_stop, pipeline.depth) as k:
        stage, (x_memory, b_memory) = pipeline.stage.value, pipeline.memory
        pipeline.empty.wait(stage, pipeline.phase.value ^ 1)
        pipeline.full.arrive_expecting(stage, x.copied_bytes + b.copied_bytes)
        done = pipeline.full.start + stage
        b.load(b_memory, work.column, k, tile.batch, done)
        x.load(
            x_memory, tile.row, k, tile.batch, done, pipeline.rank if pipeline.shape.pairs else 0
        )
        pipeline.advance()


def _multiply(pipeline: _Pipeline, work: _Work, interval: int | None) -> list[Variable]:
    """A stage is taken in chunks. While one is multiplied, the next is decoded."""
    shape, type = pipeline.shape, pipeline.type
    sums_type = (f32 if type.is_float else i32).x(shape.rows // 2)
    sums = [Variable(0, sums_type) for _ in range(shape.slabs)]
    steps, scales_as_it_goes = 4 * shape.lines, interval not in (None, scaling.ONCE)
    chunk = min(steps // 2, 4) if isinstance(pipeline.b, PackedBoxes) else steps
    if interval and scales_as_it_goes:
        chunk = math.gcd(interval // STEP, steps)
    partials = [Variable(0, sums_type) for _ in sums] if scales_as_it_goes else sums

    previous = Variable(-1)
    with loop(work.k_start, work.k_stop, pipeline.depth) as k:
        pipeline.full.wait(pipeline.stage.value, pipeline.phase.value)
        x = pipeline.x.operands(pipeline.memory[0], 0)
        weights = [_Slab(pipeline, work, slab, k) for slab in range(shape.slabs)]
        for first in range(0, steps, chunk):
            operands = [slab.operands(range(first, first + chunk)) for slab in weights]
            hopper.begin_products()
            for step in range(chunk):
                adds = step > 0 or not scales_as_it_goes
                for partial, slab_operands in zip(partials, operands, strict=True):
                    hopper.wgmma(partial, slab_operands[step], x[first + step], type, adds)
            hopper.commit_products()
            if scales_as_it_goes:
                scales = [
                    _scales(shape, work, slab, k + first * STEP) for slab in range(shape.slabs)
                ]
                hopper.wait_for_products(0)
                for total, partial, scale in zip(sums, partials, scales, strict=True):
                    total.value = fma(hopper.pinned(partial.value), scale, total.value)
            else:
                hopper.wait_for_products(1)
            if first == 0:
                with when(previous.value >= 0):
                    pipeline.release(previous.value)
        previous.value = pipeline.stage.value
        pipeline.advance()
    hopper.wait_for_products(0)
    with when(previous.value >= 0):
        pipeline.release(previous.value)

    for slab, total in enumerate(sums):
        total.value = hopper.pinned(total.value)
        if interval == scaling.ONCE:
            total.value *= _scales(shape, work, slab, work.k_start)
    return sums


def _slab_start(shape: Shape, slab: int) -> Value:
    return (wave() // 4 * shape.slabs + slab) * SLAB


def _scales(shape: Shape, work: _Work, slab: int, k: Value) -> Value:
    column = work.column + _slab_start(shape, slab) + wave() % 4 * PANEL
    layout = hopper.wide_sums(shape.rows).transposed()
    return scaling.of_both(work.tile, layout, work.tile.row, column, k)


class _Slab:
    """64 rows of weights in the current stage, as A operands."""

    def __init__(self, pipeline: _Pipeline, work: _Work, slab: int, k: Value) -> None:
        self._boxes, self._memory, self._type = pipeline.b, pipeline.memory[1], pipeline.type
        self._start, self._work, self._k = _slab_start(pipeline.shape, slab), work, k
        self._tiles: dict[int, WeightTile] = {}

    def operands(self, steps: range) -> list[Value] | list[SharedOperand]:
        if isinstance(self._boxes, DenseBoxes):
            return self._boxes.operands(self._memory, self._start)[steps.start : steps.stop]
        if not self._boxes.kind.transposed:
            return [hopper.pinned(self._tile(step // 4).fragment(step % 4)) for step in steps]
        # Each step has a stored tile of its own, of which each warp wants other columns.
        tiles, fragments = (
            [self._tile(step) for step in steps],
            Variable(0, self._type.x(8 * len(steps))),
        )
        for warp in range(4):
            with when(wave() % 4 == warp):
                fragments.value = vector([tile.transposed_fragment(warp) for tile in tiles])
        return [hopper.pinned(fragment) for fragment in fragments.value.split(8)]

    def _tile(self, number: int) -> WeightTile:
        boxes, factor = self._boxes, self._work.tile.b
        assert isinstance(boxes, PackedBoxes) and isinstance(factor, PackedFactor)
        if number not in self._tiles:
            row: Index
            column: Index
            if factor.transposed:
                row, column = number * PANEL, self._start
            else:
                row, column = self._start + wave() % 4 * PANEL, number * SPAN
            top, left = factor.stored(self._work.column, self._k)
            places = boxes.tile(self._memory, row // PANEL, column // SPAN)
            self._tiles[number] = WeightTile(factor, *places, top + row, left + column)
        return self._tiles[number]


def _store(pipeline: _Pipeline, work: _Work, sums: list[Variable]) -> None:
    shape, tile = pipeline.shape, work.tile
    decoding = tile.b.decoding if isinstance(tile.b, PackedFactor) else None
    output = tile.output(unapplied_shift(decoding) if decoding else 0)
    values, origin = [total.value for total in sums], (tile.row, work.column)
    if shape.splits > 1:
        stores.sum_over_cluster(output, values, origin, GROUPS, shape.splits)
    elif shape.copied_rows:
        stores.by_tensor_copies(output, values, origin, GROUPS, shape.copied_rows, tile.batch)
    else:
        stores.by_bands(output, values, origin, GROUPS)
