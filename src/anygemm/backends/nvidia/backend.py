"""NVIDIA's fast kernels, in order of preference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.nvidia.gemm import sm80_small_m, sm90_fp8, sm90_wgmma
from anygemm.backends.nvidia.quantize import choice
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common.convert import ConversionKind
from anygemm.lang import COLUMNS
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Arguments, Packed
from anygemm.runtime.plan import Launch, Plan, in_turn


class NvidiaBackend(GpuBackend):
    def fast_plans(self, problem: Problem) -> Iterator[Plan]:
        problem = _weights_as_b(problem)
        rows = sm90_wgmma.rows_at_a_time(self, problem)
        plans = self._plans(problem) if rows >= problem.m else [self._in_parts(problem, rows)]
        return (plan for plan in plans if plan.workspace <= MAX_WORKSPACE)

    def quantizer(
        self, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Launch]:
        return choice.launches(self.gpu, conversion, rule, matrices, arguments)

    def _plans(self, problem: Problem) -> Iterator[Plan]:
        small_m = sm80_small_m.plans(self, problem)
        if sm80_small_m.is_preferred(problem):
            yield from small_m
        wgmma = sm90_wgmma.plans(self, problem)
        if best := next(wgmma, None):
            fp8 = sm90_fp8.plans(self.gpu, problem, best)
            if problem.rows_together >= sm90_fp8.PREFERRED_M:
                yield from fp8
            yield best
            yield from wgmma
            yield from fp8
        yield from small_m

    def _in_parts(self, problem: Problem, rows: int) -> Plan:
        """Takes A a few rows at a time, because a copy of it all would not fit the workspace."""
        parts = [next(self._plans(problem.rows(i, i + rows))) for i in range(0, problem.m, rows)]
        return replace(in_turn(parts), summary=f"{parts[0].summary}; {rows} rows at a time")


def _weights_as_b(problem: Problem) -> Problem:
    """The kernels stream B and call it the weights, so this transposes a problem if need be.

    A quantized operand is the weights. Of two, B is unless it is short. Two large dense operands
    are placed so that D is stored by rows.
    """
    a_is_packed, b_is_packed = (isinstance(x, Packed) for x in (problem.a, problem.b))
    if a_is_packed != b_is_packed:
        swaps = a_is_packed
    elif a_is_packed or min(problem.m, problem.n) < 128:
        swaps = problem.n < min(problem.m, sm90_fp8.PREFERRED_M)
    else:
        swaps = problem.d.kind.axis != COLUMNS
    return problem.transposed() if swaps else problem
