"""Hopper's epilogue. `wgmma` leaves D's tile transposed, so every way goes through smem.

A plain 16-bit D is finished in registers and leaves by `stmatrix` and TMA stores. A cluster that
split K adds its accumulators through distributed shared memory. Any other D is written by threads.
"""

from __future__ import annotations

import math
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
from anygemm.common.epilogue import Epilogue
from anygemm.common.loaders import PackedLoader
from anygemm.common.scheduler import Tile
from anygemm.formats import dtypes
from anygemm.lang.control import loop, when
from anygemm.lang.layouts import COLUMNS, LaneLayout, Mode
from anygemm.lang.memory import Pointer, shared
from anygemm.lang.threads import block, lane, thread, wave
from anygemm.lang.types import f32, u8, u32
from anygemm.lang.values import Value, vector
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Arguments, Packed

SUBTILE_M = 32
"""The rows that pass through shared memory at a time, when threads write D."""
Origin = tuple[Value, Value]


def tma_store_m(problem: Problem, config: Config) -> int:
    """Gives the rows of a subtile if TMA can store this D, and otherwise 0."""
    c, d, epilogue = problem.output.c, problem.d, problem.output.epilogue
    scatters = any(
        isinstance(x, Packed) and x.transposed and x.layout.format.permuted
        for x in (problem.a, problem.b)
    )
    is_plain = not (problem.sizes or scatters) and (epilogue is None or epilogue.name == "relu")
    is_bias = c is None or (
        c.strides[-2] == 0
        and c.dtype in (*dtypes.HALVES, dtypes.float32)
        and d.kind.axis == COLUMNS
    )
    is_16_bit = d.dtype in dtypes.HALVES and problem.acc_dtype == dtypes.float32
    # TMA writes 16 bytes at a time, even where a row ends sooner.
    suits = is_plain and is_bias and is_16_bit and d.kind.aligned and suits_tma(d)
    if not suits or config.cluster_k > 1 or config.block_m < 64:
        return 0
    # The tallest tiles leave in parts, which saves the room for a stage.
    return config.block_m if config.block_m < 192 else math.gcd(config.block_m, 128)


def smem_bytes(problem: Problem, config: Config) -> int:
    axis = COLUMNS if problem.sizes else problem.d.kind.axis
    if config.cluster_k > 1:
        return tile_bytes(f32, (config.block_m, config.block_n), axis)
    if config.tma_store_m:
        return config.tma_store_m * config.block_n * 2
    subtile = min(config.block_m, SUBTILE_M), config.block_n // config.consumers
    return config.consumers * tile_bytes(f32, subtile, axis)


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
    elif config.tma_store_m:
        _by_tma(epilogue, acc, origin, config.consumers, config.tma_store_m, tile.batch)
    else:
        _by_threads(epilogue, acc, origin, config.consumers)


def drain(config: Config) -> None:
    """Keeps the block alive while TMA, or the rest of its cluster, still reads its smem."""
    if config.tma_store_m:
        tma.wait_for_stores()
    if config.cluster_k > 1:
        tma.cluster_barrier()


def _by_threads(epilogue: Epilogue, acc: list[Value], origin: Origin, consumers: int) -> None:
    rows, consumer = 2 * len(acc[0]), wave() // 4
    subtile_m, width = min(rows, SUBTILE_M), len(acc) * MMA_M
    smem = SmemTile.allocate(
        acc[0].type.element, (subtile_m, width), epilogue.axis, consumers
    ).copy(consumer)
    with loop(0, rows, subtile_m) as first:
        tma.named_barrier(1 + consumer, WARPGROUP)
        for i in range(rows // subtile_m):
            with when(first == i * subtile_m):
                _to_smem(smem, [mma_tile.split(subtile_m // 2)[i] for mma_tile in acc], 0)
        tma.named_barrier(1 + consumer, WARPGROUP)
        corner = origin[0] + first, origin[1] + consumer * width
        finish(epilogue, smem, corner, Team(WARPGROUP, thread() % WARPGROUP))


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
    epilogue: Epilogue,
    acc: list[Value],
    origin: Origin,
    consumers: int,
    subtile_m: int,
    batch: list[Value],
) -> None:
    """The stores run on during the next tile's main loop."""
    consumer, size, by_rows = wave() // 4, subtile_m * SWIZZLE_BYTES, epilogue.axis == COLUMNS
    smem = shared(u8, consumers * len(acc) * size, align=1024).advance(consumer * len(acc) * size)
    lefts = [origin[1] + (consumer * len(acc) + mma_tile) * MMA_M for mma_tile in range(len(acc))]
    biases = [_bias(epilogue, left + wave() % 4 * 16 + lane() // 4) for left in lefts]
    is_leader = thread() % WARPGROUP == 0
    lines = Mode(8, rows=1) if by_rows else Mode(8, columns=1)
    i, j = LaneLayout((lines, Mode(2, columns=8), Mode(2, rows=8)), ()).origin(lane())
    j += wave() % 4 * 16

    for top in range(0, 2 * len(acc[0]), subtile_m):
        with when(is_leader):
            tma.wait_for_stores()
        tma.named_barrier(1 + consumer, WARPGROUP)
        for mma_tile, (values, bias) in enumerate(zip(acc, biases, strict=True)):
            for row in range(0, subtile_m, 16):
                first = (top + row) // 2
                bits = epilogue.finished(values[first : first + 8], bias)
                if by_rows:
                    at = _swizzled(i, j) + row * SWIZZLE_BYTES
                else:
                    at = _swizzled(j, i + row % MMA_M) + row // MMA_M * MMA_M * SWIZZLE_BYTES
                tma.stmatrix(smem.advance(mma_tile * size + at), bits.view(u32), by_rows)
        tma.fence_proxy_async()
        tma.named_barrier(1 + consumer, WARPGROUP)
        with when(is_leader):
            for (mma_tile, left), row in product(
                enumerate(lefts), range(0, subtile_m, subtile_m if by_rows else MMA_M)
            ):
                corner = [left, origin[0] + top + row][:: 1 if by_rows else -1]
                source = smem.advance(mma_tile * size + row * SWIZZLE_BYTES)
                tma.store(
                    source, tma.tensor_map("d_map"), corner + batch_coordinates("d_map", batch)
                )


def _swizzled(line: Value, element: Value) -> Value:
    return line * SWIZZLE_BYTES + (element // 8 ^ line % 8) * 16


def _bias(epilogue: Epilogue, column: Value) -> Value | None:
    near, far = (epilogue.addend(0, column + offset, 1, COLUMNS) for offset in (0, 8))
    return None if near is None or far is None else vector([near, near, far, far] * 2)


def _to_smem(smem: SmemTile, acc: list[Value], left: Value | int) -> None:
    layout = wgmma.acc_layout(2 * len(acc[0])).transposed()
    for mma_tile, values in enumerate(acc):
        smem.store(layout, 0, left + mma_tile * MMA_M + wave() % 4 * 16, values)
