"""Many rows on Hopper's 16-bit and int8 tensor cores. Quantized weights are decoded in registers.

A stage is taken in chunks: while one is multiplied, the next is decoded.
"""

from __future__ import annotations

import math
from functools import cache, partial

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.nvidia.dequant.fragments import MMA_K
from anygemm.backends.nvidia.gemm.sm90_loads import DenseStage, OperandStage, PackedStage
from anygemm.backends.nvidia.gemm.sm90_pipeline import Pipeline, Shape, Work
from anygemm.backends.nvidia.ptx import wgmma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.backends.nvidia.ptx.wgmma import SmemDescriptor
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scheduler import Dequants, Gemm, Tile
from anygemm.lang import Kernel, Type, Value, Variable, f32, fma, i32, loop, vector, wave, when
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.operand import DenseKind, Kind, PackedKind


def boxes(shape: Shape, x: DenseKind, b: Kind) -> tuple[OperandStage, OperandStage]:
    activations = DenseStage("x", x, shape.rows, shape.lines)
    if isinstance(b, PackedKind):
        return activations, PackedStage("b", b, shape.columns, shape.lines)
    return activations, DenseStage("b", b, shape.columns, shape.lines)


def many_rows(
    gpu: Gpu, kind: ProblemKind, x: DenseKind, dequants: Dequants, shape: Shape
) -> Kernel:
    type, interval = PART_TYPES[x.dtype], promotion.interval(kind, dequants)
    with Kernel("many_rows", gpu.target, shape.threads, shape.blocks_per_sm) as kernel:
        pipeline = Pipeline(
            shape, *boxes(shape, x, kind.b), shape.lines * SWIZZLE_BYTES // type.size
        )
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            pipeline.run(gemm, partial(_multiply, pipeline, type, interval))
    return kernel


def _multiply(pipeline: Pipeline, type: Type, interval: int | None, work: Work) -> list[Value]:
    shape, tile = pipeline.shape, work.tile
    assert isinstance(pipeline.x, DenseStage)
    acc_type, rows = (f32 if type.is_float else i32).x(shape.rows // 2), range(shape.rows)
    acc = [Variable(0, acc_type) for _ in range(shape.slabs)]
    steps, scales_as_it_goes = 4 * shape.lines, interval not in (None, promotion.ONCE)
    chunk = min(steps // 2, 4) if isinstance(pipeline.b, PackedStage) else steps
    if interval and scales_as_it_goes:
        chunk = math.gcd(interval // MMA_K, steps)
    partials = [Variable(0, acc_type) for _ in acc] if scales_as_it_goes else acc

    previous = Variable(-1)
    with loop(work.k_start, work.k_stop, pipeline.depth) as k:
        pipeline.wait_until_full()
        x = pipeline.x.operands(pipeline.memory(pipeline.stage.value)[0], 0)
        weights = [_Slab(pipeline, tile, type, slab, k) for slab in range(shape.slabs)]
        for first in range(0, steps, chunk):
            operands = [slab.operands(range(first, first + chunk)) for slab in weights]
            wgmma.fence()
            for step in range(chunk):
                for held, of_slab in zip(partials, operands, strict=True):
                    wgmma.mma_async(
                        held,
                        of_slab[step],
                        x[first + step],
                        type,
                        step > 0 or not scales_as_it_goes,
                    )
            wgmma.commit_group()
            if scales_as_it_goes:
                scales = [
                    pipeline.scales(tile, i, k + first * MMA_K, rows) for i in range(shape.slabs)
                ]
                wgmma.wait_group(0)
                for total, held, scale in zip(acc, partials, scales, strict=True):
                    total.value = fma(wgmma.fence_operand(held.value), scale, total.value)
            else:
                wgmma.wait_group(1)
            if first == 0:
                with when(previous.value >= 0):
                    pipeline.release(previous.value)
        previous.value = pipeline.stage.value
        pipeline.advance()
    wgmma.wait_group(0)
    with when(previous.value >= 0):
        pipeline.release(previous.value)

    values = [wgmma.fence_operand(total.value) for total in acc]
    if interval == promotion.ONCE:
        return [x * pipeline.scales(tile, i, work.k_start, rows) for i, x in enumerate(values)]
    return values


class _Slab:
    """64 rows of weights in the current stage, as A operands."""

    def __init__(self, pipeline: Pipeline, tile: Tile, type: Type, slab: int, k: Value) -> None:
        self._boxes, self._type, stage = pipeline.b, type, pipeline.stage.value
        self._place = pipeline.memory(stage)[1], pipeline.slab_start(slab)
        self._tile = cache(partial(pipeline.weight_tile, tile, stage, slab, k))

    def operands(self, steps: range) -> list[Value] | list[SmemDescriptor]:
        if isinstance(self._boxes, DenseStage):
            return self._boxes.operands(*self._place)[steps.start : steps.stop]
        if not self._boxes.kind.transposed:
            return [wgmma.fence_operand(self._tile(step // 4).fragment(step % 4)) for step in steps]
        # Each step has a stored tile of its own, of which each warp wants other columns.
        tiles, fragments = (
            [self._tile(step) for step in steps],
            Variable(0, self._type.x(8 * len(steps))),
        )
        for warp in range(4):
            with when(wave() % 4 == warp):
                fragments.value = vector([tile.transposed_fragment(warp) for tile in tiles])
        return [wgmma.fence_operand(fragment) for fragment in fragments.value.split(8)]
