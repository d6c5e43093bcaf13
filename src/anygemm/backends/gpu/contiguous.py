"""Copies an operand that fast kernels cannot read where it lies into the workspace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from anygemm.backends import conversions
from anygemm.backends.base import Backend
from anygemm.backends.workspace import MAX_WORKSPACE, with_staged
from anygemm.lang import COLUMNS
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense
from anygemm.runtime.plan import Plan

MIN_SIDE = 256
"""With M or N below this, elements are not read often enough to repay the copy."""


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

    compact = Dense.in_workspace(source.shape, x.dtype, by_rows=x.kind.axis == COLUMNS)
    plan = with_staged(compact, solve, partial(conversions.copy, backend, source))
    if plan.workspace <= MAX_WORKSPACE:
        yield _named(plan, name)


def gathered_plans(
    backend: Backend, problem: Problem, fast_plans: Callable[[Problem], Iterator[Plan]]
) -> Iterator[Plan]:
    """Gathers A's rows first, for kernels that cannot. A layer's planner minds the limit."""
    a = problem.a
    if not problem.a_rows or not isinstance(a, Dense):
        return

    def plans_with(copy: Dense) -> Iterator[Plan]:
        return fast_plans(replace(problem, a=copy.broadcast(a.shape), a_rows=None))

    source = a.without_repeats
    compact, fill = (
        Dense.in_workspace(source.shape, a.dtype),
        partial(conversions.copy, backend, source, rows=problem.a_rows),
    )
    if next(plans_with(compact), None):
        yield _named(with_staged(compact, lambda copy: next(plans_with(copy)), fill), "A")


def _named(plan: Plan, operand: str) -> Plan:
    summary = f"{plan.summary}; {operand} first made contiguous"
    return replace(plan, name=f"{plan.name}, gathering {operand}", summary=summary)
