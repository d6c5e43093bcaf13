"""Split-K for any back end: pieces of K are summed apart, then added in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from anygemm.backends.plan import Backend, Plan
from anygemm.lang import COLUMNS, Value, Variable, argument, ceil_div, i32, loop, round_up
from anygemm.operand import Dense, DenseKind
from anygemm.parts.dense import DenseMatrix
from anygemm.parts.numbers import PART_TYPES
from anygemm.parts.product import CAREFUL, Product, count_tiles, tile_arguments
from anygemm.problem import Problem, ProblemKind

PIECE_MULTIPLE = 128
"""Of K. Every schedule's step divides it."""
MAX_WORKSPACE = 64 << 20
OFFERED_SPLITS = (2, 5, 8)
_VECTOR = 4


def can_split(problem: Problem, splits: int, taken: int = 0) -> bool:
    """`taken` bytes of the workspace have another use."""
    size = splits * math.prod(problem.batch) * (problem.m + _VECTOR) * (problem.n + _VECTOR)
    fits = taken + size * problem.sums.itemsize <= MAX_WORKSPACE
    return fits and problem.k > PIECE_MULTIPLE and not problem.sizes


def pieces_of(problem: Problem, splits: int, offset: int = 0) -> Problem:
    """The problem whose result is each piece's plain sums, in the workspace."""
    length = round_up(ceil_div(problem.k, splits), PIECE_MULTIPLE)
    batch = (ceil_div(problem.k, length), *problem.batch)
    by_rows = problem.is_complex or problem.d.kind.axis == COLUMNS
    sums = Dense.in_workspace((*batch, problem.m, problem.n), problem.sums, offset, by_rows)
    a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (problem.a, problem.b))
    return replace(problem, a=a, b=b, c=None, d=sums, beta=None, epilogue=None, split_length=length)


def split_k(
    backend: Backend,
    problem: Problem,
    splits: int,
    solve: Callable[[Problem], Plan],
    taken: int = 0,
) -> Plan:
    pieces = pieces_of(problem, splits, taken)
    inner, sums = solve(pieces), pieces.d
    shape = _vector_shape(problem.kind)
    arguments = problem.arguments() | tile_arguments(problem, *shape)
    # Here the pieces are the last batch axis.
    arguments |= sums.with_batch(problem.batch, sums.strides[1:-2]).arguments("sums")
    arguments |= {
        f"sums_batch_stride{len(problem.batch)}": sums.strides[0],
        "pieces": sums.shape[0],
    }
    add = backend.each(
        count_tiles(problem, *shape), add_pieces, (problem.kind, sums.kind), arguments
    )
    return Plan(
        f"{inner.name} split {splits}",
        f"{inner.summary}; K in {sums.shape[0]} pieces, added in order",
        (*inner.steps, add),
        taken + math.prod(sums.shape) * sums.dtype.itemsize,
    )


def add_pieces(index: Value, kind: ProblemKind, sums_kind: DenseKind) -> None:
    product = Product(kind, CAREFUL)
    tile = product.tile(index.to(i32), *_vector_shape(kind))
    output, type = tile.output(), PART_TYPES[kind.sums]
    total = Variable(0, (type if type.is_float else type.unsigned).x(_VECTOR))
    with loop(0, argument("pieces", i32)) as piece:
        sums = DenseMatrix.declare("sums", sums_kind, output.shape, [*tile.batch, piece])
        total.value += sums.load(tile.row, tile.column, _VECTOR, output.axis).view(total.type)
    output.store(tile.row, tile.column, total.value.view(type), output.axis)


def _vector_shape(kind: ProblemKind) -> tuple[int, int]:
    return (1, _VECTOR) if kind.is_complex or kind.d.axis == COLUMNS else (_VECTOR, 1)
