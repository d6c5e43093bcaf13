"""A format's offsets, as a short second product that follows the main loop of `sm90_wgmma`.

Over a block, `x @ (scale * code + offset)` is `scale * (x @ code) + offset * sum(x)`. A pre-pass
sums each 32 of x. The sums go through the ring in place of x, and meet the offsets on the tensor
cores. Both are float32s, which split exactly into three bfloat16s, and six of the nine products of
those pieces reach float32's precision. Eight blocks take three MMAs, in which each has two columns:

    the offset's pieces    0 0    1 1    0 2
    the sum's pieces       0 1    0 1    2 0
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
from anygemm.formats import dtypes
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.math import power_of_two
from anygemm.lang.threads import lane
from anygemm.lang.types import bf16, f32, u16
from anygemm.lang.values import Value, as_value, ceil_div, fold, shuffle, vector, where
from anygemm.problem.operand import Dense, DenseKind, merged_batches
from anygemm.runtime.plan import Launch

SUMMED = 32
"""The columns of x in one sum."""
_GROUP_K, _GROUP_COLUMNS = 8 * SUMMED, 2 * MMA_K
"""The sums of eight blocks take this much of K, and this many columns."""
_GROUPS_PER_COMMIT = 2
_SUMS = DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)


def prepass(backend: Backend, x: Dense, offset: int) -> tuple[Dense, Launch]:
    """Gives the sums, at this offset in the workspace, and the launch that makes them."""
    source = x.without_repeats
    columns = ceil_div(x.shape[-1], _GROUP_K) * _GROUP_COLUMNS
    sums = Dense.in_workspace((*source.shape[:-1], columns), dtypes.bfloat16, offset)
    source, target = merged_batches([source, sums])
    arguments = conversions.arguments_of(source, target, (x.shape[-2], x.shape[-1]))
    settings = source.kind, len(source.batch)
    return sums, backend.each(math.prod(sums.shape) // 4, sum_blocks, settings, arguments)


def sum_blocks(index: Value, kind: DenseKind, batch_rank: int) -> None:
    rows, columns = shape()
    groups = ceil_div(columns, _GROUP_K)
    number, row, matrix = digits(index, 8 * groups, rows)
    batch = batch_digits(matrix, batch_rank)
    x = DenseMatrix.declare("x", kind, (rows, columns), batch)
    parts = [x.load(row, number * SUMMED + at, 8, COLUMNS) for at in range(0, SUMMED, 8)]
    pieces = vector(_pieces(fold(add, widen(vector(parts), kind.dtype, f32)))).view(u16)
    target = DenseMatrix.declare("y", _SUMS, (rows, groups * _GROUP_COLUMNS), batch)
    column = number // 8 * _GROUP_COLUMNS + number % 8 * 2
    target.write(row, column, pieces[[0, 1]], COLUMNS)
    target.write(row, column + MMA_K, pieces[[2, 0]], COLUMNS)


def stage_layout(config: Config) -> DenseStage:
    return DenseStage("sums", _SUMS, config.block_m, config.block_k)


def produce(pipeline: Pipeline, work: Work) -> None:
    with _each_stage(pipeline, work) as k:
        pipeline.producer_acquire(None)
        pipeline.tma_load_in_place_of_x(
            stage_layout(pipeline.config), work.tile, k // _GROUP_K * _GROUP_COLUMNS
        )
        pipeline.advance()


def consume(pipeline: Pipeline, work: Work, acc: list[Accumulator]) -> None:
    """Adds the offsets' term to accumulators that have no `wgmma` in flight."""
    with _each_stage(pipeline, work) as k:
        pipeline.consumer_wait()
        sums = stage_layout(pipeline.config).descriptors(pipeline.smem(pipeline.stage.value)[0], 0)
        for first in range(0, len(sums) // 2, _GROUPS_PER_COMMIT):
            every = list(product(range(first, first + _GROUPS_PER_COMMIT), range(len(acc))))
            operands = [_fragments(pipeline, work, i, k + group * _GROUP_K) for group, i in every]
            wgmma.fence()
            for (group, i), fragments in zip(every, operands, strict=True):
                for fragment, step in zip(fragments, (0, 0, 1), strict=True):
                    wgmma.mma_async(acc[i], fragment, sums[2 * group + step], bf16)
            wgmma.commit_group()
            wgmma.wait_group(1)
        wgmma.wait_group(0)
        pipeline.consumer_release(pipeline.stage.value)
        pipeline.advance()


def _each_stage(pipeline: Pipeline, work: Work) -> AbstractContextManager[Value]:
    """The first group of sums may take in blocks from before this part of K."""
    stop = where(work.k_start < work.k_stop, work.k_stop, 0)
    step = pipeline.config.block_k // _GROUP_COLUMNS * _GROUP_K
    return loop(work.k_start // _GROUP_K * _GROUP_K, stop, step)


def _fragments(pipeline: Pipeline, work: Work, mma_tile: int, k: Value) -> list[Value]:
    """Gives the three A fragments of a group's offsets, in the accumulator's units."""
    b, offsets = work.tile.b, []
    assert isinstance(b, PackedLoader) and b.dequant is not None
    factor = power_of_two(-as_value(b.shift) - deferred_shift(b.dequant), f32)
    first = pipeline.first_column(work.tile, mma_tile)
    for far, half in product((0, 4), (0, 8)):
        at = k + (lane() % 4 + far) * SUMMED
        offset = b.block_in_panel(first, lane() // 4 + half, at).offsets() * factor
        offsets.append(where((work.k_start <= at) & (at < work.k_stop), offset, 0))
    pieces, interleaved = _pieces(vector(offsets)), (0, 4, 1, 5, 2, 6, 3, 7)
    pairs = (shuffle(pieces[i], pieces[j], interleaved) for i, j in ((0, 0), (1, 1), (0, 2)))
    return [wgmma.fence_operand(fragment) for fragment in pairs]


def _pieces(x: Value) -> list[Value]:
    pieces = []
    for _ in range(3):
        pieces.append(x.to(bf16))
        x -= pieces[-1].to(f32)
    return pieces
