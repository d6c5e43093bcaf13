"""The small-M kernel for quantized weights, on `mma.sync`. Its plan is named `few_rows`.

It is bound by memory. The weights are the instruction's A, so 8 rows of activations, "x", fill its
B. A block owns a few 16-row panels of weights, and its warps split K.

    Load      Each warp has its own ring of stages, which it fills by `cp.async`. A stage has 64 of
              K: one packed tile of each panel, the activations, and the tiles' scales.
              For act-order weights and one or two rows, the block holds all of x instead, and a
              stage has its part of the permutation, by which the warp gathers from there.
    Multiply  The warp dequantizes each tile in registers and feeds it to four MMAs. Scales that
              do not fold promote each block's sums. Offsets multiply the block's sums of x, which
              an MMA with a constant A gives for all panels at once.
    Wait      `cp.async.wait_group` waits for the oldest stage, and a warp barrier lets all lanes
              read it. Warps never wait for one another in the main loop. From sm_90 on, weights
              are prefetched to L2 even before the PDL wait.
    Store     The warps add up their accumulators through shared memory, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import sum_over_waves
from anygemm.backends.gpu.generic import gemm_launch, range_checked
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.chip import RESERVED_SMEM
from anygemm.backends.nvidia.dequant.fragments import MMA_K, WeightTile
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.dequant.scales import (
    Stream,
    TileScales,
    deferred_shift,
    pieces_in_global,
    streams,
)
from anygemm.backends.nvidia.gemm import gather
from anygemm.backends.nvidia.gemm.inputs import Inputs, likely_rows
from anygemm.backends.nvidia.ptx import pdl, sm80
from anygemm.common.dense import DenseMatrix
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import header
from anygemm.common.scaling import Accumulator, constant_run
from anygemm.common.scheduler import FALLBACK, Dequants, Gemm, Tile, count_tiles
from anygemm.formats.format import Plane
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import Pointer, shared, shared_scope
from anygemm.lang.threads import barrier, block, lane, thread, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import Type, bf16, f32, i32, u8
from anygemm.lang.values import (
    Index,
    Value,
    as_value,
    ceil_div,
    clamp,
    constant,
    minimum,
    round_up,
    where,
)
from anygemm.problem.gemm import Grouping, Problem, ProblemKind
from anygemm.problem.layout import HEADER_BYTES, PANEL, Layout
from anygemm.problem.operand import DenseKind, Packed, PackedKind
from anygemm.runtime.plan import KernelKey, Plan

MAX_BLOCK_M = 16
_PREFETCHED_BYTES = 16 << 20


class Config(NamedTuple):
    block_m: int
    block_n: int
    """Rows of weights. In a gated product, half are the gate's and half are up's."""
    warps: int
    stages: int
    prefetch: int = 0
    """The tiles of each panel that go to L2 while the kernel before this one drains."""
    blocks_per_sm: int = 0
    """A limit, or 0 for none. Blocks that PDL starts early would else pile up on a few SMs."""
    held: tuple[int, int] = (0, 0)
    """For act-order weights, the rows and padded K of x, which shared memory then holds whole."""

    @property
    def panels(self) -> int:
        return self.block_n // PANEL

    def stage_bytes(self, layout: Layout) -> tuple[int, int, int, int]:
        """Gives the bytes of a stage's codes, scales, activations and permutation."""
        codes, scales = (self.panels * size for size in (layout.tile_bytes, _entry_bytes(layout)))
        return codes, scales, self.block_m * (TILE_K * 2 + 16), TILE_K * 4 * any(self.held)

    def smem_bytes(self, layout: Layout) -> int:
        return self.warps * self.stages * sum(self.stage_bytes(layout)) + 2 * math.prod(self.held)


class _Stage(NamedTuple):
    codes: Pointer
    scales: Pointer
    activations: SmemTile
    permutation: Pointer

    def pieces(self, layout: Layout, panels: int, panel: int) -> dict[Plane, Pointer]:
        """Gives where one panel has its piece of each streamed plane."""
        found, start = {}, self.scales
        for plane, _, size in _streams(layout):
            found[plane], start = start.advance(panel * size), start.advance(panels * size)
        return found


def kernel(
    gpu: Gpu, kind: ProblemKind, x_kind: DenseKind, dequants: Dequants, config: Config
) -> Kernel:
    assert dequants[1] is not None
    type = dequants[1].type
    per_sm = config.blocks_per_sm or 16 // config.warps
    with Kernel("few_rows", gpu.target, 32 * config.warps, per_sm) as traced:
        if config.blocks_per_sm:
            with shared_scope():  # This is unused, but leaves no room for one more block.
                shared(u8, gpu.smem_capacity // (per_sm + 1) + 1)
        shape = config.block_m, config.block_n // len(kind.weight_names)
        pdl.launch_dependents()
        if config.prefetch and kind.output.alpha is None:
            _prefetch(Gemm(kind, FALLBACK).tile(block(), *shape), config)
        pdl.wait()
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            tile = gemm.tile(block(), *shape)
            x = gemm.gathered(DenseMatrix.declare("x", x_kind, (tile.stop_row, gemm.k), tile.batch))
            with when(tile.row < tile.stop_row):
                with shared_scope():
                    acc = _mainloop(tile, x, type, config, promotion.interval(kind, dequants))
                epilogue = tile.epilogue(deferred_shift(dequants[1]))
                by_rows = [[total.value for total in line] for line in zip(*acc, strict=True)]
                sum_over_waves(
                    epilogue, sm80.ACC_LAYOUT.transposed(), by_rows, (tile.row, tile.column)
                )
    return traced


def _mainloop(
    tile: Tile, x: DenseMatrix, type: Type, config: Config, interval: int | None
) -> list[list[Accumulator]]:
    weights = tile.b
    assert isinstance(weights, PackedLoader)
    sizes = config.stage_bytes(weights.matrix.layout)
    smem = shared(u8, config.warps * config.stages * sum(sizes))
    mine = smem.advance(wave() * (config.stages * sum(sizes)))

    def stage(number: Index) -> _Stage:
        start = mine.advance(number * sum(sizes))
        activations = SmemTile(
            start.advance(sum(sizes[:2])).cast(type), (config.block_m, TILE_K), COLUMNS
        )
        return _Stage(
            start, start.advance(sizes[0]), activations, start.advance(sum(sizes[:3])).cast(i32)
        )

    acc = [
        [Accumulator(f32.x(4)) for _ in range(0, config.block_m, 8)] for _ in range(config.panels)
    ]
    first, stride = tile.k_start + wave() * TILE_K, config.warps * TILE_K
    held = gather.hold_rows(x, tile.row, config.held) if any(config.held) else []
    for ahead in range(config.stages - 1):
        _load_stage(tile, x, config, first + ahead * stride, stage(ahead))
    if held:
        sm80.cp_async_wait_and_syncwarp(config.stages - 1)
        barrier()
    reading, filling = Variable(0), Variable(config.stages - 1)
    with loop(first, tile.k_stop, stride) as k:
        sm80.cp_async_wait_and_syncwarp(config.stages - 2)
        _load_stage(tile, x, config, k + (config.stages - 1) * stride, stage(filling.value))
        if held:
            current = stage(reading.value)
            gather.gather_tile(held, current.permutation, x.shape[1] - k, current.activations)
        _multiply_stage(tile, type, config, interval, k, stage(reading.value), acc)
        filling.value = reading.value
        reading.value = where(reading.value == config.stages - 1, 0, reading.value + 1)
    sm80.cp_async_wait_and_syncwarp(0)
    return acc


def _load_stage(tile: Tile, x: DenseMatrix, config: Config, k: Value, stage: _Stage) -> None:
    """Starts a stage's copies, 16 bytes to a lane. Past K, x is zeros, or the commit is empty."""
    assert isinstance(tile.b, PackedLoader)
    matrix, layout = tile.b.matrix, tile.b.matrix.layout
    with when(k < tile.k_stop):
        for panel in range(config.panels):
            weights, row = _panel(tile, config, panel)
            target, source = (
                stage.codes.advance(panel * layout.tile_bytes),
                weights.matrix.tile(row, k),
            )
            for first in range(0, layout.tile_bytes, 32 * 16):
                at = first + lane() * 16
                with when(at < layout.tile_bytes):
                    sm80.cp_async(target.advance(at), source.advance(at), 16)

        pieces = stage.pieces(layout, config.panels, 0)
        for plane, span, size in _streams(layout):
            chunks = size // 16
            for first in range(0, config.panels * chunks, 32):
                number, at = (first + lane()) // chunks, (first + lane()) % chunks * 16
                weights, row = _panel(tile, config, number)
                scales = pieces_in_global(weights.matrix, row, 0)[plane]
                target = pieces[plane].advance((first + lane()) * 16)
                with when(number < config.panels):
                    sm80.cp_async(target, scales.advance(k // span * size + at), 16)

        if any(config.held):
            with when(lane() < TILE_K // 4):
                at, source = lane() * 4, matrix.permutation() + k
                sm80.cp_async(
                    stage.permutation + at,
                    source + at,
                    clamp((x.shape[1] - k - at) * 4, 0, 16),
                    keep=True,
                )
        for first in range(0, 0 if any(config.held) else config.block_m, 4):
            row, at = first + lane() // 8, lane() % 8 * 8
            with when(row < minimum(tile.stop_row - tile.row, config.block_m)):
                target, source = stage.activations.at(row, at), x.at(tile.row + row, k + at)
                sm80.cp_async(target, source, clamp((x.shape[1] - k - at) * 2, 0, 16), keep=True)
    sm80.cp_async_commit()


def _multiply_stage(
    tile: Tile,
    type: Type,
    config: Config,
    interval: int | None,
    k: Value,
    stage: _Stage,
    acc: list[list[Accumulator]],
) -> None:
    assert isinstance(tile.b, PackedLoader)
    mma, layout = sm80.mma(type), tile.b.matrix.layout
    steps_per_scale = math.gcd(interval or TILE_K, TILE_K) // MMA_K
    x = [
        _x_fragments(tile, config, stage.activations, first)
        for first in range(0, config.block_m, 8)
    ]
    blocks = [
        range(first, first + steps_per_scale)
        for first in range(0, TILE_K // MMA_K, steps_per_scale)
    ]

    def multiply(
        fragment: Callable[[int], Value], steps: range, partials: list[Variable]
    ) -> list[Value]:
        for step in steps:
            weights = fragment(step)
            for partial, line in zip(partials, x, strict=True):
                partial.value = mma(weights, line[step].view(type), partial.value)
        return [partial.value for partial in partials]

    sums_of_x = []
    if layout.format.offset:
        assert tile.b.dequant is not None
        ones = constant(2.0 ** -deferred_shift(tile.b.dequant), type.x(8))
        sums_of_x = [
            multiply(lambda _: ones, steps, [y.partial() for y in acc[0]]) for steps in blocks
        ]
    for panel, totals in enumerate(acc):
        loader, row = _panel(tile, config, panel)
        scales = TileScales(loader, stage.pieces(layout, config.panels, panel), row, k)
        weights = WeightTile.from_shared(
            loader, stage.codes.advance(panel * layout.tile_bytes), scales
        )
        for number, steps in enumerate(blocks):
            sums = multiply(weights.fragment, steps, [y.partial(bool(interval)) for y in totals])
            for i, total in enumerate(totals if interval else ()):
                at = tile.row + 8 * i, k + steps[0] * MMA_K
                factor = of_a = promotion.slot_scales(tile.a, mma.c, COLUMNS, *at, is_aligned=False)
                if tile.b.promotes:
                    factor *= scales.by_slot([y.scales() for y in scales.entries], steps[0])
                total.promote(sums[i], factor)
                if sums_of_x:
                    offsets = scales.by_slot([y.offsets() for y in scales.entries], steps[0])
                    total.promote(sums_of_x[number][i], of_a * offsets)


def _x_fragments(tile: Tile, config: Config, held: SmemTile, first_row: int) -> list[Value]:
    """Loads each MMA's B fragment for 8 rows. Rows past the last repeat it."""
    row, column = sm80.FOUR_ALONG_K.origin(lane())
    row = minimum(first_row + row, minimum(tile.stop_row - tile.row, config.block_m) - 1)
    loaded = (sm80.ldmatrix(held.at(row, at + column), 4) for at in (0, 32))
    return [fragment for words in loaded for fragment in words.split(2)]


def _prefetch(tile: Tile, config: Config) -> None:
    weights, row = _panel(tile, config, thread())
    matrix, layout = weights.matrix, weights.matrix.layout
    with when(thread() < config.panels):
        tiles = minimum(ceil_div(matrix.shape[1], TILE_K), config.prefetch)
        sm80.prefetch(header("b"), HEADER_BYTES)
        sm80.prefetch(matrix.tile(row, 0), tiles * layout.tile_bytes)
        if any(config.held):
            with when(row == 0):
                sm80.prefetch(matrix.permutation(), round_up(matrix.shape[1], 4) * 4)
        for plane, span, size in _streams(layout):
            sm80.prefetch(
                pieces_in_global(matrix, row, 0)[plane], ceil_div(tiles * TILE_K, span) * size
            )


def _streams(layout: Layout) -> tuple[Stream, ...]:
    return streams(PackedKind(layout, transposed=False))


def _entry_bytes(layout: Layout) -> int:
    return sum(stream.size for stream in _streams(layout))


def _panel(tile: Tile, config: Config, number: Index) -> tuple[PackedLoader, Value]:
    """Gives the weights and the first row of a block's panel. Any past N repeat the last."""
    each = config.panels // len(tile.weights)
    weights = tile.half(as_value(number >= each)).b
    assert isinstance(weights, PackedLoader)
    row = tile.column + (number % each if len(tile.weights) > 1 else number) * PANEL
    return weights, minimum(row, (weights.shape[0] - 1) // PANEL * PANEL)


# Preconditions and plans


def supports(backend: GpuBackend, problem: Problem) -> Inputs | None:
    """Gives the inputs for this kernel, if it can run the problem in a few passes."""
    passes = 1 if "wgmma" in backend.gpu.target.features else 4
    is_k_major = isinstance(problem.b, Packed) and not problem.b.transposed
    if is_k_major and problem.rows_together <= passes * MAX_BLOCK_M:
        return Inputs.of(
            backend, problem, k_major=True, may_gather=any(_held(backend.gpu, problem))
        )
    return None


def _held(gpu: Gpu, problem: Problem) -> tuple[int, int]:
    """Gives the size of x if it is so small that gathering it here beats a pre-pass."""
    size = int(problem.m), round_up(problem.k, 2048)
    fits = (
        size[0] <= 2 and not problem.sizes and 2 * math.prod(size) <= gpu.smem_capacity // 4 + 1024
    )
    return size if fits else (0, 0)


def is_preferred(problem: Problem) -> bool:
    """It beats `wgmma` unless some group is likely to need its weights twice."""
    return likely_rows(problem) <= MAX_BLOCK_M


def plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    if inputs := supports(backend, problem):
        gpu, b = backend.gpu, problem.b
        assert isinstance(b, Packed)
        gathers = b.kind.permutes_k and not inputs.prepass
        config = _config(gpu, problem, b.layout, _held(gpu, problem) if gathers else (0, 0))
        # In float16, promotion costs less than folding E8M0 scales, and has room for any.
        is_wide = b.layout.format.scale.mantissa_bits == 0 and constant_run(b.kind) % 32 == 0
        dequants = inputs.dequants(may_fold=inputs.type == bf16 or not is_wide)
        columns = config.block_n // len(problem.kind.weight_names)
        key = KernelKey(kernel, (gpu, problem.kind, inputs.x_kind, dequants, config))
        launch = gemm_launch(
            gpu, key, problem, (config.block_m, columns), **inputs.x.arguments("x")
        )
        split = f"{columns} columns a block, K over {config.warps} warps"
        yield inputs.plan("few_rows", f"mma.sync in {inputs.type}, {split}", launch)


def _config(gpu: Gpu, problem: Problem, layout: Layout, held: tuple[int, int]) -> Config:
    """Gives a block as many panels as give each SM one block, two, or two after two.

    With more weights than that, small blocks even out. Timings on an H200 set the rest.
    """
    rows = likely_rows(problem)
    is_uneven = problem.sizes and problem.grouping is not Grouping.BY_ROW
    block_m = 16 if rows > 8 else 8 if rows > 2 or is_uneven else 2
    if isinstance(problem.a, Packed) and problem.m > block_m:
        block_m = 16
    total, half = int(count_tiles(problem, block_m, PANEL)), gpu.smem_capacity // 2 - RESERVED_SMEM
    halves = len(problem.kind.weight_names)
    most = max(_most_panels(layout, block_m, half, held) // halves, 1)
    if blocks := next((n for n in (1, 2, 4) if total <= n * most * gpu.sm_count), 0):
        panels, per_sm = halves * ceil_div(total, blocks * gpu.sm_count), min(blocks, 2)
        most_warps = _warps_per_sm(layout, block_m, panels, per_sm) // per_sm
    else:
        # Each block of a grouped product first has to find its group, so wider ones pay.
        is_wide = is_uneven and block_m == 8 and layout.format.element.bits == 4
        is_wide = is_wide and (halves == 1 or problem.rows_together > 1)
        panels, per_sm, most_warps = min(most * halves, 8 if is_wide else 4), 0, 4

    prefetch = (
        0 if problem.sizes else min(_PREFETCHED_BYTES // (total * halves * layout.tile_bytes), 32)
    )
    room = gpu.smem_capacity if per_sm == 1 else half
    sizes = product((most_warps, min(most_warps, 8), 4), (3, 2) if panels <= 4 else (2,))
    configs = (Config(block_m, panels * PANEL, *size, prefetch, per_sm, held) for size in sizes)
    return next(config for config in configs if config.smem_bytes(layout) <= room)


def _most_panels(layout: Layout, block_m: int, room: int, held: tuple[int, int]) -> int:
    """Gives the most that fit the registers, and `room` with the fewest warps and stages."""
    most = 9 if block_m < 16 else 8
    if not _streams(layout):
        most = 2 if len(layout.scale_groups) <= 2 else 1  # Looking scales up takes registers.
    configs = (Config(block_m, panels * PANEL, 4, 2, held=held) for panels in range(most, 0, -1))
    return next(config.panels for config in configs if config.smem_bytes(layout) <= room)


def _warps_per_sm(layout: Layout, block_m: int, panels: int, blocks: int) -> int:
    bits = layout.format.element.bits
    waits_for_scales = not _streams(layout)
    has_few_bytes_in_flight = panels * bits <= 8
    is_bound_by_dequant = blocks > 1 and bits == 4 and block_m < 16
    return 16 if waits_for_scales or has_few_bytes_in_flight or is_bound_by_dequant else 12
