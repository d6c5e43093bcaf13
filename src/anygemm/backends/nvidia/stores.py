"""Three ways for the warpgroups' sums to reach D. Each holds 64 of its columns in a slab."""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import add

from anygemm.backends.gpu.finish import Team, finish
from anygemm.backends.gpu.shared_tile import SharedTile, tile_bytes
from anygemm.backends.nvidia import hopper
from anygemm.backends.nvidia.boxes import batch_places
from anygemm.backends.nvidia.hopper import SWIZZLE_BYTES, WARPGROUP
from anygemm.lang import (
    COLUMNS,
    Digit,
    LaneLayout,
    Pointer,
    Value,
    block,
    f32,
    lane,
    loop,
    shared,
    thread,
    u8,
    u32,
    vector,
    wave,
    when,
)
from anygemm.parts.output import Output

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


def by_bands(output: Output, sums: list[Value], origin: Origin, groups: int) -> None:
    """For any D. A few rows at a time pass through shared memory."""
    rows, group = 2 * len(sums[0]), wave() // 4
    band, width = min(rows, BAND), len(sums) * SLAB
    staged = SharedTile.allocate(sums[0].type.element, (band, width), output.axis, groups).copy(
        group
    )
    with loop(0, rows, band) as first:
        hopper.team_barrier(1 + group, WARPGROUP)
        for i in range(rows // band):
            with when(first == i * band):
                _stage(staged, [slab.split(band // 2)[i] for slab in sums], 0)
        hopper.team_barrier(1 + group, WARPGROUP)
        corner = origin[0] + first, origin[1] + group * width
        finish(output, staged, corner, Team(WARPGROUP, thread() % WARPGROUP))


def sum_over_cluster(
    output: Output, sums: list[Value], origin: Origin, groups: int, splits: int
) -> None:
    """Each block lays its sums where its stages were, then adds up a share of them in order."""
    width, threads = len(sums) * SLAB, groups * WARPGROUP
    staged = SharedTile.allocate(
        sums[0].type.element, (2 * len(sums[0]), groups * width), output.axis
    )
    hopper.team_barrier(1, threads)
    _stage(staged, sums, wave() // 4 * width)
    hopper.cluster_barrier()

    def total_at(place: Pointer) -> Value:
        parts = [hopper.load_from_block(place, rank) for rank in range(splits)]
        wrapping = place.type if place.type.is_float else u32
        return reduce(add, (part.view(wrapping) for part in parts)).view(place.type)

    team = Team(splits * threads, block() % splits * threads + thread())
    finish(output, staged, origin, team, total_at)


def by_tensor_copies(
    output: Output, sums: list[Value], origin: Origin, groups: int, band: int, batch: list[Value]
) -> None:
    """For a 16-bit D, and a C that is one row. The copies overlap the next tile."""
    group, size, by_rows = wave() // 4, band * SWIZZLE_BYTES, output.axis == COLUMNS
    memory = shared(u8, groups * len(sums) * size, align=1024).advance(group * len(sums) * size)
    lefts = [origin[1] + (group * len(sums) + slab) * SLAB for slab in range(len(sums))]
    addends = [_bias(output, left + wave() % 4 * 16 + lane() // 4) for left in lefts]
    leads = thread() % WARPGROUP == 0
    lines = Digit(8, rows=1) if by_rows else Digit(8, columns=1)
    i, j = LaneLayout((lines, Digit(2, columns=8), Digit(2, rows=8)), ()).origin(lane())
    j += wave() % 4 * 16

    for top in range(0, 2 * len(sums[0]), band):
        with when(leads):
            hopper.wait_until_boxes_are_read()
        hopper.team_barrier(1 + group, WARPGROUP)
        for slab, (values, addend) in enumerate(zip(sums, addends, strict=True)):
            for row in range(0, band, 16):
                first = (top + row) // 2
                bits = output.finished(values[first : first + 8], addend)
                if by_rows:
                    at = _swizzled(i, j) + row * SWIZZLE_BYTES
                else:
                    at = _swizzled(j, i + row % SLAB) + row // SLAB * SLAB * SWIZZLE_BYTES
                hopper.store_matrices(memory.advance(slab * size + at), bits.view(u32), by_rows)
        hopper.publish_to_copies()
        hopper.team_barrier(1 + group, WARPGROUP)
        with when(leads):
            for (slab, left), row in product(
                enumerate(lefts), range(0, band, band if by_rows else SLAB)
            ):
                corner = [left, origin[0] + top + row][:: 1 if by_rows else -1]
                source = memory.advance(slab * size + row * SWIZZLE_BYTES)
                hopper.store_box(
                    source, hopper.tensor_map("d_map"), corner + batch_places("d_map", batch)
                )


def _swizzled(line: Value, element: Value) -> Value:
    return line * SWIZZLE_BYTES + (element // 8 ^ line % 8) * 16


def _bias(output: Output, column: Value) -> Value | None:
    near, far = (output.addend(0, column + offset, 1, COLUMNS) for offset in (0, 8))
    return None if near is None or far is None else vector([near, near, far, far] * 2)


def _stage(staged: SharedTile, sums: list[Value], left: Value | int) -> None:
    layout = hopper.wide_sums(2 * len(sums[0])).transposed()
    for slab, values in enumerate(sums):
        staged.store(layout, 0, left + slab * SLAB + wave() % 4 * 16, values)
