"""An operand with no unit stride is copied into the workspace, where fast kernels can read it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends import conversions
from anygemm.backends.base import Backend
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.lang import COLUMNS, round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense
from anygemm.runtime.plan import Plan

MIN_SIDE = 256
"""With M or N below this, elements are not read often enough to repay the copy."""
_ALIGNMENT = 256


def plans(backend: Backend, problem: Problem) -> Iterator[Plan]:
    """Makes A or B contiguous. The best plan for what is then left may copy the other."""
    dense = (x for x in (problem.a, problem.b) if isinstance(x, Dense))
    x = next((x for x in dense if not x.kind.contiguous and 0 not in x.strides[-2:]), None)
    is_plain = not problem.a_rows and not (problem.up and x is problem.b)
    if (
        x is None
        or not is_plain
        or not problem.k
        or min(problem.rows_together, problem.n) < MIN_SIDE
    ):
        return
    source, name = x.without_repeats, "A" if x is problem.a else "B"

    def solve(copy: Dense) -> Plan:
        held = copy.broadcast(x.shape)
        rest = replace(problem, a=held) if x is problem.a else replace(problem, b=held)
        return next(backend.solutions(rest))

    # The inner plan has the start of the workspace.
    start = round_up(solve(_compact(source, 0)).workspace, _ALIGNMENT)
    copy, end = _compact(source, start), start + math.prod(source.shape) * x.dtype.itemsize
    if end > MAX_WORKSPACE:
        return
    plan = solve(copy)
    yield replace(
        plan,
        name=f"{plan.name}, gathering {name}",
        summary=f"{plan.summary}; {name} first made contiguous",
        launches=(conversions.copy(backend, source, copy), *plan.launches),
        workspace=end,
    )


def _compact(x: Dense, offset: int) -> Dense:
    return Dense.in_workspace(x.shape, x.dtype, offset, by_rows=x.kind.axis == COLUMNS)
