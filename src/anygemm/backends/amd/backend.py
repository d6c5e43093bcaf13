"""AMD's fast kernels, in order of preference, and split-K by atomic adds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends import split_k
from anygemm.backends.amd.gemm import block_scaled, large_m, small_m
from anygemm.backends.gpu import generic
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.formats import dtypes
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Packed
from anygemm.runtime.plan import Plan

ATOMIC_SPLITS = 4


class AmdBackend(GpuBackend):
    def fast_plans(self, problem: Problem) -> Iterator[Plan]:
        yield from block_scaled.plans(self.gpu, problem)
        weights_in_b = problem.transposed() if isinstance(problem.a, Packed) else problem
        yield from small_m.plans(self.gpu, weights_in_b)
        yield from large_m.plans(self, self.gpu, weights_in_b)

    def last_plans(self, problem: Problem) -> Iterator[Plan]:
        """Sets D to beta * C, then adds each split-K slice to it in whatever order they end."""
        gpu = self.gpu
        can_add = "buffer add" in gpu.target.features and generic.can_rebase(gpu, problem)
        is_sum = (
            problem.d.dtype == problem.acc_dtype == dtypes.float32
            and problem.output.epilogue is None
        )
        if not (can_add and is_sum) or problem.k <= split_k.SLICE_MULTIPLE or problem.sizes:
            return
        slices = split_k.slices_of(problem, ATOMIC_SPLITS)
        d = problem.d.broadcast(slices.d.shape)
        slices = replace(slices, output=replace(slices.output, d=d, is_atomic=True))
        problems = problem.without_product(), slices
        start, rest = (generic.plan(gpu, generic.best_config(gpu, x), x) for x in problems)
        name, launches = f"{rest.name} atomic split {ATOMIC_SPLITS}", start.launches + rest.launches
        how = f"K in {slices.batch[0]} slices, added by buffer atomics in any order"
        yield Plan(name, f"{rest.summary}; {how}", launches)
