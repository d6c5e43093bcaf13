"""Tile shapes for NVIDIA's schedules, by rules on the sizes and the number of SMs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

from anygemm.backends import split_k
from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.dequant import fragments
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.gemm import (
    sm80_small_m,
    sm90_epilogue,
    sm90_fp8,
    sm90_loads,
    sm90_wgmma,
)
from anygemm.backends.nvidia.gemm.operands import Operands
from anygemm.backends.nvidia.gemm.sm90_pipeline import Shape
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.common.scheduler import count_tiles
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, ceil_div
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Packed

FEW_ROWS = 16
PREFETCHED_BYTES = 16 << 20
OFFERED = 4
"""Shapes of `many_rows`."""
_TILES = (
    *((rows, 1, 2) for rows in (16, 32, 64, 128, 160, 192, 256)),
    (64, 2, 2),
    (128, 2, 2),
    (32, 1, 3),
    (64, 1, 3),
    (128, 1, 3),
)
"""Rows, slabs and warpgroups."""
_SPLITS = ((1, 1), (2, 1), (3, 1), (1, 4), (1, 8))
"""Of K: over a cluster, and through the workspace. Clusters of four leave too many SMs out."""
_BYTES_A_CYCLE = 16
"""From memory, for each SM."""
_RESERVED = 1024
"""Bytes of shared memory that each block costs beyond its own."""


def streaming_wins(problem: Problem) -> bool:
    """Unless some group is likely to need the weights twice."""
    return _tallest(problem) <= FEW_ROWS


def for_few_rows(operands: Operands) -> sm80_small_m.Shape:
    """As many panels to a block as give each SM one block, two, or two after two.

    With more weights than that, small blocks even out. About 900 timings on an H200 set the rest.
    """
    problem, gpu = operands.problem, operands.backend.gpu
    assert isinstance(problem.b, Packed)
    layout, together = problem.b.layout, _tallest(problem)
    rows = 16 if together > 8 else 8 if together > 2 or problem.sizes else 2
    if isinstance(problem.a, Packed) and problem.m > rows:
        rows = 16
    total, half = count_tiles(problem, rows, PANEL), gpu.smem_capacity // 2 - _RESERVED
    most = _most_panels(layout, rows, half)
    if blocks := next((n for n in (1, 2, 4) if total <= n * most * gpu.sm_count), 0):
        panels, per_sm = ceil_div(total, blocks * gpu.sm_count), min(blocks, 2)
        most_warps = _warps_for_a_core(layout, rows, panels, per_sm) // per_sm
    else:
        panels, per_sm, most_warps = min(most, 4), 0, 4

    prefetch = 0 if problem.sizes else min(PREFETCHED_BYTES // (total * layout.tile_bytes), 32)
    room = gpu.smem_capacity if per_sm == 1 else half
    sizes = product((most_warps, min(most_warps, 8), 4), (3, 2) if panels <= 4 else (2,))
    shapes = (sm80_small_m.Shape(rows, panels, *size, prefetch, per_sm) for size in sizes)
    return next(shape for shape in shapes if shape.shared_bytes(layout) <= room)


def for_many_rows(operands: Operands) -> list[tuple[Shape, int]]:
    """Best first, each with the pieces of K that go through the workspace."""
    distinct: dict[tuple[int, ...], tuple[Shape, int]] = {}
    for shape, pieces in sorted(candidates(operands), key=lambda x: _cycles(operands, *x)):
        distinct.setdefault((shape.rows, shape.columns, shape.splits, pieces), (shape, pieces))
    return list(distinct.values())[:OFFERED]


def for_fp8(gpu: Gpu, problem: Problem) -> Shape:
    shape = Shape(256, 1, 1)
    fitted = _fitted(
        gpu, problem, shape, sum(part.size for part in sm90_fp8.boxes(shape, problem.b.kind))
    )
    assert fitted is not None
    return fitted


def candidates(operands: Operands) -> Iterator[tuple[Shape, int]]:
    problem, sm_count = operands.problem, operands.backend.gpu.sm_count
    is_turned = operands.x.kind.axis != COLUMNS or (
        isinstance(problem.a, Packed) and problem.a.transposed
    )
    least, most = TILE_K if is_turned else 16, _most_sums(operands)
    for rows, slabs, groups in _TILES:
        acc = rows * slabs * (groups - 1)
        is_too_large = rows >= 2 * _tallest(problem) or acc > most
        if rows < least or (is_too_large and acc != least):
            continue
        if rows > TILE_K and rows % TILE_K and (is_turned or problem.d.kind.axis != COLUMNS):
            continue  # copies along M go 64 at a time
        shape = Shape(
            rows, slabs, 1 if acc > 128 or most < 128 else 2 if acc > 64 else 4, groups=groups
        )
        tiles = count_tiles(problem, rows, shape.columns)
        for splits, pieces in _SPLITS:
            ways = splits * pieces
            has_room = (
                tiles * ways <= (sm_count if splits < 3 else sm_count * 3 // 4)
                and problem.k >= 256 * ways
            )
            can_split = len(problem.batch) < sm90_loads.MAX_BATCH_RANK and split_k.can_split(
                problem, pieces, operands.workspace
            )
            if ways == 1 or (has_room and (pieces == 1 or can_split)):
                # Two small blocks on an SM hide each other's waits.
                is_paired = ways == 1 and tiles > sm_count and groups == 2 and acc <= most // 4
                if fitted := fit(
                    operands, shape._replace(splits=splits, blocks_per_sm=1 + is_paired), pieces
                ):
                    yield fitted, pieces


def fit(operands: Operands, shape: Shape, pieces: int = 1) -> Shape | None:
    problem = operands.problem if pieces == 1 else split_k.pieces_of(operands.problem, pieces)
    longest = split_k.PIECE_MULTIPLE * operands.type.size // SWIZZLE_BYTES if pieces > 1 else 4
    for lines in (n for n in (4, 2, 1) if n <= min(shape.lines, longest, 4 // shape.blocks_per_sm)):
        shape = shape._replace(lines=lines)
        stage = sum(part.size for part in sm90_wgmma.boxes(shape, operands.x_kind, problem.b.kind))
        fitted = _fitted(operands.backend.gpu, problem, shape, stage)
        if fitted and (fitted.stages >= 3 or lines == 1):
            return fitted
    return None


def _most_panels(layout: Layout, rows: int, room: int) -> int:
    """That fit the registers, and the room in a block with the fewest warps and stages."""
    most = 9 if rows < 16 else 8
    if not fragments.streamed_scale_bytes(layout):
        most = 2 if len(layout.scale_groups) <= 2 else 1  # look-ups take registers
    shapes = (sm80_small_m.Shape(rows, panels, 4, 2) for panels in range(most, 0, -1))
    return next(shape.panels for shape in shapes if shape.shared_bytes(layout) <= room)


def _warps_for_a_core(layout: Layout, rows: int, panels: int, blocks: int) -> int:
    bits = layout.format.element.bits
    waits_for_scales = not fragments.streamed_scale_bytes(layout)
    has_few_bytes_in_flight = panels * bits <= 8
    is_bound_by_decoding = blocks > 1 and bits == 4 and rows < 16
    return 16 if waits_for_scales or has_few_bytes_in_flight or is_bound_by_decoding else 12


def _tallest(problem: Problem) -> int:
    """Groups are seldom even."""
    return min(problem.rows_together * 2, problem.m) if problem.sizes else problem.m


def _most_sums(operands: Operands) -> int:
    """Rows times slabs. Scales that are looked up, or that multiply the sums, take registers."""
    b, dequants = operands.problem.b, operands.dequants()
    interval = promotion.interval(operands.problem.kind, dequants)
    if dequants[0] and not dequants[0].folds and interval != promotion.ONCE:
        return 64 if interval and interval >= 64 else 32
    has_odd_blocks = isinstance(b, Packed) and b.layout.format.block_length % 16
    return 256 if interval is None and not has_odd_blocks else 128


def _fitted(gpu: Gpu, problem: Problem, shape: Shape, stage_bytes: int) -> Shape | None:
    """With the best store, and as many stages as fit."""
    if shape.splits == 1 and shape.rows >= 64 and _can_copy_result(problem):
        # The tallest tiles leave in bands, which saves the room for a stage.
        band = shape.rows if shape.rows < 192 else math.gcd(shape.rows, 128)
        shape = shape._replace(copied_rows=band)
    axis = COLUMNS if problem.sizes else problem.d.kind.axis
    for_stores = sm90_epilogue.shared_bytes(
        shape.rows, shape.columns, shape.groups, axis, shape.splits, shape.copied_rows
    )
    room = (gpu.smem_capacity + _RESERVED) // shape.blocks_per_sm - 3 * _RESERVED
    stages = min((room - for_stores * (shape.splits == 1)) // stage_bytes, 8)
    return shape._replace(stages=stages) if stages >= 2 and for_stores <= room else None


def _can_copy_result(problem: Problem) -> bool:
    c, d = problem.output.c, problem.d
    is_plain = not problem.sizes and (
        problem.output.epilogue is None or problem.output.epilogue.name == "relu"
    )
    is_bias = c is None or (
        c.strides[-2] == 0
        and c.dtype in (*dtypes.HALVES, dtypes.float32)
        and d.kind.axis == COLUMNS
    )
    is_short = d.dtype in dtypes.HALVES and problem.acc_dtype == dtypes.float32
    # TMA writes 16 bytes at a time, even where a line ends sooner.
    return is_plain and is_bias and is_short and d.kind.aligned and sm90_loads.has_aligned_lines(d)


def _cycles(operands: Operands, shape: Shape, pieces: int) -> float:
    """Fitted to about 1000 timings on an H100 and an H200; its pick is about 1% off the best."""
    problem, sm_count, ways = operands.problem, operands.backend.gpu.sm_count, shape.splits * pieces
    rounds = ceil_div(count_tiles(problem, shape.rows, shape.columns) * ways, sm_count)
    bits = problem.b.layout.format.element.bits if isinstance(problem.b, Packed) else 4
    multiplying, dequant = shape.rows * shape.columns / 32, shape.columns * (1 + bits / 4)
    steps, adding = ceil_div(problem.k, 64 * ways), shape.rows * shape.columns / 7 * (ways > 1)
    computing = rounds * steps * (math.hypot(multiplying, dequant) + 32)
    streaming = problem.n * problem.k * bits / 8 / (_BYTES_A_CYCLE * sm_count)
    return max(computing, streaming) + rounds * adding + 8000 * (pieces > 1)
