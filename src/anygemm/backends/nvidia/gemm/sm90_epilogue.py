"""Three ways for the warpgroups' sums to reach D. Each holds 64 of its columns in a slab."""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import add

from anygemm.backends.gpu.epilogue import Team, finish
from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.backends.nvidia.gemm.sm90_loads import batch_places
from anygemm.backends.nvidia.ptx import tma, wgmma
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.backends.nvidia.ptx.wgmma import WARPGROUP
from anygemm.common.epilogue import Epilogue
from anygemm.lang.control import loop, when
from anygemm.lang.layouts import COLUMNS, LaneLayout, Mode
from anygemm.lang.memory import Pointer, shared
from anygemm.lang.threads import block, lane, thread, wave
from anygemm.lang.types import f32, u8, u32
from anygemm.lang.values import Value, vector

SLAB = 64
BAND = 32
Origin = tuple[Value, Value]


def shared_bytes(
    rows: int, columns: int, groups: int, axis: int, splits: int, copied_rows: int
) -> int:
    if splits > 1:
        return tile_bytes(f32, (rows, columns), axis)
    if copied_rows:
        return copied_rows * columns * 2
    return groups * tile_bytes(f32, (min(rows, BAND), columns // groups), axis)


def by_bands(epilogue: Epilogue, acc: list[Value], origin: Origin, groups: int) -> None:
    """For any D. A few rows at a time pass through shared memory."""
    rows, group = 2 * len(acc[0]), wave() // 4
    band, width = min(rows, BAND), len(acc) * SLAB
    staged = SmemTile.allocate(acc[0].type.element, (band, width), epilogue.axis, groups).copy(
        group
    )
    with loop(0, rows, band) as first:
        tma.named_barrier(1 + group, WARPGROUP)
        for i in range(rows // band):
            with when(first == i * band):
                _stage(staged, [slab.split(band // 2)[i] for slab in acc], 0)
        tma.named_barrier(1 + group, WARPGROUP)
        corner = origin[0] + first, origin[1] + group * width
        finish(epilogue, staged, corner, Team(WARPGROUP, thread() % WARPGROUP))


def sum_over_cluster(
    epilogue: Epilogue, acc: list[Value], origin: Origin, groups: int, splits: int
) -> None:
    """Each block lays its sums where its stages were, then adds up a share of them in order."""
    width, threads = len(acc) * SLAB, groups * WARPGROUP
    staged = SmemTile.allocate(
        acc[0].type.element, (2 * len(acc[0]), groups * width), epilogue.axis
    )
    tma.named_barrier(1, threads)
    _stage(staged, acc, wave() // 4 * width)
    tma.cluster_barrier()

    def total_at(place: Pointer) -> Value:
        parts = [tma.ld_shared_cluster(place, rank) for rank in range(splits)]
        wrapping = place.type if place.type.is_float else u32
        return reduce(add, (part.view(wrapping) for part in parts)).view(place.type)

    team = Team(splits * threads, block() % splits * threads + thread())
    finish(epilogue, staged, origin, team, total_at)


def by_tensor_copies(
    epilogue: Epilogue, acc: list[Value], origin: Origin, groups: int, band: int, batch: list[Value]
) -> None:
    """For a 16-bit D, and a C that is one row. The copies overlap the next tile."""
    group, size, by_rows = wave() // 4, band * SWIZZLE_BYTES, epilogue.axis == COLUMNS
    memory = shared(u8, groups * len(acc) * size, align=1024).advance(group * len(acc) * size)
    lefts = [origin[1] + (group * len(acc) + slab) * SLAB for slab in range(len(acc))]
    addends = [_bias(epilogue, left + wave() % 4 * 16 + lane() // 4) for left in lefts]
    leads = thread() % WARPGROUP == 0
    lines = Mode(8, rows=1) if by_rows else Mode(8, columns=1)
    i, j = LaneLayout((lines, Mode(2, columns=8), Mode(2, rows=8)), ()).origin(lane())
    j += wave() % 4 * 16

    for top in range(0, 2 * len(acc[0]), band):
        with when(leads):
            tma.wait_for_stores()
        tma.named_barrier(1 + group, WARPGROUP)
        for slab, (values, addend) in enumerate(zip(acc, addends, strict=True)):
            for row in range(0, band, 16):
                first = (top + row) // 2
                bits = epilogue.finished(values[first : first + 8], addend)
                if by_rows:
                    at = _swizzled(i, j) + row * SWIZZLE_BYTES
                else:
                    at = _swizzled(j, i + row % SLAB) + row // SLAB * SLAB * SWIZZLE_BYTES
                tma.stmatrix(memory.advance(slab * size + at), bits.view(u32), by_rows)
        tma.fence_proxy_async()
        tma.named_barrier(1 + group, WARPGROUP)
        with when(leads):
            for (slab, left), row in product(
                enumerate(lefts), range(0, band, band if by_rows else SLAB)
            ):
                corner = [left, origin[0] + top + row][:: 1 if by_rows else -1]
                source = memory.advance(slab * size + row * SWIZZLE_BYTES)
                tma.store(source, tma.tensor_map("d_map"), corner + batch_places("d_map", batch))


def _swizzled(line: Value, element: Value) -> Value:
    return line * SWIZZLE_BYTES + (element // 8 ^ line % 8) * 16


def _bias(epilogue: Epilogue, column: Value) -> Value | None:
    near, far = (epilogue.addend(0, column + offset, 1, COLUMNS) for offset in (0, 8))
    return None if near is None or far is None else vector([near, near, far, far] * 2)


def _stage(staged: SmemTile, acc: list[Value], left: Value | int) -> None:
    layout = wgmma.acc_layout(2 * len(acc[0])).transposed()
    for slab, values in enumerate(acc):
        staged.store(layout, 0, left + slab * SLAB + wave() % 4 * 16, values)
