"""Quantized activations are decoded into the workspace, where fast kernels can read them.

A warp takes a tile at a time. The values are exact only if the scales are ordinary.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.backends import conversions
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.nvidia import instructions as ptx
from anygemm.backends.nvidia.layout import SPAN, FragmentLayout
from anygemm.backends.nvidia.weights import STEP, WeightTile
from anygemm.backends.plan import Recipe, Step
from anygemm.formats import FORMATS, dtypes
from anygemm.lang import (
    COLUMNS,
    Kernel,
    Value,
    argument,
    bf16,
    block,
    ceil_div,
    i32,
    lane,
    loop,
    round_up,
    u16,
    wave,
)
from anygemm.layout import PANEL
from anygemm.operand import DenseKind, Operand, Packed, PackedKind, merged_batches
from anygemm.parts.decoding import Decoding
from anygemm.parts.dense import DenseMatrix, batch_digits
from anygemm.parts.factors import PackedFactor, declare_factor
from anygemm.parts.packed import PackedMatrix, exponents
from anygemm.parts.strands import digits, shape

E4M3 = FragmentLayout(FORMATS["fp8"])
WARPS = 8
BLOCKS_PER_CORE = 4
"""All run at once, so a launch that finds nothing to do is soon over."""
_BY_ROWS = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)


def step(gpu: Gpu, x: Packed, y: Operand, how: Decoding) -> Step:
    """`y` has the layout `E4M3`, or is bfloat16 with rows that are padded to 16 bytes."""
    (source, target), (rows, columns) = merged_batches([x, y]), x.shape[-2:]
    tiles = math.prod(x.batch) * ceil_div(rows, PANEL) * ceil_div(columns, SPAN)
    blocks = min(ceil_div(tiles, WARPS), BLOCKS_PER_CORE * gpu.cores)
    arguments = conversions.arguments_of(source, target, (rows, columns))
    arguments |= {"tiles": tiles, "stride": blocks * WARPS}
    schedule = stage_e4m3 if isinstance(y, Packed) else stage_bfloat16
    return Step(Recipe(schedule, (gpu, x.kind, how, len(source.batch))), blocks, arguments)


def stage_e4m3(gpu: Gpu, kind: PackedKind, how: Decoding, batch_rank: int) -> Kernel:
    with Kernel("stage_e4m3", gpu.target, 32 * WARPS, BLOCKS_PER_CORE) as kernel:
        gpu.begin()
        with _each_tile(kind, how, batch_rank) as (tile, batch, row, column):
            target = PackedMatrix.declare("y", E4M3, shape(), batch).tile(row, column)
            for i, word in enumerate(tile.e4m3_words()):
                target[32 * i + lane()] = word
    return kernel


def stage_bfloat16(gpu: Gpu, kind: PackedKind, how: Decoding, batch_rank: int) -> Kernel:
    """A tile passes through shared memory, so that whole lines are written at once."""
    with Kernel("stage_bfloat16", gpu.target, 32 * WARPS, BLOCKS_PER_CORE) as kernel:
        gpu.begin()
        rows, columns = shape()
        held = SharedTile.allocate(bf16, (PANEL, SPAN), COLUMNS, WARPS).copy(wave())
        with _each_tile(kind, how, batch_rank) as (tile, batch, row, column):
            for i in range(SPAN // STEP):
                held.store(ptx.mma(bf16).a, 0, i * STEP, tile.fragment(i))
            ptx.sync_warp()
            target = DenseMatrix.declare("y", _BY_ROWS, (rows, round_up(columns, 8)), batch)
            for top in range(0, PANEL, 4):
                down, along = top + lane() // 8, lane() % 8 * 8
                bits = held.at(down, along).load(8).view(u16)
                target.store(row + down, column + along, bits, COLUMNS)
            ptx.sync_warp()
    return kernel


@contextmanager
def _each_tile(
    kind: PackedKind, how: Decoding, batch_rank: int
) -> Iterator[tuple[WeightTile, list[Value], Value, Value]]:
    """A loop over this warp's tiles of "x", each with its place in the batch, row and column."""
    (rows, columns), shift = shape(), how.shift(exponents("x"))
    with loop(block() * WARPS + wave(), argument("tiles", i32), argument("stride", i32)) as index:
        tile, panel, matrix = digits(index, ceil_div(columns, SPAN), ceil_div(rows, PANEL))
        batch, row, column = batch_digits(matrix, batch_rank), panel * PANEL, tile * SPAN
        source = declare_factor("x", kind, (rows, columns), batch, decoding=how, shift=shift)
        assert isinstance(source, PackedFactor)
        yield WeightTile.from_global(source, row, column), batch, row, column
