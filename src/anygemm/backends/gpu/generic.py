"""The general GPU kernel: any types, formats and strides. In float64, it is also the fallback.

Each iteration issues the loads of later tiles of A and B, multiplies earlier ones from shared
memory meanwhile, then dequantizes the new ones into shared memory and waits at a barrier. An
operand that needs no conversion goes by cp.async instead. The epilogue goes through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from anygemm.backends import split_k
from anygemm.backends.base import Backend
from anygemm.backends.gpu import promotion, tiling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.epilogue import finish_in_bands
from anygemm.backends.gpu.fetch import fetch, store_pending
from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.common.loaders import Loader
from anygemm.common.scaling import Accumulator
from anygemm.common.scheduler import FALLBACK, Dequants, Gemm, Tile, count_tiles, tile_arguments
from anygemm.lang.control import loop, otherwise, when
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument, shared_scope
from anygemm.lang.threads import barrier, block, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import Type, f32, f64, i32
from anygemm.lang.values import Value, constant, where
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Dense
from anygemm.runtime.plan import KernelKey, Launch, Plan

MIN_SLICE_K = 256
"""The shortest split-K slice that is worth giving to an idle SM."""
MAX_STRIDE = 1 << 22
"""With fewer bytes than this between rows, any tile lies within 2 GiB of its corner."""


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    type: Type
    """The type of the operands in shared memory."""
    waves: tuple[int, int]
    unroll_k: int
    stages: int
    fma_side: int = 0
    """If this is not 0, there is no MMA, and each lane accumulates a square this large by FMAs."""
    promotion_interval: int = 0
    cp_async: tuple[bool, bool] = (False, False)
    """Whether A, and B, reach shared memory by cp.async."""
    rebases: bool = False
    """Whether global memory is reached through `Gpu.rebased`."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.block_m, self.block_n

    def mma(self, gpu: Gpu, *axes: int) -> MatrixInstruction:
        found = None if self.fma_side else gpu.matrix_instruction(self.type)
        return found or tiling.fma_as_mma(self.type, gpu.target.wave_size, self.fma_side, *axes)


def configs(gpu: Gpu, kind: ProblemKind) -> Iterator[Config]:
    """Gives the configs that fit the chip, largest first."""
    type, dequants = tiling.operand_type(gpu, kind)
    operands, fma_side = (kind.a, kind.b), 0 if gpu.matrix_instruction(type) else 4
    interval = math.gcd(run, 32) if (run := promotion.interval(kind, dequants)) else 0
    can_copy = gpu.has_cp_async and not kind.is_complex and not kind.is_permuted
    copies = [can_copy and tiling.is_raw(x, type) for x in operands]
    block_k = 32 if type == f32 and all(copies) else tiling.BLOCK_K[type.size]
    block_k = max(block_k, *(tiling.min_extents(x)[1] for x in operands))
    unroll_k = interval or (4 if fma_side and type != f32 else 64 // type.size)

    for shape in tiling.tile_shapes(gpu, kind, type, block_k, promotes=interval > 0):
        axes = map(tiling.smem_axis, operands)
        a_size, b_size = (
            tile_bytes(type, (n, block_k), x) for n, x in zip(shape, axes, strict=True)
        )
        size = a_size + b_size * len(kind.weight_names)
        is_deep = all(copies) and 6 * size <= gpu.smem_capacity
        if stages := min(gpu.smem_capacity // size, 3 if is_deep else 2):
            waves = (2, 4) if shape == (128, 128) and gpu.target.wave_size == 32 else (2, 2)
            cp_async = copies[0] and stages > 1, copies[1] and stages > 1
            unroll = block_k if is_deep and type == f32 and shape[0] <= 64 else unroll_k
            yield Config(*shape, block_k, type, waves, unroll, stages, fma_side, interval, cp_async)


def best_config(gpu: Gpu, problem: Problem) -> Config:
    """Gives the largest config that nearly fills the chip and is not mostly padding."""
    *larger, smallest = configs(gpu, problem.kind)
    wanted = 192 * gpu.sm_count // gpu.target.wave_size
    fills = (x for x in larger if count_tiles(problem, *x.shape) * math.prod(x.waves) >= wanted)
    return next((x for x in fills if 2 * problem.rows_together > x.block_m), smallest)


def _fallback_config(gpu: Gpu, kind: ProblemKind) -> Config:
    """Keeps code and registers small, since the fallback is in every kernel that has scales."""
    (min_m, a_k), (min_n, b_k) = tiling.min_extents(kind.a), tiling.min_extents(kind.b)
    blocking = max(min_m, gpu.target.wave_size // 2), max(min_n, 32), max(a_k, b_k, 16)
    return Config(*blocking, f64, waves=(2, 2), unroll_k=2, stages=1, fma_side=2)


def can_rebase(gpu: Gpu, problem: Problem, may_gather: bool = False) -> bool:
    """With `may_gather`, the caller does not reach gathered rows through a buffer."""
    strides: list[int] = []
    for x in (problem.a, problem.b, problem.up or problem.b, problem.d):
        strides += (
            x.strides[-2:] if isinstance(x, Dense) else [x.geometry.regions[0].panel // PANEL]
        )
    kind = problem.kind._replace(gathers=False) if may_gather else problem.kind
    is_plain = not problem.is_complex and not kind.is_permuted
    return gpu.has_buffers and is_plain and all(0 <= s < MAX_STRIDE for s in strides)


def splits_to_fill(gpu: Gpu, problem: Problem, shape: tuple[int, int]) -> int:
    """Gives the number of split-K slices that puts idle SMs to work."""
    sms_per_tile = gpu.sm_count // int(count_tiles(problem, *shape))
    wanted = min(2 * sms_per_tile, problem.k // MIN_SLICE_K, 64) if sms_per_tile > 1 else 1
    return wanted if wanted > 1 and split_k.can_split(problem, wanted) else 1


def plans(backend: Backend, gpu: Gpu, problem: Problem) -> Iterator[Plan]:
    """Gives the best config, with split-K first if SMs would idle, then the other choices."""
    best = best_config(gpu, problem)
    wanted, best_plan = splits_to_fill(gpu, problem, best.shape), partial(plan, gpu, best)
    if wanted > 1:
        yield split_k.split_k(backend, problem, wanted, best_plan)
    yield best_plan(problem)
    yield from (plan(gpu, other, problem) for other in configs(gpu, problem.kind) if other != best)
    for splits in split_k.OFFERED_SPLITS:
        if splits != wanted and split_k.can_split(problem, splits):
            yield split_k.split_k(backend, problem, splits, best_plan)


def plan(gpu: Gpu, config: Config, problem: Problem) -> Plan:
    kind, config = problem.kind, config._replace(rebases=can_rebase(gpu, problem))
    key = KernelKey(tiled, (gpu, kind, tiling.operand_type(gpu, kind)[1], config))
    (block_m, block_n, block_k, type, *_), mma = config, config.mma(gpu, COLUMNS, COLUMNS)
    summary = f"tiles of {block_m} x {block_n} x {block_k} in {type}, on {mma.name}"
    launch = replace(gemm_launch(gpu, key, problem, config.shape), pdl=False)
    return Plan(f"tiled {block_m}x{block_n}", summary, (launch,))


def gemm_launch(
    gpu: Gpu,
    key: KernelKey,
    problem: Problem,
    shape: tuple[int, int],
    blocks: int = 0,
    cluster: int = 1,
    **extra: Any,
) -> Launch:
    """Launches a block for each tile of `shape`, or `blocks` persistent ones."""
    arguments = problem.arguments() | tile_arguments(problem, *shape) | extra
    fallback = _fallback_config(gpu, problem.kind).shape
    arguments |= tile_arguments(problem, *fallback, name="fallback_tiles")
    arguments["blocks"] = blocks or arguments["tiles"]
    return Launch(key, arguments["blocks"], arguments, cluster)


def tiled(gpu: Gpu, kind: ProblemKind, dequants: Dequants, config: Config) -> Kernel:
    with Kernel("tiled", gpu.target, math.prod(config.waves) * gpu.target.wave_size) as kernel:
        gpu.begin()
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            _compute_tile(gpu, config, gemm.tile(block(), *config.shape))
    return kernel


@contextmanager
def range_checked(gpu: Gpu, gemm: Gemm) -> Iterator[None]:
    """Runs its body if the scales are in range. If not, the grid runs the float64 fallback."""
    in_range = gemm.scales_in_range
    if in_range is None:
        yield
        return
    with shared_scope(), when(in_range):
        yield
    with otherwise():
        fallback = Gemm(gemm.kind, FALLBACK, "fallback_tiles")
        config = _fallback_config(gpu, gemm.kind)
        with loop(block(), fallback.tile_count, argument("blocks", i32)) as index:
            _compute_tile(gpu, config, fallback.tile(index, *config.shape))
            barrier()


def _compute_tile(gpu: Gpu, config: Config, tile: Tile) -> None:
    mma, block_k, stages = config.mma(gpu, tile.a.axis, tile.b.axis), config.block_k, config.stages
    (waves_m, waves_n), (mma_m, mma_n, mma_k) = config.waves, mma.shape
    # A wave's fragments are spread over the tile, so that each band of rows has one of each.
    wave_row, wave_column = wave() // waves_n * mma_m, wave() % waves_n * mma_n
    rows = range(0, config.block_m, waves_m * mma_m)
    columns = range(0, config.block_n, waves_n * mma_n)
    multiplies = wave() < waves_m * waves_n  # The fallback may run in a block that has more waves.
    halves, acc_type = tile.halves, mma.accumulator.x(mma.c.slot_count)
    places = list(product(range(len(halves)), columns))
    accs = [{place: Accumulator(acc_type) for place in places} for _ in rows]

    def accumulate(
        tile: Tile, acc: Accumulator, a: list[Value], b: list[Value], at: tuple[Value, Value, Value]
    ) -> None:
        """An operand's offsets are the scales of a second term, in which its elements are ones."""
        terms: list[tuple[list[Value], list[Value], Loader | None]] = [(a, b, None)]
        if offset := promotion.offset_operand(tile):
            ones = [constant(1, x.type) for x in (a if offset is tile.a else b)]
            terms.append((ones, b, offset) if offset is tile.a else (a, ones, offset))
        for a_frags, b_frags, offsets in terms:
            partial = acc.partial(config.promotion_interval > 0)
            for a_frag, b_frag in zip(a_frags, b_frags, strict=True):
                partial.value = mma(a_frag, b_frag, partial.value)
            if config.promotion_interval:
                acc.promote(partial.value, promotion.of_both(tile, mma.c, *at, offsets=offsets))

    def multiply(a: SmemTile, bs: list[SmemTile], stage_k: Value) -> None:
        interval = config.promotion_interval or mma_k
        with loop(0, block_k, config.unroll_k) as start:
            a, bs = a.corner(wave_row, start), [b.corner(wave_column, start) for b in bs]
            for k in range(0, config.unroll_k, interval):
                ks = range(k, k + interval, mma_k)
                a_frags = [[gpu.load_fragment(a, mma.a, i, at) for at in ks] for i in rows]
                for half, j in places:
                    b_frags = [gpu.load_fragment(bs[half], mma.b, j, at) for at in ks]
                    for i, line, row_frags in zip(rows, accs, a_frags, strict=True):
                        at = (
                            tile.row + wave_row + i,
                            tile.column + wave_column + j,
                            stage_k + start + k,
                        )
                        accumulate(halves[half], line[half, j], row_frags, b_frags, at)

    with shared_scope():
        a = SmemTile.allocate(config.type, (config.block_m, block_k), tile.a.axis, stages)
        bs = [
            SmemTile.allocate(config.type, (config.block_n, block_k), tile.b.axis, stages)
            for _ in halves
        ]
        ahead, (a_async, b_async) = max(stages - 1, 1), config.cp_async
        stop = where(tile.k_stop > tile.k_start, tile.k_stop + ahead * block_k, 0)
        with loop(tile.k_start, stop, block_k) as k:
            stage = k // block_k % stages
            pending = fetch(gpu, tile.a, tile.row, k, a.copy(stage), a_async, config.rebases)
            for loader, b in zip(tile.weights, bs, strict=True):
                pending += fetch(
                    gpu, loader, tile.column, k, b.copy(stage), b_async, config.rebases
                )
            with when((k >= tile.k_start + ahead * block_k) & multiplies):
                a_oldest, *b_oldest = (x.copy((stage + 1) % stages) for x in (a, *bs))
                multiply(a_oldest, b_oldest, k - ahead * block_k)
            if stages == 1:
                barrier()  # Every wave must have read the only stage before it is overwritten.
            store_pending(pending)
            if a_async or b_async:
                gpu.commit_and_wait(ahead - 1)
            barrier()
        if ahead > 1:  # The epilogue reuses the memory that the last copies are still writing.
            gpu.commit_and_wait(0)
            barrier()

    epilogue, origin = tile.epilogue(), (tile.row, tile.column)
    if config.rebases:
        epilogue.d = epilogue.d.rebased(gpu.rebased, *origin)
    bands = [
        [
            (wave_row, half * config.block_n + wave_column + j, x.value)
            for (half, j), x in line.items()
        ]
        for line in accs
    ]
    finish_in_bands(
        epilogue, mma.c, bands, origin, (rows.step, len(halves) * config.block_n), multiplies
    )
