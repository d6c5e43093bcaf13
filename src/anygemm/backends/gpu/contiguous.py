"""An operand with no unit stride is gathered into the workspace, where fast kernels can read it."""

from __future__ import annotations

import math
from dataclasses import replace

from anygemm.backends import conversions
from anygemm.backends.base import Backend
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.lang import COLUMNS, round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense
from anygemm.runtime.plan import Plan

LEAST_SIDE = 256
"""Of D. With less, elements are not read often enough to repay the copies."""
_ALIGNMENT = 256


def gathered(backend: Backend, problem: Problem) -> Plan | None:
    """Gathers A or B. The best plan for what is then left may gather the other."""
    scattered = [
        x
        for x in (problem.a, problem.b)
        if isinstance(x, Dense) and not x.kind.contiguous and 0 not in x.strides[-2:]
    ]
    if not scattered or not problem.k or min(problem.rows_together, problem.n) < LEAST_SIDE:
        return None
    x = scattered[0]
    source, name = x.without_repeats, "A" if x is problem.a else "B"

    def solve(copy: Dense) -> Plan:
        held = copy.broadcast(x.shape)
        rest = replace(problem, a=held) if x is problem.a else replace(problem, b=held)
        return next(backend.solutions(rest))

    # That plan has the start of the workspace.
    start = round_up(solve(_compact(source, 0)).workspace, _ALIGNMENT)
    copy, end = _compact(source, start), start + math.prod(source.shape) * x.dtype.itemsize
    if end > MAX_WORKSPACE:
        return None
    plan = solve(copy)
    return replace(
        plan,
        name=f"{plan.name}, gathering {name}",
        summary=f"{plan.summary}; {name} first made contiguous",
        launches=(conversions.copy(backend, source, copy), *plan.launches),
        workspace=end,
    )


def _compact(x: Dense, offset: int) -> Dense:
    return Dense.in_workspace(x.shape, x.dtype, offset, by_rows=x.kind.axis == COLUMNS)
