"""A pre-pass dequantizes activations into the workspace, where fast kernels can read them.

A warp takes a tile at a time. The values are exact only if the scales are in range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm.backends import conversions
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.dequant.fragments import MMA_K, WeightTile
from anygemm.backends.nvidia.dequant.layout import TILE_K, FragmentLayout
from anygemm.backends.nvidia.dequant.scales import deferred_shift
from anygemm.backends.nvidia.ptx import sm80
from anygemm.common.convert import digits, shape
from anygemm.common.dense import DenseMatrix, batch_digits
from anygemm.common.loaders import PackedLoader, declare_loader
from anygemm.common.packed import PackedMatrix, exponents
from anygemm.common.scaling import Dequant
from anygemm.formats import FORMATS, dtypes
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.threads import block, lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import bf16, i32, u16
from anygemm.lang.values import Value, ceil_div, round_up
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import DenseKind, Operand, Packed, PackedKind, merged_batches
from anygemm.runtime.plan import KernelKey, Launch

E4M3 = FragmentLayout(FORMATS["fp8"])
WARPS = 8
BLOCKS_PER_SM = 4
"""All run at once, so a launch that finds nothing to do is soon over."""
_BY_ROWS = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)


def launch(gpu: Gpu, x: Packed, y: Operand, dequant: Dequant) -> Launch:
    """`y` has the layout `E4M3`, or is bfloat16 with rows that are padded to 16 bytes."""
    (source, target), (rows, columns) = merged_batches([x, y]), x.shape[-2:]
    tiles = math.prod(x.batch) * ceil_div(rows, PANEL) * ceil_div(columns, TILE_K)
    blocks = min(ceil_div(tiles, WARPS), BLOCKS_PER_SM * gpu.sm_count)
    arguments = conversions.arguments_of(source, target, (rows, columns))
    arguments |= {"tiles": tiles, "stride": blocks * WARPS}
    body = stage_e4m3 if isinstance(y, Packed) else stage_bfloat16
    return Launch(KernelKey(body, (gpu, x.kind, dequant, len(source.batch))), blocks, arguments)


def stage_e4m3(gpu: Gpu, kind: PackedKind, dequant: Dequant, batch_rank: int) -> Kernel:
    with Kernel("stage_e4m3", gpu.target, 32 * WARPS, BLOCKS_PER_SM) as kernel:
        gpu.begin()
        with _each_tile(kind, dequant, batch_rank) as (tile, batch, row, column):
            target = PackedMatrix.declare("y", E4M3, shape(), batch).tile(row, column)
            for i, word in enumerate(tile.e4m3_words()):
                target[32 * i + lane()] = word
    return kernel


def stage_bfloat16(gpu: Gpu, kind: PackedKind, dequant: Dequant, batch_rank: int) -> Kernel:
    """A tile passes through shared memory, so that whole lines are written at once."""
    with Kernel("stage_bfloat16", gpu.target, 32 * WARPS, BLOCKS_PER_SM) as kernel:
        gpu.begin()
        (rows, columns), factor = shape(), 2.0 ** deferred_shift(dequant)
        held = SmemTile.allocate(bf16, (PANEL, TILE_K), COLUMNS, WARPS).copy(wave())
        with _each_tile(kind, dequant, batch_rank) as (tile, batch, row, column):
            for i in range(TILE_K // MMA_K):
                values = tile.fragment(i) * factor if factor > 1 else tile.fragment(i)
                held.store(sm80.mma(bf16).a, 0, i * MMA_K, values)
            sm80.syncwarp()
            target = DenseMatrix.declare("y", _BY_ROWS, (rows, round_up(columns, 8)), batch)
            for top in range(0, PANEL, 4):
                down, along = top + lane() // 8, lane() % 8 * 8
                bits = held.at(down, along).load(8).view(u16)
                target.store(row + down, column + along, bits, COLUMNS)
            sm80.syncwarp()
    return kernel


@contextmanager
def _each_tile(
    kind: PackedKind, dequant: Dequant, batch_rank: int
) -> Iterator[tuple[WeightTile, list[Value], Value, Value]]:
    """A loop over this warp's tiles of "x", each with its place in the batch, row and column."""
    (rows, columns), shift = shape(), dequant.shift(exponents("x"))
    with loop(block() * WARPS + wave(), argument("tiles", i32), argument("stride", i32)) as index:
        tile, panel, matrix = digits(index, ceil_div(columns, TILE_K), ceil_div(rows, PANEL))
        batch, row, column = batch_digits(matrix, batch_rank), panel * PANEL, tile * TILE_K
        source = declare_loader("x", kind, (rows, columns), batch, dequant=dequant, shift=shift)
        assert isinstance(source, PackedLoader)
        yield WeightTile.from_global(source, row, column), batch, row, column
