"""Plans a layer of experts on any back end.

    route           sorts the rows by expert, and schedules the products' tiles
    up product      gathers each row's token as it loads, and gates in its epilogue
    down product    leaves each row in the accumulator's type
    weighted sum    adds each token's rows in order, and rounds once

The hidden rows and the down product's rows must fit the scratch. The down product first goes in
slices of its columns, which costs little. Only then are the tokens taken in parts, since each part
reads all the weights again.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from anygemm.backends import conversions, rewriting, schedules
from anygemm.backends.base import Backend
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.common import routing
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.lang import ceil_div, round_up
from anygemm.problem.dynamic import Dynamic
from anygemm.problem.experts import Layer
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense, Packed
from anygemm.runtime.plan import Launch, Plan

SCRATCH = "scratch"
"""The base of what passes between the launches. Each product has its own workspace besides."""
MIN_SLICE = 512
_ALIGNMENT = 256


class LayerPlan(NamedTuple):
    plan: Plan
    scratch: int


def plan(backend: Backend, layer: Layer) -> LayerPlan:
    """Scratch and workspace together keep to the limit, unless a single token exceeds it."""
    if layer.up.batch[0] > routing.MAX_EXPERTS:
        raise ValueError(
            f"up has {layer.up.batch[0]} experts, and the most is {routing.MAX_EXPERTS}"
        )
    room = MAX_WORKSPACE - (1 << 20)
    while True:
        tokens, columns = _part_shape(layer, room)
        if tokens >= layer.tokens:
            parts = [layer]
        elif isinstance(layer.tokens, Dynamic):
            raise TypeError("the number of parts differs from one T of a bucket to the next")
        else:
            parts = [layer.part(i, i + tokens) for i in range(0, layer.tokens, tokens)]
        plans, scratch = zip(*(_plan_part(backend, part, columns) for part in parts), strict=True)
        workspace = max(x.workspace for x in plans)
        if workspace + max(scratch) <= MAX_WORKSPACE or tokens == 1:
            launches = tuple(launch for x in plans for launch in x.launches)
            summary = f"{plans[0].summary}; {tokens} tokens and {columns} columns at a time"
            return LayerPlan(
                replace(plans[0], summary=summary, launches=launches, workspace=workspace),
                max(scratch),
            )
        room //= 2


def _part_shape(layer: Layer, room: int) -> tuple[int, int]:
    """Gives the tokens of a part, and the columns of a slice."""
    down, size = layer.down, layer.down.acc_dtype.itemsize
    multiple = math.lcm(128, down.b.row_multiple) if isinstance(down.b, Packed) else 128
    can_slice = not (isinstance(down.b, Packed) and down.b.transposed)
    least = min(round_up(MIN_SLICE, multiple), down.n) if can_slice else down.n
    per_row = down.k * layer.x.dtype.itemsize + 64
    most = max(room // (max(layer.top_k, 1) * (per_row + least * size)), 1)
    tokens = ceil_div(int(layer.tokens), ceil_div(int(layer.tokens), most))
    columns = (room // max(tokens * layer.top_k, 1) - per_row) // size
    if columns >= down.n or least == down.n:
        return tokens, down.n
    slices = ceil_div(down.n, max(columns // multiple * multiple, least))
    return tokens, round_up(ceil_div(down.n, slices), multiple)


class _Scratch:
    def __init__(self) -> None:
        self.end = 0

    def take(self, rows: int, columns: int, dtype: DType) -> Dense:
        """Each row starts on 16 bytes, and has room for whole vectors."""
        pitch = round_up(int(columns), 16) * dtype.itemsize
        start, self.end = self.end, round_up(self.end + int(rows) * pitch, _ALIGNMENT)
        return Dense(SCRATCH, (rows, columns), (pitch, dtype.itemsize), start, dtype, aligned=True)


def _plan_part(backend: Backend, layer: Layer, columns: int) -> LayerPlan:
    rows, count, scratch = layer.tokens * layer.top_k, layer.up.batch[0], _Scratch()
    sizes, a_rows, places = (scratch.take(1, n, dtypes.int32) for n in (count + 1, rows, rows))
    hidden = scratch.take(rows, layer.down.k, layer.x.dtype)
    results = scratch.take(rows, columns, layer.down.acc_dtype)

    def solve(problem: Problem, a: Dense, d: Dense, a_rows: Dense | None = None) -> Plan:
        c, (a, d) = problem.output.c, (x.broadcast((count, rows, x.shape[1])) for x in (a, d))
        output = replace(problem.output, d=d, c=c and c.broadcast((count, rows, c.shape[-1])))
        problem = replace(
            problem, a=a, output=output, sizes=sizes, a_rows=a_rows, is_scheduled=True
        )
        return next(
            rewriting.solutions(backend, problem if problem.k else problem.without_product())
        )

    plans = (
        [solve(layer.up, replace(layer.x, shape=(rows, layer.x.shape[1])), hidden, a_rows)]
        if rows and layer.down.k
        else []
    )
    launches = [launch for x in plans for launch in x.launches]
    for start in range(0, layer.down.n, columns):
        d = layer.d.columns(start, start + columns)
        held = results.columns(0, d.shape[1])
        if rows:
            plans.append(solve(_columns(layer.down, start, start + columns), hidden, held))
            launches += plans[-1].launches
        launches.append(_weighted_sum(backend, layer, held, places, d))

    launches, tables = schedules.placed(launches, SCRATCH, scratch.end)
    arguments = {"tokens": layer.tokens, "top_k": layer.top_k, "expert_count": count}
    for name, x in {
        "experts": layer.experts,
        "sizes": sizes,
        "a_rows": a_rows,
        "places": places,
    }.items():
        arguments |= x.arguments(name)
    for i, table in enumerate(tables):
        arguments |= table.arguments(f"schedule{i}")
    settings = layer.experts.kind, max(1 << (count - 1).bit_length(), 256), len(tables)
    route = backend.once(routing.route, settings, arguments, threads=128 if rows <= 512 else 1024)
    launches = [route, *launches]
    summary, workspace = (
        ", then ".join(x.name for x in plans[:2]),
        max((x.workspace for x in plans), default=0),
    )
    whole = Plan(
        "moe", summary, tuple(launches), workspace, rescales=any(x.rescales for x in plans)
    )
    return LayerPlan(whole, max((x.end for x in tables), default=scratch.end))


def _columns(problem: Problem, start: int, stop: int) -> Problem:
    if start == 0 and stop >= problem.n:
        return problem
    return replace(
        problem,
        b=problem.b.rows(start, stop),
        output=problem.output.map(lambda x: x.columns(start, stop)),
    )


def _weighted_sum(backend: Backend, layer: Layer, rows: Dense, places: Dense, d: Dense) -> Launch:
    arguments = conversions.arguments_of(rows, d, (d.shape[0], d.shape[1]))
    arguments |= layer.weights.arguments("weights") | places.arguments("places")
    settings = rows.kind._replace(aligned=True), layer.weights.kind, d.kind, layer.top_k
    count = layer.tokens * ceil_div(d.shape[1], routing.SUM_VECTOR)
    return backend.each(count, routing.weighted_sum, settings, arguments)
