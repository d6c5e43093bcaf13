"""Both operands narrow, on Hopper's FP8 tensor cores.

FP8 codes serve as they are stored. FP4 and FP6 become E4M3 with their scales folded in, which
is exact while the scales span few enough binades; `guarded` guards what runs if not.
The instruction's accumulator is short, so it only ever sums 128 of K, for half of the rows.
Meanwhile the other warpgroup adds its own to float32.
"""

from __future__ import annotations

import math
from functools import partial

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.nvidia.dequant import prepass
from anygemm.backends.nvidia.dequant.fragments import stored_fragments
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.gemm.sm90_loads import CoreMatrixStage, OperandStage, PackedStage
from anygemm.backends.nvidia.gemm.sm90_pipeline import Pipeline, Shape, Work
from anygemm.backends.nvidia.ptx import wgmma
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import exponents
from anygemm.common.scaling import MAX_EXPONENT, Dequant, ScaleMode, scales_in_range
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.formats import Format, e4m3, e8m0
from anygemm.lang.control import Variable, loop, only_if, when
from anygemm.lang.layouts import COLUMNS, ROWS
from anygemm.lang.threads import lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, u8
from anygemm.lang.values import Value, fma, vector, where
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.operand import Kind, PackedKind
from anygemm.runtime.plan import KernelKey

DEPTH = 128
TILES = DEPTH // TILE_K
TOLERANCE = 2.0**-6
"""Of |A| @ |B|. Each of 128 terms, and each of 4 sums, may lose 2**-13 of the largest."""


def dequant(format: Format) -> Dequant | None:
    """None if it cannot enter. The type `u8` stands for E4M3."""
    if format.element == e4m3 and format.block_length % DEPTH == 0:
        return Dequant(format, u8, ScaleMode.ACCUMULATOR)
    fits = format.element.bits < 8 and format.element.mantissa_bits <= e4m3.mantissa_bits
    if not fits or format.scale != e8m0 or format.block != (1, 32):
        return None
    top = math.floor(math.log2(e4m3.max / format.element.max))
    if top >= MAX_EXPONENT:  # such scales would not be shifted at all
        return None
    # Above `highest`, FP6's factor for a block of zeros would have no exponent left.
    return Dequant(
        format, u8, ScaleMode.OPERAND, top, int(math.log2(e4m3.min_positive)), max_scale=top + 4
    )


def boxes(shape: Shape, b: Kind) -> tuple[OperandStage, OperandStage]:
    assert isinstance(b, PackedKind)
    x = CoreMatrixStage("x", PackedKind(prepass.E4M3, False), shape.rows, TILES)
    return x, PackedStage("b", b, shape.columns, TILES)


def fp8(gpu: Gpu, kind: ProblemKind, dequants: Dequants, shape: Shape) -> Kernel:
    with Kernel("fp8", gpu.target, shape.threads) as kernel:
        pipeline = Pipeline(shape, *boxes(shape, kind.b), DEPTH)
        gemm = Gemm(kind, dequants)
        in_range, folds = gemm.scales_in_range, any(x and x.folds for x in dequants)
        assert in_range is not None
        with when(in_range) if folds else range_checked(gpu, gemm):
            pipeline.run(
                gemm, partial(_multiply, pipeline, promotion.interval(kind, dequants)), 240
            )
    return kernel


def _multiply(pipeline: Pipeline, interval: int | None, work: Work) -> list[Value]:
    tile, acc = work.tile, _Sums(pipeline, interval not in (None, promotion.ONCE))
    assert isinstance(tile.b, PackedLoader) and tile.b.dequant is not None
    with when(work.k_start < work.k_stop):
        pipeline.wait_until_full()
        (_decode_weights if tile.b.dequant.folds else _load_weights)(pipeline, work, acc)
    totals = vector([total.value for total in acc.totals])
    if interval == promotion.ONCE:
        totals *= pipeline.scales(tile, 0, work.k_start, range(pipeline.shape.rows))
    return [totals]


def _load_weights(pipeline: Pipeline, work: Work, acc: _Sums) -> None:
    """Nothing waits for a load: scales come a stage ahead, and weights during the last addition."""
    tile, layout = work.tile, wgmma.acc_layout(len(acc.halves[0])).transposed()

    def load(stage: Value) -> Value:
        assert isinstance(pipeline.b, PackedStage)
        places = (pipeline.b.tile(pipeline.memory(stage)[1], wave(), i)[0] for i in range(TILES))
        return vector([stored_fragments(codes) for codes in places])

    def fetch_scales(k: Value) -> Value:
        """Those of this lane's two rows of weights, then the one that each half shares."""
        of_b = promotion.slot_scales(tile.b, layout, COLUMNS, pipeline.first_column(tile, 0), k)
        # Lanes name different rows, since ptxas waits at once for a load that it knows is uniform.
        rows = (tile.row + half.start + lane() for half in acc.halves)
        of_a = [promotion.slot_scales(tile.a, layout, ROWS, row, k) for row in rows]
        return vector([of_b.repeat(layout.slot_count)[[0, 2]], *of_a])

    def products(fetched: Value) -> list[Value | float]:
        if not acc.is_scaled:
            return [1.0, 1.0]
        fetched, slots = wgmma.fence_operand(fetched), [0, 0, 1, 1] * (layout.slot_count // 4)
        return [wgmma.fence_operand(fetched[:2] * of_half)[slots] for of_half in fetched[2:]]

    weights, fetched = Variable(load(pipeline.stage.value)), Variable(fetch_scales(work.k_start))
    with loop(work.k_start, work.k_stop, DEPTH) as k:
        stage = pipeline.stage.value
        acc.start(0, weights.value, stage)
        scales, fetched.value = products(fetched.value), fetch_scales(k + DEPTH)
        following = _next_stage(pipeline, k + DEPTH < work.k_stop)
        wgmma.wait_group(0)
        acc.add(0, scales[0])
        acc.start(1, weights.value, stage)
        wgmma.wait_group(0)
        weights.value = load(following)
        pipeline.release(stage)
        acc.add(1, scales[1])


def _decode_weights(pipeline: Pipeline, work: Work, acc: _Sums) -> None:
    """Two sets of registers take turns, since one must not change while `wgmma` reads it."""

    def decode(stage: Value, k: Value, number: int) -> Value:
        return wgmma.fence_operand(
            pipeline.weight_tile(work.tile, stage, 0, k, number).e4m3_fragments()
        )

    def take_stage(k: Value, now: list[Variable], later: list[Variable]) -> None:
        stage, weights = pipeline.stage.value, vector([fragments.value for fragments in now])
        for half, rows in enumerate(acc.halves):
            scales = pipeline.scales(work.tile, 0, k, rows) if acc.is_scaled else 1.0
            acc.start(half, weights, stage)
            if half == 0:  # only now, so that the products hide the wait
                following = _next_stage(pipeline, k + DEPTH < work.k_stop)
            later[half].value = decode(following, k, half)
            wgmma.wait_group(0)
            if half == 1:
                pipeline.release(stage)
            acc.add(half, scales)

    even = [Variable(decode(pipeline.stage.value, work.k_start, i)) for i in range(TILES)]
    odd = [Variable(0, fragments.type) for fragments in even]
    with loop(work.k_start, work.k_stop, 2 * DEPTH) as k:
        take_stage(k, even, odd)
        with when(k + DEPTH < work.k_stop):
            take_stage(k + DEPTH, odd, even)


def _next_stage(pipeline: Pipeline, exists: Value) -> Value:
    """Once it is full. After a tile's last, that is read again."""
    stage = pipeline.stage.value
    pipeline.advance()
    with when(exists):
        pipeline.wait_until_full()
    return where(exists, pipeline.stage.value, stage)


class _Sums:
    """Float32 totals for each half of the rows, and the short accumulator that feeds them."""

    def __init__(self, pipeline: Pipeline, is_scaled: bool) -> None:
        self._pipeline, self.is_scaled, rows = pipeline, is_scaled, pipeline.shape.rows
        self.halves = range(rows // 2), range(rows // 2, rows)
        self._short, *self.totals = (Variable(0, f32.x(rows // 4)) for _ in range(3))

    def start(self, half: int, weights: Value, stage: Value) -> None:
        boxes, memory = self._pipeline.x, self._pipeline.memory(stage)[0]
        assert isinstance(boxes, CoreMatrixStage)
        wgmma.fence()
        for step, x in enumerate(boxes.operands(memory, self.halves[half].start)):
            wgmma.mma_async(self._short, weights.split(4)[step], x, u8, adds=step > 0)
        wgmma.commit_group()

    def add(self, half: int, scales: Value | float) -> None:
        total = self.totals[half]
        total.value = wgmma.fence_operand(
            fma(wgmma.fence_operand(self._short.value), scales, total.value)
        )


def guarded(gpu: Gpu, key: KernelKey, dequants: Dequants, wanted: bool) -> Kernel:
    """Another kernel, to run only if these decodings are exact; or only if they are not."""

    def in_range() -> Value:
        gpu.begin()
        found: Value = scales_in_range(
            [(x, exponents(f"{name}_header")) for x, name in zip(dequants, "ab", strict=True) if x]
        )
        return found if wanted else ~found

    return only_if(key.trace(), in_range)
