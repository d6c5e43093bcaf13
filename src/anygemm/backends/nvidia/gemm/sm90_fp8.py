"""The kernel for two narrow operands, on Hopper's FP8 `wgmma`. Its plan is named `fp8`.

As in `sm90_wgmma`, the weights are the instruction's A and the activations, "x", are its B.
FP8 codes serve as they are stored. FP4 and FP6 become E4M3 with their scales folded in, weights in
registers and activations in a pre-pass. That is exact while the scales span few enough binades.
Such a plan also has the 16-bit kernel's launches, and the range check decides which of the two run.

    Load      One producer thread fills a ring of stages by TMA, each with 128 of K. The
              activations are unswizzled core matrices, as they are stored.
    Multiply  FP8 `wgmma` adds with few bits, so a partial accumulator takes only one stage, for
              half of block_m, before it is promoted to float32.
    Wait      A consumer waits for each half's `wgmma`s, and promotes while the other consumer has
              the tensor cores. It waits for the next stage while its own `wgmma`s run.
    Store     As in `sm90_wgmma`: through shared memory, and by TMA for a plain D.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.nvidia.dequant import prepass
from anygemm.backends.nvidia.dequant.fragments import stored_fragments
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.dequant.scales import streams
from anygemm.backends.nvidia.gemm import sm90_epilogue
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.gemm.sm90_loads import (
    CoreMatrixStage,
    OperandStage,
    PackedStage,
    tma_can_load,
)
from anygemm.backends.nvidia.gemm.sm90_pipeline import Pipeline, Work, fitted, persistent_launch
from anygemm.backends.nvidia.ptx import pdl, wgmma
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import exponents
from anygemm.common.scaling import MAX_EXPONENT, Accumulator, Dequant, ScaleMode, scales_in_range
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.formats import MAX_EXTENT, Format, dtypes, e4m3, e8m0
from anygemm.lang.control import Variable, loop, only_if, when
from anygemm.lang.layouts import COLUMNS, ROWS
from anygemm.lang.threads import lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f8, f32
from anygemm.lang.values import Value, vector, where
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.operand import Given, Kind, Packed, PackedKind
from anygemm.runtime.plan import KernelKey, Launch, Plan

BLOCK_K = 128
PREFERRED_M = 512
"""With fewer rows, the product is too short to repay the extra launches."""
TOLERANCE = 2.0**-6
"""A share of |A| @ |B|. Each of 128 terms, and each of 4 sums, may lose 2**-13 of the largest."""
_K_TILES = range(BLOCK_K // TILE_K)


def kernel(gpu: Gpu, kind: ProblemKind, dequants: Dequants, config: Config) -> Kernel:
    with Kernel("fp8", gpu.target, config.threads) as traced:
        pipeline = Pipeline(config, *_stage_layouts(config, kind.b))
        pdl.wait()
        gemm = Gemm(kind, dequants)
        in_range, folds = gemm.scales_in_range, any(x and x.folds for x in dequants)
        assert in_range is not None
        with when(in_range) if folds else range_checked(gpu, gemm):
            with (
                pipeline.producer(gemm, consumer_registers=240) as work,
                loop(work.k_start, work.k_stop, BLOCK_K) as k,
            ):
                pipeline.producer_acquire(work.tile)
                pipeline.tma_load(work.tile, k)
                pipeline.advance()
            with pipeline.consumers(gemm) as work:
                acc = _mainloop(pipeline, promotion.interval(kind, dequants), work)
                sm90_epilogue.store(config, work.tile, [acc])
    return traced


def _mainloop(pipeline: Pipeline, interval: int | None, work: Work) -> Value:
    tile, halves = work.tile, _Halves(pipeline, interval not in (None, promotion.ONCE))
    assert isinstance(tile.b, PackedLoader)
    dequantizes = tile.b.scale_mode is ScaleMode.OPERAND
    with when(work.k_start < work.k_stop):
        pipeline.consumer_wait()
        (_mainloop_dequantizing if dequantizes else _mainloop_fp8)(pipeline, work, halves)
    acc = vector([half.value for half in halves.acc])
    if interval == promotion.ONCE:
        acc *= pipeline.scales(tile, 0, work.k_start, range(pipeline.config.block_m))
    return acc


def _mainloop_fp8(pipeline: Pipeline, work: Work, halves: _Halves) -> None:
    """Registers are loaded early: scales a stage ahead, and weights during a promotion."""
    tile, layout = work.tile, wgmma.acc_layout(len(halves.rows[0])).transposed()

    def load_weights(stage: Value) -> Value:
        assert isinstance(pipeline.b, PackedStage)
        tiles = (pipeline.b.tile(pipeline.smem(stage)[1], wave(), i)[0] for i in _K_TILES)
        return vector([stored_fragments(codes) for codes in tiles])

    def load_scales(k: Value) -> Value:
        """Loads those of this lane's two rows of weights, then the one that each half shares."""
        of_b = promotion.slot_scales(tile.b, layout, COLUMNS, pipeline.first_column(tile, 0), k)
        # Of every four accumulator slots, 0 and 1 are one row of weights, and 2 and 3 another.
        # Lanes name different rows, since ptxas waits at once for a load that it knows is uniform.
        rows = (tile.row + half.start + lane() for half in halves.rows)
        of_a = [promotion.slot_scales(tile.a, layout, ROWS, row, k) for row in rows]
        return vector([of_b.repeat(layout.slot_count)[[0, 2]], *of_a])

    def scales_by_half(loaded: Value) -> list[Value | float]:
        if not halves.is_scaled:
            return [1.0, 1.0]
        loaded, slots = wgmma.fence_operand(loaded), [0, 0, 1, 1] * (layout.slot_count // 4)
        return [wgmma.fence_operand(loaded[:2] * of_half)[slots] for of_half in loaded[2:]]

    weights = Variable(load_weights(pipeline.stage.value))
    loaded = Variable(load_scales(work.k_start))
    with loop(work.k_start, work.k_stop, BLOCK_K) as k:
        stage = pipeline.stage.value
        halves.start_mmas(0, weights.value, stage)
        scales, loaded.value = scales_by_half(loaded.value), load_scales(k + BLOCK_K)
        following = _wait_for_next_stage(pipeline, k + BLOCK_K < work.k_stop)
        wgmma.wait_group(0)
        halves.promote(0, scales[0])
        halves.start_mmas(1, weights.value, stage)
        wgmma.wait_group(0)
        weights.value = load_weights(following)
        pipeline.consumer_release(stage)
        halves.promote(1, scales[1])


def _mainloop_dequantizing(pipeline: Pipeline, work: Work, halves: _Halves) -> None:
    """Two sets of registers take turns, since one must not change while `wgmma` reads it."""

    def dequantize(stage: Value, k: Value, i: int) -> Value:
        """These scales travel in the stage, so `k` has no effect."""
        return wgmma.fence_operand(
            pipeline.weight_tiles(work.tile, stage, 0, k)(i).e4m3_fragments()
        )

    def take_stage(k: Value, now: list[Variable], later: list[Variable]) -> None:
        stage, weights = pipeline.stage.value, vector([fragments.value for fragments in now])
        for half, rows in enumerate(halves.rows):
            scales = pipeline.scales(work.tile, 0, k, rows) if halves.is_scaled else 1.0
            halves.start_mmas(half, weights, stage)
            if half == 0:
                following = _wait_for_next_stage(pipeline, k + BLOCK_K < work.k_stop)
            # Each half also dequantizes one of the next stage's two packed tiles.
            later[half].value = dequantize(following, k, half)
            wgmma.wait_group(0)
            if half == 1:
                pipeline.consumer_release(stage)
            halves.promote(half, scales)

    even = [Variable(dequantize(pipeline.stage.value, work.k_start, i)) for i in _K_TILES]
    odd = [Variable(0, fragments.type) for fragments in even]
    with loop(work.k_start, work.k_stop, 2 * BLOCK_K) as k:
        take_stage(k, even, odd)
        with when(k + BLOCK_K < work.k_stop):
            take_stage(k + BLOCK_K, odd, even)


def _wait_for_next_stage(pipeline: Pipeline, exists: Value) -> Value:
    """Gives the next stage once it is full. After a tile's last stage, it gives that one again."""
    stage = pipeline.stage.value
    pipeline.advance()
    with when(exists):
        pipeline.consumer_wait()
    return where(exists, pipeline.stage.value, stage)


class _Halves:
    """An accumulator for each half of block_m, and the one partial accumulator that feeds both."""

    def __init__(self, pipeline: Pipeline, is_scaled: bool) -> None:
        self._pipeline, self.is_scaled, block_m = pipeline, is_scaled, pipeline.config.block_m
        self.rows = range(block_m // 2), range(block_m // 2, block_m)
        self._partial, *self.acc = (Accumulator(f32.x(block_m // 4)) for _ in range(3))

    def start_mmas(self, half: int, weights: Value, stage: Value) -> None:
        x, smem = self._pipeline.x, self._pipeline.smem(stage)[0]
        assert isinstance(x, CoreMatrixStage)
        wgmma.fence()
        for step, descriptor in enumerate(x.descriptors(smem, self.rows[half].start)):
            wgmma.mma_async(
                self._partial, weights.split(4)[step], descriptor, f8, accumulate=step > 0
            )
        wgmma.commit_group()

    def promote(self, half: int, scales: Value | float) -> None:
        acc = self.acc[half]
        acc.promote(wgmma.fence_operand(self._partial.value), scales)
        acc.value = wgmma.fence_operand(acc.value)


def _stage_layouts(config: Config, b: Kind) -> tuple[OperandStage, OperandStage]:
    assert isinstance(b, PackedKind)
    x = CoreMatrixStage("x", PackedKind(prepass.E4M3, False), config.block_m, BLOCK_K)
    folded = streams(b) if b.layout.format.element.bits < 8 else ()
    return x, PackedStage("b", b, config.block_n, BLOCK_K, folded)


# Preconditions and plans


def supports(problem: Problem) -> tuple[Dequant, Dequant] | None:
    """Gives how A and B become E4M3, if this kernel can run the problem."""
    a, b = problem.a, problem.b
    if not (isinstance(a, Packed) and isinstance(b, Packed)) or a.transposed or b.transposed:
        return None
    of_a, of_b = _dequant(a.layout.format), _dequant(b.layout.format)
    is_plain = problem.d.dtype in dtypes.HALVES and not (problem.sizes or problem.up)
    if not (of_a and of_b and is_plain and tma_can_load(a) and tma_can_load(b)):
        return None
    if of_a.folds:
        return (of_a, of_b) if math.prod(a.shape) <= MAX_WORKSPACE else None
    scales_once = all(y.folds or y.format.block_length == MAX_EXTENT for y in (of_a, of_b))
    return (of_a, of_b) if scales_once or of_a.format.block_rows % 128 == 0 else None


def _dequant(format: Format) -> Dequant | None:
    if format.element == e4m3 and format.block_length % BLOCK_K == 0:
        return Dequant(format, f8, ScaleMode.ACCUMULATOR)
    fits = format.element.bits < 8 and format.element.mantissa_bits <= e4m3.mantissa_bits
    if not fits or format.scale != e8m0 or format.block != (1, 32):
        return None
    top = math.floor(math.log2(e4m3.max / format.element.max))
    if top >= MAX_EXPONENT:  # Such scales would not be shifted at all.
        return None
    # Above `max_scale`, FP6's factor for a block of zeros would have no exponent left.
    min_bit = int(math.log2(e4m3.min_positive))
    return Dequant(format, f8, ScaleMode.OPERAND, top, min_bit, max_scale=top + 4)


def plans(gpu: Gpu, problem: Problem, otherwise: Plan) -> Iterator[Plan]:
    """Gives at most one plan. `otherwise` is the 16-bit plan, for scales that are out of range."""
    # An FP8 operand is best as x, which then needs no pre-pass. Weights never need one.
    a_is_fp8, b_is_fp8 = (
        isinstance(x, Packed) and x.layout.format.element.bits == 8 for x in (problem.a, problem.b)
    )
    ways = [problem, *[problem.transposed()] * b_is_fp8]
    for way in ways if a_is_fp8 else ways[::-1]:
        if dequants := supports(way):
            yield _plan(gpu, way, dequants, otherwise)
            return


def _plan(gpu: Gpu, problem: Problem, dequants: tuple[Dequant, Dequant], otherwise: Plan) -> Plan:
    layouts = _stage_layouts(config := Config(256, 128, BLOCK_K), problem.b.kind)
    found, x = fitted(gpu, problem, config, layouts), problem.a
    assert found and isinstance(x, Packed)

    def only_when(in_range: bool, launch: Launch) -> Launch:
        key = KernelKey(_guarded, (gpu, launch.key, dequants, in_range))
        headers = {"a_header": Given(problem.a.base), "b_header": Given(problem.b.base)}
        return replace(launch, key=key, arguments=launch.arguments | headers)

    launches, workspace = [], 0
    if dequants[0].folds:
        source, x = x, Packed.new(prepass.E4M3, x.shape, "workspace")
        launches, workspace = (
            [only_when(True, prepass.launch(gpu, source, x, dequants[0]))],
            x.nbytes,
        )
    key = KernelKey(kernel, (gpu, problem.kind, dequants, found))
    launches.append(
        persistent_launch(gpu, key, problem, found, layouts[0].maps(x) | layouts[1].maps(problem.b))
    )
    summary = f"wgmma in e4m3, tiles of {config.block_m} x 128, promoted every {BLOCK_K} of K"
    if any(each.folds for each in dequants):
        launches += (only_when(False, launch) for launch in otherwise.launches)
        workspace = max(workspace, otherwise.workspace)
        summary += f"; or, if the scales spread too far, {otherwise.name}"
    return Plan("fp8", summary, tuple(launches), workspace, tolerance=TOLERANCE)


def _guarded(gpu: Gpu, key: KernelKey, dequants: tuple[Dequant, Dequant], wanted: bool) -> Kernel:
    """Gives another kernel, which does nothing unless the range check comes out as `wanted`."""

    def check() -> Value:
        gpu.begin()
        operands = zip(dequants, "ab", strict=True)
        found: Value = scales_in_range([(x, exponents(f"{name}_header")) for x, name in operands])
        return found if wanted else ~found

    return only_if(key.trace(), check)
