"""A product of two quantized operands, one of which has its K permuted.

Kernels gather the other operand's K in that order, which they can do only if it is dense. So it is
first dequantized into the workspace, in float64, which holds any format's values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends import conversions
from anygemm.backends.base import Backend
from anygemm.backends.split_k import MAX_WORKSPACE
from anygemm.formats import dtypes
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense, Packed
from anygemm.runtime.plan import Plan


def solutions(backend: Backend, problem: Problem) -> Iterator[Plan]:
    """Gives the back end's own plans for every other product."""
    a, b = problem.a, problem.b
    if not (isinstance(a, Packed) and isinstance(b, Packed)):
        return backend.solutions(problem)
    if b.kind.permutes_k or a.kind.permutes_k:
        return _dequantizing(backend, problem, *(("a", a) if b.kind.permutes_k else ("b", b)))
    return backend.solutions(problem)


def _dequantizing(backend: Backend, problem: Problem, name: str, x: Packed) -> Iterator[Plan]:
    source = x.without_repeats
    size = math.prod(source.shape) * dtypes.float64.itemsize
    if size > MAX_WORKSPACE:
        raise ValueError(
            f"{name} is quantized and meets act-order weights, so it must fit the workspace in "
            f"float64, but it is {x.shape}; dequantize() it first"
        )

    copy = Dense.in_workspace(source.shape, dtypes.float64)
    a, b = (
        (copy.broadcast(x.shape), problem.b)
        if name == "a"
        else (problem.a, copy.broadcast(x.shape))
    )
    launch = conversions.dequantize(backend, source, copy)
    for plan in backend.solutions(replace(problem, a=a, b=b, acc_dtype=dtypes.float64)):
        if not plan.workspace:
            summary = f"{plan.summary}; {name.upper()} first dequantized"
            yield replace(plan, summary=summary, launches=(launch, *plan.launches), workspace=size)
