"""The large-M kernel for Hopper, on `wgmma` in 16 bits or int8. Its plans are named `many_rows`.

Only `wgmma`'s A operand may come from registers, which is where weights are dequantized. So the
operands are swapped: B, the weights, is the instruction's A; the activations, "x", are its B; and
the accumulator holds D's tile transposed.

    Load      One producer thread fills a ring of stages by TMA, with the weights still packed.
              Scales that promote the accumulator are read from global memory instead.
              If x's rows are gathered, all the producer's threads copy them by `cp.async`.
    Multiply  Each consumer warpgroup dequantizes a few fragments and commits their `wgmma`s, which
              run while it dequantizes the next few. Dense weights stay in shared memory.
              In a gated product, one consumer has the gate's weights and the other has up's.
    Wait      TMA completes a stage's `full` barrier, and each consumer warp arrives on `empty`.
              One commit stays in flight, so a stage is released after the next one's first commit.
              Weights' scales that do not fold are the accumulator's unit: at each new block, the
              consumer waits for its `wgmma`s and rescales, while another has the tensor cores.
              A format's offsets follow the main loop, as `sm90_offsets.py` tells.
              With promotion, each commit is awaited and scaled before the next is dequantized.
    Store     Through shared memory: by a proxy fence and TMA for a 16-bit or float32 D; as a
              sum over the cluster if that split K; or else by threads. A persistent block's
              producer meanwhile loads its next tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

from anygemm.backends import split_k
from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.generic import range_checked
from anygemm.backends.nvidia.dequant.fragments import MMA_K
from anygemm.backends.nvidia.dequant.scales import streams
from anygemm.backends.nvidia.gemm import sm90_epilogue, sm90_offsets
from anygemm.backends.nvidia.gemm.inputs import Inputs, likely_rows
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.gemm.sm90_loads import (
    MAX_BATCH_RANK,
    MAX_GATHERED_BYTES,
    DenseStage,
    GatheredRows,
    OperandStage,
    PackedStage,
    tma_can_load,
)
from anygemm.backends.nvidia.gemm.sm90_pipeline import (
    Pipeline,
    Work,
    fitted,
    halves_of,
    persistent_launch,
)
from anygemm.backends.nvidia.gemm.sm90_rescaling import Turns, Units
from anygemm.backends.nvidia.ptx import pdl, wgmma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.backends.nvidia.ptx.wgmma import MMA_M, SmemDescriptor
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common.dense import DenseMatrix
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scaling import Accumulator, constant_run
from anygemm.common.scheduler import Dequants, Gemm, Tile, count_tiles
from anygemm.formats import MAX_EXTENT
from anygemm.lang.control import Variable, loop, otherwise, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.threads import thread, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import Type, f32, i32
from anygemm.lang.values import Value, ceil_div, constant, round_up, vector
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.operand import DenseKind, Kind, Packed, PackedKind
from anygemm.runtime.plan import KernelKey, Plan

_TILES = (
    *((block_m, 128, 2) for block_m in (16, 32, 64, 128, 160, 192, 256)),
    *((block_m, 256, 2) for block_m in (64, 128)),
    *((block_m, 192, 3) for block_m in (32, 64, 128)),
)
"""The choices of block_m, block_n and the number of consumers."""
_SPLITS = ((1, 1), (2, 1), (3, 1), (1, 4), (1, 8))
"""Ways to split K: over a cluster, and through the workspace. Clusters of 4 leave SMs idle."""
_OFFERED_PLANS = 4


def kernel(gpu: Gpu, kind: ProblemKind, x: DenseKind, dequants: Dequants, config: Config) -> Kernel:
    with Kernel("many_rows", gpu.target, config.threads, config.blocks_per_sm) as traced:
        pipeline = Pipeline(config, *_stage_layouts(config, x, kind.b))
        pdl.wait()
        gemm = Gemm(kind, dequants)
        with range_checked(gpu, gemm):
            with pipeline.producer(gemm, consumer_registers=224 if config.gathers else 232) as work:
                x_rows = _gathered_rows(pipeline, gemm, work.tile) if config.gathers else None
                with loop(work.k_start, work.k_stop, config.block_k) as k:
                    pipeline.producer_acquire(work.tile)
                    pipeline.tma_load(work.tile, k)
                    if x_rows:
                        pipeline.gather(x_rows, k)
                    pipeline.advance()
                if kind.has_offsets:
                    sm90_offsets.produce(pipeline, work)
            with pipeline.consumers(gemm) as work:
                compute = partial(_compute, pipeline, PART_TYPES[x.dtype], kind, dequants, work)
                sm90_epilogue.store(config, work.tile, _at_its_height(config, work.tile, compute))
    return traced


def _at_its_height(
    config: Config, tile: Tile, compute: Callable[[int], list[Value]]
) -> list[Value]:
    """A group's last tile is seldom full, so it takes the main loop whose MMAs just cover it."""
    if not config.row_step:
        return compute(config.block_m)
    acc = [Variable(0, f32.x(config.block_m // 2)) for _ in range(config.mma_tiles)]

    def run(height: int) -> None:
        for whole, part in zip(acc, compute(height), strict=True):
            whole.value = vector([*part, *[constant(0, f32)] * (whole.type.length - len(part))])

    with ExitStack() as taller:
        for height in range(config.row_step, config.block_m, config.row_step):
            with when(tile.stop_row - tile.row <= height):
                run(height)
            taller.enter_context(otherwise())
        run(config.block_m)
    return [whole.value for whole in acc]


def _compute(
    pipeline: Pipeline, type: Type, kind: ProblemKind, dequants: Dequants, work: Work, height: int
) -> list[Value]:
    """Gives the accumulator of each MMA tile, for the first `height` rows of x."""
    interval, rows = promotion.interval(kind, dequants), range(height)
    acc = _mainloop(pipeline, type, interval, work, rows)
    if kind.has_offsets:
        sm90_offsets.consume(pipeline, work, acc)
    values = [wgmma.fence_operand(each.value) for each in acc]
    if interval != promotion.ONCE:
        return values
    return [y * pipeline.scales(work.tile, i, work.k_start, rows) for i, y in enumerate(values)]


def _gathered_rows(pipeline: Pipeline, gemm: Gemm, tile: Tile) -> GatheredRows:
    assert isinstance(pipeline.x, DenseStage)
    x = gemm.gathered(
        DenseMatrix.declare("x", pipeline.x.kind, (tile.stop_row, gemm.k), tile.batch)
    )
    threads = pipeline.config.producer_threads
    return GatheredRows(pipeline.x, x, tile.row, thread() % threads, threads)


def _mainloop(
    pipeline: Pipeline, type: Type, interval: int | None, work: Work, rows: range
) -> list[Accumulator]:
    """Scales that neither fold nor rescale promote the accumulator every `interval` of K."""
    config, tile = pipeline.config, work.tile
    assert isinstance(pipeline.x, DenseStage)
    mma_tiles = range(config.mma_tiles)
    acc = [Accumulator((f32 if type.is_float else i32).x(len(rows) // 2)) for _ in mma_tiles]
    steps, promotes = config.block_k * type.size // 32, interval not in (None, promotion.ONCE)
    steps_per_commit = min(steps // 2, 4) if isinstance(pipeline.b, PackedStage) else steps
    if interval and promotes:
        steps_per_commit = math.gcd(interval // MMA_K, steps)
    if units := Units.of(tile.b, acc, config):
        steps_per_commit = math.gcd(steps_per_commit, units.steps)
    partials = [each.partial(promotes) for each in acc]

    previous, turns = Variable(-1), Turns(config)
    with loop(work.k_start, work.k_stop, config.block_k) as k:
        pipeline.consumer_wait()
        x = pipeline.x.descriptors(pipeline.smem(pipeline.stage.value)[0], 0)
        weights = [_Weights(pipeline, tile, type, i, k) for i in mma_tiles]
        for first in range(0, steps, steps_per_commit):
            operands = [each.operands(range(first, first + steps_per_commit)) for each in weights]
            if units and first % units.steps == 0:
                ratios = units.change([each.tile(first // 4).scales for each in weights], first % 4)
                with units.if_new_block(k):
                    wgmma.wait_group(0)
                    units.rescale(ratios)
                turns.wait()
            wgmma.fence()
            for step, i in product(range(steps_per_commit), mma_tiles):
                accumulate = step > 0 or not promotes
                wgmma.mma_async(partials[i], operands[i][step], x[first + step], type, accumulate)
            wgmma.commit_group()
            if units and (first + steps_per_commit) % units.steps == 0:
                turns.pass_on()
            if promotes:
                scales = [pipeline.scales(tile, i, k + first * MMA_K, rows) for i in mma_tiles]
                wgmma.wait_group(0)
                for i in mma_tiles:
                    acc[i].promote(wgmma.fence_operand(partials[i].value), scales[i])
            else:
                wgmma.wait_group(1)
            if first == 0:
                with when(previous.value >= 0):
                    pipeline.consumer_release(previous.value)
        previous.value = pipeline.stage.value
        pipeline.advance()
    wgmma.wait_group(0)
    with when(previous.value >= 0):
        pipeline.consumer_release(previous.value)
    turns.finish()
    if units:
        units.rescale(units.current)
    return acc


class _Weights:
    """The 64 rows of weights that one MMA tile has in the current stage."""

    def __init__(self, pipeline: Pipeline, tile: Tile, type: Type, mma_tile: int, k: Value) -> None:
        self._b, self._type, stage = pipeline.b, type, pipeline.stage.value
        self._start = pipeline.smem(stage)[1], pipeline.mma_tile_start(mma_tile)
        if isinstance(self._b, PackedStage):
            self.tile = pipeline.weight_tiles(tile, stage, mma_tile, k)

    def operands(self, steps: range) -> list[Value] | list[SmemDescriptor]:
        """Gives the A operand of each of these MMAs: a descriptor, or a dequantized fragment."""
        if isinstance(self._b, DenseStage):
            return self._b.descriptors(*self._start)[steps.start : steps.stop]
        if not self._b.kind.transposed:
            return [wgmma.fence_operand(self.tile(i // 4).fragment(i % 4)) for i in steps]
        # Each step has a packed tile of its own, of which each warp wants other columns.
        tiles = [self.tile(step) for step in steps]
        fragments = Variable(0, self._type.x(8 * len(steps)))
        for warp in range(4):
            with when(wave() % 4 == warp):
                fragments.value = vector([tile.transposed_fragment(warp) for tile in tiles])
        return [wgmma.fence_operand(fragment) for fragment in fragments.value.split(8)]


def _stage_layouts(config: Config, x: DenseKind, b: Kind) -> tuple[OperandStage, OperandStage]:
    activations = DenseStage("x", x, config.block_m, config.block_k, config.row_step)
    if isinstance(b, PackedKind):
        format = b.layout.format
        is_scaled_once = format.block_length == MAX_EXTENT and len(format.block_planes) == 1
        return activations, PackedStage(
            "b", b, config.shape[1], config.block_k, () if is_scaled_once else streams(b)
        )
    return activations, DenseStage("b", b, config.shape[1], config.block_k)


# Preconditions and plans


def supports(backend: GpuBackend, problem: Problem) -> Inputs | None:
    """Gives the inputs for this kernel, if it can run the problem."""
    b, can_load = problem.b, "wgmma" in backend.gpu.target.features and tma_can_load(problem.b)
    can_load &= tma_can_load(problem.up or b)
    can_load &= not problem.a_rows or problem.m * problem.a.strides[-2] < MAX_GATHERED_BYTES
    inputs = Inputs.of(backend, problem, k_major=False) if can_load else None
    if not inputs or not isinstance(b, Packed) or not b.layout.format.offset:
        return inputs
    if (
        problem.a_rows
        or not _rescaled_every(inputs)
        or b.layout.format.block_length % sm90_offsets.SUMMED
    ):
        return None
    start = round_up(inputs.workspace, 256)
    sums, launch = sm90_offsets.prepass(backend, inputs.x, start)
    end = start + math.prod(sums.shape) * sums.dtype.itemsize
    return replace(inputs, sums=sums, prepass=(*inputs.prepass, launch), workspace=end)


def _dequants(inputs: Inputs) -> Dequants:
    """The weights' scales rescale, unless they hold for all of K or x promotes as it goes."""
    b, kind = inputs.problem.b.kind, inputs.problem.kind
    changes_along_k = (
        isinstance(b, PackedKind) and not b.transposed and constant_run(b) < MAX_EXTENT
    )
    x_is_steady = promotion.interval(kind, (inputs.x_dequant, None)) in (None, promotion.ONCE)
    return inputs.dequants(may_rescale=changes_along_k and x_is_steady)


def _rescaled_every(inputs: Inputs) -> int:
    """Gives how far along K the accumulator keeps its unit, or 0 if it is never rescaled."""
    of_b = _dequants(inputs)[1]
    return of_b.format.block_length if of_b and of_b.rescales else 0


def plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    """Gives a few plans of distinct tiles, the one with the fewest estimated cycles first."""
    if inputs := supports(backend, problem):
        distinct: dict[tuple[int, ...], tuple[Config, int]] = {}
        for config, slices in sorted(_configs(inputs), key=lambda x: _cycles(inputs, *x)):
            distinct.setdefault((*config[:2], config.cluster_k, slices), (config, slices))
        for config, slices in list(distinct.values())[:_OFFERED_PLANS]:
            plan = partial(_plan, inputs, config)
            if slices == 1:
                yield plan(problem)
            else:
                yield split_k.split_k(backend, problem, slices, plan, inputs.workspace)


def rows_at_a_time(backend: GpuBackend, problem: Problem) -> int:
    """Divides M into equal parts, for each of which the pre-pass's copy fits the workspace."""
    a, inputs = problem.a, None if problem.batch else supports(backend, problem)
    if not inputs or inputs.workspace <= MAX_WORKSPACE or (isinstance(a, Packed) and a.transposed):
        return problem.m
    multiple = math.lcm(256, a.row_multiple if isinstance(a, Packed) else 1)
    m = int(problem.m)
    most = max(MAX_WORKSPACE // (inputs.workspace // m) // multiple, 1) * multiple
    return round_up(ceil_div(m, ceil_div(m, int(most))), multiple)


def _plan(inputs: Inputs, config: Config, problem: Problem) -> Plan:
    """`problem` is the inputs' own, or its split-K slices."""
    gpu, x = inputs.backend.gpu, inputs.x.broadcast(problem.a.shape)
    x_stage, b_stage = _stage_layouts(config, inputs.x_kind, problem.b.kind)
    key = KernelKey(kernel, (gpu, problem.kind, inputs.x_kind, _dequants(inputs), config))
    maps = x.arguments("x") if config.gathers else x_stage.maps(x)
    for stage, weights in zip(
        halves_of(b_stage, config), (problem.b, problem.up or problem.b), strict=False
    ):
        maps |= stage.maps(weights)
    if inputs.sums:
        sums = inputs.sums.broadcast((*problem.a.shape[:-1], inputs.sums.shape[-1]))
        maps |= sm90_offsets.stage_layout(config).maps(sums)
    launch = persistent_launch(gpu, key, problem, config, maps)
    m, n, cluster = config.block_m, config.block_n, config.cluster_k
    summary = f"wgmma in {inputs.type}, tiles of {m} x {n}, {config.stages} stages"
    name = f"many_rows {m}x{n}" + f" cluster {cluster}" * (cluster > 1)
    return replace(inputs.plan(name, summary, launch), rescales=_rescaled_every(inputs) > 0)


def _configs(inputs: Inputs) -> Iterator[tuple[Config, int]]:
    """Gives each config that fits, with the number of split-K slices in the workspace."""
    problem, sm_count = inputs.problem, inputs.backend.gpu.sm_count
    is_m_major = inputs.x.kind.axis != COLUMNS or (
        isinstance(problem.a, Packed) and problem.a.transposed
    )
    least, most = 64 if is_m_major else 16, _most_accumulators(inputs)
    rescaled_every, halves = _rescaled_every(inputs), len(problem.kind.weight_names)
    is_ragged = problem.sizes is not None and not is_m_major and inputs.type.is_float
    for block_m, block_n, consumers in _TILES:
        # A third consumer halves the registers that the accumulators can have.
        size = block_m * block_n // (consumers * MMA_M) * (consumers - 1)
        is_too_large = block_m >= 2 * likely_rows(problem) or size > most
        if block_m < least or (is_too_large and size != least):
            continue
        if halves > 1 and consumers != halves:
            continue
        if block_m > 64 and block_m % 64 and (is_m_major or problem.d.kind.axis != COLUMNS):
            continue  # A TMA box along M is one swizzle atom, of 64 elements.
        atoms = 1 if size > 128 or most < 128 else 2 if size > 64 else 4
        if rescaled_every and consumers == 3:
            atoms = max(atoms, 2)
        # Turns gain 3% to 6% on these tiles, unless rescaling itself is the limit.
        ping_pong = rescaled_every > MMA_K and block_m >= 128 and block_n == 128
        tiles = count_tiles(problem, block_m, block_n // halves)
        for cluster_k, slices in _SPLITS:
            ways = cluster_k * slices
            has_room = tiles * ways <= (sm_count if cluster_k < 3 else sm_count * 3 // 4)
            can_slice = slices == 1 or (
                len(problem.batch) < MAX_BATCH_RANK
                and split_k.can_split(problem, slices, inputs.workspace)
            )
            if ways == 1 or (has_room and can_slice and problem.k >= 256 * ways):
                # Two small blocks on an SM hide each other's waits.
                is_paired = ways == 1 and tiles > sm_count and consumers == 2 and size <= most // 4
                block_k = min(atoms, 4 >> is_paired) * SWIZZLE_BYTES // inputs.type.size
                config = Config(
                    *(block_m, block_n, block_k, consumers),
                    cluster_k=cluster_k,
                    blocks_per_sm=1 + is_paired,
                    ping_pong=ping_pong,
                    halves=halves,
                    gathers=problem.kind.gathers,
                    row_step=_row_step(block_m, block_n, is_paired) if is_ragged else 0,
                )
                if found := _deepest(inputs, config, slices):
                    yield found, slices


def _row_step(block_m: int, block_n: int, is_paired: bool) -> int:
    """Under 32 rows, the time goes to dequantizing anyway.

    Where registers are tight, more heights than these would make ptxas serialize the MMAs.
    """
    heights = 1 if is_paired else 4 if block_n == 128 else 2
    step = max(block_m // heights, 32)
    return step if step < block_m else 0


def _deepest(inputs: Inputs, config: Config, slices: int) -> Config | None:
    """Halves `block_k`, down to one swizzle atom, until three stages fit."""
    problem, block_k = inputs.problem, config.block_k
    if slices > 1:
        problem, block_k = split_k.slices_of(problem, slices), min(block_k, split_k.SLICE_MULTIPLE)
    while True:
        config = config._replace(block_k=block_k)
        layouts = _stage_layouts(config, inputs.x_kind, problem.b.kind)
        found = fitted(inputs.backend.gpu, problem, config, layouts)
        if (found and found.stages >= 3) or block_k * inputs.type.size == SWIZZLE_BYTES:
            return found
        block_k //= 2


def _most_accumulators(inputs: Inputs) -> int:
    """Gives the most for block_m * mma_tiles. Promotion and looked-up scales take registers too."""
    b, dequants = inputs.problem.b, _dequants(inputs)
    interval = promotion.interval(inputs.problem.kind, dequants)
    if dequants[0] and not dequants[0].folds and interval != promotion.ONCE:
        return 64 if interval and interval >= 64 else 32
    has_odd_blocks = isinstance(b, Packed) and b.layout.format.block_length % 16
    is_light = interval is None or (interval == promotion.ONCE and not dequants[0])
    return 256 if is_light and not has_odd_blocks else 128


def _cycles(inputs: Inputs, config: Config, slices: int) -> float:
    """Estimates the time. The constants were fitted on an H100 and an H200."""
    problem, sm_count, ways = inputs.problem, inputs.backend.gpu.sm_count, config.cluster_k * slices
    tiles, height = _likely_tiles(problem, config)
    rounds = ceil_div(tiles * ways, sm_count)
    bits = problem.b.layout.format.element.bits if isinstance(problem.b, Packed) else 4
    area = height * config.block_n
    per_64_of_k = math.hypot(area / 32, config.block_n * (1 + bits / 4)) + 32  # MMA and dequant
    rescales = _rescaled_every(inputs) > 0
    per_64_of_k += 32 * rescales
    if problem.sizes:  # Few tiles share a group's rows of x, so loading those counts too.
        per_64_of_k += height
    computing = rounds * ceil_div(problem.k, 64 * ways) * per_64_of_k
    weight_bytes = config.halves * problem.n * problem.k * bits / 8
    streaming = weight_bytes / (16 * sm_count)  # An SM gets 16 bytes a cycle.
    adding = rounds * area / 7 * (ways > 1) + (8000 + 1000 * rescales) * (slices > 1)
    return max(computing, streaming) + adding


def _likely_tiles(problem: Problem, config: Config) -> tuple[int, int]:
    """Gives the number of tiles that have rows, and the mean height of their MMAs."""
    if problem.sizes is None:
        return count_tiles(problem, *config.shape), config.block_m
    m, groups = int(problem.m), min(problem.batch[0], int(problem.m))
    down = max(m / config.block_m + groups / 2, groups)
    height = (m + groups * config.row_step / 2) / down
    tiles = round(down * ceil_div(problem.n, config.shape[1]))
    return tiles, min(round(height), config.block_m) if config.row_step else config.block_m
