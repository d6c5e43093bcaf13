"""Brings a problem to a form that every back end's kernels take, adding launches if need be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anygemm.arrays import Shape
from anygemm.backends import conversions, schedules
from anygemm.backends.base import Backend
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.lang import round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense, Packed
from anygemm.problem.output import Output
from anygemm.runtime.plan import Plan

_ALIGNMENT = 256
_PART_MULTIPLE = 64
"""A part of A begins a packed tile, whichever way that lies."""


def solutions(backend: Backend, problem: Problem) -> Iterator[Plan]:
    """Gives every plan that can run the problem, best first."""
    a, b = problem.a, problem.b
    if isinstance(a, Packed) and isinstance(b, Packed) and (a.kind.permutes_k or b.kind.permutes_k):
        return _dequantizing(backend, problem, *(("a", a) if b.kind.permutes_k else ("b", b)))
    if problem.output.is_gated:
        if not (split := _with_halves(problem)):
            return iter([_gate_apart(backend, problem)])
        problem = split
    if schedules.needs_one(problem):
        return schedules.plans(backend, problem)
    return backend.solutions(problem)


def _dequantizing(backend: Backend, problem: Problem, name: str, x: Packed) -> Iterator[Plan]:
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

    def with_copy(copy: Dense) -> Problem:
        held = copy.broadcast(x.shape)
        a, b = (held, problem.b) if name == "a" else (problem.a, held)
        return replace(problem, a=a, b=b, acc_dtype=dtypes.float64)

    start = round_up(
        next(
            solutions(backend, with_copy(Dense.in_workspace(source.shape, dtypes.float64)))
        ).workspace,
        _ALIGNMENT,
    )
    copy = Dense.in_workspace(source.shape, dtypes.float64, start)
    launch = conversions.dequantize(backend, source, copy)
    for plan in solutions(backend, with_copy(copy)):
        if plan.workspace <= start:
            summary = f"{plan.summary}; {name.upper()} first dequantized"
            yield replace(
                plan, summary=summary, launches=(launch, *plan.launches), workspace=start + size
            )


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
    matrices = () if problem.sizes else problem.batch
    dtype = dtypes.float64 if problem.d.dtype == dtypes.float64 else problem.acc_dtype
    row_bytes = math.prod(matrices) * problem.n * dtype.itemsize
    multiple = math.lcm(
        _PART_MULTIPLE, problem.a.row_multiple if isinstance(problem.a, Packed) else 1
    )
    rows = max(MAX_WORKSPACE // 2 // row_bytes // multiple, 1) * multiple
    parts = (
        [problem]
        if problem.m <= rows
        else [problem.rows(i, i + rows) for i in range(0, problem.m, rows)]
    )
    plans = [_gate_part(backend, part, (*matrices, part.m, part.n), dtype) for part in parts]
    workspace = max(plan.workspace for plan in plans)
    if workspace > MAX_WORKSPACE:
        raise ValueError(
            "the gate's columns do not end on a panel of b, so the product must fit the "
            "workspace; split the batch"
        )
    return replace(
        plans[0],
        name=f"{plans[0].name}, gated apart",
        launches=tuple(launch for plan in plans for launch in plan.launches),
        workspace=workspace,
    )


def _gate_part(backend: Backend, problem: Problem, shape: Shape, dtype: DType) -> Plan:
    def solve(offset: int) -> tuple[Plan, Plan]:
        whole = Dense.in_workspace(shape, dtype, offset).broadcast((*problem.batch, *shape[-2:]))
        plain = replace(problem, output=replace(problem.output, d=whole, epilogue=None))
        gate = Output(problem.d, whole, epilogue=problem.output.epilogue, is_scaled=False)
        first, second = (
            next(solutions(backend, x))
            for x in (plain, replace(problem.without_product(), output=gate))
        )
        return first, second

    start = round_up(max(plan.workspace for plan in solve(0)), _ALIGNMENT)
    product, gate = solve(start)
    size = math.prod(shape) * dtype.itemsize
    return replace(product, launches=product.launches + gate.launches, workspace=start + size)
