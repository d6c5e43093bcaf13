"""Brings a problem to a form that every back end's kernels take, adding launches if need be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from anygemm.arrays import Shape
from anygemm.backends import conversions, schedules
from anygemm.backends.base import Backend
from anygemm.backends.workspace import MAX_WORKSPACE, with_staged
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense, Packed
from anygemm.problem.output import Output
from anygemm.runtime.plan import Plan, in_turn

_PART_MULTIPLE = 64
"""A part of a quantized A begins a packed tile, whichever way that lies."""


def solutions(backend: Backend, problem: Problem) -> Iterator[Plan]:
    """Gives every plan that can run the problem, best first."""
    a, b = problem.a, problem.b
    if isinstance(a, Packed) and isinstance(b, Packed) and (a.kind.permutes_k or b.kind.permutes_k):
        return iter(
            [_dequantizing(backend, problem, *(("a", a) if b.kind.permutes_k else ("b", b)))]
        )
    if problem.output.kind.is_gated:
        if not (split := _with_halves(problem)):
            return iter([_gate_apart(backend, problem)])
        problem = split
    if schedules.needs_one(problem):
        return schedules.plans(backend, problem)
    return backend.solutions(problem)


def _dequantizing(backend: Backend, problem: Problem, name: str, x: Packed) -> Plan:
    """Kernels can gather K in an act-order operand's order only from a dense one.

    So the other operand is first dequantized, to float64, which holds any format's values.
    """
    source = x.without_repeats
    size = math.prod(source.shape) * dtypes.float64.itemsize
    if size > MAX_WORKSPACE:
        raise ValueError(
            f"{name} is quantized and meets act-order weights, so it must fit the workspace in "
            f"float64, but it is {x.shape}; dequantize() it first"
        )

    def solve(copy: Dense) -> Plan:
        held = copy.broadcast(x.shape)
        a, b = (held, problem.b) if name == "a" else (problem.a, held)
        return next(solutions(backend, replace(problem, a=a, b=b, acc_dtype=dtypes.float64)))

    copy = Dense.in_workspace(source.shape, dtypes.float64)
    plan = with_staged(copy, solve, partial(conversions.dequantize, backend, source))
    return replace(plan, summary=f"{plan.summary}; {name.upper()} first dequantized")


def _with_halves(problem: Problem) -> Problem | None:
    """Cuts B and C into the gate's and up's. Gives None if B's packing does not allow that."""
    b, c, n = problem.b, problem.output.c, problem.d.shape[-1]
    if not problem.up and isinstance(b, Packed) and (b.transposed or n % b.row_multiple):
        return None
    gate, up = _alike(*((b, problem.up) if problem.up else (b.rows(0, n), b.rows(n, 2 * n))))
    if gate.kind != up.kind:
        raise ValueError("gate and up must both be stored by rows, or both by columns")
    halves = _alike(c.columns(0, n), c.columns(n, 2 * n)) if c else (None, None)
    return replace(
        problem, b=gate, up=up, output=replace(problem.output, c=halves[0], up_c=halves[1])
    )


def _alike(first: Any, second: Any) -> tuple[Any, Any]:
    """One kernel reads both, so neither counts as aligned unless the other is."""
    if isinstance(first, Dense) and first.kind.aligned != second.kind.aligned:
        return replace(first, aligned=False), replace(second, aligned=False)
    return first, second


def _gate_apart(backend: Backend, problem: Problem) -> Plan:
    """Stores the whole product in the workspace, from where one with K = 0 gates it as its C."""
    a, matrices = problem.a, () if problem.sizes else problem.batch
    dtype = dtypes.float64 if problem.d.dtype == dtypes.float64 else problem.acc_dtype
    row_bytes = math.prod(matrices) * problem.n * dtype.itemsize
    multiple = math.lcm(_PART_MULTIPLE, a.row_multiple) if isinstance(a, Packed) else 1
    rows = max(MAX_WORKSPACE // 2 // row_bytes // multiple, 1) * multiple
    while True:
        starts = range(0, problem.m, rows)
        parts = [problem.rows(i, i + rows) for i in starts] if len(starts) > 1 else [problem]
        plan = in_turn([_gate_part(backend, x, (*matrices, x.m, x.n), dtype) for x in parts])
        if plan.workspace <= MAX_WORKSPACE:
            return replace(plan, name=f"{plan.name}, gated apart")
        if rows == multiple:
            raise ValueError(
                f"the gate's columns do not end on a panel of b, so {rows} rows of each product "
                "must fit the workspace, and they do not; split the batch"
            )
        rows = max(min(rows, int(problem.m)) // 2 // multiple, 1) * multiple


def _gate_part(backend: Backend, problem: Problem, shape: Shape, dtype: DType) -> Plan:
    def solve(staged: Dense) -> Plan:
        whole = staged.broadcast((*problem.batch, *shape[-2:]))
        plain = replace(problem, output=replace(problem.output, d=whole, epilogue=None))
        gated = Output(problem.d, whole, epilogue=problem.output.epilogue, is_scaled=False)
        halves = plain, replace(problem.without_product(), output=gated)
        return in_turn([next(solutions(backend, x)) for x in halves])

    return with_staged(Dense.in_workspace(shape, dtype), solve)
