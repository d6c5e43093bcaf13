"""Many rows on Hopper's 16-bit and int8 tensor cores. Quantized weights are decoded in registers.

A stage is taken in chunks: while one is multiplied, the next is decoded.
"""

from __future__ import annotations

import math
from functools import cache, partial

from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.tiled import ordinary_scales
from anygemm.backends.nvidia import hopper
from anygemm.backends.nvidia.boxes import Boxes, DenseBoxes, PackedBoxes
from anygemm.backends.nvidia.hopper import SWIZZLE_BYTES, SharedOperand
from anygemm.backends.nvidia.pipeline import Pipeline, Shape, Work
from anygemm.backends.nvidia.weights import STEP
from anygemm.lang import Kernel, Type, Value, Variable, f32, fma, i32, loop, vector, wave, when
from anygemm.operand import DenseKind, Kind, PackedKind
from anygemm.parts.numbers import PART_TYPES
from anygemm.parts.product import Decodings, Product, Tile
from anygemm.problem import ProblemKind


def boxes(shape: Shape, x: DenseKind, b: Kind) -> tuple[Boxes, Boxes]:
    activations = DenseBoxes("x", x, shape.rows, shape.lines)
    if isinstance(b, PackedKind):
        return activations, PackedBoxes("b", b, shape.columns, shape.lines)
    return activations, DenseBoxes("b", b, shape.columns, shape.lines)


def many_rows(
    gpu: Gpu, kind: ProblemKind, x: DenseKind, decodings: Decodings, shape: Shape
) -> Kernel:
    type, interval = PART_TYPES[x.dtype], scaling.interval(kind, decodings)
    with Kernel("many_rows", gpu.target, shape.threads, shape.blocks_per_core) as kernel:
        pipeline = Pipeline(
            shape, *boxes(shape, x, kind.b), shape.lines * SWIZZLE_BYTES // type.size
        )
        product = Product(kind, decodings)
        with ordinary_scales(gpu, product):
            pipeline.run(product, partial(_multiply, pipeline, type, interval))
    return kernel


def _multiply(pipeline: Pipeline, type: Type, interval: int | None, work: Work) -> list[Value]:
    shape, tile = pipeline.shape, work.tile
    assert isinstance(pipeline.x, DenseBoxes)
    sums_type, rows = (f32 if type.is_float else i32).x(shape.rows // 2), range(shape.rows)
    sums = [Variable(0, sums_type) for _ in range(shape.slabs)]
    steps, scales_as_it_goes = 4 * shape.lines, interval not in (None, scaling.ONCE)
    chunk = min(steps // 2, 4) if isinstance(pipeline.b, PackedBoxes) else steps
    if interval and scales_as_it_goes:
        chunk = math.gcd(interval // STEP, steps)
    partials = [Variable(0, sums_type) for _ in sums] if scales_as_it_goes else sums

    previous = Variable(-1)
    with loop(work.k_start, work.k_stop, pipeline.depth) as k:
        pipeline.wait_until_full()
        x = pipeline.x.operands(pipeline.memory(pipeline.stage.value)[0], 0)
        weights = [_Slab(pipeline, tile, type, slab, k) for slab in range(shape.slabs)]
        for first in range(0, steps, chunk):
            operands = [slab.operands(range(first, first + chunk)) for slab in weights]
            hopper.begin_products()
            for step in range(chunk):
                for held, of_slab in zip(partials, operands, strict=True):
                    hopper.wgmma(
                        held,
                        of_slab[step],
                        x[first + step],
                        type,
                        step > 0 or not scales_as_it_goes,
                    )
            hopper.commit_products()
            if scales_as_it_goes:
                scales = [
                    pipeline.scales(tile, i, k + first * STEP, rows) for i in range(shape.slabs)
                ]
                hopper.wait_for_products(0)
                for total, held, scale in zip(sums, partials, scales, strict=True):
                    total.value = fma(hopper.pinned(held.value), scale, total.value)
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

    values = [hopper.pinned(total.value) for total in sums]
    if interval == scaling.ONCE:
        return [x * pipeline.scales(tile, i, work.k_start, rows) for i, x in enumerate(values)]
    return values


class _Slab:
    """64 rows of weights in the current stage, as A operands."""

    def __init__(self, pipeline: Pipeline, tile: Tile, type: Type, slab: int, k: Value) -> None:
        self._boxes, self._type, stage = pipeline.b, type, pipeline.stage.value
        self._place = pipeline.memory(stage)[1], pipeline.slab_start(slab)
        self._tile = cache(partial(pipeline.weight_tile, tile, stage, slab, k))

    def operands(self, steps: range) -> list[Value] | list[SharedOperand]:
        if isinstance(self._boxes, DenseBoxes):
            return self._boxes.operands(*self._place)[steps.start : steps.stop]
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
