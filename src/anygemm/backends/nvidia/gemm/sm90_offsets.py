"""A format's offsets, as a short second product that follows the main loop of `sm90_wgmma`.

Over a block, `x @ (scale * code + offset)` is `scale * (x @ code) + offset * sum(x)`. A pre-pass
sums each 32 of x, and stores the sum as two bfloat16s. These go through the ring in place of x,
and meet the offsets, in two bfloat16s too. That takes an eighth as many MMAs as the main loop.

Two bfloat16s keep 17 bits: all of a GGUF offset, and a sum to within 2**-18. From K = 256 on, that
is at most an eighth of the error bound.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from itertools import product
from operator import add

from anygemm.backends import conversions
from anygemm.backends.base import Backend
from anygemm.backends.nvidia.dequant.fragments import MMA_K
from anygemm.backends.nvidia.dequant.scales import deferred_shift
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.gemm.sm90_loads import DenseStage
from anygemm.backends.nvidia.gemm.sm90_pipeline import Pipeline, Work
from anygemm.backends.nvidia.ptx import wgmma
from anygemm.common.convert import digits, shape
from anygemm.common.dense import DenseMatrix, batch_digits
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import widen
from anygemm.common.scaling import Accumulator
from anygemm.formats import Format, dtypes
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.math import power_of_two
from anygemm.lang.threads import lane
from anygemm.lang.types import bf16, f32, u16
from anygemm.lang.values import Value, as_value, ceil_div, fold, round_up, vector, where
from anygemm.problem.operand import Dense, DenseKind, merged_batches
from anygemm.runtime.plan import Launch

SUMMED = 32
"""The columns of x in one sum."""
K_PER_COLUMN = SUMMED // 2
MIN_K = 256
_SUMS = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)
_STEPS_PER_COMMIT = 2


def supports(format: Format, k: int) -> bool:
    return format.block_length % SUMMED == 0 and format.scale.bits == 16 and k >= MIN_K


def prepass(backend: Backend, x: Dense, offset: int) -> tuple[Dense, Launch]:
    """Gives the sums, at this offset in the workspace, and the launch that makes them."""
    source = x.without_repeats
    sums = Dense.in_workspace(
        (*source.shape[:-1], round_up(ceil_div(x.shape[-1], K_PER_COLUMN), 8)),
        dtypes.bfloat16,
        offset,
    )
    source, target = merged_batches([source, sums])
    arguments = conversions.arguments_of(source, target, (x.shape[-2], x.shape[-1]))
    settings = source.kind, len(source.batch)
    return sums, backend.each(math.prod(sums.shape) // 2, sum_blocks, settings, arguments)


def sum_blocks(index: Value, kind: DenseKind, batch_rank: int) -> None:
    rows, columns = shape()
    width = round_up(ceil_div(columns, K_PER_COLUMN), 8)
    number, row, matrix = digits(index, width // 2, rows)
    batch = batch_digits(matrix, batch_rank)
    x = DenseMatrix.declare("x", kind, (rows, columns), batch)
    parts = [x.load(row, number * SUMMED + at, 8, COLUMNS) for at in range(0, SUMMED, 8)]
    pieces = vector(_pieces(fold(add, widen(vector(parts), kind.dtype, f32))))
    DenseMatrix.declare("y", _SUMS, (rows, width), batch).write(
        row, 2 * number, pieces.view(u16), COLUMNS
    )


def stage_layout(config: Config) -> DenseStage:
    return DenseStage("sums", _SUMS, config.block_m, config.block_k)


def produce(pipeline: Pipeline, work: Work) -> None:
    with _each_stage(pipeline, work) as k:
        pipeline.producer_acquire(loads_weights=False)
        pipeline.tma_load_in_place_of_x(stage_layout(pipeline.config), work.tile, k // K_PER_COLUMN)
        pipeline.advance()


def consume(pipeline: Pipeline, work: Work, acc: list[Accumulator]) -> None:
    """Adds the offsets' term to accumulators that have no `wgmma` in flight."""
    with _each_stage(pipeline, work) as k:
        pipeline.consumer_wait()
        sums = stage_layout(pipeline.config).descriptors(pipeline.smem(pipeline.stage.value)[0], 0)
        for first in range(0, len(sums), _STEPS_PER_COMMIT):
            every = list(product(range(first, first + _STEPS_PER_COMMIT), range(len(acc))))
            operands = [
                _fragments(pipeline, work, i, k + step * MMA_K * K_PER_COLUMN) for step, i in every
            ]
            wgmma.fence()
            for (step, i), fragments in zip(every, operands, strict=True):
                for fragment in fragments:
                    wgmma.mma_async(acc[i], fragment, sums[step], bf16)
            wgmma.commit_group()
            wgmma.wait_group(1)
        wgmma.wait_group(0)
        pipeline.consumer_release(pipeline.stage.value)
        pipeline.advance()


def _each_stage(pipeline: Pipeline, work: Work) -> AbstractContextManager[Value]:
    """A TMA box starts on 16 bytes, so the first may take in sums from before this block's K."""
    aligned = 8 * K_PER_COLUMN
    stop = where(work.k_start < work.k_stop, work.k_stop, 0)
    return loop(work.k_start // aligned * aligned, stop, pipeline.config.block_k * K_PER_COLUMN)


def _fragments(pipeline: Pipeline, work: Work, mma_tile: int, k: Value) -> list[Value]:
    """Gives an A fragment for each piece of the offsets, in the accumulator's units."""
    b, offsets = work.tile.b, []
    assert isinstance(b, PackedLoader) and b.dequant is not None
    factor = power_of_two(-as_value(b.shift) - deferred_shift(b.dequant), f32)
    first = pipeline.first_column(work.tile, mma_tile)
    for far, half in product((0, 4), (0, 8)):
        at = k + (lane() % 4 + far) * SUMMED
        offset = b.block_in_panel(first, lane() // 4 + half, at).offsets() * factor
        offsets += [where((work.k_start <= at) & (at < work.k_stop), offset, 0)] * 2
    return [wgmma.fence_operand(piece) for piece in _pieces(vector(offsets))]


def _pieces(x: Value) -> list[Value]:
    high = x.to(bf16)
    return [high, (x - high.to(f32)).to(bf16)]
