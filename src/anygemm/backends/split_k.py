"""Split-K for any back end: slices of K are summed apart, then added in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from anygemm.backends.base import Backend
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common.dense import DenseMatrix
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scheduler import FALLBACK, Gemm, count_tiles, tile_arguments
from anygemm.lang import COLUMNS, Value, Variable, argument, ceil_div, i32, loop, round_up
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.operand import Dense, DenseKind
from anygemm.problem.output import Output
from anygemm.runtime.plan import Plan

SLICE_MULTIPLE = 128
"""A slice's K is a multiple of this, which every kernel's block_k divides."""
OFFERED_SPLITS = (2, 5, 8)
_VECTOR = 4


def can_split(problem: Problem, splits: int, taken: int = 0) -> bool:
    """`taken` bytes of the workspace have another use."""
    size = splits * math.prod(problem.batch) * (problem.m + _VECTOR) * (problem.n + _VECTOR)
    fits = taken + size * problem.acc_dtype.itemsize <= MAX_WORKSPACE
    return fits and problem.k > SLICE_MULTIPLE and not (problem.sizes or problem.up)


def slices_of(problem: Problem, splits: int, offset: int = 0) -> Problem:
    """Gives the problem whose result is each slice's raw accumulator, in the workspace."""
    length = round_up(ceil_div(problem.k, splits), SLICE_MULTIPLE)
    batch = (ceil_div(problem.k, length), *problem.batch)
    by_rows = problem.is_complex or problem.d.kind.axis == COLUMNS
    acc = Dense.in_workspace((*batch, problem.m, problem.n), problem.acc_dtype, offset, by_rows)
    a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (problem.a, problem.b))
    return replace(
        problem,
        a=a,
        b=b,
        output=Output(acc, alpha=problem.output.alpha, is_scaled=problem.output.is_scaled),
        split_length=length,
    )


def split_k(
    backend: Backend,
    problem: Problem,
    splits: int,
    solve: Callable[[Problem], Plan],
    taken: int = 0,
) -> Plan:
    slices = slices_of(problem, splits, taken)
    inner, acc = solve(slices), slices.d
    shape = _vector_shape(problem.kind)
    arguments = problem.arguments() | tile_arguments(problem, *shape)
    # Here the slices are the last batch axis.
    arguments |= acc.with_batch(problem.batch, acc.strides[1:-2]).arguments("partials")
    arguments |= {
        f"partials_batch_stride{len(problem.batch)}": acc.strides[0],
        "slices": acc.shape[0],
    }
    add = backend.each(
        count_tiles(problem, *shape), add_slices, (problem.kind, acc.kind), arguments
    )
    return replace(
        inner,
        name=f"{inner.name} split {splits}",
        summary=f"{inner.summary}; K in {acc.shape[0]} slices, added in order",
        launches=(*inner.launches, add),
        workspace=taken + math.prod(acc.shape) * acc.dtype.itemsize,
    )


def add_slices(work: Value, kind: ProblemKind, partials_kind: DenseKind) -> None:
    gemm = Gemm(kind, FALLBACK)
    tile = gemm.tile(work.to(i32), *_vector_shape(kind))
    epilogue, type = tile.epilogue(), PART_TYPES[kind.acc_dtype]
    total = Variable(0, (type if type.is_float else type.unsigned).x(_VECTOR))
    with loop(0, argument("slices", i32)) as index:
        acc = DenseMatrix.declare("partials", partials_kind, epilogue.shape, [*tile.batch, index])
        total.value += acc.load(tile.row, tile.column, _VECTOR, epilogue.axis).view(total.type)
    epilogue.store(tile.row, tile.column, [total.value.view(type)], epilogue.axis)


def _vector_shape(kind: ProblemKind) -> tuple[int, int]:
    return (1, _VECTOR) if kind.is_complex or kind.output.d.axis == COLUMNS else (_VECTOR, 1)
