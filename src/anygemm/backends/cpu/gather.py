"""A pre-pass for act-order weights: it copies A with its K in the order that they are stored in.

Packing can gather too, but every task would repeat that, and more threads mean more tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from anygemm.backends import conversions
from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.tasks import useful_threads
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common.convert import shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.packed import PackedMatrix
from anygemm.lang import COLUMNS, Kernel, block, loop
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Layout
from anygemm.problem.operand import Dense, DenseKind, Packed
from anygemm.runtime.plan import KernelKey, Launch, Plan

MIN_N = 512
"""With fewer columns, too few tasks gather to repay another launch."""
_VECTOR = 8


def supports(problem: Problem) -> bool:
    a, b = problem.a, problem.b
    if not (isinstance(a, Dense) and isinstance(b, Packed) and b.kind.permutes_k):
        return False
    fits = 0 < int(problem.m) * problem.k * a.dtype.itemsize <= MAX_WORKSPACE
    return fits and problem.n >= MIN_N and not problem.batch


def plan(
    cpu: Cpu, problem: Problem, max_threads: int, solutions: Callable[[Problem], Iterator[Plan]]
) -> Plan:
    a, b = problem.a, problem.b
    assert isinstance(a, Dense) and isinstance(b, Packed)
    copy = Dense.in_workspace(a.shape, a.dtype)
    layout = replace(b.layout, format=replace(b.layout.format, permuted=False))
    up = replace(problem.up, layout=layout) if isinstance(problem.up, Packed) else None
    plans = solutions(replace(problem, a=copy, b=replace(b, layout=layout), up=up))
    inner = next(x for x in plans if not x.workspace)
    arguments = conversions.arguments_of(a, copy, (problem.m, problem.k)) | b.arguments("b")
    arguments["threads"] = useful_threads(problem, max_threads)
    launch = Launch(KernelKey(gather, (cpu, a.kind, b.layout)), problem.m, arguments)
    return replace(
        inner,
        name=f"{inner.name}, gathering A",
        summary=f"{inner.summary}; A first put in the weights' order",
        launches=(launch, *inner.launches),
        workspace=problem.m * problem.k * a.dtype.itemsize,
    )


def gather(cpu: Cpu, kind: DenseKind, layout: Layout) -> Kernel:
    """Each task copies one row."""
    with Kernel("gather", cpu.target) as kernel:
        permutation = PackedMatrix.declare("b", layout, shape(), []).permutation()
        source = DenseMatrix.declare("x", kind, shape(), []).permuted(COLUMNS, permutation)
        target = DenseMatrix.declare("y", DenseKind(kind.dtype, COLUMNS, True, False), shape(), [])
        with loop(0, shape()[1], _VECTOR) as k:
            target.store(block(), k, source.load(block(), k, _VECTOR, COLUMNS), COLUMNS)
    return kernel
