"""Hopper's epilogue. `wgmma` leaves D's tile transposed, so every way goes through smem.

A 16-bit or float32 D is finished in registers and leaves by TMA stores, or by plain copies where a
group ends within the tile. A cluster that split K adds its accumulators through distributed shared
memory. Any other D is written by threads.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from itertools import product
from operator import add

from anygemm.backends.gpu.epilogue import Team, finish
from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.backends.nvidia.dequant.scales import deferred_shift
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.gemm.sm90_loads import batch_coordinates, dense_map, suits_tma
from anygemm.backends.nvidia.ptx import tma, wgmma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.backends.nvidia.ptx.wgmma import MMA_M, WARPGROUP
from anygemm.common.epilogue import Epilogue, Terms
from anygemm.common.loaders import PackedLoader
from anygemm.common.scheduler import Tile
from anygemm.formats import dtypes
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS, LaneLayout, Mode
from anygemm.lang.memory import Pointer, shared
from anygemm.lang.threads import block, lane, thread, wave
from anygemm.lang.types import f32, u8, u32
from anygemm.lang.values import Value, as_value, minimum, vector
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Arguments, Packed

SUBTILE_M = 32
"""The rows that pass through shared memory at a time, in float32."""
_MAX_UNROLLED_NODES = 32
_BOTH_CONSUMERS = 3
"""A named barrier that two consumers do not use on their own."""
Origin = tuple[Value, Value]


def tma_store_m(problem: Problem, config: Config) -> int:
    """Gives the rows of a subtile if TMA can store this D, and otherwise 0."""
    c, d, epilogue = problem.output.c, problem.d, problem.output.epilogue
    scatters = any(
        isinstance(x, Packed) and x.transposed and x.layout.format.permuted
        for x in (problem.a, problem.b)
    )
    # Finishing in registers repeats the epilogue's code for every accumulator.
    is_plain = not scatters and (
        epilogue is None or len(set(epilogue.walk())) <= _MAX_UNROLLED_NODES
    )
    is_plain &= d.kind.axis == COLUMNS or not (problem.sizes or problem.up)
    is_plain &= not (isinstance(problem.a, Packed) and problem.a.layout.format.scales_rows)
    is_bias = c is None or (
        c.strides[-2] == 0
        and c.dtype in (*dtypes.HALVES, dtypes.float32)
        and d.kind.axis == COLUMNS
    )
    is_float32 = d.dtype == dtypes.float32 and d.kind.axis == COLUMNS and config.halves == 1
    is_float32 &= not problem.split_length
    has_type = (d.dtype in dtypes.HALVES or is_float32) and problem.acc_dtype == dtypes.float32
    # TMA writes 16 bytes at a time, even where a row ends sooner.
    suits = is_plain and is_bias and has_type and d.kind.aligned and suits_tma(d)
    if not suits or config.cluster_k > 1 or config.block_m < 64:
        return 0
    if config.halves > 1:
        return config.block_m // 2
    if is_float32:
        return SUBTILE_M
    # The tallest tiles leave in parts, which saves the room for a stage.
    return config.block_m if config.block_m < 192 else math.gcd(config.block_m, 128)


def smem_bytes(problem: Problem, config: Config) -> int:
    axis = COLUMNS if problem.sizes or problem.up else problem.d.kind.axis
    if config.cluster_k > 1:
        return tile_bytes(f32, (config.block_m, config.block_n), axis)
    if config.tma_store_m:
        return config.tma_store_m * config.block_n * problem.d.dtype.itemsize
    teams = config.consumers // config.halves
    return teams * tile_bytes(f32, (min(config.block_m, SUBTILE_M), config.block_n // teams), axis)


def maps(problem: Problem, config: Config) -> Arguments:
    rows = config.tma_store_m if problem.d.kind.axis == COLUMNS else MMA_M
    return dense_map("d_map", problem.d, rows) if config.tma_store_m else {}


def store(config: Config, tile: Tile, acc: list[Value]) -> None:
    """Finishes and writes a tile of D, given this consumer's accumulator for each MMA tile."""
    dequant = tile.b.dequant if isinstance(tile.b, PackedLoader) else None
    epilogue, origin = (
        tile.epilogue(deferred_shift(dequant) if dequant else 0),
        (tile.row, tile.column),
    )
    if config.cluster_k > 1:
        _over_cluster(epilogue, acc, origin, config.consumers, config.cluster_k)
        return
    with when((tile.row < tile.stop_row) | (not tile.is_grouped)):
        if config.tma_store_m:
            _by_tma(epilogue, acc, origin, config, tile.batch)
        else:
            _by_threads(epilogue, acc, origin, config.consumers)


def drain(config: Config) -> None:
    """Keeps the block alive while TMA, or the rest of its cluster, still reads its smem."""
    if config.tma_store_m:
        tma.wait_for_stores()
    if config.cluster_k > 1:
        tma.cluster_barrier()


def _by_threads(epilogue: Epilogue, acc: list[Value], origin: Origin, consumers: int) -> None:
    """A team is one consumer, or else the two that have a gated product's halves."""
    rows, halves, width = 2 * len(acc[0]), epilogue.halves, len(acc) * MMA_M
    subtile_m, team, threads = min(rows, SUBTILE_M), wave() // 4 // halves, halves * WARPGROUP
    shape = subtile_m, halves * width
    smem = SmemTile.allocate(acc[0].type.element, shape, epilogue.axis, consumers // halves).copy(
        team
    )
    with loop(0, minimum(rows, epilogue.shape[0] - origin[0]), subtile_m) as first:
        tma.named_barrier(1 + team, threads)
        for i in range(rows // subtile_m):
            with when(first == i * subtile_m):
                _to_smem(
                    smem,
                    [mma_tile.split(subtile_m // 2)[i] for mma_tile in acc],
                    wave() // 4 % halves * width,
                )
        tma.named_barrier(1 + team, threads)
        corner = origin[0] + first, origin[1] + team * width
        finish(epilogue, smem, corner, Team(threads, thread() % threads))


def _over_cluster(
    epilogue: Epilogue, acc: list[Value], origin: Origin, consumers: int, cluster_k: int
) -> None:
    """Each block lays its accumulators over its stages, then adds up a share of them in order."""
    width, threads = len(acc) * MMA_M, consumers * WARPGROUP
    smem = SmemTile.allocate(
        acc[0].type.element, (2 * len(acc[0]), consumers * width), epilogue.axis
    )
    tma.named_barrier(1, threads)
    _to_smem(smem, acc, wave() // 4 * width)
    tma.cluster_barrier()

    def total_at(place: Pointer) -> Value:
        parts = [tma.ld_shared_cluster(place, rank) for rank in range(cluster_k)]
        wrapping = place.type if place.type.is_float else u32
        return reduce(add, (part.view(wrapping) for part in parts)).view(place.type)

    team = Team(cluster_k * threads, block() % cluster_k * threads + thread())
    finish(epilogue, smem, origin, team, total_at)


def _by_tma(
    epilogue: Epilogue, acc: list[Value], origin: Origin, config: Config, batch: list[Value]
) -> None:
    """The stores run on during the next tile's main loop."""
    consumer, subtile_m, by_rows = wave() // 4, config.tma_store_m, epilogue.axis == COLUMNS
    box_n = SWIZZLE_BYTES // epilogue.kind.output.d.dtype.itemsize
    boxes, size = len(acc) * MMA_M // box_n, subtile_m * SWIZZLE_BYTES
    every = shared(u8, config.consumers * boxes * size, align=1024)
    smem, is_leader = every.advance(consumer * boxes * size), thread() % WARPGROUP == 0
    if epilogue.halves > 1:
        tiles = _exchanged(acc, smem, every.advance((1 - consumer) * boxes * size), is_leader)
        top, left = origin[0] + consumer * subtile_m, origin[1]
    else:
        tiles, top, left = [[x] for x in acc], origin[0], origin[1] + consumer * len(acc) * MMA_M
    columns = [mma_tile * MMA_M + wave() % 4 * 16 for mma_tile in range(len(acc))]
    terms = [_column_terms(epilogue, left + column + lane() // 4) for column in columns]

    def if_in_group(row: int) -> AbstractContextManager[None]:
        return when(top + row < epilogue.shape[0]) if epilogue.group else nullcontext()

    def store_subtile(first: int) -> None:
        with when(is_leader):
            tma.wait_for_stores()
        tma.named_barrier(1 + consumer, WARPGROUP)
        for row in range(0, subtile_m, 16):
            slots = slice((first + row) // 2, (first + row) // 2 + 8)
            with if_in_group(first + row):
                for halves, of_tile, column in zip(tiles, terms, columns, strict=True):
                    bits = epilogue.finished([x[slots] for x in halves], of_tile)
                    _stage(smem.advance(column // box_n * size), row, column % box_n, bits, by_rows)
        tma.fence_proxy_async()
        tma.named_barrier(1 + consumer, WARPGROUP)
        is_whole = _is_in_group(epilogue, top + first, subtile_m)
        with when(is_leader & is_whole):
            for box, row in product(
                range(boxes), range(0, subtile_m, subtile_m if by_rows else MMA_M)
            ):
                corner = [left + box * box_n, top + first + row][:: 1 if by_rows else -1]
                source = smem.advance(box * size + row * SWIZZLE_BYTES)
                tma.store(
                    source, tma.tensor_map("d_map"), corner + batch_coordinates("d_map", batch)
                )
        if epilogue.group:
            with when(~is_whole):
                _copy_out(epilogue, smem, (top + first, left), subtile_m, boxes)

    for first in range(0, 2 * len(tiles[0][0]), subtile_m):
        with if_in_group(first):
            store_subtile(first)


def _stage(box: Pointer, row: int, column: Value, bits: Value, by_rows: bool) -> None:
    """Writes a warp's 16 x 16 of D to a swizzled box."""
    if bits.type.element.size == 4:
        layout = wgmma.acc_layout(16).transposed()
        i, j = layout.origin(lane())
        for slot, x in enumerate(bits):
            down, across = layout.offset(slot)
            at = _swizzled(i + down % 8, (column + j + across) * 4)
            box.advance(at).advance((row + down // 8 * 8) * SWIZZLE_BYTES).cast(x.type).store(x)
        return
    lines = Mode(8, rows=1) if by_rows else Mode(8, columns=1)
    i, j = LaneLayout((lines, Mode(2, columns=8), Mode(2, rows=8)), ()).origin(lane())
    if by_rows:
        at = _swizzled(i, (column + j) * 2) + row * SWIZZLE_BYTES
    else:
        at = _swizzled(column + j, (i + row % MMA_M) * 2) + row // MMA_M * MMA_M * SWIZZLE_BYTES
    tma.stmatrix(box.advance(at), bits.view(u32), by_rows)


def _exchanged(
    acc: list[Value], mine: Pointer, theirs: Pointer, is_leader: Value
) -> list[list[Value]]:
    """Gives each MMA tile's gate and up: consumer 0 gets the upper rows, and consumer 1 the lower.

    They swap the halves that they do not keep, through each other's staging area, in two rounds.
    """
    is_up, length = wave() >= 4, len(acc[0]) // 2
    upper, lower = (
        [Variable(four) for x in acc for four in x.split(length)[i].split(4)] for i in (0, 1)
    )
    with when(is_leader):
        tma.wait_for_stores()
    for first in (0, len(upper) // 2):
        places = {
            first + i: 4 * (i * WARPGROUP + thread() % WARPGROUP) for i in range(len(upper) // 2)
        }
        tma.named_barrier(_BOTH_CONSUMERS, 2 * WARPGROUP)
        for sends, half in ((is_up, upper), (~is_up, lower)):
            with when(sends):
                for i, place in places.items():
                    theirs.cast(f32)[place] = half[i].value
        tma.named_barrier(_BOTH_CONSUMERS, 2 * WARPGROUP)
        for sends, half in ((is_up, upper), (~is_up, lower)):
            with when(sends):
                for i, place in places.items():
                    half[i].value = (mine.cast(f32) + place).load(4)
    gates, ups = (vector([four.value for four in half]).split(length) for half in (upper, lower))
    return [list(pair) for pair in zip(gates, ups, strict=True)]


def _is_in_group(epilogue: Epilogue, row: Value, rows: int) -> Value:
    """Whether TMA may write all these rows. It clips them only at the edge of D."""
    if epilogue.group is None:
        return as_value(True)
    return (
        (epilogue.group.first <= row)
        & (row + rows <= epilogue.shape[0])
        & ~epilogue.group.are_spare
    )


def _copy_out(epilogue: Epilogue, staged: Pointer, origin: Origin, rows: int, boxes: int) -> None:
    member, type = thread() % WARPGROUP, epilogue.d.start.type
    with loop(member // 8, minimum(rows, epilogue.shape[0] - origin[0]), WARPGROUP // 8) as row:
        first = staged.advance(_swizzled(row, member % 8 * 16)).cast(type)
        vectors = [
            first.advance(box * rows * SWIZZLE_BYTES).load(16 // type.size) for box in range(boxes)
        ]
        for box, bits in enumerate(vectors):
            column = origin[1] + (box * 8 + member % 8) * len(bits)
            epilogue.store_finished(origin[0] + row, column, bits, COLUMNS)


def _swizzled(line: Value, byte: Value) -> Value:
    return line * SWIZZLE_BYTES + (byte ^ line % 8 * 16)


def _column_terms(epilogue: Epilogue, column: Value) -> list[Terms]:
    """Of every four accumulator slots, 0 and 1 are in this column, and 2 and 3 are 8 further."""

    def by_slot(near: Value, far: Value) -> Value:
        return near if near is far else vector([near, near, far, far] * 2)

    pairs = zip(*(epilogue.terms(0, column + offset, 1, COLUMNS) for offset in (0, 8)), strict=True)
    return [
        Terms(
            by_slot(x.factor, y.factor),
            list(map(by_slot, x.parts, y.parts)),
            None if x.addend is None or y.addend is None else by_slot(x.addend, y.addend),
        )
        for x, y in pairs
    ]


def _to_smem(smem: SmemTile, acc: list[Value], left: Value | int) -> None:
    layout = wgmma.acc_layout(2 * len(acc[0])).transposed()
    for mma_tile, values in enumerate(acc):
        smem.store(layout, 0, left + mma_tile * MMA_M + wave() % 4 * 16, values)
