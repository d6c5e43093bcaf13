"""Plans a layer of experts on any back end.

    route           sorts the rows by expert, and schedules the tiles; one token needs no sort
    up product      gathers each row's token as it loads, and gates in its epilogue
    down product    leaves each row in the accumulator's type
    weighted sum    adds each token's rows in order, and rounds once

The hidden rows and the down product's rows must fit the scratch. The down product first goes in
slices of its columns, which read each weight once. Only then are the tokens taken in parts, since
each part reads all the weights again.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from anygemm.backends import conversions, rewriting, schedules
from anygemm.backends.base import Backend
from anygemm.backends.workspace import ALIGNMENT, MAX_WORKSPACE
from anygemm.common import routing
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.lang import ceil_div, round_up
from anygemm.problem.dynamic import Dynamic
from anygemm.problem.experts import Layer
from anygemm.problem.gemm import Grouping, Problem
from anygemm.problem.operand import Arguments, Dense, Packed
from anygemm.runtime.plan import Launch, Plan, in_turn

SCRATCH = "scratch"
"""The base of what passes between the launches. Each product has its own workspace besides."""
MIN_SLICE = 512
_MAX_SORTING_BLOCKS = 16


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
        plans, scratch = zip(*(_Part(backend, part, columns).plan() for part in parts), strict=True)
        whole = in_turn(plans)
        if whole.workspace + max(scratch) <= MAX_WORKSPACE or tokens == 1:
            summary = f"{whole.summary}; {tokens} tokens and {columns} columns at a time"
            return LayerPlan(replace(whole, summary=summary), max(scratch))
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


class _Part:
    """Some of a layer's tokens, and where their rows lie in the scratch."""

    def __init__(self, backend: Backend, layer: Layer, columns: int) -> None:
        self._backend, self._layer, self._columns, self._end = backend, layer, columns, 0
        self._rows, self._count = layer.tokens * layer.top_k, layer.up.batch[0]
        self._is_sorted = layer.tokens > 1
        lengths = {"sizes": self._count + 1, "a_rows": self._rows, "places": self._rows}
        self._lists = {name: self._take(1, n, dtypes.int32) for name, n in lengths.items()}
        self._hidden = self._take(self._rows, layer.down.k, layer.x.dtype)
        self._results = self._take(self._rows, columns, layer.down.acc_dtype)

    def plan(self) -> LayerPlan:
        layer, plans = self._layer, []
        if self._rows and layer.down.k:
            x = (
                replace(layer.x, shape=(self._rows, layer.x.shape[1]))
                if self._is_sorted
                else layer.x
            )
            plans.append(self._product(layer.up, x, self._hidden, gathers=self._is_sorted))
        launches = [launch for up in plans for launch in up.launches]
        for start in range(0, layer.down.n, self._columns):
            d = layer.d.columns(start, start + self._columns)
            results = self._results.columns(0, d.shape[1])
            if self._rows:
                down = _columns(layer.down, start, start + self._columns)
                plans.append(self._product(down, self._hidden, results, gathers=False))
                launches += plans[-1].launches
            launches.append(self._weighted_sum(results, d))

        launches, tables = schedules.placed(launches, SCRATCH, self._end)
        if self._is_sorted:
            launches.insert(0, self._route(tables))
        summary = ", then ".join(x.name for x in plans[:2])
        workspace = max((x.workspace for x in plans), default=0)
        whole = Plan("moe", summary, tuple(launches), workspace)
        return LayerPlan(whole, tables[-1].end if tables else self._end)

    def _take(self, rows: int, columns: int, dtype: DType) -> Dense:
        """Each row starts on 16 bytes, and has room for whole vectors."""
        pitch = round_up(int(columns), 16) * dtype.itemsize
        start, self._end = self._end, round_up(self._end + int(rows) * pitch, ALIGNMENT)
        return Dense(SCRATCH, (rows, columns), (pitch, dtype.itemsize), start, dtype, aligned=True)

    def _product(self, problem: Problem, a: Dense, d: Dense, gathers: bool) -> Plan:
        def stretched(x: Dense) -> Dense:
            return x.broadcast((self._count, self._rows, x.shape[-1]))

        problem = replace(
            problem,
            a=stretched(a),
            output=replace(problem.output, d=d).map(stretched),
            sizes=self._lists["sizes"] if self._is_sorted else self._layer.experts,
            a_rows=self._lists["a_rows"] if gathers else None,
            grouping=Grouping.SCHEDULED if self._is_sorted else Grouping.BY_ROW,
        )
        problem = problem if problem.k else problem.without_product()
        return next(rewriting.solutions(self._backend, problem))

    def _route(self, tables: list[schedules.Schedule]) -> Launch:
        layer, rows = self._layer, int(self._rows)
        threads = 256 if rows <= 1024 else 1024
        share = max(threads, ceil_div(rows, _MAX_SORTING_BLOCKS))
        arguments = self._routing() | {"tokens": layer.tokens, "share": share}
        for i, table in enumerate(tables):
            arguments |= table.arguments(f"schedule{i}")
        capacity = max(1 << (self._count - 1).bit_length(), 256)
        settings = layer.experts.kind, layer.top_k or 1, capacity, len(tables)
        return self._backend.blocks(
            ceil_div(self._rows, share), threads, routing.route, settings, arguments
        )

    def _weighted_sum(self, rows: Dense, d: Dense) -> Launch:
        layer, shape = self._layer, (d.shape[0], d.shape[1])
        arguments = conversions.arguments_of(rows, d, shape) | self._routing()
        kinds = rows.kind._replace(aligned=True), layer.experts.kind, layer.weights.kind, d.kind
        kind = routing.SumKind(*kinds, layer.top_k, self._is_sorted)
        count = layer.tokens * ceil_div(d.shape[1], routing.SUM_VECTOR)
        return self._backend.each(count, routing.weighted_sum, (kind,), arguments)

    def _routing(self) -> Arguments:
        arrays = self._lists | {"experts": self._layer.experts, "weights": self._layer.weights}
        found: Arguments = {"expert_count": self._count}
        for name, array in arrays.items():
            found |= array.arguments(name)
        return found


def _columns(problem: Problem, start: int, stop: int) -> Problem:
    if start == 0 and stop >= problem.n:
        return problem
    return replace(
        problem,
        b=problem.b.rows(start, stop),
        output=problem.output.map(lambda x: x.columns(start, stop)),
    )
